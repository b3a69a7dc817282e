"""Gathers from weights as they are stored, so that only the rows that are picked are read and decoded."""

from kgen.graph import ops
from kgen.graph.elementwise import F32
from kgen.graph.ir import Graph, Node
from kgen.graph.rewrite import rewrite
from kgen.ir.blocks import check_blocks, stored_parts


def gather_stored_rows(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(node: Node) -> Node | None:
    if node.op != "gather" or node.inputs[0].op != "weights":
        return None
    (table, indices), axis = node.inputs, node["axis"]
    weights = table["weights"]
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
