"""The commonest call, at the least cost: one NumPy array in and one out, of a type and shape that have run before."""

from typing import Any

import numpy as np

from kgen.runtime.backend import Plan
from kgen.runtime.signature import Signature


class Shortcut:
    __slots__ = ("caller_shape", "dtype", "is_flat", "plan", "x_name", "x_shape", "y_name", "y_shape")

    def __init__(self, signature: Signature, plan: Plan, given_shape: tuple[int, ...]) -> None:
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


def _is_free(array: Any, x: np.ndarray) -> bool:
    return type(array) is np.ndarray and array.flags.carray and not np.may_share_memory(array, x)
