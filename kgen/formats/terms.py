"""Expands a format's value into a sum of products, one of which holds the code."""

from dataclasses import dataclass, replace

import numpy as np

from kgen.formats.listing import IrreducibleError, Listing, combine, list_values
from kgen.formats.recipe import Assemble, Concat, Read, Step
from kgen.spec.expr import Binary, Call, Expr, Name, Number, children
from kgen.spec.format_layout import FLOAT_BITS, SMALL_FLOATS
from kgen.spec.format_value import ASSEMBLERS, Scope

_MOST_OFFSETS = 8


@dataclass(frozen=True)
class Monomial:
    constant: float
    shared: tuple[Expr, ...]  # factors that several weights share, sorted by their text
    code: Listing | None = None  # the factor that each weight has to itself


class Expander:
    """With `greedy`, whatever has no float field is listed whole, though that takes shared fields into the code."""

    def __init__(self, scope: Scope, greedy: bool) -> None:
        self.scope = scope
        self.greedy = greedy

    def float_step(self, expr: Expr) -> tuple[str, Step] | None:
        """The type and bits of an expression that is one float, shared by several weights."""
        scope, expr = self.scope, self.scope.resolve(expr)
        if scope.entries(expr) == scope.weights > 1:
            return None
        match expr:
            case Name(name) if scope.fields[name].is_float and scope.fields[name].type not in SMALL_FLOATS:
                return scope.fields[name].type, Read(scope.fields[name])
            case Call(function, arguments) if function in ASSEMBLERS:
                fragments = tuple(scope.fields[str(argument)] for argument in arguments)
                return function, Assemble(fragments, scope.entries(expr), 1 << FLOAT_BITS[function])
            case Call("concat", arguments):
                found = [fragment for argument in arguments if (fragment := self.float_step(argument))]
                if len(found) == len(arguments) and len({kind for kind, _ in found}) == 1:
                    return found[0][0], Concat(tuple(step for _, step in found))
        return None

    def expand(self, written: Expr) -> list[Monomial]:
        expr = self.scope.resolve(written)
        if self.float_step(expr):
            return [Monomial(1.0, (self._plainest(written),))]
        if isinstance(expr, Binary) and expr.operator == "/":
            reciprocal = Monomial(1.0, (Binary("/", Number(1.0), self._plainest(expr.right)),))
            return [_multiply(written, product, reciprocal) for product in self.expand(expr.left)]
        if isinstance(expr, Binary) and (expr.operator == "*" or not self._is_listed_whole(expr)):
            left, right = self.expand(expr.left), self.expand(expr.right)
            if expr.operator == "*":
                return self._collect(written, [_multiply(written, a, b) for a in left for b in right])
            sign = -1 if expr.operator == "-" else 1
            return self._collect(written, left + [replace(b, constant=sign * b.constant) for b in right])
        listing = list_values(self.scope, written)
        if listing.step is None:
            return [Monomial(float(listing.values[0]), ())]
        if listing.step.entries == self.scope.weights:
            return [Monomial(1.0, (), listing)]
        return [Monomial(1.0, (self._plainest(written),))]

    def _plainest(self, written: Expr) -> Expr:
        """One form for a factor, so that equal ones are found: the first name that it has."""
        expr = self.scope.resolve(written)
        if isinstance(expr, Name):
            return expr
        return next((Name(name) for name, definition in self.scope.lets.items() if definition == expr), expr)

    def _leaves(self, expr: Expr) -> list[Expr]:
        """The operands of the arithmetic in an expression."""
        expr = self.scope.resolve(expr)
        return (
            [leaf for child in children(expr) for leaf in self._leaves(child)] if isinstance(expr, Binary) else [expr]
        )

    def _is_listed_whole(self, expr: Binary) -> bool:
        leaves = [leaf for leaf in self._leaves(expr) if self._varies(leaf)]
        if any(self.float_step(leaf) for leaf in leaves):
            return False
        per_weight = {self.scope.entries(leaf) == self.scope.weights for leaf in leaves}
        return self.greedy or len(per_weight) <= 1

    def _varies(self, expr: Expr) -> bool:
        expr = self.scope.resolve(expr)
        return isinstance(expr, Name) or any(map(self._varies, children(expr)))

    def _collect(self, written: Expr, products: list[Monomial]) -> list[Monomial]:
        """Adds up the products that have the same shared factors."""
        sums: dict[tuple[Expr, ...], Monomial] = {}
        for product in products:
            earlier = sums.get(product.shared)
            sums[product.shared] = _add(written, earlier, product) if earlier else product
        result = [product for product in sums.values() if product.constant]
        if sum(product.code is not None for product in result) > 1:
            raise IrreducibleError(written, "it adds up codes under different scales, and a weight has one scale")
        if len(result) > _MOST_OFFSETS + 1:
            raise IrreducibleError(written, f"it has more than {_MOST_OFFSETS} offsets")
        return result


def _multiply(written: Expr, a: Monomial, b: Monomial) -> Monomial:
    code = combine(written, "*", a.code, b.code) if a.code and b.code else a.code or b.code
    return Monomial(a.constant * b.constant, tuple(sorted(a.shared + b.shared, key=str)), code)


def _add(written: Expr, a: Monomial, b: Monomial) -> Monomial:
    if not a.code and not b.code:
        return replace(a, constant=a.constant + b.constant)
    unit = min((abs(product.constant) for product in (a, b) if product.code and product.constant), default=1.0)

    def scaled(product: Monomial) -> Listing:
        code = product.code or Listing(None, np.ones(1))
        return Listing(code.step, code.values * (product.constant / unit))

    return Monomial(unit, a.shared, combine(written, "+", scaled(a), scaled(b)))
