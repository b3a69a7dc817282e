"""The GEMM family: dense rows by one constant matrix of bytes, of FP8, or in a format.

Each kernel depends on as little as it can, so that ops share them.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import astuple, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from kgen.emitters.c.decode import pack_source
from kgen.emitters.c.decoders import byte_decoder, float_decoder, panel_heading
from kgen.emitters.c.digits import carries
from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT, dense_epilogue, extra_slots
from kgen.emitters.c.isa import ISAS, Isa, RegisterTile
from kgen.emitters.c.layer_kernels import (
    SOURCES,
    LayerKernels,
    PackerRunner,
    Variant,
    isa_of,
    part_arrays,
    size_terms,
    sorted_columns,
)
from kgen.emitters.c.method import Blocks, Floats, Integers, Method, method_for
from kgen.emitters.c.packing.formats import CHUNK, aligned_bytes, size_for
from kgen.emitters.c.planner_records import GemmMethod, GemmSet, GemmVariant, RowsSet, RowsVariant
from kgen.emitters.c.records import ColumnOrder
from kgen.emitters.c.strategy import BlockSums
from kgen.emitters.c.unit import kernel_unit, runtime_source
from kgen.emitters.offsets import Folding, fold_offsets, usual_folding
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.errors import TensorError
from kgen.ir.axes import matrix_form
from kgen.ir.compute import INT8, ROW, Compute
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.problem import MatrixShape
from kgen.spec.dtypes import I8, U8, DType

_PACKED_A_NANOSECOND = 16  # weights, by one core
_GEMV_PANELS = 2  # two streams of weights keep more loads in flight than one
_PANELS, _HAS_NAN = (Slot(name, U8, ()) for name in ("@panels", "@has_nan"))
_kept = lru_cache(maxsize=1024)


class GemmFamily:
    name = "gemm"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.is_gemm and op.w.name in constants and matrix_form(op) is not None

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        op, isa, sources = matrix_form(op) or op, ISAS[machine], [runtime_source()]
        sources += packer_kernels(op, isa).variants[0]().values()
        sets = [gemm_kernels(op, isa, next(foldings(op, isa)))]
        for typed in map(op.with_x_dtype, op.x.choices or [op.x.dtype]) if complete else ():
            sets += (gemm_kernels(typed, isa, folding) for folding in foldings(typed, isa))
        variants = (kernels.variants[number] for kernels in sets for number in built_variants(kernels, complete))
        return sources + [source for variant in variants for source in variant().values()]

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        method, arrays = method_for(op, isa), {op.w.name: _panels(op, constants, isa, run)}
        if not isinstance(method, Integers):
            return arrays, {}
        offsets = fold_offsets(op, constants.arrays, method.x_shift, method.w_shift)
        folded = {OFFSET: offsets.offset, COLUMN_SUMS: offsets.column_sums, W_ZERO_POINT: offsets.w_zero_point}
        arrays |= {slot.name: folded[slot] for slot in extra_slots(op, offsets.left) if slot in folded}
        return arrays, {"folding": astuple(offsets.left)}

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        folding = Folding(*packed.facts["folding"]) if "folding" in packed.facts else None
        return gemm_kernels(matrix_form(op) or op, isa_of(packed), folding, sorted_columns(packed))


@lru_cache(maxsize=1024)
def gemm_kernels(op: Op, isa: Isa, folding: Folding | None, columns: tuple[int, bool] | None = None) -> LayerKernels:
    """`folding` is None unless the operands are integers. Its variants are the register tiles, and then the GEMVs."""
    method = method_for(op, isa)
    slots = [op.x.slot, Slot(op.w.name, U8, ()), op.output.slot, *extra_slots(op, folding)]
    gemm = GemmSet(GemmMethod[type(method).__name__.upper()], method.super_block, isa.products)
    gemm.panel_bytes = size_terms(method.panel_terms)
    if isinstance(method, Integers):
        gemm.may_read_in_place = isa.has_dot and not (method.x_shift or (folding and folding.row_sums))
    else:
        gemm.gemv_rows = isa.block_tile.rows
    if columns:
        gemm.order = ColumnOrder(len(slots), *columns)
        slots.append(SOURCES)

    def variant(tile: RegisterTile, is_gemv: bool) -> Variant:
        own = method_for(op, isa, is_gemv)
        record = GemmVariant(is_gemv, *tile, own.lhs_bytes, own.rhs_bytes)
        return record, partial(_sources, op, isa, tile, is_gemv, folding)

    variants = [variant(tile, False) for tile in method.tiles]
    variants += (variant(RegisterTile(rows, _GEMV_PANELS), True) for rows in range(1, gemm.gemv_rows + 1))
    return LayerKernels(op, isa, slots, variants, gemm=gemm)


def built_variants(kernels: LayerKernels, complete: bool) -> list[int]:
    """Those for narrow layers, and GEMVs of several rows, are left to first use unless a build is complete."""
    variants = map(kernels.variant, range(len(kernels.variants)))
    return [number for number, one in enumerate(variants) if complete or not number or (one.is_gemv and one.mr == 1)]


def foldings(op: Op, isa: Isa) -> Iterator[Folding | None]:
    """The usual one first. The zero point and the bias are folded only if `prepare` is given them."""
    method, usual = method_for(op, isa), usual_folding(op)
    if not isinstance(method, Integers):
        yield None
        return
    usual = replace(usual, row_sums=usual.row_sums or bool(method.w_shift))
    zero_points, biases = (usual.x_zero_point, bool(op.x.zero_point)), (False, bool(epilogue(op).bias))
    for zero_point, bias in dict.fromkeys(itertools.product(zero_points, biases)):
        yield Folding(zero_point, usual.row_sums, bias)


@lru_cache(maxsize=1024)
def packer_kernels(op: Op, isa: Isa) -> LayerKernels:
    """Its slots are the panels, a byte that a NaN sets, and the weights: [N, K] bytes, or the arrays of a format."""
    method = method_for(op, isa)
    rows = RowsSet(isa.lanes, _PACKED_A_NANOSECOND, method.super_block, size_terms(method.panel_terms))
    if op.format and not isinstance(method, Integers):
        # A row is first unpacked to a byte for each code, and a word for each entry of each factor.
        rows.unpacked_bytes = size_terms([(1, 1), *((factor.span, 4) for factor in method.layout.form.factors)])
        source = partial(pack_source, op.format, method.layout, isa)
    else:
        source = partial(_byte_packer, isa, isinstance(method, Integers) and bool(method.w_shift))
    slots = _PANELS, _HAS_NAN, *(op.w.parts or [op.w.slot])
    return LayerKernels(None, isa, slots, [(RowsVariant(), lambda: {"run": source()})], rows=rows)


def _panels(op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> np.ndarray:
    assert constants.n is not None
    method, has_nan = method_for(op, isa), np.zeros(1, np.uint8)
    panels = aligned_bytes(-(-constants.n // isa.lanes) * size_for(method.panel_terms, method.super_block, constants.k))
    given = part_arrays(op, constants.blocks) or {op.w.name: constants.arrays[op.w.name].view(np.uint8)}
    arrays = {name: np.ascontiguousarray(array) for name, array in given.items()}
    shape = MatrixShape(1, constants.n, constants.k)
    run(packer_kernels(op, isa), shape, arrays | {_PANELS.name: panels, _HAS_NAN.name: has_nan})
    if op.format and has_nan[0]:
        raise TensorError(f"{op.w.name}: these {op.format.name} weights have a code that is NaN")
    return panels


@_kept
def _byte_packer(isa: Isa, flip: bool) -> Source:
    heading = [f"Packs w: [N, K] of one byte each, into [panel][K group][{isa.lanes} columns][{isa.kr}]."]
    return kernel_unit(["pack_bytes", *["flipped"] * flip], heading, isa, "pack_bytes", flip=flip)


@_kept
def _sources(op: Op, isa: Isa, tile: RegisterTile, is_gemv: bool, folding: Folding | None) -> dict[str, Source]:
    """By the job's name for each function. `folding` is None unless the operands are integers."""
    method = method_for(op, isa, is_gemv)
    pack_lhs = _pack_lhs(method, op.x.dtype, op.x.compute_block, op.x.compute, tile, bool(folding and folding.row_sums))
    sources = {"epilogue": dense_epilogue(op, isa, folding), "pack_lhs": pack_lhs}
    if isinstance(method, Integers):
        return sources | {"microkernel": _integer_microkernel(isa, tile)}
    label = op.format.name if op.format else op.w.dtype.name
    if is_gemv:
        return sources | {"microkernel": _weights(method, label, tile, is_gemv=True)}
    sums = method.strategy.sums if isinstance(method, Blocks) else None
    shared = _block_microkernel(sums, isa, tile) if sums else _float_microkernel(isa, tile)
    return sources | {"pack_rhs": _weights(method, label, tile, is_gemv=False), "microkernel": shared}


def _size(tile: RegisterTile, isa: Isa) -> str:
    return f"{tile.rows}x{tile.panels * isa.lanes}"


@_kept
def _pack_lhs(method: Method, dtype: DType, block: int, compute: Compute, tile: RegisterTile, row_sums: bool) -> Source:
    isa = method.isa
    if isinstance(method, Integers):
        flags = {"flip": bool(method.x_shift), "widens": not isa.has_dot, "row_sums": row_sums}
        heading = [f"Packs rows of x: {dtype}[M, K]."]
        return kernel_unit(["pack_lhs", dtype, *["sums"] * row_sums], heading, isa, "integer_pack_lhs", **flags)
    context: dict[str, Any] = {"dtype": dtype, "block": block, "tile": tile, "compute": compute != INT8 and compute}
    words = ["pack_lhs", dtype, *compute.words, *["rows" if block == ROW else f"block{block}"] * bool(block)]
    heading = [f"Packs rows of x: {dtype}[M, K]{f', quantized to {compute.described(block)}' * bool(block)}."]
    if isinstance(method, Floats):
        return kernel_unit([*words, "f32", f"mr{tile.rows}"], heading, isa, "float_pack_lhs", **context)
    context |= {"sums": method.strategy.sums, "lowest": method.strategy.lowest}
    return kernel_unit([*words, "i8", f"mr{tile.rows}"], heading, isa, "block_pack_lhs", **context)


@_kept
def _integer_microkernel(isa: Isa, tile: RegisterTile) -> Source:
    x_type = I8 if isa.signed_dot else U8
    heading = [
        "Multiplies bytes exactly, into 32-bit sums.",
        f"x: rows of {x_type}{'' if isa.has_dot else ', widened to 16 bits'}",
        f"w: i8[panel][K group][{isa.lanes} columns][{isa.kr}]",
    ]
    context = {"loader": "strided", "tile": tile, "products": "bytes" if isa.has_dot else "words"}
    return kernel_unit(["gemm", f"{x_type}i8", _size(tile, isa)], heading, isa, "microkernel", **context)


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
    """Whether digits go through memory. Otherwise a super-block is written out, which suits only short kernels."""
    is_long = isinstance(method, Floats) or (is_gemv and (tile.rows > 3 or method.isa.registers < 32))
    return method.layout.digits is not None and is_long


@_kept
def _weights(method: Blocks | Floats, label: str, tile: RegisterTile, is_gemv: bool) -> Source:
    """A kernel that reads packed weights: into an RHS block, or straight into the products of a few rows."""
    isa, kind = method.isa, "i8" if isinstance(method, Blocks) else "f32"
    words = ["gemv" if is_gemv else "pack_rhs", label, kind, _size(tile, isa)]
    summary = f"Decodes {label} to {kind}{', and multiplies it at once' if is_gemv else ', into an RHS block'}."
    heading = [summary, panel_heading(method.layout)]
    context = {"tile": tile, "layout": method.layout, "is_gemv": is_gemv}
    context["is_spread"] = _is_spread(method, tile, is_gemv)
    if method.layout.digits:
        context["carries"] = carries(method.layout.digits, method.isa)
    if isinstance(method, Floats):
        template, chains = "float_gemv" if is_gemv else "float_pack_rhs", max(1, 4 // tile.rows)
        return kernel_unit(words, heading, isa, template, decoder=float_decoder(method), chains=chains, **context)
    strategy = method.strategy
    context |= {"decoder": byte_decoder(strategy), "strategy": strategy, "sums": strategy.sums}
    template = "block_microkernel" if is_gemv else "block_pack_rhs"
    return kernel_unit(words, heading, isa, template, **_unrolling(strategy.sums), **context)
