"""What a converter sees of one ONNX node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.graph import ops
from kgen.graph.dims import Dim, fixed
from kgen.graph.ir import Node
from kgen.graph.known import Known
from kgen.graph.onnx.files import held

_REQUIRED: Any = object()


class Unsupported(ModelError):
    """A valid node that kgen cannot run."""


@dataclass(frozen=True)
class Call:
    op: str
    inputs: Sequence[Node | None]
    attributes: dict[str, Any]
    outputs: Sequence[str]
    opset: int  # of the default domain
    known: Known
    narrow: dict[Node, np.dtype]  # ONNX's type for each node that holds values of under 8 bits in bytes

    def __getitem__(self, index: int) -> Node:
        if (node := self.optional(index)) is None:
            raise ModelError(f"input {index} is missing")
        return node

    @property
    def operands(self) -> list[Node]:
        return [self[index] for index in range(len(self.inputs))]

    def optional(self, index: int) -> Node | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, attribute: str, default: Any = _REQUIRED) -> Any:
        if default is _REQUIRED and attribute not in self.attributes:
            raise ModelError(f"the attribute {attribute} is missing")
        return self.attributes.get(attribute, default)

    def sizes(self, index: int, attribute: str = "", default: Any = _REQUIRED) -> list[Dim]:
        """The integers of an input, which older opsets give as an attribute."""
        if self.optional(index) or (not attribute and default is _REQUIRED):
            return self.known(self[index]).ravel().tolist()
        return self.get(attribute, default)

    def integers(self, index: int, attribute: str = "", default: Any = _REQUIRED) -> list[int]:
        return [fixed(size) for size in self.sizes(index, attribute, default)]

    def axis(self, default: Any = _REQUIRED, rank: int | None = None) -> int:
        return axis_in(self.get("axis", default), self[0].rank if rank is None else rank)

    def constant(self, array: np.ndarray) -> Node:
        return self.holding(ops.constant(array.astype(held(array.dtype), copy=False)), array.dtype)

    def holding(self, node: Node, dtype: np.dtype) -> Node:
        if dtype != node.dtype:
            self.narrow[node] = dtype
        return node

    def dtype(self, node: Node) -> np.dtype:
        """As ONNX has it."""
        return self.narrow.get(node, node.dtype)

    def as_op(self, op: str, *inputs: Node | None) -> Node:
        """What the standard `op` gives for other inputs and this node's attributes."""
        result = CONVERTERS["", op](replace(self, op=op, inputs=inputs))
        assert isinstance(result, Node)
        return result


def axis_in(axis: int, rank: int) -> int:
    ops.require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


Converter = Callable[[Call], Node | Sequence[Node]]
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(*names: str, domains: Sequence[str] = ("",)) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({(domain, name): converter for domain in domains for name in names})
        return converter

    return register
