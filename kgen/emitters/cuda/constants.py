"""An op's constants as CUDA kernels read them. One with no axes is a scalar, which a launch takes by value."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple

import numpy as np

from kgen.emitters import target
from kgen.emitters.cuda.packing.dense import pack_rows, pack_weight_tiles, padded
from kgen.emitters.cuda.packing.igemm import column_sums, is_depthwise, pack_igemm
from kgen.emitters.cuda.schedule import launches as names
from kgen.emitters.cuda.schedule.columns import COLUMNS
from kgen.emitters.cuda.schedule.problem import weight_layout
from kgen.emitters.matrices import fold_igemm
from kgen.emitters.offsets import Folding, fold_offsets
from kgen.emitters.target import Constants, Packing
from kgen.ir.axes import roles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op
from kgen.spec.dtypes import F16, I32, U8

_LEAST_F16 = 2.0**-14


def pack_dense(op: Op, constants: Constants) -> Packing:
    constants, columns = constants.in_whole_blocks(op)
    arrays = {name: array for name, array in constants.arrays.items() if array.ndim < 2}
    folding, fit_f16 = Folding(), True
    if op.is_gemm and op.x.dtype.is_integer:
        folding, folded = _fold(op, constants.arrays)
        arrays |= folded
    if columns:
        sources, places = (columns[name] for name in target.COLUMNS)
        arrays[COLUMNS] = places if op.is_decode else sources
    if op.format:
        weights, fit_f16 = _pack_format(op, constants)
        arrays = {names.PACKED: weights} | arrays
    elif op.is_gemm:
        w = constants.arrays[op.w.name]
        arrays = {names.PACKED: _joined(padded(w.shape[0]) * padded(w.shape[1]), pack_rows(w))} | arrays
    return arrays, {"folding": astuple(folding), "fit_f16": fit_f16, "sorted_k": constants.k if columns else 0}


def _joined(size: int, chunks: Iterable[np.ndarray]) -> np.ndarray:
    whole, start = np.empty(size, np.uint8), 0
    for chunk in chunks:
        whole[start : start + chunk.nbytes] = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
        start += chunk.nbytes
    return whole


def _pack_format(op: Op, constants: Constants) -> tuple[np.ndarray, bool]:
    """With whether every row's weights are in the range of float16."""
    assert op.format and constants.n is not None
    layout, fits = weight_layout(op), []
    reach = 0 if layout.form.kind == "float_table" else max(map(abs, layout.form.levels))
    least = _LEAST_F16 * max(16, reach)  # most of a smaller row, or its scales, would be subnormal in f16

    def chunks() -> Iterator[np.ndarray]:
        assert op.format and constants.n is not None
        for chunk, bounds in pack_weight_tiles(op.format, constants.blocks, constants.n, constants.k, layout):
            fits.append(((bounds == 0) | ((bounds >= least) & (bounds <= F16.high))).all())
            yield chunk

    return _joined(layout.packed_bytes(constants.n, constants.k), chunks()), all(fits)


def _fold(op: Op, constants: Mapping[str, np.ndarray]) -> tuple[Folding, dict[str, np.ndarray]]:
    offsets = fold_offsets(op, constants)
    arrays = {names.OFFSET: offsets.offset}
    if offsets.left.x_zero_point:
        arrays[names.COLUMN_SUMS] = offsets.column_sums
    if offsets.left.row_sums:
        arrays[names.W_ZERO_POINT] = offsets.w_zero_point
    if op.x.dtype == U8:
        # Row sums are of x as it was given, so only the products need making up for.
        plain_sums = offsets.column_sums + offsets.w_zero_point * np.int32(constants[op.w.name].shape[1])
        arrays[names.FLIPPED_OFFSET] = offsets.offset + 128 * plain_sums
    return offsets.left, arrays


def pack_strided(op: Op, constants: Constants) -> Packing:
    is_packed, wide_bias = op.is_gemm and op.w.name in constants.arrays, epilogue(op).bias is not None
    if wide_bias and is_packed and op.sum_type == I32:
        wide_bias = fold_igemm(op, constants.arrays, constants.shapes[op.w.name]).left.wide_bias
    taps = [constants.shapes[op.w.name][op.w.layout.index(axis)] for axis in roles(op).taps if is_packed]
    return strided_arrays(op, constants.arrays, taps), {"is_packed": is_packed, "wide_bias": wide_bias}


def strided_arrays(op: Op, constants: Mapping[str, np.ndarray], taps: Sequence[int]) -> dict[str, np.ndarray]:
    """`taps` are the sides of a convolution's constant weights."""
    scalars = {slot.name for slot in op.input_slots if not slot.layout}
    arrays = {name: array if name in scalars else np.atleast_1d(array) for name, array in constants.items()}
    if op.is_gemm and (w := constants.get(op.w.name)) is not None:
        groups, n, k = w.shape
        depthwise = op.kind == "convolution" and is_depthwise(groups, n, k // max(math.prod(taps), 1))
        arrays[op.w.name] = pack_igemm(w, depthwise)
        if op.sum_type == I32:
            arrays[names.COLUMN_SUMS] = column_sums(w, depthwise)
    return arrays
