"""Implicit GEMM: contractions and convolutions of plain tensors, with any strides."""

import math
from collections.abc import Collection, Sequence
from dataclasses import astuple, replace

import numpy as np

from kgen.emitters.c.blocking import Processor
from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT
from kgen.emitters.c.families.family import Host, JobCall, bound, isa_of
from kgen.emitters.c.gemm import runtime_source
from kgen.emitters.c.igemm import every_product_source, finish_slots, product_sources, unfolded, usual_product_sources
from kgen.emitters.c.igemm_loops import (
    ImplicitGemm,
    phases_of,
    product_candidates,
    product_of,
    run_taps,
    with_groups_together,
)
from kgen.emitters.c.igemm_method import (
    IgemmArithmetic,
    SlidingWindow,
    arithmetic_for,
    groups_together,
    sliding,
    suits_depthwise,
)
from kgen.emitters.c.igemm_record import ByteStrides, product_job, transposed
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.packing.panels import block_diagonal, by_phase, interleaved_taps, pack_panels, spread_channels
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.axes import roles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Choice, Problem, Strided
from kgen.ir.shapes import Dims
from kgen.packing.offsets import Folding
from kgen.packing.products import Arrays, by_weight_row, fold_product

_NO_ZERO_POINT = np.zeros(1, np.int64)


class IgemmFamily:
    name = "igemm"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.is_gemm

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        sources = [runtime_source(), *usual_product_sources(op, ISAS[machine])]
        for dtype in (op.x.choices or [op.x.dtype]) if complete else ():
            sources += every_product_source(op.with_x_dtype(dtype), ISAS[machine])
        return sources

    def pack(self, op: Op, constants: Constants, isa: Isa, host: Host) -> Packing:
        if op.w.name not in constants.arrays:
            return {}, {}
        arrays, shape = constants.arrays, constants.shapes[op.w.name]
        groups, n, k = arrays[op.w.name].shape
        own_taps = [shape[op.w.layout.index(axis)] for axis in roles(op).taps]
        taps, phases = [1, 1, 1, *own_taps][-3:], phases_of(op, constants.attributes, own_taps)
        channels = k // max(math.prod(taps), 1)
        together = groups_together(op, isa, groups, n, channels)
        if together > 1:
            w = block_diagonal(arrays[op.w.name], _zero_points(op, arrays, shape), channels, together)
            arrays, (groups, n, k), channels = {**arrays, op.w.name: w}, w.shape, channels * together
        if math.prod(phases) > 1:
            arrays = _in_phases(op, arrays, shape, taps, phases)
        arithmetic = arithmetic_for(op, isa, True, suits_depthwise(op, isa, groups, n, channels))
        arithmetic = sliding(op, arithmetic, constants.attributes, taps)
        folding, w = unfolded(op, arithmetic), arrays[op.w.name]
        minus = np.full(len(w) * n, -arithmetic.w_shift(op.w.dtype))
        packed: dict[str, np.ndarray] = {}
        if not arithmetic.is_centred:
            folding, packed = _fold(op, arithmetic, arrays, shape)
        elif op.w.zero_point:
            minus = _zero_points(op, arrays, shape)
        if arithmetic.is_depthwise:
            w = w.reshape(len(w) // groups, groups * n, -1)
        if arithmetic.is_depthwise and not arithmetic.is_centred:
            channels = arithmetic.word_elements
            if arithmetic.slide:
                w = interleaved_taps(w, taps[2], arithmetic.interleaved_lines, channels)
            else:
                w = spread_channels(w, arithmetic.channel_lanes, channels)
            minus = np.zeros(w.shape[:2], np.int8)
        dilation = (1, *constants.attributes.dilation)[-1]
        packed[op.w.name] = pack_panels(
            w,
            minus.reshape(w.shape[:2]),
            arithmetic.w_element.numpy,
            run=channels * run_taps(arithmetic, channels, -(-taps[2] // phases[2]), dilation),
            word=arithmetic.word_elements,
            lanes=isa.lanes,
            panels=arithmetic.rhs_block_panels(w.shape[1]),
        )
        facts = {
            "arithmetic": (arithmetic.kind, arithmetic.is_depthwise, arithmetic.has_half_weights),
            "slide": arithmetic.slide and tuple(arithmetic.slide),
            "folding": folding and astuple(folding),
            "phases": tuple(phases),
            "together": together,
        }
        return packed, facts

    def candidates(self, op: Op, packed: PackedLayer, shape: Problem, processor: Processor) -> Sequence[Choice]:
        problem = with_groups_together(op, shape, packed.facts.get("together", 1))
        return product_candidates(op, _product(op, packed, problem), processor)

    def job_call(self, op: Op, packed: PackedLayer, shape: Problem, choice: Choice, processor: Processor) -> JobCall:
        shape = with_groups_together(op, shape, packed.facts.get("together", 1))
        product, is_packed = _product(op, packed, shape), op.w.name in packed.arrays
        arithmetic, stored = product.arithmetic, packed.facts.get("folding")
        folding = Folding(*stored) if stored else unfolded(op, arithmetic)
        extras = finish_slots(op, folding, is_packed and not arithmetic.is_centred)
        slots = (op.x.slot, op.w.slot, op.output.slot, op.x.zero_point, op.w.zero_point, *extras)
        steps = [_steps(op, shape, product, slot) for slot in slots]
        job = product_job(product, choice, steps, processor.threads)
        arrays = [bound(packed, [slot])[0] if slot else _NO_ZERO_POINT for slot in slots]
        sources = product_sources(op, arithmetic, folding, is_packed, product.in_place, any(transposed(product, steps)))
        return JobCall(job, sources, arrays)


def _fold(op: Op, arithmetic: IgemmArithmetic, arrays: Arrays, w_shape: Dims) -> tuple[Folding, dict[str, np.ndarray]]:
    offsets = fold_product(op, arrays, w_shape, arithmetic.x_shift(op.x.dtype), arithmetic.w_shift(op.w.dtype))
    folding = replace(offsets.left, row_sums=bool(offsets.w_zero_point.any()))
    folded = {OFFSET: offsets.offset, COLUMN_SUMS: offsets.column_sums, W_ZERO_POINT: offsets.w_zero_point}
    return folding, {slot.name: folded[slot] for slot in finish_slots(op, folding, True) if slot in folded}


def _product(op: Op, packed: PackedLayer, problem: Problem) -> ImplicitGemm:
    isa, facts = isa_of(packed), packed.facts
    if op.w.name in packed.arrays:
        arithmetic = IgemmArithmetic(isa, *facts["arithmetic"])
        arithmetic = replace(arithmetic, slide=facts["slide"] and SlidingWindow(*facts["slide"]))
        return product_of(op, problem, arithmetic, facts["phases"])
    groups, *_, n, channels = problem.sizes
    strides = problem.view(op.w.name).strides
    are_columns_even = n == 1 or strides[0] == n * strides[-2]
    is_depthwise = suits_depthwise(op, isa, groups, n, channels) and are_columns_even
    return product_of(op, problem, arithmetic_for(op, isa, False, is_depthwise), None)


def _zero_points(op: Op, arrays: Arrays, shape: Dims) -> np.ndarray:
    """[G * N]: the weights that stand for 0."""
    w, slot = arrays[op.w.name], op.w.zero_point
    return by_weight_row(op, arrays, shape, slot) if slot else np.zeros(math.prod(w.shape[:2]), w.dtype)


def _in_phases(op: Op, arrays: Arrays, shape: Dims, taps: Sequence[int], phases: Sequence[int]) -> Arrays:
    """The constants that are folded, with each phase of a convolution as further groups."""
    w, zero_point, bias = arrays[op.w.name], op.w.zero_point, epilogue(op).bias
    names = [slot for slot in (zero_point, bias and bias.slot) if slot and slot.name in arrays]
    rows = {slot.name: by_weight_row(op, arrays, shape, slot) for slot in names}
    repeated = {name: np.tile(array, math.prod(phases)) for name, array in rows.items()}
    return {**arrays, **repeated, op.w.name: by_phase(w, _zero_points(op, arrays, shape), taps, phases)}


def _steps(op: Op, problem: Problem, product: ImplicitGemm, slot: Slot | None) -> ByteStrides:
    if slot is None:
        return ByteStrides()
    is_folded, arithmetic, size = slot in (OFFSET, COLUMN_SUMS, W_ZERO_POINT), product.arithmetic, slot.dtype.size
    if is_folded or (slot == op.w.slot and product.is_packed):
        panels = -(-product.n // arithmetic.isa.lanes)
        matrix = size * product.n if is_folded else panels * product.words * arithmetic.panel_bytes
        return ByteStrides(size, outer=tuple(matrix * count for count in _matrices(op, problem, product)), column=size)
    view = problem.view(slot.name)
    offset, (*outer, column, channel) = size * view.offset, (size * stride for stride in view.strides)
    if op.kind == "contraction":
        return ByteStrides(size, offset, tuple(outer[:-1]), (0, 0, outer[-1]), column, channel)
    group, image, *rows = outer
    if arithmetic.is_depthwise and slot == op.x.slot:
        channel = group
    elif arithmetic.is_depthwise and product.copies == 1:
        column = group
    if slot in (op.x.slot, op.w.slot):
        return ByteStrides(size, offset, (group, image, 0, 0, 0), tuple(rows), column, channel)
    offset += sum(span.shift * step for span, step in zip(product.spans, rows, strict=True))
    apart = tuple(span.phases * step for span, step in zip(product.spans, rows, strict=True))
    return ByteStrides(size, offset, (group, image, *(-step for step in rows)), apart, column, channel)


def _matrices(op: Op, problem: Problem, product: ImplicitGemm) -> tuple[int, ...]:
    """How many packed matrices lie between neighbours along each outer axis."""
    if op.kind == "convolution":
        groups, _, *phases = product.outer
        return 1, 0, *Strided.dense([*phases, groups]).strides[:3]
    return tuple(stride // max(problem.n * problem.k, 1) for stride in problem.view(op.w.name).strides[:-3])
