"""The terms of an integer matmul that depend on constants alone, folded once.

With zx and zw for the zero points, in wrapping 32-bit arithmetic:

    sum = dot(x, w) + offset[n] - zx[m] * column_sums[n] - zw[n] * row_sum(x)[m]

`offset` takes in the zx term when zx is one constant, and the integer bias when that is constant and cannot wrap.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kgen.errors import TensorError
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op

_I32_MAX = 2**31 - 1
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Folding:
    """Which terms are left for the kernel. The default is what a prepared layer usually has."""

    x_zero_point: bool = False  # subtract zx * column_sums
    row_sums: bool = False  # subtract zw * row_sum(x)
    wide_bias: bool = False  # add the integer bias in more than 32 bits


@dataclass(frozen=True)
class Offsets:
    left: Folding
    offset: np.ndarray  # i32 [N]
    column_sums: np.ndarray  # i32 [N]: sum(w - zw)
    w_zero_point: np.ndarray  # i32 [N], with w_shift added


def usual_folding(op: Op) -> Folding:
    """What is left when everything that does not vary along M is given to `prepare`."""
    zero_point = op.x.zero_point
    return Folding(x_zero_point=bool(zero_point and zero_point.layout), row_sums=op.w.zero_point is not None)


def fold_offsets(op: Op, constants: Mapping[str, np.ndarray], x_shift: int = 0, w_shift: int = 0) -> Offsets:
    """Folds for a kernel that multiplies x + x_shift by w + w_shift, as one must that has only u8 by i8 products.

    The zx that such a kernel subtracts, if that is left to it, is the caller's own: the shift is in `offset`.
    """
    w = constants[op.w.name]
    rows, depth = w.shape
    zw = np.zeros(rows, np.int64)
    if op.w.zero_point:
        zw += constants[op.w.zero_point.name]
    column_sums = w.sum(axis=1, dtype=np.int64) - depth * zw

    slot = op.x.zero_point
    zx_is_left = slot is not None and (bool(slot.layout) or slot.name not in constants)
    zx = int(constants[slot.name]) if slot and not zx_is_left else 0
    low, high = int(op.x.dtype.low), int(op.x.dtype.high)
    reach = high - low if zx_is_left else max(high - zx, zx - low)
    offset = -(zx + x_shift) * column_sums

    bias_tensor = epilogue(op).bias
    bias = constants.get(bias_tensor.name) if bias_tensor else None
    headroom = _I32_MAX - (np.abs(bias.astype(np.int64)) if bias is not None else 0)
    bound = np.full(rows, reach * 255 * depth)
    if (bound > headroom).any():
        bound = reach * _absolute_sums(w, zw)
    if (bound > _I32_MAX).any():
        raise TensorError(
            f"{op.w.name}: with K = {depth}, the sum for row {int(bound.argmax())} can reach {int(bound.max())}, "
            "past the 32-bit accumulator. Split K over several calls"
        )
    bias_folds = bias is not None and bool((bound <= headroom).all())
    if bias_folds:
        offset = offset + bias
    zw += w_shift
    left = Folding(zx_is_left, bool(op.w.zero_point or w_shift), bias_tensor is not None and not bias_folds)
    return Offsets(left, offset.astype(np.int32), column_sums.astype(np.int32), zw.astype(np.int32))


def _absolute_sums(w: np.ndarray, zw: np.ndarray) -> np.ndarray:
    sums = np.empty(len(w), np.int64)
    for start in range(0, len(w), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        sums[rows] = np.abs(w[rows].astype(np.int16) - zw[rows, None].astype(np.int16)).sum(axis=1, dtype=np.int64)
    return sums
