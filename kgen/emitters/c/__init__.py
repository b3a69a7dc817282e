"""C for each instruction set, from one set of skeletons."""

from dataclasses import replace

from kgen.emitters.c.blocking import gemv_tile
from kgen.emitters.c.decode import dequantize_source, pack_source
from kgen.emitters.c.gemm import matmul_sources, runtime_source
from kgen.emitters.c.igemm import usual_product_sources
from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.iterator_kernels import every_iterated_source
from kgen.emitters.c.method import Integers, method_for
from kgen.emitters.source import Source
from kgen.ir.op import Op
from kgen.packing.offsets import usual_folding

__all__ = ["default_sources"]


def default_sources(op: Op, isa: str) -> list[Source]:
    """What an op's usual calls need. Kernels for a few rows, and for narrow layers, are left to first use."""
    machine, sources = ISAS[isa], [runtime_source()]
    if op.is_nest and op.is_gemm:
        return [*sources, *usual_product_sources(op, machine)]
    if op.kind == "dequantize":
        assert op.format is not None
        return [*sources, dequantize_source(op.format, op.output.dtype, machine)]
    if not op.is_gemm:
        return [*sources, *every_iterated_source(op, machine)]
    method = method_for(op, machine)
    if isinstance(method, Integers):
        folding = usual_folding(op)
        folding = replace(folding, row_sums=folding.row_sums or bool(method.w_shift))
        return [*sources, *matmul_sources(op, machine, method.tiles[0], False, folding).values()]
    if op.format:
        sources.append(pack_source(op.format, method.layout, machine))
    sources += matmul_sources(op, machine, method.tiles[0], False, None).values()
    sources += matmul_sources(op, machine, gemv_tile(1), True, None).values()
    return list(dict.fromkeys(sources))
