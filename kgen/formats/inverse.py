"""Runs the steps of a recipe backwards: from the codes and factors that are wanted to the bits of the fields."""

from functools import lru_cache

import numpy as np

from kgen.formats.definition import Patterns, disassemble
from kgen.formats.recipe import Assemble, Concat, Join, Read, Remap, Step, sources, step_dtype
from kgen.spec.format_layout import Field


def fields_of(step: Step) -> list[Field]:
    return [step.field] if isinstance(step, Read) else [f for source in sources(step) for f in fields_of(source)]


@lru_cache(maxsize=1024)
def reachable(step: Step) -> np.ndarray:
    """The results that every entry of a step can be given, whatever its neighbours are. Not for float32 bits.

    An operand that several entries share is held at one value. Vectors are taken as if their entries were free.
    """
    match step:
        case Join(low, high):
            lows, highs = (reachable(s) if s.entries == step.entries else reachable(s)[-1:] for s in (low, high))
            return np.add.outer(highs * low.size, lows).ravel()
        case Remap(source, table, _, width):
            return np.unique(np.reshape(table, (-1, width))[reachable(source)])
        case Concat(fragments):
            values, counts = np.unique(
                np.concatenate([reachable(fragment) for fragment in fragments]), return_counts=True
            )
            return values[counts == len(fragments)] if (counts == len(fragments)).sum() > 1 else values
    return np.arange(step.size)


@lru_cache(maxsize=1024)
def preimages(step: Remap) -> np.ndarray:
    """For each result, the first source that gives it, or else that gives the next one above it."""
    options = reachable(step.source)
    results, first = np.unique(np.array(step.table)[options], return_index=True)
    return (
        options[first].take(np.searchsorted(results, np.arange(step.size)), mode="clip").astype(step_dtype(step.source))
    )


def invert(step: Step, wanted: np.ndarray, sizes: np.ndarray | None = None) -> Patterns:
    """The fields for which a step gives `wanted` [rows, blocks, entries], or as near as they can.

    `sizes` are small whole numbers for the same entries. If a table of signs lacks the row, the least has to change.
    """
    match step:
        case Read(field):
            return {field.name: np.minimum(wanted, 2) if field.type == "trit" else wanted}
        case Assemble(fragments):
            return disassemble(list(fragments), wanted)
        case Join(low, high):
            upper = wanted // low.size if high.size > 1 else np.zeros_like(wanted)
            lower = wanted - upper * low.size if high.size > 1 else wanted
            first, second = (
                invert(source, _first_of_each(part, source), sizes if source.entries == step.entries else None)
                for source, part in ((low, lower), (high, upper))
            )
            return first | second
        case Concat(steps):
            patterns: Patterns = {}
            ends = np.cumsum([fragment.entries for fragment in steps])
            for fragment, share in zip(steps, np.split(wanted, ends[:-1], axis=-1), strict=True):
                fits = fragment.size >= step.size
                patterns |= invert(fragment, share if fits else np.minimum(share, fragment.size - 1))
            return patterns
    if step.width == 1:
        return invert(step.source, preimages(step).take(wanted, mode="clip"), sizes)
    options = reachable(step.source)
    rows = np.reshape(step.table, (-1, step.width))[options].astype(np.float32)
    vectors = wanted.reshape(-1, step.width).astype(np.float32)
    if sizes is not None and holds_signs(step):
        costs = sizes.reshape(vectors.shape).astype(np.float32)
        nearest = (costs @ (rows * rows).T - 2 * (costs * vectors) @ rows.T).argmin(axis=1)
    else:
        nearest = _nearest_rows(vectors, rows)
    return invert(step.source, options[nearest].reshape(*wanted.shape[:2], -1))


def holds_signs(step: Remap) -> bool:
    return len(set(step.table)) == 2


def _nearest_rows(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    result, step = np.empty(len(vectors), np.intp), max(1, (1 << 18) // len(rows))
    halves = (rows * rows).sum(axis=1) / 2
    for start in range(0, len(vectors), step):
        result[start : start + step] = (halves - vectors[start : start + step] @ rows.T).argmin(axis=1)
    return result


def _first_of_each(wanted: np.ndarray, step: Step) -> np.ndarray:
    return wanted[..., :: wanted.shape[-1] // step.entries] if step.entries else wanted[:, :1, :1]
