"""What each axis of an op is for, which follows from the layouts, and the simpler ops that it can be seen as."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from kgen.ir.op import ACC, REST, Layout, Op, Slot, Tensor
from kgen.ir.reductions import REDUCTIONS
from kgen.ir.scaled_blocks import with_format
from kgen.spec.dtypes import E4M3, E5M2, F32, FLOATS, I8, I32, MATRIX_TYPES, U8
from kgen.spec.expr import Binary, Call, Expr, Name, substituted, walk

_DENSE_CALLS = 16  # of functions in a fusion: the dense kernels write each out many times


@dataclass(frozen=True)
class Roles:
    n: str | None = None  # the output's channels, in a GEMM or a pool
    m: str | None = None  # a contraction's rows
    summed: Layout = ()  # in the order of x; a convolution's input channels
    images: str | None = None  # as the output names it, like `spatial`
    spatial: Layout = ()
    taps: Layout = ()


@lru_cache(maxsize=4096)
def roles(op: Op) -> Roles:
    """Of several axes that only one operand of a contraction has, the last is m or n, and the others are batches."""
    x, y = op.x.layout, op.output.layout
    if op.kind in ("map", "reduce"):
        return Roles(summed=op.over)
    if op.kind == "attention":
        return Roles(summed=x[-1:])
    if op.kind == "pool":
        images, channels = (axis for axis in y if axis not in op.over)
        return Roles(n=channels, images=images, spatial=op.over)
    w = op.w.layout
    summed = tuple(axis for axis in x if axis in w and axis not in y)
    n = next((axis for axis in reversed(y) if axis in w and axis not in x and axis != REST), None)
    if op.kind == "contraction":
        m = next((axis for axis in reversed(y) if axis in x and axis not in w and axis != REST), None)
        return Roles(n, m, summed)
    images, *spatial = (axis for axis in y if axis != n)
    return Roles(n, None, summed, images, tuple(spatial), tuple(axis for axis in w if axis not in (n, *summed)))


def axis_names(op: Op) -> Layout:
    return tuple(dict.fromkeys(axis for tensor in op.tensors for axis in tensor.layout))


def reductions_in(fusion: Expr) -> list[Call]:
    return [node for node in walk(fusion) if isinstance(node, Call) and node.function in REDUCTIONS]


def names_in(*fusions: Expr) -> set[str]:
    return {node.name for fusion in fusions for node in walk(fusion) if isinstance(node, Name)}


@lru_cache(maxsize=1024)
def single_outputs(op: Op) -> tuple[Op, ...]:
    """An op for each output, with only the inputs that it reads."""
    if len(op.outputs) == 1:
        return (op,)
    return tuple(_only(op, output, fusion) for output, fusion in zip(op.outputs, op.fusions, strict=True))


def _only(op: Op, output: Tensor, fusion: Expr) -> Op:
    if op.is_fused:
        return _only_fused(op, output, fusion)
    nodes = set(walk(fusion))
    read = [tensor for tensor in op.inputs if Name(tensor.name) in nodes or (op.is_gemm and tensor not in op.extras)]
    if op.index and op.index not in read and any(op.index.indexes in tensor.layout for tensor in (*read, output)):
        read.append(op.index)
    if op.x not in read:
        read.sort(key=lambda tensor: -len(tensor.layout))
    if op.index and not any(op.index.indexes in tensor.layout for tensor in (*read, output)):
        read = [replace(tensor, indexes=None) for tensor in read]
    return rebuilt(op, read, output, fusion)


def _only_fused(op: Op, output: Tensor, fusion: Expr) -> Op:
    weights, read = op.read_by(fusion), names_in(fusion, op.prologue or fusion)
    extras = [tensor for tensor in op.extras if tensor.name in read or tensor.indexes]
    fusion = substituted(fusion, {weights[0].name: ACC}) if len(weights) == 1 else fusion
    return rebuilt(replace(op, weight_count=len(weights)), [op.x, *weights, *extras], output, fusion)


def rebuilt(op: Op, inputs: list[Tensor], output: Tensor, fusion: Expr) -> Op:
    """An op like this one, of other tensors. A reduce that has nothing left to reduce becomes a map."""
    if not (inputs and inputs[0].choices):
        *inputs, output = (replace(tensor, choices=(), follows_x=False) for tensor in (*inputs, output))
    if op.kind == "reduce" and not (reductions_in(fusion) or output.is_dynamic or op.encodes):
        op = replace(op, kind="map", over=())
    return replace(op, inputs=tuple(inputs), outputs=(output,), fusions=(fusion,), yaml_kind="")


def is_side_by_side(layout: Layout, axes: Layout) -> bool:
    """Whether the layout has all of these axes, next to each other and in this order, or none of them."""
    first = min((layout.index(axis) for axis in axes if axis in layout), default=None)
    return first is None or layout[first : first + len(axes)] == axes


def reaches_over(op: Op, slot: Slot) -> bool:
    """Whether a reduce can step through this slot's reduced axes as one loop."""
    return op.kind != "reduce" or slot == op.x.slot or is_side_by_side(slot.layout, op.over)


@lru_cache(maxsize=4096)
def epilogue_form(op: Op) -> Op:
    """The matmul that one batch or group of a GEMM is: the same slots, with layouts in M, N and K.

    A slot of layout [N] is the same for every row of that batch or group, and one of [M] for every column.
    """
    n = roles(op).n

    def reduced(layout: Layout) -> Layout:
        return () if not layout else ("N",) if layout == (n,) else ("M", "N") if n in layout else ("M",)

    def flat(tensor: Tensor, layout: Layout, axes: Layout = ()) -> Tensor:
        if tensor.blocks:  # their scales are applied before the sum
            tensor = replace(tensor, encoding=None)
        elif tensor.grid and tensor.grid.axes:
            tensor = replace(tensor, encoding=replace(tensor.grid, axes=axes or reduced(tensor.grid.axes)[:1]))
        return replace(tensor, layout=layout)

    operands = flat(op.x, ("M", "K"), ("M",)), flat(op.w, ("N", "K"), ("N",))
    inputs = (*operands, *(flat(tensor, reduced(tensor.layout)) for tensor in op.extras))
    return replace(op, kind="contraction", inputs=inputs, outputs=(flat(op.output, ("M", "N")),))


def renamed(op: Op, names: Mapping[str, str], *, sort: bool = False) -> Op:
    """With other names for its axes. With `sort`, each layout is then put in the order M, N, K."""

    def layout(axes: Layout) -> Layout:
        new = tuple(names[axis] for axis in axes)
        return tuple(sorted(set(new), key="MNK".index)) if sort else new

    def tensor(old: Tensor) -> Tensor:
        encoding = replace(old.grid, axes=layout(old.grid.axes)) if old.grid else old.encoding
        return replace(old, layout=layout(old.layout), encoding=encoding, indexes=old.indexes and names[old.indexes])

    inputs, outputs = tuple(map(tensor, op.inputs)), tuple(map(tensor, op.outputs))
    return replace(op, inputs=inputs, outputs=outputs, over=layout(op.over))


@lru_cache(maxsize=4096)
def matrix_form(op: Op) -> Op | None:
    """The op with layouts in M, N and K, if the kernels for dense matrices can run it.

    | form        | operands               | output | any other slot          |
    | matmul      | x [M, K] and w [N, K]  | [M, N] | [M, N], [M], [N] or []  |
    | elementwise | x [M, N]               | [M, N] | the same                |
    | dequantize  | w [N, K], in a format  | [N, K] |                         |

    Weights with scales in blocks are in a format there, as `kgen.ir.scaled_blocks` says.
    """
    y = op.output
    if op.is_fused:
        return None
    if op.is_gemm and op.w.blocks:
        return _block_scaled_form(op)
    if op.is_decode:
        flat = tuple(replace(tensor, layout=("N", "K")) for tensor in op.tensors)
        return replace(op, inputs=flat[:1], outputs=flat[1:])
    if op.kind in ("convolution", "pool", "attention"):
        return None
    if len(op.outputs) > 1 or not y.layout or not has_dense_epilogue(op):
        return None
    rows, n = y.layout[:-1], y.layout[-1]
    if op.is_gemm:
        summed = roles(op).summed
        is_matrix = len(summed) == 1 and roles(op).n == n and _is_matrix(op.x, rows, summed[0])
        if not (is_matrix and _is_matrix(op.w, (n,), summed[0]) and _has_dense_operands(op)):
            return None
    elif len(rows) != 1 or REST in y.layout or not _is_matrix(op.x, rows, n) or not _is_dense_map(op):
        return None
    whole = [y.layout, y.layout[::-1]] if len(rows) == 1 else [y.layout]
    vectors = [(), (n,)] if REST in rows else [(), (n,), rows]  # `...` might be broadcast
    for tensor in op.tensors:
        if tensor.grid and tensor.grid.axes not in vectors:
            return None
        if tensor in op.extras and tensor.layout not in (vectors if REST in rows else vectors + whole):
            return None
    if op.is_gemm:
        return epilogue_form(op)
    return renamed(op, {rows[0]: "M", n: "N"}, sort=True)


def _block_scaled_form(op: Op) -> Op | None:
    """Its weights are in a format. x is floats, or FP8 [M, K] with a scale for each of the same blocks of a row."""
    if not (whole := with_format(op)):
        return None
    x, grid = op.x, op.x.grid
    if not (grid and x.dtype.is_fp8 and grid.axes == x.layout and grid.block == (1, op.w.blocks[op.w.layout[1]])):
        return matrix_form(whole)
    form = matrix_form(replace(whole, inputs=(Tensor(x.name, F32, x.layout), *whole.inputs[1:])))
    codes = replace(x, layout=("M", "K"), encoding=replace(grid, axes=("M", "K")))
    return form and replace(form, inputs=(codes, *form.inputs[1:]))


def matrix_order(op: Op, slot: Slot, rank: int) -> tuple[int, ...]:
    """The order of a slot's axes in memory, slowest first, in which `matrix_form(op)` reads it."""
    last = roles(op).summed[0] if op.is_gemm and slot.name in (op.x.name, op.w.name) else op.output.layout[-1]
    return (1, 0) if len(slot.layout) == rank == 2 and slot.layout[0] == last else tuple(range(rank))


def _is_matrix(tensor: Tensor, rows: Layout, columns: str) -> bool:
    may_be_transposed = len(rows) == 1 and rows != (REST,) and not tensor.format
    return tensor.layout == (*rows, columns) or (may_be_transposed and tensor.layout == (columns, *rows))


def _has_dense_operands(op: Op) -> bool:
    x, w = op.x, op.w
    if w.format or x.format or x.compute_block:
        return w.format is not None and x.dtype in FLOATS
    if {x.dtype, w.dtype} <= {E4M3, E5M2}:
        return bool(x.grid and w.grid)
    return {x.dtype, w.dtype} <= {U8, I8}


def _is_dense_map(op: Op) -> bool:
    """A plain copy is none, unless it was declared elementwise: it keeps even the bits of a NaN."""
    x, y = op.x, op.output
    if op.index or x.format or reductions_in(op.fusion):
        return False
    if y.grid and y.grid.dynamic:
        return y.grid.symmetric and op.over == y.layout[1:] and y.grid.axes == y.layout[:1]
    return bool(op.yaml_kind or x.grid or y.grid or x.dtype != y.dtype or not op.is_move)


def has_dense_epilogue(op: Op) -> bool:
    y, nodes = op.output, list(walk(op.fusion))
    if op.is_integer or any(tensor.format for tensor in op.extras) or (op.is_gemm and op.is_dynamic):
        return False
    if sum(isinstance(node, Call) for node in nodes) > _DENSE_CALLS:
        return False
    if Name("inf") in nodes and all(tensor.name != "inf" for tensor in op.inputs):
        return False
    for tensor in op.tensors:
        grid = tensor.grid
        if tensor.dtype not in MATRIX_TYPES or (grid and (grid.block or grid.snapped or not grid.saturate)):
            return False
    if y.dtype == I32:  # only the exact sum, with at most its bias
        return op.is_gemm and op.sum_type == I32 and _is_plain_sum(op) and (not y.grid or y.grid.accumulator)
    return y.dtype in FLOATS or y.grid is not None


def _is_plain_sum(op: Op) -> bool:
    biases = [Name(t.name) for t in op.extras if t.grid and t.grid.accumulator and t.layout == op.output.layout[-1:]]
    acc = Name("acc")
    return op.fusion == acc or any(op.fusion in (Binary("+", acc, b), Binary("+", b, acc)) for b in biases)
