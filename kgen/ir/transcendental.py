"""Exponentials, logarithms, and the trigonometric and hyperbolic functions, written in a program's primitives.

Maths libraries differ in their last bits, which would change an integer output from one target to the next. The
polynomials here are series, or least-squares fits of relative error at Chebyshev nodes, good to about one float32 step.
"""

import math
from collections.abc import Sequence
from functools import partial

from kgen.ir.program import ROUNDER, Value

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
_ATAN_TAIL = tuple((-1) ** n / (2 * n + 1) for n in range(1, 9))  # (atan(x) / x - 1) / x^2, in x^2
_NEGLIGIBLE = 2.0**-25  # below this, adding x^2 does not change x
_ONE_SIDED = 20  # from here on, adding exp(-x) does not change exp(x)


def sqrt(x: Value) -> Value:
    return x.builder.apply("sqrt", x)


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


def exp_of_negative(x: Value) -> Value:
    """exp(x) for x <= 0."""
    mantissa, biased = _exp_parts(x)
    return x.if_less(_EXP_FLOOR, 0, mantissa * x.builder.apply("exponent", biased))


def exp(x: Value, is_negative: bool = False) -> Value:
    """With `is_negative`, a shorter one for x <= 0 that gives 0 in place of subnormal results."""
    if is_negative:
        return exp_of_negative(x)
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
    return x.builder.value(0).if_less(x, result, x.if_less(0, nan(x), x.if_nan(x, -math.inf)))


def nan(x: Value) -> Value:
    return (x - x) * math.inf


def erf(x: Value) -> Value:
    t = 4 / (abs(x) * math.sqrt(2) + 4)
    far = 1 - _polynomial(t, _NORMAL_TAIL) * t * exp_of_negative(0 - x * x) * 2
    return abs(x).if_less(0.75, _polynomial(x * x, _ERF_SERIES) * x, x.if_less(0, 0 - far, far))


def softplus(x: Value) -> Value:
    return x.at_least(0) + log1p(exp_of_negative(0 - abs(x)))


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


def sine(x: Value, is_cosine: bool = False) -> Value:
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


def sigmoid(x: Value) -> Value:
    small = exp_of_negative(0 - abs(x))
    return x.if_less(0, small, 1) / (small + 1)


def tanh(x: Value) -> Value:
    small = exp_of_negative(abs(x) * -2)
    far = x.if_less(0, small - 1, 1 - small) / (small + 1)
    near = _polynomial(x * x, _TANH_TAIL) * (x * x) * x + x
    return abs(x).if_less(_TANH_NEAR_ZERO, near, far)


def gelu(x: Value) -> Value:
    t = 4 / (abs(x) + 4)
    tail = _polynomial(t, _NORMAL_TAIL) * t * exp_of_negative(x * x * -0.5)
    return x * x.if_less(0, tail, 1 - tail)


def gelu_tanh(x: Value) -> Value:
    return x * sigmoid((x * x * 0.044715 + 1) * x * (2 * math.sqrt(2 / math.pi)))


def expm1(x: Value) -> Value:
    near = _polynomial(x, _EXP_TAIL) * x * x + x
    return abs(x).if_less(_NEGLIGIBLE, x, abs(x).if_less(math.log(2) / 2, near, exp(x) - 1))


def log1p(x: Value) -> Value:
    whole = x + 1
    lost = whole.if_less(2.0**24, x.builder.value(0).if_less(whole, (whole - 1 - x) / whole, 0), 0)  # by rounding
    return abs(x).if_less(_NEGLIGIBLE, x, log(whole) - lost)


def _odd(x: Value, of_size: Value) -> Value:
    """An odd function that is x near 0, from its value at abs(x)."""
    return abs(x).if_less(_NEGLIGIBLE, x, x.if_less(0, 0 - of_size, of_size))


def atan(x: Value) -> Value:
    """Arguments past tan(pi / 8) are turned back by one or two eighths of a turn."""
    size = abs(x)
    is_near, is_middle = (partial(size.if_less, math.tan(math.pi * eighths / 8)) for eighths in (1, 3))
    rest = is_near(size, is_middle(size - 1, -1)) / is_near(1, is_middle(size + 1, size))
    angle = _polynomial(rest * rest, _ATAN_TAIL) * (rest * rest) * rest + rest
    return _odd(x, angle + is_near(0, is_middle(math.pi / 4, math.pi / 2)))


def asin(x: Value) -> Value:
    return atan(x / sqrt((1 - x) * (x + 1)))


def acos(x: Value) -> Value:
    return atan(sqrt((1 - x) / (x + 1))) * 2


def _half_exp(size: Value) -> Value:
    """exp(size) / 2, which is finite a little further than exp(size)."""
    root = exp(size * 0.5)
    return root * 0.5 * root


def sinh(x: Value) -> Value:
    excess = expm1(abs(x))
    return _odd(x, abs(x).if_less(_ONE_SIDED, (excess + excess / (excess + 1)) * 0.5, _half_exp(abs(x))))


def cosh(x: Value) -> Value:
    power = exp(abs(x))
    return abs(x).if_less(_ONE_SIDED, (power + 1 / power) * 0.5, _half_exp(abs(x)))


def _area(size: Value, excess: Value) -> Value:
    """log1p(excess), or where `size` is so large that its square might overflow, log(2 * size)."""
    is_small = partial(size.if_less, 2.0**12)
    return log1p(is_small(excess, size - 1)) + is_small(0, math.log(2))


def asinh(x: Value) -> Value:
    return _odd(x, _area(abs(x), abs(x) + x * x / (sqrt(x * x + 1) + 1)))


def acosh(x: Value) -> Value:
    return x.if_less(1, nan(x), _area(x, x - 1 + sqrt((x - 1) * (x + 1))))


def atanh(x: Value) -> Value:
    return _odd(x, log1p(abs(x) * 2 / (1 - abs(x))) * 0.5)
