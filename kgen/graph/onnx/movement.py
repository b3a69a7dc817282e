"""ONNX's constants, shapes and data movement."""

from itertools import accumulate

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, I64, is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, axis_in, converts
from kgen.graph.onnx.files import dtype_of
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import Dim, fixed, volume

_ENDLESS = 2**31 - 1  # exporters write this or more for "to the end"


@converts("Constant")
def _constant(call: OnnxCall) -> Node:
    key = next(iter(call.attributes), "value")
    if key not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise UnsupportedOnnx(f"the attribute {key} is not supported")
    value = call.get(key)
    return call.constant(value if key == "value" else np.asarray(value, F32 if "float" in key else I64))


@converts("ConstantOfShape")
def _filled(call: OnnxCall) -> Node:
    return ops.broadcast(call.constant(call.get("value", np.float32(0)).reshape(())), _shape(call.sizes(0)))


def _shape(sizes: list[Dim]) -> list[Dim]:
    ops.require(all(dims.assume(size, ">=") for size in sizes), f"{sizes} is not a shape")
    return sizes


@converts("Shape")
def _shape_of(call: OnnxCall) -> Node:
    return ops.sizes(call[0].shape[call.get("start", 0) : call.get("end", None)])


@converts("Size")
def _size(call: OnnxCall) -> Node:
    return ops.sizes(volume(call[0].shape))


@converts("Range")
def _range(call: OnnxCall) -> Node:
    call.ignore("stash_type")  # narrow floats always count in float32
    start, limit, delta = (call.sizes(index)[0] for index in range(3))
    first, step = (ops.widened(ops.reshape(call[index], ())) for index in (0, 2))
    ops.require(delta != 0, "its delta is 0")
    length = -((start - limit) // delta)
    length = dims.greatest(0, fixed(length) if is_float(first.dtype) else length)
    return ops.narrowed(apply("add", apply("mul", ops.iota(length, first.dtype), step), first), call[0].dtype)


@converts("Reshape")
def _reshape(call: OnnxCall) -> Node:
    x, shape = call[0], call.sizes(1)
    if not call.get("allowzero", 0):
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if shape.count(-1) == 1 and (rest := volume(size for size in shape if size != -1)) != 0:
        shape[shape.index(-1)] = volume(x.shape) // rest
    return ops.reshape(x, shape)


@converts("Flatten")
def _flatten(call: OnnxCall) -> Node:
    x = call[0]
    axis = x.rank if call.get("axis", 1) == x.rank else call.axis(1)
    return ops.reshape(x, (volume(x.shape[:axis]), volume(x.shape[axis:])))


@converts("Squeeze")
def _squeeze(call: OnnxCall) -> Node:
    x = call[0]
    axes = [axis_in(axis, x.rank) for axis in call.integers(1, "axes", [])]
    axes = axes or [axis for axis, size in enumerate(x.shape) if not dims.assume(size - 1, "!=")]
    ops.require(all(dims.same(x.shape[axis], 1) for axis in axes), f"the axes {axes} of {x.type} are not of size 1")
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze")
def _unsqueeze(call: OnnxCall) -> Node:
    shape, axes = list(call[0].shape), call.integers(1, "axes")
    for axis in sorted(axis_in(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return ops.reshape(call[0], shape)


@converts("Transpose")
def _transpose(call: OnnxCall) -> Node:
    return ops.transpose(call[0], call.get("perm", range(call[0].rank)[::-1]))


@converts("Expand")
def _expand(call: OnnxCall) -> Node:
    return ops.broadcast(call[0], _shape(call.sizes(1)))


@converts("Tile")
def _tile(call: OnnxCall) -> Node:
    pairs = list(zip(_shape(call.sizes(1)), call[0].shape, strict=True))
    spaced = ops.reshape(call[0], [size for _, length in pairs for size in (1, length)])
    return ops.reshape(ops.broadcast(spaced, [size for pair in pairs for size in pair]), list(map(volume, pairs)))


@converts("Concat")
def _concat(call: OnnxCall) -> Node:
    return ops.concat(call.operands, call.axis())


@converts("Split")
def _split(call: OnnxCall) -> list[Node]:
    x, axis, count = call[0], call.axis(0), len(call.outputs)
    ops.require(call.get("num_outputs", count) == count, f"it has {count} outputs, which is not its num_outputs")
    most = (x.shape[axis] + count - 1) // count
    lengths = call.sizes(1, "split", [most] * (count - 1) + [x.shape[axis] - most * (count - 1)])
    ops.require(dims.same(sum(lengths), x.shape[axis]), f"the parts {lengths} do not add up to {x.shape[axis]}")
    return [ops.narrow(x, axis, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)]


def _place(index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """A slice's bound, counted from the start and clamped. If it is symbolic it is assumed to need no clamp."""
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return high if index > 0 else low
    is_negated = dims.nominal(index) < 0 and dims.assume(-1 - index, ">=")  # as in x[-length:]
    index = index if not is_negated and dims.at_most(0, index) else index + size
    if not dims.assume(index - low, ">="):
        return low
    return index if dims.assume(high - index, ">=") else high


@converts("Slice")
def _slice(call: OnnxCall) -> Node:
    x, starts, ends = call[0], call.sizes(1, "starts"), call.sizes(2, "ends")
    axes, steps = call.integers(3, "axes", range(len(starts))), call.integers(4, default=[1] * len(starts))
    firsts: list[Dim] = [0] * x.rank
    strides, shape = [1] * x.rank, list(x.shape)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        axis = axis_in(axis, x.rank)
        size = x.shape[axis]
        if step > 0:
            start, end = _place(start, size, 0, size), _place(end, size, 0, size)
        else:
            start, end = _place(start, size, 0, size - 1), _place(end, size, -1, size - 1)
        count = (end - start + step - (1 if step > 0 else -1)) // step
        is_empty = size == 0 or (end == 0 or start == size if step > 0 else end == size - 1)
        firsts[axis], strides[axis] = start, step
        shape[axis] = count if not is_empty and dims.assume(count, ">=") else 0
    return ops.strided(x, firsts, strides, shape)


@converts("Pad")
def _pad(call: OnnxCall) -> Node:
    call.ignore("value", 2)  # in the other modes, or where both are given
    x, amounts = call[0], call.sizes(1, "pads")
    mode = call.choice("mode", ("constant", "reflect", "edge", "wrap"), "constant")
    axes = [axis_in(axis, x.rank) for axis in call.integers(3, default=range(x.rank))]
    padding = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    if mode == "constant":
        fill = call.optional(2)
        fill = fill if fill and 0 not in fill.shape else ops.constant(call.get("value", 0), x.dtype)
        return ops.pad(x, fill, [padding.get(axis, (0, 0)) for axis in range(x.rank)])
    for axis, (before, after) in padding.items():
        cuts = [-amount if isinstance(amount, int) and amount < 0 else 0 for amount in (before, after)]
        x, before, after = ops.narrow(x, axis, cuts[0], x.shape[axis] - sum(cuts)), before + cuts[0], after + cuts[1]
        if (before, after) != (0, 0):
            places = apply("sub", ops.iota(x.shape[axis] + before + after), ops.sizes(before))
            x = ops.gather(x, _folded(places, x.shape[axis], mode), axis)
    return x


def _folded(places: Node, size: Dim, mode: str) -> Node:
    """Indices outside [0, size) brought inside."""
    last = ops.sizes(size - 1)
    if mode == "reflect":
        period = apply("max", ops.sizes(2 * size - 2), 1)
        return apply("sub", last, apply("abs", apply("sub", apply("rem", apply("abs", places), period), last)))
    return {"edge": apply("min", apply("max", places, 0), last), "wrap": apply("rem", places, ops.sizes(size))}[mode]


@converts("DepthToSpace")
def _depth_to_space(call: OnnxCall) -> Node:
    (n, c, h, w), b = call[0].shape, call.get("blocksize")
    depth = c // (b * b)
    split, order = {"DCR": ((b, b, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, b, b), (0, 1, 4, 2, 5, 3))}[
        call.choice("mode", ("DCR", "CRD"), "DCR")
    ]
    return ops.reshape(ops.transpose(ops.reshape(call[0], (n, *split, h, w)), order), (n, depth, h * b, w * b))


@converts("SpaceToDepth")
def _space_to_depth(call: OnnxCall) -> Node:
    (n, c, h, w), b = call[0].shape, call.get("blocksize")
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[call.choice("mode", ("DCR", "CRD"), "DCR")]
    blocks = ops.transpose(ops.reshape(call[0], (n, c, h // b, b, w // b, b)), order)
    return ops.reshape(blocks, (n, c * b * b, h // b, w // b))


@converts("EyeLike")
def _eye(call: OnnxCall) -> Node:
    shape = call[0].shape
    ops.require(len(shape) == 2, f"{call[0].type} is no matrix")
    is_on = apply("equal", apply("sub", ops.counting(shape, 1), ops.counting(shape, 0)), call.get("k", 0))
    return ops.cast(is_on, dtype_of(code) if (code := call.get("dtype", 0)) else call[0].dtype)
