"""What no kernel has, in plain float32 arithmetic: rounding to any small float, expm1, log1p."""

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
