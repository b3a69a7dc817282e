"""The programs of a map, a reduce or a pool, as the passes over a tile that compute them.

A pass has one more source of values than a program: `kept` is the value that an earlier pass stored at place `detail`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Builder, Program, Step, Value
from kgen.ir.quantize import expanded
from kgen.ir.reductions import Stage, levels_of

_WORTH_KEEPING = 8  # a value of this many steps is stored for a later pass, and a cheaper one is computed again


@dataclass(frozen=True)
class Pass:
    """Its results are a value for each of its stages, or in the last pass each output slot, and then those stored."""

    program: Program
    stages: tuple[tuple[int, Stage], ...]  # with their numbers
    stored: tuple[int, ...]  # by place


@dataclass(frozen=True)
class Passes:
    passes: tuple[Pass, ...]
    streamed: frozenset[str]  # the slots that are read or written a vector at a time
    steps: int  # for each output, or each element of a reduce
    tap_steps: int  # for each tap of a pool
    has_parts: bool  # a row can be cut up: there is one pass of extremes, which is blind to place and length

    @property
    def kept(self) -> int:
        return sum(len(one.stored) for one in self.passes)


@lru_cache(maxsize=1024)
def as_pool(op: Op) -> Op | None:
    """A reduce that only collapses x is also a pool of one window, whose kernel has other axes in its lanes."""
    if op.kind != "reduce" or len(epilogue(op).stages) > 1:
        return None
    is_plain = not any(op.over[0] in slot.layout for slot in (*op.input_slots[1:], *op.output_slots))
    return replace(op, kind="pool") if is_plain and op.x.layout != op.over else None


def operand_slots(op: Op) -> tuple[Slot, ...]:
    """In the order of a job's slots."""
    return op.x.slot, op.output.slot, *op.input_slots[1:], *op.output_slots[1:]


@lru_cache(maxsize=1024)
def passes_of(op: Op) -> Passes:
    plan, builder = epilogue(op), Builder(op.is_integer)
    if plan.program is None:
        return Passes((), frozenset([op.x.name, op.output.name]), 0, 0, False)
    levels, stages = levels_of(plan.stages), list(enumerate(plan.stages))
    groups = [tuple(stage for stage in stages if levels[stage[0]] == level) for level in sorted(set(levels))]
    programs = [*([stage.program for _, stage in group] for group in groups), [plan.program, *plan.grid]]
    results = [[value for program in some for value in builder.add(program)] for some in programs]

    costly: dict[int, int] = {}  # by a value's index, the first pass that computes it
    for number, values in enumerate(results[:-1] if op.kind == "reduce" else ()):
        for value in builder.needed(*values):
            follows_one = any(argument in costly for argument in value.step.arguments)
            if follows_one or ("N" in value.step.axes and _cost(builder.finish(value)) >= _WORTH_KEEPING):
                costly.setdefault(value.index, number)
    passes = _with_kept_values(builder, results, costly)
    passes = [replace(one, stages=group) for one, group in zip(passes, (*groups, ()), strict=True)]

    steps = [step for one in passes for step in one.program.steps]
    streamed = {str(step.detail) for step in steps if step.primitive == "load" and "N" in step.axes}
    streamed |= {op.output.name} if op.kind != "reduce" or op.over[0] in op.output.layout else set()
    costs = [_cost(one.program) + len(one.stages) for one in passes]
    taps = costs.pop(0) if op.kind == "pool" else 0
    is_blind = not any(step.primitive in ("count", "position") for step in steps)
    has_parts = op.kind == "reduce" and len(groups) == 1 and is_blind and all(s.combine != "sum" for s in plan.stages)
    return Passes(tuple(passes), frozenset(streamed), sum(costs), taps, has_parts)


def _cost(program: Program) -> int:
    return sum("N" in step.axes for step in expanded(program).steps)


def _with_kept_values(builder: Builder, results: Sequence[Sequence[Value]], costly: Mapping[int, int]) -> list[Pass]:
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
                step = Step("kept", detail=places.setdefault(value.index, len(places)), axes=step.axes)
            values[value.index] = own.step(replace(step, arguments=tuple(values[a].index for a in step.arguments)))
        program = own.finish(*(values[root.index] for root in roots))
        passes.insert(0, Pass(program, (), tuple(places[index] for index in stored)))
    return passes
