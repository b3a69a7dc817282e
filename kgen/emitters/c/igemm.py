"""The kernels of an implicit GEMM. None depends on a size, and only the epilogue depends on the fusion."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from kgen.emitters.c.epilogue import extra_slots, strided_epilogue
from kgen.emitters.c.igemm_method import SLIDES, TILE_ROWS, IgemmArithmetic, arithmetic_for
from kgen.emitters.c.isa import Isa, RegisterTile
from kgen.emitters.c.records import OUTER_AXES
from kgen.emitters.c.unit import kernel_unit
from kgen.emitters.offsets import Folding, usual_folding
from kgen.emitters.source import Source
from kgen.ir.axes import epilogue_form
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.spec.dtypes import F32, DType

_kept = lru_cache(maxsize=1024)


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
        return _IgemmOperand(stored, wanted, "vu", vector, f"({wanted})%s")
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
def _loops(isa: Isa, k_group_bytes: int, kr: int, summed: DType | None, transposes: bool) -> Source:
    words = ["igemm_loops", f"kr{kr}", *["row_sums"] * bool(summed), *["transposing"] * transposes]
    context = {"k_group_bytes": k_group_bytes, "kr": kr, "summed": summed and _c_type(summed), "transposes": transposes}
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
    context = {
        "loader": "indirect",
        "arithmetic": arithmetic,
        "products": {4: "bytes", 2: "words"}.get(kr, arithmetic.kind),
        "tile": RegisterTile(TILE_ROWS[0], arithmetic.most_panels * arithmetic.k_group_bytes // 4),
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
def product_sources(
    op: Op, arithmetic: IgemmArithmetic, folding: Folding, is_packed: bool, transposes: bool = False
) -> dict[str, Source]:
    """By the job's name for each function."""
    isa, is_folded = arithmetic.isa, is_packed and not arithmetic.is_centred
    x_shift = None if arithmetic.is_centred else arithmetic.x_shift(op.x.dtype)
    summed = arithmetic.x_element if folding.row_sums else None
    sources = {
        "run": _loops(isa, arithmetic.k_group_bytes, arithmetic.kr, summed, transposes),
        "microkernel": _microkernel(arithmetic),
        "epilogue": strided_epilogue(epilogue_form(op), isa, folding, is_folded, x_shift, arithmetic.kind == "longs"),
    }
    plain = replace(arithmetic, is_depthwise=False, has_half_weights=False, slide=None)
    sources["pack_lhs"] = _packer("pack_lhs", plain, op.x.dtype)
    if not is_packed:
        sources["pack_rhs"] = _packer("pack_rhs", plain, op.w.dtype)
    return sources


def finish_slots(op: Op, folding: Folding, is_folded: bool) -> tuple[Slot, ...]:
    """What the epilogue reads, with layouts in M and N."""
    return extra_slots(epilogue_form(op), folding, is_folded)


def unfolded(op: Op, arithmetic: IgemmArithmetic) -> Folding:
    """What is left for the kernel if `prepare` folds nothing. Every arithmetic of an op then has the same slots."""
    row_sums = not arithmetic.is_centred and bool(op.w.zero_point or arithmetic.w_shift(op.w.dtype))
    return Folding(bool(op.x.zero_point), row_sums, epilogue(op).bias is not None)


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


def usual_product_sources(op: Op, isa: Isa) -> list[Source]:
    """For constant weights. Kernels for weights that come with a call, and depthwise ones, are left to first use."""
    arithmetic = arithmetic_for(op, isa, True, False)
    return list(product_sources(op, arithmetic, next(_foldings(op, arithmetic, True)), True).values())


def every_product_source(op: Op, isa: Isa) -> Iterator[Source]:
    for is_packed, is_depthwise in itertools.product((True, False), {False, op.kind == "convolution"}):
        arithmetic = arithmetic_for(op, isa, is_packed, is_depthwise)
        for folding, transposes in itertools.product(_foldings(op, arithmetic, is_packed), (False, True)):
            yield from product_sources(op, arithmetic, folding, is_packed, transposes).values()
        if is_depthwise and not arithmetic.is_centred:
            yield from (_microkernel(replace(arithmetic, slide=slide)) for slide in SLIDES)
