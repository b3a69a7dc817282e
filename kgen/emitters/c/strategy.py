"""How a format's weights meet int8 activations, decided from the ranges of its levels and factors."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from kgen.emitters.c.isa import Isa
from kgen.emitters.c.packing.formats import PanelLayout, panel_layout
from kgen.formats.form import Factor, NormalForm, Term
from kgen.reference.activations import CODE_LIMIT

_I16_MAX = 2**15 - 1
_I32_MAX = 2**31 - 1


@dataclass(frozen=True)
class ByteProducts:
    """How bytes are multiplied.

    dot: by the instruction for it. pairs: in 16 bits, where `run` K groups are proved not to saturate.
    words: both sides widened to 16 bits first.
    """

    kind: Literal["dot", "pairs", "words"]
    run: int = 1


@dataclass(frozen=True)
class BlockSums:
    """All that a tile kernel knows of a format. Formats that agree in this share the kernel.

    A super-block has blocks with one scale of activations, and a block has sub-blocks that are each summed in integers
    and then multiplied by one scale of weights.
    """

    kr: int
    super_block: int
    block: int
    sub_block: int
    products: ByteProducts
    biased: bool  # bytes are levels less a constant, so each sum starts from a multiple of the activations' sum
    offset_span: int  # the columns that share an offset; 0 if there is none
    integer_offsets: bool  # offsets are 16-bit integers under one scale a block

    @property
    def x_super_block_bytes(self) -> int:
        """Of one row of quantized activations."""
        codes = self.super_block * (2 if self.products.kind == "words" else 1)
        starts = 4 * self.super_block // self.sub_block * self.biased
        sums = self.super_block // self.offset_span * (2 if self.integer_offsets else 4) if self.offset_span else 0
        return codes + starts + sums + 4 * self.super_block // self.block

    @property
    def rhs_block_vectors(self) -> int:
        """Of one decoded super-block of one panel."""
        offsets = self.super_block // self.offset_span if self.offset_span else 0
        if self.integer_offsets:
            offsets = offsets // 2 + self.super_block // self.block
        return self.super_block // self.kr + self.super_block // self.sub_block + offsets


@dataclass(frozen=True)
class Strategy:
    """A weight is scale * (byte + lowest) + offset, where byte + lowest = (level - zero) * the folded factors."""

    layout: PanelLayout
    sums: BlockSums
    scale: Term
    folded: tuple[Factor, ...]
    zero: Factor | None
    offsets: tuple[Term, ...]
    lowest: int
    flipped: bool  # bytes are worked out as unsigned, and then moved by 128 for a signed dot product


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


def _fits_a_byte(reach: tuple[int, int] | None) -> bool:
    return reach is not None and reach[1] - reach[0] <= 255


@lru_cache(maxsize=512)
def integer_strategy(form: NormalForm, activation_block: int, isa: Isa, is_gemv: bool = False) -> Strategy | None:
    """None if the products must be taken in floats: levels are not whole, or groups are not whole K groups."""
    layout = panel_layout(form, isa, activation_block)
    form, block = layout.form, math.gcd(activation_block, layout.super_block)
    sub_block = math.gcd(layout.group, block)
    reach = int(min(form.levels)), int(max(form.levels))
    if form.kind == "float_table" or sub_block % isa.kr or max(map(abs, reach)) > _I16_MAX:
        return None

    zero, offsets = form.zero, form.offsets
    if zero and _fits_a_byte(shifted := (reach[0] - zero.low - 2**zero.bits + 1, reach[1] - zero.low)):
        reach, offsets = shifted, ()
    else:
        zero = None

    # Folding is repaid by the rows that share it, of which a GEMV kernel has too few.
    # Without a dot product, larger bytes would cost more in shorter runs than the longer sub-blocks save.
    scale, folded = form.scale, varying(form.scale, block)
    if isa.has_dot and not is_gemv and _fits_a_byte(widened := _product_range(reach, folded)):
        assert widened
        reach, scale = widened, Term(scale.constant, tuple(f for f in scale.factors if f not in folded))
    else:
        folded = ()
    sub_block = math.gcd(block, *(factor.span for factor in scale.factors))

    top = reach[1] - reach[0]
    flipped = isa.signed_dot and top > 127
    lowest = reach[0] + 128 * flipped
    span = math.gcd(block, *(factor.span for term in offsets for factor in term.factors)) if offsets else 0
    integer_offsets = isa.has_word_dot and _are_words(offsets, block, span)
    sums = BlockSums(
        isa.kr, layout.super_block, block, sub_block, _products(isa, top, sub_block), lowest != 0, span, integer_offsets
    )
    return Strategy(layout, sums, scale, folded, zero, offsets, lowest, flipped)


def _are_words(offsets: tuple[Term, ...], block: int, span: int) -> bool:
    if len(offsets) != 1 or block % (2 * span):
        return False
    reach = _product_range((1, 1), varying(offsets[0], block))
    return reach is not None and max(map(abs, reach)) <= min(_I16_MAX, _I32_MAX // (block * CODE_LIMIT))


def _products(isa: Isa, top: int, sub_block: int) -> ByteProducts:
    if isa.has_dot:
        return ByteProducts("dot")
    safe = min(_I16_MAX // (2 * top * CODE_LIMIT), 8)
    run = max((run for run in range(1, safe + 1) if sub_block // isa.kr % run == 0), default=0)
    return ByteProducts("pairs", run) if run else ByteProducts("words")
