"""The ops that take their places from a tensor. A start that would put a slice outside its operand is clamped."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from kgen.graph import ops
from kgen.graph.elementwise import I32, I64
from kgen.graph.grids import number
from kgen.graph.ir import Node
from kgen.graph.ops import apply
from kgen.graph.stablehlo.call import StablehloCall, converts, has_type
from kgen.graph.stablehlo.constraints import constrain
from kgen.graph.stablehlo.types import UnsupportedStablehlo
from kgen.ir import dims
from kgen.ir.dims import Dim, volume


def _clamped(start: Node, last: Dim, reach: Dim) -> Node:
    """In a type that can count to `reach`."""
    ops.require(dims.assume(last, ">="), "a slice is larger than its operand")
    is_small = start.dtype.itemsize < 4 or start.dtype == I32
    start = ops.cast(start, I32 if is_small and isinstance(reach, int) and reach < 2**31 else I64)
    return apply("min", apply("max", start, 0), ops.sizes(last, start.dtype))


def _picked(x: Node, places: Mapping[int, Node]) -> tuple[Node, list[int]]:
    """Indexes some axes of `x` by tensors that broadcast. Also gives the other axes, which come last."""
    rest = [axis for axis in range(x.rank) if axis not in places]
    axes = sorted(places)
    dtype = I32 if all(place.dtype == I32 for place in places.values()) else I64
    flat = ops.cast(places[axes[0]], dtype)
    for axis in axes[1:]:
        flat = apply("add", apply("mul", flat, ops.sizes(x.shape[axis], dtype)), ops.cast(places[axis], dtype))
    # The indexed axes become one, where the first of them was, so that one of them alone needs no copy.
    before, after = rest[: axes[0]], rest[axes[0] :]
    shape = [*(x.shape[a] for a in before), volume(x.shape[a] for a in axes), *(x.shape[a] for a in after)]
    found = ops.gather(ops.reshape(ops.transpose(x, [*before, *axes, *after]), shape), flat, axes[0])
    end = axes[0] + flat.rank
    return ops.transpose(found, [*range(axes[0], end), *range(axes[0]), *range(end, found.rank)]), rest


@converts("gather", "dynamic_gather")
def _gather(call: StablehloCall) -> Node:
    x, indices, settings = call[0], call[1], call.attributes
    grid = call.result.quantized
    constrain(has_type(x, call.result), "C23", "the operand and the result must have one element type")
    if grid and grid.axis is not None:
        raise UnsupportedStablehlo("per-axis types are not supported")
    sizes: Sequence[Dim] = settings["slice_sizes"] if call.op == "gather" else call.sizes(2)
    vector, batching = settings["index_vector_dim"], settings["operand_batching_dims"]
    if vector == indices.rank:
        indices = ops.reshape(indices, (*indices.shape, 1))
    batch = (*indices.shape[:vector], *indices.shape[vector + 1 :])
    dropped = {*settings["collapsed_slice_dims"], *batching}
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    moving = {axis: at for at, axis in enumerate(settings["start_index_map"]) if sizes[axis] != x.shape[axis]}
    windows = [axis for axis in kept if axis in moving]
    # Places have the axes of the batch, and then one for each slice that moves.
    shape = (*batch, *(sizes[axis] for axis in windows))
    reach = volume(x.shape[axis] for axis in (*moving, *batching))
    places = {}
    for axis, at in moving.items():
        start = ops.reshape(ops.narrow(indices, vector, at, 1), (*batch, *(1,) * len(windows)))
        places[axis] = start = _clamped(start, x.shape[axis] - dims.greatest(1, sizes[axis]), reach)
        if axis in windows:
            within = ops.counting(shape, len(batch) + windows.index(axis), I32)
            places[axis] = apply("add", start, ops.cast(within, start.dtype))
    for axis, at in zip(batching, settings["start_indices_batching_dims"], strict=True):
        places[axis] = ops.counting(shape, at - (at > vector), I32)
    counts = [size if axis in places else 1 if axis in dropped else sizes[axis] for axis, size in enumerate(x.shape)]
    x = ops.strided(x, (0,) * x.rank, (1,) * x.rank, counts)
    found, rest = _picked(x, places) if places else (x, list(range(x.rank)))
    still = [axis for axis in rest if axis in kept]
    outer = found.shape[: found.rank - len(rest)] or (1,) * len(shape)
    tail = [counts[axis] for axis in still]
    found = ops.broadcast(ops.reshape(found, (*outer, *tail)), (*shape, *tail))
    offsets, batches = (len(batch) + [*windows, *still].index(axis) for axis in kept), iter(range(len(batch)))
    order = [next(offsets if axis in settings["offset_dims"] else batches) for axis in range(found.rank)]
    return ops.transpose(found, order)


@converts("dynamic_slice")
def _dynamic_slice(call: StablehloCall) -> Node:
    x = call[0]
    for axis, (start, size) in enumerate(zip(call.operands[1:], call.attributes["slice_sizes"], strict=True)):
        last = x.shape[axis] - size
        if isinstance(at := number(start), int):
            x = ops.narrow(x, axis, dims.least(max(at, 0), last), size)
        elif last != 0:
            first = _clamped(start, last, x.shape[axis])
            x = ops.gather(x, apply("add", ops.iota(size, first.dtype), first), axis)
    return x


@converts("dynamic_update_slice")
def _dynamic_update(call: StablehloCall) -> Node:
    x, update = call[0], call[1]
    if 0 in update.shape:
        return x
    inside = []
    for axis, (start, size) in enumerate(zip(call.operands[2:], update.shape, strict=True)):
        if (length := x.shape[axis]) != size:
            first = _clamped(start, length - size, length)
            offset = apply("sub", ops.iota(length, first.dtype), first)
            nearest = apply("min", apply("max", offset, 0), ops.sizes(size - 1, first.dtype))
            update = update if size == 1 else ops.gather(update, nearest, axis)
            inside.append(ops.reshape(apply("equal", offset, nearest), ops.put((1,) * x.rank, axis, length)))
    return call.typed(apply("where", reduce(partial(apply, "and"), inside), update, x)) if inside else update
