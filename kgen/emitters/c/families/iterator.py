"""Maps, gathers, reduces and pools."""

from collections.abc import Collection
from functools import lru_cache, partial

from kgen.emitters.c.families.family import PackerRunner, isa_of
from kgen.emitters.c.gemm import runtime_source
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.iterator_kernels import iterated_sources
from kgen.emitters.c.layer_kernels import LayerKernels, Variant
from kgen.emitters.c.planner_records import IteratorKind, IteratorSet, IteratorVariant
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.op import Op
from kgen.ir.passes import as_pool, operand_slots, passes_of

_LOOKUP_STEPS = 4  # results that are wider than a byte are looked up one at a time, each as slowly as this many steps


class IteratorFamily:
    name = "iterator"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return not op.is_gemm

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        """They serve every shape and all strides."""
        sets = [iterator_kernels(op.with_x_dtype(dtype), ISAS[machine]) for dtype in op.x.choices or [op.x.dtype]]
        variants = (variant for kernels in sets for variant in kernels.variants)
        return [runtime_source(), *(source for variant in variants for source in variant().values())]

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        return {}, {}

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        return iterator_kernels(op, isa_of(packed))


@lru_cache(maxsize=1024)
def iterator_kernels(op: Op, isa: Isa) -> LayerKernels:
    slots, passes = operand_slots(op), passes_of(op)
    variants = [_variant(op, isa, IteratorKind[op.kind.upper()] if passes.passes else IteratorKind.COPY)]
    if pool := as_pool(op):
        variants.append(_variant(pool, isa, IteratorKind.POOLED_REDUCE))
    maps_bytes = op.kind == "map" and bool(passes.passes and op.x.layout) and op.x.dtype.size == 1
    may_use_table = maps_bytes and (op.output.dtype.size == 1 or passes.steps > _LOOKUP_STEPS * isa.lanes)
    iterator = IteratorSet(slots.index(op.index.slot) if op.index else 0, may_use_table)
    return LayerKernels(op, isa, slots, variants, iterator=iterator)


def _variant(op: Op, isa: Isa, kind: IteratorKind) -> Variant:
    passes, value_bytes = passes_of(op), 8 if op.is_integer else 4
    streamed = sum(1 << number for number, slot in enumerate(operand_slots(op)) if slot.name in passes.streamed)
    record = IteratorVariant(kind, passes.steps, passes.tap_steps, passes.kept, value_bytes, passes.has_parts, streamed)
    return record, partial(iterated_sources, op, isa, kind == IteratorKind.POOLED_REDUCE)
