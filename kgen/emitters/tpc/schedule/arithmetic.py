"""Chooses the float32 arithmetic that turns a level into a weight with a single rounding.

The card has no doubles, and its multiply-add may or may not round twice. So the plain forms are taken only where
every product but the last is provably exact; any other format carries its rounding errors in a second float.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from kgen.formats.form import Factor, NormalForm, Term

_EXACT = 1 << 24
_PRECISION = {"f32": 24, "f16": 11, "bf16": 8, "e4m3": 4, "ue4m3": 4, "ue8m0": 1}
_FINEST_CENTRE = 16  # a centre is a whole number of sixteenths


@dataclass(frozen=True)
class TpcArithmetic:
    """weight = scale * (level + sum(centres)) + sum(offsets)."""

    scale: Term
    centres: tuple[Term, ...]  # small enough that adding them to a level is exact
    offsets: tuple[Term, ...]
    compensated: bool

    @property
    def terms(self) -> tuple[str, ...]:
        """The vectors that a group of weights shares."""
        products = ("scale", "offset") if self.offsets else ("scale",)
        errors = tuple(f"{name}_error" for name in products) if self.compensated else ()
        return (*products, *errors, *(("centre",) if self.centres else ()))

    def __str__(self) -> str:
        level = "(level + centre)" if self.centres else "level"
        how = "in pairs of floats" if self.compensated else "exact until its one rounding"
        return f"scale * {level}{' + offset' if self.offsets else ''}, {how}"


@lru_cache(maxsize=512)
def arithmetic(form: NormalForm) -> TpcArithmetic:
    as_centres = {term: _as_centre(form, term) for term in form.offsets}
    centres = tuple(centre for term in form.offsets if (centre := as_centres[term]))
    offsets = tuple(term for term in form.offsets if not as_centres[term])
    level = _odd_part(form.levels)
    if centres:
        reach = max(map(abs, form.levels)) + sum(map(_reach, centres))
        level = int(reach * max(float(centre.constant).as_integer_ratio()[1] for centre in centres))
    exact = [_mantissa(form.scale) * (level if offsets else 1), *map(_mantissa, offsets)]
    return TpcArithmetic(form.scale, centres, offsets, len(offsets) > 1 or max(exact) > _EXACT)


def _as_centre(form: NormalForm, offset: Term) -> Term | None:
    """offset / scale, if that is a small multiple of at most one integer factor."""
    rest = list(offset.factors)
    for factor in form.scale.factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    centre = Term(offset.constant / form.scale.constant, tuple(rest))
    if form.kind == "float_table" or len(rest) > 1 or not all(factor.is_integer for factor in rest):
        return None
    is_small = max(_reach(centre), *map(abs, form.levels)) <= 1 << 16
    return centre if is_small and float(centre.constant * _FINEST_CENTRE).is_integer() else None


def _largest(factor: Factor) -> int:
    return max(abs(factor.low), abs(factor.low + (1 << factor.bits) - 1))


def _reach(centre: Term) -> float:
    return abs(centre.constant) * math.prod(map(_largest, centre.factors))


def _odd_part(values: Iterable[float]) -> int:
    """The largest odd integer that any of the values is a power of two times."""
    numerators = (abs(float(value).as_integer_ratio()[0]) for value in values if value)
    return max((numerator // (numerator & -numerator) for numerator in numerators), default=1)


def _mantissa(term: Term) -> int:
    """A bound on the odd part of the term's values."""
    bound = _odd_part([term.constant])
    for factor in term.factors:
        if factor.float_type:
            bound *= (1 << _PRECISION[factor.float_type]) - 1
        else:
            bound *= _odd_part(factor.table) if factor.table else _largest(factor)
    return bound
