"""Picks codes in native code, for formats in which each weight's code is free of the others."""

import numpy as np

from kgen.formats.definition import Patterns
from kgen.formats.inverse import invert, reachable
from kgen.formats.recipe import Step, step_dtype
from kgen.runtime.quantizer.coder import Freedom, GroupSums
from kgen.runtime.quantizer.hessian import ColumnRun
from kgen.runtime.quantizer.native import call, lanes, words

_STARTS = 12
_STARTS_WITH_OFFSET = 6  # each is tried at three offsets
_MOST_LEVELS = 256


class ScalarCoder:
    is_quick = True
    unit = 1

    def __init__(self, step: Step, levels: np.ndarray) -> None:
        """`levels` has an entry for each result of `step`; NaN marks one that is not to be used."""
        codes = reachable(step)
        codes = codes[np.isfinite(levels[codes])]
        self.levels, first = np.unique(levels[codes].astype(np.float32), return_index=True)
        self.step, self.codes = step, codes[first].astype(step_dtype(step))
        self.mean_level = float(self.levels.mean())
        self.step_size = float(np.ptp(self.levels) / max(len(self.levels) - 1, 1))  # on average
        self.tables = np.full((2, _MOST_LEVELS), np.inf, np.float32)
        self.tables[:, : len(self.levels)] = self.levels, np.append(-np.inf, self.levels[:-1] / 2 + self.levels[1:] / 2)

    def groups(self, weights: np.ndarray, length: int, importance: np.ndarray | None) -> "_ScalarGroups":
        return _ScalarGroups(self, np.ascontiguousarray(weights, np.float32), length, importance)

    def rounder(self, rows: int, order: np.ndarray) -> "_ScalarRounder":
        return _ScalarRounder(self, rows, order)

    def record(self, tiles: int, length: int, x: np.ndarray | int, importance: np.ndarray | int) -> np.ndarray:
        """The native code's `Groups`."""
        evenly_spaced = bool((np.diff(self.levels) == 1).all())
        return np.array(words(tiles, length, x, len(self.levels), evenly_spaced, *self.tables, importance), np.uint64)

    def patterns(self, positions: np.ndarray) -> Patterns:
        """From each weight's position among the levels, [rows, K]."""
        return invert(self.step, self.codes.take(positions).reshape(len(positions), -1, self.step.entries))


class _ScalarGroups:
    def __init__(self, coder: ScalarCoder, weights: np.ndarray, length: int, importance: np.ndarray | None) -> None:
        self.coder, self.length = coder, length
        self.shape = len(weights), weights.shape[1] // length
        self.count = weights.size // length
        tiles = -(-self.count // lanes())
        self.x, self.sizes = np.zeros(tiles * lanes() * length, np.float32), np.ones(tiles * lanes())
        call("kgen_arrange", weights, self.count, length, self.x, self.sizes)
        self.inverse_sizes = 1 / self.sizes
        self.importance: np.ndarray | int = 0
        if importance is not None:
            each = np.resize(importance.astype(np.float32), (tiles, lanes(), length))
            self.importance = np.ascontiguousarray(each.swapaxes(1, 2))
        self.record = coder.record(tiles, length, self.x, self.importance)

    def fit(self, freedom: Freedom) -> tuple[np.ndarray, np.ndarray]:
        levels = self.coder.levels
        reach = np.ptp(levels) if freedom.has_offset else np.abs(levels).max()
        spacing = max(np.ptp(levels) / max(len(levels) - 1, 1) / reach if reach else 0, 1 / 24)
        # The longer a group, the more it gains by clipping its largest weights.
        clipping = 1.2 * max(1, np.log2(self.length) - 4)
        count = _STARTS_WITH_OFFSET if freedom.has_offset else _STARTS
        starts = np.geomspace(1 / (1 + clipping * spacing), 1 + min(spacing, 0.5), count)
        starts = np.append(1, starts).astype(np.float32)
        signs = freedom.scale_sign, freedom.has_offset, freedom.offset_sign, freedom.through_zero
        record = np.array(words(len(starts), starts, *signs), np.int64)
        scales, offsets = np.empty((2, len(self.sizes)), np.float32)
        call("kgen_fit", self.record, record, scales, offsets)
        return self._trimmed(scales * self.sizes), self._trimmed(offsets * self.sizes)

    def measure(self, scales: np.ndarray, offsets: np.ndarray) -> GroupSums:
        sums = np.empty((len(GroupSums._fields), len(self.sizes)))
        call("kgen_measure", self.record, self.sizes, self.inverse_sizes, *map(self._padded, (scales, offsets)), sums)
        return GroupSums(*map(self._trimmed, sums))

    def encode(self, scales: np.ndarray, offsets: np.ndarray) -> Patterns:
        positions = np.empty(self.x.size, np.uint8)
        call("kgen_round", self.record, self.inverse_sizes, *map(self._padded, (scales, offsets)), positions)
        return self.coder.patterns(positions[: self.count * self.length].reshape(self.shape[0], -1))

    def _padded(self, values: np.ndarray) -> np.ndarray:
        padded = np.zeros(len(self.sizes))
        self._trimmed(padded)[...] = values
        return padded

    def _trimmed(self, values: np.ndarray) -> np.ndarray:
        return values[: self.count].reshape(self.shape)


class _ScalarRounder:
    def __init__(self, coder: ScalarCoder, rows: int, order: np.ndarray) -> None:
        self.coder, self.order, self.levels = coder, order, coder.record(0, 0, 0, 0)
        self.positions = np.empty((len(order), rows), np.uint8)

    def round(
        self, run: ColumnRun, targets: np.ndarray, current: np.ndarray | None, scales: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        (trials, rows, _), record = scales.shape, np.array(words(len(run.pivots), *run[2:]), np.uint64)
        values = np.empty_like(targets) if current is None else np.ascontiguousarray(current)
        chosen, tried = np.empty(rows, np.int32), (np.ascontiguousarray(scales), np.ascontiguousarray(offsets))
        results = values, self.positions[run.columns], chosen
        call(
            "kgen_round_run",
            self.levels,
            record,
            targets,
            rows // lanes(),
            trials,
            *tried,
            current is not None,
            *results,
        )
        return values, chosen

    def patterns(self) -> Patterns:
        return self.coder.patterns(np.ascontiguousarray(self.positions[np.argsort(self.order)].T))
