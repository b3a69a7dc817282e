"""The vector operations that kernels are written in: each in portable C, and then each instruction set's own.

Vectors are the compiler's generic ones: `vf` of floats, `vu` and `vi` of 32-bit integers, `vh` and `vs` of 16-bit.
Instructions that no operator expresses are inline assembly, because the intrinsics' header alone would take longer to
compile than most kernels do.
"""

from collections.abc import Mapping

_EACH = "for (int i = 0; i < LANES; i++)"

# name: (result, parameters, portable body)
OPERATIONS: dict[str, tuple[str, str, str]] = {
    "load": ("vu", "const void *p", "vu r; memcpy(&r, p, sizeof r); return r;"),
    "store": ("void", "void *p, vu a", "memcpy(p, &a, sizeof a);"),
    "splat": ("vf", "float a", "return a - (vf){0};"),
    "splat_bits": ("vu", "uint32_t a", "return a + (vu){0};"),
    "splat_word": ("vu", "const void *p", "uint32_t a; memcpy(&a, p, 4); return splat_bits(a);"),
    "to_float": ("vf", "vu a", "return __builtin_convertvector((vi)a, vf);"),
    "to_integer": ("vu", "vf a", "return (vu)__builtin_convertvector(a, vi);"),
    "choose": ("vu", "vi mask, vu p, vu q", "return ((vu)mask & p) | (~(vu)mask & q);"),
    "if_less": ("vf", "vf a, vf b, vf p, vf q", "return (vf)choose(a < b, (vu)p, (vu)q);"),
    "if_nan": ("vf", "vf a, vf p, vf q", "return (vf)choose(a != a, (vu)p, (vu)q);"),
    "minimum": ("vf", "vf a, vf b", "return if_less(a, b, a, b);"),
    "maximum": ("vf", "vf a, vf b", "return if_less(b, a, a, b);"),
    "magnitude": ("vf", "vf a", "return (vf)((vu)a & 0x7FFFFFFF);"),
    "square_root": ("vf", "vf a", f"{_EACH} a[i] = __builtin_sqrtf(a[i]); return a;"),
    "larger_bits": ("vu", "vu a, vu b", "return choose((vi)a > (vi)b, a, b);"),
    "multiply_add": ("vf", "vf a, vf b, vf c", "return a * b + c;"),
    # The same, where `a` is not needed again, and `c` is or lies in memory.
    "scaled_plus": ("vf", "vf a, vf b, vf c", "return multiply_add(a, b, c);"),
    "byte_of": ("vu", "vu a, unsigned place", "return a >> 8 * place & 0xFF;"),
    "widen8": ("vu", "const void *p", f"vu r; {_EACH} r[i] = ((const uint8_t *)p)[i]; return r;"),
    "widen8_signed": ("vu", "const void *p", "return (widen8(p) ^ 0x80) - 0x80;"),
    "widen16": (
        "vu",
        "const void *p",
        f"uint16_t a[LANES]; vu r; memcpy(a, p, sizeof a); {_EACH} r[i] = a[i]; return r;",
    ),
    "narrow8": ("void", "void *p, vu a", f"{_EACH} ((uint8_t *)p)[i] = (uint8_t)a[i];"),
    "narrow16": ("void", "void *p, vu a", f"uint16_t r[LANES]; {_EACH} r[i] = (uint16_t)a[i]; memcpy(p, r, sizeof r);"),
    "widen_half": ("vf", "const void *p", "return from_f16(widen16(p));"),
    "half_value": ("float", "uint32_t bits", "return from_f16(splat_bits(bits))[0];"),
    "narrow_half": ("void", "void *p, vf a", "narrow16(p, to_f16(a));"),
    # Adds four products to each lane. The bytes of `a` are unsigned, unless the instruction set has a signed dot.
    "dot_bytes": (
        "vu",
        "vu sum, vu a, vu b",
        "vi even = (vi)((vs)((vh)a & 0xFF) * ((vs)((vh)b << 8) >> 8)); vi odd = (vi)((vs)((vh)a >> 8) * ((vs)b >> 8)); "
        "return sum + (vu)((even >> 16) + (odd >> 16) + ((vi)((vu)even << 16) >> 16) + ((vi)((vu)odd << 16) >> 16));",
    ),
    # One byte of each 16 bits, times a number below 128.
    "low_bytes_times": ("vu", "vu a, uint16_t n", "return (vu)(((vh)a & 0xFF) * n);"),
    "high_bytes_times": ("vu", "vu a, uint16_t n", "return (vu)(((vh)a >> 8) * n);"),
    # table[code] for each byte, from a table of 16.
    "look_up_bytes": (
        "vu",
        "const uint8_t *table, vu codes",
        "uint8_t r[4 * LANES]; store(r, codes); for (int i = 0; i < 4 * LANES; i++) r[i] = table[r[i] & 15]; "
        "return load(r);",
    ),
    # table[index % count] for each lane. The count is a power of two, and the table has at least 16 entries.
    "look_up_floats": (
        "vf",
        "const float *table, unsigned count, vu index",
        f"vf r; {_EACH} r[i] = table[index[i] & (count - 1)]; return r;",
    ),
    # Only instruction sets that the schedule knows to have them get these.
    "dot_words": ("vu", "vu sum, vu a, vu b", ""),
    # A quarter or a half of a vector, over and over. Only vectors of four lanes have the first in this form.
    "repeat_quarter": ("vu", "const void *p", "return splat_word(p);"),
    "repeat_half": ("vu", "const void *p", ""),
    "pair_products": ("vu", "vu a, vu b", ""),
    "add_pair_products": ("vu", "vu pairs, vu a, vu b", ""),
    "word_products": ("vu", "vu a, vu b", ""),
    # (a + b) * (c + d) in 16 bits, with two products added to each lane.
    "dot_word_sums": ("vu", "vu sum, vu a, vu b, vu c, vu d", ""),
    # The pair products of a and the bytes at p, plus those of b and q, must fit 16 bits. Each lane gains two such sums.
    "dot_pair_sums": ("vu", "vu sum, vu a, const void *p, vu b, const void *q", ""),
    # Each lane gains two pair products of a and the bytes at p, each times 16 bits of `factors`.
    "dot_pairs": ("vu", "vu sum, vu a, const void *p, vu factors", ""),
    "low_word_twice": ("vu", "vu a", ""),
    "narrow8_rows": ("void", "uint8_t *const *rows, const vu *a", ""),  # four of them, where that saves instructions
    "signed_words": ("vu", "const void *p", ""),  # from bytes
    "dot_mixed_bytes": ("vu", "vu sum, vu a, vu b", ""),
    # `a` has 8 bytes of two rows, and `b` of two columns. Lane 2 * row + column gains their 8 products.
    "matrix_bytes": ("vu", "vu sum, vu a, vu b", ""),
    "matrix_mixed_bytes": ("vu", "vu sum, vu a, vu b", ""),
    "load_halves": ("vu", "const void *low, const void *high", ""),
    "splat_rows": ("vu", "const void *first, const void *second", ""),  # a word of each, in the lanes of its row
}


def _x86(instruction: str, result: str = "vf") -> str:
    return f'{result} r; __asm__("{instruction} %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r;'


def _from_memory(instruction: str, size: str, result: str = "vu") -> str:
    return f'{result} r; __asm__("{instruction} %1, %0" : "=v"(r) : "m"(BYTES(p, {size}))); return r;'


def _into_sum(multiply: str, add: str, total: str) -> str:
    code = f'"{multiply} %3, %2, %1; {add} %1, %0, %0"'
    return f'vu t; __asm__({code} : "+v"({total}), "=&v"(t) : "v"(a), "v"(b)); return {total};'


def _blend(predicate: int, second: str) -> str:
    code = f'"vcmpps ${predicate}, %2, %1, %%k1; vblendmps %3, %4, %0%{{%%k1%}}"'
    return f'vf r; __asm__({code} : "=v"(r) : "v"(a), "v"({second}), "v"(p), "v"(q) : "k1"); return r;'


def _arm_products(instruction: str) -> str:
    return f'__asm__("{instruction} %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b)); return sum;'


def _permute(table: str, into: str) -> str:
    return f'__asm__("vpermps %2, %1, %0" : "=v"({into}) : "v"(index), "v"(load({table})));'


_X86 = {
    "minimum": _x86("vminps"),
    "maximum": _x86("vmaxps"),
    "square_root": '__asm__("vsqrtps %0, %0" : "+v"(a)); return a;',
    "larger_bits": _x86("vpmaxsd", "vu"),
    "multiply_add": '__asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c;',
    "scaled_plus": '__asm__("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c)); return a;',
    "byte_of": "if (place % 3 == 0) return a >> 8 * place & 0xFF; "
    f"vu b; UNROLL {_EACH} b[i] = 0x80808000 + i % 4 * 4 + place; " + _x86("vpshufb", "vu"),
    "widen8": _from_memory("vpmovzxbd", "LANES"),
    "widen8_signed": _from_memory("vpmovsxbd", "LANES"),
    "widen16": _from_memory("vpmovzxwd", "2 * LANES"),
    "widen_half": _from_memory("vcvtph2ps", "2 * LANES", "vf"),
    "half_value": 'float r; __asm__("vcvtph2ps %1, %0" : "=v"(r) : "v"(bits)); return r;',
    "narrow_half": '__asm__("vcvtps2ph $0, %1, %0" : "=m"(BYTES(p, 2 * LANES)) : "v"(a));',
    "dot_words": _into_sum("vpmaddwd", "vpaddd", "sum"),
    "low_bytes_times": "vu b = splat_bits(n * 0x10001u); " + _x86("vpmaddubsw", "vu"),
    "high_bytes_times": "vu b = splat_bits(n * 0x1000100u); " + _x86("vpmaddubsw", "vu"),
    "pair_products": _x86("vpmaddubsw", "vu"),
    "add_pair_products": _into_sum("vpmaddubsw", "vpaddw", "pairs"),
    "word_products": _x86("vpmaddwd", "vu"),
    "dot_word_sums": 'vu t, u; __asm__("vpaddw %4, %3, %1; vpaddw %6, %5, %2; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" '
    ': "+v"(sum), "=&v"(t), "=&v"(u) : "v"(a), "v"(b), "v"(c), "v"(d)); return sum;',
    "dot_pair_sums": 'vu t, u; __asm__("vpmaddubsw %4, %3, %1; vpmaddubsw %6, %5, %2; vpaddw %2, %1, %1; '
    'vpmaddwd %7, %1, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(t), "=&v"(u) '
    ': "v"(a), "m"(BYTES(p, 4 * LANES)), "v"(b), "m"(BYTES(q, 4 * LANES)), "v"(splat_bits(0x10001))); return sum;',
    "dot_pairs": 'vu t; __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0" '
    ': "+v"(sum), "=&v"(t) : "v"(a), "m"(BYTES(p, 4 * LANES)), "v"(factors)); return sum;',
    "signed_words": _from_memory("vpmovsxbw", "2 * LANES"),
    "low_word_twice": f"vu b; UNROLL {_EACH} b[i] = 0x01000100 + i % 4 * 0x04040404; " + _x86("vpshufb", "vu"),
}
_SHUFFLE = (
    'vu a, b = codes; __asm__("{} %1, %0" : "=v"(a) : "m"(BYTES(table, 16))); ' + _x86("vpshufb", "vu")
)  # fmt: skip
AVX2 = _X86 | {
    "repeat_half": _from_memory("vbroadcasti128", "16"),
    "choose": 'vu r; __asm__("vblendvps %1, %2, %3, %0" : "=x"(r) : "x"(mask), "x"(p), "x"(q)); return r;',
    "narrow8": 'vu t; a &= 0xFF; __asm__("vextracti128 $1, %1, %x2; vpackusdw %x2, %x1, %x1; vpackuswb %x1, %x1, %x1; '
    'vmovq %x1, %0" : "=m"(BYTES(p, 8)), "+x"(a), "=&x"(t));',
    "narrow8_rows": "vu ab = a[0] & 0xFF, cd = a[2] & 0xFF, t; "
    '__asm__("vpackusdw %7, %4, %4; vpackusdw %8, %5, %5; vpackuswb %5, %4, %4; vextracti128 $1, %4, %x5; '
    "vpunpckldq %x5, %x4, %x6; vpunpckhdq %x5, %x4, %x4; vmovq %x6, %0; vmovhps %x6, %1; vmovq %x4, %2; "
    'vmovhps %x4, %3" : "=m"(BYTES(rows[0], 8)), "=m"(BYTES(rows[1], 8)), "=m"(BYTES(rows[2], 8)), '
    '"=m"(BYTES(rows[3], 8)), "+&x"(ab), "+&x"(cd), "=x"(t) : "x"(a[1] & 0xFF), "x"(a[3] & 0xFF));',
    "narrow16": 'vu t; a &= 0xFFFF; __asm__("vextracti128 $1, %1, %x2; vpackusdw %x2, %x1, %x1; vmovdqu %x1, %0" '
    ': "=m"(BYTES(p, 16)), "+x"(a), "=&x"(t));',
    "look_up_bytes": _SHUFFLE.format("vbroadcasti128"),
    "look_up_floats": f"vf r, high; if (count > 16) {{ {_EACH} r[i] = table[index[i] & (count - 1)]; return r; }} "
    f"{_permute('table', 'r')} if (count <= 8) return r; {_permute('table + 8', 'high')} "
    "return (vf)choose((vi)(index << 28), (vu)high, (vu)r);",
}
# Without the prefix, an assembler takes the encoding of AVX-512.
AVX_VNNI = AVX2 | {
    name: f'__asm__("%{{vex%}} {instruction} %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b)); return sum;'
    for name, instruction in (("dot_bytes", "vpdpbusd"), ("dot_words", "vpdpwssd"))
}
AVX512 = _X86 | {
    "repeat_quarter": _from_memory("vbroadcasti32x4", "16"),
    "repeat_half": _from_memory("vbroadcasti64x4", "32"),
    "if_less": _blend(17, "b"),
    "if_nan": _blend(3, "a"),
    "narrow8": '__asm__("vpmovdb %1, %0" : "=m"(BYTES(p, LANES)) : "v"(a));',
    "narrow16": '__asm__("vpmovdw %1, %0" : "=m"(BYTES(p, 2 * LANES)) : "v"(a));',
    "look_up_bytes": _SHUFFLE.format("vbroadcasti32x4"),
    "look_up_floats": f"vf r; if (count <= 16) {{ {_permute('table', 'r')} return r; }} "
    "for (unsigned first = 0; first < count; first += 32) { vu part = index; "
    '__asm__("vpermi2ps %2, %1, %0" : "+v"(part) : "v"(load(table + first)), "v"(load(table + first + 16))); '
    "r = (vf)(first ? choose((index & (count - 32)) == first, part, (vu)r) : part); } return r;",
}
AVX512_VNNI = AVX512 | {
    "dot_bytes": '__asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); return sum;',
    "dot_words": '__asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); return sum;',
}
ARMV8 = {
    "square_root": '__asm__("fsqrt %0.4s, %0.4s" : "+w"(a)); return a;',
    "multiply_add": '__asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b)); return c;',
    "widen8": 'vu r = splat_word(p); __asm__("uxtl %0.8h, %0.8b; uxtl %0.4s, %0.4h" : "+w"(r)); return r;',
    "narrow8": '__asm__("xtn %0.4h, %0.4s; xtn %0.8b, %0.8h" : "+w"(a)); uint32_t r = a[0]; memcpy(p, &r, 4);',
    "widen_half": 'double a; vf r; memcpy(&a, p, 8); __asm__("fcvtl %0.4s, %1.4h" : "=w"(r) : "w"(a)); return r;',
    "half_value": 'float r; __asm__("fcvt %s0, %h1" : "=w"(r) : "w"(bits)); return r;',
    "narrow_half": 'double r; __asm__("fcvtn %0.4h, %1.4s" : "=w"(r) : "w"(a)); memcpy(p, &r, 8);',
    # Each product has 16 bits to itself. With the even bytes in one half, the pairs that are added belong to one lane.
    "dot_bytes": "const vb order = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15}; vu t; "
    + "".join(f'__asm__("tbl %0.16b, {{%1.16b}}, %2.16b" : "=w"({v}) : "w"({v}), "w"(order)); ' for v in "ab")
    + '__asm__("smull %1.8h, %2.8b, %3.8b; sadalp %0.4s, %1.8h; smull2 %1.8h, %2.16b, %3.16b; sadalp %0.4s, %1.8h" '
    ': "+w"(sum), "=&w"(t) : "w"(a), "w"(b)); return sum;',
    "look_up_bytes": 'vu r; __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(r) : "w"(load(table)), "w"(codes)); '
    "return r;",
}
NEON = ARMV8 | {"dot_bytes": _arm_products("sdot")}
I8MM = NEON | {
    "dot_mixed_bytes": _arm_products("usdot"),
    "matrix_bytes": _arm_products("smmla"),
    "matrix_mixed_bytes": _arm_products("usmmla"),
    "repeat_half": "uint64_t a; memcpy(&a, p, 8); return (vu)(a + (vuq){0});",
    "load_halves": 'vu r; __asm__("ldr %d0, %1; ld1 {%0.d}[1], %2" '
    ': "=w"(r) : "m"(BYTES(low, 8)), "Q"(BYTES(high, 8))); return r;',
    "splat_rows": 'vu r; __asm__("ldr %s0, %1; ld1 {%0.s}[1], %2; zip1 %0.4s, %0.4s, %0.4s" '
    ': "=w"(r) : "m"(BYTES(first, 4)), "Q"(BYTES(second, 4))); return r;',
}


def definitions(own: Mapping[str, str]) -> dict[str, str]:
    """The C function for each operation of an instruction set with these bodies of its own, by name."""
    found = {}
    for name, (result, parameters, portable) in OPERATIONS.items():
        if body := own.get(name, portable):
            found[name] = f"INLINE {result} {name}({parameters}) {{\n{_laid_out(body)}\n}}"
    return found


def _laid_out(body: str) -> str:
    """One statement a line."""
    lines, line, nesting, indent = [], "", 0, 1
    for word in body.split(" "):
        line += word + " "
        nesting += word.count("(") - word.count(")")
        if nesting == 0 and (word in ("{", "}") or word.endswith(";")):
            indent -= word == "}"
            lines.append("    " * indent + line.rstrip())
            indent += word == "{"
            line = ""
    return "\n".join(lines)
