"""Renders a float32 program in TPC-C, for a tile of one to four float vectors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kgen.emitters.tpc.packing import WORDS
from kgen.emitters.tpc.schedule.kernel import TpcKernel, TpcOperand, parameter, parts_of
from kgen.errors import TargetError
from kgen.ir.program import Program, Step

# The card's own min and max treat NaN in a way that is not documented.
_RENDERINGS = {
    "add": "v_f32_add_b({0}, {1})",
    "sub": "v_f32_sub_b({0}, {1})",
    "mul": "v_f32_mul_b({0}, {1})",
    "div": "divide({0}, {1})",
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


def render(
    kernel: TpcKernel,
    program: Program,
    parts: int,
    sums: Sequence[str] = (),
    known: Mapping[str, str] | None = None,
    prefix: str = "v",
) -> TpcCode:
    """`sums` renders each vector of the sum, unless the kernel loads it.

    `known` renders tensors that it has computed.
    """
    renderer = _TpcRenderer(kernel, program, sums, known or {}, prefix)
    code = renderer.code
    # One vector is finished before the next is begun, so that few values are alive at once.
    code.results = [renderer.run(part) for part in range(parts)]
    code.stores = stores(kernel.outputs[0], code.results)
    return code


class _TpcRenderer:
    def __init__(
        self, kernel: TpcKernel, program: Program, sums: Sequence[str], known: Mapping[str, str], prefix: str
    ) -> None:
        self.kernel, self.steps, self.sums, self.known, self.prefix = kernel, program.steps, sums, known, prefix
        self.code = TpcCode()
        self.declared: set[str] = set()

    def declare(self, step: Step, kind: str, name: str, value: str) -> str:
        if name not in self.declared:
            self.declared.add(name)
            self.code.along(step.axes).append(f"const {kind} {name} = {value};")
        return name

    def name(self, index: int, part: int) -> str:
        return f"{self.prefix}{index}" + (f"_{part}" if "N" in self.steps[index].axes else "")

    def run(self, part: int) -> str:
        values: list[str] = []
        for index, step in enumerate(self.steps):
            if step.primitive == "constant":
                values.append(literal(float(step.detail or 0)))
            elif step.primitive == "sum" and self.sums:
                values.append(self.declare(step, "float64", self.name(index, part), self.sums[part]))
            elif not step.arguments:
                values.append(
                    self.load(index, "sums" if step.primitive == "sum" else parameter(str(step.detail)), part)
                )
            elif step.primitive not in _RENDERINGS:
                raise TargetError(f"kgen has no TPC-C for the operation {step.primitive!r}")
            else:
                arguments = [values[argument] for argument in step.arguments]
                if step.primitive == "div":
                    below = step.arguments[1]
                    name = f"{self.name(below, part)}_divisor"
                    arguments[1] = self.declare(self.steps[below], "Divisor", name, f"divisor({arguments[1]})")
                value = _RENDERINGS[step.primitive].format(*arguments)
                values.append(self.declare(step, "float64", self.name(index, part), value))
        return values[-1]

    def load(self, index: int, tensor: str, part: int) -> str:
        if tensor in self.known:
            return self.known[tensor]
        step, operand = self.steps[index], self.kernel.operand(tensor)
        if "N" not in step.axes:
            value = f"spread_{operand.dtype}({tensor}, {place(operand)})"
            return self.declare(step, "float64", self.name(index, part), value)
        count = parts_of(operand.dtype)
        first = part - part % count
        value = f"load_{operand.dtype}({tensor}, {place(operand, first)})"
        name = self.declare(step, f"float{WORDS * count}", self.name(index, first), value)
        return f"{name}.v{part - first + 1}" if count > 1 else name
