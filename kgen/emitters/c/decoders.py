"""C expressions that read packed weights: their codes, their factors, and the products of those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kgen.emitters.c.isa import Isa
from kgen.emitters.c.method import Floats
from kgen.emitters.c.packing.formats import Fragment, PanelLayout, Slice, word_size
from kgen.emitters.c.strategy import Strategy, varying
from kgen.emitters.literals import float_table, literal, table
from kgen.formats.form import Factor, Term
from kgen.formats.normal import fp8_codes
from kgen.spec.dtypes import I8, U8, DType

_LOADS = {1: "widen8", 2: "widen16", 4: "load"}
_FP8_LEVELS = {"e4m3": "from_finite_e4m3", "e5m2": "from_e5m2"}
_EVERY_BYTE = 0x01010101
_BYTE = "to_float(byte_of(codes, column % 4))"
_CODE = "codes >> 8 * (column % 4)"  # with other codes in its higher bytes
CONVERSIONS = {kind: f"from_{kind}" for kind in ("bf16", "e4m3", "e5m2", "ue4m3")} | {"ue8m0": "half_of_ue8m0"}


@dataclass(frozen=True)
class CDecoder:
    group: int
    tables: list[str]
    k_groups: list[str]  # the codes of each K group of `chunk`
    byte_tables: int  # of 16 levels each
    statements: list[str]  # that work out a super-block's factors
    adds: bool = False  # something is added to each byte
    weight: str = ""  # as a float, from `codes`, `column` and `group`


def shifted(expression: str, left: int) -> str:
    return f"{expression} << {left}" if left > 0 else f"{expression} >> {-left}" if left else expression


def far_offset(layout: PanelLayout, factor: Factor, depth: str) -> str:
    """Where in a panel a factor starts that is not in the super-blocks. It follows `PanelLayout.panel_bytes`."""
    parts = [f"{depth} / SUPER_BLOCK * SUPER_BLOCK_BYTES"]
    for earlier in layout.far_factors[: layout.far_factors.index(factor)]:
        parts.append(f"{layout.lanes * word_size(earlier)} * {entry_count(earlier, depth)}")
    return " + ".join(parts)


def panel_heading(layout: PanelLayout) -> str:
    factors = ", ".join(factor.name for factor in layout.fragments if factor in layout.form.factors)
    after = ", ".join(factor.name for factor in layout.far_factors)
    codes = f"base-{layout.digits.base} digits" if layout.digits else f"{layout.form.bits}-bit codes"
    codes = "indices into codebooks" if layout.codebooks else codes
    return (
        f"w: panels of {layout.lanes} columns. Each super-block of {layout.super_block} along K takes "
        f"{layout.super_block_bytes} bytes: {f'its factors ({factors}), and then ' * bool(factors)}{codes}."
        + f" After the last come the factors that span more: {after}."
        * bool(after)
    )


def entry_count(factor: Factor, depth: str) -> str:
    return f"(({depth} + {factor.span - 1}) / {factor.span})" if factor.span else "1"


def _k_groups(layout: PanelLayout) -> list[str]:
    def bits(part: Slice) -> str:
        word = f"load(chunk + {4 * layout.lanes * part.vector})"
        mask = ((1 << part.bits) - 1 << part.low_bit) * _EVERY_BYTE
        return word if part.bits == 8 else f"({shifted(word, part.low_bit - part.shift)} & 0x{mask:08X})"

    return [" | ".join(map(bits, k_group)) for k_group in layout.k_groups]


def _level_bytes(layout: PanelLayout) -> tuple[list[str], int]:
    levels = layout.form.levels
    entries = [int(level - min(levels)) for level in levels] + [0] * (16 - len(levels))
    return [table("uint8_t", "level_bytes", entries)], len(entries) // 16


class _Factors:
    """Statements that read the factors of a super-block, each entry once."""

    def __init__(self, layout: PanelLayout) -> None:
        self.layout = layout
        self.statements: list[str] = []
        self.tables: dict[str, str] = {}
        self._known: set[str] = set()

    def _define(self, kind: str, factor: Factor, column: int, expression: str) -> str:
        step = math.gcd(factor.span, self.layout.super_block)
        name = f"{'value' if kind == 'vf' else 'whole'}_{factor.name}_{column // step}"
        if name not in self._known:
            self._known.add(name)
            self.statements.append(f"const {kind} {name} = {expression};")
        return name

    def _address(self, factor: Factor, column: int) -> str:
        """Of a factor that has words to itself."""
        if factor in self.layout.fragments:
            return f"super_block + {self.layout.fragments[factor][column // factor.span][0].offset}"
        entry = f" + (first + {column}) / {factor.span} * {self.layout.lanes * word_size(factor)}"
        return f"panel + {far_offset(self.layout, factor, 'args->padded_k')}{entry if factor.span else ''}"

    def _stored(self, factor: Factor, column: int) -> str:
        if factor not in self.layout.fragments:
            return f"{_LOADS[word_size(factor)]}({self._address(factor, column)})"
        return stored_bits(self.layout, factor, column)

    def whole(self, factor: Factor, column: int) -> str:
        if not factor.is_integer:
            return self._define("vu", factor, column, f"to_integer({self.value(factor, column)})")
        low = f" {'-' if factor.low < 0 else '+'} {abs(factor.low)}" if factor.low else ""
        return self._define("vu", factor, column, self._stored(factor, column) + low)

    def value(self, factor: Factor, column: int) -> str:
        if factor.is_integer:
            expression = f"to_float({self.whole(factor, column)})"
        elif factor.table:
            name = f"table_{factor.name}"
            self.tables[name] = float_table(name, factor.table)
            expression = f"look_up_floats({name}, {len(factor.table)}, {self._stored(factor, column)})"
        elif factor.float_type == "f16":
            expression = f"widen_half({self._address(factor, column)})"
        else:
            expression = f"{CONVERSIONS.get(str(factor.float_type), '(vf)')}({self._stored(factor, column)})"
        return self._define("vf", factor, column, f"1.0f / {expression}" if factor.divides else expression)

    def term(self, term: Term, column: int) -> str:
        constant = term.constant_for_halves
        parts = [self.value(factor, column) for factor in term.factors]
        return " * ".join(parts if parts and constant == 1 else [f"splat({literal(constant)})", *parts])

    def product(self, factors: Sequence[Factor], column: int) -> str:
        return " * ".join(self.whole(factor, column) for factor in factors) or "splat_bits(1)"

    def set(self, target: str, expression: str) -> None:
        self.statements.append(f"{target} = {expression};")


def stored_bits(layout: PanelLayout, factor: Factor, column: int) -> str:
    """Of a factor that lies in the super-block."""
    return "(" + " | ".join(map(_fragment, layout.fragments[factor][column // factor.span])) + ")"


def _fragment(fragment: Fragment) -> str:
    word = f"{_LOADS[fragment.size]}(super_block + {fragment.offset})"
    word = shifted(word, -fragment.shift)
    if fragment.shift + fragment.bits < 8 * fragment.size:
        word = f"({word} & {(1 << fragment.bits) - 1})"
    return shifted(word, fragment.low_bit)


def byte_decoder(strategy: Strategy) -> CDecoder:
    layout, sums = strategy.layout, strategy.sums
    factors = _Factors(layout)
    for index, column in enumerate(range(0, sums.super_block, sums.sub_block)):
        factors.set(f"to->scales[{index}]", factors.term(strategy.scale, column))
    for index, column in enumerate(range(0, sums.super_block, sums.multiplier_span) if sums.multiplier_span else ()):
        factors.set(f"to->multipliers[{index}]", f"low_word_twice({factors.product(strategy.multiplied, column)})")
    _set_offsets(factors, strategy)

    # byte = (code + least - zero) * folded - lowest
    least, lowest = int(min(layout.form.levels)), strategy.lowest - strategy.moved
    adds = bool(strategy.zero or (strategy.folded and (least or lowest)))
    for index, column in enumerate(range(0, sums.super_block, layout.group)):
        times = factors.product(strategy.folded, column)
        if strategy.folded:
            factors.set(f"folds->times[{index}]", f"(vh)({times} << 16 | ({times} & 0xFFFF))")
        elif strategy.multiplied and not sums.multiplier_span:
            factors.set(f"folds->times[{index}]", f"(vh)low_word_twice({factors.product(strategy.multiplied, column)})")
        if strategy.zero:
            plus = f"(splat_bits({least}) - {factors.whole(strategy.zero, column)}) * {times} - (uint32_t){lowest}"
            factors.set(f"const vu plus{index}", f"({plus}) * 0x101")
            factors.set(f"folds->plus[{index}]", f"(vh)(plus{index} << 16 | (plus{index} & 0xFFFF))")
        elif adds:
            each, rest = (0x101 * number & 0xFFFF for number in (least, -lowest))
            factors.set(f"folds->plus[{index}]", f"folds->times[{index}] * {each} + {rest}")
    tables, count = _level_bytes(layout) if layout.form.kind == "int8_table" else ([], 0)
    return CDecoder(
        layout.group, [*tables, *factors.tables.values()], _k_groups(layout), count, factors.statements, adds
    )


def _set_offsets(factors: _Factors, strategy: Strategy) -> None:
    sums = strategy.sums
    if sums.integer_offsets:
        (term,) = strategy.offsets
        narrow = varying(term, sums.block)
        wide = Term(term.constant, tuple(factor for factor in term.factors if factor not in narrow))
        for index, column in enumerate(range(0, sums.super_block, sums.block)):
            factors.set(f"to->offset_scales[{index}]", factors.term(wide, column))
        for index, column in enumerate(range(0, sums.super_block, 2 * sums.offset_span)):
            low, high = (factors.product(narrow, at) for at in (column, column + sums.offset_span))
            factors.set(f"to->offset_pairs[{index}]", f"({low} & 0xFFFF) | {high} << 16")
    elif sums.offset_span:
        for index, column in enumerate(range(0, sums.super_block, sums.offset_span)):
            factors.set(f"to->offsets[{index}]", " + ".join(factors.term(term, column) for term in strategy.offsets))


def _float_level(layout: PanelLayout, isa: Isa) -> tuple[str, float, list[str], int]:
    """A column's level less some number; that number; the tables for it; and how many of those are of bytes."""
    form = layout.form
    if codes := fp8_codes(form):
        return f"{_FP8_LEVELS[codes]}({_CODE})", 0, [], 0
    if form.kind == "float_table" or len(form.levels) <= isa.table_floats:
        return f"look_up_floats(levels, {len(form.levels)}, {_CODE})", 0, [float_table("levels", form.levels)], 0
    tables, count = _level_bytes(layout) if form.kind == "int8_table" else ([], 0)
    return _BYTE, min(form.levels), tables, count


def _scales_exactly(scale: Term, number: float) -> bool:
    """Whether the number times any finite scale is a float32."""
    is_moderate = all(f.is_integer or (f.float_type == "f16" and not f.divides) for f in scale.factors)
    is_moderate &= len(scale.factors) <= 3 and 2**-8 <= abs(scale.constant) <= 2**8
    return is_moderate and abs(math.frexp(number)[0]) == 0.5 and abs(number) <= 256


def _plain_decoder(layout: PanelLayout, dtype: DType) -> CDecoder:
    if dtype.size > 1:
        return CDecoder(layout.group, [], [], 0, [], weight=f"read_{dtype}(super_block, column * LANES, LANES)")
    integers = {I8: "to_float((vu)((vi)(codes << (24 - 8 * (column % 4))) >> 24))", U8: _BYTE}
    weight = integers.get(dtype, f"from_{dtype}({_CODE})")
    return CDecoder(layout.group, [], _k_groups(layout), 0, [], weight=weight)


def float_decoder(method: Floats, is_gemv: bool = False) -> CDecoder:
    layout, form = method.layout, method.layout.form
    if method.code_type:
        return _plain_decoder(layout, method.code_type)
    level, least, tables, count = _float_level(layout, method.isa)
    # In a sum, which does not show the sign of a zero, the fused instruction that scales may add the least level too.
    least_is_offset = (
        is_gemv and bool(method.isa.architecture) and not form.offsets and _scales_exactly(form.scale, least)
    )
    factors = _Factors(layout)
    for index, column in enumerate(range(0, layout.super_block, layout.group)):
        factors.set(f"to->scales[{index}]", factors.term(form.scale, column))
        if form.zero:
            factors.set(f"to->offsets[{index}]", factors.value(form.zero, column))
        elif form.offsets:
            factors.set(f"to->offsets[{index}]", " + ".join(factors.term(term, column) for term in form.offsets))
        elif least_is_offset:
            factors.set(f"to->offsets[{index}]", f"to->scales[{index}] * {literal(least)}")
    if least and not least_is_offset:
        level = f"({level} + {literal(least)})"
    scale, offset = "factors->scales[group]", "factors->offsets[group]"
    if form.zero:
        weight = f"({level} - {offset}) * {scale}"
    elif form.offsets or least_is_offset:
        weight = f"scaled_plus({level}, {scale}, {offset})"
    else:
        weight = f"{level} * {scale}"
    tables = [*tables, *factors.tables.values()]
    return CDecoder(layout.group, tables, _k_groups(layout), count, factors.statements, weight=weight)
