"""Local identities that leave every value as it is, and give the later passes one form to look for."""

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import ELEMENTWISE, F32, is_float
from kgen.graph.grids import is_zero, number
from kgen.graph.ir import Graph, Node
from kgen.graph.ops import apply
from kgen.graph.passes.fold import folded, is_symbolic
from kgen.graph.rewrite import rewrite
from kgen.ir.dims import assume, shape_of, volume


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _simplified)


def _simplified(node: Node) -> Node:
    if node.op in ELEMENTWISE and any(source.op == "broadcast" for source in node.inputs):
        small = [source.inputs[0] if source.op == "broadcast" else source for source in node.inputs]
        return ops.broadcast(_simplified(ops.pointwise(node.op, small, node.dtype, **node.attrs)), node.shape)
    if node.op == "quantize" and node.inputs[0].shape != node.shape:  # a kernel's grid has no axis of its own
        node = node.on((ops.broadcast(node.inputs[0], node.shape), *node.inputs[1:]))
    result = _identity(node) or node
    return folded(result) if result.shape == node.shape else node


def _identity(node: Node) -> Node | None:
    match node.op, node.inputs:
        case "cast" | "bitcast", (x,) if x.dtype == node.dtype:
            return x
        case "reshape", (x,) if x.op == "reshape":
            return ops.reshape(x.inputs[0], node.shape)
        case "broadcast", (x,) if x.op == "broadcast":
            return ops.broadcast(x.inputs[0], node.shape)
        case "reduce", (x,) if 0 in x.shape and not is_symbolic(x):
            return node.on((ops.constant(np.empty(shape_of(x.shape, {}), x.dtype)),))
        case "reduce", (x,) if all(x.shape[axis] == 1 for axis in node["axes"]):
            return x
        case ("mul" | "div" | "pow", (x, y)) | ("mul", (y, x)) if number(y) == 1:
            return x
        case "pow", (x, y) if number(y) == 2:
            return apply("mul", x, x)
        case "where", (condition, x, y) if number(condition) is not None:
            return ops.broadcast(x if number(condition) else y, node.shape)
        case "gather", (x, index) if isinstance(at := number(index), int):
            length = x.shape[node["axis"]]
            return ops.reshape(ops.narrow(x, node["axis"], at + length if at < 0 else at, 1), node.shape)
        case "dynamic_scale" | "dynamic_zero_point", (x,) if not assume(volume(x.shape), "!="):
            return ops.constant(node.op == "dynamic_scale", node.dtype)
        case "conv", (x, w) if _is_border(x) and set(node["input_dilation"]) == {1}:
            sides = zip(x["padding"][1:-1], node["padding"], strict=True)
            padding = tuple((a[0] + b[0], a[1] + b[1]) for a, b in sides)
            return Node("conv", (x.inputs[0], w), node.dtype, node.shape, {**node.attrs, "padding": padding})
        # Kernels take float codes with no zero point.
        case "quantize", (x, scale, zero) if is_float(zero.dtype) and not is_zero(zero):
            steps = apply("add", apply("div", ops.cast(x, F32), ops.cast(scale, F32)), ops.cast(zero, F32))
            grid = (ops.constant(1, F32), ops.constant(0, zero.dtype))
            return ops.pointwise("quantize", (steps, *grid), node.dtype, **node.attrs)
        case "dequantize", (x, scale, zero) if is_float(zero.dtype) and not is_zero(zero):
            steps = apply("sub", ops.cast(x, F32), ops.cast(zero, F32))
            return ops.cast(apply("mul", steps, ops.cast(scale, F32)), node.dtype)
        case "quantize" | "dequantize", (x, scale, zero) if scale.dtype != F32:
            return node.on((x, folded(ops.cast(scale, F32)), zero))
    return None


def _is_border(x: Node) -> bool:
    """Whether `x` pads the spatial axes with real zero."""
    if x.op != "pad" or not is_zero(x.inputs[1]) or any(x["holes"]):
        return False
    return x["padding"][0] == x["padding"][-1] == (0, 0)
