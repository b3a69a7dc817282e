"""How a format's weights meet int8 activations, decided from the ranges of its levels and factors."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from kgen.emitters.c.isa import Isa
from kgen.emitters.c.packing.formats import PanelLayout, panel_layout
from kgen.formats.form import Factor, NormalForm, Term
from kgen.reference.activations import CODE_LIMIT
from kgen.spec.dtypes import I8

_I16_MAX = 2**15 - 1
_I32_MAX = 2**31 - 1
_NIBBLE_LIMIT = 8  # an activation is 16 * high + low, and neither is larger
_LONGEST_RUN = 8


@dataclass(frozen=True)
class ByteProducts:
    """How bytes are multiplied.

    dot: by the instruction for it. pairs: in 16 bits, which are proved to hold the sum of `run` K groups.
    nibbles: likewise, with each half of the activations' bytes apart. words: both sides are widened to 16 bits first.
    A matrix instruction is a dot that takes several `rows`, and a `run` of K groups.
    """

    kind: Literal["dot", "pairs", "nibbles", "words"]
    run: int = 1
    rows: int = 1
    is_mixed: bool = False  # by the dot for unsigned weights, where the usual one is signed

    @property
    def planes(self) -> int:
        """How many times four bytes a K group of activations takes."""
        return 2 if self.kind in ("nibbles", "words") else 1


@dataclass(frozen=True)
class BlockSums:
    """All that a tile kernel knows of a format. Formats that agree in this share the kernel.

    A super-block has blocks with one scale of activations, and a block has sub-blocks that are each summed in integers
    and then multiplied by one scale of weights. Inside a sub-block, whole factors of the scale may be *multipliers*,
    which are applied as 16-bit sums are widened.
    """

    kr: int
    super_block: int
    block: int
    sub_block: int
    products: ByteProducts
    biased: bool  # bytes are levels less a constant, so each sum starts from a multiple of the activations' sum
    offset_span: int  # the columns that share an offset; 0 if there is none
    integer_offsets: bool  # offsets are 16-bit integers under one scale a block
    multiplier_span: int = 0  # the columns that share a multiplier; 0 if there is none

    @property
    def starts(self) -> int:
        """How many sums of a super-block start from a number that depends on the activations alone."""
        if self.products.kind == "words":
            return self.super_block // self.sub_block
        span = self.sub_block if self.products.kind == "dot" else self.kr * self.products.run
        return self.biased * self.products.planes * self.super_block // span

    @property
    def x_super_block_bytes(self) -> int:
        """Of one row of quantized activations."""
        sums = self.super_block // self.offset_span * (2 if self.integer_offsets else 4) if self.offset_span else 0
        return self.products.planes * self.super_block + 4 * self.starts + sums + 4 * self.super_block // self.block

    @property
    def rhs_block_vectors(self) -> int:
        """Of one decoded super-block of one panel."""
        offsets = self.super_block // self.offset_span if self.offset_span else 0
        if self.integer_offsets:
            offsets = offsets // 2 + self.super_block // self.block
        multipliers = self.super_block // self.multiplier_span if self.multiplier_span else 0
        weights = self.super_block // self.kr
        if self.products.kind == "words":
            weights = 2 * weights + self.starts
        return weights + self.super_block // self.sub_block + multipliers + offsets


@dataclass(frozen=True)
class Strategy:
    """A weight is scale * multiplied * (byte + lowest) + offset, where byte + lowest = (level - zero) * folded."""

    layout: PanelLayout
    sums: BlockSums
    scale: Term
    folded: tuple[Factor, ...]
    multiplied: tuple[Factor, ...]  # in 16 bits: into sums of pairs, or into the weights if those are words
    zero: Factor | None
    offsets: tuple[Term, ...]
    lowest: int
    moved: int  # bytes are worked out as unsigned, and this is then taken off them for a signed dot product


def whole_range(factor: Factor) -> tuple[int, int] | None:
    """The least and greatest value of a factor, if all its values are whole."""
    if factor.is_integer:
        return factor.low, factor.low + 2**factor.bits - 1
    if factor.table and all(value == int(value) for value in factor.table):
        return int(min(factor.table)), int(max(factor.table))
    return None


def varying(term: Term, block: int) -> tuple[Factor, ...]:
    """The factors that change inside a block."""
    return tuple(factor for factor in term.factors if factor.span % block)


def _product_range(first: tuple[int, int], factors: tuple[Factor, ...]) -> tuple[int, int] | None:
    low, high = first
    for reach in map(whole_range, factors):
        if reach is None:
            return None
        corners = [a * b for a, b in itertools.product((low, high), reach)]
        low, high = min(corners), max(corners)
    return low, high


def _size(reach: tuple[int, int] | None) -> float:
    return max(map(abs, reach)) if reach else math.inf


def _fits_a_byte(reach: tuple[int, int] | None) -> bool:
    return reach is not None and reach[1] - reach[0] <= 255


@lru_cache(maxsize=512)
def integer_strategy(form: NormalForm, activation_block: int, isa: Isa, is_gemv: bool = False) -> Strategy | None:
    """None if the products must be taken in floats: levels are not whole, or groups are not whole K groups."""
    layout = panel_layout(form, isa, activation_block)
    form, block = layout.form, math.gcd(activation_block, layout.super_block)
    sub_block = math.gcd(layout.group, block)
    reach = int(min(form.levels)), int(max(form.levels))
    largest = _I16_MAX if isa.has_dot else _I16_MAX // (2 * _NIBBLE_LIMIT)
    if form.kind == "float_table" or sub_block % isa.kr or _size(reach) > largest:
        return None

    zero, offsets = form.zero, form.offsets
    shifted = (reach[0] - zero.low - 2**zero.bits + 1, reach[1] - zero.low) if zero else None
    if shifted and _fits_a_byte(shifted) and (isa.has_dot or _size(shifted) <= largest):
        reach, offsets = shifted, ()
    else:
        zero = None

    # Folding is repaid by the rows that share it, of which a GEMV kernel has too few.
    # Without a dot product, larger bytes would cost more in shorter runs than the longer sub-blocks save.
    narrow = varying(form.scale, block)
    folded: tuple[Factor, ...] = ()
    if isa.has_dot and not is_gemv and _fits_a_byte(widened := _product_range(reach, narrow)):
        assert widened
        reach, folded = widened, narrow
    multiplied = narrow if not isa.has_dot and _can_multiply(reach, narrow, block) else ()
    scale = Term(form.scale.constant, tuple(f for f in form.scale.factors if f not in (*folded, *multiplied)))
    sub_block = math.gcd(block, *(factor.span for factor in scale.factors))

    alike = sub_block if isa.has_dot else math.gcd(block, *(factor.span for factor in narrow))
    products = _products(isa, reach, alike, is_gemv)
    moved = _moved(reach, is_gemv) if isa.signed_dot and not products.is_mixed else 0
    lowest = reach[0] + moved
    span = math.gcd(block, *(factor.span for term in offsets for factor in term.factors)) if offsets else 0
    integer_offsets = isa.has_word_dot and _are_words(offsets, block, span)
    biased = lowest != 0 and products.kind != "words"
    sums = BlockSums(isa.kr, layout.super_block, block, sub_block, products, biased, span, integer_offsets)
    if multiplied and products.kind != "words":
        sums = replace(sums, multiplier_span=math.gcd(block, *(factor.span for factor in multiplied)))
    return Strategy(layout, sums, scale, folded, multiplied, zero, offsets, lowest, moved)


def _moved(reach: tuple[int, int], is_gemv: bool) -> int:
    """Where many rows share the work, bytes become the levels themselves, so that sums start from 0."""
    if not is_gemv and I8.low <= reach[0] <= 0 and reach[1] <= I8.high:
        return -reach[0]
    return 128 * (reach[1] - reach[0] > I8.high)


def _can_multiply(reach: tuple[int, int], factors: tuple[Factor, ...], block: int) -> bool:
    """Whether 16 bits hold a high nibble's multiplier and a multiplied weight plus an activation, and 32 a block."""
    multiplier, weight = _size(_product_range((1, 1), factors)), _size(_product_range(reach, factors))
    return max(16 * multiplier, weight + CODE_LIMIT) <= _I16_MAX and block * weight * CODE_LIMIT <= _I32_MAX


def _are_words(offsets: tuple[Term, ...], block: int, span: int) -> bool:
    if len(offsets) != 1 or block % (2 * span):
        return False
    return _size(_product_range((1, 1), varying(offsets[0], block))) <= min(_I16_MAX, _I32_MAX // (block * CODE_LIMIT))


def _products(isa: Isa, reach: tuple[int, int], span: int, is_gemv: bool) -> ByteProducts:
    """One pair of bytes must not saturate. Sums of pairs may wrap on the way, as long as that of the levels fits."""

    def run_for(activation: int) -> int:
        safe = min(_I16_MAX // (2 * activation * int(_size(reach) or 1)), _LONGEST_RUN)
        return max((run for run in range(1, safe + 1) if span // isa.kr % run == 0), default=0)

    if isa.has_dot and (is_gemv or span % isa.byte_step.kr):  # a GEMV would move each weight for only a few rows
        return ByteProducts("dot", is_mixed=isa.has_mixed_dot and reach[1] - reach[0] > 127)
    if isa.has_dot:
        return ByteProducts("dot", isa.byte_step.kr // isa.kr, isa.byte_step.rows)
    if 2 * (reach[1] - reach[0]) * CODE_LIMIT <= _I16_MAX and (run := run_for(CODE_LIMIT)):
        return ByteProducts("pairs", run)
    # Widening is repaid by the rows that share it.
    return ByteProducts("nibbles", run_for(_NIBBLE_LIMIT)) if is_gemv else ByteProducts("words")
