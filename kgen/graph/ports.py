"""A model's inputs, and what a front end offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from kgen.graph.ir import Graph
from kgen.ir.dims import Shape


@dataclass(frozen=True)
class Port:
    dtype: np.dtype
    shape: Shape | None  # each size is a number or a lone symbol; None if even the rank is open

    def __str__(self) -> str:
        return self.dtype.name + ("" if self.shape is None else f"[{', '.join(map(str, self.shape))}]")


@runtime_checkable
class ModelSource(Protocol):
    @property
    def inputs(self) -> Mapping[str, Port]: ...

    def graph(self, shapes: Mapping[str, Shape]) -> Graph:
        """For the ports' own shapes, or for numbers in their place. Raises NeedsSizes if only numbers will do."""
