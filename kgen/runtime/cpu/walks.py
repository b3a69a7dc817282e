"""Maps, reduces and pools, and the elementwise ops, which are maps and reduces of matrices."""

from collections.abc import Sequence

from kgen.emitters.c.nests import walked_sources
from kgen.runtime.cpu.base import CpuBackend
from kgen.runtime.cpu.plan import CpuPlan
from kgen.schedule.choice import Choice, Shape
from kgen.schedule.cpu import blocking, walk_tiles
from kgen.schedule.cpu.passes import as_nest, as_pool, operand_slots
from kgen.spec.geometry import Geometry, View
from kgen.spec.op import Op


class Walks(CpuBackend):
    def candidates(self, op: Op, shape: Shape | Geometry) -> Sequence[Choice]:
        nanoseconds = walk_tiles.nanoseconds(*_nest(op, shape), self.isa)
        counts = blocking.thread_counts(op, nanoseconds, self.processor.threads)
        return [Choice.of(op.kind, threads=count) for count in counts]

    def plan(self, op: Op, shape: Shape | Geometry, choice: Choice) -> CpuPlan:
        op, geometry = _nest(op, shape)
        is_pooled = False
        if (pool := as_pool(op)) and (window := walk_tiles.pooled(op, geometry, self.isa)):
            op, geometry, is_pooled = pool, window, True
        tiles = walk_tiles.walk_for(op, geometry, self.isa, choice["threads"])
        slots = [self.arrays.get(slot.name, slot.name) if slot else tiles.words() for slot in operand_slots(op)]
        return CpuPlan(self.bind, tiles.job(choice["threads"]), walked_sources(op, self.isa, is_pooled), slots)


def _nest(op: Op, shape: Shape | Geometry) -> tuple[Op, Geometry]:
    if isinstance(shape, Geometry):
        return op, shape
    (m, n, _), op = shape, as_nest(op)
    slots = (*op.input_slots, *op.output_slots)
    if all(len(slot.layout) != 1 for slot in slots):  # nothing tells one row from the next
        m, n = 1, m * n
    strides = {(): (0, 0), ("M",): (1, 0), ("N",): (0, 1), ("M", "N"): (n, 1)}
    return op, Geometry(op.kind, (m, n), tuple((slot.name, View(0, strides[slot.layout])) for slot in slots))
