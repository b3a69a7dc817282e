"""Host memory for packed weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_LONGEST_RUN = 512 << 20


class _Runs:
    """Each run of memory is up to twice all before it. What is left of one is never touched, so it takes no memory."""

    def __init__(self) -> None:
        self._rest, self._given = np.empty(0, np.uint8), 0

    def take(self, size: int) -> np.ndarray:
        if size > len(self._rest):
            self._rest = _fresh(max(size, min(2 * self._given, _LONGEST_RUN)))
        taken, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        self._given += size
        return taken


_runs: ContextVar[_Runs | None] = ContextVar("runs", default=None)


@contextmanager
def side_by_side() -> Iterator[None]:
    """For the layers of a model, which live and die together. Within it, `aligned_bytes` puts them one after another.

    So small matrices lie on huge pages too, and large ones leave no page half used.
    """
    token = _runs.set(_Runs())
    try:
        yield
    finally:
        _runs.reset(token)


def aligned_bytes(size: int) -> np.ndarray:
    """Uninitialised memory on a cache line."""
    return runs.take(size) if size and (runs := _runs.get()) else _fresh(size)


def _fresh(size: int) -> np.ndarray:
    """A large one starts on a huge page, which NumPy asks the system for."""
    boundary = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    raw = np.empty(size + boundary, np.uint8)
    start = -raw.ctypes.data % boundary
    return raw[start : start + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
