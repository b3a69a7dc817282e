"""Rounds some rows a run of columns at a time, so that each run makes up for the errors of the others.

Factors that span several groups stay as the search left them. Those of one group are chosen again at its turn: many
values are tried, each with the feedback inside the group, and each row keeps the best.
"""

from functools import lru_cache

import numpy as np

from kgen.emitters.quantizer import LONGEST_RUN
from kgen.formats.definition import Patterns
from kgen.formats.inverse import fields_of
from kgen.runtime.quantizer.hessian import ColumnRun, Ordering
from kgen.runtime.quantizer.knobs import Knob
from kgen.runtime.quantizer.model import FormatModel, KnobProduct
from kgen.runtime.quantizer.native import call, lanes
from kgen.runtime.quantizer.scalar import ScalarCoder
from kgen.runtime.quantizer.search import Search, Setting, ratio

_TRIALS = (
    96,
    48,
)  # in each pass, for a group of up to 32. A longer one gains less from luck, and each trial costs more
_FEWEST_TRIALS = 16
_FINEST_SPACING = 1 / 40
_SHRINKING, _GROWING, _SHIFTING = 1.3, 1.4, 0.7  # how far trials go, in spacings of the levels
_PLASTIC = 1.324717957244746  # multiples of its inverse powers spread evenly over a square


class Feedback:
    """Matrices are [tiles, columns, rows of a tile], with columns in order and each row's largest weight near 1."""

    def __init__(self, search: Search, setting: Setting, ordering: Ordering) -> None:
        model, (n, k), tile = search.model, search.weights.shape, 2 * lanes()
        self.model, self.ordering, self.length, self.rows = model, ordering, search.length, n
        self.setting = {knob: np.pad(values, ((0, -n % tile), (0, 0))) for knob, values in setting.items()}
        weights = np.pad(search.weights, ((0, -n % tile), (0, 0)))[:, ordering.order]
        self.sizes = np.ldexp(1.0, np.frexp(np.abs(weights).max(axis=1))[1])
        relative = (weights / self.sizes[:, None]).astype(np.float32)
        self.weights = np.ascontiguousarray(relative.reshape(-1, tile, k).swapaxes(1, 2))
        self.errors = np.zeros_like(self.weights)
        self.rounder = model.coder.rounder(len(weights), ordering.order)
        has_trials = model.coder.is_quick and self.length <= LONGEST_RUN
        self.scale_knob, self.offset_knob = _own_knobs(model, self.length, k) if has_trials else (None, None)

    def run(self) -> tuple[Setting, Patterns]:
        """The factors that were chosen again, and the fields of the codes."""
        for number in range(len(_TRIALS)):
            for run in self.ordering.later if number else self.ordering.first:
                self._round(run, number)
        setting = {knob: self.setting[knob][: self.rows] for knob in (self.scale_knob, self.offset_knob) if knob}
        return setting, {name: bits[: self.rows] for name, bits in self.rounder.patterns().items()}

    def _round(self, run: ColumnRun, number: int) -> None:
        (tiles, k, _), weights = self.weights.shape, self.weights[:, run.columns]
        targets = np.array(weights)
        call("kgen_feed", self.errors, tiles, k, run.coupling, run.coupling.shape[1], len(run.pivots), targets)
        columns = self.ordering.order[run.columns][: self.model.coder.unit]
        own = {knob: self._entries(knob, columns) for knob in self.setting}
        trials = self._trials(own, number)
        scales, offsets = self._scales_and_offsets(own | trials)
        current = weights - self.errors[:, run.columns] if number else None
        relative = ((values / self.sizes[:, None]).clip(-1e6, 1e6).astype(np.float32) for values in (scales, offsets))
        values, chosen = self.rounder.round(run, targets, current, *relative)
        self.errors[:, run.columns] = weights - values
        for knob, tried in trials.items():
            self.setting[knob][:, columns[0] // self.length] = tried[chosen, np.arange(len(chosen)), 0]

    def _entries(self, knob: Knob, columns: np.ndarray) -> np.ndarray:
        """[1, rows, columns]."""
        return self.setting[knob][None, :, columns // knob.factor.span if knob.factor.span else 0 * columns]

    def _product(self, product: KnobProduct, setting: Setting, without: Knob | None = None) -> np.ndarray:
        result = np.full((1, len(self.sizes), 1), product.constant)
        for knob in product.knobs:
            result = result if knob is without else result * setting[knob]
        return result

    def _scales_and_offsets(self, setting: Setting) -> tuple[np.ndarray, ...]:
        """[trials, rows, columns of a unit]."""
        offsets = sum(self._product(offset, setting) for offset in self.model.offsets)
        return np.broadcast_arrays(self._product(self.model.scale, setting), offsets)

    def _trials(self, own: Setting, number: int) -> Setting:
        """Values [trials, rows, 1] around those that the group has, which come first."""
        model, scale_knob, offset_knob = self.model, self.scale_knob, self.offset_knob
        if not (scale_knob or offset_knob):
            return {}
        stretch, shift = _spread(model, self.length, number, scale_knob)
        trials = {scale_knob: scale_knob.nearest(own[scale_knob] * stretch)} if scale_knob else {}
        if offset_knob:
            # The middle of the levels stays where it is, but for the shift.
            (scale, offset), (scales, offsets) = map(self._scales_and_offsets, (own, own | trials))
            wanted = offset + (scale - scales) * model.coder.mean_level + scales * shift
            slope = sum(self._product(o, own | trials, offset_knob) for o in model.offsets if offset_knob in o.knobs)
            trials[offset_knob] = offset_knob.nearest(own[offset_knob] + ratio(wanted - offsets, np.asarray(slope)))
        for knob, values in trials.items():
            values[:1] = own[knob]
        return trials


@lru_cache(maxsize=256)
def _own_knobs(model: FormatModel, length: int, k: int) -> tuple[Knob | None, Knob | None]:
    """The narrowest of the scale, and another of an offset, that one group can set without moving anything else."""
    fields = [field for knob in model.knobs for field in set(fields_of(knob.step))]
    products = (model.scale, *model.offsets)

    def is_own(knob: Knob) -> bool:
        is_alone = all(fields.count(field) == 1 for field in fields_of(knob.step))
        is_linear = all(product.knobs.count(knob) < 2 for product in products)
        return (knob.factor.span or k) == length and not knob.per_tensor and is_alone and is_linear

    of_offsets = [knob for offset in model.offsets for knob in offset.knobs[::-1] if knob not in model.scale.knobs]
    return next(filter(is_own, model.scale.knobs[::-1]), None), next(filter(is_own, of_offsets), None)


@lru_cache(maxsize=256)
def _spread(model: FormatModel, length: int, number: int, knob: Knob | None) -> tuple[np.ndarray, np.ndarray]:
    """[trials, 1, 1]: multiples of the scale, and shifts in levels. Each pass has others."""
    count = max(_TRIALS[number] * 32 // max(length, 32), _FEWEST_TRIALS)
    places = np.arange(count)[:, None, None] + sum(_TRIALS[:number])
    across, along = (0.5 + places / _PLASTIC) % 1, (0.5 + places / _PLASTIC**2) % 1
    assert isinstance(model.coder, ScalarCoder)
    step, peak = model.coder.step_size, np.abs(model.coder.levels - model.coder.mean_level).max()
    spacing = min(max(step / peak if peak else 0, _FINEST_SPACING), 0.5)
    low, high = 1 / (1 + _SHRINKING * spacing), 1 + _GROWING * spacing
    signs = np.where(places % 2, -1, 1) if knob and knob.low < 0 and not model.freedom.scale_sign else 1
    return signs * low * (high / low) ** across, (2 * along - 1) * _SHIFTING * step
