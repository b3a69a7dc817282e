"""Scalar C that gives the weights of one unpacked block `u`, with the bits of the format's definition."""

from collections.abc import Callable

from kgen.emitters.literals import float_table, literal, table
from kgen.emitters.stored_blocks import BlockReader
from kgen.formats.exactness import is_exact_in_float32
from kgen.formats.form import Factor, NormalForm, Term
from kgen.formats.normal import reduction
from kgen.spec.format import Format


class BlockDecoder:
    """`factors` are arrays to fill, for each `i`. `terms` are statements for a `group`, and `level` is of code `i`."""

    def __init__(self, fmt: Format, from_bits: Callable[[str, str], str]) -> None:
        """`from_bits` renders a float of some type from its stored bits; of a ue8m0, half of it."""
        plan = reduction(fmt)
        self.reader, self.form = BlockReader(fmt), plan.form
        form, self.group = plan.form, plan.form.group or fmt.weights
        self.real = real = "float" if _is_exact_in_float(form) else "double"
        self.float_types = {factor.float_type for factor in form.factors}
        self.factors = [self._factor(factor, from_bits) for factor in form.factors]
        self.terms = [f"const {real} scale = {self._product(form.scale)};"]
        if form.zero:
            self.terms.append(f"const {real} zero = {self._value(form.zero)};")
        elif form.offsets:
            self.terms.append(f"const {real} offset = {' + '.join(map(self._product, form.offsets))};")
        self.has_nan, self.has_table = plan.invalid_code is not None, form.kind != "affine"
        level = "levels[u.codes[i]]" if self.has_table else f"(u.codes[i] + {int(form.levels[0])})"
        if self.has_table:
            self.reader.tables.append(float_table("levels", form.levels))
        if self.has_nan:
            level = f"(u.codes[i] == {plan.invalid_code} ? {from_bits('f32', '0x7fc00000')} : {level})"
        self.level = f"({real}){level}"

    def weight(self, level: str) -> str:
        return (
            f"({level} - zero) * scale"
            if self.form.zero
            else f"{level} * scale" + " + offset" * bool(self.form.offsets)
        )

    def _factor(self, factor: Factor, from_bits: Callable[[str, str], str]) -> tuple[str, int, str]:
        stored = f"u.factor_{factor.name}[i]"
        if factor.table:
            self.reader.tables.append(table("float", f"table_{factor.name}", map(literal, factor.table)))
            value = f"table_{factor.name}[{stored}]"
        else:
            value = (
                from_bits(factor.float_type, stored) if factor.float_type else f"(float)((int){stored} + {factor.low})"
            )
        return f"value_{factor.name}", self.reader.weights // factor.span if factor.span else 1, value

    def _value(self, factor: Factor) -> str:
        value = f"value_{factor.name}[{f'group / {factor.span // self.group}' if factor.span else 0}]"
        return f"(1.0 / {value})" if factor.divides else value

    def _product(self, term: Term) -> str:
        return " * ".join([f"({self.real}){term.constant_for_halves!r}", *map(self._value, term.factors)])


def _is_exact_in_float(form: NormalForm) -> bool:
    """Whether float32 arithmetic rounds in the last step alone, as the definition of a format does."""
    if form.zero:
        return form.kind != "float_table" and max(map(abs, form.levels)) < 2**22 and is_exact_in_float32(form.scale)
    if not form.offsets:
        return is_exact_in_float32(form.scale)
    offset, *more = form.offsets
    return not more and is_exact_in_float32(form.scale, form.levels) and is_exact_in_float32(offset)
