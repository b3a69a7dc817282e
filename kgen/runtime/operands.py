"""A call's tensors as kernels take them. Only what they cannot reach where it lies is copied."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.ir.binding import summed_last
from kgen.ir.op import Slot
from kgen.ir.problem import Strided
from kgen.runtime import checks
from kgen.runtime.memory import Memory, check_distinct_elements
from kgen.runtime.signature import Signature
from kgen.runtime.tensors import Array, DeviceArray, adopt, is_lazy
from kgen.runtime.views import is_dense, share_elements, spanned, spread, transposed

_NOT_ARRAYS = (list, np.generic, float, int)


def readable_inputs(memory: Memory, signature: Signature, arrays: Mapping[str, Any]) -> dict[str, Any]:
    pattern, inputs = signature.pattern, {}
    for slot, is_converted, order, place, spread_over in pattern.inputs:
        array = arrays[slot.name]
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
    memory: Memory, signature: Signature, inputs: Mapping[str, Any], out: Any, may_stride: bool
) -> tuple[dict[str, Any], dict[str, Strided], list[tuple[Array, Array]]]:
    """For a caller's `out`: what kernels write, by slot; the places of what is not dense; the copies that follow."""
    given, outputs = out if type(out) is tuple else (out,), signature.outputs
    if len(given) != len(outputs):
        raise TensorError(f"out must be ({', '.join(output.slot.name for output in outputs)})")
    arrays: dict[str, Any] = {}
    checked: dict[str, Array] = {}
    places, copies = {}, []
    for number, (slot, shape, caller_shape) in enumerate(outputs):
        array = _checked(slot, caller_shape, given[number])
        for name, earlier in checked.items():
            if share_elements(earlier, array):
                raise TensorError(f"out has {name} and {slot.name} in the same memory; each needs its own")
        checked[slot.name] = array
        found = spanned(array) if may_stride and shape == caller_shape and not is_dense(array) else None
        if found and summed_last(signature.op, slot, found[1]):
            found = None
        written = memory.writable("out", found[0] if found else array, {**inputs, **arrays} if arrays else inputs)
        if written is None:
            written = memory.empty(caller_shape, slot.dtype.numpy)
            copies.append((written, array))
        elif found:
            places[slot.name] = found[1]
        arrays[slot.name] = written
    return arrays, places, copies


def _checked(slot: Slot, shape: tuple[int, ...], value: Any) -> Array:
    if isinstance(value, _NOT_ARRAYS):
        raise TensorError(f"out is a {type(value).__name__}; expected an array")
    if is_lazy(value):
        raise TensorError("out is a lazily negated or conjugated view, which a kernel cannot write")
    array = adopt("out", value)
    if array.dtype != slot.dtype.numpy or array.shape != shape:
        raise TensorError(f"out is {checks.described(array)}; {slot.name} is {slot.dtype}{list(shape)}")
    if array.read_only if isinstance(array, DeviceArray) else not array.flags.writeable:
        raise TensorError("out is read-only")
    if array.strides and 0 in array.strides and array.size:
        check_distinct_elements("out", array.shape, array.strides)
    return array
