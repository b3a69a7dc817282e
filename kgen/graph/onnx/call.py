"""What a converter sees of one ONNX node.

A call notes each attribute and input that its converter looks at. The reader refuses a node that has any other, so none
is dropped in silence. A converter names those that cannot change the result, with `ignore`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.graph import ops
from kgen.graph.counts import Counts
from kgen.graph.ir import Node
from kgen.graph.known import DependsOnValues, Known
from kgen.graph.onnx.files import held
from kgen.ir.dims import Dim, fixed

_REQUIRED: Any = object()


class UnsupportedOnnx(ModelError):
    """A valid node that kgen cannot run."""


@dataclass(frozen=True)
class OnnxCall:
    op: str
    inputs: Sequence[Node | None]
    attributes: dict[str, Any]
    outputs: Sequence[str]
    opset: int  # of the default domain
    known: Known
    narrow: dict[Node, np.dtype]  # ONNX's type for each node that holds values of under 8 bits in bytes
    counts: Counts
    name: str = ""  # of the node's first output, with the functions and steps that lead to it
    # The outputs of the graph in an attribute, for these inputs. The text goes before the names of its nodes.
    read_graph: Callable[[Any, Sequence[Node], str], list[Node]] | None = None
    stored: dict[Hashable, Node] = field(default_factory=dict)  # weights in formats, by the digests of their arrays
    read_attributes: set[str] = field(default_factory=set)
    read_inputs: set[int] = field(default_factory=set)

    def __getitem__(self, index: int) -> Node:
        if (node := self.optional(index)) is None:
            raise ModelError(f"input {index} is missing")
        return node

    @property
    def operands(self) -> list[Node]:
        return [self[index] for index in range(len(self.inputs))]

    def optional(self, index: int) -> Node | None:
        self.read_inputs.add(index)
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, attribute: str, default: Any = _REQUIRED) -> Any:
        if default is _REQUIRED and attribute not in self.attributes:
            raise ModelError(f"the attribute {attribute} is missing")
        self.read_attributes.add(attribute)
        return self.attributes.get(attribute, default)

    def choice(self, attribute: str, options: Collection[Any], default: Any) -> Any:
        """An attribute that must be one of `options`."""
        if (value := self.get(attribute, default)) not in options:
            raise UnsupportedOnnx(f"{attribute}={value!r} is not supported, only {', '.join(map(repr, options))}")
        return value

    def ignore(self, *parts: str | int) -> None:
        """Of attributes, and inputs by index, that have no effect on this node's result."""
        self.read_attributes.update(part for part in parts if isinstance(part, str))
        self.read_inputs.update(part for part in parts if isinstance(part, int))

    def unread(self) -> list[str]:
        """In words. As in ONNX's checker, attributes that start with two underscores are a tool's own notes."""
        attributes = (key for key in self.attributes if key not in self.read_attributes and not key.startswith("__"))
        inputs = (index for index, node in enumerate(self.inputs) if node and index not in self.read_inputs)
        return [*(f"the attribute {key}" for key in attributes), *(f"input {index}" for index in inputs)]

    def value(self, node: Node) -> np.ndarray | None:
        """Of a tensor that is known by now, and None for one that the model's inputs or their sizes decide."""
        try:
            array = self.known(node)
        except ModelError:
            return None
        return None if array.dtype == object else array

    def sizes(self, index: int, attribute: str = "", default: Any = _REQUIRED) -> list[Dim]:
        """The integers of an input, which older opsets give as an attribute."""
        if self.optional(index) or (not attribute and default is _REQUIRED):
            return self.known(self[index]).ravel().tolist()
        return self.get(attribute, default)

    def count(self, number: Node, label: str = "") -> Dim:
        """The size that a tensor of one integer gives, even if only a run decides it. `label` tells several apart."""
        ops.require(number.is_scalar and number.dtype.kind in "iu", f"{number.type} is not one integer")
        try:
            return self.known(number).item()
        except DependsOnValues:
            return self.counts.size(f"{self.name} {label}".strip(), number)

    def subgraph(self, attribute: str, inputs: Sequence[Node], place: str) -> list[Node]:
        assert self.read_graph
        return self.read_graph(self.get(attribute), inputs, place)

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
        result = CONVERTERS["", op](replace(self, op=op, inputs=inputs, read_inputs=set()))
        assert isinstance(result, Node)
        return result


def axis_in(axis: int, rank: int) -> int:
    ops.require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


Converter = Callable[[OnnxCall], Node | Sequence[Node]]
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(*names: str, domains: Sequence[str] = ("",)) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({(domain, name): converter for domain in domains for name in names})
        return converter

    return register
