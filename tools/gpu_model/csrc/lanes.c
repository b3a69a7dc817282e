/* Operations across the lanes of a warp. The scheduler has gathered all their member lanes. */
#include "model.h"

#define MEMBERS(lane) ((u32)slot_values(w, in->members)[lane] & mask)

OPERATION(shfl) {
    const u64 *value = OPERAND(in->results), *b = OPERAND(in->results + 1), *c = OPERAND(in->results + 2);
    Register values, in_range;
    for (int l = 0; l < 32; l++) {
        int step = b[l] & 31, segment = c[l] >> 8 & 31, bound = (l & segment) | (c[l] & 31 & ~segment);
        int source = in->mode == SHUFFLE_UP ? l - step
                     : in->mode == SHUFFLE_DOWN ? l + step
                     : in->mode == SHUFFLE_BFLY ? l ^ step
                                                : (l & segment) | (step & ~segment);
        in_range[l] = in->mode == SHUFFLE_UP ? source >= bound : source <= bound;
        if (!in_range[l]) source = l;
        values[l] = MEMBERS(l) >> source & 1 ? value[source] : POISON * 0x10001u;
    }
    commit(OPERAND(0), values, mask);
    if (in->results == 2) commit(OPERAND(1), in_range, mask);
}

OPERATION(vote) {
    u32 ballot = true_lanes(OPERAND(1));
    EACH_LANE(l, mask) {
        u32 members = MEMBERS(l), votes = ballot & members;
        OPERAND(0)[l] = in->mode == VOTE_BALLOT ? votes
                        : in->mode == VOTE_ANY  ? votes != 0
                                                : votes == members || (in->mode == VOTE_UNI && !votes);
    }
}

static u64 reduce_lanes(const Instruction *in, const u64 *values, u32 members) {
    i64 total = extend(values[FIRST_LANE(members)], in->type);
    EACH_LANE(l, members & (members - 1)) {
        i64 value = extend(values[l], in->type);
        switch (in->mode) {
        case COMBINE_ADD: total += value; break;
        case COMBINE_MIN: total = value < total ? value : total; break;
        case COMBINE_MAX: total = value > total ? value : total; break;
        case COMBINE_AND: total &= value; break;
        case COMBINE_OR: total |= value; break;
        default: total ^= value;
        }
    }
    return total;
}

OPERATION(redux) {
    for (u32 left = mask; left;) {
        u32 members = MEMBERS(FIRST_LANE(left));
        u64 total = reduce_lanes(in, OPERAND(1), members);
        EACH_LANE(l, members) OPERAND(0)[l] = total;
        left &= ~members;
    }
}

OPERATION(elect) {
    EACH_LANE(l, mask) {
        u32 leader = FIRST_LANE(MEMBERS(l));
        OPERAND(0)[l] = leader;
        OPERAND(1)[l] = l == leader;
    }
}

OPERATION(activemask) { EACH_LANE(l, mask) OPERAND(0)[l] = mask; }

/* The 16-bit halves that a lane holds of an 8 x 8 matrix, as a row and a column. */
#define ROW(lane, half) (HAS(TRANS) ? 2 * ((lane) & 3) + (half) : (lane) >> 2)
#define COLUMN(lane, half) (HAS(TRANS) ? (lane) >> 2 : 2 * ((lane) & 3) + (half))

static void locate_rows(Warp *w, const Instruction *in, int matrices, bool write, uint16_t **rows) {
    locate_lanes(w, in, in->results, in->space, low_bits(8 * matrices), 16, write, (u8 **)rows);
}

OPERATION(ldmatrix) {
    uint16_t *rows[32];
    locate_rows(w, in, in->results, false, rows);
    for (int j = 0; j < in->results; j++) {
        u64 *result = OPERAND(j);
        uint16_t matrix[8][8];
        for (int row = 0; row < 8; row++) memcpy(matrix[row], rows[8 * j + row], 16);
        if (!HAS(TRANS)) for (int l = 0; l < 32; l++) result[l] = ((u32 *)matrix)[l];
        else
            for (int l = 0; l < 32; l++)
                result[l] = matrix[ROW(l, 0)][COLUMN(l, 0)] | (u32)matrix[ROW(l, 1)][COLUMN(l, 1)] << 16;
    }
}

OPERATION(stmatrix) {
    uint16_t *rows[32];
    locate_rows(w, in, in->count - 2, true, rows);
    for (int j = 0; j < in->count - 2; j++)
        for (int l = 0; l < 32; l++)
            for (int half = 0; half < 2; half++)
                rows[8 * j + ROW(l, half)][COLUMN(l, half)] = OPERAND(2 + j)[l] >> 16 * half;
    idle = 0;
}

OPERATION(movmatrix) {
    const u64 *source = OPERAND(1);
#define HALF(half) (source[4 * ROW(lane, half) + COLUMN(lane, half) / 2] >> 16 * (COLUMN(lane, half) & 1) & 0xffff)
    for (int lane = 0; lane < 32; lane++) scratch[lane] = HALF(0) | HALF(1) << 16;
    commit(OPERAND(0), scratch, mask);
}
