"""The tensors that do not depend on the values of a model's inputs."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32
from kgen.graph.evaluate import values_of
from kgen.graph.grids import number
from kgen.graph.ir import Node, ordered
from kgen.graph.passes.fold import is_symbolic

VIEWS = ("reshape", "transpose", "slice", "broadcast", "bitcast")

_FIXED, _SIZED, _LIVE = range(3)
_ARITHMETIC = ("add", "sub", "mul", "div", "min", "max")
_MOST_NUMBERS = 24


class Coded(NamedTuple):
    """A tensor as codes. The scale and the zero point have the codes' rank, or no axes."""

    codes: Node
    scale: Node | None  # None where a value is code - zero_point
    zero_point: Node


class Statics:
    def __init__(self) -> None:
        self._levels: dict[Node, int] = {}
        self.parameters: set[Node] = set()  # numbers that kernels take as inputs, so that layers can share them

    def _level(self, result: Node) -> int:
        if result not in self._levels:
            for node in ordered([result], self._levels.__contains__):
                own = _LIVE if node.op in ("input", "loop") else _SIZED if is_symbolic(node) else _FIXED
                self._levels[node] = max([own, *(self._levels[source] for source in node.inputs)])
        return self._levels[result]

    def find_parameters(self, nodes: Iterable[Node]) -> None:
        """A number in a fusion makes a kernel of its own. In a model with many, only the commonest stay there."""
        operands = [x for node in nodes if node.op in _ARITHMETIC and node.dtype == F32 for x in node.inputs]
        counts = Counter(value for x in operands if (value := number(x)) is not None)
        if len(counts) > _MOST_NUMBERS:
            common = {value for value, count in counts.most_common(_MOST_NUMBERS // 2) if count > 2}
            self.parameters = {x for x in operands if x.is_constant and number(x) not in common}

    def is_fixed(self, node: Node) -> bool:
        """Known when the model is compiled."""
        return self._level(node) == _FIXED

    def is_live(self, node: Node) -> bool:
        """Known only when it runs. What is neither is computed once for each set of input shapes."""
        return self._level(node) == _LIVE

    def value(self, node: Node) -> np.ndarray:
        return node.value if node.is_constant else values_of([node], {}, {})[0]

    def coded(self, node: Node) -> Coded | None:
        """The codes behind a fixed tensor that is a dequantize, however it was reshaped, cut or transposed since.

        The scale and the zero point come with one element along each axis that they do not vary along.
        """
        chain = []
        while node.op in VIEWS[:-1] or (node.op == "cast" and node.inputs[0].dtype.kind not in "iub"):
            chain.append(node)
            node = node.inputs[0]
        if node.op not in ("dequantize", "center"):
            return None
        parts = []
        for source in node.inputs:
            part = ops.broadcast(source, node.shape)
            for step in reversed(chain):
                part = part if step.op == "cast" else Node(step.op, (part,), part.dtype, step.shape, step.attrs)
            parts.append(self.value(part))
        codes, *grid = (ops.constant(part if index == 0 else _shrunk(part)) for index, part in enumerate(parts))
        return Coded(codes, grid[0] if node.op == "dequantize" else None, grid[-1])


def _shrunk(array: np.ndarray) -> np.ndarray:
    for axis in range(array.ndim):
        first = array[(*(slice(None),) * axis, slice(1))]
        if array.shape[axis] > 1 and (array.strides[axis] == 0 or (array == first).all()):
            array = first
    return array
