"""The target "tpc:model"."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kgen.emitters.target import Constants, PackedLayer, packed_layer
from kgen.emitters.tpc.schedule.routes import engine_dtype, routes, tensors
from kgen.emitters.tpc.target import GAUDI, has_weights
from kgen.errors import TargetError
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op
from kgen.ir.plan import ExecutionPlan
from kgen.ir.problem import Choice, Problem
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.memory import Launcher
from kgen.runtime.stepwise import Stepwise
from kgen.runtime.tpc import libraries
from kgen.runtime.tpc.device import TpcLayer
from kgen.spec.dtypes import BF16

_BF16_ROUNDING = 2.0**-8


@dataclass(frozen=True, eq=False)
class _ModelLayer(LoadedLayer):
    on_card: dict[tuple[Op, int], TpcLayer] = field(default_factory=dict)  # by the type of x, and N


class ModelBackend(Backend[_ModelLayer]):
    target = machine = "tpc:model"

    def takes_dense(self, op: Op, constants: Collection[str], strided: bool = False) -> bool:
        return True

    def pack(self, op: Op, constants: Constants, strided: bool = False) -> PackedLayer:
        try:
            return packed_layer(self.machine, GAUDI, constants, GAUDI.pack(op, constants))
        except TargetError as reason:
            raise TargetError(f"{op.name} cannot run on Gaudi2: {reason}") from None

    def load(self, op: Op, packed: PackedLayer) -> _ModelLayer:
        return _ModelLayer(op, packed, super().load(op, packed).bytes)

    def candidates(self, layer: _ModelLayer, problem: Problem) -> Sequence[Choice]:
        ranked = sorted(routes(problem.op), key=lambda route: problem.m > route.most_rows)
        return [Choice(route.name) for route in ranked]

    def tolerance(self, layer: _ModelLayer, op: Op) -> float:
        """For bf16 activations, the matrix engine is given the weights rounded to bf16."""
        return _BF16_ROUNDING if op.is_gemm and op.format and engine_dtype(op) == BF16 else 0.0

    def executable(self, plan: ExecutionPlan, layers: Sequence[_ModelLayer], pinned: Mapping[int, Choice]) -> Stepwise:
        return Stepwise(self, plan, layers, pinned)

    def launcher(self, layer: _ModelLayer, problem: Problem, choice: Choice) -> Launcher:
        op, shape, k = matrix_form(problem.op), problem.matrix, layer.packed.facts["k"]
        if op is None or shape is None:
            raise TargetError(f"{problem.op.name} cannot run on Gaudi2, whose kernels take only contiguous matrices")
        if (on_card := layer.on_card.get((op, shape.n))) is None:
            vectors = (slot.name for slot in op.input_slots if slot.layout == ("N",))
            arrays = dict(layer.packed.arrays)  # one value may stand for a vector whose length only a call gives
            arrays |= {name: np.resize(arrays[name], shape.n) for name in vectors if name in arrays}
            on_card = TpcLayer(libraries.op_library(op), shape.n, k, arrays)
            if has_weights(op):  # any other's N may change from call to call, and it has little to upload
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
