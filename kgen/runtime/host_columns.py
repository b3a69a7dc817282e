"""Runs a plan on the host for weights whose columns were sorted when they were packed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kgen.emitters.c.records import ALIGNMENT, aligned
from kgen.ir.op import Op
from kgen.ir.problem import MatrixShape
from kgen.runtime.memory import Launcher
from kgen.spec.format_columns import PADDING, Columns


class GatheringPlan:
    """Gathers the columns of x before the plan for the sorted K, or those of a dequantized y after it."""

    def __init__(
        self, plan_for: Callable[[MatrixShape], Launcher], op: Op, shape: MatrixShape, columns: Columns
    ) -> None:
        self._plan, self._is_output = plan_for(shape._replace(k=len(columns.sources))), op.is_decode
        tensor = op.output if self._is_output else op.x
        self._name, self._dtype = tensor.name, tensor.dtype.numpy
        self._index = (columns.places if self._is_output else columns.sources.clip(0)).astype(np.intp)
        self._k = shape.k
        self._padding = np.flatnonzero(columns.sources == PADDING)
        self._in_order = np.array_equal(columns.places, np.arange(shape.k))
        self._shape = (shape.n if self._is_output else shape.m, len(columns.sources))
        self._bytes = self._shape[0] * self._shape[1] * self._dtype.itemsize
        self.workspace_bytes = ALIGNMENT + aligned(self._bytes) + self._plan.workspace_bytes

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        given, rest = tensors[self._name].reshape(self._shape[0], self._k), None
        if workspace is None:
            sorted_columns = np.empty(self._shape, self._dtype)
        else:
            room = workspace.reshape(-1).view(np.uint8)
            room = room[-room.ctypes.data % ALIGNMENT :]
            sorted_columns, rest = room[: self._bytes].view(self._dtype).reshape(self._shape), room[self._bytes :]
        if not self._is_output:
            self._gather(given, sorted_columns)
            sorted_columns[:, self._padding] = 0
        self._plan.run({**tensors, self._name: sorted_columns}, rest)
        if self._is_output:
            self._gather(sorted_columns, given)

    def _gather(self, source: np.ndarray, target: np.ndarray) -> None:
        if self._in_order:
            k = min(source.shape[1], target.shape[1])
            target[:, :k] = source[:, :k]
        else:
            source.take(self._index, axis=1, out=target, mode="wrap")  # the default mode would copy `out`
