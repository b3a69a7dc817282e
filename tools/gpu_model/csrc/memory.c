/* Loads, stores and atomics. */
#include "formats.h"

static inline u64 load(const u8 *bytes, u32 size) {
    return size == 4 ? *(u32 *)bytes : size == 8 ? *(u64 *)bytes : size == 2 ? *(uint16_t *)bytes : *bytes;
}

static inline void store(u8 *bytes, u32 size, u64 value) {
    if (size == 4) *(u32 *)bytes = value;
    else if (size == 8) *(u64 *)bytes = value;
    else if (size == 2) *(uint16_t *)bytes = value;
    else *bytes = value;
}

/* Runs a statement with `size` as a constant. */
#define WITH_CONSTANT_SIZE(statement)                            \
    switch (type_bits[in->type]) {                               \
    case 8: { const u32 size = 1; statement; } break;            \
    case 16: { const u32 size = 2; statement; } break;           \
    case 32: { const u32 size = 4; statement; } break;           \
    default: { const u32 size = 8; statement; }                  \
    }

OPERATION(ld) {
    const u64 sign = sign_bit(in->type);
    const bool uniform = SLOT(in->results) < 0; /* as for every parameter */
    u8 *places[32];
    locate_lanes(w, in, in->results, in->space, mask, type_bits[in->type] / 8 * in->results, false, places);
    for (int i = 0; i < in->results; i++) {
        u64 *values = mask == ALL_LANES ? OPERAND(i) : scratch;
        if (uniform && in->space != SPACE_LOCAL) {
            const u64 size = type_bits[in->type] / 8, value = load(places[0] + i * size, size);
            for (int l = 0; l < 32; l++) values[l] = value;
        } else {
            WITH_CONSTANT_SIZE(_Pragma("GCC unroll 8") for (int l = 0; l < 32; l++) values[l] =
                                   load(places[l] + i * size, size))
        }
        if (sign) for (int l = 0; l < 32; l++) values[l] = (values[l] ^ sign) - sign;
        if (mask != ALL_LANES) commit(OPERAND(i), scratch, mask);
    }
    if (HAS(POLL)) w->polled = true, w->waited_at = in;
}

/* The mode is the vector length. */
OPERATION(st) {
    u8 *places[32];
    locate_lanes(w, in, 0, in->space, mask, type_bits[in->type] / 8 * in->mode, true, places);
    for (int i = 0; i < in->mode; i++) {
        const u64 *values = OPERAND(2 + i);
        WITH_CONSTANT_SIZE(EACH_LANE(l, mask) store(places[l] + i * size, size, values[l]))
    }
    idle = 0;
}

static u64 atomic_float_sum(const Instruction *in, u64 a, u64 b) {
    int flags = in->type == TYPE_F32 && in->space != SPACE_SHARED ? FLAG_FTZ : 0;
    return write_float(read_float(a, in->type, flags) + read_float(b, in->type, flags), in->type, ROUNDING_RN, flags);
}

static u64 atomic_update(const Instruction *in, u64 old, u64 b, u64 c) {
    if (is_float(in->type))
        return atomic_float_sum(in, old, b) | (HAS(PACKED) ? atomic_float_sum(in, old >> 16, b >> 16) << 16 : 0);
    old = extend(old, in->type), b = extend(b, in->type);
    bool less = is_signed(in->type) ? (i64)old < (i64)b : old < b;
    switch (in->mode) {
    case COMBINE_ADD: return old + b;
    case COMBINE_MIN: return less ? old : b;
    case COMBINE_MAX: return less ? b : old;
    case COMBINE_AND: return old & b;
    case COMBINE_OR: return old | b;
    case COMBINE_XOR: return old ^ b;
    case COMBINE_INC: return less ? old + 1 : 0;
    case COMBINE_DEC: return old == 0 || old > b ? b : old - 1;
    case COMBINE_EXCH: return b;
    default: return old == b ? c : old;
    }
}

/* atom, and red, which has no results. The target is the vector length. */
OPERATION(atom) {
    const u32 size = type_bits[in->type] / 8 << !!HAS(PACKED), total = size * in->target;
    EACH_LANE(l, mask) {
        u8 *bytes = locate(w, l, in->space, ADDRESS(in->results, l), total, total, true);
        for (int i = 0; i < in->target; i++, bytes += size) {
            u64 old = load(bytes, size);
            store(bytes, size,
                  atomic_update(in, old, OPERAND(in->results + 2 + i)[l], OPERAND_OR_LAST(in->results + 3)[l]));
            if (load(bytes, size) != old) idle = 0;
            if (in->results) OPERAND(i)[l] = old;
        }
    }
    if (in->results) w->polled = true, w->waited_at = in;
}
