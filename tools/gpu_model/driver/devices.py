"""Devices, their primary contexts, and error texts."""

import ctypes
import functools
import threading
from collections import Counter
from ctypes import c_int, c_uint64

from ..abi import Int, Unsigned, call, write
from ..codes import Status
from ..errors import require
from ..settings import KIB
from ..state import state

REGISTERS_PER_SM = 65536
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
DEFAULT_SHARED_LIMIT = 48 * KIB
_FIRST_CONTEXT = 0x5000_0000_0000  # a device's primary context is this plus its ordinal

_retained: Counter[int] = Counter()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int] = []


_thread = _Thread()


def _require_initialized() -> None:
    require(state.initialized, Status.NOT_INITIALIZED, "cuInit has not been called")


def _check_device(device: int) -> None:
    _require_initialized()
    require(0 <= device < state.settings.devices, Status.INVALID_DEVICE, f"there is no device {device}")


def context_of(device: int) -> int:
    return _FIRST_CONTEXT + device


def _device_of(context: int) -> int:
    require(_retained[context - _FIRST_CONTEXT], Status.INVALID_CONTEXT, f"{context:#x} is not a retained context")
    return context - _FIRST_CONTEXT


def current_device() -> int:
    _require_initialized()
    require(_thread.contexts, Status.INVALID_CONTEXT, "this thread has no current context")
    return _device_of(_thread.contexts[-1])


@call("cuInit")
def initialize(flags: Unsigned) -> None:
    require(not flags, Status.INVALID_VALUE, "the flags must be 0")
    state.initialized = True


@call("cuDeviceGetCount")
def device_count(out: int) -> None:
    _require_initialized()
    write(c_int, out, state.settings.devices)


@call("cuDeviceGet")
def get_device(out: int, ordinal: Int) -> None:
    _check_device(ordinal)
    write(c_int, out, ordinal)


@call("cuDeviceGetName")
def device_name(out: int, capacity: Int, device: Int) -> None:
    _check_device(device)
    require(out and capacity > 0, Status.INVALID_VALUE, "there is no room for the name")
    name = f"CPU model of {state.settings.arch}".encode()[: capacity - 1] + b"\0"
    ctypes.memmove(out, name, len(name))


@call("cuDeviceGetUuid")
def device_uuid(out: int, device: Int) -> None:
    _check_device(device)
    ctypes.memmove(out, b"gpu-model-%06d" % device, 16)


@call("cuDeviceTotalMem")
def total_memory(out: int, device: Int) -> None:
    _check_device(device)
    write(c_uint64, out, state.settings.memory)


@call("cuDeviceGetAttribute")
def device_attribute(out: int, attribute: Int, device: Int) -> None:
    _check_device(device)
    arch = state.settings.architecture
    values = {
        1: MAX_BLOCK[0],  # MAX_THREADS_PER_BLOCK
        **dict(enumerate(MAX_BLOCK + MAX_GRID, start=2)),  # MAX_BLOCK_DIM_X to MAX_GRID_DIM_Z
        8: DEFAULT_SHARED_LIMIT,  # MAX_SHARED_MEMORY_PER_BLOCK
        9: 64 * KIB,  # TOTAL_CONSTANT_MEMORY
        10: 32,  # WARP_SIZE
        12: REGISTERS_PER_SM,  # MAX_REGISTERS_PER_BLOCK
        13: 1_980_000,  # CLOCK_RATE
        16: state.settings.sm_count,  # MULTIPROCESSOR_COUNT
        18: 0,  # INTEGRATED
        33: device,  # PCI_BUS_ID
        36: 2_619_000,  # MEMORY_CLOCK_RATE
        37: 40 * state.settings.sm_count,  # GLOBAL_MEMORY_BUS_WIDTH, in an H100's proportion
        38: 256 * KIB,  # L2_CACHE_SIZE
        39: arch.threads_per_sm,  # MAX_THREADS_PER_MULTIPROCESSOR
        41: 1,  # UNIFIED_ADDRESSING
        75: arch.major,  # COMPUTE_CAPABILITY_MAJOR
        76: arch.minor,  # COMPUTE_CAPABILITY_MINOR
        81: arch.shared_per_sm,  # MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        82: REGISTERS_PER_SM,  # MAX_REGISTERS_PER_MULTIPROCESSOR
        97: arch.shared_per_block,  # MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        106: arch.blocks_per_sm,  # MAX_BLOCKS_PER_MULTIPROCESSOR
        111: KIB,  # RESERVED_SHARED_MEMORY_PER_BLOCK
        115: 1,  # MEMORY_POOLS_SUPPORTED
        120: arch.major >= 9,  # CLUSTER_LAUNCH
        127: arch.major >= 9,  # TENSOR_MAP_ACCESS_SUPPORTED
    }
    require(attribute in values, Status.INVALID_VALUE, f"device attribute {attribute} is not modelled")
    write(c_int, out, values[attribute])


@call("cuDevicePrimaryCtxRetain")
def retain_context(out: int, device: Int) -> None:
    _check_device(device)
    write(c_uint64, out, context_of(device))
    _retained[device] += 1


@call("cuDevicePrimaryCtxRelease")
def release_context(device: Int) -> None:
    _retained[_device_of(context_of(device))] -= 1


@call("cuCtxGetCurrent")
def get_context(out: int) -> None:
    _require_initialized()
    write(c_uint64, out, _thread.contexts[-1] if _thread.contexts else 0)


@call("cuCtxSetCurrent")
def set_context(context: int) -> None:
    _require_initialized()
    _thread.contexts[-1:] = [context_of(_device_of(context))] if context else []


@call("cuCtxPushCurrent")
def push_context(context: int) -> None:
    _thread.contexts.append(context_of(_device_of(context)))


@call("cuCtxPopCurrent")
def pop_context(out: int) -> None:
    require(_thread.contexts, Status.INVALID_CONTEXT, "this thread has no current context")
    context = _thread.contexts.pop()
    if out:
        write(c_uint64, out, context)


@call("cuCtxGetDevice")
def current_context_device(out: int) -> None:
    write(c_int, out, current_device())


@call("cuCtxGetDevice_v2")
def context_device(out: int, context: int) -> None:
    write(c_int, out, _device_of(context) if context else current_device())


@functools.cache
def _lasting(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())


def lasting_text(text: str) -> int:
    """The address of a C string that is never freed."""
    return ctypes.addressof(_lasting(text))


def _status(number: int) -> Status:
    require(number in list(Status), Status.INVALID_VALUE, f"the model never returns status {number}")
    return Status(number)


@call("cuGetErrorName")
def error_name(status: Int, out: int) -> None:
    write(c_uint64, out, lasting_text(f"CUDA_ERROR_{_status(status).name}" if status else "CUDA_SUCCESS"))


@call("cuGetErrorString")
def error_string(status: Int, out: int) -> None:
    """Gives the cause of the latest failure, so that it reaches the caller's own error message."""
    latest, cause = state.last_error
    text = cause if status and status == latest else _status(status).name.lower().replace("_", " ")
    write(c_uint64, out, lasting_text(text))
