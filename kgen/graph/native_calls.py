"""A table as the jobs of the C target. This compiles none of them, so a header is written from the same records."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kgen.emitters.c.records import Job
from kgen.emitters.source import Source
from kgen.graph.execution import BufferSlice, ExecutionPlan, PlannedCall
from kgen.graph.lowering.placement import PlacedLayer
from kgen.ir.passes import operand_slots
from kgen.ir.problem import Choice, Problem
from kgen.runtime.backend import LoadedLayer
from kgen.runtime.c.backend import CBackend
from kgen.runtime.selection import ranked


class NativeCall(NamedTuple):
    """What `run_job` takes. It needs `job.workspace_bytes`, which all the calls of a run may share."""

    step: PlacedLayer
    choice: Choice
    job: Job
    sources: Mapping[str, Source]  # by the job's name for each function; a source's name is its symbol
    slots: tuple[
        np.ndarray | BufferSlice | None, ...
    ]  # an array is a dense constant: packed weights, or sizes and strides
    indices: np.ndarray | None  # a gather's `index_layout`, by which its indices are checked before it runs


def native_calls(
    table: ExecutionPlan, backend: CBackend, layers: Mapping[PlacedLayer, LoadedLayer]
) -> list[NativeCall]:
    """No slot is a `BufferSlice` among the table's constants: those come as arrays of bytes."""
    choices: dict[int, Choice] = {}  # steps that are alike share their shapes
    for step, shape, _ in table.calls:
        if id(shape) not in choices:
            choices[id(shape)] = ranked(backend, layers[step], shape)[0]
    return [native_call(call, table, backend, layers[call.step], choices[id(call.shape)]) for call in table.calls]


def native_call(
    call: PlannedCall, table: ExecutionPlan, backend: CBackend, layer: LoadedLayer, choice: Choice
) -> NativeCall:
    job, sources, named = backend.job_call(layer, call.shape, choice)
    slots = tuple(_found(call.places[slot], table) if isinstance(slot, str) else slot for slot in named)
    return NativeCall(call.step, choice, job, sources, slots, _index_layout(call))


def _index_layout(call: PlannedCall) -> np.ndarray | None:
    op, problem = call.step.op, call.shape
    if not (op.index and isinstance(problem, Problem)):
        return None
    view, size = problem.view(op.index.name), op.index.dtype.size
    axes = [(length, stride * size) for length, stride in zip(problem.sizes, view.strides, strict=True) if stride]
    head = operand_slots(op).index(op.index.slot), view.offset * size, size, problem.extent, len(axes) or 1
    return np.array([*head, *itertools.chain(*axes or [(1, 0)])], np.int64)


def _found(place: BufferSlice, table: ExecutionPlan) -> np.ndarray | BufferSlice:
    if place.space != "constant":
        return place
    return table.constants[int(place.key)].reshape(-1).view(np.uint8)[place.offset :]
