"""Keeps sums exact where a GEMM of codes is quantized to int32 at the scale of its own sum.

That is how StableHLO writes an accumulator. Such codes are the integer sum itself, and a dequantize of them is the
product again, so a bias and the next quantize join the product's layer.
"""

import math
import string
from collections.abc import Callable, Sequence

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, I32, is_float, limits
from kgen.graph.evaluate import values_of
from kgen.graph.grids import is_same, is_zero, number
from kgen.graph.ir import Graph, Node
from kgen.graph.ops import apply
from kgen.graph.passes.fold import folded
from kgen.graph.rewrite import rewrite_counting
from kgen.ir.dims import Dim, volume

SAME_SCALE = 2.0**-22  # the most that rounding two scales, their product and its stated value to float32 can do
_DEEPEST = 4  # ops between a GEMM and its quantize


def letters_of(product: Node) -> Sequence[str]:
    """For the axes of both operands and of the result. Only the filters of a convolution share one with its result."""
    if product.op == "dot":
        return ops.axes_of(product["formula"])
    inner = product.rank - 1
    return "." * product.rank, "O" + "." * inner, string.ascii_lowercase[:inner] + "O"


def onto(part: Node, letters: str, others: str) -> Node | None:
    """A broadcasting operand of one side of a GEMM, laid out for another. None if it varies where that cannot."""
    varying = [axis for axis, size in enumerate(part.shape) if size != 1]
    if not all(letters[axis] in others for axis in varying):
        return None
    sizes = {letters[axis]: part.shape[axis] for axis in varying}
    order = [list(sizes).index(letter) for letter in others if letter in sizes]
    if order != sorted(order):
        part = folded(ops.transpose(ops.reshape(part, list(sizes.values())), order))
    return ops.reshape(part, [sizes.get(letter, 1) for letter in others] if sizes else ())


def sum_scale(product: Node) -> Node | None:
    """The constant scale of a GEMM's integer sum, if its operands are codes whose grids move past the sum."""
    if product.op not in ("dot", "conv"):
        return None
    *sides, out = letters_of(product)
    scales = []
    for side, letters in zip(product.inputs, sides, strict=True):
        if side.op != "dequantize":
            return None
        codes, scale, zero_point = side.inputs
        if is_float(codes.dtype) or codes.dtype.itemsize > 2 or codes.shape != side.shape:
            return None
        if not (scale.is_constant and zero_point.is_constant and onto(zero_point, letters, out)):
            return None
        if (moved := onto(scale, letters, out)) is None:
            return None
        scales.append(moved.value.astype(F32))
    return ops.constant(scales[0] * scales[1])


def term_count(product: Node) -> Dim:
    """Of each sum."""
    (_, letters, out), w = letters_of(product), product.inputs[1]
    return volume(size for letter, size in zip(letters, w.shape, strict=True) if letter not in out)


def sum_reach(product: Node) -> float:
    """How far from 0 the integer sum can be."""
    count = term_count(product)
    return count * math.prod(map(_reach, product.inputs)) if isinstance(count, int) else math.inf


def _reach(decoder: Node) -> int:
    codes, _, zero_point = decoder.inputs
    ends = (codes.value.min(initial=0), codes.value.max(initial=0)) if codes.is_constant else limits(codes.dtype)
    return max(int(np.abs(zero_point.value.astype(np.int64) - int(end)).max(initial=0)) for end in ends)


def is_same_scale(a: Node, b: Node) -> bool:
    """To float32's precision."""
    return a.is_constant and b.is_constant and np.allclose(a.value.astype(F32), b.value.astype(F32), SAME_SCALE, 0)


def exact_sums(graph: Graph) -> Graph:
    quantizers: dict[Node, Node] = {}  # of the sums that took their place

    def rule(node: Node, shared: Callable[[Node], bool]) -> Node | None:
        if node.op == "quantize" and node.dtype == I32 and (sums := _codes(node)):
            quantizers[sums] = node
            return sums
        if node.op == "dequantize" and (quantize := quantizers.get(node.inputs[0])) and not shared(node.inputs[0]):
            is_pair = node.dtype == F32 and all(map(is_same, node.inputs[1:], quantize.inputs[1:]))
            return _values(quantize) if is_pair else None
        return None

    return rewrite_counting(graph, rule)


def _codes(quantize: Node) -> Node | None:
    x, scale, zero_point = quantize.inputs
    if x.dtype != F32 or x.shape != quantize.shape or not zero_point.is_constant:
        return None
    sums, reach = _steps(x, scale, 0)
    if not sums or reach + np.abs(zero_point.value.astype(np.int64)).max() > limits(I32)[1]:
        return None
    sums = sums if is_zero(zero_point) else apply("add", sums, zero_point)
    for op, bound in _clamps(quantize):
        sums = apply(op, sums, bound)
    return sums


def _clamps(quantize: Node) -> list[tuple[str, int]]:
    ends = zip(("max", "min"), (quantize["low"], quantize["high"]), strict=True)
    return [(op, int(bound)) for op, bound in ends if abs(bound) < limits(I32)[1]]


def _steps(x: Node, scale: Node, depth: int) -> tuple[Node | None, float]:
    """x / scale in int32, if that is exact, and how far from 0 it can be."""
    if (own := sum_scale(x)) and is_same_scale(own, scale):
        operands = tuple(ops.center(side.inputs[0], side.inputs[2]) for side in x.inputs)
        return Node(x.op, operands, I32, x.shape, x.attrs, name=x.name), sum_reach(x)
    if x.op == "dequantize" and all(part.is_constant for part in x.inputs) and is_same_scale(x.inputs[1], scale):
        steps = x.inputs[0].value.astype(np.int64) - x.inputs[2].value.astype(np.int64)
        if not is_float(x.inputs[0].dtype):
            return ops.constant(steps.astype(I32)), _reach(x)
    if depth and number(x) == 0:
        return ops.constant(0, I32), 0
    if x.op in ("add", "sub", "max", "min") and depth < _DEEPEST:
        (a, near), (b, far) = (_steps(source, scale, depth + 1) for source in x.inputs)
        return a and b and apply(x.op, a, b), near + far
    return None, math.inf


def _values(quantize: Node) -> Node:
    """dequantize(quantize(x)), for a quantize that `_codes` found to be exact."""
    x, scale, zero_point = quantize.inputs
    x = _at_scale(x, scale)
    for op, code in _clamps(quantize):
        [bound] = values_of([ops.dequantize(ops.constant(code, I32), scale, zero_point)], {}, {})
        x = apply(op, x, ops.constant(bound if bound.any() else 0, F32))
    return x


def _at_scale(x: Node, scale: Node) -> Node:
    """GEMMs take the stated scale for that of their sum, which may differ from it in the last bit."""
    if x.op not in ("dot", "conv"):
        return x if x.op == "dequantize" else x.on([_at_scale(source, scale) for source in x.inputs])
    (a, b), (_, letters, out) = x.inputs, letters_of(x)
    if (moved := onto(scale, out, letters)) is None:
        return x
    unit = ops.constant(1, F32)
    return x.on((ops.dequantize(a.inputs[0], unit, a.inputs[2]), ops.dequantize(b.inputs[0], moved, b.inputs[2])))
