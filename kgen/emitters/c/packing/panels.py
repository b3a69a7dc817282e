"""The constant weights of a contraction or a convolution, as a CPU's tiles read them."""

import math
from collections.abc import Sequence

import numpy as np

from kgen.emitters.c.packing.formats import aligned_bytes

_ELEMENTS_AT_ONCE = 1 << 20


def block_diagonal(w: np.ndarray, zero: np.ndarray, channels: int, count: int) -> np.ndarray:
    """[G / count, N * count, K * count]: that many groups as one, with `zero` [G, N] for each other's channels."""
    groups, n, k = w.shape
    whole = np.empty((groups // count, count, n, k // channels, count, channels), w.dtype)
    whole[...] = zero.reshape(groups // count, count, n, 1, 1, 1)
    for member in range(count):
        whole[:, member, :, :, member] = w[member::count].reshape(groups // count, n, k // channels, channels)
    return whole.reshape(groups // count, count * n, count * k)


def by_phase(w: np.ndarray, zero: np.ndarray, taps: Sequence[int], phases: Sequence[int]) -> np.ndarray:
    """[phases * G, N, K]: phase p has taps p, p + phases and so on. Those past the last are `zero` [G, N]."""
    groups, n, k = w.shape
    kept = [-(-count // step) for count, step in zip(taps, phases, strict=True)]
    channels = k // math.prod(taps)
    whole = np.empty((groups, n, *np.multiply(kept, phases), channels), w.dtype)
    whole[...] = zero.reshape(groups, n, 1, 1, 1, 1)
    whole[:, :, : taps[0], : taps[1], : taps[2]] = w.reshape(groups, n, *taps, channels)
    split = whole.reshape(groups, n, kept[0], phases[0], kept[1], phases[1], kept[2], phases[2], channels)
    return split.transpose(3, 5, 7, 0, 1, 2, 4, 6, 8).reshape(math.prod(phases) * groups, n, math.prod(kept) * channels)


def spread_channels(w: np.ndarray, lanes: Sequence[int], kr: int) -> np.ndarray:
    """Depthwise weights [G, N, taps] with a K group for each tap, which is 0 but at the channel's place in x's.

    The channels of each panel go to these `lanes`.
    """
    groups, n, taps = w.shape
    channel = np.arange(n)
    spread = np.zeros((groups, n + -n % len(lanes), kr, taps), w.dtype)
    spread[:, channel - channel % len(lanes) + np.take(lanes, channel, mode="wrap"), channel % kr] = w
    return spread.swapaxes(2, 3).reshape(groups, -1, taps * kr)


def interleaved_taps(w: np.ndarray, width: int, lines: int, kr: int) -> np.ndarray:
    """Depthwise weights [G, N, taps], in lines of `width`, with a K group for each column of so many `lines`."""
    groups, n, taps = w.shape
    line = np.arange(taps // width)
    interleaved = np.zeros((groups, n, -(-len(line) // lines), kr, width), w.dtype)
    interleaved[:, :, line // lines, line % lines] = w.reshape(groups, n, -1, width)
    return interleaved.swapaxes(3, 4).reshape(groups, n, -1)


def pack_panels(
    w: np.ndarray, minus: np.ndarray, element: np.dtype, *, run: int, kr: int, lanes: int, panels: int
) -> np.ndarray:
    """The bytes of [G][RHS block][K group][column][kr], for w [G, N, K] less `minus` [G, N].

    Each `run` of K is filled up to whole K groups with zeros, and the last RHS block to whole panels.
    """
    groups, n, k = w.shape
    runs, run_groups = k // max(run, 1), -(-run // kr)
    k_groups, columns = runs * run_groups, n + -n % lanes
    packed = aligned_bytes(groups * columns * k_groups * kr * element.itemsize)
    matrices = packed.view(element).reshape(groups, columns * k_groups * kr)
    lane = np.dtype(f"u{kr * element.itemsize}")
    for first in range(0, n, panels * lanes):
        width, kept = min(panels * lanes, columns - first), slice(first, first + panels * lanes)
        step = max(1, _ELEMENTS_AT_ONCE // max(1, width * k))
        for some in (slice(group, group + step) for group in range(0, groups, step)):
            values = w[some, kept]
            if minus.any():
                values = values - minus[some, kept, None].astype(np.int16 if w.itemsize == 1 else np.int64)
            count, rows, _ = values.shape
            whole = np.zeros((count, width, runs, run_groups * kr), element)
            whole[:, :rows, :, :run] = values.reshape(count, rows, runs, run)
            rhs_block = whole.view(lane).reshape(count, width, k_groups).transpose(0, 2, 1)
            matrices.view(lane)[some, first * k_groups : (first + width) * k_groups] = rhs_block.reshape(
                count, width * k_groups
            )
    return packed
