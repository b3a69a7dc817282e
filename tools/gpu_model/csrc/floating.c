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
    double value = HAS(FTZ) ? evaluate(in, read_float(a, type, flags), read_float(b, type, flags), read_float(c, type, flags))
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

#define COMMON(name, expression)                                                                              \
    OPERATION(name) {                                                                                         \
        if (in->type == TYPE_F32 && in->mode == ROUNDING_RN && !HAS(FTZ) && !HAS(SAT) && !HAS(PACKED)) MAP(f32_bits(expression)); \
        else general(w, in, mask);                                                                            \
    }
COMMON(fadd, as_f32(a) + as_f32(b))
COMMON(fsub, as_f32(a) - as_f32(b))
COMMON(fmul, as_f32(a) * as_f32(b))
COMMON(fdiv, as_f32(a) / as_f32(b))
COMMON(fma, fmaf(as_f32(a), as_f32(b), as_f32(c)))

#define RARE(name) OPERATION(name) { general(w, in, mask); }
RARE(rcp) RARE(sqrt) RARE(rsqrt) RARE(ex2) RARE(lg2) RARE(sin) RARE(cos) RARE(tanh)
RARE(fmin) RARE(fmax) RARE(fabs) RARE(fneg) RARE(copysign)
