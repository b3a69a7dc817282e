"""How a target runs a table."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from kgen.emitters.target import Constants
from kgen.errors import ModelError, TensorError
from kgen.graph.execution import BufferSlice, ExecutionPlan
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.program import LoweredGraph
from kgen.ir.arena import ALIGNMENT
from kgen.ir.attributes import read_attributes
from kgen.runtime.backend import Backend, LoadedLayer, open_backend
from kgen.runtime.checks import check_constants
from kgen.runtime.selection import select

Arrays = Mapping[str, np.ndarray]

# Reads the inputs and fills the outputs, all dense, aligned and as the table has them. Several threads may call it.
Run = Callable[[Arrays, Arrays], None]


class Runner(Protocol):
    """A program whose constants are packed for one target."""

    def bind(self, table: ExecutionPlan) -> Run:
        """Picks a kernel for each call. It packs nothing, and is called once for each set of input shapes."""


def open_runner(program: LoweredGraph, target: str) -> Runner:
    if target == "cuda":
        from kgen.graph.cuda_runner import CudaRunner

        return CudaRunner(program)
    if target.partition(":")[0] == "c":
        from kgen.graph.native_runner import NativeRunner

        return NativeRunner(program, target)
    return Stepwise(program, target)


def loaded(step: PlacedLayer, backend: Backend) -> LoadedLayer:
    """The step's op with its constants packed."""
    try:
        return backend.load(step.op, backend.pack(step.op, checked_constants(step), strided=not step.op.yaml_kind))
    except TensorError as error:
        raise ModelError(f"node {step.layer.name!r}: {error}") from None


def checked_constants(step: PlacedLayer) -> Constants:
    """As a backend or the reference takes them."""
    try:
        return check_constants(step.op, step.constants, read_attributes(step.op, step.attributes()))
    except TensorError as error:
        raise ModelError(f"node {step.layer.name!r}: {error}") from None


class Stepwise:
    """Makes each call from Python, on any target whose tensors are on the host."""

    def __init__(self, program: LoweredGraph, target: str) -> None:
        self.backend = open_backend(target)
        self.layers = {step: loaded(step, self.backend) for step in program.steps}

    def bind(self, table: ExecutionPlan) -> Run:
        plans = [select(self.backend, self.layers[step], shape)[1] for step, shape, _ in table.calls]

        def run(inputs: Arrays, outputs: Arrays) -> None:
            memory = np.empty(table.arena_bytes + ALIGNMENT, np.uint8)
            arena = memory[-memory.ctypes.data % ALIGNMENT :]
            spaces: dict = {"input": inputs, "output": outputs, "constant": table.constants, "arena": [arena]}
            for plan, call in zip(plans, table.calls, strict=True):
                plan.run(
                    {name: array_at(place, spaces[place.space][place.key]) for name, place in call.places.items()}, None
                )

        return run


def array_at(place: BufferSlice, memory: np.ndarray) -> np.ndarray:
    """`place` within the dense array of its space."""
    length = math.prod(place.shape) * place.dtype.itemsize
    return (
        memory.reshape(-1).view(np.uint8)[place.offset : place.offset + length].view(place.dtype).reshape(place.shape)
    )
