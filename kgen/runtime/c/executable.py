"""Runs an execution plan on this processor. New sizes take one native call to plan, and each run is one more."""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kgen.emitters.c.attention_records import AttentionSlot
from kgen.emitters.c.layer_kernels import LayerKernels
from kgen.emitters.c.plan_records import FIXED, GroupJob, PlanWriter, RunStatus
from kgen.emitters.c.planner_records import PlanStatus, Processor
from kgen.errors import TensorError, index_out_of_range, value_out_of_range
from kgen.ir.plan import ExecutionPlan, PlannedCall
from kgen.ir.problem import Choice
from kgen.runtime import records
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.c import native, planner
from kgen.runtime.memory import spare_bytes
from kgen.runtime.selection import check_pinned, ranked, records_key

Arrays = Mapping[str, np.ndarray]

# Sizes decide which of a few kernels runs: one for each small count of rows, one that reads x in place, and so on.
_TRIAL_SIZES = (*range(1, 17), 32, 224)


class NativeExecutable:
    """It keeps nothing for a set of sizes. With `checks_indices`, a gather's indices are checked before it runs."""

    def __init__(
        self,
        backend: Backend,
        processor: Processor,
        plan: ExecutionPlan,
        layers: Sequence[LoadedLayer],
        kernels: Sequence[LayerKernels],
        pinned: Mapping[int, Choice],
        checks_indices: bool = False,
    ) -> None:
        """`kernels` has those of each call."""
        self.backend, self.plan, self.layers, self.pinned = backend, plan, layers, pinned
        used = dict.fromkeys(found[:2] for call in plan.calls for found in call.slices.values())
        keys = {space: [key for where, key in used if where == space] for space in ("input", "output", "constant")}
        self.keys: Mapping[str, Any] = keys
        self.inputs, self.outputs, self.constants = map(_getter, keys.values())
        writer = PlanWriter(plan, [(space, key) for space, own in keys.items() for key in own])
        for call, own in zip(plan.calls, kernels, strict=True):
            writer.add(call, own, self._constant, pinned.get(call.layer))
        self._groups = writer.groups

        self._shapes: dict[tuple[int, ...], list[str]] = {}  # the outputs of each shape, which is in registers
        for name, (_, shape) in plan.outputs.items():
            self._shapes.setdefault(tuple(map(writer.program.register, shape)), []).append(name)
        self._record = writer.record(checks_indices=checks_indices)
        self._generation = -1
        self._jobs_bytes = len(self._groups) * ctypes.sizeof(GroupJob)
        self._state_bytes = self._jobs_bytes + 8 * (len(writer.program) + 1)
        self._pack_sizes = struct.Struct(f"{len(plan.inputs.symbols)}q").pack
        self._plan_sizes = native.built_in("kgen_plan_method", [ctypes.addressof(self._record)], bytes(processor))
        self.run = self.runner(0)

    def _constant(self, call: PlannedCall, name: str) -> tuple[int, int]:
        return FIXED, self.layers[call.layer].packed.arrays[name].ctypes.data

    def runner(self, clock: int) -> native.Run:
        """A function of a state, a workspace and the buffers. `clock` is 0, or where the calls' times go."""
        return native.built_in("kgen_run_method", [ctypes.addressof(self._record), clock])

    def _read_tuning_records(self) -> None:
        generation, has_records = records.generation(), records.has_any()
        for number, (_, call) in enumerate(self._groups):
            group = self._record.groups[number]
            if choice := self.pinned.get(call.layer):
                group.pinned = ctypes.pointer(planner.schedule_of(choice))
            elif has_records:
                key = records_key(self.backend, self.layers[call.layer], call.problem)
                tuned = planner.tuned_schedules(key, call.problem)
                group.tuned_count = 0  # first, since another thread may plan between these lines
                group.tuned, group.tuned_count = tuned, len(tuned)
        self._generation = generation

    def at(self, sizes: Sequence[int]) -> NativeRun | None:
        if self._generation != records.generation():
            self._read_tuning_records()
        if self.pinned and self.plan.holds(sizes):
            self.choices(sizes)  # raises if one is no candidate
        state, packed = np.empty(self._state_bytes, np.uint8), self._pack_sizes(*sizes)
        while (workspace_bytes := self._plan_sizes(state, packed)) == -RunStatus.NEEDS_VARIANTS:
            planner.load_variants(self._missing(state))
        return NativeRun(self, sizes, state, workspace_bytes) if workspace_bytes >= 0 else None

    def choices(self, sizes: Sequence[int]) -> list[Choice]:
        found = []
        for number, problem in self.plan.problems_at(sizes).items():
            layer = self.plan.calls[number].layer
            check_pinned(self.backend, self.layers[layer], problem, pinned := self.pinned.get(layer))
            found.append(pinned or ranked(self.backend, self.layers[layer], problem)[0])
        return found

    def _missing(self, state: np.ndarray) -> Iterator[tuple[LayerKernels, int]]:
        jobs = (GroupJob * len(self._groups)).from_buffer(state.data)
        for (kernels, _), planned in zip(self._groups, jobs, strict=True):
            if planned.status == PlanStatus.NEEDS_VARIANT:
                yield kernels, planned.job.variant

    def load_for_all_sizes(self) -> None:
        """Compiles side by side what small and large sizes need, so that a new batch or length waits for nothing."""
        self._read_tuning_records()
        state, count = np.empty(self._state_bytes, np.uint8), len(self.plan.inputs.symbols)
        missing: list[tuple[LayerKernels, int]] = []
        pairs = [pair for size in _TRIAL_SIZES for pair in ((size, size), (1, size), (size, 1))]
        for sizes in dict.fromkeys((first, *[other] * count)[:count] for first, other in pairs):
            if self._plan_sizes(state, self._pack_sizes(*sizes)) == -RunStatus.NEEDS_VARIANTS:
                missing += self._missing(state)
        planner.load_variants(missing)

    def output_shapes(self, state: np.ndarray) -> dict[str, tuple[int, ...]]:
        registers, shapes = state.data[self._jobs_bytes :].cast("q"), dict[str, tuple[int, ...]]()
        for shape, names in self._shapes.items():
            shapes |= dict.fromkeys(names, tuple([registers[size] for size in shape]))
        return shapes


def _getter(keys: Sequence[Any]) -> Callable[[Any], Sequence[np.ndarray]]:
    if len(keys) == 1:
        return lambda arrays: (arrays[keys[0]],)
    return operator.itemgetter(*keys) if keys else lambda arrays: ()


class NativeRun:
    """Its state holds a job for each group of calls."""

    __slots__ = ("_constants", "_owner", "_sizes", "_state", "workspace_bytes")

    def __init__(self, owner: NativeExecutable, sizes: Sequence[int], state: np.ndarray, workspace_bytes: int) -> None:
        self._owner, self._sizes, self._state, self.workspace_bytes = owner, sizes, state, workspace_bytes
        self._constants = owner.constants(owner.plan.constants(sizes))

    @property
    def output_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self._owner.output_shapes(self._state)

    @property
    def choices(self) -> list[Choice]:
        return self._owner.choices(self._sizes)

    def direct(self) -> tuple[native.Run, Sequence[str], Sequence[str]] | None:
        owner = self._owner
        return None if self._constants else (partial(owner.run, self._state), owner.keys["input"], owner.keys["output"])

    def __call__(self, inputs: Arrays, outputs: Arrays, workspace: Any, memory: object) -> None:
        owner = self._owner
        if workspace is None:
            workspace = spare_bytes(self.workspace_bytes)
        status = owner.run(self._state, workspace, *owner.inputs(inputs), *owner.outputs(outputs), *self._constants)
        if status:
            raise self._fault(status, workspace)

    def timed(self, inputs: Arrays, outputs: Arrays, workspace: np.ndarray) -> np.ndarray:
        """A run, and the seconds that each call took that has something to write."""
        owner = self._owner
        clock = np.zeros(len(owner.plan.calls), np.int64)
        buffers = *owner.inputs(inputs), *owner.outputs(outputs), *self._constants
        if status := owner.runner(clock.ctypes.data)(self._state, workspace, *buffers):
            raise self._fault(status, workspace)
        return clock[list(owner.plan.problems_at(self._sizes))] / 1e9

    def _fault(self, status: int, workspace: np.ndarray) -> Exception:
        if status == RunStatus.BAD_INDEX:
            native.runtime().kgen_bad_index(found := (ctypes.c_int64 * 7)())
            call = self._owner.plan.calls[found[0]]
            if call.problem.kind == "attention":
                return value_out_of_range(call.name, AttentionSlot(found[3]).name.lower(), *found[4:])
            return index_out_of_range(call.name, *found[1:3])
        if status == RunStatus.SHORT_WORKSPACE:
            return TensorError(f"workspace has {workspace.nbytes} bytes; this call needs {self.workspace_bytes}")
        return MemoryError()
