"""The record that native code runs. Every member is 64 bits: first the functions, and then the numbers.

Tensors come beside it, as a list of *slots*: x, the packed weights, y, and then whatever the epilogue reads.
"""

import dataclasses
from dataclasses import dataclass

FUNCTIONS = ("each", "load", "decode", "multiply", "finish")
MOST_THREADS = 256
ALIGNMENT = 128  # of each part of a workspace: two cache lines, since processors fetch them in pairs


@dataclass(frozen=True)
class Job:
    """A map, which calls `each` on ranges of items, or a matmul (see Blocking)."""

    m: int
    n: int
    k: int
    threads: int
    scratch_bytes: int = 0  # for each thread; a matmul has its RHS block there, and then its sums

    items: int = 0
    task_items: int = 0
    rounds: int = 1  # each waits for the one before, and numbers its items on from it

    load_threads: int = 0
    lanes: int = 0
    tile_rows: int = 0
    tile_panels: int = 0
    mc: int = 0
    block_rows: int = 0
    padded_k: int = 0
    depth: int = 0
    panel_bytes: int = 0
    rhs_block_bytes: int = 0
    x_bytes: int = 0  # of a row, as the tiles read it
    loaded_bytes: int = 0  # of an MC block; 0 if x is read in place

    @property
    def workspace_bytes(self) -> int:
        size = self.threads * self.scratch_bytes + self.loaded_bytes
        return size and size + ALIGNMENT


FIELDS = tuple(field.name for field in dataclasses.fields(Job))


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT
