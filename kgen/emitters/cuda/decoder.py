"""From the stored factors of a weight tile to each sub-block's scale and offset, as lines of CUDA."""

from dataclasses import dataclass

from kgen.emitters.cuda.literals import c_float, c_word
from kgen.emitters.cuda.packing.forms import BlockScales
from kgen.emitters.cuda.packing.weight_tiles import FactorEntry, FactorGroup, WeightTileLayout
from kgen.formats.exactness import is_exact_in_float32
from kgen.formats.form import Factor, Term

_READERS = {"f32": "__uint_as_float({})", "bf16": "__uint_as_float(({}) << 16)"}


@dataclass(frozen=True)
class PartCode:
    member: str  # of Weight tile
    size: int
    offset: int
    record: str  # the index of this lane's


@dataclass(frozen=True)
class DecoderCode:
    parts: tuple[PartCode, ...]
    masks: tuple[str, ...]  # for each plane, its bits in every cell of a vector
    tables: tuple[Factor, ...]
    float_types: tuple[str, ...]
    real: str
    lines: tuple[str, ...]
    block_scales: tuple[str, ...]  # for rows g and g + 8, the word of those that a lane stores for the tensor cores


def decoder_code(
    layout: WeightTileLayout, exact: bool, level_unit: float = 1.0, block_scales: BlockScales | None = None
) -> DecoderCode:
    """With `exact`, a weight is rounded only once. `level_unit` is what the levels were divided by."""
    form = layout.form
    scale = block_scales.rest if block_scales else Term(form.scale.constant * level_unit, form.scale.factors)
    fits_float = len(layout.offsets) <= 1 and all(map(is_exact_in_float32, (scale, *layout.offsets)))
    real = "double" if exact and not fits_float else "float"
    every_cell = sum(1 << bit for bit in range(0, 32, layout.cell))
    return DecoderCode(
        parts=tuple(
            PartCode(_member(record, part.first), part.size, part.offset, _record_index(record))
            for record in layout.records
            for part in record.parts
        ),
        masks=tuple(c_word((2**plane.width - 1 << plane.low_bit) * every_cell) for plane in layout.planes),
        tables=tuple(factor for factor in form.factors if factor.table),
        float_types=tuple(factor.float_type for factor in form.factors if factor.float_type),
        real=real,
        lines=(*_factor_lines(layout), "Scales scales;", *_sub_block_lines(layout, scale, real)),
        block_scales=tuple(_scale_word(layout, block_scales.factor, half) for half in range(2) if block_scales),
    )


def _scale_word(layout: WeightTileLayout, factor: Factor, half: int) -> str:
    return " | ".join(
        f"({_stored_bits(record, entry)}) << {entry.index * factor.bits}"
        for record in layout.records
        for entry in record.entries
        if (entry.factor, entry.half) == (factor, half)
    )


def _member(record: FactorGroup, first_byte: int) -> str:
    return f"{({4: 'own', 2: 'pair', 1: 'row'})[record.owners]}_bits{first_byte}"


def _record_index(record: FactorGroup) -> str:
    return "lane" if record.owners == 4 else f"lane / {4 // record.owners}"


def _variable(factor: Factor, index: int, half: int) -> str:
    return f"{factor.name}_{index}_{half}"


def _stored_bits(record: FactorGroup, entry: FactorEntry) -> str:
    end = entry.bit + entry.factor.bits
    parts = [part for part in record.parts if entry.bit < 8 * (part.first + part.size) and 8 * part.first < end]
    shifts = ((f"weight_tile.{_member(record, part.first)}", entry.bit - 8 * part.first) for part in parts)
    joined = " | ".join(word if not by else f"{word} >> {by}" if by > 0 else f"{word} << {-by}" for word, by in shifts)
    if end == 8 * (parts[-1].first + parts[-1].size):
        return joined
    return f"{joined if len(parts) == 1 else f'({joined})'} & {2**entry.factor.bits - 1:#x}"


def _factor_lines(layout: WeightTileLayout) -> list[str]:
    lines = []
    for record in layout.records:
        for entry in record.entries:
            factor, bits = entry.factor, _stored_bits(record, entry)
            if factor.float_type:
                value = _READERS.get(factor.float_type, f"scale_from_{factor.float_type}({{}})").format(bits)
            elif factor.table:
                value = f"{factor.name}_table[{bits}]"
            elif abs(factor.low) < 2**22:
                # A whole number in the mantissa of 2^23 costs less than a conversion.
                value = f"__uint_as_float({bits} | 0x4b000000) - {c_float(2**23 - factor.low)}"
            else:
                value = f"float(int({bits}) + {factor.low})"
            lines.append(f"const float {_variable(factor, entry.index, entry.half)} = {value};")
    return lines


def _sub_block_lines(layout: WeightTileLayout, scale: Term, real: str) -> list[str]:
    counts = dict(layout.counts)

    def value(factor: Factor, sub_block: int, half: int) -> str:
        variable = _variable(factor, sub_block * counts[factor] // layout.sub_blocks, half)
        return f"({real}(1) / {variable})" if factor.divides else variable

    def product(term: Term, sub_block: int, half: int) -> str:
        constant = term.constant_for_halves
        first = [repr(constant)] if real == "double" else [c_float(constant)] if constant != 1 else []
        return " * ".join([*first, *(value(factor, sub_block, half) for factor in term.factors)]) or "1.0f"

    lines = []
    for sub_block in range(layout.lane_sub_blocks):
        for half in range(2):
            at = f"[{sub_block}][{half}]"
            lines.append(f"scales.scale{at} = {product(scale, sub_block, half)};")
            if layout.offsets:
                lines.append(f"scales.offset{at} = {' + '.join(product(t, sub_block, half) for t in layout.offsets)};")
            if layout.zero:
                lines.append(f"scales.zero{at} = {value(layout.zero, sub_block, half)};")
    return lines
