"""What the search for scales needs from whatever picks the codes."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from kgen.formats.definition import Patterns


@dataclass(frozen=True)
class Freedom:
    """What a format's factors allow one group. A sign is 1, -1, or 0 for either."""

    scale_sign: int
    has_offset: bool = False
    offset_sign: int = 0
    through_zero: bool = False


class GroupSums(NamedTuple):
    """Over each group, [rows, groups], of the chosen levels and of the residuals that they leave."""

    error: np.ndarray
    residual: np.ndarray
    residual_level: np.ndarray
    level: np.ndarray
    level_squared: np.ndarray


class Groups(Protocol):
    """Some rows of weights, cut into groups. Scales and offsets are float64 [rows, groups]."""

    def fit(self, freedom: Freedom) -> tuple[np.ndarray, np.ndarray]:
        """The scales and offsets that would be best if they could be any number."""

    def measure(self, scales: np.ndarray, offsets: np.ndarray) -> GroupSums: ...

    def encode(self, scales: np.ndarray, offsets: np.ndarray) -> Patterns:
        """The fields that hold the best codes."""


class Coder(Protocol):
    is_quick: bool  # whether many trials can be afforded
    mean_level: float

    def groups(self, weights: np.ndarray, length: int) -> Groups: ...
