"""C for each instruction set, from one set of skeletons."""

from dataclasses import replace

from kgen.emitters.c.kernels import matmul_sources, runtime_source
from kgen.emitters.c.nests import every_walked_source
from kgen.emitters.c.products import usual_product_sources
from kgen.emitters.c.stored import dequantize_source, pack_source
from kgen.emitters.source import Source
from kgen.packing.offsets import usual_folding
from kgen.schedule.cpu.blocking import direct_tile
from kgen.schedule.cpu.isa import ISAS
from kgen.schedule.cpu.method import Integers, method_for
from kgen.spec.op import Op

__all__ = ["default_sources"]


def default_sources(op: Op, isa: str) -> list[Source]:
    """What an op's usual calls need. Kernels for a few rows, and for narrow layers, are left to first use."""
    machine, sources = ISAS[isa], [runtime_source()]
    if op.is_nest and op.is_product:
        return [*sources, *usual_product_sources(op, machine)]
    if op.kind == "dequantize":
        assert op.format is not None
        return [*sources, dequantize_source(op.format, op.output.dtype, machine)]
    if not op.is_product:
        return [*sources, *every_walked_source(op, machine)]
    method = method_for(op, machine)
    if isinstance(method, Integers):
        folding = usual_folding(op)
        folding = replace(folding, row_sums=folding.row_sums or bool(method.w_shift))
        return [*sources, *matmul_sources(op, machine, method.tiles[0], False, folding).values()]
    if op.format:
        sources.append(pack_source(op.format, method.layout, machine))
    sources += matmul_sources(op, machine, method.tiles[0], False, None).values()
    sources += matmul_sources(op, machine, direct_tile(1), True, None).values()
    return list(dict.fromkeys(sources))
