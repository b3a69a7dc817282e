"""Finds the fastest right way to run one op at one shape, and records it for the dispatcher."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from kgen.errors import TargetError, TensorError
from kgen.runtime import records
from kgen.schedule.choice import Choice, Shape
from kgen.spec.library import load_op
from kgen.spec.op import Op
from kgen.tuning.nest_workbench import NestWorkbench
from kgen.tuning.nests import parse_nest_shape
from kgen.tuning.shapes import parse_sizes, shapes_for
from kgen.tuning.workbench import Workbench, named_x_type, open_workbenches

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


def tune(
    op: str | os.PathLike[str] | Op,
    shape: tuple[int, int, int] | str,
    *,
    target: str | None = None,
    dtype: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Tuned:
    """Checks each candidate against the reference, times those that pass, and stores the winner.

    `shape` is (M, N, K), or a text as `--shape` takes it. `dtype` is the type of x, for an op that takes several.
    `progress` is told how many candidates are done, and how many there are.
    """
    record = op if isinstance(op, Op) else load_op(op)
    if record.is_nest:
        nest = parse_nest_shape(record, shape if isinstance(shape, str) else str(Shape(*shape)))
        return search(NestWorkbench(record, nest, target, named_x_type(record, dtype)), progress)
    shape = shapes_for(record, [parse_sizes(shape)])[0] if isinstance(shape, str) else Shape(*shape)
    if min(shape) < 1:
        raise TensorError(f"there is nothing to tune at {shape}")
    return search(next(open_workbenches(record, [shape], target, dtype)), progress)


def search(bench: Workbench, progress: Callable[[int, int], None] | None = None) -> Tuned:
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
        raise TargetError(f"no candidate for {bench.op.name} at {bench.shape} is usable; {reason}")

    default = next(iter(seconds))
    finalists = list(dict.fromkeys([default, *sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]]))
    if len(finalists) > 1:
        # Taken in turn, so that a drift in the machine's speed hits all alike.
        rounds = [[bench.seconds(choice) for choice in finalists] for _ in range(_FINAL_ROUNDS)]
        seconds |= zip(finalists, map(statistics.median, zip(*rounds, strict=True)), strict=True)
    best = min(finalists, key=lambda choice: seconds[choice] * (1 if choice == default else _LEAST_GAIN))
    records.store(bench.tuning_key, bench.planned, best, seconds[best])
    return Tuned(bench.layer.target, default, best, seconds, rejected)
