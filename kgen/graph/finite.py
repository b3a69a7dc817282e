"""Which tensors cannot hold NaN."""

import numpy as np

from kgen.graph.elementwise import FUNCTIONS, MOVEMENT, is_float
from kgen.graph.ir import Node, ordered

# Of finite operands these give finite results, short of overflowing float32, which values on a grid stay far from.
_CLOSED = {*FUNCTIONS, *MOVEMENT, "cast", "dequantize", "dot", "conv", "pool", "reduce"}
_CLOSED -= {"div", "rem", "sqrt", "pow", "exp", "expm1", "log", "log1p"}
_CLOSED -= {"asin", "acos", "sinh", "cosh", "acosh", "atanh"}


class Finite:
    """Asks of each node once."""

    def __init__(self) -> None:
        self._answers: dict[Node, bool] = {}

    def __call__(self, result: Node) -> bool:
        for node in ordered([result], lambda node: node in self._answers or not is_float(node.dtype)):
            if node.is_constant:
                self._answers[node] = bool(np.isfinite(node.value).all())
            else:
                self._answers[node] = node.op in _CLOSED and all(self._answers.get(x, True) for x in node.inputs)
        return self._answers.get(result, True)
