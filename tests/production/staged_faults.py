"""Gives the target "reference" candidates that crash, hang or dawdle, in every process that imports this first."""

import os
import signal
import time
from pathlib import Path

from kgen.ir.problem import Choice
from kgen.runtime import timer
from kgen.runtime.reference.backend import ReferenceBackend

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


def _launcher(backend, layer, problem, choice, real=ReferenceBackend.launcher):
    launcher = real(backend, layer, problem, choice)
    launcher.run = lambda tensors, _, right=launcher.run: _run(choice.kernel, right, tensors)
    return launcher


def _time_calls(calls):
    calls[0]()
    return SECONDS.get(_run.last, 9.0)


ReferenceBackend.candidates = lambda *_: [Choice(name) for name in os.environ["STAGED"].split()]
ReferenceBackend.launcher, timer.time_calls = _launcher, _time_calls
