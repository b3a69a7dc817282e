/* Floating-point formats. A double holds any of their values exactly. */
#pragma once
#include <math.h>

#include "model.h"

static inline float as_f32(u64 bits) { return (union { u32 bits; float value; }){.bits = bits}.value; }
static inline double as_f64(u64 bits) { return (union { u64 bits; double value; }){.bits = bits}.value; }
static inline u64 f64_bits(double value) { return (union { double value; u64 bits; }){.value = value}.bits; }

/* The GPU gives one NaN, whatever the operands were. */
static inline u32 f32_bits(float value) {
    return value != value ? 0x7fffffff : (union { float value; u32 bits; }){.value = value}.bits;
}

/* These have no branches, so that loops over them vectorize. Bits above the format's are ignored. */
static inline u32 pick(bool condition, u32 a, u32 b) { return b ^ ((a ^ b) & -(u32)condition); }
static inline u32 raw_bits(float value) { return (union { float value; u32 bits; }){.value = value}.bits; }

static inline float from_f16(u32 bits) {
    const u32 size = bits & 0x7fff, normal = (size << 13) + pick(size >= 0x7c00, 224 << 23, 112 << 23);
    return as_f32((bits & 0x8000) << 16 | pick(size < 0x400, raw_bits((i32)size * 0x1p-24f), normal));
}

static inline float from_e4m3(u32 bits) {
    return 256 * from_f16((bits & 0x80) << 8 | pick((bits & 0x7f) == 0x7f, 0x7fff, (bits & 0x7f) << 7));
}

/* Rounds to nearest even in a format narrower than f32. `ceiling` is the code for all that is too large. */
static inline u32 to_nearest(float value, u32 mantissa, u32 exponent, u32 ceiling) {
    const u32 size = raw_bits(value) & 0x7fffffff, dropped = 23 - mantissa, rebias = 128 - (1 << (exponent - 1));
    const u32 normal = (size - (rebias << 23) + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
    const u32 addend = (rebias + 1 + dropped) << 23; /* its last bit is worth the least subnormal */
    const u32 code = pick(rebias && size >> 23 <= rebias, raw_bits(as_f32(size) + as_f32(addend)) - addend, normal);
    const u32 sign = 1 << (mantissa + exponent);
    return pick(size > 0x7f800000, sign - 1, pick(raw_bits(value) >> 31, sign, 0) | (code < ceiling ? code : ceiling));
}
static inline u32 to_f16(float value) { return to_nearest(value, 10, 5, 0x7c00); }
static inline u32 to_bf16(float value) { return to_nearest(value, 7, 8, 0x7f80); }
static inline float from_bf16(u32 bits) { return as_f32(bits << 16); }

static inline double widen(u64 bits, int type) {
    switch (type) {
    case TYPE_F32: return as_f32(bits);
    case TYPE_F16: return from_f16(bits);
    case TYPE_BF16: return from_bf16(bits);
    case TYPE_TF32: return as_f32(bits & 0xffffe000);
    case TYPE_E4M3: return from_e4m3(bits);
    case TYPE_E5M2: return from_f16(bits << 8);
    default: return as_f64(bits);
    }
}

/* An operand, with .ftz applied. */
double read_float(u64 bits, int type, int flags);
/* A result: rounded once, with .sat, .relu, .satfinite and .ftz applied. */
u64 write_float(double value, int type, int rounding, int flags);
/* Sets the host's rounding, for f64 results. */
void set_host_rounding(int rounding);
