"""What each array library decides for a call: the stream, who allocates, and the kind of the result."""

import sys
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import Device
from kgen.runtime.memory import host_kind
from kgen.runtime.tensors import DeviceArray, adopt, is_cupy, is_torch, torch_dtypes

_LEGACY_STREAM = 1  # the one on which `adopt` asks for DLPack tensors


class Library:
    """kgen's own arrays, which live on its own stream."""

    on_host = False

    def __init__(self, device: Device, like: Any) -> None:
        self.device, self.like = device, like
        self.stream = self.current_stream()

    def current_stream(self) -> int:
        return self.device.own_stream

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        return buffers.allocate(self.device, shape, dtype)

    def scratch(self, size: int) -> DeviceArray:
        """Memory that may be dropped as soon as its last kernel is in the stream."""
        return self.empty((size,), np.dtype(np.uint8))

    def deliver(self, array: DeviceArray) -> Any:
        return array

    def finish(self) -> None:
        """Follows the last launch of a call."""


class _Host(Library):
    on_host = True

    def deliver(self, array: DeviceArray) -> Any:
        values = buffers.read(self.device, array, self.stream)
        convert = host_kind(self.like)
        return convert(values) if convert else values

    def finish(self) -> None:
        self.device.wait_for(self.stream)


class _Torch(Library):
    def current_stream(self) -> int:
        # What PyTorch's own compiled kernels call. The public way builds a Stream, which takes microseconds.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(self.device.index)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        tensor = self.like.new_empty(shape, dtype=torch_dtypes()[dtype])
        return DeviceArray(tensor.data_ptr(), dtype, shape, None, self.device.index, tensor)

    def deliver(self, array: DeviceArray) -> Any:
        return array.owner


class _CuPy(Library):
    def current_stream(self) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(self.device.index).ptr

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        try:
            with self.like.device:
                array = sys.modules["cupy"].empty(shape, dtype)
        except (TypeError, ValueError) as error:
            raise TensorError(f"CuPy cannot make an array of {dtype}: {error}") from error
        return DeviceArray(array.data.ptr, dtype, shape, None, self.device.index, array)

    def deliver(self, array: DeviceArray) -> Any:
        return array.owner


class _DLPack(Library):
    """Its streams are unknown, so a call ends only when its work has."""

    def current_stream(self) -> int:
        return _LEGACY_STREAM

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        if not hasattr(self.like, "__array_namespace__"):
            return super().empty(shape, dtype)
        space = self.like.__array_namespace__()
        array = adopt("the result", space.empty(shape, dtype=getattr(space, dtype.name), device=self.like.device))
        assert isinstance(array, DeviceArray)
        return array

    def scratch(self, size: int) -> DeviceArray:
        return buffers.allocate(self.device, (size,), np.dtype(np.uint8))

    def deliver(self, array: DeviceArray) -> Any:
        return array if isinstance(array.owner, buffers.Allocation) else array.owner[0]

    def finish(self) -> None:
        self.device.wait_for(self.stream)


def library_of(device: Device, like: Any) -> Library:
    """`like` is a tensor as the caller gave it."""
    if is_torch(like):
        return (_Torch if like.is_cuda else _Host)(device, like)
    if is_cupy(like):
        return _CuPy(device, like)
    if isinstance(like, DeviceArray):
        return (Library if isinstance(like.owner, buffers.Allocation) else _DLPack)(device, like)
    return (_Host if like is None or isinstance(adopt("x", like), np.ndarray) else _DLPack)(device, like)
