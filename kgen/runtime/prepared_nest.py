"""A nest with its constants packed for one target. Its kernels read and write the caller's strided views in place."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kgen.emitters.target import Constants
from kgen.errors import TensorError
from kgen.ir.binding import bind, summed_last
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Choice, Problem, Strided
from kgen.ir.shapes import Sizes
from kgen.packing.products import check_sum_length, is_wide, longest_sum
from kgen.reference.evaluate import of_nothing
from kgen.runtime import checks, nest_checks, records
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.fast_call import NestShortcut
from kgen.runtime.memory import Launcher, Memory, check_distinct_elements, check_host_output
from kgen.runtime.prepared import SIGNATURES_KEPT, Prepared, adopted, checked_outputs
from kgen.runtime.signature import Output, Signature
from kgen.runtime.tensors import Array, DeviceArray, adopt, to_host
from kgen.runtime.views import spanned, transposed


class _Source(NamedTuple):
    slot: Slot
    place: Strided
    order: tuple[int, ...] | None  # of the axes in a copy; None if it is read where it lies


@dataclass(frozen=True)
class _Call:
    """What follows from the types, shapes and strides of the inputs."""

    op: Op
    sources: tuple[_Source, ...]
    outputs: tuple[Output, ...]
    extent: int  # of an indexed axis
    unproven_k: int  # the length of a 64-bit sum that may wrap, for all that types and constants tell; otherwise 0
    plans: dict[tuple[Strided, ...], list[tuple[Choice, Launcher]]]  # by the places of the outputs


class PreparedNest(Prepared):
    def __init__(self, op: Op, constants: Constants, backend: Backend, layer: LoadedLayer) -> None:
        super().__init__(op, constants, constants.shapes, backend, layer, None)
        self._attributes = constants.attributes
        self._constant_places = {name: Strided.dense(shape) for name, shape in constants.shapes.items()}
        self._is_packed = op.is_gemm and op.w.name in constants.shapes
        wanted = [
            slot.name for slot in op.input_slots if slot.role == "zero_point" or (op.index and slot == op.index.slot)
        ]
        self._values = {name: constants.arrays[name].copy() for name in wanted if name in constants.arrays}
        if self._is_packed and is_wide(op) and (w := constants.arrays[op.w.name]).size:
            self._values[op.w.name] = np.array([w.min(), w.max()])
        self._like_name = next((tensor.name for tensor in op.inputs if tensor.name not in constants.shapes), "")
        self._on_host = backend.gpu is None

    def _forget_plans(self) -> None:
        self._calls: dict[tuple, _Call] = {}
        self._repeats: dict[tuple, NestShortcut] = {}

    def __repr__(self) -> str:
        return f"<prepared {self.op.name} on {self.target}>"

    def workspace_bytes(self, tensors: Mapping[str, Any]) -> int:
        return _room(self._plans_for(self._call(adopted(tensors))))

    def signature(self, tensors: Mapping[str, Any]) -> Signature:
        """Its shape is the call's first problem, or None if there is nothing to do."""
        call = self._call(adopted(tensors))
        return Signature(call.op, next(iter(self._problems(call, ())), None), (), call.outputs)

    def choice(self, tensors: Mapping[str, Any]) -> Choice | None:
        return next((choice for choice, _ in self._plans_for(self._call(adopted(tensors)))), None)

    def _place(self, slot: Slot, array: Array) -> Strided | None:
        """Where a kernel can reach the tensor as it lies."""
        found = spanned(array) if isinstance(array, np.ndarray) == self._on_host else None
        return found[1] if found and not summed_last(self.op, slot, found[1]) else None

    def _call(self, arrays: Mapping[str, Array]) -> _Call:
        if self._generation != (generation := records.generation()):
            self._generation = generation
            self._forget_plans()
        key = tuple([(name, type(a), a.dtype, a.shape, a.strides, _is_aligned(a)) for name, a in arrays.items()])
        if (call := self._calls.get(key)) is None:
            if len(self._calls) >= SIGNATURES_KEPT:
                self._forget_plans()
            call = self._calls[key] = self._read_call(arrays)
        return call

    def _read_call(self, arrays: Mapping[str, Array]) -> _Call:
        checks.check_call_names(self.op, self._names, arrays)
        op = nest_checks.for_type_of(self.op, arrays[self._x_name]) if self._x_name in arrays else self.op
        shapes = {name: tensor.shape for name, tensor in (*self._constant_places.items(), *arrays.items())}
        sizes, sources = Sizes(op, shapes, self._attributes), []
        for slot in op.input_slots:
            if (array := arrays.get(slot.name)) is None:
                continue
            by_value = isinstance(array, np.ndarray) and nest_checks.is_converted(slot)
            if array.dtype != slot.dtype.numpy and not by_value:
                raise checks.wrong_type(slot, array)
            if not by_value and (place := self._place(slot, array)):
                sources.append(_Source(slot, place, None))
            else:
                order = summed_last(op, slot, Strided.dense(array.shape)) or tuple(range(len(array.shape)))
                sources.append(_Source(slot, Strided.stored(array.shape, order), order))
        outputs = tuple(Output(slot, sizes.shape(slot), sizes.shape(slot)) for slot in op.output_slots)
        call = _Call(op, tuple(sources), outputs, sizes.of[op.index.indexes or ""] if op.index else 0, 0, {})
        k = max((problem.k for problem in self._problems(call, ())), default=0) if is_wide(op) else 0
        return replace(call, unproven_k=k) if k and k > longest_sum(op, self._values) else call

    def _check_sum(self, call: _Call, tensors: Mapping[str, Any]) -> None:
        """By the values of this call, which on a GPU means waiting for them."""
        op, k = call.op, call.unproven_k
        slots = (slot for operand in (op.x, op.w) for slot in (operand.slot, operand.zero_point) if slot)
        given = {slot.name: to_host(slot.name, tensors[slot.name]) for slot in slots if slot.name in tensors}
        if (most := longest_sum(op, self._values | given)) < k:
            raise TensorError(
                f"{op.name}: {op.x.name} and {op.w.name} hold values so large that a sum of K = {k} products could "
                f"pass the 64-bit accumulator; the limit is {most}. Split K over several calls, or make one of them f32"
            )

    def _problems(self, call: _Call, outputs: tuple[Strided, ...]) -> tuple[Problem, ...]:
        places = self._constant_places | {source.slot.name: source.place for source in call.sources}
        places |= {output.slot.name: place for output, place in zip(call.outputs, outputs, strict=False)}
        found = bind(call.op, places, self._attributes, frozenset(self._constant_places))
        for problem in found:
            checks.check_sizes(call.op, problem.k, *(problem.sizes if call.op.kind != "map" else ()))
            if call.op.is_gemm and not self._is_packed:
                check_sum_length(call.op, self._values, problem.k)
        return found

    def _plans_for(self, call: _Call, outputs: tuple[Strided, ...] = ()) -> list[tuple[Choice, Launcher]]:
        """No `outputs` are dense ones."""
        if (plans := call.plans.get(outputs)) is None:
            signatures = [Signature(call.op, problem, (), call.outputs) for problem in self._problems(call, outputs)]
            plans = call.plans[outputs] = [self._select(signature) for signature in signatures]
        return plans

    def _run(self, tensors: Mapping[str, Any], out: Any, workspace: Any) -> Any:
        key = NestShortcut.key(tensors) if self._on_host else None
        shortcut = self._repeats.get(key) if key and self._generation == records.generation() else None
        if shortcut and (y := shortcut.run(tensors, out, workspace)) is not None:
            return y

        arrays = adopted(tensors)
        call = self._call(arrays)
        memory = self.backend.memory_like(tensors.get(self._like_name))
        if call.op.index:
            name = call.op.index.name
            if isinstance(indices := self._values.get(name, arrays.get(name)), np.ndarray):
                checks.check_range(name, indices, -call.extent, call.extent - 1)
        flats = {source.slot.name: _flat(call.op, memory, source, arrays[source.slot.name]) for source in call.sources}
        if call.unproven_k:
            self._check_sum(call, tensors)

        given: list[Any] = checked_outputs(call.outputs, out) if out is not None else [None] * len(call.outputs)
        written, places, copies = [], [], []
        for (slot, shape, _), array in zip(call.outputs, given, strict=True):
            flat, place = self._in_place(memory, slot, array, flats) if array is not None else (None, None)
            if flat is None:
                fresh = memory.empty(shape, slot.dtype.numpy)
                flat, place = memory.readable(slot.name, fresh, (fresh.size,)), None
                copies += [(fresh, array)] if array is not None else []
                array = fresh
            flats[slot.name] = flat
            written.append(array)
            places.append(place or Strided.dense(shape))

        is_dense = all(place == Strided.dense(place.shape) for place in places)
        plans = self._plans_for(call, () if is_dense else tuple(places))
        is_plain = is_dense and len(plans) == len(written) == 1 and not (call.op.index or call.unproven_k)
        if key and is_plain and all(source.order is None for source in call.sources):
            self._repeats[key] = NestShortcut(plans[0][1], tensors, call.outputs[0])
        if workspace is not None:
            workspace = memory.workspace(adopt("workspace", workspace), _room(plans), flats)
        for _, plan in plans:
            memory.run(plan, flats, workspace)
        for (slot, shape, _), array in zip(call.outputs[1:], written[1:], strict=True):
            if not plans and 0 not in shape:
                memory.copy(np.full(shape, of_nothing(call.op, slot.role), slot.dtype.numpy), array)
        if out is None:
            return memory.deliver(written[0]) if len(written) == 1 else tuple(map(memory.deliver, written))
        for fresh, array in copies:
            memory.copy(fresh, array)
        return out

    def _in_place(self, memory: Memory, slot: Slot, array: Array, flats: Mapping[str, Any]) -> tuple[Any, Any]:
        """The flat array and the place of a caller's output. The first is None if a kernel must write elsewhere."""
        if isinstance(array, np.ndarray):
            check_host_output("out", array)
        elif array.strides is not None:
            check_distinct_elements("out", array.shape, array.strides)
        if isinstance(array, DeviceArray) and self._on_host:
            raise TensorError('out is on a GPU, but this op was prepared for the host. Prepare it with target="cuda"')
        if not (self._place(slot, array) and (found := spanned(array))):
            return None, None
        return memory.writable("out", found[0], (found[0].size,), flats), found[1]


def _is_aligned(array: Array) -> bool:
    return array.flags.aligned if isinstance(array, np.ndarray) else not array.pointer % array.dtype.itemsize


def _room(plans: list[tuple[Choice, Launcher]]) -> int:
    return max((plan.workspace_bytes for _, plan in plans), default=0)


def _flat(op: Op, memory: Memory, source: _Source, array: Array) -> Any:
    slot = source.slot
    if source.order is None:
        found = spanned(array)
        assert found is not None
        array = found[0]
    else:
        if isinstance(array, np.ndarray) and nest_checks.is_converted(slot):
            array = checks.fit_values(op, slot, array, array.shape)
        array = transposed(array, source.order)
    return memory.readable(slot.name, array, (array.size,) if slot.layout else ())
