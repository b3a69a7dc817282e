"""Holds the tensors of a nest against their slots, before any native code sees them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.emitters.target import Constants
from kgen.errors import TensorError
from kgen.ir.attributes import Attributes
from kgen.ir.op import Op, Slot
from kgen.ir.shapes import Sizes
from kgen.packing.products import check_offset, fold_product, weight_matrices
from kgen.runtime import checks
from kgen.runtime.tensors import Array, to_host
from kgen.spec.dtypes import BY_NUMPY, I32

OFFSET = "offset"


def has_offset(op: Op, given: Mapping[str, Any]) -> bool:
    return op.is_gemm and OFFSET in given and all(slot.name != OFFSET for slot in op.input_slots)


def for_type_of(op: Op, x: Array) -> Op:
    """The op for this x, if it takes several types."""
    dtype = BY_NUMPY.get(x.dtype)
    if not op.x.choices or dtype == op.x.dtype:
        return op
    if dtype not in op.x.choices:
        raise TensorError(f"{op.x.name} is {checks.described(x)}; expected {' or '.join(map(str, op.x.choices))}")
    return op.with_x_dtype(dtype)


def is_converted(slot: Slot) -> bool:
    """Whether a host array of another type is taken, if no value changes."""
    return slot.role != "data" or not slot.layout


def check_nest_constants(op: Op, given: Mapping[str, Any], attributes: Attributes) -> Constants:
    """Any input may be constant, but for the x of anything other than a map."""
    slots = {slot.name: slot for slot in op.input_slots}
    checks.check_names(op, given, [*slots, *[OFFSET] * op.is_gemm])
    arrays = {name: to_host(name, value) for name, value in given.items() if name in slots}
    for tensor in op.inputs:
        if tensor.name in arrays and tensor is op.x and (op.kind != "map" or len(op.x.choices) > 1):
            raise TensorError(f"{tensor.name} is what {op.name} runs on, so it is no constant. Pass it to dispatch")
        if tensor.name in arrays and tensor.follows_x:
            raise TensorError(f"{tensor.name} has the type of {op.x.name}, which is not known yet. Pass it to dispatch")
    is_packed = op.is_gemm and op.w.name in arrays
    if is_packed and (missing := [slot.name for slot in op.w.grid_slots if slot.name not in arrays]):
        raise TensorError(f"{op.name} needs {', '.join(missing)}: weights and their grids are packed by prepare")
    shapes = {name: array.shape for name, array in arrays.items()}
    Sizes(op, shapes, attributes)
    for name, array in arrays.items():
        slot = slots[name]
        if array.dtype != slot.dtype.numpy and slot.role == "data" and len(slot.layout) > 1:
            raise checks.wrong_type(slot, array)
        array = checks.fit_values(op, slot, array, array.shape)
        arrays[name] = np.require(array if slot.layout else array.reshape(()), requirements=("C", "A"))
    n, k = None, 1
    if is_packed:
        arrays[op.w.name] = weight_matrices(op, arrays[op.w.name], attributes)
        _, n, k = arrays[op.w.name].shape
        if op.sum_type == I32:
            fold_product(op, arrays, shapes[op.w.name])  # refuses weights whose sums could wrap
    if has_offset(op, given):
        check_offset(op, arrays, shapes.get(op.w.name, ()), to_host(OFFSET, given[OFFSET]))
    return Constants(n, k, arrays, {}, shapes, attributes)
