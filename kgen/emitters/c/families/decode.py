"""Weights in a format, decoded to floats."""

from collections.abc import Collection, Sequence

from kgen.emitters.c import blocking
from kgen.emitters.c.blocking import Processor
from kgen.emitters.c.decode import dequantize_source
from kgen.emitters.c.families.family import Host, JobCall, isa_of
from kgen.emitters.c.gemm import runtime_source
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.records import Job, JobKind, RowsJob
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape


class DecodeFamily:
    name = "decode"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.is_decode

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        assert op.format is not None
        return [runtime_source(), dequantize_source(op.format, op.output.dtype, ISAS[machine])]

    def pack(self, op: Op, constants: Constants, isa: Isa, host: Host) -> Packing:
        """The output runs along K, as stored weights do, so they are kept as they came."""
        return {key: part.copy() for key, part in constants.blocks.items()}, {}

    def candidates(self, op: Op, packed: PackedLayer, shape: MatrixShape, processor: Processor) -> Sequence[Choice]:
        return blocking.map_candidates(op, shape, isa_of(packed), processor)

    def job_call(
        self, op: Op, packed: PackedLayer, shape: MatrixShape, choice: Choice, processor: Processor
    ) -> JobCall:
        assert op.format is not None
        job = Job(kind=JobKind.ROWS, threads=choice["threads"], rows=RowsJob(n=shape.n, k=shape.k))
        job.items, job.task_items, job.rounds = shape.n, blocking.items_a_task(shape.k), 1
        sources = {"run": dequantize_source(op.format, op.output.dtype, isa_of(packed))}
        parts = [packed.arrays[part.key] for part in op.format.parts]
        return JobCall(job, sources, [op.output.name, *parts])
