/* mma.sync, and the tile arithmetic that wgmma shares. Products are summed in f32, which is exact for 8-bit integers:
 * one instruction's sum stays below 2^24. */
#include "formats.h"

void unpack_word(u32 word, int type, float *values) {
    switch (type) {
    case TYPE_S8: for (int i = 0; i < 4; i++) values[i] = (int8_t)(word >> 8 * i); break;
    case TYPE_U8: for (int i = 0; i < 4; i++) values[i] = (u8)(word >> 8 * i); break;
    case TYPE_S4:
    case TYPE_U4: for (int i = 0; i < 8; i++) values[i] = (i64)extend(word >> 4 * i, type); break;
    default: for (int i = 0, shift = 0; shift < 32; shift += type_bits[type]) values[i++] = widen(word >> shift, type);
    }
}

/* Register j of lane 4g + t holds word t + 4 (j / 2) of row g + 8 (j % 2). */
void gather_a(Warp *w, const Instruction *in, int first, int count, Column *a) {
    const int per_word = 32 / type_bits[in->type];
    for (int j = 0; j < count; j++) {
        const u64 *fragment = OPERAND(first + j);
        for (int l = 0; l < 32; l++) {
            float values[8];
            unpack_word(fragment[l], in->type, values);
            for (int i = 0; i < per_word; i++) a[(l % 4 + j / 2 * 4) * per_word + i][l / 4 + j % 2 * 8] = values[i];
        }
    }
}

void multiply_tile(const Column *a, float b[8][MAX_DEPTH], int depth, Column product[8]) {
    Column sums[8] = {0};
    for (int k = 0; k < depth; k++)
#pragma GCC unroll 8
        for (int n = 0; n < 8; n++) sums[n] += a[k] * b[n][k];
    memcpy(product, sums, sizeof sums);
}

/* Register i of lane 4g + t holds row g + 8 (i / 2), column 2t + i % 2. A negative `addend` operand means zero. */
void accumulate_tile(Warp *w, const Instruction *in, const Column product[8], int result, int addend) {
    static const Register zeros;
    Register sums[4];
    for (int i = 0; i < 4; i++) {
        const u64 *c = addend < 0 ? zeros : OPERAND(addend + i);
        float terms[32];
        for (int l = 0; l < 32; l++) terms[l] = product[l % 4 * 2 + i % 2][l / 4 + i / 2 * 8];
        if (is_float(in->type)) {
            for (int l = 0; l < 32; l++) sums[i][l] = f32_bits(as_f32(c[l]) + terms[l]);
        } else {
            const i64 most = HAS(SATFINITE) ? INT32_MAX : INT64_MAX;
            for (int l = 0; l < 32; l++) {
                i64 sum = (i64)(i32)c[l] + (i32)terms[l];
                sums[i][l] = sum > most ? most : sum < ~most ? ~most : sum;
            }
        }
    }
    for (int i = 0; i < 4; i++) memcpy(OPERAND(result + i), sums[i], sizeof(Register));
}

/* Operands: 4 of D, 2n of A, n of B, 4 of C. Register j of B in lane 4g + t holds word t + 4j of column g. */
OPERATION(mma) {
    const int b_count = (in->count - 8) / 3, per_word = 32 / type_bits[in->type];
    Column a[MAX_DEPTH], product[8];
    float b[8][MAX_DEPTH];
    gather_a(w, in, 4, 2 * b_count, a);
    for (int j = 0; j < b_count; j++) {
        const u64 *fragment = OPERAND(4 + 2 * b_count + j);
        for (int l = 0; l < 32; l++) unpack_word(fragment[l], in->source_type, &b[l / 4][(l % 4 + 4 * j) * per_word]);
    }
    multiply_tile(a, b, 4 * b_count * per_word, product);
    accumulate_tile(w, in, product, 0, in->count - 4);
}
