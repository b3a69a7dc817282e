"""Reduces a subexpression of small fields by listing every value that it can take."""

from dataclasses import dataclass

import numpy as np

from kgen.errors import SpecError
from kgen.formats.definition import OPERATORS
from kgen.formats.recipe import Concat, Join, Read, Remap, Step
from kgen.spec.expr import Binary, Call, Expr, Name, Number
from kgen.spec.format_bits import type_values
from kgen.spec.format_value import Scope

MOST_VALUES = 1 << 16


class IrreducibleError(SpecError):
    """A subexpression that has no place in the normal form."""

    def __init__(self, expr: Expr, reason: str) -> None:
        super().__init__(f"`{expr}` does not reduce to scale * level[code] + offset: {reason}")


@dataclass(frozen=True, eq=False)
class Listing:
    """An expression's value is `values[step]`. A constant has no step and one value."""

    step: Step | None
    values: np.ndarray

    def indexing(self, values: np.ndarray) -> Step:
        """The step that gives positions in `values`, which is sorted and has all of this listing's."""
        assert self.step
        return remap(self.step, np.searchsorted(values, self.values), len(values))

    def distinct(self) -> "Listing":
        values = np.unique(self.values)
        return self if len(values) == len(self.values) else Listing(self.indexing(values), values)


def remap(step: Step, table: np.ndarray, size: int) -> Step:
    """table[step], in as few steps as can be."""
    table = table.astype(np.int64)
    if np.array_equal(table, np.arange(len(table))):
        return step
    if isinstance(step, Remap):
        return Remap(step.source, tuple(table[list(step.table)].tolist()), size, step.width)
    return Remap(step, tuple(table.tolist()), size)


def combine(expr: Expr, operator: str, a: Listing, b: Listing) -> Listing:
    """The listing of `a operator b`; `expr` is what an error names."""
    operate = OPERATORS[operator]
    if a.step is None or b.step is None or a.step == b.step:
        return Listing(a.step or b.step, operate(a.values, b.values))
    if len(a.values) * len(b.values) > 256:
        a, b = a.distinct(), b.distinct()
    if len(a.values) * len(b.values) > MOST_VALUES:
        raise IrreducibleError(expr, f"its operands have more than {MOST_VALUES} pairs of values")
    assert a.step and b.step
    values = operate.outer(a.values, b.values)
    # The operand that moves the value less goes in the low bits, so that `16 * hi + lo` needs no table.
    if np.ptp(values[0]) < np.ptp(values[:, 0]):
        return Listing(Join(b.step, a.step), values.ravel())
    return Listing(Join(a.step, b.step), values.T.ravel())


def list_values(scope: Scope, written: Expr) -> Listing:
    expr = scope.resolve(written)
    if codebook := scope.codebook(expr):
        table, index = codebook[0], list_values(scope, codebook[1])
        rows = table[index.values.astype(np.intp)]
        if table.shape[1] == 1:
            return Listing(index.step, rows[:, 0])
        assert index.step
        values, positions = np.unique(rows, return_inverse=True)
        return Listing(Remap(index.step, tuple(positions.ravel().tolist()), len(values), table.shape[1]), values)
    match expr:
        case Number(value):
            return Listing(None, np.array([value]))
        case Name(name) if scope.fields[name].bits <= 8 or not scope.fields[name].is_float:
            return Listing(Read(scope.fields[name]), type_values(scope.fields[name].type))
        case Binary(operator, left, right):
            return combine(written, operator, list_values(scope, left), list_values(scope, right))
        case Call("wrap", (argument, Number(bits))):
            inner = list_values(scope, argument)
            return Listing(inner.step, inner.values % 2**bits)
        case Call("concat", arguments):
            fragments = [list_values(scope, argument) for argument in arguments]
            values = fragments[0].values
            if all(np.array_equal(fragment.values, values, equal_nan=True) for fragment in fragments):
                return Listing(Concat(tuple(fragment.step for fragment in fragments if fragment.step)), values)
            values = np.unique(np.concatenate([fragment.values for fragment in fragments]))
            return Listing(Concat(tuple(fragment.indexing(values) for fragment in fragments)), values)
    raise IrreducibleError(written, "a float of 16 or 32 bits can only be a factor that several weights share")
