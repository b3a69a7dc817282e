"""Straight-line float32 programs: the form in which fusions and grids reach the reference and every emitter.

Each step is one IEEE float32 operation, rounded to nearest and never fused with another. So every target gives the
same bits, and an emitter needs only one spelling for each primitive:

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
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# Adding this to a float under 2^22 in size leaves no fraction bits, which rounds it half to even.
ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class Step:
    primitive: str
    arguments: tuple[int, ...] = ()  # earlier steps, by index
    detail: float | str | None = None
    axes: str = ""  # what the value varies along: "", "M", "N" or "MN". An emitter may hoist it accordingly


@dataclass(frozen=True)
class Program:
    """The last step is the result."""

    steps: tuple[Step, ...]

    @property
    def loads(self) -> tuple[str, ...]:
        return tuple(str(step.detail) for step in self.steps if step.primitive == "load")


class Builder:
    """Collects steps, sharing equal ones."""

    def __init__(self) -> None:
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
        with np.errstate(over="ignore"):
            return self.step(Step("constant", detail=float(np.float32(operand)) + 0.0))

    def apply(self, primitive: str, *operands: Value | float) -> Value:
        values = [self.value(operand) for operand in operands]
        axes = "".join(sorted({axis for value in values for axis in value.step.axes}))
        return self.step(Step(primitive, tuple(value.index for value in values), axes=axes))

    def finish(self, result: Value) -> Program:
        """The steps that `result` depends on."""
        live = {result.index}
        for index in range(result.index, -1, -1):
            if index in live:
                live.update(self._steps[index].arguments)
        place = {index: position for position, index in enumerate(sorted(live))}
        kept = (self._steps[index] for index in place)
        return Program(tuple(Step(s.primitive, tuple(place[a] for a in s.arguments), s.detail, s.axes) for s in kept))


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
        return self.builder.apply("if_nan", self, then, otherwise)
