"""Dense rows by one constant matrix of bytes, of FP8, or in a format."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import astuple, replace
from functools import lru_cache, partial

import numpy as np

from kgen.emitters.c.decode import pack_source
from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT, extra_slots
from kgen.emitters.c.families.family import PackerRunner, isa_of
from kgen.emitters.c.gemm import matmul_sources, runtime_source
from kgen.emitters.c.isa import ISAS, Isa, RegisterTile
from kgen.emitters.c.layer_kernels import SOURCES, LayerKernels, Variant, part_arrays, size_terms, sorted_columns
from kgen.emitters.c.method import Integers, method_for
from kgen.emitters.c.packing.formats import PanelLayout, aligned_bytes, pack_bytes
from kgen.emitters.c.planner_records import GemmMethod, GemmSet, GemmVariant, RowsSet, RowsVariant
from kgen.emitters.c.records import ColumnOrder
from kgen.emitters.offsets import Folding, fold_offsets, usual_folding
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.errors import TensorError
from kgen.ir.axes import matrix_form
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.problem import MatrixShape
from kgen.spec.dtypes import U8

PACKED_A_NANOSECOND = 16  # weights, by one core
_GEMV_PANELS = 2  # two streams of weights keep more loads in flight than one
_PANELS, _HAS_NAN = (Slot(name, U8, ()) for name in ("@panels", "@has_nan"))


class GemmFamily:
    name = "gemm"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.is_gemm and op.w.name in constants and matrix_form(op) is not None

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        op, isa, sources = matrix_form(op) or op, ISAS[machine], [runtime_source()]
        sources += packer_kernels(op, isa).variants[0]().values() if op.format else ()
        sets = [gemm_kernels(op, isa, next(foldings(op, isa)))]
        for typed in map(op.with_x_dtype, op.x.choices or [op.x.dtype]) if complete else ():
            sets += (gemm_kernels(typed, isa, folding) for folding in foldings(typed, isa))
        variants = (kernels.variants[number] for kernels in sets for number in built_variants(kernels, complete))
        return sources + [source for variant in variants for source in variant().values()]

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        method = method_for(op, isa)
        if op.format and not isinstance(method, Integers):
            return {op.w.name: _pack_format(op, method.layout, constants, isa, run)}, {}
        flip = isinstance(method, Integers) and bool(method.w_shift)
        padded_k = constants.k + -constants.k % method.super_block
        arrays = {op.w.name: pack_bytes(constants.arrays[op.w.name], isa.lanes, padded_k, flip)}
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
        return record, partial(matmul_sources, op, isa, tile, is_gemv, folding)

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
    """For weights in a format. A row is unpacked to a byte for each code, and a word for each entry of each factor."""
    fmt, method = op.format, method_for(op, isa)
    assert fmt is not None and not isinstance(method, Integers)
    layout = method.layout
    unpacked = size_terms([(1, 1), *((factor.span, 4) for factor in layout.form.factors)])
    rows = RowsSet(isa.lanes, PACKED_A_NANOSECOND, layout.super_block, size_terms(layout.panel_terms), unpacked)
    variant = RowsVariant(), lambda: {"run": pack_source(fmt, layout, isa)}
    return LayerKernels(None, isa, [_PANELS, _HAS_NAN, *op.w.parts], [variant], rows=rows)


def _pack_format(op: Op, layout: PanelLayout, constants: Constants, isa: Isa, run: PackerRunner) -> np.ndarray:
    assert op.format is not None and constants.n is not None
    panels = aligned_bytes(-(-constants.n // isa.lanes) * layout.panel_bytes(constants.k))
    parts = {name: np.ascontiguousarray(array) for name, array in part_arrays(op, constants.blocks).items()}
    arrays = {_PANELS.name: panels, _HAS_NAN.name: np.zeros(1, np.uint8), **parts}
    run(packer_kernels(op, isa), MatrixShape(1, constants.n, constants.k), arrays)
    if arrays[_HAS_NAN.name][0]:
        raise TensorError(f"{op.w.name}: these {op.format.name} weights have a code that is NaN")
    return panels
