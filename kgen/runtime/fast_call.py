"""The commonest call, at the least cost: NumPy arrays that kernels read as they are, and one dense output."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.runtime.backend import Run
from kgen.runtime.memory import HostMemory

_MEMORY = HostMemory(None)


class FastCall:
    """For inputs of one type, shape and strides each. An input may be a transpose of a dense array."""

    __slots__ = ("_dtype", "_name", "_run", "_shape")

    def __init__(self, run: Run, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._run, self._name, self._shape, self._dtype = run, name, shape, dtype

    def run(self, tensors: Mapping[str, np.ndarray], out: Any, workspace: Any) -> np.ndarray | None:
        """The output; None, with nothing done, if anything has to be copied or refused."""
        for name, array in tensors.items():
            flags = array.flags
            if not flags.c_contiguous:
                array = array.transpose(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))
                tensors, flags = {**tensors, name: array}, array.flags
            if not (flags.c_contiguous and flags.aligned and (out is None or _is_free(out, array))):
                return None
            if workspace is not None and not _is_free(workspace, array):
                return None
        if out is None:
            try:
                out = np.empty(self._shape, self._dtype)
            except ValueError:  # it is too large
                return None
        elif out.dtype != self._dtype or out.shape != self._shape:
            return None
        if workspace is not None and (workspace.nbytes < self._run.workspace_bytes or not _is_free(workspace, out)):
            return None
        self._run(tensors, {self._name: out}, workspace, _MEMORY)
        return out


def _is_free(array: Any, other: np.ndarray) -> bool:
    return type(array) is np.ndarray and array.flags.carray and not np.may_share_memory(array, other)
