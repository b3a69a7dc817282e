"""The launches of a contraction or a convolution that is summed in tiles."""

import math
from dataclasses import replace

from kgen.packing.cuda import padded
from kgen.schedule.choice import Choice
from kgen.schedule.cuda import launches as names
from kgen.schedule.cuda.launches import Buffer, Launch, Scalar, Steps, ceil_div, round_up
from kgen.schedule.cuda.nests.arguments import Arguments, Loop, divisor
from kgen.schedule.cuda.nests.problem import NestProblem
from kgen.schedule.cuda.nests.streams import filled, map_launches, with_axis
from kgen.schedule.cuda.nests.tiles import TENSOR_SHAPES, VECTOR, ScalarTiles, TensorTiles
from kgen.spec.axes import roles
from kgen.spec.dtypes import F16, F32, I64, U8
from kgen.spec.expr import Name
from kgen.spec.geometry import Geometry, View
from kgen.spec.op import REST, Op, Tensor

_RUN = 8
_FEW_BATCH_LOOPS = 2
_BY_SIZE = {dtype.size: dtype for dtype in (U8, F16, F32, I64)}


def _copy_of(operand: Tensor) -> Op:
    """One kernel serves all types of a size."""
    dtype, layout = _BY_SIZE[operand.dtype.size], (REST,) if operand.layout else ()
    return Op("restage", "map", (Tensor("x", dtype, layout),), Tensor("y", dtype, layout), Name("x"))


class ProductWriter:
    def __init__(self, problem: NestProblem, choice: Choice) -> None:
        self.problem, self.op, self.choice, self.geometry = problem, problem.op, choice, problem.on_device
        self.launches: list[Launch] = []
        self.workspace_bytes = 0
        self.aligned_slots: list[str] = []
        self.staged: dict[str, Buffer] = {}

    def steps(self) -> Steps:
        x, needs_rows = self.op.x, self.choice.kernel == "tensor" and self.geometry.k
        for operand in (x,) if self.problem.is_packed else (x, self.op.w):
            if operand is x and self.geometry.windows:
                self.aligned_slots += [x.name] if needs_rows and self.problem.x_unit > x.dtype.size else []
            elif needs_rows or not operand.layout:  # one with no axes may come by value
                self._in_rows(operand)
        self._multiply()
        return Steps(tuple(self.launches), self.workspace_bytes, tuple(self.aligned_slots))

    def _reserve(self, size: int) -> Buffer:
        start = self.workspace_bytes
        self.workspace_bytes += round_up(size, names.WORKSPACE_ALIGNMENT)
        return Buffer(names.WORKSPACE, start)

    def _in_rows(self, operand: Tensor) -> None:
        """Copies the operand into the workspace, unless its terms lie side by side in aligned rows."""
        geometry, size = self.geometry, operand.dtype.size
        view, sizes = geometry.view(operand.name), list(geometry.sizes)
        terms = [len(sizes) - 1]
        if geometry.windows:
            sizes[2:5], terms = [window.taps for window in geometry.windows], [2, 3, 4, *terms]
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
        copy = Geometry("map", (1, *(sizes[axis] for axis in axes))[-len(sizes) :], views)
        room = self.staged[operand.name] = self._reserve(count * size)
        places = {"x": Buffer(operand.name), "y": room}
        for launch in map_launches(NestProblem(_copy_of(operand), copy, self.problem.machine)):
            moved: dict[str, Buffer | Scalar] = {
                field: Buffer(places[value.name].name, places[value.name].offset + value.offset)
                for field, value in launch.arguments.items()
                if isinstance(value, Buffer) and value.name
            }
            moved |= {} if operand.layout else {"x_bits": Scalar(operand.name)}
            self.launches.append(replace(launch, arguments={**launch.arguments, **moved}))
        moved_views = dict(geometry.views) | {operand.name: View(0, tuple(strides))}
        self.geometry = replace(geometry, views=tuple(moved_views.items()))

    def _multiply(self) -> None:
        problem, op, geometry, kernel = self.problem, self.op, self.geometry, self.choice.kernel
        arguments = Arguments(problem, geometry, geometry.n_axis)
        arguments.pointers |= {f"{name}_data": room for name, room in self.staged.items()}
        row_axes = [len(problem.batch_axes), *arguments.spatial_axes]
        rows = [arguments.loop(axis) for axis in reversed(row_axes)]
        batches = [arguments.loop(axis) for axis in reversed(problem.batch_axes)]
        if problem.is_folded:
            arguments.pointers["column_sums"] = Buffer(names.COLUMN_SUMS)
            strides = problem.geometry.view(op.w.name).strides  # of the dense [G, N, K]
            counts = ({"weight_row": strides[axis] // max(geometry.k, 1)} for axis in reversed(problem.batch_axes))
            batches = [loop._replace(counts=count) for loop, count in zip(batches, counts, strict=True)]
        along = dict.fromkeys([op.w.name, op.output.name, *with_axis(op, roles(op).n)])
        run = _RUN if kernel == "tensor" or op.output.dtype.size < 4 else 4
        walk = arguments.walk(
            rows, run, list(along), batches if geometry.windows else filled(batches, _FEW_BATCH_LOOPS)
        )

        shape = self.choice["tile_m"], self.choice["tile_n"]
        tiles: TensorTiles | ScalarTiles
        if kernel == "tensor":
            warps_m, warps_n = next(known[2:] for known in TENSOR_SHAPES if known[:2] == shape)
            tiles = TensorTiles(walk, *shape, op.sum_type.size, warps_m, warps_n, problem.x_unit, problem.is_folded)
            arguments.longs["per_tap"] = divisor(geometry.sizes[-1])
        else:
            tiles = ScalarTiles(walk, *shape, op.sum_type.size)
            arguments.longs["per_tap"] = divisor(ceil_div(geometry.sizes[-1], tiles.quad))
        y_strides = geometry.view(op.output.name).strides
        rows_first = 0 < abs(y_strides[row_axes[-1]]) < abs(y_strides[geometry.n_axis])
        count, split = problem.tiles(*shape), self.choice["split"]
        arguments.longs["tiles_m"] = divisor(ceil_div(problem.rows, shape[0]))
        arguments.longs |= {"tiles_n": divisor(ceil_div(geometry.n, shape[1])), "split": divisor(split)}
        arguments.ints |= {"m": arguments.count(rows), "stages": problem.stages(kernel), "rows_first": int(rows_first)}
        arguments.ints["parts"] = 0
        arguments.pointers["partial"] = self._reserve(count * split * tiles.sum_bytes) if split > 1 else Buffer(None)
        grid = {"threads": tiles.threads, "shared_bytes": tiles.shared_bytes}
        blocks = arguments.count([Loop(count * split, {}, {})])
        self.launches.append(arguments.launch(kernel, tiles, blocks=blocks, **grid))
        if split > 1:  # the same kernel adds up the parts
            arguments.longs["split"] = divisor(1)
            arguments.ints["parts"] = split
            self.launches.append(arguments.launch(kernel, tiles, blocks=count, **grid))
