"""Lays out the constant weights of a contraction or a convolution for a GPU."""

import numpy as np

from kgen.emitters.cuda.packing.dense import padded
from kgen.ir.problem import Problem, View

_MOST_DEPTHWISE = 4  # channels of a group, in and out


def is_depthwise(groups: int, n: int, channels: int) -> bool:
    """Groups this small would leave a tile nearly empty, so a thread takes a run of groups instead."""
    return groups > 1 and n <= _MOST_DEPTHWISE and 0 < channels <= _MOST_DEPTHWISE


def pack_igemm(w: np.ndarray, depthwise: bool) -> np.ndarray:
    """The bytes of [G, N, K], or if depthwise of [N, K, G], with each row padded."""
    rows = np.ascontiguousarray(w.transpose(1, 2, 0) if depthwise else w).view(np.uint8)
    return np.pad(rows, ((0, 0), (0, 0), (0, padded(rows.shape[-1]) - rows.shape[-1])))


def column_sums(w: np.ndarray, depthwise: bool) -> np.ndarray:
    """Of the codes, wrapping: [G, N], or if depthwise [N, G]."""
    sums = w.sum(axis=2, dtype=np.int32)
    return np.ascontiguousarray(sums.T if depthwise else sums)


def packed_view(problem: Problem, view: View, size: int, depthwise: bool) -> View:
    """Where `pack_igemm` puts the elements, of this size, that `view` finds in the dense [G, N, K]."""
    k, strides = problem.k, view.strides
    if depthwise:
        pitch = padded(problem.sizes[0] * size) // size
        return View(0, (1, *(stride * pitch for stride in strides[1:])))
    pitch = padded(k * size) // size
    within = range(2, 5) if problem.windows else ()
    outer = (step if axis in within else step // max(k, 1) * pitch for axis, step in enumerate(strides[:-1]))
    return View(0, (*outer, 1))
