/* Comparisons. An instruction's mode is the set of outcomes for which it is true. */
#include "formats.h"

static int float_outcome(const Instruction *in, u64 a_bits, u64 b_bits) {
    double a = read_float(a_bits, in->type, in->flags), b = read_float(b_bits, in->type, in->flags);
    return a < b ? OUTCOME_LESS : a > b ? OUTCOME_GREATER : a == b ? OUTCOME_EQUAL : OUTCOME_UNORDERED;
}

static void compare(Warp *w, const Instruction *in, int shift, u64 *restrict holds) {
    const u64 *a = OPERAND(in->results), *b = OPERAND(in->results + 1);
    u64 accepted = in->mode, bits = low_bits(type_bits[in->type]), sign = sign_bit(in->type);
    u64 less = !!(accepted & OUTCOME_LESS), equal = !!(accepted & OUTCOME_EQUAL), more = !!(accepted & OUTCOME_GREATER);
    if (in->type == TYPE_F32 && !HAS(FTZ)) {
        const u32 unordered = !!(accepted & OUTCOME_UNORDERED);
        for (int l = 0; l < 32; l++) {
            const float x = as_f32(a[l]), y = as_f32(b[l]);
            holds[l] = pick(x < y, less, pick(x == y, equal, pick(x > y, more, unordered)));
        }
        return;
    }
    if (is_float(in->type)) {
        for (int l = 0; l < 32; l++) holds[l] = (float_outcome(in, a[l] >> shift, b[l] >> shift) & accepted) != 0;
        return;
    }
    for (int l = 0; l < 32; l++) {
        u64 x = (a[l] & bits) ^ sign, y = (b[l] & bits) ^ sign;
        holds[l] = x < y ? less : x == y ? equal : more;
    }
}

/* Both outcomes of a comparison: of each half if packed, else itself and its negation. */
static void outcomes(Warp *w, const Instruction *in, Register holds[2]) {
    compare(w, in, 0, holds[0]);
    if (HAS(PACKED)) compare(w, in, 16, holds[1]);
    else for (int l = 0; l < 32; l++) holds[1][l] = !holds[0][l];
    if (in->count < in->results + 3) return;
    const u64 *c = OPERAND(in->results + 2);
    for (int i = 0; i < 2; i++)
        for (int l = 0; l < 32; l++)
            holds[i][l] = 1 & (HAS(AND) ? holds[i][l] & c[l] : HAS(OR) ? holds[i][l] | c[l] : holds[i][l] ^ c[l]);
}

OPERATION(setp) {
    if (in->count == 3 && mask == ALL_LANES) return compare(w, in, 0, OPERAND(0));
    Register holds[2];
    outcomes(w, in, holds);
    for (int i = 0; i < in->results; i++) commit(OPERAND(i), holds[i], mask);
}

/* Here `source_type` is the type of the result. */
OPERATION(set) {
    Register holds[2];
    outcomes(w, in, holds);
    u64 truth = is_float(in->source_type) ? write_float(1, in->source_type, ROUNDING_RN, 0)
                : HAS(PACKED)             ? 0xffff
                                          : ~0ull;
    MAP(holds[0][lane] * truth | (HAS(PACKED) ? holds[1][lane] * truth << 16 : 0));
}

static bool in_class(u64 bits, int type, int class) {
    double value = widen(bits, type);
    bool subnormal = value != 0 && fabs(value) < (type == TYPE_F32 ? 0x1p-126 : 0x1p-1022);
    switch (class) {
    case CLASS_FINITE: return isfinite(value);
    case CLASS_INFINITE: return isinf(value);
    case CLASS_NUMBER: return !isnan(value);
    case CLASS_NOTANUMBER: return isnan(value);
    case CLASS_NORMAL: return isfinite(value) && !subnormal;
    default: return subnormal;
    }
}

OPERATION(testp) { MAP(in_class(a, in->type, in->mode)); }
OPERATION(selp) { MAP(c & 1 ? a : b); }
OPERATION(slct) { MAP((in->source_type == TYPE_F32 ? read_float(c, TYPE_F32, in->flags) >= 0 : (i32)c >= 0) ? a : b); }
