"""Plans a IteratorPlan: which axis runs along the lanes, how large a tile is, and how each slot reaches the kernel."""

from collections.abc import Sequence

from kgen.emitters.c.isa import Isa
from kgen.emitters.c.iterator_record import (
    GANG,
    PARTIAL_BYTES,
    PIECE_BYTES,
    REDUCED_ROWS,
    job_of,
    parts,
)
from kgen.emitters.c.records import IteratorJob, IteratorOperand, IteratorWindow, Job, Way, Work, aligned
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.passes import as_pool, operand_slots, passes_of
from kgen.ir.problem import MAX_AXES, MatrixShape, Problem, View, Window
from kgen.ir.reductions import PARTIAL_SUMS

_TILE_ELEMENTS = 1 << 14
_COPIED_BYTES = 24 << 10  # of a tile that passes through scratch, so that it stays in the first-level cache
_COPIED_SIDE = 64
_POOLED_COLUMNS = 256


def as_iterated(op: Op, shape: MatrixShape | Problem) -> tuple[Op, Problem]:
    """An elementwise op as a nest of dense matrices."""
    if isinstance(shape, Problem):
        return op, shape
    m, n, _ = shape
    slots = (*op.input_slots, *op.output_slots)
    if all(len(slot.layout) != 1 for slot in slots):  # nothing tells one row from the next
        m, n = 1, m * n
    strides = {(): (0, 0), ("M",): (1, 0), ("N",): (0, 1), ("M", "N"): (n, 1)}
    return op, Problem(op, (m, n), tuple((slot.name, View(0, strides[slot.layout])) for slot in slots))


def nanoseconds(op: Op, problem: Problem, isa: Isa) -> float:
    """On one core, roughly."""
    elements, passes = problem.m * max(problem.n, 1), passes_of(op)
    steps = 4 if _is_tabled(op, problem, isa) else passes.steps + passes.tap_steps * problem.k
    return elements * ((4 + steps) / (12 * isa.lanes) + (op.x.dtype.size + op.output.dtype.size) / 80)


def iterator_for(op: Op, problem: Problem, isa: Isa, threads: int) -> Job:
    return _Planner(op, problem, isa).iterator(threads)


def pooled(op: Op, problem: Problem, isa: Isa) -> Problem | None:
    """For `as_pool`, if that suits these strides: the elements of x lie side by side along an axis that is kept."""
    sizes, strides = problem.sizes, problem.view(op.x.name).strides
    *kept, reduced = range(len(sizes))
    channels = next((axis for axis in kept if strides[axis] == 1 and sizes[axis] >= isa.lanes), None)
    if channels is None or not as_pool(op) or strides[reduced] == 1 or len(kept) > 4 or not problem.n:
        return None
    axes = [*[None] * (4 - len(kept)), *(axis for axis in kept if axis != channels), reduced, channels]
    views = tuple(
        (name, View(view.offset, tuple(0 if axis is None else view.strides[axis] for axis in axes)))
        for name, view in problem.views
    )
    outputs = tuple(1 if axis is None or axis == reduced else sizes[axis] for axis in axes)
    windows = Window(outputs[1]), Window(outputs[2]), Window(problem.n, problem.n)
    return Problem(op, outputs, views, windows)


def _even(total: int, most: int, unit: int = 1) -> int:
    """The multiple of `unit` that cuts `total` into the fewest and most equal parts of about `most`."""
    return parts(parts(total, parts(total, max(most, unit))), unit) * unit


def _is_tabled(op: Op, problem: Problem, isa: Isa) -> bool:
    if op.kind != "map" or op.x.dtype.size > 1 or problem.m * problem.n < 1024 or not op.x.layout:
        return False
    if not epilogue(op).program or any(problem.varies(slot.name) for slot in op.input_slots[1:]):
        return False
    # Wider results are looked up one at a time.
    return op.output.dtype.size == 1 or passes_of(op).steps > 4 * isa.lanes


class _Planner:
    def __init__(self, op: Op, problem: Problem, isa: Isa) -> None:
        self.op, self.problem, self.lanes, self.passes = op, problem, isa.lanes, passes_of(op)
        self.slots = operand_slots(op)
        is_copy = epilogue(op).program is None
        self.work = Work.COPY if is_copy else Work.TABLE if _is_tabled(op, problem, isa) else Work.KERNEL
        self.axes = self._axes()
        self.columns, self.rows = (problem.sizes[axis] for axis in self.axes[:2])

    def _views(self) -> list[View]:
        return [self.problem.view(slot.name) for slot in self.slots]

    def _axes(self) -> list[int]:
        """The problem's, as columns, rows and the rest."""
        sizes = self.problem.sizes
        inner_first = list(reversed(range(len(sizes))))
        if self.op.kind == "pool":
            return inner_first
        columns = inner_first[0]
        if self.op.kind == "map" and self.work != Work.COPY:
            columns = min(inner_first, key=self._cost)
        others = [axis for axis in inner_first if axis != columns]
        crossed = [view for view in self._views() if view.strides[columns] not in (0, 1)]
        turning = [axis for view in crossed for axis in others if view.strides[axis] == 1]
        ample = [axis for axis in others if sizes[axis] * sizes[columns] >= 1024]
        rows = next(iter(turning + ample), max(others, key=sizes.__getitem__))
        return [columns, rows, *(axis for axis in others if axis != rows)]

    def _cost(self, axis: int) -> float:
        """Of an element, in cycles, if columns run along this axis."""
        size = self.problem.sizes[axis]
        cost = (self.passes.steps / 3 * parts(size, self.lanes) + 4) / size
        for slot, view in zip(self.slots, self._views(), strict=True):
            stride = view.strides[axis]
            if not any(view.strides) and not view.pick:
                continue
            if view.pick and self.op.index and self.problem.view(self.op.index.name).strides[axis]:
                cost += 3
            elif stride not in (0, 1):
                sides = [n for n, step in zip(self.problem.sizes, view.strides, strict=True) if step == 1]
                cost += 0.25 if sides and min(size, *sides) * slot.dtype.size >= PIECE_BYTES else 1
            elif size < self.lanes or not stride:
                cost += 4 / size
        return cost

    def _way(self, slot: Slot) -> Way:
        op, view = self.op, self.problem.view(slot.name)
        stride, is_short = view.strides[self.axes[0]], self.columns < self.lanes
        if view.pick:
            return Way.PICKED
        if self.work == Work.COPY or slot.name not in self.passes.streamed:
            return Way.IN_PLACE
        lies_well = stride == 1 and not is_short
        if op.kind == "pool" and slot == op.x.slot:
            return Way.POOLED if lies_well else Way.POOLED_COPY
        if lies_well:
            return Way.IN_PLACE
        if slot == op.output.slot:
            return Way.WRITTEN
        return Way.COPIED if stride or slot == op.x.slot else Way.REPEATED

    def _tile(self, ways: Sequence[Way], threads: int) -> tuple[int, int]:
        rows, columns, lanes = self.rows, max(self.columns, 1), self.lanes
        strides = [view.strides[self.axes[0]] for view in self._views()]
        is_transposed = any(stride not in (0, 1) for stride in strides)
        copies = [slot for slot, way in zip(self.slots, ways, strict=True) if way not in (Way.IN_PLACE, Way.REPEATED)]
        room = _TILE_ELEMENTS
        if copies or is_transposed or self.op.kind == "reduce":
            moving = [slot for slot in self.slots if "M" in self.problem.varies(slot.name)]
            passing = moving if self.op.kind == "reduce" else copies or self.slots[:1]
            size = sum(slot.dtype.size for slot in passing if slot.name in self.passes.streamed) + 4 * self.passes.kept
            room = _COPIED_BYTES // max(size, 1)
        room = min(room, parts(self.problem.m * max(self.problem.n, lanes), threads * threads))
        if self.work == Work.PARTS:
            return 1, _even(columns, parts(columns, 2 * threads), GANG * lanes)
        if self.op.kind == "reduce":
            least = PIECE_BYTES // self.op.x.dtype.size if is_transposed else 1
            return min(rows, max(least, min(REDUCED_ROWS, room // columns) // least * least)), columns
        most = _POOLED_COLUMNS if self.op.kind == "pool" else room // min(rows, _COPIED_SIDE) if is_transposed else room
        across = min(columns, _even(columns, most, GANG * lanes))
        down = min(
            room // (across if self.work == Work.COPY else max(across, lanes)),
            _COPIED_BYTES // (4 * GANG * lanes) if Way.REPEATED in ways else room,
        )
        return min(rows, _even(rows, down, PIECE_BYTES if is_transposed else 1)), across

    def iterator(self, threads: int) -> Job:
        op, problem, lanes = self.op, self.problem, self.lanes
        if threads > 1 and problem.m == 1 and self.passes.has_parts and problem.n >= _TILE_ELEMENTS:
            self.work = Work.PARTS
        ways = [self._way(slot) for slot in self.slots]
        rows, columns = self._tile(ways, threads)
        column_tiles = max(1, parts(self.columns - lanes + 1, columns))
        widest = max(columns, self.columns - (column_tiles - 1) * columns, lanes)
        used, operands = aligned(8 * 4 * len(self.slots)), []  # first come the tables that the kernel gets
        for slot, way, view in zip(self.slots, ways, self._views(), strict=True):
            size = slot.dtype.size
            strides = [view.strides[axis] * size for axis in self.axes] + [0] * (MAX_AXES - len(self.axes))
            pitch, count = parts(GANG * lanes if way == Way.REPEATED else widest, lanes) * lanes * size, rows
            if way in (Way.POOLED, Way.POOLED_COPY):
                strides[1:4] = 0, 0, 0
                count = _pooled_rows(problem.windows, rows)
            elif way in (Way.REPEATED, Way.COPIED) and not strides[1]:
                count = 1
            if way in (Way.IN_PLACE, Way.POOLED) or self.work == Work.COPY:
                count = 0
            used += aligned(lanes * size) * bool(count)  # a short row's vector starts before it
            operands.append(
                IteratorOperand(way, size, view.offset * size, view.pick * size, used, pitch, tuple(strides))
            )
            used += aligned(count * pitch)
        kept_pitch = (parts(widest, lanes) + 1) * lanes
        own = PARTIAL_BYTES + self.passes.kept * rows * kept_pitch * (8 if op.is_integer else 4)
        own += 8 * (8 + 3 * rows) * (op.kind == "pool") + 256 * op.output.dtype.size * (self.work == Work.TABLE)
        own += 4 * PARTIAL_SUMS * GANG * lanes * (op.kind != problem.kind == "reduce")
        tiling = IteratorJob(
            None,
            None,
            self.work,
            len(operands),
            rows,
            columns,
            parts(self.rows, rows),
            column_tiles,
            operand_slots(op).index(op.index.slot) if op.index else 0,
            problem.extent,
            used,
            kept_pitch,
            aligned(used + own),
            (*(problem.sizes[axis] for axis in self.axes), *(1,) * (MAX_AXES - len(self.axes))),
            *self._slides(),
            tuple(operands),
        )
        return job_of(tiling, threads)

    def _slides(self) -> tuple[IteratorWindow, ...]:
        """Width, height and depth."""
        steps = [self.problem.view(self.op.x.name).strides[axis] * self.op.x.dtype.size for axis in self.axes[1:]]
        slides = (
            IteratorWindow(
                w.size, w.taps, w.stride, w.dilation, w.before, w.counts_padding * (w.before + w.size + w.after), step
            )
            for w, step in zip(reversed(self.problem.windows), steps, strict=False)
        )
        return tuple(slides) or (IteratorWindow(),) * 3


def _pooled_rows(windows: Sequence[Window], rows: int) -> int:
    """The positions of x that this many outputs of one line read, at most."""
    depth, height, width = windows
    span = min(width.size, (rows - 1) * width.stride + (width.taps - 1) * width.dilation + 1)
    return min(depth.taps, depth.size) * min(height.taps, height.size) * span
