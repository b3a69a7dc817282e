/* mbarrier objects, which live in shared memory. */
#include "model.h"

#define INITIALIZED 2 /* neither zeros nor poison read as this */
#define COUNT_LIMIT ((1 << 20) - 1)

typedef struct {
    i64 bytes : 21;
    u64 pending : 20, expected : 20, phase : 1, state : 2;
} Mbarrier;

static Mbarrier *mbarrier_at(Warp *w, u32 lane, Block *owner, u32 offset) {
    Mbarrier *barrier = (Mbarrier *)locate_shared(w, lane, owner, offset, 8, 8);
    if (barrier->state != INITIALIZED)
        fault(w, lane, STATUS_LAUNCH_FAILED, "the mbarrier at offset %u of cluster rank %u is not initialized",
              offset - SHARED_BASE, owner->rank);
    return barrier;
}

static Mbarrier *mbarrier_operand(Warp *w, const Instruction *in, u32 lane) {
    u64 address = ADDRESS(in->results, lane);
    return mbarrier_at(w, lane, shared_owner(w, lane, in->space, address), SHARED_OFFSET(address));
}

static void update(Warp *w, u32 lane, Mbarrier *barrier, u32 arrivals, i64 bytes) {
    if (arrivals > barrier->pending)
        fault(w, lane, STATUS_LAUNCH_FAILED, "more arrivals at an mbarrier than the %u it expects",
              (u32)barrier->expected);
    if (llabs(barrier->bytes + bytes) > COUNT_LIMIT)
        fault(w, lane, STATUS_LAUNCH_FAILED, "an mbarrier's byte count overflows");
    barrier->pending -= arrivals;
    barrier->bytes += bytes;
    if (!barrier->pending && !barrier->bytes) barrier->phase ^= 1, barrier->pending = barrier->expected;
    idle = 0;
}

void complete_bytes(Warp *w, u32 lane, Block *owner, u32 barrier, u32 bytes) {
    update(w, lane, mbarrier_at(w, lane, owner, barrier), 0, -(i64)bytes);
}

OPERATION(mbarrier_init) {
    EACH_LANE(l, mask) {
        u32 count = OPERAND(2)[l];
        if (count < 1 || count > COUNT_LIMIT)
            fault(w, l, STATUS_ILLEGAL_INSTRUCTION, "an mbarrier cannot count %u arrivals", count);
        *(Mbarrier *)locate(w, l, in->space, ADDRESS(0, l), 8, 8, true) =
            (Mbarrier){.pending = count, .expected = count, .state = INITIALIZED};
    }
}

OPERATION(mbarrier_inval) { EACH_LANE(l, mask) mbarrier_operand(w, in, l)->state = 0; }

OPERATION(mbarrier_expect) { EACH_LANE(l, mask) update(w, l, mbarrier_operand(w, in, l), 0, (u32)OPERAND(2)[l]); }

/* The state that an arrival returns is the parity of its phase. */
OPERATION(mbarrier_arrive) {
    EACH_LANE(l, mask) {
        Mbarrier *barrier = mbarrier_operand(w, in, l);
        u32 amount = in->count > 3 ? OPERAND(3)[l] : 1;
        OPERAND(0)[l] = barrier->phase;
        update(w, l, barrier, HAS(EXPECT_TX) ? 1 : amount, HAS(EXPECT_TX) ? amount : 0);
    }
}

OPERATION(mbarrier_wait) {
    EACH_LANE(l, mask) {
        Mbarrier *barrier = mbarrier_operand(w, in, l);
        u32 parity = OPERAND(3)[l] & 1, offset = SHARED_OFFSET(ADDRESS(1, l));
        while (barrier->phase == parity && deliver_transfer(w, l, offset)) {}
        OPERAND(0)[l] = barrier->phase != parity;
        if (barrier->phase == parity) w->polled = true, w->waited_at = in;
        else learn_from_block(w, 1u << l);
    }
}

/* The copies land here, which is the earliest that the arrival could be seen. */
OPERATION(cp_async_arrive) {
    deliver_copies(w, mask, -1);
    EACH_LANE(l, mask) update(w, l, mbarrier_operand(w, in, l), HAS(NOINC) ? 1 : 0, 0);
}
