"""Single instructions, against NumPy, ml_dtypes and exact arithmetic."""

import math
from fractions import Fraction

import gpu_model
import ml_dtypes
import numpy as np
import pytest
from model_harness import load, run

COUNT = 1024
f16, f32, f64, bf16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16
e4m3, e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
u8, s8, u16, s16, u32, s32, u64, s64 = np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64


def samples(dtype, count, seed):
    """Quarters of small numbers, of ties and neighbours of ties, of edge values, and of random bits."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    bits = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    if dtype.kind in "iu":
        edges = np.array([0, 1, 31, 32, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        groups = [rng.integers(0, 70, count), rng.integers(-300, 300, count), rng.choice(edges, count), bits]
    else:
        info = ml_dtypes.finfo(dtype)
        edges = [0, np.inf, np.nan, 1, 448, 464, 57344, 61440, 65504, 65520, 2**31, info.max, info.smallest_subnormal]
        ties = (1 + 2.0 ** -rng.choice([3, 4, 8, 11], count)) * 2.0 ** rng.integers(-26, 4, count)
        ties *= 1 + rng.integers(-1, 2, count) * 2.0**-23
        signs = rng.choice([-1, 1], count)
        groups = [rng.integers(-8, 9, count) / 2, ties * signs, rng.choice(np.array(edges, f64), count) * signs, bits]
    return np.concatenate([group[: count // 4].astype(dtype) for group in groups])


def each(function):
    """Applies a function to Python numbers."""
    return lambda *arrays: np.array([function(*x) for x in zip(*(a.tolist() for a in arrays), strict=True)], object)


def rounded(dtype, exact, mode=round):
    """A float function of Fractions, rounded once."""
    info = ml_dtypes.finfo(dtype)

    def one(*values):
        value = exact(*map(Fraction, values)) if all(map(math.isfinite, values)) else 0
        if not value:
            return exact(*values)
        exponent = value.numerator.bit_length() - value.denominator.bit_length()
        exponent -= abs(value) < Fraction(2) ** exponent
        step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
        size = abs(mode(value / step) * step)
        if size > float(info.max):
            size = math.inf if mode is round else float(info.max)
        return float(size) if value > 0 else -float(size)

    return lambda *arrays: each(one)(*(a.astype(f64) for a in arrays)).astype(f64)


def extreme(sign, keeps_nan):
    def one(a, b):
        if math.isnan(a) or math.isnan(b):
            return math.nan if keeps_nan else b if math.isnan(a) else a
        return max(a, b, key=lambda x: (sign * x, sign * math.copysign(1, x)))

    return lambda a, b: each(one)(a.astype(f64), b.astype(f64)).astype(f64)


def pair(dtype, limit=np.inf):
    return lambda a, b: np.stack([b, a], 1).clip(-limit, limit).astype(dtype).ravel()


def whole(dtype, function):
    return lambda a: function(np.nan_to_num(a.astype(f64))).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)


def permute(a, b, selectors):
    chosen = [((b << 32 | a) >> 8 * (selectors >> 4 * i & 7) & 255, selectors >> 4 * i & 8) for i in range(4)]
    return sum((255 * (byte >> 7) if spread else byte) << 8 * i for i, (byte, spread) in enumerate(chosen))


def dot(first, second):
    return lambda a, b, c: (a.view(first).astype(s64) * b.view(second)).reshape(-1, 4).sum(1) + c


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) if bits else 0


def fused(a, b, c):
    return a * b + c


def compared(test, kind):
    return f"{{ .reg .pred p; setp.{test}.{kind} p, %1, %2; selp.u32 %0, 1, 0, p; }}"


# An instruction, its result's type, its sources' types, and what it must give. A list is a packed pair.
CASES = [
    ("mad.lo.s32", s32, [s32] * 3, fused),
    ("mul.hi.s32", s32, [s32] * 2, each(lambda a, b: a * b >> 32)),
    ("mul.hi.u64", u64, [u64] * 2, each(lambda a, b: a * b >> 64)),
    ("mul.wide.s16", s32, [s16] * 2, each(lambda a, b: a * b)),
    ("mad.wide.u32", u64, [u32, u32, u64], each(fused)),
    ("mad24.lo.s32", s32, [s32] * 3, each(lambda a, b, c: signed(a, 24) * signed(b, 24) + c)),
    ("div.s64", s64, [s64] * 2, each(lambda a, b: math.trunc(Fraction(a, b)) if b else -1)),
    ("div.u32", u32, [u32] * 2, each(lambda a, b: a // b if b else -1)),
    ("rem.s32", s32, [s32] * 2, each(lambda a, b: a - b * math.trunc(Fraction(a, b or 1)))),
    ("add.sat.s32", s32, [s32] * 2, lambda a, b: (a.astype(s64) + b).clip(-(2**31), 2**31 - 1)),
    ("min.u32", u32, [u32] * 2, np.minimum),
    ("max.s16x2", [s16], [[s16]] * 2, np.maximum),
    ("min.relu.s32", s32, [s32] * 2, lambda a, b: np.minimum(a, b).clip(0)),
    ("shl.b32", u32, [u32] * 2, each(lambda a, b: a << min(b, 32))),
    ("shr.s16", s16, [s16, u32], each(lambda a, b: a >> b)),
    ("shr.u64", u64, [u64, u32], each(lambda a, b: a >> b)),
    ("shf.l.wrap.b32", u32, [u32] * 3, each(lambda a, b, c: (b << 32 | a) << c % 32 >> 32)),
    ("shf.r.clamp.b32", u32, [u32] * 3, each(lambda a, b, c: (b << 32 | a) >> min(c, 32))),
    ("bfe.s32 %0, %1, 5, 7;", s32, [s32], each(lambda a: signed(a >> 5, 7))),
    ("bfi.b32 %0, %1, %2, 28, 8;", u32, [u32] * 2, lambda a, b: a << 28 | b & 0xFFFFFFF),
    ("bmsk.clamp.b32", u32, [u32] * 2, each(lambda a, b: 2 ** min(b, 32) - 1 << min(a, 32))),
    ("szext.wrap.s32", s32, [s32, u32], each(lambda a, b: signed(a, b % 32))),
    ("clz.b64", u32, [u64], each(lambda a: 64 - a.bit_length())),
    ("prmt.b32", u32, [u32] * 3, each(permute)),
    ("prmt.b32.f4e", u32, [u32] * 3, each(lambda a, b, c: (b << 32 | a) >> c % 4 * 8)),
    ("lop3.b32 %0, %1, %2, %3, 0xea;", u32, [u32] * 3, lambda a, b, c: a & b | c),
    ("lop3.b32 %0, %1, %2, %3, 0x6a;", u32, [u32] * 3, lambda a, b, c: a & b ^ c),
    ("dp4a.u32.s32", s32, [u32, s32, s32], dot(u8, s8)),
    ("dp4a.s32.s32", s32, [s32] * 3, dot(s8, s8)),
    (compared("lt", "s16"), u32, [s16] * 2, np.less),
    (compared("ge", "u64"), u32, [u64] * 2, np.greater_equal),
    (compared("ne", "f32"), u32, [f32] * 2, lambda a, b: (a < b) | (a > b)),
    (compared("geu", "f32"), u32, [f32] * 2, lambda a, b: ~(a < b)),
    (compared("gt", "f64"), u32, [f64] * 2, np.greater),
    ("add.rn.f32", f32, [f32] * 2, np.add),
    ("add.rz.f32", f32, [f32] * 2, rounded(f32, lambda a, b: a + b, math.trunc)),
    ("div.rn.f32", f32, [f32] * 2, np.divide),
    ("rcp.rn.f32", f32, [f32], np.reciprocal),
    ("sqrt.rn.f32", f32, [f32], np.sqrt),
    ("abs.f32", f32, [f32], np.abs),
    ("neg.f32", f32, [f32], np.negative),
    ("copysign.f32", f32, [f32] * 2, lambda a, b: np.copysign(b, a)),
    ("min.f32", f32, [f32] * 2, extreme(-1, False)),
    ("max.f32", f32, [f32] * 2, extreme(1, False)),
    ("min.NaN.f32", f32, [f32] * 2, extreme(-1, True)),
    ("max.NaN.f32", f32, [f32] * 2, extreme(1, True)),
    ("max.NaN.bf16x2", [bf16], [[bf16]] * 2, extreme(1, True)),
    ("mul.rn.f32x2", [f32], [[f32]] * 2, np.multiply),
    ("mul.rn.f64", f64, [f64] * 2, np.multiply),
    ("sub.rn.f16x2", [f16], [[f16]] * 2, rounded(f16, lambda a, b: a - b)),
    ("mul.rn.bf16x2", [bf16], [[bf16]] * 2, rounded(bf16, lambda a, b: a * b)),
    ("fma.rn.f32", f32, [f32] * 3, rounded(f32, fused)),
    ("fma.rn.f16x2", [f16], [[f16]] * 3, rounded(f16, fused)),
    ("fma.rn.bf16x2", [bf16], [[bf16]] * 3, rounded(bf16, fused)),
    ("cvt.s64.s16", s64, [s16], lambda a: a),
    ("cvt.sat.u16.s32", u16, [s32], lambda a: a.clip(0, 65535)),
    ("cvt.rn.f32.s32", f32, [s32], lambda a: a),
    ("cvt.rn.f32.u32", f32, [u32], lambda a: a),
    ("cvt.rn.f32.s16", f32, [s16], lambda a: a),
    ("cvt.rn.f32.s64", f32, [s64], lambda a: a),
    ("cvt.rn.f64.u64", f64, [u64], lambda a: a),
    ("cvt.rzi.s32.f32", s32, [f32], whole(s32, np.trunc)),
    ("cvt.rni.u16.f32", u16, [f32], whole(u16, np.rint)),
    ("cvt.rni.f32.f32", f32, [f32], np.rint),
    ("cvt.rmi.f32.f32", f32, [f32], np.floor),
    ("cvt.f64.f32", f64, [f32], lambda a: a),
    ("cvt.rn.f32.f64", f32, [f64], lambda a: a),
    ("cvt.f32.f16", f32, [f16], lambda a: a),
    ("cvt.rn.f16.f64", f16, [f64], rounded(f16, lambda a: a)),
    ("cvt.rz.bf16.f32", bf16, [f32], rounded(bf16, lambda a: a, math.trunc)),
    ("cvt.rn.f16x2.f32", [f16], [f32] * 2, pair(f16)),
    ("cvt.rn.bf16x2.f32", [bf16], [f32] * 2, pair(bf16)),
    ("cvt.rn.satfinite.e4m3x2.f32", [e4m3], [f32] * 2, pair(e4m3, 448)),
    ("cvt.rn.satfinite.e5m2x2.f32", [e5m2], [f32] * 2, pair(e5m2, 57344)),
    ("cvt.rn.f16x2.e4m3x2", [f16], [[e4m3]], lambda a: a.astype(f32)),
    ("cvt.rn.f16x2.e5m2x2", [f16], [[e5m2]], lambda a: a.astype(f32)),
]


def elements(kind):
    return (np.dtype(kind[0]), 2) if isinstance(kind, list) else (np.dtype(kind), 1)


def kernel_source(index, instruction, result, sources, _):
    sizes = [dtype.itemsize * count for dtype, count in map(elements, [result, *sources])]
    if "%" not in instruction:
        instruction += " " + ", ".join(f"%{i}" for i in range(len(sizes))) + ";"
    operands = [f'{"hrl"[size // 4]}"(p{i}[threadIdx.x])' for i, size in enumerate(sizes)]
    parameters = ", ".join(f"u{8 * size} *p{i}" for i, size in enumerate(sizes))
    inputs = ", ".join(f'"{operand}' for operand in operands[1:])
    return f'KERNEL case{index}({parameters}) {{ asm("{instruction}" : "={operands[0]} : {inputs}); }}\n'


SOURCE = "".join(kernel_source(index, *case) for index, case in enumerate(CASES))


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case[0] for case in CASES])
@np.errstate(all="ignore")
def test_instruction(index):
    _, result, sources, function = CASES[index]
    gpu_model.configure(arch="sm_100a")
    inputs = [samples(dtype, COUNT * count, seed) for seed, (dtype, count) in enumerate(map(elements, sources))]
    dtype, count = elements(result)
    got, expected = run(load(SOURCE, f"case{index}"), COUNT * count, dtype, *inputs, block=COUNT), function(*inputs)
    if expected.dtype == object:
        expected = (expected % 2**64).astype(u64)
    expected = expected.astype(dtype)
    if dtype.kind not in "iu":
        got, expected = got.astype(f64), expected.astype(f64)
        np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(expected) | np.isnan(expected))
    np.testing.assert_array_equal(got, expected)
