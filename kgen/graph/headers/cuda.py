"""A model as a CUDA header: kgen's own kernels, launched through the CUDA runtime. Making one needs no GPU."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgen.emitters.cuda.families import family_for
from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.launches import (
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Argument,
    BufferArgument,
    Launch,
    Scalar,
    TensorMap,
    round_up,
)
from kgen.emitters.cuda.schedule.machine import GpuMachine, usual_machine
from kgen.emitters.cuda.schedule.tiles import K_BYTES
from kgen.emitters.cuda.target import TARGET
from kgen.emitters.literals import literal
from kgen.graph.execution import checked_constants
from kgen.graph.headers.interface import HeaderInterface, advanced, described
from kgen.graph.headers.weights import HeaderConstants, literals
from kgen.ir.plan import BufferSlice, PlannedCall
from kgen.runtime.cuda.model import misaligned

ON_HOST = False
_LEAST_SHARED_BYTES = usual_machine("sm_86").shared_bytes


class _Kernel(NamedTuple):
    space: str  # its namespace
    name: str
    text: str
    macros: list[str]


class _Launch(NamedTuple):
    kernel: _Kernel
    launch: Launch
    members: list[str]  # statements that fill its argument


class _CudaLayer(NamedTuple):
    summary: str
    before: list[str]  # the arguments of copies, for tensors that a kernel cannot reach where they lie
    launches: list[_Launch]
    after: list[str]


def header_files(interface: HeaderInterface, arch: str) -> dict[str, bytes]:
    """By suffix."""
    machine = usual_machine(arch := arch or "sm_80")
    if not arch.endswith("a"):  # later GPUs run it too, and some of those have less
        machine = replace(machine, shared_bytes=min(machine.shared_bytes, _LEAST_SHARED_BYTES))
    writer = _CudaHeaderWriter(interface, machine)
    layers = [writer.layer(call) for call in interface.plan.calls]
    weights, arena_bytes = writer.constants.file(), round_up(interface.plan.arena_bytes, WORKSPACE_ALIGNMENT)
    arguments = [value for layer in layers for each in layer.launches for value in each.launch.arguments.values()]
    header = interface.render(
        "net.cuh.j2",
        machine=machine,
        kernels=writer.kernels.values(),
        layers=layers,
        most_shared=writer.most_shared,
        has_maps=any(isinstance(value, TensorMap) for value in arguments),
        box_bytes=K_BYTES,
        alignment=WORKSPACE_ALIGNMENT,
        arena_bytes=arena_bytes,
        workspace_bytes=WORKSPACE_ALIGNMENT + arena_bytes + writer.scratch_bytes,
        weights_bytes=len(weights),
        weights=literals(weights),
    )
    return {".cuh": header} | ({".weights": weights} if interface.weights_apart else {})


class _CudaHeaderWriter:
    def __init__(self, interface: HeaderInterface, machine: GpuMachine) -> None:
        self.interface, self.machine = interface, machine
        self.constants, self.scratch_bytes = HeaderConstants(), 0
        self.kernels: dict[str, _Kernel] = {}  # by their source
        self.most_shared: dict[str, int] = {}  # by namespace

    def layer(self, call: PlannedCall) -> _CudaLayer:
        step = self.interface.steps[call.layer]
        op, constants = step.op, checked_constants(step)
        family = TARGET.family(op, constants.shapes, self.machine.arch, strided=not step.layer.is_dense)
        arrays, facts = family.pack(op, constants)
        family = family_for(family, constants.shapes, call.problem)
        # cuBLASLt is left out, so that the header needs no library.
        choice = family.candidates(family.call(facts, call.problem, self.machine))[0]
        steps = family.launches(facts, call.problem, self.machine, choice)
        scalars = {name: family.by_value(array) for name, array in arrays.items() if not array.ndim}
        starts = {name: self._constant(np.frombuffer(a.tobytes(), np.uint8)) for name, a in arrays.items() if a.ndim}
        starts |= {name: self._start(place) for name, place in call.slices.items()} | {WORKSPACE: ("at.scratch", 0)}
        before: list[str] = []
        after: list[str] = []
        used = round_up(steps.workspace_bytes, WORKSPACE_ALIGNMENT)
        for name, place in misaligned(steps.aligned_slots, call).items():
            own, starts[name], size = _sum(*starts[name]), ("at.scratch", used), place.bytes
            if name == op.output.name:
                after.append(f"{own}, {_sum(*starts[name])}, {size}")
            else:
                before.append(f"{_sum(*starts[name])}, {own}, {size}")
            used += round_up(size, WORKSPACE_ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, used)

        def address(buffer: BufferArgument) -> str:
            if buffer.name not in starts:
                return "nullptr"
            return _sum(starts[buffer.name][0], starts[buffer.name][1] + buffer.offset)

        def member(field: str, value: Argument) -> str:
            if isinstance(value, TensorMap):
                sizes = f"{value.rows}, {value.row_bytes}, {value.box_rows}"
                return f"if (!describe(&args.{field}, {address(value.buffer)}, {sizes})) return cudaErrorUnknown;"
            if isinstance(value, BufferArgument):
                return f"args.{field} = {address(value)};"
            number = scalars.get(value.name, 0) if isinstance(value, Scalar) else value
            return f"args.{field} = {_number(number)};"

        launches = [
            _Launch(self._kernel(each), each, [member(*pair) for pair in each.arguments.items() if pair[1] != 0])
            for each in steps.steps
            if isinstance(each, Launch)
        ]
        return _CudaLayer(f"{described(step.layer)}; {choice}", before, launches, after)

    def _constant(self, array: np.ndarray) -> tuple[str, int]:
        return "at.weights", self.constants.add(array).offset

    def _start(self, place: BufferSlice) -> tuple[str, int]:
        if place.space == "constant":
            base, offset = self._constant(self.interface.plan.constants[int(place.key)])
            return base + advanced(place), offset + place.offset
        if place.space == "arena":
            return f"at.arena{advanced(place)}", place.offset
        return f"at.tensors[{self.interface.number(place.space, place.key)}]{advanced(place)}", place.offset

    def _kernel(self, launch: Launch) -> _Kernel:
        source = kernel_source(launch.kernel)
        if source.text not in self.kernels:
            text = source.text.replace('extern "C" __global__', "static __global__")
            text = re.sub("^#pragma nv_diag_suppress.*\n", "", text, flags=re.MULTILINE).strip()
            macros = list(dict.fromkeys(re.findall(r"^#define (\w+)", text, re.MULTILINE)))
            self.kernels[source.text] = _Kernel(f"kernel{len(self.kernels) + 1}", source.name, text, macros)
        kernel = self.kernels[source.text]
        self.most_shared[kernel.space] = max(self.most_shared.get(kernel.space, 0), launch.shared_bytes)
        return kernel


def _sum(base: str, offset: int) -> str:
    return f"{base} + {offset}" if offset else base


def _number(value: float) -> str:
    if isinstance(value, float):
        return literal(value)
    return "INT64_MIN" if value == -(2**63) else str(value)
