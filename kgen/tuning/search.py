"""Finds the fastest right way to run one op at one shape, and records it for the dispatcher."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from kgen.errors import TargetError, TensorError
from kgen.runtime import records
from kgen.runtime.checks import check_sizes
from kgen.schedule.choice import Choice, Shape
from kgen.spec.library import load_op
from kgen.spec.op import Op
from kgen.spec.op_schema import dtype_named
from kgen.tuning.workbench import Workbench

_FINALISTS = 3
_FINAL_ROUNDS = 3
_LEAST_GAIN = 1.02  # a smaller one is as likely to be noise


@dataclass
class Tuned:
    """What a search measured."""

    target: str
    default: Choice  # the cost model's favourite among those that gave the right answer
    best: Choice
    seconds: dict[Choice, float] = field(repr=False)
    rejected: dict[Choice, str] = field(repr=False)  # with the reason

    @property
    def gain(self) -> float:
        return self.seconds[self.default] / self.seconds[self.best]


def open_workbench(op: Op, shape: Shape, target: str | None, dtype: str | None) -> Workbench:
    """`dtype` names the type of x, for an op that takes several."""
    x_dtype = dtype_named(dtype) if dtype else None
    if dtype and (x_dtype is None or (op.x.choices and x_dtype not in op.x.choices)):
        options = " or ".join(map(str, op.x.choices or [op.x.dtype]))
        raise TensorError(f"{op.x.name} of {op.name} cannot be {dtype!r}. It is {options}")
    check_sizes(op, *shape)
    try:
        return Workbench(op, shape, target, x_dtype)
    except (MemoryError, ValueError) as error:  # NumPy gives the latter for a size past any address space
        raise TensorError(f"there is not the memory for {op.name} at {shape}: {error}") from error


def tune(
    op: str | os.PathLike[str] | Op,
    shape: tuple[int, int, int],
    *,
    target: str | None = None,
    dtype: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Tuned:
    """Checks each candidate against the reference, times those that pass, and stores the winner.

    `shape` is (M, N, K). `dtype` is the type of x, for an op that takes several. `progress` is told how many
    candidates are done, and how many there are.
    """
    record, shape = op if isinstance(op, Op) else load_op(op), Shape(*shape)
    if min(shape) < 1:
        raise TensorError(f"there is nothing to tune at {shape}")
    bench = open_workbench(record, shape, target, dtype)
    candidates = bench.candidates
    seconds: dict[Choice, float] = {}
    rejected: dict[Choice, str] = {}
    for done, choice in enumerate(candidates, 1):
        try:
            fault = bench.mismatch(choice)
        except TargetError as error:
            fault = str(error)
        if fault:
            rejected[choice] = fault
        else:
            seconds[choice] = bench.seconds(choice)
        if progress:
            progress(done, len(candidates))
    if not seconds:
        reason = next((f"{choice}: {fault}" for choice, fault in rejected.items()), "there is none")
        raise TargetError(f"no candidate for {record.name} at {shape} is usable; {reason}")

    default = next(iter(seconds))
    finalists = list(dict.fromkeys([default, *sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]]))
    if len(finalists) > 1:
        # Taken in turn, so that a drift in the machine's speed hits all alike.
        rounds = [[bench.seconds(choice) for choice in finalists] for _ in range(_FINAL_ROUNDS)]
        seconds |= zip(finalists, map(statistics.median, zip(*rounds, strict=True)), strict=True)
    best = min(finalists, key=lambda choice: seconds[choice] * (1 if choice == default else _LEAST_GAIN))
    records.store(bench.tuning_key, shape, best, seconds[best])
    return Tuned(bench.layer.target, default, best, seconds, rejected)
