"""A cache of bounded size, whose hits cost no more than a dict's."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(dict[K, V]):
    """It is emptied when it is full. Threads may share it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self._limit:
            self.clear()
        self[key] = value
        return value
