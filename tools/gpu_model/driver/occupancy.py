"""Occupancy queries."""

from ctypes import c_int

from ..abi import Int, call, write
from ..codes import Status
from ..errors import require
from ..state import state
from .geometry import blocks_per_sm, read_config, resident_clusters
from .modules import Function


@call("cuOccupancyMaxActiveBlocksPerMultiprocessor", "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
def active_blocks(out: int, handle: int, threads: Int, shared_bytes: int) -> None:
    require(threads > 0, Status.INVALID_VALUE, f"a block cannot have {threads} threads")
    write(c_int, out, blocks_per_sm(state.get(handle, Function), threads, shared_bytes))


@call("cuOccupancyMaxActiveClusters")
def active_clusters(out: int, handle: int, config: int) -> None:
    function, geometry = state.get(handle, Function), read_config(config)[0]
    named = geometry.cluster or "reqnctapercluster" in function.entry.directives
    require(named, Status.INVALID_CLUSTER_SIZE, "neither the launch nor the kernel names a cluster size")
    geometry.check(function)
    write(c_int, out, resident_clusters(function, geometry))
