"""Quantizes the matrices that read one input, with the damping that does best on tokens that were held out.

A matrix W may also have a shortfall D [tokens, N] to make up for: what its outputs lack because earlier layers were
quantized. The least of |X (Q - W)' - D|^2, with damping, is then that of quantizing W + D' X H^-1 with the Hessian H.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from kgen.formats.definition import dequantize
from kgen.runtime.quantizer.hessian import DAMPING, Hessian
from kgen.runtime.quantizer.rows import quantize
from kgen.spec.format import Blocks, Format

DAMPINGS = tuple(DAMPING * 3.0**power for power in range(-2, 6))

_HELD_OUT_SHARE = 8  # one token in this many
_SAMPLED_ROWS = 64
_NOISE = 1.005  # of an error that is measured on so few rows. More damping wins a tie, since it suits other texts


def fitted_count(tokens: int) -> int:
    """The tokens after these are held out. They come last so as to be from another part of the text."""
    return tokens - tokens // _HELD_OUT_SHARE


def spread_rows(n: int, count: int = _SAMPLED_ROWS) -> np.ndarray:
    return np.arange(min(n, count)) * n // min(n, count)


class InputStatistics(NamedTuple):
    gram: np.ndarray  # [K, K]: X' X of the fitted tokens
    held_out: np.ndarray  # [tokens, K]

    @classmethod
    def of(cls, x: np.ndarray) -> "InputStatistics":
        fitted, held_out = np.split(x, [fitted_count(len(x))])
        return cls(fitted.T @ fitted, held_out)

    def hessian(self, damping: float) -> Hessian:
        """Of all the tokens."""
        return Hessian(self.gram + self.held_out.T @ self.held_out, damping)

    def error(self, errors: np.ndarray, shortfall: np.ndarray | float = 0) -> float:
        """The sum of squares that errors in some rows of weights leave in their held-out outputs."""
        return float(np.square(self.held_out @ errors.T - shortfall).sum(dtype=np.float64))


class Shortfall(NamedTuple):
    products: np.ndarray  # [N, K]: D' X of the fitted tokens
    held_out: np.ndarray  # [tokens, N]

    @classmethod
    def of(cls, weights: np.ndarray, x: np.ndarray, inputs: InputStatistics, wanted: np.ndarray) -> "Shortfall":
        """From the outputs [tokens, N] that are wanted for x."""
        floats, count = weights.astype(np.float32), fitted_count(len(x))
        return cls(wanted[:count].T @ x[:count] - floats @ inputs.gram, wanted[count:] - inputs.held_out @ floats.T)


class Goal(NamedTuple):
    fmt: Format
    weights: np.ndarray  # [N, K], of any float type
    shortfall: Shortfall | None = None


def best_damping(inputs: InputStatistics, goals: Sequence[Goal], start: float = DAMPING) -> float:
    """Walks up or down `DAMPINGS` from `start`, which is one of them, on some rows of the coarsest matrix."""
    fmt, weights, shortfall = min(reversed(goals), key=lambda goal: goal.fmt.bits_per_weight)
    sample = weights[rows := spread_rows(len(weights))].astype(np.float32)

    @cache
    def error(step: int) -> float:
        hessian = Hessian(inputs.gram, DAMPINGS[step])
        aim = sample + hessian.divided(shortfall.products[rows]) if shortfall else sample
        errors = dequantize(fmt, quantize(fmt, aim, hessian=hessian)) - sample
        return inputs.error(errors, shortfall.held_out[:, rows] if shortfall else 0)

    step = DAMPINGS.index(start)
    while inputs.held_out.any() and step + 1 < len(DAMPINGS) and error(step + 1) <= _NOISE * error(step):
        step += 1
    while inputs.held_out.any() and step and _NOISE * error(step - 1) < error(step):
        step -= 1
    return DAMPINGS[step]


def calibrated(inputs: InputStatistics, goals: Sequence[Goal], damping: float) -> Iterator[Blocks]:
    hessian = inputs.hessian(damping)
    for fmt, weights, shortfall in goals:
        if shortfall:
            weights = weights + hessian.divided(shortfall.products + shortfall.held_out.T @ inputs.held_out)
        yield quantize(fmt, weights, hessian=hessian)
