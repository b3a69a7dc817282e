"""Weights of one byte with a scale for each block of rows and columns, which kernels take as weights in a format.

Each row then has its own copy of its scales, which adds 3% to blocks of 128 columns.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from kgen.ir.op import Op, Tensor
from kgen.spec.dtypes import E4M3, E5M2, I8, U8
from kgen.spec.format import Blocks, Format, parse_format

_LENGTHS = range(32, 257, 32)  # of a block along K
_SPEC = """
format: {codes}_block{length}
weights: {length}
storage: split
last_block: short
layout:
  - codes: {codes}[{length}]
  - scales: f32
value: scales * codes
"""


def with_format(op: Op) -> Op | None:
    """A contraction with its weights in that format, if they are such a matrix [N, K]."""
    if op.kind != "contraction" or op.is_fused or op.is_integer or len(op.w.layout) != 2:
        return None
    w = in_format(op.w, op.x)
    return replace(op, inputs=(op.x, w, *op.extras)) if w else None


def in_format(w: Tensor, x: Tensor) -> Tensor | None:
    """Weights [..., N, K] in that format, if they are scaled so, and the blocks of x's `compute` fit theirs."""
    if not (w.grid and w.grid.symmetric and w.dtype in (E4M3, E5M2, I8) and w.grid.axes == w.layout and w.blocks):
        return None
    length, block = w.blocks.get(w.layout[-1], 1), x.compute_block
    if length not in _LENGTHS or (block % length and length % block):
        return None
    return Tensor(w.name, U8, w.layout, _format(str(w.dtype), length))


@cache
def _format(codes: str, length: int) -> Format:
    return parse_format(Path(__file__), _SPEC.format(codes=codes, length=length).encode(), ())


def rows_of_a_scale(w: Tensor) -> int:
    return w.blocks.get(w.layout[-2], 1)


def as_blocks(w: Tensor, fmt: Format, codes: np.ndarray, scales: np.ndarray) -> Blocks:
    """The canonical blocks of these weights, from their codes [..., N, K] and their scales."""
    (*matrices, n, k), rows = codes.shape, rows_of_a_scale(w)
    scales = np.broadcast_to(scales, (*matrices, -(-n // rows), -(-k // fmt.weights))).take(np.arange(n) // rows, -2)
    codes, scales = (array.reshape(math.prod(matrices) * n, array.shape[-1]) for array in (codes, scales))
    return fmt.check_arrays(w.name, {w.name: {"codes": codes, "scales": scales}})[2]


def scaled_weights(op: Op, arrays: Mapping[str, np.ndarray]) -> dict[str, Blocks]:
    """The canonical blocks of those of a fused contraction's weights that are scaled so."""
    pairs = ((w, own.format) for w in op.weights if (own := in_format(w, op.x)))
    return {w.name: as_blocks(w, fmt, arrays[w.name], arrays[w.scale.name]) for w, fmt in pairs if fmt and w.scale}
