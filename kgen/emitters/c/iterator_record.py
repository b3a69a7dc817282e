"""How a map, a reduce or a pool is cut into tiles.

An op's own kernel knows one thing: a tile of rows, whose columns lie side by side and fill at least a vector. One
iterator, which all ops share, finds each tile and copies through scratch memory whatever does not lie that way. So
strides, broadcasts, gathers and ragged edges are numbers in a `IteratorPlan`, and never a reason to compile.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kgen.emitters.c.job import Job
from kgen.ir.problem import MAX_AXES

GANG = 4  # vectors that go through a program in step, at most
REDUCED_ROWS = 64  # of a reduce's tile, at most
PIECE_BYTES = 16  # blocks of this many bytes a side are transposed in registers
PARTIAL_BYTES = 128  # at the start of a kernel's own scratch: a part's results

_TASKS_A_THREAD = 4


class Way(IntEnum):
    """How a slot reaches the kernel."""

    IN_PLACE = 0
    REPEATED = 1  # one element a row, copied out to a gang
    COPIED = 2
    WRITTEN = 3  # into scratch, and copied from there
    PICKED = 4  # by the indices of a gather
    POOLED = 5  # the x of a pool, where it lies
    POOLED_COPY = 6


class Work(IntEnum):
    KERNEL = 0
    COPY = 1  # there is no kernel: x's bits go to y
    TABLE = 2  # the kernel makes the result of each byte once, and the rest is looked up
    PARTS = 3  # one long row, in two rounds: the extremes of each part, and then its outputs


@dataclass(frozen=True)
class Head:
    """Native code reads these records as 64-bit integers. All that is not a count is in bytes."""

    work: int
    operand_count: int
    tile_rows: int
    tile_columns: int  # the last tile takes up to a vector more, so that no sliver is left
    row_tiles: int
    column_tiles: int
    index: int  # the operand that holds a gather's indices
    extent: int
    own_scratch: int  # where the kernel's own scratch starts
    kept_pitch: int  # the elements of a row there
    part_bytes: int  # of scratch
    sizes: tuple[int, ...]  # columns, rows, and then the outer axes


@dataclass(frozen=True)
class IteratorWindow:
    """A Window, for x."""

    size: int = 0
    taps: int = 0
    stride: int = 0
    dilation: int = 0
    before: int = 0
    counted_end: int = 0  # where the taps that `count` takes in end; 0 if they are only those within x
    step: int = 0


@dataclass(frozen=True)
class IteratorOperand:
    way: int = Way.IN_PLACE
    bytes: int = 0
    offset: int = 0
    pick: int = 0
    buffer: int = 0  # in scratch
    pitch: int = 0  # from one row of the buffer to the next
    strides: tuple[int, ...] = (0,) * MAX_AXES


@dataclass(frozen=True)
class IteratorPlan:
    head: Head
    slides: tuple[IteratorWindow, ...]
    operands: tuple[IteratorOperand, ...]

    def words(self) -> np.ndarray:
        records: tuple[Head | IteratorWindow | IteratorOperand, ...] = (self.head, *self.slides, *self.operands)
        parts = (part if isinstance(part, tuple) else (part,) for record in records for part in vars(record).values())
        return np.array([word for part in parts for word in part], np.int64)

    def job(self, threads: int) -> Job:
        head = self.head
        tiles = head.row_tiles * head.column_tiles * math.prod(head.sizes[2:])
        if head.work == Work.PARTS:
            return Job(1, 1, 1, threads, items=tiles, task_items=1, rounds=2, loaded_bytes=tiles * head.part_bytes)
        tasks = 1 if threads == 1 else threads * _TASKS_A_THREAD
        return Job(1, 1, 1, threads, head.part_bytes, items=tiles, task_items=parts(tiles, tasks))


def parts(total: int, size: int) -> int:
    return -(-total // size)
