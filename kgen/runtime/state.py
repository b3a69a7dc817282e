"""Memory for a graph's state, which stays where the kernels run."""

import math
import mmap
from typing import Any, Protocol

import numpy as np


class StateBuffer(Protocol):
    """It starts with any content. Offsets count bytes."""

    array: Any  # as a run takes it among its inputs

    def copy_from(self, other: Any, size: int) -> None:
        """The first bytes of another buffer of this backend."""

    def discard(self, start: int, end: int) -> None:
        """Lets these bytes change to anything, and gives their memory back if the device can."""


class HostState:
    """A page of the system's takes memory once it is written."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        try:
            self._map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError(f"Unable to allocate {size:,} bytes") from None
        self._bytes = np.frombuffer(self._map, np.uint8)
        self.array = self._bytes.view(dtype).reshape(shape)

    def copy_from(self, other: "HostState", size: int) -> None:
        self._bytes[:size] = other._bytes[:size]

    def discard(self, start: int, end: int) -> None:
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._map.madvise(mmap.MADV_DONTNEED, start, end - start)
