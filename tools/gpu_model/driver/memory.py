"""Device memory. Its addresses mean nothing to the host, lie far apart, and are never used twice."""

import bisect
import struct
import weakref
from collections import Counter
from ctypes import c_int, c_uint64
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..abi import Int, Unsigned, call, read, write
from ..codes import POISON, Status
from ..errors import CallError, require
from ..state import report_fault, state
from .devices import context_of, current_device
from .ordering import History, Use
from .streams import Stream, find_stream, forbid_during_capture, submit

_FIRST_ADDRESS = 0x2000_0000_0000
_SPACING = 1 << 24
_NO_ORDINAL = -2  # CU_DEVICE_INVALID
_ALIGNMENT = 256  # all that the driver promises, so addresses get no more


@dataclass(frozen=True)
class Allocation:
    base: int
    device: int
    data: np.ndarray
    read_only: bool
    counted: bool  # False for a module's variables, and for pinned host memory
    history: History = field(default_factory=dict)

    @cached_property
    def region(self) -> bytes:
        """Region in csrc/model.h, with empty spans."""
        return struct.pack("4Q64x", self.base, self.data.size, self.data.ctypes.data, self.read_only)


class Heap:
    def __init__(self) -> None:
        self.allocations: list[Allocation] = []  # in order of address
        self.used: Counter[int] = Counter()  # bytes, by device
        self._next = _FIRST_ADDRESS

    def has_issued(self, address: int) -> bool:
        """Whether it is a device address, live or not."""
        return _FIRST_ADDRESS <= address < self._next

    def allocate(self, size: int, device: int, read_only: bool = False, counted: bool = True) -> Allocation:
        require(size <= state.settings.memory - self.used[device], Status.OUT_OF_MEMORY, f"{size} bytes are not free")
        data = np.full((size + 1) // 2, POISON, np.uint16).view(np.uint8)[:size]
        allocation = Allocation(self._next + _ALIGNMENT, device, data, read_only, counted)
        self._next += (size // _SPACING + 2) * _SPACING
        self.allocations.append(allocation)
        if counted:
            self.used[device] += size
            counters = state.counters
            counters.allocations += 1
            counters.live_bytes += size
            counters.peak_bytes = max(counters.peak_bytes, counters.live_bytes)
        return allocation

    def find(self, address: int) -> Allocation | None:
        index = bisect.bisect_right(self.allocations, address, key=lambda allocation: allocation.base) - 1
        found = self.allocations[index] if index >= 0 else None
        return found if found and address < found.base + found.data.size else None

    def free(self, address: int) -> None:
        allocation = self.find(address)
        if not allocation or allocation.base != address:
            raise CallError(Status.INVALID_VALUE, f"{address:#x} is not the start of a live allocation")
        del self.allocations[bisect.bisect_left(self.allocations, address, key=lambda allocation: allocation.base)]
        if allocation.counted:
            self.used[allocation.device] -= allocation.data.size
            state.counters.live_bytes -= allocation.data.size

    def view(self, address: int, size: int) -> np.ndarray:
        """The bytes at a device address, which must lie within one allocation."""
        if not size:
            return np.empty(0, np.uint8)
        allocation = self.find(address)
        if not allocation or address + size > allocation.base + allocation.data.size:
            raise CallError(Status.INVALID_VALUE, f"{size} bytes at {address:#x} are not within one device allocation")
        return allocation.data[address - allocation.base :][:size]


heap = Heap()


def note_use(stream: Stream, use: Use, what: str, is_kernel: bool = False) -> None:
    if allocation := heap.find(use.begin):
        if is_kernel:
            stream.keep_in_use(allocation.base, use)
        stream.record(allocation.history, use, what)


@call("cuMemAlloc")
def allocate(out: int, size: int) -> None:
    device = current_device()
    forbid_during_capture()
    require(size, Status.INVALID_VALUE, "the size is 0")
    write(c_uint64, out, heap.allocate(size, device).base)


@call("cuMemFree")
def free(address: int) -> None:
    """It waits for nothing, since the driver says only that it may."""
    forbid_during_capture()
    if allocation := heap.find(address):
        for (line, _), work in allocation.history.items():
            if work > line.finished:
                report_fault(Status.LAUNCH_FAILED, f"memory is freed that stream {line.handle:#x} may still be using")
    if address:
        heap.free(address)


@call("cuMemAllocAsync")
def allocate_in_stream(out: int, size: int, stream: int) -> None:
    write(c_uint64, out, heap.allocate(size, find_stream(stream).device).base if size else 0)


@call("cuMemFreeAsync")
def free_in_stream(address: int, handle: int) -> None:
    stream = find_stream(handle)
    if not address:
        return
    if not stream.capture:
        return heap.free(address)

    def forget_contents(_: Stream) -> None:
        allocation = heap.find(address)
        if allocation:
            allocation.data[: allocation.data.size // 2 * 2].view(np.uint16).fill(POISON)

    # Every launch of the graph uses the same address, so the memory lasts as long as the graph's work does.
    require(heap.find(address), Status.INVALID_VALUE, f"{address:#x} is not a live allocation")
    submit(stream, forget_contents)
    weakref.finalize(forget_contents, heap.free, address)


@call("cuMemHostAlloc")
def allocate_on_host(out: int, size: int, flags: Unsigned) -> None:
    """Kernels reach it at the address that `cuMemHostGetDevicePointer` gives."""
    device = current_device()
    forbid_during_capture()
    require(size, Status.INVALID_VALUE, "the size is 0")
    write(c_uint64, out, heap.allocate(size, device, counted=False).data.ctypes.data)


@call("cuMemHostGetDevicePointer")
def mapped_address(out: int, address: int, flags: Unsigned) -> None:
    bases = [allocation.base for allocation in heap.allocations if allocation.data.ctypes.data == address]
    require(bases, Status.INVALID_VALUE, f"{address:#x} is not the start of pinned memory")
    write(c_uint64, out, bases[0])


@call("cuMemGetInfo")
def memory_info(free_out: int, total_out: int) -> None:
    write(c_uint64, free_out, max(0, state.settings.memory - heap.used[current_device()]))
    write(c_uint64, total_out, state.settings.memory)


def _describe(out: int, attribute: int, address: int, allocation: Allocation | None) -> None:
    device, base, size = (allocation.device, allocation.base, allocation.data.size) if allocation else (0, 0, 0)
    values = {
        1: (c_uint64, context_of(device)),  # CONTEXT
        2: (c_int, 2),  # MEMORY_TYPE, which is DEVICE
        3: (c_uint64, address),  # DEVICE_POINTER
        8: (c_int, 0),  # IS_MANAGED
        9: (c_int, device),  # DEVICE_ORDINAL
        11: (c_uint64, base),  # RANGE_START_ADDR
        12: (c_uint64, size),  # RANGE_SIZE
    }
    require(attribute in values, Status.INVALID_VALUE, f"pointer attribute {attribute} is not modelled")
    kind, value = values[attribute]
    write(kind, out, value if allocation else _NO_ORDINAL if attribute == 9 else 0)


@call("cuPointerGetAttribute")
def pointer_attribute(out: int, attribute: Int, address: int) -> None:
    allocation = heap.find(address)
    require(allocation, Status.INVALID_VALUE, f"{address:#x} is not device memory")
    _describe(out, attribute, address, allocation)


@call("cuPointerGetAttributes")
def pointer_attributes(count: Unsigned, attributes: int, outs: int, address: int) -> None:
    """Unlike the call for one attribute, this succeeds for any address."""
    for attribute, out in zip(read(c_int * count, attributes), read(c_uint64 * count, outs), strict=True):
        _describe(out, attribute, address, heap.find(address))
