"""ONNX's Resize, as gathers along one axis after another. The indices and weights depend on sizes alone.

Coordinates are computed in float32, step for step as ONNX Runtime does. The definition names no precision, and the
last bit decides which pixel is nearest: in float64, 56 / (224 / 100) is just under 25.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, I64, is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.arithmetic import clip
from kgen.graph.onnx.call import OnnxCall, axis_in, converts
from kgen.graph.ops import apply
from kgen.ir.dims import Dim, NeedsSizes, fixed

_TIE = 1e-6  # a coordinate this near to the middle of two pixels is a tie
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}  # of each mode's filter, in pixels
_MOST_GATHERS = 4  # a filter with more taps is one gather and a sum


class _Axis(NamedTuple):
    axis: int
    length: Dim  # of the result
    scale: Node


def _real(size: Dim) -> Node:
    return ops.cast(ops.sizes(size), F32)


@converts("Resize", "Upsample")
def _resize(call: OnnxCall) -> Node:
    # Each of these counts only in some modes, or only for an axis that changes.
    call.ignore("nearest_mode", "cubic_coeff_a", "exclude_outside", "antialias", "extrapolation_value", 1, 2)
    call.ignore("keep_aspect_ratio_policy")
    x, is_old = call[0], call.op == "Upsample" or call.opset < 11
    mode = call.choice("mode", _RADII, "nearest")
    transform = "asymmetric" if is_old else call.choice("coordinate_transformation_mode", _TRANSFORMS, "half_pixel")
    if mode != "nearest":
        x = ops.widened(x) if is_float(x.dtype) else ops.cast(x, F32)
    axes, outside = _axes(call, is_old), []
    is_cropped = transform == "tf_crop_and_resize" and (region := call.optional(1)) and 0 not in region.shape
    regions = call.known(call[1]).astype(F32).reshape(2, -1).T if is_cropped else np.tile((0, 1), (len(axes), 1))
    for (axis, length, scale), (start, end) in reversed(list(zip(axes, regions, strict=True))):
        size = x.shape[axis]
        is_whole = (start, end) == (0, 1)
        if is_whole and scale.is_constant and scale.value == 1:
            continue
        coordinates = _Coordinates(ops.iota(length, F32), _real(size), _real(length), scale, start, end)
        places = _TRANSFORMS[transform](coordinates)
        if is_whole:  # a scale that the sizes decide may be 1 too
            places = apply("where", apply("equal", scale, 1), coordinates.outputs, places)
        if mode == "nearest":
            x = _take(x, axis, _nearest(call, places, scale, is_old))
        else:
            x = _interpolated(call, x, axis, places, scale, _RADII[mode])
        if is_cropped:
            is_outside = apply("not_equal", clip(places, 0, _real(size - 1)), places)
            outside.append(ops.reshape(is_outside, ops.put((1,) * x.rank, axis, length)))
    if outside:
        x = apply("where", reduce(partial(apply, "or"), outside), call.get("extrapolation_value", 0), x)
    if x.dtype == call[0].dtype or is_float(call[0].dtype):
        return ops.narrowed(x, call[0].dtype)
    return ops.quantize(x, ops.constant(1, F32), ops.constant(0, call[0].dtype))


def _axes(call: OnnxCall, is_old: bool) -> list[_Axis]:
    x = call[0]
    axes = [axis_in(axis, x.rank) for axis in call.get("axes", None) or range(x.rank)]
    has_sizes = (wanted := call.optional(3)) and 0 not in wanted.shape
    values: list[Any] = call.sizes(3) if has_sizes else call.sizes(1 if is_old else 2, "scales")
    ops.require(len(values) == len(axes), f"it has {len(values)} sizes or scales for {len(axes)} axes")
    given = list(zip(axes, values, strict=True))
    if not has_sizes:
        return [_Axis(axis, _scaled(x.shape[axis], scale), ops.constant(scale, F32)) for axis, scale in given]
    policy = call.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if policy == "stretch":
        return [_Axis(axis, length, _ratio(length, x.shape[axis])) for axis, length in given]
    ratios = (np.float32(fixed(length)) / np.float32(fixed(x.shape[axis])) for axis, length in given)
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(a, int(float(scale * np.float32(fixed(x.shape[a]))) + 0.5), ops.constant(scale)) for a in axes]


def _ratio(length: Dim, size: Dim) -> Node:
    return ops.constant(1, F32) if length == size else apply("div", _real(length), _real(size))


def _scaled(size: Dim, factor: Any) -> Dim:
    ops.require(0 < factor < math.inf, "a scale must be positive and finite")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(factor))
    ratio = Fraction(factor)
    if ratio.denominator > 256:
        raise NeedsSizes("the length depends on how a float product rounds")
    return size * ratio.numerator // ratio.denominator


class _Coordinates(NamedTuple):
    """Where in the input each output lies, by each coordinate transformation."""

    outputs: Node  # 0, 1, 2 and so on
    size: Node
    length: Node
    scale: Node
    start: float  # of the region of interest, as a share of the axis
    end: float

    def asymmetric(self) -> Node:
        return apply("div", self.outputs, self.scale)

    def tf_half_pixel_for_nn(self) -> Node:
        return apply("div", apply("add", self.outputs, 0.5), self.scale)

    def half_pixel(self) -> Node:
        return apply("sub", self.tf_half_pixel_for_nn(), 0.5)

    def pytorch_half_pixel(self) -> Node:
        return apply("where", apply("greater", self.length, 1), self.half_pixel(), 0)

    def half_pixel_symmetric(self) -> Node:
        adjustment = apply("div", self.length, apply("mul", self.scale, self.size))
        offset = apply("mul", apply("div", self.size, 2), apply("sub", 1, adjustment))
        offset, outputs, scale = (ops.cast(part, np.float64) for part in (offset, self.outputs, self.scale))
        return ops.cast(apply("sub", apply("add", offset, apply("div", apply("add", outputs, 0.5), scale)), 0.5), F32)

    def align_corners(self) -> Node:
        steps = apply("max", apply("sub", self.length, 1), 1)
        return apply("div", apply("mul", self.outputs, apply("sub", self.size, 1)), steps)

    def tf_crop_and_resize(self) -> Node:
        last = apply("sub", self.size, 1)
        within = self._replace(outputs=apply("mul", self.outputs, self.end - self.start)).align_corners()
        places = apply("add", apply("mul", last, self.start), within)
        return apply("where", apply("greater", self.length, 1), places, apply("mul", last, (self.start + self.end) / 2))


_TRANSFORMS: dict[str, Callable[[_Coordinates], Node]] = {
    transform.__name__: transform
    for transform in (
        *(_Coordinates.half_pixel, _Coordinates.half_pixel_symmetric, _Coordinates.pytorch_half_pixel),
        *(_Coordinates.asymmetric, _Coordinates.align_corners),
        *(_Coordinates.tf_half_pixel_for_nn, _Coordinates.tf_crop_and_resize),
    )
}


def _take(x: Node, axis: int, places: Node) -> Node:
    """A place outside the axis reads its edge."""
    return ops.gather(x, ops.cast(clip(places, 0, _real(x.shape[axis] - 1)), I64), axis)


def _nearest(call: OnnxCall, places: Node, scale: Node, is_old: bool) -> Node:
    below, above = apply("round_floor", places), apply("round_ceil", places)
    if is_old:
        return apply("where", apply("less", scale, 1), above, below)
    excess = apply("sub", apply("sub", places, below), 0.5)
    rules = {
        "round_prefer_floor": apply("where", apply("greater", excess, _TIE), above, below),
        "round_prefer_ceil": apply("where", apply("less", excess, -_TIE), below, above),
        "floor": below,
        "ceil": above,
    }
    return rules[call.choice("nearest_mode", rules, "round_prefer_floor")]


def _cubic(distance: Node, a: float) -> Node:
    def polynomial(*coefficients: float) -> Node:
        first = ops.constant(coefficients[0], np.float64)
        return reduce(lambda total, c: apply("add", apply("mul", total, distance), c), coefficients[1:], first)

    near, far = polynomial(a + 2, -a - 3, 0, 1), polynomial(a, -5 * a, 8 * a, -4 * a)
    return apply("where", apply("less", distance, 1), near, apply("where", apply("less", distance, 2), far, 0))


def _interpolated(call: OnnxCall, x: Node, axis: int, places: Node, scale: Node, radius: int) -> Node:
    # Antialiasing stretches the filter by as much as the axis shrinks.
    shrink = min(call.known(scale).item(), 1) if call.get("antialias", 0) else 1
    reach = math.ceil(radius / (shrink or 1))
    offsets = ops.constant(np.arange(1 - reach, reach + 1).reshape(-1, 1), F32)
    taps = apply("add", apply("round_floor", places), offsets)
    distances = apply("abs", apply("sub", ops.cast(taps, np.float64), ops.cast(places, np.float64)))
    distances = apply("mul", distances, shrink)
    if radius == _RADII["linear"]:
        weights = apply("max", apply("sub", 1, distances), 0)
    else:
        weights = _cubic(distances, call.get("cubic_coeff_a", -0.75))
    if call.get("exclude_outside", 0):
        weights = apply("where", apply("equal", clip(taps, 0, _real(x.shape[axis] - 1)), taps), weights, 0)
    total = ops.reduce("sum", weights, [0])
    weights = ops.cast(apply("div", weights, apply("where", apply("equal", total, 0), 1, total)), x.dtype)

    def weighted(taps: Node, weights: Node) -> Node:
        shape = (*taps.shape, *(1,) * (x.rank - 1 - axis))
        return apply("mul", _take(x, axis, taps), ops.reshape(weights, shape))

    if 2 * reach > _MOST_GATHERS:
        return ops.reshape(ops.reduce("sum", weighted(taps, weights), [axis]), ops.put(x.shape, axis, places.shape[0]))
    rows = ([ops.reshape(ops.narrow(t, 0, at, 1), places.shape) for t in (taps, weights)] for at in range(2 * reach))
    return reduce(partial(apply, "add"), (weighted(*row) for row in rows))
