"""An op at one shape on one GPU, and what follows from that for every choice."""

from dataclasses import dataclass, replace
from functools import cached_property

from kgen.emitters.cuda.packing.dense import padded
from kgen.emitters.cuda.packing.weight_tiles import WeightTileLayout, weight_tile_layout
from kgen.emitters.cuda.schedule.accuracy import may_round_weights
from kgen.emitters.cuda.schedule.format_tiles import MmaOperand, MmaWeightsTiles, WgmmaWeightsTiles
from kgen.emitters.cuda.schedule.launches import GemmProblem
from kgen.emitters.cuda.schedule.machine import GpuMachine
from kgen.emitters.cuda.schedule.tiles import MmaTiles, WgmmaTiles
from kgen.emitters.offsets import Folding
from kgen.formats.normal import normal_form
from kgen.ir.op import ACC, Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.spec.dtypes import BF16, F16, F32, I8, I32, DType

_DECODES_FIRST_FROM = 33  # rows. Under this, writing all weights out costs more than the whole GEMM


def weight_layout(op: Op) -> WeightTileLayout:
    assert op.w.format
    return weight_tile_layout(normal_form(op.w.format), op.x.compute_block)


@dataclass(frozen=True)
class DenseCall:
    op: Op
    shape: MatrixShape
    machine: GpuMachine
    folding: Folding = Folding()  # noqa: RUF009 (frozen)
    weights_fit_f16: bool = True

    @cached_property
    def layout(self) -> WeightTileLayout:
        return weight_layout(self.op)

    @cached_property
    def operand(self) -> MmaOperand:
        x = self.op.x
        if x.compute_block:
            return MmaOperand(BF16, planes=1, scaled=True, rounds_levels=False)
        if x.dtype == F32:
            return MmaOperand(BF16, planes=3, scaled=False, rounds_levels=False)
        return MmaOperand(x.dtype, planes=1, scaled=False, rounds_levels=may_round_weights(self.op))

    @property
    def rounds_weights(self) -> bool:
        """Whether it may, and these weights fit x's type."""
        fits = self.weights_fit_f16 or self.op.x.dtype != F16
        return fits and may_round_weights(self.op) and self.shape.k > 0

    @property
    def can_decode_first(self) -> bool:
        return self.rounds_weights and self.shape.m >= _DECODES_FIRST_FROM

    @property
    def can_scale_fragments(self) -> bool:
        """Offsets are safe to round only if the levels can be counted from another zero."""
        layout = self.layout
        return self.rounds_weights and self.machine.has_wgmma and (layout.can_centre or not layout.offsets)

    @property
    def can_multiply_bytes(self) -> bool:
        """Whether `wgmma` can take int8 activations and levels, 32 of each at a time."""
        is_whole = self.operand.scaled and self.layout.fits_bytes and self.layout.sub_block >= 32
        return is_whole and self.machine.has_wgmma and self.shape.k > 0

    @property
    def dense_types(self) -> tuple[DType, DType]:
        """Of the operands of a dense kernel. Weights in a format are decoded to x's type first."""
        return self.op.x.dtype, self.op.x.dtype if self.op.w.format else self.op.w.dtype

    @property
    def row_bytes(self) -> int:
        """Of both operands of a dense kernel."""
        return padded(self.shape.k * self.op.x.dtype.size)

    @property
    def sum_pitch(self) -> int:
        """Of sums that wait in the workspace for their epilogue."""
        return padded(self.shape.n)

    @cached_property
    def library_finishes(self) -> bool:
        """Whether cuBLASLt can write the output itself."""
        op = self.op
        plain = op.fusion == ACC and op.output.grid is None and self.shape.n == self.sum_pitch
        if not plain or op.x.dtype.is_integer:
            return False
        if op.w.format:
            return op.output.dtype == op.x.dtype
        axes = tuple(scale and scale.layout for scale in (op.x.scale, op.w.scale))
        by_vector = axes == (("M",), ("N",)) and self.machine.capability == 90
        return op.output.dtype in (F16, BF16, F32) and (by_vector or not any(axes))

    @cached_property
    def gemm(self) -> GemmProblem | None:
        """What to ask of cuBLASLt; None if it has nothing for these types."""
        if not self.op.is_gemm or not self.shape.k:
            return None
        op, (x_type, w_type) = self.op, self.dense_types
        if x_type.is_integer:
            if w_type != I8:
                return None
            x_type = I8
        elif op.w.format and not self.can_decode_first:
            return None
        out_type = op.output.dtype if self.library_finishes else I32 if x_type.is_integer else F32
        by_vector = self.library_finishes and bool(op.x.scale and op.x.scale.layout)
        k = self.row_bytes // x_type.size
        return GemmProblem(self.shape.m, self.sum_pitch, k, x_type, w_type, out_type, by_vector)

    def dense_tiles(self, choice: Choice) -> MmaTiles | WgmmaTiles:
        tile_m, tile_n, stages = choice["tile_m"], choice["tile_n"], choice["stages"]
        if choice.kernel == "wgmma":
            warps = 4 if tile_m <= 64 else 8
            return WgmmaTiles(
                *self.dense_types, tile_m, tile_n, stages, warps, 1, choice["cluster"], not self.op.w.format
            )
        warps_m = 1 if tile_m <= 32 else 2
        warps_n = 2 if tile_n <= 64 and tile_m > 32 else min(4, tile_n // 16)
        return MmaTiles(*self.dense_types, tile_m, tile_n, stages, warps_m, warps_n)

    def mma_weights_tiles(self, choice: Choice) -> MmaWeightsTiles:
        settings = (choice[name] for name in ("tile_m", "tile_n", "warp_tiles", "stages", "warps_k"))
        return MmaWeightsTiles(self.layout, self.operand, *settings)

    def wgmma_weights_tiles(self, choice: Choice) -> WgmmaWeightsTiles:
        operand = replace(self.operand, dtype=I8) if self.operand.scaled else self.operand
        settings = (choice[name] for name in ("tile_m", "tile_n", "warp_tiles", "stages", "weight_stages", "cluster"))
        return WgmmaWeightsTiles(self.layout, operand, *settings)
