"""Functions that no kernel has, from those that kernels do have. All are within a few units of float32's last place."""

import math
from collections.abc import Callable
from functools import partial

from kgen.graph.ir import Node
from kgen.graph.ops import apply


def _cbrt(x: Node) -> Node:
    """A step of Newton's method makes up for 1/3 being rounded."""
    size = apply("abs", x)
    root = apply("pow", size, 1 / 3)
    excess = apply("div", apply("sub", root, apply("div", size, apply("mul", root, root))), 3)
    excess = apply("where", apply("not_equal", excess, excess), 0, excess)
    return apply("mul", apply("sign", x), apply("sub", root, excess))


def _erfc(x: Node) -> Node:
    """1 - erf(x) would lose the tail, which GELU keeps: gelu(z) / z is erfc(-z / sqrt(2)) / 2."""
    z = apply("mul", apply("min", x, 16), -math.sqrt(2))
    tail = apply("mul", apply("div", apply("gelu", z), z), 2)
    return apply("where", apply("less", x, 0.5), apply("sub", 1, apply("erf", x)), tail)


def _is_negative(x: Node) -> Node:
    """True of -0 too."""
    return apply("less", apply("min", x, apply("div", 1, x)), 0)


def _atan2(y: Node, x: Node) -> Node:
    rise, run = apply("abs", y), apply("abs", x)
    slope = apply("div", apply("min", rise, run), apply("max", rise, run))
    slope = apply("where", apply("equal", rise, run), apply("sign", rise), slope)
    angle = apply("atan", slope)
    angle = apply("where", apply("greater", rise, run), apply("sub", math.pi / 2, angle), angle)
    angle = apply("where", _is_negative(x), apply("sub", math.pi, angle), angle)
    return apply("where", _is_negative(y), apply("neg", angle), angle)


COMPOUND: dict[str, Callable[..., Node]] = {
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
    "tan": lambda x: apply("div", apply("sin", x), apply("cos", x)),
    "exponential_minus_one": partial(apply, "expm1"),
    "log_plus_one": partial(apply, "log1p"),
    "cbrt": _cbrt,
    "atan2": _atan2,
    "chlo.erfc": _erfc,
}
