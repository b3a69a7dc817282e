"""Views of tensors on the host or on a GPU. Nothing is copied."""

from types import SimpleNamespace

import numpy as np

from kgen.ir.problem import Strided
from kgen.runtime.tensors import Array, DeviceArray

_BYTE = np.dtype(np.uint8)


def spanned(array: Array) -> tuple[Array, Strided] | None:
    """As a flat array from its lowest address to its highest, and its place there. None if it is not aligned."""
    size = array.dtype.itemsize
    if is_dense(array):
        return array, Strided.dense(array.shape)
    steps = array.strides if isinstance(array, np.ndarray) else array.byte_strides
    if not is_aligned(array) or any(step % size for step in steps):
        return None
    strides = tuple(step // size for step in steps)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
    offset, count = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1
    place = Strided(array.shape, strides, offset)
    if isinstance(array, DeviceArray):
        return DeviceArray(array.pointer - offset * size, array.dtype, (count,), None, array.device, array.owner), place
    rising = array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]
    return np.lib.stride_tricks.as_strided(rising.view(f"u{size}"), (count,), (size,)).view(array.dtype), place


def transposed(array: Array, order: tuple[int, ...]) -> Array:
    if isinstance(array, np.ndarray):
        return array.transpose(order)
    shape, strides = (tuple(values[axis] for axis in order) for values in (array.shape, array.byte_strides))
    return DeviceArray(array.pointer, array.dtype, shape, strides, array.device, array.owner)


def is_aligned(array: Array) -> bool:
    return array.flags.aligned if isinstance(array, np.ndarray) else not array.pointer % array.dtype.itemsize


def is_dense(array: Array) -> bool:
    """Whether it is contiguous and aligned."""
    if isinstance(array, np.ndarray):
        flags = array.flags
        return flags.c_contiguous and flags.aligned
    return array.strides is None and is_aligned(array)


def spread(array: Array, shape: tuple[int, ...]) -> Array:
    """An array of one element, broadcast."""
    if isinstance(array, np.ndarray):
        return np.broadcast_to(array.reshape(()), shape)
    return DeviceArray(array.pointer, array.dtype, shape, (0,) * len(shape), array.device, array.owner)


def address(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.pointer


def part(array: Array, offset: int, size: int, dtype: np.dtype = _BYTE) -> Array:
    """So many bytes of a contiguous array, flat."""
    if isinstance(array, np.ndarray):
        return array.reshape(-1).view(_BYTE)[offset : offset + size].view(dtype)
    return DeviceArray(array.pointer + offset, dtype, (size // dtype.itemsize,), None, array.device, array.owner)


def share_elements(a: Array, b: Array) -> bool:
    """Views that interleave do not, such as two slices of a matrix's columns."""
    return isinstance(a, np.ndarray) == isinstance(b, np.ndarray) and np.shares_memory(_addressed(a), _addressed(b))


def _addressed(array: Array) -> np.ndarray:
    """For a GPU's array, one with the same addresses, which must never be read."""
    if isinstance(array, np.ndarray):
        return array
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"V{array.dtype.itemsize}"}
    interface = {"version": 3, "data": (array.pointer or 1, True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
