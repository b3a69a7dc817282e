"""The implicit GEMM family: contractions and convolutions of plain tensors, with any strides.

No kernel depends on a size, and only the epilogue depends on the fusion.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT, strided_epilogue
from kgen.emitters.c.igemm_method import (
    SLIDES,
    TILE_ROWS,
    WINOGRAD_CHUNK,
    WINOGRAD_SIDE,
    IgemmArithmetic,
    SlidingWindow,
    arithmetic_for,
    epilogue_slots,
    unfolded,
    winograd,
    with_packed_rows,
)
from kgen.emitters.c.isa import ISAS, Isa, RegisterTile
from kgen.emitters.c.layer_kernels import LayerKernels, PackerRunner, Variant, isa_of
from kgen.emitters.c.method import PAIRS_KC
from kgen.emitters.c.packing.panels import PackedWeights, pack_weights
from kgen.emitters.c.planner_records import IgemmSet, IgemmVariant
from kgen.emitters.c.records import OUTER_AXES
from kgen.emitters.c.unit import kernel_unit, runtime_source
from kgen.emitters.offsets import Folding, usual_folding
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.axes import epilogue_form
from kgen.ir.op import Op
from kgen.spec.dtypes import F32, DType

_kept = lru_cache(maxsize=1024)


class IgemmFamily:
    name = "igemm"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.is_gemm and not (op.format or op.w.blocks)

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        sources = [runtime_source(), *_usual_sources(op, ISAS[machine])]
        for dtype in (op.x.choices or [op.x.dtype]) if complete else ():
            sources += every_source(op.with_x_dtype(dtype), ISAS[machine])
        return sources

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        return pack_weights(op, constants, isa) if op.w.name in constants.arrays else ({}, {})

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        return igemm_kernels(op, isa_of(packed), PackedWeights(**packed.facts) if packed.facts else None)


@lru_cache(maxsize=1024)
def igemm_kernels(op: Op, isa: Isa, weights: PackedWeights | None = None) -> LayerKernels:
    """With no packed `weights`, they come with each call, and the planner decides whether it is depthwise."""
    igemm = IgemmSet(*TILE_ROWS, groups_together=1, run_taps=1, phases=(1, 1, 1))
    if weights:
        slide = weights.slide and SlidingWindow(*weights.slide)
        arithmetics = [replace(arithmetic_for(op, isa, True, weights.is_depthwise), slide=slide)]
        first = arithmetics[0]
        arithmetics = with_packed_rows(op, first) if weights.packs_rows else [first, *winograd(op, first)]
        foldings = [Folding(*weights.folding)] * len(arithmetics)
        igemm.is_packed, igemm.phases, igemm.groups_together = True, weights.phases, weights.groups_together
        igemm.run_taps, igemm.rhs_block_panels = weights.run_taps, weights.rhs_block_panels
    else:
        arithmetics = [arithmetic_for(op, isa, False, kind) for kind in sorted({False, op.kind == "convolution"})]
        foldings = [unfolded(op, arithmetic) for arithmetic in arithmetics]
    extras = epilogue_slots(op, foldings[0], bool(weights) and not arithmetics[0].is_centred)
    igemm.folded_slots = sum(slot in (OFFSET, COLUMN_SUMS, W_ZERO_POINT) for slot in extras)
    slots = op.x.slot, op.w.slot, op.output.slot, op.x.zero_point, op.w.zero_point, *extras
    variants = [
        _variant(op, arithmetic, folding, bool(weights), transposes)
        for arithmetic, folding in zip(arithmetics, foldings, strict=True)
        for transposes in (False, True)
    ]
    return LayerKernels(op, isa, slots, variants, igemm=igemm)


def _variant(op: Op, arithmetic: IgemmArithmetic, folding: Folding, is_packed: bool, transposes: bool) -> Variant:
    record = IgemmVariant(
        is_depthwise=arithmetic.is_depthwise,
        transposes=transposes,
        is_x_ready=op.x.dtype == arithmetic.x_element and not (arithmetic.is_centred and op.x.zero_point),
        kr=arithmetic.kr,
        k_group_bytes=arithmetic.k_group_bytes,
        panel_bytes=arithmetic.panel_bytes,
        most_panels=arithmetic.most_panels,
        sliding_taps=arithmetic.slide.taps if arithmetic.slide else 0,
        interleaved_lines=arithmetic.interleaved_lines,
        winograd_side=WINOGRAD_SIDE * arithmetic.is_winograd,
        winograd_chunk=WINOGRAD_CHUNK * arithmetic.is_winograd,
        packed_rows_kc=PAIRS_KC * arithmetic.packs_rows,
        steps_a_nanosecond=arithmetic.steps_a_nanosecond,
    )
    return record, partial(_sources, op, arithmetic, folding, is_packed, transposes)


class _IgemmOperand(NamedTuple):
    """How stored elements become those of K groups, in C."""

    stored: str
    element: str
    lanes: str  # the type of a vector of them
    vector: str  # of `p`, and of `zeros` for the zero points
    scalar: str  # of %s, and of `zero`; empty if only the vector has a rendering


def _c_type(dtype: DType) -> str:
    return "float" if dtype == F32 else f"{'u' * (not dtype.is_integer or not dtype.low)}int{8 * dtype.size}_t"


def _operand(arithmetic: IgemmArithmetic, dtype: DType, element: DType, shift: int) -> _IgemmOperand:
    stored, wanted, kind = _c_type(dtype), _c_type(element), arithmetic.kind
    if not dtype.is_integer:
        return _IgemmOperand(stored, wanted, "vf", f"read_{dtype}(p, 0, LANES)", "%s" * (dtype == F32))
    if kind == "bytes":
        return _IgemmOperand(
            stored, "uint8_t", "vu", "widen8(p)" + " ^ 0x80" * bool(shift), "%s" + " ^ 0x80" * bool(shift)
        )
    if kind == "pairs":
        vector = "((widen8(p) ^ 0x80) - 0x80) & 0xFFFF" if dtype.low else "widen8(p)"
        return _IgemmOperand(stored, wanted, "vu", vector, f"({wanted})(%s - {-shift})" if shift else f"({wanted})%s")
    scalar = f"({wanted})(%s - zero)" if dtype.size < 4 else f"({wanted})(int64_t)((uint64_t)%s - (uint64_t)zero)"
    if kind == "longs" or dtype.size > 2:
        vector = f"long_sub(long_read_{dtype}(p, 0, LANES), long_read_{dtype}(zeros, 0, LANES))"
        return _IgemmOperand(
            stored, wanted, *(("vl", vector) if kind == "longs" else ("vf", f"long_to_float({vector})")), scalar
        )
    vector = f"read_{dtype}(p, 0, LANES) - read_{dtype}(zeros, 0, LANES)"
    return _IgemmOperand(
        stored, wanted, *(("vu", f"to_integer({vector})") if kind == "ints" else ("vf", vector)), scalar
    )


@_kept
def _loops(isa: Isa, sum_bytes: int, kr: int, summed: DType | None, transposes: bool, whole_tiles: str) -> Source:
    """`whole_tiles` names the microkernel, if that takes a whole output tile and keeps scratch of its own."""
    words = ["igemm_loops", f"kr{kr}", *["row_sums"] * bool(summed), *["transposing"] * transposes]
    words += [whole_tiles] * bool(whole_tiles)
    context = {"sum_bytes": sum_bytes, "kr": kr, "summed": summed and _c_type(summed), "transposes": transposes}
    context |= {"whole_tiles": whole_tiles, "winograd_side": WINOGRAD_SIDE * (whole_tiles == "winograd")}
    heading = ["The loops around the kernels of an implicit GEMM."]
    return kernel_unit(words, heading, isa, "igemm_each", outer_axes=OUTER_AXES, tile_rows=TILE_ROWS[0], **context)


@_kept
def _microkernel(arithmetic: IgemmArithmetic) -> Source:
    isa, types = arithmetic.isa, "".join(dict.fromkeys(map(str, (arithmetic.x_element, arithmetic.w_element))))
    nr, kr = arithmetic.most_panels * isa.lanes, arithmetic.kr
    layout = f"w: {arithmetic.w_element}[K group][at most {nr} columns][{kr}]"
    if slide := arithmetic.slide:
        words = ["dwconv", types, f"taps{slide.taps}", f"stride{slide.stride}", f"1x{nr}"]
        heading = ["Slides a depthwise window along x.", layout]
        return kernel_unit(words, heading, isa, "igemm_slide", arithmetic=arithmetic)
    if arithmetic.packs_rows:
        heading = [
            f"Packs the windows of x: {arithmetic.x_element} as rows, and multiplies them by an RHS block.",
            layout,
        ]
        return kernel_unit(["igemm", types, f"1x{nr}"], heading, isa, "pairs/igemm", arithmetic=arithmetic, kc=PAIRS_KC)
    if arithmetic.is_winograd:
        heading = [f"Convolves x: {arithmetic.x_element} with 3 x 3 taps.", layout]
        sizes = {"side": WINOGRAD_SIDE, "chunk": WINOGRAD_CHUNK}
        return kernel_unit(
            ["winograd", types, f"nr{nr}"], heading, isa, "igemm_winograd", arithmetic=arithmetic, **sizes
        )
    context = {
        "loader": "indirect",
        "arithmetic": arithmetic,
        "products": {8: "matrix_bytes", 4: "bytes", 2: "words"}.get(kr, arithmetic.kind),
        "tile": RegisterTile(TILE_ROWS[0], arithmetic.most_panels * arithmetic.sum_bytes // 4),
        "tile_rows": TILE_ROWS,
        "order": arithmetic.channel_lanes if arithmetic.is_depthwise and not arithmetic.is_centred else None,
    }
    words = ["dwconv" if arithmetic.is_depthwise else "igemm", types, f"{TILE_ROWS[0]}x{nr}"]
    heading = [f"Multiplies x: {arithmetic.x_element}, wherever its K groups lie, by an RHS block.", layout]
    return kernel_unit(words, heading, isa, "microkernel", **context)


@_kept
def _packer(role: str, arithmetic: IgemmArithmetic, dtype: DType) -> Source:
    if role == "pack_rhs":
        summary, element, shift = "Packs weights that came with the call.", arithmetic.w_element, arithmetic.w_shift
    else:
        summary, element, shift = "Copies a line of x, with its padding.", arithmetic.x_element, arithmetic.x_shift
    context = {"arithmetic": arithmetic, "dtype": dtype, "operand": _operand(arithmetic, dtype, element, shift(dtype))}
    return kernel_unit(["igemm", role, dtype, element], [summary], arithmetic.isa, f"igemm_{role}", **context)


@_kept
def _sources(
    op: Op, arithmetic: IgemmArithmetic, folding: Folding, is_packed: bool, transposes: bool = False
) -> dict[str, Source]:
    """By the job's name for each function."""
    isa, is_folded = arithmetic.isa, is_packed and not arithmetic.is_centred
    x_shift = None if arithmetic.is_centred else arithmetic.x_shift(op.x.dtype)
    summed = arithmetic.x_element if folding.row_sums else None
    whole_tiles = "winograd" if arithmetic.is_winograd else "packed_rows" * arithmetic.packs_rows
    sources = {
        "run": _loops(isa, arithmetic.sum_bytes, arithmetic.kr, summed, transposes, whole_tiles),
        "microkernel": _microkernel(arithmetic),
        "epilogue": strided_epilogue(epilogue_form(op), isa, folding, is_folded, x_shift, arithmetic.kind == "longs"),
    }
    plain = replace(arithmetic, is_depthwise=False, slide=None, pairs_rows=False, is_winograd=False)
    sources["pack_lhs"] = _packer("pack_lhs", plain, op.x.dtype)
    if not is_packed:
        sources["pack_rhs"] = _packer("pack_rhs", plain, op.w.dtype)
    return sources


def _foldings(op: Op, arithmetic: IgemmArithmetic, is_packed: bool) -> Iterator[Folding]:
    """The usual one first."""
    most = unfolded(op, arithmetic)
    if not is_packed or arithmetic.is_centred:
        yield most
        return
    zero_points = usual_folding(op).x_zero_point, most.x_zero_point
    yield from itertools.starmap(
        Folding, itertools.product(zero_points, (most.row_sums, False), (False, most.wide_bias))
    )


def _alternatives(op: Op, arithmetic: IgemmArithmetic) -> list[IgemmArithmetic]:
    return [arithmetic, *winograd(op, arithmetic), *with_packed_rows(op, arithmetic)]


def _usual_sources(op: Op, isa: Isa) -> list[Source]:
    """For constant weights. Kernels for weights that come with a call, and depthwise ones, are left to first use."""
    arithmetic = arithmetic_for(op, isa, True, False)
    folding, arithmetics = next(_foldings(op, arithmetic, True)), _alternatives(op, arithmetic)
    return list(dict.fromkeys(source for one in arithmetics for source in _sources(op, one, folding, True).values()))


def every_source(op: Op, isa: Isa) -> Iterator[Source]:
    for is_packed, is_depthwise in itertools.product((True, False), {False, op.kind == "convolution"}):
        arithmetic = arithmetic_for(op, isa, is_packed, is_depthwise)
        for folding, transposes in itertools.product(_foldings(op, arithmetic, is_packed), (False, True)):
            for one in _alternatives(op, arithmetic):
                yield from _sources(op, one, folding, is_packed, transposes).values()
        if is_depthwise and not arithmetic.is_centred:
            yield from (_microkernel(replace(arithmetic, slide=slide)) for slide in SLIDES)
