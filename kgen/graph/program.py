"""A model lowered to steps. Sizes are still symbolic, so one program serves every batch and sequence length."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kgen.graph.ir import Graph, Node
from kgen.graph.lowering.arithmetic import is_widening
from kgen.graph.lowering.partition import partition
from kgen.graph.lowering.placement import PlacedLayer, place
from kgen.graph.lowering.statics import Statics
from kgen.graph.lowering.views import BufferView
from kgen.graph.pipeline import optimize
from kgen.ir import dims
from kgen.ir.dims import Assumption, Dim
from kgen.ir.fused import Fuses, fuses_nothing


@dataclass(frozen=True, eq=False)
class LoweredGraph:
    graph: Graph  # after the passes
    steps: tuple[PlacedLayer, ...]
    views: Mapping[Node, BufferView]  # where each layer's result lies once its step has run
    assumptions: frozenset[Assumption]
    tables: tuple[tuple[str, Dim], ...]  # each input that indexes a table, with the table's length

    @cached_property
    def alike(self) -> dict[PlacedLayer, PlacedLayer]:
        """For each step, the first with its op and its problem at all sizes. Models repeat their blocks."""
        firsts: dict[tuple, PlacedLayer] = {}

        def key(step: PlacedLayer) -> tuple:
            views = tuple((name, view.dtype, view.shape, view.strides) for name, view in step.views.items())
            constants = tuple(step.constant_shapes.items())
            return step.op, views, constants, tuple(step.layer.attributes.items())

        return {step: firsts.setdefault(key(step), step) for step in self.steps}


def lower(graph: Graph, on_host: bool = True, fuses: Fuses = fuses_nothing) -> LoweredGraph:
    """Runs the passes and makes the steps. Raises ModelError with all the nodes that have no kernel."""
    graph, statics = optimize(graph), Statics()
    with dims.assuming() as assumptions:
        steps, views = place(graph, partition(graph, statics, has_tables=on_host, fuses=fuses), statics)
    return LoweredGraph(graph, tuple(steps), views, graph.assumptions | assumptions, _tables(graph))


def _tables(graph: Graph) -> tuple[tuple[str, Dim], ...]:
    names = {node: name for name, node in graph.inputs.items()}
    found = []
    for node in graph.nodes:
        if node.op in ("gather", "scatter"):
            indices = node.inputs[1]
            while indices.op in ("reshape", "transpose") or (indices.op == "cast" and is_widening(indices)):
                indices = indices.inputs[0]
            if indices in names:
                found.append(
                    (names[indices], node.inputs[0].shape[node["axis"]] if node.op == "gather" else node.shape[0])
                )
    return tuple(dict.fromkeys(found))
