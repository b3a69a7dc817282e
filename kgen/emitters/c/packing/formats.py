"""Where the bits of weights lie on a CPU.

Rows of weights are cut into *panels* of one row for each 32-bit lane of a vector. A lane holds a *K group*: four codes
that are neighbours along K, one to a byte. So a dot-product instruction never sums across lanes.

A panel is a run of *super-blocks*, each of `super_block` columns. A super-block has its factors and then its codes, in
*chunks* of 32 columns. A chunk has one vector for each bit of the code. Each byte holds as many whole codes as fit,
which a shift and a mask give, and the remaining codes fill the bits that are left at the top. Factors whose span does
not divide the super-block, such as a row's scale, follow the last one.

Codes that a format stores as digits stay digits, where a byte then holds more of them. There are no chunks then.
Nor are there for codes from codebooks of vectors, whose indices are kept as factors are.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from kgen.emitters.c.isa import Isa
from kgen.formats.form import Codebook, Factor, NormalForm

CHUNK = 32
_SUPER_BLOCKS = range(CHUNK, 257, CHUNK)
_MOST_GROWTH = 1.045  # over the smallest layout of digits


@dataclass(frozen=True)
class Slice:
    """Some bits of the codes of a K group. They lie at the same place in each byte of one of a chunk's vectors."""

    vector: int
    shift: int  # in the byte
    bits: int
    low_bit: int  # of the code


@dataclass(frozen=True)
class Fragment:
    """Some bits of a stored factor. They lie in a word of `size` bytes, of which each lane has one."""

    offset: int  # of the first lane's word, in bytes from the start of the super-block
    size: int
    shift: int  # in the word
    bits: int
    low_bit: int  # of the factor


@dataclass(frozen=True)
class Digits:
    """A super-block's codes as the leading digits of bytes, each byte being a fraction of 256.

    K group q is digit q % places of the bytes of vector q // places. Multiplying a byte by the base carries its first
    digit out and leaves the others, so no division is needed.
    """

    codes: tuple[int, ...]  # that each digit stands for
    places: int  # in a byte
    vectors: int  # in a super-block

    @property
    def base(self) -> int:
        return len(self.codes)


@dataclass(frozen=True)
class PanelLayout:
    form: NormalForm
    lanes: int
    kr: int
    super_block: int
    recode: tuple[int, ...] | None = None  # what the packer stores for each of the format's codes

    @property
    def group(self) -> int:
        """The columns of a super-block that share all their factors."""
        return math.gcd(self.form.group, self.super_block)

    @property
    def codebooks(self) -> tuple[Codebook, ...]:
        return self.form.codebooks.books if self.form.codebooks else ()

    @property
    def stored(self) -> tuple[Factor, ...]:
        """The factors, and the indices of codebooks."""
        return (*self.form.factors, *(book.index for book in self.codebooks))

    @cached_property
    def digits(self) -> Digits | None:
        codes = self.form.digit_codes
        places = max(places for places in range(1, 9) if len(codes) ** places <= 256)
        if len(codes) < 2 or places * self.form.bits <= 8:
            return None
        return Digits(codes, places, -(-self.super_block // (self.kr * places)))

    @cached_property
    def k_groups(self) -> tuple[tuple[Slice, ...], ...]:
        """The slices of each of a chunk's eight K groups."""
        bits = self.form.bits
        whole, spare = divmod(8, bits)
        k_groups: list[tuple[Slice, ...]]
        k_groups = [(Slice(vector, place * bits, bits, 0),) for vector in range(bits) for place in range(whole)]
        for start in range(0, spare * bits, bits):
            cuts = ((v, max(start, v * spare), min(start + bits, (v + 1) * spare)) for v in range(bits))
            k_groups.append(tuple(Slice(v, 8 - (v + 1) * spare + a, b - a, a - start) for v, a, b in cuts if a < b))
        return tuple(k_groups)

    @property
    def far_factors(self) -> tuple[Factor, ...]:
        return tuple(factor for factor in self.form.factors if not factor.span or self.super_block % factor.span)

    @cached_property
    def fragments(self) -> dict[Factor, tuple[tuple[Fragment, ...], ...]]:
        """For each factor in a super-block, the fragments of each of its entries."""
        near = sorted((f for f in self.stored if f not in self.far_factors), key=lambda f: -f.bits)
        found: dict[Factor, tuple[tuple[Fragment, ...], ...]] = {}
        used = 0
        for factor in (f for f in near if f.bits == 8 * word_size(f)):
            size, count = word_size(factor), self.super_block // factor.span
            offsets = (self.lanes * (used + size * entry) for entry in range(count))
            found[factor] = tuple((Fragment(offset, size, 0, factor.bits, 0),) for offset in offsets)
            used += size * count
        odd = [factor for factor in near if factor not in found]
        words = _words(sum(factor.bits * self.super_block // factor.span for factor in odd))
        bit = 0
        for factor in odd:
            starts = range(bit, bit := bit + factor.bits * self.super_block // factor.span, factor.bits)
            found[factor] = tuple(self._cut(start, factor.bits, words, used) for start in starts)
        return found

    def _cut(self, start: int, bits: int, words: list[tuple[int, int]], used: int) -> tuple[Fragment, ...]:
        fragments = []
        for first, size in words:
            low, high = max(start, 8 * first), min(start + bits, 8 * (first + size))
            if low < high:
                fragments.append(Fragment(self.lanes * (used + first), size, low - 8 * first, high - low, low - start))
        return tuple(fragments)

    @cached_property
    def codes_offset(self) -> int:
        fragments = (fragment for entries in self.fragments.values() for entry in entries for fragment in entry)
        return max((fragment.offset + self.lanes * fragment.size for fragment in fragments), default=0)

    @property
    def chunk_bytes(self) -> int:
        return self.lanes * self.kr * self.form.bits

    @property
    def super_block_bytes(self) -> int:
        if self.codebooks:
            return self.codes_offset
        if self.digits:
            return self.codes_offset + self.lanes * self.kr * self.digits.vectors
        return self.codes_offset + self.super_block // CHUNK * self.chunk_bytes

    @property
    def panel_terms(self) -> list[tuple[int, int]]:
        """What a panel takes: so many bytes for each span of columns, or once where the span is 0."""
        far = ((factor.span, self.lanes * word_size(factor)) for factor in self.far_factors)
        return [(self.super_block, self.super_block_bytes), *far]

    def panel_bytes(self, k: int) -> int:
        return size_for(self.panel_terms, self.super_block, k)


def size_for(terms: Iterable[tuple[int, int]], super_block: int, k: int) -> int:
    padded = k + -k % super_block
    return sum(size * (-(-padded // span) if span else 1) for span, size in terms)


def word_size(factor: Factor) -> int:
    """The bytes of the narrowest integer that holds a stored factor."""
    return 1 if factor.bits <= 8 else 2 if factor.bits <= 16 else 4


def _words(bits: int) -> list[tuple[int, int]]:
    """(first byte, size) of the words that hold a lane's stream of bits."""
    words, first, total = [], 0, -(-bits // 8)
    while first < total:
        size = next(size for size in (4, 2, 1) if first + size <= total)
        words.append((first, size))
        first += size
    return words


@lru_cache(maxsize=512)
def panel_layout(form: NormalForm, isa: Isa, activation_block: int = 0) -> PanelLayout:
    """The layout whose super-blocks cut the fewest groups and blocks of activations, and then waste the least."""
    recode = None
    if form.codebooks and (joined := form.codebooks.joined):  # one table gives the level of the books' joined numbers
        kind: Literal["int8_table", "float_table"] = "float_table" if form.kind == "float_table" else "int8_table"
        levels = tuple(form.levels[code] for code in joined)
        form = replace(form, bits=len(joined).bit_length() - 1, levels=levels, kind=kind)
    if form.kind == "int8_table" and form.bits == 8:  # a level takes no more bits than its code
        recode = tuple(int(level) + 128 for level in form.levels)
        form = replace(form, kind="affine", levels=tuple(map(float, range(-128, 128))))
    block, probe = activation_block or form.weights, math.lcm(*_SUPER_BLOCKS, form.weights)

    def merit(layout: PanelLayout) -> tuple[int, ...]:
        super_block = layout.super_block
        waste = 64 * layout.panel_bytes(probe) // smallest(probe)
        # Digits need long super-blocks, which had better not pad a round K.
        pads = bool(layout.digits and math.lcm(_SUPER_BLOCKS[-1], form.weights) % super_block)
        return (
            math.gcd(layout.group, block),
            math.gcd(super_block, block),
            -pads,
            -waste,
            -len(layout.far_factors),
            -super_block,
        )

    def smallest(k: int) -> int:
        return isa.lanes * (k * form.bits + sum(f.bits * k // f.span for f in form.factors if f.span)) // 8

    layouts = [PanelLayout(form, isa.lanes, isa.kr, super_block, recode) for super_block in _SUPER_BLOCKS]
    if layouts[0].digits:  # which leave much of the last vector empty in super-blocks of some lengths
        least = min(layout.panel_bytes(probe) for layout in layouts)
        layouts = [layout for layout in layouts if layout.panel_bytes(probe) <= _MOST_GROWTH * least]
    return max(layouts, key=merit)
