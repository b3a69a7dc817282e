"""The launch of a convolution whose groups are too small for tiles. Its columns are the groups."""

from kgen.emitters.cuda.schedule.launches import COLUMN_SUMS, BufferArgument, LaunchSequence, ceil_div
from kgen.emitters.cuda.schedule.strided.arguments import Arguments, Loop, divisor
from kgen.emitters.cuda.schedule.strided.problem import StridedCall
from kgen.emitters.cuda.schedule.strided.streams import in_thread_order, launch_runs, runs_are_aligned, with_axis
from kgen.emitters.cuda.schedule.strided.tiles import VECTOR, DepthwiseTiles
from kgen.ir.axes import roles
from kgen.ir.problem import Choice, Window
from kgen.spec.dtypes import I64

_BUSY_OUTPUTS = 4096  # for each multiprocessor
_MOST_TAPS = 7  # of a line, whose weights stay in registers


def _line_of(window: Window) -> tuple[int, int]:
    """Its taps, and the stride in taps. Where neighbouring windows share no elements, each tap is a line."""
    stride, rest = divmod(window.stride, window.dilation)
    is_shared = not rest and stride < window.taps <= _MOST_TAPS and window.input_dilation == 1
    return (window.taps, stride) if is_shared else (1, 1)


def depthwise_choices(call: StridedCall) -> list[Choice]:
    """The better first. More pixels to a thread save instructions, once there are threads enough."""
    op = call.op
    run = 8 if op.x.dtype.size <= 2 and op.sum_type != I64 else 4
    is_large = call.problem.m >= _BUSY_OUTPUTS * call.machine.multiprocessors
    return [Choice.of("depthwise", pixels=pixels, run=run) for pixels in ((4, 7, 1) if is_large else (1, 4))]


def depthwise_steps(call: StridedCall, choice: Choice) -> LaunchSequence:
    op, problem, pixels, run = call.op, call.on_device, choice["pixels"], choice["run"]
    arguments, window = Arguments(call, problem, 0), problem.windows[-1]
    loops = in_thread_order(arguments, [1, *arguments.spatial_axes], run)
    along = arguments.loop(arguments.spatial_axes[-1])
    [corner] = along.counts
    steps = {name: step * pixels for name, step in along.steps.items()}
    counts = {corner: window.stride * pixels, "pixel": pixels}
    loops[loops.index(along)] = Loop(ceil_div(along.size, pixels), steps, counts)
    outputs = arguments.loop(problem.n_axis)
    if call.is_folded:
        arguments.pointers["column_sums"] = BufferArgument(COLUMN_SUMS)
        outputs = outputs._replace(counts={"weight_row": problem.sizes[0]})
    loops.insert(1, outputs)

    taps, stride = _line_of(window)
    lines, spacing = problem.k // taps, window.stride // stride
    arguments.ints |= {"pixels": along.size, "lines": lines, "spacing": spacing}
    arguments.longs |= {f"{slot.name}_next": along.steps.get(slot.name, 0) for slot in arguments.slots if slot.layout}
    arguments.longs["x_spacing"] = spacing * problem.view(op.x.name).strides[problem.n_axis - 1]
    arguments.longs["per_tap"] = divisor(problem.sizes[-1])
    # dp4a sums four lines at once. Three cost fewer loads and permutations.
    at_once = 1 if not call.is_folded else 3 if ceil_div(lines, 3) == ceil_div(lines, 4) else 4

    iterator = arguments.iterator(loops, run, [op.x.name, *with_axis(op, roles(op).n)])
    can_read_padding = (op.x.dtype.size == 1 or not op.x.zero_point) and run * op.x.dtype.size <= VECTOR
    is_plain = call.is_packed and problem.sizes[-1] == 1 and not iterator.has_gaps
    is_aligned = is_plain and can_read_padding and runs_are_aligned(problem, op.x, 0, run)
    tiles = DepthwiseTiles(iterator, is_aligned, call.is_folded, pixels, taps, stride, at_once, lines == at_once)
    return LaunchSequence((launch_runs(arguments, "strided/depthwise", tiles, loops),), 0, (op.x.name,) * is_aligned)
