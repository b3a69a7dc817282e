"""How each skeleton of a strided op divides its work. Sizes and strides are arguments, and have no place here."""

from dataclasses import dataclass

from kgen.emitters.cuda.schedule.tiles import WARP, MmaTiles, WgmmaTiles, most_registers
from kgen.ir.reductions import PARTIAL_SUMS

VECTOR = 16  # bytes of the widest access
LEAST_COPY = 4  # bytes that `cp.async` can copy
HELD_RUNS = 4  # that a thread of a reduce keeps in registers
MOST_FOR_A_ROW = 512  # threads
MMA_STAGES = 3
WARPGROUP = 4 * WARP

# tile_m, tile_n, warps_m and warps_n
TENSOR_SHAPES = ((128, 128, 2, 4), (128, 64, 2, 2), (128, 32, 4, 1), (64, 64, 2, 2), (32, 64, 1, 4))
# tile_m, tile_n, the warps that multiply, and the blocks that share a multiprocessor
WGMMA_SHAPES = (
    *((64, 32, 4, 2), (64, 64, 4, 2), (64, 128, 4, 2), (128, 32, 4, 2), (128, 64, 4, 2)),
    *((128, 128, 8, 1), (128, 256, 8, 1)),
)
SCALAR_SHAPES = ((128, 128), (128, 64), (64, 64))


@dataclass(frozen=True)
class TensorIterator:
    """How a kernel finds its elements. A thread takes a run of columns, in a row that the loops lead it to."""

    loops: int
    row_loops: int  # the first so many count rows, and in a GEMM the others count batches
    run: int
    along: tuple[str, ...]  # the slots that may vary from column to column
    counters: tuple[str, ...] = ()  # numbers that the loops advance, as they do each slot's offset
    picked: tuple[str, ...] = ()  # the slots that a gather's index moves
    moved: tuple[frozenset[str], ...] = ()  # the slots and counters that each loop may advance, if that is known
    spatial: int = 0  # axes of the window
    has_gaps: bool = False  # x's elements lie apart, as in a transposed convolution


@dataclass(frozen=True)
class StridedTiles:
    iterator: TensorIterator


@dataclass(frozen=True)
class RunTiles(StridedTiles):
    """A thread to a run of the output."""

    table_of: str | None = None  # in a map, the byte that alone decides the result
    is_aligned: bool = False  # in a window, every run of an operand is whole, side by side and aligned

    threads = 256


@dataclass(frozen=True)
class DepthwiseTiles(StridedTiles):
    """A thread to some neighbouring pixels of a run of groups. A window is cut into lines along its last axis."""

    is_aligned: bool  # every run of an operand is whole, side by side and aligned
    folded: bool  # the sums of the weights are known
    pixels: int
    taps: int  # of a line
    stride: int  # from one pixel to the next, in taps
    lines: int  # that are summed at once
    is_one_step: bool  # and there are no more

    threads = 128

    @property
    def sums_codes(self) -> bool:
        return self.folded


@dataclass(frozen=True)
class ReduceTiles(StridedTiles):
    """A row goes to some `lanes` of a warp, to one lane in each of a block's `warps`, or to a whole `block`."""

    scope: str
    in_parts: bool = False  # blocks share a row, which only sums with no order allow
    # The runs that each thread has, or 0 for any number. With a number there is no loop, so what one pass computes
    # stays in registers for the next.
    turns: int = 0

    @property
    def held(self) -> int:
        """Runs of x that a thread keeps in registers between passes."""
        return self.turns or HELD_RUNS

    @property
    def members(self) -> int:
        return PARTIAL_SUMS // self.iterator.run

    @property
    def threads(self) -> int:
        """The most, for a `block`."""
        return {"lanes": 128, "warps": WARP * self.members, "block": MOST_FOR_A_ROW}[self.scope]


@dataclass(frozen=True)
class WholeRowTiles(StridedTiles):
    """A block to a row, with a thread to a column."""

    threads: int
    is_shared: bool  # whether the rows that it keeps lie in shared memory, and not in the workspace


@dataclass(frozen=True)
class IgemmTiles(StridedTiles):
    """A block sums a tile. On all but `wgmma`, it then finishes the whole tile from shared memory."""

    tile_m: int
    tile_n: int
    sum_size: int

    @property
    def sum_pitch(self) -> int:
        """The padding spreads rows over the banks, and holds the sums of x."""
        return self.tile_n + 8

    @property
    def sum_bytes(self) -> int:
        """The last row holds the sums of w."""
        return (self.tile_m + 1) * self.sum_pitch * self.sum_size


@dataclass(frozen=True, kw_only=True)
class ImplicitTiles(IgemmTiles):
    """What an implicit GEMM adds to the tiles of a matmul's main loop."""

    unit: int  # bytes of x that a thread reads at once; 0 if x is a matrix that comes by TMA
    is_wide: bool  # a window is too large to be described in 32 bits
    folded: bool  # the sums of the weights are known

    sums_codes = True  # zero points are taken off afterwards

    @property
    def gathers(self) -> bool:
        return 0 < self.unit < LEAST_COPY

    @property
    def field_bits(self) -> int:
        return field_bits(self.iterator.spatial, self.is_wide)


def field_bits(spatial: int, is_wide: bool) -> int:
    """A window's bounds are one word, with two fields for each axis."""
    return (64 if is_wide else 32) // (2 * max(spatial, 1))


@dataclass(frozen=True, kw_only=True)
class ImplicitMmaTiles(ImplicitTiles, MmaTiles):
    @property
    def loaders(self) -> int:
        return self.threads

    @property
    def usual_registers(self) -> int:
        """More are allowed if it would spill."""
        return 128 if self.threads > 128 else 168

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.sum_bytes)


@dataclass(frozen=True, kw_only=True)
class ImplicitWgmmaTiles(ImplicitTiles, WgmmaTiles):
    blocks: int  # that are meant to share a multiprocessor

    loaders = WARPGROUP

    @property
    def shares_registers(self) -> bool:
        """Whether an even share would leave the warps that multiply too few for their sums and an epilogue."""
        sums = (self.warp_m // 16 + self.x_type.is_fp8) * self.warp_n // 2
        if self.warps > 4:
            return self.blocks == 1 and sums > 96
        return self.blocks == 2 and self.unit > 0 and sums > 32

    @property
    def register_shares(self) -> tuple[int, int]:
        loading = 40 if not self.unit else 88 if self.unit < VECTOR else 72
        return loading, (self.usual_registers * self.threads - loading * WARPGROUP) // (self.warps * WARP) // 8 * 8

    @property
    def threads(self) -> int:
        return self.warps * WARP + (WARPGROUP if self.unit or self.shares_registers else WARP)

    @property
    def most_registers(self) -> int:
        return most_registers(self.threads)

    @property
    def usual_registers(self) -> int:
        """More are allowed if it would spill."""
        return most_registers(self.threads * self.blocks)


@dataclass(frozen=True)
class ScalarTiles(IgemmTiles):
    threads = 256
    kr = 4  # channels that are read at once
    depth = 16  # terms in a stage
    sums_codes = False

    @property
    def shared_bytes(self) -> int:
        return max(2 * self.depth * (self.tile_m + self.tile_n + 2 * self.kr) * self.sum_size, self.sum_bytes)
