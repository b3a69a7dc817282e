"""Runs ops on this processor, with one of its instruction sets."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import LayerKernels
from kgen.emitters.c.planner_records import Processor
from kgen.emitters.c.target import TARGET
from kgen.emitters.target import Constants, PackedLayer, packed_layer
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape, Problem, View
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.c import native, planner, processor
from kgen.runtime.c.plan import CpuPlan, JobCall
from kgen.runtime.memory import Launcher
from kgen.toolchain import binaries, cache, cc

_ZEROS = np.zeros(1, np.int64)  # for a zero point that an op lacks


class CBackend(Backend[LoadedLayer]):
    def __init__(self, isa: Isa, bind: native.Binder, runs_on: Processor | None = None) -> None:
        self.isa, self.bind = isa, bind
        self.target = self.machine = f"c:{isa.name}"
        self.processor = runs_on or processor.this_processor()

    @property
    def identity(self) -> str:
        return f"{processor.model()}, {self.processor.threads} threads"

    def pack(self, op: Op, constants: Constants) -> PackedLayer:
        family, weights = TARGET.family(op, constants.names, self.isa.name), op.w.name if op.is_gemm else None
        kept = {name: array.copy() for name, array in constants.arrays.items() if name != weights}
        constants, columns = constants.in_whole_blocks(op)
        arrays, facts = family.pack(op, constants, self.isa, self._run_packer)
        return packed_layer(self.machine, family, constants, (kept | columns | arrays, facts))

    def _run_packer(self, kernels: LayerKernels, shape: MatrixShape, arrays: Mapping[str, np.ndarray]) -> None:
        CpuPlan(self.bind, self._job_call(kernels, shape, None, {})).run(arrays, None)

    def kernels(self, layer: LoadedLayer, op: Op) -> LayerKernels:
        return TARGET.family_of(layer.packed).kernels(op, layer.packed)

    def tuning_key(self, layer: LoadedLayer, op: Op) -> str:
        kernels = _kernels_key(op, layer.packed.family, self.isa.name)
        caches = f"caches of {self.processor.level1_bytes} and {self.processor.level2_bytes} bytes"
        return f"{self.target}; {self.identity}, {caches}; {kernels}"

    def candidates(self, layer: LoadedLayer, op: Op, shape: Any) -> Sequence[Choice]:
        return planner.candidates(self.kernels(layer, op), _looped(op, shape), self.processor)

    def job_call(self, layer: LoadedLayer, op: Op, shape: Any, choice: Choice) -> JobCall:
        """Compiles no kernel."""
        return self._job_call(self.kernels(layer, op), _looped(op, shape), choice, layer.packed.arrays)

    def _job_call(
        self, kernels: LayerKernels, shape: Any, choice: Choice | None, constants: Mapping[str, np.ndarray]
    ) -> JobCall:
        job = planner.plan_job(kernels, shape, self.processor, choice)
        slots = [constants.get(name, name) if name else _ZEROS for name in kernels.slots]
        return JobCall(job, kernels.sources(job), slots)

    def launcher(self, layer: LoadedLayer, op: Op, shape: Any, choice: Choice) -> Launcher:
        return CpuPlan(self.bind, self.job_call(layer, op, shape, choice))


def _looped(op: Op, shape: MatrixShape | Problem) -> MatrixShape | Problem:
    """An elementwise op has loops over dense matrices."""
    if isinstance(shape, Problem) or op.is_gemm or op.format:
        return shape
    m, n, _ = shape
    slots = (*op.input_slots, *op.output_slots)
    if all(len(slot.layout) != 1 for slot in slots):  # nothing tells one row from the next
        m, n = 1, m * n
    strides = {(): (0, 0), ("M",): (1, 0), ("N",): (0, 1), ("M", "N"): (n, 1)}
    return Problem(op, (m, n), tuple((slot.name, View(0, strides[slot.layout])) for slot in slots))


@lru_cache(maxsize=1024)
def _kernels_key(op: Op, family: str, isa: str) -> str:
    sources = next(each for each in TARGET.families if each.name == family).sources(op, isa, False)
    text = "".join(source.text for source in sources)
    return f"{binaries.c_compiler_for(op.name, isa)}; {cache.checksum(text.encode())}"


def open_backend(machine: str, gpu: int | None, op_name: str) -> CBackend:
    """With no `machine`, for the best instruction set that this processor has."""
    if machine and (missing := cc.missing_features(machine)):
        raise TargetError(f'this processor cannot run c:{machine}: it lacks {", ".join(missing)}. Use target="c"')
    return CBackend(ISAS[machine or _built_isa(op_name) or cc.host_isa()], native.bind)


def _built_isa(op_name: str) -> str | None:
    """With no compiler, the best instruction set that a build has and this processor runs. Otherwise None."""
    built = binaries.built_machines(op_name)
    runnable = [isa for isa in ISAS if f"c:{isa}" in built and not cc.missing_features(isa)]
    if not runnable or cc.host_isa() in runnable:
        return None
    try:
        cc.compiler_version()
    except TargetError:
        return runnable[0]
    return None
