"""The layers that a model can need at any shape, which `kgen build` compiles kernels for."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from kgen.emitters.target import BuiltLayer, Target
from kgen.errors import ModelError, TensorError
from kgen.graph.counts import stages
from kgen.graph.ir import Graph
from kgen.graph.lowering.statics import Statics
from kgen.graph.ports import ModelSource
from kgen.graph.program import LoweredGraph, lower
from kgen.graph.size_graph import size_graph
from kgen.ir.dims import NeedsSizes, Shape, shape_of
from kgen.ir.shapes import ShapePattern

_USUAL_SIZE = 64  # a multiple of most strides
_MOST_VARIED = 4  # symbols or counts, of which every combination is tried
_DEEPEST = 3  # counts that appear only once others are known


def model_layers(source: ModelSource, given: Sequence[Mapping[str, Shape]], target: Target) -> list[BuiltLayer]:
    """Those of the graph for all shapes, and of the graphs for `given` and for the likely shapes that it leaves out."""
    declared = {name: port.shape for name, port in source.inputs.items() if port.shape is not None}
    layers: list[BuiltLayer] = []
    trials, assumptions = list[Mapping[str, Shape]](), None
    if len(declared) == len(source.inputs):
        with suppress(NeedsSizes):
            layers += _with_counts(source, declared, target)
            assumptions = _lowered(stages(source.graph(declared))[0], target).assumptions
        symbols = ShapePattern(declared).symbols
        for sizes in itertools.product((1, _USUAL_SIZE), repeat=min(len(symbols), _MOST_VARIED)):
            values = dict(zip(symbols, (*sizes, *sizes[-1:] * len(symbols)), strict=False))
            if assumptions is None or not all(assumption.holds(values) for assumption in assumptions):
                trials.append({name: shape_of(shape, values) for name, shape in declared.items()})
    for shapes in trials:
        with suppress(ModelError, TensorError):  # the model need not be valid at these
            layers += _with_counts(source, shapes, target)
    for shapes in given:
        layers += _with_counts(source, shapes, target)
    if not layers and assumptions is None:
        raise ModelError("its layers depend on the shapes of its inputs. Give one or more with --shape")
    return list(dict.fromkeys(layers))


def _with_counts(source: ModelSource, shapes: Mapping[str, Shape], target: Target, depth: int = 0) -> list[BuiltLayer]:
    """A count of 0 or 1 is a branch's condition, or may get a graph of its own."""
    graph = source.graph(shapes)
    layers = [layer for stage in stages(graph) for layer in graph_layers(stage, target)]
    varied = graph.counts[:_MOST_VARIED] if depth < _DEEPEST else ()
    for name, count in itertools.product(varied, (0, 1)):
        with suppress(ModelError, TensorError):
            layers += _with_counts(source, {**shapes, name: (count,)}, target, depth + 1)
    return layers


def graph_layers(graph: Graph, target: Target) -> Iterator[BuiltLayer]:
    """With those that compute its masks and positions on the host."""
    program = _lowered(graph, target)
    for step in program.steps:
        owners = tuple(owner.op for owner in step.owners(program.steps))
        yield BuiltLayer(step.op, frozenset(step.constant_shapes), not step.layer.is_dense, owners)
    statics, read = Statics(), (view.buffer.content for step in program.steps for view in step.views.values())
    if not target.on_gpu and (
        following := [node for node in dict.fromkeys(read) if node and not statics.is_fixed(node)]
    ):
        with suppress(ModelError, TensorError):  # NumPy then computes them
            yield from list(graph_layers(size_graph(following, statics)[0], target))


def _lowered(graph: Graph, target: Target) -> LoweredGraph:
    return lower(graph, not target.on_gpu, target.fuses)
