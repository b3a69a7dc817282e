"""Runs of nodes that are a function of one byte, such as an activation between a dequantize and a quantize.

A processor looks such a function up in a table of 256 results far faster than an epilogue computes it. So a costly run
becomes a map of its own, which the C target tabulates, and the layer before it ends at the codes.
"""

from collections.abc import Iterable, Mapping, Sequence

from kgen.graph.elementwise import BOOL, ELEMENTWISE
from kgen.graph.ir import Node
from kgen.graph.lowering.statics import Statics

# In plain operations, such as an addition.
_LOOKUP_COST = 8
_COSTS = {"quantize": 4, "div": 2, "sqrt": 3} | dict.fromkeys(
    ("exp", "log", "sin", "cos", "erf", "tanh", "sigmoid", "softplus", "gelu", "gelu_tanh", "pow"), 12
)


def is_byte(node: Node) -> bool:
    return node.dtype.itemsize == 1 and node.dtype != BOOL


def origins(nodes: Iterable[Node], statics: Statics) -> dict[Node, Node]:
    """For each of the live `nodes` that is a function of one tensor of bytes, the earliest such tensor."""
    found: dict[Node, Node] = {}
    for node in nodes:
        if node.op in ELEMENTWISE:
            varying = [source for source in node.inputs if not (source.is_scalar and statics.is_fixed(source))]
            starts = {found.get(source, source) for source in varying}
            if len(starts) == 1 and is_byte(start := starts.pop()) and start.shape == node.shape:
                found[node] = start
    return found


def repays(members: Sequence[Node], found: Mapping[Node, Node]) -> bool:
    """Whether a run reads one tensor of bytes, and costs more than a pass over it."""
    read = {source for node in members for source in node.inputs if source not in members}
    live = [source for source in read if source in found or source is found[members[-1]]]
    codes = {source.inputs[0] if source.op == "dequantize" and source in found else source for source in live}
    is_costly = sum(_COSTS.get(node.op, 1) for node in members if node.op != "dequantize") > _LOOKUP_COST
    return is_costly and len(codes) == 1 and all(map(is_byte, codes))
