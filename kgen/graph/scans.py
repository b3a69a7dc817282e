"""Running sums, products, maxima and minima, in work that is in proportion to the length.

Each short block is scanned alone, and joined with the scan of the blocks' totals.
"""

from functools import partial, reduce

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import is_float, limits
from kgen.graph.ir import Node
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import volume

_BLOCK = 8
_USUAL_LENGTH = _BLOCK**6  # a symbolic length is assumed to be no greater


def scan(kind: str, x: Node, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    """The "sum", "product", "max" or "min" of each element and those before it, or if `exclusive` of those alone."""
    length = x.shape[axis]
    longest = length if isinstance(length, int) else _USUAL_LENGTH
    dims.assume(longest - length, ">=")
    rows = ops.widened(ops.reshape(x, (volume(x.shape[:axis]), length, volume(x.shape[axis + 1 :]))))
    return ops.reshape(ops.narrowed(_scanned(kind, rows, longest, exclusive, reverse), x.dtype), x.shape)


def _scanned(kind: str, rows: Node, longest: int, exclusive: bool, reverse: bool) -> Node:
    """Along the second of three axes, whose length is at most `longest`."""
    low, high = (-np.inf, np.inf) if is_float(rows.dtype) else limits(rows.dtype)
    neutral = ops.constant({"sum": 0, "product": 1, "max": low, "min": high}[kind], rows.dtype)
    join = partial(apply, {"sum": "add", "product": "mul"}.get(kind, kind))
    (outer, length, inner), block = rows.shape, max(min(longest, _BLOCK), 1)
    count = (length + block - 1) // block
    padded = ops.pad(rows, neutral, [(0, 0), (0, count * block - length), (0, 0)])
    blocks = ops.reshape(padded, (outer * count, block, inner))
    # A block's scan is the sum of its shifted copies, which are views of one padded copy.
    spare = block - 1 + exclusive
    shifted = ops.pad(blocks, neutral, [(0, 0), (0, spare) if reverse else (spare, 0), (0, 0)])
    terms = [ops.narrow(shifted, 1, start + (exclusive and reverse), block) for start in range(block)]
    if longest > block:
        members = (ops.narrow(blocks, 1, place, 1) for place in range(block))
        totals = reduce(join, members) if kind == "product" else ops.reduce(kind, blocks, [1])
        totals = ops.reshape(totals, (outer, count, inner))
        carried = _scanned(kind, totals, -(-longest // block), exclusive=True, reverse=reverse)
        terms.append(ops.reshape(carried, (outer * count, 1, inner)))
    return ops.narrow(ops.reshape(reduce(join, terms), padded.shape), 1, 0, length)
