"""Gathers from weights as they are stored, so that only the rows that are picked are read and decoded.

If a GEMM multiplies by the same weights, they are read as it has packed them.
"""

from collections.abc import Container
from functools import partial

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32
from kgen.graph.ir import Graph, Node
from kgen.graph.lowering.linear import is_linear
from kgen.graph.rewrite import rewrite
from kgen.graph.weights import LazyWeights
from kgen.ir.blocks import check_blocks, stored_parts
from kgen.ir.dims import fixed, volume


def gather_stored_rows(graph: Graph) -> Graph:
    linears = (node for node in graph.nodes if node.op == "dot" and is_linear(node))
    return rewrite(graph, partial(_rule, {node.inputs[1]["weights"] for node in linears}))


def settle_decodes(graph: Graph) -> Graph:
    """Puts a view after each decode. A layer that reshapes its operand then gets the values, not another decode."""
    return rewrite(graph, lambda x: Node("reshape", (x,), x.dtype, x.shape) if x.op == "decode" else None)


def _can_share(weights: LazyWeights) -> bool:
    """Packing may cut float32 into pieces, and sort or pad the columns of a format."""
    tensor = weights.tensor("w", ("N", "K"))
    if not tensor.format:
        return tensor.dtype.size == 2 and weights.shape[1] > 1
    return not tensor.format.group_index and weights.shape[1] % tensor.format.weights == 0


def _shared_rows(table: Node, indices: Node) -> Node:
    """The gather from all the numbers of the rows checks the indices, and counts negative ones from the end."""
    (count, k), picked = table.shape, volume(indices.shape)
    rows = ops.gather(ops.constant(np.arange(fixed(count), dtype=np.int32)), indices, 0)
    shared = Node("shared_rows", (table, ops.reshape(rows, (picked,))), F32, (picked, k), {"axis": 0})
    return ops.reshape(shared, (*indices.shape, k))


def _rule(multiplied: Container[LazyWeights], node: Node) -> Node | None:
    if node.op != "gather" or node.inputs[0].op != "weights":
        return None
    (table, indices), axis = node.inputs, node["axis"]
    weights = table["weights"]
    if weights in multiplied and axis == 0 and _can_share(weights):
        return _shared_rows(table, indices)
    tensor = weights.tensor("w", tuple(f"A{axis}" for axis in range(table.rank)))
    if not (fmt := tensor.format):
        return ops.cast(ops.gather(ops.constant(weights.load()), indices, axis), F32)
    parts = stored_parts(tensor, *check_blocks(tensor, {tensor.name: weights.load()}))
    arrays, lead = [parts[slot.name] for slot in tensor.parts], fmt.parts[0]
    columns = (arrays[0].shape[-1] - lead.row_bytes(0)) // lead.block_bytes * fmt.weights
    values = ops.decoded(fmt, list(map(ops.constant, arrays)), columns)
    places = parts[tensor.places.name] if tensor.places else None
    if places is None or (len(places) == columns and (places == range(columns)).all()):
        return ops.gather(values, indices, axis)
    if axis == table.rank - 1:
        return None
    return ops.gather(ops.gather(values, indices, axis), ops.constant(places), node.rank - 1)
