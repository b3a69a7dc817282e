"""A strided op at one problem on one GPU, and what follows from that for every choice."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.emitters.cuda.packing.igemm import is_depthwise, packed_view
from kgen.emitters.cuda.schedule.launches import ceil_div
from kgen.emitters.cuda.schedule.machine import GpuMachine
from kgen.emitters.cuda.schedule.strided.tiles import LEAST_COPY, VECTOR, ScalarTiles, field_bits
from kgen.emitters.cuda.schedule.tiles import K_BYTES
from kgen.ir.axes import roles
from kgen.ir.op import Op
from kgen.ir.problem import Problem, Window
from kgen.spec.dtypes import BF16, E4M3, E5M2, F16, I32


def strided_tolerance(op: Op, machine: GpuMachine) -> float:
    """How far a float sum may stray beyond float32's own rounding, as a share of sum(abs(x) * abs(w))."""
    if not op.is_gemm or op.sum_type.is_integer or not suits_tensor_cores(op, machine):
        return 0.0
    return 2.0**-10 if op.x.dtype.is_fp8 else 2.0**-14  # tensor cores truncate as they add


def suits_tensor_cores(op: Op, machine: GpuMachine) -> bool:
    types = {op.x.dtype, op.w.dtype}
    return op.sum_type == I32 or types in ({F16}, {BF16}) or (types <= {E4M3, E5M2} and machine.capability >= 89)


def reach(window: Window) -> int:
    """The elements of x from a window's first tap to its last."""
    return (window.taps - 1) * window.dilation // window.input_dilation + 1


@dataclass(frozen=True)
class StridedCall:
    op: Op
    problem: Problem
    machine: GpuMachine
    is_packed: bool = False  # a GEMM's weights are constant
    wide_bias: bool = False  # its integer bias could wrap a 32-bit sum

    @property
    def is_depthwise(self) -> bool:
        sizes = self.problem.sizes
        return self.op.kind == "convolution" and is_depthwise(sizes[0], *sizes[-2:])

    @property
    def is_folded(self) -> bool:
        """Whether the sums of the weights lie beside them."""
        return self.is_packed and self.op.sum_type == I32

    @cached_property
    def on_device(self) -> Problem:
        """With constant weights as they are packed."""
        problem, w = self.problem, self.op.w
        if not self.is_packed:
            return problem
        packed = packed_view(problem, problem.view(w.name), w.dtype.size, self.is_depthwise)
        return replace(problem, views=tuple((dict(problem.views) | {w.name: packed}).items()))

    @property
    def batch_axes(self) -> range:
        return range(1 if self.problem.windows else self.problem.n_axis - 1)

    @property
    def batches(self) -> int:
        return math.prod(self.problem.sizes[axis] for axis in self.batch_axes)

    @property
    def rows(self) -> int:
        """Of one batch or group."""
        return self.problem.m // self.batches

    @property
    def rows_first(self) -> bool:
        """Whether the output's neighbouring rows lie closer than its columns, as in NCHW."""
        n_axis, strides = self.problem.n_axis, self.problem.view(self.op.output.name).strides
        return 0 < abs(strides[n_axis - 1]) < abs(strides[n_axis])

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batches * ceil_div(self.rows, tile_m) * ceil_div(self.problem.n, tile_n)

    def stages(self, kernel: str) -> int:
        """That a whole sum takes."""
        if kernel != "scalar":
            return ceil_div(self.problem.k * self.op.x.dtype.size, K_BYTES)
        k_groups = ceil_div(self.problem.sizes[-1], ScalarTiles.kr) * math.prod(w.taps for w in self.problem.windows)
        return ceil_div(k_groups * ScalarTiles.kr, ScalarTiles.depth)

    @property
    def x_unit(self) -> int:
        """The bytes of x that a loading thread reads at once. A contraction first copies an x that is awkward."""
        if not self.problem.windows:
            return VECTOR
        view, size = self.problem.view(self.op.x.name), self.op.x.dtype.size
        common = math.gcd(view.offset, self.problem.sizes[-1], *view.strides[:-1]) * size
        return next((unit for unit in (VECTOR, 8, LEAST_COPY) if view.strides[-1] == 1 and common % unit == 0), size)

    def bounds_fit(self, is_wide: bool) -> bool:
        """Whether the loader for the tensor cores can describe a window in 64 bits, or in 32."""
        problem, strides = self.problem, self.problem.view(self.op.x.name).strides
        top = 1 << field_bits(len(roles(self.op).spatial), is_wide) - 1
        span = problem.sizes[-1] * max(abs(strides[-1]), 1)
        span += sum(reach(window) * abs(stride) for window, stride in zip(problem.windows, strides[2:], strict=False))
        return all(reach(w) * w.input_dilation < top for w in problem.windows) and (
            is_wide or span * self.op.x.dtype.size < 2**31
        )

    @property
    def suits_wgmma(self) -> bool:
        """It sums neither operand, as zero points may need, and TMA reads rows of weights with no gaps between them."""
        op, row_bytes = self.op, self.problem.k * self.op.w.dtype.size
        needs_sums = op.w.zero_point or (op.x.zero_point and not self.is_folded)
        has_rows = self.problem.n == 1 or self.problem.view(op.w.name).strides[self.problem.n_axis] != 0
        is_matrix = row_bytes > 0 and (self.is_packed or (has_rows and row_bytes % VECTOR == 0))
        return self.machine.has_wgmma and is_matrix and not needs_sums
