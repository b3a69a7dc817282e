"""For a C header that leaves sizes open: the model's plan as static data, which the planner in the header reads."""

import ctypes
import itertools
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from kgen.emitters.c.layer_kernels import LayerKernels
from kgen.emitters.c.linking import Linker
from kgen.emitters.c.plan_records import FIRST_BUFFER, GroupJob, PlanWriter, RunStatus
from kgen.emitters.c.planner_records import PlanStatus
from kgen.emitters.c.records import ALIGNMENT, JobKind, aligned
from kgen.emitters.c.unit import runtime_source, unit
from kgen.errors import TensorError
from kgen.graph.execution import packed_step
from kgen.graph.headers.interface import HeaderInterface, OpenSizes
from kgen.graph.size_graph import fed_value
from kgen.ir.dims import volume
from kgen.ir.plan import PlannedCall
from kgen.ir.reductions import PARTIAL_SUMS
from kgen.runtime.c import native
from kgen.runtime.c.backend import CBackend


class PlannedPath(NamedTuple):
    """What one instruction set's run needs. The workspace holds the planner's state, the sizes, and then its own."""

    unit: str  # with the plan, as `model_plan`
    buffers: list[str]  # the addresses of those after the arena
    fills: list[str]  # statements that write the tensors of sizes
    state_bytes: int  # with those tensors
    workspace_bytes: int
    elements: dict[str, int]  # the most that each output has


def planned_path(
    interface: HeaderInterface,
    backend: CBackend,
    linker_for: Callable[[list[str]], Linker],
    address: Callable[[np.ndarray], str],
) -> tuple[PlannedPath, Linker]:
    """With a linker that has its kernels. `address` stores a constant in the header."""
    opened = interface.opened
    assert opened is not None
    plan = opened.plan
    keys = list(
        dict.fromkeys(found[:2] for call in plan.calls for found in call.slices.values() if found[0] != "arena")
    )
    layers = [backend.load(step.op, packed_step(step, backend)) for step in interface.steps]
    writer, packed = PlanWriter(plan, keys), list[np.ndarray]()

    def constant(call: PlannedCall, name: str) -> tuple[int, int]:
        packed.append(layers[call.layer].packed.arrays[name])
        return FIRST_BUFFER + len(keys) + len(packed) - 1, 0

    for call in plan.calls:
        writer.add(call, backend.kernels(layers[call.layer], call.problem.op), constant)
    register = writer.program.register
    counted = {name: register(volume(shape)) for name, (_, shape) in plan.outputs.items()}
    counted |= {name: register(node.shape[0]) for name, node in opened.fed.items() if node.op == "iota"}
    sizes = {name: list(map(register, node["values"])) for name, node in opened.fed.items() if node.op == "sizes"}
    workspace_bytes, most, variants, state_bytes = _survey(writer, backend, opened)

    buffers, fills, constants = list[str](), list[str](), plan.constants(())
    for space, key in keys:
        node = opened.fed.get(str(key)) if space == "input" else None
        if space == "constant":
            buffers.append(address(constants[int(key)]))
        elif node is None:
            buffers.append(f"at->tensors[{interface.number(space, key)}]")
        elif node.op == "sizes":
            buffers.append(f"state + {state_bytes}")
            kind = f"int{8 * node.dtype.itemsize}_t"
            fills += (
                f"(({kind} *)({buffers[-1]}))[{at}] = ({kind})registers[{own}];"
                for at, own in enumerate(sizes[str(key)])
            )
            state_bytes += aligned(len(sizes[str(key)]) * node.dtype.itemsize)
        else:
            is_iota = node.op == "iota"
            buffers.append(
                address(np.arange(most[counted[str(key)]]).astype(node.dtype) if is_iota else fed_value(node, {}))
            )

    texts = [s.text for kernels, used in variants.items() for at in used for s in kernels.variants[at]().values()]
    linker = linker_for([runtime_source().text, *texts])
    numbers = {kernels: number for number, kernels in enumerate(variants)}
    sets = [
        kernels.initializer(sorted(used), lambda role, source: linker.entry(source.text, source.name))
        for kernels, used in variants.items()
    ]
    record = writer.initializer(lambda kernels: f"&kernel_set{numbers[kernels]}", checks_indices=True)
    text = unit("planned", "", backend.isa, "serial_plan", sets=sets, plan=record, partial_sums=PARTIAL_SUMS).text
    elements = {name: int(most[counted[name]]) for name in plan.outputs}
    total = ALIGNMENT + state_bytes + workspace_bytes
    return PlannedPath(text, [*buffers, *map(address, packed)], fills, state_bytes, total, elements), linker


def _survey(
    writer: PlanWriter, backend: CBackend, opened: OpenSizes
) -> tuple[int, np.ndarray, Mapping[LayerKernels, set[int]], int]:
    """Plans every size: the most workspace, each register's maximum, the variants that run, and a state's bytes."""
    record, count = writer.record(checks_indices=True), len(writer.groups)
    plan_sizes = native.built_in("kgen_plan_method", [ctypes.addressof(record)], bytes(backend.processor))
    state = np.zeros(count * ctypes.sizeof(GroupJob) // 8 + len(writer.program) + 1, np.int64)
    jobs, registers = (GroupJob * count).from_buffer(state.data), state[-len(writer.program) - 1 :]
    most, variants = np.zeros_like(registers), {kernels: set[int]() for kernels, _ in writer.groups}
    symbols = opened.plan.inputs.symbols
    for sizes in itertools.product(*(opened.ranges[name] for name in symbols)):
        if plan_sizes(state, struct.pack(f"{len(sizes)}q", *sizes)) == -RunStatus.REFUSED_SIZES:
            given = ", ".join(f"{name}={size}" for name, size in zip(symbols, sizes, strict=True))
            raise TensorError(f"at {given} it is not valid, or needs other layers. Leave that out of the range")
        np.maximum(most, registers, out=most)
        for (kernels, _), planned in zip(writer.groups, jobs, strict=True):
            if planned.status != PlanStatus.EMPTY:
                variants[kernels].add(planned.job.variant)
                if kernels.kernel_set.kind == JobKind.ITERATOR:  # the planner knows its variants by their places
                    variants[kernels].add(0)
    return int(most[-1]), most, variants, aligned(state.nbytes)
