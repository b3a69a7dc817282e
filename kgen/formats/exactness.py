"""Whether float32 holds the products of a format's factors, so that a decoder need not work in float64."""

import math
from typing import NamedTuple

from kgen.formats.form import Term
from kgen.spec.dtypes import F32


class _Range(NamedTuple):
    """Numbers that are an odd multiple, up to `odd`, of a power of two that is at least `step`."""

    odd: int
    step: float
    largest: float


_FLOAT32 = _Range(2**24 - 1, 2.0**-149, F32.high)
_RECIPROCAL = _Range(2**53 - 1, 2.0**-181, 2.0**149)  # as float64 holds it
_FLOAT_RANGES = {
    "f32": _FLOAT32,
    "f16": _Range(2**11 - 1, 2.0**-24, 65504),
    "bf16": _Range(2**8 - 1, 2.0**-133, 255 * 2.0**120),
    "e4m3": _Range(15, 2.0**-9, 448),
    "e5m2": _Range(7, 2.0**-16, 57344),
    "ue4m3": _Range(15, 2.0**-9, 480),
    "ue8m0": _Range(1, 2.0**-128, 2.0**127),  # halved, as kernels read it
}


def _range_of(values: tuple[float, ...]) -> _Range:
    ratios = [abs(value).as_integer_ratio() for value in values if value] or [(1, 1)]
    return _Range(
        max(top // (top & -top) for top, _ in ratios),
        min((top & -top) / bottom for top, bottom in ratios),
        max(map(abs, values), default=0.0),
    )


def _ranges(term: Term) -> list[_Range]:
    """Of its constant, and then of each factor."""
    ranges = [_range_of((term.constant_for_halves,))]
    for factor in term.factors:
        if factor.float_type:
            ranges.append(_RECIPROCAL if factor.divides else _FLOAT_RANGES[factor.float_type])
        else:
            ranges.append(_range_of(factor.table) if factor.table else _Range(factor.largest, 1.0, factor.largest))
    return ranges


def odd_part(term: Term, levels: tuple[float, ...] = (1.0,)) -> int:
    """A bound on the odd integer that the product of the term and any of `levels` is a power of two times."""
    return math.prod(each.odd for each in (*_ranges(term), _range_of(levels)))


def is_exact_in_float32(term: Term, levels: tuple[float, ...] = (1.0,)) -> bool:
    """Whether every partial product is, from the constant on, and then the product with any of `levels`."""
    ranges = [*_ranges(term), _range_of(levels)]
    products = (_Range(*map(math.prod, zip(*ranges[: end + 1], strict=True))) for end in range(len(ranges)))
    return all(r.odd <= _FLOAT32.odd and r.step >= _FLOAT32.step and r.largest <= _FLOAT32.largest for r in products)
