/* Blackwell's block-scaled mma.sync. How it adds is not published, so here each sum is exact and rounded once. */
#include "formats.h"

/* A float with no infinity and no NaN. */
static float from_finite(u32 bits, int exponent_bits, int mantissa_bits) {
    const int exponent = bits >> mantissa_bits & low_bits(exponent_bits), bias = (1 << (exponent_bits - 1)) - 1;
    const u32 significand = (bits & low_bits(mantissa_bits)) | (exponent != 0) << mantissa_bits;
    const float size = significand * as_f32((127 + exponent + !exponent - bias - mantissa_bits) << 23);
    return bits >> (exponent_bits + mantissa_bits) & 1 ? -size : size;
}

/* From a place of `width` bits. In a byte, e2m1 lies two bits up. */
static float value_of(u32 bits, int type, int width) {
    switch (type) {
    case SCALED_E4M3: return from_e4m3(bits);
    case SCALED_E5M2: return from_f16(bits << 8);
    case SCALED_E3M2: return from_finite(bits, 3, 2);
    case SCALED_E2M3: return from_finite(bits, 2, 3);
    case SCALED_E2M1: return from_finite(width == 8 ? bits >> 2 : bits, 2, 1);
    case SCALED_UE4M3: return from_e4m3(bits & 0x7f);
    default: return (u8)bits == 0xff ? NAN : ldexpf(1, (u8)bits - 127);
    }
}

typedef struct {
    float values[16][64], scales[16][4];
} ScaledRows;

/* Register j of lane 4g + t holds word t + 4 (j / bands) of row g + 8 (j % bands). After the scales' register come the
 * first byte that is used of it, and which lanes of each four hold it: a pair for A, and one for B. */
static void read_rows(Warp *w, const Instruction *in, int first, int bands, int type, int scales, ScaledRows *rows) {
    const int width = type_bits[in->type], each = 32 / width, count = in->mode >> 12;
    for (int j = 0; j < 2 * bands; j++)
        for (int l = 0; l < 32; l++)
            for (int e = 0; e < each; e++)
                rows->values[l / 4 + j % bands * 8][(l % 4 + j / bands * 4) * each + e] =
                    value_of((u32)OPERAND(first + j)[l] >> e * width, type, width);
    const u32 byte = OPERAND(scales + 1)[0] & 3, lane = OPERAND(scales + 2)[0] * bands & 3;
    for (int row = 0; row < 8 * bands; row++)
        for (int s = 0; s < count; s++)
            rows->scales[row][s] = value_of(OPERAND(scales)[row % 8 * 4 + lane + row / 8] >> 8 * (byte + s), in->mode >> 8 & 15, 8);
}

/* Operands: 4 of D, 4 of A, 2 of B, 4 of C, and 3 each for the scales of A and of B. */
OPERATION(scaled_mma) {
    const int count = in->mode >> 12, block = 256 / type_bits[in->type] / count;
    ScaledRows a, b;
    read_rows(w, in, 4, 2, in->mode & 15, 14, &a);
    read_rows(w, in, 8, 1, in->mode >> 4 & 15, 17, &b);
    Register sums[4];
    for (int i = 0; i < 4; i++)
        for (int l = 0; l < 32; l++) {
            const int row = l / 4 + i / 2 * 8, column = l % 4 * 2 + i % 2;
            double sum = as_f32(OPERAND(10 + i)[l]);
            for (int s = 0; s < count; s++) {
                double dot = 0;
                for (int k = s * block; k < (s + 1) * block; k++) dot += a.values[row][k] * b.values[column][k];
                sum += dot * a.scales[row][s] * b.scales[column][s];
            }
            sums[i][l] = f32_bits(sum);
        }
    for (int i = 0; i < 4; i++) memcpy(OPERAND(i), sums[i], sizeof(Register));
}
