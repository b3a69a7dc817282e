"""The decode family, and the kernels that read a format as it is stored: its decoder, and its packer."""

from collections.abc import Collection
from functools import lru_cache

from kgen.emitters.block_decoder import BlockDecoder
from kgen.emitters.c.decoders import entry_count, far_offset, panel_heading, shifted
from kgen.emitters.c.digits import digit_of
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import (
    PLACES,
    LayerKernels,
    PackerRunner,
    isa_of,
    part_arrays,
    size_terms,
    sorted_columns,
)
from kgen.emitters.c.packing.formats import PanelLayout, word_size
from kgen.emitters.c.planner_records import RowsSet, RowsVariant
from kgen.emitters.c.records import ColumnOrder
from kgen.emitters.c.stored_codes import stored_float, unpacked_levels
from kgen.emitters.c.unit import kernel_unit, runtime_source
from kgen.emitters.literals import table
from kgen.emitters.source import Source
from kgen.emitters.stored_blocks import BlockReader
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.formats.normal import reduction
from kgen.ir.op import Op
from kgen.spec.dtypes import DType
from kgen.spec.format import Format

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


@lru_cache(maxsize=512)
def pack_source(fmt: Format, layout: PanelLayout, isa: Isa) -> Source:
    reader = BlockReader(fmt, (book.index for book in layout.codebooks))
    if layout.recode and not layout.codebooks:
        reader.tables.append(table("uint8_t", "recode", layout.recode))
    factors, start = [], "(uint32_t *)(codes + padded_k)"
    near, far = [], []
    for factor in layout.stored:
        name = f"factor_{factor.name}"
        factors.append({"name": name, "span": factor.span, "start": start})
        start = f"{name} + {entry_count(factor, 'padded_k')}"
        if factor in layout.far_factors:
            size, count = word_size(factor), entry_count(factor, "padded_k")
            words = f"panel + {far_offset(layout, factor, 'padded_k')} + i * {size * layout.lanes}"
            far.append(f"for (int64_t i = 0; i < {count}; i++) put({words}, lane, {size}, {name}[i]);")
            continue
        entries = layout.fragments[factor]
        for index, fragments in enumerate(entries):
            for part in fragments:
                bits = shifted(f"{name}[{len(entries)} * index + {index}]", part.shift - part.low_bit)
                near.append(f"put(super_block + {part.offset}, lane, {part.size}, {bits});")
    context: dict[str, object] = {"factors": factors, "near": near, "far": far, "chunk_words": _chunk_words(layout)}
    if layout.digits:
        context["digit"] = digit_of(layout.digits, "codes[i]")
    context |= {"reader": reader, "layout": layout, "invalid": reduction(fmt).invalid_code}
    heading = [f"Packs stored blocks of {fmt.name}.", panel_heading(layout)]
    return kernel_unit(["pack", fmt.name], heading, isa, "pack", **context)


def _chunk_words(layout: PanelLayout) -> list[str]:
    """A lane's word of each vector of a chunk."""
    words: list[list[str]] = [[] for _ in range(layout.form.bits)]
    for k_group, parts in enumerate(layout.k_groups):
        for part in parts:
            mask = ((1 << part.bits) - 1 << part.shift) * 0x01010101
            words[part.vector].append(f"({shifted(f'k_groups[{k_group}]', part.shift - part.low_bit)} & 0x{mask:08X})")
    return [" | ".join(parts) for parts in words]


@lru_cache(maxsize=512)
def dequantize_source(fmt: Format, dtype: DType, isa: Isa) -> Source:
    decoder = BlockDecoder(fmt, stored_float)
    vector_level = unpacked_levels(decoder, isa.lanes)
    context = {"decoder": decoder, "reader": decoder.reader, "dtype": dtype, "vector_level": vector_level}
    heading = [f"Decodes stored blocks of {fmt.name} to y: {dtype}[N, K]."]
    return kernel_unit(["decode", fmt.name, dtype], heading, isa, "dequantize", **context)
