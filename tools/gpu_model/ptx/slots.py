"""Gives each operand a slot: a register's is its index, a constant's is the complement of its index."""

import re

from ..codes import SPECIALS
from .module import literal

_RANGE = re.compile(r"([\w$%]+)<(\d+)>")
_OFFSET = re.compile(r"([^+-]+)(?:\+?(-?\w+))?")


class Slots:
    def __init__(self) -> None:
        self.names = {f"%{name}": slot for slot, name in enumerate(SPECIALS)} | {"_": 0}
        self.count = len(SPECIALS)
        self.predicates: set[int] = set()
        self.constants: dict[tuple[str, int], int] = {}  # a symbol or "", and what is added to it
        self.symbols: dict[str, tuple[str, int]] = {}
        self._shadowed: list[dict[str, int | None]] = [{}]
        self._scoped: dict[tuple[int, str, bool], int] = {}
        self.names["WARP_SZ"] = self.constant(32)

    def open_scope(self) -> None:
        self._shadowed.append({})

    def close_scope(self) -> None:
        for name, slot in self._shadowed.pop().items():
            if slot is None:
                del self.names[name]
            else:
                self.names[name] = slot

    def fresh(self) -> int:
        self.count += 1
        return self.count - 1

    def declare(self, declaration: str) -> None:
        """Takes the text after `.reg`. Scopes of one depth never overlap, so they share the slots of their names."""
        is_predicate = ".pred" in declaration
        shadowed = self._shadowed[-1]
        for item in re.findall(r"[\w$%<>]+", re.sub(r"\.\w+", "", declaration)):
            numbered = _RANGE.fullmatch(item)
            for name in [f"{numbered[1]}{i}" for i in range(int(numbered[2]))] if numbered else [item]:
                key = (len(self._shadowed), name, is_predicate)
                slot = self._scoped[key] = self._scoped.get(key) or self.fresh()
                shadowed.setdefault(name, self.names.get(name))
                self.names[name] = slot
                if is_predicate:
                    self.predicates.add(slot)

    def constant(self, value: int, symbol: str = "") -> int:
        return self.constants.setdefault((symbol, value % 2**64), ~len(self.constants))

    def value(self, text: str, float_bits: int = 32) -> int:
        """The slot of a register, a number, or a variable's address with any offset."""
        if text in self.names:
            return self.names[text]
        parts = _OFFSET.fullmatch(text)
        if parts and parts[1] in self.symbols:
            symbol, base = self.symbols[parts[1]]
            return self.constant(base + literal(parts[2] or "0"), symbol)
        return self.constant(literal(text, float_bits))

    def address(self, text: str) -> list[int]:
        """A base, an offset, and a tensor's coordinates if there are any."""
        address, *coordinates = re.sub(r"[][{}\s]", "", text).split(",")
        base, _, offset = address.partition("+")
        return [self.value(base), self.constant(literal(offset or "0")), *map(self.value, coordinates)]
