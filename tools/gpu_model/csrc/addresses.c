/* Address spaces, and the checks on every access. */
#include <inttypes.h>

#include "model.h"

void poison(u8 *bytes, size_t size) {
    for (size_t i = 0; i < size / 2; i++) ((uint16_t *)bytes)[i] = POISON;
}

static void check_alignment(Warp *w, u32 lane, const char *space, u64 address, u32 alignment) {
    if (address & (alignment - 1))
        fault(w, lane, STATUS_MISALIGNED_ADDRESS, "misaligned %s address 0x%" PRIx64 ": needs a multiple of %u", space,
              address, alignment);
}

/* The last region that starts at or before the address, or the first. */
static Region *nearest_region(u64 address) {
    static u32 recent;
    Region *regions = launch->regions;
    if (recent < launch->region_count && address - regions[recent].base < regions[recent].size) return regions + recent;
    u32 low = 0, high = launch->region_count;
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (regions[middle].base <= address) low = middle;
        else high = middle;
    }
    return regions + (recent = low);
}

static bool overlaps(Span span, u64 address, u32 size) { return address < span.end && address + size > span.begin; }

static u8 *locate_global(Warp *w, u32 lane, u64 address, u32 size, u32 alignment, bool write) {
    Region *region = nearest_region(address);
    u64 offset = address - region->base;
    if (offset >= region->size || size > region->size - offset)
        fault(w, lane, STATUS_ILLEGAL_ADDRESS,
              "out-of-bounds global %s of %u bytes at 0x%" PRIx64 ": offset %" PRId64 " from an allocation of %" PRIu64
              " bytes",
              write ? "write" : "read", size, address, (i64)offset, region->size);
    check_alignment(w, lane, "global", address, alignment);
    if (write && region->read_only) fault(w, lane, STATUS_ILLEGAL_ADDRESS, "write to a parameter or constant");
    if (!(w->dependency_met >> lane & 1) &&
        (overlaps(region->earlier[1], address, size) || (write && overlaps(region->earlier[0], address, size))))
        fault(w, lane, STATUS_LAUNCH_FAILED,
              "%s memory that the previous kernel may still be using, before griddepcontrol.wait",
              write ? "writes" : "reads");
    Span *touched = &region->touched[write];
    if (!touched->end || address < touched->begin) touched->begin = address;
    if (address + size > touched->end) touched->end = address + size;
    return region->host + offset;
}

Block *peer(Warp *w, u32 lane, u32 rank) {
    if (rank != w->block->rank && !w->block->knows_peers)
        fault(w, lane, STATUS_ILLEGAL_ADDRESS, "cluster rank %u may not have started: no cluster barrier has completed",
              rank);
    return &w->block->cluster->blocks[rank];
}

Block *shared_owner(Warp *w, u32 lane, int space, u64 address) {
    u32 tag = (u32)address >> RANK_SHIFT;
    if (tag == 0 || tag == w->block->rank + 1) return w->block;
    if (space == SPACE_SHARED || tag > w->block->cluster->size)
        fault(w, lane, STATUS_ILLEGAL_ADDRESS, "out-of-bounds shared address 0x%x: not in this %s", (u32)address,
              space == SPACE_SHARED ? "block" : "cluster");
    return peer(w, lane, tag - 1);
}

u8 *locate_shared(Warp *w, u32 lane, Block *owner, u32 offset, u32 size, u32 alignment) {
    if (!owner->live_warps)
        fault(w, lane, STATUS_ILLEGAL_ADDRESS, "access to the shared memory of cluster rank %u, which has exited",
              owner->rank);
    if (offset < SHARED_BASE || (u64)offset + size > SHARED_BASE + launch->shared_bytes)
        fault(w, lane, STATUS_ILLEGAL_ADDRESS, "out-of-bounds shared access of %u bytes at offset %d of %u", size,
              (i32)offset - SHARED_BASE, launch->shared_bytes);
    check_alignment(w, lane, "shared", offset, alignment);
    return owner->shared + offset;
}

void note_shared_store(Block *block, u32 offset) { block->write_epochs[offset / 16] = block->proxy_epoch; }

static int space_of(u64 generic) {
    u64 window = generic >> 32 << 32;
    return window == SHARED_WINDOW ? SPACE_CLUSTER : window == LOCAL_WINDOW ? SPACE_LOCAL : SPACE_GLOBAL;
}

u8 *locate(Warp *w, u32 lane, int space, u64 address, u32 size, u32 alignment, bool write) {
    if (space == SPACE_GENERIC) space = space_of(address);
    if (space == SPACE_GLOBAL) return locate_global(w, lane, address, size, alignment, write);
    if (space == SPACE_LOCAL) {
        if ((u64)(u32)address + size > launch->local_bytes)
            fault(w, lane, STATUS_ILLEGAL_ADDRESS, "out-of-bounds local access of %u bytes at offset %d of %u", size,
                  (i32)address, launch->local_bytes);
        check_alignment(w, lane, "local", (u32)address, alignment);
        return w->local + lane * launch->local_bytes + (u32)address;
    }
    Block *owner = shared_owner(w, lane, space, address);
    u8 *bytes = locate_shared(w, lane, owner, SHARED_OFFSET(address), size, alignment);
    if (write) note_shared_store(owner, SHARED_OFFSET(address));
    return bytes;
}

/* Checks the range that a warp's addresses span. NULL means that each lane needs its own check. */
static u8 *locate_range(Warp *w, int space, u32 mask, u64 low, u64 size, bool write) {
    if (space == SPACE_SHARED) {
        bool inside = low >= SHARED_BASE && low + size <= SHARED_BASE + launch->shared_bytes;
        return inside ? w->block->shared + low : NULL;
    }
    if (space == SPACE_GENERIC ? space_of(low) != SPACE_GLOBAL : space != SPACE_GLOBAL) return NULL;
    const Region *region = nearest_region(low);
    bool inside = low >= region->base && low + size <= region->base + region->size && !(write && region->read_only);
    bool contested = mask & ~w->dependency_met && (region->earlier[0].end || region->earlier[1].end);
    return inside && !contested ? locate_global(w, FIRST_LANE(mask), low, size, 1, write) : NULL;
}

/* Each lane's `size` aligned bytes at an address operand. Lanes outside the mask get some other lane's. */
void locate_lanes(Warp *w, const Instruction *in, int operand, int space, u32 mask, u32 size, bool write, u8 **places) {
    const u64 *base = OPERAND(operand), offset = OPERAND(operand + 1)[0], first = base[FIRST_LANE(mask)];
    const u64 width = space == SPACE_SHARED ? UINT32_MAX : UINT64_MAX;
    u64 addresses[32], low = UINT64_MAX, high = 0, bits = 0;
    for (u64 l = 0; l < 32; l++) {
        const u64 address = addresses[l] = ((first ^ ((first ^ base[l]) & -((u64)mask >> l & 1))) + offset) & width;
        low = address < low ? address : low, high = address > high ? address : high, bits |= address;
    }
    u8 *lowest = bits & (size - 1) || high >> 62 || (high - low) >> 31
                     ? NULL
                     : locate_range(w, space, mask, low, high - low + size, write);
    if (lowest) {
        for (int l = 0; l < 32; l++) places[l] = lowest + (addresses[l] - low);
        if (write && space == SPACE_SHARED) EACH_LANE(l, mask) note_shared_store(w->block, addresses[l]);
        return;
    }
    EACH_LANE(l, mask) places[l] = locate(w, l, space, addresses[l], size, size, write);
    EACH_LANE(l, ~mask) places[l] = places[FIRST_LANE(mask)];
}

static u64 window_of(int space) {
    return space == SPACE_LOCAL ? LOCAL_WINDOW : space == SPACE_GLOBAL ? 0 : SHARED_WINDOW;
}

OPERATION(to_generic) {
    const u64 window = window_of(in->space);
    MAP(window ? window + (u32)a : a);
}

OPERATION(from_generic) {
    const u64 window = window_of(in->space);
    MAP(a - window);
}

OPERATION(isspacep) { MAP(space_of(a) == (in->space == SPACE_SHARED ? SPACE_CLUSTER : in->space)); }

OPERATION(mapa) {
    EACH_LANE(l, mask) {
        u32 rank = OPERAND(2)[l];
        if (rank >= w->block->cluster->size)
            fault(w, l, STATUS_ILLEGAL_ADDRESS, "mapa to rank %u in a cluster of %u", rank, w->block->cluster->size);
    }
    MAP((in->space == SPACE_GENERIC ? SHARED_WINDOW : 0) | ((u32)b + 1) << RANK_SHIFT | SHARED_OFFSET(a));
}

OPERATION(dependency_wait) {
    w->dependency_met |= mask, w->block->dependency_met = true;
    launch->waited_first |= !w->block->has_triggered;
}

OPERATION(dependency_trigger) { w->block->has_triggered = true; }
OPERATION(proxy_fence) { w->block->proxy_epoch++; }
