"""One call's tensors on a GPU. What is already contiguous there is never copied."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import Device, open_device
from kgen.runtime.cuda.libraries import library_of, stream_of
from kgen.runtime.cuda.streams import LEGACY_STREAM
from kgen.runtime.cuda.strided import copy_view
from kgen.runtime.memory import check_workspace
from kgen.runtime.tensors import Array, DeviceArray

_VECTOR = 16  # bytes


def download(array: DeviceArray) -> np.ndarray:
    device = open_device(array.device)
    return buffers.read(device, array, stream_of(device, array)[0])


def finished_stream(array: DeviceArray) -> int:
    """The stream of the array's work, once that is done."""
    device = open_device(array.device)
    stream = stream_of(device, array)[0] or LEGACY_STREAM
    device.wait_for(stream)
    return stream


def hand_over(array: DeviceArray, stream: int | None, copy: bool) -> DeviceArray:
    """The array or a copy, for another library to use in `stream`. With None, that library sees to the order."""
    device = open_device(array.device)
    if copy:
        source, array = array, buffers.allocate(device, array.shape, array.dtype)
        DeviceMemory(device, array).copy(source, array)
    if stream is not None:
        with device.current():
            device.order(stream_of(device, array)[0], stream)
    return array


def _overlapped(array: DeviceArray, others: Mapping[str, Any]) -> str | None:
    """The name of the first that shares memory with it."""
    first, end = array.span
    for name, other in others.items():
        if type(other) is DeviceArray:
            other_first, other_end = other.span
            if first < other_end and other_first < end:
                return name
    return None


class DeviceMemory:
    def __init__(self, device: Device, like: Any) -> None:
        self._device = device
        self._library = library_of(device, like)
        device.check_indices(self._library.stream)

    def readable(self, name: str, array: Array, is_scalar: bool) -> Array:
        if isinstance(array, np.ndarray):
            if is_scalar:
                return array  # a launch takes it by value
            self._library.use_host(name)
            copy = self._scratch_like(array)
            buffers.write(self._device, copy.pointer, [array], self._library.stream)
            return copy
        self._admit(name, array)
        return array if array.strides is None and not array.pointer % array.dtype.itemsize else self._dense(array)

    def writable(self, name: str, array: Array, inputs: Mapping[str, Any]) -> Array | None:
        if isinstance(array, np.ndarray):
            self._library.use_host(name)
            return None
        self._admit(name, array)
        if array.strides is not None:
            return None
        return None if array.pointer % array.dtype.itemsize or _overlapped(array, inputs) else array

    def scratch(self, size: int) -> DeviceArray:
        return self._library.scratch(size)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        self._admit("the result", array := self._library.empty(shape, dtype))
        return array

    def copy(self, source: Array, destination: Array) -> None:
        dense = self.readable("the result", source, False)
        assert isinstance(dense, DeviceArray)
        view = DeviceArray(dense.pointer, dense.dtype, destination.shape, None, dense.device, dense.owner)
        if isinstance(destination, np.ndarray):
            self._library.use_host("out")
            destination[...] = buffers.read(self._device, view, self._library.stream)
        else:
            self._admit("out", destination)
            copy_view(self._device, view, destination, self._library.stream)
            self._library.finish()

    def deliver(self, array: Any) -> Any:
        return self._library.deliver(array)

    def workspace(self, array: Array, needed: int, tensors: Mapping[str, Any]) -> DeviceArray | None:
        if isinstance(array, np.ndarray):
            if needed and not self._library.on_host:
                raise TensorError("workspace is on the host; expected it on the GPU, with the other tensors")
            check_workspace(array.nbytes, needed, array.flags.c_contiguous and array.flags.writeable, None)
            return None  # a call that copies its tensors to the GPU and back finds its workspace there too
        self._admit("workspace", array)
        overlapped = _overlapped(array, tensors)
        check_workspace(array.nbytes, needed, array.strides is None and not array.read_only, overlapped)
        return array

    def run(self, plan: Any, tensors: Mapping[str, Any], workspace: DeviceArray | None) -> None:
        library, given = self._library, tensors
        if workspace is None and plan.workspace_bytes:
            workspace = library.scratch(plan.workspace_bytes)
        if moved := [name for name in plan.aligned_slots if name in given and given[name].pointer % _VECTOR]:
            tensors = {**given, **{name: self._dense(given[name]) for name in moved}}
        plan.launch(tensors, workspace.pointer if workspace else 0, library.stream)
        if plan.output_name in moved:
            copy_view(self._device, tensors[plan.output_name], given[plan.output_name], library.stream)
        library.finish()

    def _admit(self, name: str, array: DeviceArray) -> None:
        if array.device != self._device.index:
            raise TensorError(
                f"{name} is on GPU {array.device}, but this op was prepared on GPU {self._device.index}. "
                "Prepare one for each GPU"
            )
        self._library.follow(name, array)

    def _scratch_like(self, array: Array) -> DeviceArray:
        scratch = self.scratch(array.nbytes)
        return DeviceArray(scratch.pointer, array.dtype, array.shape, None, scratch.device, scratch.owner)

    def _dense(self, array: DeviceArray) -> DeviceArray:
        copy = self._scratch_like(array)
        copy_view(self._device, array, copy, self._library.stream)
        return copy
