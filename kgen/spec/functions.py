"""The functions that a fusion may call, written in a program's primitives.

Maths libraries differ in their last bits, which would change an integer output from one target to the next. The
polynomials here are least-squares fits of relative error at Chebyshev nodes, good to about one float32 step.
"""

import math
from collections.abc import Callable, Sequence

from kgen.spec.program import ROUNDER, Value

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


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _exp_of_negative(x: Value) -> Value:
    """exp(x) for x <= 0."""
    biased = x * math.log2(math.e) + (ROUNDER + 127)  # the low bits now hold the result's exponent field
    power = biased - (ROUNDER + 127)
    rest = x - power * _LN2_HIGH - power * (math.log(2) - _LN2_HIGH)
    mantissa = _polynomial(rest, _EXP_TAIL) * rest * rest + rest + 1
    return x.if_less(_EXP_FLOOR, 0, mantissa * x.builder.apply("exponent", biased))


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
}
