"""The constant weights of a contraction or a convolution, as a CPU's tiles read them."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import NamedTuple

import numpy as np

from kgen.emitters.aligned import aligned_bytes
from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT
from kgen.emitters.c.igemm_method import (
    IgemmArithmetic,
    arithmetic_for,
    epilogue_slots,
    groups_together,
    phases_of,
    run_taps,
    sliding,
    suits_depthwise,
    suits_packed_rows,
    unfolded,
    with_packed_rows,
)
from kgen.emitters.c.isa import Isa
from kgen.emitters.matrices import Arrays, by_weight_row, fold_igemm
from kgen.emitters.offsets import Folding
from kgen.emitters.target import Constants, Packing
from kgen.ir.axes import roles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op
from kgen.ir.shapes import Dims

_ELEMENTS_AT_ONCE = 1 << 20


class PackedWeights(NamedTuple):
    """What packing decided: a layer's facts. `IgemmSet` says what `phases` and the next three mean."""

    is_depthwise: bool
    slide: tuple[int, int] | None
    folding: tuple[bool, bool, bool]
    phases: tuple[int, ...]
    groups_together: int
    run_taps: int
    rhs_block_panels: int
    packs_rows: bool = False


def pack_weights(op: Op, constants: Constants, isa: Isa) -> Packing:
    """The panels, what can be folded, and the facts of `PackedWeights`."""
    arrays, shape = constants.arrays, constants.shapes[op.w.name]
    groups, n, k = arrays[op.w.name].shape
    own_taps = [shape[op.w.layout.index(axis)] for axis in roles(op).taps]
    taps, phases = [1, 1, 1, *own_taps][-3:], phases_of(op, constants.attributes, own_taps)
    channels = k // max(math.prod(taps), 1)
    together = groups_together(op, isa, groups, n, channels)
    if together > 1:
        w = _block_diagonal(arrays[op.w.name], _zero_points(op, arrays, shape), channels, together)
        arrays, (groups, n, k), channels = {**arrays, op.w.name: w}, w.shape, channels * together
    if math.prod(phases) > 1:
        arrays = _in_phases(op, arrays, shape, taps, phases)
    arithmetic = arithmetic_for(op, isa, True, suits_depthwise(op, isa, groups, n, channels))
    arithmetic = sliding(op, arithmetic, constants.attributes, taps)
    if (instead := with_packed_rows(op, arithmetic)) and suits_packed_rows(
        constants.attributes, taps, phases, n, channels
    ):
        [arithmetic] = instead
    folding, w = unfolded(op, arithmetic), arrays[op.w.name]
    minus = np.full(len(w) * n, -arithmetic.w_shift(op.w.dtype))
    packed: dict[str, np.ndarray] = {}
    if not arithmetic.is_centred:
        folding, packed = _fold(op, arithmetic, arrays, shape)
    elif op.w.zero_point:
        minus = _zero_points(op, arrays, shape)
    if arithmetic.is_depthwise:
        w = w.reshape(len(w) // groups, groups * n, -1)
    if arithmetic.is_depthwise and not arithmetic.is_centred:
        channels = arithmetic.kr
        if arithmetic.slide:
            w = _interleaved_taps(w, taps[2], arithmetic.interleaved_lines, channels)
        else:
            w = _spread_channels(w, arithmetic.channel_lanes, channels)
        minus = np.zeros(w.shape[:2], np.int8)
    dilation = (1, *constants.attributes.dilation)[-1]
    facts = PackedWeights(
        is_depthwise=arithmetic.is_depthwise,
        slide=arithmetic.slide and (arithmetic.slide.taps, arithmetic.slide.stride),
        folding=astuple(folding),
        phases=phases,
        groups_together=together,
        run_taps=run_taps(arithmetic, channels, -(-taps[2] // phases[2]), dilation),
        rhs_block_panels=arithmetic.rhs_block_panels(w.shape[1]),
        packs_rows=arithmetic.packs_rows,
    )
    packed[op.w.name] = _panels(
        w,
        minus.reshape(w.shape[:2]),
        arithmetic.w_element.numpy,
        run=channels * facts.run_taps,
        kr=arithmetic.kr,
        lanes=isa.lanes,
        panels=facts.rhs_block_panels,
    )
    return packed, facts._asdict()


def _fold(op: Op, arithmetic: IgemmArithmetic, arrays: Arrays, w_shape: Dims) -> tuple[Folding, dict[str, np.ndarray]]:
    offsets = fold_igemm(op, arrays, w_shape, arithmetic.x_shift(op.x.dtype), arithmetic.w_shift(op.w.dtype))
    folding = replace(offsets.left, row_sums=bool(offsets.w_zero_point.any()))
    folded = {OFFSET: offsets.offset, COLUMN_SUMS: offsets.column_sums, W_ZERO_POINT: offsets.w_zero_point}
    return folding, {slot.name: folded[slot] for slot in epilogue_slots(op, folding, True) if slot in folded}


def _zero_points(op: Op, arrays: Arrays, shape: Dims) -> np.ndarray:
    """[G * N]: the weights that stand for 0."""
    w, slot = arrays[op.w.name], op.w.zero_point
    return by_weight_row(op, arrays, shape, slot) if slot else np.zeros(math.prod(w.shape[:2]), w.dtype)


def _in_phases(op: Op, arrays: Arrays, shape: Dims, taps: Sequence[int], phases: Sequence[int]) -> Arrays:
    """The constants that are folded, with each phase of a convolution as further groups."""
    w, zero_point, bias = arrays[op.w.name], op.w.zero_point, epilogue(op).bias
    names = [slot for slot in (zero_point, bias and bias.slot) if slot and slot.name in arrays]
    rows = {slot.name: by_weight_row(op, arrays, shape, slot) for slot in names}
    repeated = {name: np.tile(array, math.prod(phases)) for name, array in rows.items()}
    return {**arrays, **repeated, op.w.name: _by_phase(w, _zero_points(op, arrays, shape), taps, phases)}


def _block_diagonal(w: np.ndarray, zero: np.ndarray, channels: int, count: int) -> np.ndarray:
    """[G / count, N * count, K * count]: that many groups as one, with `zero` [G, N] for each other's channels."""
    groups, n, k = w.shape
    whole = np.empty((groups // count, count, n, k // channels, count, channels), w.dtype)
    whole[...] = zero.reshape(groups // count, count, n, 1, 1, 1)
    for member in range(count):
        whole[:, member, :, :, member] = w[member::count].reshape(groups // count, n, k // channels, channels)
    return whole.reshape(groups // count, count * n, count * k)


def _by_phase(w: np.ndarray, zero: np.ndarray, taps: Sequence[int], phases: Sequence[int]) -> np.ndarray:
    """[phases * G, N, K]: phase p has taps p, p + phases and so on. Those past the last are `zero` [G, N]."""
    groups, n, k = w.shape
    kept = [-(-count // step) for count, step in zip(taps, phases, strict=True)]
    channels = k // math.prod(taps)
    whole = np.empty((groups, n, *np.multiply(kept, phases), channels), w.dtype)
    whole[...] = zero.reshape(groups, n, 1, 1, 1, 1)
    whole[:, :, : taps[0], : taps[1], : taps[2]] = w.reshape(groups, n, *taps, channels)
    split = whole.reshape(groups, n, kept[0], phases[0], kept[1], phases[1], kept[2], phases[2], channels)
    return split.transpose(3, 5, 7, 0, 1, 2, 4, 6, 8).reshape(math.prod(phases) * groups, n, math.prod(kept) * channels)


def _spread_channels(w: np.ndarray, lanes: Sequence[int], kr: int) -> np.ndarray:
    """Depthwise weights [G, N, taps] with a K group for each tap, which is 0 but at the channel's place in x's.

    The channels of each panel go to these `lanes`.
    """
    groups, n, taps = w.shape
    channel = np.arange(n)
    spread = np.zeros((groups, n + -n % len(lanes), kr, taps), w.dtype)
    spread[:, channel - channel % len(lanes) + np.take(lanes, channel, mode="wrap"), channel % kr] = w
    return spread.swapaxes(2, 3).reshape(groups, -1, taps * kr)


def _interleaved_taps(w: np.ndarray, width: int, lines: int, kr: int) -> np.ndarray:
    """Depthwise weights [G, N, taps], in lines of `width`, with a K group for each column of so many `lines`."""
    groups, n, taps = w.shape
    line = np.arange(taps // width)
    interleaved = np.zeros((groups, n, -(-len(line) // lines), kr, width), w.dtype)
    interleaved[:, :, line // lines, line % lines] = w.reshape(groups, n, -1, width)
    return interleaved.swapaxes(3, 4).reshape(groups, n, -1)


def _panels(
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
