"""Tries a weight format on a matrix: its size, its error and its speed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kgen.errors import SpecError
from kgen.formats.definition import dequantize
from kgen.ir.problem import MatrixShape
from kgen.ops.library import op_for_format
from kgen.runtime.quantizer.model import model_of
from kgen.runtime.quantizer.rows import quantize
from kgen.spec.format import Format, read_format
from kgen.spec.format_arrays import stored_arrays
from kgen.spec.format_value import MissingCodebookError
from kgen.spec.search import list_specs
from kgen.tuning.measure import measure
from kgen.tuning.workbench import open_workbenches

_SAMPLED_WEIGHTS = 1 << 22


class Trial(NamedTuple):
    name: str
    stored_bytes: int
    bits_per_weight: float  # with what rows and the tensor store once
    error: float  # RMS, over that of the weights
    worst_error: float  # of one weight, over the RMS of the weights
    op: str | None = None
    seconds: float | None = None


def quick_formats() -> list[Format]:
    """Every known format but those that are slow to quantize, which are the ones with codebooks of vectors."""
    formats = []
    for path in list_specs("format").values():
        try:
            if model_of(fmt := read_format(path)).coder.is_quick:
                formats.append(fmt)
        except MissingCodebookError:
            continue
    return formats


def sampled_rows(shape: Sequence[int]) -> np.ndarray:
    """The rows that are quantized: all of a small matrix, and an even spread of a large one."""
    count = min(shape[0], max(1, _SAMPLED_WEIGHTS // shape[1]))
    return np.arange(count) * shape[0] // count


def try_format(fmt: Format, sample: np.ndarray, shape: MatrixShape, target: str | None) -> Trial:
    """`sample` has some rows of a matrix of `shape`. Its matmul is timed on `target`, if there is one."""
    blocks = quantize(fmt, sample)
    exact = sample.astype(np.float64)
    lost = np.abs(dequantize(fmt, blocks) - exact)
    size = float(np.sqrt(np.mean(exact**2))) or 1.0
    whole = {key: rows[np.arange(shape.n) % len(rows)] for key, rows in blocks.items()}
    arrays = stored_arrays(fmt, whole)
    stored = sum(array.nbytes for array in arrays.values()) if isinstance(arrays, dict) else arrays.nbytes
    error = float(np.sqrt(np.mean(lost**2)))
    trial = Trial(fmt.name, stored, 8 * stored / (shape.n * shape.k), error / size, float(lost.max()) / size)
    if target is None:
        return trial
    try:
        op = op_for_format("linear_F_a8", fmt)
    except SpecError:  # no block of int8 activations fits this format's
        op = op_for_format("linear_F", fmt)
    bench = next(open_workbenches(op, [shape], target, None, whole))
    return trial._replace(op=op.name, seconds=measure(bench).seconds)
