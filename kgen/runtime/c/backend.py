"""An op's constants, packed for one instruction set, and the jobs that run on them."""

from collections.abc import Sequence

import numpy as np

from kgen.emitters.c import blocking, decode, gemm
from kgen.emitters.c import epilogue as c_epilogue
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.job import Job, aligned
from kgen.emitters.c.method import Blocks, Floats, Integers, method_for
from kgen.emitters.c.packing.formats import aligned_bytes, pack_bytes
from kgen.errors import TargetError, TensorError
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.packing.offsets import Folding, fold_offsets
from kgen.runtime.backend import Backend, Constants, Launcher
from kgen.runtime.c import native
from kgen.runtime.c.base import COLUMNS, CpuBackend
from kgen.runtime.c.igemm import IgemmBackend
from kgen.runtime.c.iterator import IteratorBackend
from kgen.runtime.c.plan import CpuPlan
from kgen.runtime.host_columns import GatheringPlan
from kgen.spec.format_columns import Columns
from kgen.toolchain import cc


def open_backend(op: Op, constants: Constants, isa: str | None) -> Backend:
    """With no `isa`, for the best that this processor has."""
    if isa and (missing := cc.missing_features(isa)):
        raise TargetError(f'this processor cannot run c:{isa}: it lacks {", ".join(missing)}. Use target="c"')
    return backend_for(op, constants, ISAS[isa or cc.host_isa()], native.bind)


def backend_for(op: Op, constants: Constants, isa: Isa, bind: native.Binder) -> Backend:
    return backend_kind(op)(op, constants, isa, bind)


def backend_kind(op: Op) -> type[CpuBackend]:
    kinds = {"matmul": _Matmul, "dequantize": _Dequantize, "contraction": IgemmBackend, "convolution": IgemmBackend}
    return kinds.get(op.kind, IteratorBackend)


class _Matrix(CpuBackend):
    """An op whose weights are one matrix [N, K]."""

    def plan(self, op: Op, shape: MatrixShape, choice: Choice) -> Launcher:
        if COLUMNS[0] not in self.arrays:
            return self.job_plan(op, shape, choice)
        columns = Columns(*(self.arrays[name] for name in COLUMNS))
        return GatheringPlan(lambda whole: self.job_plan(op, whole, choice), op, shape, columns)

    def job_plan(self, op: Op, shape: MatrixShape, choice: Choice) -> CpuPlan:
        """For the K that was packed."""
        raise NotImplementedError


class _Dequantize(_Matrix):
    """Its output runs along K, as stored weights do, so they are kept as they came."""

    def pack(self, op: Op, constants: Constants) -> None:
        self.arrays |= {key: part.copy() for key, part in constants.blocks.items()}

    def job_plan(self, op: Op, shape: MatrixShape, choice: Choice) -> CpuPlan:
        assert op.format is not None
        job = Job(*shape, choice["threads"], items=shape.n, task_items=blocking.items_a_task(shape.k))
        sources = {"each": decode.dequantize_source(op.format, op.output.dtype, self.isa)}
        parts = [self.arrays[part.key] for part in op.format.parts]
        return CpuPlan(self.bind, job, sources, [None, None, op.output.name, *parts])


class _Matmul(_Matrix):
    def pack(self, op: Op, constants: Constants) -> None:
        self.method = method = method_for(op, self.isa)
        self.folding: Folding | None = None
        if isinstance(method, Integers):
            offsets = fold_offsets(op, constants.arrays, method.x_shift, method.w_shift)
            self.folding = offsets.left
            folded = {
                c_epilogue.OFFSET: offsets.offset,
                c_epilogue.COLUMN_SUMS: offsets.column_sums,
                c_epilogue.W_ZERO_POINT: offsets.w_zero_point,
            }
            self.arrays |= {s.name: folded[s] for s in c_epilogue.extra_slots(op, self.folding) if s in folded}
        elif op.format:
            self.arrays[op.w.name] = self._pack_format(op, method, constants)
            return
        flip = isinstance(method, Integers) and bool(method.w_shift)
        w = constants.arrays[op.w.name]
        self.arrays[op.w.name] = pack_bytes(w, self.isa.lanes, method.padded(constants.k), flip)

    def _pack_format(self, op: Op, method: Blocks | Floats, constants: Constants) -> np.ndarray:
        assert op.format is not None and constants.n is not None
        n, k, layout = constants.n, constants.k, method.layout
        panels = -(-n // layout.lanes)
        packed, has_nan = aligned_bytes(panels * layout.panel_bytes(k)), np.zeros(1, np.uint8)
        job = Job(
            m=1,
            n=n,
            k=k,
            threads=blocking.threads_for(n * k / 16, self.processor.threads),
            scratch_bytes=aligned(decode.pack_scratch_bytes(layout, k)),
            items=panels,
            task_items=blocking.items_a_task(layout.lanes * k),
            padded_k=layout.padded(k),
            panel_bytes=layout.panel_bytes(k),
        )
        parts = [np.ascontiguousarray(constants.blocks[part.key]) for part in op.format.parts]
        sources = {"each": decode.pack_source(op.format, layout, self.isa)}
        CpuPlan(self.bind, job, sources, [None, "w", "y", *parts]).run({"w": packed, "y": has_nan}, None)
        if has_nan[0]:
            raise TensorError(f"{op.w.name}: these {op.format.name} weights have a code that is NaN")
        return packed

    def candidates(self, op: Op, shape: MatrixShape) -> Sequence[Choice]:
        return blocking.matmul_candidates(op, self.method, shape, self.processor)

    def job_plan(self, op: Op, shape: MatrixShape, choice: Choice) -> CpuPlan:
        method, folding, k = method_for(op, self.isa, choice.kernel == "gemv"), self.folding, shape.k
        cut = blocking.blocking(method, shape, choice)
        in_place = isinstance(method, Integers) and method.reads_in_place(k, bool(folding and folding.row_sums))
        job = Job(
            *shape,
            threads=choice["threads"],
            scratch_bytes=aligned(cut.rhs_block_bytes + cut.sums_bytes),
            load_threads=blocking.threads_for(shape.m * k / self.isa.lanes, choice["threads"]),
            lanes=self.isa.lanes,
            tile_rows=cut.tile.rows,
            tile_panels=cut.tile.panels,
            mc=cut.mc,
            block_rows=cut.block_rows,
            padded_k=method.padded(k),
            depth=cut.depth,
            panel_bytes=method.panel_bytes(k),
            rhs_block_bytes=cut.rhs_block_bytes,
            x_bytes=k if in_place else method.x_bytes(k),
            loaded_bytes=0 if in_place else cut.mc * method.x_bytes(k),
        )
        sources = gemm.matmul_sources(op, self.isa, cut.tile, cut.is_gemv, folding, in_place)
        extras = self.bound(c_epilogue.extra_slots(op, folding))
        return CpuPlan(self.bind, job, sources, [op.x.name, self.arrays[op.w.name], op.output.name, *extras])
