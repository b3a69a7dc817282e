"""Device memory that kgen owns, and copies between it and the host."""

import math
import weakref
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.tensors import DeviceArray


class Allocation:
    """Freeing waits for kgen's work on the device, so it may be dropped right after a launch.

    Calls order their use of an array in it with `stream`, both before and after, whichever thread makes them.
    """

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size, self.pointer, self.stream = device, size, 0, device.own_stream
        if size:
            with device.setting_up():
                _free_dropped(device)
                self.pointer = int(call(cu.cuMemAlloc, size))
            weakref.finalize(self, _free, device, self.pointer).atexit = False  # type: ignore[misc]


def _free(device: Device, pointer: int) -> None:
    device.unfreed.append(pointer)
    with device.setting_up():
        _free_dropped(device)


def _free_dropped(device: Device) -> None:
    """The driver does not promise that cuMemFree waits."""
    pointers = []
    with suppress(IndexError):  # other threads take from the list too
        while True:
            pointers.append(device.unfreed.pop())
    if pointers and device.streams.wait_for_all():
        for pointer in pointers:
            call(cu.cuMemFree, pointer)
    else:
        device.unfreed.extend(pointers)


def allocate(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
    allocation = Allocation(device, math.prod(shape) * dtype.itemsize)
    return DeviceArray(allocation.pointer, dtype, shape, None, device.index, allocation)


def write(device: Device, pointer: int, chunks: Iterable[np.ndarray], stream: int) -> None:
    """Puts the chunks one after another, and waits until they are there."""
    with device.setting_up():
        for chunk in chunks:
            if chunk.size:
                dense = np.require(chunk, requirements="C")
                call(cu.cuMemcpyHtoDAsync, pointer, dense.ctypes.data, dense.nbytes, stream)
                call(cu.cuStreamSynchronize, stream)
                pointer += dense.nbytes


def upload(device: Device, array: np.ndarray) -> DeviceArray:
    copy = allocate(device, array.shape, array.dtype)
    write(device, copy.pointer, [array], device.own_stream)
    return copy


def read(device: Device, array: DeviceArray, stream: int) -> np.ndarray:
    """The array's values, once `stream` has made them."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    first, end = array.span
    content = np.empty(end - first, np.uint8)
    with device.setting_up():
        call(cu.cuMemcpyDtoHAsync, content.ctypes.data, first, content.size, stream)
    device.wait_for(stream)
    return np.ndarray(array.shape, array.dtype, content, array.pointer - first, array.strides)
