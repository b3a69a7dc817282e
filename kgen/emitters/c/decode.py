"""The kernels that read a format as it is stored: the packer, and dequantize."""

import math
from fractions import Fraction
from functools import lru_cache

from kgen.emitters.c.decoders import CONVERSIONS, entry_count, far_offset, float_table, panel_heading, shifted
from kgen.emitters.c.digits import digit_of
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.packing.formats import PanelLayout, word_size
from kgen.emitters.c.reader import BlockReader
from kgen.emitters.c.unit import kernel_unit, literal, table
from kgen.emitters.source import Source
from kgen.formats.form import Factor, NormalForm, Term
from kgen.formats.normal import reduction
from kgen.spec.dtypes import DType
from kgen.spec.format import Format

# The significant bits of each float type, and the exponents of its least step and of a bound on its size.
_FLOAT_SHAPES = {
    "f32": (24, -149, 128),
    "f16": (11, -24, 16),
    "bf16": (8, -133, 128),
    "e4m3": (4, -9, 9),
    "ue4m3": (4, -9, 9),
    "ue8m0": (0, -127, 129),
}


@lru_cache(maxsize=512)
def pack_source(fmt: Format, layout: PanelLayout, isa: Isa) -> Source:
    reader = BlockReader(fmt)
    if layout.recode:
        reader.tables.append(table("uint8_t", "recode", layout.recode))
    factors, start = [], "(uint32_t *)(codes + padded_k)"
    near, far = [], []
    for factor in layout.form.factors:
        name = f"factor_{factor.name}"
        factors.append({"name": name, "span": factor.span, "start": start})
        start = f"{name} + {entry_count(factor, 'padded_k')}"
        if factor in layout.far_factors:
            size, count = word_size(factor), entry_count(factor, "padded_k")
            words = f"panel + {far_offset(layout, factor, 'padded_k')} + i * {size * layout.lanes}"
            far.append(f"for (int64_t i = 0; i < {count}; i++) put({words}, lane, {size}, {name}[i]);")
            continue
        entries = layout.fragments[factor]
        for index, fragments in enumerate(entries):
            for part in fragments:
                bits = shifted(f"{name}[{len(entries)} * index + {index}]", part.shift - part.low_bit)
                near.append(f"put(record + {part.offset}, lane, {part.size}, {bits});")
    context: dict[str, object] = {"factors": factors, "near": near, "far": far, "chunk_words": _chunk_words(layout)}
    if layout.digits:
        context["digit"] = digit_of(layout.digits, "record_codes[i]")
    context |= {"reader": reader, "layout": layout, "invalid": reduction(fmt).invalid_code}
    heading = [f"Packs stored blocks of {fmt.name}.", panel_heading(layout)]
    return kernel_unit(["pack", fmt.name], heading, isa, "pack", **context)


def _chunk_words(layout: PanelLayout) -> list[str]:
    """A lane's word of each vector of a chunk."""
    words: list[list[str]] = [[] for _ in range(layout.form.bits)]
    for k_group, parts in enumerate(layout.k_groups):
        for part in parts:
            mask = ((1 << part.bits) - 1 << part.shift) * 0x01010101
            words[part.vector].append(f"({shifted(f'k_groups[{k_group}]', part.shift - part.low_bit)} & 0x{mask:08X})")
    return [" | ".join(parts) for parts in words]


@lru_cache(maxsize=512)
def dequantize_source(fmt: Format, dtype: DType, isa: Isa) -> Source:
    plan, reader = reduction(fmt), BlockReader(fmt)
    form, group = plan.form, plan.form.group or fmt.weights
    real = "float" if _is_exact_in_float(form) else "double"
    conversions = [line for factor in form.factors for line in _conversion(factor, fmt.weights, reader.tables)]

    def value(factor: Factor) -> str:
        return f"value_{factor.name}[{f'group / {factor.span // group}' if factor.span else 0}]"

    def product(term: Term) -> str:
        constant = term.constant * 2 ** sum(factor.float_type == "ue8m0" for factor in term.factors)
        return " * ".join([f"({real}){constant!r}", *map(value, term.factors)])

    terms, shape = [f"const {real} scale = {product(form.scale)};"], "{} * scale"
    if form.zero:
        terms.append(f"const {real} zero = {value(form.zero)};")
        shape = "({} - zero) * scale"
    elif form.offsets:
        terms.append(f"const {real} offset = {' + '.join(map(product, form.offsets))};")
        shape += " + offset"

    is_valid = plan.invalid_code is None
    if form.kind == "affine" and is_valid:
        level = f"({real})(u.codes[i] + {int(form.levels[0])})"
        vector_level = f"(to_float(widen8(u.codes + i)) + {literal(form.levels[0])})"
    else:
        reader.tables.append(float_table("levels", form.levels if is_valid else [*form.levels, math.nan]))
        level = f"({real})levels[u.codes[i]]"
        vector_level = f"look_up_floats(levels, {len(form.levels)}, widen8(u.codes + i))"
    in_vectors = real == "float" and is_valid and group % isa.lanes == 0
    context = {"weight": shape.format(level), "vector_weight": shape.format(vector_level) if in_vectors else None}
    context |= {"real": real}
    heading = [f"Decodes stored blocks of {fmt.name} to y: {dtype}[N, K]."]
    return kernel_unit(
        ["decode", fmt.name, dtype], heading, isa, "dequantize",
        reader=reader, group=group, dtype=dtype, conversions=conversions, terms=terms, **context,
    )  # fmt: skip


def _conversion(factor: Factor, weights: int, tables: list[str]) -> list[str]:
    """Statements that give the values of a block's entries of a factor; of a ue8m0, half of them."""
    count = weights // factor.span if factor.span else 1
    name, stored = f"value_{factor.name}", f"u.factor_{factor.name}[i]"
    if factor.table:
        tables.append(table("float", f"table_{factor.name}", map(literal, factor.table)))
        value = f"table_{factor.name}[{stored}]"
    elif factor.is_integer:
        value = f"(float)((int32_t){stored} + {factor.low})"
    elif factor.float_type == "f16":
        value = f"from_f16(splat_bits({stored}))[0]"
    else:
        value = f"({CONVERSIONS.get(str(factor.float_type), '(vf)')}(splat_bits({stored})))[0]"
    return [f"float {name}[{count}];", f"ROLLED for (int i = 0; i < {count}; i++) {name}[i] = {value};"]


def _shape(values: list[float]) -> tuple[int, int, int]:
    """As in _FLOAT_SHAPES, for a list of numbers."""
    ratios = [abs(Fraction(value)) for value in values if value]
    steps = [(r.numerator & -r.numerator).bit_length() - r.denominator.bit_length() for r in ratios]
    odd = [int(ratio / Fraction(2) ** step) for ratio, step in zip(ratios, steps, strict=True)]
    bits = max(((number - 1).bit_length() for number in odd), default=0)
    return bits, min(steps, default=0), max((math.frexp(ratio)[1] for ratio in ratios), default=0)


def _is_exact_in_float(form: NormalForm) -> bool:
    """Whether float32 arithmetic rounds in the last step alone, as the definition of a format does."""

    def shapes(term: Term) -> list[tuple[int, int, int]]:
        found = [_shape([term.constant])] if term.constant != 1 else []
        for factor in term.factors:
            if factor.float_type:
                found.append(_FLOAT_SHAPES[factor.float_type])
            else:
                found.append(_shape(list(map(float, factor.table or range(factor.low, factor.low + 2**factor.bits)))))
        return found

    def is_exact(parts: list[tuple[int, int, int]]) -> bool:
        bits = sum(part[0] for part in parts)
        return bits <= 24 and sum(min(p[1], 0) for p in parts) >= -149 and sum(max(p[2], 0) for p in parts) <= 128

    if form.zero:
        return form.kind != "float_table" and max(map(abs, form.levels)) < 2**22 and is_exact(shapes(form.scale))
    if not form.offsets:
        halved = form.scale.constant == 0.5 and [f.float_type for f in form.scale.factors] == ["ue8m0"]
        return halved or is_exact(shapes(form.scale))
    scaled = [*shapes(form.scale), _shape(list(form.levels))]
    return len(form.offsets) == 1 and is_exact(scaled) and is_exact(shapes(form.offsets[0]))
