"""What `compute` quantizes activations to. kgen/reference/activations.py defines the arithmetic."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

ROW = 2**30  # the length of a block that stands for a whole row

ScaleType = Literal["f32", "e4m3", "ue8m0", "ue8m0_up"]


class CodeType(NamedTuple):
    """A float with `mantissa` stored bits, whose subnormals lie below 2^least_exponent."""

    mantissa: int
    least_exponent: int
    largest: float

    @property
    def step(self) -> float:
        """Every code is a whole number of these."""
        return float(2 ** (self.least_exponent - self.mantissa))

    @property
    def top_power(self) -> int:
        """The greatest power of two among the codes."""
        return 1 << int(self.largest).bit_length() - 1


CODE_TYPES = {
    "i8": CodeType(7, 7, 127),  # all its codes are subnormal, and so evenly spaced
    "e4m3": CodeType(3, -6, 448),
    "e5m2": CodeType(2, -14, 57344),
    "e3m2": CodeType(2, -2, 28),
    "e2m3": CodeType(3, 0, 7.5),
    "e2m1": CodeType(1, 0, 6),
}
LEAST_POWER = 2.0**-127  # of a ue8m0
LEAST_ROW_SCALE = 2.0**-116  # its product with any e4m3 scale, and with any `step` that fits bytes, is exact


@dataclass(frozen=True)
class Compute:
    """A value is code * scale, with one scale for each block.

    | scale    | from the block's largest size, `peak`                              |
    | f32      | peak / largest                                                     |
    | e4m3     | that, rounded to E4M3 and at most 448, in units of any row's scale |
    | ue8m0    | the power of two at or below peak / top_power, as in OCP's MX      |
    | ue8m0_up | the power of two at or above peak / largest, as in DeepGEMM        |

    With `row_scale`, a row also has the power of two at or above its own peak / (448 * largest).
    """

    codes: str = "i8"
    scale: ScaleType = "f32"
    row_scale: bool = False

    @property
    def code_type(self) -> CodeType:
        return CODE_TYPES[self.codes]

    @property
    def fits_bytes(self) -> bool:
        """Whether the codes are int8 numbers of steps, so that integer kernels multiply them exactly."""
        return self.code_type.largest / self.code_type.step <= CODE_TYPES["i8"].largest

    @property
    def words(self) -> tuple[str, ...]:
        """For a kernel's name."""
        return () if self == INT8 else (self.codes, self.scale, *["row"] * self.row_scale)

    def described(self, block: int) -> str:
        scales = "" if self == INT8 else f" with {self.scale} scales{', under one for the row,' * self.row_scale}"
        return f"{self.codes}{scales} " + ("for each row" if block == ROW else f"in blocks of {block}")


INT8 = Compute()

# The names that stand for all of it, with the length of a block.
NAMED = {
    "mxfp4": (Compute("e2m1", "ue8m0"), 32),
    "mxfp8": (Compute("e4m3", "ue8m0"), 32),
    "nvfp4": (Compute("e2m1", "e4m3", row_scale=True), 16),
}
