"""What no kernel has, in plain float32 arithmetic: rounding to any small float, exact remainders, expm1, log1p."""

import math

from kgen.graph.ir import Node
from kgen.graph.ops import apply

_LARGEST = 2.0**100  # the products below stay finite up to here


def snap(x: Node, mantissa_bits: Node | float, least_step: Node | float, rounding: str = "half_even") -> Node:
    """`x` with `mantissa_bits` after the leading one, in steps of no less than `least_step`."""
    spread = apply("mul", apply("min", apply("abs", x), _LARGEST), 2.0**23 + 1)
    # Taking the float just below `spread` from it leaves the power of two at or below |x| (Rump, 2009).
    power = apply("sub", spread, apply("mul", spread, 1 - 2.0**-24))
    step = apply("max", apply("div", power, apply("pow", 2.0, mantissa_bits)), least_step)
    return apply("mul", apply(f"round_{rounding}", apply("div", x, step)), step)


def remainder(a: Node, b: Node, largest_quotient: float = 2.0**277) -> Node:
    """C's fmod, by a long division with digits of 11 bits. By default it is exact for any two float32."""
    rest, divisor = apply("abs", a), apply("abs", b)
    for digit in reversed(range(int(math.log2(min(max(largest_quotient, 1), 2.0**277))) // 11 + 1)):
        step = divisor
        for bits in (4 * digit, 4 * digit, 3 * digit):
            step = apply("mul", step, 2.0**bits)
        shrink = apply("where", apply("less", 1, step), 2.0**-13, 1)  # so that nothing below overflows
        top, unit = apply("mul", rest, shrink), apply("mul", step, shrink)
        spread = apply("mul", unit, 2**12 + 1)
        high = apply("sub", spread, apply("sub", spread, unit))  # a digit times either half of `unit` is exact
        count = apply("round_floor", apply("div", top, unit))
        left = apply("sub", apply("sub", top, apply("mul", count, high)), apply("mul", count, apply("sub", unit, high)))
        left = apply("where", apply("less", left, 0), apply("add", left, unit), left)  # the quotient was rounded up
        rest = apply("where", apply("less", rest, step), rest, apply("div", left, shrink))
    return apply("mul", rest, apply("sign", a))


def expm1(x: Node) -> Node:
    """Near 0, exp(x) - 1 would lose the digits that tanh keeps."""
    power = apply("exp", x)
    near = apply("mul", apply("tanh", apply("mul", x, 0.5)), apply("add", power, 1))
    return apply("where", apply("less", apply("abs", x), 0.5), near, apply("sub", power, 1))


def log1p(x: Node) -> Node:
    """The quotient makes up for the rounding of 1 + x."""
    total, bounded = apply("add", x, 1), apply("min", x, 2.0**64)
    kept = apply("sub", apply("add", bounded, 1), 1)
    return apply("where", apply("equal", kept, 0), x, apply("mul", apply("log", total), apply("div", bounded, kept)))
