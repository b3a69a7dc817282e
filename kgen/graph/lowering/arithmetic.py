"""Which nodes can share an op. A fusion is either all in float32 or all in wrapping 64-bit integers."""

import numpy as np

from kgen.graph.elementwise import BIT_FUNCTIONS, BOOL, F32, is_float
from kgen.graph.ir import Node

WRAPPING = ("add", "sub", "mul", "div", "neg", "abs", "cast", "shift_left")  # results can leave their type's range


def is_widening(node: Node) -> bool:
    """Whether a cast is what any load does."""
    source = node.inputs[0].dtype
    return node.dtype == F32 or (node.dtype.kind in "iu" and source.kind in "iub" and np.can_cast(source, node.dtype))


def is_integer(node: Node) -> bool | None:
    """Whether the node needs integer arithmetic or float; None if either gives the same."""
    data = (node, *(node.inputs[:1] if node.op == "gather" else node.inputs))
    if any(is_float(tensor.dtype) for tensor in data):
        return False
    if node.op in ("dot", "conv", "center"):
        return None
    is_wide = any(tensor.dtype.itemsize > 2 for tensor in data)
    is_arithmetic = node.op in (*WRAPPING, "rem", *BIT_FUNCTIONS)
    wraps = is_arithmetic and node.dtype != BOOL and not (node.op == "cast" and is_widening(node))
    return True if is_wide or wraps or node.attrs.get("kind") in ("sum", "mean") else None


def must_be_stored(node: Node, reader: Node) -> bool:
    """Only a store rounds to a narrow float. Between other ops such a value may keep float32's precision."""
    if not is_float(node.dtype) or node.dtype == F32:
        return False
    return any(side.op in ("cast", "quantize") and "implicit" not in side.attrs for side in (node, reader))
