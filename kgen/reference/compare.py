"""Judges a kernel's output against the reference. Tests, tuning and the check of a new GPU all use this."""

from dataclasses import replace
from typing import Any

import numpy as np

from kgen.ir.attributes import Attributes
from kgen.ir.op import Op
from kgen.reference.evaluate import Evaluation, lay_out, run_nest
from kgen.reference.ops import Arrays, MatrixCase, product, run_reference

SUM_TOLERANCE = 2**-20  # of sum(abs(x) * abs(w)), for a float sum taken in any order

_FULL_PRODUCTS = 1 << 30  # up to these sizes every element is checked
_FULL_ELEMENTS = 1 << 22
_SAMPLED_ROWS = 96
_SAMPLED_COLUMNS = 384
_MEASURED_ROWS = 32
_SPREAD = np.linspace(-1, 1, 5)
_POISON = 0xA5


def poisoned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An output in which an element that was never written stands out: NaN, or for integers a fixed pattern."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = _POISON if array.dtype.kind in "biu" else 0xFF
    return array


def mismatch(op: Op, arrays: Arrays, blocks: Arrays | None, got: Arrays, *, tolerance: float = 0.0) -> str | None:
    """What is wrong with the outputs `got`, or None.

    They must equal the reference, with NaN equal to NaN and -0 to 0. The exception is a matmul of floats: its output
    must be one that a sum within (SUM_TOLERANCE + tolerance) * sum(abs(x) * abs(w)) of the true sum would give.
    Of a large problem, a spread of rows and columns is checked, and then whatever still looks poisoned.
    """
    problem = MatrixCase(op, arrays, blocks or {})
    shape = problem.shape
    for slot in op.output_slots:
        if slot.name not in got:
            return f"{slot.name} is missing"
        array, expected = got[slot.name], shape[: len(slot.layout)]
        if array.shape != expected or array.dtype != slot.dtype.numpy:
            return f"{slot.name} is {array.dtype}{list(array.shape)}; expected {slot.dtype.numpy}{list(expected)}"
    rows, columns = _sample(problem)
    found = _check(problem, got, rows, columns, tolerance)
    if found or (len(rows), len(columns)) == shape:
        return found
    return _check(problem, got, *_suspects(got[op.output.name]), tolerance)


def relative_error(op: Op, arrays: Arrays, blocks: Arrays | None, y: np.ndarray) -> float:
    """The norm of the output's error over that of the output, on a spread of its rows and columns.

    The truth is the reference with the activations as they are, so this includes the cost of `compute: i8`.
    """
    exact = replace(op, inputs=(replace(op.x, compute_block=0), *op.inputs[1:]))
    rows, columns = _spread(y.shape[0], _MEASURED_ROWS), _spread(y.shape[1], _SAMPLED_COLUMNS)
    problem, columns = _part(MatrixCase(exact, arrays, blocks or {}), rows, columns)
    expected = _real(run_reference(exact, problem.arrays, problem.blocks)[op.output.name])
    return _error(_real(y[np.ix_(rows, columns)]), expected)


def nest_mismatch(op: Op, arrays: Arrays, attributes: Attributes, got: Arrays, *, tolerance: float = 0.0) -> str | None:
    """`mismatch` for a nest. Every element is checked, and only a product that is summed in floats has a tolerance."""
    return calls_mismatch(op, *lay_out(op, arrays, attributes), got, tolerance)


def calls_mismatch(op: Op, calls: list[Evaluation], expected: Arrays, got: Arrays, tolerance: float) -> str | None:
    """Runs the calls, which write `expected`, and compares."""
    low: Any = None
    high: Any = None
    if calls and op.is_gemm and not op.sum_type.is_integer:
        [call], y, tried = calls, expected[op.output.name], []
        with np.errstate(all="ignore"):
            sums, reach = (
                call.sums(),
                call.sums(absolute=True) * (SUM_TOLERANCE + tolerance) + call.problem.k * 2.0**-149,
            )
            reach[~np.isfinite(reach)] = 0
            for side in sorted(_SPREAD, key=abs, reverse=True):  # the true sum is last, and stays in y
                call.finish(sums + reach * side)
                tried.append(_real(y))
        low, high = np.fmin.reduce(tried), np.fmax.reduce(tried)
        if op.output.dtype.high > 1:  # a step further, a bool could be anything
            low, high = _step(op, low, -1), _step(op, high, 1)
    else:
        for call in calls:
            call.run()
    for name, right in expected.items():
        if name not in got:
            return f"{name} is missing"
        array = got[name]
        if array.shape != right.shape or array.dtype != right.dtype:
            return f"{name} is {array.dtype}{list(array.shape)}; expected {right.dtype}{list(right.shape)}"
        if right.dtype.kind in "biu":
            actual = array.view(np.uint8) if right.dtype.kind == "b" else array
            agrees = actual == right
        else:
            actual, right = _real(array), _real(right)
            agrees = (actual == right) | (np.isnan(actual) & np.isnan(right))
        wrong = np.asarray(~(agrees if low is None else agrees | ((low <= actual) & (actual <= high))))
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            place, count = ", ".join(map(str, at)), f"{wrong.sum()} of {wrong.size} elements are wrong"
            return f"{name}[{place}] is {actual[at]}; expected {right[at]}. {count}"
    return None


def nest_error(op: Op, arrays: Arrays, attributes: Attributes, y: np.ndarray) -> float:
    """The norm of the output's error over that of the output."""
    return _error(_real(y), _real(run_nest(op, arrays, attributes)[op.output.name]))


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    finite = np.isfinite(expected)
    error = np.linalg.norm(actual[finite] - expected[finite])
    with np.errstate(divide="ignore"):
        return float(error and error / np.linalg.norm(expected[finite]))


def _part(whole: MatrixCase, rows: np.ndarray, columns: np.ndarray) -> tuple[MatrixCase, np.ndarray]:
    """The problem for these rows and columns of the output, and its columns: only a matmul can leave some out."""
    if whole.op.is_gemm:
        return whole.cut(rows, columns), columns
    problem = whole.cut(slice(None), rows) if whole.op.is_decode else whole.cut(rows, slice(None))
    return problem, np.arange(whole.shape[1])


def _sample(problem: MatrixCase) -> tuple[np.ndarray, np.ndarray]:
    op, (rows, columns) = problem.op, problem.shape
    if not op.is_gemm:
        return _spread(rows, max(_FULL_ELEMENTS // max(columns, 1), 8)), np.arange(columns)
    depth = problem.arrays[op.x.name].shape[1]
    if rows * columns * depth <= _FULL_PRODUCTS and max(rows * columns, columns * depth) <= _FULL_ELEMENTS:
        return np.arange(rows), np.arange(columns)
    return _spread(rows, _SAMPLED_ROWS), _spread(columns, _SAMPLED_COLUMNS)


def _spread(total: int, count: int) -> np.ndarray:
    """A run at each edge, where tiles are partial, and one index from each stretch between."""
    if total <= count:
        return np.arange(total)
    edge, stretches = np.arange(count // 6), np.linspace(0, total, count - count // 3 + 1).astype(np.int64)
    between = np.random.default_rng(0).integers(stretches[:-1], stretches[1:])
    return np.unique(np.concatenate([edge, between, total - 1 - edge]))


def _suspects(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns that have most elements with the bits of poison."""
    bits = f"u{y.itemsize}"
    marked = y.view(bits) == poisoned((1,), y.dtype).view(bits)
    rows = np.argsort(-np.count_nonzero(marked, axis=1))[:8]
    rows = np.sort(rows[marked[rows].any(axis=1)])
    return rows, np.sort(np.argsort(-np.count_nonzero(marked[rows], axis=0))[:_SAMPLED_COLUMNS])


def _check(whole: MatrixCase, got: Arrays, rows: np.ndarray, columns: np.ndarray, tolerance: float) -> str | None:
    op = whole.op
    if not len(rows):
        return None
    problem, columns = _part(whole, rows, columns)
    if op.is_gemm and not op.x.dtype.is_integer:
        ranges = {op.output.name: _reachable(problem, SUM_TOLERANCE + tolerance)}
    else:
        ranges = {name: (_real(y),) * 3 for name, y in run_reference(op, problem.arrays, problem.blocks).items()}
    for name, (low, expected, high) in ranges.items():
        indices = (rows, columns)[: expected.ndim]
        actual = _real(got[name][np.ix_(*indices)])
        wrong = ~(((low <= actual) & (actual <= high)) | (np.isnan(actual) & np.isnan(expected)))
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            place = ", ".join(str(index[i]) for index, i in zip(indices, at, strict=True))
            allowed = f" (from {low[at]:.9g} to {high[at]:.9g})" if low[at] < high[at] else ""
            return (
                f"{name}[{place}] is {actual[at]:.10g}; expected {expected[at]:.10g}{allowed}. "
                f"{wrong.sum()} of {wrong.size} checked elements are wrong"
            )
    return None


def _real(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def _reachable(problem: MatrixCase, tolerance: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The least, the true and the greatest output of a float matmul."""
    low, expected, high = (np.empty(problem.shape) for _ in range(3))
    for down, across, tile, x, w in problem.tiles():
        sums = product(x, w)
        # Below float32's normal range each product is rounded to a fixed step, not to a share of its size.
        reach = product(np.abs(x), np.abs(w)) * tolerance + x.shape[1] * 2.0**-149
        reach[~np.isfinite(reach)] = 0
        outputs = np.stack([_real(tile.finish(sums + reach * side)) for side in _SPREAD])
        expected[down, across] = outputs[len(_SPREAD) // 2]
        low[down, across], high[down, across] = np.fmin.reduce(outputs), np.fmax.reduce(outputs)
    return _step(problem.op, low, -1), expected, _step(problem.op, high, 1)


def _step(op: Op, values: np.ndarray, direction: int) -> np.ndarray:
    """One step of the output's type further, since a fusion need not be monotonic between the sums that were tried.

    For float32 it is several steps, as the functions themselves are only that smooth.
    """
    dtype = op.output.dtype
    if dtype.is_integer:
        return values + direction
    with np.errstate(all="ignore"):
        typed = values.astype(dtype.numpy)
        for _ in range(4 if dtype.size == 4 else 1):
            typed = np.nextafter(typed, np.array(direction * dtype.high, dtype.numpy))
    return (np.fmax if direction > 0 else np.fmin)(_real(typed), values)
