"""Removes quantized types: an op on them becomes dequantize, the float op, and quantize to its result's type."""

from dataclasses import replace

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, MOVEMENT, is_float
from kgen.graph.finite import Finite
from kgen.graph.ir import Graph, Node, Quantized, label


def to_qdq(graph: Graph) -> Graph:
    """Afterwards each tensor that was quantized is its plain codes."""
    if not any(node.quantized for node in (*graph.nodes, *graph.inputs.values())):
        return graph
    new = {node: ops.typed(node, node.dtype) for node in graph.inputs.values()}
    finite = Finite()
    for node in graph.nodes:
        if node not in new:
            new[node] = label(_expanded(node, [new[source] for source in node.inputs], finite), node.name)
    inputs, outputs = ({name: new[node] for name, node in ports.items()} for ports in (graph.inputs, graph.outputs))
    return replace(graph, inputs=inputs, outputs=outputs)


def grid_of(node: Node) -> tuple[Node, Node]:
    """The scale and the zero point of a node's quantized type, as constants that broadcast against it."""
    grid = node.quantized
    assert grid is not None
    shape = () if grid.axis is None else ops.put((1,) * node.rank, grid.axis, -1)
    zero_point = np.broadcast_to(grid.zero_point, np.shape(grid.scale))
    return ops.constant(np.reshape(grid.scale, shape)), ops.constant(zero_point.reshape(shape), node.dtype)


def same_grid(a: Quantized | None, b: Quantized) -> bool:
    if a is None or (a.low, a.high) != (b.low, b.high):
        return False
    return np.array_equal(a.scale, b.scale) and np.array_equal(a.zero_point, b.zero_point)


def _expanded(node: Node, codes: list[Node], finite: Finite) -> Node:
    grid = node.quantized
    data = node.inputs[:1] if node.op == "gather" else node.inputs
    moves_codes = grid and node.op in MOVEMENT and all(same_grid(source.quantized, grid) for source in data)
    if not any(source.quantized for source in (node, *node.inputs)):
        return node.on(codes)
    if node.op == "bitcast" and codes[0].dtype == node.dtype:
        return codes[0]
    if moves_codes or node.op in ("constant", "bitcast"):
        return ops.typed(node.on(codes), node.dtype)
    pairs = zip(node.inputs, codes, strict=True)
    values = [ops.dequantize(plain, *grid_of(source)) if source.quantized else plain for source, plain in pairs]
    if node.op in ("min", "max") or (node.op == "cast" and grid is None):
        values = [_as_number(value) for value in values]
    if grid is None:
        return ops.cast(values[0], node.dtype) if node.op == "cast" else node.on(values)
    scale, zero_point = grid_of(node)
    result = values[0] if node.op == "cast" and is_float(values[0].dtype) else ops.typed(node.on(values), scale.dtype)
    if zero_point.value.any() and not finite(result):
        # StableHLO's own tests expect NaN to become the code 0, whatever that stands for.
        result = ops.cast(result, F32)
        of_code_0 = ops.constant(-zero_point.value.astype(F32) * scale.value.astype(F32))
        result = ops.apply("where", ops.apply("not_equal", result, result), of_code_0, result)
    return ops.quantize(result, scale, zero_point, (grid.low, grid.high), zero_point_first=grid.zero_point_first)


def _as_number(value: Node) -> Node:
    """The bound of a clamp, if it is one code, as its value. The clamp can then become a range of codes."""
    if value.op != "dequantize":
        return value
    code, scale, zero_point = value.inputs
    while code.op in ("broadcast", "reshape"):
        code = code.inputs[0]
    if not all(part.is_constant and part.is_scalar for part in (code, scale, zero_point)):
        return value
    number = np.float32(code.value.item() - zero_point.value.item()) * np.float32(scale.value.item())
    return ops.broadcast(ops.constant(number, value.dtype), value.shape)
