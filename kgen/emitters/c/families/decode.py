"""Weights in a format, decoded to floats."""

from collections.abc import Collection
from functools import lru_cache

from kgen.emitters.c.decode import dequantize_source
from kgen.emitters.c.families.family import PackerRunner, isa_of
from kgen.emitters.c.gemm import runtime_source
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import PLACES, LayerKernels, part_arrays, size_terms, sorted_columns
from kgen.emitters.c.planner_records import RowsSet, RowsVariant
from kgen.emitters.c.records import ColumnOrder
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.op import Op

_VECTOR_NANOSECONDS = 2  # to decode one


class DecodeFamily:
    name = "decode"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.is_decode

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        assert op.format is not None
        return [runtime_source(), dequantize_source(op.format, op.output.dtype, ISAS[machine])]

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        """The output runs along K, as stored weights do, so they are kept as they came."""
        return {name: array.copy() for name, array in part_arrays(op, constants.blocks).items()}, {}

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        return decode_kernels(op, isa_of(packed), sorted_columns(packed))


@lru_cache(maxsize=1024)
def decode_kernels(op: Op, isa: Isa, columns: tuple[int, bool] | None = None) -> LayerKernels:
    """Sorted `columns` are decoded into scratch, and gathered from there."""
    assert op.format is not None
    fmt, slots = op.format, [op.output.slot, *op.w.parts]
    rows = RowsSet(item_rows=1, weights_a_nanosecond=isa.lanes // _VECTOR_NANOSECONDS, super_block=1)
    if columns:
        rows.order, rows.unpacked_bytes = ColumnOrder(len(slots), *columns), size_terms([(1, op.output.dtype.size)])
        slots.append(PLACES)
    variant = RowsVariant(), lambda: {"run": dequantize_source(fmt, op.output.dtype, isa)}
    return LayerKernels(op, isa, slots, [variant], rows=rows)
