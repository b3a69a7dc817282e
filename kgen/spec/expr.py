"""The expression trees of fusions and format values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}


@dataclass(frozen=True)
class Number:
    value: float

    def __str__(self) -> str:
        return repr(self.value).removesuffix(".0")


@dataclass(frozen=True)
class Name:
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Binary:
    """`left operator right`, for + - * /. Negation is a product with -1."""

    operator: str
    left: "Expr"
    right: "Expr"

    def __str__(self) -> str:
        rank = _PRECEDENCE[self.operator]
        return f"{_bracketed(self.left, rank)} {self.operator} {_bracketed(self.right, rank + 1)}"


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Expr", ...]

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


@dataclass(frozen=True)
class Lookup:
    table: str
    index: "Expr"

    def __str__(self) -> str:
        return f"{self.table}[{self.index}]"


Expr = Number | Name | Binary | Call | Lookup


def _bracketed(expr: Expr, rank: int) -> str:
    return f"({expr})" if isinstance(expr, Binary) and _PRECEDENCE[expr.operator] < rank else str(expr)


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Binary(_, left, right):
            return left, right
        case Call(_, arguments):
            return arguments
        case Lookup(_, index):
            return (index,)
    return ()


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node of the tree, parents first."""
    yield expr
    for child in children(expr):
        yield from walk(child)


def substituted(expr: Expr, terms: Mapping[str, Expr]) -> Expr:
    """With each of these names replaced by its expression."""
    match expr:
        case Name(name):
            return terms.get(name, expr)
        case Binary(operator, left, right):
            return Binary(operator, substituted(left, terms), substituted(right, terms))
        case Call(function, arguments):
            return Call(function, tuple(substituted(argument, terms) for argument in arguments))
    return expr
