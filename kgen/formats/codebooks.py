"""Finds the codebooks of vectors that a format's codes come from, so that a target may keep their indices."""

from typing import NamedTuple

import numpy as np

from kgen.formats.form import Codebook, Codebooks, Factor
from kgen.formats.recipe import Assemble, Join, Read, Remap, Step, sources

_WIDTHS = (4, 8, 16, 32)
_MOST_JOINED_BITS = 7


class _Rows(NamedTuple):
    """A step of the codes, as rows of a table that are picked by another step."""

    picker: Step
    rows: np.ndarray  # [indices, width]


def find_codebooks(codes: Step, weights: int, bits: int) -> tuple[Codebooks, dict[str, Step]] | None:
    """The codebooks, and the step of each one's index. None if there are none, or their indices would save nothing."""
    leaves = list(dict.fromkeys(_leaves(codes)))
    parts = [part for leaf in leaves if (part := _part(leaf, weights))]
    if len(parts) < len(leaves) or not any(isinstance(leaf, Remap) for leaf in leaves):
        return None
    shifts = np.cumsum([0, *((leaf.size - 1).bit_length() for leaf in leaves)]).tolist()
    joined: tuple[int, ...] = ()
    if codes not in leaves:
        if not 0 < shifts[-1] <= _MOST_JOINED_BITS:
            return None
        every = np.arange(1 << shifts[-1])
        given = {
            leaf: np.minimum(every % (1 << end) >> start, leaf.size - 1)
            for leaf, start, end in zip(leaves, shifts, shifts[1:], strict=False)
        }
        joined = tuple(_evaluate(codes, given).tolist())
    books, steps = [], {}
    for number, (part, shift) in enumerate(zip(parts, shifts, strict=False)):
        index = Factor(f"{number}_index", part.rows.shape[1], max(1, (len(part.rows) - 1).bit_length()))
        books.append(Codebook(index, (part.rows << shift).astype(np.uint8).tobytes()))
        steps[index.name] = part.picker
    if sum(book.index.bits / book.index.span for book in books) >= bits:
        return None
    return Codebooks(tuple(books), joined), steps


def _leaves(step: Step) -> list[Step]:
    """What is left under the steps that work weight by weight."""
    if isinstance(step, Join) or (isinstance(step, Remap) and step.width == 1):
        return [leaf for source in sources(step) for leaf in _leaves(source)]
    return [step]


def _evaluate(step: Step, given: dict[Step, np.ndarray]) -> np.ndarray:
    if step in given:
        return given[step]
    if isinstance(step, Join):
        return _evaluate(step.low, given) + step.low.size * _evaluate(step.high, given)
    assert isinstance(step, Remap)
    return np.take(step.table, _evaluate(step.source, given))


def _part(leaf: Step, weights: int) -> _Rows | None:
    if not leaf.entries or leaf.size > 256:
        return None
    repeats = weights // leaf.entries
    if isinstance(leaf, Remap):
        part = _Rows(leaf.source, np.reshape(leaf.table, (-1, leaf.width)).repeat(repeats, axis=1))
    elif repeats > 1:
        part = _Rows(leaf, np.arange(leaf.size)[:, None].repeat(repeats, axis=1))
    elif (
        isinstance(leaf, Read) and leaf.size in (2, 4) and weights % 8 == 0
    ):  # such as signs: a byte of them is an index
        bits = leaf.field.bits
        rows = np.arange(256)[:, None] >> np.arange(0, 8, bits) & leaf.size - 1
        part = _Rows(Assemble((leaf.field,), weights * bits // 8, 256), rows)
    else:
        return None
    return part if part.rows.shape[1] in _WIDTHS and part.picker.entries else None
