"""C that looks a super-block's codes up in their codebooks.

A row of a codebook is kept as words like a lane's, with a byte for each column of a K group. Where codes are narrow,
several K groups share a word.
"""

from collections import defaultdict

import numpy as np

from kgen.emitters.c.decoders import shifted, stored_bits
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.packing.formats import PanelLayout
from kgen.emitters.literals import table
from kgen.formats.form import Codebook, Factor

_MOST_PERMUTES = 3  # that are quicker than a lookup for each lane
_PIECE = 16  # the entries that `look_up_floats` may read


class Lookups:
    """The tables; the indices that are first stored, as `indices[i]`; and the statements that set `k_groups`."""

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        self.layout, self.isa = layout, isa
        self.tables: list[str] = []
        self.indices: list[str] = []
        self.statements: list[str] = []
        self._places = 8 // layout.form.bits  # the K groups in a word
        self._permutes: dict[str, int] = {}
        for number, book in enumerate(layout.codebooks):
            for word, entries in enumerate(self._words(book)):
                name, pieces = f"codebook{number}_{word}", _pieces(entries, isa)
                self._permutes[name] = len(pieces)
                self.tables.append(table("uint32_t", name, map(hex, np.ravel(pieces or entries).tolist())))
        for k_group in range(layout.super_block // layout.kr):
            self._set(k_group)

    def _words(self, book: Codebook) -> np.ndarray:
        """[words of a row, every index]."""
        rows = np.frombuffer(book.rows, np.uint8).reshape(-1, book.index.span)
        if self.layout.recode:
            rows = np.take(self.layout.recode, rows).astype(np.uint8)
        k_groups = rows.view("<u4").T
        words = np.zeros((-(-len(k_groups) // self._places), 1 << book.index.bits), np.uint32)
        for k_group, column in enumerate(k_groups):
            words[k_group // self._places, : len(rows)] |= column << k_group % self._places * self.layout.form.bits
        return words

    def _read(self, name: str, factor: Factor, column: int) -> str:
        index = stored_bits(self.layout, factor, column)
        if count := self._permutes[name]:
            size = self.isa.table_floats
            parts = (shifted(index, -piece * (size.bit_length() - 1)) for piece in range(count))
            return " ^ ".join(f"PICK({name} + {_PIECE * piece}, {part})" for piece, part in enumerate(parts))
        if factor.bits == 8:
            (fragment,) = self.layout.fragments[factor][column // factor.span]
            return f"look_up_words({name}, super_block + {fragment.offset}, 1)"
        if index not in self.indices:
            self.indices.append(index)
        return f"look_up_words({name}, indices[{self.indices.index(index)}], 4)"

    def _set(self, k_group: int) -> None:
        bits, kr = self.layout.form.bits, self.layout.kr
        by_place = defaultdict(list)  # words that have this K group at the same place are joined first
        for number, book in enumerate(self.layout.codebooks):
            word, place = divmod(k_group % (book.index.span // kr), self._places)
            name = f"row{number}_{k_group - place}"
            if not place:
                words = self._read(f"codebook{number}_{word}", book.index, kr * k_group)
                self.statements.append(f"const vu {name} = {words};")
            by_place[place, self._places > 1 and book.index.span > kr].append(name)
        terms = []
        for (place, has_others), names in by_place.items():
            joined = f"({' | '.join(names)})" if len(names) > 1 else names[0]
            mask = ((1 << bits) - 1) * 0x01010101
            terms.append(f"({shifted(joined, -place * bits)} & 0x{mask:08X})" if has_others else joined)
        self.statements.append(f"k_groups[{k_group}][0] = {' | '.join(terms)};")


def _pieces(words: np.ndarray, isa: Isa) -> list[np.ndarray]:
    """Tables that fit in a register, for a few bits of the index each, whose exclusive or is the word; or none.

    There are such tables if each bit of the index flips its own bits of the word, as with signs and their parity.
    """
    size, every = isa.table_floats, np.arange(len(words))
    starts = range(0, len(words).bit_length() - 1, size.bit_length() - 1) if size else range(0)
    if not 0 < len(starts) <= _MOST_PERMUTES:
        return []
    pieces = [words[(np.arange(_PIECE) % size << start) % len(words)] ^ words[0] * bool(start) for start in starts]
    picked = [piece[(every >> start) % size] for piece, start in zip(pieces, starts, strict=True)]
    return pieces if np.array_equal(np.bitwise_xor.reduce(picked), words) else []
