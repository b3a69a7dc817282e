"""The values that a front end must know while it reads a model: shapes, axes and the arithmetic on them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.graph.elementwise import BOOL, MOVEMENT, is_float
from kgen.graph.evaluate import compute, move
from kgen.graph.ir import Node, ordered
from kgen.ir import dims
from kgen.ir.dims import Dim, NeedsSizes, Symbolic, fixed


def _equal(a: Dim, b: Dim) -> bool:
    """Symbolic sizes that differ in form are assumed to differ in value."""
    return not dims.assume(a - b, "!=")


def _quotient(a: Dim, b: Dim) -> Dim:
    if dims.at_most(0, a) == dims.at_most(1, b):
        return a // b
    return -(-a // b)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: a if dims.at_most(0, a) else -a,
    "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b,
    "min": dims.least,
    "max": dims.greatest,
    "where": lambda condition, a, b: a if condition else b,
    "equal": _equal,
    "not_equal": lambda a, b: not _equal(a, b),
    "less": lambda a, b: dims.at_most(a + 1, b),
    "less_equal": dims.at_most,
    "greater": lambda a, b: dims.at_most(b + 1, a),
    "greater_equal": lambda a, b: dims.at_most(b, a),
    "cast": lambda a: a,
}


class DependsOnValues(ModelError):
    """What a front end must know is decided only by a run."""


class Known:
    """Computes each value once. An array that holds symbolic sizes has the dtype `object`."""

    def __init__(self) -> None:
        self._values: dict[Node, np.ndarray] = {}

    def __call__(self, result: Node) -> np.ndarray:
        order = ordered([result], self._values.__contains__)
        if any(node.op == "input" for node in order):
            raise DependsOnValues("a shape or a setting depends on the values of the model's inputs")
        for node in order:
            self._values[node] = self._compute(node, [self._values[source] for source in node.inputs])
        return self._values[result]

    def _compute(self, node: Node, operands: list[np.ndarray]) -> np.ndarray:
        shape = tuple(map(fixed, node.shape))
        if node.op == "sizes":
            return np.array(node["values"], object).reshape(shape)
        if node.op == "slice":
            tuple(map(fixed, node["starts"]))
        if all(array.dtype != object for array in operands):
            return compute(node, operands, {})
        sized = [array.astype(object) for array in operands]
        if node.op in MOVEMENT:
            if node.op == "gather":
                sized[1] = np.vectorize(fixed, otypes=[np.int64])(sized[1])
            result = move(node.op, sized, node.attrs, shape)
        elif node.op in _ON_SIZES and not is_float(node.dtype) and (node.op, node.dtype) != ("cast", BOOL):
            result = np.frompyfunc(_ON_SIZES[node.op], len(sized), 1)(*sized)
        else:
            raise NeedsSizes(f"{node.op} needs the sizes")
        result = np.asarray(result, object).reshape(shape)
        return result if any(isinstance(size, Symbolic) for size in result.flat) else result.astype(node.dtype)
