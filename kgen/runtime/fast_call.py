"""The commonest call, at the least cost: one NumPy array in and one out, of a type and shape that have run before."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.runtime.memory import Launcher
from kgen.runtime.signature import Output, Signature


class Shortcut:
    __slots__ = ("caller_shape", "dtype", "is_flat", "plan", "x_name", "x_shape", "y_name", "y_shape")

    def __init__(self, signature: Signature, plan: Launcher, given_shape: tuple[int, ...]) -> None:
        (x,), (y,) = signature.inputs, signature.outputs
        self.plan = plan
        self.x_name, self.x_shape = x.slot.name, x.shape
        self.y_name, self.y_shape, self.caller_shape = y.slot.name, y.shape, y.caller_shape
        self.dtype = y.slot.dtype.numpy
        self.is_flat = given_shape == x.shape

    @staticmethod
    def suits(signature: Signature) -> bool:
        return len(signature.inputs) == len(signature.outputs) == 1 and not signature.inputs[0].transposed

    def run(self, x: np.ndarray, out: Any, workspace: Any) -> np.ndarray | None:
        """The output; None, with nothing done, if anything has to be copied or refused."""
        flags = x.flags
        if not (flags.c_contiguous and flags.aligned):
            return None
        if out is None:
            out = np.empty(self.caller_shape, self.dtype)
        elif not (_is_free(out, x) and out.dtype == self.dtype and out.shape == self.caller_shape):
            return None
        if workspace is not None and (
            not _is_free(workspace, x)
            or workspace.nbytes < self.plan.workspace_bytes
            or np.may_share_memory(workspace, out)
        ):
            return None
        if self.is_flat:
            self.plan.run({self.x_name: x, self.y_name: out}, workspace)
        else:
            self.plan.run({self.x_name: x.reshape(self.x_shape), self.y_name: out.reshape(self.y_shape)}, workspace)
        return out


class NestShortcut:
    """The same for a nest, whose inputs may be several, and may be transposes of dense arrays."""

    __slots__ = ("dtype", "orders", "plan", "shape", "y_name")

    def __init__(self, plan: Launcher, arrays: Mapping[str, np.ndarray], y: Output) -> None:
        self.plan, self.y_name, self.shape, self.dtype = plan, y.slot.name, y.shape, y.slot.dtype.numpy
        self.orders = [(name, np.argsort(array.strides)[::-1].tolist()) for name, array in arrays.items()]

    @staticmethod
    def key(tensors: Any) -> tuple | None:
        if type(tensors) is not dict:
            return None
        key = [(name, a.dtype, a.shape, a.strides) for name, a in tensors.items() if type(a) is np.ndarray]
        return tuple(key) if len(key) == len(tensors) else None

    def run(self, arrays: Mapping[str, np.ndarray], out: Any, workspace: Any) -> np.ndarray | None:
        flats = {}
        for name, order in self.orders:
            array = arrays[name].transpose(order)
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned and (out is None or _is_free(out, array))):
                return None
            if workspace is not None and not _is_free(workspace, array):
                return None
            flats[name] = array.ravel()
        if out is None:
            out = np.empty(self.shape, self.dtype)
        elif out.dtype != self.dtype or out.shape != self.shape:
            return None
        if workspace is not None and (workspace.nbytes < self.plan.workspace_bytes or not _is_free(workspace, out)):
            return None
        flats[self.y_name] = out.ravel()
        self.plan.run(flats, workspace)
        return out


def _is_free(array: Any, x: np.ndarray) -> bool:
    return type(array) is np.ndarray and array.flags.carray and not np.may_share_memory(array, x)
