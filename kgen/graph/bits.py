"""Operations on the bits of integers of any width. Kernels have no unsigned types of over 16 bits, and need none."""

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import I64
from kgen.graph.ir import Node
from kgen.graph.ops import apply


def _signed(x: Node) -> Node:
    return ops.bitcast(x, f"i{x.dtype.itemsize}") if x.dtype.kind == "u" and x.dtype.itemsize > 2 else x


def _as(x: Node, dtype: np.dtype) -> Node:
    return x if x.dtype == dtype else ops.bitcast(x, dtype)


def bitwise(op: str, a: Node, b: Node) -> Node:
    """`op` is "and", "or" or "xor"."""
    ops.require(a.dtype == b.dtype and a.dtype.kind in "iu", f"{a.type} and {b.type} are not integers of one type")
    return _as(apply(f"bit_{op}", _signed(a), _signed(b)), a.dtype)


def inverted(x: Node) -> Node:
    return bitwise("xor", x, ops.constant(~np.zeros((), x.dtype)))


def shifted(kind: str, x: Node, amount: Node, width: int | None = None) -> Node:
    """A "left", "logical" or "arithmetic" shift of the low `width` bits, by default all that the type has.

    An amount outside range(width) shifts them all out. Bits of the result past `width` may be anything.
    """
    ops.require(x.dtype == amount.dtype and x.dtype.kind in "iu", f"{x.type} cannot be shifted by {amount.type}")
    width = width or 8 * x.dtype.itemsize
    value, amount = ops.cast(_signed(x), I64), ops.cast(_signed(amount), I64)
    is_inside = apply("and", apply("greater_equal", amount, 0), apply("less", amount, width))
    if kind == "arithmetic":
        value = apply("shift_right", apply("shift_left", value, 64 - width), 64 - width)
        result = apply("shift_right", value, apply("where", is_inside, amount, 63))
    elif kind == "left":
        result = apply("where", is_inside, apply("shift_left", value, amount), 0)
    else:
        unwanted = apply("shift_left", apply("shift_left", ops.constant(-1, I64), apply("sub", width - 1, amount)), 1)
        kept = apply("bit_and", apply("shift_right", value, amount), apply("bit_xor", unwanted, -1))
        result = apply("where", is_inside, kept, 0)
    return _as(ops.cast(result, _signed(x).dtype), x.dtype)
