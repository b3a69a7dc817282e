"""The rules for row functions and scatters. Each fault is the keys at which it lies, and the problem."""

from collections.abc import Iterator
from dataclasses import replace

from kgen.ir.op import REST, Op, Tensor
from kgen.ir.reductions import ROTATIONS, ROW_FUNCTIONS, SELECTIONS
from kgen.ir.rows import calls_of, reads_output, tables, update_layout
from kgen.spec.document import Keys
from kgen.spec.dtypes import FLOATS, I32, I64
from kgen.spec.expr import Call, Expr, Name, Number, children

Faults = Iterator[tuple[Keys, str]]

MAX_HADAMARD_BLOCK = 2**16


def with_plain_layouts(op: Op) -> Op:
    """As if its rows kept their length and their place, which is what the rules of a map and of a reduce are about."""

    def along_over(tensor: Tensor) -> Tensor:
        return replace(tensor, layout=(*tensor.layout[:-1], *op.over))

    y = along_over(op.output) if op.encodes or calls_of(op, SELECTIONS) else op.output
    inputs = (along_over(tensor) if tensor in tables(op) else tensor for tensor in op.inputs)
    if op.is_scatter:
        inputs = (replace(tensor, indexes=None) for tensor in inputs)
    return replace(op, inputs=tuple(inputs), outputs=(replace(y, layout=update_layout(op, y)),))


def row_faults(op: Op) -> Faults:
    """Of a map or a reduce with one output."""
    if op.index and (op.is_scatter or op.kind == "reduce"):
        yield from _scatter_faults(op, op.index)
    calls, keys = calls_of(op, ROW_FUNCTIONS), ("fusion",)
    if calls and (len(op.over) != 1 or op.over == (REST,)):
        yield ("over",), f"{calls[0].function} works along one named axis"
    for call in calls_of(op, ("hadamard",)):
        for block in call.arguments[1:]:
            size = int(block.value) if isinstance(block, Number) and 1 <= block.value <= MAX_HADAMARD_BLOCK else 0
            if block != Number(size) or not size or size & (size - 1):
                yield keys, f"the block of hadamard is a power of two up to {MAX_HADAMARD_BLOCK}, not {block}"
    yield from _table_faults(op)
    if selections := calls_of(op, SELECTIONS):
        function, y = selections[0].function, op.output
        if len(selections) > 1:
            yield keys, f"a fusion selects once, but this has {' and '.join(map(str, selections[:2]))}"
        if not op.output_axis:
            yield (
                ("output", y.name, "layout"),
                f"{function} gives k values. End this with a new axis for them, such as K",
            )
        for name in _read_outside(op.fusion, SELECTIONS, slice(0)):
            if any(name == tensor.name and op.over[0] in tensor.layout for tensor in op.inputs):
                yield keys, f"{name} has all of {op.over[0]}, so it can be read only inside {function}"
        for call in calls:
            if call not in selections and call not in calls_of(
                replace(op, fusions=selections[0].arguments), ROW_FUNCTIONS
            ):
                yield keys, f"{call.function} cannot follow {function}. Give it an op of its own"


def _read_outside(expr: Expr, functions: tuple[str, ...], searched: slice) -> Iterator[str]:
    """The names in it. Of a call of these functions, only some arguments are searched."""
    if isinstance(expr, Name):
        yield expr.name
    is_call = isinstance(expr, Call) and expr.function in functions
    for child in children(expr)[searched if is_call else slice(None)]:
        yield from _read_outside(child, functions, searched)


def _table_faults(op: Op) -> Faults:
    found = {Name(tensor.name): tensor for tensor in tables(op)}
    for call in calls_of(op, ROTATIONS):
        if not all(argument in found for argument in call.arguments[1:]):
            yield ("fusion",), f"the last two arguments of {call.function} are inputs: the cosines and the sines"
        if len({found[table].layout[-1:] for table in call.arguments[1:] if table in found}) > 1:
            yield ("fusion",), f"the tables of {call.function} end with the same axis"
    for table in found.values():
        if table.dtype not in FLOATS or table.encoding:
            yield ("inputs", table.name, "dtype"), "a table of angles is f32, f16 or bf16"
        if not table.layout or table.layout[-1] in (*op.x.layout, *op.output.layout, REST):
            yield ("inputs", table.name, "layout"), "a table ends with an axis of its own, such as R, for the pairs"
        if table.name in _read_outside(op.fusion, ROTATIONS, slice(1)):
            yield ("fusion",), f"{table.name} is a table of angles, which only rope reads"


def _scatter_faults(op: Op, index: Tensor) -> Faults:
    y, axis, keys = op.output, index.indexes, ("inputs", index.name)
    if index.dtype not in (I32, I64) or index.encoding:
        yield (*keys, "dtype"), "indices are i32 or i64, with no grid"
    if axis not in y.layout or any(axis in tensor.layout for tensor in op.inputs):
        table = "name an axis that the table has and the output lacks, or " * (op.kind == "map")
        yield (*keys, "indexes"), f"{table}to scatter, name an axis that only the output has"
    if tied := next((own for own in (*op.over, *y.layout[-1:] * bool(y.format)) if own in (axis, *index.layout)), None):
        yield (*keys, "layout"), f"a scatter writes whole rows along {tied}, so the index has no part in that axis"
    if y.grid and (y.grid.dynamic or y.grid.block or axis in y.grid.axes):
        problem = f"the scales of a scatter's output are given, and the same along {axis}"
        yield ("output", y.name, "grid"), f"{problem}. For scales that are written with each row, use a `format`"
    if reads_output(op) and (y.format or op.output_axis):
        yield ("fusion",), f"{y.name} is in a format or holds selected values, so the fusion cannot read it"
