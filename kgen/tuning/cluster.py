"""Spreads tuning over the workers of a Dask cluster. The records come back to this machine."""

import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import kgen
from kgen.errors import KgenError, TargetError
from kgen.runtime import records
from kgen.runtime.records import TuningRecord
from kgen.tuning.campaign import CampaignSettings, Outcome, Outcomes, attempt, share
from kgen.tuning.search import Tuned
from kgen.tuning.trials import Task

CONNECT_SECONDS = 10.0
NO_WORKER_SECONDS = 60.0  # long enough for a lost worker to be restarted
SILENCE_SECONDS = 30.0  # after which a scheduler that does not answer, or a result that does not come, is lost
_POLL_SECONDS = 0.2
_MOST_SUBMISSIONS = 3
_GRACE_SECONDS = 5.0  # for results that are on their way when the budget ends

_one_at_a_time = threading.Lock()  # on a worker: two searches would disturb each other's timings


def tune_on_cluster(tasks: list[Task], settings: CampaignSettings, address: str) -> Outcomes:
    """In the order in which they finish. Dask gives a lost worker's task to another."""
    try:
        import distributed
    except ImportError:
        raise KgenError("--scheduler needs the package distributed. Install it, or kgen's extra `dask`") from None
    deadline = settings.deadline()
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TargetError(f"cannot work with a Dask scheduler at {address}: {error}") from None
    try:
        yield from _spread(client, tasks, settings, deadline)
    finally:
        with suppress(OSError):  # a scheduler that is lost cannot answer
            client.close(timeout=_GRACE_SECONDS)


def _spread(client: Any, tasks: list[Task], settings: CampaignSettings, deadline: float) -> Outcomes:
    known = defaultdict(list)
    for record in records.every_record():
        known[record.label].append(record)
    waiting, last_seen = deque(tasks), time.monotonic()
    running: dict[Any, Task] = {}
    submissions: Counter[int] = Counter()
    while (waiting and time.monotonic() < deadline) or (running and time.monotonic() < deadline + _GRACE_SECONDS):
        with _reaching_the_scheduler():
            workers = len(client.nthreads(callback_timeout=SILENCE_SECONDS))
        if workers:
            last_seen = time.monotonic()
        elif time.monotonic() > last_seen + NO_WORKER_SECONDS:
            raise TargetError(
                f"the cluster has had no worker for {NO_WORKER_SECONDS:g} s. Start one, and run this again"
            )
        # One task for each worker, so that each knows its share of what is left of the budget. None names its worker:
        # Dask would keep it for one that is gone, although another has taken its place.
        while waiting and len(running) < workers and (left := deadline - time.monotonic()) > 0:
            seconds, task = share(deadline, math.ceil(len(waiting) / workers)), waiting.popleft()
            with _reaching_the_scheduler():
                running[client.submit(_Job(task, settings, seconds, left, known[task.label]), pure=False)] = task
            submissions[id(task)] += 1
        for future in (done := [future for future in running if future.done()]):
            task = running.pop(future)
            try:
                outcome = _collected(future)
            except (CancelledError, OSError):  # the cluster was restarted, or the result was lost with its worker
                if submissions[id(task)] < _MOST_SUBMISSIONS:
                    waiting.appendleft(task)
                    continue
                outcome = TargetError(f"the cluster lost or cancelled it {_MOST_SUBMISSIONS} times")
            if isinstance(outcome, Tuned):
                records.store(outcome.record)
            yield task, outcome
        if not done:
            time.sleep(_POLL_SECONDS)
    yield from ((task, None) for task in (*running.values(), *waiting))


@contextmanager
def _reaching_the_scheduler() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Dask raises many kinds, by how far its client has got with closing itself
        reason = f"no answer in {SILENCE_SECONDS:g} s" if isinstance(error, TimeoutError) else "the connection ended"
        raise TargetError(
            f"the Dask scheduler was lost: {reason}. The results so far are stored; run this again for the rest"
        ) from error


def _collected(future: Any) -> Outcome:
    has_failed = future.status == "error"
    try:
        return future.result(timeout=SILENCE_SECONDS)
    except Exception as error:  # whatever a worker raised, such as that it has no kgen, or that it kept dying
        if not has_failed and isinstance(error, CancelledError | OSError):
            raise
        return TargetError(f"it failed on the cluster: {error or type(error).__name__}")


class _Job:
    """What a worker runs. It is one object, since Dask looks inside a call's arguments for tasks of its own."""

    def __init__(
        self, task: Task, settings: CampaignSettings, seconds: float, left: float, known: list[TuningRecord]
    ) -> None:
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
