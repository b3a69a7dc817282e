"""The KV cache: one pool of pages for all of a model's sequences, which grows and shrinks with them."""

import heapq
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kgen.llm.builder import PAGE
from kgen.runtime.backend import Backend
from kgen.runtime.state import StateBuffer

_LEAST_PAGES = 4
_SPARE_BYTES = 16 << 20  # of free pages that are kept: fresh memory costs a page fault for every 4 KiB


class PagePool:
    """A page has the same number in each array. The lowest free page is taken first, so that the top comes free."""

    def __init__(self, backend: Backend, rows: Mapping[str, tuple[np.dtype, tuple[int, ...]]]) -> None:
        """`rows` has, for each array, the type and shape of what a token takes."""
        self._backend, self._rows = backend, rows
        self._bytes = {name: PAGE * math.prod(shape) * dtype.itemsize for name, (dtype, shape) in rows.items()}
        self.page_bytes = sum(self._bytes.values())
        self.capacity = 0
        self.arrays: dict[str, Any] = {}
        self._buffers: dict[str, StateBuffer] = {}
        self._top = 0  # no page from here on is in use
        self._free: list[int] = []  # a heap of those below the top
        self._spare: set[int] = set()  # free pages that still have their memory

    @property
    def used(self) -> int:
        return self._top - len(self._free)

    def take(self, count: int) -> list[int]:
        """If there is no memory for them, this raises and takes none."""
        reused = min(count, len(self._free))
        top = self._top + count - reused
        if top > self.capacity:
            self._resize(top)
        pages = [*(heapq.heappop(self._free) for _ in range(reused)), *range(self._top, top)]
        self._top = top
        self._spare.difference_update(pages)
        return pages

    def give_back(self, pages: Iterable[int]) -> None:
        self._spare.update(pages := list(pages))
        self._free = sorted([*self._free, *pages])
        while self._free and self._free[-1] == self._top - 1:
            self._top = self._free.pop()
        kept = _SPARE_BYTES // max(self.page_bytes, 1)
        if self.capacity > 4 * max(self._top + kept, _LEAST_PAGES):
            self._resize(self._top + kept)
        if len(self._spare) > kept:
            self._spare = set(sorted(self._spare)[:kept])
            self._discard_free()

    def _resize(self, least: int) -> None:
        """To a power of two, so that growing copies a page about once. One array at a time is held twice."""
        capacity = 1 << (max(least, _LEAST_PAGES) - 1).bit_length()
        self.capacity = min(self.capacity, capacity)  # which every array holds, should this be cut short
        for name, (dtype, shape) in self._rows.items():
            buffer = self._backend.state_buffer((capacity * PAGE, *shape), dtype)
            if name in self._buffers:
                buffer.copy_from(self._buffers[name], self._top * self._bytes[name])
            self._buffers[name], self.arrays[name] = buffer, buffer.array
        self.capacity = capacity
        self._spare = set()
        if self._free:
            self._discard_free()

    def _discard_free(self) -> None:
        pages = sorted({*self._free, *range(self._top, self.capacity)} - self._spare)
        for _, group in itertools.groupby(enumerate(pages), lambda pair: pair[1] - pair[0]):
            run = [page for _, page in group]
            for name, buffer in self._buffers.items():
                buffer.discard(run[0] * self._bytes[name], (run[-1] + 1) * self._bytes[name])
