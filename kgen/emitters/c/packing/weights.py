"""Packs the constant weights of a dense GEMM into panels. Each expert starts a new panel."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from kgen.emitters.aligned import aligned_bytes
from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT, extra_slots
from kgen.emitters.c.gemm_sources import HAS_NAN, PANELS, packer_kernels
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.layer_kernels import SOURCES, PackerRunner, part_arrays, sorted_columns
from kgen.emitters.c.method import Integers, method_for
from kgen.emitters.c.packing.formats import size_for
from kgen.emitters.matrices import expert_constants, stacked_constants
from kgen.emitters.offsets import Folding, fold_offsets
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.errors import TensorError
from kgen.ir.blocks import differ_in_order
from kgen.ir.op import Op
from kgen.ir.problem import MatrixShape
from kgen.spec.format_columns import PADDING


class WeightsPacking(NamedTuple):
    """What packing decided for one of a GEMM's weights."""

    folding: Folding | None  # None unless the operands are integers
    columns: tuple[int, bool] | None = None  # as `sorted_columns` gives it
    has_orders: bool = False  # each expert's columns were sorted in a way of their own

    @staticmethod
    def of(op: Op, matmul: Op, packed: PackedLayer) -> "WeightsPacking":
        folded, is_in_order = (packed.facts.get(own_name(op, matmul, name)) for name in ("folding", "is_in_order"))
        folding = Folding(*folded) if folded else None
        if not op.is_fused:
            return WeightsPacking(folding, sorted_columns(packed))
        sources = packed.arrays.get(own_name(op, matmul, SOURCES.name))
        if sources is None:
            return WeightsPacking(folding)
        return WeightsPacking(folding, (sources.shape[-1], bool(is_in_order)), sources.ndim > 1)


def own_name(op: Op, matmul: Op, name: str) -> str:
    """Of an array or a fact that each of an op's weights has."""
    return f"{name} of {matmul.w.name}" if op.is_fused else name


def pack_matrix(op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
    """For a matmul whose weights are in whole blocks."""
    arrays, facts = _folded(op, constants, isa)
    return {op.w.name: _panels(op, [constants], isa, run), **arrays}, facts


def pack_fused(op: Op, matmul: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
    """For one of the matmuls of an op's `fused_form`."""
    stacked, w = stacked_constants(matmul, constants), matmul.w
    arrays, facts = _folded(matmul, stacked, isa)
    has_orders = differ_in_order(stacked.blocks)
    is_one_matrix = not has_orders and (not op.index or constants.shapes[w.name][-2] % isa.lanes == 0)
    whole = [
        each.in_whole_blocks(matmul) for each in ([stacked] if is_one_matrix else expert_constants(matmul, stacked))
    ]
    matrices = [matrix for matrix, _ in whole]
    if whole and whole[0][1]:
        # An expert whose groups take fewer blocks than another's is filled up with zeros.
        k, orders = max(matrix.k for matrix in matrices), [columns[SOURCES.name] for _, columns in whole]
        sources = np.stack([np.pad(order, (0, k - len(order)), constant_values=PADDING) for order in orders])
        arrays[SOURCES.name] = sources if has_orders else sources[0]
        facts["is_in_order"] = bool((sources[:, : stacked.k] == np.arange(stacked.k)).all())
        matrices = [_filled_up(matmul, matrix, k) for matrix in matrices]
    arrays, facts = ({own_name(op, matmul, name): value for name, value in own.items()} for own in (arrays, facts))
    return {w.name: _panels(matmul, matrices, isa, run), **arrays}, facts


def _filled_up(op: Op, matrix: Constants, k: int) -> Constants:
    assert op.format is not None and matrix.n is not None
    if matrix.k == k:
        return matrix
    blocks = op.format.zero_blocks(matrix.n, k)
    for key, rows in matrix.blocks.items():
        blocks[key][:, : rows.shape[1]] = rows
    return Constants(matrix.n, k, matrix.arrays, blocks)


def _folded(op: Op, constants: Constants, isa: Isa) -> Packing:
    if not isinstance(method := method_for(op, isa), Integers):
        return {}, {}
    offsets = fold_offsets(op, constants.arrays, method.x_shift, method.w_shift)
    folded = {OFFSET: offsets.offset, COLUMN_SUMS: offsets.column_sums, W_ZERO_POINT: offsets.w_zero_point}
    arrays = {slot.name: folded[slot] for slot in extra_slots(op, offsets.left) if slot in folded}
    return arrays, {"folding": astuple(offsets.left)}


def _panels(op: Op, matrices: list[Constants], isa: Isa, run: PackerRunner) -> np.ndarray:
    """The matrices have one shape."""
    n, k = (matrices[0].n or 0, matrices[0].k) if matrices else (0, 0)
    method, has_nan = method_for(op, isa), np.zeros(1, np.uint8)
    size = -(-n // isa.lanes) * size_for(method.panel_terms, method.super_block, k)
    panels = aligned_bytes(len(matrices) * size)
    for at, matrix in enumerate(matrices):
        given: Mapping[str, np.ndarray] = part_arrays(op, matrix.blocks) or {op.w.name: matrix.arrays[op.w.name]}
        arrays = {name: np.ascontiguousarray(array).view(np.uint8) for name, array in given.items()}
        arrays |= {PANELS.name: panels[at * size : at * size + size], HAS_NAN.name: has_nan}
        run(packer_kernels(op, isa), MatrixShape(1, n, k), arrays)
    if op.format and has_nan[0]:
        raise TensorError(f"{op.w.name}: these {op.format.name} weights have a code that is NaN")
    return panels
