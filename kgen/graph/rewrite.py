"""The one loop behind the passes. It visits each node once, so a pass takes time in proportion to the graph."""

from collections import Counter
from collections.abc import Callable

from kgen.graph.ir import Graph, Node, label

Rule = Callable[[Node], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offers `rule` each node, with its inputs already rewritten. It returns a node of the same shape, or None."""
    return rewrite_counting(graph, lambda node, shared: rule(node))


def rewrite_counting(graph: Graph, rule: Callable[[Node, Callable[[Node], bool]], Node | None]) -> Graph:
    """As `rewrite`; the rule can also ask whether an earlier node has several readers."""
    new: dict[Node, Node] = {}
    uses: Counter[Node] = Counter()

    def shared(node: Node) -> bool:
        return uses[node] > 1

    for old in graph.nodes:
        node = old.on([new[source] for source in old.inputs])
        result = rule(node, shared) or node
        new[old] = label(result, old.name)
        # A node that takes over from its own reader inherits that reader's readers in its place.
        uses[result] += graph.uses[old] - (result in node.inputs)
    return graph.with_outputs({name: new[node] for name, node in graph.outputs.items()})
