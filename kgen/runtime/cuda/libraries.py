"""What each array library decides for a call: the stream, who allocates, and the kind of the result."""

import sys
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.streams import LEGACY_STREAM, is_capturing
from kgen.runtime.memory import host_kind
from kgen.runtime.tensors import DeviceArray, adopt, is_cupy, is_torch, torch_dtypes


class Library:
    """kgen's own arrays. A call runs in one stream, which is ordered with those of its other tensors."""

    on_host = False
    waits = False  # whether a call with such a tensor ends only when its work has
    has_one_stream = False  # whether all tensors of its type are in the current stream

    def __init__(self, device: Device, like: Any) -> None:
        self.device, self.like = device, like
        self.stream = self.current_stream()
        self._others: set[int] = set()

    def current_stream(self) -> int:
        return self.device.own_stream

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        return buffers.allocate(self.device, shape, dtype)

    def scratch(self, size: int) -> DeviceArray:
        """Memory that may be dropped as soon as its last kernel is in the stream."""
        return self.empty((size,), np.dtype(np.uint8))

    def deliver(self, array: DeviceArray) -> Any:
        return array

    def follow(self, name: str, array: DeviceArray) -> None:
        """Comes before the call's first use of a tensor, which is on this GPU."""
        if self.has_one_stream and type(array.owner) is type(self.like):
            return
        stream, waits = stream_of(self.device, array)
        if stream == self.stream and not waits:
            return
        with self.device.current():
            if stream not in self._others and stream != self.stream:
                if is_capturing(stream) and not is_capturing(self.stream):
                    raise TensorError(
                        f"a CUDA graph is being captured in the stream of {name}, but not in that of the call. "
                        "Pass GPU tensors of one library"
                    )
                self.device.order(stream, self.stream)
            if is_capturing(stream) == is_capturing(self.stream):  # or else the caller orders the graph's replays
                self._others.add(stream)
                self.waits |= waits

    def use_host(self, name: str) -> None:
        """Comes before a copy to or from the host. The call then waits: a copy of pinned memory would outlast it."""
        with self.device.current():
            if is_capturing(self.stream):
                raise TensorError(f"{name} is on the host, but a CUDA graph is being captured. Move it to the GPU")
        self.waits = True

    def finish(self) -> None:
        """Follows the last launch of a call."""
        if self.waits:
            self.device.wait_for(self.stream)
        elif self._others:
            with self.device.current():
                for stream in self._others:
                    self.device.order(self.stream, stream)


class _Host(Library):
    on_host = waits = True

    def deliver(self, array: DeviceArray) -> Any:
        values = buffers.read(self.device, array, self.stream)
        convert = host_kind(self.like)
        return convert(values) if convert else values


class _Torch(Library):
    has_one_stream = True

    def current_stream(self) -> int:
        # What PyTorch's own compiled kernels call. The public way builds a Stream, which takes microseconds.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(self.device.index)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        tensor = self.like.new_empty(shape, dtype=torch_dtypes()[dtype])
        return DeviceArray(tensor.data_ptr(), dtype, shape, None, self.device.index, tensor)

    def deliver(self, array: DeviceArray) -> Any:
        return array.owner


class _CuPy(Library):
    has_one_stream = True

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
    """Its streams are unknown."""

    waits = True

    def current_stream(self) -> int:
        return LEGACY_STREAM  # the one for which `adopt` asks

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


def _owner(array: DeviceArray) -> Any:
    return _owner(array.owner) if type(array.owner) is DeviceArray else array.owner


def stream_of(device: Device, array: DeviceArray) -> tuple[int, bool]:
    """The stream that holds the pending work on a tensor, and whether later work may go to one that is unknown."""
    owner = _owner(array)
    if isinstance(owner, buffers.Allocation):
        return owner.stream, False
    library = library_of(device, owner if is_torch(owner) or is_cupy(owner) else array)
    return library.stream, library.waits


def library_of(device: Device, like: Any) -> Library:
    """`like` is a tensor as the caller gave it."""
    if is_torch(like):
        return (_Torch if like.is_cuda else _Host)(device, like)
    if is_cupy(like):
        return _CuPy(device, like)
    if isinstance(like, DeviceArray):
        return (Library if isinstance(_owner(like), buffers.Allocation) else _DLPack)(device, like)
    return (_Host if like is None or isinstance(adopt("x", like), np.ndarray) else _DLPack)(device, like)
