"""What one GEMM of a fused contraction has that a plain one lacks: experts, several weights and a prologue."""

from dataclasses import dataclass
from typing import NamedTuple

from kgen.ir.fused import Reach
from kgen.ir.op import Op

OUTPUT_ALIGNMENT = 16  # each output's weights start on a weight tile


class Routing(NamedTuple):
    """Rows are sorted by expert into tiles, each of which has the rows of one expert and then padding."""

    ids: str
    tokens: int
    slots: int  # of a token
    x_slots: int  # the rows of x for a token: 1, or `slots`
    experts: int

    @property
    def rows(self) -> int:
        return self.tokens * self.slots

    @property
    def is_lone(self) -> bool:
        """The slots of a lone token take a tile each, so nothing is sorted."""
        return self.tokens == 1

    def most_tiles(self, tile_m: int) -> int:
        used = self.rows if self.is_lone else min(self.rows, self.experts)
        return used + (self.rows - used) // tile_m

    @property
    def usual_experts(self) -> int:
        """That get rows, if tokens pick them at random."""
        unused = (1 - min(self.slots / self.experts, 1)) ** self.tokens
        return self.rows if self.is_lone else max(1, round(self.experts * (1 - unused)))

    def usual_tiles(self, tile_m: int) -> int:
        """An expert's last tile is half empty on average, unless that is its first too."""
        full = self.rows / self.usual_experts / tile_m
        return min(round(self.usual_experts * max(1, full + min(full, 1) ** 2 / 2)), self.most_tiles(tile_m))


class FusedOutput(NamedTuple):
    """One of the outputs whose weights lie one after another in a GEMM."""

    op: Op  # the matmul that writes it
    partner: str = ""  # the slot for the sums of other weights, whose rows alternate with those of `op.w`, and lead

    @property
    def sums(self) -> int:
        """For each element."""
        return 2 if self.partner else 1

    def columns(self, width: int) -> int:
        return -(-width * self.sums // OUTPUT_ALIGNMENT) * OUTPUT_ALIGNMENT


@dataclass(frozen=True)
class FusedEpilogue:
    outputs: tuple[FusedOutput, ...]
    reach: tuple[tuple[str, Reach], ...]
    is_routed: bool


@dataclass(frozen=True)
class Fused:
    whole: Op
    number: int  # among its GEMMs. The names of its packed arrays end with this
    epilogue: FusedEpilogue
    widths: tuple[int, ...]  # of each output
    prologue: Op | None
    routing: Routing | None
    x_k: int  # the length of a row of x, which sorting its columns may change
    columns: str  # the array that sorts them, if the weights' were
