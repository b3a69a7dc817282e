"""ONNX's scatters, each as a scatter of rows. Updates of one element are applied in the order in which they lie."""

from collections.abc import Sequence

from kgen.graph import ops
from kgen.graph.elementwise import BOOL, I32, I64, is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, converts
from kgen.graph.onnx.indexing import element_coordinates, flat_index, nd_coordinates, within
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import volume

_REDUCTIONS = ("none", "add", "mul", "min", "max", "mean")


def _scattered(table: Node, coordinates: Sequence[Node], updates: Node, reduction: str = "none") -> Node:
    """With one tensor of indices for each leading axis of the table."""
    ops.require(table.dtype == updates.dtype, f"{updates.type} cannot be written to {table.type}")
    count = len(coordinates)
    indices = flat_index(table.shape, coordinates)
    rows = ops.reshape(table, (volume(table.shape[:count]), *table.shape[count:]))
    if reduction == "none":
        return ops.reshape(ops.scatter(rows, indices, updates), table.shape)
    if table.dtype == BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    rows, updates = ops.widened(rows), ops.widened(updates)
    y = _mean(rows, indices, updates) if reduction == "mean" else ops.scatter(rows, indices, updates, reduction)
    return ops.reshape(ops.narrowed(y, table.dtype), table.shape)


def _mean(rows: Node, indices: Node, updates: Node) -> Node:
    """The table's own value is one of the terms. A mean of integers is rounded down."""
    dtype = rows.dtype if is_float(rows.dtype) else I64
    total, one = ops.scatter(ops.cast(rows, dtype), indices, ops.cast(updates, dtype), "add"), ops.constant(1, I32)
    terms = ops.scatter(ops.broadcast(one, rows.shape[:1]), indices, ops.broadcast(one, indices.shape), "add")
    terms = ops.cast(ops.reshape(terms, (rows.shape[0], *(1,) * (rows.rank - 1))), dtype)
    mean = apply("div", total, terms)
    if is_float(dtype):
        return mean
    return ops.cast(apply("sub", mean, ops.cast(apply("less", apply("rem", total, terms), 0), I64)), rows.dtype)


@converts("Scatter", "ScatterElements")
def _scatter_elements(call: OnnxCall) -> Node:
    table, indices, updates, axis = call[0], call[1], call[2], call.axis(0)
    fits = table.rank == indices.rank and dims.same_shape(indices.shape, updates.shape)
    ops.require(fits, f"{indices.type} and {updates.type} cannot update {table.type}")
    # Graph nets repeat each index along a row of features, and whole rows are far quicker.
    own, rank = indices.inputs[0] if indices.op == "broadcast" else indices, table.rank
    while rank > axis + 1 and own.shape[rank - 1] == 1 and indices.shape[rank - 1] == table.shape[rank - 1]:
        rank -= 1
    leading = ops.broadcast(ops.reshape(own, own.shape[:rank]), indices.shape[:rank])
    return _scattered(table, element_coordinates(leading, axis), updates, call.choice("reduction", _REDUCTIONS, "none"))


@converts("ScatterND")
def _scatter_nd(call: OnnxCall) -> Node:
    coordinates = nd_coordinates(call[0], call[1])
    return _scattered(call[0], coordinates, call[2], call.choice("reduction", _REDUCTIONS, "none"))


@converts("TensorScatter")
def _tensor_scatter(call: OnnxCall) -> Node:
    cache, update, axis = call[0], call[1], call.axis(-2)
    fits = axis > 0 and dims.same_shape(ops.put(cache.shape, axis, 0), ops.put(update.shape, axis, 0))
    ops.require(fits, f"{update.type} cannot be written along axis {axis} of {cache.type}")
    shape, length = update.shape[: axis + 1], cache.shape[axis]
    places = ops.counting(shape, axis)
    if starts := call.optional(2):
        places = apply("add", places, ops.reshape(ops.cast(starts, I64), (shape[0], *(1,) * axis)))
    if call.choice("mode", ("linear", "circular"), "linear") == "circular":
        places = apply("rem", places, ops.sizes(length))
    return _scattered(cache, element_coordinates(ops.broadcast(within(places, length), shape), axis), update)


@converts("MaxUnpool")
def _max_unpool(call: OnnxCall) -> Node:
    x, window = call[0], call.get("kernel_shape")
    stride, pads = call.get("strides", [1] * len(window)), call.get("pads", [0] * 2 * len(window))
    axes = zip(x.shape[2:], stride, window, pads, pads[len(window) :], strict=False)
    shape = (*x.shape[:2], *((size - 1) * step + taps - before - after for size, step, taps, before, after in axes))
    shape = tuple(call.sizes(2, default=shape))
    zeros = ops.broadcast(ops.constant(0, x.dtype), (volume(shape),))
    return ops.reshape(ops.scatter(zeros, within(call[1], volume(shape)), x), shape)
