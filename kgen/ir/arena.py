"""Packs buffers into one arena, sharing memory between those that are never alive at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ALIGNMENT = 64


class Lifetime(NamedTuple):
    bytes: int
    first: int  # the first and the last call that touch the buffer
    last: int


class Arena(NamedTuple):
    offsets: list[int]
    bytes: int
    live_bytes: int  # the most that is alive at once, which no packing can go below


def plan_arena(buffers: Sequence[Lifetime]) -> Arena:
    """The largest buffer goes first, each to the lowest gap that is free for all of its life."""
    sizes, first, last = np.array(buffers, np.int64).reshape(-1, 3).T
    sizes = -(-sizes // ALIGNMENT) * ALIGNMENT
    changes = np.zeros(last.max(initial=0) + 2, np.int64)
    np.add.at(changes, first, sizes)
    np.subtract.at(changes, last + 1, sizes)

    order = np.lexsort((first, -sizes))
    sizes, first, last = sizes[order], first[order], last[order]
    starts = np.zeros_like(sizes)
    for index, size in enumerate(sizes):
        others = np.flatnonzero((first[:index] <= last[index]) & (last[:index] >= first[index]))
        others = others[np.argsort(starts[others], kind="stable")]
        free_from = np.maximum.accumulate(np.append(0, starts[others] + sizes[others]))
        fits = np.append(free_from[:-1] + size <= starts[others], True)
        starts[index] = free_from[fits.argmax()]
    return Arena(starts[np.argsort(order)].tolist(), int((starts + sizes).max(initial=0)), int(changes.cumsum().max()))
