"""Runs a table on the C target, in one native call."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from kgen.errors import index_out_of_range
from kgen.graph.execution import BufferSlice, ExecutionPlan
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.native_calls import NativeCall, native_calls
from kgen.graph.native_sources import foreseen_sources
from kgen.graph.program import LoweredGraph
from kgen.graph.runners import Arrays, loaded
from kgen.ir.arena import ALIGNMENT
from kgen.ir.problem import Problem
from kgen.runtime.backend import LoadedLayer, open_backend
from kgen.runtime.c import native
from kgen.runtime.c.backend import CBackend


class NativeRunner:
    """Compiles the kernels for all sizes at once."""

    def __init__(self, program: LoweredGraph, target: str) -> None:
        self.backend = cast(CBackend, open_backend(target))
        self.layers = {step: _layer(step, self.backend) for step in program.steps}
        native.load(foreseen_sources(program, self.backend, self.layers))
        self._inputs = tuple(program.graph.inputs)
        self._spare: list[np.ndarray] = []  # memory that runs have given back: fresh pages cost more than small layers

    def bind(self, table: ExecutionPlan) -> "NativeRun":
        return NativeRun(native_calls(table, self.backend, self.layers), table, self._inputs, self._spare)


def _layer(step: PlacedLayer, backend: CBackend) -> LoadedLayer:
    layer = loaded(step, backend)
    table = step.constants.get(step.op.x.name) if step.op.index else None
    if table is not None and table.flags.c_contiguous and table.flags.aligned:
        arrays = {**layer.packed.arrays, step.op.x.name: table}  # nothing changes a model's table, so it needs no copy
        return replace(layer, packed=replace(layer.packed, arrays=arrays))
    return layer


class NativeRun:
    """Its memory is the arena, after the workspace that all jobs share."""

    def __init__(self, calls: Sequence[NativeCall], table: ExecutionPlan, inputs: Sequence[str], spare: list) -> None:
        self.calls = calls  # native code holds only the addresses of their constants
        self._table, self._inputs, self._outputs, self._spare = table, inputs, tuple(table.outputs), spare
        workspace = max((call.job.workspace_bytes for call in calls), default=0)
        workspace += -workspace % ALIGNMENT
        self.memory_bytes = workspace + table.arena_bytes

        keys = [("arena", 0), *(("input", name) for name in inputs), *(("output", name) for name in self._outputs)]
        buffers = {key: number for number, key in enumerate(keys, 1)}
        native.load(source for call in calls for source in call.sources.values())
        self._words: list[int] = []
        for call in calls:
            indices = 0 if call.indices is None else call.indices.ctypes.data
            self._words += [ctypes.addressof(native.linked(call.job, call.sources)), indices, len(call.slots)]
            for slot in call.slots:
                if isinstance(slot, BufferSlice):
                    self._words += [buffers[slot.space, slot.key], slot.offset + workspace * (slot.space == "arena")]
                else:
                    self._words += [0, 0 if slot is None else slot.ctypes.data]
        self._run = self._sequence(0)

    def __call__(self, inputs: Arrays, outputs: Arrays) -> None:
        self._call(self._run, inputs, outputs)

    def timed(self, inputs: Arrays, outputs: Arrays) -> np.ndarray:
        """A run, and the seconds that each of its calls took."""
        clock = np.zeros(len(self.calls) + 1, np.int64)
        self._call(self._sequence(clock.ctypes.data), inputs, outputs)
        return np.diff(clock) / 1e9

    def _sequence(self, clock: int) -> native.Run:
        return native.built_in("kgen_sequence_method", [len(self.calls), clock, *self._words])

    def _call(self, run: native.Run, inputs: Arrays, outputs: Arrays) -> None:
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < self.memory_bytes:
            memory = np.empty(self.memory_bytes + ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % ALIGNMENT :]
        done = run(memory, *[inputs[name] for name in self._inputs], *[outputs[name] for name in self._outputs])
        if done == -1:
            raise MemoryError
        if done != len(self.calls):
            step, problem, _ = self._table.calls[cast(int, done)]
            index = memory[:8].view(np.int64).item()
            raise index_out_of_range(f"node {step.layer.name!r}", index, cast(Problem, problem).extent)
        self._spare.append(memory)
