"""Rows of a matrix, read from the panels that a GEMM has packed. So a tied embedding is held once."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from kgen.emitters.c.gemm import GemmFamily, dense_form
from kgen.emitters.c.gemm_sources import picked_rows_source
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import LayerKernels, PackerRunner, isa_of, size_terms
from kgen.emitters.c.method import Floats, Integers, method_for
from kgen.emitters.c.packing.weights import WeightsPacking
from kgen.emitters.c.planner_records import RowsSet, RowsVariant
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.op import Op, Slot
from kgen.ir.problem import MatrixShape, Problem
from kgen.spec.dtypes import U8

_WEIGHTS_A_NANOSECOND = 1  # each takes the decoding of a whole vector


class SharedRowsFamily:
    """It packs nothing. Its layers come from `shared_rows`."""

    name = "shared_rows"
    is_dense = True

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return False

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        return []

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        raise AssertionError("the panels are another layer's")

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        return _kernels(op, packed.facts["matmul"], isa_of(packed))


def shared_rows(op: Op, gemm: Op, packed: PackedLayer) -> PackedLayer | None:
    """For a gather from the one matrix of `gemm`. None unless that lies in panels, with its columns in order."""
    if packed.family != GemmFamily.name:
        return None
    matmul = dense_form(gemm).gemms[0].op
    if WeightsPacking.of(gemm, matmul, packed).columns:
        return None
    arrays, shapes = {op.x.name: packed.arrays[matmul.w.name]}, {op.x.name: packed.shapes[gemm.w.name]}
    return PackedLayer(packed.machine, SharedRowsFamily.name, arrays, {"matmul": matmul}, shapes, True)


def shared_rows_sources(op: Op, gemm: Op, machine: str) -> list[Source]:
    """Those that a layer from `shared_rows` would need."""
    if not GemmFamily().supports(gemm, [slot.name for slot in (gemm.w.slot, *gemm.w.grid_slots)], machine):
        return []
    return list(_kernels(op, dense_form(gemm).gemms[0].op, ISAS[machine]).variants[0]().values())


class _PickingKernels(LayerKernels):
    def iteration(self, problem: Problem | MatrixShape) -> list[Any]:
        assert isinstance(problem, Problem)
        return [1, problem.m, problem.n]


@lru_cache(maxsize=64)
def _kernels(op: Op, matmul: Op, isa: Isa) -> LayerKernels:
    method = method_for(matmul, isa)
    assert op.index is not None and not isinstance(method, Integers)
    floats = method if isinstance(method, Floats) else Floats(isa, method.layout)
    rows = RowsSet(1, _WEIGHTS_A_NANOSECOND, floats.super_block, size_terms(floats.panel_terms))
    label = matmul.format.name if matmul.format else matmul.w.dtype.name
    variant = RowsVariant(), lambda: {"run": picked_rows_source(floats, label)}
    return _PickingKernels(None, isa, (op.output.slot, Slot(op.x.name, U8, ()), op.index.slot), [variant], rows=rows)
