"""Callers' tensors as kgen sees them: NumPy arrays on the host, and DeviceArrays on a GPU. Nothing is copied."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, Protocol, cast

import numpy as np

from kgen.emitters.target import GPU_TARGET
from kgen.errors import TensorError
from kgen.runtime import dlpack
from kgen.spec.dtypes import BY_NUMPY

_LEGACY_STREAM, _NO_STREAM = 1, -1  # as DLPack numbers them


class GpuMemory(Protocol):
    """What an array on a GPU asks of that target's runtime, whose `memory` module has these."""

    def download(self, array: DeviceArray) -> np.ndarray: ...

    def finished_stream(self, array: DeviceArray) -> int: ...

    def hand_over(self, array: DeviceArray, stream: int | None, copy: bool) -> DeviceArray: ...


def _gpu_memory() -> GpuMemory:
    return cast(GpuMemory, importlib.import_module(f"kgen.runtime.{GPU_TARGET}.memory"))


class DeviceArray:
    """A view of CUDA memory."""

    __slots__ = ("device", "dtype", "owner", "pointer", "read_only", "shape", "strides")

    def __init__(
        self,
        pointer: int,
        dtype: np.dtype,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        device: int,
        owner: Any,
        read_only: bool = False,
    ) -> None:
        self.pointer = pointer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides  # in bytes; None if row-major with no gaps
        self.device = device
        self.owner = owner  # keeps the memory alive
        self.read_only = read_only

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return self.strides or _row_major(self.shape, self.dtype.itemsize)

    @property
    def T(self) -> DeviceArray:
        shape = self.shape[::-1]
        strides = _gaps(shape, self.byte_strides[::-1], self.dtype.itemsize)
        return DeviceArray(self.pointer, self.dtype, shape, strides, self.device, self.owner, self.read_only)

    @property
    def span(self) -> tuple[int, int]:
        """The first address of the view, and one past its last."""
        if self.strides is None:
            return self.pointer, self.pointer + math.prod(self.shape) * self.dtype.itemsize
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.pointer + low, self.pointer + high + self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It waits for the array's work, since some consumers ignore the stream."""
        stream = _gpu_memory().finished_stream(self)
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        return {"version": 3, **layout, "data": (self.pointer, self.read_only), "stream": stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device == (dlpack.CPU, 0) and copy is not False:
            values = _gpu_memory().download(self)
            view = dlpack.DlpackView(values.ctypes.data, self.dtype, self.shape, values.strides, values, False)
            return dlpack.capsule(view, (dlpack.CPU, 0), max_version)
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"an array on GPU {self.device} cannot be given on the DLPack device {dl_device}")
        array = _gpu_memory().hand_over(self, None if stream == _NO_STREAM else stream or _LEGACY_STREAM, bool(copy))
        view = dlpack.DlpackView(array.pointer, array.dtype, array.shape, array.strides, array, array.read_only)
        return dlpack.capsule(view, self.__dlpack_device__(), max_version)


Array = np.ndarray | DeviceArray


def _row_major(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _gaps(shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int) -> tuple[int, ...] | None:
    """`strides`, or None if they say nothing but row-major."""
    if strides is None or 0 in shape:
        return None
    steps = zip(shape, strides, _row_major(shape, itemsize), strict=True)
    return None if all(size == 1 or stride == dense for size, stride, dense in steps) else strides


@cache
def torch_dtypes() -> dict[np.dtype, Any]:
    torch = sys.modules["torch"]
    return {dtype: getattr(torch, dtype.name) for dtype in BY_NUMPY}


@cache
def numpy_dtypes() -> dict[Any, np.dtype]:
    return {theirs: ours for ours, theirs in torch_dtypes().items()}


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_lazy(value: Any) -> bool:
    """Whether it is a PyTorch tensor whose memory does not hold its values, since a negation or the like is put off."""
    return is_torch(value) and (value.is_neg() or value.is_conj() or value._is_zerotensor())


def is_cupy(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def adopt(name: str, value: Any) -> Array:
    """A view of whatever the caller passed. Only a lazy tensor is copied."""
    if type(value) is np.ndarray or type(value) is DeviceArray:
        return value
    if is_torch(value):
        if type(value).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            raise TensorError(f"{name} is a {type(value).__name__}, which has no memory that a kernel could read")
        value = value.clone() if is_lazy(value) else value
        # PyTorch's and CuPy's own attributes are several times quicker than DLPack, and touch no stream.
        if value.is_cuda and not value.is_sparse and (dtype := numpy_dtypes().get(value.dtype)) is not None:
            strides = None if value.is_contiguous() else tuple(step * dtype.itemsize for step in value.stride())
            return DeviceArray(value.data_ptr(), dtype, tuple(value.shape), strides, value.get_device(), value)
        value = value.detach()
        if value.is_cpu and value.itemsize == 1 and (dtype := numpy_dtypes().get(value.dtype)) is not None:
            bits = _adopt_dlpack(name, value.view(sys.modules["torch"].uint8))  # PyTorch 2.6 exports no FP8
            return cast(np.ndarray, bits).view(dtype)
    elif is_cupy(value):
        strides = None if value.flags.c_contiguous else value.strides
        return DeviceArray(value.data.ptr, value.dtype, value.shape, strides, value.device.id, value)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return _adopt_dlpack(name, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise TensorError(f"{name} is not an array: {error}") from error
    if array.dtype.kind in "OUS":
        raise TensorError(f"{name} is a {type(value).__name__}; expected an array, or a tensor with DLPack")
    return array


def _adopt_dlpack(name: str, value: Any) -> Array:
    try:
        kind, device = value.__dlpack_device__()
    except (BufferError, ValueError) as error:
        raise TensorError(f"{name} cannot be read through DLPack: {error}") from error
    if kind in dlpack.CUDA_KINDS:
        pointer, dtype, shape, strides, capsule, read_only = dlpack.export(name, value, stream=_LEGACY_STREAM)
        strides = _gaps(shape, strides, dtype.itemsize)
        return DeviceArray(pointer, dtype, shape, strides, device, (value, capsule), read_only)
    if kind not in dlpack.HOST_KINDS:
        raise TensorError(f"{name} is on a device that is neither the host nor CUDA (DLPack type {int(kind)})")
    return dlpack.numpy_view(dlpack.export(name, value))


def arrays_in(value: Any) -> list[Any]:
    """A tensor in a format may be several arrays under one key."""
    return list(value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else [value])


def first_array(value: Any) -> Any:
    return next(iter(arrays_in(value)), None)


def to_host(name: str, value: Any) -> np.ndarray:
    """The tensor's values; from a GPU, a copy."""
    array = adopt(name, value)
    return array if isinstance(array, np.ndarray) else _gpu_memory().download(array)
