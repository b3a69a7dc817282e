/* Floating-point arithmetic. `.approx` forms give the correctly rounded value. */
#include "formats.h"

/* a + b, rounded to odd: rounding that to a narrower format equals rounding the exact sum. */
static double sum_to_odd(double a, double b, int rounding) {
    double sum = a + b, b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
    if (sum == 0 && rounding == ROUNDING_RM) return signbit(a) || signbit(b) ? -0.0 : 0.0;
    if (!isfinite(sum) || error == 0 || f64_bits(sum) & 1) return sum;
    return as_f64(f64_bits(sum) + ((error > 0) == (sum > 0) ? 1 : -1));
}

static double extreme(double a, double b, bool greatest, int flags) {
    if (isnan(a) || isnan(b)) return flags & FLAG_NAN ? NAN : isnan(a) ? b : a;
    bool a_is_less = a == b ? signbit(a) : a < b;
    return a_is_less == greatest ? b : a;
}

static __attribute__((noinline)) double evaluate(const Instruction *in, double a, double b, double c) {
    bool wide = in->type == TYPE_F64;
    switch (in->op) {
    case OP_FADD: return wide ? a + b : sum_to_odd(a, b, in->mode);
    case OP_FSUB: return wide ? a - b : sum_to_odd(a, -b, in->mode);
    case OP_FMUL: return a * b;
    case OP_FMA: return wide ? fma(a, b, c) : sum_to_odd(a * b, c, in->mode);
    case OP_FDIV: return a / b;
    case OP_RCP: return 1 / a;
    case OP_SQRT: return sqrt(a);
    case OP_RSQRT: return 1 / sqrt(a);
    case OP_EX2: return exp2(a);
    case OP_LG2: return log2(a);
    case OP_SIN: return sin(a);
    case OP_COS: return cos(a);
    case OP_TANH: return tanh(a);
    /* With two sources c repeats b, which changes neither of these. */
    case OP_FMIN: return extreme(extreme(a, b, false, in->flags), c, false, in->flags);
    case OP_FMAX: return extreme(extreme(a, b, true, in->flags), c, true, in->flags);
    case OP_FABS: return fabs(a);
    case OP_FNEG: return -a;
    default: return copysign(b, a);
    }
}

static u64 element(const Instruction *in, u64 a, u64 b, u64 c) {
    int type = in->type, flags = in->flags;
    double value =
        HAS(FTZ) ? evaluate(in, read_float(a, type, flags), read_float(b, type, flags), read_float(c, type, flags))
                 : evaluate(in, widen(a, type), widen(b, type), widen(c, type));
    return write_float(value, type, in->mode, flags);
}

static void general(Warp *w, const Instruction *in, u32 mask) {
    bool directed = in->type == TYPE_F64 && in->mode != ROUNDING_RN;
    const int half = type_bits[in->type];
    if (directed) set_host_rounding(in->mode);
    u64 *result = OPERAND(0), *a = OPERAND(1), *b = OPERAND_OR_LAST(2), *c = OPERAND_OR_LAST(3);
    EACH_LANE(l, mask) {
        u64 high = HAS(PACKED) ? element(in, a[l] >> half, b[l] >> half, c[l] >> half) << half : 0;
        result[l] = high | element(in, a[l], b[l], c[l]);
    }
    if (directed) set_host_rounding(ROUNDING_RN);
}

/* Where a result in f32 fits the narrow format, no second rounding has touched it. Returns whether all results do. */
#define FUSE_PAIRS(type)                                                                                            \
    static bool fuse_##type##_pairs(Warp *w, const Instruction *in, u32 mask) {                                     \
        const u64 *a = OPERAND(1), *b = OPERAND(2), *c = OPERAND(3);                                                \
        u32 differences = 0;                                                                                        \
        Register pairs;                                                                                             \
        for (int l = 0; l < 32; l++) {                                                                              \
            const u32 x = a[l], y = b[l], z = c[l];                                                                 \
            const float low = fmaf(from_##type(x), from_##type(y), from_##type(z));                                 \
            const float high = fmaf(from_##type(x >> 16), from_##type(y >> 16), from_##type(z >> 16));              \
            differences |= raw_bits(from_##type(to_##type(low))) ^ raw_bits(low);                                   \
            differences |= raw_bits(from_##type(to_##type(high))) ^ raw_bits(high);                                 \
            pairs[l] = to_##type(high) << 16 | to_##type(low);                                                      \
        }                                                                                                           \
        if (!differences) commit(OPERAND(0), pairs, mask);                                                          \
        return !differences;                                                                                        \
    }
FUSE_PAIRS(f16)
FUSE_PAIRS(bf16)

static bool is_plain(const Instruction *in, int type, int flags) {
    return in->type == type && in->mode == ROUNDING_RN && (in->flags & ~(FLAG_NEGATED | FLAG_NAN)) == flags;
}

OPERATION(fma) {
    if (is_plain(in, TYPE_F16, FLAG_PACKED) && fuse_f16_pairs(w, in, mask)) return;
    if (is_plain(in, TYPE_BF16, FLAG_PACKED) && fuse_bf16_pairs(w, in, mask)) return;
    if (is_plain(in, TYPE_F32, 0)) MAP(f32_bits(fmaf(as_f32(a), as_f32(b), as_f32(c))));
    else general(w, in, mask);
}

/* Floats order like these integers, with -0 below +0. */
static inline i32 rank_of(u32 bits) { return bits ^ (u32)((i32)bits >> 31) >> 1; }

static inline u32 extreme_f32(u32 a, u32 b, bool greatest, u32 nan_bits) {
    const bool a_is_nan = (a & 0x7fffffff) > 0x7f800000, b_is_nan = (b & 0x7fffffff) > 0x7f800000;
    const u32 ordered = pick((rank_of(a) < rank_of(b)) == greatest, b, a);
    return pick(a_is_nan, b | nan_bits, pick(b_is_nan, a | nan_bits, ordered));
}

#define COMMON(name, expression)                                                         \
    OPERATION(name) {                                                                    \
        __attribute__((unused)) const u32 nan_bits = HAS(NAN) ? 0x7fffffff : 0;          \
        if (is_plain(in, TYPE_F32, 0) && in->count <= 3) MAP(f32_bits(expression));      \
        else general(w, in, mask);                                                       \
    }
COMMON(fadd, as_f32(a) + as_f32(b))
COMMON(fsub, as_f32(a) - as_f32(b))
COMMON(fmul, as_f32(a) * as_f32(b))
COMMON(fdiv, as_f32(a) / as_f32(b))
COMMON(rcp, 1 / as_f32(a))
COMMON(fabs, fabsf(as_f32(a)))
COMMON(fneg, -as_f32(a))
COMMON(fmin, as_f32(extreme_f32(a, b, false, nan_bits)))
COMMON(fmax, as_f32(extreme_f32(a, b, true, nan_bits)))

#define RARE(name) OPERATION(name) { general(w, in, mask); }
RARE(sqrt) RARE(rsqrt) RARE(ex2) RARE(lg2) RARE(sin) RARE(cos) RARE(tanh) RARE(copysign)
