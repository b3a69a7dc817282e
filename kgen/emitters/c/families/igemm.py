"""Implicit GEMM: contractions and convolutions of plain tensors, with any strides."""

import math
from collections.abc import Collection, Sequence
from dataclasses import astuple, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT
from kgen.emitters.c.families.family import PackerRunner, isa_of
from kgen.emitters.c.gemm import runtime_source
from kgen.emitters.c.igemm import every_product_source, finish_slots, product_sources, unfolded, usual_product_sources
from kgen.emitters.c.igemm_method import (
    TILE_ROWS,
    IgemmArithmetic,
    SlidingWindow,
    arithmetic_for,
    groups_together,
    phases_of,
    run_taps,
    sliding,
    suits_depthwise,
)
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import LayerKernels, Variant
from kgen.emitters.c.packing.panels import block_diagonal, by_phase, interleaved_taps, pack_panels, spread_channels
from kgen.emitters.c.planner_records import IgemmSet, IgemmVariant
from kgen.emitters.matrices import Arrays, by_weight_row, fold_igemm
from kgen.emitters.offsets import Folding
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.axes import roles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op
from kgen.ir.shapes import Dims


class _PackedWeights(NamedTuple):
    """What packing decided: a layer's facts. `IgemmSet` says what the last four mean."""

    is_depthwise: bool
    slide: tuple[int, int] | None
    folding: tuple[bool, bool, bool]
    phases: tuple[int, ...]
    groups_together: int
    run_taps: int
    rhs_block_panels: int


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

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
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
            channels = arithmetic.kr
            if arithmetic.slide:
                w = interleaved_taps(w, taps[2], arithmetic.interleaved_lines, channels)
            else:
                w = spread_channels(w, arithmetic.channel_lanes, channels)
            minus = np.zeros(w.shape[:2], np.int8)
        dilation = (1, *constants.attributes.dilation)[-1]
        facts = _PackedWeights(
            is_depthwise=arithmetic.is_depthwise,
            slide=arithmetic.slide and (arithmetic.slide.taps, arithmetic.slide.stride),
            folding=astuple(folding),
            phases=phases,
            groups_together=together,
            run_taps=run_taps(arithmetic, channels, -(-taps[2] // phases[2]), dilation),
            rhs_block_panels=arithmetic.rhs_block_panels(w.shape[1]),
        )
        packed[op.w.name] = pack_panels(
            w,
            minus.reshape(w.shape[:2]),
            arithmetic.w_element.numpy,
            run=channels * facts.run_taps,
            kr=arithmetic.kr,
            lanes=isa.lanes,
            panels=facts.rhs_block_panels,
        )
        return packed, facts._asdict()

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        return igemm_kernels(op, isa_of(packed), _PackedWeights(**packed.facts) if packed.facts else None)


@lru_cache(maxsize=1024)
def igemm_kernels(op: Op, isa: Isa, weights: _PackedWeights | None = None) -> LayerKernels:
    """With no packed `weights`, they come with each call, and the planner decides whether it is depthwise."""
    igemm = IgemmSet(*TILE_ROWS, groups_together=1, run_taps=1, phases=(1, 1, 1))
    if weights:
        slide = weights.slide and SlidingWindow(*weights.slide)
        arithmetics = [replace(arithmetic_for(op, isa, True, weights.is_depthwise), slide=slide)]
        foldings = [Folding(*weights.folding)]
        igemm.is_packed, igemm.phases, igemm.groups_together = True, weights.phases, weights.groups_together
        igemm.run_taps, igemm.rhs_block_panels = weights.run_taps, weights.rhs_block_panels
    else:
        arithmetics = [arithmetic_for(op, isa, False, kind) for kind in sorted({False, op.kind == "convolution"})]
        foldings = [unfolded(op, arithmetic) for arithmetic in arithmetics]
    extras = finish_slots(op, foldings[0], bool(weights) and not arithmetics[0].is_centred)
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
        steps_a_nanosecond=arithmetic.steps_a_nanosecond,
    )
    return record, partial(product_sources, op, arithmetic, folding, is_packed, transposes)


def _fold(op: Op, arithmetic: IgemmArithmetic, arrays: Arrays, w_shape: Dims) -> tuple[Folding, dict[str, np.ndarray]]:
    offsets = fold_igemm(op, arrays, w_shape, arithmetic.x_shift(op.x.dtype), arithmetic.w_shift(op.w.dtype))
    folding = replace(offsets.left, row_sums=bool(offsets.w_zero_point.any()))
    folded = {OFFSET: offsets.offset, COLUMN_SUMS: offsets.column_sums, W_ZERO_POINT: offsets.w_zero_point}
    return folding, {slot.name: folded[slot] for slot in finish_slots(op, folding, True) if slot in folded}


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
