"""The arguments of a strided op's kernel: its loops, and each slot's steps along them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kgen.emitters.cuda.schedule.launches import (
    Argument,
    BufferArgument,
    CudaKernel,
    FieldKind,
    Launch,
    Scalar,
    TensorMap,
    ceil_div,
)
from kgen.emitters.cuda.schedule.strided.problem import StridedCall
from kgen.emitters.cuda.schedule.strided.tiles import StridedTiles, TensorIterator
from kgen.emitters.offsets import Folding
from kgen.errors import TargetError, TensorError
from kgen.ir.axes import roles
from kgen.ir.problem import Problem

MOST_ITEMS = 2**31 - 2**16  # that one launch counts in 32 bits
_MOST_FIELDS, _MAP_FIELDS = 512, 16  # of 8 bytes


class Loop(NamedTuple):
    size: int
    steps: Mapping[str, int]  # by slot
    counts: Mapping[str, int]  # by counter


def divisor(number: int) -> int:
    """The number in the high word, and in the low one the multiplier that divides by it (Granlund and Montgomery)."""
    number = max(number, 1)
    return number << 32 | ((1 << (number - 1).bit_length()) - number << 32) // number + 1


class Arguments:
    """`column` is the axis of the problem that runs lie along."""

    def __init__(self, call: StridedCall, problem: Problem, column: int) -> None:
        self.call, self.op, self.problem, self.column = call, call.op, problem, column
        self.spatial = len(roles(self.op).spatial)
        self.slots = (*self.op.input_slots, *self.op.output_slots)
        self.maps: dict[str, TensorMap] = {}
        self.pointers: dict[str, BufferArgument] = {}
        self.longs: dict[str, Argument] = {}
        self.ints: dict[str, int] = {"n": problem.sizes[column]}
        for slot in self.slots:
            view = problem.view(slot.name)
            self.pointers[f"{slot.name}_data"] = BufferArgument(slot.name, view.offset * slot.dtype.size)
            if not slot.layout and slot in self.op.input_slots:
                self.longs[f"{slot.name}_bits"] = Scalar(slot.name)

    @property
    def spatial_axes(self) -> range:
        end = self.problem.n_axis
        return range(end - self.spatial, end)

    def loop(self, axis: int) -> Loop:
        """Along a spatial axis it is the window's corner that moves, and the operands follow that."""
        steps = {name: view.strides[axis] for name, view in self.problem.views}
        if self.op.kind == "convolution" and 0 < axis < self.problem.n_axis:
            by_channel = {slot.name for slot in self.slots if {*slot.layout} <= {roles(self.op).n}}
            steps = {name: step for name, step in steps.items() if name not in {*by_channel, self.op.w.name}}
        if axis not in self.spatial_axes:
            return Loop(self.problem.sizes[axis], steps, {})
        del steps[self.op.x.name]
        stride = self.problem.windows[axis - self.problem.n_axis].stride
        return Loop(self.problem.sizes[axis], steps, {f"corner{axis - self.spatial_axes[0]}": stride})

    def runs(self, run: int) -> Loop:
        return Loop(ceil_div(self.problem.sizes[self.column], run), {}, {"column": run})

    def count(self, loops: Sequence[Loop]) -> int:
        if (count := math.prod(loop.size for loop in loops)) > MOST_ITEMS:
            raise TensorError(f"{self.op.name} is too large for one call on a GPU. Split its first axis")
        return count

    def iterator(
        self, rows: Sequence[Loop], run: int, along: Sequence[str], batches: Sequence[Loop] = (), **more: Any
    ) -> TensorIterator:
        """Adds the loops, fastest first."""
        loops = [*rows, *batches]
        counters = tuple(sorted({name for loop in loops for name in loop.counts}))
        for place, loop in enumerate(loops):
            self.longs[f"loop{place}"] = divisor(loop.size)
            self.ints |= {f"{name}_by{place}": loop.counts.get(name, 0) for name in counters}
        for name in (slot.name for slot in self.slots if slot.layout):
            self.longs |= {f"{name}_step{place}": loop.steps.get(name, 0) for place, loop in enumerate(loops)}
        for name in along:
            self.longs[f"{name}_across"] = self.problem.view(name).strides[self.column]
        has_gaps = any(window.input_dilation > 1 for window in self.problem.windows)
        if self.spatial:  # the loops over windows are always the same ones
            more["moved"] = tuple(frozenset((*loop.steps, *loop.counts)) for loop in loops)
        self._windows()
        return TensorIterator(
            len(loops), len(rows), run, tuple(along), counters, spatial=self.spatial, has_gaps=has_gaps, **more
        )

    def _windows(self) -> None:
        problem = self.problem
        operands = {"x": self.op.x} | ({"w": self.op.w} if self.op.is_gemm else {})
        for place, axis in enumerate(self.spatial_axes):
            window = problem.windows[axis - problem.n_axis]
            self.longs |= {f"taps{place}": divisor(window.taps), f"gap{place}": divisor(window.input_dilation)}
            self.ints |= {f"{name}{place}": getattr(window, name) for name in ("size", "dilation", "before")}
            if self.op.kind == "pool":
                self.ints[f"margin{place}"] = window.after
                self.ints["counts_padding"] = int(window.counts_padding)
            for role, tensor in operands.items():
                self.longs[f"{role}_pitch{place}"] = problem.view(tensor.name).strides[axis]
        if self.spatial or self.op.is_gemm:
            self.ints["taps"] = math.prod(window.taps for window in problem.windows)
        if self.op.is_gemm:
            self.ints |= {"channels": problem.sizes[-1], "k": problem.k}
            self.longs |= {f"{role}_deeper": problem.view(t.name).strides[-1] for role, t in operands.items()}

    def launch(self, skeleton: str, tiles: StridedTiles, **grid: Any) -> Launch:
        groups: dict[FieldKind, Mapping[str, Argument]] = {"map": self.maps, "pointer": self.pointers}
        groups |= {"long": self.longs, "int": self.ints}
        fields = tuple((name, kind) for kind, group in groups.items() for name in group)
        if len(fields) + _MAP_FIELDS * len(self.maps) > _MOST_FIELDS:
            raise TargetError(f"{self.op.name} has too many tensors and axes for one CUDA kernel. Split its fusion")
        folding = Folding(wide_bias=self.call.wide_bias)
        kernel = CudaKernel(skeleton, self.call.machine.arch, tiles, fields, self.op, folding)
        arguments = {name: value for group in groups.values() for name, value in group.items()}
        return Launch(kernel, arguments, **grid)
