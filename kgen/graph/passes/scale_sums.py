"""Gives an integer product its grids: float(sum) * (a_scale * b_scale) is the product of the dequantized operands.

Dynamic quantization is exported in the first form. In the second the scales are the kernel's own, and the
product of the scales needs no call.
"""

from kgen.graph import ops
from kgen.graph.elementwise import F32
from kgen.graph.ir import Graph, Node
from kgen.graph.passes.fold import folded
from kgen.graph.rewrite import rewrite


def scale_sums(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(node: Node) -> Node | None:
    if node.op != "mul" or node.dtype != F32:
        return None
    for sums, scales in (node.inputs, node.inputs[::-1]):
        product = sums.inputs[0] if sums.op == "cast" else sums
        scales = scales.inputs[0] if scales.op == "reshape" and scales.shape[-1:] == scales.inputs[0].shape else scales
        if product.op != "dot" or product.shape != node.shape or scales.op != "mul":
            continue
        a, b = product.inputs
        _, right, out = ops.axes_of(product["formula"])
        for whole, columns in (scales.inputs, scales.inputs[::-1]):
            is_by_column = (
                right[-1:] == out[-1:] and columns.shape[-1:] == b.shape[-1:] and set(columns.shape[:-1]) <= {1}
            )
            if a.op == b.op == "center" and whole.is_scalar and (columns.is_scalar or is_by_column):
                columns = folded(ops.reshape(columns, () if columns.is_scalar else b.shape[-1:]))
                a = ops.dequantize(a.inputs[0], ops.reshape(whole, ()), a.inputs[1])
                b = ops.dequantize(b.inputs[0], columns, b.inputs[1])
                return Node("dot", (a, b), F32, node.shape, product.attrs, name=product.name)
    return None
