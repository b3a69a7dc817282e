"""The constants with which a weight tile's codes become 16-bit floats in registers."""

import math
from dataclasses import dataclass

import numpy as np

from kgen.emitters.cuda.literals import c_word
from kgen.emitters.cuda.packing.dense import form_reach
from kgen.emitters.cuda.packing.forms import e4m3_levels, stores_e4m3
from kgen.emitters.cuda.packing.weight_tiles import WeightTileLayout
from kgen.emitters.cuda.schedule.format_tiles import FormatTiles, MmaOperand, WgmmaWeightsTiles
from kgen.spec.dtypes import BF16, F16, DType

_MANTISSA_BITS = {F16: 10, BF16: 7}
_E4M3_FACTORS = {F16: 2.0**8, BF16: 2.0**120}  # the ratio of the exponents' biases
_MOST_PARTS = 3  # which hold any float32


@dataclass(frozen=True)
class FragmentCode:
    ones: str
    # Evenly spaced levels.
    splits_top_bit: bool = False
    shifts_rows: bool = False  # each sub-block of each row has an addend of its own
    addend: float = 0.0  # from a decoded code to its level, at the first of `powers`
    powers: tuple[str, ...] = ()
    addends: tuple[str, ...] = ()
    fp8_factor: str = ""  # if the codes are E4M3: the pair that makes up for their exponents' bias
    # Levels in a table.
    unit: float = 1.0  # a power of two that they were divided by
    parts: tuple[tuple[int, ...], ...] = ()  # the bits of each level's first term, second term and so on
    byte_tables: tuple[tuple[tuple[str, ...], ...], ...] = ()  # by part, then low and high bytes, four to a word


def fragment_code(tiles: FormatTiles) -> FragmentCode:
    layout, is_scaled = tiles.layout, isinstance(tiles, WgmmaWeightsTiles)
    dtype = tiles.operand.dtype
    if dtype.is_integer:
        return _as_bytes(np.array(layout.form.levels).astype(np.int64).astype(np.uint8))
    if stores_e4m3(layout.form):
        wide = dtype if dtype.size > 1 else F16
        return FragmentCode(_pair(1, wide), fp8_factor=_pair(_E4M3_FACTORS[wide], wide))
    if dtype.is_fp8:
        return _as_bytes(np.array(e4m3_levels(layout.form), np.uint8))
    if layout.cell == 16:
        return _by_addition(layout, dtype, bool(layout.zero or (is_scaled and layout.offsets)))
    # Unless its scale must fit f16 as well, a table lies at the top of that type's narrow range.
    return _by_table(layout, tiles.operand, top_exponent=1 if is_scaled else 15)


def _pair(value: float, dtype: DType) -> str:
    return c_word(int(np.array(value, dtype.numpy).view(np.uint16)) * 0x10001)


def _as_bytes(levels: np.ndarray) -> FragmentCode:
    words = np.resize(levels, 16).view(np.uint32).tolist()
    return FragmentCode("", parts=(tuple(levels.tolist()),), byte_tables=((tuple(map(c_word, words)),),))


def _by_addition(layout: WeightTileLayout, dtype: DType, shifts_rows: bool) -> FragmentCode:
    bits, lowest, mantissa = layout.form.bits, layout.form.levels[0], _MANTISSA_BITS[dtype]
    if bits > mantissa:
        return FragmentCode(_pair(1, dtype), True, shifts_rows, lowest + 128, addends=(_pair(lowest + 128, dtype),))
    places = mantissa // bits if len(layout.planes) == 1 and not shifts_rows else 1
    powers = [2.0 ** (mantissa - place * bits) for place in range(places)]
    return FragmentCode(
        _pair(1, dtype),
        shifts_rows=shifts_rows,
        addend=lowest - powers[0],
        powers=tuple(_pair(power, dtype) for power in powers),
        addends=tuple(_pair(lowest - power, dtype) for power in powers),
    )


def _by_table(layout: WeightTileLayout, operand: MmaOperand, top_exponent: int) -> FragmentCode:
    dtype, rest = operand.dtype, np.array(layout.form.levels, np.float64)
    unit = 1.0
    if dtype == F16 and layout.form.kind != "int8_table":
        unit = math.ldexp(1.0, math.frexp(form_reach(layout.form))[1] - top_exponent)
    rest /= unit
    parts: list[np.ndarray] = []
    while not parts or (rest.any() and len(parts) < _MOST_PARTS and not operand.rounds_levels):
        is_finite = np.isfinite(rest)
        term = np.where(is_finite, np.clip(rest, dtype.low, dtype.high), rest).astype(dtype.numpy)
        parts.append(term.view(np.uint16))
        rest = np.subtract(rest, term.astype(np.float64), out=np.zeros_like(rest), where=is_finite)
    tables = []
    if layout.cell == 4:
        for part in parts:
            low_and_high = np.pad(part, (0, 16 - len(part))).view(np.uint8).reshape(16, 2).T.copy()
            tables.append(tuple(tuple(map(c_word, words)) for words in low_and_high.view(np.uint32).tolist()))
    return FragmentCode(
        _pair(1, dtype), unit=unit, parts=tuple(tuple(part.tolist()) for part in parts), byte_tables=tuple(tables)
    )
