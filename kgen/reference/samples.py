"""Inputs for tests, tuning and benchmarks, scaled so that the outputs spread over their grid."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kgen.formats.definition import random_blocks
from kgen.ir.attributes import NO_ATTRIBUTES, Attributes, slide
from kgen.ir.axes import roles, single_outputs
from kgen.ir.blocks import with_leading_axes
from kgen.ir.op import REST, SHIFTS, Grid, Op, Slot, Tensor
from kgen.ir.rounding import fixed_point
from kgen.ir.rows import unscattered, update_layout
from kgen.reference.attention import sample_tables
from kgen.reference.cases import ReferenceCase, run_reference
from kgen.spec.dtypes import BOOL, F32, I64, DType
from kgen.spec.expr import Number, substituted
from kgen.spec.format import Blocks

AxisSizes = Mapping[str, Any]

_DRAWN_ELEMENTS = 1 << 21  # a larger array repeats its rows
_PROBE = 48  # indices of each axis, from which an output's grid is set
_WIDE_VALUES = 1000
_WIDE_OPERANDS = 2**18


def sample_inputs(
    op: Op,
    sizes: AxisSizes | tuple[int, int, int],
    attributes: Attributes = NO_ATTRIBUTES,
    seed: int = 0,
    extreme: bool = False,
    blocks: Blocks | None = None,
) -> dict[str, Any]:
    """The arrays of an op's input slots, and the canonical blocks of each tensor in a format, by name.

    `sizes` is (M, N, K), or has each axis by name, with x's own spatial sizes, and with channels that count all groups.
    "..." is a tuple; a tensor's name gives it a "..." of its own. With `extreme`, codes and zero points lie at the ends
    of their ranges, and floats have outliers and runs of zeros. `blocks` are weights to use in place of random ones.
    """
    named = sizes if isinstance(sizes, Mapping) else dict(zip("MNK", sizes, strict=True))
    sampler = _Sampler(op, named, attributes, np.random.default_rng(seed), extreme)
    for tensor in op.inputs:
        if tensor.format:
            *leading, k = sampler.shape(tensor, tensor.slot)
            rows = blocks or random_blocks(tensor.format, math.prod(leading), k, sampler.rng)
            sampler.arrays[tensor.name] = with_leading_axes(rows, tuple(leading))
        else:
            sampler.add(tensor)
    if op.kind == "attention":
        sampler.arrays |= sample_tables(op, named, sampler.rng)
    for y in op.outputs if op.is_scatter else ():
        sampler.add_destination(y)
    for single in single_outputs(op):
        if single.output.grid_slots and not single.is_dynamic:
            sampler.fit_output_grid(single)
    return sampler.arrays


def sample_shape(op: Op, tensor: Tensor, slot: Slot, sizes: AxisSizes, attributes: Attributes) -> tuple[int, ...]:
    """Of the tensor's own slot, or one of its grid."""
    own, role = {op.output_axis or "": attributes.k, **sizes}, roles(op)
    if op.kind == "convolution" and tensor is op.w and (slot == tensor.slot or op.decodes_first(tensor)):
        own[(role.n or "") if op.transposed else role.summed[0]] //= attributes.groups
    if tensor is not op.x:
        for place, axis in enumerate(role.spatial):
            taps = sizes[role.taps[place]] if role.taps else attributes.window[place]
            own[axis] = slide(op, attributes, place, sizes[axis], taps)[1]
    if slot.role != "data":
        own |= {axis: -(-own[axis] // length) for axis, length in tensor.blocks.items()}
    rest = sizes.get(tensor.name if tensor.name not in tensor.layout else REST, sizes.get(REST, ()))
    return tuple(size for axis in slot.layout for size in (rest if axis == REST else [own[axis]]))


class _Sampler:
    def __init__(
        self, op: Op, sizes: AxisSizes, attributes: Attributes, rng: np.random.Generator, extreme: bool
    ) -> None:
        self.op, self.sizes, self.attributes, self.rng, self.extreme = op, sizes, attributes, rng, extreme
        summed = (*roles(op).summed, *roles(op).taps) if op.is_gemm else ()
        self.k = math.prod(sizes[axis] for axis in summed) // attributes.groups
        self.arrays: dict[str, Any] = {}

    def shape(self, tensor: Tensor, slot: Slot) -> tuple[int, ...]:
        return sample_shape(self.op, tensor, slot, self.sizes, self.attributes)

    def add(self, tensor: Tensor) -> None:
        shape, spread, limited = self.shape(tensor, tensor.slot), 1.0, self.narrowed(tensor)
        rows = math.prod(shape[:-1])
        # Odd, so that a kernel which is off by a whole number of tiles does not land on an equal row.
        drawn = (min(rows, max(_DRAWN_ELEMENTS // max(shape[-1], 1), 64) | 1), shape[-1]) if len(shape) > 1 else shape
        data: np.ndarray
        if tensor.indexes:
            extent = self.sizes[tensor.indexes]
            data = self.rng.integers(-extent * self.op.wraps_indices, extent, drawn)
        elif tensor.dtype == BOOL:
            data = self.rng.random(drawn) < 0.7
        elif tensor.dtype.is_integer and tensor.dtype.size > 2 and not (tensor.grid or self.extreme):
            data = self.rng.integers(-_WIDE_VALUES, _WIDE_VALUES, drawn)
        else:
            data, spread = self.codes(limited, drawn) if tensor.dtype.is_integer else self.floats(tensor.dtype, drawn)
        if len(shape) > 1 and len(data) < rows:
            data = data.take(np.arange(rows) % len(data), axis=0)
        self.arrays[tensor.name] = np.asarray(data, tensor.dtype.numpy).reshape(shape)
        if slot := tensor.zero_point:
            self.arrays[slot.name] = self.zero_points(limited, self.shape(tensor, slot))
        if slot := tensor.scale:
            # Real values are near 1, and so are sums.
            size = 1 / math.sqrt(max(self.k, 1)) if tensor is self.op.w or tensor in self.op.weights else 1
            self.arrays[slot.name] = self.scales(size / spread, self.shape(tensor, slot))

    def add_destination(self, y: Tensor) -> None:
        if not y.format:
            self.add(replace(y, encoding=None))
            return
        *leading, k = self.shape(y, y.slot)
        rows = random_blocks(y.format, math.prod(leading), k + -k % y.format.weights, self.rng)
        self.arrays[y.name] = with_leading_axes(rows, tuple(leading))

    def narrowed(self, tensor: Tensor) -> Tensor:
        """With a range at which a sum of products fits in 64 bits."""
        op, limits = self.op, tensor.grid or tensor.dtype
        if not (op.is_gemm and op.sum_type == I64 and tensor in (op.x, op.w) and tensor.dtype.size > 2):
            return tensor
        low = max(limits.low, min(-_WIDE_OPERANDS, limits.high - 1))
        return replace(tensor, encoding=Grid(low, min(limits.high, low + 2 * _WIDE_OPERANDS)))

    def codes(self, tensor: Tensor, shape: tuple[int, ...]) -> tuple[np.ndarray, float]:
        """Integer codes, and their typical distance from the middle."""
        low, high = _limits(tensor)
        if tensor.grid and tensor.grid.accumulator:
            high = int(4000 * math.sqrt(self.k + 1))
            low = -high
        if not self.extreme:
            return np.asarray(self.rng.integers(low, high, shape, tensor.dtype.numpy, endpoint=True)), (high - low) / 4
        codes = np.where(self.rng.random(shape) < 0.5, low, high).astype(tensor.dtype.numpy)
        if codes.ndim == 2:
            codes[:1], codes[1:2] = high, low
        return codes, (high - low) / 2

    def floats(self, dtype: DType, shape: tuple[int, ...]) -> tuple[np.ndarray, float]:
        spread = 64.0 if dtype.is_fp8 else 1.0
        values = np.asarray(self.rng.standard_normal(shape, np.float32) * np.float32(spread))
        if self.extreme and values.ndim == 2:
            values[self.rng.random(shape) < 0.01] *= 50
            values[1::3, :256] = 0
        return np.asarray(np.clip(values, dtype.low, dtype.high)).astype(dtype.numpy), spread

    def zero_points(self, tensor: Tensor, shape: tuple[int, ...], at_ends: bool = True) -> np.ndarray:
        low, high = _limits(tensor)
        if self.extreme and at_ends:
            return np.where(self.rng.random(shape) < 0.5, low, high).astype(tensor.dtype.numpy)
        share = self.rng.uniform(0.45, 0.55, shape)
        return np.asarray(np.rint(low + share * (high - low))).astype(tensor.dtype.numpy)

    def scales(self, typical: float, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(typical * self.rng.uniform(0.7, 1.4, shape), np.float32)

    def fit_output_grid(self, op: Op) -> None:
        """Sets the grid of one output from a corner of the real result, so that a few elements saturate."""
        output = op.output
        assert output.grid is not None
        op = replace(op, fusions=(substituted(op.fusion, {output.name: Number(0.0)}),)) if op.is_scatter else op
        unrounded = unscattered(op, Tensor(output.name, I64 if op.is_integer else F32, update_layout(op, output)))
        case = ReferenceCase(unrounded, self.arrays, self.attributes)
        corner = case.cut({axis: np.arange(_PROBE) for axis, size in case.free_axes.items() if size > _PROBE})
        values = np.abs(run_reference(unrounded, corner.arrays, self.attributes)[output.name].astype(np.float64))
        values = values[np.isfinite(values) & (values > 0)]
        peak = float(np.quantile(values, 0.98)) if values.size else 1.0
        shape = self.shape(output, output.grid_slots[0])
        scales = self.scales(peak * 2 / (output.grid.high - output.grid.low), shape)
        if output.scale:
            self.arrays[output.scale.name] = scales
        for place, slot in enumerate(output.fixed_point):
            pairs = [fixed_point(min(1 / float(scale), 2.0 ** (SHIFTS[-1] - 1))) for scale in scales.flat]
            self.arrays[slot.name] = np.array([pair[place] for pair in pairs], np.int32).reshape(shape)
        if zero_point := output.zero_point:
            self.arrays[zero_point.name] = self.zero_points(output, shape, at_ends=False).astype(zero_point.dtype.numpy)


def _limits(tensor: Tensor) -> tuple[int, int]:
    limits = tensor.grid or tensor.dtype
    return int(limits.low), int(limits.high)
