"""The target "tpc:model"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kgen.emitters.target import Constants, PackedLayer, packed_layer
from kgen.emitters.tpc.schedule.routes import engine_dtype, routes, tensors
from kgen.emitters.tpc.target import GAUDI
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.memory import Launcher
from kgen.runtime.tpc import libraries
from kgen.runtime.tpc.device import TpcLayer
from kgen.spec.dtypes import BF16

_BF16_ROUNDING = 2.0**-8


@dataclass(frozen=True, eq=False)
class _ModelLayer(LoadedLayer):
    on_card: dict[tuple[Op, int], TpcLayer] = field(default_factory=dict)  # by the type of x, and N


class ModelBackend(Backend[_ModelLayer]):
    target = machine = "tpc:model"

    def pack(self, op: Op, constants: Constants) -> PackedLayer:
        try:
            return packed_layer(self.machine, GAUDI, constants, GAUDI.pack(op, constants))
        except TargetError as reason:
            raise TargetError(f"{op.name} cannot run on Gaudi2: {reason}") from None

    def load(self, op: Op, packed: PackedLayer) -> _ModelLayer:
        return _ModelLayer(op, packed, super().load(op, packed).bytes)

    def candidates(self, layer: _ModelLayer, op: Op, shape: MatrixShape) -> Sequence[Choice]:
        return [Choice(route.name) for route in sorted(routes(op), key=lambda route: shape.m > route.most_rows)]

    def tolerance(self, layer: _ModelLayer, op: Op) -> float:
        """For bf16 activations, the matrix engine is given the weights rounded to bf16."""
        return _BF16_ROUNDING if op.is_gemm and op.format and engine_dtype(op) == BF16 else 0.0

    def launcher(self, layer: _ModelLayer, op: Op, shape: MatrixShape, choice: Choice) -> Launcher:
        k = layer.packed.facts["k"]
        if (on_card := layer.on_card.get((op, shape.n))) is None:
            on_card = TpcLayer(libraries.op_library(op), shape.n, k, layer.packed.arrays)
            if op.yaml_kind != "elementwise":  # whose N may change from call to call, and which has little to upload
                layer.on_card[op, shape.n] = on_card
        zeros = {}
        if op.is_gemm and not shape.k:
            zeros[op.x.name] = np.zeros((shape.m, k), op.x.dtype.numpy)
        return _TpcLauncher(on_card, shape.m, choice.kernel, {value.name for value in tensors(routes(op))}, zeros)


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


def open_backend(machine: str, gpu: int | None, op_name: str) -> ModelBackend:
    return ModelBackend()
