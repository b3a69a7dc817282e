"""Runs a table on a GPU as one CUDA graph.

A graph has its addresses built in, so the inputs and outputs have places beside the arena and are copied to and from
them. Workspaces are shared by all the tables of a program.
"""

import math
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

import numpy as np

from kgen.emitters.cuda.schedule.launches import WORKSPACE_ALIGNMENT, round_up
from kgen.errors import TensorError
from kgen.graph.cuda_choices import Chooser
from kgen.graph.execution import BufferSlice, ExecutionPlan, PlannedCall
from kgen.graph.program import LoweredGraph
from kgen.graph.runners import Arrays
from kgen.ir.dims import shape_of
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.cuda.libraries import library_of
from kgen.runtime.cuda.replay import GraphWorkspace, GraphWorkspaces, Recording
from kgen.runtime.cuda.resident import Resident
from kgen.runtime.cuda.streams import is_capturing
from kgen.runtime.cuda.strided import copy_view
from kgen.runtime.tensors import Array, DeviceArray

_VECTOR = 16  # bytes


class CudaRunner:
    def __init__(self, program: LoweredGraph) -> None:
        self.program, self.device = program, open_device(None)
        self.chooser = Chooser(program)
        self.layers = self.chooser.layers
        self.workspaces = GraphWorkspaces(self.device)

    def bind(self, table: ExecutionPlan) -> "CudaRun":
        self.device.wait_for(self.device.own_stream)  # or an earlier run's error would come out of a kernel's check
        return CudaRun(self, table)


class CudaRun:
    def __init__(self, runner: CudaRunner, table: ExecutionPlan) -> None:
        self._device, self._workspaces, self._table = runner.device, runner.workspaces, table
        self._graph, chosen = runner.program.graph, runner.chooser.choose(table)
        self.choices, self._plans = [choice for choice, _ in chosen], [plan for _, plan in chosen]
        contents = {str(index): array.reshape(-1) for index, array in enumerate(table.constants)}
        self._constants = Resident(self._device, contents)

        self._offsets: dict[tuple[str, str | int], int] = {}
        self._bytes = 0
        self._gathers = any(plan.gathers for plan in self._plans)
        self._reserve("index_flag", 0, 8)  # first, so that it has one place in all the tables that share a workspace
        self._reserve("arena", 0, table.arena_bytes)
        self._reserve("workspace", 0, max((plan.workspace_bytes for plan in self._plans), default=0))
        for name, node in self._graph.inputs.items():
            self._reserve("input", name, math.prod(shape_of(node.shape, table.sizes)) * node.dtype.itemsize)
        for name, (dtype, shape) in table.outputs.items():
            self._reserve("output", name, math.prod(shape) * dtype.itemsize)
        staged: dict[str, int] = {}
        for plan, each in zip(self._plans, table.calls, strict=True):
            for name, place in misaligned(plan.aligned_slots, each).items():
                staged[name] = max(staged.get(name, 0), bytes_of(place))
        for name, size in staged.items():
            self._reserve("staged", name, size)

    def _reserve(self, space: str, key: str | int, size: int) -> None:
        self._offsets[space, key] = self._bytes
        self._bytes += round_up(size, WORKSPACE_ALIGNMENT)

    def __call__(self, inputs: Arrays, outputs: Arrays) -> None:
        stream = self._device.own_stream
        self._run(inputs, outputs, stream)
        self._device.wait_for(stream)

    def on_device(self, arrays: Mapping[str, Array], given: Mapping[str, Any]) -> dict[str, Any]:
        """The first input on the GPU decides the outputs' kind, and the stream. `arrays` are views of `given`."""
        if unusual := self._graph.outer_dtypes:
            name, dtype = next(iter(unusual.items()))
            raise TensorError(f"the output {name!r} is {dtype.name}, which needs the inputs to be on the host")
        inputs = {name: self._held(name, arrays[name], node.dtype) for name, node in self._graph.inputs.items()}
        like = next(given[name] for name, array in arrays.items() if isinstance(array, DeviceArray))
        library = library_of(self._device, like)
        self._device.check_indices(library.stream)
        for name, array in inputs.items():
            if isinstance(array, np.ndarray):
                library.use_host(repr(name))
            else:
                library.follow(repr(name), array)
        outputs = {name: library.empty(shape, dtype) for name, (dtype, shape) in self._table.outputs.items()}
        with self._device.current():
            if is_capturing(library.stream):
                # The caller's graph outlives this call, so its memory must be the caller's too.
                workspace = library.scratch(self._bytes)
                self._move("input", inputs, workspace.pointer, library.stream)
                self._launch(workspace.pointer, None, library.stream)
                self._move("output", outputs, workspace.pointer, library.stream)
            else:
                self._run(inputs, outputs, library.stream)
        library.finish()
        return {name: library.deliver(array) for name, array in outputs.items()}

    def _held(self, name: str, array: Array, dtype: np.dtype) -> Array:
        if isinstance(array, np.ndarray):
            return np.require(array, dtype, ["C", "A"])
        if array.device != self._device.index:
            raise TensorError(
                f"{name!r} is on GPU {array.device}, but this model was compiled on GPU {self._device.index}. "
                "Compile one for each GPU"
            )
        if array.dtype != dtype:
            raise TensorError(f"{name!r} is {array.dtype.name}, which must be passed from the host")
        return array

    def _run(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], stream: int) -> None:
        if not self._plans:
            return
        with self._device.current(), self._workspaces.borrowed(self._bytes, stream) as workspace:
            base = workspace.memory.pointer
            if (recording := workspace.recordings.get(self)) is None:
                recording = workspace.recordings[self] = Recording(self._device, partial(self._launch, base, base))
            if self._gathers:
                self._name_index_flag(workspace, stream)
            self._move("input", inputs, base, stream)
            recording.replay(stream)
            self._move("output", outputs, base, stream)

    def _name_index_flag(self, workspace: GraphWorkspace, stream: int) -> None:
        """Has the workspace's graphs report to the stream's flag. Fills, unlike a copy from the host, never wait."""
        if (address := self._device.index_flag(stream).address) != workspace.index_flag:
            call(cu.cuMemsetD32Async, workspace.memory.pointer, address % 2**32, 1, stream)
            call(cu.cuMemsetD32Async, workspace.memory.pointer + 4, address >> 32, 1, stream)
            workspace.index_flag = address

    def _move(self, space: str, arrays: Mapping[str, Array], base: int, stream: int) -> None:
        """Inputs into their places, or outputs out of theirs. Host arrays and all outputs are dense."""
        for name, array in arrays.items():
            place = base + self._offsets[space, name]
            if not array.size:
                continue
            if isinstance(array, np.ndarray):
                if space == "input":
                    call(cu.cuMemcpyHtoDAsync, place, array.ctypes.data, array.nbytes, stream)
                else:
                    call(cu.cuMemcpyDtoHAsync, array.ctypes.data, place, array.nbytes, stream)
            elif array.strides is None:
                ends = (place, array.pointer) if space == "input" else (array.pointer, place)
                call(cu.cuMemcpyDtoDAsync, *ends, array.nbytes, stream)
            else:
                dense = DeviceArray(place, array.dtype, array.shape, None, array.device, None)
                copy_view(self._device, array, dense, stream)

    def _launch(self, base: int, index_flag: int | None, stream: int) -> None:
        def array(pointer: int, place: BufferSlice) -> DeviceArray:
            return DeviceArray(pointer, place.dtype, place.shape, None, self._device.index, None)

        def address(place: BufferSlice) -> int:
            if place.space == "constant":
                return self._constants.pointers[str(place.key)] + place.offset
            return base + self._offsets[place.space, place.key] + place.offset

        for plan, each in zip(self._plans, self._table.calls, strict=True):
            tensors = {name: array(address(place), place) for name, place in each.places.items()}
            moved = {name: tensors[name] for name in misaligned(plan.aligned_slots, each)}
            for name, own in moved.items():
                tensors[name] = array(base + self._offsets["staged", name], each.places[name])
                if name != plan.output_name:
                    call(cu.cuMemcpyDtoDAsync, tensors[name].pointer, own.pointer, own.nbytes, stream)
            plan.launch(tensors, base + self._offsets["workspace", 0], stream, index_flag)
            if result := moved.get(plan.output_name):
                call(cu.cuMemcpyDtoDAsync, result.pointer, tensors[plan.output_name].pointer, result.nbytes, stream)


def misaligned(slots: Container[str], each: PlannedCall) -> dict[str, BufferSlice]:
    """The slots that the kernel cannot reach where they lie, such as the later rows of a concat."""
    return {name: place for name, place in each.places.items() if name in slots and place.offset % _VECTOR}


def bytes_of(place: BufferSlice) -> int:
    return math.prod(place.shape) * place.dtype.itemsize
