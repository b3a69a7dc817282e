"""The graph: immutable nodes, each of which is one tensor. `kgen.graph.ops` makes them and says what they mean."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.ir.dims import Assumption, Shape


def require(condition: object, message: str) -> None:
    if not condition:
        raise ModelError(message)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantized tensor type: the node's dtype is that of the codes, and value = (code - zero_point) * scale.

    An op reads the values of such operands and rounds its result to such a type. Ops that only move elements move the
    codes, and `bitcast` puts the type on codes or takes it off. `passes.qdq` expands all this.
    """

    scale: np.ndarray  # of the expressed float type; one value, or one for each index along `axis`
    zero_point: np.ndarray
    low: int
    high: int
    axis: int | None = None
    zero_point_first: bool = True  # the zero point is added before rounding

    def __str__(self) -> str:
        grid = f"{self.scale!s}:{self.zero_point!s}" if self.axis is None else f"axis {self.axis}"
        return f"<{self.low}..{self.high}, {grid}>"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op: str
    inputs: tuple[Node, ...]
    dtype: np.dtype
    shape: Shape
    attrs: Mapping[str, Any] = field(default_factory=dict)
    quantized: Quantized | None = None
    name: str | None = None  # the model's node that this came from; set once, by `label`

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def value(self) -> np.ndarray:
        """Of a constant."""
        return self.attrs["value"]

    @property
    def is_scalar(self) -> bool:
        return all(size == 1 for size in self.shape)

    @property
    def type(self) -> str:
        return f"{self.dtype.name}{self.quantized or ''}[{', '.join(map(str, self.shape))}]"

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"

    def on(self, inputs: Sequence[Node]) -> Node:
        """The same op on other inputs of the same shapes."""
        if tuple(inputs) == self.inputs:
            return self
        return Node(self.op, tuple(inputs), self.dtype, self.shape, self.attrs, self.quantized, self.name)


def label(node: Node, name: str | None) -> Node:
    """Names `node` and all the unnamed nodes that lead to it."""
    stack = [node]
    while stack:
        if (top := stack.pop()).name is None:
            top.name = name or ""
            stack.extend(top.inputs)
    return node


def ordered(results: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """All that `results` depend on, each node after its inputs. Nodes that `stop` accepts are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(results))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and not stop(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return order


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    assumptions: frozenset[Assumption] = frozenset()
    # For inputs and outputs of under 8 bits, which the graph holds in bytes: the type that callers see.
    outer_dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    op_types: Mapping[str, str] = field(default_factory=dict)  # by a node's name, what the model calls its op
    counts: tuple[str, ...] = ()  # the outputs that are no results, but the values of the symbols of the same names

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that the outputs need, each after its inputs."""
        return ordered(self.outputs.values())

    @cached_property
    def uses(self) -> Counter[Node]:
        """How many nodes and outputs read each node."""
        return Counter([*(source for node in self.nodes for source in set(node.inputs)), *self.outputs.values()])

    def with_outputs(self, outputs: Mapping[str, Node]) -> Graph:
        return replace(self, outputs=outputs)

    def __str__(self) -> str:
        texts = {node: repr(name) for name, node in self.inputs.items()}
        lines = [f"input {texts[node]}: {node.type}" for node in self.inputs.values()]
        for node in self.nodes:
            if node.is_constant and not node.quantized:
                texts[node] = str(node.value) if not node.shape else node.type
            elif node not in texts:
                texts[node] = f"%{len(lines) - len(self.inputs)}"
                settings = [f"{key}={value}" for key, value in node.attrs.items() if not node.is_constant]
                operands = ", ".join([*(texts[source] for source in node.inputs), *settings])
                lines.append(f"{texts[node]} = {node.op}({operands}): {node.type}")
        return "\n".join([*lines, *(f"output {name!r} = {texts[node]}" for name, node in self.outputs.items())])
