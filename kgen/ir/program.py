"""Straight-line float32 programs: the form in which fusions and grids reach the reference and every emitter.

Each step is one IEEE float32 operation, rounded to nearest and never fused with another. So every target gives the
same bits, and an emitter needs only one rendering for each primitive:

| primitive          | result                                                                       |
| constant           | `detail`                                                                     |
| load               | the element of the slot named `detail`, converted to float32                 |
| sum                | the matmul's sum, converted to float32                                       |
| add sub mul div    | as IEEE 754                                                                  |
| min(a, b)          | a < b ? a : b. `a` is never NaN where it matters, so a NaN in `b` comes through |
| max(a, b)          | a > b ? a : b, likewise                                                      |
| abs(a)             | `a` with its sign bit cleared                                                |
| if_less(a, b, p, q) | a < b ? p : q                                                               |
| if_nan(a, p, q)    | a is NaN ? p : q                                                             |
| exponent(a)        | the float whose bits are those of `a` shifted left by 23                     |
| sqrt(a)            | as IEEE 754                                                                  |
| quantize(a, scale, zero_point) | the code of `a`; `detail` is a Quantization. quantize.py defines it  |

A reduce or a pool has three more sources:

| reduced            | the result of the stage whose number is `detail`                             |
| count              | how many elements a mean divides by, converted to float32                    |
| position           | the element's place among those that are reduced, converted to float32       |

In an integer program every value is a wrapping int64, and `detail` of a constant is an int. There is no if_nan,
exponent or sqrt. `div` rounds toward zero, with a / 0 = 0 and a / -1 = 0 - a. These primitives are added:

| shift_left(a, b), shift_right(a, b) | by b & 63 bits; the sign is copied in from the left         |
| bit_and, bit_or, bit_xor            | on two's complement                                         |
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgen.ir.op import Rounding
from kgen.spec.dtypes import DType

# Adding this to a float under 2^22 in size leaves no fraction bits, which rounds it half to even.
ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class Quantization:
    """The codes that a `quantize` step makes. The step may lack its zero point, or that and its scale."""

    dtype: DType
    low: float
    high: float
    rounding: Rounding = "half_even"
    zero_point_first: bool = False
    saturate: bool = True

    @property
    def fills_a_byte(self) -> bool:
        """Whether these are the codes that a processor's saturating conversion to a byte gives."""
        is_whole_range = (self.low, self.high) == (self.dtype.low, self.dtype.high)
        return self.dtype.is_integer and self.dtype.size == 1 and is_whole_range and self.rounding == "half_even"


@dataclass(frozen=True)
class Step:
    primitive: str
    arguments: tuple[int, ...] = ()  # earlier steps, by index
    detail: float | str | Quantization | None = None
    axes: str = ""  # what the value varies along: "", "M", "N" or "MN". An emitter may hoist it accordingly


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # by index. An op's own programs have one
    is_integer: bool = False

    @property
    def loads(self) -> tuple[str, ...]:
        return tuple(str(step.detail) for step in self.steps if step.primitive == "load")


class Builder:
    """Collects steps, sharing equal ones."""

    def __init__(self, is_integer: bool = False) -> None:
        self.is_integer = is_integer
        self._steps: list[Step] = []
        self._known: dict[Step, int] = {}

    def step(self, step: Step) -> Value:
        if step not in self._known:
            self._known[step] = len(self._steps)
            self._steps.append(step)
        return Value(self, self._known[step], step)

    def value(self, operand: Value | float) -> Value:
        if isinstance(operand, Value):
            return operand
        if self.is_integer:
            return self.step(Step("constant", detail=int(operand)))
        with np.errstate(over="ignore"):
            return self.step(Step("constant", detail=float(np.float32(operand)) + 0.0))

    def apply(self, primitive: str, *operands: Value | float, detail: str | Quantization | None = None) -> Value:
        values = [self.value(operand) for operand in operands]
        axes = "".join(sorted({axis for value in values for axis in value.step.axes}))
        return self.step(Step(primitive, tuple(value.index for value in values), detail, axes))

    def at(self, index: int) -> Value:
        return Value(self, index, self._steps[index])

    def arguments(self, value: Value) -> list[Value]:
        return list(map(self.at, value.step.arguments))

    def add(self, program: Program, rule: Rule | None = None) -> list[Value]:
        """Copies a program in, and returns its results."""
        values: list[Value] = []
        for step in program.steps:
            arguments = [values[argument] for argument in step.arguments]
            moved = replace(step, arguments=tuple(argument.index for argument in arguments))
            values.append((rule and rule(moved, arguments)) or self.step(moved))
        return [values[result] for result in program.results]

    def needed(self, *results: Value, given: Container[int] = ()) -> list[Value]:
        """These and the values that they depend on, in order. What only the `given` ones need is left out."""
        live = {result.index for result in results}
        for index in range(max(live), -1, -1):
            if index in live and index not in given:
                live.update(self._steps[index].arguments)
        return list(map(self.at, sorted(live)))

    def finish(self, *results: Value) -> Program:
        needed = self.needed(*results)
        place = {value.index: position for position, value in enumerate(needed)}
        steps = (replace(value.step, arguments=tuple(place[a] for a in value.step.arguments)) for value in needed)
        return Program(tuple(steps), tuple(place[result.index] for result in results), self.is_integer)


def rewritten(program: Program, rule: Rule) -> Program:
    builder = Builder(program.is_integer)
    return builder.finish(*builder.add(program, rule))


@dataclass(frozen=True)
class Value:
    """A step, with Python's operators for making further ones."""

    builder: Builder
    index: int
    step: Step

    def __add__(self, other: Value | float) -> Value:
        return self.builder.apply("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return self.builder.apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.builder.apply("mul", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.builder.apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.apply("div", other, self)

    def __abs__(self) -> Value:
        return self.builder.apply("abs", self)

    def at_least(self, bound: Value | float) -> Value:
        return self.builder.apply("max", bound, self)

    def at_most(self, bound: Value | float) -> Value:
        return self.builder.apply("min", bound, self)

    def if_less(self, bound: Value | float, then: Value | float, otherwise: Value | float) -> Value:
        return self.builder.apply("if_less", self, bound, then, otherwise)

    def if_nan(self, then: Value | float, otherwise: Value | float) -> Value:
        if self.builder.is_integer:
            return self.builder.value(otherwise)
        return self.builder.apply("if_nan", self, then, otherwise)


# Given a step and its arguments, the value that takes its place, or None to keep it.
Rule = Callable[[Step, Sequence[Value]], Value | None]
