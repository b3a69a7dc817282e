"""Quantizes a matrix, a few rows at a time on each thread."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.formats.definition import Patterns, dequantize, written_blocks
from kgen.formats.inverse import invert
from kgen.formats.normal import factor_values
from kgen.formats.recipe import run
from kgen.runtime.c.processor import thread_count
from kgen.runtime.quantizer.feedback import Feedback
from kgen.runtime.quantizer.hessian import Hessian, Ordering
from kgen.runtime.quantizer.model import FormatModel, model_of, span_of
from kgen.runtime.quantizer.search import Search, Setting
from kgen.spec.format import Blocks, Format
from kgen.spec.format_columns import groups_in_order, with_groups

_WEIGHTS_AT_ONCE = 1 << 19  # with fewer, threads spend their time waiting for the GIL
_VECTOR_WEIGHTS_AT_ONCE = 1 << 15
_FEEDBACK_ROWS, _TILE_ROWS = 256, 32
_NEAR_OVERFLOW = 2.0**124
_MOST_RETREATS = 40
_CLIPPING = 1.5  # times the error of the same weights made smaller
_ROUNDING = 0.02  # a relative error that the rounding of a scale can explain


class _Calibration(NamedTuple):
    importance: np.ndarray | None = None
    ordering: Ordering | None = None


def quantize(
    fmt: Format, values: np.ndarray, importance: np.ndarray | None = None, hessian: Hessian | None = None
) -> Blocks:
    """`values` is [N, K] of any float type. `importance` is what `column_weights` gives, and a Hessian has its own."""
    n, k = values.shape
    if fmt.short_last_block and k % fmt.k_multiple:
        raise TensorError(
            f"a row of {k} values is not a multiple of {fmt.k_multiple}, as {fmt.name} needs. Pad the rows"
        )
    if fmt.short_last_block and k % fmt.weights:
        blocks = quantize(fmt, np.pad(values, ((0, 0), (0, -k % fmt.weights))), importance, hessian)
        return with_groups(fmt, blocks, groups_in_order(fmt, k))
    if k % fmt.weights:
        raise TensorError(
            f"a row of {k} values is not whole blocks of {fmt.name}, which have {fmt.weights} weights. "
            "Pad the rows, or use a format with a smaller block"
        )
    blocks = fmt.zero_blocks(n, k)
    if not values.size:
        return blocks
    model = model_of(fmt)
    step = max(1, (_WEIGHTS_AT_ONCE if model.coder.is_quick else _VECTOR_WEIGHTS_AT_ONCE) // k)
    lows, highs = row_ends(values)
    extreme_rows = [int(lows.argmin()), int(highs.argmax())]
    for row in dict.fromkeys(extreme_rows):
        _check_range(model, values[row : row + 1].astype(np.float32), row)
    calibration, fixed = _calibration(model, k, importance, hessian), Setting()
    if any(knob.per_tensor for knob in model.knobs):
        sample = values[np.unique([*extreme_rows, *range(0, n, -(-n // step))])].astype(np.float32)
        with np.errstate(all="ignore"):
            setting = Search(model, sample, {}, calibration.importance).run()
        fixed = {knob: value for knob, value in setting.items() if knob.per_tensor}
    if calibration.ordering:  # each run of columns has a cost in Python, which many rows must share
        step = min(max(step, _FEEDBACK_ROWS), -(-n // (thread_count() * _TILE_ROWS)) * _TILE_ROWS)

    def fill(rows: slice) -> None:
        for key, array in _finite_rows(model, values[rows].astype(np.float32), fixed, calibration).items():
            blocks[key][rows] = array

    with ThreadPoolExecutor(thread_count()) as pool:
        list(pool.map(fill, (slice(start, start + step) for start in range(0, n, step))))
    return blocks


def _calibration(model: FormatModel, k: int, importance: np.ndarray | None, hessian: Hessian | None) -> _Calibration:
    """Padding counts as little as the least column. A code that a whole row shares leaves no order to round in."""
    if (importance := hessian.importance if hessian else importance) is None:
        return _Calibration()
    ordering = (
        hessian.ordering(k, span_of(model.knobs) or k, model.coder.unit) if hessian and model.coder.unit else None
    )
    return _Calibration(np.pad(importance, (0, k - len(importance)), "minimum"), ordering)


def row_ends(values: np.ndarray) -> np.ndarray:
    """[2, N]: the least and the greatest weight of each row. Refuses weights that are not finite."""
    ends, step = np.empty((2, len(values))), max(1, _WEIGHTS_AT_ONCE // values.shape[1])
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        with np.errstate(over="ignore", invalid="ignore"):
            weights = values[rows].astype(np.float32, copy=False)
            ends[:, rows] = weights.min(axis=1), weights.max(axis=1)
        if not np.isfinite(ends[:, rows]).all():
            row, column = np.argwhere(~np.isfinite(weights))[0] + (start, 0)
            raise TensorError(f"values[{row}, {column}] is {values[row, column]!s}; expected a finite float32")
    return ends


def _check_range(model: FormatModel, weights: np.ndarray, row: int) -> None:
    """Refuses a row that the format would clip, which shows in its doing much better on a smaller copy."""
    column = int(np.abs(weights).argmax())
    peak = abs(float(weights[0, column]))
    if peak <= model.safe_size:
        return
    smaller = np.ldexp(weights, math.floor(math.log2(model.safe_size / peak)))
    if peak > 2 * model.largest_size or _error(model, weights) > _CLIPPING * _error(model, smaller) + _ROUNDING:
        raise TensorError(
            f"values[{row}, {column}] is {weights[0, column]:g}, which is too large for the scales of "
            f"{model.fmt.name}. Scale the tensor down, or use a format with wider scales"
        )


def _error(model: FormatModel, weights: np.ndarray) -> float:
    exact = weights.astype(np.float64)
    lost = dequantize(model.fmt, _finite_rows(model, weights.copy(), {}, _Calibration())) - exact
    return math.sqrt((lost**2).sum() / (exact**2).sum())


def _finite_rows(model: FormatModel, weights: np.ndarray, fixed: Setting, calibration: _Calibration) -> Blocks:
    """The nearest level to a weight at the end of float32's range may lie past it. Such weights are drawn in."""
    with np.errstate(all="ignore"):
        found = _quantize_rows(model, weights, fixed, calibration)
        for _ in range(_MOST_RETREATS if max(weights.max(), -weights.min()) > _NEAR_OVERFLOW else 0):
            if not (overflowed := ~np.isfinite(dequantize(model.fmt, found))).any():
                break
            weights[overflowed] *= 0.9
            found = _quantize_rows(model, weights, fixed, calibration)
    return found


def _quantize_rows(model: FormatModel, weights: np.ndarray, fixed: Setting, calibration: _Calibration) -> Blocks:
    fmt, (n, k) = model.fmt, weights.shape
    search = Search(model, weights, fixed, calibration.importance)
    setting = search.run()
    patterns = _factor_patterns({knob: setting[knob] for knob in model.knobs}, n)
    # Where factors share a field they cannot all have what was wanted, so codes are picked for what they did get.
    blocks = written_blocks(fmt, patterns, n, k)
    stored_setting = {
        knob: factor_values(knob.factor, run(knob.step, fmt, blocks, slice(None)).reshape(n, -1)).astype(float)
        for knob in model.knobs
    }
    if calibration.ordering:
        changed, codes = Feedback(search, stored_setting, calibration.ordering).run()
        return written_blocks(fmt, codes | patterns | _factor_patterns(changed, n), n, k)
    return written_blocks(fmt, search.groups.encode(*search.scales_and_offsets(stored_setting)) | patterns, n, k)


def _factor_patterns(setting: Setting, n: int) -> Patterns:
    patterns: Patterns = {}
    for knob, values in setting.items():
        stored = knob.stored(values)
        stored = stored.reshape(n, -1, knob.step.entries) if knob.step.entries else np.resize(stored, (n, 1, 1))
        patterns |= invert(knob.step, stored)
    return patterns
