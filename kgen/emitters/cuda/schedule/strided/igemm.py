"""The launches of a contraction or a convolution that is summed in tiles."""

import math
from dataclasses import replace
from typing import Any

from kgen.emitters.cuda.packing.dense import padded
from kgen.emitters.cuda.schedule import launches as names
from kgen.emitters.cuda.schedule.launches import (
    BufferArgument,
    LaunchSequence,
    LaunchWriter,
    Scalar,
    TensorMap,
    ceil_div,
)
from kgen.emitters.cuda.schedule.strided.arguments import Arguments, Loop, divisor
from kgen.emitters.cuda.schedule.strided.problem import StridedCall, reach
from kgen.emitters.cuda.schedule.strided.rows import even_step, rows_of_w, rows_of_x, x_suits_tma
from kgen.emitters.cuda.schedule.strided.streams import filled, map_launches, with_axis
from kgen.emitters.cuda.schedule.strided.tiles import (
    MMA_STAGES,
    TENSOR_SHAPES,
    VECTOR,
    ImplicitMmaTiles,
    ImplicitWgmmaTiles,
    ScalarTiles,
    TensorIterator,
)
from kgen.emitters.cuda.schedule.tiles import RUN
from kgen.ir.axes import roles
from kgen.ir.op import REST, Op, Tensor
from kgen.ir.problem import Choice, Problem, View
from kgen.spec.dtypes import F16, F32, I64, U8
from kgen.spec.expr import Name

_FEW_BATCH_LOOPS = 2
_BY_SIZE = {dtype.size: dtype for dtype in (U8, F16, F32, I64)}


def _copy_of(operand: Tensor) -> Op:
    """One kernel serves all types of a size."""
    dtype, layout = _BY_SIZE[operand.dtype.size], (REST,) if operand.layout else ()
    return Op("restage", "map", (Tensor("x", dtype, layout),), (Tensor("y", dtype, layout),), (Name("x"),))


def implicit_tiles(
    call: StridedCall, choice: Choice, iterator: TensorIterator
) -> ImplicitMmaTiles | ImplicitWgmmaTiles:
    op, shape = call.op, (choice["tile_m"], choice["tile_n"])
    common: dict[str, Any] = {"x_type": op.x.dtype, "w_type": op.w.dtype, "tile_m": shape[0], "tile_n": shape[1]}
    common |= {"iterator": iterator, "sum_size": op.sum_type.size, "folded": call.is_folded, "unit": call.x_unit}
    common["is_wide"] = not call.bounds_fit(is_wide=False)
    if choice.kernel == "tensor":
        warps_m, warps_n = next(known[2:] for known in TENSOR_SHAPES if known[:2] == shape)
        return ImplicitMmaTiles(**common, stages=MMA_STAGES, warps_m=warps_m, warps_n=warps_n)
    if x_suits_tma(call):
        common["unit"] = 0
    common |= {"stages": choice["stages"], "blocks": choice["blocks"], "warps_m": choice["warps"], "warps_n": 1}
    return ImplicitWgmmaTiles(**common, cluster=1, constant_weights=call.is_packed)


class IgemmWriter(LaunchWriter):
    def __init__(self, call: StridedCall, choice: Choice) -> None:
        super().__init__()
        self.call, self.op, self.choice, self.problem = call, call.op, choice, call.on_device
        self.staged: dict[str, BufferArgument] = {}

    def write(self) -> LaunchSequence:
        x, needs_rows = self.op.x, self.choice.kernel != "scalar" and self.problem.k
        for operand in (x,) if self.call.is_packed else (x, self.op.w):
            if operand is x and self.problem.windows:
                self.aligned_slots += [x.name] if needs_rows and self.call.x_unit > x.dtype.size else []
            elif needs_rows or not operand.layout:  # one with no axes may come by value
                self._in_rows(operand)
        self._multiply()
        return self.sequence()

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
        if self.choice.kernel == "wgmma" and operand is self.op.w:
            is_aligned &= rows_of_w(problem, operand.name, count) is not None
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
        copy = Problem(_copy_of(operand), (1, *(sizes[axis] for axis in axes))[-len(sizes) :], views)
        buffer = self.staged[operand.name] = self.reserve(count * size)
        places = {"x": BufferArgument(operand.name), "y": buffer}
        for launch in map_launches(StridedCall(copy.op, copy, self.call.machine)):
            moved: dict[str, BufferArgument | Scalar] = {
                field: BufferArgument(places[value.name].name, places[value.name].offset + value.offset)
                for field, value in launch.arguments.items()
                if isinstance(value, BufferArgument) and value.name
            }
            moved |= {} if operand.layout else {"x_bits": Scalar(operand.name)}
            self.steps.append(replace(launch, arguments={**launch.arguments, **moved}))
        moved_views = dict(problem.views) | {operand.name: View(0, tuple(strides))}
        self.problem = replace(problem, views=tuple(moved_views.items()))

    def _multiply(self) -> None:
        call, op, problem, kernel = self.call, self.op, self.problem, self.choice.kernel
        arguments = Arguments(call, problem, problem.n_axis)
        arguments.pointers |= {f"{name}_data": buffer for name, buffer in self.staged.items()}
        if call.is_folded:
            arguments.pointers["column_sums"] = BufferArgument(names.COLUMN_SUMS)
        rows = [arguments.loop(axis) for axis in reversed([len(call.batch_axes), *arguments.spatial_axes])]
        batches = [self._batch(arguments, axis) for axis in reversed(call.batch_axes)]
        along = dict.fromkeys([op.w.name, op.output.name, *with_axis(op, roles(op).n)])
        run = RUN if kernel != "scalar" or op.output.dtype.size < 4 else 4
        iterator = arguments.iterator(
            rows, run, list(along), batches if problem.windows else filled(batches, _FEW_BATCH_LOOPS)
        )
        self._space_rows(arguments)

        shape = self.choice["tile_m"], self.choice["tile_n"]
        arguments.longs["tiles_m"] = divisor(ceil_div(call.rows, shape[0]))
        arguments.longs["tiles_n"] = divisor(ceil_div(problem.n, shape[1]))
        arguments.ints |= {"m": arguments.count(rows), "stages": call.stages(kernel)}
        if kernel == "scalar":
            arguments.longs["per_tap"] = divisor(ceil_div(problem.sizes[-1], ScalarTiles.kr))
            self._launch_tiles(arguments, "strided/scalar", ScalarTiles(iterator, *shape, op.sum_type.size))
            return
        arguments.longs["per_tap"] = divisor(problem.sizes[-1])
        for place, axis in enumerate(arguments.spatial_axes):
            window = problem.windows[axis - problem.n_axis]
            lift = ceil_div(max(window.before, 0), window.input_dilation)
            arguments.ints |= {f"reach{place}": reach(window), f"lift{place}": lift}
        tiles = implicit_tiles(call, self.choice, iterator)
        if isinstance(tiles, ImplicitMmaTiles):
            self._launch_tiles(arguments, "mma", tiles)
        else:
            self._launch_resident(arguments, tiles)

    @property
    def _pitch(self) -> int:
        """The elements from row to row, in packed weights and in what TMA reads."""
        size = self.op.w.dtype.size
        return padded(self.problem.k * size) // size

    def _batch(self, arguments: Arguments, axis: int) -> Loop:
        """With counters for the batch's first row in each operand, where that is one matrix."""
        loop, is_wgmma, counts = arguments.loop(axis), self.choice.kernel == "wgmma", {}
        if is_wgmma or self.call.is_folded:
            counts["weight_row"] = loop.steps[self.op.w.name] // self._pitch
        if is_wgmma and x_suits_tma(self.call):
            counts["x_row"] = loop.steps[self.op.x.name] // self._pitch
        return loop._replace(counts=counts)

    def _space_rows(self, arguments: Arguments) -> None:
        """Spares the epilogue its divisions if rows lie evenly spaced in all that it touches."""
        steps = {
            f"{slot.name}_next": even_step(self.problem, self.problem.view(slot.name).strides)
            for slot in arguments.slots
            if slot.layout and slot not in (self.op.x.slot, self.op.w.slot)
        }
        arguments.longs |= {name: step or 0 for name, step in steps.items()}
        arguments.ints["rows_are_even"] = int(None not in steps.values())

    def _launch_tiles(self, arguments: Arguments, skeleton: str, tiles: ImplicitMmaTiles | ScalarTiles) -> None:
        """A block to each split-K slice of each tile."""
        count, split = self.call.tiles(tiles.tile_m, tiles.tile_n), self.choice["split"]
        arguments.longs["split"] = divisor(split)
        arguments.ints |= {"rows_first": int(self.call.rows_first), "k_slices": 0}
        arguments.pointers["partial"] = (
            self.reserve(count * split * tiles.sum_bytes) if split > 1 else BufferArgument(None)
        )
        grid = {"threads": tiles.threads, "shared_bytes": tiles.shared_bytes}
        blocks = arguments.count([Loop(count * split, {}, {})])
        self.steps.append(arguments.launch(skeleton, tiles, blocks=blocks, **grid))
        if split > 1:  # the same kernel adds up the split-K slices
            arguments.longs["split"] = divisor(1)
            arguments.ints["k_slices"] = split
            self.steps.append(arguments.launch(skeleton, tiles, blocks=count, **grid))

    def _launch_resident(self, arguments: Arguments, tiles: ImplicitWgmmaTiles) -> None:
        """As many blocks as fit at once, which take tile after tile."""
        x, w, problem = self.op.x, self.op.w, self.problem

        def matrix(operand: Tensor, rows: int | None, box_rows: int) -> TensorMap:
            assert rows
            return TensorMap(arguments.pointers[f"{operand.name}_data"], rows, self._pitch * w.dtype.size, box_rows)

        arguments.maps["w"] = matrix(w, rows_of_w(problem, w.name, self._pitch), tiles.tile_n)
        if not tiles.unit:
            box_rows = arguments.ints["box_rows"] = min(tiles.tile_m, self.call.rows)
            arguments.maps["x"] = matrix(x, rows_of_x(problem, x.name), box_rows)
        count = self.call.tiles(tiles.tile_m, tiles.tile_n)
        items = arguments.ints["items"] = arguments.count([Loop(count, {}, {})])
        grid = {"blocks": items, "threads": tiles.threads, "shared_bytes": tiles.shared_bytes, "persistent": True}
        self.steps.append(arguments.launch("wgmma", tiles, **grid))
