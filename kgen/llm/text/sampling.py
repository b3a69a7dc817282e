"""Chooses the next token from logits."""

import math

import numpy as np

from kgen.errors import ModelError
from kgen.spec.document import brief

_NUMBERS = (int, float, np.integer, np.floating)


class Sampler:
    """A temperature of 0 takes the likeliest token. `top_p` keeps the fewest tokens that have that much probability."""

    def __init__(self, temperature: float = 0, top_p: float = 1, seed: int | None = None) -> None:
        if not isinstance(temperature, _NUMBERS) or not 0 <= temperature < math.inf:
            raise ModelError(f"temperature is {brief(temperature)}; expected a number from 0")
        if not isinstance(top_p, _NUMBERS) or not 0 < top_p <= 1:
            raise ModelError(f"top_p is {brief(top_p)}; expected a number above 0 and up to 1")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise ModelError(f"seed is {brief(seed)}; expected a whole number from 0")
        self.temperature, self.top_p, self._random = float(temperature), float(top_p), np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # which finds a NaN too
        if not np.isfinite(logits[best]):
            raise ModelError(f"the model gave token {best} the logit {logits[best]}. Are its weights damaged?")
        if not self.temperature:
            return best
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p == 1:
            return self._draw(weights.cumsum())
        # The tokens below this weight add up to less than is dropped, so only the few others are sorted.
        total = weights.sum()
        tokens = np.flatnonzero(weights >= min(1, (1 - self.top_p) * total / len(weights)))
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        sums = weights[tokens].cumsum()
        return int(tokens[self._draw(sums[: sums.searchsorted(self.top_p * total) + 1])])

    def _draw(self, sums: np.ndarray) -> int:
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))
