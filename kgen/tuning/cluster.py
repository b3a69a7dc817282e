"""Spreads tuning over the workers of a Dask cluster. The records come back to this machine."""

import math
import threading
import time
from collections import defaultdict, deque
from typing import Any

import kgen
from kgen.errors import KgenError, TargetError
from kgen.runtime import records
from kgen.runtime.records import Record
from kgen.tuning.campaign import Outcome, Outcomes, Settings, attempt, share
from kgen.tuning.search import Tuned
from kgen.tuning.trials import Task

CONNECT_SECONDS = 10.0
NO_WORKER_SECONDS = 60.0  # long enough for a lost worker to be restarted
_POLL_SECONDS = 1.0
_GRACE_SECONDS = 5.0  # for results that are on their way when the budget ends

_one_at_a_time = threading.Lock()  # on a worker: two searches would disturb each other's timings


def tune_on_cluster(tasks: list[Task], settings: Settings, address: str) -> Outcomes:
    """In the order in which they finish. Dask gives a lost worker's task to another."""
    try:
        import distributed
    except ImportError:
        raise KgenError("--scheduler needs the package distributed. Install it, or kgen's extra `dask`") from None
    deadline = settings.deadline()
    try:
        with distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False) as client:
            yield from _spread(client, tasks, settings, deadline)
    except (OSError, ValueError) as error:
        raise TargetError(f"cannot work with a Dask scheduler at {address}: {error}") from None


def _spread(client: Any, tasks: list[Task], settings: Settings, deadline: float) -> Outcomes:
    import distributed

    known = defaultdict(list)
    for record in records.every_record():
        known[record.label].append(record)
    waiting, last_seen = deque(tasks), time.monotonic()
    running: dict[Any, tuple[Task, str]] = {}
    while (waiting and time.monotonic() < deadline) or (running and time.monotonic() < deadline + _GRACE_SECONDS):
        workers = list(client.nthreads())
        if workers:
            last_seen = time.monotonic()
        elif time.monotonic() > last_seen + NO_WORKER_SECONDS:
            raise TargetError(
                f"the cluster has had no worker for {NO_WORKER_SECONDS:g} s. Start one, and run this again"
            )
        # One task for each worker, so that each knows its share of what is left of the budget.
        idle = [worker for worker in workers if worker not in {taken for _, taken in running.values()}]
        while waiting and idle and len(running) < len(workers) and (left := deadline - time.monotonic()) > 0:
            seconds = share(deadline, math.ceil(len(waiting) / len(workers)))
            task, worker = waiting.popleft(), idle.pop()
            job = _Job(task, settings, seconds, left, known[task.label])
            running[client.submit(job, pure=False, workers=[worker], allow_other_workers=True)] = task, worker
        if not running:
            time.sleep(_POLL_SECONDS)
            continue
        try:
            with client.as_current():
                done = distributed.wait(list(running), _POLL_SECONDS, "FIRST_COMPLETED").done
        except TimeoutError:
            continue
        for future in done:
            yield running.pop(future)[0], _collected(future)
    yield from ((task, None) for task in (*(task for task, _ in running.values()), *waiting))


def _collected(future: Any) -> Outcome:
    try:
        outcome = future.result()
    except Exception as error:  # whatever a worker raised, such as that it has no kgen, or that it kept dying
        return TargetError(f"it failed on the cluster: {error or type(error).__name__}")
    if isinstance(outcome, Tuned):
        records.store(outcome.record)
    return outcome


class _Job:
    """What a worker runs. It is one object, since Dask looks inside a call's arguments for tasks of its own."""

    def __init__(self, task: Task, settings: Settings, seconds: float, left: float, known: list[Record]) -> None:
        self.task, self.settings, self.seconds, self.left, self.known = task, settings, seconds, left, known
        self.version = kgen.__version__

    def __call__(self) -> Outcome:
        if self.version != kgen.__version__:
            return TargetError(f"a worker has kgen {kgen.__version__}, and this machine has {self.version}")
        deadline = time.monotonic() + self.left
        with _one_at_a_time, self.settings.trials() as trials:
            trials.deadline = deadline
            records.merge(self.known)
            return attempt(trials, self.task, self.seconds, self.settings.again)
