"""Chooses the float32 arithmetic that turns a level into a weight with a single rounding.

The card has no doubles, and its multiply-add may or may not round twice. So the plain forms are taken only where
every product but the last is provably exact; any other format carries its rounding errors in a second float.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from kgen.formats.exactness import odd_part
from kgen.formats.form import NormalForm, Term

_EXACT = 1 << 24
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
    scaled = odd_part(form.scale, form.levels)
    if centres:
        reach = max(map(abs, form.levels)) + sum(map(_reach, centres))
        steps = max(float(centre.constant).as_integer_ratio()[1] for centre in centres)
        scaled = odd_part(form.scale) * int(reach * steps)
    exact = [scaled if offsets else odd_part(form.scale), *map(odd_part, offsets)]
    return TpcArithmetic(form.scale, centres, offsets, len(offsets) > 1 or max(exact) > _EXACT)


def _as_centre(form: NormalForm, offset: Term) -> Term | None:
    """offset / scale, if that is a small multiple of at most one integer factor."""
    if form.kind == "float_table" or not (centre := offset.over(form.scale)):
        return None
    if len(centre.factors) > 1 or not all(factor.is_integer for factor in centre.factors):
        return None
    is_small = max(_reach(centre), *map(abs, form.levels)) <= 1 << 16
    return centre if is_small and float(centre.constant * _FINEST_CENTRE).is_integer() else None


def _reach(centre: Term) -> float:
    return abs(centre.constant) * math.prod(factor.largest for factor in centre.factors)
