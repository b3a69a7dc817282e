"""A lowered graph as one execution plan, the same for every target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from kgen.emitters.matrices import check_sum_length, longest_sum
from kgen.emitters.target import Constants, PackedLayer
from kgen.errors import KgenError, ModelError, TensorError
from kgen.graph.evaluate import values_of
from kgen.graph.ir import Node
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.lowering.statics import Statics
from kgen.graph.lowering.views import Buffer
from kgen.graph.program import LoweredGraph
from kgen.graph.state import is_state
from kgen.graph.weights import LazyWeights
from kgen.ir.attributes import read_attributes
from kgen.ir.dims import Dim, assume, assuming
from kgen.ir.plan import Advance, BufferSlice, CallLoop, ExecutionPlan, PlannedCall, bind_within_limits, span
from kgen.ir.problem import Problem, Strided
from kgen.ir.shapes import ShapePattern
from kgen.runtime.backend import Backend
from kgen.runtime.checks import check_constants
from kgen.spec.dtypes import I32


class EvaluatedConstants:
    """Nodes that need no input's values, as a function of the sizes. Those that need no sizes are computed once."""

    def __init__(self, nodes: list[Node], inputs: ShapePattern) -> None:
        self.nodes, self.symbols, self.statics = nodes, inputs.symbols, Statics()
        fixed = [node for node in nodes if self.statics.is_fixed(node)]
        self._fixed = dict(zip(fixed, _dense_values(fixed, {}), strict=True))
        self.following = [node for node in nodes if node not in self._fixed]

    def __call__(self, sizes: Sequence[int]) -> tuple[np.ndarray, ...]:
        following = iter(
            self.following_at(sizes, dict(zip(self.symbols, sizes, strict=True))) if self.following else ()
        )
        return tuple([self._fixed[node] if node in self._fixed else next(following) for node in self.nodes])

    def following_at(self, sizes: Sequence[int], values: Mapping[str, int]) -> list[np.ndarray]:
        return _dense_values(self.following, values)


def _dense_values(nodes: list[Node], values: Mapping[str, int]) -> list[np.ndarray]:
    return [np.require(array, requirements=["C", "A"]) for array in values_of(nodes, {}, values)]


def execution_plan(
    program: LoweredGraph,
    inputs: ShapePattern,
    constants_of: Callable[[list[Node], ShapePattern], EvaluatedConstants] = EvaluatedConstants,
) -> ExecutionPlan:
    """A call's layer is the number of its step."""
    buffers: dict[str, dict[Buffer, int]] = {"arena": {}, "constant": {}}
    bound: dict[PlacedLayer, tuple[tuple[Problem, ...], dict[str, tuple[Dim, Dim]]]] = {}
    calls: list[PlannedCall] = []
    loops: dict[object, CallLoop] = {}
    with assuming() as assumptions:
        for layer, (step, first) in enumerate(program.alike.items()):
            with _in(step, TensorError):
                problems, spans = bound[first] = bound.get(first) or _bind(step)
                for problem in problems:
                    _check_sum_length(step, problem)
            slices = {}
            for slot, view in step.views.items() if problems else ():
                buffer, (start, count), size = view.buffer, spans[slot], view.dtype.itemsize
                numbers = buffers.get(buffer.space)
                key = buffer.name if numbers is None else numbers.setdefault(buffer, len(numbers))
                offset, advance = (view.offset + start) * size, Advance(*(part * size for part in view.advance))
                slices[slot] = BufferSlice(buffer.space, key, offset, count * size, view.dtype, advance)
            if step.loop and problems:
                first_call = loops[step.loop].first if step.loop in loops else len(calls)
                loops[step.loop] = CallLoop(first_call, len(calls) + len(problems), step.loop.count)
            calls += [PlannedCall(f"node {step.layer.name!r}", layer, problem, slices) for problem in problems]
    graph = program.graph
    state = frozenset(name for name, node in graph.inputs.items() if is_state(node))
    return ExecutionPlan(
        inputs,
        tuple(calls),
        {name: (node.dtype, node.shape) for name, node in graph.outputs.items() if name not in state},
        tuple(buffer.bytes for buffer in buffers["arena"]),
        program.assumptions | assumptions,
        constants_of([buffer.content for buffer in buffers["constant"] if buffer.content], inputs),
        loops=tuple(loops.values()),
        state=state,
    )


def _bind(step: PlacedLayer) -> tuple[tuple[Problem, ...], dict[str, tuple[Dim, Dim]]]:
    """With the span of each view, from its own offset."""
    spans = {slot: span(Strided(view.shape, view.strides)) for slot, view in step.views.items()}
    tensors = {slot: Strided(view.shape, view.strides, -spans[slot][0]) for slot, view in step.views.items()}
    shapes = step.constant_shapes
    tensors |= {slot: Strided.dense(shape) for slot, shape in shapes.items()}
    attributes = read_attributes(step.op, step.attributes())
    if padding := step.layer.attributes.get("padding"):
        attributes = replace(attributes, padding=padding)
    return bind_within_limits(step.op, tensors, attributes, frozenset(shapes)), spans


def _check_sum_length(step: PlacedLayer, problem: Problem) -> None:
    op = step.op
    is_unproved = op.is_gemm and op.sum_type == I32 and op.w.name not in problem.packed
    if is_unproved and not assume(longest_sum(op, step.constants) - problem.k, ">="):
        check_sum_length(op, step.constants, problem.k)


def checked_constants(step: PlacedLayer) -> Constants:
    """As a backend or the reference takes them."""
    with _in(step, ModelError):
        read = LazyWeights.values if step.layer.shares_rows else lambda weights: weights.load()
        given = step.constants | {name: read(weights) for name, weights in step.layer.weights.items()}
        return check_constants(step.op, given, read_attributes(step.op, step.attributes()))


def packed_step(step: PlacedLayer, backend: Backend) -> PackedLayer:
    constants, shared = checked_constants(step), {}
    if step.op.kind == "map" and step.op.index and step.op.x.name in constants.arrays and backend.plans_natively:
        # Nothing changes a model's table, so it needs no copy. Of one in a file, only the picked rows are read.
        arrays = dict(constants.arrays)
        shared[step.op.x.name], constants = arrays.pop(step.op.x.name), replace(constants, arrays=arrays)
    with _in(step, ModelError):
        packed = backend.pack(step.op, constants, strided=not step.layer.is_dense)
    return replace(packed, arrays={**packed.arrays, **shared}) if shared else packed


@contextmanager
def _in(step: PlacedLayer, kind: type[KgenError]) -> Iterator[None]:
    try:
        yield
    except TensorError as error:
        raise kind(f"node {step.layer.name!r}: {error}") from None
