"""What is known of a tensor's codes and their grid."""

import numpy as np

from kgen.graph.elementwise import is_float, limits
from kgen.graph.ir import Node

_FARTHEST = 64  # nodes to look back through


def number(node: Node) -> float | None:
    """The value of a constant with one element."""
    return node.value.item() if node.is_constant and node.is_scalar else None


def is_zero(node: Node) -> bool:
    return node.is_constant and not node.value.any()


def is_positive(node: Node) -> bool:
    return node.is_constant and bool(((node.value > 0) & np.isfinite(node.value)).all())


def is_same(a: Node, b: Node) -> bool:
    if a is b or not (a.is_constant and b.is_constant):
        return a is b
    return a.dtype == b.dtype and np.array_equal(a.value, b.value)


def is_per_tensor(node: Node) -> bool:
    """Of a quantize or a dequantize."""
    return not any(parameter.shape for parameter in node.inputs[1:])


def code_bounds(codes: Node) -> tuple[float, float]:
    """The range that the codes lie in, following them back through ops that only pick among them."""
    for _ in range(_FARTHEST):
        if codes.op == "quantize" and codes["saturate"]:
            return codes["low"], codes["high"]
        picks = codes.op in ("reshape", "transpose", "broadcast", "slice", "gather")
        if not (picks or (codes.op == "pool" and codes["kind"] == "max")):
            break
        codes = codes.inputs[0]
    return (-np.inf, np.inf) if is_float(codes.dtype) else limits(codes.dtype)
