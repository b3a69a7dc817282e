"""The GEMM family: dense rows by constant weights, which may be several, or the matrices of experts."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache

from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT, Addressing, dense_epilogue, extra_slots
from kgen.emitters.c.gemm_sources import lhs_source, packer_kernels, product_sources, register_tiles, sum_slots_source
from kgen.emitters.c.isa import ISAS, PORTABLE, Isa, RegisterTile
from kgen.emitters.c.iterator import iterator_kernels
from kgen.emitters.c.layer_kernels import SOURCES, LayerKernels, PackerRunner, Variant, isa_of, size_terms
from kgen.emitters.c.method import Blocks, Integers, method_for
from kgen.emitters.c.packing.weights import WeightsPacking, own_name, pack_fused, pack_matrix
from kgen.emitters.c.planner_records import GemmMethod, GemmSet, GemmVariant, WeightsSet, WeightsVariant
from kgen.emitters.c.record_fields import MOST_SLOTS
from kgen.emitters.c.records import FETCHED_SLOTS, MOST_WEIGHTS, ColumnOrder, FetchedSlot
from kgen.emitters.c.unit import runtime_source
from kgen.emitters.offsets import Folding, usual_folding
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.axes import matrix_form
from kgen.ir.epilogue import epilogue
from kgen.ir.fused import FusedForm, FusedGemm, Reach, fused_form
from kgen.ir.op import Op, Slot
from kgen.ir.passes import operand_slots
from kgen.spec.dtypes import F32, U8

_SLOT_Y = 2
_FOLDED = (OFFSET, COLUMN_SUMS, W_ZERO_POINT)
_MOST_OWN_SLOTS = 4 + len(_FOLDED)  # of each of the weights, besides its inputs: x, the panels, y and an order


class GemmFamily:
    name = "gemm"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        """Plain float32 weights gain nothing here, and the implicit GEMM takes them at any strides."""
        if not (op.is_gemm and op.w.name in constants):
            return False
        is_narrow = op.w.dtype != F32 and all(slot.name in constants for slot in op.w.grid_slots)
        return op.is_fused or matrix_form(op) is not None or (is_narrow and fused_form(op) is not None)

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        isa, sources = ISAS[machine], [runtime_source()]
        for matmul, _ in dense_form(op).gemms:
            sources += packer_kernels(matmul, isa).variants[0]().values()
        sets = [gemm_kernels(op, isa, next(_packings(op, isa)))]
        for typed in map(op.with_x_dtype, op.x.choices or [op.x.dtype]) if complete else ():
            sets += (gemm_kernels(typed, isa, packings) for packings in _packings(typed, isa))
        variants = (kernels.variants[number] for kernels in sets for number in built_variants(kernels, complete))
        return sources + [source for variant in variants for source in variant().values()]

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        if matrix_form(op):
            return pack_matrix(op, constants, isa, run)
        packings = [pack_fused(op, matmul, constants, isa, run) for matmul, _ in dense_form(op).gemms]
        arrays = {name: array for own, _ in packings for name, array in own.items()}
        return arrays, {name: fact for _, own in packings for name, fact in own.items()}

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        packings = tuple(WeightsPacking.of(op, matmul, packed) for matmul, _ in dense_form(op).gemms)
        return gemm_kernels(op, isa_of(packed), packings)


@lru_cache(maxsize=1024)
def fuses(op: Op) -> bool:
    """Whatever a job has slots for. Codes of x with scales in blocks are decoded first, since pack LHS reads floats."""
    if not op.is_fused:
        return not op.x.blocks
    form = dense_form(op)
    slots = sum(
        _MOST_OWN_SLOTS + len(extra_slots(matmul, next(foldings(matmul, PORTABLE)), False)) for matmul, _ in form.gemms
    )
    slots += (len(operand_slots(form.prologue)) if form.prologue else 0) + 2
    return len(form.gemms) <= MOST_WEIGHTS and slots <= MOST_SLOTS


def dense_form(op: Op) -> FusedForm:
    if matmul := matrix_form(op):
        return FusedForm(None, (FusedGemm(matmul, True),), {}, (), (), False)
    form = fused_form(op)
    assert form is not None
    return form


@lru_cache(maxsize=1024)
def gemm_kernels(op: Op, isa: Isa, packings: tuple[WeightsPacking, ...]) -> LayerKernels:
    """Its variants are the register tiles, and then the GEMVs. Experts have only the GEMV of one row."""
    form, slots = dense_form(op), list[Slot | None]()
    gemm = GemmSet(isa.products, weight_count=len(form.gemms), may_read_in_place=not (op.index or op.prologue))
    for number, ((matmul, _), packing) in enumerate(zip(form.gemms, packings, strict=True)):
        gemm.weights[number], own_slots = _weights_set(op, number, isa, packing, len(slots))
        slots += own_slots
        method, has_row_sums = method_for(matmul, isa), packing.folding and packing.folding.row_sums
        gemm.may_read_in_place &= isinstance(method, Integers) and isa.has_dot and not (method.x_shift or has_row_sums)
    if form.prologue:
        operands = operand_slots(form.prologue)
        gemm.prologue_slot, gemm.prologue_slots = len(slots), len(operands)
        gemm.prologue_rows, gemm.prologue_columns = (
            sum(1 << place for place, slot in enumerate(operands) if axis in slot.layout) for axis in "MK"
        )
        slots += (replace(slot, name="") if slot == form.prologue.output.slot else slot for slot in operands)
    if op.index:
        gemm.ids_slot, gemm.y_slot = len(slots), form.sums_slots * (len(slots) + 1)
        slots += op.index.slot, *[op.output.slot] * form.sums_slots

    variants: list[Variant] = []
    for is_gemv in (False, True):
        each = ([tile for tile, own in register_tiles(matmul, isa) if own == is_gemv] for matmul, _ in form.gemms)
        tiles = list(zip(*each, strict=False))[: 1 if is_gemv and op.index else None]
        variants += (_variant(op, isa, packings, own, is_gemv) for own in tiles)
        gemm.gemv_rows = len(tiles) * is_gemv
    # Where products cost more than decoding does, that is quicker than a pass through an RHS block.
    is_bytes = all(isinstance(method_for(matmul, isa), Blocks) for matmul, _ in form.gemms)
    gemm.may_decode_twice = is_bytes and not (isa.has_dot or op.index)
    return LayerKernels(op, isa, slots, variants, gemm=gemm)


def _weights_set(
    op: Op, number: int, isa: Isa, packing: WeightsPacking, first_slot: int
) -> tuple[WeightsSet, list[Slot | None]]:
    """What the planner knows of one of the weights, and its slots. Those that the job fills itself are None."""
    form = dense_form(op)
    matmul, is_last = form.gemms[number]
    method, kept = method_for(matmul, isa), _addressing(op, number).kept
    kind = GemmMethod[type(method).__name__.upper()]
    facts = WeightsSet(kind, method.super_block, first_slot, is_last, packing.has_orders)
    facts.panel_bytes = size_terms(method.panel_terms)
    y = matmul.output.slot if is_last and not form.sums_slots else None
    slots = [op.x.slot, Slot(matmul.w.name, U8, ()), y]
    fetched = [FetchedSlot(_SLOT_Y, matmul.output.dtype.size)] * is_last
    for slot in extra_slots(matmul, packing.folding):
        if slot.name in kept:
            slots.append(None)
            continue
        if slot.layout == ("M", "N") and not form.reach.get(slot.name, Reach()).by_token:
            fetched.append(FetchedSlot(len(slots), slot.dtype.size))
        slots.append(replace(slot, name=own_name(op, matmul, slot.name)) if slot in _FOLDED else slot)
    facts.fetched = type(facts.fetched)(*fetched[:FETCHED_SLOTS])
    if packing.columns:
        facts.order = ColumnOrder(first_slot + len(slots), *packing.columns)
        slots.append(replace(SOURCES, name=own_name(op, matmul, SOURCES.name)))
    return facts, slots


def _variant(
    op: Op, isa: Isa, packings: tuple[WeightsPacking, ...], tiles: tuple[RegisterTile, ...], is_gemv: bool
) -> Variant:
    form = dense_form(op)
    record = GemmVariant(is_gemv, math.lcm(*(tile.rows for tile in tiles)), math.lcm(*(tile.panels for tile in tiles)))
    methods = [method_for(matmul, isa, is_gemv) for matmul, _ in form.gemms]

    def pack_lhs(number: int) -> Source:
        tile = tiles[number]._replace(rows=1) if op.index else tiles[number]
        return lhs_source(form.gemms[number].op, isa, tile, is_gemv, packings[number].folding)

    def is_alike(a: int, b: int) -> bool:
        """Whether two of the weights can read one packed x. Equal methods spare rendering the kernels to see."""
        columns = packings[a].columns
        if columns != packings[b].columns or (columns and not columns[1]) or tiles[a].rows != tiles[b].rows:
            return a == b
        if methods[a].super_block != methods[b].super_block:  # which K is padded to
            return False
        return (methods[a], packings[a]) == (methods[b], packings[b]) or pack_lhs(a) == pack_lhs(b)

    packed_by = [next(first for first in range(number + 1) if is_alike(first, number)) for number in range(len(tiles))]
    for number, (method, tile) in enumerate(zip(methods, tiles, strict=True)):
        record.weights[number] = WeightsVariant(
            *tile, method.lhs_bytes, method.lhs_unit, method.rhs_bytes, packed_by[number]
        )
    prologue = form.prologue and iterator_kernels(form.prologue, isa)
    if prologue:
        record.prologue = prologue.variant(0)

    def sources() -> dict[str, Source]:
        found = {f"prologue.{role}": source for role, source in prologue.variants[0]().items()} if prologue else {}
        for number, ((matmul, _), tile) in enumerate(zip(form.gemms, tiles, strict=True)):
            own = {"epilogue": _epilogue(op, number, isa, packings[number].folding)}
            own |= {"pack_lhs": pack_lhs(number)} if packed_by[number] == number else {}
            own |= product_sources(matmul, isa, tile, is_gemv)
            found |= {f"weights[{number}].{role}": source for role, source in own.items()}
        return found | ({"sum_slots": sum_slots_source(op.output.dtype, isa)} if form.sums_slots else {})

    return record, sources


def _addressing(op: Op, number: int) -> Addressing:
    form = dense_form(op)
    matmul, is_last = form.gemms[number]
    earlier = itertools.takewhile(lambda gemm: not gemm.is_last, reversed(form.gemms[:number]))
    kept = [gemm.op.output.name for gemm in earlier][::-1] + [matmul.output.name] * (not is_last)
    if not op.index:
        return Addressing(kept=tuple(kept))
    reach = {slot.name: form.reach.get(slot.name, Reach()) for slot in matmul.input_slots}
    by_token = frozenset(name for name in reach if reach[name].by_token)
    by_expert = frozenset([*(name for name in reach if reach[name].by_expert), *(slot.name for slot in _FOLDED)])
    return Addressing(True, by_token, by_expert, tuple(kept))


@lru_cache(maxsize=1024)
def _epilogue(op: Op, number: int, isa: Isa, folding: Folding | None) -> Source:
    matmul, is_last = dense_form(op).gemms[number]
    if is_last and len(op.outputs) > 1 and not matmul.output.grid:  # so that outputs which are alike share a kernel
        matmul = replace(matmul, outputs=(replace(matmul.output, name="the output"),))
    return dense_epilogue(matmul, isa, folding, _addressing(op, number))


def _packings(op: Op, isa: Isa) -> Iterator[tuple[WeightsPacking, ...]]:
    """The usual one first. All weights see the same zero point of x, and a fused GEMM has no bias to fold."""
    for each in zip(*(foldings(matmul, isa) for matmul, _ in dense_form(op).gemms), strict=False):
        yield tuple(map(WeightsPacking, each))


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
