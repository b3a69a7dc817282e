"""The functions that a fusion may call, written in a program's primitives."""

import math
from collections.abc import Callable
from functools import partial

from kgen.ir.program import ROUNDER, Value
from kgen.ir.rounding import round_any
from kgen.ir.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    cosh,
    erf,
    exp,
    exp_of_negative,
    expm1,
    gelu,
    gelu_tanh,
    log,
    log1p,
    nan,
    sigmoid,
    sine,
    sinh,
    softplus,
    sqrt,
    tanh,
)
from kgen.spec.dtypes import F32

_QUOTIENT_DIGIT = 11  # bits
_MOST_FACTORS = 16  # a power with a whole constant exponent up to this is a product


def _pow(x: Value, y: Value) -> Value:
    known = y.step.detail if y.step.primitive == "constant" else None
    if known == 0.5:
        return x.if_less(F32.low, math.inf, sqrt(x))
    if isinstance(known, float) and known.is_integer() and abs(known) <= _MOST_FACTORS:
        result = x if known else x.builder.value(1)
        for bit in f"{int(abs(known)):b}"[1:]:
            result = result * result * x if bit == "1" else result * result
        return 1 / result if known < 0 else result
    size = _where(_equal(abs(x), 1), 1, exp(y * log(abs(x))))
    signed = y.builder.value(0).if_less(y - round_any(y * 0.5, "floor") * 2, 0 - size, size)
    unreal = x.if_less(F32.low, size, nan(x))
    return _where(y, x.if_less(0, _where(_equal(y, round_any(y, "half_even")), signed, unreal), size), 1)


def _where(condition: Value, then: Value | float, otherwise: Value | float) -> Value:
    """NaN is true, as it is not 0."""
    builder = condition.builder
    if condition.step.primitive == "if_less":
        a, b, p, q = builder.arguments(condition)
        if (p, q) == (builder.value(1), builder.value(0)):
            return a.if_less(b, then, otherwise)
    if builder.is_integer:
        return condition.if_less(0, then, builder.value(0).if_less(condition, then, otherwise))
    return builder.value(0).if_less(abs(condition), then, condition.if_nan(then, otherwise))


def _at_most(a: Value, b: Value) -> Value:
    return b.if_less(a, 0, a.if_nan(0, 1 if b.step.primitive == "constant" else b.if_nan(0, 1)))


def _equal(a: Value, b: Value | float) -> Value:
    return a.if_less(b, 0, _at_most(a, a.builder.value(b)))


def _rem(a: Value, b: Value) -> Value:
    """With the sign of `a`. For floats it is C's fmod, exactly, by a long division."""
    if a.builder.is_integer:
        return a - a / b * b
    known = abs(b.step.detail) if isinstance(b.step.detail, float) else 0.0
    rest, divisor = abs(a), a.builder.value(known) if known else abs(b)
    if known >= 1 and math.frexp(known)[0] == 0.5:  # then the whole quotient is exact
        rest = rest - round_any(rest / divisor, "floor") * divisor
    else:
        quotient_bits = 129 - math.frexp(known or 2.0**-149)[1]
        for digit in reversed(range(quotient_bits // _QUOTIENT_DIGIT + 1)):
            step, bits = divisor, digit * _QUOTIENT_DIGIT
            for first in range(0, bits, 120):  # the whole power of two may be no float
                step = step * 2.0 ** min(120, bits - first)
            rest = rest.if_less(step, rest, _short_remainder(rest, step))
    return rest * _sign(a)


def _short_remainder(a: Value, b: Value) -> Value:
    """For positive values whose quotient is one digit."""
    shrink = b.builder.value(1).if_less(b, 2.0**-13, 1)  # so that nothing below overflows
    a, b = a * shrink, b * shrink
    spread = b * (2**12 + 1)
    high = spread - (spread - b)  # a digit times either half of `b` is exact
    count = a / b + ROUNDER - ROUNDER
    rest = a - count * high - count * (b - high)
    return rest.if_less(0, rest + b, rest) / shrink


def _sign(x: Value) -> Value:
    return x.if_less(0, -1, x.builder.value(0).if_less(x, 1, x))


def _mod(a: Value, b: Value) -> Value:
    """With the sign of `b`."""
    rest = _rem(a, b)
    return b.if_less(0, a.builder.value(0).if_less(rest, rest + b, rest), rest.if_less(0, rest + b, rest))


def _snap(x: Value, low: Value, high: Value) -> Value:
    """The nearest whole number in [low, high], which lie within 2^22 of 0. NaN gives that of 0."""
    return x.if_nan(0, x).at_least(low).at_most(high) + ROUNDER - ROUNDER


def _hard_sigmoid(x: Value) -> Value:
    return (x * (1 / 6) + 0.5).at_least(0).at_most(1)


def _extreme(primitive: str, a: Value, b: Value) -> Value:
    """min or max that is NaN if either side is."""
    if b.step.primitive == "constant":
        a, b = b, a
    result = a.builder.apply(primitive, a, b)
    return result if a.step.primitive == "constant" else a.if_nan(a, result)


# name: (number of arguments, definition)
FUNCTIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "abs": (1, abs),
    "clip": (3, lambda x, low, high: _extreme("min", _extreme("max", x, low), high)),
    "gelu": (1, gelu),
    "gelu_tanh": (1, gelu_tanh),
    "max": (2, lambda a, b: _extreme("max", a, b)),
    "min": (2, lambda a, b: _extreme("min", a, b)),
    "relu": (1, lambda x: x.at_least(0)),
    "sigmoid": (1, sigmoid),
    "silu": (1, lambda x: x * sigmoid(x)),
    "tanh": (1, tanh),
    "erf": (1, erf),
    "exp": (1, exp),
    "log": (1, log),
    **{f.__name__: (1, f) for f in (expm1, log1p, asin, acos, atan, sinh, cosh, asinh, acosh, atanh)},
    "pow": (2, _pow),
    "sqrt": (1, sqrt),
    "rsqrt": (1, lambda x: 1 / sqrt(x)),
    "elu": (2, lambda x, alpha: x.if_less(0, (exp_of_negative(x) - 1) * alpha, x)),
    "hardsigmoid": (1, _hard_sigmoid),
    "hardswish": (1, lambda x: x * _hard_sigmoid(x)),
    "leaky_relu": (2, lambda x, slope: x.if_less(0, x * slope, x)),
    "softplus": (1, softplus),
    "neg": (1, lambda x: x * -1),
    "sign": (1, _sign),
    "mod": (2, _mod),
    "rem": (2, _rem),
    "ceil": (1, partial(round_any, rounding="ceil")),
    "floor": (1, partial(round_any, rounding="floor")),
    "round": (1, partial(round_any, rounding="half_even")),
    "round_away": (1, partial(round_any, rounding="away")),
    "round_half_away": (1, partial(round_any, rounding="half_away")),
    "round_half_toward_zero": (1, partial(round_any, rounding="half_toward_zero")),
    "snap": (3, _snap),
    "sin": (1, sine),
    "cos": (1, partial(sine, is_cosine=True)),
    "trunc": (1, partial(round_any, rounding="toward_zero")),
    "equal": (2, _equal),
    "not_equal": (2, lambda a, b: 1 - _equal(a, b)),
    "less": (2, lambda a, b: a.if_less(b, 1, 0)),
    "less_equal": (2, _at_most),
    "greater": (2, lambda a, b: b.if_less(a, 1, 0)),
    "greater_equal": (2, lambda a, b: _at_most(b, a)),
    "isnan": (1, lambda x: x.if_nan(1, 0)),
    "where": (3, _where),
}


def _primitive(name: str, a: Value, b: Value) -> Value:
    return a.builder.apply(name, a, b)


BIT_FUNCTIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    name: (2, partial(_primitive, name)) for name in ("shift_left", "shift_right", "bit_and", "bit_or", "bit_xor")
}
INTEGER_FUNCTIONS = (
    *("abs", "clip", "max", "min", "relu", "neg", "sign", "mod", "rem", "where"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", *BIT_FUNCTIONS),
)
