"""`kgen.compile` and the model that it returns."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kgen
from kgen.emitters.target import check_target
from kgen.errors import KgenError, ModelError, TensorError, out_of_memory
from kgen.graph.execution import ExecutionPlan, make_table
from kgen.graph.feeds import fits, read_feeds, sizes_of
from kgen.graph.ports import ModelSource, Port
from kgen.graph.program import LoweredGraph, lower
from kgen.graph.runners import Run, Runner, open_runner
from kgen.ir.dims import NeedsSizes, Shape, size_of
from kgen.runtime.memory import host_empty
from kgen.runtime.tensors import DeviceArray

PLANS_KEPT = 512
PLAN_BYTES_KEPT = 256 << 20  # of constants that follow the sizes, such as causal masks
PROGRAMS_KEPT = 8  # of those that are built for one set of shapes, each with its own packed weights


def compile(model: Any, *, target: str | None = None) -> Model:
    """Compiles a model: the path of an ONNX or StableHLO file, an `onnx.ModelProto`, or what `decompose` gives."""
    target = "c" if target is None else target
    check_target(target)
    subject = os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "subject", "the model")
    with _about(subject):
        return Model(open_source(model), target, subject)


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
    if not (is_path or ("onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto))):
        raise KgenError(f"a model is a path or an onnx.ModelProto, not a {type(model).__name__}")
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


class ModelPlan(NamedTuple):
    """All that a run needs for one set of input shapes."""

    program: LoweredGraph
    table: ExecutionPlan
    run: Run


class Model:
    """What `compile` returns. It may be run from several threads at once."""

    def __init__(self, source: ModelSource, target: str, subject: str = "the model") -> None:
        self.target = target
        self.inputs: Mapping[str, Port] = source.inputs
        self._source, self._subject = source, subject
        self._lock = threading.Lock()
        self._plans: dict[tuple, ModelPlan] = {}
        self._repeats: dict[
            tuple | None, ModelPlan
        ] = {}  # for inputs that passed every check, and needed no conversion
        self._for_shapes = lru_cache(PROGRAMS_KEPT)(self._load)
        self._general: tuple[LoweredGraph, Runner] | None = None
        shapes = [port.shape for port in self.inputs.values() if port.shape is not None]
        if len(shapes) == len(self.inputs):
            with suppress(NeedsSizes):
                self._general = self._load(tuple(shapes))

    def __getstate__(self) -> tuple[str, ModelSource, str, str]:
        """Plans hold addresses, so a copy is compiled again from the model as it was read."""
        return kgen.__version__, self._source, self.target, self._subject

    def __setstate__(self, state: tuple[str, ModelSource, str, str]) -> None:
        if state[0] != kgen.__version__:
            raise KgenError(f"this model was pickled by kgen {state[0]}. Compile it again from its file")
        Model.__init__(self, *state[1:])

    def __repr__(self) -> str:
        return f"<model of {', '.join(f'{name}: {port}' for name, port in self.inputs.items())} on {self.target}>"

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, as new arrays. On the target cuda, inputs on the GPU give tensors of their kind."""
        try:
            return self._run(inputs)
        except MemoryError as error:
            raise out_of_memory(self._subject, error) from None

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        signature = _signature(inputs)
        if plan := self._repeats.get(signature):
            return _run(plan, inputs)
        arrays = read_feeds(self.inputs, inputs, keep_on_gpu=self.target == "cuda")
        plan = self.plan({name: array.shape for name, array in arrays.items()})
        if self.target == "cuda" and any(type(array) is DeviceArray for array in arrays.values()):
            return plan.run.on_device(arrays, inputs)  # type: ignore[attr-defined]
        nodes = plan.program.graph.inputs
        held = {name: np.require(arrays[name], node.dtype, ["C", "A"]) for name, node in nodes.items()}
        if signature and all(held[name] is array for name, array in inputs.items()):
            self._repeats[signature] = plan
        return _run(plan, held)

    def plan(self, shapes: Mapping[str, tuple[int, ...]]) -> ModelPlan:
        """For these input shapes. It is made on first use, and kept."""
        key = tuple([shapes.get(name) for name in self.inputs])
        if (plan := self._plans.get(key)) is None:
            with self._lock:
                plan = self._plans.get(key) or self._new_plan(shapes)
                held = sum(array.nbytes for kept in self._plans.values() for array in kept.table.constants)
                most = PLANS_KEPT if self._is_general(plan) else PROGRAMS_KEPT
                if len(self._plans) >= most or held > PLAN_BYTES_KEPT:
                    self._plans, self._repeats = {}, {}
                self._plans[key] = plan
        return plan

    def _is_general(self, plan: ModelPlan) -> bool:
        return self._general is not None and plan.program is self._general[0]

    def _new_plan(self, shapes: Mapping[str, tuple[int, ...]]) -> ModelPlan:
        for name, port in self.inputs.items():
            if name not in shapes or not fits(port, shapes[name]):
                raise TensorError(f"{name!r} needs a shape that fits {port}")
        sizes = sizes_of(self.inputs, shapes)
        if self._general and sizes is not None and self._general[0].fits(sizes):
            program, runner = self._general
        else:
            given = ", ".join(f"{name!r} of shape {list(shapes[name])}" for name in self.inputs)
            with _about(f"{self._subject}, for {given}"):
                program, runner = self._for_shapes(tuple(shapes[name] for name in self.inputs))
        table = make_table(program, sizes or {})
        return ModelPlan(program, table, runner.bind(table))

    def _load(self, shapes: tuple[Shape, ...]) -> tuple[LoweredGraph, Runner]:
        program = lower(self._source.graph(dict(zip(self.inputs, shapes, strict=True))), self.target)
        return program, open_runner(program, self.target)


def _signature(inputs: Any) -> tuple | None:
    """All that the checks look at, for a dict of plain arrays."""
    if type(inputs) is not dict:
        return None
    signature: tuple = ()
    for name, array in inputs.items():
        if type(array) is not np.ndarray:
            return None
        signature += name, array.dtype, array.shape, array.flags.num
    return signature


def _run(plan: ModelPlan, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    program, table, run = plan
    for name, length in program.tables:
        _check_indices(name, inputs[name], size_of(length, table.sizes))
    outputs = {name: host_empty(shape, dtype) for name, (dtype, shape) in table.outputs.items()}
    run(inputs, outputs)
    for name, dtype in program.graph.outer_dtypes.items():
        outputs[name] = outputs[name].astype(dtype)
    return outputs


def _check_indices(name: str, indices: np.ndarray, length: int) -> None:
    if indices.size and not -length <= indices.item(indices.argmin()) <= indices.item(indices.argmax()) < length:
        stray = indices[(indices < -length) | (indices >= length)].flat[0]
        raise TensorError(f"{name!r} holds {stray}, but indexes a table of {length} entries")
