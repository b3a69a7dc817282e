"""The functions that the fusion of a reduce or a pool may call, besides those of any fusion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

from kgen.ir.program import Builder, Program, Step, Value
from kgen.ir.transcendental import exp, log1p

Combine = Literal["sum", "max", "min"]

# `kgen.ir.rows` says what these mean.
ROTATIONS = ("rope", "rope_interleaved")
SELECTIONS = ("top_k", "arg_top_k", "bottom_k", "arg_bottom_k")
ROW_FUNCTIONS = ("hadamard", *ROTATIONS, *SELECTIONS)

PARTIAL_SUMS = 128


@dataclass(frozen=True)
class Stage:
    """One pass over the reduced elements, which combines the program's value for each.

    A maximum or minimum is NaN if any value is, unless it `skips_nan`, so its order is free; of no values it is the
    far infinity, or the far end of int64. A float sum starts from 0 and has one order. In a pool it takes the taps in
    row-major order. In a reduce, element j is added to partial sum j % PARTIAL_SUMS, in rising j; then the upper half
    of the partial sums is added to the lower half, until one is left.
    """

    combine: Combine
    program: Program
    skips_nan: bool = False


@dataclass(frozen=True)
class RowStage:
    """A function of the whole row of the program's values, with a result for each column.

    "hadamard" gives the sums and differences alone: of the columns that are 1 apart, then 2, and so on up to half a
    block. "encode" writes the output, as the op's `encodes` says.
    """

    function: str
    program: Program
    block: int = 0  # of "hadamard"; 0 is the whole row
    tables: tuple[str, ...] = ()  # the slots of the cosines and the sines


def levels_of(stages: Sequence[Stage | RowStage]) -> list[int]:
    """For each stage, the first pass over a row that has all the results that it needs."""
    levels: list[int] = []
    for stage in stages:
        earlier = (step.detail for step in stage.program.steps if step.primitive == "reduced")
        levels.append(max((levels[cast(int, number)] + 1 for number in earlier), default=0))
    return levels


class Reducer:
    """Collects the stages of one op, sharing equal ones. `axes` is what their results vary along."""

    def __init__(self, builder: Builder, axes: str) -> None:
        self.builder, self.axes = builder, axes
        self.stages: list[Stage | RowStage] = []

    def reduce(self, combine: Combine, value: Value, skips_nan: bool = False) -> Value:
        return self._result(Stage(combine, self.builder.finish(value), skips_nan), self.axes)

    def _result(self, stage: Stage | RowStage, axes: str) -> Value:
        if stage not in self.stages:
            self.stages.append(stage)
        return self.builder.step(Step("reduced", detail=self.stages.index(stage), axes=axes))

    def of_row(self, value: Value, *tables: Value, function: str, block: int = 0) -> Value:
        slots = tuple(str(table.step.detail) for table in tables)
        return self._result(RowStage(function, self.builder.finish(value), block, slots), "MN")

    def hadamard(self, value: Value, block: Value | None = None) -> Value:
        length = block or self.builder.step(Step("count", axes="M"))
        sums = self.of_row(value, function="hadamard", block=int(cast(float, block.step.detail)) if block else 0)
        return sums * (1 / self.builder.apply("sqrt", length))

    def mean(self, value: Value) -> Value:
        return self.reduce("sum", value) / self.builder.step(Step("count", axes="M"))

    def first_place(self, combine: Combine, value: Value) -> Value:
        """Of the extreme, or of the first NaN."""
        best, never = self.reduce(combine, value), 2**31
        position = self.builder.step(Step("position", axes="N"))
        found = value.if_less(best, never, position) if combine == "max" else best.if_less(value, never, position)
        return self.reduce("min", best.if_nan(value.if_nan(position, never), found))

    def normalized(self, value: Value, epsilon: Value) -> Value:
        return value * (1 / self.builder.apply("sqrt", self.mean(value * value) + epsilon))

    def softmax(self, value: Value) -> Value:
        power = exp(value - self.reduce("max", value), is_negative=True)
        return power * (1 / self.reduce("sum", power))

    def log_softmax(self, value: Value) -> Value:
        shifted = value - self.reduce("max", value)
        power = exp(shifted)
        # The maximum's own 1 stays out of the sum, where it would round a tiny rest away.
        ties = self.reduce("sum", shifted.if_less(0, 0, power))
        return shifted - log1p(self.reduce("sum", shifted.if_less(0, power, 0)) + (ties - 1))


# name: (number of arguments, definition)
REDUCTIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "sum": (1, lambda reducer, x: reducer.reduce("sum", x)),
    "amax": (1, lambda reducer, x: reducer.reduce("max", x)),
    "amin": (1, lambda reducer, x: reducer.reduce("min", x)),
    "mean": (1, Reducer.mean),
    "argmax": (1, lambda reducer, x: reducer.first_place("max", x)),
    "argmin": (1, lambda reducer, x: reducer.first_place("min", x)),
    "softmax": (1, Reducer.softmax),
    "log_softmax": (1, Reducer.log_softmax),
    "rms_norm": (2, Reducer.normalized),
    "layer_norm": (2, lambda reducer, x, epsilon: reducer.normalized(x - reducer.mean(x), epsilon)),
    "hadamard": (2, Reducer.hadamard),
    **{name: (3 if name in ROTATIONS else 1, partial(Reducer.of_row, function=name)) for name in ROW_FUNCTIONS[1:]},
}
POOLINGS = ("sum", "amax", "amin", "mean")
INTEGER_REDUCTIONS = (*POOLINGS, "argmax", "argmin")
