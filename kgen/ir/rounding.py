"""Rounding, written in a program's primitives."""

import math

from kgen.ir.op import SHIFTS, Rounding
from kgen.ir.program import ROUNDER, Value
from kgen.spec.dtypes import I32

_WHOLE = 2.0**23  # every float of this size is a whole number


def round_small(value: Value, rounding: Rounding) -> Value:
    """For a value under 2^22 in size."""
    return _from_nearest(value, value + ROUNDER - ROUNDER, rounding)


def round_any(value: Value, rounding: Rounding) -> Value:
    size = abs(value) + _WHOLE - _WHOLE
    return _from_nearest(value, abs(value).if_less(_WHOLE, value.if_less(0, 0 - size, size), value), rounding)


def _from_nearest(value: Value, nearest: Value, rounding: Rounding) -> Value:
    floor = value.if_less(nearest, nearest - 1, nearest)
    ceil = nearest.if_less(value, nearest + 1, nearest)
    away, toward_zero = value.if_less(0, floor, ceil), value.if_less(0, ceil, floor)
    miss = abs(value - nearest)
    return {
        "half_even": nearest,
        "half_away": miss.if_less(0.5, nearest, away),
        "half_toward_zero": miss.if_less(0.5, nearest, toward_zero),
        "floor": floor,
        "ceil": ceil,
        "away": away,
        "toward_zero": toward_zero,
    }[rounding]


def rescale(value: Value, multiplier: Value, shift: Value, times: str) -> Value:
    """value * multiplier * 2^(shift - 31) in integers, with "single" or "double" rounding as TFLite has them."""
    apply = value.builder.apply
    value = value.at_least(I32.low).at_most(I32.high)
    if times == "single":
        return apply("shift_right", value * multiplier + apply("shift_left", 1, 30 - shift), 31 - shift)
    value = apply("shift_left", value, shift.at_least(0)).at_least(I32.low).at_most(I32.high)
    high, right = apply("shift_right", value * multiplier + 2**30, 31), (0 - shift).at_least(0)
    size = apply("shift_right", abs(high) + apply("shift_right", apply("shift_left", 1, right), 1), right)
    return high.if_less(0, 0 - size, size)


def fixed_point(ratio: float) -> tuple[int, int]:
    """The multiplier and the shift that stand for a ratio of scales, such as x_scale * w_scale / y_scale."""
    fraction, shift = math.frexp(ratio)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, shift = 2**30, shift + 1
    return (multiplier, shift) if shift >= SHIFTS[0] else (0, 0)
