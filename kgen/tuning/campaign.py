"""Tunes many shapes within one budget of time."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial

from kgen.errors import KgenError, TargetError
from kgen.ir.op import Op
from kgen.ops.library import load_op
from kgen.runtime import records
from kgen.toolchain.cache import CacheError
from kgen.tuning.cases import Case
from kgen.tuning.search import SHAPE_SECONDS, Progress, Tuned, search
from kgen.tuning.shapes import shape_for
from kgen.tuning.trials import IsolatedTrials, Task, Trials

_LEAST_SECONDS = 10.0  # a shape's share, however many there are: less would go to making its data

# What became of a task: its result, the reason that it has none, or None if the budget ended first.
Outcome = Tuned | KgenError | None
Outcomes = Generator[tuple[Task, Outcome], None, None]


@dataclass(frozen=True)
class CampaignSettings:
    budget: float | None = None  # seconds, for all shapes together
    timeout: float | None = None  # seconds, after which a candidate is taken to hang
    again: bool = False  # whatever was measured before
    isolate: bool = True

    def __post_init__(self) -> None:
        for name, seconds in (("budget", self.budget), ("timeout", self.timeout)):
            if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
                raise KgenError(f"{name} is {seconds!r}; expected a number of seconds above 0")

    def trials(self) -> Trials:
        return IsolatedTrials(self.timeout) if self.isolate else Trials()

    def deadline(self) -> float:
        """For work that starts now."""
        return time.monotonic() + (self.budget or math.inf)


def tune(
    op: str | os.PathLike[str] | Op,
    shape: tuple[int, int, int] | str,
    *,
    target: str | None = None,
    dtype: str | None = None,
    budget: float | None = None,
    again: bool = False,
    isolate: bool = True,
    progress: Progress | None = None,
) -> Tuned:
    """Checks each candidate against the reference, times those that pass, and stores the winner.

    `shape` is (M, N, K), or a text as `--shape` takes it. `dtype` is the type of x, for an op that takes several.
    `budget` is in seconds. What an earlier search measured is not measured anew, unless `again`. With `isolate`,
    candidates run in a child process. `progress` is told how many candidates are done, and how many there are.
    An op that runs in stages has each of them tuned, and the result is that of the one that gained most.
    """
    record = op if isinstance(op, Op) else load_op(op)
    tasks = Task(Case(record, [shape_for(record, shape)]), target, dtype).each_stage()
    show = (lambda _, done, total: progress(done, total)) if progress else None
    results = []
    for task, outcome in tune_tasks(tasks, CampaignSettings(budget, None, again, isolate), show):
        if not isinstance(outcome, Tuned):
            raise outcome or TargetError(f"the budget of {budget} s ended before a candidate for {task} had been timed")
        results.append(outcome)
    return max(results, key=lambda tuned: tuned.gain)


def tasks_for(cases: Iterable[Case], target: str | None, dtype: str | None) -> list[Task]:
    """One for each op, bucket and stage. What seems to be tuned comes last, so that a budget goes to the rest."""
    tasks: dict[tuple, Task] = {}
    for case in cases:
        for shape in case.shapes:
            place = shape.with_rows(records.bucket(shape.m))
            for task in Task.of(case, shape, target, dtype).each_stage():
                tasks.setdefault((case.op, place, task.stage), task)
    finished = {record.label: record.finished for record in records.every_record()}
    return sorted(tasks.values(), key=lambda task: (task.label in finished, finished.get(task.label, False)))


def share(deadline: float, shapes_left: float) -> float:
    """The seconds after which a search starts no further candidate."""
    left = deadline - time.monotonic()
    return min(max(left / max(shapes_left, 1), _LEAST_SECONDS), SHAPE_SECONDS, 0.75 * left)


def tune_tasks(
    tasks: list[Task], settings: CampaignSettings, progress: Callable[[Task, int, int], None] | None = None
) -> Outcomes:
    """On this machine, one after another."""
    with settings.trials() as trials:
        trials.deadline = settings.deadline()
        for done, task in enumerate(tasks):
            seconds = share(trials.deadline, len(tasks) - done)
            yield task, attempt(trials, task, seconds, settings.again, progress and partial(progress, task))


def attempt(trials: Trials, task: Task, seconds: float, again: bool, progress: Progress | None = None) -> Outcome:
    """One op that a target cannot run does not end a long job, but a cache that cannot be written does."""
    try:
        return search(trials, task, seconds, again, progress) if seconds > 0 else None
    except CacheError:
        raise
    except KgenError as error:
        return error
