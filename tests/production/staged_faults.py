"""Gives the target "reference" candidates that crash, hang or dawdle, in every process that imports this first."""

import os
import signal
import time
from pathlib import Path

import kgen.runtime.reference.backend as reference
from kgen.ir.problem import Choice
from kgen.tuning import clock

SECONDS = {"usual": 3.0, "fast": 1.0}


def _run(name, right, tensors):
    with open(log := Path(os.environ["STAGED_LOG"]), "a") as file:
        print(name, os.getpid(), os.getppid(), tensors["y"].shape[0], file=file)
    _run.last = name
    if name == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    while name == "hang" or (name == "gated" and not log.with_name("gate").exists()):
        time.sleep(0.02)
    right(tensors, None)


def _open(op, constants, real=reference.open_backend):
    backend = real(op, constants)

    def plan(op, shape, choice, plain=backend.plan):
        planned = plain(op, shape, choice)
        planned.run = lambda tensors, _, right=planned.run: _run(choice.kernel, right, tensors)
        return planned

    backend.plan = plan
    backend.candidates = lambda op, shape: [Choice(name) for name in os.environ["STAGED"].split()]
    return backend


def _time_calls(calls):
    calls[0]()
    return SECONDS.get(_run.last, 9.0)


reference.open_backend, clock.time_calls = _open, _time_calls
