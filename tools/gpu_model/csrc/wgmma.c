/* wgmma, for a K-major A. Each warp computes its 16 rows when it issues the instruction, because the PTX may copy
 * accumulators in flight with moves that the assembler later removes. Asynchrony is modelled by checks: until the wait,
 * the shared operands must not change and nothing but a move or a wgmma may read the accumulators. */
#include "model.h"

#define WARPGROUP 4
#define WAITING_TURNS 3 /* lets other warps act on a stage that was released too early */

typedef struct {
    const Instruction *in;
    u64 a_descriptor, b_descriptor, checksum;
    u32 group;
} Product;

static inline u32 chunk_address(u64 descriptor, u32 row, u32 chunk) {
    static const u32 widths[] = {16, 128, 64, 32};
    u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4,
        stride = (descriptor >> 32 & 0x3fff) << 4;
    u32 width = widths[descriptor >> 62];
    return swizzle(start + row / 8 * stride + row % 8 * width + chunk * (width == 16 ? leading : 16), width);
}

/* Copies rows of a shared operand and returns their checksum. */
static u64 read_rows(Warp *w, u64 descriptor, u32 first, u32 count, u32 (*rows)[ROW_WORDS], bool check_fence) {
    Block *block = w->block;
    const u32 end = SHARED_BASE + launch->shared_bytes;
    u64 checksum = 0;
    if (descriptor >> 49 & 7)
        fault(w, 0, STATUS_NOT_SUPPORTED, "a wgmma descriptor with a base offset is not modelled");
    for (u32 row = 0; row < count; row++) {
#pragma GCC unroll 2
        for (u32 chunk = 0; chunk < 2; chunk++) {
            u32 address = chunk_address(descriptor, first + row, chunk);
            if (address < SHARED_BASE || address + 16 > end) locate_shared(w, 0, block, address, 16, 16);
            const u64 *words = (u64 *)(block->shared + address);
            if (check_fence && block->write_epochs[address / 16] == block->proxy_epoch)
                fault(w, 0, STATUS_LAUNCH_FAILED,
                      "wgmma reads shared offset %u, stored with no fence.proxy.async since", address - SHARED_BASE);
            memcpy(&rows[row][4 * chunk], words, 16);
            checksum = (checksum << 7 | checksum >> 57) +
                       (words[0] * 0x9e3779b97f4a7c15ull + words[1] * 0xc2b2ae3d27d4eb4full);
        }
    }
    return checksum;
}

/* An MN-major operand of 16-bit elements: each of its 16 values of K has a row of the swizzle's width, with the stride
 * offset between groups of eight rows and the leading offset from one such width of N to the next. */
static u64 read_columns(Warp *w, u64 descriptor, u32 count, u32 (*rows)[ROW_WORDS], bool check_fence) {
    if (descriptor >> 62 == 0) fault(w, 0, STATUS_NOT_SUPPORTED, "an MN-major operand with no swizzle is not modelled");
    const u32 chunks = 16 >> (descriptor >> 62), leading = descriptor >> 16 & 0x3fff;
    u64 checksum = 0;
    for (u32 first = 0; first < count; first += 16) {
        u32 by_k[16][ROW_WORDS];
        const u64 start = descriptor + first / 8 / chunks * leading + first / 8 % chunks;
        checksum = 3 * checksum + read_rows(w, start, 0, 16, by_k, check_fence);
        for (u32 n = 0; n < 16 && first + n < count; n++)
            for (u32 k = 0; k < 16; k++) memcpy((char *)rows[first + n] + 2 * k, (char *)by_k[k] + 2 * n, 2);
    }
    return checksum;
}

static u64 read_operands(Warp *w, const Product *product, u32 (*a)[ROW_WORDS], u32 (*b)[ROW_WORDS], bool check_fence) {
    const Instruction *in = product->in;
    u64 checksum = HAS(TRANS) ? read_columns(w, product->b_descriptor, 2 * in->results, b, check_fence)
                              : read_rows(w, product->b_descriptor, 0, 2 * in->results, b, check_fence);
    return HAS(A_IN_REGISTERS)
               ? checksum
               : checksum + 3 * read_rows(w, product->a_descriptor, w->index % WARPGROUP * 16, 16, a, check_fence);
}

static u64 uniform(Warp *w, const u64 *values) {
    for (u32 l = 1; l < 32; l++)
        if (values[l] != values[0]) fault(w, l, STATUS_ILLEGAL_INSTRUCTION, "lanes give wgmma different descriptors");
    return values[0];
}

/* Operands: D; A as 4 registers or a descriptor; B's descriptor; whether to add to D; for floats, A's and B's signs. */
OPERATION(wgmma) {
    if ((w->index | (WARPGROUP - 1)) >= w->block->warp_count)
        fault(w, 0, STATUS_ILLEGAL_INSTRUCTION, "wgmma in a partial warpgroup");
    if (!w->product_fenced) fault(w, 0, STATUS_LAUNCH_FAILED, "wgmma with no wgmma.fence before it");
    const int b_operand = in->results + (HAS(A_IN_REGISTERS) ? 4 : 1);
    Product product = {in, 0, uniform(w, OPERAND(b_operand)), 0, w->product_groups};
    if (!HAS(A_IN_REGISTERS)) product.a_descriptor = uniform(w, OPERAND(in->results));
    u32 a_rows[16][ROW_WORDS], b_rows[256][ROW_WORDS];
    product.checksum = read_operands(w, &product, a_rows, b_rows, true);
    *(Product *)append(&w->products, sizeof product) = product;

    u32 words[ROW_WORDS][16];
    TileA a;
    if (HAS(A_IN_REGISTERS)) gather_a(w, in, in->results, 4, words);
    else for (int i = 0; i < 16 * ROW_WORDS; i++) words[i / 16][i % 16] = a_rows[i % 16][i / 16];
    unpack_a(in, words, is_float(in->type) && (i32)OPERAND(b_operand + 2)[0] != (i32)OPERAND(b_operand + 3)[0], &a);
    bool accumulate = OPERAND(b_operand + 1)[0] & 1;
    for (int first = 0; first < in->results; first += 4)
        multiply_tile(w, in, &a, b_rows + 2 * first, first, accumulate ? first : -1);
    if (!w->product_marks) w->product_marks = calloc(launch->slots, sizeof(u32));
    for (int i = 0; i < in->results; i++) w->product_marks[SLOT(i)] = w->product_groups + 1;
}

void check_accumulator_use(Warp *w, const Instruction *in, u32 mask) {
    u32 mark = 0;
    for (int i = in->results; i < in->count; i++)
        if (SLOT(i) > 0 && w->product_marks[SLOT(i)] > w->products_retired) mark = w->product_marks[SLOT(i)];
    if (mark && in->op != OP_MOV)
        fault(w, FIRST_LANE(mask), STATUS_LAUNCH_FAILED,
              "reads the accumulator of a wgmma in flight, before wgmma.wait_group");
    for (int i = 0; i < in->results; i++) w->product_marks[SLOT(i)] = mark;
}

/* Ends a warp's reading of shared memory for its first `groups` groups. */
static void finish_reading(Warp *w, u32 groups) {
    u32 a_rows[16][ROW_WORDS], b_rows[256][ROW_WORDS];
    for (Product *product = w->products.items, *end = product + w->products.count; product < end; product++) {
        if (product->group >= groups || !product->in) continue;
        if (read_operands(w, product, a_rows, b_rows, false) != product->checksum) {
            w->at = product->in;
            fault(w, 0, STATUS_LAUNCH_FAILED, "a shared operand was overwritten while this wgmma was in flight");
        }
        product->in = NULL;
    }
}

OPERATION(wgmma_fence) { w->product_fenced = true; }
OPERATION(wgmma_commit) { w->product_groups++; }

/* A wgmma belongs to the whole warpgroup: once one warp's wait returns, no warp is still reading its operands. */
OPERATION(wgmma_wait) {
    u32 allowed = OPERAND(0)[0];
    if (w->product_groups <= w->products_retired + allowed) return;
    u32 groups = w->product_groups - allowed, first = w->index / WARPGROUP * WARPGROUP;
    u32 end = first + WARPGROUP < w->block->warp_count ? first + WARPGROUP : w->block->warp_count;
    for (u32 i = first; i < end; i++)
        if (w->block->warps[i].product_groups < groups) return retry(w, mask);
    if (launch->late && w->wait_turns++ < WAITING_TURNS) return retry(w, mask);
    for (u32 i = first; i < end; i++) finish_reading(&w->block->warps[i], groups);

    Product *products = w->products.items;
    u32 done = 0;
    while (done < w->products.count && products[done].group < groups) done++;
    if (done) memmove(products, products + done, (w->products.count -= done) * sizeof(Product));
    w->products_retired = groups, w->wait_turns = 0;
    idle = 0;
}
