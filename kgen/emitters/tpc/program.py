"""Renders a float32 program in TPC-C, for a tile of one to four float vectors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kgen.emitters.tpc.packing import WORDS
from kgen.emitters.tpc.schedule.kernel import TpcKernel, TpcOperand, parameter, parts_of
from kgen.ir.printer import Dialect, render_program
from kgen.ir.program import Program, Step, Value, rewritten
from kgen.ir.quantize import expanded

# The card's own min and max treat NaN in a way that is not documented.
_RENDERINGS = {
    "add": "v_f32_add_b({0}, {1})",
    "sub": "v_f32_sub_b({0}, {1})",
    "mul": "v_f32_mul_b({0}, {1})",
    "divisor": "divisor({0})",
    "divide": "divide({0}, {1})",
    "min": "v_f32_sel_less_f32_b({0}, {1}, {0}, {1})",
    "max": "v_f32_sel_less_f32_b({1}, {0}, {0}, {1})",
    "abs": "as_float64(magnitude({0}))",
    "if_less": "v_f32_sel_less_f32_b({0}, {1}, {2}, {3})",
    "if_nan": "if_nan({0}, {1}, {2})",
    "exponent": "exponent({0})",
    "sqrt": "square_root({0})",
}


@dataclass
class TpcCode:
    """Statements by what they vary along. They read `column`, `row` and `batch`."""

    fixed: list[str] = field(default_factory=list)
    by_column: list[str] = field(default_factory=list)
    by_row: list[str] = field(default_factory=list)
    each: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)  # one for each vector of the tile
    stores: list[str] = field(default_factory=list)

    def along(self, axes: str) -> list[str]:
        return {"": self.fixed, "N": self.by_column, "M": self.by_row, "MN": self.each}[axes]


def literal(value: float) -> str:
    if math.isfinite(value):
        return f"{np.float32(value)!s}f"
    return f"as_float({int(np.float32(value).view(np.uint32)):#x}u)"


def place(operand: TpcOperand, part: int = 0) -> str:
    across, down = (axis.extent != "1" for axis in operand.axes)
    column = "0" if not across else f"column + {part * WORDS}" if part else "column"
    return f"place({column}, {'row' if down else '0'}, batch)"


def stores(y: TpcOperand, results: Sequence[str]) -> list[str]:
    count = parts_of(y.dtype)
    runs = {part: ", ".join(results[part : part + count]) for part in range(0, len(results), count)}
    return [f"store_{y.dtype}({y.name}, {place(y, part)}, {values});" for part, values in runs.items()]


_DIALECT = Dialect(_RENDERINGS, {}, literal)


def render(
    kernel: TpcKernel,
    program: Program,
    parts: int,
    sums: Sequence[str] = (),
    known: Mapping[str, str] | None = None,
    prefix: str = "v",
) -> TpcCode:
    """`sums` has each vector of the sum, unless the kernel loads it. `known` has the tensors that it has computed."""
    scope = _TileScope(kernel, sums, known or {}, prefix)
    program, code = rewritten(expanded(program), _with_divisor), scope.code
    # One vector is finished before the next is begun, so that few values are alive at once.
    for scope.part in range(parts):
        code.results += render_program(program, _DIALECT, scope)
    code.stores = stores(kernel.outputs[0], code.results)
    return code


def _with_divisor(step: Step, arguments: Sequence[Value]) -> Value | None:
    """The work on a divisor is a step of its own, so that it moves out of loops."""
    if step.primitive != "div":
        return None
    apply = arguments[0].builder.apply
    return apply("divide", arguments[0], apply("divisor", arguments[1]))


class _TileScope:
    """Takes a program once for each `part` of a tile. What does not vary along N is declared only the first time."""

    def __init__(self, kernel: TpcKernel, sums: Sequence[str], known: Mapping[str, str], prefix: str) -> None:
        self.kernel, self.sums, self.known, self.prefix = kernel, sums, known, prefix
        self.code, self.part = TpcCode(), 0
        self.declared: set[str] = set()

    def add(self, step: Step, kind: str, name: str, value: str) -> str:
        if name not in self.declared:
            self.declared.add(name)
            self.code.along(step.axes).append(f"const {kind} {name} = {value};")
        return name

    def declare(self, index: int, step: Step, expression: str) -> str:
        name = f"{self.prefix}{index}" + f"_{self.part}" * ("N" in step.axes)
        return self.add(step, "Divisor" if step.primitive == "divisor" else "float64", name, expression)

    def source(self, step: Step, arguments: Sequence[str]) -> str:
        if step.primitive == "sum" and self.sums:
            return self.sums[self.part]
        tensor = (
            parameter(str(step.detail)) if step.primitive == "load" else {"sum": "sums"}.get(step.primitive, "largest")
        )
        if tensor in self.known:
            return self.known[tensor]
        operand = self.kernel.operand(tensor)
        if "N" not in step.axes:
            return f"spread_{operand.dtype}({tensor}, {place(operand)})"
        count = parts_of(operand.dtype)
        first = self.part - self.part % count
        value = f"load_{operand.dtype}({tensor}, {place(operand, first)})"
        if count == 1:
            return value
        name = self.add(step, f"float{WORDS * count}", f"{self.prefix}_{tensor}_{first}", value)
        return f"{name}.v{self.part - first + 1}"
