"""A loop as a layer, and where its tensors lie from step to step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from kgen.graph import ops
from kgen.graph.ir import Graph, Node
from kgen.graph.lowering.layer import FusedLayer, Result
from kgen.graph.lowering.statics import Statics
from kgen.graph.lowering.views import BufferView
from kgen.ir.dims import Dim
from kgen.ir.plan import Advance


@dataclass(frozen=True, eq=False)
class LoopLayer:
    """Its operands and results have the names of the body's inputs and outputs."""

    nodes: tuple[Node, ...]
    operands: Mapping[str, Node]
    results: Mapping[str, Result]
    body: Graph  # after the passes, and without the stacks that nothing reads
    layers: list[FusedLayer]
    statics: Statics

    @property
    def count(self) -> Dim:
        return self.nodes[0]["count"]


class LoopViews(NamedTuple):
    """By the names of the body's inputs and outputs."""

    initial: dict[str, BufferView]  # where each carried tensor must lie before the first step
    inputs: dict[str, BufferView]  # for a step, of the carried tensors
    outputs: dict[str, BufferView]  # for a step. A stack of a carried tensor has none, since that is written anyway
    results: dict[str, BufferView]  # after the last step


def row(view: BufferView, index: Dim, steps: int = 0, odd_steps: int = 0) -> BufferView:
    """The row at `index`, which moves on by `steps` rows with each step, and lies `odd_steps` further in odd ones."""
    stride, *strides = view.strides
    advance = Advance(steps * stride, odd_steps * stride)
    return replace(
        view, shape=view.shape[1:], strides=tuple(strides), offset=view.offset + index * stride, advance=advance
    )


def loop_views(layer: LoopLayer) -> LoopViews:
    """A carried tensor takes turns between two rows. If it is stacked too, it moves along the stack."""
    outputs, count, views = layer.body.outputs, layer.count, LoopViews({}, {}, {}, {})
    carried = list(outputs)[: layer.nodes[0]["body"].carried]
    stacked = {name: node for name, node in outputs.items() if name not in carried}

    def rows(node: Node, length: Dim) -> BufferView:
        return BufferView.fresh(ops.placeholder(node.dtype, (length, *node.shape)))

    for name in carried:
        node = outputs[name]
        if stack := next((other for other in stacked if stacked[other] is node), None):
            whole = rows(stacked.pop(stack), count + 1)
            views.results[stack] = whole.sliced((1, *(0,) * node.rank), (1,) * (node.rank + 1), (count, *node.shape))
            places = row(whole, 0, steps=1), row(whole, 1, steps=1), row(whole, count)
        else:
            whole = rows(node, 2)
            places = row(whole, 0, odd_steps=1), row(whole, 1, odd_steps=-1), row(whole, count % 2)
        views.initial[name] = row(whole, 0)
        views.inputs[name], views.outputs[name], views.results[name] = places
    for name, node in stacked.items():
        views.results[name] = rows(node, count)
        views.outputs[name] = row(views.results[name], 0, steps=1)
    return views
