"""The constants that convert FP8 with integer instructions: for any kind, on any architecture."""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from kgen.spec.dtypes import DType


@dataclass(frozen=True)
class SmallFloat:
    shift: int  # from its fraction to that of a float32
    rebias: int  # float32's exponent bias, less its own
    highest: int  # the code of the largest finite value
    nan: int
    overflow: int  # the code that infinity becomes
    has_negative_zero: bool
    has_instructions: bool  # from sm_89 on

    @property
    def least_normal(self) -> int:
        """As the bits of a float32."""
        return self.rebias + 1 << 23

    @property
    def rounder(self) -> int:
        """The bits of the float32 whose last place is this type's smallest step."""
        return self.rebias + 1 + self.shift << 23


@cache
def small_float(dtype: DType) -> SmallFloat:
    facts = ml_dtypes.finfo(dtype.numpy)
    with np.errstate(all="ignore"):
        codes = np.array([dtype.high, np.nan, np.inf, -0.0], np.float32).astype(dtype.numpy).view(np.uint8).tolist()
    highest, nan, overflow, zero = codes
    return SmallFloat(23 - facts.nmant, 126 + facts.minexp, highest, nan, overflow, bool(zero), bool(zero))
