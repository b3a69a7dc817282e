"""Dense rows by one constant matrix of bytes, of FP8, or in a format."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, replace

import numpy as np

from kgen.emitters.c import blocking, decode
from kgen.emitters.c.blocking import Processor, gemv_tile
from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT, extra_slots
from kgen.emitters.c.families.family import Host, JobCall, bound, isa_of
from kgen.emitters.c.gemm import matmul_sources, runtime_source
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.method import Blocks, Floats, Integers, method_for
from kgen.emitters.c.packing.formats import aligned_bytes, pack_bytes
from kgen.emitters.c.records import GemmJob, Job, JobKind, RowsJob, aligned
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.errors import TensorError
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.packing.offsets import Folding, fold_offsets, usual_folding


class GemmFamily:
    name = "gemm"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.yaml_kind == "matmul"

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        isa, sources = ISAS[machine], [runtime_source()]
        if op.format and not isinstance(method := method_for(op, isa), Integers):
            sources.append(decode.pack_source(op.format, method.layout, isa))
        jobs = list(_usual_jobs(op, isa))
        for dtype in (op.x.choices or [op.x.dtype]) if complete else ():
            jobs += _every_job(op.with_x_dtype(dtype), isa)
        return sources + [source for job in jobs for source in job.values()]

    def pack(self, op: Op, constants: Constants, isa: Isa, host: Host) -> Packing:
        method = method_for(op, isa)
        if op.format and not isinstance(method, Integers):
            return {op.w.name: _pack_format(op, method, constants, isa, host)}, {}
        flip = isinstance(method, Integers) and bool(method.w_shift)
        arrays = {op.w.name: pack_bytes(constants.arrays[op.w.name], isa.lanes, method.padded(constants.k), flip)}
        if not isinstance(method, Integers):
            return arrays, {}
        offsets = fold_offsets(op, constants.arrays, method.x_shift, method.w_shift)
        folded = {OFFSET: offsets.offset, COLUMN_SUMS: offsets.column_sums, W_ZERO_POINT: offsets.w_zero_point}
        arrays |= {slot.name: folded[slot] for slot in extra_slots(op, offsets.left) if slot in folded}
        return arrays, {"folding": astuple(offsets.left)}

    def candidates(self, op: Op, packed: PackedLayer, shape: MatrixShape, processor: Processor) -> Sequence[Choice]:
        return blocking.matmul_candidates(op, method_for(op, isa_of(packed)), shape, processor)

    def job_call(
        self, op: Op, packed: PackedLayer, shape: MatrixShape, choice: Choice, processor: Processor
    ) -> JobCall:
        isa, k = isa_of(packed), shape.k
        method = method_for(op, isa, choice.kernel == "gemv")
        folding = Folding(*packed.facts["folding"]) if "folding" in packed.facts else None
        cut = blocking.blocking(method, shape, choice)
        in_place = isinstance(method, Integers) and method.reads_in_place(k, bool(folding and folding.row_sums))
        gemm = GemmJob(
            **shape._asdict(),
            x_element_bytes=op.x.dtype.size,
            pack_threads=blocking.threads_for(shape.m * k / isa.lanes, choice["threads"]),
            lanes=isa.lanes,
            mr=cut.tile.rows,
            tile_panels=cut.tile.panels,
            mc=cut.mc,
            block_rows=cut.block_rows,
            padded_k=method.padded(k),
            kc=cut.depth,
            panel_bytes=method.panel_bytes(k),
            rhs_block_bytes=cut.rhs_block_bytes,
            x_bytes=k if in_place else method.x_bytes(k),
        )
        job = Job(
            kind=JobKind.GEMM,
            threads=choice["threads"],
            scratch_bytes=aligned(cut.rhs_block_bytes + cut.sums_bytes),
            shared_bytes=0 if in_place else cut.mc * method.x_bytes(k),
            gemm=gemm,
        )
        sources = matmul_sources(op, isa, cut.tile, cut.is_gemv, folding, in_place)
        extras = bound(packed, extra_slots(op, folding))
        return JobCall(job, sources, [op.x.name, packed.arrays[op.w.name], op.output.name, *extras])


def _pack_format(op: Op, method: Blocks | Floats, constants: Constants, isa: Isa, host: Host) -> np.ndarray:
    assert op.format is not None and constants.n is not None
    n, k, layout = constants.n, constants.k, method.layout
    panels = -(-n // layout.lanes)
    packed, has_nan = aligned_bytes(panels * layout.panel_bytes(k)), np.zeros(1, np.uint8)
    scratch_bytes = aligned(decode.pack_scratch_bytes(layout, k))
    job = Job(
        kind=JobKind.ROWS,
        threads=blocking.threads_for(n * k / 16, host.threads),
        scratch_bytes=scratch_bytes,
        items=panels,
        task_items=blocking.items_a_task(layout.lanes * k),
        rounds=1,
        rows=RowsJob(None, n, k, layout.padded(k), layout.panel_bytes(k), scratch_bytes),
    )
    parts = [np.ascontiguousarray(constants.blocks[part.key]) for part in op.format.parts]
    sources = {"run": decode.pack_source(op.format, layout, isa)}
    host.run(JobCall(job, sources, ["w", "y", *parts]), {"w": packed, "y": has_nan})
    if has_nan[0]:
        raise TensorError(f"{op.w.name}: these {op.format.name} weights have a code that is NaN")
    return packed


def _usual_folding(op: Op, method: Integers) -> Folding:
    folding = usual_folding(op)
    return replace(folding, row_sums=folding.row_sums or bool(method.w_shift))


def _usual_jobs(op: Op, isa: Isa) -> Iterator[dict[str, Source]]:
    """Kernels for a few rows, and for narrow layers, are left to first use."""
    method = method_for(op, isa)
    if isinstance(method, Integers):
        yield matmul_sources(op, isa, method.tiles[0], False, _usual_folding(op, method))
    else:
        yield matmul_sources(op, isa, method.tiles[0], False, None)
        yield matmul_sources(op, isa, gemv_tile(1), True, None)


def _every_job(op: Op, isa: Isa) -> Iterator[dict[str, Source]]:
    method = method_for(op, isa)
    if not isinstance(method, Integers):
        yield from (matmul_sources(op, isa, tile, False, None) for tile in method.tiles)
        for rows in range(1, isa.block_tile.rows + 1):
            yield matmul_sources(op, isa, gemv_tile(rows), True, None)
        return
    # The zero point and the bias are folded only if `prepare` is given them.
    usual = _usual_folding(op, method)
    zero_points, biases = {usual.x_zero_point, bool(op.x.zero_point)}, {False, bool(epilogue(op).bias)}
    for tile, zero_point, bias in itertools.product(method.tiles, zero_points, biases):
        yield matmul_sources(op, isa, tile, False, Folding(zero_point, usual.row_sums, bias))
