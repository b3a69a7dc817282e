"""An op at one shape on one GPU, and what follows from that for every choice."""

from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from kgen.emitters.cuda.packing.dense import padded
from kgen.emitters.cuda.packing.forms import block_scales, has_weight_tiles, weight_layout
from kgen.emitters.cuda.packing.weight_tiles import WeightTileLayout
from kgen.emitters.cuda.schedule.accuracy import may_round_weights, multiplies_fp8
from kgen.emitters.cuda.schedule.format_tiles import MmaOperand, MmaWeightsTiles, WgmmaWeightsTiles
from kgen.emitters.cuda.schedule.fused import Fused, Routing
from kgen.emitters.cuda.schedule.launches import GemmProblem, ceil_div
from kgen.emitters.cuda.schedule.machine import GpuMachine
from kgen.emitters.cuda.schedule.tiles import K_BYTES, MmaTiles, WgmmaTiles
from kgen.emitters.offsets import Folding
from kgen.ir.op import ACC, Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.spec.dtypes import BF16, DTYPES, F16, F32, FLOATS, I8, I32, U8, DType

_DECODES_FIRST_FROM = 33  # rows. Under this, writing all weights out costs more than the whole GEMM
BF16_PLANES = {BF16: 1, F16: 2, F32: 3}  # whose sum a float is


class WeightFacts(NamedTuple):
    """What packing found out."""

    folding: Folding = Folding()
    fit_f16: bool = True  # every row's weights are in the range of float16
    scales_fit: bool = True  # a block-scaled mma reads every scale as the format means it

    def flat(self) -> tuple[Any, ...]:
        return astuple(self.folding), *self[1:]

    @staticmethod
    def stored(flat: Any) -> "WeightFacts":
        return WeightFacts(Folding(*flat[0]), *flat[1:])


@dataclass(frozen=True)
class DenseCall:
    """In a fused contraction, the shape has a row for each slot, and a column for each sum of one expert."""

    op: Op
    shape: MatrixShape
    machine: GpuMachine
    weights: WeightFacts = WeightFacts()  # noqa: RUF009 (frozen)
    fused: Fused | None = None

    @property
    def folding(self) -> Folding:
        return self.weights.folding

    @property
    def routing(self) -> Routing | None:
        return self.fused.routing if self.fused else None

    @property
    def columns(self) -> str:
        return self.fused.columns if self.fused else ""

    @property
    def x_is_changed(self) -> bool:
        """Whether x must pass through the workspace, whatever its type and its alignment."""
        return bool(self.op.x.compute_block or self.routing or self.columns or (self.fused and self.fused.prologue))

    @property
    def x_rows(self) -> int:
        return self.routing.tokens * self.routing.x_slots if self.routing else self.shape.m

    def sorted_rows(self, tile_m: int) -> int:
        """Those that the GEMM is launched for."""
        return self.routing.most_tiles(tile_m) * tile_m if self.routing else self.shape.m

    def usual_tiles(self, tile_m: int) -> int:
        """Along M."""
        return self.routing.usual_tiles(tile_m) if self.routing else ceil_div(self.shape.m, tile_m)

    def usual_rows(self, tile_m: int) -> int:
        """In a tile."""
        return ceil_div(self.shape.m, self.usual_tiles(tile_m)) if self.routing else min(self.shape.m, tile_m)

    @property
    def usual_matrices(self) -> int:
        """Of weights, that a call reads."""
        return self.routing.usual_experts if self.routing else 1

    @cached_property
    def has_weight_tiles(self) -> bool:
        return has_weight_tiles(self.op)

    @cached_property
    def layout(self) -> WeightTileLayout:
        return weight_layout(self.op)

    @cached_property
    def operand(self) -> MmaOperand:
        x, rounds = self.op.x, may_round_weights(self.fused.whole if self.fused else self.op)
        if x.compute_block and not rounds:
            return MmaOperand(BF16, planes=1, scaled=True, rounds_levels=False)
        if x.dtype == F32:
            return MmaOperand(BF16, planes=3, scaled=False, rounds_levels=False)
        return MmaOperand(x.dtype, planes=1, scaled=False, rounds_levels=rounds)

    @property
    def rounds_weights(self) -> bool:
        """Whether it may, and these weights fit x's type."""
        fits = self.weights.fit_f16 or self.op.x.dtype != F16
        return fits and self.operand.rounds_levels and self.shape.k > 0

    @property
    def can_decode_first(self) -> bool:
        return self.rounds_weights and self.shape.m >= _DECODES_FIRST_FROM and not self.routing

    @property
    def can_scale_fragments(self) -> bool:
        """Offsets are safe to round only if the levels can be counted from another zero."""
        layout = self.layout
        return self.rounds_weights and self.machine.has_wgmma and (layout.can_centre or not layout.offsets)

    @cached_property
    def byte_type(self) -> DType | None:
        """In which `wgmma` can take the quantized activations, 32 at a time, with levels of a byte each."""
        compute = self.op.x.compute
        if not (self.operand.scaled and self.machine.has_wgmma and self.shape.k and self.layout.sub_block >= 32):
            return None
        if multiplies_fp8(self.op, self.machine):
            return DTYPES[compute.codes]
        return I8 if compute.fits_bytes and self.layout.fits_bytes else None

    @property
    def can_scale_in_mma(self) -> bool:
        return self.machine.has_scaled_mma and self.weights.scales_fit and block_scales(self.op) is not None

    @cached_property
    def dense_types(self) -> tuple[DType, DType]:
        """Of the operands of a dense kernel. Weight tiles are decoded to x's type first."""
        x, w = self.op.x, self.op.w
        if self.has_weight_tiles:
            return x.dtype, x.dtype
        if x.dtype not in FLOATS or (x.dtype == w.dtype != F32 and not x.compute_block):
            return x.dtype, w.dtype
        return BF16, F16 if w.dtype == F16 else BF16

    @property
    def planes(self) -> tuple[int, int]:
        """Of each of those."""
        x, w = self.op.x, self.op.w
        if self.has_weight_tiles or self.dense_types[0] != BF16:
            return 1, 1
        return BF16_PLANES[F32 if x.compute_block else x.dtype], BF16_PLANES[F32] if w.dtype == F32 else 1

    @property
    def row_bytes(self) -> int:
        """Of both operands of a dense kernel."""
        return padded(self.shape.k * self.dense_types[0].size)

    def k_tiles(self, tiles: MmaTiles | WgmmaTiles) -> int:
        """The stages that a whole sum takes."""
        return ceil_div(self.row_bytes, K_BYTES) * len(tiles.products)

    @property
    def sum_pitch(self) -> int:
        """Of sums that wait in the workspace for their epilogue."""
        return padded(self.shape.n)

    @cached_property
    def library_finishes(self) -> bool:
        """Whether cuBLASLt can write the output itself."""
        op = self.op
        plain = op.fusion == ACC and op.output.grid is None and self.shape.n == self.sum_pitch
        if not plain or op.x.dtype.is_integer or self.fused:
            return False
        if op.w.format:
            return op.output.dtype == op.x.dtype
        axes = tuple(scale and scale.layout for scale in (op.x.scale, op.w.scale))
        by_vector = axes == (("M",), ("N",)) and self.machine.capability == 90
        return op.output.dtype in (F16, BF16, F32) and (by_vector or not any(axes))

    @cached_property
    def gemm(self) -> GemmProblem | None:
        """What to ask of cuBLASLt; None if it has nothing for these types."""
        if not self.op.is_gemm or not self.shape.k or self.routing or self.op.w.blocks:
            return None
        op, (x_type, w_type) = self.op, self.dense_types
        if x_type.is_integer:
            if w_type != I8:
                return None
            x_type = I8
        elif self.has_weight_tiles:
            if not self.can_decode_first:
                return None
        elif self.planes != (1, 1) or (x_type != w_type if x_type in FLOATS else not self.machine.has_fp8):
            return None
        out_type = op.output.dtype if self.library_finishes else I32 if x_type.is_integer else F32
        by_vector = self.library_finishes and bool(op.x.scale and op.x.scale.layout)
        k = self.row_bytes // x_type.size
        return GemmProblem(self.shape.m, self.sum_pitch, k, x_type, w_type, out_type, by_vector)

    def dense_tiles(self, choice: Choice) -> MmaTiles | WgmmaTiles:
        tile_m, tile_n, w = choice["tile_m"], choice["tile_n"], self.op.w
        shape = (*self.dense_types, tile_m, tile_n, choice["stages"])
        more: dict[str, Any] = {"planes": self.planes, "scale_block": w.grid.block if w.grid and w.blocks else None}
        if choice.kernel == "wgmma":
            is_constant = not (self.has_weight_tiles or self.routing)
            return WgmmaTiles(*shape, 4 if tile_m <= 64 else 8, 1, choice["cluster"], is_constant, **more)
        warps_m = 1 if tile_m <= 32 else 2
        warps_n = 2 if tile_n <= 64 and tile_m > 32 else min(4, tile_n // 16)
        return MmaTiles(*shape, warps_m, warps_n, **more)

    def mma_weights_tiles(self, choice: Choice) -> MmaWeightsTiles:
        shape = (choice["tile_m"], choice["tile_n"], choice["warp_tiles"], choice["stages"], choice["warps_k"])
        scales = block_scales(self.op) if choice.kernel == "scaled_mma" else None
        operand = MmaOperand(U8, 1, False, False, scales.type) if scales else self.operand
        return MmaWeightsTiles(self.layout, operand, *shape, scales)

    def wgmma_weights_tiles(self, choice: Choice) -> WgmmaWeightsTiles:
        operand = replace(self.operand, dtype=self.byte_type) if self.byte_type else self.operand
        settings = (choice[name] for name in ("tile_m", "tile_n", "warp_tiles", "stages", "weight_stages", "cluster"))
        return WgmmaWeightsTiles(self.layout, operand, *settings)
