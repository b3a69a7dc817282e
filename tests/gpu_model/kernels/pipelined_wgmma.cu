// out = a * b^T in int8, by 64 x 16 tiles. A cluster is two blocks that share their rows of a: each loads half and
// multicasts it. Warps 0 to 3 multiply, and one lane of warp 4 feeds two stages. Each macro that a test defines plants
// one fault.
#ifndef SWIZZLE_MODE
#define SWIZZLE_MODE 1
#endif
#ifndef STAGE_BYTES
#define STAGE_BYTES (80 * 128)
#endif

struct Arguments {
    TensorMap a, b;
    int m, n, depth;
};

DEVICE u64 descriptor(u32 address) { return (address & 0x3ffff) >> 4 | 64ull << 32 | (u64)SWIZZLE_MODE << 62; }

DEVICE void release(u32 barrier) {
    if (threadIdx.x < 2)
        asm volatile(
            "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, threadIdx.x))
            : "memory");
}

KERNEL kernel(int *out, const __grid_constant__ Arguments args) {
    __shared__ __align__(1024) char tiles[2][80 * 128];
    __shared__ u64 barriers[4];
    const u32 full = shared_address(barriers), empty = full + 16, rank = blockIdx.x % 2;
    const int steps = (args.depth + 127) / 128, row = blockIdx.y * 64, column = blockIdx.x * 16;
    if (threadIdx.x < 2) mbarrier_init(full + 8 * threadIdx.x, 1), mbarrier_init(empty + 8 * threadIdx.x, 2);
    asm volatile("fence.mbarrier_init.release.cluster;");
#ifdef NO_FIRST_CLUSTER_SYNC
    __syncthreads();
#else
    cluster_sync();
#endif
    if (threadIdx.x == 128) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&args.a));
        for (int step = 0; step < steps; step++) {
            const u32 stage = step % 2, tile = shared_address(tiles[stage]);
            mbarrier_wait(empty + 8 * stage, (step / 2 & 1) ^ 1);
            mbarrier_expect(full + 8 * stage, STAGE_BYTES);
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(tile + rank * 32 * 128),
                "l"(&args.a), "r"(step * 128), "r"(row + 32 * rank), "r"(full + 8 * stage), "h"((u16)3)
                : "memory");
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1, {%2, %3}], [%4];" ::"r"(tile + 64 * 128),
                         "l"(&args.b), "r"(step * 128), "r"(column), "r"(full + 8 * stage)
                         : "memory");
        }
    } else if (threadIdx.x < 128) {
        int d[8] = {};
        for (int step = 0; step < steps; step++) {
            const u32 stage = step % 2, tile = shared_address(tiles[stage]);
#ifndef NO_FULL_WAIT
            mbarrier_wait(full + 8 * stage, step / 2 & 1);
#endif
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            for (int k = 0; k < 4; k++)
                asm volatile(
                    "wgmma.mma_async.sync.aligned.m64n16k32.s32.s8.s8 {%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1;"
                    : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]), "+r"(d[6]), "+r"(d[7])
                    : "l"(descriptor(tile) + 2 * k), "l"(descriptor(tile + 64 * 128) + 2 * k));
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#ifdef EARLY_RELEASE
            release(empty + 8 * stage);
#endif
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
#ifndef EARLY_RELEASE
            if (step) release(empty + 8 * (1 - stage));
#endif
        }
#ifndef NO_LAST_WAIT
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#endif
        for (int i = 0; i < 8; i++) {
            asm volatile("" : "+r"(d[i])::"memory");
            int r = row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
            int c = column + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
            if (r < args.m && c < args.n) out[r * args.n + c] = d[i];
        }
    }
    __syncwarp();
    cluster_sync();
}
