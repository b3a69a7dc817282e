"""Chooses layouts by moving transposes and reshapes toward the outputs, where opposite ones meet and cancel.

Convolutions are channels-last, so all that lies between them becomes channels-last too, and each elementwise op ends
up next to the op whose result it reads. What remains is a strided view, and usually no copy.
"""

from collections.abc import Sequence
from typing import Any

from kgen.graph import ops
from kgen.graph.elementwise import ELEMENTWISE
from kgen.graph.ir import Graph, Node
from kgen.graph.passes.fold import folded
from kgen.graph.rewrite import rewrite

_DEEPEST = 8  # views that one op is moved across


def choose_layouts(graph: Graph) -> Graph:
    return rewrite(graph, _sunk)


def _transposed(x: Node, order: Sequence[int]) -> Node:
    if x.op == "transpose":
        x, order = x.inputs[0], [x["order"][axis] for axis in order]
    return folded(ops.transpose(x, order)) if x.shape else x


def _reshaped(x: Node, shape: tuple) -> Node:
    return ops.reshape(x.inputs[0] if x.op == "reshape" else x, shape)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _sunk(node: Node, depth: int = 0) -> Node:
    if node.op == "transpose":
        return _transposed(node.inputs[0], node["order"])
    if node.op == "reshape":
        return _reshaped(node.inputs[0], node.shape)
    if depth > _DEEPEST or not node.inputs:
        return _with_adjacent_axes(node)
    x = node.inputs[0]
    if node.op.startswith("dynamic_") and x.op == "transpose":
        return _sunk(node.on(x.inputs), depth + 1)
    # Only an operand of the result's size is worth keeping in its layout.
    leaders = [source for source in node.inputs if source.shape == node.shape] if node.op in ELEMENTWISE else [x]
    if len(leaders) > 1 and any(map(_follows_product, leaders)):
        return node
    # A dynamic quantize stays with its scale, so that they are one call.
    crosses_reshape = node.op in ELEMENTWISE and not (node.op == "quantize" and node.inputs[1].op == "dynamic_scale")
    if view := next(
        (source for source in (node.inputs if node.op == "concat" else leaders) if source.op == "transpose"), None
    ):
        inner = _under_transpose(node, view["order"])
        if inner:
            return _transposed(_sunk(inner, depth + 1), view["order"])
    elif crosses_reshape and (view := next((source for source in leaders if source.op == "reshape"), None)):
        inner = _under_reshape(node, view.inputs[0].shape)
        if inner:
            return _reshaped(_sunk(inner, depth + 1), node.shape)
    return _with_adjacent_axes(node)


def _follows_product(node: Node) -> bool:
    """Whether a GEMM's epilogue reaches this far. The ops that read it then keep its layout, and join it."""
    for _ in range(_DEEPEST):
        if node.op not in ELEMENTWISE:
            break
        node = next((source for source in node.inputs if source.shape == node.shape), node)
    return node.op in ("dot", "conv", "experts")


def _under_transpose(node: Node, order: Sequence[int]) -> Node | None:
    """The node whose transpose by `order` is `node`."""
    back = _inverse(order)

    def permuted(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[axis] for axis in back)

    attrs, moved = dict(node.attrs), len(node.inputs)
    if node.op in ("reduce", "softmax", "norm"):
        attrs["axes"] = tuple(sorted(order[axis] for axis in node["axes"]))
        if not _is_run(attrs["axes"]):
            return None
    elif node.op == "concat" or (node.op == "gather" and node.inputs[1].rank == 1):
        attrs["axis"], moved = order[node["axis"]], 1 if node.op == "gather" else moved
    elif node.op in ("slice", "pad"):
        attrs = {key: permuted(setting) for key, setting in attrs.items()}
    elif node.op not in ELEMENTWISE:
        return None
    inputs = (*(_transposed(source, back) for source in node.inputs[:moved]), *node.inputs[moved:])
    return Node(node.op, inputs, node.dtype, permuted(node.shape), attrs)


def _under_reshape(node: Node, shape: tuple) -> Node | None:
    inputs = []
    for source in node.inputs:
        if source.shape == node.shape:
            inputs.append(_reshaped(source, shape))
        elif source.is_scalar:
            inputs.append(_reshaped(source, ()))
        elif set(source.shape[:-1]) == {1} and source.shape[-1:] == shape[-1:]:
            inputs.append(_reshaped(source, (1,) * (len(shape) - 1) + shape[-1:]))
        else:
            return None
    return Node(node.op, tuple(inputs), node.dtype, shape, node.attrs)


def _is_run(axes: Sequence[int]) -> bool:
    return not axes or axes[-1] - axes[0] == len(axes) - 1


def _with_adjacent_axes(node: Node) -> Node:
    """A kernel reduces one run of axes."""
    if _is_run(axes := node.attrs.get("axes", ())):
        return node
    order = [*(axis for axis in range(node.rank) if axis not in axes), *axes]
    attrs = {**node.attrs, "axes": tuple(range(node.rank - len(axes), node.rank))}
    inner = Node(node.op, (_transposed(node.inputs[0], order),), node.dtype, tuple(node.shape[a] for a in order), attrs)
    return _transposed(inner, _inverse(order))
