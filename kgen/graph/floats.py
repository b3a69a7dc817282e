"""Rounding to any small float, in plain float32 arithmetic."""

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
