"""ONNX's gathers, each as a gather along one axis."""

from collections.abc import Sequence

from kgen.graph import ops
from kgen.graph.elementwise import I64
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, converts
from kgen.graph.ops import apply
from kgen.ir.dims import fixed, volume


@converts("Gather")
def _gather(call: OnnxCall) -> Node:
    return ops.gather(call[0], call[1], call.axis(0))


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
