"""A call's tensors as kernels take them. Only what they cannot reach where it lies is copied."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.ir.binding import summed_last
from kgen.ir.blocks import checkpoint_arrays
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Strided
from kgen.runtime import checks
from kgen.runtime.memory import Memory, check_distinct_elements
from kgen.runtime.signature import Signature
from kgen.runtime.tensors import Array, DeviceArray, adopt, is_lazy, to_host
from kgen.runtime.views import address, is_dense, share_elements, spanned, spread, transposed
from kgen.spec.format_columns import groups_in_order, with_groups
from kgen.spec.format_layout import BLOCKS

_NOT_ARRAYS = (list, tuple, np.generic, float, int)


def readable_inputs(memory: Memory, signature: Signature, arrays: Mapping[str, Any]) -> dict[str, Any]:
    pattern, inputs = signature.pattern, {}
    for slot, is_converted, order, place, spread_over in pattern.inputs:
        array = arrays[slot.name]
        if slot in signature.op.destinations:
            continue
        if is_converted:
            array = checks.fit_values(signature.op, slot, array)
        if spread_over:
            array = spread(array, tuple(pattern.value(size, signature.sizes) for size in spread_over))
        elif order:
            array = transposed(array, order)
        elif place and (found := spanned(array)):
            array = found[0]
        inputs[slot.name] = memory.readable(slot.name, array, not slot.layout)
    return inputs


def placed_outputs(
    memory: Memory,
    signature: Signature,
    inputs: Mapping[str, Any],
    out: Any,
    may_stride: bool,
    is_in_place: bool = False,
) -> tuple[dict[str, Any], dict[str, Strided], list[tuple[Array, Array]]]:
    """For a caller's `out`: what kernels write, by slot; the places of what is not dense; the copies that follow."""
    given, outputs = out if type(out) is tuple else (out,), signature.outputs
    if len(given) != len(outputs):
        raise TensorError(f"out must be ({', '.join(output.slot.name for output in outputs)})")
    arrays: dict[str, Any] = {}
    checked: dict[str, Array] = {}
    places, copies = {}, []
    for number, (slot, shape, caller_shape) in enumerate(outputs):
        array = _checked(slot, caller_shape, given[number], signature.op.owner(slot).name if is_in_place else "out")
        for name, earlier in checked.items():
            if share_elements(earlier, array):
                raise TensorError(f"out has {name} and {slot.name} in the same memory; each needs its own")
        checked[slot.name] = array
        found = spanned(array) if may_stride and shape == caller_shape and not is_dense(array) else None
        if found and (
            summed_last(signature.op, slot, found[1]) or (signature.op.owner(slot).format and found[1].strides[-1] != 1)
        ):
            found = None
        written = memory.writable("out", found[0] if found else array, {**inputs, **arrays} if arrays else inputs)
        if written is None:
            written = memory.empty(caller_shape, slot.dtype.numpy)
            copies.append((written, array))
        elif found:
            places[slot.name] = found[1]
        arrays[slot.name] = written
    return arrays, places, copies


def fill_destinations(
    memory: Memory, before: Mapping[str, Array], outputs: Mapping[str, Any], out: Any, copies: list[tuple[Array, Array]]
) -> None:
    """Where a scatter does not write the caller's own array, the one that it writes starts as a copy of that."""
    for (name, written), given in zip(outputs.items(), out if type(out) is tuple else (out,), strict=True):
        array, old = adopt("out", given), before[name]
        if any(source is written for source, _ in copies):
            memory.copy(old, written)
        elif (address(array), array.strides) != (address(old), old.strides):
            memory.copy(old, array)


def has_plain_outputs(op: Op) -> bool:
    """Whether a caller gets the outputs as kernels write them."""
    return not any(y.places or [part.name for part in y.format.parts] != [BLOCKS] for y in op.outputs if y.format)


def delivered(memory: Memory, signature: Signature, outputs: Mapping[str, Array]) -> list[Any]:
    """As the caller's kind of tensor. One in a format is laid out as a checkpoint holds it, which the host does."""
    if has_plain_outputs(signature.op):
        return [memory.deliver(array) for array in outputs.values()]

    def placed(array: np.ndarray) -> Any:
        memory.copy(array, copy := memory.empty(array.shape, array.dtype))
        return memory.deliver(copy)

    results: list[Any] = []
    for y in signature.op.outputs:
        if not y.format:
            results += [memory.deliver(outputs[slot.name]) for slot in (y.slot, *y.grid_slots * y.is_dynamic)]
            continue
        parts = {slot.layout[-1]: to_host(y.name, memory.deliver(outputs[slot.name])) for slot in y.parts}
        *leading, _ = outputs[y.parts[0].name].shape
        k = signature.pattern.value(signature.pattern.columns[y.name], signature.sizes)
        rows = {key: array.reshape(math.prod(leading), array.shape[-1]) for key, array in parts.items()}
        stored = checkpoint_arrays(y, (*leading, k), with_groups(y.format, rows, groups_in_order(y.format, k)))
        results.append({n: placed(a) for n, a in stored.items()} if isinstance(stored, dict) else placed(stored))
    return results


def _checked(slot: Slot, shape: tuple[int, ...], value: Any, name: str) -> Array:
    if isinstance(value, _NOT_ARRAYS):
        raise TensorError(f"{name} is a {type(value).__name__}; expected an array")
    if is_lazy(value):
        raise TensorError(f"{name} is a lazily negated or conjugated view, which a kernel cannot write")
    array = adopt(name, value)
    if array.dtype != slot.dtype.numpy or array.shape != shape:
        raise TensorError(f"{name} is {checks.described(array)}; {slot.name} is {slot.dtype}{list(shape)}")
    if array.read_only if isinstance(array, DeviceArray) else not array.flags.writeable:
        raise TensorError(f"{name} is read-only")
    if array.strides and 0 in array.strides and array.size:
        check_distinct_elements(name, array.shape, array.strides)
    return array
