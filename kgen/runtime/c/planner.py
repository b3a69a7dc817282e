"""Calls the planner, which is C, from Python. Planning compiles no kernel."""

import contextlib
import ctypes
import struct
from collections.abc import Iterable
from functools import cache
from typing import Any

from kgen.emitters.c.layer_kernels import LayerKernels
from kgen.emitters.c.planner_records import Iteration, KernelSet, Processor, Schedule, TunedSchedule
from kgen.emitters.c.records import Job, JobKind, set_function
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.runtime import records
from kgen.runtime.c import native

_USUAL_CANDIDATES = 64  # only a spec's `launch` makes more
_SETTINGS = [field[0] for field in Schedule._fields_]


def candidates(kernels: LayerKernels, problem: Problem | MatrixShape, processor: Processor) -> list[Choice]:
    """The default first."""
    loops, found, count = _iteration(kernels, problem), (Schedule * 0)(), 0
    while count == len(found):
        found = (Schedule * (4 * count or _USUAL_CANDIDATES))()
        count = _planner().kgen_candidates(kernels.kernel_set, loops, processor, found, len(found))
    return list(dict.fromkeys(_choice(kernels, schedule) for schedule in found[:count]))


def plan_job(
    kernels: LayerKernels, problem: Problem | MatrixShape, processor: Processor, choice: Choice | None = None
) -> Job:
    """`choice` is one of the candidates, or None for the default. The job's functions may be null."""
    job, schedule = Job(), choice and schedule_of(choice)
    _planner().kgen_plan_job(kernels.kernel_set, _iteration(kernels, problem), processor, schedule, job)
    return job


def load_variants(wanted: Iterable[tuple[LayerKernels, int]]) -> None:
    """Compiles them side by side. From then on, the jobs that are planned with them have their functions."""
    variants = [(kernels.variant(number), kernels.variants[number]()) for kernels, number in dict.fromkeys(wanted)]
    native.load(source for _, sources in variants for source in sources.values())
    for variant, sources in variants:
        for role, source in sources.items():
            set_function(variant, role, native.function(source))
        variant.is_compiled = True  # last, since another thread may be planning


def schedule_of(choice: Choice) -> Schedule:
    return Schedule(**dict(choice.settings))


def tuned_schedules(key: str, problem: Problem | MatrixShape) -> Any:
    """The tuning records for this key and the problem's pattern, as an array for `kgen_tuned`."""
    found = []
    for record in records.of_pattern(key, problem):
        bucket, n, k = records.bucket(record.shape["m"]), record.shape["n"], record.shape["k"]
        most_m = bucket if bucket < records.LAST_BUCKET else 2**63 - 1
        with contextlib.suppress(ValueError):  # a choice that cannot be read is no candidate
            settings = {name: int(value) for name, value in (word.split("=") for word in record.choice.split()[1:])}
            if settings.keys() <= set(_SETTINGS):
                found.append(TunedSchedule(bucket // 2, most_m, n, k, Schedule(**settings)))
    return (TunedSchedule * len(found))(*found)


def _choice(kernels: LayerKernels, schedule: Schedule) -> Choice:
    is_gemv = kernels.kernel_set.kind == JobKind.GEMM and not schedule.tile_m
    settings = {name: value for name in _SETTINGS if (value := getattr(schedule, name))}
    return Choice.of("gemv" if is_gemv else kernels.kernel_set.member, **settings)


def _iteration(kernels: LayerKernels, problem: Problem | MatrixShape) -> Iteration:
    loops, numbers = Iteration(), kernels.iteration(problem)
    struct.pack_into(f"{len(numbers)}q", loops, 0, *numbers)
    return loops


@cache
def _planner() -> ctypes.CDLL:
    library, pointer = native.runtime(), ctypes.POINTER
    problem = pointer(KernelSet), pointer(Iteration), pointer(Processor), pointer(Schedule)
    library.kgen_candidates.argtypes, library.kgen_candidates.restype = (*problem, ctypes.c_int64), ctypes.c_int64
    library.kgen_plan_job.argtypes = (*problem, pointer(Job))
    return library
