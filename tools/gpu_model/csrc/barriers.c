/* Warp, block and cluster barriers, and the exit of a thread, which may complete any of them. */
#include "model.h"

static void sleep_lanes(Warp *w, u32 mask) { w->asleep |= mask, w->regroup = true, w->waited_at = w->at; }

static void settle_warp(Warp *w) {
    u32 released = 0;
    EACH_LANE(l, w->syncing) if (!(w->sync_members[l] & w->live & ~w->syncing)) released |= 1u << l;
    w->syncing &= ~released, w->asleep &= ~released;
    if (released & w->dependency_met) w->dependency_met |= released;
}

OPERATION(warp_sync) {
    EACH_LANE(l, mask) w->sync_members[l] = OPERAND(0)[l];
    w->syncing |= mask;
    sleep_lanes(w, mask);
    settle_warp(w);
}

static void release(Warp *w, u32 id, const Barrier *barrier) {
    const Instruction *in = w->reduction;
    if (in && w->at_barrier[id]) {
        u32 value = HAS(AND) ? barrier->votes == barrier->voters : HAS(OR) ? barrier->votes != 0 : barrier->votes;
        EACH_LANE(l, w->at_barrier[id]) OPERAND(0)[l] = value;
        w->reduction = NULL;
    }
    learn_from_block(w, w->at_barrier[id]);
    w->asleep &= ~w->at_barrier[id];
    w->at_barrier[id] = 0;
    w->arrived &= ~(1u << id);
}

/* As on the GPU, a warp counts as 32 threads once all its live lanes are in. */
static void settle_block(Warp *w, u32 id) {
    Block *block = w->block;
    Barrier *barrier = &block->barriers[id];
    if (w->live && w->at_barrier[id] == w->live && !(w->arrived >> id & 1))
        w->arrived |= 1u << id, barrier->arrived += 32;
    if (!barrier->arrived || barrier->arrived < (barrier->expected ? barrier->expected : 32 * block->live_warps))
        return;
    for (u32 i = 0; i < block->warp_count; i++)
        if (block->warps[i].arrived >> id & 1) release(&block->warps[i], id, barrier);
    *barrier = (Barrier){0};
}

/* Reads the barrier's number and, if `counted`, its thread count. */
static u32 enter(Warp *w, const Instruction *in, u32 mask, bool counted) {
    u32 lane = FIRST_LANE(mask), id = OPERAND(in->results)[lane],
        expected = counted ? OPERAND(in->results + 1)[lane] : 0;
    if (id >= BARRIERS || expected % 32)
        fault(w, lane, STATUS_ILLEGAL_INSTRUCTION, "no barrier %u of %u threads", id, expected);
    Barrier *barrier = &w->block->barriers[id];
    u32 everyone = 32 * w->block->warp_count;
    if (barrier->arrived && (barrier->expected ? barrier->expected : everyone) != (expected ? expected : everyone))
        fault(w, lane, STATUS_LAUNCH_FAILED, "warps disagree on the thread count of barrier %u", id);
    barrier->expected = expected;
    return id;
}

static void wait_at(Warp *w, u32 id, u32 mask) {
    w->at_barrier[id] |= mask;
    sleep_lanes(w, mask);
    settle_block(w, id);
}

OPERATION(bar_sync) { wait_at(w, enter(w, in, mask, in->count == 2), mask); }

OPERATION(bar_red) {
    u32 id = enter(w, in, mask, in->count == 4);
    w->block->barriers[id].votes += __builtin_popcount(true_lanes(OPERAND(in->count - 1)) & mask);
    w->block->barriers[id].voters += __builtin_popcount(mask);
    w->reduction = in;
    wait_at(w, id, mask);
}

OPERATION(bar_arrive) {
    u32 id = enter(w, in, mask, true);
    w->block->barriers[id].arrived += 32;
    settle_block(w, id);
}

#define EACH_WARP(warp, cluster)                                                              \
    for (Block *block_ = (cluster)->blocks; block_ < (cluster)->blocks + (cluster)->size; block_++) \
        for (Warp *warp = block_->warps; warp < block_->warps + block_->warp_count; warp++)

static void settle_cluster(Cluster *cluster) {
    EACH_WARP(warp, cluster) if (warp->live & ~warp->cluster_arrived) return;
    EACH_WARP(warp, cluster) warp->cluster_released = warp->cluster_arrived, warp->cluster_arrived = 0;
}

OPERATION(cluster_arrive) {
    if (mask & (w->cluster_arrived | w->cluster_released))
        fault(w, FIRST_LANE(mask), STATUS_LAUNCH_FAILED, "a second barrier.cluster.arrive with no wait between");
    w->cluster_arrived |= mask;
    settle_cluster(w->block->cluster);
}

OPERATION(cluster_wait) {
    if (mask & ~w->cluster_released) retry(w, mask & ~w->cluster_released);
    w->block->knows_peers |= (mask & w->cluster_released) != 0;
    learn_from_block(w, mask & w->cluster_released);
    w->cluster_released &= ~mask;
}

/* A block has only the registers it was launched with, so an increase waits for other warps to give some up. */
OPERATION(setmaxnreg) {
    i32 growth = (i32)OPERAND(0)[0] - (i32)w->register_limit;
    if (growth > w->block->spare_registers) {
        retry(w, mask);
        return;
    }
    w->block->spare_registers -= growth;
    w->register_limit += growth;
}

OPERATION(exit) {
    Block *block = w->block;
    if (w->products.count) fault(w, FIRST_LANE(mask), STATUS_LAUNCH_FAILED, "exit with a wgmma in flight");
    w->live &= ~mask;
    w->regroup = true;
    idle = 0;
    if (!w->live && !--block->live_warps) {
        if (block->transfers.count)
            fault(w, FIRST_LANE(mask), STATUS_LAUNCH_FAILED,
                  "the block exits with a bulk copy to its shared memory in flight");
        block->cluster->live_blocks--;
    }
    settle_warp(w);
    for (u32 id = 0; id < BARRIERS; id++) settle_block(w, id);
    settle_cluster(block->cluster);
}
