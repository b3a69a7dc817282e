"""A contraction's or a convolution's constants, packed for one instruction set, and the jobs that run on them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kgen.emitters.c.product_finish import finish_slots
from kgen.emitters.c.products import product_sources, unfolded
from kgen.emitters.c.programs import COLUMN_SUMS, OFFSET, W_ZERO_POINT
from kgen.packing.panels import pack_panels
from kgen.packing.products import by_weight_row, fold_product
from kgen.runtime.backend import Constants
from kgen.runtime.cpu.base import CpuBackend
from kgen.runtime.cpu.plan import CpuPlan
from kgen.schedule.choice import Choice
from kgen.schedule.cpu.product_loops import Product, Steps, product_candidates, product_job, product_of, run_taps
from kgen.schedule.cpu.product_method import arithmetic_for, suits_depthwise
from kgen.spec.axes import roles
from kgen.spec.geometry import Geometry
from kgen.spec.op import Op, Slot

_NO_ZERO_POINT = np.zeros(1, np.int64)


class Products(CpuBackend):
    def pack(self, op: Op, constants: Constants) -> None:
        self.is_packed = op.w.name in constants.arrays
        if not self.is_packed:
            return
        w, shape, role = constants.arrays[op.w.name], constants.shapes[op.w.name], roles(op)
        groups, n, k = w.shape
        taps = [shape[op.w.layout.index(axis)] for axis in role.taps] or [1]
        channels = k // max(math.prod(taps), 1)
        arithmetic = arithmetic_for(op, self.isa, True, suits_depthwise(op, self.isa, groups, n, channels))
        self.arithmetic, self.folding = arithmetic, unfolded(op, arithmetic)
        minus = np.full(groups * n, -arithmetic.w_shift(op.w.dtype))
        if not arithmetic.is_centred:
            self._fold(op, constants)
        elif op.w.zero_point:
            minus = by_weight_row(op, constants.arrays, shape, op.w.zero_point)
        if arithmetic.is_depthwise:
            w = w.reshape(1, groups * n, k)
        dilation = (constants.attributes.dilation or (1,))[-1]
        self.arrays[op.w.name] = pack_panels(
            w,
            minus.reshape(w.shape[:2]),
            arithmetic.w_element.numpy,
            run=channels * run_taps(arithmetic, channels, taps[-1], dilation),
            word=arithmetic.word_elements,
            lanes=self.isa.lanes,
            strips=arithmetic.panel_strips(w.shape[1]),
        )

    def _fold(self, op: Op, constants: Constants) -> None:
        shifts = self.arithmetic.x_shift(op.x.dtype), self.arithmetic.w_shift(op.w.dtype)
        offsets = fold_product(op, constants.arrays, constants.shapes[op.w.name], *shifts)
        self.folding = replace(offsets.left, row_sums=bool(offsets.w_zero_point.any()))
        folded = {OFFSET: offsets.offset, COLUMN_SUMS: offsets.column_sums, W_ZERO_POINT: offsets.w_zero_point}
        self.arrays |= {slot.name: folded[slot] for slot in finish_slots(op, self.folding, True) if slot in folded}

    def _product(self, op: Op, geometry: Geometry) -> Product:
        if self.is_packed:
            return product_of(op, geometry, self.arithmetic, True)
        groups, *_, n, channels = geometry.sizes
        strides = geometry.view(op.w.name).strides
        are_columns_even = n == 1 or strides[0] == n * strides[-2]
        is_depthwise = suits_depthwise(op, self.isa, groups, n, channels) and are_columns_even
        return product_of(op, geometry, arithmetic_for(op, self.isa, False, is_depthwise), False)

    def candidates(self, op: Op, shape: Geometry) -> Sequence[Choice]:
        return product_candidates(op, self._product(op, shape), self.processor)

    def plan(self, op: Op, shape: Geometry, choice: Choice) -> CpuPlan:
        product = self._product(op, shape)
        arithmetic = product.arithmetic
        folding = self.folding if self.is_packed else unfolded(op, arithmetic)
        extras = finish_slots(op, folding, self.is_packed and not arithmetic.is_centred)
        slots = (op.x.slot, op.w.slot, op.output.slot, None, op.x.zero_point, op.w.zero_point, *extras)
        steps = [_steps(op, shape, product, slot) for slot in slots]
        job, numbers = product_job(product, choice, steps, self.processor.threads)
        bound = [self.bound([slot])[0] if slot else _NO_ZERO_POINT for slot in slots]
        bound[3] = np.array(numbers, np.int64)
        sources = product_sources(op, arithmetic, folding, self.is_packed, product.in_place)
        return CpuPlan(self.bind, job, sources, bound)


def _steps(op: Op, geometry: Geometry, product: Product, slot: Slot | None) -> Steps:
    if slot is None:
        return Steps(0, (), (0, 0, 0), 0, 0)
    is_folded, arithmetic = slot in (OFFSET, COLUMN_SUMS, W_ZERO_POINT), product.arithmetic
    if is_folded or (slot == op.w.slot and product.is_packed):
        matrices = _matrices(op, geometry)
        strips = -(-product.n // arithmetic.isa.lanes)
        size = slot.dtype.size * product.n if is_folded else strips * product.words * arithmetic.strip_bytes
        return Steps(0, tuple(size * count for count in matrices), (0, 0, 0), slot.dtype.size, 0)
    view, size = geometry.view(slot.name), slot.dtype.size
    *outer, column, channel = (size * stride for stride in view.strides)
    rows = (0, 0, outer.pop()) if op.kind == "contraction" else tuple(outer[2:])
    if arithmetic.is_depthwise and (product.multiplier == 1 or slot == op.x.slot):
        column = outer[0]
    return Steps(size * view.offset, tuple(outer[: len(product.outer)]), rows, column, channel)


def _matrices(op: Op, geometry: Geometry) -> tuple[int, ...]:
    """How many packed matrices lie between neighbours along each outer axis."""
    if op.kind == "convolution":
        return 1, 0
    return tuple(stride // max(geometry.n * geometry.k, 1) for stride in geometry.view(op.w.name).strides[:-3])
