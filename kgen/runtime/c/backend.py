"""Runs ops on this processor, with one of its instruction sets."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from kgen.emitters.c.blocking import Processor
from kgen.emitters.c.families.family import Host, JobCall
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.target import TARGET
from kgen.emitters.target import Constants, PackedLayer, packed_layer
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.ir.problem import Choice
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.c import native, processor
from kgen.runtime.c.plan import CpuPlan
from kgen.runtime.host_columns import GatheringPlan
from kgen.runtime.memory import Launcher
from kgen.toolchain import binaries, cache, cc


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
        host = Host(self.processor.threads, lambda call, tensors: CpuPlan(self.bind, call).run(tensors, None))
        arrays, facts = family.pack(op, constants, self.isa, host)
        return packed_layer(self.machine, family, constants, (kept | columns | arrays, facts))

    def tuning_key(self, layer: LoadedLayer, op: Op) -> str:
        kernels = _kernels_key(op, layer.packed.family, self.isa.name)
        return f"{self.target}; {processor.model()}; {self.processor}; {kernels}"

    def candidates(self, layer: LoadedLayer, op: Op, shape: Any) -> Sequence[Choice]:
        return TARGET.family_of(layer.packed).candidates(op, layer.packed, shape, self.processor)

    def job_call(self, layer: LoadedLayer, op: Op, shape: Any, choice: Choice) -> JobCall:
        """Compiles nothing."""
        return TARGET.family_of(layer.packed).job_call(op, layer.packed, shape, choice, self.processor)

    def launcher(self, layer: LoadedLayer, op: Op, shape: Any, choice: Choice) -> Launcher:
        def launcher_for(packed_shape: Any) -> CpuPlan:
            return CpuPlan(self.bind, self.job_call(layer, op, packed_shape, choice))

        columns = layer.packed.columns
        return GatheringPlan(launcher_for, op, shape, columns) if columns else launcher_for(shape)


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
