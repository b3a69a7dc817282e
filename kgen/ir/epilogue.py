"""Lowers an op's grids and fusion to the program that turns one sum into one output element."""

import math
from dataclasses import dataclass
from functools import lru_cache, reduce

from kgen.ir.axes import epilogue_form, matrix_form
from kgen.ir.functions import FUNCTIONS, SHIFT_FUNCTIONS
from kgen.ir.op import Op, Slot, Tensor
from kgen.ir.program import ROUNDER, Builder, Program, Step, Value
from kgen.ir.reductions import REDUCTIONS, Reducer, Stage
from kgen.ir.rounding import rescale, round_any, round_small
from kgen.spec.dtypes import BOOL, F32, I32, I64
from kgen.spec.expr import Binary, Call, Expr, Name, Number

ACC = Name("acc")
_PRIMITIVES = {"+": "add", "-": "sub", "*": "mul", "/": "div"}


@dataclass(frozen=True)
class Epilogue:
    """What a kernel does with each sum.

    The `sum` of an integer matmul is exact: sum((x - x_zero_point) * (w - w_zero_point)), plus `bias` if there is one.
    The program's result is stored by conversion to the output's type. For an integer type it is already a whole
    number in range. For a float type the conversion rounds half to even, and FP8 results are already in range.

    A dynamic output's scale for a row is max(abs(`peak`)) / grid.high, in float32. NaN takes no part in the maximum,
    infinity counts as the largest float, and a scale that comes to 0 becomes 1. `program` then loads that scale.

    A float result for i32 or i64 is a whole number or infinite, and its conversion saturates. An integer
    program's result is stored by its low bits. FP8 that does not saturate is converted as a cast is. A GEMM's
    steps have the `axes` of `epilogue_form`. In a reduce N is the reduced axis; in a map or a pool every load that has
    a layout is "MN", which `Program.along` narrows for a call.
    """

    program: Program | None  # None: the output is the sum itself, saturated to its type; in a map, the bits of x
    bias: Tensor | None = None  # an i32 input on the accumulator's grid that is added as an integer
    peak: Program | None = None
    stages: tuple[Stage, ...] = ()  # of a reduce or a pool, in order: each may read the results of those before it
    grid: tuple[Program, ...] = ()  # of a dynamic reduce: one value a row for each of `op.output_slots[1:]`


@lru_cache(maxsize=1024)
def epilogue(op: Op) -> Epilogue:
    """The epilogue of a primitive op other than a decode."""
    if (form := epilogue_form(op) if op.is_gemm else op.yaml_kind and matrix_form(op)) and form != op:
        return epilogue(form)
    fusion, bias = _join_bias(op, op.fusion)
    output = op.output
    if fusion == ACC and op.sum_type.is_integer and output.dtype in (I32, I64) and not output.grid_slots:
        return Epilogue(None, bias)
    if op.is_move and not op.yaml_kind and op.x.dtype == output.dtype and not (op.x.grid or output.grid):
        return Epilogue(None)
    lowering = _Lowering(op)
    value, finish = lowering.evaluate(fusion), lowering.builder.finish
    peak = finish(value) if op.is_dynamic and op.yaml_kind else None
    grid = lowering.fit_grid(value) if op.is_dynamic and not op.yaml_kind else ()
    program = finish(lowering.encode_exactly(value) if op.is_integer else lowering.encode(value))
    return Epilogue(program, bias, peak, tuple(lowering.reducer.stages), tuple(map(finish, grid)))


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
    def __init__(self, op: Op) -> None:
        self.op = op
        self.builder = Builder(op.is_integer)
        self.reducer = Reducer(self.builder, "MN" if op.kind == "pool" else "M")
        self.computed: dict[str, Value] = {}  # the slots of a dynamic grid

    def load(self, slot: Slot) -> Value:
        axes = "".join(slot.layout)
        if self.op.kind == "reduce" and not self.op.yaml_kind:
            axes = "".join(sorted({"N" if axis in self.op.over else "M" for axis in slot.layout}))
        elif not self.op.yaml_kind:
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
                tensor = next((tensor for tensor in self.op.inputs if tensor.name == name), None)
                return self.decode(tensor) if tensor else self.builder.value(math.inf)
            case Binary(operator, left, right):
                return self.builder.apply(_PRIMITIVES[operator], self.evaluate(left), self.evaluate(right))
            case Call(function, arguments) if function in REDUCTIONS:
                return REDUCTIONS[function][1](self.reducer, *map(self.evaluate, arguments))
            case Call(function, arguments):
                return (FUNCTIONS | SHIFT_FUNCTIONS)[function][1](*map(self.evaluate, arguments))
        raise AssertionError(f"{expr} has no place in a fusion")

    def fit_grid(self, value: Value) -> tuple[Value, ...]:
        """The scale and any zero point that cover the values. NaN takes no part, and a scale of 0 becomes 1."""
        output, grid = self.op.output, self.op.output.grid
        assert grid is not None
        value = value.if_nan(0, value)
        if grid.symmetric:
            scale = self.reducer.reduce("max", abs(value)).at_most(F32.high) / grid.high
        else:
            least = self.reducer.reduce("min", value).at_most(0).at_least(F32.low / 2)
            most = self.reducer.reduce("max", value).at_least(0).at_most(F32.high / 2)
            scale = (most - least) / (grid.high - grid.low)
        fitted = [self.builder.value(0).if_less(scale, scale, 1)]
        if not grid.symmetric:
            fitted.append(round_any((grid.low - least / fitted[0]).at_most(grid.high), "half_even"))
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
        """The output's code for a real value. NaN stays NaN in FP8, and becomes the code of zero in integers."""
        output = self.op.output
        grid = output.grid
        if output.dtype == BOOL:
            return FUNCTIONS["where"][1](value, 1, 0)
        if scale := (self.load(output.scale) if output.scale else self.accumulator_scale() if grid else None):
            value /= scale
        low, high = (grid.low, grid.high) if grid else (output.dtype.low, output.dtype.high)
        if grid and grid.snapped:
            assert scale is not None
            zero = self.load(output.zero_point) if output.zero_point else self.builder.value(0)
            if grid.zero_point_first:
                code = round_any((value + zero).at_least(low).at_most(high), grid.rounding)
            else:
                code = (round_any(value, grid.rounding) + zero).at_least(low).at_most(high)
            return (code - zero) * scale
        if not output.dtype.is_integer:
            return value.at_least(low).at_most(high) if output.dtype.is_fp8 and (not grid or grid.saturate) else value
        value = value.if_nan(0, value)
        rounding = grid.rounding if grid else "half_even"
        rounded = round_small if output.dtype.size < 4 else round_any
        if grid and output.zero_point:
            zero = self.load(output.zero_point)
            if not grid.zero_point_first:
                value = value.at_least(low - zero).at_most(high - zero)
                if rounding == "half_even" and rounded is round_small:
                    return value + ROUNDER + (zero - ROUNDER)
                return rounded(value, rounding) + zero
            value += zero
        return rounded(value.at_least(low).at_most(high), rounding)
