"""Hands a launch to the interpreter, and reports its fault."""

import ctypes
from ctypes import c_int32, c_uint32, c_void_p

import numpy as np

from ..codes import Status
from ..errors import require
from ..ptx.kernel import PARAMETERS
from ..state import LaunchRecord, report_fault, state
from .geometry import Geometry, resident_clusters
from .memory import Allocation, heap, note_use
from .modules import Function
from .ordering import Use
from .streams import Stream

_PARAMETER_ADDRESS = 0x1000_0000_0000  # below the heap
_REGION = np.dtype([("base", "u8"), ("fixed", "3u8"), ("touched", "(2,2)u8"), ("earlier", "(2,2)u8")])  # csrc/model.h


class _Launch(ctypes.Structure):
    """Mirrors csrc/model.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("code", "operands", "constants", "regions")),
        *((name, c_uint32) for name in ("region_count", "slots")),
        *((name, c_uint32 * 3) for name in ("grid", "block", "cluster")),
        *((name, c_uint32) for name in ("shared_bytes", "dynamic_bytes", "local_bytes", "registers")),
        *((name, c_uint32) for name in ("resident_clusters", "sm_count", "reverse", "late")),
        ("adders", c_uint32 * 4),
        ("waited_first", c_uint32),
        *((name, c_int32) for name in ("status", "line")),
        ("message", ctypes.c_char * 2048),
    )


def _region_table(allocations: list[Allocation], in_use: dict[int, dict[bool, Use]]) -> np.ndarray:
    regions = np.frombuffer(bytearray().join([allocation.region for allocation in allocations]), _REGION)
    for base, uses in in_use.items():
        for use in uses.values():
            regions["earlier"][regions["base"] == base, int(use.writes)] = use.begin, use.end
    return regions


def execute(function: Function, geometry: Geometry, parameters: bytes, stream: Stream) -> None:
    module, settings, name = function.module, state.settings, function.entry.name
    require(module.loaded, Status.INVALID_HANDLE, f"the module of {name} has been unloaded")
    shape = (geometry.grid, geometry.block, geometry.cluster, geometry.shared_bytes, geometry.programmatic)
    state.counters.launches.append(LaunchRecord(name, stream.handle, module.device, *shape))

    addresses = module.addresses | {"": 0, PARAMETERS: _PARAMETER_ADDRESS}
    values = [(addresses[symbol] + offset) % 2**64 for symbol, offset in function.constants]
    constants = np.array(values, np.uint64).repeat(32)
    allocations = [Allocation(_PARAMETER_ADDRESS, module.device, np.frombuffer(parameters, np.uint8), True, False)]
    allocations += [allocation for allocation in heap.allocations if allocation.device == module.device]
    regions = _region_table(allocations, stream.in_use if geometry.programmatic else {})
    launch = _Launch(
        *(array.ctypes.data for array in (function.code, function.operands, constants, regions)),
        region_count=len(regions),
        slots=function.slots,
        grid=geometry.grid,
        block=geometry.block,
        cluster=geometry.cluster,
        shared_bytes=function.static_shared + geometry.shared_bytes,
        dynamic_bytes=geometry.shared_bytes,
        local_bytes=function.local_bytes,
        registers=function.registers,
        resident_clusters=resident_clusters(function, geometry),
        sm_count=settings.sm_count,
        reverse=settings.order == "reverse",
        late=settings.delivery == "late",
        adders=settings.architecture.adders if settings.sums == "truncated" else (),
    )
    assert state.interpreter
    state.interpreter.run_grid(ctypes.byref(launch))
    if launch.waited_first or not geometry.programmatic:
        stream.in_use = {}  # otherwise the next kernel may overlap the earlier ones too
    if launch.status:
        statement = " ".join(module.ptx.text.split("\n")[launch.line - 1].split())[:120]
        place = f"kernel {name} in {module.path}, PTX line {launch.line} `{statement}`"
        report_fault(launch.status, f"{place}, {launch.message.decode()}")
    for index, writes in np.argwhere(regions["touched"][:, :, 1]).tolist():
        begin, end = regions["touched"][index, writes].tolist()
        note_use(stream, Use(begin, end, bool(writes)), f"kernel {name}", is_kernel=True)
