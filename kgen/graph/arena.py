"""Packs buffers into one arena, sharing memory between those that are never alive at once."""

from collections.abc import Sequence
from typing import NamedTuple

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
    sizes = [-(-buffer.bytes // ALIGNMENT) * ALIGNMENT for buffer in buffers]
    neighbours: list[list[int]] = [[] for _ in buffers]
    live: list[int] = []
    most = 0
    for index in sorted(range(len(buffers)), key=lambda index: buffers[index].first):
        live = [other for other in live if buffers[other].last >= buffers[index].first]
        for other in live:
            neighbours[other].append(index)
        neighbours[index] += live
        live.append(index)
        most = max(most, sum(sizes[other] for other in live))
    offsets: dict[int, int] = {}
    for index in sorted(range(len(buffers)), key=lambda index: (-sizes[index], buffers[index].first)):
        start = 0
        for begin, size in sorted((offsets[other], sizes[other]) for other in neighbours[index] if other in offsets):
            if start + sizes[index] <= begin:
                break
            start = max(start, begin + size)
        offsets[index] = start
    total = max((offsets[index] + size for index, size in enumerate(sizes)), default=0)
    return Arena([offsets[index] for index in range(len(buffers))], total, most)
