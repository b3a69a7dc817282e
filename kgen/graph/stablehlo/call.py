"""What a converter sees of one op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.graph import ops
from kgen.graph.ir import Node
from kgen.graph.known import Known
from kgen.graph.passes.qdq import same_grid
from kgen.graph.stablehlo.types import TensorType
from kgen.ir.dims import Dim


@dataclass(frozen=True)
class Body:
    """The region of a reduction. It is written for scalars, and runs on tensors of any one shape."""

    types: Sequence[TensorType]  # of its results
    only_op: str | None  # if all that it does is apply this op to its two arguments, which have its result's type
    run: Callable[[Sequence[Node]], list[Node]]


@dataclass(frozen=True)
class StablehloCall:
    op: str
    operands: Sequence[Node]
    operand_types: Sequence[TensorType]
    result_types: Sequence[TensorType]
    attributes: Mapping[str, Any]
    bodies: Sequence[Body]
    known: Known

    def __getitem__(self, index: int) -> Node:
        return self.operands[index]

    @property
    def result(self) -> TensorType:
        return self.result_types[0]

    def sizes(self, index: int) -> list[Dim]:
        """The integers of an operand that the inputs' shapes decide."""
        return self.known(self[index]).ravel().tolist()

    def each(self, attribute: str, count: int, default: Any) -> list[Any]:
        """An optional attribute that has an entry for each of `count` axes."""
        given = self.attributes.get(attribute, ())
        return np.asarray(given).tolist() if len(given) else [default] * count

    def typed(self, node: Node) -> Node:
        """`node`, which is an operand or was just made from them, with the result's type."""
        return node if node in self.operands else ops.typed(node, self.result.dtype, self.result.quantized)


def converted(x: Node, kind: TensorType) -> Node:
    """The values of `x` in another type."""
    return x if has_type(x, kind) else ops.cast(x, kind.dtype, kind.quantized)


def has_type(x: Node, kind: TensorType) -> bool:
    return x.dtype == kind.dtype and (same_grid(x.quantized, kind.quantized) if kind.quantized else not x.quantized)


def codes(x: Node) -> Node:
    return ops.bitcast(x, x.dtype) if x.quantized else x


def uniform_value(x: Node) -> float | None:
    """The value, or the code, of a constant whose elements are all the same as it is written."""
    while x.op in ("broadcast", "reshape", "transpose") or (x.op == "cast" and x.dtype == np.float32):
        if x.op == "cast" and x.inputs[0].quantized:
            return None
        x = x.inputs[0]
    return x.value.item() if x.is_constant and x.is_scalar else None


Converter = Callable[[StablehloCall], Node | Sequence[Node]]
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register
