"""A sequence of calls and the memory between them, for all sizes at once and for any target.

A prepared op, a model, a header and an op of the C library are each one `ExecutionPlan`.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.ir.arena import Arena, Lifetime, live_bytes, plan_arena
from kgen.ir.attributes import Attributes
from kgen.ir.binding import bind, output_shapes
from kgen.ir.dims import Assumption, Dim, Shape, Symbolic, assume, assuming, minimum, nominal, size_of, volume
from kgen.ir.op import Op
from kgen.ir.problem import Problem, Size, Strided
from kgen.ir.shapes import MAX_SIZE, ShapePattern
from kgen.ir.size_program import SizeProgram

Space = Literal["input", "output", "constant", "arena"]


class OpStage(NamedTuple):
    """One primitive op of those that a whole op is split into."""

    op: Op
    slots: Mapping[str, str]  # for each of its own, the whole op's name, or a temporary's, which starts with @
    reason: str = ""


class Advance(NamedTuple):
    """How much further a tensor lies in later steps of a loop than in its first."""

    each_step: Size
    odd_steps: Size

    def at(self, step: int) -> Size:
        return step * self.each_step + step % 2 * self.odd_steps


STILL = Advance(0, 0)


class CallLoop(NamedTuple):
    """The calls from `first` up to `end` run `count` times. No loop holds another."""

    first: int
    end: int
    count: Size  # type: ignore[assignment]


class BufferSlice(NamedTuple):
    """The flat array that a kernel gets for one slot. The call's problem has the strides."""

    space: Space
    key: str | int  # the name of an input or an output, or the number of a constant or a temporary
    offset: Size  # in bytes
    bytes: Size
    dtype: np.dtype
    advance: Advance = STILL  # in bytes

    def within(self, buffer: np.ndarray) -> np.ndarray:
        """As a view of the dense array that it is a slice of."""
        return buffer.reshape(-1).view(np.uint8)[self.offset : self.offset + self.bytes].view(self.dtype)


class PlannedCall(NamedTuple):
    name: str  # as an error calls it
    layer: int  # the number of the layer that holds its constants
    problem: Problem
    slices: Mapping[str, BufferSlice]  # for every slot but those constants


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    """No call writes to memory that it reads, but for the output of a scatter. Temporaries share an arena."""

    inputs: ShapePattern  # the values of its symbols are the `sizes` of a run
    calls: tuple[PlannedCall, ...]
    outputs: Mapping[str, tuple[np.dtype, Shape]]
    temporaries: tuple[Dim, ...]  # the bytes of each
    assumptions: frozenset[Assumption]
    constants: Callable[[Sequence[int]], tuple[np.ndarray, ...]] = lambda sizes: ()  # those that follow the sizes
    loops: tuple[CallLoop, ...] = ()
    state: frozenset[str] = frozenset()  # the inputs that it uses where they lie, and may update there

    @cached_property
    def lifetimes(self) -> list[Lifetime]:
        """Of the temporaries."""
        spans: dict[str | int, tuple[int, int]] = {}
        for index, call in enumerate(self.calls):
            for found in call.slices.values():
                if found.space == "arena":
                    spans[found.key] = spans.get(found.key, (index,))[0], index
        for first, end, _ in self.loops:  # what reaches into a loop from outside must last through all its steps
            for key, (start, last) in spans.items():
                if (first <= start < end) != (first <= last < end):
                    spans[key] = min(start, first), max(last, end - 1)
        return [Lifetime(size, *spans.get(key, (0, 0))) for key, size in enumerate(self.temporaries)]

    @cached_property
    def compiled(self) -> tuple[SizeProgram, Arena]:
        """What checks the assumptions and places the temporaries."""
        program = SizeProgram(self.inputs.symbols)
        for assumption in sorted(self.assumptions, key=str):
            program.require(assumption)
        return program, plan_arena(self.lifetimes, program)

    def holds(self, sizes: Sequence[int]) -> bool:
        return self.compiled[0].evaluate(sizes) is not None

    def problems_at(self, sizes: Sequence[int]) -> dict[int, Problem]:
        """Of the calls that have something to write, by their numbers. The plan must hold for the sizes."""
        values = dict(zip(self.inputs.symbols, sizes, strict=True))
        problem_at = cache(lambda problem: problem.at(values))  # models repeat their blocks
        problems = (problem_at(call.problem) for call in self.calls)
        idle = {
            number for first, end, count in self.loops if not size_of(count, values) for number in range(first, end)
        }
        return {number: each for number, each in enumerate(problems) if not each.is_empty and number not in idle}

    def at(self, sizes: Sequence[int]) -> SizedPlan | None:
        """None if the plan does not hold for these sizes."""
        program, arena = self.compiled
        if (registers := program.evaluate(sizes)) is None:
            return None
        values = dict(zip(self.inputs.symbols, sizes, strict=True))
        number = cache(partial(size_of, sizes=values))

        def slice_at(found: BufferSlice) -> BufferSlice:
            length = number(found.bytes)
            found = found._replace(offset=length and number(found.offset), bytes=length)
            if found.advance != STILL:
                found = found._replace(advance=Advance(*map(number, found.advance)))
            if found.space != "arena":
                return found
            return found._replace(key=0, offset=found.offset + registers[arena.offsets[int(found.key)]])

        calls, problems = [], self.problems_at(sizes)
        places = partial(bisect_left, list(problems))
        loops = [CallLoop(places(first), places(end), number(count)) for first, end, count in self.loops]
        for index, problem in problems.items():
            name, layer, _, slices = self.calls[index]
            calls.append(PlannedCall(name, layer, problem, {slot: slice_at(found) for slot, found in slices.items()}))
        outputs = {name: (dtype, tuple(map(number, shape))) for name, (dtype, shape) in self.outputs.items()}
        live = live_bytes([buffer._replace(bytes=number(buffer.bytes)) for buffer in self.lifetimes])
        loops = [loop for loop in loops if loop.first < loop.end]
        return SizedPlan(values, tuple(calls), self.constants(sizes), outputs, registers[arena.bytes], live, loops)


class SizedPlan(NamedTuple):
    """An execution plan in numbers, without its empty calls. The temporaries are slices of one buffer, the arena."""

    sizes: Mapping[str, int]
    calls: tuple[PlannedCall, ...]
    constants: tuple[np.ndarray, ...]  # dense
    outputs: Mapping[str, tuple[np.dtype, tuple[int, ...]]]
    arena_bytes: int  # the kernels' own workspace is not counted
    live_bytes: int  # of the largest set of temporaries that are alive at once
    loops: Sequence[CallLoop] = ()

    def runs(self) -> Iterator[CallLoop]:
        """All calls in order, as the loops and the stretches between them, which run once."""
        done = 0
        for loop in (*self.loops, CallLoop(len(self.calls), len(self.calls), 1)):
            yield from (run for run in (CallLoop(done, loop.first, 1), loop) if run.first < run.end)
            done = loop.end

    def unrolled(self) -> Iterator[tuple[int, PlannedCall]]:
        """Each call with its number, as often as it runs, and with its slices where they then lie."""
        for first, end, count in self.runs():
            yield from enumerate(self.calls[first:end], first)
            for step, number in product(range(1, count), range(first, end)):
                slices = self.calls[number].slices.items()
                moved = {name: found._replace(offset=found.offset + found.advance.at(step)) for name, found in slices}
                yield number, self.calls[number]._replace(slices=moved)


def span(tensor: Strided) -> tuple[Dim, Dim]:
    """The first element that a tensor touches, and how many there are up to its last."""
    first, count = tensor.offset, 1
    if tensor.strides == Strided.dense(tensor.shape).strides:
        return first, volume(tensor.shape)
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        reach, is_backward = (size - 1) * stride, nominal(stride) < 0
        assume(-stride if is_backward else stride, ">=")
        first, count = (first + reach, count - reach) if is_backward else (first, count + reach)
    if count == volume(tensor.shape) or 0 in tensor.shape:
        return first, volume(tensor.shape)
    return first, count * minimum(volume(size for size in tensor.shape if isinstance(size, Symbolic)), 1)


def bind_within_limits(
    op: Op, tensors: Mapping[str, Strided], attributes: Attributes, packed: frozenset[str]
) -> tuple[Problem, ...]:
    """As `bind`. Loops that were merged must be no longer than an axis may be, but those of a map count in 64 bits."""
    problems = bind(op, tensors, attributes, packed)
    for problem in problems:
        for size in (problem.k, *(problem.sizes if op.kind != "map" else ())):
            if not assume(MAX_SIZE - size, ">="):
                raise TensorError(f"{op.name} was given an axis of {size}; the limit is {MAX_SIZE}")
    return problems


def op_plan(
    stages: Sequence[OpStage],
    tensors: Mapping[str, Strided],
    constants: Mapping[str, Shape],
    attributes: Attributes,
    inputs: ShapePattern | None = None,
) -> ExecutionPlan:
    """The plan of one op, with a layer for each stage.

    `tensors` has the inputs of a call, and any output that is not dense. Their symbols are those of `inputs`.
    """
    places = {**tensors, **{name: Strided.dense(shape) for name, shape in constants.items()}}
    outputs: dict[str, tuple[np.dtype, Shape]] = {}
    slices: dict[str, BufferSlice] = {}
    temporaries: list[Dim] = []
    calls = []

    def whole(space: Space, key: str | int, name: str, dtype: np.dtype) -> BufferSlice:
        return BufferSlice(space, key, 0, sum(span(places[name])) * dtype.itemsize, dtype)

    with assuming() as assumptions:
        for layer, (op, names, _) in enumerate(stages):
            written = {slot.name: slot.dtype.numpy for slot in op.output_slots}
            read = {slot: places[name].shape for slot, name in names.items() if op.is_scatter or slot not in written}
            for slot, shape in output_shapes(op, read, attributes).items():
                name, dtype = names[slot], written[slot]
                places.setdefault(name, Strided.dense(shape))
                if name.startswith("@"):
                    slices[name] = whole("arena", len(temporaries), name, dtype)
                    temporaries.append(slices[name].bytes)
                else:
                    slices[name], outputs[name] = whole("output", name, name, dtype), (dtype, shape)

            dtypes = {slot.name: slot.dtype.numpy for slot in op.input_slots}  # the others are bytes of a format
            given = {
                slot: slices.get(name) or whole("input", name, name, dtypes.get(slot, np.dtype(np.uint8)))
                for slot, name in names.items()
                if name not in constants
            }
            own = {slot: places[name] for slot, name in names.items()}
            problems = bind_within_limits(op, own, attributes, frozenset(names) - set(given))
            calls += [PlannedCall(op.name, layer, problem, given) for problem in problems]
    return ExecutionPlan(inputs or ShapePattern({}), tuple(calls), outputs, tuple(temporaries), frozenset(assumptions))
