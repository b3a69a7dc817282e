"""What follows from the types, shapes and strides of a call's tensors.

Binding is done once for a `CallPattern`, which has symbols for its sizes. A `Signature` only gives those their values.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kgen.emitters.matrices import check_sum_length, is_wide, longest_sum
from kgen.ir.attention import kernel_slots
from kgen.ir.attributes import Attributes
from kgen.ir.axes import matrix_form, matrix_order
from kgen.ir.binding import summed_last
from kgen.ir.dims import Dim, size_of, symbol
from kgen.ir.fused import Fuses
from kgen.ir.op import Op, Slot
from kgen.ir.plan import ExecutionPlan, op_plan
from kgen.ir.problem import Choice, Problem, Strided
from kgen.ir.shapes import Dims, ShapePattern, Sizes, pattern_of
from kgen.ir.split import split
from kgen.runtime import checks
from kgen.runtime.backend import Run
from kgen.runtime.layers import PackedOp
from kgen.runtime.recent import Recent
from kgen.runtime.tensors import Array
from kgen.runtime.views import is_dense, spanned
from kgen.spec.dtypes import I32


class Input(NamedTuple):
    slot: Slot
    is_converted: bool  # a small host array, whose values are checked and converted on every call
    order: tuple[int, ...] | None = None  # of its axes in the dense copy that kernels get, if it is not their own
    place: Strided | None = None  # if it is not dense, and kernels read it where it lies
    spread: tuple[Dim, ...] | None = None  # the shape that its one value is spread over


class Output(NamedTuple):
    slot: Slot
    shape: Dims  # as the slot's layout has it
    caller_shape: Dims


class CallShapes(NamedTuple):
    """Of a call's tensors, by slot."""

    flat: dict[str, Dims]  # as the layouts have them
    rows: Dims | None  # the axes that the caller gave for the op's `rows`


def call_shapes(op: Op, slots: Mapping[str, Slot], arrays: Mapping[str, Array]) -> CallShapes:
    x = arrays.get(op.x.name)
    rows = checks.given_rows(op, None if x is None else x.shape)
    return CallShapes({name: checks.flat_shape(op, slots[name], a.shape, rows) for name, a in arrays.items()}, rows)


@lru_cache(maxsize=256)
def _plan(
    op: Op, attributes: Attributes, constants: tuple, tensors: tuple, shapes: tuple, fuses: Fuses
) -> ExecutionPlan:
    """Layers that are alike share it."""
    stages = split(op, frozenset(dict(constants)), fuses)
    return op_plan(stages, dict(tensors), dict(constants), attributes, ShapePattern(dict(shapes)))


class CallPattern:
    """Calls that differ only in sizes above 1, if their tensors are dense and `is_general`. Otherwise one call.

    `outputs` has the places of those that are not dense.
    """

    def __init__(
        self,
        op: Op,
        packed: PackedOp,
        pinned: Mapping[int, Choice],
        slots: Mapping[str, Slot],
        arrays: Mapping[str, Array],
        is_general: bool = True,
        outputs: Mapping[str, Strided] | None = None,
    ) -> None:
        self.op = op = checks.for_types_of(op, arrays)
        self.packed, self.pinned, self.stages = packed, pinned, packed.stages(op)
        self.slots = slots = dict(slots) | {
            slot.name: slot for slot in (*op.input_slots, *op.destinations) if slot.name in slots
        }  # type: ignore[operator]
        flat = call_shapes(op, slots, arrays).flat
        Sizes(op, {**packed.shapes, **flat}, packed.attributes)
        inputs = [self._input(slots[name], array, flat[name]) for name, array in arrays.items()]
        is_general = is_general and not any(each.place for each in inputs)
        self.shapes = pattern_of(op, flat, packed.shapes) if is_general else ShapePattern(flat)
        sizes = Sizes(op, {**packed.shapes, **self.shapes.shapes}, packed.attributes)
        self.inputs = [each._replace(spread=sizes.shape(each.slot)) if each.spread else each for each in inputs]

        tensors = dict(outputs or {})
        for slot, _, order, place, spread in self.inputs:
            shape = self.shapes.shapes[slot.name] if spread is None else spread
            tensors.setdefault(slot.name, place or Strided.stored(shape, order or range(len(shape))))
        known = (tuple(each.items()) for each in (packed.shapes, tensors, self.shapes.shapes))
        self.plan = _plan(op, packed.attributes, *known, packed.backend.fuses)
        self.executable = packed.backend.executable(self.plan, packed.layers, pinned)

        self.output_types = [slot.dtype.numpy for slot in op.output_slots]
        self._outputs = [sizes.shape(slot) for slot in op.output_slots]
        self.extent = sizes.of[op.index.indexes or ""] if op.index else 0
        self.columns = {y.name: sizes.of[y.layout[-1]] for y in op.outputs if y.format}
        self.sums = [call.problem.k for call in self.plan.calls if _may_wrap(op, call.problem)]
        self.longest_sum = longest_sum(op, packed.values) if self.sums else 0
        self.writes_strided = (
            len(self.stages) == 1 and all(map(all, flat.values())) and not packed.layers[0].packed.is_dense
        )
        is_direct = all(each.place or is_dense(arrays[each.slot.name]) for each in self.inputs)
        is_direct &= not any(each.is_converted or each.order or each.spread for each in self.inputs)
        # A native plan checks the ids of experts itself, but not the indices of a gather or a scatter.
        is_direct &= not any(stage.op.index and not stage.op.is_gemm for stage in self.stages)
        self.is_direct = is_direct  # whether kernels take the call's arrays with no check or copy
        self._places = {symbol(name): place for place, name in enumerate(self.shapes.symbols)}

    def _input(self, slot: Slot, array: Array, shape: Dims) -> Input:
        is_on_host = isinstance(array, np.ndarray)
        is_converted = is_on_host and checks.is_converted(self.op, slot, array.dtype)
        if array.dtype != slot.dtype.numpy and not is_converted:
            raise checks.wrong_type(slot, array)
        readers = [
            (stage.op, own, layer.packed.is_dense)
            for stage, layer in zip(self.stages, self.packed.layers, strict=True)
            for own in _strided_slots(stage.op)
            if stage.slots[own.name] == slot.name
        ]
        rank = len(shape)
        for op, own, _ in (reader for reader in readers if reader[2] and (reader[0].is_gemm or matrix_form(reader[0]))):
            if slot.role != "data":
                return Input(slot, is_converted, spread=(1,) if slot.layout and array.size == 1 else None)
            order = matrix_order(op, own, rank) if matrix_form(op) else tuple(range(rank))
            return Input(slot, is_converted, None if order == tuple(range(rank)) else order)
        is_reachable = is_on_host == (self.packed.backend.gpu is None) and array.shape == shape and not is_converted
        found = spanned(array) if is_reachable and slot in _strided_slots(self.op) and not is_dense(array) else None
        if found and not any(summed_last(op, own, found[1]) for op, own, _ in readers):
            return Input(slot, False, place=found[1])
        orders = (summed_last(op, own, Strided.dense(shape)) for op, own, _ in readers)
        return Input(slot, is_converted, next(filter(None, orders), None))

    def signature(self, shapes: CallShapes, loads: bool) -> Signature | None:
        """None if the shapes are not of this pattern, or its plan refuses them. With `loads`, it has its kernels."""
        if (sizes := self.shapes.match(shapes.flat)) is None:
            return None
        signature = Signature(self, sizes, shapes.rows)
        if not loads:
            return signature if self.plan.holds(sizes) else None
        if (run := self.executable.at(sizes)) is None:
            return None
        signature.run = run
        return signature

    def value(self, size: Dim, sizes: Dims) -> int:
        if isinstance(size, int):
            return size
        place = self._places.get(size)
        return size_of(size, dict(zip(self.shapes.symbols, sizes, strict=True))) if place is None else sizes[place]

    def output_shapes(self, sizes: Dims, run: Run | None = None) -> list[Dims]:
        """By output slot. A `run` at these sizes has worked them out already."""
        if run is not None:
            shapes = run.output_shapes
            return [shapes[slot.name] for slot in self.op.output_slots]
        return [tuple([self.value(size, sizes) for size in shape]) for shape in self._outputs]

    def longest_unproven(self, sizes: Dims) -> int:
        """The length of an integer sum that may wrap, for all that types and constants tell; otherwise 0."""
        k = max((self.value(k, sizes) for k in self.sums), default=0)
        return k if k > self.longest_sum else 0


def _strided_slots(op: Op) -> tuple[Slot, ...]:
    """The inputs that a kernel may be able to read at any strides."""
    return kernel_slots(op)[:-1] if op.kind == "attention" else op.input_slots


def _may_wrap(op: Op, problem: Problem) -> bool:
    """Whether it sums integers, and `prepare` could not prove that the sums fit."""
    if not problem.op.is_gemm:
        return False
    return is_wide(op) or (op.sum_type == I32 and problem.op.w.name not in problem.packed)


class Signature:
    """One call's sizes, and once it is loaded, its kernels."""

    __slots__ = ("op", "outputs", "pattern", "run", "sizes", "strided_runs", "unproven_k")

    def __init__(self, pattern: CallPattern, sizes: Dims, rows: Dims | None) -> None:
        self.pattern, self.sizes, self.op = pattern, sizes, pattern.op
        self.outputs = [
            Output(slot, shape, checks.caller_shape(self.op, slot, shape, rows))
            for slot, shape in zip(self.op.output_slots, pattern.output_shapes(sizes), strict=True)
        ]
        self.unproven_k = pattern.longest_unproven(sizes)  # a 64-bit sum is then checked by each call's values
        if self.unproven_k:
            check_sum_length(self.op, pattern.packed.values, self.unproven_k)
        self.run: Run
        self.strided_runs: Recent[tuple, Run] | None = None  # by the places of outputs that are not dense

    @property
    def problems(self) -> list[tuple[int, Problem]]:
        """Those that have something to write, in order, each with the number of its stage."""
        sized = self.pattern.plan.at(self.sizes)
        assert sized is not None
        return [(call.layer, call.problem) for call in sized.calls]
