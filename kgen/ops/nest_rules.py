"""Which nests make sense. Anything else is refused here, with the reason, before a target sees it."""

from kgen.ir.axes import axis_names, roles
from kgen.ir.epilogue import epilogue
from kgen.ir.functions import FUNCTIONS, INTEGER_FUNCTIONS, SHIFT_FUNCTIONS
from kgen.ir.op import REST, Op, Tensor
from kgen.ir.reductions import INTEGER_REDUCTIONS, POOLINGS, REDUCTIONS
from kgen.ops.rules import Refusal, check_fusion, check_names, keys_of
from kgen.spec.document import suggest
from kgen.spec.dtypes import BOOL, I32, I64
from kgen.spec.expr import Call, Name, Number, walk

MAX_CALLS = 64
MAX_STAGES = 6
MAX_RANK = 16


def check_nest(op: Op) -> None:
    check_names(op)
    for tensor in (*op.inputs, op.output):
        _refuse_if(len(tensor.layout) > MAX_RANK, op, tensor, "layout", f"a tensor has at most {MAX_RANK} axes")
        if tensor.indexes and (op.kind != "map" or tensor is not op.index):
            raise Refusal(keys_of(op, tensor, "indexes"), "only one input of a map can hold indices")
    {"contraction": _contraction, "convolution": _convolution, "map": _map, "reduce": _reduce, "pool": _pool}[op.kind](
        op
    )
    _check_types(op)
    _check_grids(op)
    _check_fusion(op)
    if op.over:
        _check_stages(op)


def _refuse_if(condition: object, op: Op, tensor: Tensor, key: str, problem: str) -> None:
    if condition:
        raise Refusal(keys_of(op, tensor, key), problem)


def _within(op: Op, tensor: Tensor, known: tuple[str, ...], owner: str = "the output") -> None:
    for axis in tensor.layout:
        _refuse_if(axis not in known, op, tensor, "layout", f"{owner} has no axis {axis!r}. {suggest(axis, known)}")


def _contraction(op: Op) -> None:
    summed = roles(op).summed
    for operand in (op.x, op.w):
        _within(op, operand, (*op.output.layout, *summed), "the output, like the other operand,")
    _refuse_if(REST in summed, op, op.output, "layout", f"{REST} is never summed over. Give the output {REST} too")
    _within(op, op.output, (*op.x.layout, *op.w.layout), "an operand")
    _product(op)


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
    _product(op)
    _refuse_if(op.x.grid and op.x.grid.axes, op, op.x, "grid", "a convolution's x has one scale. Use per_tensor")
    is_by_tap = op.w.grid and set(op.w.grid.axes) - {roles(op).n}
    _refuse_if(is_by_tap, op, op.w, "grid", f"a convolution's weights have one scale, or one for each {roles(op).n}")


def _product(op: Op) -> None:
    for tensor in op.extras:
        _within(op, tensor, op.output.layout)
    for operand in (op.x, op.w):
        _refuse_if(operand.dtype == BOOL, op, operand, "dtype", "an operand is a number. Convert it in a map first")
        along = operand.grid and set(operand.grid.axes) & set(roles(op).summed)
        problem = "scales along a summed axis cannot follow the sum. Use a `format` in a matmul, or dequantize first"
        _refuse_if(along, op, operand, "grid", problem)
    for tensor in (*op.extras, op.output):
        is_mixed = tensor.grid and len(tensor.grid.axes) > 1 and roles(op).n in tensor.grid.axes
        _refuse_if(is_mixed, op, tensor, "grid", f"here a scale varies along {roles(op).n} or other axes, not both")


def _map(op: Op) -> None:
    index = op.index
    indexed = (index.indexes,) if index and index.indexes else ()
    for tensor in op.inputs:
        _within(op, tensor, op.output.layout if tensor is index else (*op.output.layout, *indexed))
    _within(op, op.output, tuple(axis for tensor in op.inputs for axis in tensor.layout), "an input")
    if index:
        is_plain = index.dtype in (I32, I64) and not index.grid
        _refuse_if(not is_plain, op, index, "dtype", "indices are i32 or i64, with no grid")
        fits = index.indexes in axis_names(op) and index.indexes not in (*op.output.layout, REST)
        _refuse_if(not fits, op, index, "indexes", "name an axis that the table has and the output lacks")


def _reduce(op: Op) -> None:
    for tensor in (*op.extras, op.output):
        _within(op, tensor, op.x.layout, op.x.name)
    kept = [axis for axis in op.x.layout if axis not in (*op.over, *op.output.layout)]
    _refuse_if(kept, op, op.output, "layout", f"the output lacks {', '.join(kept)}, which `over` does not name")
    for tensor in (*op.inputs, op.output):
        for slot in (*([] if tensor is op.x else [tensor.slot]), *tensor.grid_slots):
            first = min((slot.layout.index(axis) for axis in op.over if axis in slot.layout), default=None)
            if first is not None and slot.layout[first : first + len(op.over)] != op.over:
                problem = f"{slot.name} must have all of {', '.join(op.over)}, side by side in that order, or none"
                raise Refusal(keys_of(op, tensor, "layout"), problem)


def _pool(op: Op) -> None:
    x = op.x.layout
    fits = 1 <= len(op.over) <= 3 and len(x) == len(op.over) + 2 and REST not in x
    _refuse_if(not fits, op, op.x, "layout", "a pool's x has images, channels, and the one to three axes of `over`")
    _refuse_if(sorted(op.output.layout) != sorted(x), op, op.output, "layout", f"a pool keeps the axes of {op.x.name}")
    for tensor in op.extras:
        _within(op, tensor, x)
    along = op.x.grid and set(op.x.grid.axes) & set(op.over)
    _refuse_if(along, op, op.x, "grid", "a pool's scales cannot vary along its window")


def _check_types(op: Op) -> None:
    for tensor in (*op.inputs, op.output):
        problem = f"integer arithmetic has no {tensor.dtype}. Use an integer type, or float arithmetic"
        _refuse_if(op.is_integer and not tensor.dtype.is_integer, op, tensor, "dtype", problem)


def _check_grids(op: Op) -> None:
    blocks = set()
    for tensor in (*op.inputs, op.output):
        if not (grid := tensor.grid):
            continue
        is_misplaced = grid.accumulator and not (op.is_gemm and op.sum_type.is_integer)
        _refuse_if(is_misplaced, op, tensor, "grid", "only a product of integers has an accumulator grid")
        if grid.block:
            blocks.add((grid.block_axis, grid.block))
            fits = op.kind == "map" and grid.block_axis in op.output.layout
            _refuse_if(not fits, op, tensor, "grid", "blocks run along an axis of the output of a map")
            _refuse_if(len(blocks) > 1, op, tensor, "grid", "all blocks of an op have one axis and one length")
        if grid.dynamic:
            fits = tensor is op.output and op.kind == "reduce" and not op.is_integer and op.over[0] in tensor.layout
            problem = "only the output of a float reduce can be dynamic, and it keeps the axes of `over`"
            _refuse_if(not fits, op, tensor, "grid", problem)
            rest = tuple(axis for axis in tensor.layout if axis not in op.over)
            problem = f"a dynamic grid has a scale for all of `over`. Set `per` to [{', '.join(rest)}]"
            _refuse_if(grid.axes != rest, op, tensor, "grid", problem)
            is_one_sided = grid.symmetric and not grid.low < 0 < grid.high
            _refuse_if(is_one_sided, op, tensor, "grid", "these codes have one sign. Add `symmetric: false`")


def _check_fusion(op: Op) -> None:
    assert op.fusion is not None
    names = INTEGER_FUNCTIONS if op.is_integer else tuple(FUNCTIONS)
    functions = {name: (FUNCTIONS | SHIFT_FUNCTIONS)[name][0] for name in names}
    if op.over:
        reductions = POOLINGS if op.kind == "pool" else INTEGER_REDUCTIONS if op.is_integer else tuple(REDUCTIONS)
        functions |= {name: REDUCTIONS[name][0] for name in reductions}
    for node in walk(op.fusion):
        match node:
            case Call(function) if function not in functions and function in {
                *FUNCTIONS,
                *SHIFT_FUNCTIONS,
                *REDUCTIONS,
            }:
                where = f"a {op.kind} in {'integer' if op.is_integer else 'float'} arithmetic"
                raise Refusal(("fusion",), f"{where} has no function {function}")
            case Number(value) if op.is_integer and not (value.is_integer() and abs(value) <= 2**53):
                raise Refusal(("fusion",), f"integer arithmetic takes whole numbers up to 2^53, not {node}")
    check_fusion(op, functions, MAX_CALLS, () if op.is_integer else ("inf",))


def _check_stages(op: Op) -> None:
    assert op.fusion is not None
    plan, keys = epilogue(op), ("fusion",)
    assert plan.program is not None
    most = 1 if op.kind == "pool" else MAX_STAGES
    if not 1 <= len(plan.stages) <= most:
        raise Refusal(
            keys, f"a {op.kind} has 1 to {most} reductions, such as amax({op.x.name}), not {len(plan.stages)}"
        )
    if op.kind == "pool":
        own = {slot.name for slot in (op.x.slot, *op.x.grid_slots)}
        if not own >= set(plan.stages[0].program.loads) or Name(op.x.name) in map(Name, plan.program.loads):
            raise Refusal(keys, f"a pool reads {op.x.name}, and nothing else, inside its reduction and only there")
    elif op.over[0] not in op.output.layout and "N" in plan.program.steps[-1].axes:
        raise Refusal(keys, f"the result varies along {', '.join(op.over)}, which the output lacks")
