"""Maps, reduces and pools, and the elementwise ops, which are maps and reduces of matrices."""

from collections.abc import Sequence

from kgen.emitters.c import blocking, iterator_tiles
from kgen.emitters.c.iterator_kernels import iterated_sources
from kgen.ir.op import Op
from kgen.ir.passes import as_pool, operand_slots
from kgen.ir.problem import Choice, MatrixShape, Problem
from kgen.runtime.c.base import CpuBackend
from kgen.runtime.c.plan import CpuPlan


class IteratorBackend(CpuBackend):
    def candidates(self, op: Op, shape: MatrixShape | Problem) -> Sequence[Choice]:
        nanoseconds = iterator_tiles.nanoseconds(*iterator_tiles.as_iterated(op, shape), self.isa)
        counts = blocking.thread_counts(op, nanoseconds, self.processor.threads)
        return [Choice.of(op.kind, threads=count) for count in counts]

    def plan(self, op: Op, shape: MatrixShape | Problem, choice: Choice) -> CpuPlan:
        op, problem = iterator_tiles.as_iterated(op, shape)
        is_pooled = False
        if (pool := as_pool(op)) and (window := iterator_tiles.pooled(op, problem, self.isa)):
            op, problem, is_pooled = pool, window, True
        tiles = iterator_tiles.iterator_for(op, problem, self.isa, choice["threads"])
        slots = [self.arrays.get(slot.name, slot.name) if slot else tiles.words() for slot in operand_slots(op)]
        return CpuPlan(self.bind, tiles.job(choice["threads"]), iterated_sources(op, self.isa, is_pooled), slots)
