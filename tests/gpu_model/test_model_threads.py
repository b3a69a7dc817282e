"""Control flow, operations across lanes, and faults in a kernel's use of memory and of its neighbours."""

import gpu_model
import numpy as np
import pytest
from model_harness import DriverError, each_schedule, launch, load, run, upload

LANES = np.arange(32)
SOURCE = """
#define T threadIdx.x
KERNEL lanes(int (*out)[32], int *in) {
    const int x = in[T];
    out[0][T] = __shfl_sync(~0u, x, 2, 4);
    out[1][T] = __shfl_xor_sync(~0u, x, 5);
    out[2][T] = __shfl_up_sync(~0u, x, 3, 16);
    out[3][T] = __shfl_down_sync(~0u, x, 3);
    out[4][T] = __reduce_add_sync(~0u, x);
    out[5][T] = __reduce_max_sync(~0u, (u32)x);
    out[6][T] = __reduce_min_sync(T < 16 ? 0xffff : 0xffff0000, x);
    out[7][T] = __ballot_sync(~0u, x < 0);
    out[8][T] = __syncthreads_count(x < 0);
}
KERNEL collatz(int *out) {
    int steps = 0;
    for (u32 x = T + 1; x != 1; ++steps) x = x % 2 ? 3 * x + 1 : x / 2;
    __syncwarp();
    out[T] = __shfl_xor_sync(~0u, steps, 1);
}
KERNEL table(int *out, u32 cases) {
    asm volatile("{ .reg .pred p; setp.lt.u32 p, %2, 30; mov.u32 %0, 9; t: .branchtargets a, b, c; @p brx.idx %1, t;"
                 "bra c; a: mov.u32 %0, 5; bra c; b: mov.u32 %0, 7; c: }" : "=r"(out[T]) : "r"(T % cases), "r"(T));
}
KERNEL stack(int *out, int step) {
    volatile int own[8];
    for (int i = 0; i < 8; ++i) own[i] = T * i;
    out[T] = own[T % 8 * step];
}
KERNEL tickets(u32 *out, u32 *counter) { out[atomicAdd(counter, 1)] = blockIdx.x * blockDim.x + T; }
KERNEL global_write(char *out, int at) { *(int *)(out + at) = 1; }
KERNEL global_read(int *out, char *in, int at) { *out = *(int *)(in + at); }
KERNEL shared_read(float *out, int at) {
    extern __shared__ char bytes[];
    *out = *(float *)(bytes + at);
}
KERNEL neighbour(int *out, int synchronize) {
    __shared__ volatile int box;
    if (T == 0) box = 7;
    if (synchronize) __syncthreads();
    if (T == 32) *out = box;
}
KERNEL swap(int *out, int synchronize) {
    __shared__ volatile int boxes[32];
    boxes[T] = T;
    if (synchronize) __syncwarp();
    out[T] = boxes[T ^ 16];
}
KERNEL uneven(int *out) {
    if (T < 32) asm volatile("bar.sync 1, 64;");
    else asm volatile("bar.sync 2, 64;");
}
KERNEL remote(int *out, int first_barrier, int last_barrier) {
    __shared__ int box;
    box = blockIdx.x + 5;
    if (first_barrier) cluster_sync();
    asm volatile("ld.shared::cluster.u32 %0, [%1];"
                 : "=r"(out[blockIdx.x]) : "r"(in_block(shared_address(&box), blockIdx.x ^ 1)) : "memory");
    if (last_barrier) cluster_sync();
}
KERNEL relay(int *out, int *in, int waiters, int early) {
    if (early) asm volatile("griddepcontrol.launch_dependents;");
    if (T < waiters) asm volatile("griddepcontrol.wait;" ::: "memory");
    out[T] = in[T] + 1;
}
KERNEL unknown(u32 *out) { *out = __match_any_sync(~0u, T); }
"""


def kernel(name):
    return load(SOURCE, name)


def test_operations_across_lanes():
    x = np.random.default_rng(0).integers(-1000, 1000, 32, dtype=np.int32)
    expected = [
        *(x[LANES // 4 * 4 + 2], x[LANES ^ 5]),
        *(x[np.where(LANES % 16 < 3, LANES, LANES - 3)], x[np.where(LANES > 28, LANES, LANES + 3)]),
        *(x.sum(), x.view(np.uint32).max(), x.reshape(2, 16).min(1).repeat(16), sum((x < 0) << LANES), sum(x < 0)),
    ]
    for _ in each_schedule():
        got = run(kernel("lanes"), (9, 32), np.int32, x)
        np.testing.assert_array_equal(got, np.array(np.broadcast_arrays(*expected)).astype(np.int32))


def test_lanes_part_and_meet_again():
    def steps(x):
        return 0 if x == 1 else 1 + steps(3 * x + 1 if x % 2 else x // 2)

    assert run(kernel("collatz"), 32, np.int32).tolist() == [steps((lane ^ 1) + 1) for lane in range(32)]


def test_an_indexed_branch():
    assert run(kernel("table"), 32, np.int32, 3).tolist() == [5, 7, 9] * 10 + [9, 9]
    with pytest.raises(DriverError, match="past the table"):
        run(kernel("table"), 32, np.int32, 4)


def test_each_thread_has_its_own_stack():
    np.testing.assert_array_equal(run(kernel("stack"), 32, np.int32, 1), LANES * (LANES % 8))
    with pytest.raises(DriverError, match="out-of-bounds local"):
        run(kernel("stack"), 32, np.int32, 2)


@pytest.mark.parametrize(("order", "warps"), [("forward", [0, 1, 2, 3]), ("reverse", [3, 2, 1, 0])])
def test_blocks_and_warps_run_in_the_chosen_order(order, warps):
    gpu_model.configure(order=order)
    threads = run(kernel("tickets"), 128, np.uint32, np.zeros(1, np.uint32), grid=(2,), block=64)
    assert sorted(threads) == list(range(128))
    assert (threads[::32] // 32).tolist() == warps


@pytest.mark.parametrize(
    ("at", "message"), [(16, "ILLEGAL_ADDRESS.*out-of-bounds"), (2**32 - 4, "out-of-bounds"), (2, "MISALIGNED_ADDRESS")]
)
@pytest.mark.parametrize("access", ["global_write", "global_read", "shared_read"])
def test_a_bad_address_is_named(access, at, message):
    inputs = [np.zeros(16, np.uint8)] * (access == "global_read")
    run(kernel(access), 4, np.int32, *inputs, 12, shared=16)
    with pytest.raises(DriverError, match=message):
        run(kernel(access), 4, np.int32, *inputs, at, shared=16)
    assert f"kernel {access} in" in gpu_model.faults[-1]
    assert "PTX line" in gpu_model.faults[-1]


def test_memory_that_nothing_wrote_reads_as_nan():
    assert np.isnan(run(kernel("shared_read"), 2, np.float32, 0, shared=16)).all()


def test_a_kernel_that_counts_on_warp_order_is_wrong_in_one_order():
    for order, _ in each_schedule():
        assert run(kernel("neighbour"), 1, np.int32, 1, block=64) == 7
        assert (run(kernel("neighbour"), 1, np.int32, 0, block=64) == 7) == (order == "forward")


def test_a_kernel_that_counts_on_lockstep_is_wrong_in_reverse_order():
    for order, _ in each_schedule():
        assert np.array_equal(run(kernel("swap"), 32, np.int32, 1), LANES ^ 16)
        assert np.array_equal(run(kernel("swap"), 32, np.int32, 0), LANES ^ 16) == (order == "forward")


def test_a_deadlock_names_each_place_of_waiting():
    with pytest.raises(DriverError, match=r"deadlock.*thread \(0, 0, 0\) waits.*thread \(32, 0, 0\) waits"):
        run(kernel("uneven"), 1, np.int32, block=64)


def test_another_block_must_have_started_and_not_left():
    def exchange(*barriers):
        return run(kernel("remote"), 2, np.int32, *barriers, grid=(2,), block=1, cluster=2).tolist()

    assert exchange(1, 1) == [6, 5]
    with pytest.raises(DriverError, match="may not have started"):
        exchange(0, 1)
    with pytest.raises(DriverError, match="has exited"):
        exchange(1, 0)


@pytest.mark.parametrize(
    ("target", "source", "waiters", "early", "message"),
    [
        (3, 2, 64, 1, None),
        (3, 2, 0, 0, "reads memory"),
        (3, 2, 32, 0, "reads memory"),
        (1, 3, 0, 0, "writes memory"),
        (3, 0, 0, 1, None),
        (0, 3, 0, 0, None),
        (0, 3, 0, 1, "writes memory"),
    ],
)
def test_overlapping_launches(target, source, waiters, early, message):
    """Two kernels pass array 0 on to 1 and 2. If the second lets it start early, a third can overlap both."""
    relay, arrays = kernel("relay"), [upload(np.zeros(64, np.int32)) for _ in range(4)]
    launch(relay, arrays[1], arrays[0], 0, 0, block=64)
    launch(relay, arrays[2], arrays[1], 64, early, block=64, programmatic=True)
    arguments = (relay, arrays[target], arrays[source], waiters, 0)
    if message:
        with pytest.raises(DriverError, match=f"{message}.*before griddepcontrol.wait"):
            launch(*arguments, block=64, programmatic=True)
    launch(*arguments, block=64, programmatic=not message)


def test_an_unknown_opcode_is_refused():
    with pytest.raises(DriverError, match=r"INVALID_PTX.*PTX line \d+: unknown opcode match\.any"):
        kernel("unknown")
