"""Reads and writes the bits of a format's fields, and says what numbers they hold."""

import math
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from kgen.spec.format_layout import SMALL_FLOATS, TRITS_A_BYTE, TYPE_BITS, Axes, Field, Part

FLOAT_DTYPES: dict[str, np.dtype] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}
_POWERS_OF_3 = 3 ** np.arange(TRITS_A_BYTE + 1, dtype=np.uint8)


def unsigned(bits: int) -> np.dtype:
    """The narrowest unsigned type with that many bits."""
    return np.dtype(np.uint8 if bits <= 8 else np.uint16 if bits <= 16 else np.uint32)


@cache
def type_values(kind: str) -> np.ndarray:
    """The float64 value of every bit pattern of a type other than f32."""
    patterns = np.arange(3 if kind == "trit" else 1 << TYPE_BITS[kind])
    with np.errstate(invalid="ignore"):
        if kind in FLOAT_DTYPES:
            values = patterns.astype(unsigned(TYPE_BITS[kind])).view(FLOAT_DTYPES[kind]).astype(np.float64)
        elif kind == "ue8m0":
            values = np.ldexp(1.0, patterns - 127)
        elif kind == "ue4m3":  # as in ggml: the top bit is ignored, and the pattern that would be NaN is 0
            values = np.where(patterns == 0x7F, 0.0, _small_float(patterns & 0x7F, mantissa_bits=3, bias=7))
        elif kind in SMALL_FLOATS:
            exponent_bits, mantissa_bits = SMALL_FLOATS[kind]
            sign, size = np.divmod(patterns, len(patterns) // 2)
            values = _small_float(size, mantissa_bits, bias=2 ** (exponent_bits - 1) - 1) * (1 - 2 * sign) + 0.0
        elif kind[0] == "i":
            values = np.where(2 * patterns < len(patterns), patterns, patterns - len(patterns)).astype(np.float64)
        else:
            values = patterns.astype(np.float64)
    values.flags.writeable = False
    return values


def _small_float(patterns: np.ndarray, mantissa_bits: int, bias: int) -> np.ndarray:
    exponent, mantissa = np.divmod(patterns, 1 << mantissa_bits)
    return np.ldexp(mantissa / (1 << mantissa_bits) + (exponent > 0), np.maximum(exponent, 1) - bias)


def numbers_of(kind: str, patterns: np.ndarray) -> np.ndarray:
    """The float64 values of bit patterns."""
    if kind == "f32":
        with np.errstate(invalid="ignore"):
            return patterns.astype(np.uint32, copy=False).view(np.float32).astype(np.float64)
    return type_values(kind)[patterns]


def region(field: Field, part: Part, rows: np.ndarray) -> np.ndarray:
    """A view [rows, blocks, bytes] of where a field lies in a part's canonical rows. A head or tail is one block."""
    end = rows.shape[1] - part.tail_bytes
    if field.place == "block":
        count = (end - part.head_bytes) // part.block_bytes
        return rows[:, part.head_bytes : end].reshape(len(rows), count, part.block_bytes)
    return rows[:, None, : part.head_bytes] if field.place == "head" else rows[:, None, end:]


def gather(data: np.ndarray, positions: np.ndarray, bits: int) -> np.ndarray:
    """The `bits` bits at each position of the last axis of uint8 `data`."""
    first, shifts = np.divmod(positions, 8)
    reach = -(-(int(shifts.max(initial=0)) + bits) // 8)
    wide = np.dtype(np.uint64) if reach > 4 else unsigned(8 * reach)
    value = data.take(first, axis=-1).astype(wide, copy=False)
    for byte in range(1, reach):
        value |= data.take(first + byte, axis=-1, mode="clip").astype(wide) << 8 * byte
    value >>= shifts.astype(wide)
    value &= (1 << bits) - 1
    return value.astype(unsigned(bits), copy=False)


def scatter(data: np.ndarray, start: int, axes: Axes, bits: int, patterns: np.ndarray) -> None:
    """The inverse of `gather`, into bits that are zero, for entries placed as a `Field`'s are.

    Entries that are whole bytes apart have one shift, and are written in one step through a strided view.
    """
    grid = patterns.reshape(*patterns.shape[:-1], *(length for length, _ in axes))
    periods = [8 // math.gcd(stride, 8) for _, stride in axes]
    strides = (*data.strides[:-1], *(math.lcm(stride, 8) // 8 for _, stride in axes))
    for phases in np.ndindex(*map(min, periods, grid.shape[patterns.ndim - 1 :])):
        first, shift = divmod(start + sum(phase * stride for phase, (_, stride) in zip(phases, axes, strict=True)), 8)
        chosen: Any = (..., *(slice(phase, None, period) for phase, period in zip(phases, periods, strict=True)))
        value = grid[chosen]
        for byte in range(-(-(shift + bits) // 8)):
            fragment = value >> 8 * byte - shift if byte else value << shift
            view = as_strided(data[..., first + byte :], (*data.shape[:-1], *value.shape[data.ndim - 1 :]), strides)
            view |= fragment.astype(np.uint8, copy=False)


def read_field(field: Field, data: np.ndarray) -> np.ndarray:
    """The bit patterns [..., entries] of a field, from its `region`."""
    if field.type != "trit":
        return gather(data, field.positions, field.bits)
    byte, digit = np.divmod(field.positions, 8)
    return leading_trits(data.take(byte, axis=-1) * _POWERS_OF_3[digit])


def leading_trits(fraction: np.ndarray) -> np.ndarray:
    """A byte is a fraction of 256 whose leading base-3 digits are the trits. A wrapping product drops the first."""
    return (fraction > 85).view(np.uint8) + (fraction > 170).view(np.uint8)


def write_field(field: Field, data: np.ndarray, patterns: np.ndarray) -> None:
    """The inverse of `read_field`, into bits that are zero."""
    if field.type != "trit":
        scatter(data, field.start, field.axes, field.bits, patterns.astype(unsigned(field.bits), copy=False))
        return
    byte, digit = np.divmod(field.positions, 8)
    total = np.zeros(data.shape, np.uint16)
    for place in range(TRITS_A_BYTE):
        total[..., byte[digit == place]] += patterns[..., digit == place] * _POWERS_OF_3[TRITS_A_BYTE - 1 - place]
    whole = 3**TRITS_A_BYTE
    data |= ((total * 256 + whole - 1) // whole).astype(np.uint8)


def unpack_stream(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` entries of each row of bytes, low bit first."""
    return gather(data, np.arange(count) * bits, bits)


def pack_stream(patterns: np.ndarray, bits: int, multiple: int = 1) -> np.ndarray:
    """The inverse of `unpack_stream`, with each row padded to a multiple of `multiple` bytes."""
    count = patterns.shape[-1]
    size = -(-count * bits // (8 * multiple)) * multiple
    data = np.zeros((*patterns.shape[:-1], size), np.uint8)
    scatter(data, 0, ((count, bits),), bits, patterns.astype(unsigned(bits), copy=False))
    return data
