"""Picks codes for formats in which one field decides several weights: codebooks of vectors, signs with parity.

A level is a function of a few choices. Each is made in turn, by trying all its options, with the earlier choices
fixed and the later ones taken as free for every weight.
"""

import math
from dataclasses import dataclass

import numpy as np

from kgen.formats.definition import Patterns
from kgen.formats.inverse import fields_of, invert, reachable
from kgen.formats.recipe import Join, Remap, Step, sources
from kgen.runtime.quantizer.coder import Freedom, GroupSums
from kgen.runtime.quantizer.hessian import ColumnRun
from kgen.runtime.quantizer.native import call, lanes
from kgen.spec.format import Format

_BARRED = np.float32(1e30)


def is_uniform(step: Step) -> bool:
    """Whether each entry of a step has fields of its own, as far as the search can tell."""
    if isinstance(step, Join | Remap):
        return all(source.entries == step.entries and is_uniform(source) for source in sources(step))
    return True


@dataclass(frozen=True, eq=False)
class _Choice:
    step: Step
    options: np.ndarray  # results of the step
    symbols: np.ndarray  # [options, entries that an option gives]: positions along this choice's axis of the levels


def _flatten(step: Step) -> tuple[list[_Choice], np.ndarray]:
    """The choices that a step depends on, and its result with an axis for the symbols of each."""
    if is_uniform(step):
        options = reachable(step)
        return [_Choice(step, options, np.arange(len(options))[:, None])], options
    if isinstance(step, Join):
        (first, low), (second, high) = _flatten(step.low), _flatten(step.high)
        return first + second, np.add.outer(low, step.low.size * high)
    assert isinstance(step, Remap)
    if step.width == 1:
        choices, results = _flatten(step.source)
        return choices, np.array(step.table)[results]
    options = reachable(step.source)
    results, symbols = np.unique(np.reshape(step.table, (-1, step.width))[options], return_inverse=True)
    return [_Choice(step.source, options, symbols.reshape(len(options), -1))], results


def _cheapest(costs: np.ndarray, options: np.ndarray) -> np.ndarray:
    """For each vector, the option whose symbols cost least. `costs` is [symbols, vectors * width]."""
    (count, width), costs = options.shape, np.ascontiguousarray(costs, np.float32)
    places = (options * width + np.arange(width)).astype(np.int32)
    picks = np.empty(costs.shape[1] // width, np.int32)
    scratch = np.zeros((len(costs), width, 2 * lanes()), np.float32)
    call("kgen_cheapest", costs, len(costs), len(picks), width, places, count, scratch, picks)
    return picks


class VectorCoder:
    is_quick = False

    def __init__(self, fmt: Format, step: Step, levels: np.ndarray) -> None:
        self.weights = fmt.weights
        self.choices, codes = _flatten(step)
        self.levels = levels[codes].astype(np.float32)
        for axis, choice in enumerate(self.choices):
            if any(fmt.part_of(field).per_tensor for field in fields_of(choice.step)):  # rows could not agree on it
                self.choices[axis] = _Choice(choice.step, choice.options[-1:], choice.symbols[-1:])
        entries = [choice.step.entries for choice in self.choices]
        spans = (fmt.weights // count for count in entries)
        self.unit, self.sweeps = math.lcm(*spans) if all(entries) else 0, min(2, len(self.choices))
        usable = np.isfinite(self.levels)
        self.barred = np.where(usable, np.float32(0), _BARRED)[..., None]
        self.levels[~usable] = 0
        shares = usable.astype(float)
        for axis, choice in enumerate(self.choices):
            shares *= self.along(axis, np.bincount(choice.symbols.ravel(), minlength=shares.shape[axis]))[..., 0]
        self.mean_level = float(np.average(self.levels, weights=shares))
        self.mean_square = float(np.average(self.levels**2, weights=shares))

    def along(self, axis: int, values: np.ndarray) -> np.ndarray:
        """`values` laid along one axis of [symbols of each choice..., weights]."""
        return values.reshape([-1 if i == axis else 1 for i in range(self.levels.ndim + 1)])

    def groups(self, weights: np.ndarray, length: int, importance: np.ndarray | None) -> "_VectorGroups":
        return _VectorGroups(self, weights, length, importance)

    def rounder(self, rows: int, order: np.ndarray) -> "_VectorRounder":
        return _VectorRounder(self, rows, order)

    def patterns(self, picks: list[np.ndarray], rows: int) -> Patterns:
        patterns: Patterns = {}
        for choice, pick in zip(self.choices, picks, strict=True):
            patterns |= invert(choice.step, choice.options[pick].reshape(rows, -1, choice.step.entries or 1))
        return patterns

    def choose(
        self, scale: np.ndarray, centred: np.ndarray, importance: np.ndarray | None, sweeps: int
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each choice: the options taken, and the symbol that this gives each weight."""
        axes = range(len(self.choices))
        costs = self.levels[..., None] * np.broadcast_to(scale, centred.shape).ravel()
        costs -= centred.ravel()
        costs *= costs
        if importance is not None:
            costs *= np.broadcast_to(importance, centred.shape).ravel()
        costs += self.barred
        spans = [self.weights // c.step.entries if c.step.entries else centred[0].size for c in self.choices]
        picks: dict[int, np.ndarray] = {}
        symbols: dict[int, np.ndarray] = {}
        for axis in sorted(axes, key=lambda i: (spans[i] == 1, -len(self.choices[i].options))) * sweeps:
            allowed = costs
            for other in axes:
                if other != axis:
                    if other in symbols:
                        elsewhere = self.along(other, np.arange(costs.shape[other])) != symbols[other]
                        allowed = allowed + elsewhere * _BARRED
                    allowed = allowed.min(axis=other, keepdims=True)
            table, count = self.choices[axis].symbols, costs.shape[axis]
            width = table.shape[1]
            repeat = spans[axis] // width
            allowed = allowed.reshape(count, -1, repeat).sum(axis=-1) if repeat > 1 else allowed.reshape(count, -1)
            picks[axis] = _cheapest(allowed, table)
            symbols[axis] = np.repeat(table[picks[axis]].ravel(), repeat)
        return [picks[axis] for axis in axes], [symbols[axis] for axis in axes]


class _VectorGroups:
    def __init__(self, coder: VectorCoder, weights: np.ndarray, length: int, importance: np.ndarray | None) -> None:
        self.coder = coder
        self.importance = None if importance is None else importance.astype(np.float32).reshape(-1, length)
        self.sizes = np.abs(weights).max(axis=1, keepdims=True).astype(float).clip(min=2.0**-149)
        self.x = (weights / self.sizes).astype(np.float32).reshape(len(weights), -1, length)

    def fit(self, freedom: Freedom) -> tuple[np.ndarray, np.ndarray]:
        coder, x, mass = self.coder, self.x * self.sizes[..., None], self._total(np.ones_like(self.x))
        # A zero point is a small correction to levels that are centred already, and is left to the later search.
        has_offset = freedom.has_offset and not (freedom.through_zero and coder.mean_level**2 < coder.mean_square / 4)
        mean, mean_level = (x.mean(axis=-1), coder.mean_level) if has_offset else (np.zeros(x.shape[:2]), 0.0)
        centred = x - mean[..., None]
        by_energy = np.sqrt((centred**2).mean(axis=-1) / max(coder.mean_square - mean_level**2, 1e-30))
        by_reach = np.abs(centred).max(axis=-1) / max(float(np.abs(coder.levels - mean_level).max()), 1e-30)
        best = np.full((3, *mean.shape), np.inf)
        for start in (0.85 * by_energy, 1.1 * by_energy, by_reach):
            scale = start * (freedom.scale_sign or 1)
            offset = mean - scale * mean_level
            sums = self.measure(scale, offset)
            stretch = np.divide(sums.residual_level, sums.level_squared, out=0 * scale, where=sums.level_squared > 0)
            shift = (sums.residual - stretch * sums.level) / mass * has_offset
            error = sums.error - stretch * sums.residual_level - mass * shift**2
            best = np.where(error < best[0], [error, scale + stretch, offset + shift], best)
        return best[1], best[2]

    def measure(self, scales: np.ndarray, offsets: np.ndarray) -> GroupSums:
        scale, centred = self._relative(scales, offsets)
        _, symbols = self.coder.choose(scale, centred, self.importance, sweeps=1)
        level = self.coder.levels[tuple(symbols)].reshape(centred.shape)
        residual = centred - scale * level
        sums = [self._total(terms) for terms in (residual**2, residual, residual * level, level, level**2)]
        return GroupSums(sums[0] * self.sizes**2, sums[1] * self.sizes, sums[2] * self.sizes, sums[3], sums[4])

    def encode(self, scales: np.ndarray, offsets: np.ndarray) -> Patterns:
        picks, _ = self.coder.choose(*self._relative(scales, offsets), self.importance, self.coder.sweeps)
        return self.coder.patterns(picks, len(self.x))

    def _total(self, terms: np.ndarray) -> np.ndarray:
        return (terms if self.importance is None else terms * self.importance).sum(axis=-1)

    def _relative(self, scales: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale, offset = ((v / self.sizes).clip(-1e6, 1e6).astype(np.float32)[..., None] for v in (scales, offsets))
        return scale, self.x - offset


class _VectorRounder:
    """A run is one unit. Its codes are chosen by the diagonal of its metric, and judged by all of it."""

    def __init__(self, coder: VectorCoder, rows: int, order: np.ndarray) -> None:
        self.coder, self.order = coder, order
        counts = (coder.unit * choice.step.entries // coder.weights for choice in coder.choices)
        self.picks = [np.zeros((rows, len(order) // coder.unit, count), np.int32) for count in counts]

    def round(
        self, run: ColumnRun, targets: np.ndarray, current: np.ndarray | None, scales: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        coder, (tiles, length, tile) = self.coder, targets.shape
        wanted, importance = targets.swapaxes(1, 2).reshape(-1, length), run.metric.diagonal()
        picks, symbols = coder.choose(scales[0], wanted - offsets[0], importance / importance.max(), coder.sweeps)
        values = coder.levels[tuple(symbols)].reshape(wanted.shape) * scales[0] + offsets[0]
        better = np.ones(len(wanted), bool)
        if current is not None:
            current = current.swapaxes(1, 2).reshape(wanted.shape)
            new, old = (np.einsum("ri,ij,rj->r", wanted - v, run.metric, wanted - v) for v in (values, current))
            better = new < old
            values = np.where(better[:, None], values, current)
        for kept, pick in zip(self.picks, picks, strict=True):
            kept[better, self.order[run.columns.start] // length] = pick.reshape(len(wanted), -1)[better]
        return values.reshape(tiles, tile, length).swapaxes(1, 2), np.zeros(len(wanted), np.int32)

    def patterns(self) -> Patterns:
        return self.coder.patterns(self.picks, len(self.picks[0]))
