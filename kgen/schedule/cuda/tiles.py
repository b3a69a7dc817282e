"""How each skeleton divides its work. Templates and launches read their sizes from these records alone."""

from dataclasses import dataclass

from kgen.packing.slabs import DEPTH, ROWS, SlabLayout
from kgen.spec.dtypes import DType

WARP = 32
RUN = 8  # consecutive outputs that one thread of a matmul finishes
K_BYTES = 128  # of each row in one stage of a dense kernel, which is one line of the 128-byte swizzle
SWIZZLE_ALIGNMENT = 1024

# tile_m and tile_n
MMA_SHAPES = ((16, 32), (16, 64), (32, 64), (32, 128), (64, 64), (64, 128), (128, 128), (128, 256))
WGMMA_SHAPES = (
    (16, 64),
    (16, 128),
    (64, 32),
    (64, 64),
    (64, 128),
    (128, 64),
    (128, 128),
    (128, 192),
    (128, 256),
    (256, 128),
)
# tile_m, tile_n, warp_tiles and warps_k
SLAB_SHAPES = (
    *((8, 16, 1, 4), (8, 32, 1, 2), (8, 32, 2, 4), (8, 32, 2, 8), (8, 64, 2, 4)),
    *((16, 64, 1, 2), (16, 64, 2, 4), (16, 128, 2, 1), (16, 128, 2, 2), (16, 256, 2, 1)),
    *((32, 64, 1, 2), (32, 128, 1, 1), (64, 128, 1, 1)),
)
WGMMA_SLAB_SHAPES = (
    *((16, 64, 1, 1), (16, 128, 1, 1), (32, 64, 1, 1), (32, 128, 1, 1)),
    *((64, 64, 1, 1), (64, 128, 1, 1), (64, 256, 2, 1), (128, 128, 1, 1), (128, 256, 2, 1)),
)
SLAB_SPLITS = (1, 2, 3, 4, 8)


def _most_registers(threads: int) -> int:
    """With which a block can still be launched. Each of four schedulers has 16384, for its share of the warps."""
    return min(255, 16384 // WARP // -(-threads // (4 * WARP)) // 8 * 8)


@dataclass(frozen=True)
class DenseTiles:
    """Plain operands, through `mma.sync` or `wgmma`."""

    x_type: DType
    w_type: DType
    tile_m: int
    tile_n: int
    stages: int
    warps_m: int
    warps_n: int

    @property
    def warp_m(self) -> int:
        return max(16, self.tile_m // self.warps_m)

    @property
    def warp_n(self) -> int:
        return self.tile_n // self.warps_n

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * K_BYTES

    @property
    def slice_columns(self) -> int:
        """A warp turns its sums into runs through shared memory, 16 rows by this many columns at a time."""
        return min(64, self.warp_n)

    @property
    def slice_bytes(self) -> int:
        return 16 * self.slice_columns * 4


@dataclass(frozen=True)
class MmaTiles(DenseTiles):
    @property
    def fits_registers(self) -> bool:
        """FP8 needs partial sums besides."""
        return self.warp_m * self.warp_n // WARP <= (64 if self.x_type.is_fp8 else 128)

    @property
    def most_registers(self) -> int:
        return _most_registers(self.threads)

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.warps * self.slice_bytes)


@dataclass(frozen=True)
class WgmmaTiles(DenseTiles):
    cluster: int  # blocks, along M, that each load a part of one weight tile for all
    constant_weights: bool  # no earlier kernel writes them, so loading may start before that kernel ends

    @property
    def shares_registers(self) -> bool:
        """Two multiplying warpgroups need the loading one to give up its registers."""
        return self.warps > 4

    @property
    def threads(self) -> int:
        return (self.warps + (4 if self.shares_registers else 1)) * WARP

    @property
    def fits_registers(self) -> bool:
        """FP8 needs a second set of sums for one band."""
        return (self.warp_m // 16 + self.x_type.is_fp8) * self.warp_n // 2 <= 192

    def register_cap(self, blocks: int) -> int:
        """With which so many blocks fit on a multiprocessor."""
        return _most_registers(self.threads * blocks)

    @property
    def slices_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def barriers_offset(self) -> int:
        return self.slices_offset + self.warps * self.slice_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + 2 * 8 * self.stages + SWIZZLE_ALIGNMENT


@dataclass(frozen=True)
class MmaOperand:
    """Activations as the slab kernel multiplies them."""

    dtype: DType  # f16 or bf16
    planes: int  # f32 is the exact sum of three bf16
    scaled: bool  # int8 codes held in bf16, with a scale for each piece
    rounds_levels: bool  # a level that `dtype` cannot hold may be rounded to it


@dataclass(frozen=True)
class SlabTiles:
    """Weights in a format, decoded in registers."""

    layout: SlabLayout
    operand: MmaOperand
    tile_m: int
    tile_n: int
    warp_tiles: int  # slabs, along N, that a warp multiplies at once
    warps_k: int
    stages: int

    x_pitch = DEPTH * 2 + 16  # the padding spreads the 8 rows of an ldmatrix over all banks
    sum_pitch = ROWS + 4  # floats

    @property
    def row_tiles(self) -> int:
        return self.tile_n // ROWS

    @property
    def warps_n(self) -> int:
        return self.row_tiles // self.warp_tiles

    @property
    def threads(self) -> int:
        return self.warps_n * self.warps_k * WARP

    @property
    def registers(self) -> int:
        """About as many as a thread takes: two slabs, and its sums with what feeds them."""
        octets = self.tile_m // 8
        slabs = self.warp_tiles * (2 * self.layout.code_words + 8 + 8 * octets)
        return 16 + slabs + 4 * octets * (self.operand.planes + bool(self.layout.offsets))

    @property
    def most_registers(self) -> int:
        return _most_registers(self.threads)

    @property
    def fits_registers(self) -> bool:
        return self.registers <= min(208, self.most_registers - 16)

    @property
    def plane_bytes(self) -> int:
        return self.tile_m * self.x_pitch

    @property
    def window_bytes(self) -> int:
        """The activations that meet one slab."""
        scales = self.layout.pieces * self.tile_m * 4 if self.operand.scaled else 0
        return self.operand.planes * self.plane_bytes + scales

    @property
    def sums_offset(self) -> int:
        return self.stages * self.warps_k * self.window_bytes

    def slots_bytes(self, cluster: int) -> int:
        slots = -(-self.row_tiles // cluster) * cluster * self.warps_k
        return slots * self.tile_m * self.sum_pitch * 4

    def shared_bytes(self, cluster: int) -> int:
        return self.sums_offset + self.slots_bytes(cluster)


@dataclass(frozen=True)
class WgmmaSlabTiles(SlabTiles):
    """Weights in a format, decoded and scaled in registers for `wgmma`."""

    cluster = 1  # no load is shared between blocks

    @property
    def is_tall(self) -> bool:
        """It has time to spare but no registers, so it asks for the next slab when half of this one is spent."""
        return self.tile_m >= 128

    @property
    def registers(self) -> int:
        codes = self.layout.code_words * (3 if self.is_tall else 4) // 2
        return 48 + self.warp_tiles * (codes + 8 + self.tile_m // 2)

    @property
    def shares_registers(self) -> bool:
        """Nine warps leave each thread 168."""
        return self.warps_n > 4 and self.registers > 168

    @property
    def fits_registers(self) -> bool:
        return self.registers <= 240

    @property
    def threads(self) -> int:
        return (self.warps_n + (4 if self.shares_registers else 1)) * WARP

    @property
    def stage_boxes(self) -> int:
        """A box is K_BYTES of each row of x."""
        return min(DEPTH * 2 // K_BYTES, 128 // self.tile_m)

    @property
    def barriers_offset(self) -> int:
        """The slots for sums take the ring's place, and any cluster's fit."""
        ring = self.stages * self.stage_boxes * self.tile_m * K_BYTES
        return max(ring, *map(self.slots_bytes, SLAB_SPLITS))

    def shared_bytes(self, cluster: int) -> int:
        return self.barriers_offset + 2 * 8 * self.stages + SWIZZLE_ALIGNMENT


@dataclass(frozen=True)
class DecodeTiles:
    layout: SlabLayout
    dtype: DType
    exact: bool  # each weight is rounded once, as `dequantize` promises

    warps = 4
    threads = warps * WARP
    columns = 64  # that a warp turns from fragments into rows at a time


@dataclass(frozen=True)
class SplitTiles:
    """Float activations made ready for the slab kernel."""

    x_type: DType
    operand: MmaOperand
    group: int
    padded_group: int
    piece: int
    block: int  # of int8 activations, or 0

    threads = 128


@dataclass(frozen=True)
class RowTiles:
    """Kernels that stream over rows."""

    run: int
    threads: int = 256
    reads_sums: bool = False


@dataclass(frozen=True)
class CopyTiles:
    axes = 8
    threads = 256
