"""Makes a graph's nodes and works out their shapes. Operands that do not fit raise ModelError.

Windows are channels-last only, and a dot names its axes by letters: a front end says any other layout with
`transpose`, which the passes then remove. `typed` gives a result a quantized type.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kgen.graph.attention import attention_node
from kgen.graph.elementwise import BOOL, F32, FUNCTIONS, I32, I64, PREDICATES, U8, is_float, limits
from kgen.graph.ir import Node, Quantized
from kgen.graph.ir import require as require
from kgen.graph.rows import hadamard as hadamard
from kgen.graph.rows import rope as rope
from kgen.graph.rows import top_k as top_k
from kgen.graph.state import arrays_of as arrays_of
from kgen.graph.state import decoded as decoded
from kgen.graph.state import encoded as encoded
from kgen.graph.state import on_rows
from kgen.graph.state import scatter as scatter
from kgen.graph.state import state as state
from kgen.graph.weights import experts as experts
from kgen.graph.weights import linear as linear
from kgen.graph.weights import weights as weights
from kgen.ir.attention import DENSE, PAGE_TABLE, PAGED
from kgen.ir.dims import Dim, Shape, Symbolic, assume, fixed, same, volume
from kgen.ops.rules import MAX_RANK

Padding = Sequence[tuple[Dim, Dim]]
MAX_ELEMENTS = 2**36


def check_size(node: Node) -> None:
    """Of what a front end has read."""
    count = volume(size for size in node.shape if isinstance(size, int) and size)
    require(fixed(count) <= MAX_ELEMENTS, f"{node.type} has over {MAX_ELEMENTS} elements")
    require(node.rank <= MAX_RANK, f"a tensor has at most {MAX_RANK} axes")


def placeholder(dtype: DTypeLike, shape: Sequence[Dim]) -> Node:
    return Node("input", (), np.dtype(dtype), tuple(shape))


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    array = np.asarray(value, dtype)
    return Node("constant", (), array.dtype, array.shape, {"value": array})


def sizes(values: Any, dtype: DTypeLike = I64) -> Node:
    """An integer tensor whose elements may be symbolic sizes."""
    array = np.array(values, object)
    if not any(isinstance(size, Symbolic) for size in array.flat):
        return constant(array.astype(dtype))
    return Node("sizes", (), np.dtype(dtype), array.shape, {"values": tuple(array.flat)})


def iota(length: Dim, dtype: DTypeLike = I64) -> Node:
    """0, 1, 2 and so on."""
    return Node("iota", (), np.dtype(dtype), (length,))


def counting(shape: Shape, axis: int, dtype: DTypeLike = I64) -> Node:
    """Each element's index along `axis`, as a tensor that broadcasts to `shape`."""
    return reshape(iota(shape[axis], dtype), put((1,) * len(shape), axis, shape[axis]))


def typed(node: Node, dtype: DTypeLike, quantized: Quantized | None = None) -> Node:
    """`node`, which was just made, with another result type."""
    return Node(node.op, node.inputs, np.dtype(dtype), node.shape, node.attrs, quantized)


def bitcast(x: Node, dtype: DTypeLike, quantized: Quantized | None = None) -> Node:
    """The same bytes as another type of the same size."""
    require(np.dtype(dtype).itemsize == x.dtype.itemsize, f"{x.type} cannot be read as {np.dtype(dtype).name}")
    return Node("bitcast", (x,), np.dtype(dtype), x.shape, {}, quantized)


def broadcast_shape(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                fits = result[axis] == 1 or same(result[axis], size)
                require(fits, f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
                if result[axis] == 1 or isinstance(size, int):
                    result[axis] = size
    return tuple(result)


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def pointwise(op: str, operands: Sequence[Node], dtype: np.dtype, /, **attrs: Any) -> Node:
    """Any elementwise node. Each operand ends up with the result's rank, or as a scalar with no axes."""
    shape = broadcast_shape(*(x.shape for x in operands))
    bare = [not x.shape or (x.is_constant and x.is_scalar) for x in operands]
    bare[0] &= not all(bare)
    aligned = (reshape(x, ()) if scalar else with_rank(x, len(shape)) for x, scalar in zip(operands, bare, strict=True))
    return Node(op, tuple(aligned), dtype, shape, attrs)


def apply(op: str, *operands: Node | float) -> Node:
    """One of `elementwise.FUNCTIONS`. Numbers take the type of the tensors beside them."""
    assert op in FUNCTIONS, op
    tensors = [x for x in operands[op == "where" :] if isinstance(x, Node)]
    dtype = tensors[0].dtype if tensors else F32
    fits = all(x.dtype == dtype for x in tensors) or any(x.quantized for x in tensors)
    require(fits, f"the operands differ in type: {' and '.join(x.type for x in tensors)}")
    nodes = [x if isinstance(x, Node) else constant(x, dtype) for x in operands]
    return pointwise(op, nodes, BOOL if op in PREDICATES else dtype)


def cast(x: Node, dtype: DTypeLike, quantized: Quantized | None = None) -> Node:
    """Floats go to integers toward zero, and integers wrap. To or from a quantized type, the value is kept."""
    if x.dtype == dtype and not x.quantized and not quantized:
        return x
    return Node("cast", (x,), np.dtype(dtype), x.shape, {}, quantized)


def widened(x: Node) -> Node:
    """A narrow float as float32, for an op of several steps to compute in. Any other tensor stays as it is."""
    is_narrow = is_float(x.dtype) and x.dtype.itemsize < F32.itemsize
    return Node("cast", (x,), F32, x.shape, {"implicit": True}) if is_narrow else x


def narrowed(y: Node, dtype: np.dtype) -> Node:
    """The result of such an op in its own type. Unlike `cast`, this need not round in the middle of a layer."""
    return y if y.dtype == dtype else Node("cast", (y,), dtype, y.shape, {"implicit": True})


def quantize(
    x: Node,
    scale: Node,
    zero_point: Node,
    bounds: tuple[float, float] | None = None,
    rounding: str = "half_even",
    zero_point_first: bool = False,
    saturate: bool = True,
) -> Node:
    """Codes of the zero point's type, within `bounds`. NaN becomes the zero point, but stays NaN in a float type.

    The scale and the zero point broadcast against `x`, here and in `dequantize`, so every granularity is a shape.
    """
    low, high = bounds or limits(zero_point.dtype)
    attrs = {"low": low, "high": high, "rounding": rounding, "zero_point_first": zero_point_first, "saturate": saturate}
    return pointwise("quantize", (x, scale, zero_point), zero_point.dtype, **attrs)


def dequantize(codes: Node, scale: Node, zero_point: Node, dtype: DTypeLike | None = None) -> Node:
    require(codes.dtype == zero_point.dtype, f"the codes are {codes.type} but the zero point is {zero_point.type}")
    return pointwise("dequantize", (codes, scale, zero_point), np.dtype(dtype or scale.dtype))


def center(codes: Node, zero_point: Node) -> Node:
    """codes - zero_point as int32: the operand of a dot or convolution that gives exact integer sums."""
    require(codes.dtype == zero_point.dtype, f"the codes are {codes.type} but the zero point is {zero_point.type}")
    return pointwise("center", (codes, zero_point), I32)


def dynamic_grid(x: Node) -> tuple[Node, Node]:
    """The scale and the uint8 zero point that span `x` and 0."""
    return Node("dynamic_scale", (x,), F32, ()), Node("dynamic_zero_point", (x,), U8, ())


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    fits = all(assume(size, ">=") for size in shape) and same(volume(shape), volume(x.shape))
    require(fits, f"{x.type} cannot take the shape {list(shape)}")
    if x.op == "decode" and shape[-1:] == x.shape[-1:]:
        return on_rows(x, lambda part: reshape(part, (*shape[:-1], part.shape[-1])))
    if x.is_constant and not x.quantized and all(isinstance(size, int) for size in shape):
        return constant(x.value.reshape(shape))  # type: ignore[arg-type]
    return Node("reshape", (x,), x.dtype, shape, {}, x.quantized)


def transpose(x: Node, order: Sequence[int]) -> Node:
    """Axis i of the result is axis order[i] of `x`."""
    order = tuple(order)
    require(sorted(order) == list(range(x.rank)), f"{list(order)} is no order for the axes of {x.type}")
    if order == tuple(range(x.rank)):
        return x
    if x.op == "decode" and order[-1] == x.rank - 1:
        return on_rows(x, lambda part: transpose(part, order))
    quantized = x.quantized
    if quantized and quantized.axis is not None:
        quantized = Quantized(**{**vars(quantized), "axis": order.index(quantized.axis)})
    return Node("transpose", (x,), x.dtype, tuple(x.shape[axis] for axis in order), {"order": order}, quantized)


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    shape = broadcast_shape(tuple(shape), x.shape)
    x = with_rank(x, len(shape))
    return x if shape == x.shape else Node("broadcast", (x,), x.dtype, shape, {}, x.quantized)


def strided(x: Node, starts: Sequence[Dim], steps: Sequence[int], shape: Sequence[Dim]) -> Node:
    """A slice: along each axis, `shape` elements from `starts`, `steps` apart. A step may be negative."""
    for start, step, count, size in zip(starts, steps, shape, x.shape, strict=True):
        ends = (start, start + (count - 1) * step)
        is_whole = (start, step, count) == (0, 1, size)
        inside = count == 0 or is_whole or all(assume(end, ">=") and assume(size - 1 - end, ">=") for end in ends)
        require(inside and assume(count, ">="), f"a slice reaches outside {x.type}")
    if tuple(shape) == x.shape and all(step == 1 for step in steps):
        return x
    if x.op == "decode" and (steps[-1], shape[-1]) == (1, x.shape[-1]):
        return on_rows(x, lambda part: strided(part, starts, steps, (*shape[:-1], part.shape[-1])))
    return Node("slice", (x,), x.dtype, tuple(shape), {"starts": tuple(starts), "steps": tuple(steps)}, x.quantized)


def narrow(x: Node, axis: int, start: Dim, count: Dim, step: int = 1) -> Node:
    """A slice along one axis."""
    return strided(x, put((0,) * x.rank, axis, start), put((1,) * x.rank, axis, step), put(x.shape, axis, count))


def put(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    for part in parts:
        fits = part.rank == first.rank and all(map(same, put(part.shape, axis, 0), put(first.shape, axis, 0)))
        require(fits and part.dtype == first.dtype, f"{first.type} and {part.type} cannot be joined on axis {axis}")
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    shape = put(first.shape, axis, sum(part.shape[axis] for part in parts))
    return (
        parts[0]
        if len(parts) == 1
        else Node("concat", tuple(parts), first.dtype, shape, {"axis": axis}, first.quantized)
    )


def pad(x: Node, fill: Node, padding: Padding, holes: Sequence[int] | None = None) -> Node:
    """Adds the scalar `fill` before and after each axis, and `holes` of it between neighbours. Negative amounts cut."""
    holes = tuple(holes or (0,) * x.rank)
    require(len(padding) == x.rank and fill.is_scalar and fill.dtype == x.dtype, f"the padding does not fit {x.type}")
    for axis, (before, after) in enumerate(padding):
        cuts = [-amount if isinstance(amount, int) and amount < 0 else 0 for amount in (before, after)]
        if any(cuts):
            grown = pad(x, fill, put(padding, axis, (before + cuts[0], after + cuts[1])), holes)
            return narrow(grown, axis, cuts[0], grown.shape[axis] - sum(cuts))
    spread = (0 if size == 0 else size + (size - 1) * gap for size, gap in zip(x.shape, holes, strict=True))
    shape = tuple(size + before + after for size, (before, after) in zip(spread, padding, strict=True))
    attrs = {"padding": tuple(map(tuple, padding)), "holes": holes}
    return x if shape == x.shape else Node("pad", (x, reshape(fill, ())), x.dtype, shape, attrs, x.quantized)


def gather(table: Node, indices: Node, axis: int = 0) -> Node:
    """NumPy's `take`: a negative index counts from the end, and one out of range is an error."""
    require(indices.dtype in (I32, I64), f"indices are int32 or int64, not {indices.dtype.name}")
    if indices.is_constant and indices.value.size:
        reach = max(int(indices.value.max()) + 1, -int(indices.value.min()))
        require(assume(table.shape[axis] - reach, ">="), f"an index lies outside axis {axis} of {table.type}")
    if table.op == "decode" and axis < table.rank - 1:
        return on_rows(table, lambda part: gather(part, indices, axis))
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return Node("gather", (table, indices), table.dtype, shape, {"axis": axis}, table.quantized)


def dot(a: Node, b: Node, formula: str) -> Node:
    """A sum of products written as for `einsum`, such as "bmk,kn->bmn". Integer sums are exact."""
    left, right, out = axes_of(formula)
    require((len(left), len(right)) == (a.rank, b.rank), f"{a.type} and {b.type} do not fit {formula}")
    lengths = dict(zip(left, a.shape, strict=True))
    for letter, size in zip(right, b.shape, strict=True):
        require(same(lengths.setdefault(letter, size), size), f"{a.type} and {b.type} cannot be multiplied")
    return Node("dot", (a, b), a.dtype, tuple(lengths[letter] for letter in out), {"formula": formula})


def axes_of(formula: str) -> list[str]:
    """The letters of a dot's two operands and of its result."""
    return formula.replace("->", ",").split(",")


def _slide(x: Node, window: Shape, attrs: dict[str, Any]) -> Shape:
    """The spatial shape of the result."""
    count = x.rank - 2
    require(count > 0 and all(len(v) == count for v in (window, *attrs.values())), f"the window does not fit {x.type}")
    steps = (*attrs["stride"], *attrs["dilation"])
    require(all(step > 0 for step in steps), "strides and dilations must be positive")
    shape = []
    for axis, size in enumerate(x.shape[1:-1]):
        spread = 0 if size == 0 else (size - 1) * attrs.get("input_dilation", (1,) * count)[axis] + 1
        travel = spread + sum(attrs["padding"][axis]) - (window[axis] - 1) * attrs["dilation"][axis] - 1
        shape.append(travel // attrs["stride"][axis] + 1 if assume(travel, ">=") else 0)
    return tuple(shape)


def _window(count: int, padding: Padding | None, **steps: Sequence[int] | None) -> dict[str, Any]:
    attrs: dict[str, Any] = {name: tuple(values or (1,) * count) for name, values in steps.items()}
    return {**attrs, "padding": tuple(map(tuple, padding or ((0, 0),) * count))}


def conv(
    x: Node,
    w: Node,
    stride: Sequence[int] | None = None,
    padding: Padding | None = None,
    dilation: Sequence[int] | None = None,
    groups: int = 1,
    input_dilation: Sequence[int] | None = None,
) -> Node:
    """x [N, ..., C] by w [O, ..., C / groups]. Padding, which may be negative, and dilation's holes are real zero."""
    fits = x.rank == w.rank > 2 and groups > 0 and same(x.shape[-1], w.shape[-1] * groups)
    require(fits and same(w.shape[0] // groups * groups, w.shape[0]), f"the channels differ: {x.type} by {w.type}")
    attrs = _window(x.rank - 2, padding, stride=stride, dilation=dilation, input_dilation=input_dilation)
    shape = (x.shape[0], *_slide(x, w.shape[1:-1], attrs), w.shape[0])
    return Node("conv", (x, w), x.dtype, shape, {**attrs, "groups": groups})


def pool(
    kind: str,
    x: Node,
    window: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Padding | None = None,
    dilation: Sequence[int] | None = None,
    count_padding: bool = False,
) -> Node:
    """The "max", "sum" or "mean" of windows of x [N, ..., C]. Padding takes no part, unless a mean counts it as 0."""
    require(all(size > 0 for size in window), "a window's sizes must be positive")
    attrs = _window(x.rank - 2, padding, stride=stride, dilation=dilation)
    shape = (x.shape[0], *_slide(x, tuple(window), attrs), x.shape[-1])
    attrs |= {"kind": kind, "window": tuple(window), "count_padding": count_padding}
    return Node("pool", (x,), x.dtype, shape, attrs)


def reduce(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """The "sum", "mean", "max" or "min" along `axes`, which stay, with size 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Node("reduce", (x,), x.dtype, shape, {"kind": kind, "axes": tuple(sorted(set(axes)))})


def attention(
    q: Node,
    k: Node,
    v: Node,
    *,
    mask: Node | None = None,
    sinks: Node | None = None,
    key_lengths: Node | None = None,
    query_offsets: Node | None = None,
    **settings: Any,
) -> Node:
    """Of q [B, T, H, D], and k and v [B, S, Hkv, D], which may be in formats. All may lack B.

    `kgen.ir.attention` says what is computed. The mask broadcasts to [B, H, T, S].
    `settings` are `causal`, `window`, `scale` and `softcap`; and `a8`, which quantizes q if k is in a format.
    """
    require(q.rank in (3, 4), f"the queries are {q.type}; expected [T, H, D] or [B, T, H, D]")
    layouts = {name: tuple(axis for axis in axes if axis != "B" or q.rank == 4) for name, axes in DENSE.items()}
    if mask is not None:
        whole = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3]) if k.rank == q.rank else ()
        fits = mask.rank <= len(whole) and len(broadcast_shape(whole, mask.shape)) == len(whole)
        require(fits, f"the mask {mask.type} does not broadcast to {list(whole)}")
        sizes = zip(layouts["mask"], with_rank(mask, q.rank).shape, strict=True)
        kept = {axis: size for axis, size in sizes if size != 1}
        layouts["mask"], mask = tuple(kept), reshape(mask, tuple(kept.values()))
    lengths, offsets = (node and cast(node, I32) for node in (key_lengths, query_offsets))
    return attention_node(dict(zip(DENSE, (q, k, v, mask, sinks, lengths, offsets), strict=True)), layouts, **settings)


def paged_attention(
    q: Node,
    k_cache: Node,
    v_cache: Node,
    qo_indptr: Node,
    kv_indptr: Node,
    kv_indices: Node,
    last_page_len: Node,
    *,
    sinks: Node | None = None,
    **settings: Any,
) -> Node:
    """As `attention`, for the queries [T, H, D] of several sequences, and caches [pages, page, Hkv, D]."""
    table = dict(zip(PAGE_TABLE, (qo_indptr, kv_indptr, kv_indices, last_page_len), strict=True))
    given = {**dict(zip(PAGED, (q, k_cache, v_cache), strict=False)), **table, "sinks": sinks}
    return attention_node(given, PAGED, **settings)


def softmax(x: Node, axis: int, log: bool = False) -> Node:
    return Node("softmax", (x,), x.dtype, x.shape, {"kind": "log_softmax" if log else "softmax", "axes": (axis,)})


def norm(kind: str, x: Node, axes: Sequence[int], epsilon: float) -> Node:
    """x / sqrt(mean(x^2) + epsilon) for "rms", and the same of x - mean(x) for "layer"."""
    return Node("norm", (x,), x.dtype, x.shape, {"kind": kind, "axes": tuple(sorted(axes)), "epsilon": epsilon})


def route(logits: Node, k: int, renormalize: bool = True) -> tuple[Node, Node]:
    """The weights [..., k] of the k experts with the largest logits, and their ids.

    The weights are those of a softmax over all experts. With `renormalize` they are then made to sum to 1, which is
    the softmax over the k alone.
    """
    values, ids = top_k(logits, k)
    last = logits.rank - 1
    return softmax(values, last) if renormalize else top_k(softmax(logits, last), k)[0], ids
