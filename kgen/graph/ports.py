"""A model's inputs and outputs, and what a front end offers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from kgen.graph.ir import Graph
from kgen.ir.dims import Shape


@dataclass(frozen=True)
class Port:
    dtype: Any  # a NumPy type; None for an output that is declared with none
    shape: Shape | None  # an input's sizes are numbers or lone symbols; None if even the rank is open

    def __str__(self) -> str:
        return getattr(self.dtype, "name", "any type") + (
            "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        )


@runtime_checkable
class ModelSource(Protocol):
    @property
    def inputs(self) -> Mapping[str, Port]: ...

    @property
    def outputs(self) -> Mapping[str, Port]:
        """As far as it declares them."""

    def graph(self, shapes: Mapping[str, Shape]) -> Graph:
        """For the ports' own shapes, or for numbers in their place. Raises NeedsSizes if only numbers will do."""
