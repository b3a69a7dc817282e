"""Lowers an op's grids and fusion to the program that turns one sum into one output element."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial, reduce

from kgen.ir.axes import epilogue_form, matrix_form
from kgen.ir.functions import BIT_FUNCTIONS, FUNCTIONS
from kgen.ir.op import ACC, Op, Slot, Tensor
from kgen.ir.program import Builder, Program, Quantization, Step, Value
from kgen.ir.quantize import Quantize
from kgen.ir.reductions import REDUCTIONS, Reducer, RowStage, Stage
from kgen.ir.rounding import rescale, round_any
from kgen.spec.dtypes import BOOL, F32, I32, I64
from kgen.spec.expr import Binary, Call, Expr, Name, Number

_PRIMITIVES = {"+": "add", "-": "sub", "*": "mul", "/": "div"}


@dataclass(frozen=True)
class Epilogue:
    """What a kernel does with each sum.

    The `sum` of an integer matmul is exact: sum((x - x_zero_point) * (w - w_zero_point)), plus `bias` if there is one.
    The program's result is stored by conversion to the output's type. For an integer type it is already a whole
    number in range. For a float type the conversion rounds half to even, and FP8 results are already in range.

    A float result for i32 or i64 is a whole number or infinite, and its conversion saturates. An integer
    program's result is stored by its low bits. FP8 that does not saturate is converted as a cast is. A GEMM's
    steps have the `axes` of `epilogue_form`. In a reduce N is the reduced axis; in a map or a pool every load that has
    a layout is "MN".
    """

    program: Program | None  # None: the output is the sum itself, saturated to its type; in a map, the bits of x
    bias: Tensor | None = None  # an i32 input on the accumulator's grid that is added as an integer
    stages: tuple[Stage | RowStage, ...] = ()  # of a reduce or a pool: each may read the results of those before it
    grid: tuple[Program, ...] = ()  # of a dynamic reduce: one value a row for each of `op.output_slots[1:]`


@lru_cache(maxsize=1024)
def epilogue(op: Op, is_matrix: bool = False) -> Epilogue:
    """The epilogue of a primitive op other than a decode.

    With `is_matrix`, that of its `matrix_form`: each load varies along its slot's own axes, a copy has a program too,
    and the program loads a dynamic scale, which the kernel has computed from `grid`.
    """
    if (form := epilogue_form(op) if op.is_gemm else is_matrix and matrix_form(op)) and form != op:
        return epilogue(form, is_matrix)
    fusion, bias = _join_bias(op, op.fusion)
    output = op.output
    if fusion == ACC and op.sum_type.is_integer and output.dtype in (I32, I64) and not output.grid_slots:
        return Epilogue(None, bias)
    if op.is_move and not is_matrix and op.x.dtype == output.dtype and not (op.x.grid or output.grid or output.format):
        return Epilogue(None)
    lowering = _Lowering(op, is_matrix or op.is_gemm)
    value, finish = lowering.evaluate(fusion), lowering.builder.finish
    grid = lowering.fit_grid(value) if op.is_dynamic else ()
    program = finish(lowering.encode_exactly(value) if op.is_integer else lowering.encode(value))
    return Epilogue(program, bias, tuple(lowering.reducer.stages), tuple(map(finish, grid)))


def _join_bias(op: Op, fusion: Expr) -> tuple[Expr, Tensor | None]:
    """Takes out a per-channel accumulator bias that is added to `acc` wherever `acc` appears."""
    for tensor in op.extras:
        candidate = tensor.grid and tensor.grid.accumulator and tensor.layout == ("N",)
        if candidate and (rest := _without(fusion, Name(tensor.name))):
            return rest, tensor
    return fusion, None


def _terms(expr: Expr) -> list[tuple[str, Expr]]:
    """A chain of additions and subtractions, as (operator, term) in the order written."""
    if isinstance(expr, Binary) and expr.operator in "+-":
        return [*_terms(expr.left), (expr.operator, expr.right)]
    return [("+", expr)]


def _without(expr: Expr, bias: Name) -> Expr | None:
    """`expr` with `bias` dropped from beside each `acc`; None if some `acc` has no bias beside it."""
    terms = _terms(expr)
    if len(terms) > 1:
        joined = terms.count(("+", ACC)) == 1 and ("+", bias) in terms
        if joined:
            first, second = sorted((terms.index(("+", ACC)), terms.index(("+", bias))))
            terms[first] = ("+", ACC)
            del terms[second]
        parts = [ACC if joined and term == ("+", ACC) else _without(term[1], bias) for term in terms]
        total = parts[0]
        for (operator, _), part in zip(terms[1:], parts[1:], strict=True):
            total = total and part and Binary(operator, total, part)
        return total
    match expr:
        case Binary(operator, left, right):
            a, b = _without(left, bias), _without(right, bias)
            return a and b and Binary(operator, a, b)
        case Call(function, arguments):
            kept = tuple(part for argument in arguments if (part := _without(argument, bias)))
            return Call(function, kept) if len(kept) == len(arguments) else None
    return None if expr == ACC else expr


class _Lowering:
    def __init__(self, op: Op, is_matrix: bool) -> None:
        self.op, self.is_matrix = op, is_matrix
        self.builder = Builder(op.is_integer)
        self.reducer = Reducer(self.builder, "MN" if op.kind == "pool" else "M")
        self.computed: dict[str, Value] = {}  # the slots of a dynamic grid

    def load(self, slot: Slot) -> Value:
        axes = "".join(slot.layout)
        if self.op.kind == "reduce":
            axes = "".join(sorted({"N" if axis in self.op.over else "M" for axis in slot.layout}))
        elif not self.is_matrix:
            axes = "MN" if slot.layout else ""
        return self.computed.get(slot.name) or self.builder.step(Step("load", detail=slot.name, axes=axes))

    def accumulator_scale(self) -> Value | None:
        scales = [self.load(slot) for slot in (self.op.x.scale, self.op.w.scale) if slot]
        return reduce(Value.__mul__, scales) if scales else None

    def on_accumulator_grid(self, code: Value) -> Value:
        scale = self.accumulator_scale()
        return code * scale if scale else code

    def decode(self, tensor: Tensor) -> Value:
        value = self.load(tensor.slot)
        if tensor.grid and tensor.grid.accumulator:
            return self.on_accumulator_grid(value)
        if tensor.zero_point:
            value -= self.load(tensor.zero_point)
        return value * self.load(tensor.scale) if tensor.scale else value

    def evaluate(self, expr: Expr) -> Value:
        match expr:
            case Number(value):
                return self.builder.value(value)
            case Name("acc") if self.op.is_gemm:
                return self.on_accumulator_grid(self.builder.step(Step("sum", axes="MN")))
            case Name(name):
                readable = self.op.tensors if self.op.is_scatter else self.op.inputs
                tensor = next((tensor for tensor in readable if tensor.name == name), None)
                return self.decode(tensor) if tensor else self.builder.value(math.inf)
            case Binary(operator, left, right):
                return self.builder.apply(_PRIMITIVES[operator], self.evaluate(left), self.evaluate(right))
            case Call(function, arguments) if function in REDUCTIONS:
                return REDUCTIONS[function][1](self.reducer, *map(self.evaluate, arguments))
            case Call(function, arguments):
                return (FUNCTIONS | BIT_FUNCTIONS)[function][1](*map(self.evaluate, arguments))
        raise AssertionError(f"{expr} has no place in a fusion")

    def fit_grid(self, value: Value) -> tuple[Value, ...]:
        """The scale and any zero point that cover the values. NaN takes no part, and a scale of 0 becomes 1."""
        output, grid = self.op.output, self.op.output.grid
        assert grid is not None
        extreme = partial(self.reducer.reduce, skips_nan=True)
        if grid.symmetric:
            scale = extreme("max", abs(value)).at_most(F32.high) / grid.high
        else:
            least = extreme("min", value).at_most(0).at_least(F32.low / 2)
            most = extreme("max", value).at_least(0).at_most(F32.high / 2)
            scale = (most - least) / (grid.high - grid.low)
        fitted = [self.builder.value(0).if_less(scale, scale, 1)]
        if not grid.symmetric:
            fitted.append(round_any((grid.low - least / fitted[0]).at_most(grid.high), "half_even"))
        if not self.is_matrix:
            self.computed = {slot.name: part for slot, part in zip(output.grid_slots, fitted, strict=True)}
        return tuple(fitted)

    def encode_exactly(self, value: Value) -> Value:
        output, grid = self.op.output, self.op.output.grid
        if grid is None:
            return FUNCTIONS["where"][1](value, 1, 0) if output.dtype == BOOL else value
        if grid.fixed_point:
            multiplier, shift = map(self.load, output.fixed_point)
            value = rescale(value, multiplier, shift, grid.fixed_point)
        if output.zero_point:
            value += self.load(output.zero_point)
        return value.at_least(grid.low).at_most(grid.high)

    def encode(self, value: Value) -> Value:
        """What is stored for a real value."""
        output, grid = self.op.output, self.op.output.grid
        if self.op.encodes:
            return value
        if output.dtype == BOOL:
            return FUNCTIONS["where"][1](value, 1, 0)
        scale = self.load(output.scale) if output.scale else self.accumulator_scale() if grid else None
        zero = self.load(output.zero_point) if output.zero_point else None
        if grid and grid.snapped:
            assert scale is not None
            value, zero = value / scale, zero or self.builder.value(0)
            if grid.zero_point_first:
                code = round_any((value + zero).at_least(grid.low).at_most(grid.high), grid.rounding)
            else:
                code = (round_any(value, grid.rounding) + zero).at_least(grid.low).at_most(grid.high)
            return (code - zero) * scale
        if not (output.dtype.is_integer or output.dtype.is_fp8):
            return value
        to = Quantization(output.dtype, output.dtype.low, output.dtype.high)
        if grid:
            to = Quantization(output.dtype, grid.low, grid.high, grid.rounding, grid.zero_point_first, grid.saturate)
        return Quantize(to, value, scale, zero).step()
