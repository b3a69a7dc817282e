"""Renders the decoding of a packing in TPC-C: factors from their stream, levels from codes, and weights from both."""

import math
from collections import defaultdict
from functools import reduce

import numpy as np

from kgen.emitters.tpc.packing import CHUNK, LEVELS, TpcPacking
from kgen.emitters.tpc.program import literal
from kgen.emitters.tpc.schedule.arithmetic import arithmetic
from kgen.formats.form import Factor, Term

_RUN = 16  # floats in a dual group, which a shuffle cannot leave
_EACH_BYTE = 0x01010101


class TpcDecoder:
    """What the templates know of the weights."""

    def __init__(self, packing: TpcPacking) -> None:
        self.packing, self.form = packing, packing.form
        self.arithmetic = arithmetic(self.form)
        self.terms = list(self.arithmetic.terms)
        self.bits, self.group, self.first_code = self.form.bits, self.form.group, packing.fixed_vectors
        self.granule = math.gcd(self.group, CHUNK)  # a group starts in a chunk only at a multiple of this
        self.tail = math.gcd(self.form.weights, CHUNK)  # and K ends likewise
        self.factor_fields = [name for factor in self.form.factors for name in _fields(factor)]
        self._level_vectors = packing.table_vectors(LEVELS) if LEVELS in packing.tables else range(0)
        self.tables = [f"table{part}" for part in range(len(self._level_vectors))]

    @property
    def layers(self) -> int:
        """The most groups that an aligned run of 16 weights meets."""
        return (self.group - math.gcd(self.group, _RUN) + _RUN - 1) // self.group + 1 if self.group else 1

    def k_group(self, codes: str, k_group: int) -> str:
        """Four codes in each word's bytes, from a chunk whose vectors' names start with `codes`."""
        terms = []
        for plane in self.packing.planes:
            vector, position = divmod(k_group * plane.bits, 8)
            term, down = f"{codes}{plane.first + vector}", position - plane.shift
            if down:
                term = f"({term} {'>>' if down > 0 else '<<'} {abs(down)})"
            mask = ((1 << plane.bits) - 1 << plane.shift) * _EACH_BYTE
            terms.append(term if plane.bits == 8 else f"{term} & {mask:#010x}u")
        return terms[0] if len(terms) == 1 else " | ".join(f"({term})" for term in terms)

    @property
    def reloads(self) -> list[tuple[str, list[str]]]:
        """Statements that read factors and tables, and when each must run."""
        by_span = defaultdict(list)
        for name, vector in zip(self.tables, self._level_vectors, strict=True):
            by_span[0].append(f"g.{name} = words(w, panel, {vector});")
        for factor in self.form.factors:
            by_span[factor.span] += self._read(factor)
        return [(f"fresh || depth % {span}u == 0" if span else "fresh", lines) for span, lines in by_span.items()]

    def _read(self, factor: Factor) -> list[str]:
        block, bit = self.form.weights, f"{self.packing.first_bit(factor)}u"
        if factor.span:
            bit += f" + depth / {block}u * {self.packing.block_bits}u"
        if 0 < factor.span < block:
            bit += f" + depth % {block}u / {factor.span}u * {factor.bits}u"
        stored = f"bits_{factor.name}"
        if factor.float_type == "ue8m0":
            values = [
                f"as_float64((({half} >> 1) + {bias}u) << 23)"
                for half, bias in ((stored, 63), (f"({stored} + 1u)", 64))
            ]
        elif factor.float_type:
            values = [f"from_{factor.float_type}({stored})"]
        elif factor.table:
            vectors = self.packing.table_vectors(factor.name)
            values = [f"lookup(w, panel, {vectors.start}, {len(vectors)}, {stored})"]
        else:
            values = [_shifted(f"from_int({stored})", factor.low)]
        read = f"const uint64 {stored} = field(w, panel, stream, {bit}, {factor.bits}u);"
        return [read, *(f"g.{name} = {value};" for name, value in zip(_fields(factor), values, strict=True))]

    @property
    def products(self) -> list[str]:
        """Statements that work out a group's terms from its factors."""
        plan, lines = self.arithmetic, []
        for name, terms in (("scale", (plan.scale,)), ("offset", plan.offsets)):
            if terms and plan.compensated:
                total = reduce("pair_plus({}, {})".format, map(_pair_product, terms))
                lines += [f"const float128 {name} = {total};", f"g.{name} = {name}.v1;", f"g.{name}_error = {name}.v2;"]
            elif terms:
                lines.append(f"g.{name} = {_product(terms[0])};")
        if plan.centres:
            lines.append(f"g.centre = {reduce('v_f32_add_b({}, {})'.format, map(_product, plan.centres))};")
        return lines

    @property
    def levels(self) -> list[str]:
        form = self.form
        if form.kind == "int8_table":
            return [*self._byte_lookup(), "return v_convert_i8_to_f32_all_b(as_char256(found));"]
        if form.kind == "float_table":
            lines = [line for byte in range(4) for line in self._float_level(byte)]
            return ["float256 level;", *lines, "return level;"]
        low = int(form.levels[0])
        if low == 0:
            return ["return v_convert_u8_to_f32_all_b(as_uchar256(codes));"]
        if low >= -128 and form.levels[-1] <= 127:
            return [f"return v_convert_i8_to_f32_all_b(v_i8_add_b(as_char256(codes), (char){low}));"]
        shifts = [f"level.v{part} = {_shifted(f'level.v{part}', low)};" for part in range(1, 5)]
        return ["float256 level = v_convert_u8_to_f32_all_b(as_uchar256(codes));", *shifts, "return level;"]

    def _byte_lookup(self) -> list[str]:
        """A shuffle takes byte `control & 63` of the table wherever bit 7 of the control is set."""
        index = "(codes & 0x3f3f3f3fu)" if len(self.tables) > 1 else "codes"
        lines = [f"const uchar256 control = as_uchar256({index} | 0x80808080u);", "uchar256 found = control;"]
        for part, table in enumerate(self.tables):
            control = "control"
            if part:
                top = "as_uchar256(codes & 0xc0c0c0c0u)"
                control = f"v_u8_sel_eq_u8_b({top}, (unsigned char){part << 6}, control, (unsigned char)0)"
            lines.append(f"found = v_u8_shuffle_b(as_uchar256(g.{table}), {control}, 0, found);")
        return lines

    def _float_level(self, byte: int) -> list[str]:
        level, code = f"level.v{byte + 1}", f"codes >> {8 * byte}" if byte else "codes"
        if self.packing.code_type:
            return [f"{level} = from_{self.packing.code_type}({code});"]
        lines = [f"{level} = shuffled(g.table0, word_control(({code}) & 15u), 0.0f);"]
        for part, table in list(enumerate(self.tables))[1:]:
            lines.append(f"{level} = entry(g.{table}, {part}u, ({code}) & 255u, {level});")
        return lines

    @property
    def weight(self) -> str:
        plan = self.arithmetic
        level = "v_f32_add_b(level, centre)" if plan.centres else "level"
        if not plan.compensated:
            return f"v_f32_mac_b({level}, scale, offset)" if plan.offsets else f"v_f32_mul_b({level}, scale)"
        total = f"pair_times(pair(scale, scale_error), {level})"
        return (
            f"pair_rounded(pair_plus({total}, pair(offset, offset_error)))"
            if plan.offsets
            else f"pair_rounded({total})"
        )


def _fields(factor: Factor) -> list[str]:
    """A power of two comes in two halves, as its least and greatest are not normal floats."""
    return [f"f_{factor.name}", *([f"h_{factor.name}"] if factor.float_type == "ue8m0" else [])]


def _shifted(value: str, by: int) -> str:
    return f"v_f32_add_b({value}, {literal(by)})" if by else value


def _multipliers(term: Term) -> list[str]:
    """Powers of two come last, so that no partial product leaves float32's range before the whole does."""
    factors = sorted(term.factors, key=lambda factor: factor.float_type == "ue8m0")
    return [f"g.{name}" for factor in factors if not factor.divides for name in _fields(factor)]


def _product(term: Term) -> str:
    constant = [literal(term.constant)] if term.constant != 1 or not term.factors else []
    return reduce("v_f32_mul_b({}, {})".format, [*constant, *_multipliers(term)])


def _pair_product(term: Term) -> str:
    multipliers = _multipliers(term)
    if term.constant == 1 and multipliers:
        start = f"pair({multipliers.pop(0)}, 0.0f)"
    else:
        start = f"pair({literal(term.constant)}, {literal(term.constant - float(np.float32(term.constant)))})"
    divisors = (f"g.f_{factor.name}" for factor in term.factors if factor.divides)
    return reduce("pair_over({}, {})".format, divisors, reduce("pair_times({}, {})".format, multipliers, start))
