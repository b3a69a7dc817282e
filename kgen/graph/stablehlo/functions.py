"""Functions that no kernel has, from those that kernels do have. All are within a few units of float32's last place."""

import math
from collections.abc import Callable

from kgen.graph.ir import Node
from kgen.graph.ops import apply


def _expm1(x: Node) -> Node:
    """Near 0, exp(x) - 1 would lose the digits that tanh keeps."""
    power = apply("exp", x)
    near = apply("mul", apply("tanh", apply("mul", x, 0.5)), apply("add", power, 1))
    return apply("where", apply("less", apply("abs", x), 0.5), near, apply("sub", power, 1))


def _log1p(x: Node) -> Node:
    """The quotient makes up for the rounding of 1 + x."""
    total, bounded = apply("add", x, 1), apply("min", x, 2.0**64)
    kept = apply("sub", apply("add", bounded, 1), 1)
    return apply("where", apply("equal", kept, 0), x, apply("mul", apply("log", total), apply("div", bounded, kept)))


def _cbrt(x: Node) -> Node:
    """A step of Newton's method makes up for 1/3 being rounded."""
    size = apply("abs", x)
    root = apply("pow", size, 1 / 3)
    excess = apply("div", apply("sub", root, apply("div", size, apply("mul", root, root))), 3)
    excess = apply("where", apply("not_equal", excess, excess), 0, excess)
    return apply("mul", apply("sign", x), apply("sub", root, excess))


def _is_negative(x: Node) -> Node:
    """True of -0 too."""
    return apply("less", apply("min", x, apply("div", 1, x)), 0)


def _atan2(y: Node, x: Node) -> Node:
    """Folds the angle to within a sixteenth of a turn from 0, where nine terms of its series are enough."""
    rise, run = apply("abs", y), apply("abs", x)
    slope = apply("div", apply("min", rise, run), apply("max", rise, run))
    slope = apply("where", apply("equal", rise, run), apply("sign", rise), slope)
    is_far = apply("greater", slope, math.tan(math.pi / 8))
    near = apply("where", is_far, apply("div", apply("sub", slope, 1), apply("add", slope, 1)), slope)
    square = apply("mul", near, near)
    series = apply("mul", square, 1 / 17)
    for power in range(15, 1, -2):
        series = apply(
            "mul", apply("sub", series, 1 / power) if power % 4 == 3 else apply("add", series, 1 / power), square
        )
    angle = apply("add", near, apply("mul", near, series))
    angle = apply("where", is_far, apply("add", angle, math.pi / 4), angle)
    angle = apply("where", apply("greater", rise, run), apply("sub", math.pi / 2, angle), angle)
    angle = apply("where", _is_negative(x), apply("sub", math.pi, angle), angle)
    return apply("where", _is_negative(y), apply("neg", angle), angle)


COMPOUND: dict[str, Callable[..., Node]] = {
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
    "tan": lambda x: apply("div", apply("sin", x), apply("cos", x)),
    "exponential_minus_one": _expm1,
    "log_plus_one": _log1p,
    "cbrt": _cbrt,
    "atan2": _atan2,
    "chlo.erfc": lambda x: apply("sub", 1, apply("erf", x)),  # near 0, to the last place of 1 only
}
