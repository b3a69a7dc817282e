"""The bytes of an output in a format: `kgen.formats.quick`, carried out in NumPy."""

from collections.abc import Mapping

import numpy as np

from kgen.formats.definition import Patterns
from kgen.formats.inverse import invert
from kgen.formats.normal import factor_values, reduction
from kgen.formats.quick import QUIET_NANS, STATISTICS, FactorRule, Ladder, quick_quantizer
from kgen.formats.recipe import step_dtype
from kgen.ir.program import Program, Step
from kgen.reference.program import run_steps
from kgen.spec.format import Blocks, Format
from kgen.spec.format_bits import FLOAT_DTYPES, unsigned, write_field

_WEIGHTS_AT_ONCE = 1 << 18


def quick_blocks(fmt: Format, values: np.ndarray, peak: np.ndarray | None = None) -> Blocks:
    """Of float32 [..., K], with its leading axes. Zeros fill a short block. `peak` is the tensor's largest size."""
    *leading, k = values.shape
    rows = np.pad(values.reshape(int(np.prod(leading)), k), ((0, 0), (0, -k % fmt.weights)))
    blocks, step = fmt.zero_blocks(*rows.shape), max(_WEIGHTS_AT_ONCE // max(k, 1), 1)
    for some in (slice(start, start + step) for start in range(0, len(rows) if k else 0, step)):
        with np.errstate(all="ignore"):
            patterns = _patterns(fmt, rows[some], k, peak)
        for field in fmt.fields:
            if field.name in patterns:
                write_field(field, fmt.region(field, blocks, some), patterns[field.name])
    return {key: array.reshape(*leading, array.shape[1]) for key, array in blocks.items()}


def _patterns(fmt: Format, rows: np.ndarray, k: int, peak: np.ndarray | None) -> Patterns:
    quick, normal, patterns = quick_quantizer(fmt, peak is not None), reduction(fmt), Patterns()
    factors: dict[str, np.ndarray] = {}  # with a value for each column
    for rule in quick.rules:
        name, span = rule.factor.name, rule.factor.span or rows.shape[1]
        spans = rows.reshape(len(rows), -1, span) if rule.factor.span else rows[:, None, :k]
        known = {name: array[:, ::span] for name, array in factors.items()} | _statistics(spans)
        if rule.is_of_tensor and peak is not None:
            known |= {"@low": -peak.reshape(1), "@high": peak.reshape(1)}
        values, stored = _set(rule, np.broadcast_to(_run(rule.wanted, known), spans.shape[:2]))
        factors[name], step = values.repeat(span, axis=1), normal.factors[name]
        patterns |= invert(step, stored.astype(step_dtype(step)).reshape(len(rows), -1, max(step.entries, 1)))
    terms = {"@x": rows, "@offset": _run(quick.offset, factors), "@inverse": _run(quick.inverse, factors)}
    levels = _run(quick.level, terms).reshape(len(rows), -1, normal.codes.entries)
    codes = _climb(quick.levels, levels)[1].astype(step_dtype(normal.codes))
    return invert(normal.codes, codes, _run(quick.size, {"@level": levels}) if quick.size else None) | patterns


def _run(program: Program, known: Mapping[str, np.ndarray]) -> np.ndarray:
    def source(step: Step) -> np.ndarray:
        return known[str(step.detail)] if step.primitive == "load" else np.full(1, step.detail, np.float32)

    return run_steps(program, source)


def _statistics(spans: np.ndarray) -> dict[str, np.ndarray]:
    """The ends are those of the order of bits, in which -0 is below 0 and NaN lies beyond the infinities."""

    def flipped(bits: np.ndarray) -> np.ndarray:
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    keys = flipped(spans.view(np.int32))
    ends = (flipped(end).view(np.float32) for end in (keys.min(axis=2), keys.max(axis=2)))
    sums = (terms.cumsum(axis=2)[..., -1] for terms in (np.abs(spans), spans * spans))
    return dict(zip(STATISTICS, (*ends, np.full(1, spans.shape[2], np.float32), *sums), strict=True))


def _set(rule: FactorRule, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A factor's values, and its stored bits."""
    if rule.ladder:
        return _climb(rule.ladder, wanted)
    kind = str(rule.factor.float_type)
    nearest = wanted.astype(FLOAT_DTYPES[kind])
    stored = np.where(np.isfinite(nearest), nearest.view(unsigned(rule.factor.bits)), QUIET_NANS[kind])
    return factor_values(rule.factor, stored), stored


def _climb(ladder: Ladder, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_nan = np.isnan(wanted)
    places = np.where(is_nan, ladder.zero_place, np.searchsorted(ladder.thresholds, wanted))
    return ladder.values[places], np.where(is_nan, ladder.for_nan, ladder.stored[places])
