"""Runs an op's definition in NumPy."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.emitters.target import Constants, PackedLayer
from kgen.ir.axes import matrix_form
from kgen.ir.blocks import with_leading_axes
from kgen.ir.op import Op
from kgen.ir.plan import ExecutionPlan
from kgen.ir.problem import Choice, Problem
from kgen.reference.cases import run_reference
from kgen.reference.evaluate import evaluation_of
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.memory import Launcher
from kgen.runtime.stepwise import Stepwise
from kgen.spec.format_columns import GROUPS


class ReferenceBackend(Backend[LoadedLayer]):
    target = machine = "reference"

    def takes_dense(self, op: Op, constants: Collection[str], strided: bool = False) -> bool:
        return op.w.format is not None or op.is_fused

    def pack(self, op: Op, constants: Constants, strided: bool = False) -> PackedLayer:
        if op.is_fused:
            arrays = {name: array.copy() for name, array in constants.arrays.items()}
            arrays |= {
                f"{name}.{k}": a.copy() for name, blocks in constants.formatted.items() for k, a in blocks.items()
            }
            return PackedLayer(self.machine, "numpy", arrays, {}, constants.shapes, True)
        if op.w.format:
            constants = constants.as_matrices(matrix_form(op) or op)
        arrays = {name: array.copy() for name, array in constants.arrays.items()}
        arrays |= {f"{op.w.name}.{key}": array.copy() for key, array in constants.blocks.items()}
        return PackedLayer(self.machine, "numpy", arrays, {}, constants.shapes, op.w.format is not None)

    def tuning_key(self, layer: LoadedLayer, op: Op) -> str:
        return self.target

    def candidates(self, layer: LoadedLayer, problem: Problem) -> Sequence[Choice]:
        return [Choice("numpy")]

    def launcher(self, layer: LoadedLayer, problem: Problem, choice: Choice) -> Launcher:
        return _ReferenceLauncher(problem, layer.packed)

    def executable(self, plan: ExecutionPlan, layers: Sequence[LoadedLayer], pinned: Mapping[int, Choice]) -> Stepwise:
        return Stepwise(self, plan, layers, pinned)


@dataclass
class _ReferenceLauncher:
    problem: Problem
    packed: PackedLayer
    workspace_bytes: int = 0

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        op, arrays = self.problem.op, dict[str, Any](self.packed.arrays, **tensors)
        if op.is_fused:
            self._run_fused(arrays)
            return
        form, shape = matrix_form(op), self.problem.matrix
        if not (op.format and form and shape):
            evaluation_of(self.problem, arrays).run()
            return
        sizes = dict(zip("MNK", shape, strict=True))
        inputs = {s.name: arrays[s.name].reshape([sizes[axis] for axis in s.layout]) for s in form.input_slots}
        inputs[op.w.name] = {
            part.key: arrays[f"{op.w.name}.{part.key}"].reshape(shape.n, -1) for part in op.format.parts
        }
        if (groups := f"{op.w.name}.{GROUPS}") in arrays:
            inputs[op.w.name][GROUPS] = arrays[groups]
        for name, result in run_reference(form, inputs).items():
            tensors[name][...] = result.reshape(tensors[name].shape)

    def _run_fused(self, arrays: Mapping[str, np.ndarray]) -> None:
        op, shapes = self.problem.op, dict(self.problem.shapes)
        inputs: dict[str, Any] = {slot.name: arrays[slot.name].reshape(shapes[slot.name]) for slot in op.input_slots}
        for w in op.formatted:
            blocks = {key.partition(".")[2]: array for key, array in arrays.items() if key.startswith(f"{w.name}.")}
            inputs[w.name] = with_leading_axes(blocks, shapes[w.name][:-1])
        for name, result in run_reference(op, inputs).items():
            arrays[name][...] = result.reshape(arrays[name].shape)


def open_backend(machine: str, gpu: int | None, op_name: str) -> ReferenceBackend:
    return ReferenceBackend()
