// out = a * b^T in int8, by 32 x 16 tiles of two warps, with a two-stage cp.async pipeline. K is a multiple of 16.
// Each macro that a test defines plants one fault.
#ifndef GROUPS_LEFT
#define GROUPS_LEFT 1
#endif

DEVICE u32 swizzled(u32 row, u32 chunk) { return row * 32 + (chunk ^ (row >> 2 & 1)) * 16; }

DEVICE void copy_chunk(u32 tile, const char *matrix, int first_row, int rows, int k, int depth) {
    int row = threadIdx.x / 2, chunk = threadIdx.x % 2;
    bool inside = first_row + row < rows && k + 16 * chunk < depth;
#ifdef NO_BOUNDS
    inside = true;
#endif
    const char *source = matrix + (first_row + row) * depth + k + 16 * chunk;
#ifdef MISALIGNED
    source += 4;
#endif
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tile + swizzled(row, chunk)), "l"(source),
                 "r"(inside ? 16 : 0));
}

KERNEL kernel(int *out, const char *a, const char *b, int m, int n, int depth) {
    __shared__ __align__(128) char tiles[2][48 * 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = blockIdx.y * 32, column = blockIdx.x * 16;
    int sums[2][4] = {};
    for (int k = -32; k < depth; k += 32) {
        const u32 current = shared_address(tiles[k >> 5 & 1]), next = shared_address(tiles[~k >> 5 & 1]);
#ifndef NO_BARRIER_BEFORE_COPY
        __syncthreads();
#endif
        copy_chunk(next, a, row, m, k + 32, depth);
        if (warp == 0) copy_chunk(next + 1024, b, column, n, k + 32, depth);
        asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
#ifndef NO_BARRIER_AFTER_WAIT
        __syncthreads();
#endif
        if (k < 0) continue;
        u32 x[4], w[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(current + swizzled(16 * warp + lane % 16, lane / 16)));
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                     : "r"(current + 1024 + swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2)));
        for (int j = 0; j < 2; j++)
            asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                "{%0, %1, %2, %3};"
                : "+r"(sums[j][0]), "+r"(sums[j][1]), "+r"(sums[j][2]), "+r"(sums[j][3])
                : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(w[2 * j]), "r"(w[2 * j + 1]));
    }
    for (int j = 0; j < 2; j++)
        for (int i = 0; i < 4; i++) {
            int r = row + 16 * warp + lane / 4 + i / 2 * 8, c = column + 8 * j + lane % 4 * 2 + i % 2;
            if (r < m && c < n) out[r * n + c] = sums[j][i];
        }
}
