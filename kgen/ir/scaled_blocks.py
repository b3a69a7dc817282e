"""Weights of one byte with a scale for each block of rows and columns, which kernels take as weights in a format.

Each row then has its own copy of its scales, which adds 3% to blocks of 128 columns.
"""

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
    w, grid = op.w, op.w.grid
    if op.kind != "contraction" or op.is_fused or op.is_integer or not (grid and grid.symmetric):
        return None
    if w.dtype not in (E4M3, E5M2, I8) or len(w.layout) != 2 or grid.axes != w.layout:
        return None
    length, block = w.blocks.get(w.layout[1], 1), op.x.compute_block
    if length not in _LENGTHS or (block % length and length % block):
        return None
    return replace(op, inputs=(op.x, Tensor(w.name, U8, w.layout, _format(str(w.dtype), length)), *op.extras))


@cache
def _format(codes: str, length: int) -> Format:
    return parse_format(Path(__file__), _SPEC.format(codes=codes, length=length).encode(), ())


def rows_of_a_scale(w: Tensor) -> int:
    return w.blocks.get(w.layout[0], 1)


def as_blocks(w: Tensor, fmt: Format, codes: np.ndarray, scales: np.ndarray) -> Blocks:
    """The canonical blocks of these weights, from their codes [N, K] and their scales."""
    n, k, rows = *codes.shape, rows_of_a_scale(w)
    scales = np.broadcast_to(scales, (-(-n // rows), -(-k // fmt.weights)))[np.arange(n) // rows]
    return fmt.check_arrays(w.name, {w.name: {"codes": codes, "scales": scales}})[2]
