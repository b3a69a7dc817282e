"""The CUDA target for contractions, convolutions, maps, reduces and pools."""

from functools import partial

from kgen.ir.axes import roles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op
from kgen.ir.problem import Choice, Problem
from kgen.ops.writer import op_text
from kgen.packing.products import fold_product
from kgen.runtime.backend import Constants
from kgen.runtime.cuda.backend import generator_checksum
from kgen.runtime.cuda.device import Device, open_device
from kgen.runtime.cuda.memory import DeviceMemory
from kgen.runtime.cuda.nest_probe import nest_fault
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.cuda.probe import check_once
from kgen.runtime.cuda.weights import NestWeights
from kgen.schedule.cuda.accuracy import error_bound
from kgen.schedule.cuda.nests import StridedCall, nest_candidates, nest_steps, nest_tolerance
from kgen.spec.dtypes import I32
from kgen.toolchain import nvrtc
from kgen.toolchain.cache import checksum


def pack_nest(op: Op, constants: Constants, device: Device | None) -> tuple[NestWeights, bool, bool]:
    """With the `is_packed` and the `wide_bias` of its problems."""
    is_packed, wide_bias = op.is_gemm and op.w.name in constants.arrays, epilogue(op).bias is not None
    if wide_bias and is_packed and op.sum_type == I32:
        wide_bias = fold_product(op, constants.arrays, constants.shapes[op.w.name]).left.wide_bias
    taps = [constants.shapes[op.w.name][op.w.layout.index(axis)] for axis in roles(op).taps if is_packed]
    return NestWeights(op, constants.arrays, taps, device), is_packed, wide_bias


class CudaNestBackend:
    def __init__(self, op: Op, constants: Constants, device: int | None) -> None:
        self.device = open_device(device)
        self.target = f"cuda:{self.device.machine.arch}"
        self.memory_like = partial(DeviceMemory, self.device)
        self._weights, self._is_packed, self._wide_bias = pack_nest(op, constants, self.device)
        self.packed_bytes = self._weights.allocation.size

    error_bound = staticmethod(error_bound)

    def tolerance(self, op: Op) -> float:
        return nest_tolerance(op, self.device.machine)

    def problem(self, op: Op, shape: Problem) -> StridedCall:
        return StridedCall(op, shape, self.device.machine, self._is_packed, self._wide_bias)

    def tuning_key(self, op: Op) -> str:
        what = f"{op_text(op, 'F')} {op.x.dtype} {self._is_packed} {generator_checksum()}"
        return f"{self.device.identity} {nvrtc.compiler_version()} {op.name} {checksum(what.encode())[:32]}"

    def candidates(self, op: Op, shape: Problem) -> list[Choice]:
        return nest_candidates(self.problem(op, shape))

    def plan(self, op: Op, shape: Problem, choice: Choice) -> CudaPlan:
        call = self.problem(op, shape)
        steps = nest_steps(call, choice)
        if shape.n and shape.k:  # a sum of nothing would vouch for nothing
            check_once(self.device, steps, partial(nest_fault, self.device, call, choice))
        return CudaPlan(self.device, op, self._weights, steps)
