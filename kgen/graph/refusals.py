"""The message for a model that has nodes which kgen cannot run."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class RefusedNode(NamedTuple):
    name: str
    op: str  # as the model calls it
    problem: str


def refusal(nodes: Iterable[RefusedNode]) -> str:
    """How many there are of each op, and then a line for each."""
    nodes = list(dict.fromkeys(nodes))
    counts = Counter(op for _, op in dict.fromkeys(node[:2] for node in nodes))
    summary = ", ".join(f"{count} {op}" for op, count in counts.most_common())
    lines = (f"node {name!r} ({op}): {problem}" for name, op, problem in nodes)
    return "\n  ".join([f"has nodes that kgen cannot run: {summary}", *lines])
