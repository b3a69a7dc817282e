"""Tensors in a format, with any leading axes: from a caller's arrays to canonical blocks, and on to plain arrays."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.ir.op import REST, Op, Tensor
from kgen.spec.format import Blocks, Format
from kgen.spec.format_arrays import array_order, stored_arrays
from kgen.spec.format_columns import GROUPS, groups_in_order, sort_columns


def check_blocks(tensor: Tensor, given: Mapping[str, Any]) -> tuple[tuple[int, ...], Blocks]:
    """The tensor's shape in values, and its canonical blocks with all leading axes flattened into rows.

    `given` has the host arrays that `Format.array_names` names. Each has the tensor's axes before the last two in
    front of its own, but for a group index or a number for the whole tensor, which all matrices may share. If
    they differ in their group index, the result's GROUPS has those leading axes too.
    """
    fmt, name = tensor.format, tensor.name
    assert fmt is not None
    given = {key: given[key] for key in fmt.array_names(name, given)}
    lead = largest_array(given).shape
    rank = max(len(lead), len(tensor.layout) - 1) if REST in tensor.layout else len(tensor.layout)
    if rank > 2 and given:
        if len(lead) < rank:
            raise TensorError(f"{name} has the shape {list(lead)}; expected [{', '.join(tensor.layout)}]")
        return _check_batch(fmt, name, given, lead[: rank - 2])
    n, k, blocks = fmt.check_arrays(name, _as_one_row(fmt, given) if rank == len(lead) == 1 else given)
    if rank == 1 and n != 1:
        raise TensorError(f"{name} has {n} rows of {fmt.name}; expected one, for [{', '.join(tensor.layout)}]")
    return (n, k)[-rank:], blocks


def largest_array(value: Any) -> np.ndarray:
    """Among the arrays of a tensor in a format, one that has all its leading axes."""
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else None
    if parts is None:
        return value if isinstance(value, np.ndarray) else np.empty(())
    return max(map(largest_array, parts), key=lambda array: (array.ndim, array.nbytes), default=np.empty(()))


def _as_one_row(fmt: Format, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: part if key in (GROUPS, fmt.group_index) else _as_one_row(fmt, part) for key, part in value.items()
        }
    return value[None] if isinstance(value, np.ndarray) and value.ndim else value


def _check_batch(
    fmt: Format, name: str, given: Mapping[str, Any], batch: tuple[int, ...]
) -> tuple[tuple[int, ...], Blocks]:
    def matrix(index: tuple[int, ...] | None, key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {part: matrix(index, part, array) for part, array in value.items()}
        if isinstance(value, tuple):
            names = array_order(fmt)
            return tuple(matrix(index, names[min(at, len(names) - 1)], array) for at, array in enumerate(value))
        is_index = key == GROUPS or fmt.group_index in (key, key.removeprefix(f"{name}_"))
        if not isinstance(value, np.ndarray) or value.ndim == is_index:
            return value
        if value.shape[: len(batch)] != batch:
            raise TensorError(f"{name}: {key} has the shape {list(value.shape)}; expected it to start with {[*batch]}")
        return np.zeros(value.shape[len(batch) :], value.dtype) if index is None else value[index]

    indices: list[Any] = list(np.ndindex(*batch)) or [None]  # with no matrix, one of zeros gives N and K
    matrices = [{key: matrix(index, key, given[key]) for key in given} for index in indices]
    try:
        checked = [fmt.check_arrays(name, arrays) for arrays in matrices]
    except TensorError as error:
        raise TensorError(f"in each matrix of {name}, after its leading axes {[*batch]}: {error}") from None
    n, k, first = checked[0]
    if not all(np.array_equal(first.get(GROUPS, ()), blocks.get(GROUPS, ())) for _, _, blocks in checked):
        groups = [blocks.get(GROUPS, groups_in_order(fmt, k)) for _, _, blocks in checked]
        first = first | {GROUPS: np.reshape(groups, (*batch, k))}
    rows = {part.key: np.concatenate([blocks[part.key] for _, _, blocks in checked]) for part in fmt.parts}
    return (*batch, n, k), first | {key: array[: math.prod(batch) * n] for key, array in rows.items()}


def differ_in_order(blocks: Mapping[str, np.ndarray]) -> bool:
    """Whether the matrices of a tensor have group indices of their own."""
    return GROUPS in blocks and blocks[GROUPS].ndim > 1


def each_matrix(blocks: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> Iterator[Blocks]:
    """The canonical blocks of each matrix of a tensor of this shape."""
    *batch, n, k = (1, 1, *shape)
    for at in range(math.prod(batch)):
        own = {key: array if key == GROUPS else array[at * n : at * n + n] for key, array in blocks.items()}
        yield own | ({GROUPS: blocks[GROUPS].reshape(-1, k)[at]} if differ_in_order(blocks) else {})


def require_one_order(tensor: Tensor, blocks: Mapping[str, np.ndarray]) -> None:
    if tensor.format and differ_in_order(blocks):
        raise TensorError(
            f"{tensor.name}: its matrices differ in {tensor.format.group_index}, as only the constant weights of "
            "experts may. Give each such matrix to an op of its own"
        )


def with_leading_axes(blocks: Blocks, leading: tuple[int, ...]) -> Blocks:
    """Canonical blocks as a caller may give them for a tensor of this shape."""
    return {key: rows if key == GROUPS else rows.reshape(*leading, rows.shape[-1]) for key, rows in blocks.items()}


def checkpoint_arrays(tensor: Tensor, shape: tuple[int, ...], blocks: Blocks) -> np.ndarray | dict[str, np.ndarray]:
    """The inverse of `check_blocks`: one array, or one for each of the format's by its name."""
    fmt, batch = tensor.format, shape[:-2]
    assert fmt is not None
    if not batch:
        stored = stored_arrays(fmt, blocks)
        return stored[0] if len(shape) == 1 and isinstance(stored, np.ndarray) else stored
    count, n = math.prod(batch), shape[-2]
    rows = blocks if count else blocks | fmt.zero_blocks(n, -(-shape[-1] // fmt.weights) * fmt.weights)
    matrices: list[Any] = [stored_arrays(fmt, matrix) for matrix in each_matrix(rows, (count or 1, *shape[-2:]))]

    def stacked(arrays: list[np.ndarray]) -> np.ndarray:
        return np.stack(arrays)[:count].reshape(*batch, *arrays[0].shape)

    if not isinstance(first := matrices[0], dict):
        return stacked(matrices)
    index = {fmt.group_index: blocks[GROUPS]} if fmt.group_index and differ_in_order(blocks) else {}
    return {
        name: first[name] if name == fmt.group_index else stacked([m[name] for m in matrices]) for name in first
    } | index


def stored_parts(tensor: Tensor, shape: tuple[int, ...], blocks: Blocks) -> dict[str, np.ndarray]:
    """The arrays of the slots `tensor.parts` and `tensor.places`: whole blocks, with the columns of each together."""
    assert tensor.format is not None
    require_one_order(tensor, blocks)
    whole, columns = sort_columns(tensor.format, blocks)
    arrays = {f"{tensor.name}.{key}": rows for key, rows in with_leading_axes(whole, shape[:-1]).items()}
    if tensor.places:
        arrays[tensor.places.name] = columns.places if columns else np.arange(shape[-1], dtype=np.int32)
    return arrays


def destination_arrays(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    """By slot, the outputs that a scatter updates. A format of several arrays is given as a dict of canonical ones."""
    found: dict[str, Any] = {}
    for y in op.outputs if op.is_scatter else ():
        if y.name not in given:
            raise TensorError(f"{op.name} needs {y.name}, which it updates in place")
        value, keys = given[y.name], [slot.layout[-1] for slot in y.parts]
        if isinstance(value, Mapping) and keys and set(value) == set(keys):
            found |= {slot.name: value[key] for slot, key in zip(y.parts, keys, strict=True)}
        elif len(keys) > 1 or isinstance(value, Mapping):
            expected = f"a dict of uint8 rows under {', '.join(map(repr, keys))}" if len(keys) > 1 else "one array"
            raise TensorError(f"{y.name} is updated in place, so it must be {expected}")
        else:
            found[(*y.parts, y.slot)[0].name] = value
    return found
