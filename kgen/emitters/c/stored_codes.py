"""C expressions that read a block as its format stores it: its floats, and its levels a vector at a time."""

import numpy as np

from kgen.emitters.block_decoder import BlockDecoder
from kgen.emitters.c.decoders import CONVERSIONS
from kgen.formats.normal import reduction
from kgen.formats.recipe import Join, Read, Remap, Step
from kgen.spec.format import Format
from kgen.spec.format_bits import type_values
from kgen.spec.format_layout import Field

_SIGN = 0x80
_MOST_WRITTEN_OUT = 256  # weights of a block that is decoded with no loop


def stored_float(float_type: str, stored: str) -> str:
    """As `BlockDecoder` takes it."""
    if float_type == "f16":
        return f"half_value({stored})"
    return f"({CONVERSIONS.get(float_type, '(vf)')}(splat_bits({stored})))[0]"


def _in_vectors(decoder: BlockDecoder, lanes: int) -> bool:
    return decoder.real == "float" and decoder.group % lanes == 0


def unpacked_levels(decoder: BlockDecoder, lanes: int) -> str | None:
    """The `vf` from code `i` of the unpacked block `u`. None if the weights must be worked out one at a time."""
    levels = decoder.form.levels
    if decoder.has_nan or not _in_vectors(decoder, lanes):
        return None
    if decoder.has_table:
        return f"look_up_floats(levels, {len(levels)}, widen8(u.codes + i))"
    return f"to_float(widen8(u.codes + i) + {int(levels[0])})"


def stored_levels(decoder: BlockDecoder, lanes: int) -> list[str] | None:
    """A `vf` for each vector of a block, whose part p starts at `at[p]`. None if the codes must be unpacked first."""
    fmt, plan = decoder.reader.fmt, reduction(decoder.reader.fmt)
    form, codes, firsts = plan.form, plan.codes, range(0, fmt.weights, lanes)
    if not (_in_vectors(decoder, lanes) and codes.entries == fmt.weights <= _MOST_WRITTEN_OUT):
        return None
    source = codes.source if isinstance(codes, Remap) and codes.width == 1 else codes
    if isinstance(source, Read) and _are_bytes(source.field):
        field, places = source.field, [_address(fmt, source.field, source.field.start // 8 + first) for first in firsts]
        if form.kind == "affine" and isinstance(codes, Remap) and _flipped_bits(codes) == _SIGN == -form.levels[0]:
            return [f"to_float(widen8_signed({place}))" for place in places]
        if field.type in ("e4m3", "e5m2") and _is_own_value(field, codes, form.levels):
            return [f"from_{field.type}(widen8({place}))" for place in places]
    vectors = [_codes(fmt, codes, first, lanes) for first in firsts]
    if None in vectors or plan.invalid_code is not None:
        return None
    if form.kind != "affine":
        return [f"look_up_floats(levels, {len(form.levels)}, {vector})" for vector in vectors]
    return [f"to_float({vector} + {int(form.levels[0])})".replace(" + 0)", ")") for vector in vectors]


def _are_bytes(field: Field) -> bool:
    return field.axes == ((field.count, 8),) and field.bits == 8 and field.start % 8 == 0


def _is_own_value(field: Field, codes: Step, levels: tuple[float, ...]) -> bool:
    """Whether each finite number of the field is its own level, and the others have none."""
    table = codes.table if isinstance(codes, Remap) else range(len(levels))
    found = np.array([*levels, np.nan])[np.minimum(table, len(levels))]
    return np.array_equal(found, type_values(field.type), equal_nan=True)


def _flipped_bits(step: Remap) -> int | None:
    is_flip = step.width == 1 and all(entry == index ^ step.table[0] for index, entry in enumerate(step.table))
    return step.table[0] if is_flip else None


def _address(fmt: Format, field: Field, byte: int) -> str:
    return f"at[{fmt.parts.index(fmt.part_of(field))}] + {byte}"


def _codes(fmt: Format, step: Step, first: int, lanes: int) -> str | None:
    if step.entries != fmt.weights:
        return None
    match step:
        case Read(field) if field.type != "trit":
            return _bits(fmt, field, field.positions[first : first + lanes])
        case Remap(source) if (flipped := _flipped_bits(step)) is not None:
            stored = _codes(fmt, source, first, lanes)
            return stored and f"({stored} ^ {flipped})"
        case Join(low, high):
            below, above = (_codes(fmt, part, first, lanes) for part in (low, high))
            return below and above and f"({below} + {above} * {low.size})"
    return None


def _bits(fmt: Format, field: Field, positions: np.ndarray) -> str | None:
    """They lie at one place in neighbouring bytes, or all in one word of the block."""
    (byte, shift), mask = divmod(int(positions[0]), 8), f" & {(1 << field.bits) - 1}"
    if (np.diff(positions) == 8).all() and shift + field.bits <= 8:
        return f"(widen8({_address(fmt, field, byte)}){f' >> {shift}' * bool(shift)}{mask * (shift + field.bits < 8)})"
    byte = min(int(positions.min()) // 8, fmt.part_of(field).block_bytes - 4)
    if byte < 0 or positions.max() + field.bits > 8 * byte + 32:
        return None
    shifts = ", ".join(str(position - 8 * byte) for position in positions)
    return f"(splat_word({_address(fmt, field, byte)}) >> (vu){{{shifts}}}{mask})"
