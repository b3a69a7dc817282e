"""Sizes that depend on symbolic dimensions, such as `batch * (seq + 1)`.

A size is an int or a polynomial in a canonical form, so equal sizes usually compare equal. What cannot be proved is
assumed and recorded, and a graph or a plan is used only for input shapes that bear its assumptions out.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from kgen.errors import ModelError

NOMINAL = 1024  # what a symbol counts as, where sizes are only put in order

_OPERATIONS: dict[str, Callable[[int, int], int]] = {"floordiv": operator.floordiv, "min": min, "max": max}


@dataclass(frozen=True)
class Atom:
    """A factor that is no polynomial."""

    operation: Literal["floordiv", "min", "max"]
    a: Dim
    b: Dim

    def __str__(self) -> str:
        return f"(({self.a})//({self.b}))" if self.operation == "floordiv" else f"{self.operation}({self.a}, {self.b})"


_Term = tuple[str | Atom, ...]


@dataclass(frozen=True)
class Symbolic:
    terms: frozenset[tuple[_Term, int]]

    def __add__(self, other: Dim) -> Dim:
        return _total([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _total((tuple(sorted(a + b, key=str)), m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    @property
    def name(self) -> str:
        """Of the symbol, if the size is just one; otherwise ""."""
        (term, count), *others = self.terms
        return term[0] if not others and count == len(term) == 1 and isinstance(term[0], str) else ""

    def __repr__(self) -> str:
        parts = ("*".join([*([str(n)] if n != 1 or not term else []), *map(str, term)]) for term, n in self.terms)
        return "+".join(sorted(parts, reverse=True)).replace("+-", "-")


Dim = int | Symbolic
Shape = tuple[Dim, ...]


def symbol(name: str) -> Symbolic:
    return _lone(name)


def _lone(factor: str | Atom) -> Symbolic:
    return Symbolic(frozenset({((factor,), 1)}))


def _terms(size: Dim) -> Iterable[tuple[_Term, int]]:
    return size.terms if isinstance(size, Symbolic) else [((), int(size))]


def _total(terms: Iterable[tuple[_Term, int]]) -> Dim:
    sums: dict[_Term, int] = {}
    for term, count in terms:
        sums[term] = sums.get(term, 0) + count
    kept = {term: count for term, count in sums.items() if count}
    return Symbolic(frozenset(kept.items())) if any(kept) else kept.get((), 0)


def _divide(top: Dim, bottom: Dim) -> Dim:
    if bottom == 0:
        raise ModelError("a size is divided by 0")
    dividend, divisor = list(_terms(top)), list(_terms(bottom))
    if len(divisor) == 1:
        factors, count = Counter(divisor[0][0]), divisor[0][1]
        if all(n % count == 0 and Counter(term) >= factors for term, n in dividend):
            return _total((tuple((Counter(term) - factors).elements()), n // count) for term, n in dividend)
        if not factors and all(n % count == 0 for term, n in dividend if term):
            return _total((term, n // count) for term, n in dividend)
    return 1 if top == bottom else _lone(Atom("floordiv", top, bottom))


def ceil_div(top: Dim, bottom: int) -> Dim:
    return (top + (bottom - 1)) // bottom


def minimum(a: Dim, b: Dim) -> Dim:
    """Unlike `least`, it assumes nothing."""
    return a if _is_never_negative(b - a) else b if _is_never_negative(a - b) else _lone(Atom("min", a, b))


def maximum(a: Dim, b: Dim) -> Dim:
    """Unlike `greatest`, it assumes nothing."""
    return a if _is_never_negative(a - b) else b if _is_never_negative(b - a) else _lone(Atom("max", a, b))


def _is_never_negative(size: Dim) -> bool:
    """Whether that is plain to see, given that no symbol is."""

    def holds(atom: str | Atom) -> bool:
        return isinstance(atom, str) or (any if atom.operation == "max" else all)(
            map(_is_never_negative, (atom.a, atom.b))
        )

    return all(count >= 0 and all(map(holds, term)) for term, count in _terms(size))


def size_of(size: Dim, sizes: Mapping[str, int]) -> int:
    """Raises ZeroDivisionError where the size has no value."""
    if not isinstance(size, Symbolic):
        return size
    total = 0
    for term, value in size.terms:
        for atom in term:
            if isinstance(atom, str):
                value *= sizes[atom]
            else:
                value *= _OPERATIONS[atom.operation](size_of(atom.a, sizes), size_of(atom.b, sizes))
        total += value
    return total


def symbols_of(sizes: object) -> Iterator[str]:
    """Those of a size, or of all the sizes within tuples. Anything else has none."""
    if isinstance(sizes, tuple):
        for size in sizes:
            yield from symbols_of(size)
    elif isinstance(sizes, Symbolic):
        for atom in (atom for term, _ in sizes.terms for atom in term):
            yield from [atom] if isinstance(atom, str) else symbols_of((atom.a, atom.b))


def renamed(size: Dim, names: Mapping[str, str]) -> Dim:
    """With other names for its symbols."""

    def factor(atom: str | Atom) -> Dim:
        if isinstance(atom, str):
            return symbol(names[atom])
        return _lone(Atom(atom.operation, renamed(atom.a, names), renamed(atom.b, names)))

    return sum(count * volume(map(factor, term)) for term, count in _terms(size))


def nominal(size: Dim) -> int:
    return size_of(size, defaultdict(lambda: NOMINAL)) if isinstance(size, Symbolic) else size


def shape_of(shape: Iterable[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size_of(size, sizes) for size in shape)


def volume(shape: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in shape:
        total = total * size
    return total


class NeedsSizes(ModelError):
    """The graph can be built only once the input shapes are known."""


def fixed(size: Dim) -> int:
    if isinstance(size, Symbolic):
        raise NeedsSizes(f"the size {size} must be known")
    return int(size)


@dataclass(frozen=True)
class Assumption:
    size: Symbolic
    relation: str  # to 0: "==", "!=" or ">="

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            value = size_of(self.size, sizes)
        except ZeroDivisionError:
            return False
        return _related(value, self.relation)


def _related(value: int, relation: str) -> bool:
    return {"==": value == 0, "!=": value != 0, ">=": value >= 0}[relation]


_assumed: ContextVar[set[Assumption] | None] = ContextVar("assumed", default=None)


@contextmanager
def assuming() -> Iterator[set[Assumption]]:
    """Collects what is assumed while a graph is built."""
    assumptions: set[Assumption] = set()
    token = _assumed.set(assumptions)
    try:
        yield assumptions
    finally:
        _assumed.reset(token)


def assume(size: Dim, relation: str) -> bool:
    """Whether `size` stands in `relation` to 0. A symbolic size is taken to."""
    if not isinstance(size, Symbolic):
        return _related(size, relation)
    is_plain = all(count > 0 and all(isinstance(atom, str) for atom in term) for term, count in size.terms)
    is_proved = is_plain and (relation == ">=" or (relation == "!=" and any(not term for term, _ in size.terms)))
    if not is_proved and (assumptions := _assumed.get()) is not None:
        assumptions.add(Assumption(size, relation))
    return True


def same(a: Dim, b: Dim) -> bool:
    return a == b or assume(a - b, "==")


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b. Unless it is plain, a symbolic size is assumed to lie above 0 and 1 and below other numbers."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    if isinstance(a, int):
        guess = a <= 1
    elif isinstance(b, int):
        guess = b > 1
    else:
        gap = b - a
        guess = gap >= 0 if isinstance(gap, int) else sum(count for term, count in gap.terms if term) >= 0
    assume(b - a if guess else a - b, ">=")
    return guess


def least(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b


def greatest(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a
