"""What attention's templates need besides their tiles."""

from typing import Any, NamedTuple

from kgen.emitters.block_decoder import BlockDecoder
from kgen.emitters.cuda.schedule.attention.tiles import AttentionTiles
from kgen.emitters.cuda.unpack import UnpackTiles
from kgen.emitters.literals import literal
from kgen.formats.exactness import is_exact_in_float32
from kgen.ir import compute
from kgen.ir.attention import CHECKED_TABLES
from kgen.spec.dtypes import F32
from kgen.spec.format import Format


class CacheCode(NamedTuple):
    """Expressions for code `i` of the unpacked block `u`, after the decoder's terms. `exponent` is that of 2^bits."""

    decoder: BlockDecoder
    value: str
    whole_level: str
    offset: str


def _cache_code(fmt: Format) -> CacheCode:
    decoder = UnpackTiles(fmt, F32).decoder
    form, reader, level = decoder.form, decoder.reader, decoder.level
    # Only constant indices keep a block in registers, and let the compiler drop what a piece does not need.
    reader.statements = [line.replace("for (unsigned", "UNROLL for (unsigned") for line in reader.statements]
    whole_level = f"(int){level}" if decoder.has_table else f"u.codes[i] + {int(form.levels[0])}"
    offset = "-zero * scale" if form.zero else "offset" if form.offsets else "0"
    return CacheCode(decoder, _value(decoder), whole_level, offset)


def _value(decoder: BlockDecoder) -> str:
    """Conversions from integers issue slowly, so a code becomes the top of a float's mantissa instead."""
    form = decoder.form
    excess = 2**form.bits - form.levels[0]
    if decoder.has_table or decoder.has_nan or abs(excess) >= 2**22:
        return decoder.weight(decoder.level)
    lifted = f"__uint_as_float(exponent | u.codes[i] << {23 - form.bits})"
    if not form.offsets and is_exact_in_float32(form.scale, (excess,)):
        return f"fmaf({lifted}, scale, {literal(-excess)} * scale)"
    return decoder.weight(f"({lifted} - {literal(excess)})")


def attention_context(tiles: AttentionTiles) -> dict[str, Any]:
    codes = {name: _cache_code(product.format) for name, product in tiles.sides.items() if product.format}
    quantizing = {"whole_row": compute.ROW, "code_types": compute.CODE_TYPES, "least_power": compute.LEAST_POWER}
    return {"codes": codes, "checked_tables": CHECKED_TABLES, **quantizing}
