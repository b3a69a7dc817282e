"""ONNX's gathers, each as a gather along one axis."""

from collections.abc import Sequence

from kgen.graph import ops
from kgen.graph.elementwise import I64
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, converts
from kgen.graph.ops import apply
from kgen.ir.dims import Dim, Shape, Symbolic, assume, fixed, volume


@converts("Gather")
def _gather(call: OnnxCall) -> Node:
    return ops.gather(call[0], call[1], call.axis(0))


def within(numbers: Node, end: Dim) -> Node:
    """The numbers as int64. A run fails unless all lie in range(end)."""
    numbers = ops.cast(numbers, I64)
    # A gather counts a negative index from the end, so such a number is moved further out.
    return ops.gather(
        ops.iota(end), apply("where", apply("less", numbers, 0), apply("sub", numbers, ops.sizes(end)), numbers)
    )


def flat_index(shape: Shape, coordinates: Sequence[Node]) -> Node:
    """Along the leading axes of `shape` as one, from a tensor of indices for each. Those broadcast."""
    if len(coordinates) == 1:
        return coordinates[0]
    flat = ops.constant(0, I64)
    for index, length in zip(coordinates, shape, strict=False):
        # A gather from 0, 1, 2... counts from the end, and keeps an index past its axis from landing in the next row.
        flat = apply("add", apply("mul", flat, ops.sizes(length)), ops.gather(ops.iota(length), index))
    return flat


def _at(table: Node, coordinates: Sequence[Node]) -> Node:
    count = len(coordinates)
    rows = ops.reshape(table, (volume(table.shape[:count]), *table.shape[count:]))
    return ops.gather(rows, flat_index(table.shape, coordinates))


def element_coordinates(indices: Node, chosen: int) -> list[Node]:
    """The indices along one axis, and each one's own place along the others."""
    return [indices if axis == chosen else ops.counting(indices.shape, axis) for axis in range(indices.rank)]


def nd_coordinates(table: Node, indices: Node, batch_axes: int = 0) -> list[Node]:
    """From indices that have an entry for each along their last axis."""
    outer, last = indices.shape[:-1], indices.rank - 1
    coordinates = [ops.counting(outer, axis) for axis in range(batch_axes)]
    coordinates += [ops.reshape(ops.narrow(indices, last, at, 1), outer) for at in range(fixed(indices.shape[-1]))]
    ops.require(len(coordinates) <= table.rank, f"{indices.type} cannot index {table.type}")
    return coordinates


@converts("GatherElements")
def _gather_elements(call: OnnxCall) -> Node:
    ops.require(call[0].rank == call[1].rank, f"{call[1].type} cannot index {call[0].type}")
    return _at(call[0], element_coordinates(call[1], call.axis(0)))


@converts("GatherND")
def _gather_nd(call: OnnxCall) -> Node:
    return _at(call[0], nd_coordinates(call[0], call[1], call.get("batch_dims", 0)))


@converts("OneHot")
def _one_hot(call: OnnxCall) -> Node:
    indices, depth, values = ops.cast(call[0], I64), call.sizes(1)[0], ops.reshape(call[2], (2,))
    depth, axis = depth if isinstance(depth, Symbolic) else int(depth), call.axis(-1, indices.rank + 1)
    ops.require(assume(depth, ">="), f"its depth is {depth}")
    if call.opset >= 11:
        indices = apply("where", apply("less", indices, 0), apply("add", indices, ops.sizes(depth)), indices)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    is_on = apply("equal", ops.reshape(indices, ops.put(shape, axis, 1)), ops.counting(shape, axis))
    return apply("where", is_on, ops.narrow(values, 0, 1, 1), ops.narrow(values, 0, 0, 1))


@converts("ReverseSequence")
def _reverse_sequence(call: OnnxCall) -> Node:
    x, time, batch = call[0], call.choice("time_axis", (0, 1), 0), call.choice("batch_axis", (0, 1), 1)
    ops.require(time != batch and x.rank >= 2, f"{x.type} needs an axis of time and another of batches")
    steps, rows = ops.counting(x.shape[:2], time), ops.counting(x.shape[:2], batch)
    lengths = ops.reshape(within(call[1], x.shape[time] + 1), rows.shape)
    steps = apply("where", apply("less", steps, lengths), apply("sub", apply("sub", lengths, 1), steps), steps)
    return _at(x, [steps, rows] if time == 0 else [rows, steps])
