"""`kgen.compile` and the model that it returns."""

from __future__ import annotations

import gc
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

import kgen
from kgen.emitters.target import HOST_TARGET, check_target
from kgen.errors import KgenError, KgenWarning, ModelError, TensorError, out_of_memory
from kgen.graph.caches import PAST_LENGTH, InPlace, length_input
from kgen.graph.feeds import fits, read_feeds
from kgen.graph.loading import LoadedGraph, StagedGraph
from kgen.graph.ports import ModelSource, Port
from kgen.graph.program import LoweredGraph
from kgen.graph.state import is_state
from kgen.ir.dims import NeedsSizes, Shape, size_of
from kgen.ir.plan import SizedPlan
from kgen.ir.shapes import ShapePattern
from kgen.runtime.backend import Run, open_backend
from kgen.runtime.memory import return_freed_memory
from kgen.runtime.tensors import DeviceArray, adopt, to_host
from kgen.toolchain.binaries import MissingKernel, built_machines

Shapes = Mapping[str, tuple[int, ...]]

_DENSE = 0x101  # NumPy's flags for an array that is C-contiguous and aligned
_BYTES_WORTH_COLLECTING = 1 << 20  # a full collection takes tenths of a second in a process with large libraries
PROGRAMS_KEPT = 8  # of those that are built for one set of shapes, each with its own packed weights


def compile(model: Any, *, target: str | None = None, in_place: Mapping[str, str] | None = None) -> Model:
    """Compiles a model: an ONNX or StableHLO file, ONNX's bytes or `ModelProto`, or what `decompose` gives.

    `in_place` names inputs, such as past keys, each with the output that a run leaves in that input's own buffer.
    A `*` stands for the same text in both names.
    """
    target = HOST_TARGET if target is None else target
    check_target(target)
    subject = os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "subject", "the model")
    with _about(subject):
        source = open_source(model)
        compiled = Model(InPlace(source, in_place) if in_place else source, target, subject)
    if source is not model and compiled._general:  # most runs then need no other graph
        getattr(source, "release_weights", lambda: None)()
    if compiled._constant_bytes > _BYTES_WORTH_COLLECTING:
        gc.collect()  # graphs hold cycles
        return_freed_memory()
    return compiled


def open_source(model: Any) -> ModelSource:
    """The front end for a path or a model in memory."""
    if isinstance(model, ModelSource):
        return model
    is_path = isinstance(model, str | os.PathLike)
    if is_path and _is_mlir(Path(model)):
        try:
            from kgen.graph.stablehlo import StablehloSource
        except ModuleNotFoundError as error:
            raise KgenError(f"StableHLO needs the package {error.name}: pip install 'kgen[stablehlo]'") from error
        return StablehloSource(Path(model))
    if isinstance(model, bytes | bytearray | memoryview):
        model = bytes(model)
    elif not (is_path or ("onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto))):
        raise KgenError(f"a model is a path, bytes or an onnx.ModelProto, not a {type(model).__name__}")
    try:
        from kgen.graph.onnx import OnnxSource
    except ModuleNotFoundError as error:
        raise KgenError(f"ONNX models need the package {error.name}: pip install 'kgen[onnx]'") from error
    return OnnxSource(Path(model) if is_path else model)


def _is_mlir(path: Path) -> bool:
    """Text is known by its suffix, and bytecode under any name."""
    if path.suffix.lower() in (".mlir", ".mlirbc", ".stablehlo"):
        return True
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"ML\xefR"
    return False


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{subject}: {error}") from None
    except MemoryError as error:
        raise ModelError(f"{subject}: is too large for this machine's memory ({error})") from None


class ModelPlan:
    """All that a run needs for one set of input shapes."""

    def __init__(self, graph: LoadedGraph, shapes: Shapes, sizes: tuple[int, ...], run: Run) -> None:
        self.graph, self.shapes, self.sizes, self.run = graph, shapes, sizes, run
        self._output_shapes = run.output_shapes
        values = dict(zip(graph.plan.inputs.symbols, sizes, strict=True))
        self.tables = [(name, size_of(length, values)) for name, length in graph.tables]

    @property
    def program(self) -> LoweredGraph:
        return self.graph.program

    @cached_property
    def sized(self) -> SizedPlan:
        """The calls in numbers, for looking into. A run does not need them."""
        return cast(SizedPlan, self.graph.plan.at(self.sizes))

    def held(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inputs as kernels take them."""
        dtypes, state = self.graph.input_dtypes, self.graph.plan.state
        return {
            key: arrays[key] if key in state else np.require(arrays[key], dtypes[key], ["C", "A"]) for key in dtypes
        }

    def outputs(self, held: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name in self.graph.plan.state:
            if not held[name].flags.carray:
                raise TensorError(f"{name!r} is updated in place, so it must be contiguous, aligned and writable")
        for name, length in self.tables:
            _check_indices(name, held[name], length)
        outputs = self.graph.outputs(self.run, self._output_shapes, held)
        for name, dtype in self.graph.outer_dtypes.items():
            outputs[name] = outputs[name].astype(dtype)
        return outputs

    def outputs_anywhere(self, arrays: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """`arrays` are views of `given`, on the host or on the GPU."""
        if not any(type(array) is DeviceArray for array in arrays.values()):
            return self.outputs(self.held(arrays))
        for name, dtype in self.graph.outer_dtypes.items():
            raise TensorError(f"the output {name!r} is {dtype.name}, which needs the inputs to be on the host")
        return self.run.on_device(arrays, self.graph.input_dtypes, given)  # type: ignore[attr-defined]


def _run_stages(
    plan: ModelPlan, first: StagedGraph, arrays: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, int]]:
    """The outputs, and the counts that were found. There are no outputs if the graph does not hold for those."""
    arrays, given, results, counts = dict(arrays), dict(given), dict[str, Any](), dict[str, int]()
    for graph in (*first.later, None):
        results |= (outputs := plan.outputs_anywhere(arrays, given))
        given |= outputs
        arrays |= {name: adopt(name, tensor) for name, tensor in outputs.items()}
        found = {name: int(to_host(name, outputs[name])) for name in plan.graph.counts}
        counts |= found
        if graph:
            if (run := graph.executable.at(sizes := (*plan.sizes, *found.values()))) is None:
                return {}, counts
            plan = ModelPlan(graph, plan.shapes, sizes, run)
    return {name: results[name] for name in first.results}, counts


class Model:
    """What `compile` returns. It may be run from several threads at once."""

    def __init__(self, source: ModelSource, target: str, subject: str = "the model") -> None:
        self.target = target
        self._ports = source.inputs
        self.inputs: Mapping[str, Port] = {name: port for name, port in self._ports.items() if name != PAST_LENGTH}
        self._source, self._subject, self._backend = source, subject, open_backend(target)
        self._lock = threading.Lock()
        self._for_shapes = lru_cache(PROGRAMS_KEPT)(self._load)
        self._for_counts = lru_cache(PROGRAMS_KEPT)(self._load_general)
        self._last: ModelPlan | None = None
        self._plain_dtypes: dict[str, np.dtype] | None = None  # if inputs of the declared types need no conversion
        self._outputs: Mapping[str, Port] = {}  # if one graph computes them for all shapes
        self._constant_bytes = 0  # of the last graph that was read
        self._general = self._load_general(())

    @property
    def outputs(self) -> Mapping[str, Port]:
        """Each one's type and shape. A size may be a formula of the inputs' symbols."""
        return self._outputs or self._source.outputs

    def __getstate__(self) -> tuple[str, ModelSource, str, str]:
        """Plans hold addresses, so a copy is compiled again from the model as it was read."""
        return kgen.__version__, self._source, self.target, self._subject

    def __setstate__(self, state: tuple[str, ModelSource, str, str]) -> None:
        if state[0] != kgen.__version__:
            raise KgenError(f"this model was pickled by kgen {state[0]}. Compile it again from its file")
        Model.__init__(self, *state[1:])

    def __repr__(self) -> str:
        return f"<model of {', '.join(f'{name}: {port}' for name, port in self.inputs.items())} on {self.target}>"

    def run(self, inputs: Mapping[str, Any], *, past_length: int | None = None) -> dict[str, Any]:
        """The outputs by name, as new arrays. On the target cuda, inputs on the GPU give tensors of their kind.

        `past_length` is how many positions are filled, in the buffers that are kept in place and that a run appends to.
        """
        if PAST_LENGTH in self._ports and isinstance(inputs, Mapping):
            inputs = {**inputs, PAST_LENGTH: length_input(past_length)}
        elif past_length is not None and not isinstance(self._source, InPlace):
            raise TensorError("past_length is for a model that was compiled with in_place")
        try:
            plan = None if (shapes := self._plain_shapes(inputs)) is None else self._quick_plan(shapes)
            if plan and type(plan.graph) is LoadedGraph:
                return plan.outputs(inputs)
            return self._run_any(inputs)
        except MemoryError as error:
            raise out_of_memory(self._subject, error) from None

    def _plain_shapes(self, inputs: Any) -> Shapes | None:
        """If the inputs are NumPy arrays that kernels can read as they are."""
        dtypes = self._plain_dtypes
        if dtypes is None or type(inputs) is not dict or len(inputs) != len(dtypes):
            return None
        shapes = {}
        for name, dtype in dtypes.items():
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype or array.flags.num & _DENSE != _DENSE:
                return None
            shapes[name] = array.shape
        return shapes

    def _run_any(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arrays = read_feeds(self._ports, inputs, keep_on_gpu=self._backend.gpu is not None)
        for name in self._source.pairs if isinstance(self._source, InPlace) else ():
            if isinstance(inputs[name], list | tuple):
                raise TensorError(f"{name!r} is updated in place, so it must be an array")
        plan = self.plan({name: array.shape for name, array in arrays.items()})
        while isinstance(plan.graph, StagedGraph):
            outputs, counts = _run_stages(plan, plan.graph, arrays, inputs)
            if outputs:
                return outputs
            plan = self._counted_plan({**plan.shapes, **{name: (count,) for name, count in counts.items()}})
        return plan.outputs_anywhere(arrays, inputs)

    def plan(self, shapes: Shapes) -> ModelPlan:
        """For these input shapes. Only the last is kept."""
        for name, port in self._ports.items():
            if name not in shapes or not fits(port, shapes[name]):
                raise TensorError(f"{name!r} needs a shape that fits {port}")
        if plan := self._quick_plan(shapes := {name: tuple(shapes[name]) for name in self._ports}):
            return plan
        return self._own_plan(shapes)

    def _counted_plan(self, shapes: Shapes) -> ModelPlan:
        """Of a graph that has numbers for the counts among `shapes`."""
        with self._lock, _about(self._subject):
            graph = self._for_counts(tuple(pair for pair in shapes.items() if pair[0] not in self._ports))
        return (graph and self._plan_in(graph, shapes)) or self._own_plan(shapes)

    def _own_plan(self, shapes: Shapes) -> ModelPlan:
        """Of a graph for these shapes alone, which may also give counts."""
        given = ", ".join(f"{name!r} of shape {list(shape)}" for name, shape in shapes.items())
        with self._lock, _about(f"{self._subject}, for {given}"):
            graph = self._for_shapes(tuple(shapes.items()))
        if plan := self._plan_in(graph, shapes):
            return plan
        raise TensorError(f"{self._subject} cannot run for {given}: its tensors would be too large")

    def _quick_plan(self, shapes: Shapes) -> ModelPlan | None:
        """None if these shapes need a graph of their own, or fit no graph."""
        if (last := self._last) and last.shapes == shapes:
            return last
        return self._plan_in(self._general, shapes) if self._general else None

    def _plan_in(self, graph: LoadedGraph, shapes: Shapes) -> ModelPlan | None:
        if (sizes := graph.plan.inputs.match(shapes)) is None or (run := graph.executable.at(sizes)) is None:
            return None
        plan = self._last = ModelPlan(graph, shapes, sizes, run)
        return plan

    def _load_general(self, counts: tuple[tuple[str, Shape], ...]) -> LoadedGraph | None:
        """For all the shapes that the inputs declare, if one graph can serve them."""
        shapes = [(name, port.shape) for name, port in self._ports.items() if port.shape is not None]
        if len(shapes) == len(self._ports):
            with suppress(NeedsSizes, TensorError):  # loops that are too many for all sizes may merge at some
                return self._load((*shapes, *counts))
        return None

    def _load(self, shapes: tuple[tuple[str, Shape], ...]) -> LoadedGraph:
        read = self._source.graph(named := dict(shapes))
        self._constant_bytes = sum(node.value.nbytes for node in read.nodes if node.is_constant)
        load = partial(StagedGraph if read.counts else LoadedGraph, read, ShapePattern(named))
        try:
            graph = load(self._backend)
        except MissingKernel as error:
            if not built_machines("") or named == {n: port.shape for n, port in self._ports.items()}:
                raise
            advice = "These shapes run in NumPy, far more slowly. Add them to the model's build with --shape"
            warnings.warn(f"{self._subject}, for {named}: {error}\n{advice}", KgenWarning, stacklevel=1)
            graph = load(open_backend("reference"))
        graph.release_weights(partial(self._source.graph, named))
        if graph.input_dtypes == {name: port.dtype for name, port in self._ports.items()}:
            self._plain_dtypes = graph.input_dtypes
        if named == {name: port.shape for name, port in self._ports.items()}:
            results = {name: node for name, node in read.outputs.items() if name not in read.counts}
            results = {name: node for name, node in results.items() if not is_state(read.inputs.get(name))}
            self._outputs = {name: Port(read.outer_dtypes.get(name, y.dtype), y.shape) for name, y in results.items()}
        return graph


def _check_indices(name: str, indices: np.ndarray, length: int) -> None:
    if indices.size and not -length <= indices.item(indices.argmin()) <= indices.item(indices.argmax()) < length:
        stray = indices[(indices < -length) | (indices >= length)].flat[0]
        raise TensorError(f"{name!r} holds {stray}, but indexes a table of {length} entries")
