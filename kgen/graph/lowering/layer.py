"""A layer: the nodes of a graph that run as one op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kgen.graph import ops
from kgen.graph.elementwise import ELEMENTWISE
from kgen.graph.ir import Node
from kgen.graph.weights import LazyWeights
from kgen.ir.dims import Shape, volume
from kgen.ir.op import Op
from kgen.ops.rules import Refusal


class Result(NamedTuple):
    node: Node
    shape: Shape  # in the slot's layout: a reshape of the node's


@dataclass(frozen=True, eq=False)
class FusedLayer:
    op: Op
    nodes: tuple[Node, ...]  # those that it computes, in order
    operands: Mapping[str, Node]  # by input slot, in the slot's layout
    results: Mapping[str, Result]  # by output slot
    attributes: Mapping[str, Any] = field(default_factory=dict)  # as `prepare` takes them; a padding may be symbolic
    weights: Mapping[str, LazyWeights] = field(default_factory=dict)  # by slot: those that stay as they are stored
    is_dense: bool = False  # whether it is for the kernels of dense rows by one constant matrix
    precision: str = "float"  # of its main work: "int8", "int16", "fp8", "integer", "codes", "int4 weights", ...
    reason: str = ""  # why that is in float

    @property
    def shares_rows(self) -> bool:
        """Whether it gathers from the weights of a GEMM."""
        return self.nodes[-1].op == "shared_rows" if self.nodes else False

    @property
    def name(self) -> str:
        """That of the model's node which its GEMM, or else its anchor or its first node, came from."""
        anchors = [node for node in self.nodes if node.op not in ELEMENTWISE]
        return next((node for node in anchors if node.op in ("dot", "experts")), [*anchors, *self.nodes][0]).name or ""


def decline(problem: str) -> Refusal:
    """Raised for nodes that make no op together. A shorter run of them is then tried."""
    return Refusal(("fusion",), problem)


@dataclass(frozen=True)
class Frame:
    """The axes of an op, each of which stands for a run of the axes of `shape`."""

    shape: Shape
    runs: Mapping[str, Sequence[int]]

    @staticmethod
    def of(shape: Shape, names: Sequence[str] | None = None) -> "Frame":
        names = names or [f"A{axis}" for axis in range(len(shape))]
        return Frame(shape, {name: (axis,) for axis, name in enumerate(names)})

    def sizes(self, layout: Sequence[str]) -> Shape:
        return tuple(volume(self.shape[axis] for axis in self.runs[name]) for name in layout)

    def varying(self, *nodes: Node) -> tuple[str, ...]:
        """The axes that any of these broadcasting operands varies along, in whole or in part."""
        axes = _long_axes(nodes)
        return tuple(name for name, run in self.runs.items() if axes.intersection(run))

    def layout(self, *nodes: Node) -> tuple[str, ...]:
        """As `varying`, for operands that may not be repeated to fill an axis."""
        axes, layout = _long_axes(nodes), self.varying(*nodes)
        if any(self.shape[axis] != 1 and axis not in axes for name in layout for axis in self.runs[name]):
            raise decline("an operand varies along only some of the axes that the kernel takes as one")
        return layout

    def fit(self, node: Node, layout: Sequence[str]) -> Node:
        """A view of `node` in `layout`, which has all that it varies along."""
        kept = {axis for name in layout for axis in self.runs[name]}
        shape = [size if axis in kept else 1 for axis, size in enumerate(self.shape)]
        if any(size != 1 and own == 1 for size, own in zip(shape, node.shape or (1,) * len(shape), strict=True)):
            node = ops.broadcast(node, shape)
        return ops.reshape(node, self.sizes(layout))


def _long_axes(nodes: Sequence[Node]) -> set[int]:
    return {axis for node in nodes for axis, size in enumerate(node.shape) if size != 1}
