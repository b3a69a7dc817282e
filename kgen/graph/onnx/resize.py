"""ONNX's Resize, as gathers along one axis after another. The indices and weights depend on sizes alone."""

from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np

from kgen.graph import ops
from kgen.graph.dims import Dim, NeedsSizes
from kgen.graph.elementwise import F32, I64, is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.arithmetic import clip
from kgen.graph.onnx.call import Call, Unsupported, axis_in, converts
from kgen.graph.ops import apply


def _real(size: Dim) -> Node:
    return ops.cast(ops.sizes(size), np.float64)


@converts("Resize", "Upsample")
def _resize(call: Call) -> Node:
    x, old = call[0], call.op == "Upsample" or call.opset < 11
    if call.get("antialias", 0) or call.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("antialias and keep_aspect_ratio_policy are not supported")
    axes = [axis_in(axis, x.rank) for axis in call.get("axes", range(x.rank))]
    if (wanted := call.optional(3)) and 0 not in wanted.shape:
        lengths = call.sizes(3)
        scales = [apply("div", _real(n), _real(x.shape[axis])) for n, axis in zip(lengths, axes, strict=True)]
        kept = [length == x.shape[axis] for length, axis in zip(lengths, axes, strict=True)]
    else:
        factors: list[Any] = call.sizes(1 if old else 2, "scales")
        lengths = [_scaled(x.shape[axis], factor) for factor, axis in zip(factors, axes, strict=True)]
        scales, kept = [ops.constant(factor, np.float64) for factor in factors], [factor == 1 for factor in factors]
    transform = "asymmetric" if old else call.get("coordinate_transformation_mode", "half_pixel")
    if call.get("mode", "nearest") != "nearest" and not is_float(x.dtype):
        x = ops.cast(x, F32)
    for axis, length, scale, same in reversed(list(zip(axes, lengths, scales, kept, strict=True))):
        if not same:
            x = _sample(call, x, axis, _positions(transform, x.shape[axis], length, scale), old)
    if x.dtype == call[0].dtype:
        return x
    return ops.quantize(x, ops.constant(1, F32), ops.constant(0, call[0].dtype))


def _scaled(size: Dim, factor: Any) -> Dim:
    ops.require(factor > 0, "a scale must be positive")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(factor))
    ratio = Fraction(factor)
    if ratio.denominator > 256:
        raise NeedsSizes("the length depends on how a float product rounds")
    return size * ratio.numerator // ratio.denominator


def _positions(transform: str, size: Dim, length: Dim, scale: Node) -> Node:
    """Where in the input each output lies."""
    places = ops.iota(length, np.float64)
    centred = apply("sub", apply("div", apply("add", places, 0.5), scale), 0.5)
    match transform:
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return apply("where", apply("greater", _real(length), 1), centred, 0)
        case "asymmetric":
            return apply("div", places, scale)
        case "tf_half_pixel_for_nn":
            return apply("add", centred, 0.5)
        case "align_corners":
            return apply("div", apply("mul", places, _real(size - 1)), apply("max", _real(length - 1), 1))
    raise Unsupported(f"the coordinate transformation {transform} is not supported")


def _cubic(distance: Node, a: float) -> Node:
    def polynomial(*coefficients: float) -> Node:
        first = ops.constant(coefficients[0], np.float64)
        return reduce(lambda total, c: apply("add", apply("mul", total, distance), c), coefficients[1:], first)

    return apply(
        "where", apply("less", distance, 1), polynomial(a + 2, -a - 3, 0, 1), polynomial(a, -5 * a, 8 * a, -4 * a)
    )


def _sample(call: Call, x: Node, axis: int, places: Node, old: bool) -> Node:
    last = _real(x.shape[axis] - 1)

    def take(indices: Node) -> Node:
        return ops.gather(x, ops.cast(clip(indices, 0, last), I64), axis)

    mode = call.get("mode", "nearest")
    if mode == "nearest":
        rule = "floor" if old else call.get("nearest_mode", "round_prefer_floor")
        rounding = {"round_prefer_floor": "half_toward_zero", "round_prefer_ceil": "half_away"}.get(rule, rule)
        ops.require(rounding in ("half_toward_zero", "half_away", "floor", "ceil"), f"{rule} is no nearest_mode")
        return take(apply(f"round_{rounding}", places))
    taps = [apply("add", apply("round_floor", places), n) for n in {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]]
    distances = [apply("abs", apply("sub", tap, places)) for tap in taps]
    weights = [
        apply("sub", 1, d) if mode == "linear" else _cubic(d, call.get("cubic_coeff_a", -0.75)) for d in distances
    ]
    if call.get("exclude_outside", 0):
        weights = [
            apply("where", apply("equal", clip(t, 0, last), t), w, 0) for t, w in zip(taps, weights, strict=True)
        ]
        total = reduce(partial(apply, "add"), weights)
        weights = [apply("div", weight, total) for weight in weights]
    shape = ops.put((1,) * x.rank, axis, places.shape[0])
    terms = (
        apply("mul", take(t), ops.reshape(ops.cast(w, x.dtype), shape)) for t, w in zip(taps, weights, strict=True)
    )
    return reduce(partial(apply, "add"), terms)
