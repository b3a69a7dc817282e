#include "formats.h"

#include <fenv.h>

typedef struct {
    int mantissa, exponent;
} Format;

static const Format formats[] = {
    [TYPE_E4M3] = {3, 4},  [TYPE_E5M2] = {2, 5},  [TYPE_F16] = {10, 5},
    [TYPE_BF16] = {7, 8}, [TYPE_TF32] = {10, 8}, [TYPE_F32] = {23, 8},
};

static int least_exponent(Format format) { return 2 - (1 << (format.exponent - 1)); }

static u64 narrow(double value, int type, int rounding, bool keep_finite) {
    Format format = formats[type];
    int width = format.mantissa + format.exponent;
    if (isnan(value)) return low_bits(width);
    u64 bits = f64_bits(value), negative = bits >> 63, sign = negative << width;
    u64 largest = type == TYPE_E4M3 ? 0x7e : (low_bits(format.exponent) << format.mantissa) - 1;
    if (isinf(value)) return sign | (largest + !keep_finite);

    int biased = bits >> 52 & 0x7ff, above_least = biased - 1023 - least_exponent(format);
    u64 significand = (bits & low_bits(52)) | (u64)(biased != 0) << 52;
    int shift = 52 - format.mantissa - (above_least < 0 ? above_least : 0);
    if (shift > 60) shift = 60;
    u64 kept = significand >> shift, rest = significand & low_bits(shift), half = 1ull << (shift - 1);
    bool nearest = rounding == ROUNDING_RN || rounding == ROUNDING_RNA;
    bool outward = rounding == (negative ? ROUNDING_RM : ROUNDING_RP);
    kept += nearest ? rest > half || (rest == half && (rounding == ROUNDING_RNA || kept & 1)) : outward && rest;
    u64 magnitude = ((u64)(above_least > 0 ? above_least : 0) << format.mantissa) + kept;
    if (magnitude > largest) magnitude = largest + (!keep_finite && (nearest || outward));
    return sign | magnitude;
}

static u64 flush_subnormal(u64 bits, int type) {
    if (type == TYPE_F64) return bits;
    Format format = formats[type];
    return bits >> format.mantissa & low_bits(format.exponent) ? bits : bits & ~low_bits(format.mantissa);
}

double read_float(u64 bits, int type, int flags) {
    return widen(flags & FLAG_FTZ ? flush_subnormal(bits, type) : bits, type);
}

u64 write_float(double value, int type, int rounding, int flags) {
    if (flags & FLAG_SAT) value = value > 1 ? 1 : value > 0 ? value : 0;
    if (flags & FLAG_RELU && value <= 0) value = 0;
    if (type == TYPE_F64) return f64_bits(value);
    if (type == TYPE_F32 && rounding == ROUNDING_RN && !(flags & FLAG_FTZ)) return f32_bits(value);
    u64 bits = narrow(value, type, rounding, flags & FLAG_SATFINITE);
    if (flags & FLAG_FTZ) bits = flush_subnormal(bits, type);
    return type == TYPE_TF32 ? bits << 13 : bits;
}

void set_host_rounding(int rounding) {
    static const int modes[] = {
        [ROUNDING_RN] = FE_TONEAREST,
        [ROUNDING_RZ] = FE_TOWARDZERO,
        [ROUNDING_RM] = FE_DOWNWARD,
        [ROUNDING_RP] = FE_UPWARD,
    };
    fesetround(modes[rounding]);
}
