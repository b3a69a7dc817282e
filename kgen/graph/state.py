"""Nodes for tensors that are updated in place, and for tensors in a format that are known only at a run.

A tensor in a format is a "decode" of the bytes of its canonical arrays, and an "encode" makes one such array.

State is an input that the caller keeps between runs. The output of the same name is its next value, which the run
leaves in the caller's own buffer. A scatter into state copies nothing, unless the old value is still needed after it.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from kgen.graph.elementwise import F32, I32, I64, U8, is_float
from kgen.graph.ir import Node, require
from kgen.ir.dims import Dim, assume, same, same_shape
from kgen.spec.format import Format

SCATTER_REDUCTIONS = ("add", "mul", "min", "max")


def _row_bytes(fmt: Format, k: Dim) -> list[Dim]:
    require(same(k % fmt.weights, 0), f"rows of {k} are not whole blocks of {fmt.name}, which have {fmt.weights}")
    return [part.row_bytes(0) + k // fmt.weights * part.block_bytes for part in fmt.parts]


def decoded(fmt: Format, parts: Sequence[Node], k: Dim) -> Node:
    """The float32 values [..., k] of a format's canonical arrays, one for each of its parts."""
    leading, widths = parts[0].shape[:-1], _row_bytes(fmt, k)
    shapes = [(*leading, width) for width in widths]
    fits = len(parts) == len(shapes) and all(p.dtype == U8 for p in parts)
    fits = fits and all(same_shape(part.shape, shape) for part, shape in zip(parts, shapes, strict=True))
    require(fits, f"{', '.join(part.type for part in parts)} are not rows of {k} values in {fmt.name}")
    return Node("decode", tuple(parts), F32, (*leading, k), {"format": fmt})


def encoded(x: Node, fmt: Format) -> Node:
    """Floats [..., K] in a format, by its quick quantizer."""
    require(x.rank and is_float(x.dtype), f"{x.type} cannot be put in {fmt.name}, which takes rows of floats")
    widths = enumerate(_row_bytes(fmt, x.shape[-1]))
    parts = [Node("encode", (x,), U8, (*x.shape[:-1], width), {"format": fmt, "part": at}) for at, width in widths]
    return decoded(fmt, parts, x.shape[-1])


def on_rows(x: Node, move: Callable[[Node], Node]) -> Node:
    """A "decode" with its rows moved, but still in their format."""
    return decoded(x["format"], list(map(move, x.inputs)), x.shape[-1])


def state(name: str, encoding: Format | DTypeLike, shape: Sequence[Dim]) -> Node:
    """`arrays_of` gives its entries for a graph's inputs."""
    if not isinstance(encoding, Format):
        return Node("input", (), np.dtype(encoding), tuple(shape), {"state": name})
    require(shape, f"{name} has no axis for the blocks of {encoding.name}")
    widths = _row_bytes(encoding, shape[-1])
    names = [name] if len(widths) == 1 else [f"{name}.{part.key}" for part in encoding.parts]
    parts = [state(own, U8, (*shape[:-1], width)) for own, width in zip(names, widths, strict=True)]
    return decoded(encoding, parts, shape[-1])


def arrays_of(current: Node, following: Node | None = None) -> dict[str, Node]:
    """By name, the arrays of a state, for a graph's inputs; or those of its next value, for the outputs."""
    old, new = (node.inputs if current.op == "decode" else (node,) for node in (current, following or current))
    return {array["state"]: value for array, value in zip(old, new, strict=True)}


def is_state(node: Node | None) -> bool:
    return node is not None and node.op == "input" and "state" in node.attrs


def scatter(table: Node, indices: Node, updates: Node, reduction: str | None = None) -> Node:
    """`table` [S, ...] with its rows at `indices` [I...] replaced by `updates` [I..., ...], or combined with them.

    Rows are written in the order of the indices, so the last of equal ones wins. A negative index counts from the end,
    and one out of range is an error. Floats are rounded to the table's type or format.
    """
    require(indices.dtype in (I32, I64), f"indices are int32 or int64, not {indices.dtype.name}")
    fits = table.rank and same_shape(updates.shape, (*indices.shape, *table.shape[1:]))
    require(fits, f"{updates.type} are not rows of {table.type}, one for each of {indices.type}")
    require(reduction in (None, *SCATTER_REDUCTIONS), f"a scatter has no reduction {reduction!r}")
    if indices.is_constant and indices.value.size:
        reach = max(int(indices.value.max()) + 1, -int(indices.value.min()))
        require(assume(table.shape[0] - reach, ">="), f"an index lies outside axis 0 of {table.type}")
    if table.op == "decode" and table.rank > 1 and not reduction:
        fmt = table["format"]
        rows = updates if updates.op == "decode" and updates["format"] == fmt else encoded(updates, fmt)
        pairs = zip(table.inputs, rows.inputs, strict=True)
        return decoded(fmt, [scatter(old, indices, new) for old, new in pairs], table.shape[-1])
    fits = updates.dtype == table.dtype or (is_float(updates.dtype) and is_float(table.dtype))
    require(fits, f"{updates.type} cannot be written to {table.type}")
    return Node("scatter", (updates, indices, table), table.dtype, table.shape, {"reduction": reduction})
