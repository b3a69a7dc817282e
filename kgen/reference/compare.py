"""Judges a kernel's output against the reference. Tests, tuning and the check of a new GPU all use this."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kgen.ir.attributes import NO_ATTRIBUTES, Attributes
from kgen.ir.axes import single_outputs
from kgen.ir.fused import summed_slots
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Problem
from kgen.reference.cases import TILE_ELEMENTS, Inputs, Outputs, Picks, ReferenceCase
from kgen.reference.evaluate import Arrays, evaluation_of
from kgen.spec.dtypes import DType

SUM_TOLERANCE = 2**-20  # of sum(abs(x) * abs(w)), for a float sum taken in any order

_FULL_PRODUCTS = 1 << 30  # up to this many, and to one tile, every element is checked
_SAMPLED_ROWS = 96
_SAMPLED_COLUMNS = 384
_MEASURED_ROWS = 32
_SUSPECT_ROWS = 8
_SIDES = (-1, 1, -0.5, 0.5, 0)  # of the tolerance. The true sum is last
_POISON = 0xA5


def poisoned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An output in which an element that was never written stands out: NaN, or for integers a fixed pattern."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = _POISON if array.dtype.kind in "biu" else 0xFF
    return array


def mismatch(
    op: Op, arrays: Inputs, got: Arrays, attributes: Attributes = NO_ATTRIBUTES, *, tolerance: float = 0.0
) -> str | None:
    """What is wrong with the outputs `got`, or None.

    They must equal the reference, with NaN equal to NaN and -0 to 0. The exception is a GEMM of floats: its output
    must be one that a sum within (SUM_TOLERANCE + tolerance) * sum(abs(x) * abs(w)) of the true sum would give. So must
    that of attention, for its scores and its sum over V.
    Of a large output, a spread of each axis is checked, and then whatever still looks poisoned.
    """
    for single in single_outputs(op):
        case = ReferenceCase(single, arrays, attributes)
        if fault := _misfit(single, case.shapes, got):
            return fault
        sample = _sample(case, _SAMPLED_ROWS)
        for picks in (sample, *(_suspects(case, got[single.output_slots[0].name]) if sample else ())):
            for own, tile in case.tiles(picks):
                results = list(tile.results(_errors(single, tolerance)))
                for slot in single.output_slots:
                    index = case.index(slot, own)
                    if fault := _fault(slot, [r[slot.name] for r in results], got[slot.name][index], index):
                        return fault
    return None


def problem_mismatch(problem: Problem, flats: Inputs, got: Arrays, *, tolerance: float = 0.0) -> str | None:
    """`mismatch` for one call of a kernel. `flats` has the outputs as they were before it, so gaps are compared too."""
    op = problem.op
    outputs = {slot.name: flats[slot.name].copy() for slot in op.output_slots}
    evaluation, results = evaluation_of(problem, {**flats, **outputs}), list[Outputs]()
    for error in _errors(op, tolerance):
        evaluation.run(error)
        results.append({name: array.copy() for name, array in outputs.items()})
    faults = (_fault(slot, [r[slot.name] for r in results], got[slot.name]) for slot in op.output_slots)
    return _misfit(op, {name: array.shape for name, array in outputs.items()}, got) or next(filter(None, faults), None)


def relative_error(op: Op, arrays: Inputs, got: Arrays, attributes: Attributes = NO_ATTRIBUTES) -> float:
    """The norm of an output's error over that of the output, at its greatest. Of a large one, a spread is measured.

    The truth is the reference with the activations as they are, so this includes the cost of `compute: i8`.
    """
    errors = []
    for single in single_outputs(replace(op, inputs=(op.x.uncomputed, *op.inputs[1:]))):
        case, y = ReferenceCase(single, arrays, attributes), single.output_slots[0]
        squares = np.zeros(2)
        for picks, tile in case.tiles(_sample(case, _MEASURED_ROWS)):
            expected, actual = _real(next(tile.results())[y.name]), _real(got[y.name][case.index(y, picks)])
            finite = np.isfinite(expected)
            squares += np.sum((actual[finite] - expected[finite]) ** 2), np.sum(expected[finite] ** 2)
        with np.errstate(divide="ignore"):
            errors.append(float(squares[0] and np.sqrt(squares[0] / squares[1])))
    return max(errors)


def _errors(op: Op, tolerance: float) -> tuple[float, ...]:
    is_exact = op.sum_type.is_integer and not summed_slots(op, op.output) if op.is_gemm else op.kind != "attention"
    return (0.0,) if is_exact else tuple(side * (SUM_TOLERANCE + tolerance) for side in _SIDES)


def _misfit(op: Op, shapes: Mapping[str, tuple[int, ...]], got: Arrays) -> str | None:
    for slot in op.output_slots:
        if slot.name not in got:
            return f"{slot.name} is missing"
        array, expected = got[slot.name], shapes[slot.name]
        if array.shape != expected or array.dtype != slot.dtype.numpy:
            return f"{slot.name} is {array.dtype}{list(array.shape)}; expected {slot.dtype.numpy}{list(expected)}"
    return None


def _fault(slot: Slot, results: Sequence[np.ndarray], got: np.ndarray, index: Sequence[np.ndarray] = ()) -> str | None:
    """The last of `results` is the true one. `index` says where these elements lie in the whole output."""
    got, expected = np.asarray(got), results[-1]
    if slot.dtype.is_integer:
        actual = got.view(np.uint8) if got.dtype.kind == "b" else got
        agrees = actual == expected
    else:
        actual, expected = _real(got), _real(expected)
        agrees = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    low = high = None
    if len(results) > 1:
        tried = [_real(result) for result in results]
        low, high = _step(slot.dtype, np.fmin.reduce(tried), -1), _step(slot.dtype, np.fmax.reduce(tried), 1)
        agrees |= (low <= actual) & (actual <= high)
    if not (wrong := np.asarray(~agrees)).any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    place = [axis.flat[i] for axis, i in zip(index, at, strict=True)] if index else at
    allowed = "" if low is None or high is None else f" (from {low[at]:.9g} to {high[at]:.9g})"
    return (
        f"{slot.name}[{', '.join(map(str, place))}] is {actual[at]}; expected {expected[at]}{allowed}. "
        f"{wrong.sum()} of {wrong.size} checked elements are wrong"
    )


def _sample(case: ReferenceCase, rows: int) -> Picks:
    """Nothing, which stands for everything, if the case is small. The last axis that can be cut gives the columns."""
    op = case.op
    sizes = {axis: size for tensor in op.tensors for axis, size in case.sizes(tensor.slot).items() if size != 1}
    is_small = max(math.prod(case.shapes[tensor.name]) for tensor in op.tensors) <= TILE_ELEMENTS
    if is_small and (not op.is_gemm or math.prod(sizes.values()) <= _FULL_PRODUCTS):
        return {}
    tied = math.prod(case.shapes[op.output.name]) // math.prod(case.free_axes.values())
    budget, picks = rows * _SAMPLED_COLUMNS if op.is_gemm else TILE_ELEMENTS // max(tied, 1), dict[str, np.ndarray]()
    for axis, size in reversed(case.free_axes.items()):
        picks[axis] = _spread(size, max(budget if picks or not op.is_gemm else _SAMPLED_COLUMNS, _SUSPECT_ROWS))
        budget //= len(picks[axis])
    return picks


def _spread(total: int, count: int) -> np.ndarray:
    """A run at each edge, where tiles are partial, and one index from each stretch between."""
    if total <= count:
        return np.arange(total)
    edge, stretches = np.arange(count // 6), np.linspace(0, total, count - count // 3 + 1).astype(np.int64)
    between = np.random.default_rng(0).integers(stretches[:-1], stretches[1:])
    return np.unique(np.concatenate([edge, between, total - 1 - edge]))


def _suspects(case: ReferenceCase, y: np.ndarray) -> Iterable[Picks]:
    """The indices that have most elements with the bits of poison, if any has."""
    bits, picks = f"u{y.itemsize}", {}
    marked = y.view(bits) == poisoned((1,), y.dtype).view(bits)
    for place, axis in enumerate(case.sizes(case.op.output.slot)):
        if axis in case.free_axes:
            counts = np.count_nonzero(marked, axis=tuple(other for other in range(y.ndim) if other != place))
            most = _SAMPLED_COLUMNS if place == y.ndim - 1 else _SUSPECT_ROWS
            picks[axis] = np.sort(np.argsort(-counts)[:most])
            marked = marked.take(picks[axis], place)
    return [picks] if marked.any() else []


def _real(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(np.float64)


def _step(dtype: DType, values: np.ndarray, direction: int) -> np.ndarray:
    """One step of the output's type further, since a fusion need not be monotonic between the sums that were tried.

    For float32 it is several steps, as the functions themselves are only that smooth. A bool could then be anything.
    """
    if dtype.is_integer:
        return np.asarray(values + direction * (dtype.high > 1))
    with np.errstate(all="ignore"):
        typed = values.astype(dtype.numpy)
        for _ in range(4 if dtype.size == 4 else 1):
            typed = np.nextafter(typed, np.array(direction * dtype.high, dtype.numpy))
    return np.asarray((np.fmax if direction > 0 else np.fmin)(_real(typed), values))
