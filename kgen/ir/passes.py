"""The programs of a map, a reduce or a pool, as the passes over a tile that compute them.

A pass has one more source of values than a program: `kept` is the value that an earlier pass stored at place `detail`.
A row function takes the row that its pass stored, and leaves its results at a place too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import cast

from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Builder, Program, Step, Value
from kgen.ir.quantize import expanded
from kgen.ir.reductions import SELECTIONS, RowStage, Stage, levels_of
from kgen.ir.rows import reads_output, tables

_WORTH_KEEPING = 8  # a value of this many steps is stored for a later pass, and a cheaper one is computed again
_ROW_STEPS = 16  # about what a row function costs for each element


@dataclass(frozen=True)
class RowCall:
    """A row function, from one place to another. Only a selection does not work in place."""

    stage: RowStage
    source: int
    result: int


@dataclass(frozen=True)
class Pass:
    """Its results are a value for each of its stages, or in the last pass each output slot, and then those stored."""

    program: Program
    stages: tuple[tuple[int, Stage], ...]  # with their numbers
    stored: tuple[int, ...]  # by place
    row_calls: tuple[RowCall, ...] = ()  # that follow it
    is_selected: bool = False  # whether it goes over the output's columns, as all do after a selection


@dataclass(frozen=True)
class Passes:
    passes: tuple[Pass, ...]
    streamed: frozenset[str]  # the slots that are read or written a vector at a time
    steps: int  # for each output, or each element of a reduce
    tap_steps: int  # for each tap of a pool
    has_parts: bool  # a row can be cut up: there is one pass of extremes, which is blind to place and length

    @property
    def row_calls(self) -> tuple[RowCall, ...]:
        return tuple(call for one in self.passes for call in one.row_calls)

    @property
    def kept(self) -> int:
        return len({*(place for one in self.passes for place in one.stored), *(call.result for call in self.row_calls)})


@lru_cache(maxsize=1024)
def as_pool(op: Op) -> Op | None:
    """A reduce that only collapses x is also a pool of one window, whose kernel has other axes in its lanes."""
    if not op.collapses or op.is_scatter or len(epilogue(op).stages) > 1:
        return None
    is_plain = not any(op.over[0] in slot.layout for slot in (*op.input_slots[1:], *op.output_slots))
    return replace(op, kind="pool") if is_plain and op.x.layout != op.over else None


def operand_slots(op: Op) -> tuple[Slot, ...]:
    """In the order of a job's slots. An output that is read is there again, as the last."""
    return op.x.slot, op.output.slot, *op.input_slots[1:], *op.output_slots[1:], *op.output_slots * reads_output(op)


@lru_cache(maxsize=1024)
def passes_of(op: Op) -> Passes:
    plan, builder = epilogue(op), Builder(op.is_integer)
    if plan.program is None:
        return Passes((), frozenset([op.x.name, op.output.name]), 0, 0, False)
    stages = [*plan.stages, *[RowStage("encode", plan.program)] * bool(op.encodes)]
    levels, calls = levels_of(stages), _row_calls(stages)
    if op.encodes:
        levels[-1] = max(levels[:-1], default=-1) + 1
    numbered = sorted(enumerate(stages), key=lambda pair: pair[0] in calls)
    groups = [[pair for pair in numbered if levels[pair[0]] == level] for level in sorted(set(levels))]
    programs = [[stage.program for _, stage in group] for group in groups]
    if not op.encodes:
        groups, programs = [*groups, []], [*programs, [plan.program, *plan.grid]]

    def fetched(step: Step, arguments: Sequence[Value]) -> Value | None:
        call = calls.get(cast(int, step.detail)) if step.primitive == "reduced" else None
        return builder.step(Step("kept", detail=call.result, axes=step.axes)) if call else None

    results = [[value for program in some for value in builder.add(program, fetched)] for some in programs]

    costly: dict[int, int] = {}  # by a value's index, the first pass that computes it
    for number, values in enumerate(results[:-1] if op.kind == "reduce" else ()):
        for value in builder.needed(*values):
            follows_one = any(argument in costly for argument in value.step.arguments)
            if follows_one or ("N" in value.step.axes and _cost(builder.finish(value)) >= _WORTH_KEEPING):
                costly.setdefault(value.index, number)
    passes, is_selected = [], False
    first_place = max((call.result + 1 for call in calls.values()), default=0)
    for one, group in zip(_with_kept_values(builder, results, costly, first_place), groups, strict=True):
        own = tuple(calls[number] for number, _ in group if number in calls)
        totals = tuple((number, stage) for number, stage in group if isinstance(stage, Stage))
        passes.append(Pass(one.program, totals, (*(call.source for call in own), *one.stored), own, is_selected))
        is_selected |= any(call.stage.function in SELECTIONS for call in own)

    steps = [step for one in passes for step in one.program.steps]
    streamed = {str(step.detail) for step in steps if step.primitive == "load" and "N" in step.axes}
    streamed |= {tensor.name for tensor in (*tables(op), *[op.output] * (not op.collapses))}
    costs = [_cost(one.program) + len(one.stages) + _ROW_STEPS * len(one.row_calls) for one in passes]
    taps = costs.pop(0) if op.kind == "pool" else 0
    is_blind = not any(step.primitive in ("count", "position") for step in steps)
    are_extremes = all(isinstance(stage, Stage) and stage.combine != "sum" for stage in stages)
    has_parts = op.kind == "reduce" and len(groups) == 2 and is_blind and are_extremes and not op.is_scatter
    return Passes(tuple(passes), frozenset(streamed), sum(costs), taps, has_parts)


def _row_calls(stages: Sequence[Stage | RowStage]) -> dict[int, RowCall]:
    """By the number of the stage."""
    calls, place = {}, 0
    for number, stage in enumerate(stages):
        if isinstance(stage, RowStage):
            calls[number] = RowCall(stage, place, place + (stage.function in SELECTIONS))
            place = calls[number].result + 1
    return calls


def _cost(program: Program) -> int:
    return sum("N" in step.axes for step in expanded(program).steps)


def _with_kept_values(
    builder: Builder, results: Sequence[Sequence[Value]], costly: Mapping[int, int], first_place: int
) -> list[Pass]:
    """From the last pass back, since a pass stores only what a later one fetches."""
    places: dict[int, int] = {}  # by a value's index
    passes: list[Pass] = []
    for number in reversed(range(len(results))):
        stored = [index for index in places if costly[index] == number]
        roots = [*results[number], *map(builder.at, stored)]
        earlier = {index for index, first in costly.items() if first < number}
        own, values = Builder(builder.is_integer), dict[int, Value]()
        for value in builder.needed(*roots, given=earlier):
            step = value.step
            if value.index in earlier:
                step = Step("kept", detail=places.setdefault(value.index, first_place + len(places)), axes=step.axes)
            values[value.index] = own.step(replace(step, arguments=tuple(values[a].index for a in step.arguments)))
        program = own.finish(*(values[root.index] for root in roots))
        passes.insert(0, Pass(program, (), tuple(places[index] for index in stored)))
    return passes
