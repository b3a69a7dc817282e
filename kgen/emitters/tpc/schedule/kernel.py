"""The record of one TPC kernel, from which both its source and its glue are written.

Every tensor on the card has three dims, fastest first: two that are given here, and the batch. The index space has
three likewise.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from kgen.emitters.tpc.packing import VECTOR_BYTES, WORDS, TpcPacking
from kgen.ir.program import Program
from kgen.spec.dtypes import DType

MOST_TENSORS = 16
LOCAL_VECTORS = 80 * 1024 // VECTOR_BYTES
REGISTERS = 40
_LONGEST_TITLE = 50  # a GUID has at most 63 characters

Extent = Literal["1", "M", "N", "K", "PANELS", "PANEL_BYTES"]
Skeleton = Literal["dequantize", "decode", "rows", "integer", "elementwise", "dynamic", "round_blocks"]


def parts_of(dtype: DType) -> int:
    """How many float vectors hold the elements of one vector of this type."""
    return VECTOR_BYTES // dtype.size // WORDS


@dataclass(frozen=True)
class TpcAxis:
    """A dim of a tensor. Member i along `space_dim` touches `reach` elements from i * stride; with no stride, all."""

    extent: Extent
    space_dim: int = 0
    stride: int = 0
    reach: int = 0


@dataclass(frozen=True)
class TpcOperand:
    name: str  # in the kernel's source
    dtype: DType
    axes: tuple[TpcAxis, TpcAxis]


@dataclass(frozen=True)
class TpcKernel:
    skeleton: Skeleton
    title: str
    space: tuple[tuple[Extent, int], tuple[Extent, int]]  # each dim's extent, and how much of it a member has
    inputs: tuple[TpcOperand, ...]
    outputs: tuple[TpcOperand, ...]
    packing: TpcPacking | None = None
    program: Program | None = None
    dynamic: tuple[Program, ...] = ()  # of a dynamic output: an element's size, and the scale for the largest of a row
    x_zero_point: str | None = None  # these two name inputs of an integer matmul
    bias: str | None = None
    row_sums: bool = False  # its weights have a zero point

    @cached_property
    def guid(self) -> str:
        """The same for equal kernels, so that ops share them."""
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:6]
        return f"kgen_{self.title[:_LONGEST_TITLE]}_{digest}"

    @property
    def operands(self) -> tuple[TpcOperand, ...]:
        return (*self.inputs, *self.outputs)

    def operand(self, name: str) -> TpcOperand:
        return next(operand for operand in self.operands if operand.name == name)


def parameter(slot: str) -> str:
    """A kernel's name for a spec's tensor, which can be no keyword and nothing of the kernel's own."""
    return f"t_{slot}"
