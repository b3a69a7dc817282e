"""How the kernels for weights in a format divide their work, and lay out their shared memory."""

import math
from dataclasses import dataclass

from kgen.emitters.cuda.packing.forms import BlockScales
from kgen.emitters.cuda.packing.weight_tiles import DEPTH, ROWS, WeightTileLayout
from kgen.emitters.cuda.schedule.tiles import K_BYTES, SWIZZLE_ALIGNMENT, WARP, most_registers
from kgen.ir.compute import ROW, Compute
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.reductions import PARTIAL_SUMS
from kgen.spec.dtypes import E4M3, F32, DType

# tile_m, tile_n, warp_tiles and warps_k
MMA_WEIGHTS_SHAPES = (
    *((8, 16, 1, 4), (8, 32, 1, 2), (8, 32, 2, 4), (8, 32, 2, 8), (8, 64, 2, 4)),
    *((16, 64, 1, 2), (16, 64, 2, 4), (16, 128, 2, 1), (16, 128, 2, 2), (16, 256, 2, 1)),
    *((32, 64, 1, 2), (32, 128, 1, 1), (64, 128, 1, 1)),
)
SCALED_MMA_SHAPES = (*MMA_WEIGHTS_SHAPES, (32, 128, 2, 1), (64, 128, 2, 1), (64, 256, 2, 1))
MMA_WEIGHTS_SPLITS = (1, 2, 3, 4, 8)
# tile_m, tile_n, warp_tiles and cluster
WGMMA_WEIGHTS_SHAPES = (
    *((8, 128, 1, 1), (16, 64, 1, 1), (16, 128, 1, 1), (32, 64, 1, 1), (32, 128, 1, 1)),
    *((64, 64, 1, 1), (64, 128, 1, 1), (64, 256, 2, 1), (96, 128, 1, 1)),
    *((128, 128, 1, 1), (128, 256, 2, 1), (192, 192, 1, 1), (256, 128, 1, 2)),
)
STREAM_K_SPLITS = (1, 2, 3, 4, 8, 16)


@dataclass(frozen=True)
class MmaOperand:
    """Activations as the weight tile kernel multiplies them."""

    dtype: DType  # f16, bf16, i8 or FP8; u8 for pairs of E2M1
    planes: int  # f32 is the exact sum of three bf16
    scaled: bool  # codes, with a float32 scale for each sub-block
    rounds_levels: bool  # a level that `dtype` cannot hold may be rounded to it
    block_scales: str = ""  # the type of the scales, if the tensor cores apply them

    def row_bytes(self, depth: int) -> int:
        """Of one plane. The E2M1 codes that meet a weight tile are followed by 16 bytes for their scales."""
        return depth // DEPTH * (DEPTH // 2 + 16) if self.block_scales else depth * self.dtype.size


@dataclass(frozen=True)
class FormatTiles:
    """Weights in a format, decoded in registers."""

    layout: WeightTileLayout
    operand: MmaOperand
    tile_m: int
    tile_n: int
    warp_tiles: int  # weight tiles, along N, that a warp multiplies at once
    stages: int

    @property
    def row_tiles(self) -> int:
        return self.tile_n // ROWS


@dataclass(frozen=True)
class MmaWeightsTiles(FormatTiles):
    """For `mma.sync`."""

    warps_k: int
    block_scales: BlockScales | None = None

    sum_pitch = ROWS + 4  # floats

    @property
    def x_pitch(self) -> int:
        """The 16 bytes after the codes spread the 8 rows of an ldmatrix over all banks."""
        return self.operand.row_bytes(DEPTH) + (0 if self.block_scales else 16)

    @property
    def warps_n(self) -> int:
        return self.row_tiles // self.warp_tiles

    @property
    def threads(self) -> int:
        return self.warps_n * self.warps_k * WARP

    @property
    def registers(self) -> int:
        """About as many as a thread takes: two weight tiles, and its sums with what feeds them."""
        octets = self.tile_m // 8
        if self.block_scales:
            return 16 + self.warp_tiles * (2 * self.layout.code_words + 4 * octets)
        weight_tiles = self.warp_tiles * (2 * self.layout.code_words + 8 + 8 * octets)
        return 16 + weight_tiles + 4 * octets * (self.operand.planes + bool(self.layout.offsets))

    @property
    def most_registers(self) -> int:
        return most_registers(self.threads)

    @property
    def fits_registers(self) -> bool:
        return self.registers <= min(208, self.most_registers - 16)

    @property
    def plane_bytes(self) -> int:
        return self.tile_m * self.x_pitch

    @property
    def window_bytes(self) -> int:
        """The activations that meet one weight tile."""
        scales = self.layout.sub_blocks * self.tile_m * 4 if self.operand.scaled else 0
        return self.operand.planes * self.plane_bytes + scales

    @property
    def windows_bytes(self) -> int:
        return self.stages * self.warps_k * self.window_bytes

    @property
    def overlays(self) -> bool:
        """Whether the sums are gathered where the windows were, for want of space."""
        return self.tile_m * self.tile_n > 64 * 128

    @property
    def sums_offset(self) -> int:
        return 0 if self.overlays else self.windows_bytes

    def slots_bytes(self, cluster: int) -> int:
        slots = -(-self.row_tiles // cluster) * cluster * self.warps_k
        return slots * self.tile_m * self.sum_pitch * 4

    def shared_bytes(self, cluster: int) -> int:
        return max(self.windows_bytes, self.sums_offset + self.slots_bytes(cluster))


@dataclass(frozen=True)
class WgmmaWeightsTiles(FormatTiles):
    """For `wgmma`. Shared memory holds x's ring, the weights' ring, x's scales, a slice for each warp, and barriers."""

    weight_stages: int
    cluster: int  # blocks, along N, that each load a part of one tile of x for all

    @property
    def level_type(self) -> DType:
        return E4M3 if self.operand.dtype.is_fp8 else self.operand.dtype

    @property
    def warps(self) -> int:
        """Those that multiply."""
        return self.row_tiles // self.warp_tiles

    @property
    def resident(self) -> int:
        """With few rows, a multiprocessor keeps half its space for the next kernel, whose weights can then arrive."""
        return 2 if self.tile_m <= 32 else 1

    @property
    def weight_tile_boxes(self) -> int:
        """A box is K_BYTES of each row of x."""
        return DEPTH * self.operand.dtype.size // K_BYTES

    @property
    def stage_boxes(self) -> int:
        return min(self.weight_tile_boxes, 4 if self.tile_m <= 32 else 2 if self.tile_m <= 64 else 1)

    @property
    def sums(self) -> int:
        return self.warp_tiles * self.tile_m // 2

    @property
    def read_boxes(self) -> int:
        """The boxes whose codes a thread holds at once: all of a weight tile, where it has registers to spare."""
        needed = self.sums + self.warp_tiles * self.layout.code_words
        is_crowded = needed > (144 if self.resident == 1 else 16) and not self.operand.scaled
        return 1 if is_crowded else self.weight_tile_boxes

    @property
    def registers(self) -> int:
        """About as many as a thread that multiplies takes."""
        codes = self.layout.code_words * self.read_boxes // self.weight_tile_boxes
        return 40 + self.sums * (5 if self.operand.scaled else 2) // 2 + self.warp_tiles * (codes + 6)

    @property
    def shares_registers(self) -> bool:
        """Whether the loading warps must give theirs up."""
        return self.resident == 1 and self.warps > 4 and self.registers + 24 > most_registers((self.warps + 2) * WARP)

    @property
    def loader_registers(self) -> int:
        return 40 if self.warps == 8 else 32

    @property
    def most_registers(self) -> int:
        most = most_registers(self.threads * self.resident)
        if not self.shares_registers:
            return most
        return (most * (self.warps + 4) - 4 * self.loader_registers) // self.warps // 8 * 8

    @property
    def fits_registers(self) -> bool:
        return self.registers <= self.most_registers

    @property
    def threads(self) -> int:
        return (self.warps + (4 if self.shares_registers else 2)) * WARP

    @property
    def scale_terms(self) -> int:
        return 1 + bool(self.layout.offsets)

    @property
    def scales_bytes(self) -> int:
        """Of one stage of x."""
        sub_blocks = self.stage_boxes * K_BYTES // self.layout.sub_block
        return sub_blocks * self.scale_terms * self.tile_m * 4 if self.operand.scaled else 0

    @property
    def slice_rows(self) -> int:
        """A warp turns its sums into runs through shared memory, this many rows at a time."""
        return math.gcd(self.tile_m, 32 // self.warp_tiles // self.resident)

    @property
    def slice_pitch(self) -> int:
        return self.warp_tiles * ROWS + 4  # floats

    @property
    def slice_bytes(self) -> int:
        return self.slice_rows * self.slice_pitch * 4

    @property
    def weights_offset(self) -> int:
        return self.stages * self.stage_boxes * self.tile_m * K_BYTES

    @property
    def scales_offset(self) -> int:
        return self.weights_offset + self.weight_stages * self.row_tiles * self.layout.size

    @property
    def slices_offset(self) -> int:
        return self.scales_offset + self.stages * self.scales_bytes

    @property
    def barriers_offset(self) -> int:
        return self.slices_offset + self.warps * self.slice_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + 2 * 8 * (self.stages + self.weight_stages) + SWIZZLE_ALIGNMENT


@dataclass(frozen=True)
class DecodeTiles:
    layout: WeightTileLayout
    dtype: DType
    exact: bool  # each weight is rounded once, as `dequantize` promises
    picks: bool = False  # whether it writes only the rows whose numbers it is given

    warps = 4
    threads = warps * WARP
    columns = 64  # that a warp turns from fragments into rows at a time


@dataclass(frozen=True)
class PickedRowTiles:
    dtype: DType  # of weights in no format

    output = F32
    threads = 128


@dataclass(frozen=True)
class StagedX:
    """A copy of the activations in the workspace, as one kind of kernel reads them."""

    operand: MmaOperand
    sub_block: int = 0  # of codes that are scaled
    terms: int = 1  # floats for each of those: its scale, and perhaps the sum of its codes


@dataclass(frozen=True)
class SplitTiles:
    """Float activations made ready for GEMMs."""

    x_type: DType
    group: int
    padded_group: int
    block: int  # of quantized activations, or 0
    compute: Compute
    copies: tuple[StagedX, ...]
    prologue: Op | None
    sorts_columns: bool
    is_routed: bool

    threads = PARTIAL_SUMS  # so that a thread has one of a reduction's

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.prologue.input_slots if self.prologue else (Slot("source", self.x_type, ("M", "K")),)

    @property
    def needs_row_peak(self) -> bool:
        return self.block == ROW or self.compute.row_scale

    @property
    def reads_row_twice(self) -> bool:
        return self.needs_row_peak or bool(self.prologue and epilogue(self.prologue).stages)
