"""Packs weights for a GPU: formats into weight tiles, and plain weights into padded rows."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from kgen.emitters.cuda.packing.weight_tiles import DEPTH, LANES, ROWS, FactorGroup, WeightTileLayout
from kgen.formats.form import WHOLE_ROW, NormalForm, Unpacked
from kgen.formats.normal import factor_values
from kgen.spec.dtypes import BF16

_WEIGHTS_AT_ONCE = 1 << 22
_EVERY_BYTE = 0x0101010101010101
ALIGNMENT = 16  # bytes of a plain row, and rows of a plain matrix: what TMA and cuBLASLt ask for


def padded(size: int) -> int:
    return max(ALIGNMENT, size + -size % ALIGNMENT)


def _row_chunks(n: int, k: int) -> Iterator[slice]:
    rows = max(1, _WEIGHTS_AT_ONCE // (ROWS * max(k, 1))) * ROWS
    return (slice(start, min(start + rows, n)) for start in range(0, n, rows))


def pack_rows(w: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive chunks of the one-byte matrix [padded(N), padded(K)]."""
    n, k = w.shape
    for rows in _row_chunks(padded(n), k):
        chunk = w[rows].view(np.uint8)
        shape = (rows.stop - rows.start, padded(k))
        yield chunk if chunk.shape == shape else _grown(chunk, shape)


def bf16_plane(w: np.ndarray, plane: int) -> np.ndarray:
    """One of the three whose sum f32 weights are. Infinity and NaN go whole into the first."""
    is_finite = np.isfinite(w)
    top = rest = np.where(is_finite, w, np.float32(0))
    for _ in range(plane + 1):  # cutting bits off, unlike rounding, cannot overflow
        top = (rest.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
        rest = rest - top
    return (top if plane else np.where(is_finite, top, w)).astype(BF16.numpy)


def pack_weight_tiles(
    read: Callable[[slice], Unpacked], n: int, k: int, layout: WeightTileLayout
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Consecutive chunks of the bytes [row tile, weight tile, layout.size], each with a bound on its rows' weights."""
    for rows in _row_chunks(n if k else 0, k):
        weights = read(rows)
        yield _pack(weights, layout), _row_bounds(weights, layout.form)


def _row_bounds(weights: Unpacked, form: NormalForm) -> np.ndarray:
    with np.errstate(all="ignore"):
        largest = {f: np.abs(factor_values(f, weights.factors[f.name])).max(axis=1) for f in form.factors}
        scale, *offsets = (
            abs(term.constant) * math.prod(largest[factor].astype(np.float64) for factor in term.factors)
            for term in (form.scale, *form.offsets)
        )
        return np.asarray(scale * form_reach(form) + sum(offsets))


def form_reach(form: NormalForm) -> float:
    return max(abs(level) for level in form.levels if math.isfinite(level))


def _grown(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape == shape:
        return np.ascontiguousarray(array)
    grown = np.zeros(shape, array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    return grown


def _pack(weights: Unpacked, layout: WeightTileLayout) -> np.ndarray:
    codes = weights.codes
    rows, k = codes.shape
    tiles, weight_tiles = -(-rows // ROWS), layout.weight_tiles(k)
    if layout.group != layout.padded_group:
        groups = k // layout.group
        codes = _grown(codes.reshape(rows, groups, -1), (rows, groups, layout.padded_group)).reshape(rows, -1)
    packed = np.zeros((tiles, weight_tiles, layout.size), np.uint8)
    _pack_codes(_grown(codes, (tiles * ROWS, weight_tiles * DEPTH)), layout, packed)
    for record in layout.records:
        _pack_record(weights, layout, record, packed)
    return packed


def _pack_codes(codes: np.ndarray, layout: WeightTileLayout, packed: np.ndarray) -> None:
    tiles, weight_tiles, _ = packed.shape
    # Eight neighbouring codes belong to the four lanes of a row, two each, and all move alike: as one 64-bit word.
    octets = codes.view(np.uint64).reshape(tiles, 2, 8, weight_tiles, DEPTH // 16, 2)
    octets = np.ascontiguousarray(octets.transpose(4, 5, 1, 0, 3, 2))  # step, far, half, tile, weight tile, g
    merged: dict[tuple[int, int, int], np.ndarray] = {}
    for plane in layout.planes:
        bits = octets
        if len(layout.planes) > 1:
            bits = octets >> np.uint64(plane.low_bit) & np.uint64((2**plane.width - 1) * _EVERY_BYTE)
        for place in itertools.product(range(DEPTH // 16), range(2), range(2)):
            (word, even), (_, odd) = (layout.code_position(plane, *place, parity) for parity in range(2))
            shifted = bits[place] << np.uint64(even % 8)
            key = (word, even // 8, odd // 8)
            merged[key] = merged[key] | shifted if key in merged else shifted
    # A lane reads four words at a time, and a warp's 32 such reads are contiguous.
    words = packed[..., : layout.code_words * LANES * 4].reshape(tiles, weight_tiles, -1, LANES, 4, 4)
    for (word, *places), octet in merged.items():
        pairs = octet.view(np.uint8).reshape(tiles, weight_tiles, LANES, 2)
        for parity, byte in enumerate(places):
            words[:, :, word // 4, :, word % 4, byte] = pairs[..., parity]


def _pack_record(weights: Unpacked, layout: WeightTileLayout, record: FactorGroup, packed: np.ndarray) -> None:
    tiles, weight_tiles, _ = packed.shape
    words = np.zeros((record.size // 4 + 2, tiles, weight_tiles, 8, record.owners), np.uint32)
    for factor, entries in itertools.groupby(record.entries, lambda entry: entry.factor):
        count = dict(layout.counts)[factor]
        stored = weights.factors[factor.name]
        first_weights = np.arange(weight_tiles * count) * (DEPTH // count) // layout.padded_group * layout.group
        columns = first_weights * 0 if factor.span == WHOLE_ROW else first_weights // factor.span
        spread = _grown(stored.take(columns, axis=1, mode="clip"), (tiles * ROWS, weight_tiles * count))
        by_lane = spread.reshape(tiles, 2, 8, weight_tiles, record.owners, -1).transpose(5, 1, 0, 3, 2, 4)
        for entry in entries:
            value, (word, shift) = by_lane[entry.index, entry.half].astype(np.uint32), divmod(entry.bit, 32)
            words[word] |= value << np.uint32(shift)
            if shift + factor.bits > 32:
                words[word + 1] |= value >> np.uint32(32 - shift)
    for part in record.parts:
        bits = (words[part.first // 4] >> np.uint32(8 * (part.first % 4))).astype(f"u{part.size}")
        run = bits.reshape(tiles, weight_tiles, -1).view(np.uint8)
        packed[..., part.offset : part.offset + run.shape[-1]] = run
