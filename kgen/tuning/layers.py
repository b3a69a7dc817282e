"""A model's calls one at a time, on the values that reach them, for checking, timing and tuning."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from kgen.emitters.aligned import aligned_bytes, aligned_copy
from kgen.emitters.target import Constants
from kgen.graph.execution import checked_constants
from kgen.graph.lowering.placement import PlacedLayer
from kgen.ir.blocks import with_leading_axes
from kgen.ir.op import Op
from kgen.ir.plan import PlannedCall
from kgen.ir.problem import Choice, Problem
from kgen.reference.compare import mismatch, poisoned, problem_mismatch
from kgen.runtime import Prepared, records
from kgen.runtime.backend import LoadedLayer, open_backend
from kgen.runtime.layers import PackedOp
from kgen.runtime.memory import Launcher
from kgen.runtime.selection import select
from kgen.tuning import clock
from kgen.tuning.model_runs import ModelRun
from kgen.tuning.trials import Task

_TIMED_RUNS = 15


@dataclass(frozen=True)
class LayerCase:
    """One call, with nothing of its graph, so that it can be sent to another process."""

    name: str
    op: Op
    checked: Constants
    is_dense: bool
    shape: Problem
    tensors: Mapping[str, np.ndarray]  # the outputs hold what was there before

    def workbenches(self, target: str | None, dtype: str | None) -> Iterator[LayerBench]:
        yield LayerBench(self, target)


class LayerBench:
    """It offers what the trials of a search ask of a workbench."""

    def __init__(self, case: LayerCase, target: str | None, layer: LoadedLayer | None = None) -> None:
        self.case, self.op, self.planned = case, case.op, case.shape
        backend, op, constants = open_backend(target), case.op, case.checked
        layer = layer or backend.load(op, backend.pack(op, constants, strided=not case.is_dense))
        self.layer = Prepared(op, PackedOp(backend, constants.attributes, (layer,), constants.shapes, {}, {}))
        self.device = self.layer.backend.timer
        self._written = [slot.name for slot in case.op.output_slots]

    @property
    def candidates(self) -> list[Choice]:
        return list(self.layer.backend.candidates(self.layer.layers[0], self.planned))

    @property
    def tuning_key(self) -> str:
        return self.layer.backend.tuning_key(self.layer.layers[0], self.op)

    def load(self, choice: Choice | None) -> tuple[Choice, Launcher]:
        """With no `choice`, the one that `dispatch` would take."""
        return select(self.layer.backend, self.layer.layers[0], self.planned, choice)

    def _bound(self, choice: Choice | None, outputs: Mapping[str, np.ndarray]) -> partial:
        plan = self.load(choice)[1]
        given = {**self.case.tensors, **outputs}
        tensors = {name: self.device.put(aligned_copy(array)) for name, array in given.items()}  # as in an arena
        return partial(plan.run, tensors, self.device.put(aligned_bytes(plan.workspace_bytes)))

    def run(self, choice: Choice | None, outputs: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
        call = self._bound(choice, outputs or {})
        call()
        return {name: self.device.get(call.args[0][name]) for name in self._written}

    def mismatch(self, choice: Choice | None) -> str | None:
        """What is wrong with the kernel's outputs, by the op's reference on the same inputs."""
        tensors, constants = self.case.tensors, self.case.checked
        # Gaps between the elements are compared too, and poison is no bool.
        fresh = {name: poisoned(tensors[name].shape, tensors[name].dtype) for name in self._written}
        fresh |= {name: np.zeros_like(array) for name, array in fresh.items() if array.dtype == np.bool_}
        got, arrays = self.run(choice, fresh), {**constants.arrays, **tensors}
        # A model's activations, unlike sampled ones, may all have one sign.
        tolerance = self.layer.backend.error_bound(self.op, self.planned.k)
        with clock.quiet_blas():
            if self.op.is_fused:
                shapes = dict(self.planned.shapes)
                given: dict[str, Any] = {s.name: arrays[s.name].reshape(shapes[s.name]) for s in self.op.input_slots}
                given |= {
                    w.name: with_leading_axes(dict(constants.formatted[w.name]), shapes[w.name][:-1])
                    for w in self.op.formatted
                }
                got = {name: array.reshape(shapes[name]) for name, array in got.items()}
                return mismatch(self.op, given, got, tolerance=tolerance)
            if self.op.is_decode:
                x, rows = self.op.x, self.planned.m
                parts = zip(x.format.parts, x.parts, strict=True) if x.format else ()
                blocks = constants.blocks or {part.key: tensors[slot.name].reshape(rows, -1) for part, slot in parts}
                return mismatch(self.op, {x.name: blocks}, {name: y.reshape(rows, -1) for name, y in got.items()})
            if not (self.op.format and self.op.is_gemm):
                return problem_mismatch(self.planned, arrays | fresh, got, tolerance=tolerance)
            arrays = {**constants.as_matrices(self.op).arrays, **tensors}
            sizes = dict(zip("MNK", self.planned.matrix or (), strict=True))
            inputs = {s.name: arrays[s.name].reshape([sizes[a] for a in s.layout]) for s in self.op.input_slots}
            got = {name: array.reshape(sizes["M"], sizes["N"]) for name, array in got.items()}
            return mismatch(self.op, inputs | {self.op.w.name: constants.blocks}, got, tolerance=tolerance)

    def seconds(self, choice: Choice | None) -> float:
        return self.device.time_calls([self._bound(choice, {})])


class SharedRowsBench(LayerBench):
    """A gather from the weights that another layer has packed. It runs as the model has it, and is not tuned."""

    def __init__(self, run: ModelRun, call: PlannedCall, step: PlacedLayer, tensors: Mapping[str, np.ndarray]) -> None:
        [self._table], layer = step.layer.weights.values(), run.plan.graph.layers[call.layer]
        constants = Constants(None, 0, {}, {}, {step.op.x.name: self._table.shape})
        super().__init__(LayerCase(step.layer.name, step.op, constants, True, call.problem, tensors), run.target, layer)

    @property
    def candidates(self) -> list[Choice]:
        return super().candidates[:1]

    def mismatch(self, choice: Choice | None) -> str | None:
        [got], rows = self.run(choice).values(), self.case.tensors[self.op.extras[0].name]
        return None if np.array_equal(got, self._table.values()[rows].ravel(), equal_nan=True) else "its rows differ"


class Trace:
    """Makes a run's calls with the target's kernels, while the tensors between them are kept on the host."""

    def __init__(self, run: ModelRun) -> None:
        self.run, plan = run, run.plan.sized
        outputs = {name: np.zeros(shape, dtype) for name, (dtype, shape) in plan.outputs.items()}
        arena = np.zeros(plan.arena_bytes, np.uint8)
        self._spaces: dict = {"input": run.held, "output": outputs, "constant": plan.constants, "arena": [arena]}

    def __iter__(self) -> Iterator[tuple[PlannedCall, LayerBench, Choice]]:
        """Each call, once it has been made for the first time."""
        plan, steps, choices, made = self.run.plan, self.run.steps, self.run.plan.run.choices, 0
        for number, call in plan.sized.unrolled():
            arrays, step, choice = self.arrays(call), steps[number], choices[number]
            before = {name: array.copy() for name, array in arrays.items()}
            bench = self._bench(call, step, before)
            for name, array in bench.run(choice).items():
                arrays[name][...] = array
            if number == made:
                made += 1
                yield call, bench, choice

    def _bench(self, call: PlannedCall, step: PlacedLayer, tensors: Mapping[str, np.ndarray]) -> LayerBench:
        if step.layer.shares_rows:
            return SharedRowsBench(self.run, call, step, tensors)
        case = LayerCase(step.layer.name, step.op, checked_constants(step), step.layer.is_dense, call.problem, tensors)
        return LayerBench(case, self.run.target)

    def arrays(self, call: PlannedCall) -> dict[str, np.ndarray]:
        return {name: found.within(self._spaces[found.space][found.key]) for name, found in call.slices.items()}


def call_seconds(run: ModelRun) -> list[float]:
    """On the C target as they follow one another in a run. Elsewhere each call is repeated alone."""
    if not hasattr(run.plan.run, "timed"):
        return [bench.seconds(choice) for _, bench, choice in Trace(run)]
    outputs = {name: np.empty(shape, dtype) for name, (dtype, shape) in run.plan.sized.outputs.items()}
    timed = partial(run.plan.run.timed, run.held, outputs, np.empty(run.plan.run.workspace_bytes, np.uint8))
    runs = [timed() for _ in range(min(_TIMED_RUNS, math.ceil(1 / max(timed().sum(), 1e-6))))]
    return [statistics.median(times) for times in zip(*runs, strict=True)]


@dataclass(frozen=True)
class LayerTask(Task):
    case: Any  # a LayerCase

    def __str__(self) -> str:
        name, shape = self.case.name, self.case.shape
        return f"{self.case.op.name} {name if name.isprintable() else ascii(name)} {shape}"


def layer_tasks(runs: Iterable[ModelRun]) -> list[Task]:
    """One for each record that the runs would look up. What is not tuned comes first, and of that the most work."""
    tasks: dict[object, LayerTask] = {}
    for run in runs:
        for call, bench, _ in Trace(run):
            if len(bench.candidates) > 1:
                place = records.record_path(bench.tuning_key, call.problem)
                tasks.setdefault(place, LayerTask(bench.case, run.target, None))
    finished = {record.label for record in records.every_record() if record.finished}

    def order(task: Task) -> tuple[bool, int]:
        shape = cast(LayerTask, task).case.shape
        return task.label in finished, -shape.m * shape.n * shape.k

    return sorted(tasks.values(), key=order)
