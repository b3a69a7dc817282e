"""Moves scales to where a GEMM's kernel applies them for nothing."""

from kgen.graph import ops
from kgen.graph.elementwise import F32
from kgen.graph.grids import number
from kgen.graph.ir import Graph, Node
from kgen.graph.passes.fold import folded
from kgen.graph.rewrite import rewrite


def scale_sums(graph: Graph) -> Graph:
    return rewrite(graph, lambda node: _on_grids(node) or _scaled_after(node) if node.dtype == F32 else None)


def _on_grids(node: Node) -> Node | None:
    """float(sum) * (a_scale * b_scale), as dynamic quantization is exported, is a GEMM of dequantized operands."""
    for sums, scales in (node.inputs, node.inputs[::-1]) if node.op == "mul" else ():
        product = sums.inputs[0] if sums.op == "cast" else sums
        scales = _under_views(scales)
        if product.op not in ("dot", "conv") or product.shape != node.shape or scales.op != "mul":
            continue
        a, b = product.inputs
        for whole, columns in (scales.inputs, scales.inputs[::-1]):
            if _is_centered(a) and _is_centered(b) and whole.is_scalar and _fits(columns, node, product):
                columns = folded(ops.reshape(columns, () if columns.is_scalar else b.shape[-1:]))
                operands = _dequantized(a, ops.reshape(whole, ())), _dequantized(b, columns)
                return Node(product.op, operands, F32, node.shape, product.attrs, name=product.name)
    return None


def _under_views(node: Node) -> Node:
    while node.op in ("reshape", "transpose") and (node.is_scalar or node.inputs[0].shape[-1:] == node.shape[-1:]):
        if set(node.shape[:-1]) - {1}:
            break
        node = node.inputs[0]
    return node


def _is_centered(node: Node) -> bool:
    return node.op == "center" or (node.op == "transpose" and node.inputs[0].op == "center")


def _fits(columns: Node, node: Node, product: Node) -> bool:
    """Whether `columns` has one scale, or one for each column of a dot's right operand."""
    if columns.is_scalar or product.op != "dot":
        return columns.is_scalar
    _, right, out = ops.axes_of(product["formula"])
    return right[-1:] == out[-1:] and columns.shape[-1:] == node.shape[-1:] and set(columns.shape[:-1]) <= {1}


def _dequantized(centered: Node, scale: Node) -> Node:
    if centered.op == "center":
        return ops.dequantize(centered.inputs[0], scale, centered.inputs[1])
    codes, zero_point = (ops.transpose(x, centered["order"]) if x.shape else x for x in centered.inputs[0].inputs)
    return ops.dequantize(folded(codes), scale, folded(zero_point))


def _scaled_after(node: Node) -> Node | None:
    """Attention scales slices of one projection. Scaling their product instead saves a pass over each."""
    if node.op != "dot":
        return None
    operands, factor = [], 1.0
    for operand in node.inputs:
        views, inner = [], operand
        while inner.op in ("reshape", "transpose"):
            views.append(inner)
            inner = inner.inputs[0]
        value = number(inner.inputs[1]) if inner.op == "mul" and inner.inputs[0].op == "slice" else None
        if value is not None and 2**-16 <= abs(value) <= 2**16:
            operand, factor = inner.inputs[0], factor * value
            for view in reversed(views):
                operand = view.on((operand,))
        operands.append(operand)
    return None if operands == list(node.inputs) else ops.apply("mul", node.on(operands), factor)
