"""Fused contractions: those with experts, several weights or a prologue, and the plainer ops that they are made of.

x' = prologue(x), in float32, and then quantized as `compute` says
each weight's sum is x' by that weight, or with an index by the matrix that it picks
each output is its fusion of the sums, and then the `sum` of a reduce over the axes of the index that it lacks
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from kgen.errors import TensorError
from kgen.ir.axes import has_dense_epilogue, matrix_form, names_in, rebuilt, roles, single_outputs
from kgen.ir.dims import assume, same, same_shape, volume
from kgen.ir.op import ACC, REST, Layout, Op, Tensor
from kgen.ir.problem import MatrixShape, Problem, Size
from kgen.ir.scaled_blocks import in_format
from kgen.ir.shapes import Shape
from kgen.spec.dtypes import F32, FLOATS
from kgen.spec.expr import Call, Expr, Name, substituted

Fuses = Callable[[Op], bool]  # whether a target has one kernel for an op with a `fused_form`, by constant weights


def fuses_nothing(op: Op) -> bool:
    return False


def prologue_op(op: Op, name: str = "_x") -> Op:
    """The reduce, or the map, that makes the activations. They have this name."""
    assert op.prologue is not None
    read = names_in(op.prologue)
    inputs = [op.x.uncomputed, *(tensor for tensor in op.extras if tensor.name in read)]
    reduce = Op(op.name, "reduce", (), (), (), op.launch, over=roles(op).summed)
    return rebuilt(reduce, inputs, Tensor(name, F32, op.x.layout), op.prologue)


def without_prologue(op: Op, name: str = "_x") -> Op:
    """The op of the activations that `prologue_op` makes."""
    x = replace(op.x, name=name, dtype=F32, encoding=None, choices=())
    read = names_in(*op.fusions)
    inputs = (x, *op.weights, *(tensor for tensor in op.extras if tensor.name in read or tensor.indexes))
    return replace(op, inputs=_typed(inputs), outputs=_typed(op.outputs), prologue=None, yaml_kind="")


def summed_slots(op: Op, output: Tensor) -> Layout:
    """The axes of the index that an output lacks."""
    return tuple(axis for axis in op.index.layout if axis not in output.layout) if op.index else ()


def term_layout(op: Op, output: Tensor) -> Layout:
    """The axes that an output's fusion is computed along."""
    return (*output.layout[:-1], *summed_slots(op, output), *output.layout[-1:])


def slot_sum(op: Op, name: str = "_terms") -> tuple[Op, Op]:
    """For an op of one output with `summed_slots`: the op of the terms, which have this name, and their sum."""
    terms = Tensor(name, F32, term_layout(op, op.output))
    reduce = Op(op.name, "reduce", (), (), (), op.launch, over=summed_slots(op, op.output))
    return replace(op, outputs=(terms,)), rebuilt(reduce, [terms], op.output, Call("sum", (Name(name),)))


def sums_op(op: Op, w: Tensor, name: str, is_indexed: bool = True) -> Op:
    """The contraction with one of the weights alone. Unless it `is_indexed`, its sums are those of every expert."""
    index = [op.index] if op.index and is_indexed else []
    own = {axis for tensor in (op.x, w, *index) for axis in tensor.layout}
    spaces = (term_layout(op, y) for y, fusion in zip(op.outputs, op.fusions, strict=True) if w in op.read_by(fusion))
    layout = tuple(axis for axis in dict.fromkeys(axis for space in spaces for axis in space) if axis in own)
    if op.index and op.index.indexes and not is_indexed:
        layout = (*layout[:-1], op.index.indexes, *layout[-1:])
    return rebuilt(replace(op, weight_count=1), [op.x, w, *index], Tensor(name, F32, layout), ACC)


def fusion_op(op: Op, sums: Mapping[Tensor, Tensor]) -> Op:
    """The map to the outputs from the sums, which are given by weight. It gathers whatever varies by expert."""
    terms = {op.sum_name(w): Name(tensor.name) for w, tensor in sums.items()}
    fusions = tuple(substituted(fusion, terms) for fusion in op.fusions)
    read = names_in(*fusions)
    inputs = [*sums.values(), *(tensor for tensor in op.extras if tensor.name in read and not tensor.indexes)]
    if index := op.index:
        if any(index.indexes in tensor.layout for tensor in inputs):
            inputs.append(index)
        elif index.name in read:
            inputs.append(replace(index, indexes=None))
    return Op(op.name, "map", _typed(inputs), _typed(op.outputs), fusions, op.launch)


def _typed(tensors: list[Tensor] | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(replace(tensor, follows_x=False) for tensor in tensors)


def shares_weights(op: Op) -> bool:
    """Whether some sum goes into more than one output."""
    return sum(len(op.read_by(fusion)) for fusion in op.fusions) > len(op.weights)


class Reach(NamedTuple):
    """What a slot of a `FusedForm` has in front of its N, if it has that."""

    by_token: bool = False  # M counts tokens, and not the rows of each token's slots
    by_expert: bool = False  # it has one vector or number for each expert


class FusedGemm(NamedTuple):
    """One of the weights."""

    # A matmul of x [M, K] by one expert's w [N, K], which is in a format also if it has scales in blocks. Its other
    # slots are [M, N], [M], [N] or [].
    op: Op
    is_last: bool  # it writes an output. Otherwise f32 sums, which the next that does reads by their name


@dataclass(frozen=True)
class FusedForm:
    """A contraction as GEMMs of dense matrices by constant weights. A row is one of a token's slots."""

    prologue: Op | None  # of x [M, K] and slots of [M, K], [M], [K] or []. The GEMMs then take x as f32
    gemms: tuple[FusedGemm, ...]  # in the order of the outputs
    reach: Mapping[str, Reach]  # of the slots other than x, the index and the prologue's; a name that it lacks has none
    tokens: Layout  # the op's axes that count them
    slots: Layout  # and those that count a token's slots; none without an index
    sums_slots: bool  # the output is [tokens, N]. Its GEMM writes the f32 terms of that sum


@lru_cache(maxsize=1024)
def fused_form(op: Op) -> FusedForm | None:
    """None unless each tensor is laid out as a dense GEMM reads it. A plain contraction may have one too."""
    if op.kind != "contraction" or op.is_integer or len(summed := roles(op).summed) != 1 or shares_weights(op):
        return None
    if op.is_fused:
        op = replace(op, inputs=(op.x, *(in_format(w, op.x) or w for w in op.weights), *op.extras))
    index, singles = op.index, single_outputs(op)
    rows = index.layout if index else op.output.layout[:-1]
    tokens, slots = (rows[:-1], rows[-1:]) if index and len(rows) > 1 else (rows, ())
    sums_slots = any(summed_slots(op, y) for y in op.outputs)
    if op.x.layout not in ((*tokens, *summed), (*rows, *summed)) or any(y.format for y in op.outputs):
        return None
    if sums_slots and (len(singles) > 1 or op.output.layout[:-1] != tokens or op.output.dtype not in FLOATS):
        return None
    if index and index.name in names_in(*op.fusions, op.prologue or ACC):
        return None
    prologue = _flat_prologue(prologue_op(op)) if op.prologue else None
    if op.prologue and not prologue:
        return None
    reach: dict[str, Reach] = {}
    gemms: list[FusedGemm] = []
    for single in singles:
        single = slot_sum(single)[0] if sums_slots else single
        single = without_prologue(single, op.x.name) if op.prologue else single
        if (own := _gemms(single, tokens, rows, reach)) is None:
            return None
        gemms += own
    return FusedForm(prologue, tuple(gemms), reach, tokens, slots, sums_slots)


def _flat(tensor: Tensor, layouts: Mapping[Layout, Layout]) -> Tensor | None:
    """With each of its layouts replaced. None if `layouts` lacks one."""
    grid = tensor.grid
    if tensor.layout not in layouts or (grid and (grid.block or grid.axes not in layouts or REST in grid.axes)):
        return None
    encoding = replace(grid, axes=layouts[grid.axes]) if grid else tensor.encoding
    return replace(tensor, layout=layouts[tensor.layout], encoding=encoding)


def _flat_prologue(op: Op) -> Op | None:
    *rows, k = op.x.layout
    layouts: dict[Layout, Layout] = {tuple(rows): ("M",), (): (), (k,): ("K",), op.x.layout: ("M", "K")}
    *inputs, output = tensors = [found for tensor in op.tensors if (found := _flat(tensor, layouts))]
    if len(tensors) < len(op.tensors) or op.formatted or any(REST in tensor.layout for tensor in op.extras):
        return None
    return replace(op, inputs=tuple(inputs), outputs=(output,), over=("K",) * len(op.over))


def _gemms(op: Op, tokens: Layout, rows: Layout, reach: dict[str, Reach]) -> list[FusedGemm] | None:
    """Of an op with one output and no prologue. Adds to `reach`."""
    y, n, k = op.output, op.output.layout[-1:], roles(op).summed
    experts = (op.index.indexes,) if op.index and op.index.indexes else ()
    extras = [tensor for tensor in op.extras if not tensor.indexes]
    if y.layout != (*rows, *n) or n in ((), (REST,)) or any(REST in tensor.layout for tensor in extras):
        return None
    layouts: dict[Layout, Layout] = {}
    for leading, flat in ((tokens, ("M",)), (rows, ("M",)), (experts, ()), ((), ())):
        layouts |= {leading: flat, (*leading, *n): (*flat, "N")}
    operands = {op.x.layout: ("M", "K"), (*experts, *n, *k): ("N", "K")}
    x, *weights = (_flat(tensor, layouts | operands) for tensor in (op.x, *op.weights))
    *others, output = (_flat(tensor, layouts) for tensor in (*extras, y))
    if not (x and output and all(others) and all(w and w.layout == ("N", "K") for w in weights)):
        return None
    for slot in (slot for tensor in (op.x, *op.weights, *extras, y) for slot in (tensor.slot, *tensor.grid_slots)):
        leading = tuple(axis for axis in slot.layout if axis not in (*n, *k))
        reach[slot.name] = Reach(bool(leading) and leading == tokens != rows, bool(leading) and leading == experts)

    def matmul(inputs: list[Tensor | None], result: Tensor, fusion: Expr) -> Op:
        return Op(op.name, "contraction", tuple(filter(None, [x, *inputs])), (result,), (fusion,), op.launch)

    *earlier, last = op.weights
    sums = [Tensor(f"{w.name} sums", F32, ("M", "N")) for w in earlier]
    terms = {w.name: Name(tensor.name) for w, tensor in zip(earlier, sums, strict=True)} | {op.sum_name(last): ACC}
    gemms = [FusedGemm(matmul([w], tensor, ACC), False) for w, tensor in zip(weights, sums, strict=False)]
    gemms.append(FusedGemm(matmul([weights[-1], *sums, *others], output, substituted(op.fusion, terms)), True))
    return gemms if all(matrix_form(gemm.op) or has_plain_weights(gemm.op) for gemm in gemms) else None


def has_plain_weights(op: Op) -> bool:
    """Whether a matmul multiplies floats by weights that need only a conversion, with any scale after the sum."""
    w = op.w
    is_plain = not (w.format or w.zero_point or op.decodes_first(w)) and (w.dtype in FLOATS or w.dtype.size == 1)
    return is_plain and op.x.dtype in FLOATS and has_dense_epilogue(op)


def fused_problem(op: Op, shapes: Mapping[str, Shape], packed: frozenset[str]) -> Problem:
    """Of an op with a `fused_form`, from the shapes of all its slots, with weights in values."""
    form = fused_form(op)
    assert form is not None
    *rows, k = x = shapes[op.x.name]
    slots: Size = 1
    tokens, experts = volume(rows), 0
    if op.index:
        ids, experts = shapes[op.index.name], shapes[op.w.name][0]
        count = len(ids) - len(form.slots) if REST in form.tokens else len(form.tokens)
        tokens, slots = volume(ids[:count]), volume(ids[count:])
        own, y = volume(rows[count:]), shapes[op.output.name][:-1]
        fits = count <= len(rows) <= len(ids) and same_shape(tuple(rows[:count]), ids[:count])
        if not (fits and same((own - 1) * (own - slots), 0) and (form.sums_slots or same_shape(y, ids))):
            raise TensorError(
                f"{op.x.name} has the shape {list(x)} and {op.index.name} {list(ids)}; "
                f"expected a row of {op.x.name} for each token, or for each of {op.index.name}"
            )
        if form.sums_slots and not assume(slots, "!="):
            raise TensorError(f"{op.index.name} has the shape {list(ids)}; each token needs at least one expert")
        if not assume(experts, "!="):
            raise TensorError(f"{op.name}: {op.index.indexes} is empty, so no index can lie in it")
    n = sum(shapes[w.name][-2] for w in op.weights)
    slots_of = (*op.input_slots, *(tensor.slot for tensor in op.formatted), *op.output_slots)
    named = tuple((slot.name, shapes[slot.name]) for slot in slots_of)
    return Problem(op, (tokens, slots, n, k), (), (), experts, packed, MatrixShape(tokens * slots, n, k), named)


def x_slots(problem: Problem) -> Size:
    """How many rows of x each token of a fused problem has: 1, or one for each slot."""
    form, rows = fused_form(problem.op), dict(problem.shapes)[problem.op.x.name][:-1]
    assert form is not None
    if len(problem.op.x.layout) == len(form.tokens) + 1:
        return 1
    return volume(rows[len(rows) - 1 if REST in form.tokens else len(form.tokens) :])


def widths(problem: Problem) -> tuple[Size, ...]:
    """The N of each of the `gemms` of a fused problem."""
    form, shapes = fused_form(problem.op), dict(problem.shapes)
    assert form is not None
    return tuple(shapes[gemm.op.w.name][-2] for gemm in form.gemms)
