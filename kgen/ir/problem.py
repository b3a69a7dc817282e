"""One call of a primitive op: its loops, and where each slot's elements lie in them.

| kind        | `sizes`                                                       |
| contraction | (*batches, m, n, k), with at least one batch                  |
| the same, fused | (tokens, slots, n, k), where n counts the columns of all weights. It has `shapes` and no `views` |
| convolution | (groups, images, depth, height, width, n, k), within a group  |
| pool        | (images, depth, height, width, n)                             |
| map         | (*rows, n), with at least one of rows. The output's closest elements are along n |
| reduce      | (*rows, n), with at least one of rows. n is reduced           |
| a scatter   | the same. The loops of the index come last among the rows, in the order in which they are written |

A slot's element at some indices is at `offset + sum(index * stride)` in its flat array. A stride may be 0 or negative.
Depth, height and width count the output's positions; along them x is indexed by its own position, and w by the tap.
Axes that can be merged have been, and an axis of one element has strides of 0 unless a window slides along it.

A problem that is bound for all sizes has a `Dim` for some of its numbers, and `at` gives those their values.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kgen.ir.dims import nominal, shape_of, size_of
from kgen.ir.op import Kind, Op

Size = Any  # an int wherever a kernel is planned or run, and until then a Dim

MAX_AXES = 8  # of a problem's `sizes`


class Strided(NamedTuple):
    """A tensor within a flat array, in elements."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @staticmethod
    def dense(shape: Sequence[Size]) -> Strided:
        return Strided(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @staticmethod
    def stored(shape: Sequence[Size], order: Sequence[int]) -> Strided:
        """Dense, with its axes in memory in this order, slowest first."""
        strides = Strided.dense([shape[axis] for axis in order]).strides
        return Strided(tuple(shape), tuple(strides[list(order).index(axis)] for axis in range(len(shape))))

    def within(self, flat: np.ndarray) -> np.ndarray:
        """The tensor, as a view of a contiguous array."""
        flat, size = flat.reshape(-1), flat.itemsize
        if 0 in self.shape:
            return np.empty(self.shape, flat.dtype)
        bits = np.ndarray(self.shape, f"u{size}", flat.view(f"u{size}"), self.offset * size, self.bytes_apart(size))
        return bits.view(flat.dtype)

    def bytes_apart(self, size: int) -> tuple[int, ...]:
        return tuple(stride * size for stride in self.strides)


class View(NamedTuple):
    """A slot within a problem, in elements."""

    offset: Size
    strides: tuple[Size, ...]  # one for each of `sizes`
    pick: Size = 0  # in a gather or a scatter, the stride along the indexed axis


class Window(NamedTuple):
    """One spatial axis. Tap t of output o reads x at (o * stride + t * dilation - before) / input_dilation.

    Where that is no whole number in range(size), a convolution reads x's zero point, and a pool reads nothing.
    """

    size: Size = 1  # of x
    taps: Size = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0  # padding, which may be negative
    after: Size = 0
    input_dilation: int = 1  # always 1 in a pool
    counts_padding: bool = False  # a pool's `count` takes in the taps from -before up to size + after

    def positions(self, outputs: int) -> np.ndarray:
        """[outputs, taps]: the position in x, or -1."""
        position, rest = np.divmod(self._places(outputs), self.input_dilation)
        return np.where((rest == 0) & (position >= 0) & (position < self.size), position, -1)

    def counts(self, outputs: int) -> np.ndarray:
        """[outputs]: this axis's factor of a pool's `count`."""
        counted = (
            self._places(outputs) < self.size + self.after if self.counts_padding else self.positions(outputs) >= 0
        )
        return counted.sum(axis=1)

    def _places(self, outputs: int) -> np.ndarray:
        return np.arange(outputs)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before


@dataclass(frozen=True)
class Problem:
    """Unless it `is_empty`, no size is 0 but k, or the n of a reduce whose output lacks it."""

    op: Op  # primitive, for one type of x
    sizes: tuple[Size, ...]
    views: tuple[tuple[str, View], ...]  # of every input and output slot, constant or not
    windows: tuple[Window, ...] = ()  # three in a convolution or pool: depth, height and width
    extent: Size = 0  # the indexed axis's size. In a gather or a scatter it is added to a negative index
    packed: frozenset[str] = frozenset()  # the slots that are constants
    matrix: MatrixShape | None = None  # if the op has a `matrix_form`, and every slot but the constants is dense
    shapes: tuple[tuple[str, tuple[Size, ...]], ...] = ()  # of a fused contraction: of each slot, which is dense
    widths: tuple[tuple[str, Size], ...] = ()  # of a reduce: the slots that have this many columns in place of n

    @property
    def kind(self) -> Kind:
        return self.op.kind

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to write."""
        return 0 in self.sizes[: self.n_axis] or (not self.op.collapses and self.width(self.op.output.name) == 0)

    def width(self, slot: str) -> Size:
        return next((width for name, width in self.widths if name == slot), self.n)

    def at(self, values: Mapping[str, int]) -> Problem:
        """With these values for its symbols."""
        sizes = shape_of(self.sizes, values)
        windows = tuple(Window._make((*shape_of(window[:-1], values), window[-1])) for window in self.windows)
        widths = tuple((name, size_of(width, values)) for name, width in self.widths)

        def view_at(name: str, view: View) -> View:
            lengths: list[Size] = [*sizes[:-1], dict(widths).get(name, sizes[-1])]
            if windows and name in (self.op.x.name, self.op.w.name):  # these have positions or taps of their own
                own = [window.size if name == self.op.x.name else None for window in windows]
                lengths[self.n_axis - 3 : self.n_axis] = own
            strides = tuple(
                0 if n == 1 else size_of(step, values) for n, step in zip(lengths, view.strides, strict=True)
            )
            return View(size_of(view.offset, values), strides, size_of(view.pick, values))

        views = tuple((name, view_at(name, view)) for name, view in self.views)
        matrix = self.matrix and MatrixShape(*shape_of(self.matrix, values))
        shapes = tuple((name, shape_of(shape, values)) for name, shape in self.shapes)
        extent = size_of(self.extent, values)
        return Problem(self.op, sizes, views, windows, extent, self.packed, matrix, shapes, widths)

    def view(self, slot: str) -> View:
        return next(view for name, view in self.views if name == slot)

    @property
    def n_axis(self) -> int:
        return len(self.sizes) - (2 if self.op.is_gemm else 1)

    @property
    def m(self) -> int:
        """The rows, over all batches and groups."""
        return math.prod(self.sizes[: self.n_axis])

    @property
    def n(self) -> int:
        return self.sizes[self.n_axis]

    @property
    def k(self) -> int:
        """The terms of each sum or window: taps times channels."""
        return math.prod(self.sizes[self.n_axis + 1 :]) * math.prod(window.taps for window in self.windows)

    @property
    def pattern(self) -> str:
        """What, besides m, n and k, tells calls apart that are tuned apart."""
        if self.matrix:
            return f"{self.extent} experts" if self.op.is_fused and self.extent else ""
        strides = [[min(abs(nominal(step)), 2) for step in view.strides[self.n_axis - 1 :]] for _, view in self.views]
        return f"{strides} {[(w.taps, w.stride, w.dilation, w.input_dilation) for w in self.windows]}"

    def __str__(self) -> str:
        return f"M={self.m},N={self.n},K={self.k}"


class MatrixShape(NamedTuple):
    """The sizes of a `matrix_form`. A decode has m = 1, and an elementwise op k = 1."""

    m: Size
    n: Size
    k: Size

    def __str__(self) -> str:
        return f"M={self.m},N={self.n},K={self.k}"


@dataclass(frozen=True)
class Choice:
    """A skeleton or library routine, with its settings. Tuning records store it as its `str`."""

    kernel: str
    settings: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(kernel: str, **settings: int) -> Choice:
        return Choice(kernel, tuple(settings.items()))

    def is_allowed(self, op: Op, target: str) -> bool:
        """By the spec's `launch`."""
        return all(value in (op.allowed(target, setting) or (value,)) for setting, value in self.settings)

    def __getitem__(self, setting: str) -> int:
        return dict(self.settings)[setting]

    def __str__(self) -> str:
        return " ".join([self.kernel, *(f"{name}={value}" for name, value in self.settings)])
