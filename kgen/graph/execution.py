"""A program for one set of input shapes: a table of op calls and arena offsets, the same for every target."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kgen.emitters.matrices import check_sum_length
from kgen.errors import TensorError
from kgen.graph.evaluate import values_of
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.lowering.views import Buffer
from kgen.graph.program import LoweredGraph
from kgen.ir.arena import Lifetime, live_bytes, plan_arena
from kgen.ir.attributes import read_attributes
from kgen.ir.dims import shape_of, size_of
from kgen.ir.plan import bind_within_limits
from kgen.ir.problem import Problem, Strided
from kgen.ir.size_program import SizeProgram


class BufferSlice(NamedTuple):
    """The dense array that a kernel gets for one slot. A nest's is flat, and its problem has the strides."""

    space: str  # "input", "output", "constant" or "arena"
    key: str | int  # the input's or the output's name, or the index in `ExecutionPlan.constants`; 0 in the arena
    offset: int  # in bytes
    dtype: np.dtype
    shape: tuple[int, ...]


class PlannedCall(NamedTuple):
    step: PlacedLayer
    shape: Problem  # what the step's backend plans for
    places: Mapping[str, BufferSlice]  # for every slot but the step's constants


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    """A step with nothing to write has no call. No call writes to memory that it reads."""

    sizes: Mapping[str, int]
    calls: tuple[PlannedCall, ...]
    constants: tuple[np.ndarray, ...]  # dense; what depends on the sizes alone, such as positions and causal masks
    outputs: Mapping[str, tuple[np.dtype, tuple[int, ...]]]
    arena_bytes: int  # offsets are multiples of `arena.ALIGNMENT`; the kernels' own workspace is not counted
    live_bytes: int  # of the largest set of tensors that are alive at once


def make_table(program: LoweredGraph, sizes: Mapping[str, int]) -> ExecutionPlan:
    firsts = dict.fromkeys(program.alike.values())
    shapes = {step: call_shapes(step, sizes) for step in firsts}
    reaches = {step: _reaches(step, sizes) for step in firsts}
    work = [(step, shape) for step, first in program.alike.items() for shape in shapes[first]]
    for step, shape in work:
        if step.op.is_gemm and step.op.w.name not in step.constants:
            with _in(step):
                check_sum_length(step.op, step.constants, shape.k)
    spans: dict[Buffer, tuple[int, int]] = {}
    for index, (step, _) in enumerate(work):
        for view in step.views.values():
            spans[view.buffer] = spans.get(view.buffer, (index,))[0], index
    scratch = [buffer for buffer in spans if buffer.space == "arena"]
    lifetimes = [Lifetime(size_of(buffer.bytes, sizes), *spans[buffer]) for buffer in scratch]
    arena = plan_arena(lifetimes, size_program := SizeProgram(()))
    registers = size_program.evaluate(()) or []
    offsets = {buffer: registers[offset] for buffer, offset in zip(scratch, arena.offsets, strict=True)}
    contents = {buffer: buffer.content for buffer in spans if buffer.content}
    indices = {buffer: index for index, buffer in enumerate(contents)}

    def places(step: PlacedLayer) -> dict[str, BufferSlice]:
        found = {}
        for name, view in step.views.items():
            buffer, (start, shape) = view.buffer, reaches[program.alike[step]][name]
            key = 0 if buffer in offsets else indices.get(buffer, buffer.name)
            first = 0 if 0 in shape else start + size_of(view.offset, sizes)
            offset = offsets.get(buffer, 0) + first * view.dtype.itemsize
            found[name] = BufferSlice(buffer.space, key, offset, view.dtype, shape)
        return found

    calls = tuple(PlannedCall(step, shape, places(step)) for step, shape in work)
    constants = tuple(
        np.require(array, requirements=["C", "A"]) for array in values_of(list(contents.values()), {}, sizes)
    )
    outputs = {name: (node.dtype, shape_of(node.shape, sizes)) for name, node in program.graph.outputs.items()}
    return ExecutionPlan(sizes, calls, constants, outputs, registers[arena.bytes], live_bytes(lifetimes))


def _span(tensor: Strided) -> tuple[int, int]:
    """The first element that a view touches, and how many there are up to the last."""
    if 0 in tensor.shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return tensor.offset + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1


def _reaches(step: PlacedLayer, sizes: Mapping[str, int]) -> dict[str, tuple[int, tuple[int, ...]]]:
    """For each view, where its `BufferSlice` starts from its own offset, and the shape of that."""
    found = {}
    for name, view in step.views.items():
        tensor = view.at(sizes)
        start, count = _span(tensor._replace(offset=0))
        found[name] = start, (count,) if tensor.shape else tensor.shape
    return found


def call_shapes(step: PlacedLayer, sizes: Mapping[str, int]) -> Sequence[Problem]:
    """One for each call that the step makes."""
    op = step.op
    tensors = {name: view.at(sizes) for name, view in step.views.items()}
    with _in(step):
        tensors = {name: t._replace(offset=t.offset - _span(t)[0]) for name, t in tensors.items()}
        shapes = {name: array.shape for name, array in step.constants.items() if not (op.format and name == op.w.name)}
        if op.format:
            shapes[op.w.name] = tensors[op.output.name].shape[1], tensors[op.x.name].shape[1]
        tensors |= {name: Strided.dense(shape) for name, shape in shapes.items()}
        return bind_within_limits(op, tensors, read_attributes(op, step.attributes(sizes)), frozenset(shapes))


@contextmanager
def _in(step: PlacedLayer) -> Iterator[None]:
    try:
        yield
    except TensorError as error:
        raise TensorError(f"node {step.layer.name!r}: {error}") from None
