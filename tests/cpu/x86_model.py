"""Runs kernels for AVX-512 and AVX-VNNI on a processor that has only AVX2.

A kernel's text is kept, but for each statement of inline assembly that the processor lacks. That becomes calls of C
functions, which do what Intel's manual says of those instructions. The compiler splits the generic vectors itself.
"""

import re
from dataclasses import replace

from kgen.emitters.c.isa import ISAS

_HEAD = """
#pragma GCC optimize("Og", "fp-contract=off", "no-strict-aliasing")
#include <stdint.h>
#include <string.h>
typedef union {
    uint8_t u8[64]; int8_t i8[64]; uint16_t u16[32]; int16_t i16[32];
    uint32_t u32[16]; int32_t i32[16]; float f32[16]; uint64_t u64[8]; _Float16 f16[32];
} model_register;
#define MODEL_CLAMP(a, low, high) ((a) < (low) ? (low) : (a) > (high) ? (high) : (a))
"""


def _packed(field, low, high, count):
    """Each 128-bit lane has its elements of a, and then those of b."""
    return f"MODEL_CLAMP((i / {count} % 2 ? b : a)->{field}[i / {2 * count} * {count} + i % {count}], {low}, {high})"


def _zipped(field, is_high):
    count = 128 // int(field[1:])
    return field, f"(i % 2 ? b : a)->{field}[i / {count} * {count} + {count // 2 * is_high} + i % {count} / 2]"


def _products(a, b, count):
    return " + ".join(f"(uint32_t)(a->{a}[{count} * i + {j}] * b->{b}[{count} * i + {j}])" for j in range(count))


# The type of the result's elements, and element i. The operands are d, a, b and the number n, in Intel's order. A mask
# has a byte for each element, and `lanes` counts 32 bits.
INSTRUCTIONS = {
    "vminps": ("f32", "a->f32[i] < b->f32[i] ? a->f32[i] : b->f32[i]"),
    "vmaxps": ("f32", "a->f32[i] > b->f32[i] ? a->f32[i] : b->f32[i]"),
    "vsqrtps": ("f32", "__builtin_sqrtf(a->f32[i])"),
    "vfmadd231ps": ("f32", "__builtin_fmaf(a->f32[i], b->f32[i], d->f32[i])"),
    "vfmadd213ps": ("f32", "__builtin_fmaf(a->f32[i], d->f32[i], b->f32[i])"),
    "vcvtph2ps": ("f32", "a->f16[i]"),
    "vcvtps2ph": ("f16", "a->f32[i % lanes]"),
    "vcvtps2dq": ("i32", "__builtin_fabsf(a->f32[i]) < 0x1p31f ? (int32_t)__builtin_rintf(a->f32[i]) : INT32_MIN"),
    "vcmpps": ("u8", "i < lanes && (n == 17 ? a->f32[i] < b->f32[i] : __builtin_isunordered(a->f32[i], b->f32[i]))"),
    "vcmpordps": ("u8", "i < lanes && !__builtin_isunordered(a->f32[i], b->f32[i])"),
    "vptestmw": ("u8", "i < 2 * lanes && (a->u16[i] & b->u16[i])"),
    "vptestnmw": ("u8", "i < 2 * lanes && !(a->u16[i] & b->u16[i])"),
    "vpmovb2m": ("u8", "a->u8[i] >> 7"),
    "vblendmps": ("u32", "b->u32[i]"),
    "vmovups": ("u32", "a->u32[i]"),
    "vmovdqu8": ("u8", "a->u8[i]"),
    "vpmaxsd": ("i32", "a->i32[i] > b->i32[i] ? a->i32[i] : b->i32[i]"),
    "vpmaxub": ("u8", "a->u8[i] > b->u8[i] ? a->u8[i] : b->u8[i]"),
    "vpaddw": ("u16", "a->u16[i] + b->u16[i]"),
    "vpaddd": ("u32", "a->u32[i] + b->u32[i]"),
    "vpaddsw": ("i16", "MODEL_CLAMP(a->i16[i] + b->i16[i], -32768, 32767)"),
    "vpmaddubsw": ("i16", f"MODEL_CLAMP((int32_t)({_products('u8', 'i8', 2)}), -32768, 32767)"),
    "vpmaddwd": ("u32", _products("i16", "i16", 2)),
    "vpdpbusd": ("u32", "d->u32[i] + " + _products("u8", "i8", 4)),
    "vpdpwssd": ("u32", "d->u32[i] + " + _products("i16", "i16", 2)),
    "vpmovzxbw": ("u16", "a->u8[i]"),
    "vpmovsxbw": ("i16", "a->i8[i]"),
    "vpmovzxbd": ("u32", "a->u8[i]"),
    "vpmovsxbd": ("i32", "a->i8[i]"),
    "vpmovzxwd": ("u32", "a->u16[i]"),
    "vpmovdb": ("u8", "a->u32[i % lanes]"),
    "vpmovdw": ("u16", "a->u32[i % lanes]"),
    "vpackssdw": ("i16", _packed("i32", -32768, 32767, 4)),
    "vpacksswb": ("i8", _packed("i16", -128, 127, 8)),
    "vpackuswb": ("u8", _packed("i16", 0, 255, 8)),
    "vbroadcasti32x4": ("u32", "a->u32[i % 4]"),
    "vbroadcasti64x4": ("u32", "a->u32[i % 8]"),
    "vinserti32x4": ("u32", "i / 4 == n ? b->u32[i % 4] : a->u32[i]"),
    "vpshufb": ("u8", "b->i8[i] < 0 ? 0 : a->u8[i / 16 * 16 + b->u8[i] % 16]"),
    "vpermd": ("u32", "b->u32[a->u32[i] % lanes]"),
    "vpermps": ("u32", "b->u32[a->u32[i] % lanes]"),
    "vpermi2ps": ("u32", "(d->u32[i] & lanes ? b : a)->u32[d->u32[i] % lanes]"),
    "vpermt2ps": ("u32", "(a->u32[i] & lanes ? b : d)->u32[a->u32[i] % lanes]"),
    "vpermi2w": ("u16", "(d->u16[i] & 2 * lanes ? b : a)->u16[d->u16[i] % (2 * lanes)]"),
    **{
        f"vpunpck{side}{name}": _zipped(field, side == "h")
        for side in "lh"
        for name, field in (("bw", "u8"), ("wd", "u16"), ("dq", "u32"), ("qdq", "u64"))
    },
}

_PARENTHESES = r"[^()]*"
for _ in range(5):
    _PARENTHESES = rf"[^()]*(?:\({_PARENTHESES}\)[^()]*)*"
_STATEMENT = re.compile(rf'__asm__\(((?:\s*"[^"]*")+)({_PARENTHESES})\);')
_OPERAND = re.compile(rf'"([^"]*)"\(({_PARENTHESES})\)')


def modelled(source):
    """The same unit for AVX2."""
    isa, used = ISAS[source.machine], set()

    def rewritten(statement):
        code = "".join(re.findall(r'"([^"]*)"', statement[1]))
        if not code or (isa.lanes == 8 and "%{vex%}" not in code):
            return statement[0]
        operands = _OPERAND.findall(statement[2])
        lines = ["model_register model_k1, model_k2;"]
        for number, (constraint, value) in enumerate(operands):
            lines.append(f"model_register model_{number} = {{{{0}}}};")
            if "m" in constraint and "=" not in constraint:
                lines.append(f"memcpy(&model_{number}, &({value}), sizeof({value}));")
            elif "=" not in constraint:
                lines.append(f"{{ const __auto_type given = {value}; memcpy(&model_{number}, &given, sizeof given); }}")
        for instruction in code.replace("%{vex%}", "").split(";"):
            name, _, listed = instruction.strip().partition(" ")
            used.add(name)
            lines.append(_call(name, listed))
        for number, (constraint, value) in enumerate(operands):
            if constraint[0] in "=+":
                lines.append(f"memcpy(&({value}), &model_{number}, sizeof({value}));")
        return "{ " + " ".join(lines) + " }"

    text = _STATEMENT.sub(rewritten, source.text)
    functions = "".join(_function(name, isa.lanes) for name in sorted(used))
    # Written out in full, these kernels would take many times as long to compile.
    text = re.sub(r"(?m)^(#define UNROLL).*", r"\1", text).replace("always_inline, ", "")
    if isa.lanes == 16:
        text = re.sub(r"vector_size\(4 \* LANES\)", r"\g<0>, aligned(64)", text)
    return replace(source, machine="avx2", text=_HEAD + functions + text)


def _call(name, listed):
    mask = re.search(r"%\{%%(k\d)%\}", listed)
    words = [word.strip() for word in re.sub(r"%\{.*", "", listed).split(",")]
    number = words.pop(0)[1:] if words[0].startswith("$") else 0
    d, a, b = [f"&model_{word.lstrip('%x')}" for word in (*reversed(words), words[0])][:3]
    kept = a if name == "vblendmps" else "0" if "%{z%}" in listed else d
    return f"model_{name}({d}, {a}, {b}, {number}, {f'&model_{mask[1]}' if mask else 0}, {kept});"


def _function(name, lanes):
    field, element = INSTRUCTIONS[name]
    return f"""
__attribute__((noinline)) static void model_{name}(model_register *d, const model_register *a, const model_register *b,
                                                   int n, const model_register *mask, const model_register *kept) {{
    const int lanes = {lanes};
    model_register r = {{{{0}}}};
    for (int i = 0; i < {32 * lanes // int(field[1:])}; i++)
        if (!mask || mask->u8[i]) r.{field}[i] = {element};
        else if (kept) r.{field}[i] = kept->{field}[i];
    *d = r;
}}
"""
