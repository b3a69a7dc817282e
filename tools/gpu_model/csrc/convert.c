/* cvt in all its forms. */
#include "formats.h"

static u64 clamp_to(__int128 value, int type) {
    __int128 least = -(__int128)sign_bit(type), most = low_bits(type_bits[type] - is_signed(type));
    return value < least ? least : value > most ? most : value;
}

static __int128 integer_value(u64 bits, int type) {
    return is_signed(type) ? (__int128)(i64)extend(bits, type) : (__int128)extend(bits, type);
}

static double round_to_integer(double value, int rounding) {
    switch (rounding) {
    case ROUNDING_RZ: return trunc(value);
    case ROUNDING_RM: return floor(value);
    case ROUNDING_RP: return ceil(value);
    default: return nearbyint(value);
    }
}

static u64 integer_to_float(const Instruction *in, u64 bits) {
    u64 value = extend(bits, in->source_type);
    bool negative = is_signed(in->source_type) && (i64)value < 0;
    if (in->type == TYPE_F64) {
        set_host_rounding(in->mode);
        volatile u64 source = value;
        volatile double rounded = negative ? (double)(i64)source : (double)source;
        set_host_rounding(ROUNDING_RN);
        return write_float(rounded, TYPE_F64, ROUNDING_RN, in->flags);
    }
    u64 magnitude = negative ? -value : value;
    /* Fold the bits that a double would lose into one, so that the value is rounded only once. */
    if (magnitude >> 53) magnitude = (magnitude & ~0x7ffull) | (u64)((magnitude & 0x7ff) != 0) << 11;
    return write_float(negative ? -(double)magnitude : (double)magnitude, in->type, in->mode, in->flags);
}

static u64 convert(const Instruction *in, u64 bits) {
    int to = in->type, from = in->source_type;
    if (!is_float(from)) return is_float(to) ? integer_to_float(in, bits) : clamp_to(integer_value(bits, from), to);
    /* In a conversion .ftz concerns f32 alone. */
    double value = read_float(bits, from, from == TYPE_F32 ? in->flags : 0);
    if (HAS(INTEGRAL)) value = round_to_integer(value, in->mode);
    if (is_float(to)) return write_float(value, to, in->mode, to == TYPE_F32 ? in->flags : in->flags & ~FLAG_FTZ);
    if (isnan(value)) return from == TYPE_F64 || type_bits[to] == 64 ? extend(1ull << (type_bits[to] - 1), to) : 0;
    if (fabs(value) < 0x1p62) return clamp_to((i64)value, to);
    return clamp_to((__int128)fmax(fmin(value, 0x1p65), -0x1p65), to);
}

/* The forms that kernels spend their time in. Returns whether this is one. */
static bool convert_quickly(Warp *w, const Instruction *in, u32 mask) {
    const int to = in->type, from = in->source_type;
#define FORM(to_type, from_type, form_flags, expression)                                           \
    if (to == TYPE_##to_type && from == TYPE_##from_type && (in->flags & ~FLAG_NEGATED) == (form_flags)) { \
        MAP(expression);                                                                           \
        return true;                                                                               \
    }
    if (in->mode != ROUNDING_RN) return false;
    FORM(F32, S32, 0, f32_bits((i32)a))
    FORM(F32, U32, 0, f32_bits((u32)a))
    FORM(F32, S16, 0, f32_bits((int16_t)a))
    FORM(F32, U16, 0, f32_bits((uint16_t)a))
    FORM(F32, S64, 0, f32_bits((i64)a))
    FORM(F32, F16, 0, f32_bits(from_f16(a)))
    FORM(F32, F32, FLAG_INTEGRAL, f32_bits(rintf(as_f32(a))))
    FORM(F32, F64, 0, f32_bits(as_f64(a)))
    FORM(F64, F32, 0, f64_bits(as_f32(a)))
    FORM(F16, F32, FLAG_PACKED, to_f16(as_f32(a)) << 16 | to_f16(as_f32(b)))
    FORM(BF16, F32, FLAG_PACKED, to_bf16(as_f32(a)) << 16 | to_bf16(as_f32(b)))
    FORM(E4M3, F32, FLAG_PACKED | FLAG_SATFINITE,
         to_nearest(as_f32(a), 3, 4, 0x7e) << 8 | to_nearest(as_f32(b), 3, 4, 0x7e))
    FORM(E5M2, F32, FLAG_PACKED | FLAG_SATFINITE,
         to_nearest(as_f32(a), 2, 5, 0x7b) << 8 | to_nearest(as_f32(b), 2, 5, 0x7b))
    FORM(F16, E4M3, FLAG_PACKED, to_f16(from_e4m3((u32)a >> 8)) << 16 | to_f16(from_e4m3(a)))
    return false;
}

OPERATION(cvt) {
    const int to = in->type, from = in->source_type;
    if (!is_float(to) && !is_float(from) && !HAS(SAT)) {
        MAP(extend(extend(a, from), to));
    } else if (convert_quickly(w, in, mask)) {
        return;
    } else if (!HAS(PACKED)) {
        MAP(convert(in, a));
    } else if (in->count == 3) { /* the first source goes to the high half */
        MAP(convert(in, a) << type_bits[to] | convert(in, b));
    } else {
        MAP(convert(in, a >> type_bits[from]) << type_bits[to] | convert(in, a));
    }
}

OPERATION(cvt_pack) {
    int bits = type_bits[in->type];
#define FIELD(x) (clamp_to((i32)(x), in->type) & low_bits(bits))
    MAP(c << 2 * bits | FIELD(a) << bits | FIELD(b));
}
