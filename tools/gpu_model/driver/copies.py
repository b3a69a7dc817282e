"""Copies and fills. The calls without a stream use the legacy one."""

import ctypes

import numpy as np

from ..abi import Unsigned, call, read
from ..codes import Status
from ..errors import require
from .memory import heap
from .streams import find_stream, note_synchronization, submit


def _host(address: int, size: int) -> np.ndarray:
    require(not heap.find(address), Status.INVALID_VALUE, f"{address:#x} is a device address, not a host one")
    return np.frombuffer(read(ctypes.c_uint8 * size, address), np.uint8) if size else np.empty(0, np.uint8)


def _copy(target: np.ndarray, source: np.ndarray, stream: int) -> None:
    submit(find_stream(stream), lambda _: np.copyto(target, source))


@call("cuMemcpyHtoDAsync")
def upload_in_stream(target: int, source: int, size: int, stream: int) -> None:
    _copy(heap.view(target, size), _host(source, size), stream)


@call("cuMemcpyDtoHAsync")
def download_in_stream(target: int, source: int, size: int, stream: int) -> None:
    _copy(_host(target, size), heap.view(source, size), stream)


@call("cuMemcpyDtoDAsync")
def copy_in_stream(target: int, source: int, size: int, stream: int) -> None:
    _copy(heap.view(target, size), heap.view(source, size), stream)


@call("cuMemcpyHtoD")
def upload(target: int, source: int, size: int) -> None:
    upload_in_stream(target, source, size, 0)
    note_synchronization()


@call("cuMemcpyDtoH")
def download(target: int, source: int, size: int) -> None:
    download_in_stream(target, source, size, 0)
    note_synchronization()


@call("cuMemcpyDtoD")
def copy(target: int, source: int, size: int) -> None:
    copy_in_stream(target, source, size, 0)


@call("cuMemsetD8Async")
def fill_bytes_in_stream(target: int, value: Unsigned, count: int, stream: int) -> None:
    _copy(heap.view(target, count), np.array(value & 0xFF, np.uint8), stream)


@call("cuMemsetD32Async")
def fill_words_in_stream(target: int, value: Unsigned, count: int, stream: int) -> None:
    require(target % 4 == 0, Status.INVALID_VALUE, "the address is not a multiple of 4")
    _copy(heap.view(target, 4 * count).view(np.uint32), np.array(value, np.uint32), stream)


@call("cuMemsetD8")
def fill_bytes(target: int, value: Unsigned, count: int) -> None:
    fill_bytes_in_stream(target, value, count, 0)


@call("cuMemsetD32")
def fill_words(target: int, value: Unsigned, count: int) -> None:
    fill_words_in_stream(target, value, count, 0)
