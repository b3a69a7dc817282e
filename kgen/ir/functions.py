"""The functions that a fusion may call, written in a program's primitives.

Maths libraries differ in their last bits, which would change an integer output from one target to the next. The
polynomials here are least-squares fits of relative error at Chebyshev nodes, good to about one float32 step.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from kgen.ir.program import ROUNDER, Value
from kgen.ir.rounding import round_any
from kgen.spec.dtypes import F32

_LN2_HIGH = 0.693359375  # nine bits, so that its product with any exponent is exact
_EXP_FLOOR = -87.0  # exp is still a normal float here
_EXP_TAIL = (0.499999994, 0.166665773, 0.0416669431, 0.0083631475, 0.00138938351)  # (exp(r) - 1 - r) / r^2
_TANH_NEAR_ZERO = 0.55
_TANH_TAIL = (-0.33333332, 0.133331098, -0.0539087935, 0.021306071, -0.00660479142)  # (tanh(x) / x - 1) / x^2, in x^2
# Phi(-a) * exp(a^2 / 2) / t, in t = 1 / (1 + a / 4)
_NORMAL_TAIL = (
    *(0.0998075545, 0.0983507702, 0.104901464, 0.0285013136, 0.212002465),
    *(-0.220463379, 0.308866893, -0.158950566, 0.0269834639),
)
_ERF_SERIES = tuple(2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(9))
_LOG_SERIES = (2 / 3, 2 / 5, 2 / 7, 2 / 9)  # (log((1 + s) / (1 - s)) - 2 s) / s^3, in s^2
_SINE_TAIL = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 7))  # (sin(x) / x - 1) / x^2, in x^2
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # the first 192 bits of 1 / (2 pi)
_DIGIT = 2**12  # three products of signed digits in this base have an exact sum in float32
_DIGIT_SHIFTS = (5, 3, 1, 1)  # a search by halves over the ten digits between 2^11 and the largest float
_TURN_DIGITS = 6  # no float is nearer than 2^-33 turns to a zero of sin or cos, and six digits are good to 2^-60
_QUOTIENT_DIGIT = 11  # bits
_MOST_FACTORS = 16  # a power with a whole constant exponent up to this is a product


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """exp(x) as a mantissa, and a float whose low bits hold the exponent field."""
    biased = x * math.log2(math.e) + (ROUNDER + 127)
    power = biased - (ROUNDER + 127)
    rest = x - power * _LN2_HIGH - power * (math.log(2) - _LN2_HIGH)
    return _polynomial(rest, _EXP_TAIL) * rest * rest + rest + 1, biased


def _exp_of_negative(x: Value) -> Value:
    """exp(x) for x <= 0."""
    mantissa, biased = _exp_parts(x)
    return x.if_less(_EXP_FLOOR, 0, mantissa * x.builder.apply("exponent", biased))


def exp(x: Value, is_negative: bool = False) -> Value:
    """With `is_negative`, a shorter one for x <= 0 that gives 0 in place of subnormal results."""
    if is_negative:
        return _exp_of_negative(x)
    mantissa, biased = _exp_parts(x.at_least(-105).at_most(90))
    # In two factors, since the whole power of two can lie outside the normal range.
    first = x.builder.apply("exponent", biased + x.if_less(0, 64, -64))
    return mantissa * first * x.if_less(0, 2.0**-64, 2.0**64)


def log(x: Value) -> Value:
    """A search by halves finds the power of two that brings x near 1."""
    is_small = partial(x.if_less, 1)
    mantissa, power = x, x.builder.value(0)
    for bits in (64, 64, 32, 16, 8, 4, 2, 1):
        limit = 2 ** (bits - 0.5)
        step = is_small(mantissa.if_less(1 / limit, -bits, 0), mantissa.if_less(limit, 0, bits))
        mantissa = mantissa * x.builder.apply("exponent", (ROUNDER + 127) - step)
        power += step
    excess = mantissa - 1
    ratio = excess / (mantissa + 1)
    tail = excess - ratio * (excess - _polynomial(ratio * ratio, _LOG_SERIES) * (ratio * ratio))
    result = x.if_less(math.inf, tail + power * (math.log(2) - _LN2_HIGH) + power * _LN2_HIGH, x)
    return x.builder.value(0).if_less(x, result, x.if_less(0, _nan(x), x.if_nan(x, -math.inf)))


def _nan(x: Value) -> Value:
    return (x - x) * math.inf


def _pow(x: Value, y: Value) -> Value:
    known = y.step.detail if y.step.primitive == "constant" else None
    if known == 0.5:
        return x.if_less(F32.low, math.inf, x.builder.apply("sqrt", x))
    if isinstance(known, float) and known.is_integer() and abs(known) <= _MOST_FACTORS:
        result = x if known else x.builder.value(1)
        for bit in f"{int(abs(known)):b}"[1:]:
            result = result * result * x if bit == "1" else result * result
        return 1 / result if known < 0 else result
    size = _where(_equal(abs(x), 1), 1, exp(y * log(abs(x))))
    signed = y.builder.value(0).if_less(y - round_any(y * 0.5, "floor") * 2, 0 - size, size)
    unreal = x.if_less(F32.low, size, _nan(x))
    return _where(y, x.if_less(0, _where(_equal(y, round_any(y, "half_even")), signed, unreal), size), 1)


def _erf(x: Value) -> Value:
    t = 4 / (abs(x) * math.sqrt(2) + 4)
    far = 1 - _polynomial(t, _NORMAL_TAIL) * t * _exp_of_negative(0 - x * x) * 2
    return abs(x).if_less(0.75, _polynomial(x * x, _ERF_SERIES) * x, x.if_less(0, 0 - far, far))


def _softplus(x: Value) -> Value:
    small = _exp_of_negative(0 - abs(x))
    whole = small + 1
    return x.at_least(0) + (log(whole) - (whole - 1 - small) / whole)  # the last term undoes the rounding of the sum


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


def _turns(x: Value) -> list[Value]:
    """Terms whose sum is x / (2 pi) but for a whole number, each exact and 2^12 times finer than the one before.

    This is Payne and Hanek's reduction: x meets only those digits of 1 / (2 pi) that give a fraction.
    """
    constants: list[int] = []
    rest = _TURNS_PER_RADIAN
    for _ in range(sum(_DIGIT_SHIFTS) + _TURN_DIGITS + 2):
        rest, digit = divmod(rest + _DIGIT // 2, _DIGIT)
        constants.insert(0, digit - _DIGIT // 2)
    digits = [x.builder.value(digit) for digit in constants]
    for shift in _DIGIT_SHIFTS:
        is_small = partial(abs(x).if_less, _DIGIT**shift / 2)
        x, digits = is_small(x, x * _DIGIT**-shift), list(map(is_small, digits, digits[shift:]))
    high = x + ROUNDER - ROUNDER
    x = (x - high) * _DIGIT
    middle = x + ROUNDER - ROUNDER
    low = (x - middle) * _DIGIT
    return [
        (low * digits[place] + middle * digits[place + 1] + high * digits[place + 2]) * _DIGIT ** -(place + 1)
        for place in range(_TURN_DIGITS)
    ]


def _sine(x: Value, is_cosine: bool = False) -> Value:
    """Within five float32 steps of the true value, for every x."""
    first, second, third, *others = _turns(x)
    first = first + 0.25 if is_cosine else first
    halves = (first + second) * 2 + ROUNDER - ROUNDER
    coarse = first - halves * 0.5 + second
    turns = coarse + third
    error = sum(others, coarse - turns + third)
    angle = turns * 4 + (turns * (math.tau - 4) + error * math.tau)  # the larger product is exact
    angle = angle if is_cosine else abs(x).if_less(1, x, angle)
    size = (_polynomial(angle * angle, _SINE_TAIL) * (angle * angle) * angle + angle).at_least(-1).at_most(1)
    is_odd = abs(halves - (halves * 0.5 + ROUNDER - ROUNDER) * 2)
    return size * (1 - is_odd * 2)


def _hard_sigmoid(x: Value) -> Value:
    return (x * (1 / 6) + 0.5).at_least(0).at_most(1)


def _sigmoid(x: Value) -> Value:
    small = _exp_of_negative(0 - abs(x))
    return x.if_less(0, small, 1) / (small + 1)


def _tanh(x: Value) -> Value:
    small = _exp_of_negative(abs(x) * -2)
    far = x.if_less(0, small - 1, 1 - small) / (small + 1)
    near = _polynomial(x * x, _TANH_TAIL) * (x * x) * x + x
    return abs(x).if_less(_TANH_NEAR_ZERO, near, far)


def _gelu(x: Value) -> Value:
    t = 4 / (abs(x) + 4)
    tail = _polynomial(t, _NORMAL_TAIL) * t * _exp_of_negative(x * x * -0.5)
    return x * x.if_less(0, tail, 1 - tail)


def _gelu_tanh(x: Value) -> Value:
    return x * _sigmoid((x * x * 0.044715 + 1) * x * (2 * math.sqrt(2 / math.pi)))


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
    "gelu": (1, _gelu),
    "gelu_tanh": (1, _gelu_tanh),
    "max": (2, lambda a, b: _extreme("max", a, b)),
    "min": (2, lambda a, b: _extreme("min", a, b)),
    "relu": (1, lambda x: x.at_least(0)),
    "sigmoid": (1, _sigmoid),
    "silu": (1, lambda x: x * _sigmoid(x)),
    "tanh": (1, _tanh),
    "erf": (1, _erf),
    "exp": (1, exp),
    "log": (1, log),
    "pow": (2, _pow),
    "sqrt": (1, lambda x: x.builder.apply("sqrt", x)),
    "rsqrt": (1, lambda x: 1 / x.builder.apply("sqrt", x)),
    "elu": (2, lambda x, alpha: x.if_less(0, (_exp_of_negative(x) - 1) * alpha, x)),
    "hardsigmoid": (1, _hard_sigmoid),
    "hardswish": (1, lambda x: x * _hard_sigmoid(x)),
    "leaky_relu": (2, lambda x, slope: x.if_less(0, x * slope, x)),
    "softplus": (1, _softplus),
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
    "sin": (1, _sine),
    "cos": (1, partial(_sine, is_cosine=True)),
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
SHIFT_FUNCTIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "shift_left": (2, lambda a, bits: a.builder.apply("shift_left", a, bits)),
    "shift_right": (2, lambda a, bits: a.builder.apply("shift_right", a, bits)),
}
INTEGER_FUNCTIONS = (
    *("abs", "clip", "max", "min", "relu", "neg", "sign", "mod", "rem", "where"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", *SHIFT_FUNCTIONS),
)
