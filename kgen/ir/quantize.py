"""What a `quantize` step means: its expansion into other primitives. A target's shorter form gives the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from kgen.ir.program import ROUNDER, Program, Quantization, Step, Value, rewritten
from kgen.ir.rounding import round_any, round_small


@dataclass(frozen=True)
class Quantize:
    """A `quantize` step, taken apart. There is a zero point only if there is a scale."""

    to: Quantization
    value: Value
    scale: Value | None = None
    zero_point: Value | None = None

    @staticmethod
    def of(step: Step, arguments: Sequence[Value]) -> "Quantize | None":
        return Quantize(step.detail, *arguments) if isinstance(step.detail, Quantization) else None

    def step(self) -> Value:
        arguments = filter(None, (self.value, self.scale, self.zero_point))
        return self.value.builder.apply("quantize", *arguments, detail=self.to)

    def quotient(self) -> Value:
        return self.value / self.scale if self.scale else self.value

    def clamped(self, quotient: Value) -> Value:
        """The value to round. A zero point that comes after the rounding moves the limits instead."""
        low, high, zero = self.to.low, self.to.high, self.zero_point
        if zero and not self.to.zero_point_first:
            return quotient.at_least(low - zero).at_most(high - zero)
        return self.shifted(quotient).at_least(low).at_most(high)

    def shifted(self, quotient: Value) -> Value:
        return quotient + self.zero_point if self.zero_point and self.to.zero_point_first else quotient

    def rounded(self, value: Value) -> Value:
        is_short = self.to.dtype.size < 4
        rounded = round_small if is_short else round_any
        if not self.zero_point or self.to.zero_point_first:
            return rounded(value, self.to.rounding)
        if is_short and self.to.rounding == "half_even":
            return value + ROUNDER + (self.zero_point - ROUNDER)
        return rounded(value, self.to.rounding) + self.zero_point

    def codes(self, quotient: Value) -> Value:
        """NaN stays NaN in FP8, and becomes the code of zero in integers. The store rounds FP8."""
        if self.to.dtype.is_fp8:
            return self.clamped(quotient) if self.to.saturate else quotient
        return self.rounded(self.clamped(quotient.if_nan(0, quotient)))


def expand(step: Step, arguments: Sequence[Value]) -> Value | None:
    quantize = Quantize.of(step, arguments)
    return quantize.codes(quantize.quotient()) if quantize else None


@lru_cache(maxsize=1024)
def expanded(program: Program) -> Program:
    """With no `quantize` step."""
    return rewritten(program, expand) if any(step.primitive == "quantize" for step in program.steps) else program
