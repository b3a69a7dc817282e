"""Computes what depends on constants alone."""

from kgen.graph import ops
from kgen.graph.evaluate import compute
from kgen.graph.ir import Graph, Node
from kgen.graph.rewrite import rewrite
from kgen.ir.dims import Symbolic

# Codes stay codes, for the products that can use them, and a broadcast stays small.
_KEPT = ("input", "constant", "weights", "sizes", "dequantize", "center", "decode", "broadcast", "loop")


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, folded)


def folded(node: Node) -> Node:
    """`node`, as a constant if it can be one."""
    if node.op in _KEPT or not all(source.is_constant for source in node.inputs) or is_symbolic(node):
        return node
    return ops.constant(compute(node, [source.value for source in node.inputs], {}))


def is_symbolic(node: Node) -> bool:
    """Whether its shape or its settings hold a symbolic size."""

    def holds(setting: object) -> bool:
        return any(map(holds, setting)) if isinstance(setting, tuple) else isinstance(setting, Symbolic)

    return holds(node.shape) or holds(tuple(node.attrs.values()))
