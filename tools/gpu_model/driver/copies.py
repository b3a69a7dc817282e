"""Copies and fills. The calls without a stream use the legacy one."""

import ctypes
from ctypes import c_int, c_uint64
from typing import Any

import numpy as np

from ..abi import Unsigned, call, read
from ..codes import Status
from ..errors import require
from .memory import heap
from .streams import find_stream, note_synchronization, submit

_HOST, _DEVICE, _UNIFIED = 1, 2, 4  # CUmemorytype


class _Side(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("byte", "row")),
        ("memory", c_int),
        *((name, c_uint64) for name in ("host", "device", "array", "pitch")),
    )


class _Copy2D(ctypes.Structure):
    """CUDA_MEMCPY2D."""

    _fields_ = (("source", _Side), ("target", _Side), ("width", c_uint64), ("height", c_uint64))


def _bytes(memory: int, address: int, size: int) -> np.ndarray:
    require(memory in (_HOST, _DEVICE, _UNIFIED), Status.INVALID_VALUE, f"memory type {memory} is not modelled")
    if memory != _HOST and (memory == _DEVICE or heap.has_issued(address)):
        return heap.view(address, size)
    require(not heap.has_issued(address), Status.INVALID_VALUE, f"{address:#x} is a device address, not a host one")
    return np.frombuffer(read(ctypes.c_uint8 * size, address), np.uint8) if size else np.empty(0, np.uint8)


def _rows(memory: int, address: int, pitch: int, width: int, height: int, dtype: Any = np.uint8) -> np.ndarray:
    size = np.dtype(dtype).itemsize
    if not (width and height):
        return np.empty(0, dtype)
    if height == 1:
        pitch = width * size
    require(pitch >= width * size, Status.INVALID_VALUE, f"the pitch {pitch} is below a row's {width * size} bytes")
    require(address % size == pitch % size == 0, Status.INVALID_VALUE, f"the rows are not aligned to {size} bytes")
    return np.ndarray(
        (height, width), dtype, _bytes(memory, address, (height - 1) * pitch + width * size), 0, (pitch, size)
    )


def _copy(target: np.ndarray, source: np.ndarray, stream: int) -> None:
    submit(find_stream(stream), lambda _: np.copyto(target, source))


def _register_copy(name: str, target_memory: int, source_memory: int) -> None:
    @call(f"{name}Async")
    def copy_in_stream(target: int, source: int, size: int, stream: int) -> None:
        _copy(_bytes(target_memory, target, size), _bytes(source_memory, source, size), stream)

    @call(name)
    def copy(target: int, source: int, size: int) -> None:
        copy_in_stream(target, source, size, 0)
        if not (heap.has_issued(target) and heap.has_issued(source)):
            note_synchronization()


def _register_fills(dtype: type[np.unsignedinteger]) -> None:
    bits = np.iinfo(dtype).bits

    @call(f"cuMemsetD2D{bits}Async")
    def fill_rows_in_stream(target: int, pitch: int, value: Unsigned, width: int, height: int, stream: int) -> None:
        _copy(_rows(_DEVICE, target, pitch, width, height, dtype), np.array(value % 2**bits, dtype), stream)

    @call(f"cuMemsetD2D{bits}")
    def fill_rows(target: int, pitch: int, value: Unsigned, width: int, height: int) -> None:
        fill_rows_in_stream(target, pitch, value, width, height, 0)

    @call(f"cuMemsetD{bits}Async")
    def fill_in_stream(target: int, value: Unsigned, count: int, stream: int) -> None:
        fill_rows_in_stream(target, 0, value, count, 1, stream)

    @call(f"cuMemsetD{bits}")
    def fill(target: int, value: Unsigned, count: int) -> None:
        fill_in_stream(target, value, count, 0)


_register_copy("cuMemcpyHtoD", _DEVICE, _HOST)
_register_copy("cuMemcpyDtoH", _HOST, _DEVICE)
_register_copy("cuMemcpyDtoD", _DEVICE, _DEVICE)
_register_copy("cuMemcpy", _UNIFIED, _UNIFIED)
_register_fills(np.uint8)
_register_fills(np.uint16)
_register_fills(np.uint32)


def _start(side: _Side) -> int:
    return (side.host if side.memory == _HOST else side.device) + side.row * side.pitch + side.byte


@call("cuMemcpy2DAsync")
def copy_rows_in_stream(pointer: int, stream: int) -> None:
    plan = read(_Copy2D, pointer)
    target, source = (_rows(s.memory, _start(s), s.pitch, plan.width, plan.height) for s in (plan.target, plan.source))
    _copy(target, source, stream)


@call("cuMemcpy2D", "cuMemcpy2DUnaligned")
def copy_rows(pointer: int) -> None:
    copy_rows_in_stream(pointer, 0)
    plan = read(_Copy2D, pointer)
    if not all(heap.has_issued(_start(side)) for side in (plan.target, plan.source)):
        note_synchronization()
