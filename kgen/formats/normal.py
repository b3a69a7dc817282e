"""Reduces a format to its normal form, and unpacks weights into that form."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from kgen.errors import SpecError, TensorError
from kgen.formats.codebooks import find_codebooks
from kgen.formats.form import WHOLE_ROW, Factor, NormalForm, Term, Unpacked
from kgen.formats.listing import MOST_VALUES, IrreducibleError, list_values, remap
from kgen.formats.recipe import Step, run, step_dtype, stores_digits
from kgen.formats.terms import Expander, Monomial
from kgen.spec.expr import Binary, Expr, Name, walk
from kgen.spec.format import Blocks, Format
from kgen.spec.format_bits import FLOAT_DTYPES, numbers_of, type_values, unsigned, write_field
from kgen.spec.format_layout import FLOAT_BITS

_WEIGHTS_AT_ONCE = 1 << 18  # so that the temporaries of `unpack` stay in the second-level cache
_SMALL_GROUP = 16  # kernels pay for every group, so below this a wider code is the better bargain


@dataclass(frozen=True, eq=False)
class Normalization:
    """A normal form, and the steps that compute its codes and stored factors from the format's fields."""

    form: NormalForm
    codes: Step
    factors: dict[str, Step]  # and the indices of codebooks
    invalid_code: int | None  # what `codes` gives for a NaN, which no level stands for


def normal_form(fmt: Format) -> NormalForm:
    return reduction(fmt).form


@lru_cache(maxsize=512)
def reduction(fmt: Format) -> Normalization:
    found: list[Normalization] = []
    failures: list[SpecError] = []
    for greedy in (False, True):
        try:
            with np.errstate(all="ignore"):
                found.append(_Reducer(fmt, Expander(fmt.scope, greedy)).reduce())
        except SpecError as error:
            failures.append(error)
        if found and not 0 < found[0].form.group < _SMALL_GROUP:
            break
    if not found:
        raise fmt.value_error(failures[0], SpecError if type(failures[0]) is IrreducibleError else type(failures[0]))
    first, last = found[0], found[-1]
    return last if last.form.bits <= 4 and last.form.group > first.form.group else first


def unpack(fmt: Format, blocks: Blocks, rows: slice = slice(None)) -> Unpacked:
    plan, blocks = reduction(fmt), {key: array[rows] for key, array in blocks.items()}
    n, k = fmt.shape(blocks)
    step = max(1, _WEIGHTS_AT_ONCE // max(k, 1))
    if n <= step:
        codes = run(plan.codes, fmt, blocks, slice(None)).reshape(n, k)
    else:
        codes = np.empty((n, k), step_dtype(plan.codes))
        for start in range(0, n, step):
            chunk = slice(start, start + step)
            codes[chunk] = run(plan.codes, fmt, blocks, chunk).reshape(codes[chunk].shape)
    if plan.invalid_code is not None and (codes == plan.invalid_code).any():
        raise TensorError(f"these {fmt.name} weights have a code that is NaN or infinite")
    factors = {}
    for factor in plan.form.factors:
        stored = run(plan.factors[factor.name], fmt, blocks, slice(None)).astype(unsigned(factor.bits), copy=False)
        factors[factor.name] = stored.reshape(n, k // factor.span if factor.span else 1)
    return Unpacked(codes.astype(np.uint8, copy=False), factors)


def zero_weights(fmt: Format, n: int, k: int) -> Blocks:
    """Blocks of zero bits, but for a 1 in each field that the weights are divided by."""
    blocks = fmt.zero_blocks(n, k)
    divisors = {factor.name for factor in normal_form(fmt).factors if factor.divides}
    for field in (field for field in fmt.fields if field.name in divisors):
        ones = np.ones((n, 1, 1), FLOAT_DTYPES[field.type]).view(unsigned(field.bits))
        write_field(field, fmt.region(field, blocks), ones)
    return blocks


def factor_values(factor: Factor, stored: np.ndarray) -> np.ndarray:
    """The float32 numbers that a factor's stored bits stand for."""
    if factor.float_type in FLOAT_DTYPES:
        values = stored.astype(unsigned(factor.bits), copy=False).view(FLOAT_DTYPES[factor.float_type])
        with np.errstate(all="ignore"):
            return 1 / values.astype(np.float32) if factor.divides else values.astype(np.float32)
    if factor.float_type:
        with np.errstate(over="ignore"):
            return numbers_of(factor.float_type, stored).astype(np.float32)
    if factor.table is not None:
        return np.array(factor.table, np.float32)[stored]
    return stored.astype(np.float32) + np.float32(factor.low)


def fp8_codes(form: NormalForm) -> str | None:
    """The FP8 type whose finite values the levels are, code for code, so that a conversion can replace the table."""
    for kind in ("e4m3", "e5m2") if form.bits == 8 else ():
        values = type_values(kind)
        if ((values == form.levels) | ~np.isfinite(values)).all():
            return kind
    return None


def _bits_for(count: int) -> int:
    return max(1, (count - 1).bit_length())


def _common_step(values: np.ndarray) -> float | None:
    """The largest number of which all values are small whole multiples, if there is one."""
    largest = float(np.abs(values).max())
    if largest == 0:
        return 1.0
    unit = math.ldexp(1.0, math.frexp(largest)[1] - 40)
    whole = values / unit
    if not np.array_equal(whole, np.rint(whole)):
        return None
    step = unit * int(np.gcd.reduce(whole.astype(np.int64)))
    return step if largest / step < 1 << 24 else None


class _Reducer:
    def __init__(self, fmt: Format, expander: Expander) -> None:
        self.fmt = fmt
        self.expander = expander
        self.factors: dict[Expr, tuple[float, Factor]] = {}
        self.steps: dict[str, Step] = {}

    def reduce(self) -> Normalization:
        products = self.expander.expand(self.fmt.value)
        coded = next((product for product in products if product.code), None)
        if not coded or not coded.code or not coded.code.step:
            raise IrreducibleError(self.fmt.value, "it has no code that each weight has to itself")
        values = coded.code.values
        valid = np.isfinite(values)
        distinct = np.unique(values[valid])
        if len(distinct) > 256:
            raise IrreducibleError(self._code_expr(), f"it takes {len(distinct)} values, and a code has at most 256")
        bits = _bits_for(len(distinct))
        kind, unit, shift, levels, codes = _encode(np.where(valid, values, distinct[0]), distinct, bits)
        invalid = None if valid.all() else 1 << bits
        step = remap(coded.code.step, np.where(valid, codes, invalid or 0), (1 << bits) + (not valid.all()))

        offsets = [product for product in products if product is not coded]
        if shift:
            offsets.append(Monomial(coded.constant * shift, coded.shared))
        scale = self._term(Monomial(coded.constant * unit, coded.shared))
        used = tuple(map(int, np.unique(codes[valid])))
        digit_codes = used if len(used) < 1 << bits and stores_digits(coded.code.step) else ()
        form = NormalForm(self.fmt.weights, bits, levels, kind, scale, tuple(map(self._term, offsets)), digit_codes)
        with np.errstate(over="ignore"):
            numbers = np.array([*levels, scale.constant, *(term.constant for term in form.offsets)], np.float32)
        if not np.isfinite(numbers).all() or not numbers[len(levels) :].all():
            raise IrreducibleError(self.fmt.value, "its constants leave float32's range")
        if invalid is None and not digit_codes and (found := find_codebooks(step, self.fmt.weights, bits)):
            form, self.steps = replace(form, codebooks=found[0]), self.steps | found[1]
        return Normalization(form, step, self.steps, invalid)

    def _code_expr(self) -> Expr:
        """The largest subexpression that is per weight and has no shared factor."""
        for expr in walk(self.fmt.value):
            products = self.expander.expand(expr)
            if len(products) == 1 and products[0].code and not products[0].shared:
                return expr
        return self.fmt.value

    def _term(self, product: Monomial) -> Term:
        for expr in product.shared:
            if expr not in self.factors:
                self.factors[expr] = self._factor(expr)
        found = [self.factors[expr] for expr in product.shared]
        factors = sorted((factor for _, factor in found), key=lambda f: (-(f.span or math.inf), not f.float_type))
        return Term(product.constant * math.prod(unit for unit, _ in found), tuple(factors))

    def _factor(self, expr: Expr) -> tuple[float, Factor]:
        """A constant and a factor whose product is the expression."""
        scope = self.fmt.scope
        entries = scope.entries(expr)
        span = self.fmt.weights // entries if entries else WHOLE_ROW
        name = next(node.name for node in walk(expr) if isinstance(node, Name))
        while name in self.steps:
            name += "2"
        divisor = expr.right if isinstance(expr, Binary) and expr.operator == "/" else None
        if found := self.expander.float_step(divisor or expr):
            kind: Any = found[0]
            self.steps[name] = found[1]
            return 1.0, Factor(name, span, FLOAT_BITS[kind], kind, divides=divisor is not None)

        listing = list_values(scope, expr)
        assert listing.step
        distinct = np.unique(listing.values)
        if not np.abs(distinct).max() <= np.finfo(np.float32).max:
            raise IrreducibleError(expr, "some of its values are not finite float32 numbers")
        unit = _common_step(distinct)
        if unit:
            whole = listing.values / unit
            reach = int(np.ptp(whole)) + 1
            if _bits_for(reach) == _bits_for(len(distinct)) or (len(distinct) > 256 and reach <= MOST_VALUES):
                self.steps[name] = remap(listing.step, whole - whole.min(), reach)
                return unit, Factor(name, span, _bits_for(reach), low=int(whole.min()))
        if len(distinct) > 256:
            raise IrreducibleError(expr, f"it takes {len(distinct)} uneven values, and a table has at most 256")
        bits = _bits_for(len(distinct))
        unit = unit if unit and np.abs(distinct).max() / unit <= MOST_VALUES else 1.0
        table, codes = _tabulate(listing.values / unit, bits)
        self.steps[name] = remap(listing.step, codes, 1 << bits)
        return unit, Factor(name, span, bits, table=table)


def _tabulate(values: np.ndarray, bits: int) -> tuple[tuple[float, ...], np.ndarray]:
    """A table of 2^bits float32 numbers, and each value's place in it. Stored order is kept where it fits."""
    table, codes = (values, np.arange(len(values))) if len(values) <= 1 << bits else np.unique(values, False, True)
    padded = np.pad(table, (0, (1 << bits) - len(table)), mode="edge")
    return tuple((padded.astype(np.float32) + 0).tolist()), codes


def _encode(
    values: np.ndarray, distinct: np.ndarray, bits: int
) -> tuple[Any, float, float, tuple[float, ...], np.ndarray]:
    """kind, unit, shift, levels and codes such that values == unit * levels[codes] + shift."""
    size = 1 << bits
    unit = _common_step(distinct)
    fits_int8 = unit is not None and distinct[0] / unit >= -128 and distinct[-1] / unit <= 127
    shift = 0.0
    if not (unit and np.ptp(distinct) / unit < size) and not (fits_int8 and bits <= 4):
        # Evenly spaced but not through zero, as q - 127.5 is: the remainder becomes an offset.
        spacing = _common_step(distinct - distinct[0])
        if spacing and np.ptp(distinct) / spacing < size:
            unit, shift = spacing, float(distinct[0] % spacing)
    if unit and np.ptp(distinct) / unit < size:
        whole = np.rint((values - shift) / unit)
        # Spare codes go where they keep the levels inside a signed byte.
        low = whole.min() if whole.min() >= 0 else min(whole.min(), max(whole.max() - size + 1, -size // 2))
        return "affine", unit, shift, tuple((low + np.arange(size)).tolist()), whole - low
    if unit and not fits_int8 and distinct[0] / unit >= -127 and distinct[-1] / unit == 128:
        unit, fits_int8 = -unit, True
    if unit and fits_int8:
        return "int8_table", unit, 0.0, *_tabulate(values / unit, bits)
    return "float_table", 1.0, 0.0, *_tabulate(values, bits)
