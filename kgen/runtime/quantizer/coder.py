"""What the search for scales needs from whatever picks the codes."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from kgen.formats.definition import Patterns
from kgen.runtime.quantizer.hessian import ColumnRun


@dataclass(frozen=True)
class Freedom:
    """What a format's factors allow one group. A sign is 1, -1, or 0 for either."""

    scale_sign: int
    has_offset: bool = False
    offset_sign: int = 0
    through_zero: bool = False


class GroupSums(NamedTuple):
    """Over each group, [rows, groups], of the chosen levels and of the residuals that they leave, by importance."""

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


class Rounder(Protocol):
    """Picks the codes of some rows a run of columns at a time, and keeps them."""

    def round(
        self, run: ColumnRun, targets: np.ndarray, current: np.ndarray | None, scales: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values of the codes, and for each row which of the scales and offsets [trials, rows, unit] they are for.

        Targets and values are [tiles, columns, rows of a tile]. The `current` values, which are of the first trial,
        stay unless others cost less.
        """

    def patterns(self) -> Patterns: ...


class Coder(Protocol):
    is_quick: bool  # whether many trials can be afforded
    mean_level: float
    unit: int  # the consecutive weights whose codes are chosen together; 0 for a whole row

    def groups(self, weights: np.ndarray, length: int, importance: np.ndarray | None) -> Groups:
        """`importance` [K] says how much each column's squared error counts."""

    def rounder(self, rows: int, order: np.ndarray) -> Rounder:
        """`order` has the columns as they will be rounded."""
