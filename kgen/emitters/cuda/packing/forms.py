"""Which weights go into weight tiles, and which of those a tensor core can multiply as they are stored."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from kgen.emitters.cuda.packing.weight_tiles import WeightTileLayout, weight_tile_layout
from kgen.formats.form import WHOLE_ROW, Factor, NormalForm, Term, Unpacked
from kgen.formats.normal import fp8_codes, normal_form
from kgen.ir.compute import ROW
from kgen.ir.op import Op
from kgen.spec.dtypes import E4M3, FLOATS, DType

_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_SIGN = 0x80  # of an FP8
# By the type of a stored scale: the type that the instruction names, that of x's scales, and the length of a block.
_BLOCK_SCALES = {"e4m3": ("ue4m3", "e4m3", 16), "ue4m3": ("ue4m3", "e4m3", 16), "ue8m0": ("ue8m0", "ue8m0", 32)}


def has_weight_tiles(op: Op) -> bool:
    """Plain bytes that multiply floats are packed as a format with no scales would be."""
    return op.w.format is not None or (op.is_gemm and op.x.dtype in FLOATS and op.w.dtype.size == 1)


def weight_layout(op: Op) -> WeightTileLayout:
    form = normal_form(op.w.format) if op.w.format else _byte_form(op.w.dtype)
    return weight_tile_layout(form, op.x.compute_block % ROW)


@cache
def _byte_form(dtype: DType) -> NormalForm:
    levels = np.arange(256) + dtype.low if dtype.is_integer else np.arange(256, dtype=np.uint8).view(dtype.numpy)
    kind = "affine" if dtype.is_integer else "float_table"
    return NormalForm(1, 8, tuple(levels.astype(float).tolist()), kind, Term(1.0, ()), ())  # type: ignore[arg-type]


def unpacked_bytes(w: np.ndarray) -> Unpacked:
    return Unpacked(w.view(np.uint8) ^ np.uint8(_SIGN * (w.dtype == np.int8)), {})


@lru_cache(maxsize=256)
def e4m3_levels(form: NormalForm) -> tuple[int, ...] | None:
    """The E4M3 code of each level, if all have one."""
    levels = np.array(form.levels)
    codes = levels.clip(E4M3.low, E4M3.high).astype(E4M3.numpy)
    return tuple(codes.view(np.uint8).tolist()) if np.array_equal(codes.astype(float), levels, equal_nan=True) else None


@lru_cache(maxsize=256)
def stores_e4m3(form: NormalForm) -> bool:
    """Whether each code is the E4M3 of its level, and none is NaN: formats refuse those, but plain bytes may be."""
    return fp8_codes(form) == E4M3.name and not np.isnan(form.levels).any()


class BlockScales(NamedTuple):
    """Weights and activations that are both E2M1, with a scale of one byte for each block."""

    factor: Factor
    type: str  # as PTX names it
    rest: Term  # what a row's sum is multiplied by afterwards


def block_scales(op: Op) -> BlockScales | None:
    if not (op.w.format and op.x.compute_block and op.x.compute.codes == "e2m1"):
        return None
    form = normal_form(op.w.format)
    narrow = [factor for factor in form.scale.factors if factor.span != WHOLE_ROW]
    if form.offsets or len(narrow) != 1 or narrow[0].float_type not in _BLOCK_SCALES:
        return None
    factor, unit = narrow[0], form.levels[1] / _E2M1[1]
    name, x_scale, length = _BLOCK_SCALES[str(factor.float_type)]
    if not (factor.span == op.x.compute_block == length and op.x.compute.scale.startswith(x_scale)):
        return None
    if form.levels != tuple(unit * level for level in _E2M1):
        return None
    rest = tuple(other for other in form.scale.factors if other != factor)
    return BlockScales(factor, name, Term(form.scale.constant * unit, rest))


def with_unsigned_scales(weights: Unpacked, factor: Factor) -> Unpacked:
    """The same values, with scales that mean to a tensor core what they do to the format. Only 0xff has no equal."""
    stored, codes = weights.factors[factor.name], weights.codes
    if factor.float_type == "e4m3":
        codes, stored = codes ^ (stored >> 7 << 3).repeat(factor.span, axis=1), stored & ~np.uint8(_SIGN)
    elif factor.float_type == "ue4m3":
        stored = np.where(stored == 0xFF, stored, stored % _SIGN % 0x7F)
    return Unpacked(codes, weights.factors | {factor.name: stored})
