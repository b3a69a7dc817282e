"""What one problem means, over flat arrays. Its op has no format."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from kgen.errors import index_out_of_range
from kgen.ir.attention import AttentionProblem
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Tensor
from kgen.ir.problem import Problem, Strided
from kgen.ir.program import Program, Step
from kgen.ir.reductions import PARTIAL_SUMS, Combine, RowStage, Stage
from kgen.ir.rows import reads_output
from kgen.reference.attention import AttentionEvaluation
from kgen.reference.program import run_steps
from kgen.reference.quick_blocks import quick_blocks
from kgen.reference.rows import butterflies, first_places, turned_pairs, turns
from kgen.spec.dtypes import I64, DType

Arrays = Mapping[str, np.ndarray]

_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_SKIPPING_NAN = {"max": np.fmax, "min": np.fmin}


def of_nothing(op: Op, role: str) -> float:
    """The scale or zero point of a dynamic grid over no values."""
    return op.output.grid.low if op.output.grid and role == "zero_point" else 1


def check_indices(where: str, indices: np.ndarray, extent: int, wraps: bool = True) -> None:
    least = -extent * wraps
    if indices.size and not least <= indices.item(indices.argmin()) <= indices.item(indices.argmax()) < extent:
        raise index_out_of_range(where, indices[(indices < least) | (indices >= extent)].flat[0], extent)


def converted(values: np.ndarray, dtype: DType) -> np.ndarray:
    """A program's result, as it is stored."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype.numpy)
        if values.dtype.kind == "f" and dtype.is_integer:
            result = np.where(values >= np.float32(dtype.high), np.array(dtype.high, dtype.numpy), result)
    return result


def ordered_sum(values: np.ndarray) -> np.ndarray:
    """Along the last axis, in the order that `Stage` defines."""
    partial = np.zeros((*values.shape[:-1], PARTIAL_SUMS), values.dtype)
    for start in range(0, values.shape[-1], PARTIAL_SUMS):
        run = values[..., start : start + PARTIAL_SUMS]
        partial[..., : run.shape[-1]] += run
    while (half := partial.shape[-1] // 2) > 0:
        partial = partial[..., :half] + partial[..., half:]
    return partial


def evaluation_of(problem: Problem, flats: Arrays) -> "Evaluation | AttentionEvaluation":
    return AttentionEvaluation(problem, flats) if isinstance(problem, AttentionProblem) else Evaluation(problem, flats)


class Evaluation:
    """One problem, with the contiguous array of each slot. Every value has the problem's rank, or broadcasts."""

    def __init__(self, problem: Problem, flats: Arrays) -> None:
        op = problem.op
        self.op, self.problem, self.flats, self.plan = op, problem, flats, epilogue(op)
        self.scalar = np.dtype(np.int64 if op.is_integer else np.float32)
        self.space = (*problem.sizes[:-1], 1) if op.is_gemm else problem.sizes  # of the outputs
        self.known: dict[tuple[str, object], np.ndarray] = {}  # by a step's primitive and detail

    def run(self, error: float = 0.0) -> None:
        """`error` moves each float sum by that share of the sum of the sizes of its products."""
        with np.errstate(all="ignore"):
            if self.op.is_gemm:
                # Below float32's normal range each product is rounded to a fixed step, not to a share of its size.
                shift = self.reach * error + math.copysign(self.problem.k * 2.0**-149, error) if error else 0
                self.finish(self.exact_sums + shift)
                return
            if self.op.index:
                check_indices(self.op.index.name, self.read(self.op.index.name), self.problem.extent)
            if self.op.is_scatter:
                self.scatter()
            else:
                self.store(0, self.results())

    def results(self) -> np.ndarray:
        """Of a map, a reduce or a pool."""
        if self.op.kind == "pool":
            self.pool()
        elif self.op.kind == "reduce":
            self.reduce()
        values = self.evaluate(self.plan.program) if self.plan.program else self.read(self.op.x.name)
        if not self.op.encodes:
            return values
        fmt, part, peak = self.op.encodes
        rows = np.broadcast_to(values, self.problem.sizes)
        return quick_blocks(fmt, rows, self.read(peak) if peak else None)[fmt.parts[part].key]

    def scatter(self) -> None:
        """Rows that go to one place take turns, and a fusion that reads the output is computed again for each turn."""
        y, problem, index = self.op.output, self.problem, self.op.index
        assert index is not None
        view, flat = problem.view(y.name), self.flats[y.name].reshape(-1)
        shape = (*problem.sizes[:-1], 1 if self.op.collapses else problem.width(y.name))
        places = view.offset + self.array(index.name, shape).astype(np.int64) % problem.extent * view.pick
        places = places + sum(
            steps * stride for steps, stride in zip(np.indices(shape, sparse=True), view.strides, strict=True)
        )
        rows, results = places.reshape(-1, shape[-1]), None
        for turn in turns(rows[:, 0]):
            if results is None or reads_output(self.op):
                self.space, self.known["load", y.name] = problem.sizes, flat[places]
                results = np.broadcast_to(converted(self.results(), y.dtype), shape).reshape(rows.shape)
            flat[rows[turn]] = results[turn]

    def array(self, name: str, sizes: tuple[int, ...]) -> np.ndarray:
        """A view, with one element along each axis that it does not vary along."""
        view, sizes = self.problem.view(name), (*sizes[:-1], dict(self.problem.widths).get(name, sizes[-1]))
        shape = tuple(size if stride or not size else 1 for size, stride in zip(sizes, view.strides, strict=True))
        return Strided(shape, view.strides, view.offset).within(self.flats[name])

    def read(self, name: str) -> np.ndarray:
        view, extent = self.problem.view(name), self.problem.extent
        if not view.pick:
            return self.array(name, self.space)
        assert self.op.index is not None
        index = self.read(self.op.index.name).astype(np.int64)
        table = Strided((extent, *self.space), (view.pick, *view.strides), view.offset).within(self.flats[name])
        return np.take_along_axis(table, index[None], axis=0)[0]

    def evaluate(self, program: Program) -> np.ndarray:
        def source(step: Step) -> np.ndarray:
            if step.primitive == "constant":
                return np.full(1, step.detail, self.scalar)
            value = self.known.get((step.primitive, step.detail))
            return (self.read(str(step.detail)) if value is None else value).astype(self.scalar, copy=False)

        return run_steps(program, source)

    def store(self, output: int, values: np.ndarray) -> None:
        slot = self.op.output_slots[output]
        space = self.space if self.space[-1] else (*self.space[:-1], 1)
        self.array(slot.name, space)[...] = converted(values, slot.dtype)

    def start(self, combine: Combine) -> float:
        low, high = (I64.low, I64.high) if self.op.is_integer else (-math.inf, math.inf)
        return {"sum": 0, "max": low, "min": high}[combine]

    def reduce(self) -> None:
        self.known["count", None] = np.full(1, self.problem.n)
        self.known["position", None] = np.arange(self.problem.n)
        for number, stage in enumerate(self.plan.stages):
            values = np.broadcast_to(self.evaluate(stage.program), self.space)
            if isinstance(stage, RowStage):
                result = self.row_function(stage, values)
            elif stage.combine == "sum":
                result = ordered_sum(values)
            else:
                combine = (_SKIPPING_NAN if stage.skips_nan else _COMBINE)[stage.combine]
                result = combine.reduce(values, -1, keepdims=True, initial=self.start(stage.combine))
            self.known["reduced", number] = result
        self.space = (*self.space[:-1], max(self.space[-1], 1))
        for number, program in enumerate(self.plan.grid, 1):
            self.store(number, self.evaluate(program))

    def row_function(self, stage: RowStage, rows: np.ndarray) -> np.ndarray:
        if stage.function == "hadamard":
            return butterflies(rows, stage.block or rows.shape[-1])
        if stage.tables:
            pairs = (*rows.shape[:-1], self.problem.width(stage.tables[0]))
            cos, sin = (np.broadcast_to(self.read(name).astype(self.scalar), pairs) for name in stage.tables)
            return turned_pairs(rows, cos, sin, stage.function == "rope_interleaved")
        count = self.problem.width(self.op.output.name)
        self.space = (*self.space[:-1], count)
        self.known |= {("count", None): np.full(1, count), ("position", None): np.arange(count)}
        places = first_places(rows, count, "top" in stage.function)
        return places if stage.function.startswith("arg") else np.take_along_axis(rows, places, -1)

    def pool(self) -> None:
        [stage], windows = self.plan.stages, self.problem.windows
        assert isinstance(stage, Stage)
        images, *outputs, n = self.space
        inputs = (images, *(window.size for window in windows), n)
        self.known["load", self.op.x.name] = self.array(self.op.x.name, inputs)
        values, start = np.broadcast_to(self.evaluate(stage.program), inputs), self.start(stage.combine)
        total = np.full(self.space, start, self.scalar)
        for _, taken in self.taps(values, start):
            total = _COMBINE[stage.combine](total, taken)
        counts = np.ix_(*(window.counts(size) for window, size in zip(windows, outputs, strict=True)))
        self.known |= {("reduced", 0): total, ("count", None): (counts[0] * counts[1] * counts[2])[..., None]}

    def taps(self, x: np.ndarray, outside: float) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """Each tap, and what it reads of an x whose last axes are depth, height, width and channels."""
        windows, at = self.problem.windows, self.problem.n_axis - 3
        padded = np.full((*x.shape[:-4], *(size + 1 for size in x.shape[-4:-1]), x.shape[-1]), outside, x.dtype)
        padded[..., :-1, :-1, :-1, :] = x
        places = [window.positions(size) for window, size in zip(windows, self.space[at : at + 3], strict=True)]

        for tap in np.ndindex(*(window.taps for window in windows)):
            depth, height, width = np.ix_(*(place[:, t] for place, t in zip(places, tap, strict=True)))
            yield tap, padded[..., depth, height, width, :]

    def centred(self, operand: Tensor, sizes: tuple[int, ...], absolute: bool) -> np.ndarray:
        wide = np.int64 if self.op.sum_type == I64 else np.float64  # which is exact for the sums of bytes
        values = self.array(operand.name, sizes).astype(wide)
        if operand.zero_point:
            values = values - self.array(operand.zero_point.name, sizes).astype(wide)
        return np.broadcast_to(np.abs(values) if absolute else values, sizes)

    @cached_property
    def exact_sums(self) -> np.ndarray:
        return self.sums()

    @cached_property
    def reach(self) -> np.ndarray:
        return np.nan_to_num(self.sums(absolute=True), posinf=0)

    def sums(self, absolute: bool = False) -> np.ndarray:
        """Exact for integers, and in float64 otherwise. With `absolute`, of the sizes of the products."""
        op, windows = self.op, self.problem.windows
        *outer, n, k = self.problem.sizes
        if op.kind == "contraction":
            x = self.centred(op.x, (*outer, 1, k), absolute)[..., 0, :]
            w = self.centred(op.w, (*outer[:-1], 1, n, k), absolute)[..., 0, :, :]
            return (x @ w.swapaxes(-1, -2))[..., None]
        groups, images = outer[:2]
        x = self.centred(op.x, (groups, images, *(window.size for window in windows), 1, k), absolute)[..., 0, :]
        w = self.centred(op.w, (groups, 1, *(window.taps for window in windows), n, k), absolute)[:, 0]
        total = np.zeros((groups, math.prod(outer[1:]), n), x.dtype)
        for tap, taken in self.taps(x, 0):
            total += taken.reshape(groups, total.shape[1], k) @ w[:, tap[0], tap[1], tap[2]].swapaxes(-1, -2)
        return total.reshape(self.space)

    def finish(self, sums: np.ndarray) -> None:
        if self.op.sum_type.is_integer:
            sums = sums.astype(np.int64)
        if self.plan.bias:
            sums = sums + self.read(self.plan.bias.name)
        self.known["sum", None], dtype = sums, self.op.output.dtype
        self.store(0, self.evaluate(self.plan.program) if self.plan.program else np.clip(sums, dtype.low, dtype.high))
