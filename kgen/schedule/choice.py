"""A problem's sizes, and one way to run it."""

from dataclasses import dataclass
from typing import NamedTuple


class Shape(NamedTuple):
    """A dequantize has m = 1, and an elementwise op k = 1."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"M={self.m},N={self.n},K={self.k}"


@dataclass(frozen=True)
class Choice:
    """A skeleton or library routine, with its settings. Tuning records store it as its `str`."""

    kernel: str
    settings: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(kernel: str, **settings: int) -> "Choice":
        return Choice(kernel, tuple(settings.items()))

    def __getitem__(self, setting: str) -> int:
        return dict(self.settings)[setting]

    def __str__(self) -> str:
        return " ".join([self.kernel, *(f"{name}={value}" for name, value in self.settings)])
