"""The target "reference": the NumPy definition of an op, behind the same calls as a kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.reference.evaluate import Evaluation
from kgen.reference.ops import run_reference
from kgen.runtime.backend import Backend, Constants, Launcher
from kgen.runtime.host_columns import GatheringPlan


class _Reference:
    target = "reference"

    def __init__(self, op: Op, constants: Constants) -> None:
        constants, self.columns = constants.in_whole_blocks(op)
        self.arrays = {name: array.copy() for name, array in constants.arrays.items()}
        self.blocks = {name: array.copy() for name, array in constants.blocks.items()}
        self.packed_bytes = sum(array.nbytes for array in (*self.arrays.values(), *self.blocks.values()))

    def tuning_key(self, op: Op) -> str:
        return self.target

    def candidates(self, op: Op, shape: MatrixShape | Problem) -> Sequence[Choice]:
        return [Choice("numpy")]

    def plan(self, op: Op, shape: MatrixShape | Problem, choice: Choice) -> Launcher:
        if self.columns and isinstance(shape, MatrixShape):
            return GatheringPlan(lambda whole: _ReferenceLauncher(op, self, whole), op, shape, self.columns)
        return _ReferenceLauncher(op, self, shape)


@dataclass
class _ReferenceLauncher:
    op: Op
    constants: _Reference
    shape: MatrixShape | Problem
    workspace_bytes: int = 0

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        if isinstance(self.shape, Problem):
            Evaluation(self.op, self.shape, {**self.constants.arrays, **tensors}).run()
            return
        for name, result in run_reference(self.op, {**self.constants.arrays, **tensors}, self.constants.blocks).items():
            tensors[name][...] = result


def open_backend(op: Op, constants: Constants) -> Backend:
    return _Reference(op, constants)
