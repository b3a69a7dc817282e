"""Nodes for constant weights that stay as they are stored, and for the GEMMs that read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kgen.errors import ModelError
from kgen.graph.elementwise import F32, I32, I64
from kgen.graph.ir import Node
from kgen.ir.dims import same
from kgen.ir.op import Layout, Tensor
from kgen.reference.cases import decoded_values
from kgen.spec.dtypes import BY_NUMPY, FLOATS, U8, DType
from kgen.spec.format import Format


@dataclass(frozen=True, eq=False)
class LazyWeights:
    """A constant that is read only when a layer packs it, and is not held afterwards."""

    encoding: Format | DType
    shape: tuple[int, ...]
    load: Callable[[], Any]  # gives what `prepare` takes under the tensor's name

    def tensor(self, name: str, layout: Layout) -> Tensor:
        if isinstance(self.encoding, Format):
            return Tensor(name, U8, layout, self.encoding)
        return Tensor(name, self.encoding, layout)

    def values(self) -> np.ndarray:
        if not isinstance(self.encoding, Format):
            return np.asarray(self.load(), F32)
        tensor = self.tensor("w", tuple(f"A{axis}" for axis in range(len(self.shape))))
        return decoded_values(tensor, self.load())

    def __str__(self) -> str:
        return self.encoding.name


def weights(encoding: Format | DTypeLike, shape: Sequence[int], load: Callable[[], Any]) -> Node:
    """The float32 values of weights in a format or a float type."""
    stored = encoding if isinstance(encoding, Format) else BY_NUMPY.get(np.dtype(encoding))
    if stored is None or not (isinstance(stored, Format) or stored in FLOATS):
        raise ModelError(f"weights are in a format, or are f32, f16 or bf16; not {encoding}")
    return Node("weights", (), F32, tuple(shape), {"weights": LazyWeights(stored, tuple(shape), load)})


def linear(x: Node, w: Node, compute: Any = None) -> Node:
    """The dot of x [..., K] by w [N, K]. `compute` is as in a spec, such as "i8"."""
    if not (x.rank and w.rank == 2 and same(x.shape[-1], w.shape[-1])):
        raise ModelError(f"{x.type} and {w.type} cannot be multiplied")
    rows = "ABCDEFGHIJLMOPQ"[: x.rank - 1]
    attrs = {"formula": f"{rows}k,nk->{rows}n"} | ({"compute": compute} if compute else {})
    return Node("dot", (x, w), x.dtype, (*x.shape[:-1], w.shape[0]), attrs)


def experts(x: Node, w: Node, ids: Node, compute: Any = None) -> Node:
    """[T, S, N]: x [T, K] or [T, S, K] by the matrices of w [E, N, K] that ids [T, S] pick, each from 0 to E - 1."""
    fits = x.rank in (2, 3) and (w.rank, ids.rank) == (3, 2) and ids.dtype in (I32, I64)
    if not (fits and all(map(same, x.shape, (*ids.shape[: x.rank - 1], w.shape[-1])))):
        raise ModelError(f"{x.type} cannot be multiplied by the experts {w.type} that {ids.type} picks")
    return Node("experts", (x, w, ids), x.dtype, (*ids.shape, w.shape[1]), {"compute": compute} if compute else {})
