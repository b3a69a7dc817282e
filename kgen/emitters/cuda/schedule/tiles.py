"""How each skeleton divides its work. Templates and launches read their sizes from these records alone."""

import math
from dataclasses import dataclass, field

from kgen.spec.dtypes import DType

WARP = 32
RUN = 8  # consecutive outputs that one thread of a matmul finishes
K_BYTES = 128  # of each row in one stage of a dense kernel, which is one line of the 128-byte swizzle
SWIZZLE_ALIGNMENT = 1024
MOST_STAGES = 8
RESERVED_BYTES = 1024  # of shared memory, which the driver adds to each block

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


def most_registers(threads: int) -> int:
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
    # Floats of unlike types are sums of bf16 planes: so many for x, and for w.
    planes: tuple[int, int] = field(default=(1, 1), kw_only=True)
    scale_block: tuple[int, int] | None = field(default=None, kw_only=True)  # the rows and columns of w under a scale

    @property
    def products(self) -> list[tuple[int, int]]:
        """The planes of x and w that are multiplied. Later products are below float32's last bit."""
        return [(x, w) for w in range(self.planes[1]) for x in range(self.planes[0]) if x + w < 3]

    @property
    def splits_w(self) -> bool:
        """Whether f16 weights become two bf16 in registers."""
        return self.x_type.size == 2 and self.x_type != self.w_type

    @property
    def promotes(self) -> bool:
        """Whether tensor cores make short sums only, which are then added in float32."""
        return self.x_type.is_fp8 or self.splits_w or self.planes != (1, 1)

    @property
    def scale_span(self) -> int:
        assert self.scale_block is not None
        return math.gcd(self.scale_block[0], self.warp_n)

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
        """Promotion needs partial sums besides."""
        return self.warp_m * self.warp_n // WARP <= (64 if self.promotes else 128)

    @property
    def most_registers(self) -> int:
        return most_registers(self.threads)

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
        """Promotion needs a second set of sums for one band."""
        return (self.warp_m // 16 + self.promotes) * self.warp_n // 2 <= 192

    @property
    def register_shares(self) -> tuple[int, int]:
        """If registers are shared, those of a thread that loads, and of one that multiplies."""
        return 40, 232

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
class RowTiles:
    """Kernels that stream over rows."""

    run: int
    threads: int = 256
    reads_sums: bool = False


@dataclass(frozen=True)
class StageTiles:
    is_routed: bool

    run = 16
    threads = 128


@dataclass(frozen=True)
class GroupTiles:
    threads = 256
    experts = 1024  # whose rows a block counts at a time


@dataclass(frozen=True)
class CopyTiles:
    axes = 8
    threads = 256
