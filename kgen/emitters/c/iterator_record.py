"""How a map, a reduce or a pool is cut into tiles.

An op's own kernel knows one thing: a tile of rows, whose columns lie side by side and fill at least a vector. One
iterator, which all ops share, finds each tile and copies through scratch memory whatever does not lie that way. So
strides, broadcasts, gathers and ragged edges are numbers in the job, and never a reason to compile.
"""

import math

from kgen.emitters.c.records import IteratorJob, Job, JobKind, Work

GANG = 4  # vectors that go through a program in step, at most
REDUCED_ROWS = 64  # of a reduce's tile, at most
PIECE_BYTES = 16  # blocks of this many bytes a side are transposed in registers
PARTIAL_BYTES = 128  # at the start of a kernel's own scratch: a part's results

_TASKS_A_THREAD = 4


def job_of(tiling: IteratorJob, threads: int) -> Job:
    tiles = tiling.row_tiles * tiling.column_tiles * math.prod(tiling.sizes[2:])
    if tiling.work == Work.PARTS:
        return Job(JobKind.ITERATOR, 0, threads, 0, tiles * tiling.part_bytes, tiles, 1, rounds=2, iterator=tiling)
    task_items = parts(tiles, 1 if threads == 1 else threads * _TASKS_A_THREAD)
    return Job(JobKind.ITERATOR, 0, threads, tiling.part_bytes, 0, tiles, task_items, rounds=1, iterator=tiling)


def parts(total: int, size: int) -> int:
    return -(-total // size)
