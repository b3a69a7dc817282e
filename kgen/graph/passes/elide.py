"""Removes quantization steps and clamps, only where that provably changes no code."""

from collections.abc import Callable

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, is_float
from kgen.graph.evaluate import values_of
from kgen.graph.grids import code_bounds, is_per_tensor, is_positive, is_same, number
from kgen.graph.ir import Graph, Node
from kgen.graph.rewrite import rewrite_counting

_MOST_TRIALS = 1 << 20


def elide(graph: Graph) -> Graph:
    return rewrite_counting(graph, _rule)


def _rule(node: Node, shared: Callable[[Node], bool]) -> Node | None:
    if node.op == "quantize":
        node = _without_clamps(node)
        return node.inputs[0].inputs[0] if _is_round_trip(node) else node
    if (clamp := _clamp(node)) is None or shared(x := clamp[0]):
        return None
    if x.op == "quantize" and not is_float(x.dtype):
        return _narrowed(x, node.op, clamp[1])
    if (node.op, clamp[1], x.op) == ("max", 0, "dequantize") and not shared(codes := x.inputs[0]):
        # Rounding keeps the order of values and keeps 0, so a ReLU may come before it.
        is_pair = codes.op == "quantize" and all(map(is_same, codes.inputs[1:], x.inputs[1:])) and codes["saturate"]
        if is_pair and is_positive(x.inputs[1]) and is_per_tensor(x) and (zero := number(x.inputs[2])) is not None:
            before = _without_clamps(codes.on((ops.apply("max", codes.inputs[0], 0), *codes.inputs[1:])))
            return x.on((before, *x.inputs[1:])) if codes["low"] <= zero <= codes["high"] else None
    return None


def _clamp(node: Node) -> tuple[Node, float] | None:
    """The operand and the bound of a min or max with a number."""
    if node.op in ("min", "max"):
        for x, bound in (node.inputs, node.inputs[::-1]):
            if (value := number(bound)) is not None and value == value and x.shape == node.shape:
                return x, value
    return None


def _narrowed(quantize: Node, op: str, code: float) -> Node | None:
    low, high = quantize["low"], quantize["high"]
    low, high = (max(low, code), high) if op == "max" else (low, min(high, code))
    attrs = {**quantize.attrs, "low": low, "high": high}
    return Node("quantize", quantize.inputs, quantize.dtype, quantize.shape, attrs) if low < high else None


def _without_clamps(node: Node) -> Node:
    """A clamp of the values is a clamp of the codes, at the code of its bound."""
    _, scale, zero_point = node.inputs
    if is_float(node.dtype) or not (is_per_tensor(node) and is_positive(scale) and zero_point.is_constant):
        return node
    while clamp := _clamp(outer := node.inputs[0]):
        # NaN passes a clamp and takes the code of 0, which must therefore stay in range.
        if (clamp[1] > 0) if outer.op == "max" else (clamp[1] < 0):
            break
        bound = Node("quantize", (ops.constant(clamp[1], outer.dtype), scale, zero_point), node.dtype, (), node.attrs)
        narrowed = _narrowed(node, outer.op, values_of([bound], {}, {})[0].item())
        if narrowed is None:
            break
        node = narrowed.on((clamp[0], scale, zero_point))
    return node


def _is_round_trip(node: Node) -> bool:
    """Whether quantize(dequantize(codes)) is `codes`, found by trying each code that can occur."""
    decoder = node.inputs[0]
    if decoder.op != "dequantize" or (codes := decoder.inputs[0]).dtype != node.dtype or codes.shape != node.shape:
        return False
    grids = (*decoder.inputs[1:], *node.inputs[1:])
    if codes.dtype.itemsize > 2 or not all(part.is_constant for part in grids):
        return False
    every = np.arange(256**codes.dtype.itemsize, dtype=f"u{codes.dtype.itemsize}").view(codes.dtype)
    low, high = code_bounds(codes)
    every = every[~((every.astype(F32) < low) | (every.astype(F32) > high))]
    if len(every) * np.broadcast(*(part.value for part in grids)).size > _MOST_TRIALS:
        return False
    values = ops.dequantize(ops.constant(every.reshape(-1, *(1,) * node.rank)), grids[0], grids[1], decoder.dtype)
    again = values_of([ops.pointwise("quantize", (values, *grids[2:]), node.dtype, **node.attrs)], {}, {})[0]
    expected = np.broadcast_to(values.inputs[0].value, again.shape)
    return np.array_equal(again.astype(F32), expected.astype(F32), equal_nan=True)
