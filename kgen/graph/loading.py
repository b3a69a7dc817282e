"""A lowered graph with its constants packed for one target, ready for any sizes that it was lowered for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from kgen.emitters.aligned import side_by_side
from kgen.errors import ModelError, TensorError
from kgen.graph.counts import stages
from kgen.graph.execution import EvaluatedConstants, execution_plan, packed_step
from kgen.graph.ir import Graph, Node
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.lowering.statics import Statics
from kgen.graph.program import LoweredGraph, lower
from kgen.graph.size_graph import fed_value, size_graph
from kgen.ir.dims import symbol
from kgen.ir.shapes import ShapePattern
from kgen.runtime.backend import Backend, LoadedLayer, Run, open_backend
from kgen.runtime.memory import HostMemory, host_empty

_GROWTH = 1.5  # of a workspace, so that sizes which creep up do not get fresh pages at each step


def _weight_count(step: PlacedLayer) -> int:
    return sum(math.prod(weights.shape) for weights in step.layer.weights.values())


def _sharing(step: PlacedLayer, loaded: Mapping[PlacedLayer, LoadedLayer], backend: Backend) -> LoadedLayer | None:
    """For a gather from weights that a GEMM has packed, if the backend can read them there."""
    return next(filter(None, (backend.shared_rows(step.op, loaded[owner]) for owner in step.owners(loaded))), None)


class LoadedGraph:
    def __init__(
        self, graph: Graph, inputs: ShapePattern, backend: Backend, on_packed: Callable[[], object] = lambda: None
    ) -> None:
        """`on_packed` is called after each step, which has then no more use for the weights that it read."""
        self.backend, self._graph = backend, lambda: graph
        lowered = self.program.graph
        self.input_dtypes = {name: node.dtype for name, node in lowered.inputs.items()}
        self.outer_dtypes, self.counts, self.tables = lowered.outer_dtypes, lowered.counts, self.program.tables
        self.plan = execution_plan(self.program, inputs, self._constants_of)
        loaded: dict[PlacedLayer, LoadedLayer] = {}
        with side_by_side():
            # Weights are held twice while they are packed, so the largest go first, when little else is held.
            for step in sorted(self.program.steps, key=lambda step: (step.layer.shares_rows, -_weight_count(step))):
                loaded[step] = _sharing(step, loaded, backend) or backend.load(step.op, packed_step(step, backend))
                on_packed()
        self.layers = [loaded[step] for step in self.program.steps]
        self.executable = backend.model_executable(self.plan, self.layers)
        self._dtypes = [(name, dtype) for name, (dtype, _) in self.plan.outputs.items()]
        self._memory = HostMemory(None)
        self._spare: list[np.ndarray] = []  # workspaces that runs gave back: fresh pages cost more than small layers

    @cached_property
    def program(self) -> LoweredGraph:
        return lower(self._graph(), on_host=self.backend.gpu is None, fuses=self.backend.fuses)

    def release_weights(self, graph: Callable[[], Graph]) -> None:
        """Keeps only the packed ones. `graph` builds the same graph again, for whoever looks into the program."""
        self._graph = graph
        del self.program

    def _constants_of(self, nodes: list[Node], inputs: ShapePattern) -> EvaluatedConstants:
        """Kernels and the reference compute the same bits, so no target needs a C compiler for these."""
        if not all(map(Statics().is_fixed, nodes)):
            with suppress(ModelError, TensorError):
                host = self.backend if self.backend.plans_natively else open_backend("reference")
                return _ComputedConstants(nodes, inputs, host)
        return EvaluatedConstants(nodes, inputs)

    def outputs(self, run: Run, shapes: Mapping[str, tuple[int, ...]], inputs: Mapping) -> dict[str, np.ndarray]:
        """Of a run whose outputs have these shapes, from dense inputs on the host."""
        outputs = {name: host_empty(shapes[name], dtype) for name, dtype in self._dtypes}
        self.run_into(run, inputs, outputs)
        return outputs

    def run_into(self, run: Run, inputs: Mapping, outputs: Mapping[str, np.ndarray]) -> None:
        if self.backend.gpu is not None:  # its workspace is on the GPU
            run(inputs, outputs, None, self._memory)
            return
        try:
            workspace = self._spare.pop()
        except IndexError:
            workspace = np.empty(0, np.uint8)
        if (held := len(workspace)) < run.workspace_bytes:
            del workspace  # before the next is made
            workspace = host_empty((max(run.workspace_bytes, int(held * _GROWTH)),), np.dtype(np.uint8))
        run(inputs, outputs, workspace, self._memory)
        self._spare.append(workspace)


class StagedGraph(LoadedGraph):
    """The first stage of a graph that has counts. A later one's symbols are those before it, and their counts."""

    def __init__(self, graph: Graph, inputs: ShapePattern, backend: Backend) -> None:
        graphs = stages(graph)
        super().__init__(graphs[0], inputs, backend)
        self.results = [name for name in graph.outputs if name not in graph.counts]  # none until counts are numbers
        self.later, symbols = [], list(inputs.symbols)
        for before, stage in pairwise(graphs):
            symbols += before.counts
            shapes = {name: node.shape for name, node in stage.inputs.items()}
            self.later.append(LoadedGraph(stage, ShapePattern({"": tuple(map(symbol, symbols)), **shapes}), backend))

    def release_weights(self, graph: Callable[[], Graph]) -> None:
        for number, stage in enumerate((self, *self.later)):
            LoadedGraph.release_weights(stage, partial(lambda number: stages(graph())[number], number))


class _ComputedConstants(EvaluatedConstants):
    """By kernels. NumPy is left with the sizes that those were not lowered for."""

    def __init__(self, nodes: list[Node], inputs: ShapePattern, backend: Backend) -> None:
        super().__init__(nodes, inputs)
        graph, fed = size_graph(self.following, self.statics)
        self._fixed_inputs = {name: fed_value(node, {}) for name, node in fed.items() if self.statics.is_fixed(node)}
        self._fed = {name: node for name, node in fed.items() if name not in self._fixed_inputs}
        self._graph = LoadedGraph(graph, inputs, backend)

    def following_at(self, sizes: Sequence[int], values: Mapping[str, int]) -> list[np.ndarray]:
        if (run := self._graph.executable.at(sizes)) is None:
            return super().following_at(sizes, values)
        inputs = self._fixed_inputs | {name: fed_value(node, values) for name, node in self._fed.items()}
        return list(self._graph.outputs(run, run.output_shapes, inputs).values())
