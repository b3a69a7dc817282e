"""Runs an execution plan on a GPU as one CUDA graph for each set of sizes.

A graph has its addresses built in, so the inputs and outputs have places beside the arena and are copied to and from
them. The graphs of all sizes share that memory. State is used where it lies, so a graph is recorded again if that
moves.
"""

import math
import threading
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kgen.emitters.cuda.schedule.launches import WORKSPACE_ALIGNMENT, round_up
from kgen.errors import TensorError
from kgen.ir.dims import shape_of
from kgen.ir.plan import BufferSlice, ExecutionPlan, PlannedCall, SizedPlan
from kgen.ir.problem import Choice
from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.cuda.libraries import library_of
from kgen.runtime.cuda.model_choices import Chooser
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.cuda.replay import GraphWorkspace, GraphWorkspaces, Recording
from kgen.runtime.cuda.resident import Resident
from kgen.runtime.cuda.streams import is_capturing
from kgen.runtime.cuda.strided import copy_view
from kgen.runtime.tensors import Array, DeviceArray

Arrays = Mapping[str, np.ndarray]

RUNS_KEPT = 64
CONSTANT_BYTES_KEPT = 64 << 20  # of tensors that follow the sizes, such as causal masks
_VECTOR = 16  # bytes


class CudaModel:
    """It keeps the runs of the sizes that were used last."""

    def __init__(self, device: Device, plan: ExecutionPlan, chooser: Chooser) -> None:
        self.device, self.plan, self.chooser, self.workspaces = device, plan, chooser, GraphWorkspaces(device)
        self._runs: dict[tuple[int, ...], CudaRun] = {}
        self._lock = threading.Lock()

    def at(self, sizes: Sequence[int]) -> "CudaRun | None":
        with self._lock:
            runs = self._runs
            if (run := runs.pop(sizes := tuple(sizes), None)) is None:
                if (sized := self.plan.at(sizes)) is None:
                    return None
                # Or an earlier run's error would come out of a kernel's check.
                self.device.wait_for(self.device.own_stream)
                run = CudaRun(self, sized, self.chooser.choose(sizes))
                while len(runs) >= RUNS_KEPT or sum(old.constant_bytes for old in runs.values()) > CONSTANT_BYTES_KEPT:
                    del runs[next(iter(runs))]
            runs[sizes] = run
        return run


class CudaRun:
    workspace_bytes = 0  # it borrows memory that the model keeps

    def __init__(self, model: CudaModel, sized: SizedPlan, chosen: Sequence[tuple[Choice, CudaPlan]]) -> None:
        self._device, self._workspaces = model.device, model.workspaces
        self._sized, self._outputs, self._state = sized, sized.outputs, sorted(model.plan.state)
        self.output_shapes = {name: shape for name, (_, shape) in sized.outputs.items()}
        self.choices, self._plans = [choice for choice, _ in chosen], [plan for _, plan in chosen]
        self._constants = Resident(self._device, {str(key): a.reshape(-1) for key, a in enumerate(sized.constants)})
        self.constant_bytes = self._constants.allocation.size

        self._offsets: dict[tuple[str, str | int], int] = {}
        self._bytes = 0
        self._gathers = any(plan.gathers for plan in self._plans)
        self._reserve("index_flag", 0, 8)  # first, so that it has one place at all sizes
        self._reserve("arena", 0, sized.arena_bytes)
        self._reserve("workspace", 0, max((plan.workspace_bytes for plan in self._plans), default=0))
        read = {s.key: s.dtype for each in sized.calls for s in each.slices.values() if s.space == "input"}
        for name, own in model.plan.inputs.shapes.items():
            if name in read and name not in self._state:
                self._reserve("input", name, math.prod(shape_of(own, sized.sizes)) * read[name].itemsize)
        for name, (dtype, shape) in sized.outputs.items():
            self._reserve("output", name, math.prod(shape) * dtype.itemsize)
        staged: dict[str, int] = {}
        for plan, each in zip(self._plans, sized.calls, strict=True):
            for name, place in misaligned(plan.aligned_slots, each).items():
                staged[name] = max(staged.get(name, 0), place.bytes)
        for name, size in staged.items():
            self._reserve("staged", name, size)

    def _reserve(self, space: str, key: str | int, size: int) -> None:
        self._offsets[space, key] = self._bytes
        self._bytes += round_up(size, WORKSPACE_ALIGNMENT)

    def direct(self) -> None:
        return None

    def __call__(self, inputs: Arrays, outputs: Arrays, workspace: None, memory: object) -> None:
        stream = self._device.own_stream
        self._run(inputs, outputs, stream)
        self._device.wait_for(stream)

    def on_device(
        self, arrays: Mapping[str, Array], dtypes: Mapping[str, np.dtype], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The first input on the GPU decides the outputs' kind, and the stream. `arrays` are views of `given`."""
        inputs = {name: self._held(name, arrays[name], dtype) for name, dtype in dtypes.items()}
        like = next(given[name] for name, array in arrays.items() if isinstance(array, DeviceArray))
        library = library_of(self._device, like)
        self._device.check_indices(library.stream)
        for name, array in inputs.items():
            if isinstance(array, np.ndarray):
                library.use_host(repr(name))
            else:
                library.follow(repr(name), array)
        outputs = {name: library.empty(shape, dtype) for name, (dtype, shape) in self._outputs.items()}
        with self._device.current():
            if is_capturing(library.stream):
                # The caller's graph outlives this call, so its memory must be the caller's too.
                workspace = library.scratch(self._bytes)
                self._move("input", inputs, workspace.pointer, library.stream)
                self._launch(workspace.pointer, self._state_pointers(inputs), None, library.stream)
                self._move("output", outputs, workspace.pointer, library.stream)
            else:
                self._run(inputs, outputs, library.stream)
        library.finish()
        return {name: library.deliver(array) for name, array in outputs.items()}

    def _held(self, name: str, array: Array, dtype: np.dtype) -> Array:
        if isinstance(array, np.ndarray):
            return array if name in self._state else np.require(array, dtype, ["C", "A"])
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
        if on_host := {name: array for name in self._state if isinstance(array := inputs[name], np.ndarray)}:
            copies = {name: buffers.upload(self._device, array) for name, array in on_host.items()}
            self._run({**inputs, **copies}, outputs, stream)
            for name, array in on_host.items():
                array[...] = buffers.read(self._device, copies[name], stream)
            return
        with self._device.current(), self._workspaces.borrowed(self._bytes, stream) as workspace:
            base, state = workspace.memory.pointer, self._state_pointers(inputs)
            recorded_for, recording = workspace.recordings.get(self, (None, None))
            if recording is None or recorded_for != state:
                recording = Recording(self._device, partial(self._launch, base, state, base))
                workspace.recordings[self] = state, recording
            if self._gathers:
                self._name_index_flag(workspace, stream)
            self._move("input", inputs, base, stream)
            recording.replay(stream)
            self._move("output", outputs, base, stream)

    def _state_pointers(self, inputs: Mapping[str, Array]) -> dict[str, int]:
        pointers = {}
        for name in self._state:
            array = inputs[name]
            if isinstance(array, np.ndarray) or array.strides is not None or array.pointer % _VECTOR or array.read_only:
                raise TensorError(
                    f"{name!r} is updated in place, so it must be on the GPU: dense, aligned and writable"
                )
            pointers[name] = array.pointer
        return pointers

    def _name_index_flag(self, workspace: GraphWorkspace, stream: int) -> None:
        """Has the workspace's graphs report to the stream's flag. Fills, unlike a copy from the host, never wait."""
        if (address := self._device.index_flag(stream).address) != workspace.index_flag:
            call(cu.cuMemsetD32Async, workspace.memory.pointer, address % 2**32, 1, stream)
            call(cu.cuMemsetD32Async, workspace.memory.pointer + 4, address >> 32, 1, stream)
            workspace.index_flag = address

    def _move(self, space: str, arrays: Mapping[str, Array], base: int, stream: int) -> None:
        """Inputs into their places, or outputs out of theirs. Host arrays and all outputs are dense."""
        for name, array in arrays.items():
            if not array.size or (space, name) not in self._offsets:
                continue
            place = base + self._offsets[space, name]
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

    def _launch(self, base: int, state: Mapping[str, int], index_flag: int | None, stream: int) -> None:
        def array(pointer: int, place: BufferSlice) -> DeviceArray:
            return DeviceArray(
                pointer, place.dtype, (place.bytes // place.dtype.itemsize,), None, self._device.index, None
            )

        def address(place: BufferSlice) -> int:
            if place.space == "constant":
                return self._constants.pointers[str(place.key)] + place.offset
            if place.space == "input" and place.key in state:
                return state[str(place.key)] + place.offset
            return base + self._offsets[place.space, place.key] + place.offset

        for number, each in self._sized.unrolled():
            plan = self._plans[number]
            tensors = {name: array(address(place), place) for name, place in each.slices.items()}
            moved = {name: tensors[name] for name in misaligned(plan.aligned_slots, each)}
            for name, own in moved.items():
                tensors[name] = array(base + self._offsets["staged", name], each.slices[name])
                if name != plan.output_name:
                    call(cu.cuMemcpyDtoDAsync, tensors[name].pointer, own.pointer, own.nbytes, stream)
            plan.launch(tensors, base + self._offsets["workspace", 0], stream, index_flag)
            if result := moved.get(plan.output_name):
                call(cu.cuMemcpyDtoDAsync, result.pointer, tensors[plan.output_name].pointer, result.nbytes, stream)


def misaligned(slots: Container[str], each: PlannedCall) -> dict[str, BufferSlice]:
    """The slots that the kernel cannot reach where they lie, such as the later rows of a concat."""
    places = ((name, place) for name, place in each.slices.items() if name in slots)
    return {name: place for name, place in places if math.gcd(place.offset, *place.advance) % _VECTOR}
