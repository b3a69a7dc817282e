"""Which ops have a meaning. Anything else is refused here, with the reason, before a target sees it."""

from dataclasses import replace
from functools import lru_cache

from kgen.errors import SpecError
from kgen.ir import fused
from kgen.ir.axes import axis_names, names_in, reductions_in, roles, single_outputs
from kgen.ir.epilogue import epilogue
from kgen.ir.functions import BIT_FUNCTIONS, FUNCTIONS, INTEGER_FUNCTIONS
from kgen.ir.op import REST, Op, Tensor
from kgen.ir.reductions import INTEGER_REDUCTIONS, POOLINGS, REDUCTIONS, ROW_FUNCTIONS, SELECTIONS
from kgen.ir.split import objection
from kgen.ops.attention import attention_faults
from kgen.ops.rows import row_faults, with_plain_layouts
from kgen.spec.document import Keys, suggest
from kgen.spec.dtypes import BOOL, DTYPES, FLOATS, I32, I64
from kgen.spec.expr import Call, Expr, Lookup, Name, Number, children, walk

MAX_CALLS = 64  # each is written out in full in every kernel
MAX_STAGES = 6
MAX_RANK = 16


class Refusal(SpecError):
    """A fault in an op, and the keys of the spec at which it lies."""

    def __init__(self, keys: Keys, problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, keys))}: {problem}")
        self.keys = keys
        self.problem = problem


def check_op(op: Op) -> None:
    _check_names(op)
    if op.kind == "attention":
        for fault in attention_faults(op):
            raise Refusal(*fault)
        return
    for tensor in op.tensors:
        _check_tensor(op, tensor)
    if op.is_fused:
        _check_fused(op)
        return
    if len(op.outputs) == 1:
        _check_layouts(op)
    _check_fusions(op)
    for single in single_outputs(op) if len(op.outputs) > 1 else ():
        is_alike = not op.is_gemm or set(single.output.layout) == set(op.output.layout)
        _refuse_if(not is_alike, op, single.output, "layout", f"the outputs of a {op.kind} all have the same axes")
        problem = "either all outputs are scattered, or none is"
        _refuse_if(single.is_scatter != op.is_scatter, op, single.output, "layout", problem)
        _check_layouts(single)
    for tensor in op.tensors:
        _check_encoding(op, tensor)
    if op.over and all(not single.over for single in single_outputs(op)):
        raise Refusal(("fusion",), f"a {op.kind} has a reduction, such as amax({op.x.name})")
    for single in single_outputs(op):
        if single.over:
            _check_stages(single)


@lru_cache(maxsize=1024)
def check_primitive(op: Op) -> None:
    """Also that one kernel runs it, if any weights in a format are constant."""
    check_op(op)
    if why := objection(op, frozenset([op.w.name, *(s.name for w in op.weights for s in (w.slot, *w.grid_slots))])):
        raise Refusal(("inputs",), why)


def _keys_of(op: Op, tensor: Tensor, *rest: str) -> Keys:
    return ("output" if any(tensor is output for output in op.outputs) else "inputs", tensor.name, *rest)


def _refuse_if(condition: object, op: Op, tensor: Tensor, key: str, problem: str) -> None:
    if condition:
        raise Refusal(_keys_of(op, tensor, key), problem)


def _check_names(op: Op) -> None:
    taken = {"acc": "the sum of a contraction"}
    taken |= {slot.name: f"part of the grid of {t.name}" for t in op.tensors for slot in t.grid_slots}
    if op.x.name in DTYPES:  # since `dtype: x` stands for the type of x
        taken[op.x.name] = "a dtype"
    for tensor in op.inputs:
        if fmt := tensor.format:
            taken |= {f"{tensor.name}_{part.name}": f"an array of {fmt.name}" for part in fmt.parts}
    for tensor in op.tensors:
        if owner := taken.get(tensor.name):
            raise Refusal(_keys_of(op, tensor), f"the name {tensor.name} is taken by {owner}. Choose another")
        taken[tensor.name] = "an input"


def _check_tensor(op: Op, tensor: Tensor) -> None:
    _refuse_if(len(tensor.layout) > MAX_RANK, op, tensor, "layout", f"a tensor has at most {MAX_RANK} axes")
    is_misplaced = tensor.indexes and (op.kind not in ("map", "reduce", "contraction") or tensor is not op.index)
    _refuse_if(
        is_misplaced, op, tensor, "indexes", "only one input of a map, a reduce or a contraction can hold indices"
    )
    if op.is_integer:
        _refuse_if(tensor.format, op, tensor, "format", "a format holds real values. Use float arithmetic")
        problem = f"integer arithmetic has no {tensor.dtype}. Use an integer type, or float arithmetic"
        _refuse_if(not tensor.dtype.is_integer, op, tensor, "dtype", problem)
    has_no_columns = tensor.format and tensor.layout[-1:] in ((), (REST,))
    _refuse_if(has_no_columns, op, tensor, "layout", "a format's blocks run along the last axis. Name that axis")


def _within(op: Op, tensor: Tensor, known: tuple[str, ...], owner: str = "the output") -> None:
    for axis in tensor.layout:
        if axis not in known:
            raise Refusal(
                _keys_of(op, tensor, "layout"), f"{owner} has no axis {axis!r}. {suggest(axis, dict.fromkeys(known))}"
            )


def _contraction(op: Op) -> None:
    summed = roles(op).summed
    for operand in (op.x, op.w):
        _within(op, operand, (*op.output.layout, *summed), "the output, like the other operand,")
    _refuse_if(REST in summed, op, op.output, "layout", f"{REST} is never summed over. Give the output {REST} too")
    _within(op, op.output, (*op.x.layout, *op.w.layout), "an operand")
    _gemm(op)


def _check_fused(op: Op) -> None:
    """Its own rules, and then those of the plain ops that define it."""
    what = "a contraction with experts, several weights or a prologue"
    if op.is_integer:
        raise Refusal(("arithmetic",), f"{what} is in float arithmetic")
    for tensor in op.tensors:
        _refuse_if(tensor.grid and tensor.grid.accumulator, op, tensor, "grid", f"{what} has no accumulator grid")
    for y in op.outputs:
        _refuse_if(y.dtype in (I32, I64) and not y.grid, op, y, "dtype", f"{what} gives floats, or codes on a grid")
    sums = [op.sum_name(w) for w in op.weights]
    for y, fusion in zip(op.outputs, op.fusions, strict=True):
        _check_expression(op, fusion, [*sums, *(tensor.name for tensor in op.extras), "inf"])
        if not op.read_by(fusion):
            raise Refusal(("fusion",), f"the fusion of {y.name} must read {' or '.join(sums)}")
    read = names_in(*op.fusions, *filter(None, [op.prologue]))
    for tensor in (*op.weights[: op.weight_count * (op.weight_count > 1)], *op.extras):
        if tensor.name not in read and not tensor.indexes:
            raise Refusal(_keys_of(op, tensor), "nothing reads this input. Remove it, or use it in the fusion")
    if op.prologue:
        try:
            check_op(fused.prologue_op(op))
        except Refusal as refusal:
            keys = ("inputs", op.x.name, "prologue") if refusal.keys[0] != "inputs" else refusal.keys
            raise Refusal(keys, refusal.problem) from None
        op = fused.without_prologue(op, op.x.name)
    if op.index:
        _check_experts(op, op.index)
    for single in single_outputs(op):
        y = replace(single.output, layout=fused.term_layout(op, single.output))
        every = {w: fused.sums_op(single, w, f"_{w.name}", is_indexed=False) for w in single.weights}
        for w, plain in every.items():
            _refuse_if(
                roles(plain).summed != roles(op).summed,
                op,
                w,
                "layout",
                f"all weights sum the same axes of {op.x.name}",
            )
            check_op(plain)
        check_op(fused.fusion_op(replace(single, outputs=(y,)), {w: plain.output for w, plain in every.items()}))


def _check_experts(op: Op, index: Tensor) -> None:
    experts = index.indexes
    for w in op.weights:
        problem = f"{index.name} indexes {experts}, so the weights have that axis, and none of its own"
        _refuse_if(experts not in w.layout[:-1] or set(w.layout) & set(index.layout), op, w, "layout", problem)
    for tensor in (op.x, index, *op.outputs):
        _refuse_if(
            experts in tensor.layout, op, tensor, "layout", f"{index.name} picks along {experts}. Remove it here"
        )
    for tensor in op.inputs:
        _refuse_if(experts in tensor.blocks, op, tensor, "grid", "experts do not share a block of scales")
    for y in op.outputs:
        _refuse_if(REST in fused.summed_slots(op, y), op, y, "layout", f"{REST} is never summed over. Name the axis")


def _convolution(op: Op) -> None:
    x, w, y = op.x.layout, op.w.layout, op.output.layout
    example = "as in x [B, H, W, C], w [O, KH, KW, C] and y [B, H, W, O]"
    for tensor in (op.x, op.w, op.output):
        fits = len(tensor.layout) == len(x) and 3 <= len(x) <= 5 and REST not in tensor.layout
        _refuse_if(not fits, op, tensor, "layout", f"a convolution's tensors all have 3, 4 or 5 named axes, {example}")
    shared = [(axis in x, axis in y) for axis in w if axis in x or axis in y]
    fits = sorted(shared) == [(False, True), (True, False)]
    _refuse_if(not fits, op, op.w, "layout", f"the weights share one axis with x and one with the output, {example}")
    same = [axis for axis in x if axis not in w] == [axis for axis in y if axis not in w]
    _refuse_if(not same, op, op.output, "layout", f"x and y have the images and then the same spatial axes, {example}")
    _gemm(op)


def _gemm(op: Op) -> None:
    for tensor in op.extras:
        _within(op, tensor, op.output.layout)
    for operand in (op.x, op.w):
        _refuse_if(operand.dtype == BOOL, op, operand, "dtype", "an operand is a number. Give it the type u8")


def _map(op: Op) -> None:
    index = op.index
    indexed = (index.indexes,) if index and index.indexes else ()
    for tensor in op.inputs:
        _within(op, tensor, op.output.layout if tensor is index else (*op.output.layout, *indexed))
    _within(op, op.output, tuple(axis for tensor in op.inputs for axis in tensor.layout), "an input")
    if index:
        is_plain = index.dtype in (I32, I64) and not index.encoding
        _refuse_if(not is_plain, op, index, "dtype", "indices are i32 or i64, with no grid")
        fits = index.indexes in axis_names(op) and index.indexes not in (*op.output.layout, REST)
        _refuse_if(not fits, op, index, "indexes", "name an axis that the table has and the output lacks")


def _reduce(op: Op) -> None:
    for tensor in (*op.extras, op.output):
        _within(op, tensor, op.x.layout, op.x.name)
    _refuse_if(set(op.over) - set(op.x.layout), op, op.x, "layout", f"this lacks some of {', '.join(op.over)}")
    kept = [axis for axis in op.x.layout if axis not in (*op.over, *op.output.layout)]
    _refuse_if(kept, op, op.output, "layout", f"the output lacks {', '.join(kept)}, which `over` does not name")
    has_some = len({axis in op.output.layout for axis in op.over}) > 1
    _refuse_if(has_some, op, op.output, "layout", f"the output has all of {', '.join(op.over)}, or none")


def _pool(op: Op) -> None:
    x = op.x.layout
    fits = 1 <= len(op.over) <= 3 and len(x) == len(op.over) + 2 and REST not in x and set(op.over) <= set(x)
    _refuse_if(not fits, op, op.x, "layout", "a pool's x has images, channels, and the one to three axes of `over`")
    _refuse_if(sorted(op.output.layout) != sorted(x), op, op.output, "layout", f"a pool keeps the axes of {op.x.name}")
    for tensor in op.extras:
        _within(op, tensor, x)


_LAYOUT_RULES = {
    "contraction": _contraction,
    "convolution": _convolution,
    "map": _map,
    "reduce": _reduce,
    "pool": _pool,
}


def _check_layouts(op: Op) -> None:
    if op.kind in ("map", "reduce"):
        for fault in row_faults(op):
            raise Refusal(*fault)
        op = with_plain_layouts(op)
    _LAYOUT_RULES[op.kind](op)


def _check_encoding(op: Op, tensor: Tensor) -> None:
    if tensor.compute_block:
        fits = op.is_gemm and tensor is op.x and tensor.dtype in FLOATS and bool(roles(op).summed)
        _refuse_if(not fits, op, tensor, "compute", "`compute` is for float activations that are summed with weights")
    if not (grid := tensor.grid):
        return
    if grid.accumulator:
        fits = op.is_gemm and op.sum_type.is_integer and tensor not in (op.x, op.w)
        problem = "only a GEMM of integers, whose scales can follow the sum, has an accumulator grid"
        _refuse_if(not fits, op, tensor, "grid", problem)
    if grid.dynamic:
        fits = tensor in op.outputs and not op.is_integer
        _refuse_if(not fits, op, tensor, "grid", "only an output, in float arithmetic, can be dynamic")
        is_one_sided = grid.symmetric and not grid.low < 0 < grid.high
        _refuse_if(is_one_sided, op, tensor, "grid", "these codes have one sign. Add `symmetric: false`")


def _check_fusions(op: Op) -> None:
    main = "acc" if op.is_gemm else op.x.name
    readable = [main, *(tensor.name for tensor in op.extras)]
    for y, fusion in zip(op.outputs, op.fusions, strict=True):
        _check_expression(op, fusion, [*readable, *[y.name] * op.is_scatter, *["inf"] * (not op.is_integer)])
    read = [{node.name for node in walk(fusion) if isinstance(node, Name)} for fusion in op.fusions]
    needs_main = op.is_gemm or op.kind == "pool"
    if not (all if needs_main else any)(main in names for names in read) or any(n.isdisjoint(readable) for n in read):
        raise Refusal(("fusion",), f"the fusion must read {main}")
    for tensor in op.extras:
        if not any(tensor.name in names for names in read) and not tensor.indexes:
            example = f"fusion: {main} + {tensor.name}"
            raise Refusal(_keys_of(op, tensor), f"nothing reads this input. Remove it, or use it, as in `{example}`")


def _check_expression(op: Op, fusion: Expr, readable: list[str]) -> None:
    every = FUNCTIONS | BIT_FUNCTIONS | REDUCTIONS
    names = INTEGER_FUNCTIONS if op.is_integer else tuple(FUNCTIONS)
    exact = (*INTEGER_REDUCTIONS, *SELECTIONS)
    reductions = POOLINGS if op.kind == "pool" else exact if op.is_integer else tuple(REDUCTIONS)
    functions = {name: every[name][0] for name in (*names, *(reductions if op.over else ()))}
    keys, nodes = ("fusion",), list(walk(fusion))
    for node in nodes:
        match node:
            case Lookup():
                raise Refusal(keys, f"{node}: a fusion has no indexing. Write {node.table} alone")
            case Name(name) if name not in readable:
                raise Refusal(keys, f"a fusion cannot read {name!r}. {suggest(name, readable)}")
            case Call(function) if function in REDUCTIONS and not op.over:
                raise Refusal(keys, f"{function} is a reduction, and needs an op that has `over`: a reduce or a pool")
            case Call(function) if function in REDUCTIONS and function not in functions and op.kind == "pool":
                raise Refusal(keys, f"a pool has no function {function}. Its reductions are {', '.join(POOLINGS)}")
            case Call(function) if function not in functions and function in every:
                where = f"this op, in {'integer' if op.is_integer else 'float'} arithmetic,"
                raise Refusal(keys, f"{where} has no function {function}")
            case Call(function) if function not in functions:
                raise Refusal(keys, f"unknown function {function!r}. {suggest(function, functions)}")
            case Call("hadamard", (_,)):
                pass
            case Call(function, arguments) if len(arguments) != (count := functions[function]):
                raise Refusal(keys, f"{function} takes {count} argument{'s' * (count > 1)}, not {len(arguments)}")
            case Number(value) if op.is_integer and not (value.is_integer() and abs(value) <= 2**53):
                raise Refusal(keys, f"integer arithmetic takes whole numbers up to 2^53, not {node}")
    if sum(isinstance(node, Call) for node in nodes) > MAX_CALLS:
        raise Refusal(keys, f"a fusion may call functions at most {MAX_CALLS} times")


def _check_stages(op: Op) -> None:
    keys, most = ("fusion",), 1 if op.kind == "pool" else MAX_STAGES
    if not reductions_in(op.fusion) and (op.kind == "pool" or not (op.is_dynamic or op.encodes)):
        raise Refusal(keys, f"a {op.kind} has a reduction, such as amax({op.x.name})")
    fits_own_grid = op.kind == "reduce" and not objection(op, frozenset())
    plan = epilogue(op if fits_own_grid else replace(op, outputs=(replace(op.output, encoding=None),)))
    assert plan.program is not None
    if len(plan.stages) > most:
        raise Refusal(keys, f"a {op.kind} has at most {most} reduction{'s' * (most > 1)}, not {len(plan.stages)}")
    if op.kind == "pool":
        own = {slot.name for slot in (op.x.slot, *op.x.grid_slots)}
        if not own >= set(plan.stages[0].program.loads) or op.x.name in plan.program.loads:
            raise Refusal(keys, f"a pool reads {op.x.name}, and nothing else, inside its reduction and only there")
    elif op.collapses and _varies(op, op.fusion):
        raise Refusal(keys, f"the result varies along {', '.join(op.over)}, which the output lacks")


def _varies(op: Op, expr: Expr) -> bool:
    """Whether it takes a value for each reduced element."""
    if isinstance(expr, Name):
        return any(tensor.name == expr.name and set(tensor.layout) & set(op.over) for tensor in op.inputs)
    if isinstance(expr, Call) and expr.function in ROW_FUNCTIONS:
        return True
    is_collapsed = isinstance(expr, Call) and expr.function in INTEGER_REDUCTIONS
    return not is_collapsed and any(_varies(op, child) for child in children(expr))
