"""Joins linear layers that read one x, such as Q, K and V, and then takes in the norm before them as a prologue."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from kgen.graph import ops
from kgen.graph.ir import Graph, Node, ordered
from kgen.graph.lowering.layer import FusedLayer
from kgen.graph.lowering.linear import described, is_linear, shared_operands
from kgen.graph.lowering.statics import Statics
from kgen.ir.axes import axis_names, renamed
from kgen.ir.fused import Fuses
from kgen.ir.op import Op, Tensor
from kgen.ops.rules import Refusal, check_primitive
from kgen.ops.schema import MAX_INPUTS
from kgen.spec.dtypes import F32
from kgen.spec.expr import Name, substituted

T = TypeVar("T")


def joined(layers: Sequence[Any], graph: Graph, statics: Statics, fuses: Fuses) -> list[Any]:
    """`layers` are in the order in which they run, and so are the results."""
    result: list[Any] = []
    places: dict[Node, int] = {}  # of the layer that computes each stored node
    open_layers: dict[tuple, int] = {}

    def is_ready(layer: FusedLayer, place: int) -> bool:
        views = ordered(layer.operands.values(), lambda node: node in places or not statics.is_live(node))
        read = (*layer.operands.values(), *(source for view in views for source in view.inputs))
        return all(places.get(node, -1) < place for node in read)

    for layer in layers:
        place, key = len(result), (anchor := _anchor(layer)) and (*shared_operands(anchor), layer.op.x)
        earlier = open_layers.get(key or ())
        if earlier is not None and is_ready(layer, earlier) and (both := _side_by_side(result[earlier], layer, fuses)):
            place, result[earlier] = earlier, both
        else:
            result.append(layer)
        open_layers |= {key: place} if key else {}
        places |= {found.node: place for found in layer.results.values()}
    return _with_prologues(result, graph.uses, fuses)


def _anchor(layer: Any) -> Node | None:
    return next(filter(is_linear, layer.nodes), None) if isinstance(layer, FusedLayer) and layer.weights else None


def _with_prologues(layers: Sequence[Any], uses: Counter[Node], fuses: Fuses) -> list[Any]:
    result: list[Any] = []
    for layer in layers:
        before, anchor = result[-1] if result else None, _anchor(layer)
        if anchor and isinstance(before, FusedLayer) and before.op.kind == "reduce" and not before.attributes:
            x = anchor.inputs[0]
            is_alone = [found.node for found in before.results.values()] == [x]
            is_alone &= uses[x] == sum(is_linear(node) and node.inputs[0] is x for node in layer.nodes)
            is_alone &= all(x not in node.inputs for node in layer.nodes if not is_linear(node))
            if is_alone and (whole := _after(before, layer, fuses)):
                result[-1] = whole
                continue
        result.append(layer)
    return result


def _with_names(op: Op, names: dict[str, str], axes: dict[str, str]) -> tuple[Op, dict[str, str]]:
    """With other names for some tensors and axes, and the new name of each slot."""
    op = renamed(op, {axis: axes.get(axis, axis) for axis in axis_names(op)})
    inputs, outputs = (
        tuple(replace(t, name=names.get(t.name, t.name)) for t in each) for each in (op.inputs, op.outputs)
    )
    terms = {old: Name(new) for old, new in names.items()}
    new = replace(op, inputs=inputs, outputs=outputs, fusions=tuple(substituted(each, terms) for each in op.fusions))

    def slots(tensors: Sequence[Tensor]) -> list[str]:
        return [slot.name for tensor in tensors for slot in (tensor.slot, *tensor.grid_slots)]

    return new, dict(zip(slots(op.tensors), slots(new.tensors), strict=True))


def _is_taken(op: Op, fuses: Fuses) -> bool:
    try:
        check_primitive(op)
    except Refusal:
        return False
    return len(op.inputs) <= MAX_INPUTS and fuses(op)


@lru_cache(maxsize=256)
def _joined_op(first: Op, second: Op, fuses: Fuses) -> tuple[Op, dict[str, str]] | None:
    """With the new names of the slots of `second`, which has one output."""
    number = len(first.outputs)
    own = (tensor.name for tensor in second.tensors if tensor not in (second.x, second.index))
    second, slots = _with_names(second, {name: f"{name}_{number}" for name in own}, {"N": f"N{number}"})
    fusions = tuple(
        substituted(fusion, {op.sum_name(op.w): Name(op.w.name)}) for op in (first, second) for fusion in op.fusions
    )
    extras = (*first.extras, *(tensor for tensor in second.extras if not tensor.indexes))
    weights = (*first.weights, *second.weights)
    inputs, outputs = (first.x, *weights, *extras), (*first.outputs, *second.outputs)
    op = replace(first, inputs=inputs, outputs=outputs, fusions=fusions, weight_count=len(weights))
    return (op, slots) if _is_taken(op, fuses) else None


def _side_by_side(first: FusedLayer, second: FusedLayer, fuses: Fuses) -> FusedLayer | None:
    if not (found := _joined_op(first.op, second.op, fuses)):
        return None
    op, slots = found

    def merged(old: Mapping[str, T], new: Mapping[str, T]) -> dict[str, T]:
        return {slots[name]: value for name, value in new.items()} | dict(old)

    operands, weights = merged(first.operands, second.operands), merged(first.weights, second.weights)
    results = merged(first.results, second.results)
    results = {slot.name: results[slot.name] for slot in op.output_slots}
    nodes, precision = (*first.nodes, *second.nodes), described(weights[w.name] for w in op.weights)
    return replace(first, op=op, nodes=nodes, operands=operands, results=results, weights=weights, precision=precision)


@lru_cache(maxsize=256)
def _prologue_op(reduce: Op, gemm: Op, fuses: Fuses) -> tuple[Op, dict[str, str]] | None:
    """With the new names of the slots of `reduce`. Its rows, however many axes they have, become those of x."""
    x, y, over = reduce.x, reduce.output, reduce.over
    if reduce.is_integer or y != Tensor(y.name, F32, x.layout) or x.layout[-1:] != over or reduce.formatted:
        return None
    names = {tensor.name: f"{tensor.name}_prologue" for tensor in reduce.extras} | {x.name: gemm.x.name}
    reduce, slots = _with_names(reduce, names, {})
    layouts = {x.layout[:-1]: gemm.x.layout[:-1], (): (), over: ("K",), x.layout: gemm.x.layout}
    if not all(t.layout in layouts and not (t.grid and t.grid.axes) for t in reduce.inputs):
        return None
    x, *extras = (replace(tensor, layout=layouts[tensor.layout]) for tensor in reduce.inputs)
    inputs = (replace(gemm.x, dtype=x.dtype, encoding=x.encoding), *gemm.inputs[1:], *extras)
    op = replace(gemm, inputs=inputs, prologue=reduce.fusion)
    return (op, slots) if _is_taken(op, fuses) else None


def _after(reduce: FusedLayer, gemm: FusedLayer, fuses: Fuses) -> FusedLayer | None:
    shape = gemm.operands[gemm.op.x.name].shape
    [result] = reduce.results.values()
    if result.shape[-1:] != shape[-1:] or not (found := _prologue_op(reduce.op, gemm.op, fuses)):
        return None
    op, slots = found
    sizes, layouts = dict(zip(op.x.layout, shape, strict=True)), {slot.name: slot.layout for slot in op.input_slots}
    operands = {
        slots[name]: ops.reshape(node, [sizes[axis] for axis in layouts[slots[name]]])
        for name, node in reduce.operands.items()
    }
    return replace(gemm, op=op, nodes=(*reduce.nodes, *gemm.nodes), operands={**gemm.operands, **operands})
