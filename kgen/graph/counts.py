"""Sizes that only a run decides, such as how many boxes a detector keeps.

Each is a symbol, and an output of the graph under the same name. A graph runs in stages: one computes a count, and
the next is planned for it as for any other size.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from kgen.graph import ops
from kgen.graph.elementwise import I64
from kgen.graph.ir import Graph, Node
from kgen.graph.loops import StepsDiffer
from kgen.graph.lowering.statics import Statics
from kgen.ir.dims import Dim, NeedsSizes, Shape, symbol, symbols_of


class NeedsCounts(NeedsSizes):
    """The rest of the graph can be built only for numbers in the place of its counts, as a branch can."""


class Counts:
    """Those that a front end has met. Where `shapes` has a count's name, that one size takes the symbol's place."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self._names: dict[Node, str] = {}  # all layers of a decoder read one length
        self.nodes: dict[str, Node] = {}
        self._steps: Dim | None = None  # of the loop whose one body is being read

    @contextmanager
    def in_body(self, steps: Dim) -> Iterator[None]:
        """A new count may differ from step to step there, so the loop must be unrolled. With no steps it is 0."""
        outer, self._steps = self._steps, steps
        try:
            yield
        finally:
            self._steps = outer

    def size(self, source: str, number: Node) -> Dim:
        """A negative number counts as 0."""
        if self._steps is not None and number not in self._names:
            if self._steps == 0:
                return 0
            raise StepsDiffer(f"a step decides the size of {source}")
        if (name := self._names.setdefault(number, f"count of {source}")) in self._shapes:
            return self._shapes[name][0]
        self.nodes[name] = ops.apply("max", ops.cast(ops.reshape(number, ()), I64), 0)
        return symbol(name)


def stages(graph: Graph) -> list[Graph]:
    """Each needs only the counts of those before it. Its inputs are the graph's, or outputs of those before it."""
    if not graph.counts:
        return [graph]
    counted, statics = {name: graph.outputs[name] for name in graph.counts}, Statics()
    stage_of: dict[Node, int] = {}

    def first_with(sizes: object) -> int:
        return max((stage_of[counted[name]] + 1 for name in symbols_of(sizes) if name in counted), default=0)

    nodes = graph.with_outputs({**counted, **graph.outputs}).nodes  # each count comes before what it sizes
    for node in nodes:
        own = first_with(_sizes_in(node))
        stage_of[node] = max([own, *(stage_of[source] for source in node.inputs)])

    names = {node: name for name, node in graph.inputs.items()}
    inputs: dict[int, dict[str, Node]] = defaultdict(dict, {0: dict(graph.inputs)})
    outputs: dict[int, dict[str, Node]] = defaultdict(dict)
    new: dict[Node, Node] = {}
    spare_names = _unused_names({*graph.inputs, *graph.outputs})

    def within(stage: int, node: Node) -> Node:
        if stage_of[node] == stage or not statics.is_live(node):
            return new[node]
        if node not in names:
            names[node] = next(spare_names)
            outputs[stage_of[node]][names[node]] = new[node]
        return inputs[stage].setdefault(names[node], ops.placeholder(node.dtype, node.shape))

    for node in nodes:
        new[node] = node.on([within(stage_of[node], source) for source in node.inputs])
    for name, node in graph.outputs.items():
        outputs[stage_of[node]][name] = new[node]
    last = max(outputs)
    return [
        replace(
            graph,
            inputs=inputs[stage],
            outputs=outputs[stage],
            assumptions=frozenset(each for each in graph.assumptions if min(first_with(each.size), last + 1) == stage),
            outer_dtypes={name: dtype for name, dtype in graph.outer_dtypes.items() if name in outputs[stage]},
            counts=tuple(name for name in graph.counts if name in outputs[stage]),
        )
        for stage in range(last + 2)
        if stage <= last or any(first_with(each.size) > last for each in graph.assumptions)
    ]


def _sizes_in(node: Node) -> tuple:
    """Its shape and attributes, and for a loop those of all in its body."""
    body = node["body"].graph.nodes if node.op == "loop" else ()
    return node.shape, *node.attrs.values(), *map(_sizes_in, body)


def _unused_names(taken: set[str]) -> Iterator[str]:
    number = 0
    while True:
        number += 1
        if (name := f"tensor {number}") not in taken:
            yield name
