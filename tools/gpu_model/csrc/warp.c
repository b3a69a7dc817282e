/* One warp's turn. Every lane has its own program counter. The runnable lanes with the lowest one go first, so that
 * lanes meet again after a branch; lanes that block or spin stand aside for the others. In reverse order half the
 * lanes run ahead as far as they can, which shows a missing __syncwarp. */
#include "model.h"

#define LOOPS_PER_TURN 4096
#define LONG_TURN_ROUNDS 8 /* what a turn that ran out of loops adds to `idle`, so that an endless loop is caught */
#define EARLY_LANES 0x96696996u /* flipping any bit of a lane's number leads to the other half */

#define X(name) op_##name,
static void (*const operations[])(Warp *, const Instruction *, u32) = {OPERATIONS(X)};
#undef X

_Alignas(64) Register scratch;

void commit(u64 *restrict result, const u64 *restrict values, u32 mask) {
    for (u64 l = 0; l < 32; l++) result[l] ^= (result[l] ^ values[l]) & -((u64)mask >> l & 1);
}

u32 true_lanes(const u64 *predicate) {
    u64 lanes = 0;
    for (u64 l = 0; l < 32; l++) lanes |= (predicate[l] & 1) << l;
    return lanes;
}

static void set_pc(Warp *w, u32 mask, u32 pc) {
    for (u32 l = 0; l < 32; l++) w->pc[l] = mask >> l & 1 ? pc : w->pc[l];
}

static u32 lanes_at(const Warp *w, u32 mask, u32 pc) {
    u32 lanes = 0;
    for (u32 l = 0; l < 32; l++) lanes |= (u32)(w->pc[l] == pc) << l;
    return lanes & mask;
}

static u32 lowest_pc(const Warp *w, u32 mask) {
    u32 lowest = UINT32_MAX;
    EACH_LANE(l, mask) if (w->pc[l] < lowest) lowest = w->pc[l];
    return lowest;
}

static u32 missing_members(Warp *w, const Instruction *in, u32 active) {
    const u64 *members = slot_values(w, in->members);
    u32 needed = 0;
    if (in->members < 0 && (u32)members[0] == ALL_LANES) needed = ALL_LANES;
    else EACH_LANE(l, active) {
        if (!(members[l] >> l & 1)) fault(w, l, STATUS_ILLEGAL_INSTRUCTION, "the lane is not in its own member mask");
        needed |= members[l];
    }
    if (HAS(WHOLE_WARP) && w->live != ALL_LANES)
        fault(w, FIRST_LANE(active), STATUS_ILLEGAL_INSTRUCTION, "needs all 32 lanes, but only 0x%08x are running",
              w->live);
    return needed & w->live & ~active;
}

/* Whether lanes that jump backward should let others run first. */
static bool should_yield(Warp *w) {
    bool long_turn = ++w->loops % LOOPS_PER_TURN == 0, polled = w->polled;
    if (long_turn) idle += LONG_TURN_ROUNDS, w->waited_at = w->at;
    w->polled = false;
    return polled || long_turn;
}

/* Runs lanes that share a program counter until they part, block, or catch up with the lanes at `others`. */
static void run_lanes(Warp *w, u32 mask, u32 pc, u32 others) {
    while (pc < others) {
        const Instruction *in = w->at = &launch->code[pc];
        u32 active = mask;
        if (in->guard) active &= true_lanes(slot_values(w, in->guard)) ^ (HAS(NEGATED) ? ALL_LANES : 0);
        if (!active) {
            pc++;
            continue;
        }
        if (in->op == OP_BRA) {
            bool yield = (u32)in->target <= pc && should_yield(w);
            if (active == mask && !yield) {
                pc = in->target;
                continue;
            }
            set_pc(w, mask, pc + 1);
            set_pc(w, active, in->target);
            if (yield) w->paused |= active;
            return;
        }
        if (in->op == OP_BRANCH_INDEX) {
            set_pc(w, mask, pc + 1);
            return op_branch_index(w, in, active);
        }
        if (in->members && missing_members(w, in, active)) {
            u32 waiting = lanes_at(w, w->paused, pc);
            if (waiting) {
                w->paused &= ~waiting, mask |= waiting;
                continue;
            }
            retry(w, active);
        } else {
            if (w->products.count && in->op != OP_WGMMA) check_accumulator_use(w, in, active);
            operations[in->op](w, in, active);
            if (in->members && launch->reverse) w->regroup = true;
        }
        if (w->regroup) {
            set_pc(w, mask, pc + 1);
            set_pc(w, w->retry, pc);
            w->paused |= w->retry;
            w->regroup = false, w->retry = 0;
            return;
        }
        pc++;
    }
    set_pc(w, mask, pc);
}

void run_warp(Warp *w) {
    w->paused = 0;
    for (u32 ready; (ready = w->live & ~w->asleep & ~w->paused);) {
        if (launch->reverse && ready & EARLY_LANES) ready &= EARLY_LANES;
        u32 pc = lowest_pc(w, ready), mask = lanes_at(w, ready, pc);
        run_lanes(w, mask, pc, lowest_pc(w, ready & ~mask));
    }
}

OPERATION(bra) {} /* taken in run_lanes */

/* Operands: the index, and the length of the table of branches at the target. */
OPERATION(branch_index) {
    EACH_LANE(l, mask) {
        u32 index = OPERAND(0)[l];
        if (index >= OPERAND(1)[l]) fault(w, l, STATUS_ILLEGAL_INSTRUCTION, "branch index %u is past the table", index);
        w->pc[l] = in->target + index;
    }
}

OPERATION(nop) {}
OPERATION(sleep) { w->polled = true; }
OPERATION(trap) { fault(w, FIRST_LANE(mask), STATUS_LAUNCH_FAILED, "trap"); }

OPERATION(clock) {
    static u64 ticks;
    ticks++;
    EACH_LANE(l, mask) OPERAND(0)[l] = ticks;
}
