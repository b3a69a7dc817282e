"""Every source that any call of an op can need, for a build that must run where there is no compiler."""

import itertools
from collections.abc import Iterator

from kgen.emitters.c import default_sources
from kgen.emitters.c.blocking import gemv_tile
from kgen.emitters.c.gemm import matmul_sources
from kgen.emitters.c.igemm import every_product_source
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.method import Integers, method_for
from kgen.emitters.source import Source
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op
from kgen.packing.offsets import Folding, usual_folding


def every_source(op: Op, isa: str) -> list[Source]:
    sources = default_sources(op, isa)
    if op.kind == "matmul":
        for dtype in op.x.choices or [op.x.dtype]:
            sources += (source for job in _jobs(op.with_x_dtype(dtype), ISAS[isa]) for source in job.values())
    elif op.is_gemm:
        for dtype in op.x.choices or [op.x.dtype]:
            sources += every_product_source(op.with_x_dtype(dtype), ISAS[isa])
    return list(dict.fromkeys(sources))


def _jobs(op: Op, isa: Isa) -> Iterator[dict[str, Source]]:
    method = method_for(op, isa)
    if not isinstance(method, Integers):
        yield from (matmul_sources(op, isa, tile, False, None) for tile in method.tiles)
        for rows in range(1, isa.block_tile.rows + 1):
            yield matmul_sources(op, isa, gemv_tile(rows), True, None)
        return
    # The zero point and the bias are folded only if `prepare` is given them.
    usual = usual_folding(op)
    zero_points, biases = {usual.x_zero_point, bool(op.x.zero_point)}, {False, bool(epilogue(op).bias)}
    for tile, zero_point, bias in itertools.product(method.tiles, zero_points, biases):
        yield matmul_sources(op, isa, tile, False, Folding(zero_point, usual.row_sums or bool(method.w_shift), bias))
