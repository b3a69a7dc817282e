"""The thread pool, the candidates, and what a call allocates."""

import dataclasses
import os
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import numpy as np
import pytest
from cpu_targets import run_guarded

from kgen import KgenError
from kgen.ops.library import load_op
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.c import planner, processor
from kgen.tuning.workbench import as_given

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def problem(name, shape):
    op = load_op(name)
    arrays = sample_inputs(op, shape)
    constants, tensors = as_given(op, arrays)
    return lambda: prepare(op, constants), tensors, lambda got: mismatch(op, arrays, got)


def run_script(body, threads="4"):
    start = """
        import os, threading, time, numpy as np
        from kgen.runtime import dispatch, prepare
        layer = prepare("linear_q4_0_a8", {"w": np.full((2048, 18 * 64), 0x21, np.uint8)})
        x = {"x": np.ones((64, 2048), np.float32)}
        y = dispatch(layer, x)
    """
    script = textwrap.dedent(start) + textwrap.dedent(body)
    environment = os.environ | {"KGEN_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], env=environment, check=True, timeout=120)


@pytest.mark.parametrize("name", ["linear_w8a8", "linear_q4_k_a8", "linear_q4_0_a8", "linear_q4_0"])
@pytest.mark.parametrize("m", [1, 301])
def test_every_candidate_and_thread_count_gives_the_same_bits(name, m, monkeypatch):
    make, tensors, fault = problem(name, (m, 200, 2304))
    results = []
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("KGEN_NUM_THREADS", threads)
        layer = make()
        results += [run_guarded(layer.pinned(choice), tensors) for choice in layer.candidates(tensors)]
    assert fault(results[0]) is None
    assert len({result["y"].tobytes() for result in results}) == 1


def test_many_rows_are_loaded_in_mc_blocks(monkeypatch):
    layer = problem("linear_q4_0_a8", (1, 64, 2048))[0]()
    few, many = (layer.workspace_bytes({"x": np.empty((m, 2048), np.float32)}) for m in (20_000, 60_000))
    assert many < 1.2 * few
    plan_job = planner.plan_job

    def with_short_blocks(*arguments):
        job = plan_job(*arguments)
        if job.member == "gemm":
            job.gemm.mc = job.gemm.block_rows
        return job

    monkeypatch.setattr(planner, "plan_job", with_short_blocks)
    for name in ("linear_q4_0_a8", "linear_w8a8", "linear_w8a8_dynamic"):
        make, tensors, fault = problem(name, (1999, 64, 64))
        assert fault(run_guarded(make(), tensors)) is None


@pytest.mark.parametrize(("k", "order"), [(1024, "act"), (1024, "uneven"), (1000, "plain")])
def test_threads_gather_sorted_columns_within_the_workspace(monkeypatch, k, order):
    monkeypatch.setenv("KGEN_NUM_THREADS", "3")
    arrays, weights = checkpoints.gptq(64, k, order=order)
    assert np.array_equal(run_guarded(prepare("dequantize_gptq", arrays), {})["y"], weights.astype(np.float32))
    layer = prepare("linear_gptq", arrays)
    for rows, dtype in [(1, np.float32), (301, np.float32), (301, np.float16)]:
        x = np.random.default_rng(0).normal(size=(rows, k)).astype(dtype)
        y, expected = run_guarded(layer, {"x": x})["y"], x.astype(np.float64) @ weights.T
        assert np.abs(y - expected).max() < 1e-3 * np.abs(expected).max()


def test_a_spec_narrows_the_launch():
    op = load_op("linear_w8a8")
    launch = (("c", "block_m", (20,)), ("c", "block_k", (50, 64)), ("c", "threads", (1,)))
    arrays = sample_inputs(op, (50, 64, 200))
    constants, tensors = as_given(op, arrays)
    layer = prepare(dataclasses.replace(op, launch=launch), constants)
    choices = layer.candidates(tensors)
    assert {(c["block_m"], c["block_k"], c["threads"]) for c in choices} == {(20, 50, 1), (20, 64, 1)}
    assert mismatch(op, arrays, run_guarded(layer, tensors)) is None


def test_calls_from_many_threads(monkeypatch):
    monkeypatch.setenv("KGEN_NUM_THREADS", "3")
    make, tensors, _ = problem("linear_q4_0_a8", (7, 512, 1024))
    layer, inputs = make(), [{"x": tensors["x"] * np.float32(scale)} for scale in range(1, 7)]
    expected = [dispatch(layer, x) for x in inputs]
    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(lambda i: np.array_equal(dispatch(layer, inputs[i % 6]), expected[i % 6]), range(600)))


@linux_only
def test_workers_sleep_when_idle_and_a_child_of_fork_has_its_own():
    run_script("""
        time.sleep(0.2)
        assert len(os.listdir("/proc/self/task")) == 4
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.02

        def keep_busy():
            while True:
                dispatch(layer, x)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                os._exit(not np.array_equal(dispatch(layer, x), y) or len(os.listdir("/proc/self/task")) != 4)
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_kernel_is_first_used_after_the_main_thread_has_ended():
    run_script("""
        def late():
            threading.main_thread().join()
            try:
                os._exit(not np.allclose(dispatch(layer, {"x": x["x"][:1]}), y[:1]))
            finally:
                os._exit(2)

        threading.Thread(target=late).start()
    """)


def test_a_call_releases_the_interpreter():
    body = """
        import sys
        sys.setswitchinterval(100)  # so this thread goes on only when the other lets go by itself
        out, order = np.empty((4096, 2048), np.float32), []
        x = {"x": np.ones((4096, 2048), np.float32)}
        dispatch(layer, x, out=out)
        caller = threading.Thread(target=lambda: order.append(dispatch(layer, x, out=out).shape))
        caller.start()
        order.append("main")
        caller.join()
        assert order[0] == "main"
    """
    run_script(body, threads="1")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "200000 100000"}, 2),
        (
            {
                "proc/self/cgroup": "4:memory:/\n3:cpu,cpuacct:/hidden/by/a/container",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_the_quota_and_the_affinity_bound_the_threads(files, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    quota = processor.quota(tmp_path)
    monkeypatch.delenv("KGEN_NUM_THREADS", raising=False)
    monkeypatch.setattr(processor, "quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert processor.thread_count() == expected


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5"])
def test_a_bad_thread_count_is_named(text, monkeypatch):
    monkeypatch.setenv("KGEN_NUM_THREADS", text)
    with pytest.raises(KgenError, match="KGEN_NUM_THREADS"):
        problem("linear_w8a8", (1, 4, 4))[0]()


def test_a_call_with_out_and_workspace_allocates_no_buffer():
    make, tensors, fault = problem("linear_q4_0_a8", (128, 512, 1024))
    layer = make()
    out, workspace = np.empty((128, 512), np.float32), np.empty(layer.workspace_bytes(tensors), np.uint8)

    def peak():  # in a new thread, which has no spare workspace
        tracemalloc.start()
        for _ in range(3):
            dispatch(layer, tensors, out=out, workspace=workspace)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(peak).result() < 8192 < workspace.size
    assert fault({"y": out}) is None


def test_a_repeated_call_is_checked_like_the_first():
    make, tensors, _ = problem("linear_q4_0_a8", (6, 64, 64))
    layer, x = make(), tensors["x"]
    y = dispatch(layer, tensors)
    for _ in range(2):
        assert np.array_equal(dispatch(layer, {"x": np.asfortranarray(x)}), y)
        assert np.array_equal(dispatch(layer, {"x": x.reshape(2, 3, 64)}), y.reshape(2, 3, 64))
        assert np.array_equal(dispatch(layer, {"x": (both := x.copy())}, out=both), y)
    for bad in ({"out": y[:5].copy()}, {"out": y.astype(np.float64)}, {"workspace": y[0].copy()}):
        with pytest.raises(KgenError):
            dispatch(layer, tensors, **bad)
