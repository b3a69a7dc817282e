"""GridSample and RoiAlign: sums of pixels at places that the model computes. Each pixel's channels are one gather."""

import itertools
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from kgen.graph import loops, ops
from kgen.graph.elementwise import F32, I64, is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.arithmetic import clip
from kgen.graph.onnx.call import OnnxCall, converts
from kgen.graph.onnx.indexing import within
from kgen.graph.onnx.layers import channels_first, channels_last
from kgen.graph.onnx.quantized import MICROSOFT
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import Dim, fixed, volume

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_ROI_MODES = ("output_half_pixel", "half_pixel")
_CUBIC = -0.75  # the slope of the cubic filter at 1


def _real(size: Dim) -> Node:
    return ops.cast(ops.sizes(size), F32)


def _entry(x: Node, index: int) -> Node:
    """Along the last axis, which it loses."""
    return ops.reshape(ops.narrow(x, x.rank - 1, index, 1), x.shape[:-1])


def _column(x: Node) -> Node:
    return ops.reshape(x, (*x.shape, 1))


class _Pixels:
    """The pixels of images [N, C, ...] as the rows of a table, whose last row is 0."""

    def __init__(self, x: Node) -> None:
        self.sizes, self.count = x.shape[2:], x.shape[0] * volume(x.shape[2:])
        rows = ops.reshape(channels_last(x), (self.count, x.shape[1]))
        self.table = ops.pad(rows, ops.constant(0, x.dtype), [(0, 1), (0, 0)])

    def at(self, images: Node, places: Sequence[Node]) -> Node:
        """[..., C], for int64 tensors that broadcast. A place of -1 gives 0."""
        row = images
        for place, size in zip(places, self.sizes, strict=True):
            row = apply("add", apply("mul", row, ops.sizes(size)), place)
        is_outside = apply("less", reduce(partial(apply, "min"), places), 0)
        return ops.gather(self.table, apply("where", is_outside, ops.sizes(self.count), row))


def _index(place: Node, size: Dim) -> Node:
    """Of a whole float. It is -1 for one outside the axis, or NaN."""
    is_inside = apply("and", apply("greater_equal", place, 0), apply("less", place, _real(size)))
    return ops.cast(apply("where", is_inside, place, -1), I64)


def _reflected(place: Node, size: Dim, aligns_corners: bool) -> Node:
    period = apply("max", _real(2 * size - 2 * aligns_corners), 1)
    place = apply("sub", place, apply("mul", apply("round_floor", apply("div", place, period)), period))
    return apply("min", place, apply("sub", apply("sub", period, not aligns_corners), place))


def _filter(distance: Node, taps: int) -> Node:
    if taps == 2:
        return apply("sub", 1, distance)

    def polynomial(*coefficients: float) -> Node:
        return reduce(lambda y, c: apply("add", apply("mul", y, distance), c), coefficients, ops.constant(0, F32))

    far = polynomial(_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC)
    return apply("where", apply("less_equal", distance, 1), polynomial(_CUBIC + 2, -_CUBIC - 3, 0, 1), far)


@converts("GridSample")
@converts("GridSample", domains=(MICROSOFT,))
def _grid_sample(call: OnnxCall) -> Node:
    x, grid = call[0], ops.widened(call[1])
    taps, aligns_corners = _TAPS[call.choice("mode", _TAPS, "linear")], bool(call.get("align_corners", 0))
    padding = call.choice("padding_mode", ("zeros", "border", "reflection"), "zeros")
    fits = x.rank == grid.rank > 2 and dims.same(x.shape[0], grid.shape[0]) and fixed(grid.shape[-1]) == x.rank - 2
    ops.require(fits, f"{grid.type} is no grid for {x.type}")
    pixels, indices, weights = _Pixels(x), [], []
    for axis, size in enumerate(pixels.sizes):
        place = apply("add", ops.narrow(grid, grid.rank - 1, x.rank - 3 - axis, 1), 1)  # a grid has x before y
        if aligns_corners:
            place = apply("mul", apply("div", place, 2), _real(size - 1))
        else:
            place = apply("div", apply("sub", apply("mul", place, _real(size)), 1), 2)
        first = apply("round_half_even" if taps == 1 else "round_floor", place)
        near = apply("add", first, ops.constant(np.arange(taps) - (taps - 1) // 2, F32))
        weights.append(_filter(apply("abs", apply("sub", place, near)), taps))
        if padding != "zeros":
            near = clip(near, 0, _real(size - 1)) if padding == "border" else _reflected(near, size, aligns_corners)
        indices.append(_index(near, size))
    images, terms = ops.counting(grid.shape[:-1], 0), []
    for tap in itertools.product(range(taps), repeat=len(indices)):
        values = pixels.at(images, list(map(_entry, indices, tap)))
        if taps == 1:
            return channels_first(values)
        weight = reduce(partial(apply, "mul"), map(_entry, weights, tap))
        terms.append(apply("mul", ops.widened(values) if is_float(x.dtype) else ops.cast(values, F32), _column(weight)))
    y = reduce(partial(apply, "add"), terms)
    return channels_first(ops.narrowed(y, x.dtype) if is_float(x.dtype) else ops.cast(y, x.dtype))


class _RoiAxis:
    """The rows or the columns of each region's bins. Tensors are [regions, rows, columns], or broadcast to that."""

    def __init__(self, call: OnnxCall, axis: int) -> None:
        mode = call.choice("coordinate_transformation_mode", _ROI_MODES, _ROI_MODES[call.opset >= 16])
        is_centred = mode == "half_pixel"
        self.size, self.bins = call[0].shape[1 + axis], call.get("output_height" if axis == 1 else "output_width", 1)
        ops.require(self.bins > 0, "its output's height and width must be positive")
        regions = apply("mul", ops.widened(call[1]), call.get("spatial_scale", 1.0))
        regions = ops.reshape(apply("sub", regions, 0.5) if is_centred else regions, (regions.shape[0], 1, 1, 4))
        start, end = (_entry(regions, corner + 2 - axis) for corner in (0, 2))
        length = apply("sub", end, start)
        self.width = apply("div", length if is_centred else apply("max", length, 1), self.bins)
        bins = ops.counting((1, self.bins, self.bins), axis, F32)
        self.starts = apply("add", start, apply("mul", bins, self.width))
        self.most: Dim = call.get("sampling_ratio", 0)
        self.samples = ops.constant(self.most, F32)
        if self.most <= 0:
            self.samples = apply("max", apply("round_ceil", self.width), 0)
            self.most = call.count(ops.reduce("max", ops.cast(self.samples, I64), [0]), str(axis))

    def taps(self, number: Node) -> tuple[Node, list[tuple[Node, Node]]]:
        """Whether a bin has a sample of this number, and the index and the weight of the two pixels around that."""
        number, last = ops.cast(number, F32), _real(self.size - 1)
        place = apply(
            "add", self.starts, apply("div", apply("mul", apply("add", number, 0.5), self.width), self.samples)
        )
        is_taken = apply("less", number, self.samples)
        is_near = apply("and", apply("greater_equal", place, -1), apply("less_equal", place, _real(self.size)))
        place = apply("where", apply("and", is_taken, is_near), clip(place, 0, last), -2)
        low = apply("round_floor", place)
        share, high = apply("sub", place, low), apply("min", apply("add", low, 1), last)
        return is_taken, [(_index(low, self.size), apply("sub", 1, share)), (_index(high, self.size), share)]


@converts("RoiAlign")
def _roi_align(call: OnnxCall) -> Node:
    x, regions, is_mean = call[0], call[1], call.choice("mode", ("avg", "max"), "avg") == "avg"
    fits = x.rank == 4 and regions.rank == 2 and dims.same_shape((*call[2].shape, 4), regions.shape)
    ops.require(fits, f"{regions.type} and {call[2].type} are no regions of {x.type}")
    pixels, rows, columns = _Pixels(x), _RoiAxis(call, 1), _RoiAxis(call, 2)
    images = ops.reshape(within(call[2], x.shape[0]), (regions.shape[0], 1, 1))

    def step(totals: Sequence[Node], numbers: Sequence[Node]) -> list[Node]:
        (has_row, above), (has_column, beside) = (
            axis.taps(apply(op, numbers[0], ops.sizes(columns.most))) for axis, op in ((rows, "div"), (columns, "rem"))
        )
        terms = [
            apply("mul", ops.widened(pixels.at(images, [row, column])), _column(apply("mul", u, v)))
            for (row, u), (column, v) in itertools.product(above, beside)
        ]
        if is_mean:
            return [reduce(partial(apply, "add"), [*terms, totals[0]])]
        peak = reduce(partial(apply, "max"), [*terms, totals[0]])
        return [apply("where", _column(apply("and", has_row, has_column)), peak, totals[0])]

    shape, count = (regions.shape[0], rows.bins, columns.bins, x.shape[1]), rows.most * columns.most
    [y] = loops.loop(
        count, [ops.broadcast(ops.constant(0 if is_mean else -np.inf, F32), shape)], [ops.iota(count)], step
    )
    samples = _column(ops.with_rank(apply("mul", rows.samples, columns.samples), 3))
    y = apply("div", y, apply("max", samples, 1)) if is_mean else apply("where", apply("greater", samples, 0), y, 0)
    return channels_first(ops.narrowed(y, x.dtype))
