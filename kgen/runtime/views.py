"""A caller's strided tensor as a flat array and a place in it, with no copy."""

import numpy as np

from kgen.ir.problem import Strided
from kgen.runtime.tensors import Array, DeviceArray


def spanned(array: Array) -> tuple[Array, Strided] | None:
    """From its lowest address to its highest. None if its elements are not aligned."""
    size = array.dtype.itemsize
    if isinstance(array, np.ndarray):
        is_dense, steps, is_aligned = array.flags.c_contiguous, array.strides, array.flags.aligned
    else:
        is_dense, steps, is_aligned = array.strides is None, array.byte_strides, not array.pointer % size
    if is_dense:
        return (array, Strided.dense(array.shape)) if is_aligned else None
    if not is_aligned or any(step % size for step in steps):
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
