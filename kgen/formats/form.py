"""The normal form of a weight format, which is all that a kernel knows of it: w = scale * levels[code] + offset."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

WHOLE_ROW = 0  # the span of a factor that has one entry a row (a per-tensor factor is repeated for each row)


@dataclass(frozen=True)
class Factor:
    """A number that `span` consecutive weights share, stored as an unsigned integer of `bits` bits.

    Its value is, by whichever is set: the float of type `float_type` with those bits; `table[stored]`;
    or else the integer `stored + low`.
    """

    name: str  # an identifier that kgen made or checked
    span: int  # divides the block, or WHOLE_ROW
    bits: int
    float_type: Literal["f32", "f16", "bf16", "e4m3", "e5m2", "ue4m3", "ue8m0"] | None = None
    table: tuple[float, ...] | None = None  # exact in float32; at most 256 entries
    low: int = 0
    divides: bool = False  # the factor is 1 over its float. Only for f32, f16 and bf16 of a WHOLE_ROW

    @property
    def is_integer(self) -> bool:
        return self.float_type is None and self.table is None

    @property
    def largest(self) -> int:
        """The greatest size of an integer factor."""
        return max(abs(self.low), abs(self.low + (1 << self.bits) - 1))


@dataclass(frozen=True)
class Term:
    """constant * the product of the factors, which are listed from the widest span to the narrowest."""

    constant: float
    factors: tuple[Factor, ...]

    @property
    def constant_for_halves(self) -> float:
        """For kernels, which read half of each ue8m0, since the largest is no float."""
        return float(self.constant * 2 ** sum(factor.float_type == "ue8m0" for factor in self.factors))

    def over(self, divisor: "Term") -> "Term | None":
        """The quotient, if this has all of the divisor's factors."""
        rest = list(self.factors)
        for factor in divisor.factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        return Term(self.constant / divisor.constant, tuple(rest))


@dataclass(frozen=True)
class Codebook:
    """A table of which `index` picks a row, with a number for each weight in the index's span."""

    index: Factor
    rows: bytes = field(repr=False)


@dataclass(frozen=True)
class Codebooks:
    """A weight's numbers from each of the books take different bits. Together they are its code, or index `joined`."""

    books: tuple[Codebook, ...]
    joined: tuple[int, ...]


@dataclass(frozen=True)
class NormalForm:
    weights: int  # in a block; K is a multiple of it
    bits: int  # of a code, 1 to 8
    levels: tuple[float, ...]  # 2^bits of them, exact in float32
    # affine: levels[code] == code + levels[0], whole numbers. int8_table: whole numbers in [-128, 127].
    # A common step or power of two is moved into `scale.constant` wherever that gives an earlier kind.
    kind: Literal["affine", "int8_table", "float_table"]
    scale: Term
    offsets: tuple[Term, ...]  # summed
    # The codes that occur, in order, if the format stores them as digits whose base is not a power of two.
    # A target may use that to keep them in fewer than `bits` bits.
    digit_codes: tuple[int, ...] = ()
    # Where the codes come from, if that is codebooks of vectors. A target may keep their indices in place of the codes.
    codebooks: Codebooks | None = None

    @property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(dict.fromkeys(factor for term in (self.scale, *self.offsets) for factor in term.factors))

    @property
    def group(self) -> int:
        """How many consecutive weights share one scale and offset; WHOLE_ROW if a whole row does."""
        return math.gcd(*(factor.span for factor in self.factors))

    @property
    def zero(self) -> Factor | None:
        """The integer factor z for which w = scale * (level - z), if the offset has that shape."""
        if len(self.offsets) != 1 or self.offsets[0].constant != -self.scale.constant:
            return None
        rest = quotient.factors if (quotient := self.offsets[0].over(self.scale)) else ()
        return rest[0] if len(rest) == 1 and rest[0].is_integer else None


@dataclass(frozen=True)
class Unpacked:
    """Some rows of weights in normal form."""

    codes: np.ndarray  # uint8 [rows, K]
    factors: dict[str, np.ndarray]  # stored bits by factor name: unsigned [rows, K / span], or [rows, 1]
