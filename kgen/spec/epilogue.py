"""Lowers an op's grids and fusion to the program that turns one sum into one output element."""

from dataclasses import dataclass
from functools import lru_cache, reduce

from kgen.spec.dtypes import I32
from kgen.spec.expr import Binary, Call, Expr, Name, Number
from kgen.spec.functions import FUNCTIONS
from kgen.spec.op import Op, Rounding, Slot, Tensor
from kgen.spec.program import ROUNDER, Builder, Program, Step, Value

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
    """

    program: Program | None  # None: the output is the sum itself, saturated to i32
    bias: Tensor | None = None  # an i32 input on the accumulator's grid that is added as an integer
    peak: Program | None = None


@lru_cache(maxsize=1024)
def epilogue(op: Op) -> Epilogue:
    """The epilogue of a matmul or elementwise op."""
    assert op.fusion is not None
    fusion, bias = _join_bias(op, op.fusion)
    if op.output.dtype == I32:
        assert fusion == ACC, "an i32 output is the sum itself"
        return Epilogue(None, bias)
    lowering = _Lowering(op)
    value = lowering.evaluate(fusion)
    peak = lowering.builder.finish(value) if op.is_dynamic else None
    return Epilogue(lowering.builder.finish(lowering.encode(value)), bias, peak)


def is_plain_sum(op: Op) -> bool:
    """Whether the fusion is `acc`, with at most an integer bias."""
    return op.fusion is not None and _join_bias(op, op.fusion)[0] == ACC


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
        self.builder = Builder()

    def load(self, slot: Slot) -> Value:
        return self.builder.step(Step("load", detail=slot.name, axes="".join(slot.layout)))

    def on_accumulator_grid(self, code: Value) -> Value:
        scales = [self.load(slot) for slot in (self.op.x.scale, self.op.w.scale) if slot]
        return code * reduce(Value.__mul__, scales) if scales else code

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
            case Name("acc") if self.op.kind == "matmul":
                return self.on_accumulator_grid(self.builder.step(Step("sum", axes="MN")))
            case Name(name):
                return self.decode(next(tensor for tensor in self.op.inputs if tensor.name == name))
            case Binary(operator, left, right):
                return self.builder.apply(_PRIMITIVES[operator], self.evaluate(left), self.evaluate(right))
            case Call(function, arguments):
                return FUNCTIONS[function][1](*map(self.evaluate, arguments))
        raise AssertionError(f"{expr} has no place in a fusion")

    def encode(self, value: Value) -> Value:
        """The output's code for a real value. NaN stays NaN in FP8, and becomes the code of zero in integers."""
        output = self.op.output
        grid = output.grid
        if output.scale:
            value /= self.load(output.scale)
        low, high = (grid.low, grid.high) if grid else (output.dtype.low, output.dtype.high)
        if not output.dtype.is_integer:
            return value.at_least(low).at_most(high) if output.dtype.is_fp8 else value
        value = value.if_nan(0, value)
        rounding = grid.rounding if grid else "half_even"
        if grid and output.zero_point:
            zero = self.load(output.zero_point)
            if not grid.zero_point_first:
                value = value.at_least(low - zero).at_most(high - zero)
                if rounding == "half_even":
                    return value + ROUNDER + (zero - ROUNDER)
                return _round(value, rounding) + zero
            value += zero
        return _round(value.at_least(low).at_most(high), rounding)


def _round(value: Value, rounding: Rounding) -> Value:
    nearest = value + ROUNDER - ROUNDER
    floor = value.if_less(nearest, nearest - 1, nearest)
    ceil = nearest.if_less(value, nearest + 1, nearest)
    away, toward_zero = value.if_less(0, floor, ceil), value.if_less(0, ceil, floor)
    miss = abs(value - nearest)
    return {
        "half_even": nearest,
        "half_away": miss.if_less(0.5, nearest, away),
        "half_toward_zero": miss.if_less(0.5, nearest, toward_zero),
        "floor": floor,
        "ceil": ceil,
        "away": away,
        "toward_zero": toward_zero,
    }[rounding]
