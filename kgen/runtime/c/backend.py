"""Runs ops on this processor, with one of its instruction sets."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

import numpy as np

from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import LayerKernels, isa_of
from kgen.emitters.c.planner_records import Processor
from kgen.emitters.c.shared_rows import shared_rows
from kgen.emitters.c.target import TARGET
from kgen.emitters.matrices import with_whole_grids
from kgen.emitters.target import Constants, PackedLayer, packed_layer
from kgen.errors import KgenWarning, TargetError
from kgen.ir.attributes import Attributes
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op
from kgen.ir.plan import ExecutionPlan
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.runtime.backend import Backend, LoadedLayer, Unusable
from kgen.runtime.c import native, planner, probe, processor
from kgen.runtime.c.executable import NativeExecutable
from kgen.runtime.c.plan import CpuPlan, JobCall
from kgen.runtime.memory import Launcher
from kgen.toolchain import binaries, cache, cc

_ZEROS = np.zeros(1, np.int64)  # for a zero point that an op lacks


class CBackend(Backend[LoadedLayer]):
    plans_natively = True

    def __init__(self, isa: Isa, bind: native.Binder, runs_on: Processor | None = None) -> None:
        self.isa, self.bind = isa, bind
        self.target = self.machine = f"c:{isa.name}"
        self.processor = runs_on or processor.this_processor()

    @property
    def identity(self) -> str:
        return f"{processor.model()}, {self.processor.threads} threads"

    def takes_dense(self, op: Op, constants: Collection[str], strided: bool = False) -> bool:
        return TARGET.family(op, constants, self.isa.name, strided).is_dense

    def pack(self, op: Op, constants: Constants, strided: bool = False) -> PackedLayer:
        family, weights = TARGET.family(op, constants.shapes, self.isa.name, strided), [w.name for w in op.weights]
        if family.is_dense and op.is_gemm and not matrix_form(op):
            constants = with_whole_grids(op, constants)
        elif family.is_dense:
            constants = constants.as_matrices(op := matrix_form(op) or op)
        kept = {name: array.copy() for name, array in constants.arrays.items() if name not in weights}
        constants, columns = constants.in_whole_blocks(op)
        arrays, facts = family.pack(op, constants, self.isa, self._run_packer)
        return packed_layer(self.machine, family, constants, (kept | columns | arrays, facts))

    def shared_rows(self, op: Op, gemm: LoadedLayer) -> LoadedLayer | None:
        packed = shared_rows(op, gemm.op, gemm.packed)
        return LoadedLayer(op, packed, 0) if packed else None

    def _run_packer(self, kernels: LayerKernels, shape: MatrixShape, arrays: Mapping[str, np.ndarray]) -> None:
        CpuPlan(self.bind, self._job_call(kernels, shape, None, {})).run(arrays, None)

    def kernels(self, layer: LoadedLayer, op: Op) -> LayerKernels:
        return TARGET.family_of(layer.packed).kernels(op, layer.packed)

    def tuning_key(self, layer: LoadedLayer, op: Op) -> str:
        kernels = _kernels_key(op, layer.packed.family, isa_of(layer.packed).name)
        caches = f"caches of {self.processor.level1_bytes} and {self.processor.level2_bytes} bytes"
        return f"{self.target}; {self.identity}, {caches}; {kernels}"

    def candidates(self, layer: LoadedLayer, problem: Problem) -> Sequence[Choice]:
        return planner.candidates(self.kernels(layer, problem.op), problem, self.processor)

    def job_call(self, layer: LoadedLayer, problem: Problem, choice: Choice) -> JobCall:
        """Compiles no kernel."""
        return self._job_call(self.kernels(layer, problem.op), problem, choice, layer.packed.arrays)

    def _job_call(
        self,
        kernels: LayerKernels,
        shape: Problem | MatrixShape,
        choice: Choice | None,
        constants: Mapping[str, np.ndarray],
    ) -> JobCall:
        job = planner.plan_job(kernels, shape, self.processor, choice)
        slots = [constants.get(name, name) if name else _ZEROS for name in kernels.slots]
        return JobCall(job, kernels.sources(job), slots)

    def launcher(self, layer: LoadedLayer, problem: Problem, choice: Choice) -> Launcher:
        return CpuPlan(self.bind, self.job_call(layer, problem, choice))

    def executable(
        self, plan: ExecutionPlan, layers: Sequence[LoadedLayer], pinned: Mapping[int, Choice], is_model: bool = False
    ) -> NativeExecutable:
        kernels = [self.kernels(layers[call.layer], call.problem.op) for call in plan.calls]
        return NativeExecutable(self, self.processor, plan, layers, kernels, pinned, checks_indices=is_model)

    def model_executable(self, plan: ExecutionPlan, layers: Sequence[LoadedLayer]) -> NativeExecutable:
        executable = self.executable(plan, layers, {}, is_model=True)
        executable.load_for_all_sizes()
        return executable


class _TrialBackend(CBackend):
    """Gives an op to the same family as it did the layer that is being checked."""

    def __init__(self, packed: PackedLayer, bind: native.Binder) -> None:
        super().__init__(isa_of(packed), bind)
        self._is_strided = not packed.is_dense

    def takes_dense(self, op: Op, constants: Collection[str], strided: bool = False) -> bool:
        return super().takes_dense(op, constants, self._is_strided)

    def pack(self, op: Op, constants: Constants, strided: bool = False) -> PackedLayer:
        return super().pack(op, constants, self._is_strided)


class CheckingBackend(CBackend):
    """For an instruction set that has never run on hardware. A layer that fails its check takes the next one."""

    def pack(self, op: Op, constants: Constants, strided: bool = False) -> PackedLayer:
        packed = super().pack(op, constants, strided)
        try:
            self.check(op, packed, constants.attributes)
        except Unusable as reason:
            backend = _backend_for(cc.host_isa(after=self.isa.name), self.bind)
            warnings.warn(f"{op.name} takes {backend.target}, since {reason}", KgenWarning, stacklevel=2)
            return backend.pack(op, constants, strided)
        return packed

    def shared_rows(self, op: Op, gemm: LoadedLayer) -> LoadedLayer | None:
        layer = super().shared_rows(op, gemm)
        is_new = layer and not isa_of(gemm.packed).has_run
        if is_new and (fault := probe.shared_rows_fault(_TrialBackend(gemm.packed, self.bind), op, gemm)):
            message = f"an embedding is held twice, since {gemm.packed.machine} reads it wrongly from panels: {fault}"
            warnings.warn(message, KgenWarning, stacklevel=2)
            return None
        return layer

    def check(self, op: Op, packed: PackedLayer, attributes: Attributes) -> None:
        if isa_of(packed).has_run:
            return
        if fault := probe.layer_fault(_TrialBackend(packed, self.bind), op, packed, attributes):
            raise Unusable(f"with {packed.machine} on this processor {fault}")


def _backend_for(isa: str, bind: native.Binder) -> CBackend:
    return (CBackend if ISAS[isa].has_run else CheckingBackend)(ISAS[isa], bind)


@lru_cache(maxsize=1024)
def _kernels_key(op: Op, family: str, isa: str) -> str:
    sources = next(each for each in TARGET.families if each.name == family).sources(op, isa, False)
    text = "".join(source.text for source in sources)
    return f"{binaries.c_compiler_for(op.name, isa)}; {cache.checksum(text.encode())}"


def open_backend(machine: str, gpu: int | None, op_name: str) -> CBackend:
    """With no `machine`, for the best instruction set that this processor has."""
    if machine and (missing := cc.missing_features(machine)):
        raise TargetError(f'this processor cannot run c:{machine}: it lacks {", ".join(missing)}. Use target="c"')
    if machine and f"c:{machine}" not in binaries.built_machines(op_name) and (fault := cc.compiler_fault(machine)):
        asked, machine = machine, cc.host_isa(after=machine)
        warnings.warn(f"c:{machine} stands in for c:{asked}, since {fault}", KgenWarning, stacklevel=2)
    return _backend_for(machine or _built_isa(op_name) or cc.host_isa(), native.bind)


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
