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

extern float f16_values[1 << 16], e4m3_values[256];

static inline double widen(u64 bits, int type) {
    switch (type) {
    case TYPE_F32: return as_f32(bits);
    case TYPE_F16: return f16_values[bits & 0xffff];
    case TYPE_BF16: return as_f32(bits << 16);
    case TYPE_TF32: return as_f32(bits & 0xffffe000);
    case TYPE_E4M3: return e4m3_values[bits & 0xff];
    case TYPE_E5M2: return f16_values[(bits & 0xff) << 8];
    default: return as_f64(bits);
    }
}

/* An operand, with .ftz applied. */
double read_float(u64 bits, int type, int flags);
/* A result: rounded once, with .sat, .relu, .satfinite and .ftz applied. */
u64 write_float(double value, int type, int rounding, int flags);
/* Sets the host's rounding, for f64 results. */
void set_host_rounding(int rounding);
