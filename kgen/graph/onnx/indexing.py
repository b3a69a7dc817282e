"""ONNX's gathers, each as a gather along one axis."""

from collections.abc import Sequence

from kgen.graph import ops
from kgen.graph.elementwise import I64
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, converts
from kgen.graph.ops import apply
from kgen.ir.dims import Dim, Symbolic, assume, fixed, volume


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


def _at(table: Node, coordinates: Sequence[Node]) -> Node:
    """table[coordinates], with one tensor of indices for each leading axis."""
    if (count := len(coordinates)) == 1:
        return ops.gather(table, coordinates[0])
    flat = ops.constant(0, I64)
    for index, length in zip(coordinates, table.shape, strict=False):
        # A gather from 0, 1, 2... counts from the end, and keeps an index past its axis from landing in the next row.
        flat = apply("add", apply("mul", flat, ops.sizes(length)), ops.gather(ops.iota(length), index))
    return ops.gather(ops.reshape(table, (volume(table.shape[:count]), *table.shape[count:])), flat)


@converts("GatherElements")
def _gather_elements(call: OnnxCall) -> Node:
    table, indices, chosen = call[0], ops.cast(call[1], I64), call.axis(0)
    ops.require(table.rank == indices.rank, f"{indices.type} cannot index {table.type}")
    return _at(table, [indices if axis == chosen else ops.counting(indices.shape, axis) for axis in range(table.rank)])


@converts("GatherND")
def _gather_nd(call: OnnxCall) -> Node:
    table, indices = call[0], ops.cast(call[1], I64)
    outer, last = indices.shape[:-1], indices.rank - 1
    coordinates = [ops.counting(outer, axis) for axis in range(call.get("batch_dims", 0))]
    coordinates += [
        ops.reshape(ops.narrow(indices, last, index, 1), outer) for index in range(fixed(indices.shape[-1]))
    ]
    ops.require(len(coordinates) <= table.rank, f"{indices.type} cannot index {table.type}")
    return _at(table, coordinates)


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
