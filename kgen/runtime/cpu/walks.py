"""Maps, reduces and pools, and the elementwise ops, which are maps and reduces of matrices."""

from collections.abc import Sequence

from kgen.emitters.c.nests import walked_sources
from kgen.runtime.cpu.base import CpuBackend
from kgen.runtime.cpu.plan import CpuPlan
from kgen.schedule.choice import Choice, Shape
from kgen.schedule.cpu import blocking, walk_tiles
from kgen.schedule.cpu.passes import as_pool, operand_slots
from kgen.spec.geometry import Geometry
from kgen.spec.op import Op


class Walks(CpuBackend):
    def candidates(self, op: Op, shape: Shape | Geometry) -> Sequence[Choice]:
        nanoseconds = walk_tiles.nanoseconds(*walk_tiles.as_walked(op, shape), self.isa)
        counts = blocking.thread_counts(op, nanoseconds, self.processor.threads)
        return [Choice.of(op.kind, threads=count) for count in counts]

    def plan(self, op: Op, shape: Shape | Geometry, choice: Choice) -> CpuPlan:
        op, geometry = walk_tiles.as_walked(op, shape)
        is_pooled = False
        if (pool := as_pool(op)) and (window := walk_tiles.pooled(op, geometry, self.isa)):
            op, geometry, is_pooled = pool, window, True
        tiles = walk_tiles.walk_for(op, geometry, self.isa, choice["threads"])
        slots = [self.arrays.get(slot.name, slot.name) if slot else tiles.words() for slot in operand_slots(op)]
        return CpuPlan(self.bind, tiles.job(choice["threads"]), walked_sources(op, self.isa, is_pooled), slots)
