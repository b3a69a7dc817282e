"""Runs ops on one GPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import kgen.emitters.cuda
from kgen.emitters.cuda.families import CudaFamily, family_for
from kgen.emitters.cuda.schedule.accuracy import error_bound
from kgen.emitters.cuda.schedule.attention.steps import AttentionCall
from kgen.emitters.cuda.schedule.launches import LaunchSequence
from kgen.emitters.cuda.schedule.passes import FusedCall
from kgen.emitters.cuda.schedule.problem import DenseCall
from kgen.emitters.cuda.schedule.strided.problem import StridedCall
from kgen.emitters.cuda.shared_rows import shared_rows
from kgen.emitters.cuda.target import TARGET
from kgen.emitters.cuda.unpack import UnpackCall
from kgen.emitters.target import Constants, PackedLayer, packed_layer
from kgen.ir.op import Op
from kgen.ir.plan import ExecutionPlan
from kgen.ir.problem import Choice, Problem
from kgen.ops.writer import op_text
from kgen.runtime.backend import Backend, LoadedLayer, Unusable
from kgen.runtime.cuda import cublaslt, timing
from kgen.runtime.cuda.attention_probe import attention_fault
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.libraries import library_of
from kgen.runtime.cuda.memory import DeviceMemory
from kgen.runtime.cuda.model import CudaModel
from kgen.runtime.cuda.model_choices import Chooser
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.cuda.probe import check_once, dense_fault, fused_fault, unpack_fault
from kgen.runtime.cuda.resident import Resident
from kgen.runtime.cuda.state import DeviceState
from kgen.runtime.cuda.strided_probe import strided_fault
from kgen.runtime.stepwise import Stepwise
from kgen.runtime.timer import Timer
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

    def state_buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceState:
        return DeviceState(self.device, shape, dtype)

    def wait_for(self, tensor: Any) -> None:
        self.device.wait_for(library_of(self.device, tensor).stream)

    def takes_dense(self, op: Op, constants: Collection[str], strided: bool = False) -> bool:
        return TARGET.family(op, constants, self.device.machine.arch, strided).is_dense

    def pack(self, op: Op, constants: Constants, strided: bool = False) -> PackedLayer:
        family = TARGET.family(op, constants.shapes, self.device.machine.arch, strided)
        return packed_layer(self.machine, family, constants, family.pack(op, constants))

    def load(self, op: Op, packed: PackedLayer) -> GpuLayer:
        if not TARGET.family_of(packed).supports(op, packed.shapes, self.device.machine.arch):
            raise Unusable(f"{self.target} lacks the kernels that it was packed for")
        resident = Resident(self.device, packed.arrays)
        return GpuLayer(op, replace(packed, arrays={}), resident.allocation.size, resident)

    def shared_rows(self, op: Op, gemm: GpuLayer) -> GpuLayer | None:
        packed = shared_rows(op, gemm.op, gemm.packed)
        return GpuLayer(op, packed, 0, gemm.resident) if packed else None

    def unload(self, layer: GpuLayer) -> PackedLayer:
        return replace(layer.packed, arrays=layer.resident.read())

    def family(self, layer: GpuLayer, problem: Problem) -> CudaFamily:
        return family_for(TARGET.family_of(layer.packed), layer.packed.shapes, problem)

    def call(self, layer: GpuLayer, problem: Problem) -> Any:
        return self.family(layer, problem).call(layer.packed.facts, problem, self.device.machine)

    def tuning_key(self, layer: GpuLayer, op: Op) -> str:
        facts = [layer.packed.facts.get(name) for name in ("folding", "is_packed", "passes")]
        facts += layer.packed.shapes[op.w.name][:1] if op.is_fused and op.index else ()  # the experts
        formats = [tensor.format for tensor in op.formatted]
        what = f"{op_text(op, 'F')} {op.x.dtype} {formats} {facts} {code_checksum(kgen.emitters.cuda)}"
        library = f" cuBLASLt {cublaslt.version()}" if layer.packed.is_dense else ""
        return f"{self.identity} {nvrtc.compiler_version()}{library} {op.name} {checksum(what.encode())[:32]}"

    def tolerance(self, layer: GpuLayer, op: Op) -> float:
        return TARGET.family_of(layer.packed).tolerance(op, self.device.machine)

    def error_bound(self, op: Op, k: int) -> float:
        return error_bound(op, k, self.device.machine)

    def candidates(self, layer: GpuLayer, problem: Problem) -> list[Choice]:
        call = self.call(layer, problem)
        main = call.main if isinstance(call, FusedCall) else call
        gemm = main.gemm if isinstance(main, DenseCall) else None
        return self.family(layer, problem).candidates(call, len(cublaslt.algorithms(self.device, gemm)) if gemm else 0)

    def launches(self, layer: GpuLayer, problem: Problem, choice: Choice) -> LaunchSequence:
        return self.family(layer, problem).launches(layer.packed.facts, problem, self.device.machine, choice)

    def launcher(self, layer: GpuLayer, problem: Problem, choice: Choice) -> CudaPlan:
        family, call = self.family(layer, problem), self.call(layer, problem)
        steps = self.launches(layer, problem, choice)
        if isinstance(call, DenseCall):
            check_once(self.device, steps, partial(dense_fault, self.device, call, layer.packed.shapes, choice))
        elif isinstance(call, FusedCall):
            if call.main and problem.k:
                check_once(self.device, steps, partial(fused_fault, self.device, call, layer.packed.shapes, choice))
        elif isinstance(call, UnpackCall):
            check_once(self.device, steps, partial(unpack_fault, self.device, call))
        elif isinstance(call, AttentionCall):
            check_once(self.device, steps, partial(attention_fault, self.device, call, choice))
        elif isinstance(call, StridedCall) and problem.n and problem.k:  # a sum of nothing would vouch for nothing
            check_once(self.device, steps, partial(strided_fault, self.device, call, choice))
        return CudaPlan(self.device, problem.op, layer.resident, steps, family.by_value)

    def executable(self, plan: ExecutionPlan, layers: Sequence[GpuLayer], pinned: Mapping[int, Choice]) -> Stepwise:
        return Stepwise(self, plan, layers, pinned)

    def model_executable(self, plan: ExecutionPlan, layers: Sequence[GpuLayer]) -> CudaModel:
        return CudaModel(self.device, plan, Chooser(self, self.launches, plan, layers))


def open_backend(machine: str, gpu: int | None, op_name: str) -> CudaBackend:
    return CudaBackend(gpu)
