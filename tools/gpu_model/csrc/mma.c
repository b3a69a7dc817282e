/* mma.sync, and the tile arithmetic that wgmma shares. Products are summed in f32, which is exact for 8-bit integers:
 * one instruction's sum stays below 2^24. */
#include "formats.h"

#define WORDS (8 * ROW_WORDS) /* of B, or of half of A */

/* The element that starts at bit `shift` of each word. */
static void unpack(const u32 *restrict words, int type, u32 shift, float *restrict values) {
#define EACH(expression)                    \
    for (int i = 0; i < WORDS; i++) {       \
        const u32 bits = words[i] >> shift; \
        values[i] = (expression);           \
    }                                       \
    break
    const i32 field = low_bits(type_bits[type]), sign = sign_bit(type);
    switch (type) {
    case TYPE_E4M3: EACH(from_e4m3(bits));
    case TYPE_E5M2: EACH(from_f16(bits << 8));
    case TYPE_F16: EACH(from_f16(bits));
    case TYPE_BF16: EACH(from_bf16(bits));
    case TYPE_TF32: EACH(as_f32(bits & 0xffffe000));
    default: EACH((((i32)bits & field) ^ sign) - sign);
    }
}

/* Register j of lane 4g + t holds word t + 4 (j / 2) of row g + 8 (j % 2). */
void gather_a(Warp *w, const Instruction *in, int first, int count, u32 words[ROW_WORDS][16]) {
    for (int j = 0; j < 4; j++) {
        static const Register zeros;
        const u64 *fragment = j < count ? OPERAND(first + j) : zeros;
        u32 narrowed[8][4];
        for (int l = 0; l < 32; l++) ((u32 *)narrowed)[l] = fragment[l];
        for (int g = 0; g < 8; g++)
#pragma GCC unroll 4
            for (int t = 0; t < 4; t++) words[t + j / 2 * 4][g + j % 2 * 8] = narrowed[g][t];
    }
}

void unpack_a(const Instruction *in, u32 words[ROW_WORDS][16], bool negated, TileA *a) {
    for (int element = 0, shift = 0; shift < 32; element++, shift += type_bits[in->type]) {
        float *values = (float *)a->values[element];
        for (int i = 0; i < 2 * WORDS; i += WORDS) unpack((u32 *)words + i, in->type, shift, values + i);
        if (negated) for (int i = 0; i < 2 * WORDS; i++) values[i] = -values[i];
    }
}

/* Register i of lane 4g + t holds row g + 8 (i / 2), column 2t + i % 2. A negative `addend` operand means zero. */
static void accumulate(Warp *w, const Instruction *in, float product[8][16], int result, int addend) {
    static const Register zeros;
    const i64 most = HAS(SATFINITE) ? INT32_MAX : INT64_MAX;
    float terms[2][16][4];
    for (int odd = 0; odd < 2; odd++)
        for (int row = 0; row < 16; row++)
#pragma GCC unroll 4
            for (int t = 0; t < 4; t++) terms[odd][row][t] = product[2 * t + odd][row];
    Register sums[4];
    for (int i = 0; i < 4; i++) {
        const u64 *c = addend < 0 ? zeros : OPERAND(addend + i);
        const float *term = (float *)terms[i % 2] + i / 2 * 32;
        if (is_float(in->type)) for (int l = 0; l < 32; l++) sums[i][l] = f32_bits(as_f32(c[l]) + term[l]);
        else for (int l = 0; l < 32; l++) {
            i64 sum = (i64)(i32)c[l] + (i32)term[l];
            sum = sum > most ? most : sum;
            sums[i][l] = sum < ~most ? ~most : sum;
        }
    }
    for (int i = 0; i < 4; i++) memcpy(OPERAND(result + i), sums[i], sizeof(Register));
}

/* The exponent that a value of this type is stored with. Zero takes no part in a sum. */
static int exponent_of(float value, int type) {
    const int least = type == TYPE_E4M3 ? -6 : type == TYPE_E5M2 || type == TYPE_F16 ? -14 : -126;
    return value == 0 ? -1000 : ilogbf(value) < least ? least : ilogbf(value);
}

static double cut_below(double value, int exponent) { return ldexp(trunc(ldexp(value, -exponent)), exponent); }

/* The sum and the products are lined up under the largest exponent, and lose the bits that fall off. */
static float truncated_sum(const Instruction *in, float sum, const float *a, const float *b, Adder adder) {
    int top = exponent_of(sum, TYPE_F32);
    double total = sum;
    for (u32 k = 0; k < adder.products; k++) total += (double)a[k] * b[k];
    if (!isfinite(total)) return total;
    for (u32 k = 0; k < adder.products; k++) {
        const int exponent = exponent_of(a[k], in->type) + exponent_of(b[k], in->source_type);
        if (exponent > top) top = exponent;
    }
    total = cut_below(sum, top - (int)adder.bits);
    for (u32 k = 0; k < adder.products; k++) total += cut_below((double)a[k] * b[k], top - (int)adder.bits);
    return total ? cut_below(total, ilogb(total) - (adder.bits < 23 ? (int)adder.bits : 23)) : 0;
}

static void multiply_and_truncate(Warp *w, const Instruction *in, const TileA *a, float columns[8][8][ROW_WORDS],
                                  int result, int addend, Adder adder) {
    const u32 elements = 32 / type_bits[in->type];
    for (int i = 0; i < 4; i++)
        for (int l = 0; l < 32; l++) {
            float row[32], column[32], sum = addend < 0 ? 0 : as_f32(OPERAND(addend + i)[l]);
            for (u32 k = 0; k < elements * ROW_WORDS; k++) {
                row[k] = a->values[k % elements][k / elements][l / 4 + i / 2 * 8];
                column[k] = columns[k % elements][l % 4 * 2 + i % 2][k / elements];
            }
            for (u32 k = 0; k < elements * ROW_WORDS; k += adder.products)
                sum = truncated_sum(in, sum, row + k, column + k, adder);
            OPERAND(result + i)[l] = f32_bits(sum);
        }
}

/* Sixteen rows of A by eight of B. */
void multiply_tile(Warp *w, const Instruction *in, const TileA *a, u32 b[8][ROW_WORDS], int result, int addend) {
    typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__), aligned(4)));
    const int elements = 32 / type_bits[in->type];
    float columns[8][8][ROW_WORDS], product[8][16];
    for (int e = 0; e < elements; e++) unpack((u32 *)b, in->source_type, e * type_bits[in->type], (float *)columns[e]);
    const Adder adder = launch->adders[type_bits[in->type] == 16];
    if (adder.products && is_float(in->type) && in->type != TYPE_TF32)
        return multiply_and_truncate(w, in, a, columns, result, addend, adder);
    for (u32 row = 0; row < 16; row += sizeof(Vector) / sizeof(float)) {
        Vector sums[8] = {0};
        for (int e = 0; e < elements; e++)
            for (int word = 0; word < ROW_WORDS; word++)
#pragma GCC unroll 8
                for (int n = 0; n < 8; n++) sums[n] += *(Vector *)&a->values[e][word][row] * columns[e][n][word];
#pragma GCC unroll 8
        for (int n = 0; n < 8; n++) *(Vector *)&product[n][row] = sums[n];
    }
    accumulate(w, in, product, result, addend);
}

/* Operands: 4 of D, 2n of A, n of B, 4 of C. Register j of B in lane 4g + t holds word t + 4j of column g. */
OPERATION(mma) {
    const int b_count = (in->count - 8) / 3;
    u32 words[ROW_WORDS][16], b[8][ROW_WORDS] = {0};
    TileA a;
    gather_a(w, in, 4, 2 * b_count, words);
    unpack_a(in, words, false, &a);
    for (int j = 0; j < b_count; j++) {
        const u64 *fragment = OPERAND(4 + 2 * b_count + j);
        u32 narrowed[32];
        for (int l = 0; l < 32; l++) narrowed[l] = fragment[l];
        for (int g = 0; g < 8; g++) memcpy(&b[g][4 * j], narrowed + 4 * g, 16);
    }
    multiply_tile(w, in, &a, b, 0, in->count - 4);
}
