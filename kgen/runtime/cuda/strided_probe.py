"""Checks the strided kernels against the reference, on a small problem that is laid out like the caller's."""

import math
from dataclasses import replace

import numpy as np

from kgen.emitters.cuda.constants import strided_arrays
from kgen.emitters.cuda.families import STRIDED
from kgen.emitters.cuda.schedule.launches import round_up
from kgen.emitters.cuda.schedule.strided import StridedCall, strided_steps, strided_tolerance
from kgen.emitters.cuda.schedule.strided.whole_rows import needs_whole_rows
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Choice, Problem, View
from kgen.reference.compare import poisoned, problem_mismatch
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.cuda.probe import run_once
from kgen.runtime.cuda.resident import Resident
from kgen.spec.dtypes import BOOL

_UNIT = 16  # what is ragged or misaligned by this many elements stays so
_TAPS, _SIDE, _OUTER = 3, 5, 2
_COLUMNS, _DEPTH, _ROW = 32, 144, 4096
_WIDEST = 1000


def strided_fault(device: Device, call: StridedCall, choice: Choice) -> str | None:
    op, rng = call.op, np.random.default_rng(0)
    problem, lengths = _small(call)
    arrays = {slot.name: _sample(op, problem, slot, lengths[slot.name], rng) for slot in op.input_slots}
    constants = {}
    if call.is_packed:
        constants[op.w.name] = arrays[op.w.name].reshape(-1, problem.n, problem.k)
    weights = Resident(device, strided_arrays(op, constants, [window.taps for window in problem.windows]))
    plan = CudaPlan(device, op, weights, strided_steps(replace(call, problem=problem), choice), STRIDED.by_value)

    expected = {slot.name: poisoned((lengths[slot.name],), slot.dtype.numpy) for slot in op.output_slots}
    expected |= {slot.name: _sample(op, problem, slot, lengths[slot.name], rng) for slot in op.destinations}
    if op.output.dtype == BOOL:  # gaps are compared too, and poison is no bool
        expected[op.output.name].fill(False)
    got = run_once(device, plan, {name: array for name, array in arrays.items() if name not in constants}, expected)
    return problem_mismatch(problem, arrays | expected, got, tolerance=strided_tolerance(op, call.machine))


def _cut(size: int, most: int) -> int:
    return min(size, most + size % _UNIT)


def _small(call: StridedCall) -> tuple[Problem, dict[str, int]]:
    """And the length of each slot's array."""
    op, whole = call.op, call.problem
    sizes, n_axis = [min(size, _OUTER) for size in whole.sizes], whole.n_axis
    spatial = range(n_axis - 3, n_axis) if whole.windows else range(0)
    for axis in spatial:
        sizes[axis] = min(whole.sizes[axis], _SIDE)
    if call.is_depthwise or not whole.windows:
        axis = 0 if whole.windows else n_axis - 1
        sizes[axis] = _cut(whole.sizes[axis], _UNIT)
    sizes[n_axis] = _cut(whole.n, _ROW if op.kind == "reduce" else _COLUMNS)
    if op.kind == "reduce" and needs_whole_rows(op):  # its functions fit this length
        sizes = [*(min(size, _TAPS) for size in sizes[:-1]), whole.n]
    if op.is_gemm:
        sizes[-1] = _cut(whole.sizes[-1], _COLUMNS if whole.windows else _DEPTH)
    taps_choose_kernel = op.kind == "convolution" and (call.is_depthwise or not call.bounds_fit(is_wide=False))
    windows = tuple(
        w._replace(
            size=min(w.size, _SIDE),
            taps=w.taps if taps_choose_kernel else min(w.taps, _TAPS),
            before=max(-1, min(w.before, 1)),
        )
        for w in whole.windows
    )
    small = Problem(op, tuple(sizes), (), windows, min(whole.extent, _SIDE), whole.packed, widths=whole.widths)
    views, lengths = {}, {}
    for name, view in whole.views:
        is_dense = call.is_packed and name == op.w.name
        shapes = _shape(op, whole, name), _shape(op, small, name)
        views[name], lengths[name] = _compact(view, *shapes, is_dense, n_axis if whole.windows else None)
    return replace(small, views=tuple(views.items())), lengths


def _shape(op: Op, problem: Problem, name: str) -> list[int]:
    """Of a slot, along the problem's axes and then along a gather's."""
    widths: dict[str, int] = dict(problem.widths)
    shape: list[int] = [*problem.sizes[:-1], widths.get(name, int(problem.sizes[-1])), problem.extent]
    if name == op.x.name or (op.is_gemm and name == op.w.name):
        for axis, window in enumerate(problem.windows, problem.n_axis - 3):
            shape[axis] = window.size if name == op.x.name else window.taps
    return shape


def _compact(
    view: View, old_shape: list[int], shape: list[int], is_dense: bool, n_axis: int | None
) -> tuple[View, int]:
    """The axes keep their order in memory. Each stride stays a whole axis of the one before, or keeps its remainder."""
    old = [abs(stride) for stride in (*view.strides, view.pick)]
    order = sorted(range(len(old)), key=lambda axis: (old[axis], -axis))
    if is_dense and n_axis:
        order = [n_axis + 1, n_axis - 1, n_axis - 2, n_axis - 3, n_axis, 0]
    strides, length, old_span, span = [0] * len(old), 1, 1, 1
    for axis in (axis for axis in order if old[axis]):
        strides[axis] = length if is_dense else span if old[axis] == old_span else length + (old[axis] - length) % _UNIT
        length += strides[axis] * max(shape[axis] - 1, 0)
        old_span, span = old[axis] * old_shape[axis], strides[axis] * max(shape[axis], 1)
    offset = view.offset % _UNIT
    return View(offset, tuple(strides[:-1]), strides[-1]), length if is_dense else round_up(offset + length, _UNIT)


def _sample(op: Op, problem: Problem, slot: Slot, length: int, rng: np.random.Generator) -> np.ndarray:
    """Values near 1 in size, so that the outputs spread over their grid."""
    tensor = next(t for t in (*op.inputs, op.output) if slot == t.slot or slot in t.grid_slots)
    limits = tensor.grid or tensor.dtype
    low, high = int(max(limits.low, -_WIDEST)), int(min(limits.high, _WIDEST))
    values: np.ndarray
    if slot.role == "scale":
        spread = (high - low) / 4 if tensor.dtype.is_integer or tensor is op.output else 1
        terms = problem.k if op.is_gemm and tensor is op.w else 1
        values = rng.uniform(0.5, 1.5, length) / max(spread, 1) / math.sqrt(terms)
    elif slot.role in ("multiplier", "shift"):
        values = rng.integers(*((2**30, 2**31) if slot.role == "multiplier" else (-10, -6)), length)
    elif tensor.indexes:
        values = rng.integers(-problem.extent, problem.extent, length)
    elif slot.role == "zero_point":
        values = (low + high) // 2 + rng.integers(0, (high - low) // 8 + 1, length)
    else:
        values = rng.integers(low, high + 1, length) if slot.dtype.is_integer else rng.standard_normal(length)
    return values.astype(slot.dtype.numpy)
