"""Which candidate runs a problem: a stored winner if it is still legal, and otherwise the default."""

import warnings
from typing import Any

from kgen.errors import KgenError, KgenWarning, TargetError
from kgen.ir.op import Op
from kgen.ir.problem import Choice
from kgen.runtime import records
from kgen.runtime.backend import Backend, LoadedLayer, Unusable
from kgen.runtime.memory import Launcher


def ranked(backend: Backend, layer: LoadedLayer, op: Op, shape: Any) -> list[Choice]:
    """The candidates in the order in which they are tried. Compiles nothing."""
    choices = list(backend.candidates(layer, op, shape))
    if len(choices) > 1:
        # The records are those of the op that the layer was packed for, also when a bias has been added to it.
        stored = records.lookup(backend.tuning_key(layer, layer.op.with_x_dtype(op.x.dtype)), shape)
        choices.sort(key=lambda choice: str(choice) != stored)
    return choices


def select(
    backend: Backend, layer: LoadedLayer, op: Op, shape: Any, pinned: Choice | None = None
) -> tuple[Choice, Launcher]:
    if pinned and pinned not in backend.candidates(layer, op, shape):
        raise KgenError(f"{pinned} is not a candidate for {op.name} at {shape}")
    failure = "there is no candidate"
    for choice in [pinned] if pinned else ranked(backend, layer, op, shape):
        try:
            return choice, backend.launcher(layer, op, shape, choice)
        except Unusable as reason:
            failure = f"{choice}: {reason}"
            if not pinned:
                warnings.warn(f"{op.name} on {backend.target} passes over {failure}", KgenWarning, stacklevel=5)
    raise TargetError(f"{op.name} cannot run on {backend.target} at {shape}; {failure}")
