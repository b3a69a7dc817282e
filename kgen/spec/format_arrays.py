"""Between the arrays that checkpoints hold and a format's canonical blocks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.errors import TensorError
from kgen.spec.format_bits import FLOAT_DTYPES, pack_stream, type_values, unpack_stream, unsigned
from kgen.spec.format_columns import GROUPS, checked_groups, groups_in_order, is_act_order, with_groups
from kgen.spec.format_layout import BLOCKS, TYPE_BITS, Part
from kgen.spec.format_words import read_words, write_words

if TYPE_CHECKING:
    from kgen.spec.format import Blocks, Format

_WORD_BYTES = 4
_ROWS_AT_ONCE = 256  # a multiple of 32, so that rows packed along N start on a word


def array_names(fmt: Format, tensor: str, given: Collection[str]) -> tuple[str, ...]:
    found = [tensor] if tensor in given else []
    for name in array_order(fmt):
        # A bare name may belong to another input, so it counts only when the weights are not under `tensor`.
        keys = [f"{tensor}_{name}", *([name] if tensor not in given or fmt.parts[0].name == BLOCKS else [])]
        found += [key for key in keys if key in given and name != BLOCKS and key not in found][:1]
    return tuple(found)


def check_arrays(fmt: Format, tensor: str, given: Mapping[str, Any]) -> tuple[int, int, Blocks]:
    whole = given.get(tensor)
    if isinstance(whole, Mapping) and whole.keys() - {GROUPS} == {part.key for part in fmt.parts}:
        return _check_canonical(fmt, tensor, whole)
    arrays = _collect(fmt, tensor, given)
    lead = fmt.parts[0]
    n, k = _measure(fmt, lead, *arrays[lead.name])
    count = -(-k // fmt.weights)
    if lead.along_n:  # its last word may be padded, so an array that is not packed that way knows N better
        others = [arrays[p.name][1] for p in fmt.parts if p.transposed and not p.along_n and p.name in arrays]
        n = next((array.shape[1] for array in others if array.ndim == 2), n)
    blocks = {}
    for part in fmt.parts:
        if part.name in arrays:
            blocks[part.key] = _canonical(fmt, part, *arrays[part.name], n, k)
        else:
            patterns = np.full((1, _entries(part, count)), part.default, np.uint32)
            blocks[part.key] = np.repeat(_from_patterns(part, patterns, count), n, axis=0)
    if fmt.group_index in arrays:
        return n, k, with_groups(fmt, blocks, checked_groups(fmt, *arrays[fmt.group_index], k))
    return n, k, with_groups(fmt, blocks, groups_in_order(fmt, k)) if k % fmt.weights else blocks


def stored_arrays(fmt: Format, blocks: Blocks) -> np.ndarray | dict[str, np.ndarray]:
    """Canonical blocks as a checkpoint holds them: one array, or one for each part by its name."""
    k = fmt.shape(blocks)[1]
    arrays = {part.name: _stored(fmt, part, blocks[part.key], k) for part in fmt.parts}
    if fmt.group_index and GROUPS in blocks and is_act_order(fmt, blocks[GROUPS]):
        arrays[fmt.group_index] = blocks[GROUPS]
    if list(arrays) == [BLOCKS]:
        return arrays[BLOCKS]
    return {name: arrays[name] for name in array_order(fmt) if name in arrays}


def array_order(fmt: Format) -> list[str]:
    """The names of the arrays, in the order of the layout."""
    return [*dict.fromkeys(field.part for field in fmt.fields), *([fmt.group_index] if fmt.group_index else [])]


def _describe(array: np.ndarray) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _collect(fmt: Format, tensor: str, given: Mapping[str, Any]) -> dict[str, tuple[str, np.ndarray]]:
    """By name: what to call each array in a message, and the array."""
    names, found = array_order(fmt), {}
    for key in array_names(fmt, tensor, given):
        value = given[key]
        if key != tensor:
            found[key if key in names else key.removeprefix(f"{tensor}_")] = key, value
        elif isinstance(value, Mapping):
            if stray := [name for name in value if name not in names]:
                raise TensorError(f"{tensor}: {fmt.name} has no array {stray[0]!r}. It has: {', '.join(names)}")
            found |= {name: (f"{tensor}[{name!r}]", array) for name, array in value.items()}
        elif isinstance(value, tuple) and len(value) <= len(names):
            found |= {
                name: (f"{tensor}[{i}]", array) for i, (name, array) in enumerate(zip(names, value, strict=False))
            }
        else:
            found[fmt.parts[0].name] = tensor, value
    for part in fmt.parts:
        if part.name not in found and part.default is None:
            keys = {name: tensor if name == BLOCKS else f"{tensor}_{name}" for name in names}
            raise TensorError(f"{keys[part.name]}: missing. Weights in {fmt.name} are: {', '.join(keys.values())}")
    for label, value in found.values():
        if not isinstance(value, np.ndarray | np.generic | float | int):
            raise TensorError(f"{label}: expected an array, got {type(value).__name__}")
    return {
        name: (label, np.asarray(value, np.float32 if type(value) is float else None))
        for name, (label, value) in found.items()
    }


def _check_canonical(fmt: Format, tensor: str, blocks: Mapping[str, Any]) -> tuple[int, int, Blocks]:
    parts = {part.key: blocks[part.key] for part in fmt.parts}
    if all(isinstance(rows, np.ndarray) and rows.dtype == np.uint8 and rows.ndim == 2 for rows in parts.values()):
        n, k = fmt.shape(parts)
        k = np.size(blocks[GROUPS]) if GROUPS in blocks else k
        if k >= 0 and all(parts[part.key].shape == (n, part.row_bytes(-(-k // fmt.weights))) for part in fmt.parts):
            parts = {key: np.ascontiguousarray(rows) for key, rows in parts.items()}
            if GROUPS in blocks:
                parts = with_groups(fmt, parts, checked_groups(fmt, tensor, np.asarray(blocks[GROUPS]), k))
            return n, k, parts
    raise TensorError(f"{tensor}: these are not whole blocks of {fmt.name}")


def _measure(fmt: Format, part: Part, label: str, array: np.ndarray) -> tuple[int, int]:
    """N and K, from the array with the largest blocks."""
    wanted = "[K, N], packed in 32-bit words" if part.transposed else "uint8 [N, bytes a row]"
    if array.ndim != 2 and (array.ndim != 3 or part.name == BLOCKS or part.transposed):
        raise TensorError(f"{label}: expected {fmt.name} weights as {wanted}, got {_describe(array)}")
    if part.name == BLOCKS and array.dtype != np.uint8:
        raise TensorError(
            f"{label}: expected {fmt.name} weights as {wanted}, got {_describe(array)}. "
            "To make them from floats, use kgen.load_format(...).quantize"
        )
    bits = _item_bits(part, array)
    if part.along_n:
        n, row_bits = array.shape[1] * bits // _element_bits(part), array.shape[0] * _element_bits(part)
    else:
        shape = array.shape[::-1] if part.transposed else array.shape
        n, row_bits = shape[0], int(np.prod(shape[1:])) * bits
    if fmt.short_last_block and array.ndim == 2 and row_bits % (part.block_bits // fmt.weights * fmt.k_multiple) == 0:
        return n, row_bits * fmt.weights // part.block_bits
    count, rest = divmod(row_bits - 8 * part.row_bytes(0), part.block_bits)
    if rest or count < 0:
        once = f", and {part.row_bytes(0)} more for the row" if part.row_bytes(0) else ""
        raise TensorError(
            f"{label}: a row of {_describe(array)} has {row_bits / 8:g} bytes, which is not whole blocks of "
            f"{fmt.name}: {part.block_bytes} bytes for every {fmt.weights} weights{once}. "
            "Is the buffer truncated, or in another format?"
        )
    return n, count * fmt.weights


def _element_bits(part: Part) -> int:
    return TYPE_BITS[part.element] if part.element else 8


def _entries(part: Part, count: int) -> int:
    """In a row of a part that has an element type."""
    return (part.head_bits + count * part.block_bits) // _element_bits(part)


def _holds_values(part: Part, array: np.ndarray) -> bool:
    """Whether the array's type says that it has one number an item, as float32 and ml_dtypes' int4 do."""
    return part.element is not None and array.dtype.kind not in "iu"


def _item_bits(part: Part, array: np.ndarray) -> int:
    return _element_bits(part) if _holds_values(part, array) else 8 * array.itemsize


def _kept_entries(fmt: Format, part: Part, k: int) -> int:
    """In a row of K columns, which may stop inside a block."""
    count, in_block = -(-k // fmt.weights), part.block_bits // _element_bits(part)
    return _entries(part, count) - (count * fmt.weights - k) * in_block // fmt.weights


def _length(part: Part, array: np.ndarray, entries: int) -> int:
    """Along K, of an array like this one that has so many entries in a row."""
    return entries if part.along_n else -(-entries * _element_bits(part) // _item_bits(part, array))


def _canonical(fmt: Format, part: Part, label: str, array: np.ndarray, n: int, k: int) -> np.ndarray:
    rows, count = 1 if part.per_tensor else n, -(-k // fmt.weights)
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    whole = _as_whole_blocks(part, array, n, _kept_entries(fmt, part, k), _entries(part, count))
    if whole is not None and part.name == BLOCKS:
        return np.ascontiguousarray(whole)
    result = None if whole is None else _converted(part, label, whole, rows, count, part is fmt.parts[0])
    if result is None:
        model = _stored(fmt, part, np.zeros((rows, part.row_bytes(count)), np.uint8), k)
        raise TensorError(
            f"{label}: expected {_describe(model)} for {n} rows of {count} blocks, got {_describe(array)}"
        )
    return np.repeat(result, n, axis=0) if part.per_tensor else result


def _as_whole_blocks(part: Part, array: np.ndarray, n: int, kept: int, entries: int) -> np.ndarray | None:
    """With plain words, and with each row filled up from `kept` entries. None if the array has no shape that fits."""
    if (part.in_planes or part.less) and not _holds_values(part, array):
        length = _length(part, array, kept)
        shape = (length, -(-n * _element_bits(part) // 32) if part.along_n else n)
        if array.itemsize != _WORD_BYTES or array.shape != shape:
            return None
        array = read_words(part, array, n if part.along_n else kept)
    if kept == entries:
        return array
    axis, length = 0 if part.transposed else 1, _length(part, array, kept)
    if array.ndim != 2 or array.shape[axis] != length:
        return None
    added = (0, _length(part, array, entries) - length)
    return np.pad(array, (added, (0, 0)) if part.transposed else ((0, 0), added))


def _converted(part: Part, label: str, array: np.ndarray, n: int, count: int, is_lead: bool) -> np.ndarray | None:
    """Canonical rows, or None if the array has no shape that fits."""
    entries, bits = _entries(part, count), _element_bits(part)
    if part.along_n and not _holds_values(part, array):
        words = -(-n * bits // 32)
        fits = array.dtype.kind in "iu" and array.itemsize == _WORD_BYTES and array.shape == (entries, words)
        return _from_columns(part, array, n, count) if fits else None
    if part.transposed and array.ndim == 2:
        array = array.T
    flat = array.ndim < 2 and (not part.transposed or entries == 1)
    if (array.size % n if n else array.size) if flat else (array.ndim < 2 or len(array) != n):
        return None
    if n == 0:
        return np.zeros((0, part.row_bytes(count)), np.uint8)
    array = array.reshape(n, array.size // n)
    if _holds_values(part, array):
        if array.shape[1] != entries:
            return None
        patterns = _patterns(part, label, array)
        return _from_patterns(part, patterns + part.less & (1 << bits) - 1 if part.less else patterns, count)
    if array.dtype.kind not in "iu" or (part.element in FLOAT_DTYPES and array.itemsize not in (1, bits // 8)):
        return None
    row_bits = part.head_bits + count * part.block_bits
    one_each = bool(part.element) and not is_lead and array.shape[1] == entries and part.element not in FLOAT_DTYPES
    fills = array.shape[1] == -(-row_bits // (8 * array.itemsize))
    if one_each and (not fills or (entries == 1 and array.itemsize > 1)) and str(part.element)[1:].isdigit():
        return _from_patterns(part, _patterns(part, label, array), count)
    if not fills:
        return None
    data = np.ascontiguousarray(array).view(np.uint8)
    if part.block_bits % 8 == 0:
        return np.ascontiguousarray(data[:, : part.row_bytes(count)])
    stream = np.unpackbits(data, axis=1, count=row_bits, bitorder="little").reshape(n, count, part.block_bits)
    return np.packbits(stream, axis=2, bitorder="little").reshape(n, part.row_bytes(count))


def _patterns(part: Part, label: str, array: np.ndarray) -> np.ndarray:
    """The bit patterns of an array of numbers, each of which the field's type must hold exactly."""
    assert part.element
    if array.dtype.kind in "bcOSUMm" or array.dtype.names:
        raise TensorError(f"{label}: expected numbers of type {part.element}, got {_describe(array)}")
    with np.errstate(all="ignore"):
        if part.element in FLOAT_DTYPES:
            values = np.ascontiguousarray(array.astype(FLOAT_DTYPES[part.element], copy=False))
            patterns = values.view(unsigned(_element_bits(part)))
        else:
            known = type_values(part.element)
            order = np.argsort(known, kind="stable").astype(unsigned(_element_bits(part)))
            patterns = order.take(np.searchsorted(known[order], array.astype(np.float32)), mode="clip")
            values = known[patterns]
        if values.dtype != array.dtype and not np.array_equal(values.astype(float), array.astype(float), True):
            raise TensorError(f"{label}: got {_describe(array)} with values that {part.element} does not hold exactly")
    return patterns


def _from_patterns(part: Part, patterns: np.ndarray, count: int) -> np.ndarray:
    bits = _element_bits(part)
    if bits in (8, 16, 32):
        return np.ascontiguousarray(patterns, unsigned(bits)).view(np.uint8)
    if part.block_bits:
        patterns = patterns.reshape(len(patterns), count, part.block_bits // bits)
    return pack_stream(patterns, bits).reshape(len(patterns), part.row_bytes(count))


def _from_columns(part: Part, words: np.ndarray, n: int, count: int) -> np.ndarray:
    bits, result = _element_bits(part), np.empty((n, part.row_bytes(count)), np.uint8)
    for start in range(0, n, _ROWS_AT_ONCE):
        data = np.ascontiguousarray(words[:, start * bits // 32 : (start + _ROWS_AT_ONCE) * bits // 32]).view(np.uint8)
        slots = _slots(part, min(_ROWS_AT_ONCE, n - start))
        if bits == 4 and part.block_bits % 8 == 0 < part.block_bits:
            # Neighbours along K are paired into their bytes first, which leaves half as much to transpose.
            even, odd = data[0::2], data[1::2]
            paired = np.hstack([even & 0x0F | odd * 16, even >> 4 | odd & 0xF0])
            result[start : start + _ROWS_AT_ONCE] = paired.T[slots // 2 + slots % 2 * data.shape[1]]
            continue
        if 8 % bits:
            patterns = unpack_stream(data, bits, data.shape[1] * 8 // bits).T[slots]
        else:
            byte, shift = np.divmod(slots * bits, 8)
            patterns = np.ascontiguousarray(data.T)[byte] >> shift.astype(np.uint8)[:, None] & (1 << bits) - 1
        result[start : start + _ROWS_AT_ONCE] = _from_patterns(part, patterns, count)
    return result


def _slots(part: Part, n: int) -> np.ndarray:
    """Where each of n rows is in a stream that is packed along N."""
    rows = np.arange(n)
    if not part.order:
        return rows
    return rows - rows % len(part.order) + np.argsort(part.order)[rows % len(part.order)]


def _stored(fmt: Format, part: Part, rows: np.ndarray, k: int) -> np.ndarray:
    count, kept = -(-k // fmt.weights), _kept_entries(fmt, part, k)
    array = _stored_blocks(part, rows, count)
    if kept != _entries(part, count):
        length = _length(part, array, kept)
        array = np.ascontiguousarray(array[:length] if part.transposed else array[:, :length])
    return write_words(part, array, len(rows) if part.along_n else kept)


def _stored_blocks(part: Part, rows: np.ndarray, count: int) -> np.ndarray:
    if part.name == BLOCKS:
        return rows
    if part.per_tensor:
        rows = rows[:1] if len(rows) else np.zeros((1, rows.shape[1]), np.uint8)
    n, bits = len(rows), _element_bits(part)
    if part.along_n:
        data = rows.reshape(n, count, part.block_bytes) if part.block_bits else rows
        patterns = unpack_stream(data, bits, (part.block_bits or part.head_bits) // bits)
        word = len(part.order) or 1
        columns = np.zeros((_entries(part, count), -(-n // word) * word), patterns.dtype)
        columns[:, _slots(part, n)] = patterns.reshape(n, len(columns)).T
        return pack_stream(columns, bits, _WORD_BYTES).view(np.int32)
    if part.block_bits % 8:
        stream = np.unpackbits(rows.reshape(n, count, part.block_bytes), 2, part.block_bits, "little")
        rows = np.packbits(stream.reshape(n, count * part.block_bits), axis=1, bitorder="little")
    if part.element in FLOAT_DTYPES:
        rows = rows.view(FLOAT_DTYPES[part.element])
    elif part.transposed:
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _WORD_BYTES))).view(np.int32)
    elif part.element in ("i8", "i16", "u16"):
        rows = rows.view(f"{part.element[0]}{bits // 8}")
    if not part.block_bits and rows.shape[1] == 1:
        return rows.reshape(() if part.per_tensor else n)
    return np.ascontiguousarray(rows.T) if part.transposed else rows
