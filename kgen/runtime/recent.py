"""A cache of bounded size, whose hits cost no more than a dict's."""

from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

KEPT = 256


class Recent(dict[K, V]):
    """The oldest entry goes first. Threads may share it."""

    def keep(self, key: K, value: V) -> V:
        if len(self) >= KEPT:
            with suppress(RuntimeError, StopIteration):  # another thread changed it meanwhile
                self.pop(next(iter(self)), None)
        self[key] = value
        return value
