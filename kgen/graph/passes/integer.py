"""Rewrites a quantized graph in plain arithmetic, with no quantize or dequantize left of any integer grid.

A GEMM of codes becomes an integer GEMM and its zero-point terms. A change of grid takes the float32 steps of the
fused kernels, in their order, so both give the same codes: it rounds once, and saturates.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, I32, I64, is_float, limits
from kgen.graph.finite import Finite
from kgen.graph.grids import is_zero
from kgen.graph.ir import Graph, Node
from kgen.graph.ops import apply
from kgen.graph.passes.exact_sums import is_same_scale, letters_of, onto, sum_reach, sum_scale, term_count
from kgen.graph.passes.fold import folded
from kgen.graph.passes.qdq import to_qdq
from kgen.graph.rewrite import rewrite


def to_integer(graph: Graph) -> Graph:
    graph = rewrite(rewrite(to_qdq(graph), _product), _on_one_scale)
    finite = Finite()

    def rule(node: Node) -> Node | None:
        if node.op == "quantize" and not is_float(node.dtype):
            return _quantize(node, finite(node.inputs[0]))
        return _dequantize(node) if node.op == "dequantize" and not is_float(node.inputs[0].dtype) else None

    return rewrite(graph, rule)


def _as(x: Node, dtype: np.dtype) -> Node:
    """Scales and zero points stay constants, so that they print as numbers."""
    return folded(ops.cast(x, dtype))


def _product(node: Node) -> Node | None:
    """sum((x - zx)(w - zw)) = sum(x w) - zx sum(w) - zw sum(x) + K zx zw. A term may wrap, since the total cannot."""
    if (scale := sum_scale(node)) is None or (node.op == "conv" and 0 in node.shape):
        return None
    dtype = I32 if sum_reach(node) <= limits(I32)[1] else I64
    (x, _, x_zero), (w, _, w_zero) = (side.inputs for side in node.inputs)
    (left, right, out), attrs = letters_of(node), node.attrs
    if node.op == "conv" and not is_zero(x_zero):
        # Borders and holes are real zero, whose code is the zero point.
        holes = [0, *(step - 1 for step in node["input_dilation"]), 0]
        x = ops.pad(x, x_zero, [(0, 0), *node["padding"], (0, 0)], holes)
        attrs = {**attrs, "padding": ((0, 0),) * (x.rank - 2), "input_dilation": (1,) * (x.rank - 2)}
    x, w = ops.cast(x, dtype), ops.cast(w, dtype)

    def on_result(part: Node, letters: str) -> Node:
        moved = onto(part, letters, out)
        assert moved is not None
        return moved

    def summed(side: Node, letters: str) -> Node:
        axes = [axis for axis, letter in enumerate(letters) if letter not in out]
        return on_result(ops.reduce("sum", side, axes) if axes else side, letters)

    total = Node(node.op, (x, w), dtype, node.shape, attrs)
    zeros = on_result(_as(x_zero, dtype), left), on_result(_as(w_zero, dtype), right)
    if not is_zero(x_zero):
        total = apply("sub", total, apply("mul", zeros[0], summed(w, right)))
    if not is_zero(w_zero):
        windows = summed(x, left) if node.op == "dot" else _window_sums(x, node, attrs)
        total = apply("sub", total, apply("mul", zeros[1], windows))
    if not (is_zero(x_zero) or is_zero(w_zero)):
        both = folded(apply("mul", folded(apply("mul", *zeros)), ops.sizes(term_count(node), dtype)))
        total = apply("add", total, both)
    return ops.dequantize(total, scale, ops.constant(0, dtype), node.dtype)


def _window_sums(x: Node, conv: Node, attrs: Mapping[str, Any]) -> Node:
    """For each result of a convolution, the sum of the codes under its window."""
    groups, (*places, filters) = attrs["groups"], conv.shape
    ones = ops.broadcast(ops.constant(1, x.dtype), (groups, *conv.inputs[1].shape[1:]))
    sums = Node("conv", (x, ones), x.dtype, (*places, groups), attrs)
    if groups == 1:
        return sums
    each = ops.broadcast(ops.reshape(sums, (*places, groups, 1)), (*places, groups, filters // groups))
    return ops.reshape(each, conv.shape)


def _centered(codes: Node, zero_point: Node, dtype: np.dtype) -> Node:
    wide = ops.cast(codes, dtype)
    return wide if is_zero(zero_point) else apply("sub", wide, _as(zero_point, dtype))


def _on_one_scale(node: Node) -> Node | None:
    """Where the scale stays, a change of grid, a sum, a difference or an extreme needs no float at all."""
    if node.op != "quantize" or is_float(node.dtype):
        return None
    x, scale, zero_point = node.inputs
    is_reduce = x.op == "reduce" and x["kind"] != "mean"
    sources = x.inputs if is_reduce or x.op in ("add", "sub", "max", "min", "neg", "abs") else (x,)
    for source in sources:
        if source.op != "dequantize" or source.dtype != F32 or is_float(source.inputs[0].dtype):
            return None
        if not is_same_scale(source.inputs[1], scale) or source.inputs[0].shape != source.shape:
            return None
    if is_reduce and 0 in sources[0].shape:
        return None
    is_narrow = not is_reduce and all(codes.dtype.itemsize < 4 for codes in (node, *(s.inputs[0] for s in sources)))
    dtype = I32 if is_narrow else I64
    steps = [_centered(source.inputs[0], source.inputs[2], dtype) for source in sources]
    total = steps[0] if x.op == "dequantize" else ops.typed(x.on(steps), dtype)
    total = total if is_zero(zero_point) else apply("add", total, _as(zero_point, dtype))
    return ops.cast(_clamped(total, node), node.dtype)


def _clamped(x: Node, quantize: Node) -> Node:
    return apply("min", apply("max", x, quantize["low"]), quantize["high"])


def _dequantize(node: Node) -> Node:
    codes, scale, zero_point = node.inputs
    # float32 holds codes of up to 16 bits, and their differences, exactly.
    dtype = F32 if codes.dtype.itemsize < 4 or is_zero(zero_point) else I64
    return ops.cast(apply("mul", ops.cast(_centered(codes, zero_point, dtype), F32), _as(scale, F32)), node.dtype)


def _quantize(node: Node, is_finite: bool) -> Node:
    x, scale, zero_point = node.inputs
    steps = apply("div", ops.cast(x, F32), _as(scale, F32))
    if not is_finite:
        steps = apply("where", apply("not_equal", steps, steps), 0, steps)

    def shifted(value: Node) -> Node:
        return value if is_zero(zero_point) else apply("add", value, _as(zero_point, F32))

    rounding = f"round_{node['rounding']}"
    codes = apply(rounding, shifted(steps)) if node["zero_point_first"] else shifted(apply(rounding, steps))
    codes = _clamped(codes, node)
    if node.dtype.itemsize >= 4:  # float32 rounds the highest code up, out of range
        codes = _clamped(ops.cast(codes, I64), node)
    return ops.cast(codes, node.dtype)
