"""Runs ops on one GPU."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import kgen.emitters.cuda
from kgen.emitters.cuda.families import CudaFamily
from kgen.emitters.cuda.target import TARGET
from kgen.emitters.target import Constants, PackedLayer, packed_layer
from kgen.ir.op import Op
from kgen.ir.problem import Choice
from kgen.ops.writer import op_text
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.cuda import cublaslt, timing
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.memory import DeviceMemory
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.cuda.probe import check_once, dense_fault
from kgen.runtime.cuda.resident import Resident
from kgen.runtime.cuda.strided_probe import strided_fault
from kgen.runtime.timer import Timer
from kgen.schedule.cuda.accuracy import error_bound
from kgen.schedule.cuda.problem import DenseCall, check_supported
from kgen.toolchain import nvrtc
from kgen.toolchain.cache import checksum, code_checksum

_CACHE_BYTES = 128 << 20


@dataclass(frozen=True, eq=False)
class GpuLayer(LoadedLayer):
    """Its `packed` has no arrays: they are on the GPU alone."""

    resident: Resident


class CudaBackend(Backend[GpuLayer]):
    machine = TARGET.name
    timer = Timer(timing.to_device, timing.to_host, timing.time_calls, _CACHE_BYTES)

    def __init__(self, gpu: int | None) -> None:
        self.device = open_device(gpu)
        self.gpu, self.target = self.device.index, f"cuda:{self.device.machine.arch}"

    @property
    def identity(self) -> str:
        return self.device.identity

    def memory_like(self, like: Any) -> DeviceMemory:
        return DeviceMemory(self.device, like)

    def pack(self, op: Op, constants: Constants) -> PackedLayer:
        family = TARGET.family(op, constants.names, self.device.machine.arch)
        return packed_layer(self.machine, family, constants, family.pack(op, constants))

    def load(self, op: Op, packed: PackedLayer) -> GpuLayer:
        if packed.is_dense:
            check_supported(op, self.device.machine)
        resident = Resident(self.device, packed.arrays)
        return GpuLayer(op, replace(packed, arrays={}), resident.allocation.size, resident)

    def unload(self, layer: GpuLayer) -> PackedLayer:
        return replace(layer.packed, arrays=layer.resident.read())

    def family(self, layer: GpuLayer) -> CudaFamily:
        return TARGET.family_of(layer.packed)

    def call(self, layer: GpuLayer, op: Op, shape: Any) -> Any:
        return self.family(layer).call(op, layer.packed.facts, shape, self.device.machine)

    def tuning_key(self, layer: GpuLayer, op: Op) -> str:
        facts = [layer.packed.facts.get(name) for name in ("folding", "is_packed")]
        what = f"{op_text(op, 'F')} {op.x.dtype} {op.format!r} {facts} {code_checksum(kgen.emitters.cuda)}"
        library = f" cuBLASLt {cublaslt.version()}" if layer.packed.is_dense else ""
        return f"{self.identity} {nvrtc.compiler_version()}{library} {op.name} {checksum(what.encode())[:32]}"

    def tolerance(self, layer: GpuLayer, op: Op) -> float:
        return self.family(layer).tolerance(op, self.device.machine)

    def error_bound(self, op: Op, k: int) -> float:
        return error_bound(op, k)

    def candidates(self, layer: GpuLayer, op: Op, shape: Any) -> list[Choice]:
        call = self.call(layer, op, shape)
        gemm = call.gemm if isinstance(call, DenseCall) else None
        return self.family(layer).candidates(call, len(cublaslt.algorithms(self.device, gemm)) if gemm else 0)

    def launcher(self, layer: GpuLayer, op: Op, shape: Any, choice: Choice) -> CudaPlan:
        family, call, resident = self.family(layer), self.call(layer, op, shape), layer.resident
        steps = family.launches(op, layer.packed.facts, shape, self.device.machine, choice)
        if isinstance(call, DenseCall):
            constants = [*resident.pointers, *resident.scalars, *[op.w.name] * op.is_gemm]
            check_once(self.device, steps, partial(dense_fault, self.device, call, constants, choice))
        elif shape.n and shape.k:  # a sum of nothing would vouch for nothing
            check_once(self.device, steps, partial(strided_fault, self.device, call, choice))
        return CudaPlan(self.device, op, resident, steps, family.by_value)


def open_backend(machine: str, gpu: int | None, op_name: str) -> CudaBackend:
    return CudaBackend(gpu)
