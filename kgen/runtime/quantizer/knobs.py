"""The numbers that a factor can be set to."""

import ml_dtypes
import numpy as np

from kgen.formats.definition import nearest_patterns
from kgen.formats.form import Factor
from kgen.formats.inverse import reachable
from kgen.formats.normal import factor_values
from kgen.formats.recipe import Step
from kgen.spec.format_bits import FLOAT_DTYPES, numbers_of, unsigned

_UE4M3_PATTERNS = 0x7F  # the rest are NaN or negative to other readers


class Knob:
    """Values are float64 arrays: [rows, K / span], or [1, 1] for a factor of the whole tensor."""

    def __init__(self, factor: Factor, step: Step, per_tensor: bool) -> None:
        self.factor, self.step, self.per_tensor = factor, step, per_tensor
        self.is_fine = factor.bits > 8 and factor.float_type is not None  # too many values to list
        # What the factors above this one should aim to leave it: a float with a wide range does best near 1.
        self.low, self.high = -1.0, 1.0
        if self.is_fine:
            self.largest = float(self.nearest(np.array([np.inf]))[0])
            return
        stored = reachable(step).astype(unsigned(factor.bits))
        stored = stored[stored < _UE4M3_PATTERNS] if factor.float_type == "ue4m3" else stored
        values = factor_values(factor, stored).astype(float)
        self.ladder, first = np.unique(values[np.isfinite(values)], return_index=True)
        self.patterns = stored[np.isfinite(values)][first]
        self.largest = float(np.abs(self.ladder).max())
        self.is_even = bool((np.diff(self.ladder) == 1).all())
        self.low, self.high = (0.0, 1.0) if factor.float_type == "ue8m0" else (self.ladder[0], self.ladder[-1])

    def nearest(self, values: np.ndarray) -> np.ndarray:
        if self.is_fine:
            return self._numbers(self.stored(values))
        return np.rint(values).clip(self.low, self.high) if self.is_even else self.ladder[self._rungs(values)]

    def moved(self, values: np.ndarray, steps: int | np.ndarray) -> np.ndarray:
        """The values `steps` places above these."""
        if self.is_fine:
            sign = np.where(values == 0, np.sign(steps), np.sign(values))
            upward = (steps * sign).astype(np.int64) * (-1 if self.factor.divides else 1)
            magnitudes = self._numbers((self.stored(np.abs(values)) + upward).clip(min=0))
            return self.nearest(sign * np.nan_to_num(magnitudes, nan=np.inf))
        if self.is_even:
            return (values + steps).clip(self.low, self.high)
        return self.ladder.take(self._rungs(values) + steps, mode="clip")

    def stored(self, values: np.ndarray) -> np.ndarray:
        if self.factor.divides:  # by a normal number, whose reciprocal is one too
            least = float(ml_dtypes.finfo(FLOAT_DTYPES[str(self.factor.float_type)]).smallest_normal)
            values = np.copysign(1 / np.abs(values).clip(2.0**-126, 1 / least), values)
        if self.is_fine:
            return nearest_patterns(str(self.factor.float_type), values)
        return self.patterns[self._rungs(values)]

    def _numbers(self, stored: np.ndarray) -> np.ndarray:
        numbers = numbers_of(str(self.factor.float_type), stored)
        return 1 / numbers if self.factor.divides else numbers

    def _rungs(self, values: np.ndarray) -> np.ndarray:
        if self.is_even:
            return (self.nearest(values) - self.low).astype(np.intp)
        return np.searchsorted((self.ladder[1:] + self.ladder[:-1]) / 2, values)
