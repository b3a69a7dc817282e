"""A nest at one geometry on one GPU, and what follows from that for every choice."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.packing.cuda_products import is_depthwise, packed_view
from kgen.schedule.cuda.launches import ceil_div
from kgen.schedule.cuda.machine import Machine
from kgen.schedule.cuda.nests.tiles import STAGE_BYTES, VECTOR, ScalarTiles
from kgen.spec.dtypes import BF16, E4M3, E5M2, F16, I32
from kgen.spec.geometry import Geometry
from kgen.spec.op import Op


def nest_slack(op: Op, machine: Machine) -> float:
    """How far a float sum may stray beyond float32's own rounding, as a share of sum(abs(x) * abs(w))."""
    if not op.is_product or op.sum_type.is_integer or not suits_tensor_cores(op, machine):
        return 0.0
    return 2.0**-10 if op.x.dtype.is_fp8 else 2.0**-14  # tensor cores truncate as they add


def suits_tensor_cores(op: Op, machine: Machine) -> bool:
    types = {op.x.dtype, op.w.dtype}
    return op.sum_type == I32 or types in ({F16}, {BF16}) or (types <= {E4M3, E5M2} and machine.capability >= 89)


@dataclass(frozen=True)
class NestProblem:
    op: Op
    geometry: Geometry
    machine: Machine
    is_packed: bool = False  # a product's weights are constant
    wide_bias: bool = False  # its integer bias could wrap a 32-bit sum

    @property
    def is_depthwise(self) -> bool:
        sizes = self.geometry.sizes
        return self.op.kind == "convolution" and is_depthwise(sizes[0], *sizes[-2:])

    @property
    def is_folded(self) -> bool:
        """Whether the sums of the weights lie beside them."""
        return self.is_packed and self.op.sum_type == I32

    @cached_property
    def on_device(self) -> Geometry:
        """With constant weights as they are packed."""
        geometry, w = self.geometry, self.op.w
        if not self.is_packed:
            return geometry
        packed = packed_view(geometry, geometry.view(w.name), w.dtype.size, self.is_depthwise)
        return replace(geometry, views=tuple((dict(geometry.views) | {w.name: packed}).items()))

    @property
    def batch_axes(self) -> range:
        return range(1 if self.geometry.windows else self.geometry.n_axis - 1)

    @property
    def batches(self) -> int:
        return math.prod(self.geometry.sizes[axis] for axis in self.batch_axes)

    @property
    def rows(self) -> int:
        """Of one batch or group."""
        return self.geometry.m // self.batches

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batches * ceil_div(self.rows, tile_m) * ceil_div(self.geometry.n, tile_n)

    def stages(self, kernel: str) -> int:
        """That a whole sum takes."""
        if kernel == "tensor":
            return ceil_div(self.geometry.k * self.op.x.dtype.size, STAGE_BYTES)
        quads = ceil_div(self.geometry.sizes[-1], ScalarTiles.quad) * math.prod(w.taps for w in self.geometry.windows)
        return ceil_div(quads * ScalarTiles.quad, ScalarTiles.depth)

    @property
    def x_unit(self) -> int:
        """The bytes of x that the tensor kernel reads at once. A contraction first copies an x that is awkward."""
        if not self.geometry.windows:
            return VECTOR
        view, size = self.geometry.view(self.op.x.name), self.op.x.dtype.size
        common = math.gcd(view.offset, self.geometry.sizes[-1], *view.strides[:-1]) * size
        return next((unit for unit in (VECTOR, 4) if view.strides[-1] == 1 and common % unit == 0), size)
