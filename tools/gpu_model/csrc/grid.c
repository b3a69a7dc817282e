/* Runs a grid. One cluster runs at a time, each warp as far as it can go; the next joins it only if it stalls, up to
 * the number that the device could hold at once. */
#include <stdarg.h>
#include <stdio.h>

#include "model.h"

#define MAX_RESIDENT 256
#define ROUNDS_BEFORE_NEXT_CLUSTER 32
#define ROUNDS_BEFORE_DEADLOCK 20000

Launch *launch;
u32 idle;
static jmp_buf on_fault;
static Cluster clusters[MAX_RESIDENT];

static u32 volume(const u32 *sides) { return sides[0] * sides[1] * sides[2]; }

static void unflatten(u64 index, const u32 *sides, u32 *id) {
    id[0] = index % sides[0], id[1] = index / sides[0] % sides[1], id[2] = index / sides[0] / sides[1];
}

static void say_list(const char *format, va_list arguments) {
    size_t used = strlen(launch->message);
    vsnprintf(launch->message + used, sizeof launch->message - used, format, arguments);
}

static void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
}

static void say_place(const Warp *w, u32 lane) {
    u32 thread[3];
    const u32 *block = w->block->id;
    unflatten(32 * w->index + lane, launch->block, thread);
    say("block (%u, %u, %u), thread (%u, %u, %u)", block[0], block[1], block[2], thread[0], thread[1], thread[2]);
}

void fault(const Warp *w, u32 lane, int status, const char *format, ...) {
    say_place(w, lane);
    say(": ");
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
    launch->status = status, launch->line = w->at->line;
    longjmp(on_fault, 1);
}

void *append(List *list, size_t item_size) {
    if (list->count == list->capacity)
        list->items = realloc(list->items, (list->capacity = 2 * list->capacity + 16) * item_size);
    return (u8 *)list->items + list->count++ * item_size;
}

/* Registers are most of a cluster's memory. They are kept between launches, to spare the page faults. */
static Register *registers_for(u32 place, size_t count) {
    static struct { Register *registers; size_t count; } kept[MAX_RESIDENT];
    if (kept[place].count < count) {
        free(kept[place].registers);
        kept[place].registers = aligned_alloc(64, count * sizeof(Register));
        kept[place].count = count;
    }
    return kept[place].registers;
}

static void set_special_registers(Warp *w) {
    const Block *block = w->block;
    u64 common[SPECIAL_COUNT] = {
        [SPECIAL_WARPID] = w->index,
        [SPECIAL_SMID] = ((block->cluster - clusters) * block->cluster->size + block->rank) % launch->sm_count,
        [SPECIAL_NSMID] = launch->sm_count,
        [SPECIAL_CLUSTER_CTARANK] = block->rank,
        [SPECIAL_CLUSTER_NCTARANK] = block->cluster->size,
        [SPECIAL_DYNAMIC_SMEM_SIZE] = launch->dynamic_bytes,
    };
    for (int d = 0; d < 3; d++) {
        common[SPECIAL_NTID_X + d] = launch->block[d];
        common[SPECIAL_CTAID_X + d] = block->id[d];
        common[SPECIAL_NCTAID_X + d] = launch->grid[d];
        common[SPECIAL_CLUSTERID_X + d] = block->cluster->id[d];
        common[SPECIAL_NCLUSTERID_X + d] = launch->grid[d] / launch->cluster[d];
        common[SPECIAL_CLUSTER_CTAID_X + d] = block->id[d] % launch->cluster[d];
        common[SPECIAL_CLUSTER_NCTAID_X + d] = launch->cluster[d];
    }
    for (int slot = 0; slot < SPECIAL_COUNT; slot++)
        for (u32 l = 0; l < 32; l++) w->registers[slot][l] = common[slot];
    for (u32 l = 0; l < 32; l++) {
        u32 thread[3];
        unflatten(32 * w->index + l, launch->block, thread);
        for (int d = 0; d < 3; d++) w->registers[SPECIAL_TID_X + d][l] = thread[d];
        w->registers[SPECIAL_LANEID][l] = l;
        w->registers[SPECIAL_LANEMASK_EQ][l] = 1u << l;
        w->registers[SPECIAL_LANEMASK_LT][l] = low_bits(l);
        w->registers[SPECIAL_LANEMASK_LE][l] = low_bits(l + 1);
        w->registers[SPECIAL_LANEMASK_GT][l] = ~low_bits(l + 1);
        w->registers[SPECIAL_LANEMASK_GE][l] = ~low_bits(l);
    }
}

static u8 *poisoned(size_t size) {
    u8 *bytes = malloc(size + 2);
    poison(bytes, size + 1);
    return bytes;
}

static void start_cluster(u32 place, u64 index) {
    Cluster *cluster = &clusters[place];
    const u32 threads = volume(launch->block), warp_count = (threads + 31) / 32, size = volume(launch->cluster);
    const u32 shared_end = SHARED_BASE + launch->shared_bytes;
    u32 counts[3];
    for (int d = 0; d < 3; d++) counts[d] = launch->grid[d] / launch->cluster[d];
    *cluster = (Cluster){.blocks = calloc(size, sizeof(Block)), .size = size, .live_blocks = size};
    unflatten(index, counts, cluster->id);
    Register *registers = registers_for(place, (size_t)size * warp_count * launch->slots);
    for (u32 rank = 0; rank < size; rank++) {
        Block *block = &cluster->blocks[rank];
        *block = (Block){.cluster = cluster, .warps = calloc(warp_count, sizeof(Warp)), .rank = rank,
                         .warp_count = warp_count, .live_warps = warp_count, .shared = poisoned(shared_end),
                         .write_epochs = calloc(shared_end / 16 + 1, sizeof(u32)), .proxy_epoch = 1};
        unflatten(rank, launch->cluster, block->id);
        for (int d = 0; d < 3; d++) block->id[d] += cluster->id[d] * launch->cluster[d];
        for (u32 i = 0; i < warp_count; i++, registers += launch->slots) {
            block->warps[i] = (Warp){.registers = registers,
                                     .block = block,
                                     .index = i,
                                     .live = low_bits(threads - 32 * i),
                                     .local = poisoned(32 * launch->local_bytes),
                                     .register_limit = launch->registers};
            set_special_registers(&block->warps[i]);
        }
    }
}

static void end_cluster(Cluster *cluster) {
    for (u32 rank = 0; rank < cluster->size; rank++) {
        Block *block = &cluster->blocks[rank];
        for (Warp *w = block->warps; w < block->warps + block->warp_count; w++)
            free(w->local), free(w->copies.items), free(w->products.items), free(w->product_marks);
        drop_transfers(block);
        free(block->warps), free(block->shared), free(block->write_epochs);
    }
    free(cluster->blocks);
    *cluster = (Cluster){0};
}

static u64 in_order(u64 index, u64 count) { return launch->reverse ? count - 1 - index : index; }

static void run_round(Cluster *cluster) {
    for (u32 rank = 0; rank < cluster->size; rank++) {
        Block *block = &cluster->blocks[in_order(rank, cluster->size)];
        for (u32 i = 0; i < block->warp_count; i++) run_warp(&block->warps[in_order(i, block->warp_count)]);
    }
}

static void report_deadlock(void) {
    const Cluster *cluster = clusters;
    while (!cluster->size) cluster++;
    say("deadlock");
    for (const Block *block = cluster->blocks; block < cluster->blocks + cluster->size; block++) {
        i32 previous = 0;
        for (const Warp *w = block->warps; w < block->warps + block->warp_count; w++) {
            if (!w->live) continue;
            i32 line = (w->waited_at ? w->waited_at : w->at)->line;
            if (line == previous) continue;
            if (!launch->line) launch->line = line;
            say("; ");
            say_place(w, FIRST_LANE(w->live));
            say(" waits at line %d", previous = line);
        }
    }
    launch->status = STATUS_LAUNCH_TIMEOUT;
}

static void run_clusters(void) {
    const u64 total = (u64)launch->grid[0] * launch->grid[1] * launch->grid[2] / volume(launch->cluster);
    const u32 places = launch->resident_clusters < MAX_RESIDENT ? launch->resident_clusters : MAX_RESIDENT;
    u64 started = 0;
    for (u32 running = 0; running || started < total; idle++) {
        if (started < total && running < places && (!running || idle > ROUNDS_BEFORE_NEXT_CLUSTER)) {
            u32 place = 0;
            while (clusters[place].size) place++;
            start_cluster(place, in_order(started++, total));
            running++, idle = 0;
        }
        if (idle > ROUNDS_BEFORE_DEADLOCK) return report_deadlock();
        for (u32 place = 0, left = running; left; place++) {
            if (!clusters[place].size) continue;
            left--;
            run_round(&clusters[place]);
            if (!clusters[place].live_blocks) end_cluster(&clusters[place]), running--;
        }
    }
}

__attribute__((visibility("default"))) void run_grid(Launch *request) {
    launch = request;
    if (!setjmp(on_fault)) run_clusters();
    for (u32 place = 0; place < MAX_RESIDENT; place++) end_cluster(&clusters[place]);
}
