"""An `ExecutionPlan` as C reads it. A class's docstring is its comment in C."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any

from kgen.emitters.c.layer_kernels import LayerKernels
from kgen.emitters.c.planner_records import KernelSet, Schedule, TunedSchedule
from kgen.emitters.c.record_fields import numbers
from kgen.emitters.c.records import Job
from kgen.ir.dims import Dim
from kgen.ir.plan import STILL, ExecutionPlan, PlannedCall
from kgen.ir.problem import Problem
from kgen.ir.size_program import SizeOperation

FIXED, ARENA, FIRST_BUFFER = range(3)  # what a slot's address is counted from


class SizeStep(ctypes.Structure):
    """Fills the next register of a size program."""

    _fields_ = (*numbers("operation a b"),)


class CallGroup(ctypes.Structure):
    """Calls that one job serves. `loops` lists the register of each number of their kgen_iteration.

    `pinned`, unless it is null, overrules the tuning records.
    """

    _fields_ = (
        ("kernel_set", ctypes.POINTER(KernelSet)),
        ("loops", ctypes.POINTER(ctypes.c_int64)),
        *numbers("loop_words tuned_count"),
        ("tuned", ctypes.POINTER(TunedSchedule)),
        ("pinned", ctypes.POINTER(Schedule)),
    )


class SlotAddress(ctypes.Structure):
    """`start` bytes and the register `offset` from one of a run's buffers. Buffer 0 is null, and 1 is the arena.

    In a loop, the register `each_step` is added for each step so far, and the register `odd_steps` in odd ones.
    """

    _fields_ = (*numbers("buffer start offset each_step odd_steps"),)


class GroupCall(ctypes.Structure):
    """One call of a group, with an address for each slot of its job.

    Unless `loop_calls` is 0, that many calls from this one on run as often as the register `loop_count` says.
    """

    _fields_ = (*numbers("group"), ("slots", ctypes.POINTER(SlotAddress)), *numbers("loop_calls loop_count"))


class Plan(ctypes.Structure):
    """Calls for all sizes. The first registers hold the sizes, and each step fills one more.

    `arena_bytes` is a register. With `checks_indices`, a run stops before a gather that has an index out of range.
    """

    _fields_ = (
        *numbers("size_count step_count group_count call_count arena_bytes checks_indices"),
        ("steps", ctypes.POINTER(SizeStep)),
        ("groups", ctypes.POINTER(CallGroup)),
        ("calls", ctypes.POINTER(GroupCall)),
    )


class GroupJob(ctypes.Structure):
    """A group's job at some sizes, and what kgen_plan_job said of it."""

    _fields_ = (*numbers("status"), ("job", Job))


class RunStatus(IntEnum):
    """What came of planning for some sizes, or of a run."""

    DONE = 0
    REFUSED_SIZES = 1
    NEEDS_VARIANTS = 2
    SHORT_WORKSPACE = 3
    BAD_INDEX = 4
    NO_MEMORY = 5


RECORDS = (SizeStep, CallGroup, SlotAddress, GroupCall, Plan, GroupJob)
ENUMS = (SizeOperation, RunStatus)

# For a slot that is no slice of the plan's: its buffer, and the bytes from there.
Constant = Callable[[PlannedCall, str], tuple[int, Dim]]


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def c_list(kind: str, items: Iterable[object], apart: str = " ") -> str:
    """A compound literal."""
    return f"(const {kind}[]){{{apart * (apart != ' ')}" + f",{apart}".join(map(str, items)) + "}"


class PlanWriter:
    """Collects calls, and then makes the record. A run's `buffers`, each a space and a key, follow the arena."""

    def __init__(self, plan: ExecutionPlan, buffers: Sequence[tuple[str, str | int]]) -> None:
        program, self._arena = plan.compiled
        self.program = program.copy()
        self.groups: list[tuple[LayerKernels, PlannedCall]] = []  # each with its first call
        self._numbers: dict[tuple[LayerKernels, Problem, object], int] = {}
        self._buffers = {key: number for number, key in enumerate(buffers, FIRST_BUFFER)}
        self._calls: list[GroupCall] = []
        self._loops = {first: (end - first, self.program.register(count)) for first, end, count in plan.loops}

    def add(self, call: PlannedCall, kernels: LayerKernels, constant: Constant, schedule: object = None) -> None:
        """Calls share a job if they have the same kernels, problem and `schedule`."""
        group = self._numbers.setdefault((kernels, call.problem, schedule), len(self.groups))
        if group == len(self.groups):
            self.groups.append((kernels, call))
        slots = [self._address(call, name, constant) for name in kernels.slots]
        self._calls.append(GroupCall(group, array_of(SlotAddress, slots), *self._loops.get(len(self._calls), ())))

    def _address(self, call: PlannedCall, name: str | None, constant: Constant) -> SlotAddress:
        register = self.program.register
        found = call.slices.get(name or "")
        advance = list(map(register, found.advance if found else STILL))
        if found:
            if found.space == "arena":
                start = self._arena.offsets[int(found.key)]
                start = self.program.apply(SizeOperation.ADD, start, register(found.offset))
                return SlotAddress(ARENA, 0, start, *advance)
            buffer, offset = self._buffers[found.space, found.key], found.offset
        else:
            buffer, offset = constant(call, name) if name else (FIXED, 0)
        start, offset = (offset, 0) if isinstance(offset, int) else (0, offset)
        return SlotAddress(buffer, start, register(offset), *advance)

    def record(self, *, checks_indices: bool) -> Plan:
        """Whoever reads other sizes from the registers must have asked `program` for them before."""
        groups, register = [], self.program.register
        for kernels, call in self.groups:
            loops = array_of(ctypes.c_int64, list(map(register, kernels.iteration(call.problem))))
            groups.append(CallGroup(ctypes.pointer(kernels.kernel_set), loops, len(loops)))
        steps = [SizeStep(*step) for step in self.program.steps]
        counts = map(len, (self.program.symbols, steps, groups, self._calls))
        lists = array_of(SizeStep, steps), array_of(CallGroup, groups), array_of(GroupCall, self._calls)
        return Plan(*counts, self._arena.bytes, checks_indices, *lists)

    def initializer(self, kernel_set: Callable[[LayerKernels], str], *, checks_indices: bool) -> str:
        """The record in C. `kernel_set` gives the address of one."""
        plan, groups, calls = self.record(checks_indices=checks_indices), [], []
        for (kernels, _), group in zip(self.groups, plan.groups, strict=False):
            loops = c_list("int64_t", group.loops[: group.loop_words])
            groups.append(f"{{{kernel_set(kernels)}, {loops}, {group.loop_words}}}")
        for call in plan.calls[: plan.call_count]:
            slots = call.slots[: len(self.groups[call.group][0].slots)]
            addresses = c_list("kgen_slot_address", map(_numbers, slots))
            calls.append(f"{{{call.group}, {addresses}, {call.loop_calls}, {call.loop_count}}}")
        fields = {name: value for name, *_ in plan._fields_ if isinstance(value := getattr(plan, name), int) and value}
        lists = {"steps": c_list("kgen_size_step", map(_numbers, plan.steps[: plan.step_count]))}
        for name, kind, items in (("groups", "kgen_call_group", groups), ("calls", "kgen_group_call", calls)):
            lists |= {name: c_list(kind, items, "\n        ")} if items else {}
        return "{" + ", ".join(f".{name} = {value}" for name, value in (fields | lists).items()) + "}"


def _numbers(record: ctypes.Structure) -> str:
    return "{" + ", ".join(str(getattr(record, name)) for name, *_ in record._fields_) + "}"
