"""The launches of the strided ops that stream over memory: maps, reduces and pools."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kgen.emitters.cuda.schedule.launches import (
    INDEX_FLAG,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    BufferArgument,
    Launch,
    LaunchSequence,
    ceil_div,
    round_up,
)
from kgen.emitters.cuda.schedule.strided.arguments import MOST_ITEMS, Arguments, Loop
from kgen.emitters.cuda.schedule.strided.problem import StridedCall
from kgen.emitters.cuda.schedule.strided.tiles import (
    HELD_RUNS,
    MOST_FOR_A_ROW,
    VECTOR,
    DepthwiseTiles,
    ReduceTiles,
    RunTiles,
)
from kgen.emitters.cuda.schedule.tiles import WARP
from kgen.ir.axes import roles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Tensor
from kgen.ir.problem import MAX_AXES, Choice, Problem
from kgen.ir.reductions import PARTIAL_SUMS, Stage, levels_of

_FEW_LOOPS = 4  # one kernel serves all problems with so many, so a batch of 1 needs none of its own
_LEAST_TRANSPOSED = 8  # elements along x's closest axis
_MOST_FOR_LANES, _MOST_FOR_A_BLOCK = 1024, 16384  # elements of a row
_MOST_TURNS = {"lanes": 8, "block": HELD_RUNS}
_BLOCKS_EACH = 4  # for each multiprocessor, when they share rows


def filled(loops: Sequence[Loop], few: int = _FEW_LOOPS) -> list[Loop]:
    return [*loops, *[Loop(1, {}, {})] * ((few if len(loops) <= few else MAX_AXES) - len(loops))]


def with_axis(op: Op, axis: str | None) -> list[str]:
    return [slot.name for slot in (*op.input_slots, *op.output_slots) if axis in slot.layout]


def _run_of(size: int) -> int:
    return max(4, VECTOR // size)


def in_thread_order(arguments: Arguments, axes: Sequence[int], run: int) -> list[Loop]:
    """Neighbouring threads take neighbouring runs, unless x is contiguous along another axis: then they follow that."""
    problem = arguments.problem
    strides = problem.view(arguments.op.x.name).strides
    loops = [arguments.runs(run), *map(arguments.loop, reversed(axes))]
    if abs(strides[arguments.column]) > 1:
        for place, axis in enumerate(reversed(axes), 1):
            if abs(strides[axis]) == 1 and problem.sizes[axis] >= min(_LEAST_TRANSPOSED, problem.n):
                return [loops.pop(place), *loops]
    return loops


def launch_runs(arguments: Arguments, skeleton: str, tiles: RunTiles | DepthwiseTiles, loops: Sequence[Loop]) -> Launch:
    items = arguments.ints["items"] = arguments.count(loops)
    return arguments.launch(skeleton, tiles, blocks=ceil_div(items, tiles.threads), threads=tiles.threads)


def _sub_blocks(problem: Problem) -> Iterator[Problem]:
    """A map, cut until each sub-block can be counted in 32 bits."""
    sizes = problem.sizes
    if problem.m * problem.n <= MOST_ITEMS:
        yield problem
        return
    axis = sizes.index(max(sizes))
    half = sizes[axis] // 2 // VECTOR * VECTOR or sizes[axis] // 2
    for first, size in ((0, half), (half, sizes[axis] - half)):
        views = tuple((name, v._replace(offset=v.offset + first * v.strides[axis])) for name, v in problem.views)
        yield from _sub_blocks(replace(problem, sizes=(*sizes[:axis], size, *sizes[axis + 1 :]), views=views))


def map_launches(call: StridedCall) -> Iterator[Launch]:
    op, whole = call.op, call.problem
    index, run = op.index.name if op.index else None, _run_of(op.output.dtype.size)
    varying = [slot for slot in op.input_slots if slot.layout]
    picked = tuple(slot.name for slot in varying if op.index and op.index.indexes in slot.layout)
    picks_each = bool(index and whole.view(index).strides[-1])
    along = [
        slot.name
        for slot in varying
        if (slot.role == "data" and slot.name != index)
        or whole.view(slot.name).strides[-1]
        or (picks_each and slot.name in picked)
    ]
    is_table = len(varying) == 1 and varying[0].dtype.size == 1 and along and epilogue(op).program and not index
    for problem in _sub_blocks(whole):
        arguments = Arguments(call, problem, problem.n_axis)
        loops = filled(in_thread_order(arguments, range(problem.n_axis), run))
        iterator = arguments.iterator(loops, run, [*along, op.output.name], picked=picked)
        if index:
            arguments.pointers["index_flag"] = BufferArgument(INDEX_FLAG)
            arguments.longs |= {"extent": problem.extent} | {f"{n}_pick": problem.view(n).pick for n in picked}
        yield launch_runs(arguments, "strided/map", RunTiles(iterator, along[0] if is_table else None), loops)


def runs_are_aligned(problem: Problem, operand: Tensor, column: int, run: int) -> bool:
    offset, strides, _ = problem.view(operand.name)
    others = (stride for axis, stride in enumerate(strides) if axis != column)
    return strides[column] == 1 and math.gcd(offset, problem.sizes[column], *others) % run == 0


def pool_steps(call: StridedCall) -> LaunchSequence:
    op, problem = call.op, call.problem
    arguments, run = Arguments(call, problem, problem.n_axis), _run_of(op.x.dtype.size)
    loops = in_thread_order(arguments, [0, *arguments.spatial_axes], run)
    iterator = arguments.iterator(loops, run, with_axis(op, roles(op).n))
    tiles = RunTiles(iterator, is_aligned=runs_are_aligned(problem, op.x, problem.n_axis, run))
    return LaunchSequence((launch_runs(arguments, "strided/pool", tiles, loops),), 0, (op.x.name,) * tiles.is_aligned)


def _reduce_run(op: Op, scope: str) -> int:
    return 8 if scope == "warps" else min(8, _run_of(op.x.dtype.size))


def _block_threads(call: StridedCall, turns: int = 0) -> int:
    """With few rows and no number of turns, a row gets as many threads as it can use."""
    turns = turns or (HELD_RUNS if call.problem.m >= 2 * call.machine.multiprocessors else 1)
    runs = ceil_div(call.problem.n, _reduce_run(call.op, "block") * turns)
    return min(MOST_FOR_A_ROW, max(PARTIAL_SUMS, round_up(runs, WARP)))


def reduce_choices(call: StridedCall) -> Iterator[Choice]:
    """The better first. With a number of turns, passes share their arithmetic, which is what bytes are bound by."""
    for scope in _scopes(call):
        stride = PARTIAL_SUMS if scope == "lanes" else _block_threads(call) * _reduce_run(call.op, scope)
        turns = ceil_div(call.problem.n, stride)
        unrolled = [Choice.of(scope, turns=turns)] if 0 < turns <= _MOST_TURNS.get(scope, 0) else []
        yield from [*unrolled, Choice(scope)] if call.op.x.dtype.size == 1 else [Choice(scope), *unrolled]


def _scopes(call: StridedCall) -> list[str]:
    op, problem = call.op, call.problem
    *across, along = map(abs, problem.view(op.x.name).strides)
    if along > 1 and across[-1] == 1 and problem.sizes[-2] >= _LEAST_TRANSPOSED:
        return ["warps", "lanes"]
    if problem.n <= _MOST_FOR_LANES:
        return ["lanes", "block"]
    has_sum = any(isinstance(stage, Stage) and stage.combine == "sum" for stage in epilogue(op).stages)
    has_order = has_sum and not op.is_integer
    leaves_idle = problem.n > _MOST_FOR_A_BLOCK and 2 * problem.m <= call.machine.multiprocessors
    return ["blocks", "block"] if leaves_idle and not has_order else ["block", "lanes"]


def reduce_steps(call: StridedCall, choice: Choice) -> LaunchSequence:
    op, problem, scope = call.op, call.problem, choice.kernel
    arguments = Arguments(call, problem, problem.n_axis)
    run = _reduce_run(op, scope)
    loops = filled([arguments.loop(axis) for axis in reversed(range(problem.n_axis))], _FEW_LOOPS - 1)
    iterator = arguments.iterator(loops, run, with_axis(op, op.over[0]))
    rows = arguments.ints["rows"] = arguments.count(loops)
    if scope == "blocks":
        return _in_parts(arguments, ReduceTiles(iterator, "block", in_parts=True), rows)
    tiles = ReduceTiles(iterator, scope, turns=dict(choice.settings).get("turns", 0))
    blocks, threads = ceil_div(rows, tiles.threads // tiles.members), tiles.threads
    if scope == "block":
        blocks, threads = rows, _block_threads(call, tiles.turns)
    return LaunchSequence((arguments.launch("strided/reduce", tiles, blocks=blocks, threads=threads),), 0, ())


def _in_parts(arguments: Arguments, tiles: ReduceTiles, rows: int) -> LaunchSequence:
    n, lowered, threads = arguments.problem.n, epilogue(arguments.op), tiles.threads // 2
    most = ceil_div(_BLOCKS_EACH * arguments.call.machine.multiprocessors, rows)
    span = round_up(ceil_div(max(n, 1), most), threads * tiles.iterator.run)
    parts = ceil_div(max(n, 1), span)
    arguments.pointers["partial"] = BufferArgument(WORKSPACE)
    launches = []
    for phase in range(max(levels_of(lowered.stages)) + 2):
        arguments.ints |= {"span": span, "parts": parts, "phase": phase}
        launches.append(arguments.launch("strided/reduce", tiles, blocks=rows * parts, threads=threads))
    return LaunchSequence(tuple(launches), round_up(len(lowered.stages) * rows * parts * 8, WORKSPACE_ALIGNMENT), ())
