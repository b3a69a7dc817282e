"""The units that a job is put together from. Each depends on as little as it can, so that ops share them."""

import math
from functools import cache, lru_cache

from kgen.emitters.c import epilogue as c_epilogue
from kgen.emitters.c.decoders import byte_decoder, float_decoder
from kgen.emitters.c.digits import carries
from kgen.emitters.c.isa import ISAS, Isa, RegisterTile
from kgen.emitters.c.job import ALIGNMENT, MOST_THREADS
from kgen.emitters.c.method import Blocks, Floats, Integers, Method, method_for
from kgen.emitters.c.packing.formats import CHUNK, KR
from kgen.emitters.c.strategy import BlockSums
from kgen.emitters.c.unit import unit
from kgen.emitters.source import Source
from kgen.ir.op import Op
from kgen.packing.offsets import Folding
from kgen.spec.dtypes import DType

_kept = lru_cache(maxsize=1024)


@cache
def runtime_source() -> Source:
    summary = "The thread pool, and the loops around the kernels."
    return unit("runtime", summary, ISAS["portable"], "runtime", most_threads=MOST_THREADS, alignment=ALIGNMENT)


@_kept
def matmul_sources(
    op: Op, isa: Isa, tile: RegisterTile, is_gemv: bool, folding: Folding | None, in_place: bool = False
) -> dict[str, Source]:
    """By the job's name for each function. `folding` is None unless the operands are integers."""
    method = method_for(op, isa, is_gemv)
    code = c_epilogue.matmul_code(op, folding)
    sources = {"finish": unit(f"finish_{op.output.dtype}", "Turns sums into outputs.", isa, "epilogue", code=code)}
    if not in_place:
        sources["load"] = _load(method, op.x.dtype, op.x.compute_block, tile, bool(folding and folding.row_sums))
    if isinstance(method, Integers):
        return sources | {"multiply": _integer_tile(method, tile)}
    label = op.format.name if op.format else op.w.dtype.name
    if is_gemv:
        return sources | {"multiply": _weights(method, label, tile, is_gemv=True)}
    shared = _block_tile(method.strategy.sums, isa, tile) if isinstance(method, Blocks) else _float_tile(isa, tile)
    return sources | {"decode": _weights(method, label, tile, is_gemv=False), "multiply": shared}


def _size(tile: RegisterTile, isa: Isa) -> str:
    return f"{tile.rows}x{tile.panels * isa.lanes}"


@_kept
def _load(method: Method, dtype: DType, block: int, tile: RegisterTile, row_sums: bool) -> Source:
    isa = method.isa
    if isinstance(method, Integers):
        flags = {"flip": bool(method.x_shift), "words": not isa.has_dot, "row_sums": row_sums}
        return unit(f"load_{dtype}", "Readies rows of integers.", isa, "integer_pack_lhs", **flags)
    context = {"dtype": dtype, "block": block, "tile": tile}
    if isinstance(method, Floats):
        return unit(f"load_{dtype}_rows{tile.rows}", "Readies rows as float32.", isa, "float_pack_lhs", **context)
    name, summary = f"quantize_{dtype}_block{block}_rows{tile.rows}", "Quantizes rows to int8."
    return unit(
        name, summary, isa, "block_pack_lhs", sums=method.strategy.sums, lowest=method.strategy.lowest, **context
    )


@_kept
def _integer_tile(method: Integers, tile: RegisterTile) -> Source:
    name = f"tile_integer_{_size(tile, method.isa)}"
    return unit(name, "Multiplies bytes exactly.", method.isa, "integer_tile", tile=tile, products=method.products)


def _unrolling(sums: BlockSums) -> dict[str, int]:
    """The K groups of a piece, and the pieces, that one turn of a loop takes: a chunk, where they divide so."""
    run = max(run for run in range(1, 9) if sums.piece // KR % run == 0 and run % sums.products.run == 0)
    return {"run": run, "turn": math.gcd(CHUNK, sums.block) // sums.piece if CHUNK % sums.piece == 0 else 1}


@_kept
def _block_tile(sums: BlockSums, isa: Isa, tile: RegisterTile) -> Source:
    name, summary = f"tile_piece{sums.piece}_{_size(tile, isa)}", "Multiplies decoded bytes by int8 activations."
    return unit(name, summary, isa, "block_tile", tile=tile, sums=sums, is_gemv=False, **_unrolling(sums))


@_kept
def _float_tile(isa: Isa, tile: RegisterTile) -> Source:
    return unit(f"tile_float_{_size(tile, isa)}", "Multiplies decoded floats.", isa, "float_tile", tile=tile)


def _is_spread(method: Blocks | Floats, tile: RegisterTile, is_gemv: bool) -> bool:
    """Whether digits go through memory. Otherwise a whole record is written out, which suits only short kernels."""
    is_long = isinstance(method, Floats) or (is_gemv and (tile.rows > 3 or method.isa.registers < 32))
    return method.layout.digits is not None and is_long


@_kept
def _weights(method: Blocks | Floats, label: str, tile: RegisterTile, is_gemv: bool) -> Source:
    """A kernel that reads packed weights: into an RHS block, or straight into the products of a few rows."""
    kind = "bytes" if isinstance(method, Blocks) else "floats"
    name = f"gemv_{label}_{kind}_rows{tile.rows}" if is_gemv else f"decode_{label}_{kind}"
    summary = f"Decodes {label} to {kind}{', and multiplies them at once' if is_gemv else ''}."
    context = {"tile": tile, "layout": method.layout, "is_gemv": is_gemv}
    context["is_spread"] = _is_spread(method, tile, is_gemv)
    if method.layout.digits:
        context["carries"] = carries(method.layout.digits, method.isa)
    if isinstance(method, Floats):
        template, chains = "float_gemv" if is_gemv else "float_decode", max(1, 4 // tile.rows)
        return unit(name, summary, method.isa, template, decoder=float_decoder(method), chains=chains, **context)
    strategy = method.strategy
    context |= {"decoder": byte_decoder(strategy), "strategy": strategy, "sums": strategy.sums}
    template = "block_tile" if is_gemv else "block_decode"
    return unit(name, summary, method.isa, template, **_unrolling(strategy.sums), **context)
