"""The quick quantizer of any format: one pass, with no search, which kernels run when an output is in a format.

Each factor is set from the least and the greatest value of its span, the widest factors first, so that the narrower
ones can reach what is left. Each code is then the nearest level. All arithmetic is in programs, so the reference and
every target write the same bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from statistics import NormalDist

import numpy as np

from kgen.formats.form import Factor, Term
from kgen.formats.inverse import fields_of, reachable
from kgen.formats.normal import factor_values, reduction
from kgen.formats.recipe import Remap, sources
from kgen.formats.recipe import Step as RecipeStep
from kgen.ir.program import ROUNDER, Builder, Program, Step, Value
from kgen.spec.format import Format
from kgen.spec.format_bits import unsigned

# What a factor's program may load of its span, besides the earlier factors. The two sums are taken in order.
STATISTICS = ("@low", "@high", "@count", "@sizes", "@squares")
QUIET_NANS = {"f32": 0x7FC00000, "f16": 0x7E00, "bf16": 0x7FC0}  # of the floats that have too many values to list

_MANY_LEVELS = 64  # with this many, one more level on one side is not worth a sign
_FEW_LEVELS = 4  # with this few, the largest value makes a poor scale
_SIZES = 63  # that are told apart, to choose the weight whose sign must change
_UE4M3_PATTERNS = 0x7F  # the rest are NaN or negative to other readers


@dataclass(frozen=True, eq=False)
class Ladder:
    """The numbers that can be stored, rising. A number takes the place that counts the thresholds below it."""

    values: np.ndarray
    stored: np.ndarray
    thresholds: np.ndarray
    for_nan: int  # what is stored for NaN: something that is not finite, or else what is nearest to 0

    @property
    def is_even(self) -> bool:
        """Whether they are whole numbers with no gap. A program then rounds to one of them itself."""
        return bool((np.diff(self.values) == 1).all() and self.values[0] % 1 == 0)

    @property
    def zero_place(self) -> int:
        return int(np.abs(self.values).argmin())


@dataclass(frozen=True, eq=False)
class FactorRule:
    factor: Factor
    wanted: Program
    ladder: Ladder | None  # None for one of QUIET_NANS, which takes the nearest float, and NaN if that is not finite
    is_of_tensor: bool = False  # then the ends that it loads are those of the whole tensor: its peak, and minus that


@dataclass(frozen=True, eq=False)
class QuickQuantizer:
    """`level` loads "@x", and the results of the two programs before it as "@offset" and "@inverse"."""

    rules: tuple[FactorRule, ...]  # in the order in which they run
    offset: Program
    inverse: Program  # of a group's scale; 0 if that is 0
    level: Program
    levels: Ladder
    size: (
        Program | None
    )  # for a codebook, a whole number that grows with the size of `level`, which it loads as "@level"


@lru_cache(maxsize=512)
def quick_quantizer(fmt: Format, knows_peak: bool = False) -> QuickQuantizer:
    """Unless it knows the largest size in the whole tensor, a factor that the tensor shares is 1."""
    return _QuickPlanner(fmt, knows_peak).plan()


def _ladder(values: np.ndarray, stored: np.ndarray, rounds_outward: bool = False) -> Ladder:
    is_finite = np.isfinite(values)
    rungs, first = np.unique(values[is_finite].astype(np.float32) + 0, return_index=True)
    below, above, kept = rungs[:-1], rungs[1:], stored[is_finite][first]
    thresholds = below / 2 + above / 2
    if rounds_outward:
        thresholds = np.where(above <= 0, np.nextafter(above, np.float32(-np.inf)), np.maximum(below, 0))
    return Ladder(rungs, kept, thresholds, int([*stored[~is_finite], kept[np.abs(rungs).argmin()]][0]))


def _factor_ladder(factor: Factor, step: RecipeStep, rounds_outward: bool = False) -> Ladder | None:
    if factor.float_type in QUIET_NANS:
        return None
    stored = reachable(step).astype(unsigned(factor.bits))
    stored = stored[stored < _UE4M3_PATTERNS] if factor.float_type == "ue4m3" else stored
    return _ladder(factor_values(factor, stored), stored, rounds_outward)


def _has_codebook(step: RecipeStep) -> bool:
    """Whether some weights are picked together, from rows that lack some combinations."""
    if isinstance(step, Remap) and step.width > 1 and len(step.table) < step.width * len(set(step.table)) ** step.width:
        return True
    return any(map(_has_codebook, sources(step)))


def _best_top(levels: np.ndarray) -> float:
    """Where the largest level serves a normal distribution best, in standard deviations."""
    values = np.array([NormalDist().inv_cdf((place + 0.5) / 256) for place in range(256)])
    unit, tops = levels / np.abs(levels).max(), np.arange(8, 64) / 16
    return float(min(tops, key=lambda top: (np.abs(values[:, None] - unit * top).min(axis=1) ** 2).sum()))


def _quotient(a: Value, b: Value | float) -> Value:
    """0 if b is 0."""
    if isinstance(b, Value):
        return a.builder.value(0).if_less(abs(b), a / b, b.if_nan(b, 0))
    return a if b == 1 else a / b if b else a * 0


def _rounded(value: Value, ladder: Ladder | None, outward: bool = False) -> Value:
    if ladder is None or not ladder.is_even:
        return value
    value = value.at_least(float(ladder.values[0])).at_most(float(ladder.values[-1]))
    nearest = value + ROUNDER - ROUNDER
    return abs(nearest).if_less(abs(value), nearest + value.if_less(0, -1, 1), nearest) if outward else nearest


class _QuickPlanner:
    def __init__(self, fmt: Format, knows_peak: bool) -> None:
        self.normal = normal = reduction(fmt)
        self.form, self.builder = normal.form, Builder()
        self.low, self.high, self.count, self.sizes, self.squares = map(self.load, STATISTICS)
        self.ladders = {f: _factor_ladder(f, normal.factors[f.name]) for f in self.form.factors}
        codes = reachable(normal.codes)
        self.levels = _ladder(np.append(self.form.levels, np.nan)[codes], codes)

        self.known: dict[Factor, Value | float] = {}
        self.of_tensor = [
            f
            for f in self.form.factors
            if any(fmt.part_of(own).per_tensor for own in fields_of(normal.factors[f.name]))
        ]
        for factor in () if knows_peak else self.of_tensor:
            self.fix(factor, 1)
        self.offset = self.fitted_offset()
        steering = {*self.form.scale.factors, *(self.offset.factors if self.offset else ())}
        shift = 0.0
        for term in (term for term in self.form.offsets if term != self.offset):
            own = term.over(self.form.scale)
            for factor in set(term.factors) - steering - set(self.known):
                middle = -float(self.levels.values.mean()) / own.constant if own and len(own.factors) == 1 else 0
                self.fix(factor, middle)
            if own and isinstance(product := self.product(own.constant, own.factors), float):
                shift += product
        self.moved = self.levels.values.astype(float) + shift  # in units of the scale
        self.has_free_sign = self.has_either_sign(self.form.scale.factors) and not self.offset
        self.sign = 1 if self.can_be(self.form.scale, 1) else -1

    def load(self, name: str) -> Value:
        return self.builder.step(Step("load", detail=name))

    def fix(self, factor: Factor, wanted: float) -> None:
        ladder = self.ladders[factor]
        self.known[factor] = float(
            round(wanted) if ladder is None else min(ladder.values, key=lambda v: abs(v - wanted))
        )

    def ends(self, factor: Factor) -> tuple[float, float]:
        """What a wider factor should aim to leave it. A float with a wide range does best near 1."""
        ladder = self.ladders[factor]
        if isinstance(value := self.known.get(factor), float):
            return value, value
        if ladder is None or factor.float_type == "ue8m0":
            return -1.0 * (ladder is None), 1.0
        return float(ladder.values[0]), float(ladder.values[-1])

    def can_be(self, term: Term, sign: int) -> bool:
        ends = [term.constant]
        for factor in term.factors:
            ends = [end * limit for end in (min(ends), max(ends)) for limit in self.ends(factor)]
        return max(sign * end for end in ends) > 0

    def has_either_sign(self, factors: Sequence[Factor]) -> bool:
        """Whether each group can have a sign of its own."""
        return any(self.ends(f)[0] < 0 < self.ends(f)[1] and f.span == self.form.group for f in factors)

    def fitted_offset(self) -> Term | None:
        """The narrowest that can follow the values. A zero point with little travel, or a wide one, cannot."""
        scale, found = self.form.scale, []
        for term in self.form.offsets:
            own = [f for f in term.factors if f not in scale.factors and f not in self.known]
            if own and scale.factors and (zero := term.over(scale)):
                travel = abs(zero.constant) * math.prod(np.ptp(self.ends(factor)) for factor in own)
                is_short = travel < np.ptp(self.levels.values) / 2 and not any(f.float_type for f in own)
                own = [] if is_short or all(factor.span != self.form.group for factor in own) else own
            found += [(own[-1].span or math.inf, term)] if own else []
        return min(found, key=lambda pair: pair[0])[1] if found else None

    def product(self, constant: float, factors: Sequence[Factor]) -> Value | float:
        values = [self.known[f] if f in self.known else self.load(f.name) for f in factors]
        constant *= math.prod(value for value in values if isinstance(value, float))
        live = [value for value in values if isinstance(value, Value)]
        whole = reduce(Value.__mul__, live) if live else None
        return float(constant) if whole is None else whole if constant == 1 else whole * constant

    def is_set(self, term: Term) -> bool:
        return all(factor in self.known for factor in term.factors)

    def value_of(self, term: Term) -> Value:
        return self.builder.value(self.product(term.constant, term.factors))

    def range(self) -> tuple[Value, Value]:
        """Of the values. It takes in 0, unless the offset is a float that can go anywhere."""
        assert self.offset is not None
        is_free = all(self.ladders[f] is None and f not in self.form.scale.factors for f in self.offset.factors)
        is_free = is_free and len(self.offset.factors) == 1
        return (self.low, self.high) if is_free else (self.low.at_most(0), self.high.at_least(0))

    def covering(self, low: Value, high: Value) -> Value:
        """The least scale whose levels reach both."""
        least, most = sorted(self.moved[[0, -1]] * self.sign)
        if len(self.moved) >= _MANY_LEVELS and least < 0 < most < -least < 1.1 * most:
            least = -most
        elif self.has_free_sign and least != -most:
            peak = abs(low).if_less(abs(high), high, low)
            return _quotient(peak, float(max(self.moved, key=abs)))
        sizes = [end / float(level) for end, level, fits in ((low, least, least < 0), (high, most, most > 0)) if fits]
        size = reduce(Value.at_least, sizes, self.builder.value(0))
        return size if self.sign > 0 else size * -1

    def wanted_scale(self, may_clip: bool) -> Value:
        if self.offset and self.is_set(self.offset):
            return self.covering(self.low - (offset := self.value_of(self.offset)), self.high - offset)
        if self.offset:
            low, high = self.range()
            return _quotient(high - low, float(np.ptp(self.moved)) * self.sign)
        scale = self.covering(self.low, self.high)
        if not (may_clip and (len(self.moved) <= _FEW_LEVELS or _has_codebook(self.normal.codes))):
            return scale
        # Of values that are 0 or of one size, this mean is that size. Of normal ones it is sqrt(pi / 2) deviations.
        size = _quotient(self.squares, self.sizes) * max(_best_top(self.moved) / math.sqrt(math.pi / 2), 1)
        if len(self.moved) == 2 and self.moved[0] == -self.moved[1]:
            size = self.sizes / self.count
        size = _quotient(size, float(np.abs(self.moved).max()))
        return size.if_less(abs(scale), scale.if_less(0, size * -1, size), scale)

    def wanted_offset(self) -> Value:
        """That which puts the lowest level on the least value."""
        scale = self.value_of(self.form.scale) if self.is_set(self.form.scale) else self.wanted_scale(False)
        lowest = float(self.moved[0 if self.sign > 0 else -1])
        return self.range()[0] - scale * lowest if lowest else self.range()[0]

    def share(self, factor: Factor, term: Term, wanted: Value) -> Value:
        """What a factor must be for the term to have this value, if the later ones go as far as they can."""
        later = [f for f in term.factors if f not in self.known and f != factor]
        reaches = [max(ends, key=abs) if ends[0] * ends[1] >= 0 else ends[1] for ends in map(self.ends, later)]
        constant = term.constant * math.prod(reaches)
        share = _quotient(wanted, self.product(constant, [f for f in term.factors if f in self.known]))
        if term.factors.count(factor) == 2:
            return self.builder.apply("sqrt", abs(share))
        if any(self.ends(f)[0] < 0 < self.ends(f)[1] for f in later):
            return abs(share) if self.ends(factor)[1] > 0 else abs(share) * -1
        return share

    def rule(self, factor: Factor) -> FactorRule:
        scale, ladder, offset = self.form.scale, self.ladders[factor], self.offset
        term = scale if factor in scale.factors else offset
        assert term is not None
        is_last = all(f in self.known for f in term.factors if f != factor)
        wanted = self.share(
            factor,
            term,
            self.wanted_scale(is_last and factor not in self.of_tensor) if term is scale else self.wanted_offset(),
        )
        if offset and term is scale and factor in offset.factors and not is_last and not offset.over(scale):
            other = abs(self.share(factor, offset, self.wanted_offset()))
            wanted = abs(wanted).if_less(other, wanted.if_less(0, other * -1, other), wanted)
        outward = term is scale or not is_last
        if ladder and term is scale and is_last and len(self.moved) > 1:  # half a step past the last level is no loss
            top, second = sorted(self.moved, key=abs)[-1], np.diff(self.moved)[[0, -1]].max()
            wanted *= float(abs(top) / (abs(top) + second / 2))
        ladder = ladder and _factor_ladder(factor, self.normal.factors[factor.name], outward and not ladder.is_even)
        wanted = _rounded(wanted, ladder, outward) + (self.low * 0 + self.high * 0 + 0)  # NaN if a value is not finite
        self.known[factor] = self.load(factor.name)
        if factor.divides:
            wanted = self.builder.value(0).if_less(abs(wanted), 1 / wanted, wanted + 1)
        return FactorRule(factor, self.builder.finish(wanted), ladder, factor in self.of_tensor)

    def plan(self) -> QuickQuantizer:
        form, finish, number = self.form, self.builder.finish, self.builder.value
        rules = [FactorRule(f, finish(number(value)), self.ladders[f]) for f, value in self.known.items()]

        def turn(factor: Factor) -> tuple[bool, float, int]:
            """An offset goes before a scale of the same span, which then makes up for its rounding."""
            in_offset = bool(self.offset and factor in self.offset.factors)
            return (
                factor not in self.of_tensor,
                -(factor.span or math.inf),
                2 - in_offset - (in_offset and factor in form.scale.factors),
            )

        rules += [self.rule(factor) for factor in sorted(form.factors, key=turn) if factor not in self.known]
        offset = reduce(Value.__add__, map(self.value_of, form.offsets)) if form.offsets else number(0)
        level = self.load("@x") - self.load("@offset") if form.offsets else self.load("@x")
        level = _rounded(level * self.load("@inverse"), self.levels)
        inverse = _quotient(number(1), self.value_of(form.scale))
        size = abs(self.load("@level")) * (_SIZES / float(np.abs(self.levels.values).max()))
        size = size.if_nan(0, size.at_most(_SIZES)) + (ROUNDER + 1) - ROUNDER
        sizes = finish(size) if _has_codebook(self.normal.codes) else None
        return QuickQuantizer(tuple(rules), finish(offset), finish(inverse), finish(level), self.levels, sizes)
