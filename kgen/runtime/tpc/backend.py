"""The target "tpc:model"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kgen.emitters.tpc.packing import pack
from kgen.emitters.tpc.schedule.routes import engine_dtype, routes, tensors
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.runtime.backend import Constants, Launcher
from kgen.runtime.tpc import libraries
from kgen.runtime.tpc.device import TpcLayer
from kgen.spec.dtypes import BF16

_BF16_ROUNDING = 2.0**-8


class ModelBackend:
    target = "tpc:model"

    def __init__(self, op: Op, constants: Constants) -> None:
        try:
            needed = {value.name for value in tensors(routes(op)) if value.role == "input"}
        except TargetError as reason:
            raise TargetError(f"{op.name} cannot run on Gaudi2: {reason}") from None
        if op.kind == "matmul" and not constants.k:
            constants = _one_block_of_zeros(op, constants)
        self._k = constants.k
        self._constants = {name: array.copy() for name, array in constants.arrays.items() if name in needed}
        if op.kind != "elementwise" and constants.n and constants.k:
            self._constants[op.w.name] = np.frombuffer(pack(op, constants.arrays, constants.blocks), np.uint8)
        self.packed_bytes = sum(array.nbytes for array in self._constants.values())
        self._layers: dict[tuple[Op, int], TpcLayer] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy puts its own constants on the card."""
        return vars(self) | {"_layers": {}}

    def tuning_key(self, op: Op) -> str:
        return f"{self.target} {op!r}"

    def candidates(self, op: Op, shape: MatrixShape) -> Sequence[Choice]:
        return [Choice(route.name) for route in sorted(routes(op), key=lambda route: shape.m > route.most_rows)]

    def tolerance(self, op: Op) -> float:
        """For bf16 activations, the matrix engine is given the weights rounded to bf16."""
        return _BF16_ROUNDING if op.kind == "matmul" and op.format and engine_dtype(op) == BF16 else 0.0

    def plan(self, op: Op, shape: MatrixShape, choice: Choice) -> Launcher:
        if (layer := self._layers.get((op, shape.n))) is None:
            layer = TpcLayer(libraries.op_library(op), shape.n, self._k, self._constants)
            if op.kind != "elementwise":  # whose N may change from call to call, and which has little to upload
                self._layers[op, shape.n] = layer
        zeros = {}
        if op.kind == "matmul" and not shape.k:
            zeros[op.x.name] = np.zeros((shape.m, self._k), op.x.dtype.numpy)
        return _TpcLauncher(layer, shape.m, choice.kernel, {value.name for value in tensors(routes(op))}, zeros)


@dataclass
class _TpcLauncher:
    layer: TpcLayer
    m: int
    route: str
    names: set[str]  # an i32 output has no use for the scales
    stand_ins: dict[str, np.ndarray]
    workspace_bytes: int = 0  # the graph's own is on the card

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        used = {name: array for name, array in tensors.items() if name in self.names}
        self.layer.run(self.m, self.route, used | self.stand_ins)


def _one_block_of_zeros(op: Op, constants: Constants) -> Constants:
    """A card has no empty tensors. These weights, by activations of 0, give the same sums of 0."""
    n = constants.n or 0
    if op.format:
        return replace(constants, k=op.format.weights, blocks=op.format.zero_blocks(n, op.format.weights))
    w = np.zeros((n, 1), op.w.dtype.numpy)
    if op.w.zero_point:
        w[:, 0] = constants.arrays[op.w.zero_point.name]
    return replace(constants, k=1, arrays={**constants.arrays, op.w.name: w})
