"""Grows the regions that run on codes through ops that keep values: the op moves codes, and dequantize follows it."""

from collections.abc import Callable

from kgen.graph import ops
from kgen.graph.elementwise import is_float
from kgen.graph.grids import is_per_tensor, is_positive, is_same, is_zero
from kgen.graph.ir import Graph, Node
from kgen.graph.passes.fold import folded
from kgen.graph.rewrite import rewrite_counting

_DECODERS = ("dequantize", "center")


def grow_regions(graph: Graph) -> Graph:
    return rewrite_counting(graph, _rule)


def _rule(node: Node, shared: Callable[[Node], bool]) -> Node | None:
    if not node.inputs:
        return None
    x = node.inputs[0]
    if node.op == "quantize" and x.op == "concat" and is_per_tensor(node) and not shared(x):
        parts = [Node("quantize", (part, *node.inputs[1:]), node.dtype, part.shape, node.attrs) for part in x.inputs]
        return ops.concat(parts, x["axis"])
    if node.op == "gather" and node["axis"] == 0 and x.op == "reshape" and x.inputs[0].shape[:1] == x.shape[:1]:
        # A table in blocks.
        rows = _rule(ops.gather(x.inputs[0], node.inputs[1]), shared)
        return rows and ops.reshape(rows, node.shape)
    if x.op not in _DECODERS or x.inputs[0].shape != x.shape or not (moved := _on_codes(node, x)):
        return None
    return ops.pointwise(x.op, [folded(part) for part in moved], x.dtype)


def _on_codes(node: Node, decoder: Node) -> list[Node] | None:
    """The codes after the op, and their grid."""
    codes, *grid = decoder.inputs

    def moving(*inputs: Node) -> Node:
        return Node(node.op, inputs, codes.dtype, node.shape, node.attrs)

    match node.op:
        case "transpose":
            return [moving(codes), *(ops.transpose(part, node["order"]) if part.shape else part for part in grid)]
        case "reshape" | "slice" | "broadcast" if is_per_tensor(decoder):
            return [moving(codes), *grid]
        case "reshape" if all(set(part.shape[:-1]) <= {1} for part in grid) and node.shape[-1:] == codes.shape[-1:]:
            return [moving(codes), *(ops.reshape(part, part.shape[-1:]) for part in grid)]
        case "gather":
            return [moving(codes, node.inputs[1]), *(_gathered(part, node) for part in grid)]
        case "pad" if is_per_tensor(decoder) and is_zero(node.inputs[1]):
            return [moving(codes, grid[-1]), *grid]
        case "concat" if is_per_tensor(decoder) and all(_is_on_grid(part, decoder) for part in node.inputs):
            return [moving(*(part.inputs[0] for part in node.inputs)), *grid]
        # The largest code has the largest value only under a positive scale.
        case "pool" if node["kind"] == "max" and is_positive(grid[0]) and not is_float(codes.dtype):
            is_level = all(set(part.shape[1:-1]) <= {1} for part in grid)
            return [moving(codes), *grid] if is_level and decoder.op == "dequantize" else None
    return None


def _is_on_grid(part: Node, decoder: Node) -> bool:
    return part.op == decoder.op and all(map(is_same, part.inputs[1:], decoder.inputs[1:]))


def _gathered(parameter: Node, gather: Node) -> Node:
    axis, indices = gather["axis"], gather.inputs[1]
    if not parameter.shape:
        return parameter
    if parameter.shape[axis] != 1:
        return ops.gather(parameter, indices, axis)
    return ops.reshape(parameter, (*parameter.shape[:axis], *(1,) * indices.rank, *parameter.shape[axis + 1 :]))
