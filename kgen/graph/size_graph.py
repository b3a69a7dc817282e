"""The tensors of a model that follow from its sizes alone, such as positions and causal masks.

They are a small graph of their own, which runs when the sizes change. Its inputs are what a kernel cannot make: the
numbers of an `iota`, the sizes themselves, and fixed tensors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kgen.graph import ops
from kgen.graph.evaluate import values_of
from kgen.graph.ir import Graph, Node, ordered
from kgen.graph.lowering.statics import Statics
from kgen.ir.dims import shape_of, size_of


def size_graph(results: Sequence[Node], statics: Statics) -> tuple[Graph, dict[str, Node]]:
    """As `with_sizes_fed`. The outputs are `results`, named by their numbers."""
    return with_sizes_fed(Graph({}, {str(number): node for number, node in enumerate(results)}), statics)


def with_sizes_fed(graph: Graph, statics: Statics) -> tuple[Graph, dict[str, Node]]:
    """A graph whose kernels compute those tensors too, and the node that each of its new inputs stands for."""
    inputs, fed = dict(graph.inputs), dict[str, Node]()
    new = {node: node for node in inputs.values()}

    def as_input(node: Node) -> Node:
        name = str(len(inputs))
        while name in inputs:
            name += "'"
        inputs[name], fed[name] = ops.placeholder(node.dtype, node.shape), node
        return inputs[name]

    for node in ordered(graph.outputs.values(), lambda node: node in new or statics.is_fixed(node)):
        sources = [new.get(source, source) for source in node.inputs]
        if sources and all(map(statics.is_fixed, node.inputs)):  # such as the first rows of a table
            sources[0] = as_input(sources[0])
        new[node] = node.on(sources) if sources else as_input(node)
    return replace(graph, inputs=inputs, outputs={name: new.get(y, y) for name, y in graph.outputs.items()}), fed


def fed_value(node: Node, values: Mapping[str, int]) -> np.ndarray:
    """Of a node that an input stands for, at these values of the symbols."""
    if node.op == "iota":
        return np.arange(size_of(node.shape[0], values)).astype(node.dtype, copy=False)
    if node.op == "sizes":
        return np.array(shape_of(node["values"], values)).astype(node.dtype, copy=False)
    return np.require(values_of([node], {}, {})[0], requirements=["C", "A"])
