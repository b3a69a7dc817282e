"""A nest at one problem on one GPU, and what follows from that for every choice."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.ir.op import Op
from kgen.ir.problem import Problem
from kgen.packing.cuda_products import is_depthwise, packed_view
from kgen.schedule.cuda.launches import ceil_div
from kgen.schedule.cuda.machine import GpuMachine
from kgen.schedule.cuda.nests.tiles import STAGE_BYTES, VECTOR, ScalarTiles
from kgen.spec.dtypes import BF16, E4M3, E5M2, F16, I32


def nest_tolerance(op: Op, machine: GpuMachine) -> float:
    """How far a float sum may stray beyond float32's own rounding, as a share of sum(abs(x) * abs(w))."""
    if not op.is_gemm or op.sum_type.is_integer or not suits_tensor_cores(op, machine):
        return 0.0
    return 2.0**-10 if op.x.dtype.is_fp8 else 2.0**-14  # tensor cores truncate as they add


def suits_tensor_cores(op: Op, machine: GpuMachine) -> bool:
    types = {op.x.dtype, op.w.dtype}
    return op.sum_type == I32 or types in ({F16}, {BF16}) or (types <= {E4M3, E5M2} and machine.capability >= 89)


@dataclass(frozen=True)
class StridedCall:
    op: Op
    problem: Problem
    machine: GpuMachine
    is_packed: bool = False  # a product's weights are constant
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

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batches * ceil_div(self.rows, tile_m) * ceil_div(self.problem.n, tile_n)

    def stages(self, kernel: str) -> int:
        """That a whole sum takes."""
        if kernel == "tensor":
            return ceil_div(self.problem.k * self.op.x.dtype.size, STAGE_BYTES)
        quads = ceil_div(self.problem.sizes[-1], ScalarTiles.quad) * math.prod(w.taps for w in self.problem.windows)
        return ceil_div(quads * ScalarTiles.quad, ScalarTiles.depth)

    @property
    def x_unit(self) -> int:
        """The bytes of x that the tensor kernel reads at once. A contraction first copies an x that is awkward."""
        if not self.problem.windows:
            return VECTOR
        view, size = self.problem.view(self.op.x.name), self.op.x.dtype.size
        common = math.gcd(view.offset, self.problem.sizes[-1], *view.strides[:-1]) * size
        return next((unit for unit in (VECTOR, 4) if view.strides[-1] == 1 and common % unit == 0), size)
