"""The kernels of a dense GEMM. Each depends on as little as it can, so that ops share them."""

import math
from functools import lru_cache, partial
from typing import Any

from kgen.emitters.c.codebooks import Lookups
from kgen.emitters.c.decode import pack_source
from kgen.emitters.c.decoders import byte_decoder, float_decoder, panel_heading
from kgen.emitters.c.digits import carries
from kgen.emitters.c.isa import Isa, RegisterTile
from kgen.emitters.c.layer_kernels import LayerKernels, size_terms
from kgen.emitters.c.method import PAIRS_KC, PAIRS_TILE, Blocks, Floats, Integers, Method, Pairs, method_for
from kgen.emitters.c.packing.formats import CHUNK
from kgen.emitters.c.planner_records import RowsSet, RowsVariant
from kgen.emitters.c.strategy import BlockSums
from kgen.emitters.c.unit import kernel_unit
from kgen.emitters.offsets import Folding
from kgen.emitters.source import Source
from kgen.ir.compute import INT8, ROW, Compute
from kgen.ir.op import Op, Slot
from kgen.spec.dtypes import I8, U8, DType

_PACKED_A_NANOSECOND = 16  # weights, by one core
_GEMV_PANELS = 2  # two streams of weights keep more loads in flight than one
PANELS, HAS_NAN = (Slot(name, U8, ()) for name in ("@panels", "@has_nan"))
_kept = lru_cache(maxsize=1024)


def register_tiles(op: Op, isa: Isa) -> list[tuple[RegisterTile, bool]]:
    """Of a matmul, each with whether it is that of a GEMV. Those come last, one for each count of rows from 1."""
    method = method_for(op, isa)
    if isinstance(method, Pairs):  # one packed row serves both
        return [(PAIRS_TILE, False), (PAIRS_TILE._replace(rows=1), True)]
    counts = () if isinstance(method, Integers) else range(1, isa.gemv_rows + 1)
    gemvs = (RegisterTile(rows, isa.row_panels if rows == 1 else _GEMV_PANELS) for rows in counts)
    return [*((tile, False) for tile in method.tiles), *((tile, True) for tile in gemvs)]


@lru_cache(maxsize=1024)
def packer_kernels(op: Op, isa: Isa) -> LayerKernels:
    """Its slots are the panels, a byte that a NaN sets, and the weights: [N, K] bytes, or the arrays of a format."""
    method = method_for(op, isa)
    rows = RowsSet(isa.lanes, _PACKED_A_NANOSECOND, method.super_block, size_terms(method.panel_terms))
    if op.format and not isinstance(method, Integers):
        # A row is first unpacked to a byte for each code, and a word for each entry of each factor.
        rows.unpacked_bytes = size_terms([(1, 1), *((factor.span, 4) for factor in method.layout.stored)])
        source = partial(pack_source, op.format, method.layout, isa)
    else:
        is_integer, is_pairs = isinstance(method, Integers), isinstance(method, Pairs)
        kr = method.super_block if is_integer and not is_pairs else isa.kr if op.w.dtype.size == 1 else 1
        flip = isinstance(method, Integers) and bool(method.w_shift)
        source = partial(_plain_packer, isa, op.w.dtype.size, kr, flip, is_pairs)
    slots = PANELS, HAS_NAN, *(op.w.parts or [op.w.slot])
    return LayerKernels(None, isa, slots, [(RowsVariant(), lambda: {"run": source()})], rows=rows)


@_kept
def _plain_packer(isa: Isa, size: int, kr: int, flip: bool, has_head: bool) -> Source:
    heading = [f"Packs w: [N, K] of {8 * size} bits each, into [panel][K group][{isa.lanes} columns][{kr}]."]
    words = ["pack", f"{8 * size}bit", *["flipped"] * flip, *["pairs"] * has_head]
    return kernel_unit(words, heading, isa, "pack_bytes", size=size, kr=kr, flip=flip, has_head=has_head)


@_kept
def sum_slots_source(dtype: DType, isa: Isa) -> Source:
    heading = [f"Adds up one token's terms, f32[slots][N], in the order of the slots, into y: {dtype}[tokens, N]."]
    return kernel_unit(["sum_slots", dtype], heading, isa, "sum_slots", dtype=dtype)


def lhs_source(op: Op, isa: Isa, tile: RegisterTile, is_gemv: bool, folding: Folding | None) -> Source:
    """`folding` is None unless the operands are integers."""
    method = method_for(op, isa, is_gemv)
    return _pack_lhs(method, op.x.dtype, op.x.compute_block, op.x.compute, tile, bool(folding and folding.row_sums))


@_kept
def product_sources(op: Op, isa: Isa, tile: RegisterTile, is_gemv: bool) -> dict[str, Source]:
    """By the job's name for each function."""
    method = method_for(op, isa, is_gemv)
    if isinstance(method, Pairs):
        return _pairs_kernels(isa, tile, is_gemv)
    if isinstance(method, Integers):
        return {"microkernel": _integer_microkernel(isa, tile, method.x_element)}
    label = op.format.name if op.format else op.w.dtype.name
    if is_gemv:
        return {"microkernel": _weights(method, label, tile, is_gemv=True)}
    sums = method.strategy.sums if isinstance(method, Blocks) else None
    shared = _block_microkernel(sums, isa, tile) if sums else _float_microkernel(isa, tile)
    return {"pack_rhs": _weights(method, label, tile, is_gemv=False), "microkernel": shared}


def _size(tile: RegisterTile, isa: Isa) -> str:
    return f"{tile.rows}x{tile.panels * isa.lanes}"


@_kept
def _pack_lhs(method: Method, dtype: DType, block: int, compute: Compute, tile: RegisterTile, row_sums: bool) -> Source:
    isa = method.isa
    if isinstance(method, Integers):
        flags = {"flip": bool(method.x_shift), "row_sums": row_sums, "is_signed": method.x_element == I8}
        heading = [f"Packs rows of x: {dtype}[M, K]."]
        if isinstance(method, Pairs):
            return kernel_unit(["pack_lhs", dtype, "pairs"], heading, isa, "pairs/pack_lhs", tile=tile, **flags)
        return kernel_unit(["pack_lhs", dtype, *["sums"] * row_sums], heading, isa, "integer_pack_lhs", **flags)
    context: dict[str, Any] = {"dtype": dtype, "block": block, "tile": tile, "compute": compute != INT8 and compute}
    words = ["pack_lhs", dtype, *compute.words, *["rows" if block == ROW else f"block{block}"] * bool(block)]
    heading = [f"Packs rows of x: {dtype}[M, K]{f', quantized to {compute.described(block)}' * bool(block)}."]
    if isinstance(method, Floats):
        return kernel_unit([*words, "f32", f"mr{tile.rows}"], heading, isa, "float_pack_lhs", **context)
    context |= {"sums": method.strategy.sums, "lowest": method.strategy.lowest}
    return kernel_unit([*words, "i8", f"mr{tile.rows}"], heading, isa, "block_pack_lhs", **context)


@_kept
def _integer_microkernel(isa: Isa, tile: RegisterTile, x_type: DType) -> Source:
    heading = [
        "Multiplies bytes exactly, into 32-bit sums.",
        f"x: rows of {x_type}",
        f"w: i8[panel][K group][{isa.lanes} columns][{isa.byte_step.kr}]",
    ]
    context = {"loader": "strided", "tile": tile, "products": "bytes"}
    if isa.byte_step.rows > 1:
        context["products"] = "matrix_bytes" if x_type == I8 else "matrix_mixed_bytes"
    return kernel_unit(["gemm", f"{x_type}i8", _size(tile, isa)], heading, isa, "microkernel", **context)


@_kept
def _pairs_kernels(isa: Isa, tile: RegisterTile, is_gemv: bool) -> dict[str, Source]:
    def kernel(name: str, template: str, summary: str) -> Source:
        heading = [summary, f"w: a head, and then i8[K group][{isa.lanes} columns][{isa.kr}], for each panel"]
        return kernel_unit([name, "u8i8", _size(tile, isa)], heading, isa, f"pairs/{template}", tile=tile, kc=PAIRS_KC)

    if is_gemv:
        return {"microkernel": kernel("gemv", "gemv", "Multiplies one row of bytes exactly, into 32-bit sums.")}
    return {
        "pack_rhs": kernel("pack_rhs", "pack_rhs", "Sorts the steps of an RHS block by the instructions they need."),
        "microkernel": kernel("gemm", "microkernel", "Multiplies bytes exactly, into 32-bit sums."),
    }


@_kept
def _float_microkernel(isa: Isa, tile: RegisterTile) -> Source:
    heading = [
        "Multiplies packed activations by decoded weights.",
        f"x: f32[chunk of K][{tile.rows} rows][{CHUNK}]",
        f"w: f32[K][{tile.panels * isa.lanes} columns]",
    ]
    context = {"loader": "packed", "tile": tile, "products": "floats"}
    return kernel_unit(["gemm", "f32", _size(tile, isa)], heading, isa, "microkernel", **context)


def _unrolling(sums: BlockSums) -> dict[str, int]:
    """The K groups of a sub-block, and the sub-blocks, that one turn of a loop takes: a chunk, where they divide so."""
    run = max(run for run in range(1, 9) if sums.sub_block // sums.kr % run == 0 and run % sums.products.run == 0)
    return {"run": run, "turn": math.gcd(CHUNK, sums.block) // sums.sub_block if CHUNK % sums.sub_block == 0 else 1}


@_kept
def _block_microkernel(sums: BlockSums, isa: Isa, tile: RegisterTile) -> Source:
    words = ["gemm", "i8", f"block{sums.sub_block}", _size(tile, isa)]
    heading = ["Multiplies int8 activations (x_super_block) by weights that were decoded to bytes (w_super_block)."]
    return kernel_unit(
        words, heading, isa, "block_microkernel", tile=tile, sums=sums, is_gemv=False, **_unrolling(sums)
    )


def _is_spread(method: Blocks | Floats, tile: RegisterTile, is_gemv: bool) -> bool:
    """Whether codes go through memory. Otherwise a super-block of digits is written out, which suits short kernels."""
    is_long = isinstance(method, Floats) or (is_gemv and (tile.rows > 3 or method.isa.registers < 32))
    return bool(method.layout.codebooks) or (method.layout.digits is not None and is_long)


def _weights_context(method: Blocks | Floats, is_spread: bool) -> dict[str, Any]:
    context: dict[str, Any] = {"layout": method.layout, "is_spread": is_spread}
    if method.layout.digits:
        context["carries"] = carries(method.layout.digits, method.isa)
    if method.layout.codebooks:
        context["lookups"] = Lookups(method.layout, method.isa)
    return context


@_kept
def picked_rows_source(method: Floats, label: str) -> Source:
    heading = [f"Decodes rows of {label} to f32, each from its lane of a panel.", panel_heading(method.layout)]
    context = _weights_context(method, _is_spread(method, method.tiles[0], False))
    words = ["picked_rows", label]
    return kernel_unit(
        words, heading, method.isa, "picked_rows", decoder=float_decoder(method), is_gemv=False, **context
    )


@_kept
def _weights(method: Blocks | Floats, label: str, tile: RegisterTile, is_gemv: bool) -> Source:
    """A kernel that reads packed weights: into an RHS block, or straight into the products of a few rows."""
    isa, kind = method.isa, "i8" if isinstance(method, Blocks) else "f32"
    words = ["gemv" if is_gemv else "pack_rhs", label, kind, _size(tile, isa)]
    summary = f"Decodes {label} to {kind}{', and multiplies it at once' if is_gemv else ', into an RHS block'}."
    heading = [summary, panel_heading(method.layout)]
    context = {"tile": tile, "is_gemv": is_gemv} | _weights_context(method, _is_spread(method, tile, is_gemv))
    if isinstance(method, Floats):
        template, chains = "float_gemv" if is_gemv else "float_pack_rhs", min(4, 8 // tile.rows)
        return kernel_unit(
            words, heading, isa, template, decoder=float_decoder(method, is_gemv), chains=chains, **context
        )
    strategy = method.strategy
    context |= {"decoder": byte_decoder(strategy), "strategy": strategy, "sums": strategy.sums}
    template = "block_microkernel" if is_gemv else "block_pack_rhs"
    return kernel_unit(words, heading, isa, template, **_unrolling(strategy.sums), **context)
