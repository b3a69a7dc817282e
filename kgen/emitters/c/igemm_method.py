"""Which arithmetic runs a contraction or a convolution.

A *K group* is the `kr` elements of K that one lane multiplies at a step. K is cut into *runs*, whose elements are
neighbours in x, and a run's last K group is filled up with weights of 0.

| kind   | a K group  | zero points                       |
| bytes  | 4 or 8     | are corrected for after the sum   |
| pairs  | 2 of int16 | likewise                          |
| ints   | 1 int32    | are taken off before the products |
| longs  | 1 int64    | likewise                          |
| floats | 1 float32  | likewise                          |
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kgen.emitters.c.epilogue import extra_slots
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.method import PAIRS_TILE
from kgen.emitters.offsets import Folding
from kgen.ir.attributes import Attributes
from kgen.ir.axes import epilogue_form
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.spec.dtypes import BF16, F32, I8, I16, I32, I64, U8, DType

TILE_ROWS = (6, 5, 2)  # most counts of rows are a sum of the first two, so no tile works in vain
WINOGRAD_SIDE, WINOGRAD_CHUNK = 4, 64  # the outputs along a square, and the channels that are multiplied at a time
_PACKED_ROW_K, _PACKED_ROW_N = 64, 32  # the least that repay packing a row
_SLIDING_LINES = range(2, 33)  # of taps. One fills no K group, and more would need several passes along K


class SlidingWindow(NamedTuple):
    """A depthwise window along the width. A K group holds taps that lie above one another, and neighbours share it."""

    taps: int
    stride: int


SLIDES = tuple(SlidingWindow(taps, stride) for taps in (3, 5, 7) for stride in (1, 2))


@dataclass(frozen=True)
class IgemmArithmetic:
    isa: Isa
    kind: Literal["bytes", "pairs", "ints", "longs", "floats"]
    is_depthwise: bool = False  # the lanes are groups, so each has its own K group of x
    has_half_weights: bool = False  # packed pairs are bytes, and floats are bf16, which holds any byte or FP8 exactly
    slide: SlidingWindow | None = None
    pairs_rows: bool = False  # bytes are multiplied by a matrix instruction, which has a K group of its own
    is_winograd: bool = False

    @property
    def x_element(self) -> DType:
        byte = I8 if self.isa.signed_dot else U8
        return {"bytes": byte, "pairs": I16, "ints": I32, "longs": I64, "floats": F32}[self.kind]

    @property
    def w_element(self) -> DType:
        if self.has_half_weights:
            return I8 if self.kind == "pairs" else BF16
        return I8 if self.kind == "bytes" else self.x_element

    @property
    def k_group_bytes(self) -> int:
        return self.isa.byte_step.kr if self.pairs_rows else self.sum_bytes

    @property
    def sum_bytes(self) -> int:
        return max(4, self.x_element.size)

    @property
    def kr(self) -> int:
        return self.k_group_bytes // self.x_element.size

    @property
    def interleaved_lines(self) -> int:
        """The lines of taps that share a K group of a window that slides. A fourth would cost more than it saves."""
        return min(3, self.kr)

    @property
    def is_centred(self) -> bool:
        return self.kr == 1

    @property
    def panel_bytes(self) -> int:
        """Of one K group of weights for each lane."""
        return self.isa.lanes * self.kr * self.w_element.size

    @property
    def packs_rows(self) -> bool:
        """Whether each window is copied to a row, which is packed and multiplied as those of a dense GEMM are."""
        return self.kind == "bytes" and not self.isa.has_dot

    @property
    def most_panels(self) -> int:
        if self.packs_rows:
            return PAIRS_TILE.panels
        return max(1, (4 if self.isa.registers == 32 else 2) * 4 // self.sum_bytes)

    @property
    def steps_a_nanosecond(self) -> float:
        """Vectors of them that a core multiplies, roughly."""
        if self.kind in ("bytes", "pairs"):
            return self.isa.products / self.isa.lanes / self.kr
        return {"floats": 5.0, "ints": 2.0, "longs": 0.5}[self.kind]

    @property
    def channel_lanes(self) -> tuple[int, ...]:
        """The lane in which a depthwise tile sums each channel of a panel."""
        parts, lanes = self.kr, self.isa.lanes
        return tuple(channel % parts * (lanes // parts) + channel // parts for channel in range(lanes))

    def x_shift(self, dtype: DType) -> int:
        """What brings x to the signedness that the products want. Winograd's sums have less room if it is unsigned."""
        wanted = self.x_element if self.kind == "bytes" else I8
        return int(wanted.low - dtype.low) if self.w_element == I8 else 0

    def w_shift(self, dtype: DType) -> int:
        return int(I8.low - dtype.low) if self.w_element == I8 else 0

    def rhs_block_panels(self, columns: int) -> int:
        """Of each RHS block but the last, so that the RHS blocks are few and about equal."""
        panels = max(1, -(-columns // self.isa.lanes))
        return -(-panels // -(-panels // self.most_panels))


def suits_depthwise(op: Op, isa: Isa, groups: int, n: int, channels: int) -> bool:
    """Whether groups should share a vector: each reads one channel, and has too few outputs to fill one."""
    return op.kind == "convolution" and groups > 1 and channels == 1 and n < isa.lanes


def groups_together(op: Op, isa: Isa, groups: int, n: int, channels: int) -> int:
    """How many small groups run as one, with weights of 0 between them, so that a vector is full.

    Floats cannot: an infinite x would give NaN in the groups beside its own.
    """
    if op.kind != "convolution" or op.sum_type == F32 or channels < 2:
        return 1
    return max((count for count in range(2, isa.lanes // max(n, 1) + 1) if groups % count == 0), default=1)


def run_taps(arithmetic: IgemmArithmetic, channels: int, taps: int, dilation: int) -> int:
    """The taps along the width that share a run of packed weights: all, if one would leave a K group part empty."""
    return taps if dilation == 1 and channels % arithmetic.kr and not arithmetic.is_depthwise else 1


def phases_of(op: Op, attributes: Attributes, taps: Sequence[int]) -> tuple[int, ...]:
    """For depth, height and width. Where x is dilated by L, only every Lth tap meets an element of it.

    So outputs fall into L phases, each a plain convolution with its own taps. Phases with too few taps get weights of
    0, which floats cannot have: beside an infinite x they would give NaN.
    """
    strides, spreads = attributes.stride, attributes.input_dilation
    if op.transposed:
        strides, spreads = (1,) * len(strides), strides
    found = [
        spread if stride == dilation == 1 and spread <= count and not (op.sum_type == F32 and count % spread) else 1
        for stride, spread, dilation, count in zip(strides, spreads, attributes.dilation, taps, strict=True)
    ]
    return (*(1,) * (3 - len(found)), *found)


def sliding(op: Op, arithmetic: IgemmArithmetic, attributes: Attributes, taps: Sequence[int]) -> IgemmArithmetic:
    """With a window that slides, if there is a kernel for these `taps` along depth, height and width."""
    if not arithmetic.is_depthwise or arithmetic.is_centred or math.prod(taps[:2]) not in _SLIDING_LINES:
        return arithmetic
    if op.transposed or attributes.dilation[-1] > 1 or max(attributes.input_dilation) > 1:
        return arithmetic
    slide = SlidingWindow(taps[2], attributes.stride[-1])
    return replace(arithmetic, slide=slide) if slide in SLIDES else arithmetic


def winograd(op: Op, arithmetic: IgemmArithmetic) -> list[IgemmArithmetic]:
    """What else may run the same packed weights. The planner takes it for 3 x 3 windows, where it saves time."""
    applies = op.kind == "convolution" and arithmetic.kind == "pairs" and arithmetic.has_half_weights
    return [replace(arithmetic, is_winograd=True)] * applies


def with_packed_rows(op: Op, arithmetic: IgemmArithmetic) -> list[IgemmArithmetic]:
    """What `suits_packed_rows` may choose instead, where Winograd's could run."""
    return [IgemmArithmetic(arithmetic.isa, "bytes") for _ in winograd(op, arithmetic)]


def suits_packed_rows(
    attributes: Attributes, taps: Sequence[int], phases: Sequence[int], n: int, channels: int
) -> bool:
    """For a group's `n` and `channels`. The channels must be whole steps. Winograd's is faster where it applies."""
    own = [-(-count // step) for count, step in zip(taps, phases, strict=True)]
    is_even = max(phases) > 1 or max(*attributes.stride[-2:], *attributes.dilation[-2:]) == 1
    if own == [1, 3, 3] and is_even:
        return False
    return channels % 8 == 0 and n >= _PACKED_ROW_N and channels * math.prod(own) >= _PACKED_ROW_K


def arithmetic_for(op: Op, isa: Isa, is_packed: bool, is_depthwise: bool) -> IgemmArithmetic:
    if op.sum_type == F32:
        return IgemmArithmetic(isa, "floats", is_depthwise, is_packed and (op.w.dtype.size == 1 or op.w.dtype == BF16))
    if op.sum_type == I64:
        return IgemmArithmetic(isa, "longs", is_depthwise)
    if isa.has_dot:
        arithmetic = IgemmArithmetic(isa, "bytes", is_depthwise)
    else:
        arithmetic = IgemmArithmetic(isa, "pairs", is_depthwise, is_packed and not is_depthwise)
    # Depthwise bytes need weights that are spread out beforehand, and have no sums of x for a zero point to meet.
    if is_depthwise and (op.w.zero_point or arithmetic.w_shift(op.w.dtype) or not is_packed):
        return IgemmArithmetic(isa, "ints", is_depthwise)
    return replace(arithmetic, pairs_rows=isa.byte_step.rows > 1 and is_packed and not is_depthwise)


def epilogue_slots(op: Op, folding: Folding, is_folded: bool) -> tuple[Slot, ...]:
    """What the epilogue reads, with layouts in M and N."""
    return extra_slots(epilogue_form(op), folding, is_folded)


def unfolded(op: Op, arithmetic: IgemmArithmetic) -> Folding:
    """What is left for the kernel if `prepare` folds nothing. Every arithmetic of an op then has the same slots."""
    row_sums = not arithmetic.is_centred and bool(op.w.zero_point or arithmetic.w_shift(op.w.dtype))
    return Folding(bool(op.x.zero_point), row_sums, epilogue(op).bias is not None)
