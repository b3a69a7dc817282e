"""Holds tensors against their slots, before any native code sees them."""

import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from kgen.emitters.matrices import check_offset, fold_igemm, longest_sum, weight_matrices
from kgen.emitters.target import Constants
from kgen.errors import TensorError
from kgen.ir.attributes import NO_ATTRIBUTES, Attributes
from kgen.ir.axes import matrix_form
from kgen.ir.blocks import check_blocks, require_one_order, stored_parts
from kgen.ir.op import Op, Slot, Tensor
from kgen.ir.scaled_blocks import as_blocks, scaled_weights
from kgen.ir.shapes import Dims, Sizes
from kgen.runtime.tensors import Array, adopt, to_host
from kgen.spec.dtypes import BY_NUMPY, F32, I32, U8
from kgen.spec.format import Blocks
from kgen.spec.format_layout import BLOCKS

OFFSET = "offset"  # a GEMM's zero-point term, as a caller has computed it. It is checked, and then not used


class GivenConstants(NamedTuple):
    """The constants of a whole op, checked, on the host. They may be the caller's own arrays."""

    arrays: dict[str, np.ndarray]  # by slot: of its type, and contiguous
    blocks: dict[str, Blocks]  # by tensor in a format
    shapes: dict[str, Dims]  # of both; for a format, in values


def described(array: Array) -> str:
    return f"{BY_NUMPY.get(array.dtype, array.dtype)}{list(array.shape)}"


def wrong_type(slot: Slot, array: Array) -> TensorError:
    return TensorError(f"{slot.name} is {described(array)}; expected {slot.dtype} ({slot.dtype.numpy.name})")


def by_name(tensors: Any) -> Mapping[str, Any]:
    if type(tensors) is not dict and not isinstance(tensors, Mapping):
        raise TensorError(f'tensors are given by name, as in {{"x": x}}, not as a {type(tensors).__name__}')
    return tensors


def check_names(op: Op, given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(known)}"
            raise TensorError(f"{op.name} has no tensor {name!r}. {hint}")


def format_keys(tensor: Tensor, given: Collection[str]) -> tuple[str, ...]:
    """Those of `given` that hold a tensor in a format."""
    assert tensor.format is not None
    return tensor.format.array_names(tensor.name, given)


def has_offset(op: Op, given: Collection[str]) -> bool:
    return op.is_gemm and OFFSET in given and all(slot.name != OFFSET for slot in op.input_slots)


def for_types_of(op: Op, arrays: Mapping[str, Array]) -> Op:
    """The op for these arrays, where it takes several types."""
    for tensor in op.inputs:
        array = arrays.get(tensor.name) if tensor.choices else None
        if array is not None and (dtype := BY_NUMPY.get(array.dtype)) != tensor.dtype:
            if dtype not in tensor.choices:
                choices = " or ".join(map(str, tensor.choices))
                raise TensorError(f"{tensor.name} is {described(array)}; expected {choices}")
            op = op.with_dtypes({tensor.name: dtype})
    return op


def is_converted(op: Op, slot: Slot, dtype: np.dtype) -> bool:
    """Whether a host array of this type has its values checked and converted: a grid's, a scalar, a bias or indices."""
    is_vector = len(slot.layout) == 1 and slot.name in (tensor.name for tensor in op.extras)
    return slot.role != "data" or not slot.layout or ((is_vector or _is_index(op, slot)) and dtype != slot.dtype.numpy)


def _is_index(op: Op, slot: Slot) -> bool:
    return op.index is not None and slot.name == op.index.name


def fit_values(op: Op, slot: Slot, array: np.ndarray) -> np.ndarray:
    """The values in the slot's type, and in its range. Only float64 to float32 may round."""
    if array.dtype != slot.dtype.numpy:
        if array.dtype.kind not in "iuf" and array.dtype not in BY_NUMPY:
            raise wrong_type(slot, array)
        with np.errstate(all="ignore"):
            wide = array.astype(np.float64)
            array = wide.astype(slot.dtype.numpy)
        if slot.dtype != F32 and (changed := array.astype(np.float64) != wide).any():
            raise TensorError(f"{slot.name} holds {wide[changed].flat[0]:.9g}, which {slot.dtype} cannot hold")
    if slot.role == "scale" and (bad := ~np.isfinite(array) | (array == 0)).any():
        raise TensorError(f"{slot.name} holds {array[bad].flat[0]}; a scale must be finite and not 0")
    if limits := op.limits(slot):
        check_range(slot.name, array, *limits)
    return array


def check_range(name: str, array: np.ndarray, low: float, high: float) -> None:
    if array.size and not low <= array.min() <= array.max() <= high:
        stray = array[~((low <= array) & (array <= high))].flat[0]
        raise TensorError(f"{name} holds {stray}; expected {low:.10g} to {high:.10g}")


def given_rows(op: Op, x_shape: Dims | None) -> Dims | None:
    """The axes that a caller gave for the op's `rows`. None if it has none, or if x is a constant."""
    if not (op.rows and x_shape):
        return None
    return x_shape[:-1] if op.x.layout[0] == op.rows else x_shape[-1:]


def caller_shape(op: Op, slot: Slot, shape: Dims, rows: Dims | None) -> Dims:
    """The inverse of `flat_shape`, for an output."""
    return (*rows, *shape[1:]) if rows is not None and slot.layout[:1] == (op.rows,) else shape


def flat_shape(op: Op, slot: Slot, shape: Dims, rows: Dims | None) -> Dims:
    """A shape as the slot's layout has it, for an op whose `rows` the caller gave as these axes.

    A vector may also come as the row or the column that it is beside the output.
    """
    layout = slot.layout
    if rows is not None and layout and layout[0] == op.rows:
        if len(shape) == len(rows) + len(layout) - 1 and shape[: len(rows)] == rows:
            return (math.prod(rows), *shape[len(rows) :])
        if len(layout) == 1 and shape in ((*rows, 1), (math.prod(rows), 1)):
            return (math.prod(rows),)
    elif op.rows and len(layout) == 1 and len(shape) == 2 and shape[0] == 1:
        return shape[1:]
    return shape


def check_given(op: Op, given: Mapping[str, Any], attributes: Attributes) -> GivenConstants:
    """Any input may be a constant, unless its type is not known before x is."""
    slots = {slot.name: slot for slot in op.input_slots}
    keys = {tensor: format_keys(tensor, given) for tensor in op.formatted}
    of_formats = [key for tensor, found in keys.items() for key in found or [tensor.name] if key not in slots]
    check_names(op, given, [*slots, *of_formats, *[OFFSET] * has_offset(op, given)])
    for tensor in op.inputs:
        if tensor.name in given and op.waits_for_x(tensor):
            types = (
                "may have several types" if tensor.choices else f"has the type of {op.x.name}, which is not known yet"
            )
            raise TensorError(f"{tensor.name} {types}, so it is no constant. Pass it to dispatch")
    packed = [w for w in op.weights if w.name in given and not op.decodes_first(w)]
    if missing := [slot.name for w in packed for slot in w.grid_slots if slot.name not in given]:
        raise TensorError(f"{op.name} needs {', '.join(missing)}: weights and their grids are packed by prepare")

    arrays = {name: to_host(name, value) for name, value in given.items() if name in slots}
    checked = GivenConstants({}, {}, {name: flat_shape(op, slots[name], a.shape, None) for name, a in arrays.items()})
    for tensor in (tensor for tensor, found in keys.items() if found):
        checked.shapes[tensor.name], checked.blocks[tensor.name] = host_blocks(tensor, given)
    Sizes(op, checked.shapes, attributes)
    for name, array in arrays.items():
        slot = slots[name]
        if array.dtype != slot.dtype.numpy and slot.role == "data" and len(slot.layout) > 1 and not _is_index(op, slot):
            raise wrong_type(slot, array)
        array = fit_values(op, slot, array).reshape(checked.shapes[name] if slot.layout else ())
        checked.arrays[name] = np.require(array, requirements=("C", "A"))
    if has_offset(op, given):
        constants = kernel_constants(op, {name: name for name in checked.arrays}, checked, attributes)
        check_offset(op, constants.arrays, checked.shapes.get(op.w.name, ()), to_host(OFFSET, given[OFFSET]))
    return checked


def kernel_constants(op: Op, names: Mapping[str, str], given: GivenConstants, attributes: Attributes) -> Constants:
    """What a primitive op packs. `names` has the name in `given` of each of its slots."""
    arrays = {own: given.arrays[name] for own, name in names.items() if name in given.arrays}
    shapes = {own: given.shapes[name] for own, name in names.items() if name in given.shapes}
    if op.is_fused:
        formatted = {w.name: given.blocks[names[w.name]] for w in op.formatted} | scaled_weights(op, arrays)
        return Constants(None, shapes[op.w.name][-1], arrays, {}, shapes, attributes, formatted)
    if op.w.format and op.w.name in shapes:
        *rows, k = shapes[op.w.name]
        require_one_order(op.w, given.blocks[names[op.w.name]])
        return Constants(math.prod(rows), k, arrays, given.blocks[names[op.w.name]], shapes, attributes)
    if not (op.is_gemm and op.w.name in arrays):
        return Constants(None, 1, arrays, {}, shapes, attributes)
    zero_points = {name: array for name, array in arrays.items() if name not in (op.x.name, op.w.name)}
    arrays[op.w.name] = weight_matrices(op, arrays[op.w.name], attributes)
    _, n, k = arrays[op.w.name].shape
    if op.w.blocks and op.w.scale and (form := matrix_form(op)) and form.format:
        blocks = as_blocks(op.w, form.format, arrays.pop(op.w.name)[0], arrays.pop(op.w.scale.name))
        return Constants(n, k, arrays, blocks, shapes, attributes)
    if op.sum_type == I32 and k > longest_sum(op, zero_points):
        fold_igemm(op, arrays, shapes[op.w.name])  # refuses weights whose sums could wrap
    return Constants(n, k, arrays, {}, shapes, attributes)


def check_constants(op: Op, given: Mapping[str, Any], attributes: Attributes = NO_ATTRIBUTES) -> Constants:
    """For an op that one kernel runs whole."""
    checked = check_given(op, given, attributes)
    return kernel_constants(op, {name: name for name in checked.shapes}, checked, attributes)


def format_parts(tensor: Tensor, given: Mapping[str, Any]) -> Mapping[str, Array]:
    """The slots of a tensor in a format that comes with a call. One array of whole blocks is read where it lies."""
    assert tensor.format is not None
    value = given.get(tensor.name)
    is_one_array = [part.name for part in tensor.format.parts] == [BLOCKS] and not isinstance(value, Mapping | tuple)
    if is_one_array and not tensor.places and (array := adopt(tensor.name, value)).dtype == U8.numpy:
        return {tensor.parts[0].name: array}
    return stored_parts(tensor, *host_blocks(tensor, given))


def host_blocks(tensor: Tensor, given: Mapping[str, Any]) -> tuple[Dims, Blocks]:
    """The shape in values of a tensor in a format, and its canonical blocks."""
    return check_blocks(tensor, {key: host_parts(key, given[key]) for key in format_keys(tensor, given)})


def host_parts(name: str, value: Any) -> Any:
    """A tensor in a format, which may be several arrays under one key, on the host."""
    if isinstance(value, Mapping):
        return {key: to_host(f"{name}[{key!r}]", part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(to_host(name, part) for part in value)
    return to_host(name, value)
