"""Finds the fastest right way to run one op at one shape, and records it for the dispatcher.

The record is rewritten after each candidate, so a search that is cut short is of use, and the next goes on from it.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from kgen.errors import TargetError
from kgen.ir.problem import Choice
from kgen.runtime import records
from kgen.runtime.records import TuningRecord
from kgen.tuning.trials import Opened, OutOfTime, Task, Trials

SHAPE_SECONDS = 40.0  # after which no further candidate is started
_FINALISTS = 3
_FINAL_ROUNDS = 3
_FINAL_SHARE = 0.25  # of a search's time, which the final rounds may add
_LEAST_GAIN = 1.02  # a smaller one is as likely to be noise

Progress = Callable[[int, int], None]  # how many candidates are done, and how many there are


@dataclass
class Tuned:
    """What a search measured."""

    target: str
    default: Choice  # the cost model's default among those that gave the right answer
    best: Choice
    seconds: dict[Choice, float] = field(repr=False)
    rejected: dict[Choice, str] = field(repr=False)  # with the reason
    untried: int  # candidates that there was no time for
    is_new: bool = field(repr=False)  # false if an earlier search left nothing to do
    record: TuningRecord = field(repr=False)

    @property
    def gain(self) -> float:
        return self.seconds[self.default] / self.seconds[self.best]


def search(trials: Trials, task: Task, seconds: float, again: bool, progress: Progress | None = None) -> Tuned | None:
    """None if the deadline of `trials` came before any candidate had been timed."""
    start = time.monotonic()
    try:
        state = _Search(trials, task, trials.open(task))
    except OutOfTime:
        return None
    if not again and (finished := state.resume()):
        return state.result(finished, is_new=False)
    count, is_settled = len(state.opened.candidates), False
    with suppress(OutOfTime):
        for choice in state.untried:
            state.try_out(choice)
            if progress:
                progress(count - len(state.untried), count)
            if state.seconds:
                records.store(state.record(finished=False))
                if time.monotonic() > start + seconds:
                    break
        if not state.seconds:
            reason = next((f"{choice}: {fault}" for choice, fault in state.rejected.items()), "there is none")
            raise TargetError(f"no candidate for {task} is usable; {reason}")
        state.settle(start + (1 + _FINAL_SHARE) * seconds)
        is_settled = True
    if not state.seconds:
        return None
    records.store(record := state.record(finished=is_settled and not state.untried))
    return state.result(record, is_new=True)


class _Search:
    def __init__(self, trials: Trials, task: Task, opened: Opened) -> None:
        self.trials, self.task, self.opened = trials, task, opened
        self.by_text = {str(choice): choice for choice in opened.candidates}
        self.seconds: dict[Choice, float] = {}  # in the cost model's order
        self.rejected: dict[Choice, str] = {}
        self.finalists: list[Choice] = []

    @property
    def untried(self) -> list[Choice]:
        return [c for c in self.opened.candidates if c not in self.seconds and c not in self.rejected]

    @property
    def default(self) -> Choice:
        return next(choice for choice in self.opened.candidates if choice in self.seconds)

    def resume(self) -> TuningRecord | None:
        """Takes up what an earlier search measured, and returns its record if that leaves nothing to do."""
        record, rows = records.find(self.opened.key, self.opened.shape), records.sizes_of(self.opened.shape).m
        if record is None or record.choice not in self.by_text or record.choice not in record.timed:
            return None
        self.rejected = {self.by_text[text]: fault for text, fault in record.rejected.items() if text in self.by_text}
        if record.finished or record.shape["m"] == rows:  # times at two M cannot be compared
            self.seconds = {self.by_text[text]: time for text, time in record.timed.items() if text in self.by_text}
        return record if record.finished else None

    def try_out(self, choice: Choice) -> None:
        try:
            self.trials.load(choice)
            if fault := self.trials.mismatch(choice):
                self.rejected[choice] = fault
            else:
                self.seconds[choice] = self.trials.seconds(choice)
        except TargetError as error:
            self.rejected[choice] = str(error)

    def settle(self, until: float) -> None:
        """Times the quickest few again, in turn, so that a drift in the machine's speed hits all alike."""
        quickest = sorted(self.seconds, key=self.seconds.__getitem__)[:_FINALISTS]
        times: dict[Choice, list[float]] = {choice: [] for choice in (self.default, *quickest)}
        for _ in range(_FINAL_ROUNDS):
            if len(times) < 2 or time.monotonic() > until:
                break
            for choice in list(times):
                try:
                    times[choice].append(self.trials.seconds(choice))
                except TargetError as error:
                    self.rejected[choice] = str(error)
                    del times[choice], self.seconds[choice]
                    if not self.seconds:
                        raise
        self.seconds |= {choice: statistics.median(found) for choice, found in times.items() if found}
        self.finalists = list(times)

    def record(self, finished: bool) -> TuningRecord:
        default, shape = self.default, self.opened.shape
        m, n, k = records.sizes_of(shape)
        best = min(self.finalists or self.seconds, key=lambda c: self.seconds[c] * (1 if c == default else _LEAST_GAIN))
        return TuningRecord(
            version=1,
            key=self.opened.key,
            shape={"m": m, "n": n, "k": k},
            pattern=records.pattern_of(shape),
            label=self.task.label,
            device=self.opened.device,
            choice=str(best),
            seconds=self.seconds[best],
            timed={str(choice): seconds for choice, seconds in self.seconds.items()},
            rejected={str(choice): fault for choice, fault in self.rejected.items()},
            finished=finished,
        )

    def result(self, record: TuningRecord, is_new: bool) -> Tuned:
        best, untried = self.by_text[record.choice], 0 if record.finished else len(self.untried)
        return Tuned(self.opened.target, self.default, best, self.seconds, self.rejected, untried, is_new, record)
