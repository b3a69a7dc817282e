"""The launch of an op that needs whole rows at once: one with row functions, an output in a format, or a scatter."""

import math

from kgen.emitters.cuda.schedule.launches import (
    INDEX_FLAG,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    BufferArgument,
    LaunchSequence,
    round_up,
)
from kgen.emitters.cuda.schedule.strided.arguments import Arguments
from kgen.emitters.cuda.schedule.strided.problem import StridedCall
from kgen.emitters.cuda.schedule.strided.streams import filled
from kgen.emitters.cuda.schedule.strided.tiles import WholeRowTiles
from kgen.emitters.cuda.schedule.tiles import WARP
from kgen.ir.op import Op
from kgen.ir.passes import passes_of
from kgen.ir.problem import Choice, Problem
from kgen.ir.reductions import PARTIAL_SUMS

_MOST_FOR_A_WARP = 256  # columns
_MOST_SHARED_BYTES = 40 << 10  # longer rows are kept in the workspace, so that several blocks share a multiprocessor
_THREADS_EACH = 1024  # for each multiprocessor. Each block of a scatter reads all indices, so more would not pay
_RUN = 4  # the least that the conversions take. A thread uses one element of it


def needs_whole_rows(op: Op) -> bool:
    return op.is_scatter or (op.kind == "reduce" and bool(passes_of(op).row_calls))


def whole_row_choices(call: StridedCall) -> list[Choice]:
    counts = [WARP, PARTIAL_SUMS] if call.problem.n <= _MOST_FOR_A_WARP else [PARTIAL_SUMS, WARP]
    return [Choice.of("whole_rows", threads=threads) for threads in counts]


def _ordered_rows(problem: Problem) -> int:
    """Of a scatter: how many consecutive rows may go to one place."""
    op, rows = problem.op, problem.sizes[:-1]
    assert op.index is not None
    strides = zip(rows, problem.view(op.index.name).strides, problem.view(op.output.name).strides, strict=False)
    may_collide = [size > 1 and (by_index != 0 or by_output == 0) for size, by_index, by_output in strides]
    return math.prod(rows[may_collide.index(True) :]) if any(may_collide) else 1


def whole_row_steps(call: StridedCall, choice: Choice) -> LaunchSequence:
    op, problem, threads = call.op, call.problem, choice["threads"]
    arguments = Arguments(call, problem, problem.n_axis)
    loops = filled([arguments.loop(axis) for axis in reversed(range(problem.n_axis))])
    iterator = arguments.iterator(loops, _RUN, [slot.name for slot in arguments.slots if slot.layout])
    rows, most_blocks = arguments.count(loops), call.machine.multiprocessors * _THREADS_EACH // threads
    pitch = round_up(problem.n, 4)
    kept_bytes = passes_of(op).kept * pitch * (8 if op.is_integer else 4)
    is_shared = kept_bytes <= _MOST_SHARED_BYTES
    most_blocks = most_blocks if is_shared else call.machine.multiprocessors
    arguments.longs["pitch"] = pitch
    arguments.ints |= {f"{name}_width": width for name, width in problem.widths}
    if op.is_scatter:
        ordered = _ordered_rows(problem)
        owners = max(min(ordered, problem.extent, most_blocks * ordered // rows), 1)
        arguments.pointers["index_flag"] = BufferArgument(INDEX_FLAG)
        arguments.longs |= {"extent": problem.extent, "pick": problem.view(op.output.name).pick}
        arguments.ints |= {"ordered": ordered, "owners": owners}
        rows = rows // ordered * owners
    arguments.ints["items"], blocks = rows, min(rows, most_blocks)
    if not is_shared:
        arguments.pointers["kept"] = BufferArgument(WORKSPACE)
    tiles, shared_bytes = WholeRowTiles(iterator, threads, is_shared), kept_bytes * is_shared
    launch = arguments.launch("strided/whole_rows", tiles, blocks=blocks, threads=threads, shared_bytes=shared_bytes)
    return LaunchSequence((launch,), round_up(blocks * kept_bytes * (not is_shared), WORKSPACE_ALIGNMENT), ())
