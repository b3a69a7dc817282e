"""The launches of the nests that stream over memory: maps, reduces, pools and depthwise convolutions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kgen.schedule.cuda.launches import (
    COLUMN_SUMS,
    INDEX_FLAG,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Buffer,
    Launch,
    Steps,
    ceil_div,
    round_up,
)
from kgen.schedule.cuda.nests.arguments import MOST_ITEMS, Arguments, Loop, divisor
from kgen.schedule.cuda.nests.problem import NestProblem
from kgen.schedule.cuda.nests.tiles import VECTOR, ReduceTiles, RunTiles, passes_of
from kgen.schedule.cuda.tiles import WARP
from kgen.spec.axes import roles
from kgen.spec.dtypes import I32
from kgen.spec.epilogue import epilogue
from kgen.spec.geometry import MAX_AXES, Geometry
from kgen.spec.op import Op, Tensor
from kgen.spec.reductions import PARTIAL_SUMS

_FEW_LOOPS = 4  # one kernel serves all geometries with so many, so a batch of 1 needs none of its own
_LEAST_TRANSPOSED = 8  # elements along x's closest axis
_MOST_FOR_LANES, _MOST_FOR_A_BLOCK = 1024, 16384  # elements of a row
_BLOCKS_EACH = 4  # for each multiprocessor, when they share rows


def filled(loops: Sequence[Loop], few: int = _FEW_LOOPS) -> list[Loop]:
    return [*loops, *[Loop(1, {}, {})] * ((few if len(loops) <= few else MAX_AXES) - len(loops))]


def with_axis(op: Op, axis: str | None) -> list[str]:
    return [slot.name for slot in (*op.input_slots, *op.output_slots) if axis in slot.layout]


def _run_of(size: int) -> int:
    return max(4, VECTOR // size)


def _in_thread_order(arguments: Arguments, axes: Sequence[int], run: int) -> list[Loop]:
    """Neighbouring threads take neighbouring runs, unless x is contiguous along another axis: then they follow that."""
    geometry = arguments.geometry
    strides = geometry.view(arguments.op.x.name).strides
    loops = [arguments.runs(run), *map(arguments.loop, reversed(axes))]
    if abs(strides[arguments.column]) > 1:
        for place, axis in enumerate(reversed(axes), 1):
            if abs(strides[axis]) == 1 and geometry.sizes[axis] >= min(_LEAST_TRANSPOSED, geometry.n):
                return [loops.pop(place), *loops]
    return loops


def _launch_runs(arguments: Arguments, skeleton: str, tiles: RunTiles, loops: Sequence[Loop]) -> Launch:
    items = arguments.ints["items"] = arguments.count(loops)
    return arguments.launch(skeleton, tiles, blocks=ceil_div(items, tiles.threads), threads=tiles.threads)


def _pieces(geometry: Geometry) -> Iterator[Geometry]:
    """A map, cut until each piece can be counted in 32 bits."""
    sizes = geometry.sizes
    if geometry.m * geometry.n <= MOST_ITEMS:
        yield geometry
        return
    axis = sizes.index(max(sizes))
    half = sizes[axis] // 2 // VECTOR * VECTOR or sizes[axis] // 2
    for first, size in ((0, half), (half, sizes[axis] - half)):
        views = tuple((name, v._replace(offset=v.offset + first * v.strides[axis])) for name, v in geometry.views)
        yield from _pieces(replace(geometry, sizes=(*sizes[:axis], size, *sizes[axis + 1 :]), views=views))


def map_launches(problem: NestProblem) -> Iterator[Launch]:
    op, whole = problem.op, problem.geometry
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
    for geometry in _pieces(whole):
        arguments = Arguments(problem, geometry, geometry.n_axis)
        loops = filled(_in_thread_order(arguments, range(geometry.n_axis), run))
        walk = arguments.walk(loops, run, [*along, op.output.name], picked=picked)
        if index:
            arguments.pointers["index_flag"] = Buffer(INDEX_FLAG)
            arguments.longs |= {"extent": geometry.extent} | {f"{n}_pick": geometry.view(n).pick for n in picked}
        yield _launch_runs(arguments, "map", RunTiles(walk, along[0] if is_table else None), loops)


def _is_aligned(geometry: Geometry, operand: Tensor, column: int, run: int) -> bool:
    offset, strides, _ = geometry.view(operand.name)
    others = (stride for axis, stride in enumerate(strides) if axis != column)
    return strides[column] == 1 and math.gcd(offset, geometry.sizes[column], *others) % run == 0


def pool_steps(problem: NestProblem) -> Steps:
    op, geometry = problem.op, problem.geometry
    arguments, run = Arguments(problem, geometry, geometry.n_axis), _run_of(op.x.dtype.size)
    loops = _in_thread_order(arguments, [0, *arguments.spatial_axes], run)
    walk = arguments.walk(loops, run, with_axis(op, roles(op).n))
    tiles = RunTiles(walk, is_aligned=_is_aligned(geometry, op.x, geometry.n_axis, run))
    return Steps((_launch_runs(arguments, "pool", tiles, loops),), 0, (op.x.name,) * tiles.is_aligned)


def depthwise_steps(problem: NestProblem, pixels: int) -> Steps:
    """Its columns are the groups."""
    op, geometry = problem.op, problem.on_device
    arguments = Arguments(problem, geometry, 0)
    run = 8 if op.sum_type == I32 or op.x.dtype.size == 2 else 4
    loops = _in_thread_order(arguments, [1, *arguments.spatial_axes], run)
    line = arguments.loop(arguments.spatial_axes[-1])
    [(corner, stride)] = line.counts.items()
    steps = {name: step * pixels for name, step in line.steps.items()}
    loops[loops.index(line)] = Loop(ceil_div(line.size, pixels), steps, {corner: stride * pixels, "pixel": pixels})
    arguments.ints |= {"pixels": line.size, "pixel_stride": stride}
    arguments.longs |= {f"{slot.name}_next": line.steps[slot.name] for slot in arguments.slots if slot.layout}
    arguments.longs["per_tap"] = divisor(geometry.sizes[-1])
    outputs = arguments.loop(geometry.n_axis)
    if problem.is_folded:
        arguments.pointers["column_sums"] = Buffer(COLUMN_SUMS)
        outputs = outputs._replace(counts={"weight_row": geometry.sizes[0]})
    loops.insert(1, outputs)
    walk = arguments.walk(loops, run, [op.x.name, *with_axis(op, roles(op).n)])
    is_aligned = problem.is_packed and geometry.sizes[-1] == 1 and _is_aligned(geometry, op.x, 0, run)
    tiles = RunTiles(walk, is_aligned=is_aligned, folded=problem.is_folded, pixels=pixels)
    return Steps((_launch_runs(arguments, "depthwise", tiles, loops),), 0, (op.x.name,) * is_aligned)


def reduce_teams(problem: NestProblem) -> list[str]:
    """The better first."""
    op, geometry = problem.op, problem.geometry
    *across, along = map(abs, geometry.view(op.x.name).strides)
    if along > 1 and across[-1] == 1 and geometry.sizes[-2] >= _LEAST_TRANSPOSED:
        return ["warps", "lanes"]
    if geometry.n <= _MOST_FOR_LANES:
        return ["lanes", "block"]
    has_order = not op.is_integer and any(stage.combine == "sum" for stage in epilogue(op).stages)
    leaves_idle = geometry.n > _MOST_FOR_A_BLOCK and 2 * geometry.m <= problem.machine.multiprocessors
    return ["blocks", "block"] if leaves_idle and not has_order else ["block", "lanes"]


def reduce_steps(problem: NestProblem, team: str) -> Steps:
    op, geometry = problem.op, problem.geometry
    arguments = Arguments(problem, geometry, geometry.n_axis)
    run = 8 if team == "warps" else min(8, _run_of(op.x.dtype.size))
    loops = filled([arguments.loop(axis) for axis in reversed(range(geometry.n_axis))], _FEW_LOOPS - 1)
    walk = arguments.walk(loops, run, with_axis(op, op.over[0]))
    rows = arguments.ints["rows"] = arguments.count(loops)
    if team == "blocks":
        return _in_parts(arguments, ReduceTiles(walk, "block", in_parts=True), rows)
    tiles = ReduceTiles(walk, team)
    blocks, threads = ceil_div(rows, tiles.threads // tiles.members), tiles.threads
    if team == "block":
        each = tiles.held if rows >= 2 * problem.machine.multiprocessors else 1
        blocks, threads = rows, min(threads, max(PARTIAL_SUMS, round_up(ceil_div(geometry.n, run * each), WARP)))
    return Steps((arguments.launch("reduce", tiles, blocks=blocks, threads=threads),), 0, ())


def _in_parts(arguments: Arguments, tiles: ReduceTiles, rows: int) -> Steps:
    n, lowered, threads = arguments.geometry.n, epilogue(arguments.op), tiles.threads // 2
    most = ceil_div(_BLOCKS_EACH * arguments.problem.machine.multiprocessors, rows)
    span = round_up(ceil_div(max(n, 1), most), threads * tiles.walk.run)
    parts = ceil_div(max(n, 1), span)
    arguments.pointers["partial"] = Buffer(WORKSPACE)
    launches = []
    for phase in range(max(passes_of(lowered.stages)) + 2):
        arguments.ints |= {"span": span, "parts": parts, "phase": phase}
        launches.append(arguments.launch("reduce", tiles, blocks=rows * parts, threads=threads))
    return Steps(tuple(launches), round_up(len(lowered.stages) * rows * parts * 8, WORKSPACE_ALIGNMENT), ())
