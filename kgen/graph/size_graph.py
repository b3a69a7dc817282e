"""The tensors of a model that follow from its sizes alone, such as positions and causal masks.

They are a small graph of their own, which runs when the sizes change. Its inputs are what a kernel cannot make: the
numbers of an `iota`, the sizes themselves, and fixed tensors.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kgen.graph import ops
from kgen.graph.ir import Graph, Node, ordered
from kgen.graph.lowering.statics import Statics
from kgen.ir.dims import shape_of, size_of

Values = Mapping[str, int]


def size_graph(results: Sequence[Node], statics: Statics) -> tuple[Graph, dict[str, Callable[[Values], np.ndarray]]]:
    """With a function for each of its inputs. Its outputs are `results`, named by their numbers."""
    inputs: dict[str, Node] = {}
    feeds: dict[str, Callable[[Values], np.ndarray]] = {}
    new: dict[Node, Node] = {}

    def as_input(node: Node) -> Node:
        name = str(len(inputs))
        inputs[name], feeds[name] = ops.placeholder(node.dtype, node.shape), _feed(node, statics)
        return inputs[name]

    for node in ordered(results, statics.is_fixed):
        sources = [new.get(source, source) for source in node.inputs]
        if sources and all(map(statics.is_fixed, node.inputs)):  # such as the first rows of a table
            sources[0] = as_input(sources[0])
        new[node] = node.on(sources) if sources else as_input(node)
    return Graph(inputs, {str(number): new[node] for number, node in enumerate(results)}), feeds


def _feed(node: Node, statics: Statics) -> Callable[[Values], np.ndarray]:
    if statics.is_fixed(node):
        array = np.require(statics.value(node), requirements=["C", "A"])
        return lambda values: array
    if node.op == "iota":
        return lambda values: np.arange(size_of(node.shape[0], values)).astype(node.dtype, copy=False)
    return lambda values: np.array(shape_of(node["values"], values)).astype(node.dtype, copy=False)
