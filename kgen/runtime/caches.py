"""K and V in a format, as callers give them. They are large and change with each call, so a copy is the last resort."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.ir.attention import check_head_size
from kgen.ir.blocks import stored_parts
from kgen.ir.op import Tensor
from kgen.runtime import checks
from kgen.runtime.tensors import Array, adopt
from kgen.spec.dtypes import U8
from kgen.spec.format_bits import FLOAT_DTYPES
from kgen.spec.format_layout import BLOCKS, Part


def cache_parts(tensor: Tensor, given: Mapping[str, Any]) -> Mapping[str, Array]:
    """Its slots. Arrays whose rows are already canonical are read where they lie."""
    if parts := _in_place(tensor, given):
        return parts
    shape, blocks = checks.host_blocks(tensor, given)
    check_head_size(tensor.name, shape[-1], tensor.format)
    converted = stored_parts(tensor, shape, blocks)
    if tensor.places and not np.array_equal(converted[tensor.places.name], np.arange(shape[-1])):
        raise TensorError(f"{tensor.name} has its columns in act-order, which attention does not read")
    return converted


def _in_place(tensor: Tensor, given: Mapping[str, Any]) -> dict[str, Array] | None:
    fmt, value = tensor.format, given.get(tensor.name)
    assert fmt is not None
    arrays = value if isinstance(value, Mapping) else {BLOCKS: value}
    if checks.format_keys(tensor, given) != (tensor.name,) or isinstance(value, tuple) or len(arrays) != len(fmt.parts):
        return None
    rows = [_rows(tensor, part, arrays) for part in fmt.parts]
    found = {slot.name: own for slot, own in zip(tensor.parts, rows, strict=True) if own is not None}
    if len(found) < len(rows):
        return None
    *leading, size = found[tensor.parts[0].name].shape
    blocks = max(size - fmt.parts[0].row_bytes(0), 0) // fmt.parts[0].block_bytes
    if any(
        own.shape != (*leading, part.row_bytes(blocks)) for own, part in zip(found.values(), fmt.parts, strict=True)
    ):
        return None
    return found | ({tensor.places.name: np.arange(blocks * fmt.weights, dtype=np.int32)} if tensor.places else {})


def _rows(tensor: Tensor, part: Part, arrays: Mapping[str, Any]) -> Array | None:
    """The bytes of one array, if it is canonical, or a checkpoint's that differs from that in its type alone."""
    is_plain = not (part.transposed or part.per_tensor or part.in_planes or part.less or part.block_bits % 8)
    key = part.name if part.name in arrays and (is_plain or part.name == BLOCKS) else part.key
    if key not in arrays:
        return None
    array = adopt(tensor.name, arrays[key])
    if len(array.shape) != len(tensor.layout):
        return None
    if key != part.name or part.name == BLOCKS:
        return array if array.dtype == U8.numpy else None
    stored = FLOAT_DTYPES.get(part.element or "", np.int8 if part.element == "i8" else np.uint8)
    if array.dtype != stored or not isinstance(array, np.ndarray) or array.strides[-1] != array.itemsize:
        return array if array.dtype == stored == U8.numpy else None
    return array.view(np.uint8)
