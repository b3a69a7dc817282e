/* cp.async. With late delivery the target holds poison from the copy until the wait that covers it. */
#include "model.h"

typedef struct {
    u8 bytes[16];
    u32 offset, size, lane, group;
} Copy;

static void land(Warp *w, const Copy *copy) {
    memcpy(w->block->shared + copy->offset, copy->bytes, copy->size);
    note_shared_store(w->block, copy->offset);
}

/* Operands: target, source, size, then the source's size or a predicate that says to ignore it. */
OPERATION(cp_async) {
    const u32 size = OPERAND(4)[0];
    const bool sized = in->count - !!HAS(CACHE_HINT) > 5;
    EACH_LANE(l, mask) {
        u32 present = !sized ? size : HAS(PREDICATE) ? (OPERAND(5)[l] & 1 ? 0 : size) : (u32)OPERAND(5)[l];
        if (present > size)
            fault(w, l, STATUS_ILLEGAL_INSTRUCTION, "a source size of %u in a copy of %u bytes", present, size);
        u8 *target = locate(w, l, SPACE_SHARED, ADDRESS(0, l), size, size, true);
        Copy copy = {.offset = target - w->block->shared, .size = size, .lane = l, .group = w->copy_groups[l]};
        if (present) memcpy(copy.bytes, locate(w, l, SPACE_GLOBAL, ADDRESS(2, l), present, size, false), present);
        if (launch->late) {
            poison(target, size);
            *(Copy *)append(&w->copies, sizeof copy) = copy;
        } else {
            land(w, &copy);
        }
    }
    idle = 0;
}

/* Lands all but the newest groups of the lanes in the mask; -1 includes copies that are in no group yet. */
void deliver_copies(Warp *w, u32 mask, i32 groups_left) {
    Copy *copies = w->copies.items;
    u32 kept = 0;
    for (const Copy *copy = copies; copy < copies + w->copies.count; copy++) {
        if (mask >> copy->lane & 1 && (i32)(w->copy_groups[copy->lane] - copy->group) > groups_left) land(w, copy);
        else copies[kept++] = *copy;
    }
    w->copies.count = kept;
}

OPERATION(cp_async_commit) { EACH_LANE(l, mask) w->copy_groups[l]++; }
OPERATION(cp_async_wait) { deliver_copies(w, mask, in->count ? (i32)OPERAND(0)[0] : -1); }
