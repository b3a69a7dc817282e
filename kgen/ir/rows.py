"""Ops whose rows change their length or their place: row functions, outputs in a format, and scatters.

A row function is a stage of a reduce over one axis, whose result has a value for each column:

| hadamard(v, block)          | each block by Sylvester's matrix, over sqrt(block). With no block, the whole row   |
| rope(v, cos, sin)           | columns (i, i + R) turned by the tables, whose last axis R is their own            |
| rope_interleaved(v, ...)    | the same for the columns (2 i, 2 i + 1)                                            |
| top_k(v), bottom_k(v)       | the k largest or least, in order. From there on a row has k columns                |
| arg_top_k(v), arg_bottom_k(v) | their places                                                                     |

A scatter writes its rows in the order of its index, and its fusion may read the output as it is by then.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kgen.errors import TensorError
from kgen.ir.axes import rebuilt, reductions_in
from kgen.ir.dims import Dim, assume, ceil_div, maximum, same
from kgen.ir.op import EncodedPart, Layout, Op, Slot, Tensor
from kgen.ir.reductions import ROTATIONS, SELECTIONS
from kgen.spec.dtypes import U8
from kgen.spec.expr import Call, Name, Number, walk
from kgen.spec.format import Format
from kgen.spec.format_layout import Part

_MOST_PLACES = 2**24  # that float32 counts
_WHOLE_POWER = 2**31  # of the lengths that an axis may have, only the powers of two divide it


def calls_of(op: Op, functions: tuple[str, ...]) -> list[Call]:
    """Each once."""
    return list(dict.fromkeys(c for fusion in op.fusions for c in reductions_in(fusion) if c.function in functions))


def tables(op: Op) -> tuple[Tensor, ...]:
    """The cosines and sines."""
    named = {table for call in calls_of(op, ROTATIONS) for table in call.arguments[1:]}
    return tuple(tensor for tensor in op.extras if Name(tensor.name) in named)


def own_widths(op: Op) -> dict[Slot, str]:
    """The slots of a primitive op whose rows are not as long as those of x, with the axis that they run along."""
    sized = (*tables(op), *[op.output] * bool(op.output_axis))
    return {tensor.slot: tensor.layout[-1] for tensor in sized}


def reads_output(op: Op) -> bool:
    return op.is_scatter and Name(op.output.name) in walk(op.fusion)


def update_layout(op: Op, output: Tensor) -> Layout:
    """The output's, as if it were not scattered: the axes of the index stand in for the one that it indexes."""
    if not (op.is_scatter and op.index):
        return output.layout
    own = tuple(axis for axis in op.index.layout if axis not in output.layout)
    return tuple(new for axis in output.layout for new in (own if axis == op.index.indexes else (axis,)))


def unscattered(op: Op, output: Tensor) -> Op:
    """The op that computes the rows, into this tensor."""
    index, is_read = op.index if op.is_scatter else None, set(walk(op.fusion))
    inputs = [replace(t, indexes=None) if t == index else t for t in op.inputs if t != index or Name(t.name) in is_read]
    return rebuilt(op, inputs, output, op.fusion)


def has_tensor_factor(op: Op) -> bool:
    """Whether the output's format stores a number for the whole tensor, which the op can fit: a scatter cannot."""
    fmt = op.output.format
    return bool(fmt and not op.is_scatter and any(part.per_tensor for part in fmt.parts))


def encoder(op: Op, part: int, peak: Tensor | None) -> Op:
    """The primitive op that writes one array of a format, for a map or a reduce of whole rows."""
    y = op.output
    assert y.format is not None
    stored = Tensor(y.name, U8, y.parts[part].layout)
    op = replace(op, kind="reduce", inputs=(*op.inputs, *filter(None, [peak])), outputs=(stored,), over=y.layout[-1:])
    return replace(op, encodes=EncodedPart(y.format, part, peak.name if peak else None), yaml_kind="")


def row_bytes(fmt: Format, part: Part, k: Dim, name: str) -> Dim:
    multiple = fmt.k_multiple
    if not same(k % multiple, 0):
        whole = (
            f"whole blocks of {fmt.name}, which have" if multiple == fmt.weights else f"as {fmt.name} needs, in runs of"
        )
        raise TensorError(f"{name} has rows of {k} values, which are not {whole} {multiple}. Pad the rows")
    return part.row_bytes(0) + ceil_div(k, fmt.weights) * part.block_bytes


def derived_sizes(op: Op, of: Mapping[str, Dim], k: Dim) -> dict[str, Dim]:
    """Those of the axes that only outputs have. `of` has the sizes that are known so far, and `k` is the attribute."""
    found: dict[str, Dim] = {}
    length = of.get(op.over[0]) if op.kind == "reduce" else None
    if op.output_axis and not op.encodes:
        found[op.output_axis] = k
    if length is not None:
        _check_row(op, of, length, k)
        if op.encodes and op.output_axis:
            fmt, part, _ = op.encodes
            found[op.output_axis] = row_bytes(fmt, fmt.parts[part], length, op.output.name)
    for y in op.outputs:
        if y.format and (columns := {**of, **found}.get(y.layout[-1])) is not None:
            found |= {part.key: row_bytes(y.format, part, columns, y.name) for part in y.format.parts}
    return found


def usual_row_sizes(op: Op, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """These sizes of its axes, raised to where its row functions and formats are defined. Tables turn whole rows."""
    found = dict(sizes)
    blocks = [n for call in calls_of(op, ("hadamard",)) for n in call.arguments[1:] if isinstance(n, Number)]
    multiples = [(op.over[0], int(block.value)) for block in blocks]
    multiples += [(op.over[0], op.encodes.format.weights)] if op.encodes else []
    multiples += [(y.layout[-1], y.format.weights) for y in op.outputs if y.format]
    for axis, _ in multiples:
        found[axis] += -found[axis] % math.lcm(*(multiple for own, multiple in multiples if own == axis))
    return found | {table.layout[-1]: found[op.over[0]] // 2 for table in tables(op)}


def _check_row(op: Op, of: Mapping[str, Dim], length: Dim, k: Dim) -> None:
    row = f"the rows of {op.x.name} have {length} values"
    for table in tables(op):
        if not assume(length - 2 * (pairs := of.get(table.layout[-1], 0)), ">="):
            raise TensorError(f"{table.name} has {pairs} angles a row, one for each pair, but {row}")
    for call in calls_of(op, SELECTIONS):
        if not assume(length - k, ">="):
            raise TensorError(f"k is {k}, but {row}")
        if not assume(_MOST_PLACES - length, ">="):
            raise TensorError(f"{call.function} takes rows of at most {_MOST_PLACES} values, but {row}")
    for call in calls_of(op, ("hadamard",)):
        if isinstance(block := call.arguments[-1], Number) and len(call.arguments) > 1:
            if not same(length % int(block.value), 0):
                raise TensorError(f"{row}, which are not whole blocks of the Hadamard rotation of {block}")
        elif not same(_WHOLE_POWER // (divisor := maximum(length, 1)) * divisor, _WHOLE_POWER):
            raise TensorError(f"{row}, but a Hadamard rotation takes a power of two")
