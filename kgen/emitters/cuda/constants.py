"""An op's constants as CUDA kernels read them. One with no axes is a scalar, which a launch takes by value."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import partial

import numpy as np

from kgen.emitters import target
from kgen.emitters.cuda.packing.dense import form_reach, pack_rows, pack_weight_tiles, padded
from kgen.emitters.cuda.packing.forms import block_scales, weight_layout, with_unsigned_scales
from kgen.emitters.cuda.packing.igemm import column_sums, is_depthwise, pack_igemm
from kgen.emitters.cuda.schedule import launches as names
from kgen.emitters.cuda.schedule.columns import COLUMNS
from kgen.emitters.cuda.schedule.problem import WeightFacts
from kgen.emitters.matrices import fold_igemm
from kgen.emitters.offsets import Folding, fold_offsets
from kgen.emitters.target import Constants, Packing
from kgen.formats.form import Unpacked
from kgen.formats.normal import unpack
from kgen.ir.axes import matrix_form, roles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op
from kgen.spec.dtypes import F16, I32, U8

Matrix = tuple[Callable[[slice], Unpacked], int]  # what gives some of its rows, and how many it has

_LEAST_F16 = 2.0**-14


def pack_dense(op: Op, constants: Constants) -> Packing:
    constants, columns = constants.in_whole_blocks(op)
    arrays = {name: array for name, array in constants.arrays.items() if array.ndim < 2}
    facts = WeightFacts()
    if op.is_gemm and op.x.dtype.is_integer:
        folding, folded = fold(op, constants.arrays)
        facts, arrays = WeightFacts(folding), arrays | folded
    if columns:
        sources, places = (columns[name] for name in target.COLUMNS)
        arrays[COLUMNS] = places if op.is_decode else sources
    if op.format:
        assert constants.n is not None
        weights, facts = pack_tiles(
            op, [(partial(unpack, op.format, dict(constants.blocks)), constants.n)], constants.k
        )
        arrays = {names.PACKED: weights} | arrays
    elif op.is_gemm:
        w, scales = _codes_and_scales(op, constants) if op.w.blocks else (constants.arrays[op.w.name], {})
        arrays = {names.PACKED: joined(padded(w.shape[0]) * padded(w.shape[1]), pack_rows(w))} | scales | arrays
    known = {"folding": astuple(facts.folding), "fit_f16": facts.fit_f16, "sorted_k": constants.k if columns else 0}
    return arrays, known | ({} if facts.scales_fit else {"scales_fit": False})


def _codes_and_scales(op: Op, constants: Constants) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Weights that are scaled in blocks come as a format has them, with a copy of the scales in each row."""
    form = matrix_form(op)
    assert form and form.format
    codes, scales = (constants.blocks[part.key] for part in form.format.parts)
    return codes[:, : constants.k], {names.W_SCALES: np.ascontiguousarray(scales[:: op.w.blocks["N"]]).view(np.float32)}


def joined(size: int, chunks: Iterable[np.ndarray]) -> np.ndarray:
    whole, start = np.empty(size, np.uint8), 0
    for chunk in chunks:
        whole[start : start + chunk.nbytes] = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
        start += chunk.nbytes
    return whole


def pack_tiles(op: Op, matrices: Sequence[Matrix], k: int) -> tuple[np.ndarray, WeightFacts]:
    """One matrix after another, each in whole weight tiles."""
    layout, scales, in_range, scales_fit = weight_layout(op), block_scales(op), [], []
    reach = 0 if layout.form.kind == "float_table" else form_reach(layout.form)
    least = _LEAST_F16 * max(16, reach)  # most of a smaller row, or its scales, would be subnormal in f16

    def unpacked(read: Callable[[slice], Unpacked], rows: slice) -> Unpacked:
        if not scales:
            return read(rows)
        weights = with_unsigned_scales(read(rows), scales.factor)
        scales_fit.append((weights.factors[scales.factor.name] != 0xFF).all())
        return weights

    def chunks() -> Iterator[np.ndarray]:
        for read, n in matrices:
            for chunk, bounds in pack_weight_tiles(partial(unpacked, read), n, k, layout):
                in_range.append(((bounds == 0) | ((bounds >= least) & (bounds <= F16.high))).all())
                yield chunk

    packed = joined(sum(layout.packed_bytes(n, k) for _, n in matrices), chunks())
    return packed, WeightFacts(Folding(), all(in_range), all(scales_fit))


def fold(op: Op, constants: Mapping[str, np.ndarray]) -> tuple[Folding, dict[str, np.ndarray]]:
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
