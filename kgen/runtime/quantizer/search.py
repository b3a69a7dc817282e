"""Sets the factors of some rows.

First each group gets the scale and offset that would be best if they were free. These are split over the levels of
factors, widest first. Then neighbouring values of the factors are tried, and kept where the true error falls.
"""

import itertools
import math

import numpy as np

from kgen.runtime.quantizer.coder import Freedom
from kgen.runtime.quantizer.knobs import Knob
from kgen.runtime.quantizer.model import FormatModel, KnobProduct, reach, span_of

Setting = dict[Knob, np.ndarray]

_BRANCHING_LEVELS = 3
_STRETCHES = np.geomspace(0.6, 1.1, 16)


def ratio(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.divide(a, b, out=np.zeros(np.broadcast_shapes(a.shape, b.shape)), where=b != 0)


class Search:
    def __init__(self, model: FormatModel, weights: np.ndarray, fixed: Setting, importance: np.ndarray | None) -> None:
        """`importance` [K] says how much each column's squared error counts."""
        self.model, self.weights, self.fixed, self.importance = model, weights, fixed, importance
        self.setting = dict(fixed)
        self.length = span_of(model.knobs) or weights.shape[1]
        self.shape = len(weights), weights.shape[1] // self.length
        self.groups = model.coder.groups(weights, self.length, importance)
        each = np.ones(weights.shape[1]) if importance is None else importance
        self.mass = np.broadcast_to(each.reshape(-1, self.length).sum(axis=1), self.shape)  # of each group

    def run(self) -> Setting:
        self._start()
        self.sums = self.groups.measure(*self.scales_and_offsets(self.setting))
        free = [knob for knob in self.model.knobs if knob not in self.fixed]
        quick, scale = self.model.coder.is_quick, self.model.scale.knobs
        if self.importance is not None and scale and all(knob.per_tensor and knob in free for knob in scale):
            start = self.setting[scale[0]]  # the largest of the groups' own scales, which weights scatter more
            for stretch in _STRETCHES:
                self._try({scale[0]: scale[0].nearest(start * stretch)})
        for thorough in (True, False) if quick else (False,):
            self._try_neighbours([knob for knob in free if not knob.is_fine], thorough)
            for knob in free:
                if knob.factor.float_type or (quick and knob not in self.model.scale.knobs):
                    self._try({knob: self._least_squares(knob)})
        return self.setting

    def scales_and_offsets(self, setting: Setting) -> tuple[np.ndarray, np.ndarray]:
        offsets = sum((self._product(offset, setting) for offset in self.model.offsets), np.zeros(self.shape))
        return self._product(self.model.scale, setting), offsets

    def _each_group(self, values: np.ndarray) -> np.ndarray:
        """An array that broadcasts to [rows, groups]."""
        count = values.shape[1]
        return values if count in (1, self.shape[1]) else np.repeat(values, self.shape[1] // count, axis=1)

    def _over(self, span: int, per_tensor: bool, values: np.ndarray, operation: np.ufunc = np.add) -> np.ndarray:
        """Reduces [rows, groups] to an entry for each span."""
        if per_tensor:
            return operation.reduce(values, axis=None, keepdims=True)
        if span == self.length:
            return values
        return operation.reduceat(values, np.arange(0, self.shape[1], span // self.length or self.shape[1]), axis=1)

    def _under(self, knob: Knob, values: np.ndarray, operation: np.ufunc = np.add) -> np.ndarray:
        return self._over(knob.factor.span, knob.per_tensor, values, operation)

    def _product(self, product: KnobProduct, setting: Setting, without: Knob | None = None) -> np.ndarray:
        """Of the knobs that are set."""
        result = np.full(self.shape, product.constant)
        for knob in product.knobs:
            if knob in setting and knob is not without:
                result *= self._each_group(setting[knob])
        return result

    def _fit(self, weights: np.ndarray, span: int, freedom: Freedom) -> list[np.ndarray]:
        length = span or weights.shape[1]
        same = weights is self.weights and length == self.length
        found = (self.groups if same else self.model.coder.groups(weights, length, self.importance)).fit(freedom)
        return [np.broadcast_to(self._each_group(values), self.shape) for values in found]

    def _start(self) -> None:
        model, freedom, weights = self.model, self.model.freedom, self.weights
        scale_span, left = span_of(model.scale.knobs), list(model.offsets)
        offset_knobs = tuple(knob for offset in left for knob in offset.knobs)
        is_wider = (span_of(offset_knobs) or math.inf) > (scale_span or math.inf) or not freedom.has_offset
        if left and is_wider and not set(offset_knobs) & set(model.scale.knobs):
            # Several scales share an offset, so it is settled first and they are fitted to what it leaves.
            taken = self._settle_offsets(left, self._fit(weights, span_of(offset_knobs), freedom)[1])
            weights = (weights - np.repeat(taken, self.length, axis=1)).clip(-3.4e38, 3.4e38)
            freedom, left = Freedom(freedom.scale_sign), []
        scales, offsets = self._fit(weights, scale_span, freedom)
        if model.coder.is_quick:
            sums = self.groups.measure(scales, offsets)
            mean_level, importance = sums.level / self.mass, sums.level_squared + 1e-9 * self.mass / self.length
        else:
            mean_level, importance = np.full(self.shape, model.coder.mean_level), self.mass / self.length
        if all(knob.per_tensor for knob in model.scale.knobs):
            scales = np.full(self.shape, np.abs(scales).max() * (freedom.scale_sign or 1))
        self._settle(model.scale, scales, importance)
        self._settle_offsets(left, offsets + (scales - self._product(model.scale, self.setting)) * mean_level)

    def _settle_offsets(self, offsets: list[KnobProduct], target: np.ndarray) -> np.ndarray:
        taken = np.zeros(self.shape)
        for offset in sorted(offsets, key=lambda offset: not all(knob in self.setting for knob in offset.knobs)):
            self._settle(offset, target - taken, self.mass / self.length)
            taken += self._product(offset, self.setting)
        return taken

    def _settle(self, product: KnobProduct, target: np.ndarray, importance: np.ndarray) -> None:
        """Sets those knobs of a product that have no value yet."""
        if knobs := [knob for knob in product.knobs if knob not in self.setting]:
            known = self._product(product, self.setting)
            target, distinct = ratio(target, known), tuple(dict.fromkeys(knobs))
            if len(distinct) == 1 < len(knobs):  # a power of one knob
                target = np.sign(target) * np.abs(target) ** (1 / len(knobs))
            self.setting |= self._split(distinct, target, importance * known**2)[0]

    def _split(self, knobs: tuple[Knob, ...], target: np.ndarray, importance: np.ndarray) -> tuple[Setting, np.ndarray]:
        """Values whose product is near the target, and that product for each group."""
        knob, rest = knobs[0], knobs[1:]
        if not rest:
            alone = knob.factor.span == self.length
            mean = target if alone else ratio(self._under(knob, target * importance), self._under(knob, importance))
            values = knob.nearest(mean)
            return {knob: values}, self._each_group(values)
        best: Setting = {}
        for values in self._candidates(knob, rest, target):
            spread = self._each_group(values)
            setting, product = self._split(rest, ratio(target, spread), importance * spread**2)
            error = self._under(knob, importance * (product * spread - target) ** 2)
            if not best:
                best, least = setting | {knob: values}, error
            else:
                best, least = self._where(error < least, setting | {knob: values}, best), np.minimum(error, least)
        return best, self._product(KnobProduct(1.0, knobs), best)

    def _candidates(self, knob: Knob, rest: tuple[Knob, ...], target: np.ndarray) -> list[np.ndarray]:
        """For each sign, the values around the least one from which the narrower knobs reach every target."""
        low, high = reach(rest)
        top, bottom = self._under(knob, target, np.maximum), self._under(knob, target, np.minimum)
        candidates = []
        for sign in [sign for sign, end in ((1, knob.high), (-1, knob.low)) if sign * end > 0] or [1]:
            ends = [sign * end / limit for end in (top, bottom) for limit in (low, high) if limit and low * high <= 0]
            ends = (
                ends or [sign * end / max(low, high, key=abs) for end in (top, bottom) if low * high > 0] or [0 * top]
            )
            if low < 0 < high:
                ends = [np.maximum(sign * top, sign * bottom) / high, np.minimum(sign * top, sign * bottom) / low]
            values = knob.nearest(sign * np.maximum.reduce(ends).clip(min=0))
            candidates += [knob.moved(values, sign), values]
        return candidates[::-1] if len(rest) < _BRANCHING_LEVELS else candidates[:1]

    def _where(self, chosen: np.ndarray, new: Setting, old: Setting) -> Setting:
        """`chosen` has an entry for each span of the widest knob in `new`."""
        result = {}
        for knob, values in new.items():
            repeat = values.shape[1] // chosen.shape[1] if chosen.shape[1] > 1 else 1
            if repeat * chosen.shape[1] == values.shape[1] or chosen.shape[1] == 1:
                result[knob] = np.where(np.repeat(chosen, repeat, axis=1) if repeat > 1 else chosen, values, old[knob])
            else:  # spans that are not nested cannot follow the choice
                result[knob] = old[knob]
        return result

    def _try_neighbours(self, knobs: list[Knob], thorough: bool) -> None:
        start = dict(self.setting)
        narrowest = [knob for knob in knobs if knob.factor.span == self.length][-2:]
        # A coarser scale with a lower offset covers much the same range, so the two are also moved together.
        pair = narrowest if thorough and len(narrowest) == 2 else []
        for steps in itertools.product((-1, 0, 1), repeat=2) if pair else ():
            if any(steps):
                self._try({knob: knob.moved(start[knob], step) for knob, step in zip(pair, steps, strict=True)})
        for knob in knobs:
            if knob not in pair:
                for step in (-1, 1, -2, 2) if thorough else (-1, 1):
                    self._try({knob: knob.moved(start[knob], step)})

    def _least_squares(self, knob: Knob) -> np.ndarray:
        """The best value of one knob for the codes as they are."""
        model, sums, zero = self.model, self.sums, np.zeros(self.shape)
        a = self._product(model.scale, self.setting, knob) if knob in model.scale.knobs else zero
        b = sum((self._product(offset, self.setting, knob) for offset in model.offsets if knob in offset.knobs), zero)
        slope = self._under(knob, a * sums.residual_level + b * sums.residual)
        curvature = self._under(knob, a * (a * sums.level_squared + 2 * b * sums.level) + b * b * self.mass)
        return knob.nearest(self.setting[knob] + ratio(slope, curvature))

    def _try(self, change: Setting) -> None:
        """Keeps a change to knobs of one span wherever it lowers the error."""
        sums = self.groups.measure(*self.scales_and_offsets(self.setting | change))
        better = self._under(next(iter(change)), sums.error - self.sums.error) < 0
        self.setting |= self._where(better, change, self.setting)
        kept = np.flatnonzero(np.broadcast_to(self._each_group(better), self.shape))
        for new, old in zip(sums, self.sums, strict=True):
            old.put(kept, new.take(kept))
