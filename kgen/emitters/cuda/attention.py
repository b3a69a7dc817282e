"""What attention's templates need besides their tiles."""

from typing import Any, NamedTuple

from kgen.emitters.block_decoder import BlockDecoder
from kgen.emitters.cuda.schedule.attention.tiles import AttentionTiles
from kgen.emitters.cuda.unpack import UnpackTiles
from kgen.emitters.literals import literal
from kgen.ir import compute
from kgen.ir.attention import CHECKED_TABLES
from kgen.spec.dtypes import F32
from kgen.spec.format import Format


class CacheCode(NamedTuple):
    """Expressions for code `i` of the unpacked block `u`, after the decoder's terms."""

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
    if not (decoder.has_table or decoder.has_nan) and abs(form.levels[0]) < 2**22:  # conversions issue slowly
        level = f"(__uint_as_float(0x4b000000 | u.codes[i]) - {literal(2**23 - form.levels[0])})"
    offset = "-zero * scale" if form.zero else "offset" if form.offsets else "0"
    return CacheCode(decoder, decoder.weight(level), whole_level, offset)


def attention_context(tiles: AttentionTiles) -> dict[str, Any]:
    codes = {name: _cache_code(product.format) for name, product in tiles.sides.items() if product.format}
    return {"codes": codes, "checked_tables": CHECKED_TABLES, "whole_row": compute.ROW} | {
        "code_types": compute.CODE_TYPES,
        "least_power": compute.LEAST_POWER,
    }
