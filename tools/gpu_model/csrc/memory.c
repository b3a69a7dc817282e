/* Checked addresses, loads, stores and atomics. */
#include <inttypes.h>

#include "formats.h"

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
              "out-of-bounds global %s of %u bytes at 0x%" PRIx64 ": offset %" PRId64 " from an allocation of %" PRIu64 " bytes",
              write ? "write" : "read", size, address, (i64)offset, region->size);
    check_alignment(w, lane, "global", address, alignment);
    if (write && region->read_only) fault(w, lane, STATUS_ILLEGAL_ADDRESS, "write to a parameter or constant");
    if (!(w->dependency_met >> lane & 1) &&
        (overlaps(region->earlier[1], address, size) || (write && overlaps(region->earlier[0], address, size))))
        fault(w, lane, STATUS_LAUNCH_FAILED, "%s memory that the previous kernel may still be using, before griddepcontrol.wait",
              write ? "writes" : "reads");
    Span *touched = &region->touched[write];
    if (!touched->end || address < touched->begin) touched->begin = address;
    if (address + size > touched->end) touched->end = address + size;
    return region->host + offset;
}

Block *peer(Warp *w, u32 lane, u32 rank) {
    if (rank != w->block->rank && !w->block->knows_peers)
        fault(w, lane, STATUS_ILLEGAL_ADDRESS, "cluster rank %u may not have started: no cluster barrier has completed", rank);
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
        fault(w, lane, STATUS_ILLEGAL_ADDRESS, "access to the shared memory of cluster rank %u, which has exited", owner->rank);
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

static inline u64 load(const u8 *bytes, u32 size) {
    return size == 4 ? *(u32 *)bytes : size == 8 ? *(u64 *)bytes : size == 2 ? *(uint16_t *)bytes : *bytes;
}

static inline void store(u8 *bytes, u32 size, u64 value) {
    if (size == 4) *(u32 *)bytes = value;
    else if (size == 8) *(u64 *)bytes = value;
    else if (size == 2) *(uint16_t *)bytes = value;
    else *bytes = value;
}

OPERATION(ld) {
    const u32 size = type_bits[in->type] / 8, total = size * in->results;
    const u64 *base = OPERAND(in->results), offset = OPERAND(in->results + 1)[0], sign = sign_bit(in->type);
    const u8 *sources[32];
    EACH_LANE(l, mask) sources[l] = locate(w, l, in->space, base[l] + offset, total, total, false);
    for (int i = 0; i < in->results; i++) {
        u64 *result = OPERAND(i);
        EACH_LANE(l, mask) result[l] = (load(sources[l] + i * size, size) ^ sign) - sign;
    }
    if (HAS(POLL)) w->polled = true, w->waited_at = in;
}

/* The mode is the vector length. */
OPERATION(st) {
    const u32 size = type_bits[in->type] / 8, total = size * in->mode;
    EACH_LANE(l, mask) {
        u8 *bytes = locate(w, l, in->space, ADDRESS(0, l), total, total, true);
        for (int i = 0; i < in->mode; i++) store(bytes + i * size, size, OPERAND(2 + i)[l]);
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
            store(bytes, size, atomic_update(in, old, OPERAND(in->results + 2 + i)[l], OPERAND_OR_LAST(in->results + 3)[l]));
            if (load(bytes, size) != old) idle = 0;
            if (in->results) OPERAND(i)[l] = old;
        }
    }
    if (in->results) w->polled = true, w->waited_at = in;
}

static u64 window_of(int space) { return space == SPACE_LOCAL ? LOCAL_WINDOW : space == SPACE_GLOBAL ? 0 : SHARED_WINDOW; }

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
