"""A call's tensors as kernels take them. Only what they cannot reach where it lies is copied."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.ir.binding import summed_last
from kgen.ir.problem import Strided
from kgen.runtime import checks
from kgen.runtime.memory import Memory, check_distinct_elements
from kgen.runtime.signature import Output, Signature
from kgen.runtime.tensors import Array, DeviceArray, adopt, is_lazy
from kgen.runtime.views import is_dense, share_elements, spanned, spread, transposed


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


class PlacedOutputs(NamedTuple):
    arrays: dict[str, Any]  # that kernels write, by slot
    strided: dict[str, Strided]  # the places of those that are not dense
    copies: list[tuple[Array, Array]]  # that must follow the run


def placed_outputs(
    memory: Memory, signature: Signature, inputs: Mapping[str, Any], out: Any, may_stride: bool
) -> PlacedOutputs:
    """For outputs that the caller gives."""
    placed = PlacedOutputs({}, {}, [])
    for (slot, shape, caller_shape), array in zip(signature.outputs, _checked(signature.outputs, out), strict=True):
        is_reachable = may_stride and shape == caller_shape and not is_dense(array)
        found = spanned(array) if is_reachable else None
        if found and summed_last(signature.op, slot, found[1]):
            found = None
        written = memory.writable("out", found[0] if found else array, {**inputs, **placed.arrays})
        if written is None:
            written = memory.empty(caller_shape, slot.dtype.numpy)
            placed.copies.append((written, array))
        elif found:
            placed.strided[slot.name] = found[1]
        placed.arrays[slot.name] = written
    return placed


def _checked(outputs: list[Output], out: Any) -> list[Array]:
    given = out if type(out) is tuple else (out,)
    if len(given) != len(outputs):
        raise TensorError(f"out must be ({', '.join(output.slot.name for output in outputs)})")
    arrays: list[Array] = []
    for (slot, _, caller_shape), value in zip(outputs, given, strict=True):
        if isinstance(value, list | np.generic | float | int):
            raise TensorError(f"out is a {type(value).__name__}; expected an array")
        if is_lazy(value):
            raise TensorError("out is a lazily negated or conjugated view, which a kernel cannot write")
        array = adopt("out", value)
        if array.dtype != slot.dtype.numpy or array.shape != caller_shape:
            raise TensorError(f"out is {checks.described(array)}; {slot.name} is {slot.dtype}{list(caller_shape)}")
        if array.read_only if type(array) is DeviceArray else not array.flags.writeable:  # type: ignore[union-attr]
            raise TensorError("out is read-only")
        if array.strides and not is_dense(array):
            check_distinct_elements("out", array.shape, array.strides)
        for other, earlier in zip(outputs, arrays, strict=False):
            if share_elements(earlier, array):
                raise TensorError(f"out has {other.slot.name} and {slot.name} in the same memory; each needs its own")
        arrays.append(array)
    return arrays
