"""A model as a C header: for each instruction set, the same kernels and jobs that `kgen.compile` runs."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kgen.emitters.c.isa import ISAS, PORTABLE
from kgen.emitters.c.linking import Linker
from kgen.emitters.c.plan_records import RunStatus
from kgen.emitters.c.planner_records import Processor
from kgen.emitters.c.records import ALIGNMENT, Job, aligned, settings
from kgen.emitters.c.unit import unit
from kgen.emitters.source import Source
from kgen.graph.execution import packed_step
from kgen.graph.headers.interface import HeaderInterface, advanced, described
from kgen.graph.headers.planned import PlannedPath, planned_path
from kgen.graph.headers.weights import MARK_BYTES, HeaderConstants, literals
from kgen.ir.plan import BufferSlice, PlannedCall
from kgen.ir.problem import Choice
from kgen.runtime.c import native
from kgen.runtime.c.backend import CBackend
from kgen.runtime.c.plan import JobCall

ON_HOST = True
_PROCESSOR = Processor(1, 32 << 10, 512 << 10)  # not this machine's, so that a header is the same wherever it is made
_OWN_NAMES = (
    "run",
    "run_layers",
    "root",
    "memory",
    "mark",
    "H",
    "API",
    "OK",
    "PATH",
    "WORKSPACE_BYTES",
    "APART",
    "plan_and_run",
)


class _CLayer(NamedTuple):
    summary: str
    members: list[str]  # of its job, as assignments
    slots: list[str]
    index_check: str | None  # of a gather: the function that finds an index out of range


class _Path(NamedTuple):
    isa: str
    macros: tuple[str, ...]
    kernels: str
    linked: dict[str, str]  # what the driver's functions and types are called here
    layers: list[_CLayer]
    workspace_bytes: int
    planned: PlannedPath | None = None  # in place of the layers, if sizes are open


def header_files(interface: HeaderInterface, isa: str) -> dict[str, bytes]:
    """By suffix. With no `isa`, for all the usual ones."""
    constants = HeaderConstants()
    names = dict.fromkeys([isa, PORTABLE.name] if isa else [name for name in ISAS if ISAS[name].in_headers])
    paths = [(_open_path if interface.opened else _path)(interface, name, constants) for name in names]
    if planned := paths[0].planned:  # an output need not be largest at the greatest sizes
        most = [planned.elements[p.key] if p.space == "output" else p.size for p in interface.parameters]
        parameters = (p._replace(size=size) for p, size in zip(interface.parameters, most, strict=True))
        interface = replace(interface, parameters=tuple(parameters))
    files = {".weights": constants.file()} if interface.weights_apart else {}
    header = interface.render(
        "net.h.j2",
        paths=paths,
        groups=itertools.groupby(constants, lambda constant: [*constant.users]),
        alignment=ALIGNMENT,
        arena_bytes=0 if planned else aligned(interface.plan.arena_bytes),
        workspace_bytes=max(path.workspace_bytes for path in paths),
        processor=[getattr(_PROCESSOR, field[0]) for field in Processor._fields_],
        bad_index_status=int(RunStatus.BAD_INDEX),
        weights_bytes=constants.bytes,
        mark=next(literals(files.get(".weights", b"")[:MARK_BYTES])),
        mark_bytes=MARK_BYTES,
    )
    return {".h": header} | files


def _linker(name: str, units: Iterable[str]) -> Linker:
    taken = {f"{name.upper() if word.isupper() else name}_{word}" for word in _OWN_NAMES}
    for text in set(units):
        taken.update(re.findall(r"\w+", text))  # or a local could hide what is given its name
    return Linker(name, {"__builtin_sqrtf": f"{name}_root", "restrict": "__restrict"}, taken)


def _stored(interface: HeaderInterface, isa: str, constants: HeaderConstants, array: np.ndarray) -> str:
    """The address of a constant."""
    constant = constants.add(array, isa)
    if interface.weights_apart:
        return f"at->weights + {constant.offset}"
    return f"(uint8_t *){interface.name}_constant{constant.number}"


def _open_path(interface: HeaderInterface, isa: str, constants: HeaderConstants) -> _Path:
    backend, stored = CBackend(ISAS[isa], _bind_here, _PROCESSOR), partial(_stored, interface, isa, constants)
    planned, linker = planned_path(interface, backend, partial(_linker, interface.name), stored)
    names = ("model_plan", "kgen_processor", "registers_of", "plan_sizes", "run_plan")
    linked = {name: linker.entry(planned.unit, name) for name in names}
    return _Path(isa, ISAS[isa].macros, linker.text(), linked, [], planned.workspace_bytes, planned)


def _path(interface: HeaderInterface, isa: str, constants: HeaderConstants) -> _Path:
    calls, driver = list(_calls(interface, isa)), unit("serial", "", ISAS[isa], "serial").text
    linker = _linker(interface.name, [driver, *(s.text for *_, job_call in calls for s in job_call.sources.values())])
    linked = {name: linker.entry(driver, name) for name in ("run_job", "kgen_job")}

    def address(slot: np.ndarray | BufferSlice) -> str:
        if isinstance(slot, np.ndarray):
            return _stored(interface, isa, constants, slot)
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
    return _Path(
        isa,
        ISAS[isa].macros,
        linker.text(),
        linked,
        layers,
        ALIGNMENT + aligned(interface.plan.arena_bytes) + scratch_bytes,
    )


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
