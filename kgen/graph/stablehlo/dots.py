"""dot_general and convolution, in any layout, as views around the graph's own dot and conv."""

import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import BOOL, F32, I32, I64, is_float
from kgen.graph.ir import Node, Quantized
from kgen.graph.lowering.gemms import SPATIAL
from kgen.graph.stablehlo.bits import wrapped
from kgen.graph.stablehlo.call import StablehloCall, converts
from kgen.graph.stablehlo.constraints import constrain
from kgen.graph.stablehlo.movement import reversed_along
from kgen.ir import dims
from kgen.ir.dims import fixed


def _operands(call: StablehloCall, label: str) -> tuple[Node, Node]:
    """Quantized ones as they are; any others in the type that they are summed in."""
    a, b = call[0], call[1]
    if b.quantized:
        left, right = (kind.element for kind in call.operand_types[:2])
        rule = f"lhs and rhs must have one storage type, not {left.name} and {right.name}"
        constrain(not a.quantized or left == right, label, rule)
        return a, b
    dtypes = (a.dtype, b.dtype, call.result.dtype)
    if is_float(a.dtype) or is_float(b.dtype):
        dtype = a.dtype if len(set(dtypes)) == 1 and a.dtype.itemsize > 1 else F32
        return _as_float(a, dtype), _as_float(b, dtype)
    is_wide = any(dtype.itemsize > 4 for dtype in dtypes) or (is_float(dtypes[2]) and a.dtype.itemsize > 1)
    return ops.cast(a, I64 if is_wide else I32), ops.cast(b, I64 if is_wide else I32)


def _as_float(x: Node, dtype: np.dtype) -> Node:
    """Bytes, which may be FP8, are codes with a scale of 1, so that a kernel reads them as they are."""
    if x.dtype.itemsize > 1 or x.dtype == BOOL:
        return ops.cast(x, dtype)
    return ops.dequantize(x, ops.constant(1, F32), ops.constant(0, x.dtype), dtype)


def _finished(call: StablehloCall, sums: Node) -> Node:
    return sums if sums.quantized else wrapped(ops.cast(sums, call.result.dtype), call.result)


@converts("dot_general", "dot")
def _dot(call: StablehloCall) -> Node:
    (a, b), numbers = _operands(call, "C17"), call.attributes
    batch = [numbers.get(f"{side}_batching_dimensions", []) for side in ("lhs", "rhs")]
    summed = [numbers.get("lhs_contracting_dimensions", [a.rank - 1]), numbers.get("rhs_contracting_dimensions", [0])]
    left, right = list(string.ascii_letters[: a.rank]), list(string.ascii_letters[a.rank : a.rank + b.rank])
    for ours, theirs in zip([*batch[0], *summed[0]], [*batch[1], *summed[1]], strict=True):
        right[theirs] = left[ours]
    free = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    out = [*(left[axis] for axis in batch[0]), *free]
    sums = ops.dot(a, b, f"{''.join(left)},{''.join(right)}->{''.join(out)}")
    return _finished(call, call.typed(sums) if b.quantized else sums)


def _along_last(grid: Quantized | None, rank: int) -> Quantized | None:
    return grid if grid is None or grid.axis is None else replace(grid, axis=rank - 1)


@converts("convolution", "dynamic_conv")
def _convolution(call: StablehloCall) -> Node:
    (x, w), numbers = _operands(call, "C31"), call.attributes

    def order(tensor: str, first: str, last: str) -> list[int]:
        ends = numbers[f"{tensor}_{first}_dimension"], numbers[f"{tensor}_{last}_dimension"]
        return [ends[0], *numbers[f"{tensor}_spatial_dimensions"], ends[1]]

    x = ops.transpose(x, order("input", "batch", "feature"))
    w = ops.transpose(w, order("kernel", "output_feature", "input_feature"))
    count, groups = x.rank - 2, numbers["feature_group_count"]
    w = reversed_along(w, [axis for axis, flip in enumerate(call.each("window_reversal", count, False), 1) if flip])
    if (parts := numbers["batch_group_count"]) > 1:
        # Each part of the batch meets its own filters, as a group of channels does.
        rows = x.shape[0] // parts
        transposed = ops.transpose(ops.reshape(x, (parts, rows, *x.shape[1:])), [*range(1, x.rank), 0, x.rank])
        x, groups = ops.reshape(transposed, (rows, *x.shape[1:-1], parts * x.shape[-1])), parts
    padding = call.each("padding", count, (0, 0))
    if call.op == "dynamic_conv":
        padding = call.known(call[2]).reshape(count, 2).tolist()
    window = {
        "stride": call.each("window_strides", count, 1),
        "padding": padding,
        "dilation": call.each("rhs_dilation", count, 1),
        "input_dilation": call.each("lhs_dilation", count, 1),
    }
    shape = ops.conv(x, w, groups=groups, **window).shape if count else (x.shape[0], w.shape[0])
    if count == 0:
        x, w = (ops.reshape(side, (side.shape[0], 1, side.shape[1])) for side in (x, w))
    for rows in shape[1 : max(count - len(SPATIAL), 0) + 1]:
        x, w = _unfolded(x, w, groups, rows, **{key: values[0] for key, values in window.items()})
        window = {key: values[1:] for key, values in window.items()}
    sums = ops.conv(x, w, groups=groups, **window)
    if w.quantized:
        sums = ops.typed(sums, call.result.dtype, _along_last(call.result.quantized, sums.rank))
    if sums.shape != shape:
        sums = ops.typed(ops.reshape(sums, shape), sums.dtype, _along_last(sums.quantized, len(shape)))
    return ops.transpose(_finished(call, sums), np.argsort(order("output", "batch", "feature")).tolist())


def _unfolded(
    x: Node, w: Node, groups: int, rows: dims.Dim, stride: int, padding: Sequence[Any], dilation: int, **rest: int
) -> tuple[Node, Node]:
    """Without the first spatial axis: its `rows` results join the batch, and its taps join each group's channels."""
    zero = ops.typed(ops.constant(x.quantized.zero_point if x.quantized else 0, x.dtype), x.dtype, x.quantized)
    holes = ops.put((0,) * x.rank, 1, rest["input_dilation"] - 1)
    x = ops.pad(x, zero, ops.put([(0, 0)] * x.rank, 1, tuple(padding)), holes)
    x = ops.reshape(x, (*x.shape[:-1], groups, w.shape[-1]))
    taps = ops.concat([ops.narrow(x, 1, at * dilation, rows, stride) for at in range(fixed(w.shape[1]))], x.rank - 1)
    x = ops.reshape(taps, (x.shape[0] * rows, *x.shape[2:-2], groups * taps.shape[-1]))
    transposed = ops.transpose(w, [0, *range(2, w.rank - 1), 1, w.rank - 1])
    return x, ops.reshape(transposed, (*transposed.shape[:-2], taps.shape[-1]))
