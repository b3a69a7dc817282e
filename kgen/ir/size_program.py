"""Symbolic sizes as a list of integer steps, which C evaluates in microseconds."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce

from kgen.ir.dims import Assumption, Atom, Dim, Symbolic

_INT64 = range(-(2**63), 2**63)


class SizeOperation(IntEnum):
    """A step's operands are earlier registers, but a CONSTANT's first is its value. REQUIRE fails unless a >= b."""

    CONSTANT = 0
    ADD = 1
    MULTIPLY = 2
    FLOOR_DIVIDE = 3
    MINIMUM = 4
    MAXIMUM = 5
    REQUIRE = 6


_FUNCTIONS: dict[SizeOperation, Callable[[int, int], int]] = {
    SizeOperation.ADD: operator.add,
    SizeOperation.MULTIPLY: operator.mul,
    SizeOperation.FLOOR_DIVIDE: operator.floordiv,
    SizeOperation.MINIMUM: min,
    SizeOperation.MAXIMUM: max,
}
_ATOMS = {"floordiv": SizeOperation.FLOOR_DIVIDE, "min": SizeOperation.MINIMUM, "max": SizeOperation.MAXIMUM}


def _result(operation: SizeOperation, a: int, b: int) -> int | None:
    """None if the step fails."""
    if operation == SizeOperation.REQUIRE:
        return a if a >= b else None
    if operation == SizeOperation.FLOOR_DIVIDE and not b:
        return None
    value = _FUNCTIONS[operation](a, b)
    return value if value in _INT64 else None


class SizeProgram:
    """The first registers hold the symbols, and each step fills the next. Equal steps share one register.

    It refuses the sizes at which a requirement fails, a step overflows 64 bits, or a divisor is 0.
    """

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = tuple(symbols)
        self.steps: dict[tuple[SizeOperation, int, int], int] = {}  # in order, each with its register
        self._registers: dict[Dim, int] = {}
        self._constants: dict[int, int] = {}  # by register

    def copy(self) -> SizeProgram:
        """One that can be extended, and has the same registers."""
        other = copy.copy(self)
        other.steps, other._registers, other._constants = {**self.steps}, {**self._registers}, {**self._constants}
        return other

    def __len__(self) -> int:
        return len(self.symbols) + len(self.steps)

    def register(self, size: Dim) -> int:
        if (found := self._registers.get(size)) is None:
            if isinstance(size, Symbolic):
                terms = [self._term(term, count) for term, count in sorted(size.terms, key=str)]
                found = reduce(lambda a, b: self.apply(SizeOperation.ADD, a, b), terms)
            else:
                if (value := int(size)) not in _INT64:
                    return self.apply(SizeOperation.REQUIRE, self.register(0), self.register(1))
                found = self.steps.setdefault((SizeOperation.CONSTANT, value, 0), len(self))
                self._constants[found] = value
            self._registers[size] = found
        return found

    def _term(self, term: Sequence[str | Atom], count: int) -> int:
        factors = [
            self.symbols.index(atom)
            if isinstance(atom, str)
            else self.apply(_ATOMS[atom.operation], self.register(atom.a), self.register(atom.b))
            for atom in term
        ]
        return reduce(lambda a, b: self.apply(SizeOperation.MULTIPLY, a, b), [*factors, self.register(count)])

    def apply(self, operation: SizeOperation, a: int, b: int) -> int:
        """The register of an operation on two registers."""
        left, right = self._constants.get(a), self._constants.get(b)
        if left is not None and right is not None and (value := _result(operation, left, right)) is not None:
            return self.register(value)
        neutral = {SizeOperation.ADD: 0, SizeOperation.MULTIPLY: 1}.get(operation)
        if neutral is not None and neutral in (left, right):
            return a if right == neutral else b
        return self.steps.setdefault((operation, a, b), len(self))

    def require(self, assumption: Assumption) -> None:
        size, relation = self.register(assumption.size), assumption.relation
        if relation != ">=":  # a size is 0 if the lesser of it and its negative is, and otherwise the greater is not
            extreme = SizeOperation.MINIMUM if relation == "==" else SizeOperation.MAXIMUM
            size = self.apply(extreme, size, self.register(-assumption.size))
        self.apply(SizeOperation.REQUIRE, size, self.register(int(relation == "!=")))

    def evaluate(self, sizes: Sequence[int]) -> list[int] | None:
        """Every register, from the symbols' values. None if it refuses them."""
        registers = list(sizes)
        for operation, a, b in self.steps:
            value = a if operation == SizeOperation.CONSTANT else _result(operation, registers[a], registers[b])
            if value is None:
                return None
            registers.append(value)
        return registers
