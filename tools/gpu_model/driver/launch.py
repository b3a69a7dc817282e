"""Kernel launches."""

import ctypes
from ctypes import c_uint64

from ..abi import Unsigned, call, read
from ..codes import Status
from ..errors import require
from ..state import state
from .devices import current_device
from .execute import execute
from .geometry import Geometry, read_config
from .modules import Function, require_runnable
from .streams import find_stream, submit

_END, _BUFFER_POINTER, _BUFFER_SIZE = range(3)  # keys of the `extra` list


def _word(array: int, index: int) -> int:
    return read(c_uint64, array + 8 * index).value


def _copy_parameters(function: Function, pointers: int, extra: int) -> bytes:
    require(not (pointers and extra), Status.INVALID_VALUE, "parameters are given both ways")
    if extra:
        options: dict[int, int] = {}
        while (key := _word(extra, 2 * len(options))) in {_BUFFER_POINTER, _BUFFER_SIZE} - options.keys():
            options[key] = _word(extra, 2 * len(options) + 1)
        require(key == _END and len(options) == 2, Status.INVALID_VALUE, "`extra` needs one buffer and its size")
        size = _word(options[_BUFFER_SIZE], 0)
        message = f"the parameters take {function.parameter_bytes} bytes, not {size}"
        require(size == function.parameter_bytes, Status.INVALID_VALUE, message)
        return ctypes.string_at(options[_BUFFER_POINTER], size)
    block = bytearray(function.parameter_bytes)
    for index, parameter in enumerate(function.entry.parameters):
        offset = function.parameter_offsets[parameter.name]
        block[offset : offset + parameter.size] = bytes(read(ctypes.c_char * parameter.size, _word(pointers, index)))
    return bytes(block)


def _launch(handle: int, geometry: Geometry, stream_handle: int, pointers: int, extra: int) -> None:
    function, stream = state.get(handle, Function), find_stream(stream_handle)
    devices = {"function": function.module.device, "stream": stream.device, "current context": current_device()}
    message = ", ".join(f"the {name} is on device {device}" for name, device in devices.items())
    require(len(set(devices.values())) == 1, Status.INVALID_HANDLE, message)
    require_runnable(function.module.ptx, function.module.from_ptx)
    geometry.check(function)
    parameters = _copy_parameters(function, pointers, extra)
    submit(stream, lambda on: execute(function, geometry, parameters, on), is_kernel=True)


@call("cuLaunchKernel")
def launch_kernel(
    function: int,
    grid_x: Unsigned,
    grid_y: Unsigned,
    grid_z: Unsigned,
    block_x: Unsigned,
    block_y: Unsigned,
    block_z: Unsigned,
    shared_bytes: Unsigned,
    stream: int,
    pointers: int,
    extra: int,
) -> None:
    geometry = Geometry((grid_x, grid_y, grid_z), (block_x, block_y, block_z), shared_bytes)
    _launch(function, geometry, stream, pointers, extra)


@call("cuLaunchKernelEx")
def launch_configured(config: int, function: int, pointers: int, extra: int) -> None:
    _launch(function, *read_config(config), pointers, extra)
