"""Two whole matmuls: right under every schedule, and caught once a fault is planted."""

import struct

import gpu_model
import numpy as np
import pytest
from model_harness import DriverError, each_schedule, load, run, tensor_map, upload


def operands(m, n, depth):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, (rows, depth), dtype=np.int8) for rows in (m, n))
    return a, b, a.astype(np.int32) @ b.T.astype(np.int32)


def mma_is_right(m=45, n=21, depth=176, **defines):
    a, b, expected = operands(m, n, depth)
    kernel, grid = load("pipelined_mma.cu", **defines), (-(-n // 16), -(-m // 32))
    return np.array_equal(run(kernel, (m, n), np.int32, a, b, m, n, depth, grid=grid, block=64), expected)


def wgmma_is_right(m=70, n=41, depth=720, **defines):
    a, b, expected = operands(m, n, depth)
    maps = tensor_map(upload(a), m, depth, (32, 128)) + tensor_map(upload(b), n, depth, (16, 128))
    kernel, grid = load("pipelined_wgmma.cu", **defines), (-(-n // 32) * 2, -(-m // 64))
    arguments = maps + struct.pack("3i52x", m, n, depth)
    return np.array_equal(run(kernel, (m, n), np.int32, arguments, grid=grid, block=160, cluster=2), expected)


def outcomes(is_right, **defines):
    """For each schedule "right", "wrong" or the fault's message."""
    found = {}
    for schedule in each_schedule():
        try:
            found[schedule] = "right" if is_right(**defines) else "wrong"
        except DriverError as error:
            found[schedule] = str(error)
    return found


@pytest.mark.parametrize("is_right", [mma_is_right, wgmma_is_right])
def test_a_correct_kernel_is_exact_under_every_schedule(is_right):
    assert set(outcomes(is_right).values()) == {"right"}


@pytest.mark.parametrize("arch", gpu_model.ARCHITECTURES)
def test_mma_runs_on_every_architecture(arch):
    gpu_model.configure(arch=arch)
    assert mma_is_right()


@pytest.mark.parametrize("fault", ["NO_BARRIER_BEFORE_COPY", "NO_BARRIER_AFTER_WAIT"])
def test_a_missing_barrier_gives_a_wrong_result(fault):
    assert "wrong" in outcomes(mma_is_right, **{fault: 1}).values()


def test_a_wrong_wait_count_shows_only_with_late_delivery():
    for (_, delivery), outcome in outcomes(mma_is_right, GROUPS_LEFT=2).items():
        assert outcome == {"late": "wrong", "immediate": "right"}[delivery]


@pytest.mark.parametrize(
    ("is_right", "fault", "message"),
    [
        (mma_is_right, {"NO_BOUNDS": 1}, "ILLEGAL_ADDRESS.*cp.async.*out-of-bounds global read"),
        (mma_is_right, {"MISALIGNED": 1}, "MISALIGNED_ADDRESS.*needs a multiple of 16"),
        (wgmma_is_right, {"EARLY_RELEASE": 1}, "overwritten while this wgmma was in flight"),
        (wgmma_is_right, {"NO_LAST_WAIT": 1}, "accumulator of a wgmma in flight"),
        (wgmma_is_right, {"NO_FULL_WAIT": 1}, "more arrivals at an mbarrier"),
        (wgmma_is_right, {"NO_FIRST_CLUSTER_SYNC": 1}, "rank 1 may not have started"),
        (wgmma_is_right, {"STAGE_BYTES": 81 * 128}, "LAUNCH_TIMEOUT.*try_wait.*deadlock"),
    ],
)
def test_a_planted_fault_is_named(is_right, fault, message):
    with pytest.raises(DriverError, match=message):
        is_right(**fault)
    assert is_right(), "the model goes on after a fault"


def test_a_wrong_swizzle_gives_a_wrong_result():
    assert set(outcomes(wgmma_is_right, SWIZZLE_MODE=2).values()) == {"wrong"}
