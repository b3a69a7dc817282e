"""The driver calls, through the real bindings."""

import ctypes
from contextlib import nullcontext

import gpu_model
import numpy as np
import pytest
from cuda.bindings import driver
from model_harness import DriverError, check, compile_cubin, download, launch, launch_config, load, tensor_map, upload

SOURCE = "KERNEL __launch_bounds__(128) kernel(int *out) { out[threadIdx.x] += 1; }"
Mode, Memory = driver.CUstreamCaptureMode, driver.CUmemorytype
DYNAMIC_SHARED = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
ORDINAL = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


@pytest.fixture
def stream():
    return check(driver.cuStreamCreate(0))


@pytest.fixture
def counts():
    return upload(np.zeros(128, np.int32))


def test_a_graph_runs_only_when_launched(stream, counts):
    kernel = load(SOURCE)
    check(driver.cuStreamBeginCapture(stream, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    scratch = check(driver.cuMemAllocAsync(4, stream))
    launch(kernel, counts, stream=stream)
    check(driver.cuMemFreeAsync(scratch, stream))
    graph = check(driver.cuGraphInstantiate(check(driver.cuStreamEndCapture(stream)), 0))
    for times in range(3):
        assert download(counts, 1, np.int32) == times
        check(driver.cuGraphLaunch(graph, stream))


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda stream, address: driver.cuMemAlloc(4),
        lambda stream, address: driver.cuMemFree(address),
        lambda stream, address: driver.cuStreamSynchronize(stream),
        lambda stream, address: driver.cuCtxSynchronize(),
        lambda stream, address: driver.cuMemsetD8(address, 0, 4),
    ],
    ids=["allocate", "free", "wait for the stream", "wait for the context", "use the legacy stream"],
)
def test_a_forbidden_call_spoils_a_capture(stream, counts, forbidden):
    check(driver.cuStreamBeginCapture(stream, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    status = forbidden(stream, counts)[0]
    assert driver.cuStreamEndCapture(stream)[0].name == "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"
    assert status.name.startswith("CUDA_ERROR_STREAM_CAPTURE")


def test_a_relaxed_thread_may_allocate_during_a_capture(stream):
    check(driver.cuStreamBeginCapture(stream, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    before = check(driver.cuThreadExchangeStreamCaptureMode(Mode.CU_STREAM_CAPTURE_MODE_RELAXED))
    status = driver.cuMemAlloc(4)[0]
    assert check(driver.cuThreadExchangeStreamCaptureMode(before)) == Mode.CU_STREAM_CAPTURE_MODE_RELAXED
    check(driver.cuStreamEndCapture(stream))
    assert not status


def test_copies_and_fills_of_rows(stream):
    source, expected = np.arange(60, dtype=np.uint8).reshape(6, 10), np.zeros((4, 16), np.uint8)
    target, plan = upload(expected), driver.CUDA_MEMCPY2D()
    plan.srcMemoryType, plan.srcHost, plan.srcPitch = Memory.CU_MEMORYTYPE_HOST, source.ctypes.data, 10
    plan.dstMemoryType, plan.dstDevice, plan.dstPitch = Memory.CU_MEMORYTYPE_DEVICE, target, 16
    plan.srcXInBytes, plan.srcY, plan.dstY, plan.WidthInBytes, plan.Height = 2, 3, 1, 7, 3
    check(driver.cuMemcpy2DAsync(plan, stream))
    check(driver.cuMemsetD2D16Async(target + 12, 16, 0x0909, 2, 4, stream))
    expected[1:, :7], expected[:, 12:] = source[3:, 2:9], 9
    np.testing.assert_array_equal(download(target, (4, 16), np.uint8), expected)
    plan.dstY = 2
    with pytest.raises(DriverError, match="not within one device allocation"):
        check(driver.cuMemcpy2D(plan))


def test_freeing_does_not_wait_for_a_kernel(counts):
    launch(load(SOURCE), counts)
    with pytest.raises(DriverError, match="may still be using"):
        check(driver.cuMemFree(counts))


def test_freed_memory_cannot_be_used(counts):
    check(driver.cuCtxSynchronize())
    check(driver.cuMemFree(counts))
    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS"):
        launch(load(SOURCE), counts)
    with pytest.raises(DriverError, match="not the start of a live allocation"):
        check(driver.cuMemFree(counts))


def test_memory_is_limited_and_counted(stream):
    free, total = check(driver.cuMemGetInfo())
    gpu_model.configure(memory=total - free + 1000)
    counters = gpu_model.counters
    counters.reset()
    before, address = counters.live_bytes, check(driver.cuMemAlloc(600))
    with pytest.raises(DriverError, match="OUT_OF_MEMORY"):
        check(driver.cuMemAlloc(600))
    check(driver.cuMemFreeAsync(address, stream))
    check(driver.cuStreamSynchronize(stream))
    assert (counters.allocations, counters.synchronizations) == (1, 1)
    assert (counters.live_bytes, counters.peak_bytes) == (before, before + 600)


def test_devices_keep_apart(counts):
    gpu_model.configure(devices=2)
    kernel = load(SOURCE)
    check(driver.cuCtxPushCurrent(check(driver.cuDevicePrimaryCtxRetain(1))))
    try:
        other = upload(np.zeros(32, np.int32))
        with pytest.raises(DriverError, match="the function is on device 0"):
            launch(kernel, other)
    finally:
        check(driver.cuCtxPopCurrent())
    assert [check(driver.cuPointerGetAttribute(ORDINAL, address + 4)) for address in (counts, other)] == [0, 1]
    with pytest.raises(DriverError, match="not device memory"):
        check(driver.cuPointerGetAttribute(ORDINAL, ctypes.addressof(ctypes.c_int())))
    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS"):
        launch(kernel, other)


@pytest.mark.parametrize(
    ("arch", "shape", "message"),
    [
        ("sm_90a", {"grid": (0,)}, "the grid is"),
        ("sm_90a", {"grid": (1, 65536)}, "the grid is"),
        ("sm_90a", {"block": 160}, "the kernel allows 128"),
        ("sm_90a", {"shared": 48 * 1024 + 1}, "the function allows 49152"),
        ("sm_90a", {"grid": (3,), "cluster": 2}, "not a multiple of the cluster"),
        ("sm_90a", {"grid": (16,), "cluster": 16}, "a cluster of 16"),
        ("sm_80", {"grid": (2,), "cluster": 2}, "has no clusters"),
        ("sm_80", {"programmatic": True}, "need sm_90"),
    ],
)
def test_a_launch_past_a_limit_is_refused(counts, arch, shape, message):
    gpu_model.configure(arch=arch)
    with pytest.raises(DriverError, match=message):
        launch(load(SOURCE), counts, **shape)


def test_shared_memory_limits_occupancy(counts):
    kernel, size = load(SOURCE), 100 * 1024
    with pytest.raises(DriverError, match="not 0 to 232448"):
        check(driver.cuFuncSetAttribute(kernel, DYNAMIC_SHARED, 227 * 1024 + 1))
    check(driver.cuFuncSetAttribute(kernel, DYNAMIC_SHARED, size))
    launch(kernel, counts, shared=size)
    assert gpu_model.counters.launches[-1].shared_bytes == size
    assert check(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(kernel, 128, size)) == 2
    config = launch_config(grid=(2,), shared=size, cluster=2)
    assert check(driver.cuOccupancyMaxActiveClusters(kernel, config)) == gpu_model.settings().sm_count


def test_a_cubin_loads_only_where_it_can_run():
    cubin = bytes(compile_cubin(SOURCE, "sm_80"))
    with pytest.raises(DriverError, match="NO_BINARY_FOR_GPU"):
        check(driver.cuModuleLoad(cubin))
    gpu_model.configure(arch="sm_89")
    check(driver.cuModuleLoad(cubin))


@pytest.mark.parametrize(
    ("offset", "stride", "box", "message"),
    [
        (8, 128, (4, 128), "address .* is not a multiple of 16"),
        (0, 136, (4, 128), "not multiples of 16"),
        (0, 128, (257, 128), "not from 1 to 256"),
        (0, 128, (4, 256), "above the swizzle's 128"),
    ],
)
def test_a_tensor_map_keeps_to_the_rules(counts, offset, stride, box, message):
    with pytest.raises(DriverError, match=message):
        tensor_map(counts + offset, 2, 128, box, stride=stride)


def test_events_time_a_stream(stream, counts):
    start, end = (check(driver.cuEventCreate(0)) for _ in range(2))
    check(driver.cuEventRecord(start, stream))
    launch(load(SOURCE), counts, stream=stream)
    with pytest.raises(DriverError, match="has not been recorded"):
        check(driver.cuEventElapsedTime(start, end))
    check(driver.cuEventRecord(end, stream))
    assert check(driver.cuEventElapsedTime(start, end)) > 0
    assert gpu_model.counters.launches[-1].stream == int(stream)


def wait_by_event(first, second):
    event = check(driver.cuEventCreate(0))
    check(driver.cuEventRecord(event, first))
    check(driver.cuStreamWaitEvent(second, event, 0))


@pytest.mark.parametrize(
    ("between", "is_ordered"),
    [
        (lambda first, second: None, False),
        (lambda first, second: driver.cuStreamSynchronize(second), False),
        (lambda first, second: wait_by_event(second, first), False),
        (lambda first, second: driver.cuStreamSynchronize(first), True),
        (lambda first, second: driver.cuCtxSynchronize(), True),
        (wait_by_event, True),
    ],
)
def test_streams_that_share_memory_must_be_ordered(counts, between, is_ordered):
    kernel, (first, second) = load(SOURCE), (check(driver.cuStreamCreate(1)) for _ in range(2))
    check(driver.cuMemsetD32Async(counts, 4, 32, first))
    launch(kernel, counts + 128, stream=second)
    between(first, second)
    with nullcontext() if is_ordered else pytest.raises(DriverError, match="no event or synchronization between"):
        launch(kernel, counts, stream=second)


def test_the_legacy_stream_waits_for_blocking_streams_only(stream, counts):
    launch(load(SOURCE), counts, stream=stream)
    assert download(counts, 1, np.int32) == 1
    launch(load(SOURCE), counts, stream=check(driver.cuStreamCreate(1)))
    with pytest.raises(DriverError, match=r"a copy in stream 0x0 reads memory that stream .* writes"):
        download(counts, 1, np.int32)
