"""Runs an op's definition in NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgen.emitters.target import Constants, PackedLayer
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.reference.cases import run_reference
from kgen.reference.evaluate import Evaluation
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.host_columns import GatheringPlan
from kgen.runtime.memory import Launcher


class ReferenceBackend(Backend[LoadedLayer]):
    target = machine = "reference"

    def pack(self, op: Op, constants: Constants) -> PackedLayer:
        constants, columns = constants.in_whole_blocks(op)
        arrays = {name: array.copy() for name, array in constants.arrays.items()}
        arrays |= {f"{op.w.name}.{key}": array.copy() for key, array in constants.blocks.items()}
        return PackedLayer(self.machine, "numpy", arrays | columns, {}, constants.shapes, False)

    def candidates(self, layer: LoadedLayer, op: Op, shape: MatrixShape | Problem) -> Sequence[Choice]:
        return [Choice("numpy")]

    def launcher(self, layer: LoadedLayer, op: Op, shape: MatrixShape | Problem, choice: Choice) -> Launcher:
        if (columns := layer.packed.columns) and isinstance(shape, MatrixShape):
            return GatheringPlan(lambda whole: _ReferenceLauncher(op, layer.packed, whole), op, shape, columns)
        return _ReferenceLauncher(op, layer.packed, shape)


@dataclass
class _ReferenceLauncher:
    op: Op
    packed: PackedLayer
    shape: MatrixShape | Problem
    workspace_bytes: int = 0

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        op, arrays = self.op, {**self.packed.arrays, **tensors}
        if isinstance(self.shape, Problem):
            Evaluation(self.shape, arrays).run()
            return
        if op.format:
            arrays[op.w.name] = {part.key: arrays[f"{op.w.name}.{part.key}"] for part in op.format.parts}
        for name, result in run_reference(op, arrays).items():
            tensors[name][...] = result


def open_backend(machine: str, gpu: int | None, op_name: str) -> ReferenceBackend:
    return ReferenceBackend()
