"""Inputs of a nest for tests, tuning and benchmarks, scaled so that the outputs spread over their grid."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kgen.ir.attributes import Attributes, slide
from kgen.ir.axes import roles
from kgen.ir.op import REST, SHIFTS, Grid, Op, Slot, Tensor
from kgen.ir.rounding import fixed_point
from kgen.reference.evaluate import run_nest
from kgen.reference.samples import Sampler
from kgen.spec.dtypes import BOOL, F32, I64

AxisSizes = Mapping[str, Any]

_WIDE_VALUES = 1000
_WIDE_OPERANDS = 2**18


def sample_nest(
    op: Op, sizes: AxisSizes, attributes: Attributes, seed: int = 0, extreme: bool = False
) -> dict[str, np.ndarray]:
    """The arrays of the input slots.

    `sizes` has each axis by name, with x's own spatial sizes, and with channels that count all groups. "..." is a
    tuple; a tensor's name gives it a "..." of its own.
    """
    sampler = _NestSampler(op, sizes, attributes, np.random.default_rng(seed), extreme)
    for tensor in op.inputs:
        sampler.add(tensor)
    if op.output.grid_slots and not op.is_dynamic:
        sampler.fit_output_grid()
    return sampler.arrays


def sample_shape(op: Op, tensor: Tensor, slot: Slot, sizes: AxisSizes, attributes: Attributes) -> tuple[int, ...]:
    """Of the tensor's own slot, or one of its grid."""
    own, role = dict(sizes), roles(op)
    if op.kind == "convolution" and slot == op.w.slot:
        own[(role.n or "") if op.transposed else role.summed[0]] //= attributes.groups
    if tensor is not op.x:
        for place, axis in enumerate(role.spatial):
            taps = sizes[role.taps[place]] if role.taps else attributes.window[place]
            own[axis] = slide(op, attributes, place, sizes[axis], taps)[1]
    if slot.role != "data":
        own |= {axis: -(-own[axis] // length) for axis, length in tensor.blocks.items()}
    rest = sizes.get(tensor.name if tensor.name not in tensor.layout else REST, sizes.get(REST, ()))
    return tuple(size for axis in slot.layout for size in (rest if axis == REST else [own[axis]]))


class _NestSampler(Sampler):
    def __init__(
        self, op: Op, sizes: AxisSizes, attributes: Attributes, rng: np.random.Generator, extreme: bool
    ) -> None:
        role = roles(op)
        depth = math.prod(sizes[axis] for axis in (*role.summed, *role.taps)) if op.is_gemm else 1
        super().__init__(op, {"K": depth // attributes.groups}, rng, extreme)
        self.axis_sizes, self.attributes = sizes, attributes

    def shape_of(self, tensor: Tensor, slot: Slot) -> tuple[int, ...]:
        return sample_shape(self.op, tensor, slot, self.axis_sizes, self.attributes)

    def narrowed(self, tensor: Tensor) -> Tensor:
        """With a range at which a sum of products fits in 64 bits."""
        op, limits = self.op, tensor.grid or tensor.dtype
        if not (op.is_gemm and op.sum_type == I64 and tensor in (op.x, op.w) and tensor.dtype.size > 2):
            return tensor
        low = max(limits.low, min(-_WIDE_OPERANDS, limits.high - 1))
        return replace(tensor, encoding=Grid(low, min(limits.high, low + 2 * _WIDE_OPERANDS)))

    def add(self, tensor: Tensor) -> None:
        shape, spread = self.shape_of(tensor, tensor.slot), 1.0
        rows = (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else shape
        data: np.ndarray
        drawn = self.narrowed(tensor)
        if tensor.indexes:
            extent = self.axis_sizes[tensor.indexes]
            data = self.rng.integers(-extent, extent, shape)
        elif tensor.dtype == BOOL:
            data = self.rng.random(shape) < 0.7
        elif tensor.dtype.is_integer and tensor.dtype.size > 2 and not (tensor.grid or self.extreme):
            data = self.rng.integers(-_WIDE_VALUES, _WIDE_VALUES, shape)
        else:
            data, spread = self.codes(drawn, rows) if tensor.dtype.is_integer else self.floats(tensor.dtype, rows)
        self.arrays[tensor.name] = np.asarray(data, tensor.dtype.numpy).reshape(shape)
        if slot := tensor.zero_point:
            self.arrays[slot.name] = self.zero_points(drawn, self.shape_of(tensor, slot))
        if slot := tensor.scale:
            size = 1 / math.sqrt(max(self.sizes["K"], 1)) if self.op.is_gemm and tensor is self.op.w else 1
            self.arrays[slot.name] = self.scales(size / spread, self.shape_of(tensor, slot))

    def fit_output_grid(self) -> None:
        op, output = self.op, self.op.output
        assert output.grid is not None
        unrounded = replace(op, outputs=(replace(output, dtype=I64 if op.is_integer else F32, encoding=None),))
        values = np.abs(run_nest(unrounded, self.arrays, self.attributes)[output.name].astype(np.float64))
        values = values[np.isfinite(values) & (values > 0)]
        peak = float(np.quantile(values, 0.98)) if values.size else 1.0
        shape = self.shape_of(output, output.grid_slots[0])
        scales = self.scales(peak * 2 / (output.grid.high - output.grid.low), shape)
        if output.scale:
            self.arrays[output.scale.name] = scales
        pairs = [fixed_point(min(1 / float(scale), 2.0 ** (SHIFTS[-1] - 1))) for scale in scales.flat]
        for place, slot in enumerate(output.fixed_point):
            self.arrays[slot.name] = np.array([pair[place] for pair in pairs], np.int32).reshape(shape)
        if zero_point := output.zero_point:
            self.arrays[zero_point.name] = self.zero_points(output, shape, at_ends=False).astype(zero_point.dtype.numpy)
