"""QONNX's ops, which take and give floats. Each becomes codes and their dequantization wherever codes can say it."""

import ml_dtypes
import numpy as np

from kgen.graph import floats, ops
from kgen.graph.elementwise import F32, I8, limits
from kgen.graph.ir import Node
from kgen.graph.onnx.arithmetic import clip
from kgen.graph.onnx.call import OnnxCall, converts
from kgen.graph.ops import apply

DOMAINS = ("qonnx.custom_op.general", "onnx.brevitas", "finn.custom_op.general")

_ROUNDINGS = {
    "ROUND": "half_even",
    "HALF_EVEN": "half_even",
    "CEIL": "ceil",
    "FLOOR": "floor",
    "UP": "away",
    "DOWN": "toward_zero",
    "HALF_UP": "half_away",
    "HALF_DOWN": "half_toward_zero",
}
_CODE_TYPES = tuple(map(np.dtype, (np.uint8, np.int8, np.uint16, np.int16, np.int32)))
# By (exponent bits, mantissa bits, bias).
_FLOAT_TYPES = {(4, 3, 7): np.dtype(ml_dtypes.float8_e4m3fn), (5, 2, 15): np.dtype(ml_dtypes.float8_e5m2)}


def _rounding(call: OnnxCall, default: str) -> str:
    mode = call.get("rounding_mode", default)
    ops.require(mode.upper() in _ROUNDINGS, f"{mode!r} is no rounding_mode; use one of {', '.join(_ROUNDINGS)}")
    return _ROUNDINGS[mode.upper()]


def _bounds(call: OnnxCall, bits: Node) -> tuple[Node, Node]:
    count, narrow = apply("pow", 2, ops.cast(bits, np.float64)), call.get("narrow", 0)
    if call.get("signed", 1):
        return apply("sub", narrow, apply("div", count, 2)), apply("sub", apply("div", count, 2), 1)
    return ops.constant(0, np.float64), apply("sub", count, 1 + narrow)


def _signs(x: Node) -> Node:
    return ops.cast(apply("where", apply("greater_equal", x, 0), 1.0, -1.0), I8)


def _snapped(call: OnnxCall, x: Node, scale: Node, zero_point: Node, bits: Node, rounding: str) -> Node:
    """x / scale + zero_point, clamped and rounded, and then mapped back."""
    steps = apply("add", apply("div", x, scale), zero_point)
    low, high = _bounds(call, bits)
    zero, least, most = (call.value(node) for node in (zero_point, low, high))
    if zero is not None and least is not None and most is not None and least.size == most.size == 1:
        bounds, span = (least.item(), most.item()), np.append(zero, [least.item(), most.item()])
        fitting = [t for t in _CODE_TYPES if limits(t)[0] <= span.min() and span.max() <= limits(t)[1]]
        if fitting and (span == np.rint(span)).all():
            whole = ops.constant(zero, fitting[0])
            codes = ops.quantize(x, scale, whole, (int(bounds[0]), int(bounds[1])), rounding, zero_point_first=True)
            return ops.dequantize(codes, scale, whole)
    codes = apply(f"round_{rounding}", clip(steps, ops.cast(low, F32), ops.cast(high, F32)))
    return apply("mul", apply("sub", codes, zero_point), scale)


@converts("Quant", "IntQuant", domains=DOMAINS)
def _quant(call: OnnxCall) -> Node:
    x, scale, zero_point, bits = (ops.cast(call[index], F32) for index in range(4))
    widths = call.value(bits)
    ops.require(widths is None or (widths >= 1).all(), "the bit width must be at least 1")
    if widths is not None and call.get("signed", 1) and (widths == 1).all():
        call.ignore("narrow", "rounding_mode")
        codes = _signs(apply("add", apply("div", x, scale), zero_point))
        if (zero := call.value(zero_point)) is not None and not zero.any():
            return ops.dequantize(codes, scale, ops.constant(0, I8))
        return apply("mul", apply("sub", ops.cast(codes, F32), zero_point), scale)
    return _snapped(call, x, scale, zero_point, bits, _rounding(call, "ROUND"))


@converts("BipolarQuant", domains=DOMAINS)
def _bipolar(call: OnnxCall) -> Node:
    return ops.dequantize(_signs(call[0]), ops.cast(call[1], F32), ops.constant(0, I8))


@converts("Trunc", "TruncQuant", domains=DOMAINS)
def _trunc(call: OnnxCall) -> Node:
    x, scale, zero_point, in_bits, *rest = (ops.cast(operand, F32) for operand in call.operands)
    codes = apply("round_half_even", apply("add", apply("div", x, scale), zero_point))
    rounded = f"round_{_rounding(call, 'FLOOR')}"
    if len(rest) == 1:
        call.ignore("signed", "narrow")  # this first version does not clamp
        codes = apply(rounded, apply("div", codes, apply("pow", 2, apply("sub", in_bits, rest[0]))))
        return apply("mul", apply("sub", codes, zero_point), scale)
    out_scale, out_bits = rest
    shift = apply("round_half_even", apply("div", apply("log", apply("div", out_scale, scale)), np.log(2)))
    factor = apply("pow", 2, shift)
    low, high = (ops.cast(bound, F32) for bound in _bounds(call, out_bits))
    codes = apply(rounded, clip(apply("div", codes, factor), low, high))
    return apply("mul", apply("sub", codes, apply("div", zero_point, factor)), out_scale)


@converts("FloatQuant", domains=DOMAINS)
def _float_quant(call: OnnxCall) -> Node:
    # QONNX keeps subnormals whatever the first says. The others count only without saturation, or without input 5.
    call.ignore("has_subnormal", "has_inf", "has_infinity", "has_nan", "max_val")
    x, scale, exponent, mantissa, bias = (ops.cast(call[index], F32) for index in range(5))
    largest = ops.cast(call.optional(5) or ops.constant(call.get("max_val")), F32)
    top = apply("pow", 2, apply("sub", apply("sub", apply("pow", 2, exponent), 1), bias))
    limit = apply("min", largest, apply("mul", apply("sub", 2, apply("pow", 0.5, mantissa)), top))
    rounding, saturates = _rounding(call, "ROUND"), call.get("saturation", 1)
    settings = [call.value(node) for node in (exponent, mantissa, bias, limit)]
    numbers = [value.item() for value in settings if value is not None and value.size == 1]
    dtype = _FLOAT_TYPES.get(tuple(numbers[:3])) if len(numbers) == 4 else None
    if dtype is not None and saturates and rounding == "half_even" and numbers[3] == limits(dtype)[1]:
        zero = ops.constant(0, dtype)
        return ops.dequantize(ops.quantize(x, scale, zero), scale, zero)
    least_step = apply("pow", 2, apply("sub", apply("sub", 1, bias), mantissa))
    y = floats.snap(apply("div", x, scale), mantissa, least_step, rounding)
    if saturates:
        return apply("mul", clip(y, apply("neg", limit), limit), scale)
    infinite = call.get("has_inf", 0) or call.get("has_infinity", 0)
    ops.require(infinite or call.get("has_nan", 0), "without saturation it needs has_inf or has_nan")
    beyond = apply("mul", y, np.inf if infinite else np.nan)
    return apply("mul", apply("where", apply("greater", apply("abs", y), limit), beyond, y), scale)
