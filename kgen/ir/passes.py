"""The programs of a map, a reduce or a pool as one graph, and the passes over a tile that compute it."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Program, Step
from kgen.ir.reductions import Combine

_WORTH_KEEPING = 8  # a value of this many steps is stored for a later pass, and a cheaper one is computed again


@dataclass(frozen=True)
class Reduction:
    number: int
    combine: Combine
    value: int
    skips_nan: bool = False


@dataclass(frozen=True)
class Pass:
    """Numbers are those of steps in the graph."""

    steps: tuple[int, ...]
    reductions: tuple[Reduction, ...] = ()  # none in the last pass, which writes the outputs
    stored: tuple[int, ...] = ()
    fetched: tuple[int, ...] = ()


@dataclass(frozen=True)
class Passes:
    graph: tuple[Step, ...]
    passes: tuple[Pass, ...]
    results: tuple[int, ...]  # one for each output slot
    streamed: frozenset[str]  # the slots that are read or written a vector at a time
    steps: int  # for each output, or each element of a reduce
    tap_steps: int  # for each tap of a pool
    has_parts: bool  # a row can be cut up: there is one pass of extremes, which is blind to place and length

    @property
    def kept(self) -> int:
        return sum(len(one.stored) for one in self.passes)


@lru_cache(maxsize=1024)
def as_nest(op: Op) -> Op:
    """An elementwise op is a map, or with a dynamic output a reduce."""
    return replace(op, yaml_kind="")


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
    plan, graph = epilogue(op), _Graph()
    if plan.program is None:
        return Passes((), (), (), frozenset([op.x.name, op.output.name]), 0, 0, False)
    reductions = [Reduction(n, stage.combine, graph.add(stage.program)) for n, stage in enumerate(plan.stages)]
    results = tuple(map(graph.add, (plan.program, *plan.grid)))
    reductions = list(map(graph.simplified, reductions))
    levels: list[int] = []
    for reduction in reductions:
        earlier = [graph.steps[step] for step in graph.needed([reduction.value])]
        levels.append(max((levels[int(s.detail or 0)] + 1 for s in earlier if s.primitive == "reduced"), default=0))
    groups = [[r for r in reductions if levels[r.number] == level] for level in sorted(set(levels))]

    passes: list[Pass] = []
    for group in (*groups, []):
        roots = [reduction.value for reduction in group] or results
        costly = {
            step: place
            for place, earlier_pass in reversed(list(enumerate(passes)))
            for step in earlier_pass.steps
            if op.kind == "reduce" and graph.cost(graph.needed([step])) >= _WORTH_KEEPING
        }
        steps = graph.needed(roots, costly)
        fetched = tuple(step for step in steps if step in costly)
        for step in fetched:
            source = passes[costly[step]]
            passes[costly[step]] = replace(source, stored=tuple(dict.fromkeys((*source.stored, step))))
        passes.append(Pass(steps, tuple(group), (), fetched))

    streamed = {str(step.detail) for step in graph.steps if step.primitive == "load" and "N" in step.axes}
    streamed |= {op.output.name} if op.kind != "reduce" or op.over[0] in op.output.layout else set()
    costs = [graph.cost(one.steps) + len(one.reductions) for one in passes]
    taps = costs.pop(0) if op.kind == "pool" else 0
    is_blind = not any(step.primitive in ("count", "position") for step in graph.steps)
    has_parts = op.kind == "reduce" and len(groups) == 1 and is_blind and all(r.combine != "sum" for r in reductions)
    return Passes(tuple(graph.steps), tuple(passes), results, frozenset(streamed), sum(costs), taps, has_parts)


class _Graph:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._results: set[int] = set()
        self._known: dict[Step, int] = {}

    def add(self, program: Program) -> int:
        places: list[int] = []
        for step in program.steps:
            step = replace(step, arguments=tuple(places[argument] for argument in step.arguments))
            if step not in self._known:
                self._known[step] = len(self.steps)
                self.steps.append(step)
            places.append(self._known[step])
        self._results.add(places[-1])
        return places[-1]

    def simplified(self, reduction: Reduction) -> Reduction:
        """An extreme that is only ever compared with 0, as a dynamic grid's are, need not count NaN as 0."""
        steps, step = self.steps, self.steps[reduction.value]
        if step.primitive != "if_nan" or step.arguments[0] != step.arguments[2] or reduction.combine == "sum":
            return reduction
        value, zero, _ = step.arguments
        result = [place for place, s in enumerate(steps) if (s.primitive, s.detail) == ("reduced", reduction.number)]
        uses = {(s.primitive, s.arguments) for s in steps if set(result) & set(s.arguments)}
        uses |= {("result", ())} if self._results.intersection(result) else set()
        is_blind = steps[zero] == Step("constant", detail=0.0) and uses == {(reduction.combine, (zero, *result))}
        return replace(reduction, value=value, skips_nan=True) if is_blind else reduction

    def needed(self, roots: Iterable[int], given: Container[int] = ()) -> tuple[int, ...]:
        live = set(roots)
        for index in range(max(live), -1, -1):
            if index in live and index not in given:
                live.update(self.steps[index].arguments)
        return tuple(sorted(live))

    def cost(self, steps: Iterable[int]) -> int:
        return sum("N" in self.steps[step].axes for step in steps)
