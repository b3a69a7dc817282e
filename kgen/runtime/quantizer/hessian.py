"""The statistics of a layer's inputs, checked and damped, and the factorization that error feedback works from.

A row's output error is e H e', where e is its weights less the quantized ones. With H = C C' for an upper triangular
C, that is a sum over runs of columns of |(target - value) C_run|^2, where a run's target depends only on the errors of
the runs before it. So runs are rounded in turn, as in GPTQ. Later passes round each again, with all others fixed.
"""

import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kgen.emitters.quantizer import COUPLED, LONGEST_RUN
from kgen.errors import TensorError
from kgen.runtime.checks import described
from kgen.runtime.tensor_files import holds_floats
from kgen.runtime.tensors import to_host

DAMPING = 0.15

_FLOOR = 0.2  # of a typical diagonal entry, which counts in every column's damping
_LEAST_DAMPINGS = (1e-5, 1e-4, 1e-3, 1e-2)  # the first that covers the rounding errors of a singular matrix is taken
_WIDEST_RATIO = 1e10  # between the diagonal's largest and typical entries
_ASYMMETRY = 0.02  # of sqrt(H[i, i] * H[j, j]), which a sum in bfloat16 keeps
_PART = 64  # of a group that is longer than a run


class ColumnRun(NamedTuple):
    """Consecutive columns of an `Ordering`, which are rounded together. Arrays are float32."""

    columns: slice
    coupling: np.ndarray  # [ceil(length / COUPLED), sources, COUPLED]: target = weights + errors[:sources] @ this
    metric: np.ndarray  # [length, length]: the cost of residuals r is r @ metric @ r
    shares: np.ndarray  # [length, length]: row j has the share of each earlier residual that is added to target j
    pivots: np.ndarray  # [length]: what the square of each such corrected residual then costs


class Ordering(NamedTuple):
    order: np.ndarray  # the columns, as they are rounded
    first: list[ColumnRun]  # each is coupled to the columns before it
    later: list[ColumnRun]  # the same columns, coupled to all others


def _numbers(name: str, value: Any, expected: str) -> np.ndarray:
    array = to_host(name, value)
    if not (holds_floats(array) or array.dtype.kind in "iu"):
        raise TensorError(f"{name} is {described(array)}; expected {expected}")
    if not (finite := np.isfinite(array)).all():
        at = tuple(map(int, np.argwhere(~finite)[0]))
        raise TensorError(f"{name}{list(at)} is {array[at]!s}. Did the activations or their sum overflow?")
    return array


def _check_damping(damping: Any) -> float:
    if not (isinstance(damping, int | float | np.number) and 0 <= damping <= 1e6):
        raise TensorError(f"damping is {damping!r}; expected a number from 0 up, such as {DAMPING}")
    return float(damping)


def _damped(diagonal: np.ndarray, damping: float) -> np.ndarray:
    """Of entries whose largest is 1. A few huge activations do not count in what is typical."""
    typical = max(min(diagonal.mean(), 4 * np.median(diagonal[diagonal > 0])), 1 / _WIDEST_RATIO)
    return diagonal + max(damping, _LEAST_DAMPINGS[0]) * (diagonal + _FLOOR * typical)


def column_weights(name: str, importance: Any, damping: float) -> np.ndarray | None:
    """How much each column's squared error counts: positive, and 1 on average. None if no column was ever used."""
    values = _numbers(name, importance, "numbers [K], such as the mean square of each input").astype(np.float64)
    if (negative := np.flatnonzero(values < 0)).size:
        raise TensorError(f"{name} holds {values[negative[0]]:g} for column {negative[0]}; a square is never negative")
    if not values.any():
        return None
    weights = _damped(values / values.max(), _check_damping(damping))
    return weights / weights.mean()


class Hessian:
    """X' X for a layer's inputs X [tokens, K], or any positive multiple of it. Several threads may share one.

    Each diagonal entry is raised by `damping` times itself, and by a fifth as much of a typical entry. Factorizations
    are kept, so give one Hessian to all the weights that read the same inputs.
    """

    def __init__(self, matrix: Any, damping: float = DAMPING) -> None:
        expected = "numbers [K, K], such as x.T @ x"
        given, self.damping = _numbers("hessian", matrix, expected), _check_damping(damping)
        if given.ndim != 2 or given.shape[0] != given.shape[1]:
            raise TensorError(f"hessian is {described(given)}; expected {expected}")
        diagonal = given.diagonal().astype(np.float64)
        self.importance = column_weights("the diagonal of hessian", diagonal, damping)
        self.columns = len(given)
        self._matrix = np.empty(given.shape, np.float32)
        self._orderings: dict[tuple[int, int, int], Ordering] = {}
        self._lock = threading.Lock()
        unit, sizes = diagonal.max(initial=0) or 1, np.sqrt(diagonal)
        self._unit = unit
        for start in range(0, len(given), LONGEST_RUN):
            rows = slice(start, start + LONGEST_RUN)
            upper, lower = given[rows].astype(np.float64), given[:, rows].T.astype(np.float64)
            if (np.abs(upper - lower) > _ASYMMETRY * np.outer(sizes[rows], sizes)).any():
                raise TensorError(f"hessian is not symmetric; expected {expected}")
            self._matrix[rows] = (upper / unit + lower / unit) / 2

    def __repr__(self) -> str:
        return f"<Hessian of {self.columns} columns, with damping {self.damping:g}>"

    def divided(self, rows: np.ndarray) -> np.ndarray:
        """`rows` [N, K] times the inverse of the damped matrix, or zeros if that is all zero."""
        if self.importance is None:
            return np.zeros_like(rows)
        matrix = self._matrix.astype(np.float64)
        np.fill_diagonal(matrix, _damped(matrix.diagonal(), self.damping))
        return (np.linalg.solve(matrix, rows.T).T / self._unit).astype(np.float32)

    def ordering(self, k: int, group: int, unit: int) -> Ordering:
        """For rows padded to `k`, with a scale for each `group`, whose codes are chosen `unit` at a time."""
        with self._lock:
            if (key := (k, group, unit)) not in self._orderings:
                self._orderings[key] = self._factorized(k, group, unit)
            return self._orderings[key]

    def _factorized(self, k: int, group: int, unit: int) -> Ordering:
        diagonal = np.pad(self._matrix.diagonal().astype(np.float64), (0, k - self.columns))
        order = _by_falling_energy(diagonal, math.lcm(group, unit), unit)
        matrix = np.pad(self._matrix, (0, k - self.columns))[np.ix_(order, order)].astype(np.float64)
        for damping in dict.fromkeys(max(least, self.damping) for least in _LEAST_DAMPINGS):
            np.fill_diagonal(matrix, _damped(diagonal, damping)[order])
            try:
                factor = _upper_factor(matrix)
                break
            except np.linalg.LinAlgError:
                continue
        else:
            raise TensorError(
                "hessian has a negative eigenvalue, which x.T @ x cannot have. Sum it in float32 or wider"
            )
        length = unit if unit > 1 else group if group <= LONGEST_RUN else _PART
        span = group if unit == 1 else k
        runs = [slice(a, min(a + length, at + span)) for at in range(0, k, span) for a in range(at, at + span, length)]
        first = [
            _run(run, factor[: run.start, run] @ np.linalg.inv(factor[run, run]), factor[run, run]) for run in runs
        ]
        later = []
        for run in runs:
            coupling = matrix[:, run] @ np.linalg.inv(matrix[run, run])
            coupling[run] = 0
            later.append(_run(run, coupling, _upper_factor(matrix[run, run])))
        return Ordering(order, first, later)


def statistics(
    shape: tuple[int, ...], importance: Any, hessian: Any, damping: float | None
) -> Iterator[tuple[np.ndarray | None, Hessian | None]]:
    """What a caller gave, as the column weights or the Hessian of each matrix of weights of this shape."""
    *batch, _, k = shape
    if importance is not None and hessian is not None:
        raise TensorError("give importance or hessian, not both. A Hessian's diagonal is the importance")
    if damping is not None and (isinstance(hessian, Hessian) or (importance is None and hessian is None)):
        raise TensorError("damping goes with an array of importance or hessian. A kgen.Hessian has its own")
    if isinstance(hessian, Hessian) and hessian.columns != k:
        raise TensorError(f"hessian has {hessian.columns} columns, and values has {k}")
    if isinstance(hessian, Hessian) or (importance is None and hessian is None):
        return itertools.repeat((None, hessian), math.prod(batch))
    name, given, own = ("importance", importance, (k,)) if hessian is None else ("hessian", hessian, (k, k))
    array, amount = to_host(name, given), DAMPING if damping is None else damping

    def checked(one: np.ndarray) -> tuple[np.ndarray | None, Hessian | None]:
        return (column_weights(name, one, amount), None) if hessian is None else (None, Hessian(one, amount))

    if array.shape == own:
        return itertools.repeat(checked(array), math.prod(batch))
    if array.shape != (*batch, *own):
        each = f", or {[*batch, *own]} with one for each matrix" * bool(batch)
        raise TensorError(f"{name} is {described(array)}; expected {list(own)} for rows of {k} values{each}")
    return (checked(array[index]) for index in np.ndindex(*batch))


def _by_falling_energy(diagonal: np.ndarray, group: int, unit: int) -> np.ndarray:
    """Groups stay together, so that each can choose its scale when its turn comes. A unit keeps its own order."""
    energy = diagonal.reshape(-1, group // unit, unit).sum(axis=2)
    units = np.argsort(-energy, axis=1, kind="stable") + np.arange(len(energy))[:, None] * (group // unit)
    units = units[np.argsort(-energy.sum(axis=1), kind="stable")]
    return (units[..., None] * unit + np.arange(unit)).ravel()


def _upper_factor(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]


def _run(columns: slice, coupling: np.ndarray, factor: np.ndarray) -> ColumnRun:
    sources, length = coupling.shape
    padded = np.zeros((sources, length + -length % COUPLED), np.float32)
    padded[:, :length] = coupling
    panels = padded.reshape(sources, padded.shape[1] // COUPLED, COUPLED).swapaxes(0, 1)
    arrays = panels, factor @ factor.T, (factor / factor.diagonal()).T, factor.diagonal() ** 2
    return ColumnRun(columns, *(np.ascontiguousarray(array, np.float32) for array in arrays))
