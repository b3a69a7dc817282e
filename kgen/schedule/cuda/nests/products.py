"""The launches of a contraction or a convolution that is summed in tiles."""

import math
from dataclasses import replace

from kgen.ir.axes import roles
from kgen.ir.op import REST, Op, Tensor
from kgen.ir.problem import Choice, Problem, View
from kgen.packing.cuda import padded
from kgen.schedule.cuda import launches as names
from kgen.schedule.cuda.launches import BufferArgument, Launch, LaunchSequence, Scalar, ceil_div, round_up
from kgen.schedule.cuda.nests.arguments import Arguments, Loop, divisor
from kgen.schedule.cuda.nests.problem import StridedCall
from kgen.schedule.cuda.nests.streams import filled, map_launches, with_axis
from kgen.schedule.cuda.nests.tiles import TENSOR_SHAPES, VECTOR, ScalarTiles, TensorTiles
from kgen.spec.dtypes import F16, F32, I64, U8
from kgen.spec.expr import Name

_RUN = 8
_FEW_BATCH_LOOPS = 2
_BY_SIZE = {dtype.size: dtype for dtype in (U8, F16, F32, I64)}


def _copy_of(operand: Tensor) -> Op:
    """One kernel serves all types of a size."""
    dtype, layout = _BY_SIZE[operand.dtype.size], (REST,) if operand.layout else ()
    return Op("restage", "map", (Tensor("x", dtype, layout),), Tensor("y", dtype, layout), Name("x"))


class ProductWriter:
    def __init__(self, call: StridedCall, choice: Choice) -> None:
        self.call, self.op, self.choice, self.problem = call, call.op, choice, call.on_device
        self.launches: list[Launch] = []
        self.workspace_bytes = 0
        self.aligned_slots: list[str] = []
        self.staged: dict[str, BufferArgument] = {}

    def steps(self) -> LaunchSequence:
        x, needs_rows = self.op.x, self.choice.kernel == "tensor" and self.problem.k
        for operand in (x,) if self.call.is_packed else (x, self.op.w):
            if operand is x and self.problem.windows:
                self.aligned_slots += [x.name] if needs_rows and self.call.x_unit > x.dtype.size else []
            elif needs_rows or not operand.layout:  # one with no axes may come by value
                self._in_rows(operand)
        self._multiply()
        return LaunchSequence(tuple(self.launches), self.workspace_bytes, tuple(self.aligned_slots))

    def _reserve(self, size: int) -> BufferArgument:
        start = self.workspace_bytes
        self.workspace_bytes += round_up(size, names.WORKSPACE_ALIGNMENT)
        return BufferArgument(names.WORKSPACE, start)

    def _in_rows(self, operand: Tensor) -> None:
        """Copies the operand into the workspace, unless its terms lie side by side in aligned rows."""
        problem, size = self.problem, operand.dtype.size
        view, sizes = problem.view(operand.name), list(problem.sizes)
        terms = [len(sizes) - 1]
        if problem.windows:
            sizes[2:5], terms = [window.taps for window in problem.windows], [2, 3, 4, *terms]
        rows = [axis for axis, stride in enumerate(view.strides) if stride and axis not in terms]
        strides, count = [0] * len(sizes), 1
        for axis in reversed(terms):
            strides[axis], count = count, count * sizes[axis]
        is_aligned = math.gcd(view.offset, *(view.strides[axis] for axis in rows)) * size % VECTOR == 0
        if (
            operand.layout
            and is_aligned
            and all(view.strides[axis] == strides[axis] or sizes[axis] == 1 for axis in terms)
        ):
            self.aligned_slots.append(operand.name)
            return
        count = padded(count * size) // size
        for axis in reversed(rows):
            strides[axis], count = count, count * sizes[axis]
        axes = rows + terms
        source, target = (tuple(steps[axis] for axis in axes) for steps in (view.strides, strides))
        views = (("x", View(view.offset, (0, *source)[-len(sizes) :])), ("y", View(0, (0, *target)[-len(sizes) :])))
        copy = Problem("map", (1, *(sizes[axis] for axis in axes))[-len(sizes) :], views)
        room = self.staged[operand.name] = self._reserve(count * size)
        places = {"x": BufferArgument(operand.name), "y": room}
        for launch in map_launches(StridedCall(_copy_of(operand), copy, self.call.machine)):
            moved: dict[str, BufferArgument | Scalar] = {
                field: BufferArgument(places[value.name].name, places[value.name].offset + value.offset)
                for field, value in launch.arguments.items()
                if isinstance(value, BufferArgument) and value.name
            }
            moved |= {} if operand.layout else {"x_bits": Scalar(operand.name)}
            self.launches.append(replace(launch, arguments={**launch.arguments, **moved}))
        moved_views = dict(problem.views) | {operand.name: View(0, tuple(strides))}
        self.problem = replace(problem, views=tuple(moved_views.items()))

    def _multiply(self) -> None:
        call, op, problem, kernel = self.call, self.op, self.problem, self.choice.kernel
        arguments = Arguments(call, problem, problem.n_axis)
        arguments.pointers |= {f"{name}_data": room for name, room in self.staged.items()}
        row_axes = [len(call.batch_axes), *arguments.spatial_axes]
        rows = [arguments.loop(axis) for axis in reversed(row_axes)]
        batches = [arguments.loop(axis) for axis in reversed(call.batch_axes)]
        if call.is_folded:
            arguments.pointers["column_sums"] = BufferArgument(names.COLUMN_SUMS)
            strides = call.problem.view(op.w.name).strides  # of the dense [G, N, K]
            counts = ({"weight_row": strides[axis] // max(problem.k, 1)} for axis in reversed(call.batch_axes))
            batches = [loop._replace(counts=count) for loop, count in zip(batches, counts, strict=True)]
        along = dict.fromkeys([op.w.name, op.output.name, *with_axis(op, roles(op).n)])
        run = _RUN if kernel == "tensor" or op.output.dtype.size < 4 else 4
        walk = arguments.walk(rows, run, list(along), batches if problem.windows else filled(batches, _FEW_BATCH_LOOPS))

        shape = self.choice["tile_m"], self.choice["tile_n"]
        tiles: TensorTiles | ScalarTiles
        if kernel == "tensor":
            warps_m, warps_n = next(known[2:] for known in TENSOR_SHAPES if known[:2] == shape)
            tiles = TensorTiles(walk, *shape, op.sum_type.size, warps_m, warps_n, call.x_unit, call.is_folded)
            arguments.longs["per_tap"] = divisor(problem.sizes[-1])
        else:
            tiles = ScalarTiles(walk, *shape, op.sum_type.size)
            arguments.longs["per_tap"] = divisor(ceil_div(problem.sizes[-1], tiles.quad))
        y_strides = problem.view(op.output.name).strides
        rows_first = 0 < abs(y_strides[row_axes[-1]]) < abs(y_strides[problem.n_axis])
        count, split = call.tiles(*shape), self.choice["split"]
        arguments.longs["tiles_m"] = divisor(ceil_div(call.rows, shape[0]))
        arguments.longs |= {"tiles_n": divisor(ceil_div(problem.n, shape[1])), "split": divisor(split)}
        arguments.ints |= {"m": arguments.count(rows), "stages": call.stages(kernel), "rows_first": int(rows_first)}
        arguments.ints["parts"] = 0
        arguments.pointers["partial"] = (
            self._reserve(count * split * tiles.sum_bytes) if split > 1 else BufferArgument(None)
        )
        grid = {"threads": tiles.threads, "shared_bytes": tiles.shared_bytes}
        blocks = arguments.count([Loop(count * split, {}, {})])
        self.launches.append(arguments.launch(kernel, tiles, blocks=blocks, **grid))
        if split > 1:  # the same kernel adds up the parts
            arguments.longs["split"] = divisor(1)
            arguments.ints["parts"] = split
            self.launches.append(arguments.launch(kernel, tiles, blocks=count, **grid))
