/* Integer arithmetic, logic and bit fields. */
#include "model.h"

static u64 saturate(i64 value) { return value > INT32_MAX ? INT32_MAX : value < INT32_MIN ? INT32_MIN : value; }

static u64 high_product(u64 a, u64 b, int type) {
    if (type_bits[type] < 64) return extend(a, type) * extend(b, type) >> type_bits[type];
    return is_signed(type) ? (u64)((__int128)(i64)a * (i64)b >> 64) : (u64)((unsigned __int128)a * b >> 64);
}

/* Division by zero gives all ones and does not trap. */
static u64 quotient(u64 a, u64 b, int type) {
    a = extend(a, type), b = extend(b, type);
    if (b == 0) return ~0ull;
    if (!is_signed(type)) return a / b;
    return (i64)b == -1 ? -a : (u64)((i64)a / (i64)b);
}

static inline bool less(u64 a, u64 b, int type) {
    u64 bits = low_bits(type_bits[type]), sign = sign_bit(type);
    return ((a & bits) ^ sign) < ((b & bits) ^ sign);
}

#define TYPED(name, expression) OPERATION(name) { const int type = in->type; (void)type; MAP(expression); }
#define RESULT(function, shift) \
    (function(a >> shift, b >> shift, type) & negative ? 0 : function(a >> shift, b >> shift, type))
#define PAIRWISE(name, function)                                                                   \
    OPERATION(name) {                                                                              \
        const int type = in->type;                                                                 \
        const u64 negative = HAS(RELU) ? sign_bit(type) : 0;                                       \
        if (HAS(PACKED)) MAP(RESULT(function, 16) << 16 | (RESULT(function, 0) & 0xffff));         \
        else MAP(RESULT(function, 0));                                                             \
    }
static inline u64 sum(u64 a, u64 b, int type) { return a + b; }
static inline u64 least(u64 a, u64 b, int type) { return less(a, b, type) ? a : b; }
static inline u64 greatest(u64 a, u64 b, int type) { return less(a, b, type) ? b : a; }

PAIRWISE(add, sum)
PAIRWISE(min, least)
PAIRWISE(max, greatest)
TYPED(sub, a - b)
TYPED(add_sat, saturate((i64)(i32)a + (i32)b))
TYPED(sub_sat, saturate((i64)(i32)a - (i32)b))
TYPED(mul_lo, a * b)
TYPED(mul_hi, high_product(a, b, type))
TYPED(mul_wide, extend(a, type) * extend(b, type))
TYPED(mad_lo, a * b + c)
TYPED(mad_hi, high_product(a, b, type) + c)
TYPED(mad_wide, extend(a, type) * extend(b, type) + c)
TYPED(div, quotient(a, b, type))
TYPED(rem, a - quotient(a, b, type) * b)
TYPED(abs, a & sign_bit(type) ? -a : a)
TYPED(neg, -a)
TYPED(sad, c + (less(a, b, type) ? b - a : a - b))
TYPED(mov, a)
TYPED(and, a & b)
TYPED(or, a | b)
TYPED(xor, a ^ b)
TYPED(not, ~a)
TYPED(cnot, extend(a, type) == 0)
TYPED(shl, (u32)b > 63 ? 0 : a << (b & 63))

OPERATION(shr) {
    const int type = in->type;
    if (is_signed(type)) MAP((i64)extend(a, type) >> ((u32)b > 63 ? 63 : b & 63));
    else MAP((u32)b > 63 ? 0 : extend(a, type) >> (b & 63));
}

OPERATION(shf) {
#define AMOUNT (HAS(CLAMP) ? ((u32)c > 32 ? 32 : (u32)c) : c & 31)
    if (HAS(LEFT)) MAP((b << 32 | (u32)a) << AMOUNT >> 32);
    else MAP((b << 32 | (u32)a) >> AMOUNT);
}

static int bit_length(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

static u64 reverse_bits(u64 value, int bits) {
    u64 reversed = 0;
    for (int i = 0; i < bits; i++) reversed = reversed << 1 | (value >> i & 1);
    return reversed;
}

static u64 find_bit(u64 value, const Instruction *in) {
    value = extend(value, in->type);
    int length = bit_length(value & sign_bit(in->type) ? ~value : value);
    return length && HAS(SHIFTAMT) ? type_bits[in->type] - length : length - 1;
}

static u64 extract_field(u64 value, u32 position, u32 length, int type) {
    if (length == 0) return 0;
    value = extend(value, type);
    if (!is_signed(type)) return position > 63 ? 0 : value >> position & low_bits(length);
    i64 field = (i64)value >> (position > 63 ? 63 : position);
    return length > 63 ? field : (i64)((u64)field << (64 - length)) >> (64 - length);
}

static u64 insert_field(u64 field, u64 into, u32 position, u32 length) {
    if (position > 63) return into;
    u64 bits = low_bits(length) << position;
    return (into & ~bits) | (field << position & bits);
}

static inline u64 permute_bytes(u64 bytes, u64 selectors) {
    u64 result = 0;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        u64 selector = selectors >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xff;
        result |= (selector & 8 ? -(byte >> 7) & 0xff : byte) << 8 * i;
    }
    return result;
}

static inline u64 apply_truth_table(u64 a, u64 b, u64 c, u64 table) {
    u64 result = 0;
#pragma GCC unroll 8
    for (int row = 0; row < 8; row++)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

TYPED(popc, __builtin_popcountll(extend(a, type)))
TYPED(clz, type_bits[type] - bit_length(extend(a, type)))
TYPED(brev, reverse_bits(a, type_bits[type]))
TYPED(bfind, find_bit(a, in))
TYPED(bfe, extract_field(a, b & 0xff, c & 0xff, type))
TYPED(bfi, insert_field(a, b, c & 0xff, d & 0xff))
TYPED(lop3, apply_truth_table(a, b, c, d))

/* The mode is an index into PERMUTATIONS of codes.py. All but the first pick among four fixed selectors. */
OPERATION(prmt) {
    static const u64 selectors[] = {0, 0x6543543243213210, 0x0123701267015670, 0x3333222211110000,
                                    0x3333322232113210, 0x3210221011100000, 0x3232101032321010};
    const u64 fixed = selectors[in->mode];
    MAP(permute_bytes(b << 32 | (u32)a, fixed ? fixed >> 16 * (c & 3) : c));
}

#define WIDTH(operand) (HAS(CLAMP) && (u32)(operand) > 31 ? 32 : (operand) & 31)
OPERATION(bmsk) { MAP(low_bits(WIDTH(b)) << WIDTH(a)); }
OPERATION(szext) { MAP(extract_field(a, 0, WIDTH(b), in->type)); }

/* mul24, and mad24, which has a third source. */
OPERATION(mul24) {
    MAP((extract_field(a, 0, 24, in->type) * extract_field(b, 0, 24, in->type) >> (HAS(HI) ? 16 : 0)) +
        (in->count > 3 ? c : 0));
}

OPERATION(dp4a) {
    const u32 a_sign = is_signed(in->type) << 7, b_sign = is_signed(in->source_type) << 7;
#define BYTE(word, i, sign) (((((u32)word >> 8 * (i)) & 0xff) ^ sign) - sign)
#define TERM(i) BYTE(a, i, a_sign) * BYTE(b, i, b_sign)
    MAP((u32)c + TERM(0) + TERM(1) + TERM(2) + TERM(3));
}

OPERATION(dp2a) {
    const int half = is_signed(in->type) ? TYPE_S16 : TYPE_U16, first = HAS(HI) ? 2 : 0;
    const u32 b_sign = is_signed(in->source_type) << 7;
    MAP(c + extend(a, half) * BYTE(b, first, b_sign) + extend(a >> 16, half) * BYTE(b, first + 1, b_sign));
}

OPERATION(pack) {
    int parts = in->count - 1, bits = type_bits[in->type] / parts;
    Register packed = {0};
    for (int i = 0; i < parts; i++) {
        const u64 *part = OPERAND(1 + i);
        for (int l = 0; l < 32; l++) packed[l] |= (part[l] & low_bits(bits)) << i * bits;
    }
    commit(OPERAND(0), packed, mask);
}

OPERATION(unpack) {
    int bits = type_bits[in->type] / in->results;
    const u64 *packed = OPERAND(in->results);
    for (int i = 0; i < in->results; i++) {
        Register part;
        for (int l = 0; l < 32; l++) part[l] = packed[l] >> i * bits;
        commit(OPERAND(i), part, mask);
    }
}
