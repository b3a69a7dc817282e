"""Which ops have kernels. Anything else is refused here, with the reason, before a target sees it."""

from collections.abc import Mapping

from kgen.errors import SpecError
from kgen.ir.epilogue import is_plain_sum
from kgen.ir.functions import FUNCTIONS
from kgen.ir.op import Op, Tensor
from kgen.spec.document import Keys, suggest
from kgen.spec.dtypes import BF16, DTYPES, E4M3, E5M2, F16, F32, I8, I32, U8
from kgen.spec.expr import Call, Lookup, Name, walk

FLOATS = (F32, F16, BF16)
MAX_CALLS = 16  # each is written out in full in every kernel

_PAIRS = (
    "A matmul takes u8 or i8 by u8 or i8; FP8 by FP8; or f32, f16 or bf16 by weights in a `format`. "
    "`kind: contraction` takes any pair"
)


class Refusal(SpecError):
    """A fault in an op, and the keys of the spec at which it lies."""

    def __init__(self, keys: Keys, problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, keys))}: {problem}")
        self.keys = keys
        self.problem = problem


def check_op(op: Op) -> None:
    check_names(op)
    if op.output.transposed:
        raise Refusal(keys_of(op, op.output, "layout"), "the output cannot be transposed. Swap these two axes")
    if op.kind == "dequantize":
        _check_dequantize(op)
        return
    if op.kind == "matmul":
        _check_operands(op)
    check_fusion(op, {name: count for name, (count, _) in FUNCTIONS.items()}, MAX_CALLS)
    _check_grids(op)
    _check_output(op)


def keys_of(op: Op, tensor: Tensor, *rest: str) -> Keys:
    return ("output" if tensor is op.output else "inputs", tensor.name, *rest)


def _is_integer_matmul(op: Op) -> bool:
    return op.kind == "matmul" and op.x.dtype.is_integer


def check_names(op: Op) -> None:
    tensors = (*op.inputs, op.output)
    taken = {"acc": "the matmul's sum", **dict.fromkeys(() if op.is_nest else FUNCTIONS, "a function")}
    taken |= {slot.name: f"part of the grid of {t.name}" for t in tensors for slot in t.grid_slots}
    if op.x.name in DTYPES:  # since `dtype: x` stands for the type of x
        taken[op.x.name] = "a dtype"
    if op.format:
        taken |= {f"{op.w.name}_{part.name}": f"an array of {op.format.name}" for part in op.format.parts}
    for tensor in tensors:
        if tensor.name in taken:
            raise Refusal(
                keys_of(op, tensor), f"the name {tensor.name} is taken by {taken[tensor.name]}. Choose another"
            )
        taken[tensor.name] = "an input"


def _check_dequantize(op: Op) -> None:
    if not op.w.format:
        raise Refusal(keys_of(op, op.w), "a dequantize reads a `format`. For codes on a grid, use `kind: elementwise`")
    _check_weights_layout(op)
    if op.extras:
        raise Refusal(keys_of(op, op.extras[0]), "a dequantize has one input. Remove this one")
    if op.fusion:
        raise Refusal(("fusion",), "a dequantize has no fusion. Remove it")
    if op.output.dtype not in FLOATS:
        raise Refusal(keys_of(op, op.output, "dtype"), f"a dequantize gives f32, f16 or bf16, not {op.output.dtype}")


def _check_weights_layout(op: Op) -> None:
    if op.w.transposed:
        raise Refusal(keys_of(op, op.w, "layout"), "a format's blocks run along the summed axis. Put that axis last")


def _check_operands(op: Op) -> None:
    x, w = op.x, op.w
    if w.format:
        _check_weights_layout(op)
        if x.dtype not in FLOATS:
            raise Refusal(keys_of(op, x, "dtype"), f"no kernel multiplies {x.dtype} by a format. {_PAIRS}")
    elif {x.dtype, w.dtype} <= {E4M3, E5M2}:
        for tensor in (x, w):
            if not tensor.grid:
                raise Refusal(keys_of(op, tensor), "an FP8 operand needs a scale. Add `grid: per_tensor`")
    elif not {x.dtype, w.dtype} <= {U8, I8}:
        raise Refusal(keys_of(op, w, "dtype"), f"no kernel multiplies {x.dtype} by {w.dtype}. {_PAIRS}")


def check_fusion(op: Op, functions: Mapping[str, int], most_calls: int, constants: tuple[str, ...] = ()) -> None:
    """`functions` has the number of arguments of each."""
    assert op.fusion is not None
    keys = ("fusion",)
    readable = ["acc" if op.is_gemm else op.x.name, *(tensor.name for tensor in op.extras), *constants]
    nodes = list(walk(op.fusion))
    for node in nodes:
        match node:
            case Lookup():
                raise Refusal(keys, f"{node}: a fusion has no indexing. Write {node.table} alone")
            case Name(name) if name not in readable:
                raise Refusal(keys, f"a fusion cannot read {name!r}. {suggest(name, readable)}")
            case Call(function) if function not in functions:
                raise Refusal(keys, f"unknown function {function!r}. {suggest(function, functions)}")
            case Call(function, arguments) if len(arguments) != (count := functions[function]):
                raise Refusal(keys, f"{function} takes {count} argument{'s' * (count > 1)}, not {len(arguments)}")
    if sum(isinstance(node, Call) for node in nodes) > most_calls:
        raise Refusal(keys, f"a fusion may call functions at most {most_calls} times")
    if Name(readable[0]) not in nodes:
        raise Refusal(keys, f"the fusion must read {readable[0]}")
    for tensor in op.extras:
        if Name(tensor.name) not in nodes and not tensor.indexes:
            example = f"fusion: {readable[0]} + {tensor.name}"
            raise Refusal(keys_of(op, tensor), f"nothing reads this input. Remove it, or use it, as in `{example}`")


def _check_grids(op: Op) -> None:
    for tensor in (*op.inputs, op.output):
        keys = keys_of(op, tensor, "grid")
        if tensor.grid and tensor.grid.accumulator and not _is_integer_matmul(op):
            raise Refusal(keys, "only a matmul of integers has an accumulator grid. Use a float dtype and no grid")
        if tensor.grid and tensor.grid.dynamic and not (tensor is op.output and op.kind == "elementwise"):
            raise Refusal(keys, "only the output of an elementwise op can be dynamic. Quantize in an op of its own")


def _check_output(op: Op) -> None:
    output, grid = op.output, op.output.grid
    if output.dtype == I32:
        if not (_is_integer_matmul(op) and is_plain_sum(op)) or (grid and not grid.accumulator):
            raise Refusal(
                keys_of(op, output, "dtype"),
                "an i32 output is the exact sum of an integer matmul: its fusion is `acc`, or `acc + bias` with "
                "a bias on the accumulator's grid, and it has no other grid. Use f32 for anything else",
            )
    elif output.dtype not in FLOATS and not grid:
        raise Refusal(keys_of(op, output), f"an output of {output.dtype} codes needs a grid. Add `grid: per_tensor`")
    if grid and grid.dynamic:
        if grid.axis != "M":
            raise Refusal(keys_of(op, output, "grid"), "a dynamic grid has a scale a row. Set `per` to the first axis")
        if not grid.low < 0 < grid.high:
            raise Refusal(keys_of(op, output, "grid"), "a dynamic grid is symmetric, so its codes need both signs")
