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
from kgen.spec.dtypes import I8, U8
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
    found: dict[str, Array] = {}
    leading, blocks = None, 0
    for slot, part in zip(tensor.parts, fmt.parts, strict=True):
        key = part.key if part.key in arrays else part.name
        array = adopt(tensor.name, arrays[key]) if key in arrays else None
        rows = array if array is None or key in (part.key, BLOCKS) else _canonical(part, array, leading)
        if rows is None or rows.dtype != U8.numpy or len(rows.shape) != len(tensor.layout):
            return None
        if leading is None:
            leading, blocks = rows.shape[:-1], max(rows.shape[-1] - part.row_bytes(0), 0) // part.block_bytes
        if rows.shape != (*leading, part.row_bytes(blocks)):
            return None
        found[slot.name] = rows
    return found | ({tensor.places.name: np.arange(blocks * fmt.weights, dtype=np.int32)} if tensor.places else {})


def _canonical(part: Part, array: Array, leading: tuple[int, ...] | None) -> Array | None:
    """The bytes of a checkpoint's array, if it is one plain stream. A number that rows share is repeated for each."""
    stored = FLOAT_DTYPES.get(part.element or "", I8.numpy if part.element == "i8" else U8.numpy)
    if array.dtype != stored or part.transposed or part.in_planes or part.less or part.block_bits % 8:
        return None
    if not isinstance(array, np.ndarray):
        return None if part.per_tensor else array
    if leading is not None and not part.block_bits:
        shared = leading[:-1] * bool(array.ndim) if part.per_tensor else leading
        if array.shape not in (shared, (*shared, 1)):
            return None
        by_row = array.reshape(shared + (1,) * (len(leading) + 1 - len(shared)))
        array = np.ascontiguousarray(np.broadcast_to(by_row, (*leading, 1)))
    return array.view(np.uint8) if array.strides[-1:] == (array.itemsize,) or array.shape[-1:] == (1,) else None
