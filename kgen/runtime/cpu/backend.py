"""An op's constants, packed for one instruction set, and the jobs that run on them."""

from collections.abc import Sequence

import numpy as np

from kgen.emitters.c import kernels, programs, stored
from kgen.errors import TargetError, TensorError
from kgen.packing.cpu import aligned_bytes, pack_bytes
from kgen.packing.offsets import Folding, fold_offsets
from kgen.runtime.backend import Backend, Constants, Plan
from kgen.runtime.cpu import native
from kgen.runtime.cpu.base import COLUMNS, CpuBackend
from kgen.runtime.cpu.plan import CpuPlan
from kgen.runtime.cpu.products import Products
from kgen.runtime.cpu.walks import Walks
from kgen.runtime.host_columns import GatheringPlan
from kgen.schedule.choice import Choice, Shape
from kgen.schedule.cpu import blocking
from kgen.schedule.cpu.isa import ISAS, Isa
from kgen.schedule.cpu.job import Job, aligned
from kgen.schedule.cpu.method import Blocks, Floats, Integers, method_for
from kgen.spec.format_columns import Columns
from kgen.spec.op import Op
from kgen.toolchain import cc


def open_backend(op: Op, constants: Constants, isa: str | None) -> Backend:
    """With no `isa`, for the best that this processor has."""
    if isa and (missing := cc.missing_features(isa)):
        raise TargetError(f'this processor cannot run c:{isa}: it lacks {", ".join(missing)}. Use target="c"')
    return backend_for(op, constants, ISAS[isa or cc.host_isa()], native.bind)


def backend_for(op: Op, constants: Constants, isa: Isa, bind: native.Binder) -> Backend:
    return backend_kind(op)(op, constants, isa, bind)


def backend_kind(op: Op) -> type[CpuBackend]:
    kinds = {"matmul": _Matmul, "dequantize": _Dequantize, "contraction": Products, "convolution": Products}
    return kinds.get(op.kind, Walks)


class _Matrix(CpuBackend):
    """An op whose weights are one matrix [N, K]."""

    def plan(self, op: Op, shape: Shape, choice: Choice) -> Plan:
        if COLUMNS[0] not in self.arrays:
            return self.job_plan(op, shape, choice)
        columns = Columns(*(self.arrays[name] for name in COLUMNS))
        return GatheringPlan(lambda whole: self.job_plan(op, whole, choice), op, shape, columns)

    def job_plan(self, op: Op, shape: Shape, choice: Choice) -> CpuPlan:
        """For the K that was packed."""
        raise NotImplementedError


class _Dequantize(_Matrix):
    """Its output runs along K, as stored weights do, so they are kept as they came."""

    def pack(self, op: Op, constants: Constants) -> None:
        self.arrays |= {key: part.copy() for key, part in constants.blocks.items()}

    def job_plan(self, op: Op, shape: Shape, choice: Choice) -> CpuPlan:
        assert op.format is not None
        job = Job(*shape, choice["threads"], items=shape.n, task_items=blocking.items_a_task(shape.k))
        sources = {"each": stored.dequantize_source(op.format, op.output.dtype, self.isa)}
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
                programs.OFFSET: offsets.offset,
                programs.COLUMN_SUMS: offsets.column_sums,
                programs.W_ZERO_POINT: offsets.w_zero_point,
            }
            self.arrays |= {s.name: folded[s] for s in programs.extra_slots(op, self.folding) if s in folded}
        elif op.format:
            self.arrays[op.w.name] = self._pack_format(op, method, constants)
            return
        flip = isinstance(method, Integers) and bool(method.w_shift)
        w = constants.arrays[op.w.name]
        self.arrays[op.w.name] = pack_bytes(w, self.isa.lanes, method.padded(constants.k), flip)

    def _pack_format(self, op: Op, method: Blocks | Floats, constants: Constants) -> np.ndarray:
        assert op.format is not None and constants.n is not None
        n, k, layout = constants.n, constants.k, method.layout
        strips = -(-n // layout.lanes)
        packed, has_nan = aligned_bytes(strips * layout.strip_bytes(k)), np.zeros(1, np.uint8)
        job = Job(
            m=1,
            n=n,
            k=k,
            threads=blocking.threads_for(n * k / 16, self.processor.threads),
            scratch_bytes=aligned(stored.pack_scratch_bytes(layout, k)),
            items=strips,
            task_items=blocking.items_a_task(layout.lanes * k),
            padded_k=layout.padded(k),
            strip_bytes=layout.strip_bytes(k),
        )
        parts = [np.ascontiguousarray(constants.blocks[part.key]) for part in op.format.parts]
        sources = {"each": stored.pack_source(op.format, layout, self.isa)}
        CpuPlan(self.bind, job, sources, [None, "w", "y", *parts]).run({"w": packed, "y": has_nan}, None)
        if has_nan[0]:
            raise TensorError(f"{op.w.name}: these {op.format.name} weights have a code that is NaN")
        return packed

    def candidates(self, op: Op, shape: Shape) -> Sequence[Choice]:
        return blocking.matmul_candidates(op, self.method, shape, self.processor)

    def job_plan(self, op: Op, shape: Shape, choice: Choice) -> CpuPlan:
        method, folding, k = method_for(op, self.isa, choice.kernel == "direct"), self.folding, shape.k
        cut = blocking.blocking(method, shape, choice)
        in_place = isinstance(method, Integers) and method.reads_in_place(k, bool(folding and folding.row_sums))
        job = Job(
            *shape,
            threads=choice["threads"],
            scratch_bytes=aligned(cut.panel_bytes + cut.sums_bytes),
            load_threads=blocking.threads_for(shape.m * k / self.isa.lanes, choice["threads"]),
            lanes=self.isa.lanes,
            tile_rows=cut.tile.rows,
            tile_strips=cut.tile.strips,
            band_rows=cut.band_rows,
            block_rows=cut.block_rows,
            padded_k=method.padded(k),
            depth=cut.depth,
            strip_bytes=method.strip_bytes(k),
            panel_bytes=cut.panel_bytes,
            x_bytes=k if in_place else method.x_bytes(k),
            loaded_bytes=0 if in_place else cut.band_rows * method.x_bytes(k),
        )
        sources = kernels.matmul_sources(op, self.isa, cut.tile, cut.is_direct, folding, in_place)
        extras = self.bound(programs.extra_slots(op, folding))
        return CpuPlan(self.bind, job, sources, [op.x.name, self.arrays[op.w.name], op.output.name, *extras])
