"""Merges nodes that compute the same thing, such as the dequantize that an exporter repeats for each reader."""

from collections.abc import Hashable

from kgen.graph.ir import Graph, Node
from kgen.graph.rewrite import rewrite

_LARGEST = 4096  # bytes of a constant that is compared by value


def share_duplicates(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def rule(node: Node) -> Node | None:
        if node.op == "input" or (node.is_constant and node.value.nbytes > _LARGEST):
            return None
        detail = node.value.tobytes() if node.is_constant else tuple(node.attrs.items())
        return seen.setdefault((node.op, node.inputs, node.dtype, node.shape, detail), node)

    return rewrite(graph, rule)
