/* The interpreter's state. It runs a warp at a time: a register is one 64-bit word for each of 32 lanes. Bits above
 * a value's type are arbitrary, so every reader narrows what it reads. */
#pragma once
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "codes.h" /* generated from codes.py */

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int32_t i32;
typedef int64_t i64;
typedef u64 Register[32];

#define ALL_LANES 0xffffffffu
#define BARRIERS 16

/* A shared address holds its offset below bit 24. Above is 0 for the thread's own block, else a cluster rank + 1. */
#define RANK_SHIFT 24
#define SHARED_OFFSET(address) ((u32)(address) & ((1u << RANK_SHIFT) - 1))
#define SHARED_WINDOW (0xf1ull << 32)
#define LOCAL_WINDOW (0xf2ull << 32)

/* Mirrors ptx/kernel.py. Operands are results, then sources; an address takes two, a base and an offset. A negative
 * slot names a constant. `guard` and `members` (the lanes that must execute it together) are slots, or 0. */
typedef struct {
    i32 op, type, source_type, mode, space, flags, line, guard, members, results, count, first, target;
} Instruction;

typedef struct {
    u64 begin, end;
} Span;

/* Mirrors driver/execute.py. Spans are indexed by whether they were written; `earlier` is the previous kernel's. */
typedef struct {
    u64 base, size;
    u8 *host;
    u64 read_only;
    Span touched[2], earlier[2];
} Region;

/* A tensor core adds `products` at a time, and keeps `bits` after the point. With no products, sums round as floats do. */
typedef struct {
    u32 products, bits;
} Adder;

/* Mirrors driver/execute.py. */
typedef struct {
    const Instruction *code;
    const i32 *operands;
    Register *constants;
    Region *regions;
    u32 region_count, slots, grid[3], block[3], cluster[3];
    u32 shared_bytes, dynamic_bytes, local_bytes, registers, resident_clusters, sm_count, reverse, late;
    Adder adders[2]; /* for 8-bit and for 16-bit floats */
    u32 waited_first; /* set once a block has met its dependency before letting the next kernel start */
    i32 status, line;
    char message[2048];
} Launch;

typedef struct Block Block;
typedef struct Cluster Cluster;

/* A growable array. */
typedef struct {
    void *items;
    u32 count, capacity;
} List;

typedef struct {
    Register *registers;
    Block *block;
    const Instruction *at, *waited_at;
    u8 *local;
    u32 index, pc[32];
    u32 live, asleep; /* lanes that have not exited; lanes that a barrier holds */
    u32 paused;       /* lanes that gave up the rest of this turn */
    u32 retry;        /* lanes that must execute the instruction again */
    bool regroup;     /* the instruction changed which lanes can run */
    bool polled;      /* it read a value that it may be spinning on */
    u32 dependency_met; /* lanes that have executed griddepcontrol.wait, or synchronized after another did */
    u32 loops, register_limit;
    u32 at_barrier[BARRIERS], arrived; /* lanes in each barrier; barriers that have counted this warp */
    const Instruction *reduction;
    u32 syncing, sync_members[32];
    u32 cluster_arrived, cluster_released;
    List copies, products; /* cp.async and wgmma in flight */
    u32 copy_groups[32];
    u32 product_groups, products_retired, wait_turns;
    bool product_fenced;
    u32 *product_marks; /* for each slot, 1 + the wgmma group that last wrote it */
} Warp;

typedef struct {
    u32 arrived, expected, votes, voters;
} Barrier;

struct Block {
    Cluster *cluster;
    Warp *warps;
    u32 id[3], rank, warp_count, live_warps;
    u8 *shared;
    u32 *write_epochs, proxy_epoch; /* for each 16 shared bytes, the proxy_epoch of their last ordinary store */
    Barrier barriers[BARRIERS];
    List transfers; /* bulk copies in flight to this block */
    i32 spare_registers;
    bool dependency_met, has_triggered; /* by any of its threads */
    bool knows_peers;                   /* it has passed a cluster barrier, so the other blocks have started */
};

struct Cluster {
    Block *blocks;
    u32 id[3], size, live_blocks;
};

/* One launch runs at a time. `idle` counts scheduler rounds since memory or an mbarrier last changed. */
extern Launch *launch;
extern u32 idle;

#define X(name) void op_##name(Warp *w, const Instruction *in, u32 mask);
OPERATIONS(X)
#undef X
#define OPERATION(name) void op_##name(Warp *w, const Instruction *in, u32 mask)

#define EACH_LANE(lane, mask) \
    for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)
#define FIRST_LANE(mask) ((u32)__builtin_ctz(mask))

static inline u64 *slot_values(const Warp *w, i32 slot) {
    return slot >= 0 ? w->registers[slot] : launch->constants[~slot];
}
#define SLOT(i) (launch->operands[in->first + (i)])
#define OPERAND(i) slot_values(w, SLOT(i))
#define OPERAND_OR_LAST(i) OPERAND((i) < in->count ? (i) : in->count - 1)
#define ADDRESS(i, lane) (OPERAND(i)[lane] + OPERAND((i) + 1)[lane])
#define HAS(flag) (in->flags & FLAG_##flag)

extern Register scratch;
void commit(u64 *restrict result, const u64 *restrict values, u32 mask);

/* Sets operand 0 to an expression of a lane's sources a, b, c and d. All lanes compute it, so that the loop vectorizes.
 */
#define MAP(expression)                                                                           \
    do {                                                                                          \
        const u64 *a_ = OPERAND_OR_LAST(in->results), *b_ = OPERAND_OR_LAST(in->results + 1);     \
        const u64 *c_ = OPERAND_OR_LAST(in->results + 2), *d_ = OPERAND_OR_LAST(in->results + 3); \
        u64 *values_ = mask == ALL_LANES ? OPERAND(0) : scratch;                                  \
        _Pragma("GCC ivdep") for (int lane = 0; lane < 32; lane++) {                              \
            __attribute__((unused)) u64 a = a_[lane], b = b_[lane], c = c_[lane], d = d_[lane];   \
            values_[lane] = (expression);                                                         \
        }                                                                                         \
        if (mask != ALL_LANES) commit(OPERAND(0), scratch, mask);                                 \
    } while (0)

/* Types. */
static const u8 type_bits[] = TYPE_BITS;
static inline bool is_signed(int type) { return type >= TYPE_S4 && type <= TYPE_S64; }
static inline bool is_float(int type) { return type >= TYPE_E4M3; }
static inline u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
static inline u64 sign_bit(int type) { return (u64)is_signed(type) << (type_bits[type] - 1); }
static inline u64 extend(u64 value, int type) {
    return ((value & low_bits(type_bits[type])) ^ sign_bit(type)) - sign_bit(type);
}

/* grid.c */
_Noreturn void fault(const Warp *w, u32 lane, int status, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
void *append(List *list, size_t item_size);

/* warp.c */
void run_warp(Warp *w);
u32 true_lanes(const u64 *predicate);
static inline void retry(Warp *w, u32 lanes) { w->retry = lanes, w->regroup = true, w->waited_at = w->at; }

static inline void learn_from_block(Warp *w, u32 lanes) { w->dependency_met |= w->block->dependency_met ? lanes : 0; }

/* addresses.c */
void poison(u8 *bytes, size_t size);
Block *peer(Warp *w, u32 lane, u32 rank);
Block *shared_owner(Warp *w, u32 lane, int space, u64 address);
u8 *locate_shared(Warp *w, u32 lane, Block *owner, u32 offset, u32 size, u32 alignment);
u8 *locate(Warp *w, u32 lane, int space, u64 address, u32 size, u32 alignment, bool write);
void locate_lanes(Warp *w, const Instruction *in, int operand, int space, u32 mask, u32 size, bool write, u8 **places);
void note_shared_store(Block *block, u32 offset);
/* Where the 32, 64 or 128 byte swizzle puts a shared address; a width of 16 is no swizzle. */
static inline u32 swizzle(u32 address, u32 width) { return address ^ ((address >> 7 & (width / 16 - 1)) << 4); }

/* mbarrier.c, copies.c, bulk_copies.c */
void complete_bytes(Warp *w, u32 lane, Block *owner, u32 barrier, u32 bytes);
void deliver_copies(Warp *w, u32 mask, i32 groups_left);
bool deliver_transfer(Warp *w, u32 lane, u32 barrier);
void drop_transfers(Block *block);

/* mma.c, wgmma.c */
#define ROW_WORDS 8 /* no shape is more than 32 bytes deep */
typedef struct {
    float values[8][ROW_WORDS][16]; /* by element of a word, word and row */
} TileA;
void gather_a(Warp *w, const Instruction *in, int first, int count, u32 words[ROW_WORDS][16]);
void unpack_a(const Instruction *in, u32 words[ROW_WORDS][16], bool negated, TileA *a);
void multiply_tile(Warp *w, const Instruction *in, const TileA *a, u32 b[8][ROW_WORDS], int result, int addend);
void check_accumulator_use(Warp *w, const Instruction *in, u32 mask);
