"""A model as a C header: for each instruction set, the same kernels and jobs that `kgen.compile` runs."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgen.emitters.c.isa import ISAS, PORTABLE
from kgen.emitters.c.linking import Linker
from kgen.emitters.c.planner_records import Processor
from kgen.emitters.c.records import ALIGNMENT, Job, aligned, settings
from kgen.emitters.c.unit import unit
from kgen.emitters.source import Source
from kgen.graph.execution import packed_step
from kgen.graph.headers.interface import HeaderInterface, advanced, described
from kgen.graph.headers.weights import MARK_BYTES, HeaderConstants, literals
from kgen.ir.plan import BufferSlice, PlannedCall
from kgen.ir.problem import Choice
from kgen.runtime.c import native
from kgen.runtime.c.backend import CBackend
from kgen.runtime.c.plan import JobCall

ON_HOST = True
_PROCESSOR = Processor(1, 32 << 10, 512 << 10)  # not this machine's, so that a header is the same wherever it is made
_OWN_NAMES = ("run", "run_layers", "root", "memory", "mark", "H", "API", "OK", "PATH", "WORKSPACE_BYTES", "APART")


class _CLayer(NamedTuple):
    summary: str
    members: list[str]  # of its job, as assignments
    slots: list[str]
    index_check: str | None  # of a gather: the function that finds an index out of range


class _Path(NamedTuple):
    isa: str
    macros: tuple[str, ...]
    kernels: str
    job_type: str
    run_job: str
    layers: list[_CLayer]
    scratch_bytes: int


def header_files(interface: HeaderInterface, isa: str) -> dict[str, bytes]:
    """By suffix. With no `isa`, for all the usual ones."""
    constants = HeaderConstants()
    names = dict.fromkeys([isa, PORTABLE.name] if isa else [name for name in ISAS if ISAS[name].in_headers])
    paths = [_path(interface, name, constants) for name in names]
    arena_bytes = aligned(interface.plan.arena_bytes)
    files = {".weights": constants.file()} if interface.weights_apart else {}
    header = interface.render(
        "net.h.j2",
        paths=paths,
        groups=itertools.groupby(constants, lambda constant: [*constant.users]),
        alignment=ALIGNMENT,
        arena_bytes=arena_bytes,
        workspace_bytes=ALIGNMENT + arena_bytes + max(path.scratch_bytes for path in paths),
        weights_bytes=constants.bytes,
        mark=next(literals(files.get(".weights", b"")[:MARK_BYTES])),
        mark_bytes=MARK_BYTES,
    )
    return {".h": header} | files


def _path(interface: HeaderInterface, isa: str, constants: HeaderConstants) -> _Path:
    name = interface.name
    calls, driver = list(_calls(interface, isa)), unit("serial", "", ISAS[isa], "serial").text
    taken = {f"{name.upper() if word.isupper() else name}_{word}" for word in _OWN_NAMES}
    for text in {driver, *(source.text for *_, job_call in calls for source in job_call.sources.values())}:
        taken.update(re.findall(r"\w+", text))  # or a local could hide what is given its name
    linker = Linker(name, {"__builtin_sqrtf": f"{name}_root", "restrict": "__restrict"}, taken)
    run_job = linker.entry(driver, "run_job")

    def address(slot: np.ndarray | BufferSlice) -> str:
        if isinstance(slot, np.ndarray):
            constant = constants.add(slot, isa)
            if interface.weights_apart:
                return f"at->weights + {constant.offset}"
            return f"(uint8_t *){name}_constant{constant.number}"
        if slot.space == "constant":
            start = address(interface.plan.constants[int(slot.key)].reshape(-1).view(np.uint8))
        else:
            start = "at->arena" if slot.space == "arena" else f"at->tensors[{interface.number(slot.space, slot.key)}]"
        return (f"{start} + {slot.offset}" if slot.offset else start) + advanced(slot)

    layers = []
    for call, choice, (job, sources, slots) in calls:
        members = [f"job.{job.member}.{role} = {linker.entry(s.text, s.name)};" for role, s in sources.items()]
        numbers = [f"job{path} = {value}" for path, value in settings(job)]
        members += [", ".join(numbers[at : at + 3]) + ";" for at in range(0, len(numbers), 3)]
        has_indices = call.problem.op.index or call.problem.kind == "attention"
        check = linker.entry(driver, "has_bad_index") if has_indices else None
        addresses = [address(call.slices[slot] if isinstance(slot, str) else slot) for slot in slots]
        layers.append(_CLayer(f"{described(interface.steps[call.layer].layer)}; {choice}", members, addresses, check))
    scratch_bytes = max((job_call.job.workspace_bytes for *_, job_call in calls), default=0)
    return _Path(isa, ISAS[isa].macros, linker.text(), linker.entry(driver, "kgen_job"), run_job, layers, scratch_bytes)


def _calls(interface: HeaderInterface, isa: str) -> Iterator[tuple[PlannedCall, Choice, JobCall]]:
    backend = CBackend(ISAS[isa], _bind_here, _PROCESSOR)
    for number, calls in itertools.groupby(interface.plan.calls, lambda call: call.layer):
        step = interface.steps[number]
        layer = backend.load(step.op, packed_step(step, backend))
        for call in calls:
            choice = backend.candidates(layer, call.problem)[0]
            yield call, choice, backend.job_call(layer, call.problem, choice)


def _bind_here(job: Job, sources: Mapping[str, Source], slots: Sequence[native.Binding]) -> native.Run:
    """A packer is scalar code, so it runs on this machine whichever one it packs for."""
    return native.bind(job, {role: replace(source, machine="portable") for role, source in sources.items()}, slots)
