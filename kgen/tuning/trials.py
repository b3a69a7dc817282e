"""Runs one task's candidates, in this process or in one that can be lost without harm."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Self

from kgen.emitters.target import HOST_TARGET, check_target, target_named
from kgen.errors import KgenError, TargetError
from kgen.ir.problem import Choice, Problem
from kgen.ir.split import split
from kgen.tuning.cases import Case
from kgen.tuning.shapes import OpShape
from kgen.tuning.workbench import Workbench, constant_names

_PATIENCE = 120.0  # seconds for a compile, and for a run while none has shown how long one takes
_LEAST_PATIENCE = 10.0
_SLOWEST = 20  # times the longest run so far
# The child imports from where this process does, and so not from the current folder unless this one does.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from kgen.tuning.trials import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class Task:
    """A case with one shape, on one target."""

    case: Case
    target: str | None
    dtype: str | None
    stage: int | None = None  # of an op that runs in several

    @staticmethod
    def of(case: Case, shape: OpShape, target: str | None, dtype: str | None) -> "Task":
        first = dict(list(case.matrices.items())[:1])
        return Task(replace(case, shapes=[shape], matrices=first), target, dtype)

    def each_stage(self) -> list["Task"]:
        check_target(target := self.target or HOST_TARGET)
        count = len(split(self.case.op, frozenset(constant_names(self.case.op)), target_named(target).fuses))
        return [replace(self, stage=stage) for stage in range(count)] if count > 1 else [self]

    def __str__(self) -> str:
        return f"{self.case.op.name} {self.case.shapes[0]}" + ("" if self.stage is None else f" stage {self.stage + 1}")

    @property
    def label(self) -> str:
        return " ".join(filter(None, [str(self), self.dtype, "on", self.target or "c"]))


class Opened(NamedTuple):
    target: str
    device: str
    key: str
    shape: Problem
    candidates: list[Choice]


class OutOfTime(Exception):
    """The budget ended during a trial, which is no fault of the candidate's."""


class Trials:
    """In this process."""

    deadline = float("inf")  # on the monotonic clock. Only a child can be stopped in the middle of a trial

    def __init__(self) -> None:
        self._bench: Workbench

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def open(self, task: Task) -> Opened:
        vars(self).pop("_bench", None)  # its memory is needed for the next
        self._bench = bench = next(task.case.workbenches(task.target, task.dtype))
        if task.stage is not None:
            bench.stage = task.stage
        return Opened(
            bench.layer.target, bench.layer.backend.identity, bench.tuning_key, bench.planned, bench.candidates
        )

    def load(self, choice: Choice) -> None:
        self._bench.load(choice)

    def mismatch(self, choice: Choice) -> str | None:
        return self._bench.mismatch(choice)

    def seconds(self, choice: Choice) -> float:
        return self._bench.seconds(choice)


class IsolatedTrials(Trials):
    """In a child process. A crash or a hang is a TargetError, and the next trial starts another child."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._child: tuple[subprocess.Popen, Connection] | None = None
        self._task: Task
        self._longest = 0.0

    def __exit__(self, *_: object) -> None:
        self._end_child()

    def open(self, task: Task) -> Opened:
        self._task, self._longest = task, 0.0
        if not self._child:
            self._start_child()
        try:
            return self._ask("open", task, float("inf"))
        except _Lost as loss:
            raise TargetError(f"cannot tune {task}: the process that makes its data {loss}") from None

    def load(self, choice: Choice) -> None:
        self._try("load", choice, _PATIENCE)

    def mismatch(self, choice: Choice) -> str | None:
        return self._run("mismatch", choice)

    def seconds(self, choice: Choice) -> float:
        return self._run("seconds", choice)

    def _run(self, step: str, choice: Choice) -> Any:
        start = time.monotonic()
        result = self._try(step, choice, max(_LEAST_PATIENCE, _SLOWEST * self._longest) if self._longest else _PATIENCE)
        if step == "seconds":  # the slowest step: it packs copies of the weights, and runs the kernel many times
            self._longest = max(self._longest, time.monotonic() - start)
        return result

    def _try(self, step: str, choice: Choice, patience: float) -> Any:
        if not self._child:
            self.open(self._task)
        try:
            return self._ask(step, choice, self._timeout or patience)
        except _Lost as loss:
            raise TargetError(f"it {loss}") from None
        except TargetError:
            if (
                self._task.target and target_named(self._task.target).on_gpu
            ):  # after a fault, a context refuses all further work
                self._end_child()
            raise

    def _ask(self, step: str, argument: Any, patience: float) -> Any:
        assert self._child is not None
        process, connection = self._child
        left = self.deadline - time.monotonic()
        try:
            connection.send((step, argument))
            if not connection.poll(max(0, min(patience, left, 1e6))):
                self._end_child()
                raise OutOfTime if left < patience else _Lost(f"hung: there was no result after {patience:.3g} s")
            answer = connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LEAST_PATIENCE)
            self._end_child()
            status = process.returncode
            raise _Lost(f"crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}") from None
        if isinstance(answer, KgenError):
            raise answer
        return answer

    def _start_child(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _CHILD, str(theirs.fileno()), *sys.path]
            # In a group of its own, an interrupt is reported once, and its compilers can be ended with it.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0)
        self._child = process, ours

    def _end_child(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            with process, connection:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)


class _Lost(Exception):
    """How the child ended."""


def serve(descriptor: int) -> None:
    """The child's life."""
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    trials = Trials()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            step, argument = connection.recv()
            try:
                answer = getattr(trials, step)(argument)
            except KgenError as error:
                answer = error
            connection.send(answer)


def _leave_with_parent() -> None:
    """Even from a kernel that never returns. Nothing is written to standard input, so only its end ends this read."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
