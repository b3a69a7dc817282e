"""The units of a contraction or a convolution. None depends on a size, and only `finish` depends on the fusion."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from kgen.emitters.c import iterator_record as iterator
from kgen.emitters.c.igemm_epilogue import finish_code
from kgen.emitters.c.igemm_method import SLIDES, TILE_ROWS, IgemmArithmetic, arithmetic_for
from kgen.emitters.c.igemm_record import OUTER_AXES, IgemmAxis, IgemmLoops
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.unit import unit
from kgen.emitters.source import Source
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op
from kgen.packing.offsets import Folding, usual_folding
from kgen.spec.dtypes import F32, DType

_kept = lru_cache(maxsize=1024)


class _IgemmOperand(NamedTuple):
    """How stored elements become those of words, in C."""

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
    if kind == "k_groups":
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


def _unit(name: str, summary: str, isa: Isa, template: str, **context: Any) -> Source:
    return unit(f"igemm_{name}", summary, isa, f"igemm_{template}", outer_axes=OUTER_AXES, **context)


@_kept
def _each(isa: Isa, word_bytes: int, word_elements: int, summed: DType | None, turns: bool) -> Source:
    context = {"axis_fields": IgemmAxis._fields, "loop_fields": IgemmLoops._fields, "tile_rows": TILE_ROWS[0]}
    words = {"word_bytes": word_bytes, "word_elements": word_elements, "summed": summed and _c_type(summed)}
    return _unit(
        "loops",
        "The loops of a contraction or a convolution.",
        isa,
        "each",
        turns=turns,
        iterator=iterator,
        **context,
        **words,
    )


@_kept
def _tile(arithmetic: IgemmArithmetic) -> Source:
    if slide := arithmetic.slide:
        name, summary = f"slide_{arithmetic.kind}_{slide.taps}_by_{slide.stride}", "Slides a depthwise window along x."
        return _unit(name, summary, arithmetic.isa, "slide", arithmetic=arithmetic)
    name = f"tile_{arithmetic.kind}{'_depthwise' * arithmetic.is_depthwise}{'_bf16' * arithmetic.has_half_weights}"
    summary = "Multiplies words of x, wherever they lie, by an RHS block of weights."
    order = arithmetic.channel_lanes if arithmetic.is_depthwise and not arithmetic.is_centred else None
    return _unit(name, summary, arithmetic.isa, "tile", arithmetic=arithmetic, order=order, tile_rows=TILE_ROWS)


@_kept
def _reader(template: str, arithmetic: IgemmArithmetic, dtype: DType) -> Source:
    if template == "decode":
        summary = "Packs weights that came with the call."
        operand = _operand(arithmetic, dtype, arithmetic.w_element, arithmetic.w_shift(dtype))
    else:
        summary = "Copies a line of x, with its padding."
        operand = _operand(arithmetic, dtype, arithmetic.x_element, arithmetic.x_shift(dtype))
    name = f"{template}_{dtype}_{arithmetic.kind}"
    return _unit(name, summary, arithmetic.isa, template, arithmetic=arithmetic, dtype=dtype, operand=operand)


@_kept
def product_sources(
    op: Op, arithmetic: IgemmArithmetic, folding: Folding, is_packed: bool, in_place: bool = False, turns: bool = False
) -> dict[str, Source]:
    """By the job's name for each function."""
    isa, is_long = arithmetic.isa, arithmetic.kind == "longs"
    code = finish_code(op, arithmetic, folding, is_packed and not arithmetic.is_centred)
    context = {"code": code, "sizes": sorted(code.sizes), "is_long": is_long, "gang": 2 if code.is_integer else 4}
    summed = arithmetic.x_element if folding.row_sums else None
    sources = {
        "each": _each(isa, arithmetic.word_bytes, arithmetic.word_elements, summed, turns),
        "multiply": _tile(arithmetic),
        "finish": _unit(f"finish_{op.output.dtype}", "Turns sums into outputs.", isa, "epilogue", **context),
    }
    plain = replace(arithmetic, is_depthwise=False, has_half_weights=False, slide=None)
    if not in_place:
        sources["load"] = _reader("pack_lhs", plain, op.x.dtype)
    if not is_packed:
        sources["decode"] = _reader("decode", plain, op.w.dtype)
    return sources


def unfolded(op: Op, arithmetic: IgemmArithmetic) -> Folding:
    """What is left for the kernel if `prepare` folds nothing."""
    has_bias = epilogue(op).bias is not None
    if arithmetic.is_centred:
        return Folding(wide_bias=has_bias)
    return Folding(bool(op.x.zero_point), bool(op.w.zero_point or arithmetic.w_shift(op.w.dtype)), has_bias)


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
        for folding, turns in itertools.product(_foldings(op, arithmetic, is_packed), (False, True)):
            yield from product_sources(op, arithmetic, folding, is_packed, False, turns).values()
        if is_depthwise and not arithmetic.is_centred:
            yield from (_tile(replace(arithmetic, slide=slide)) for slide in SLIDES)
