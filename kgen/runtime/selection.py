"""Which candidate runs a problem: a stored winner if it is still legal, and otherwise the default."""

import warnings

from kgen.errors import KgenError, KgenWarning, TargetError
from kgen.ir.problem import Choice, Problem
from kgen.runtime import records
from kgen.runtime.backend import Backend, LoadedLayer, Unusable
from kgen.runtime.memory import Launcher


def records_key(backend: Backend, layer: LoadedLayer, problem: Problem) -> str:
    """That of the op that the layer was packed for, also when a bias has been added to it."""
    return backend.tuning_key(layer, layer.op.with_x_dtype(problem.op.x.dtype))


def check_pinned(backend: Backend, layer: LoadedLayer, problem: Problem, pinned: Choice | None) -> None:
    if pinned and pinned not in backend.candidates(layer, problem):
        raise KgenError(f"{pinned} is not a candidate for {problem.op.name} at {problem}")


def ranked(backend: Backend, layer: LoadedLayer, problem: Problem) -> list[Choice]:
    """The candidates in the order in which they are tried. Compiles nothing."""
    choices = list(backend.candidates(layer, problem))
    if len(choices) > 1:
        stored = records.lookup(records_key(backend, layer, problem), problem)
        choices.sort(key=lambda choice: str(choice) != stored)
    return choices


def select(
    backend: Backend, layer: LoadedLayer, problem: Problem, pinned: Choice | None = None
) -> tuple[Choice, Launcher]:
    check_pinned(backend, layer, problem, pinned)
    failure = "there is no candidate"
    for choice in [pinned] if pinned else ranked(backend, layer, problem):
        try:
            return choice, backend.launcher(layer, problem, choice)
        except Unusable as reason:
            failure = f"{choice}: {reason}"
            if not pinned:
                warnings.warn(f"{problem.op.name} on {backend.target} passes over {failure}", KgenWarning, stacklevel=5)
    raise TargetError(f"{problem.op.name} cannot run on {backend.target} at {problem}; {failure}")
