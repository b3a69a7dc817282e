"""A format as the quantizer sees it: knobs that multiply into a scale and offsets, and a way to pick codes."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kgen.formats.form import Term
from kgen.formats.inverse import fields_of
from kgen.formats.normal import reduction
from kgen.runtime.quantizer.coder import Coder, Freedom
from kgen.runtime.quantizer.knobs import Knob
from kgen.runtime.quantizer.scalar import ScalarCoder
from kgen.runtime.quantizer.vector import VectorCoder, is_uniform
from kgen.spec.format import Format


@dataclass(frozen=True)
class KnobProduct:
    constant: float
    knobs: tuple[Knob, ...]  # from the widest span to the narrowest


@dataclass(frozen=True, eq=False)
class FormatModel:
    fmt: Format
    coder: Coder
    knobs: tuple[Knob, ...]  # those of the scale come last
    scale: KnobProduct
    offsets: tuple[KnobProduct, ...]  # the narrowest first, since it can take most of the work
    freedom: Freedom
    safe_size: float  # weights up to this size overflow no factor
    largest_size: float  # no stored weight is larger


def reach(knobs: tuple[Knob, ...], constant: float = 1.0) -> tuple[float, float]:
    """The least and greatest product."""
    ends = [constant]
    for knob in knobs:
        ends = [end * limit for end in (min(ends), max(ends)) for limit in (knob.low, knob.high)]
    return min(ends), max(ends)


def span_of(knobs: tuple[Knob, ...]) -> int:
    """How many weights share all of these knobs; 0 for a whole row."""
    return math.gcd(*(knob.factor.span for knob in knobs))


@lru_cache(maxsize=128)
def model_of(fmt: Format) -> FormatModel:
    plan = reduction(fmt)
    form, knobs = plan.form, {}
    for factor in reversed(form.factors):
        step = plan.factors[factor.name]
        per_tensor = not factor.span and any(fmt.part_of(field).per_tensor for field in fields_of(step))
        knobs[factor] = Knob(factor, step, per_tensor)

    def product(term: Term) -> KnobProduct:
        return KnobProduct(
            term.constant, tuple(sorted((knobs[f] for f in term.factors), key=lambda k: not k.per_tensor))
        )

    scale = product(form.scale)
    offsets = [product(term) for term in form.offsets if term.factors != form.scale.factors]
    offsets.sort(key=lambda offset: span_of(offset.knobs) or math.inf)
    # An offset that is a fixed multiple of the scale only moves the levels.
    shift = sum(term.constant for term in form.offsets if term.factors == form.scale.factors) / form.scale.constant
    free = list(offsets)
    for offset in list(offsets):
        # A zero point with little travel cannot follow a free fit. Scales are fitted as if it stood in its middle.
        if (middle := _short_zero_point(scale, offset, np.ptp(form.levels) / 2)) is not None:
            shift += middle
            offsets.append(KnobProduct(-middle * scale.constant, scale.knobs))
            free.remove(offset)
    levels = np.append(form.levels, np.nan) + shift
    coder: Coder = ScalarCoder(plan.codes, levels) if is_uniform(plan.codes) else VectorCoder(fmt, plan.codes, levels)
    freedom = _freedom(scale, free, coder.mean_level)
    sizes = [_largest(scale) * float(np.nanmax(np.abs(levels))), *map(_largest, offsets)]
    safe_size = min((size for size in sizes if size), default=1.0) / 4
    return FormatModel(fmt, coder, tuple(knobs.values()), scale, tuple(offsets), freedom, safe_size, sum(sizes))


def _short_zero_point(scale: KnobProduct, offset: KnobProduct, travel: float) -> float | None:
    """The middle value of z, if the offset is scale * z, and z has no float in it and a range below `travel`."""
    own, constant = tuple(knob for knob in offset.knobs if knob not in scale.knobs), offset.constant / scale.constant
    if not set(scale.knobs) <= set(offset.knobs) or any(knob.factor.float_type for knob in own):
        return None
    middle = constant * math.prod(knob.ladder[len(knob.ladder) // 2] for knob in own)
    return middle if np.ptp(reach(own, constant)) < travel else None


def _largest(product: KnobProduct) -> float:
    return abs(product.constant) * math.prod(knob.largest for knob in product.knobs)


def _has_either_sign(knobs: tuple[Knob, ...]) -> bool:
    """Whether each group can have a sign of its own."""
    return any(
        knob.low < 0 < knob.high and knob.factor.span == span_of(knobs) and not knob.per_tensor for knob in knobs
    )


def _freedom(scale: KnobProduct, offsets: list[KnobProduct], mean_level: float) -> Freedom:
    sign = 1 if reach(scale.knobs, scale.constant)[1] > 0 else -1
    for offset in offsets:
        if own := tuple(knob for knob in offset.knobs if knob not in scale.knobs):
            is_tied = len(own) < len(offset.knobs)
            low, high = reach(own, offset.constant * (sign * scale.constant if is_tied else 1))
            useful = 1 if sign * mean_level < 0 else -1  # the side that brings the levels around zero
            offset_sign = 0 if _has_either_sign(own) else useful if low < 0 < high else 1 if high > 0 else -1
            return Freedom(sign, True, offset_sign, is_tied and not own[-1].is_fine)
    return Freedom(0 if _has_either_sign(scale.knobs) else sign)
