"""How each skeleton of a nest divides its work. Sizes and strides are arguments, and have no place here."""

from collections.abc import Sequence
from dataclasses import dataclass

from kgen.ir.reductions import PARTIAL_SUMS, Stage
from kgen.schedule.cuda.tiles import WARP

VECTOR = 16  # bytes of the widest access
STAGE_BYTES = 128  # of each row in one stage on tensor cores

# tile_m, tile_n, warps_m and warps_n
TENSOR_SHAPES = ((128, 128, 2, 4), (128, 64, 2, 2), (128, 32, 4, 1), (64, 64, 2, 2), (32, 64, 1, 4))
SCALAR_SHAPES = ((128, 128), (128, 64), (64, 64))


def passes_of(stages: Sequence[Stage]) -> list[int]:
    """For each stage, the first pass over a row that has all the results that it needs."""
    passes: list[int] = []
    for stage in stages:
        needed = [passes[int(step.detail or 0)] for step in stage.program.steps if step.primitive == "reduced"]
        passes.append(max(needed, default=-1) + 1)
    return passes


@dataclass(frozen=True)
class TensorIterator:
    """How a kernel finds its elements. A thread takes a run of columns, in a row that the loops lead it to."""

    loops: int
    row_loops: int  # the first so many count rows, and in a product the others count batches
    run: int
    along: tuple[str, ...]  # the slots that may vary from column to column
    counters: tuple[str, ...] = ()  # numbers that the loops advance, as they do each slot's offset
    picked: tuple[str, ...] = ()  # the slots that a gather's index moves
    spatial: int = 0  # axes of the window
    has_gaps: bool = False  # x's elements lie apart, as in a transposed convolution


@dataclass(frozen=True)
class NestTiles:
    walk: TensorIterator


@dataclass(frozen=True)
class RunTiles(NestTiles):
    """A thread to a run of the output."""

    table_of: str | None = None  # in a map, the byte that alone decides the result
    is_aligned: bool = False  # in a window, every run of an operand is whole, side by side and aligned
    folded: bool = False  # in a depthwise convolution, the sums of the weights are known
    pixels: int = 1  # and a thread takes a run of so many neighbours

    threads = 256


@dataclass(frozen=True)
class ReduceTiles(NestTiles):
    """A row goes to some `lanes` of a warp, to one lane in each of a block's `warps`, or to a whole `block`."""

    team: str
    in_parts: bool = False  # blocks share a row, which only sums with no order allow

    held = 4  # runs of x that a thread keeps in registers between passes

    @property
    def members(self) -> int:
        return PARTIAL_SUMS // self.walk.run

    @property
    def threads(self) -> int:
        """The most, for a `block`."""
        return {"lanes": 128, "warps": WARP * self.members, "block": 512}[self.team]


@dataclass(frozen=True)
class ProductTiles(NestTiles):
    """A block sums a tile, and finishes it from shared memory."""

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


@dataclass(frozen=True)
class TensorTiles(ProductTiles):
    warps_m: int
    warps_n: int
    unit: int  # bytes of x that are read at once
    folded: bool  # the sums of the weights are known

    stages = 3

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * WARP

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * (self.tile_m + self.tile_n) * STAGE_BYTES, self.sum_bytes)


@dataclass(frozen=True)
class ScalarTiles(ProductTiles):
    threads = 256
    quad = 4  # channels that are read at once
    depth = 16  # terms in a stage

    @property
    def shared_bytes(self) -> int:
        return max(2 * self.depth * (self.tile_m + self.tile_n + 2 * self.quad) * self.sum_size, self.sum_bytes)
