"""Packs buffers into one arena, sharing memory between those that are never alive at once."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from kgen.ir.dims import Dim, Symbolic, nominal
from kgen.ir.size_program import SizeOperation, SizeProgram

ALIGNMENT = 64
_MOST_NOMINAL_BYTES = 2**48  # so that sums of them fit in 64 bits


class Lifetime(NamedTuple):
    bytes: Dim
    first: int  # the first and the last call that touch the buffer
    last: int


class Arena(NamedTuple):
    """In registers of a size program."""

    offsets: list[int]
    bytes: int


def plan_arena(buffers: Sequence[Lifetime], program: SizeProgram) -> Arena:
    """One packing for all sizes.

    The buffers are packed once, with every symbol large, since that is when memory counts. At other sizes they keep
    their order: each starts where the highest one ends that lay below it and is alive with it.
    """
    typical = [min(max(nominal(b.bytes), isinstance(b.bytes, Symbolic)), _MOST_NOMINAL_BYTES) for b in buffers]
    sizes = _aligned(np.array(typical, np.int64))
    first, last = np.array([buffer[1:] for buffer in buffers], np.int64).reshape(-1, 2).T
    order = np.lexsort((sizes, _first_fit(sizes, first, last)))
    first, last = first[order], last[order]

    offsets, ends = [0] * len(buffers), list[int]()
    beneath: list[int] = []  # for each buffer, a bit for each that is below it at all sizes

    def above(others: Sequence[int]) -> tuple[int, int]:
        """The register of the highest end among `others`, and the bits of all that lie below it."""
        highest, covered = [], 0
        for other in reversed(others):
            if not covered >> other & 1:
                highest.append(ends[other])
                covered |= beneath[other] | 1 << other
        tops = sorted(set(highest)) or [program.register(0)]
        return reduce(lambda a, b: program.apply(SizeOperation.MAXIMUM, a, b), tops), covered

    for place, index in enumerate(order):
        offsets[index], covered = above(_alive_with(place, first, last).tolist())
        length = program.register((buffers[index].bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)
        ends.append(program.apply(SizeOperation.ADD, offsets[index], length))
        beneath.append(covered)
    return Arena(offsets, above(range(len(ends)))[0])


def live_bytes(buffers: Sequence[Lifetime]) -> int:
    """The most that is alive at once, which no packing can go below. The sizes are numbers."""
    sizes, first, last = np.array(buffers, np.int64).reshape(-1, 3).T
    changes = np.zeros(last.max(initial=0) + 2, np.int64)
    np.add.at(changes, first, _aligned(sizes))
    np.subtract.at(changes, last + 1, _aligned(sizes))
    return int(changes.cumsum().max())


def _aligned(sizes: np.ndarray) -> np.ndarray:
    return -(-sizes // ALIGNMENT) * ALIGNMENT


def _alive_with(index: int, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Of the buffers before `index`."""
    return np.flatnonzero((first[:index] <= last[index]) & (last[:index] >= first[index]))


def _first_fit(sizes: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The offsets. The largest buffer goes first, each to the lowest gap that is free for all of its life."""
    order = np.lexsort((first, -sizes))
    sizes, first, last = sizes[order], first[order], last[order]
    starts = np.zeros_like(sizes)
    for index, size in enumerate(sizes):
        others = _alive_with(index, first, last)
        others = others[np.argsort(starts[others], kind="stable")]
        free_from = np.maximum.accumulate(np.append(0, starts[others] + sizes[others]))
        fits = np.append(free_from[:-1] + size <= starts[others], True)
        starts[index] = free_from[fits.argmax()]
    return starts[np.argsort(order)]
