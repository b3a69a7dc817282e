"""Where the bits of a format lie on a GPU.

Weights are cut into tiles of 16 rows by 256 columns, each of which one warp reads whole. Lane 4g + t holds what the
A operand of `mma.m16n8k16` wants from it: for each of 16 steps, rows g and g + 8 of columns 2t, 2t + 1, 2t + 8 and
2t + 9. So no weight ever moves between lanes.

Codes come first, in planes of 8, 4, 2 and 1 bits. Shifting and masking one word of each plane gives a *vector*:
several codes, one to a *cell*. The cell's width suits the decoder: 16 bits where codes are ORed into a pair of
halves, 4 where they select bytes for `prmt`, 8 where they index a table in memory.

Factors follow. A tile's row is cut into *sub-blocks* that have one scale each. The four lanes that share a row each
store and decode a quarter of its sub-blocks, and trade the results.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from kgen.formats.form import WHOLE_ROW, Factor, NormalForm, Term

ROWS = 16
DEPTH = 256
LANES = 32
_SUB_BLOCKS = (128, 64, 32, 16)
_SECTOR = 32  # bytes; weight tiles start on one
_BF16_WHOLE = 256  # bf16 holds every whole number up to this


@dataclass(frozen=True)
class CodePlane:
    width: int
    low_bit: int  # of the code
    first_word: int  # among a lane's words


@dataclass(frozen=True)
class FactorEntry:
    """One stored factor in a record."""

    factor: Factor
    index: int  # among this record's entries of that factor, along K
    half: int  # 0 for row g, 1 for row g + 8
    bit: int


@dataclass(frozen=True)
class FactorBytes:
    """Bytes [first, first + size) of each record of a kind. They lie side by side, from `offset` in the weight tile."""

    first: int
    size: int
    offset: int


@dataclass(frozen=True)
class FactorGroup:
    """The factors that 4 / owners neighbouring lanes all read."""

    owners: int
    entries: tuple[FactorEntry, ...]
    parts: tuple[FactorBytes, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


@dataclass(frozen=True)
class WeightTileLayout:
    form: NormalForm
    group: int  # weights that share their scales, the activations' included
    padded_group: int  # the columns that they take; activations are spread out to match
    sub_block: int
    cell: int
    zero: Factor | None  # subtracted from levels as they are decoded
    offsets: tuple[Term, ...]  # multiplied by sums of activations
    planes: tuple[CodePlane, ...]
    counts: tuple[tuple[Factor, int], ...]  # entries in one row of a weight tile
    records: tuple[FactorGroup, ...]
    size: int  # bytes

    @property
    def sub_blocks(self) -> int:
        return DEPTH // self.sub_block

    @property
    def lane_sub_blocks(self) -> int:
        return max(1, self.sub_blocks // 4)

    @property
    def code_words(self) -> int:
        return 4 * self.form.bits

    @property
    def can_centre(self) -> bool:
        """Whether the decoder can subtract any one level from all, with no rounding."""
        return self.cell == 16

    @property
    def fits_bytes(self) -> bool:
        """Whether every level, less any zero point, is an int8."""
        zeros = (self.zero.low, self.zero.low + 2**self.zero.bits - 1) if self.zero else (0,)
        levels = [level - zero for level in self.form.levels for zero in zeros]
        return self.form.kind != "float_table" and min(levels) >= -128 and max(levels) <= 127

    def padded_depth(self, k: int) -> int:
        return k if self.group == self.padded_group else k // self.group * self.padded_group

    def weight_tiles(self, k: int) -> int:
        """Along one row."""
        return -(-self.padded_depth(k) // DEPTH)

    def packed_bytes(self, n: int, k: int) -> int:
        return -(-n // ROWS) * self.weight_tiles(k) * self.size

    def code_position(self, plane: CodePlane, step: int, far: int, half: int, odd: int) -> tuple[int, int]:
        """(word, bit) of the code in row g + 8 * half, column 16 * step + 8 * far + 2t + odd."""
        vector, cell = {
            16: (4 * step + 2 * far + half, odd),
            8: (2 * step + far, 2 * half + odd),
            4: (step, 4 * far + 2 * odd + half),
        }[self.cell]
        word, place = divmod(vector, self.cell // plane.width)
        return plane.first_word + word, cell * self.cell + place * plane.width


@lru_cache(maxsize=256)
def weight_tile_layout(form: NormalForm, activation_block: int = 0) -> WeightTileLayout:
    group = math.gcd(form.group, activation_block) or _SUB_BLOCKS[0]
    sub_block = min(_SUB_BLOCKS, key=lambda size: -group % size)
    padded_group = group + -group % sub_block

    zero = form.zero if form.zero and _subtracts_exactly(form, form.zero) else None
    cell = 16 if zero or _subtracts_exactly(form, None) else 4 if form.bits <= 4 else 8
    planes, low_bit = [], 0
    for width in (8, 4, 2, 1):
        if form.bits & width:
            planes.append(CodePlane(width, low_bit, 4 * low_bit))
            low_bit += width

    sub_blocks = DEPTH // sub_block
    counts = {}
    for factor in form.factors:
        sharing = sub_blocks if factor.span == WHOLE_ROW else factor.span // group * padded_group // sub_block
        counts[factor] = sub_blocks // math.gcd(sharing, sub_blocks)
    records, end = _records(counts, ROWS * DEPTH * form.bits // 8)
    offsets = () if zero else form.offsets
    size = end + -end % _SECTOR
    return WeightTileLayout(
        form, group, padded_group, sub_block, cell, zero, offsets, tuple(planes), tuple(counts.items()), records, size
    )


def _subtracts_exactly(form: NormalForm, zero: Factor | None) -> bool:
    """Whether levels can be made from codes by bf16 additions that never round."""
    if form.kind != "affine":
        return False
    shifts = [form.levels[0] - z for z in ((zero.low, zero.low + 2**zero.bits - 1) if zero else (0,))]
    added = 128 if form.bits == 8 else -128  # what the decoder adds besides the shift
    return all(abs(shift + term) <= _BF16_WHOLE for shift in shifts for term in (0, 2**form.bits - 1, added))


def _records(counts: dict[Factor, int], offset: int) -> tuple[tuple[FactorGroup, ...], int]:
    records = []
    for owners in (4, 2, 1):
        entries, bit = [], 0
        for factor in sorted((f for f in counts if min(counts[f], 4) == owners), key=lambda f: -f.bits):
            for index in range(counts[factor] // owners):
                for half in range(2):
                    entries.append(FactorEntry(factor, index, half, bit))
                    bit += factor.bits
        parts, first, size = [], 0, -(-bit // 8)
        while first < size:
            width = next(width for width in (4, 2, 1) if first + width <= size)
            parts.append(FactorBytes(first, width, offset))
            first, offset = first + width, offset + width * 8 * owners
        if entries:
            records.append(FactorGroup(owners, tuple(entries), tuple(parts)))
    return tuple(records), offset
