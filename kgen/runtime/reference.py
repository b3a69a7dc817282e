"""The target "reference": the NumPy definition of an op, behind the same calls as a kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgen.reference.nests import Call
from kgen.reference.ops import run_reference
from kgen.runtime.backend import Backend, Constants, Plan
from kgen.runtime.host_columns import GatheringPlan
from kgen.schedule.choice import Choice, Shape
from kgen.spec.geometry import Geometry
from kgen.spec.op import Op


class _Reference:
    target = "reference"

    def __init__(self, op: Op, constants: Constants) -> None:
        constants, self.columns = constants.in_whole_blocks(op)
        self.arrays = {name: array.copy() for name, array in constants.arrays.items()}
        self.blocks = {name: array.copy() for name, array in constants.blocks.items()}
        self.packed_bytes = sum(array.nbytes for array in (*self.arrays.values(), *self.blocks.values()))

    def tuning_key(self, op: Op) -> str:
        return self.target

    def candidates(self, op: Op, shape: Shape | Geometry) -> Sequence[Choice]:
        return [Choice("numpy")]

    def plan(self, op: Op, shape: Shape | Geometry, choice: Choice) -> Plan:
        if self.columns and isinstance(shape, Shape):
            return GatheringPlan(lambda whole: _Plan(op, self, whole), op, shape, self.columns)
        return _Plan(op, self, shape)


@dataclass
class _Plan:
    op: Op
    constants: _Reference
    shape: Shape | Geometry
    workspace_bytes: int = 0

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        if isinstance(self.shape, Geometry):
            Call(self.op, self.shape, {**self.constants.arrays, **tensors}).run()
            return
        for name, result in run_reference(self.op, {**self.constants.arrays, **tensors}, self.constants.blocks).items():
            tensors[name][...] = result


def open_backend(op: Op, constants: Constants) -> Backend:
    return _Reference(op, constants)
