"""Nodes that work on each row, along the last axis, and what they compute."""

import math

import numpy as np

from kgen.graph.elementwise import BOOL, I32, is_float
from kgen.graph.ir import Node, require
from kgen.ir.dims import Dim, assume, same, same_shape


def rope(x: Node, cos: Node, sin: Node, interleaved: bool = False) -> Node:
    """Turns the first R pairs of each row: columns (i, i + R), or if `interleaved` (2 i, 2 i + 1).

    The tables are [..., R]. Their leading axes are the first of x, so [T, R] serves all heads of x [T, H, D]. One of
    size 1 is broadcast.
    """
    fits = 0 < cos.rank <= x.rank and same_shape(cos.shape, sin.shape) and all(is_float(t.dtype) for t in (x, cos, sin))
    fits = fits and all(own == 1 or same(own, size) for own, size in zip(cos.shape[:-1], x.shape, strict=False))
    require(fits and assume(x.shape[-1] - 2 * cos.shape[-1], ">="), f"{cos.type} and {sin.type} cannot turn {x.type}")
    return Node("rope", (x, cos, sin), x.dtype, x.shape, {"interleaved": interleaved})


def hadamard(x: Node, block: int) -> Node:
    """Each `block` columns by Sylvester's matrix over sqrt(block), which is its own inverse."""
    require(block > 0 and not block & (block - 1), f"a Hadamard rotation's block is a power of two, not {block}")
    fits = x.rank and is_float(x.dtype) and same(x.shape[-1] % block, 0)
    require(fits, f"the rows of {x.type} are not whole blocks of {block} floats")
    return Node("hadamard", (x,), x.dtype, x.shape, {"block": block})


def top_k(x: Node, k: Dim, largest: bool = True) -> tuple[Node, Node]:
    """The k largest of each row, or the least, in order; and their places as int32.

    Of equal values the earlier comes first. NaN is larger than any number.
    """
    fits = x.rank and x.dtype != BOOL and assume(k, ">=") and assume(x.shape[-1] - k, ">=")
    require(fits, f"the rows of {x.type} have no {k} numbers to pick")
    shape, attrs = (*x.shape[:-1], k), {"largest": largest}
    return Node("top_k", (x,), x.dtype, shape, attrs), Node("arg_top_k", (x,), I32, shape, attrs)


def turned(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> np.ndarray:
    pairs = cos.shape[-1]
    cos, sin = (table.reshape(*table.shape[:-1], *(1,) * (x.ndim - table.ndim), pairs) for table in (cos, sin))
    first = np.arange(pairs) * (1 + interleaved)
    second = first + (1 if interleaved else pairs)
    y, product = x.copy(), (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)
    y[..., first], y[..., second] = product.real, product.imag
    return y


def rotated(x: np.ndarray, block: int) -> np.ndarray:
    places = np.arange(block)
    signs = 1.0 - 2 * (np.bitwise_count(places[:, None] & places) & 1)
    return x.reshape(-1, block) @ signs / math.sqrt(block)
