"""Loops in a graph. The body is a graph of its own, and each result of a loop is a node that names that body."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kgen.errors import ModelError
from kgen.graph import ops
from kgen.graph.ir import Graph, Node, ordered
from kgen.ir.dims import Dim, same, same_shape

# From the carried tensors and one row of each sliced one: the next carried tensors, and then one row of each stack.
Step = Callable[[Sequence[Node], Sequence[Node]], Sequence[Node]]


@dataclass(frozen=True, eq=False)
class LoopBody:
    """The graph's inputs stand for the loop node's, in order: carried, sliced, and then those that never change.

    Its outputs are as a `Step` gives them. The loop's results are the last carried tensors and then the stacks.
    """

    graph: Graph
    carried: int
    sliced: int

    def __repr__(self) -> str:
        return f"<{len(self.graph.nodes)} nodes>"


class StepsDiffer(ModelError):
    """One body cannot serve all the steps of a loop, so a front end must unroll it."""


def loop(count: Dim, carried: Sequence[Node], sliced: Sequence[Node], step: Step) -> list[Node]:
    """Takes `count` steps. The tensors of `sliced` have a row for each. `step` may read any other node too."""
    for x in sliced:
        ops.require(x.rank and same(x.shape[0], count), f"{x.type} has no row for each of {count} steps")
    states = [ops.placeholder(x.dtype, x.shape) for x in carried]
    rows = [ops.placeholder(x.dtype, x.shape[1:]) for x in sliced]
    results = list(step(states, rows))
    if count == 0:  # so what no step could do, such as to pick from an empty table, is no error
        return [*carried, *(ops.broadcast(ops.constant(0, y.dtype), (0, *y.shape)) for y in results[len(states) :])]
    for number, (before, after) in enumerate(zip(states, results, strict=False)):
        if before.dtype != after.dtype or not same_shape(before.shape, after.shape):
            raise StepsDiffer(f"a step turns {before.type} into {after.type}")
        results[number] = ops.reshape(after, before.shape)
    graph, invariant = _body([*states, *rows], results)
    attrs = {"body": LoopBody(graph, len(states), len(rows)), "count": count}
    return [
        Node("loop", (*carried, *sliced, *invariant), y.dtype, shape, {**attrs, "result": number})
        for number, y in enumerate(results)
        for shape in [y.shape if number < len(states) else (count, *y.shape)]
    ]


def _body(varying: list[Node], results: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """With the tensors that it reads from the graph around it. What no step changes is computed there, once."""
    new = {node: node for node in varying}
    live: set[Node] = set()
    invariant: dict[Node, Node] = {}

    def inner(node: Node) -> Node:
        if node not in new and node in live:
            return invariant.setdefault(node, ops.placeholder(node.dtype, node.shape))
        return new.get(node, node)

    for node in ordered(results, new.__contains__):
        if any(source in new for source in node.inputs):
            if node.op == "loop":
                raise StepsDiffer("it holds another loop")
            new[node] = node.on([inner(source) for source in node.inputs])
        elif node.op in ("input", "loop") or any(source in live for source in node.inputs):
            live.add(node)
    outputs = {str(number): inner(node) for number, node in enumerate(results)}
    inputs = {str(number): node for number, node in enumerate([*varying, *invariant.values()])}
    return Graph(inputs, outputs), list(invariant)
