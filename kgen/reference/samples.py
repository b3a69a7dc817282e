"""Inputs for tests, tuning and benchmarks, scaled so that the outputs spread over their grid."""

import math
from dataclasses import replace

import numpy as np

from kgen.formats.definition import random_blocks
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op, Tensor
from kgen.reference.ops import MatrixCase, run_reference
from kgen.spec.dtypes import F32, DType
from kgen.spec.format import Blocks

_DRAWN_ELEMENTS = 1 << 21  # a larger array repeats its rows
_PROBE = slice(0, 48)


def sample_inputs(
    op: Op, shape: tuple[int, int, int], seed: int = 0, extreme: bool = False, blocks: Blocks | None = None
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The arrays of an op's input slots, and its weights' blocks if they are in a format. `shape` is (M, N, K).

    With `extreme`, codes and zero points lie at the ends of their ranges, and floats have outliers and runs of zeros.
    `blocks` are weights to use in place of random ones.
    """
    op = matrix_form(op) or op
    sampler = Sampler(op, dict(zip("MNK", shape, strict=True)), np.random.default_rng(seed), extreme)
    sampler.blocks = blocks or {}
    for tensor in op.inputs:
        sampler.add(tensor)
    if op.output.scale and not op.is_dynamic:
        sampler.fit_output_grid()
    return sampler.arrays, sampler.blocks


def _drawn_rows(rows: int, columns: int) -> int:
    """Odd, so that a kernel which is off by a whole number of tiles does not land on an equal row."""
    return min(rows, max(_DRAWN_ELEMENTS // max(columns, 1), 64) | 1)


def _repeated(array: np.ndarray, rows: int) -> np.ndarray:
    return array if len(array) == rows else array.take(np.arange(rows) % len(array), axis=0)


class Sampler:
    def __init__(self, op: Op, sizes: dict[str, int], rng: np.random.Generator, extreme: bool) -> None:
        self.op, self.sizes, self.rng, self.extreme = op, sizes, rng, extreme
        self.arrays: dict[str, np.ndarray] = {}
        self.blocks: dict[str, np.ndarray] = {}

    def shape(self, layout: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in layout)

    def add(self, tensor: Tensor) -> None:
        shape = self.shape(tensor.layout)
        if tensor.format:
            self.blocks = self.blocks or random_blocks(tensor.format, shape[0], shape[1], self.rng)
            return
        drawn = (_drawn_rows(*shape), shape[1]) if len(shape) == 2 else shape
        data, spread = self.codes(tensor, drawn) if tensor.dtype.is_integer else self.floats(tensor.dtype, drawn)
        self.arrays[tensor.name] = _repeated(data, shape[0]) if len(shape) == 2 else data
        if slot := tensor.zero_point:
            self.arrays[slot.name] = self.zero_points(tensor, self.shape(slot.layout))
        if slot := tensor.scale:
            # Real values are near 1, and so are sums.
            size = 1 / math.sqrt(max(self.sizes["K"], 1)) if tensor.layout == ("N", "K") else 1
            self.arrays[slot.name] = self.scales(size / spread, self.shape(slot.layout))

    def codes(self, tensor: Tensor, shape: tuple[int, ...]) -> tuple[np.ndarray, float]:
        """Integer codes, and their typical distance from the middle."""
        low, high = _limits(tensor)
        if tensor.grid and tensor.grid.accumulator:
            high = int(4000 * math.sqrt(self.sizes["K"] + 1))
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

    def fit_output_grid(self) -> None:
        """Sets the output's grid from a corner of the real result, so that a few elements saturate."""
        output = self.op.output
        assert output.scale is not None and output.grid is not None
        unrounded = replace(self.op, outputs=(replace(output, dtype=F32, encoding=None),))
        corner = MatrixCase(unrounded, self.arrays, self.blocks).cut(_PROBE, _PROBE)
        values = np.abs(run_reference(unrounded, corner.arrays, corner.blocks)[output.name])
        values = values[np.isfinite(values) & (values > 0)]
        peak = float(np.quantile(values, 0.98)) if values.size else 1.0
        half_range = (output.grid.high - output.grid.low) / 2
        self.arrays[output.scale.name] = self.scales(peak / half_range, self.shape(output.scale.layout))
        if slot := output.zero_point:
            self.arrays[slot.name] = self.zero_points(output, self.shape(slot.layout), at_ends=False)


def _limits(tensor: Tensor) -> tuple[int, int]:
    limits = tensor.grid or tensor.dtype
    return int(limits.low), int(limits.high)
