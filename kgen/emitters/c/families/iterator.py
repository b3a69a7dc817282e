"""Maps, gathers, reduces and pools."""

from collections.abc import Collection, Sequence

from kgen.emitters.c import blocking, iterator_tiles
from kgen.emitters.c.blocking import Processor
from kgen.emitters.c.families.family import Host, JobCall, isa_of
from kgen.emitters.c.gemm import runtime_source
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.iterator_kernels import every_iterated_source, iterated_sources
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.op import Op
from kgen.ir.passes import as_pool, operand_slots
from kgen.ir.problem import Choice, MatrixShape, Problem


class IteratorFamily:
    name = "iterator"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return not op.is_gemm

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return [runtime_source(), *every_iterated_source(op, ISAS[machine])]

    def pack(self, op: Op, constants: Constants, isa: Isa, host: Host) -> Packing:
        return {}, {}

    def candidates(
        self, op: Op, packed: PackedLayer, shape: MatrixShape | Problem, processor: Processor
    ) -> Sequence[Choice]:
        nanoseconds = iterator_tiles.nanoseconds(*iterator_tiles.as_iterated(op, shape), isa_of(packed))
        counts = blocking.thread_counts(op, nanoseconds, processor.threads)
        return [Choice.of(op.yaml_kind or op.kind, threads=count) for count in counts]

    def job_call(
        self, op: Op, packed: PackedLayer, shape: MatrixShape | Problem, choice: Choice, processor: Processor
    ) -> JobCall:
        op, problem = iterator_tiles.as_iterated(op, shape)
        isa, is_pooled = isa_of(packed), False
        if (pool := as_pool(op)) and (window := iterator_tiles.pooled(op, problem, isa)):
            op, problem, is_pooled = pool, window, True
        job = iterator_tiles.iterator_for(op, problem, isa, choice["threads"])
        slots = [packed.arrays.get(slot.name, slot.name) for slot in operand_slots(op)]
        return JobCall(job, iterated_sources(op, isa, is_pooled), slots)
