"""Tuning as a long job: it survives its candidates, keeps to its budget, resumes, and shares its records."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
from commands import ROOT, finish, kgen, start

from kgen.ir.problem import MatrixShape
from kgen.runtime import records
from kgen.runtime.records import TuningRecord
from kgen.tuning import cluster
from kgen.tuning.shapes import each_bucket

TUNE = ("autotune", "linear_w8a8", "--target", "reference", "--shape")
SHAPE = MatrixShape(6, 20, 64)


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """Each run of a candidate: its name, its process, that one's parent, and M."""
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("STAGED_LOG", str(path := tmp_path / "log"))
    path.touch()
    return lambda: [line.split() for line in path.read_text().splitlines()]


@pytest.fixture
def stage(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import staged_faults")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (tmp_path, Path(__file__).parent, ROOT))))
    return lambda names: monkeypatch.setenv("STAGED", names)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_crash_and_a_hang_are_recorded_and_skipped(stage, log):
    stage("crash usual hang fast")
    out = kgen(*TUNE, "6x20x64", "--timeout", "1.5s").out
    assert "fast, 1.00 s (3.00x the default, usual; 2 candidates)" in out
    assert "rejected crash: it crashed: Segmentation fault" in out and "rejected hang: it hung" in out
    assert set(records.find("reference", SHAPE).rejected) == {"crash", "hang"}
    assert not any(is_running(pid) for _, pid, *_ in log())
    runs = len(log())
    assert "Stored 0 records, and kept 1" in kgen(*TUNE, "M=8,N=20,K=64").out
    assert len(log()) == runs


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_job_that_is_ended_goes_on_where_it_was(stage, log, tmp_path, ending):
    stage("usual slow gated fast")
    process = start("-m", "kgen", *TUNE, "6x20x64")
    [child] = wait_until(lambda: [pid for name, pid, *_ in log() if name == "gated"])
    process.send_signal(ending)
    said = process.communicate()[1]
    if ending == signal.SIGINT:
        assert process.returncode == 130 and said.startswith("Interrupted") and said.count("\n") == 1
    wait_until(lambda: not is_running(child))
    assert list(records.find("reference", SHAPE).timed) == ["usual", "slow"]

    (tmp_path / "gate").touch()
    before = len(log())
    assert "fast, 1.00 s (3.00x the default, usual; 4 candidates)" in kgen(*TUNE, "6x20x64").out
    assert [name for name, *_ in log()[before:]][:4] == ["gated", "gated", "fast", "fast"]


def test_a_budget_ends_a_trial_and_blames_no_candidate(stage):
    stage("usual fast hang")
    begun = time.monotonic()
    out = kgen(*TUNE, "M=5..16,N=20,K=64", "--budget", "8").out
    assert time.monotonic() - begun < 12
    assert "no time for 1 more" in out and "Time ran out for 2 shapes" in out
    record = records.find("reference", SHAPE)
    assert (record.choice, record.rejected, record.finished) == ("fast", {}, False)


def test_one_shape_that_fails_does_not_end_the_job():
    ran = kgen("autotune", "linear_q4_0", "linear_w8a8", "--shape", "2x8x40", "--target", "reference", status=1)
    assert "linear_q4_0 M=2,N=8,K=40 failed" in ran.out and "Stored 1 record." in ran.out


def test_a_range_of_rows_gives_one_shape_for_each_bucket():
    assert each_bucket(["m = 3..20, N=8", "M=7"]) == ["M=4, N=8", "M=8, N=8", "M=16, N=8", "M=20, N=8", "M=7"]
    assert each_bucket(["M=5000..99999", "M=9000..9001"]) == ["M=8192", "M=9000"]


@pytest.mark.parametrize(
    "option", [("--budget", "soon"), ("--budget", "0"), ("--timeout", "-1"), ("--shape", "M=9..2")]
)
def test_a_bad_option_is_named(option):
    assert option[1] in kgen("autotune", "linear_w8a8", *option, status=1).err


def record(m, choice, seconds, **more):
    return TuningRecord(version=1, key="key", shape={"m": m, "n": 8, "k": 8}, choice=choice, seconds=seconds, **more)


def test_merging_keeps_the_better_record(tmp_path, monkeypatch):
    theirs = [record(1, "a", 1), record(2, "a", 3), record(4, "a", 9), record(8, "a", 1), record(16, "a", 1)]
    ours = [record(1, "b", 2), record(2, "b", 2), record(4, "b", 1, finished=False)]
    records.merge(theirs)
    assert "Wrote 5 records" in kgen("records", "export", tmp_path).out
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path / "other"))
    records.merge([*ours, record(8, "b", 5, rejected={"a": "it crashed"})])
    assert kgen("records", "merge", tmp_path / "records.json").out == "Took 3 of 5 records\n"
    assert [records.lookup("key", MatrixShape(m, 8, 8)) for m in (1, 2, 4, 8, 16)] == list("ababa")
    assert "M=16,N=8,K=8" in kgen("records").out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2, "records": {}}', "Upgrade kgen"),
        ('{"version": 1, "records": [{"version": 1}]}', "is damaged"),
        (json.dumps({"version": 1, "records": [record(1, "a", 1).model_dump() | {"pattern": "/../x"}]}), "is damaged"),
        ("[" * 100_000, "is damaged"),
        ("my notes", "is damaged"),
    ],
    ids=range(5),
)
def test_any_other_file_is_neither_merged_nor_overwritten(tmp_path, content, message):
    (path := tmp_path / "file.json").write_text(content)
    assert all(message in kgen("records", command, path, status=1).err for command in ("merge", "export"))
    assert path.read_text() == content and not records.every_record()


WORKER = """
import asyncio, sys
from distributed import Worker

async def main():
    async with Worker(sys.argv[1], host="127.0.0.1", nthreads=2, dashboard=False, dashboard_address="127.0.0.1:0",
                      local_directory=sys.argv[2]) as worker:
        await worker.finished()

asyncio.run(main())
"""


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed")
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with distributed.LocalCluster(n_workers=0, protocol="tcp://", silence_logs=50, **settings) as local:
        yield local


def test_a_cluster_finishes_although_a_worker_is_lost(scheduler, stage, log, tmp_path):
    stage("usual gated fast")
    address = scheduler.scheduler_address
    workers = [start("-c", WORKER, address, tmp_path, KGEN_CACHE=tmp_path / name) for name in ("one", "two")]
    job = start("-m", "kgen", *TUNE, "M=1..4,N=20,K=64", "--scheduler", address)
    try:
        wait_until(lambda: len({parent for name, _, parent, _ in log() if name == "gated"}) == 2)
        workers[0].kill()
        lost = [(pid, m) for _, pid, parent, m in log() if parent == str(workers[0].pid)]
        wait_until(lambda: not is_running(lost[0][0]))
        (tmp_path / "gate").touch()
        assert "Stored 3 records. The gain over the defaults is 3.00x" in finish(job)
    finally:
        for process in (*workers, job):
            process.kill()
            process.communicate()
    assert [records.lookup("reference", MatrixShape(m, 20, 64)) for m in (1, 2, 4)] == ["fast"] * 3
    assert ["fast", str(workers[1].pid), lost[0][1]] in [[name, parent, m] for name, _, parent, m in log()]


def test_a_cluster_finishes_after_a_new_worker_and_a_cancelled_task(scheduler, stage, log, tmp_path):
    def runs():
        return sum(name == "gated" for name, *_ in log())

    distributed = pytest.importorskip("distributed")
    stage("usual gated fast")
    address, state = scheduler.scheduler_address, scheduler.scheduler
    worker = ("-c", WORKER, address, tmp_path)
    processes = [
        start(*worker, KGEN_CACHE=tmp_path / "one"),
        job := start("-m", "kgen", *TUNE, "6x20x64", "--scheduler", address),
    ]
    try:
        wait_until(runs)
        processes[0].kill()
        wait_until(lambda: not state.workers)
        processes.append(start(*worker, KGEN_CACHE=tmp_path / "two"))
        wait_until(lambda: runs() == 2)
        (key,) = state.tasks
        with distributed.Client(address) as client:
            client.cancel(distributed.Future(key, client), force=True)
        wait_until(lambda: set(state.tasks) - {key})
        (tmp_path / "gate").touch()
        assert "The gain over the defaults is 3.00x" in finish(job)
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_a_scheduler_that_falls_silent_or_ends_is_named(scheduler, monkeypatch):
    def once_connected(action):
        def act():
            wait_until(lambda: set(scheduler.scheduler.clients) - known)
            time.sleep(0.3)
            action()

        known, thread = set(scheduler.scheduler.clients), threading.Thread(target=act)
        thread.start()
        said = kgen(*TUNE, "6x20x64", "--scheduler", scheduler.scheduler_address, status=1).err
        answer.set()
        thread.join()
        return said

    answer = threading.Event()
    for name in ("SILENCE_SECONDS", "CONNECT_SECONDS", "_GRACE_SECONDS"):
        monkeypatch.setattr(cluster, name, 1)
    assert "scheduler was lost: no answer" in once_connected(lambda: scheduler.loop.add_callback(answer.wait))
    assert "scheduler was lost" in once_connected(scheduler.close)


def test_a_cluster_with_no_worker_or_no_scheduler_is_named(scheduler, monkeypatch):
    monkeypatch.setattr(cluster, "NO_WORKER_SECONDS", 0)
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    arguments = (*TUNE, "6x20x64", "--scheduler", scheduler.scheduler_address)
    assert "has had no worker" in kgen(*arguments, status=1).err
    scheduler.close()
    assert "cannot work with a Dask scheduler at tcp://127.0.0.1" in kgen(*arguments, status=1).err
