"""Between a format's blocks and the numbers that its fields hold, for those who choose their own."""

from collections.abc import Mapping

import numpy as np

from kgen.errors import TensorError
from kgen.formats.definition import Patterns, evaluate, written_blocks
from kgen.formats.inverse import invert
from kgen.formats.listing import list_values
from kgen.formats.recipe import Step, step_dtype
from kgen.formats.terms import Expander
from kgen.spec.document import brief, suggest
from kgen.spec.expr import Expr, Name, walk
from kgen.spec.format import Blocks, Format
from kgen.spec.format_bits import FLOAT_DTYPES, numbers_of, read_field, unsigned
from kgen.spec.format_columns import GROUPS, checked_groups, groups_in_order, with_groups
from kgen.spec.format_layout import FLOAT_BITS, Field
from kgen.spec.format_value import ASSEMBLERS


def pack(fmt: Format, numbers: Mapping[str, np.ndarray]) -> Blocks:
    """Each array is of a field or a `let`: [N, its entries in a row], or one number for each row or for the tensor."""
    scope, numbers = fmt.scope, dict(numbers)
    groups = numbers.pop(fmt.group_index, None) if fmt.group_index else None
    for name, array in numbers.items():
        if name not in scope.fields and name not in scope.lets:
            raise TensorError(f"{fmt.name} has no field {brief(name)}. {suggest(name, [*scope.fields, *scope.lets])}")
        if array.dtype.kind in "cOSUMm" or array.dtype.names:
            raise TensorError(f"{name}: expected numbers, got {array.dtype}")
    _check_complete(fmt, numbers)
    n, k = _measure(fmt, numbers)
    count, patterns = -(-k // fmt.weights), Patterns()
    shaped = {name: _in_blocks(fmt, name, array, n, k) for name, array in numbers.items()}
    for name, values in shaped.items():
        patterns |= _patterns(fmt, name, values)
    for field in fmt.fields:
        shape = n, count if field.place == "block" else 1, field.count
        patterns.setdefault(field.name, np.full(shape, fmt.part_of(field).default or 0, unsigned(field.bits)))
    for name, values in shaped.items():
        _check_held(fmt, name, values, evaluate(fmt, patterns, Name(name)))
    blocks = written_blocks(fmt, patterns, n, count * fmt.weights)
    order = groups_in_order(fmt, k) if groups is None else checked_groups(fmt, str(fmt.group_index), groups, k)
    return with_groups(fmt, blocks, order)


def unpack(fmt: Format, blocks: Blocks) -> dict[str, np.ndarray]:
    """What `pack` takes, for each field that the value uses: int32, or float32."""
    (n, k), numbers = fmt.shape(blocks), {}
    for field in _fields_in(fmt, fmt.value):
        values = numbers_of(field.type, read_field(field, fmt.region(field, blocks)))
        with np.errstate(over="ignore"):
            values = values.reshape(n, values.shape[1] * field.count).astype("f4" if field.is_float else "i4")
        if field.place == "block":
            numbers[field.name] = values[:, : -(-k * field.count // fmt.weights)]
        else:
            numbers[field.name] = values[:1].reshape(()) if fmt.part_of(field).per_tensor and n else values[:, 0]
    return numbers | ({fmt.group_index: blocks[GROUPS]} if fmt.group_index and GROUPS in blocks else {})


def _fields_in(fmt: Format, expr: Expr) -> list[Field]:
    scope, names = fmt.scope, [node.name for node in walk(expr) if isinstance(node, Name)]
    found = (_fields_in(fmt, scope.lets[name]) if name in scope.lets else [scope.fields[name]] for name in names)
    return list(dict.fromkeys(field for fields in found for field in fields))


def _check_complete(fmt: Format, numbers: Mapping[str, np.ndarray]) -> None:
    given = {field for name in numbers for field in _fields_in(fmt, Name(name))}
    needed = [field for field in _fields_in(fmt, fmt.value) if fmt.part_of(field).default is None]
    if missing := [field.name for field in needed if field not in given]:
        raise TensorError(f"{fmt.name} also needs {', '.join(missing)}. Its value is {fmt.value}")


def _measure(fmt: Format, numbers: Mapping[str, np.ndarray]) -> tuple[int, int]:
    """N and K, from the array with the most entries in a block."""
    entries, name = max((fmt.scope.entries(Name(name)), name) for name in numbers)
    if numbers[name].ndim != 2 or not entries:
        raise TensorError(f"{name} has the shape {list(numbers[name].shape)}; expected [N, its entries in a row]")
    n, length = numbers[name].shape
    if length * fmt.weights % (entries * fmt.k_multiple):
        raise TensorError(f"{name} has {length} entries in a row, which is not whole blocks of {entries}")
    return n, length * fmt.weights // entries


def _in_blocks(fmt: Format, name: str, array: np.ndarray, n: int, k: int) -> np.ndarray:
    """float64 [N, blocks, entries], or [N, 1, 1]. A short last block repeats its last entry."""
    entries, count = fmt.scope.entries(Name(name)), -(-k // fmt.weights)
    length, values = -(-k * entries // fmt.weights), array.astype(np.float64)
    is_shared = not entries and all(fmt.part_of(field).per_tensor for field in _fields_in(fmt, Name(name)))
    shapes = [(n, length)] if entries else [(), (1,), (1, 1)] if is_shared else [(n,), (n, 1)]
    if array.shape not in shapes:
        raise TensorError(f"{name} has the shape {list(array.shape)}; expected {list(shapes[0])}")
    if not entries:
        return np.broadcast_to(values.reshape(-1, 1, 1), (n, 1, 1))
    padded = np.pad(values, ((0, 0), (0, count * entries - length)), "edge") if values.size else values
    return padded.reshape(n, count, entries)


def _wide_float(fmt: Format, name: str) -> tuple[str, Step] | None:
    """The type to which these numbers are rounded, if any, and their bits."""
    found = Expander(fmt.scope, greedy=False).float_step(Name(name))
    return found if found and found[0] in ASSEMBLERS else None


def _patterns(fmt: Format, name: str, values: np.ndarray) -> Patterns:
    if found := _wide_float(fmt, name):
        kind, step = found
        with np.errstate(over="ignore", invalid="ignore"):
            return invert(step, values.astype(FLOAT_DTYPES[kind]).view(unsigned(FLOAT_BITS[kind])))
    listing = list_values(fmt.scope, Name(name))
    known, first = np.unique(listing.values, return_index=True)
    results = first.take(np.searchsorted(known, values), mode="clip")
    return invert(listing.step, results.astype(step_dtype(listing.step))) if listing.step else {}


def _check_held(fmt: Format, name: str, wanted: np.ndarray, held: np.ndarray) -> None:
    wrong = ~np.isfinite(held) if _wide_float(fmt, name) else (held != wanted) | ~np.isfinite(wanted)
    if wrong.any():
        row, block, entry = np.argwhere(wrong)[0]
        what = fmt.scope.lets.get(name) or fmt.scope.fields[name].type
        place = f"{name}[{row}, {block * wanted.shape[2] + entry}]"
        raise TensorError(f"{place} is {wanted[row, block, entry]:g}, which {what} cannot hold")
