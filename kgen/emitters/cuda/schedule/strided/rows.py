"""Whether a GEMM's rows lie evenly spaced. If so, TMA can read them and an epilogue finds them with no division."""

import itertools
import math
from collections.abc import Sequence

from kgen.emitters.cuda.schedule.strided.arguments import MOST_ITEMS
from kgen.emitters.cuda.schedule.strided.problem import StridedCall
from kgen.emitters.cuda.schedule.strided.tiles import VECTOR
from kgen.ir.problem import Problem


def _row_axes(problem: Problem) -> range:
    return range(1 if problem.windows else problem.n_axis - 1, problem.n_axis)


def even_step(problem: Problem, strides: Sequence[int], axes: Sequence[int] = ()) -> int | None:
    """The step of the one loop that these axes amount to, if they do. By default they are those of the rows."""
    loops = [(problem.sizes[axis], strides[axis]) for axis in axes or _row_axes(problem) if problem.sizes[axis] > 1]
    if any(outer != size * step for (_, outer), (size, step) in itertools.pairwise(loops)):
        return None
    return loops[-1][1] if loops else 0


def _matrix_rows(problem: Problem, strides: Sequence[int], axes: Sequence[int], pitch: int) -> int | None:
    """The rows of one matrix, `pitch` elements apart, in which each batch is a stretch of rows along `axes`."""
    rows, batches = math.prod(problem.sizes[axis] for axis in axes), range(_row_axes(problem).start)
    if rows > 1 and even_step(problem, strides, axes) != pitch:
        return None
    if any(strides[axis] < 0 or strides[axis] % pitch for axis in batches):
        return None
    rows += sum((problem.sizes[axis] - 1) * strides[axis] // pitch for axis in batches)
    return rows if rows <= MOST_ITEMS else None


def rows_of_w(problem: Problem, name: str, pitch: int) -> int | None:
    """None if the weights are not one matrix."""
    return _matrix_rows(problem, problem.view(name).strides, [problem.n_axis], pitch)


def rows_of_x(problem: Problem, name: str) -> int | None:
    """None if x is not one matrix with no gaps between its rows."""
    strides = list(problem.view(name).strides)
    for axis, window in enumerate(problem.windows, 2):
        last = (problem.sizes[axis] - 1) * window.stride
        if (window.taps, window.before, window.input_dilation) != (1, 0, 1) or last >= window.size:
            return None
        strides[axis] *= window.stride
    return _matrix_rows(problem, strides, _row_axes(problem), problem.k)


def x_suits_tma(call: StridedCall) -> bool:
    """As in a convolution of one tap, or a contraction of a dense x."""
    problem, x = call.problem, call.op.x
    is_aligned = call.x_unit == VECTOR and problem.k * x.dtype.size % VECTOR == 0
    return is_aligned and rows_of_x(problem, x.name) is not None
