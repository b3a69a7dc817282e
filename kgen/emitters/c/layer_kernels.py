"""A layer's kernel set, with what only Python needs of it: the names of its slots, and the sources of its variants."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.planner_records import KernelSet, Scoring, SizeTerm
from kgen.emitters.c.records import Job, JobKind, settings
from kgen.emitters.source import Source
from kgen.emitters.target import COLUMNS, PackedLayer
from kgen.ir.attention import AttentionProblem
from kgen.ir.fused import widths, x_slots
from kgen.ir.op import Op, Slot
from kgen.ir.problem import MAX_AXES, MatrixShape, Problem, View, Window
from kgen.ops.launch import LAUNCH_SETTINGS
from kgen.spec.dtypes import I32

Sources = Mapping[str, Source]  # by the job's name for each function
Variant = tuple[ctypes.Structure, Callable[[], Sources]]  # its record; and its sources, which are rendered on demand
PackerRunner = Callable[["LayerKernels", MatrixShape, Mapping[str, np.ndarray]], None]  # runs one on the host

SOURCES, PLACES = (Slot(name, I32, ("K",)) for name in COLUMNS)


class LayerKernels:
    """Layers that are alike share one, so it can be compared by identity."""

    def __init__(
        self, op: Op | None, isa: Isa, slots: Sequence[Slot | None], variants: Sequence[Variant], **member: Any
    ) -> None:
        """`member` is that of the set's union, less its variants. `op` is the one whose `launch` holds, if any."""
        ((name, facts),) = member.items()
        self.slots = tuple((slot.name or None) if slot else None for slot in slots)  # None must point at 8 bytes of 0
        self.variants = tuple(sources for _, sources in variants)
        self.kernel_set = KernelSet(JobKind[name.upper()], isa.lanes, len(slots), len(variants))
        self.kernel_set.element_bytes[: len(slots)] = [slot.dtype.size if slot else 0 for slot in slots]
        for setting in LAUNCH_SETTINGS["c"]:
            if values := op and op.allowed("c", setting):
                setattr(self.kernel_set, setting, (ctypes.c_int64 * (len(values) + 1))(*values))
        facts.variants[: len(variants)] = [record for record, _ in variants]
        setattr(self.kernel_set, name, facts)

    def variant(self, number: int) -> Any:
        """The record within the set, whose functions can be filled in."""
        return getattr(self.kernel_set, self.kernel_set.member).variants[number]

    def sources(self, job: Job) -> Sources:
        """Of the kernels that a job of this set calls."""
        is_in_place = getattr(getattr(job, job.member), "is_in_place", False)
        sources = self.variants[job.variant]()
        return {role: source for role, source in sources.items() if not (is_in_place and role.endswith("pack_lhs"))}

    def iteration(self, problem: Problem | MatrixShape) -> list[Any]:
        """The numbers of an `Iteration`, as far as the planner reads them. They are as symbolic as the problem."""
        found = (
            [*problem] if isinstance(problem, MatrixShape) else [*(problem.matrix or (problem.m, problem.n, problem.k))]
        )
        if isinstance(problem, Problem) and problem.op.is_fused:
            return [*found, 0, problem.extent, 0, problem.sizes[1], x_slots(problem), *widths(problem)]
        if isinstance(problem, MatrixShape) or self.kernel_set.kind in (JobKind.GEMM, JobKind.ROWS):
            return found
        windows, views = (*problem.windows, *(Window(),) * 3)[:3], dict(problem.views)
        rank, unused = len(problem.sizes), (0,) * (MAX_AXES - len(problem.sizes))
        found += (rank, problem.extent, len(problem.windows), *problem.sizes, *unused)
        found += (number for window in windows for number in window)
        found += problem.scoring if isinstance(problem, AttentionProblem) else (0,) * len(Scoring._fields_)
        for name in self.slots:
            offset, strides, pick = views.get(name or "") or View(0, (0,) * rank)
            found += (offset, pick, dict(problem.widths).get(name or "", 0), *strides, *unused)
        return found

    def initializer(self, numbers: Sequence[int], symbol: Callable[[str, Source], str]) -> str:
        """The set in C, with only these variants. `symbol` names the function for a role."""
        kept = KernelSet.from_buffer_copy(self.kernel_set)
        member, kept.variant_count = getattr(kept, kept.member), len(numbers)
        member.variants = type(member.variants)(*map(self.variant, numbers))
        for variant in member.variants[: len(numbers)]:
            variant.is_compiled = True
        functions = [
            (f".{kept.member}.variants[{place}].{role}", symbol(role, source))
            for place, number in enumerate(numbers)
            for role, source in self.variants[number]().items()
        ]
        return "{" + ", ".join(f"{path} = {value}" for path, value in (*settings(kept), *functions)) + "}"


def isa_of(packed: PackedLayer) -> Isa:
    return ISAS[packed.machine.partition(":")[2]]


def size_terms(terms: Iterable[tuple[int, int]]) -> Any:
    """From pairs of a span and its bytes."""
    kept = [SizeTerm(span, size) for span, size in terms if size]
    return (SizeTerm * (len(kept) + 1))(*kept) if kept else None


def part_arrays(op: Op, blocks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The canonical arrays of its weights, by slot. There are none if they come with each call."""
    return {f"{op.w.name}.{key}": array for key, array in blocks.items()}


def sorted_columns(packed: PackedLayer) -> tuple[int, bool] | None:
    """If packing sorted the columns or filled a block up: the K that it packed, and whether their order was kept."""
    columns = packed.columns
    return columns and (len(columns.sources), np.array_equal(columns.places, np.arange(len(columns.places))))
