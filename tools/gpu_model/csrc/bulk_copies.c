/* cp.async.bulk and its tensor form. With late delivery the target of a load holds poison until a thread waits on
 * its mbarrier. Stores to global memory happen at once. */
#include "model.h"

/* Mirrors driver/tensor_maps.py. strides[0] is the element's size. */
typedef struct {
    u64 magic, base, rank, swizzle_width, sizes[5], strides[5];
    uint16_t box[5];
} TensorMap;

typedef struct {
    u8 *bytes;
    u32 offset, size, barrier;
} Transfer;

static void land(Warp *w, u32 lane, Block *owner, Transfer transfer) {
    memcpy(owner->shared + transfer.offset, transfer.bytes, transfer.size);
    memset(owner->write_epochs + transfer.offset / 16, 0, transfer.size / 16 * sizeof(u32));
    complete_bytes(w, lane, owner, transfer.barrier, transfer.size);
}

bool deliver_transfer(Warp *w, u32 lane, u32 barrier) {
    List *list = &w->block->transfers;
    Transfer *transfers = list->items;
    for (u32 i = 0; i < list->count; i++) {
        if (transfers[i].barrier != barrier) continue;
        land(w, lane, w->block, transfers[i]);
        free(transfers[i].bytes);
        memmove(transfers + i, transfers + i + 1, (--list->count - i) * sizeof(Transfer));
        return true;
    }
    return false;
}

void drop_transfers(Block *block) {
    for (u32 i = 0; i < block->transfers.count; i++) free(((Transfer *)block->transfers.items)[i].bytes);
    free(block->transfers.items);
}

static void send_to(Warp *w, u32 lane, Block *owner, Transfer transfer, u32 alignment) {
    u8 *target = locate_shared(w, lane, owner, transfer.offset, transfer.size, alignment);
    if (!launch->late) return land(w, lane, owner, transfer);
    complete_bytes(w, lane, owner, transfer.barrier, 0); /* the mbarrier must exist by now */
    transfer.bytes = memcpy(malloc(transfer.size), transfer.bytes, transfer.size);
    poison(target, transfer.size);
    *(Transfer *)append(&owner->transfers, sizeof transfer) = transfer;
}

/* Operand 0 is the target; at `barrier_operand` are the mbarrier and then any multicast mask. */
static void send(Warp *w, const Instruction *in, u32 lane, u8 *bytes, u32 size, u32 alignment, int barrier_operand) {
    u64 target = ADDRESS(0, lane), barrier = ADDRESS(barrier_operand, lane);
    Transfer transfer = {bytes, SHARED_OFFSET(target), size, SHARED_OFFSET(barrier)};
    Cluster *cluster = w->block->cluster;
    if (!HAS(MULTICAST)) {
        Block *owner = shared_owner(w, lane, in->space, target);
        if (owner != shared_owner(w, lane, in->space, barrier))
            fault(w, lane, STATUS_ILLEGAL_ADDRESS,
                  "the target and the mbarrier of a bulk copy are in different blocks");
        return send_to(w, lane, owner, transfer, alignment);
    }
    u32 ranks = OPERAND(barrier_operand + 2)[lane] & 0xffff;
    if (ranks >> cluster->size)
        fault(w, lane, STATUS_ILLEGAL_ADDRESS, "multicast mask 0x%x in a cluster of %u", ranks, cluster->size);
    EACH_LANE(rank, ranks) send_to(w, lane, peer(w, lane, rank), transfer, alignment);
}

static u32 bulk_size(Warp *w, u32 lane, u32 size) {
    if (size % 16) fault(w, lane, STATUS_ILLEGAL_INSTRUCTION, "a bulk size of %u bytes is not a multiple of 16", size);
    return size;
}

OPERATION(bulk_load) {
    EACH_LANE(l, mask) {
        u32 size = bulk_size(w, l, OPERAND(4)[l]);
        if (size) send(w, in, l, locate(w, l, in->mode, ADDRESS(2, l), size, 16, false), size, 16, 5);
    }
}

OPERATION(bulk_store) {
    EACH_LANE(l, mask) {
        u32 size = bulk_size(w, l, OPERAND(4)[l]);
        if (size)
            memcpy(locate(w, l, SPACE_GLOBAL, ADDRESS(0, l), size, 16, true),
                   locate(w, l, SPACE_SHARED, ADDRESS(2, l), size, 16, false), size);
    }
}

/* A prefetch moves nothing that a kernel can see, so it is no use of the previous kernel's memory. */
OPERATION(bulk_prefetch) {
    u32 met = w->dependency_met;
    w->dependency_met = ALL_LANES;
    EACH_LANE(l, mask) {
        u32 size = bulk_size(w, l, OPERAND(2)[l]);
        if (size) locate(w, l, SPACE_GLOBAL, ADDRESS(0, l), size, 16, false);
    }
    w->dependency_met = met;
}

/* The instruction's mode is its rank. */
static const TensorMap *tensor_map(Warp *w, const Instruction *in, u32 lane, int operand, u32 *box_bytes) {
    const TensorMap *map = (TensorMap *)locate(w, lane, SPACE_GLOBAL, ADDRESS(operand, lane), 128, 64, false);
    if (map->magic != TENSOR_MAP_MAGIC || map->rank != (u64)in->mode)
        fault(w, lane, STATUS_ILLEGAL_INSTRUCTION, "the operand is not a tensor map of rank %d", in->mode);
    *box_bytes = map->strides[0];
    for (u32 d = 0; d < map->rank; d++) *box_bytes *= map->box[d];
    return map;
}

/* Moves the part of a box that lies inside the tensor, to or from the image of shared memory at `offset`. */
static void move_box(Warp *w, const Instruction *in, u32 lane, int operand, u32 offset, u8 *image, bool store) {
    u32 size;
    const TensorMap *map = tensor_map(w, in, lane, operand, &size);
    u32 row_bytes = map->box[0] * map->strides[0];
    i64 first_byte = (i64)(i32)OPERAND(operand + 2)[lane] * (i64)map->strides[0], end = map->sizes[0] * map->strides[0];
    if (first_byte % 16)
        fault(w, lane, STATUS_MISALIGNED_ADDRESS, "misaligned box: it starts at byte %ld of a row", (long)first_byte);
    for (u32 row = 0; row < size / row_bytes; row++) {
        u64 address = map->base;
        bool inside = true;
        for (u32 d = 1, rest = row; d < map->rank; rest /= map->box[d++]) {
            i64 index = (i64)(i32)OPERAND(operand + 2 + d)[lane] + rest % map->box[d];
            inside &= (u64)index < map->sizes[d];
            address += index * map->strides[d];
        }
        for (u32 chunk = 0; inside && chunk < row_bytes; chunk += 16) {
            i64 byte = first_byte + chunk;
            if (byte < 0 || byte >= end) continue;
            u32 present = end - byte < 16 ? end - byte : 16;
            u8 *global = locate(w, lane, SPACE_GLOBAL, address + byte, present, 16, store);
            u8 *shared = image + swizzle(offset + row * row_bytes + chunk, map->swizzle_width) - offset;
            memcpy(store ? global : shared, store ? shared : global, present);
        }
    }
}

OPERATION(tensor_load) {
    static u8 image[1 << 18];
    EACH_LANE(l, mask) {
        u32 size, offset = SHARED_OFFSET(ADDRESS(0, l));
        tensor_map(w, in, l, 2, &size);
        locate_shared(w, l, w->block, offset, size, 128);
        move_box(w, in, l, 2, offset, memset(image, 0, size), false);
        send(w, in, l, image, size, 128, 4 + in->mode);
    }
}

OPERATION(tensor_store) {
    EACH_LANE(l, mask) {
        u32 size, offset = SHARED_OFFSET(ADDRESS(2 + in->mode, l));
        tensor_map(w, in, l, 0, &size);
        move_box(w, in, l, 0, offset, locate_shared(w, l, w->block, offset, size, 128), true);
    }
}
