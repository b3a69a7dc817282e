"""Copies and fills. The calls without a stream use the legacy one."""

import ctypes
from ctypes import c_int, c_uint64
from typing import Any, NamedTuple

import numpy as np

from ..abi import Unsigned, call, read
from ..codes import Status
from ..errors import require
from ..state import state
from .memory import heap, note_use
from .ordering import Use, wait_on_host
from .streams import Stream, find_stream, submit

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


class _Rows(NamedTuple):
    values: np.ndarray
    begin: int = 0
    end: int = 0


def _bytes(memory: int, address: int, size: int) -> np.ndarray:
    require(memory in (_HOST, _DEVICE, _UNIFIED), Status.INVALID_VALUE, f"memory type {memory} is not modelled")
    if memory != _HOST and (memory == _DEVICE or heap.has_issued(address)):
        return heap.view(address, size)
    require(not heap.has_issued(address), Status.INVALID_VALUE, f"{address:#x} is a device address, not a host one")
    return np.frombuffer(read(ctypes.c_uint8 * size, address), np.uint8)


def _rows(memory: int, address: int, width: int, height: int = 1, pitch: int = 0, dtype: Any = np.uint8) -> _Rows:
    size = np.dtype(dtype).itemsize
    if not (width and height):
        return _Rows(np.empty(0, dtype))
    if height == 1:
        pitch = width * size
    require(pitch >= width * size, Status.INVALID_VALUE, f"the pitch {pitch} is below a row's {width * size} bytes")
    require(address % size == pitch % size == 0, Status.INVALID_VALUE, f"the rows are not aligned to {size} bytes")
    extent = (height - 1) * pitch + width * size
    values = np.ndarray((height, width), dtype, _bytes(memory, address, extent), 0, (pitch, size))
    return _Rows(values, address, address + extent)


def _copy(target: _Rows, source: _Rows, handle: int) -> None:
    def run(on: Stream) -> None:
        np.copyto(target.values, source.values)
        note_use(on, Use(source.begin, source.end, writes=False), "a copy")
        note_use(on, Use(target.begin, target.end, writes=True), "a copy or fill")

    submit(find_stream(handle), run)


def _copy_and_wait(target: _Rows, source: _Rows) -> None:
    """Between device addresses even the plain calls return early."""
    _copy(target, source, 0)
    if not (heap.has_issued(target.begin) and heap.has_issued(source.begin)):
        wait_on_host(find_stream(0).now())
        state.counters.synchronizations += 1


def _register_copy(name: str, target_memory: int, source_memory: int) -> None:
    @call(f"{name}Async")
    def copy_in_stream(target: int, source: int, size: int, stream: int) -> None:
        _copy(_rows(target_memory, target, size), _rows(source_memory, source, size), stream)

    @call(name)
    def copy(target: int, source: int, size: int) -> None:
        _copy_and_wait(_rows(target_memory, target, size), _rows(source_memory, source, size))


def _register_fills(dtype: type[np.unsignedinteger]) -> None:
    bits = np.iinfo(dtype).bits

    @call(f"cuMemsetD2D{bits}Async")
    def fill_rows_in_stream(target: int, pitch: int, value: Unsigned, width: int, height: int, stream: int) -> None:
        _copy(_rows(_DEVICE, target, width, height, pitch, dtype), _Rows(np.array(value % 2**bits, dtype)), stream)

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


def _sides(pointer: int) -> tuple[_Rows, _Rows]:
    plan = read(_Copy2D, pointer)

    def rows(side: _Side) -> _Rows:
        start = (side.host if side.memory == _HOST else side.device) + side.row * side.pitch + side.byte
        return _rows(side.memory, start, plan.width, plan.height, side.pitch)

    return rows(plan.target), rows(plan.source)


@call("cuMemcpy2DAsync")
def copy_rows_in_stream(pointer: int, stream: int) -> None:
    _copy(*_sides(pointer), stream)


@call("cuMemcpy2D", "cuMemcpy2DUnaligned")
def copy_rows(pointer: int) -> None:
    _copy_and_wait(*_sides(pointer))
