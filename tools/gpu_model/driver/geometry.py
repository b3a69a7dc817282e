"""The shape of a launch, and the device's limits on it."""

import ctypes
import math
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass

from ..abi import read
from ..codes import Status
from ..errors import require
from ..ptx.kernel import round_up
from ..settings import KIB
from ..state import state
from .devices import MAX_BLOCK, MAX_GRID
from .modules import Function

_IGNORED, _CLUSTER_DIMENSION, _CLUSTER_POLICY, _PROGRAMMATIC, _PRIORITY = 0, 4, 5, 6, 8  # launch attributes


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint32), ("padding", c_uint32), ("value", c_uint32 * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_uint64),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )


@dataclass
class Geometry:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    cluster: tuple[int, ...] = ()  # empty until `check` if the launch names none
    programmatic: bool = False

    def check(self, function: Function) -> None:
        for name, sides, limits in (("grid", self.grid, MAX_GRID), ("block", self.block, MAX_BLOCK)):
            fits = all(1 <= side <= limit for side, limit in zip(sides, limits, strict=True))
            require(fits, Status.INVALID_VALUE, f"the {name} is {sides}; its sides must be from 1 up to {limits}")
        threads, directives = math.prod(self.block), function.entry.directives
        bound = min(MAX_BLOCK[0], math.prod(directives.get("maxntid", MAX_BLOCK)))
        require(threads <= bound, Status.INVALID_VALUE, f"the block has {threads} threads; the kernel allows {bound}")
        required = _sides(directives.get("reqntid", self.block))
        require(self.block == required, Status.INVALID_VALUE, f"the kernel requires a block of {required}")
        message = f"{threads} threads of {function.registers} registers do not fit a multiprocessor"
        require(threads <= function.max_threads, Status.LAUNCH_OUT_OF_RESOURCES, message)
        message = (
            f"{self.shared_bytes} bytes of dynamic shared memory; the function allows {function.max_dynamic_shared}"
        )
        require(self.shared_bytes <= function.max_dynamic_shared, Status.INVALID_VALUE, message)
        self._check_cluster(function)

    def _check_cluster(self, function: Function) -> None:
        required = _sides(function.entry.directives.get("reqnctapercluster", self.cluster))
        self.cluster = self.cluster or required
        size, status = math.prod(self.cluster), Status.INVALID_CLUSTER_SIZE
        require(self.cluster == required, status, f"the kernel requires a cluster of {required}")
        if state.settings.architecture.major < 9:
            require(size == 1, status, f"{state.settings.arch} has no clusters")
            require(not self.programmatic, Status.NOT_SUPPORTED, "programmatic launches need sm_90 or later")
        require(1 <= size <= function.max_cluster_size, status, f"a cluster of {size} blocks is not allowed")
        divides = all(side % part == 0 for side, part in zip(self.grid, self.cluster, strict=True))
        require(divides, status, f"the grid {self.grid} is not a multiple of the cluster {self.cluster}")


def _sides(given: tuple[int, ...]) -> tuple[int, ...]:
    return (*given, 1, 1, 1)[:3]


def read_config(pointer: int) -> tuple[Geometry, int]:
    """A CUlaunchConfig's geometry and stream."""
    config = read(_Config, pointer)
    geometry = Geometry(tuple(config.grid), tuple(config.block), config.shared_bytes)
    for attribute in config.attributes[: config.attribute_count]:
        if attribute.id == _CLUSTER_DIMENSION:
            geometry.cluster = tuple(attribute.value[:3])
        elif attribute.id == _PROGRAMMATIC:
            geometry.programmatic = bool(attribute.value[0])
        else:
            harmless = attribute.id in (_IGNORED, _CLUSTER_POLICY, _PRIORITY)
            require(harmless, Status.NOT_SUPPORTED, f"launch attribute {attribute.id} is not modelled")
    return geometry, config.stream


def blocks_per_sm(function: Function, threads: int, shared_bytes: int) -> int:
    if threads > function.max_threads or shared_bytes > function.max_dynamic_shared:
        return 0
    arch, warps = state.settings.architecture, round_up(threads, 32) // 32
    shared = round_up(function.static_shared + shared_bytes + KIB, 128)
    return min(
        arch.blocks_per_sm, min(arch.threads_per_sm // 32, function.warps_per_sm) // warps, arch.shared_per_sm // shared
    )


def resident_clusters(function: Function, geometry: Geometry) -> int:
    """At least one, so that a model of few multiprocessors still runs large clusters."""
    blocks = state.settings.sm_count * blocks_per_sm(function, math.prod(geometry.block), geometry.shared_bytes)
    return max(1, blocks // math.prod(geometry.cluster))
