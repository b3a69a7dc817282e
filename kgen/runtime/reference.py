"""The target "reference": the NumPy definition of an op, behind the same calls as a kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgen.reference.ops import run_reference
from kgen.runtime.backend import Backend, Constants, Plan
from kgen.schedule.choice import Choice, Shape
from kgen.spec.op import Op


class _Reference:
    target = "reference"

    def __init__(self, constants: Constants) -> None:
        self.arrays = {name: array.copy() for name, array in constants.arrays.items()}
        self.blocks = {name: array.copy() for name, array in constants.blocks.items()}
        self.packed_bytes = sum(array.nbytes for array in (*self.arrays.values(), *self.blocks.values()))

    def tuning_key(self, op: Op) -> str:
        return self.target

    def candidates(self, op: Op, shape: Shape) -> Sequence[Choice]:
        return [Choice("numpy")]

    def plan(self, op: Op, shape: Shape, choice: Choice) -> Plan:
        return _Plan(op, self)


@dataclass
class _Plan:
    op: Op
    constants: _Reference
    workspace_bytes: int = 0

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        for name, result in run_reference(self.op, {**self.constants.arrays, **tensors}, self.constants.blocks).items():
            tensors[name][...] = result


def open_backend(op: Op, constants: Constants) -> Backend:
    return _Reference(constants)
