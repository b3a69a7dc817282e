"""What `compute` does to activations. Every kernel follows it to the bit."""

import ml_dtypes
import numpy as np

from kgen.ir.compute import CODE_TYPES, INT8, LEAST_POWER, LEAST_ROW_SCALE, Compute

CODE_LIMIT = int(CODE_TYPES["i8"].largest)

_FLOAT_CODES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def quantize_activations(x: np.ndarray, block: int, compute: Compute = INT8) -> tuple[np.ndarray, np.ndarray]:
    """The codes [M, K] and the float32 scales [M, ceil(K / block)]. The last block of a row may be short.

    `Compute` says how a scale follows from max(abs(x)), and it includes any scale of the row. code = x / scale. Each
    division is in float32, and the code is then clamped and rounded half to even. A scale of 0 gives codes of 0. A
    block with NaN or infinity has codes of 0 and a NaN scale.
    """
    rows, depth = x.shape
    block = min(block, max(depth, 1))
    count = -(-depth // block)
    padded = np.zeros((rows, count * block), np.float32)
    padded[:, :depth] = x
    values = padded.reshape(rows, count, block)
    with np.errstate(all="ignore"):
        peaks = np.abs(values).max(axis=2, keepdims=True)
        scales = np.where(np.isfinite(peaks), _scales(peaks, compute), np.float32(np.nan))
        codes = _nearest(np.where(scales > 0, values / scales, 0), compute.codes)
    return codes.reshape(padded.shape)[:, :depth], scales[:, :, 0]


def quantized_values(x: np.ndarray, block: int, compute: Compute = INT8) -> np.ndarray:
    """The values, exact in float64, that the quantized activations stand for."""
    codes, scales = quantize_activations(x, block, compute)
    return codes.astype(np.float64) * scales.astype(np.float64)[:, np.arange(x.shape[1]) // block]


def _nearest(values: np.ndarray, codes: str) -> np.ndarray:
    values = values.clip(-CODE_TYPES[codes].largest, CODE_TYPES[codes].largest)
    return values.astype(_FLOAT_CODES[codes]) if codes in _FLOAT_CODES else np.rint(values).astype(np.int8)


def _power_below(sizes: np.ndarray) -> np.ndarray:
    return np.where(sizes > 0, np.ldexp(np.float32(0.5), np.frexp(sizes)[1]), 0)


def _power_above(sizes: np.ndarray, least: float) -> np.ndarray:
    below = _power_below(sizes)
    return np.maximum(np.where(below < sizes, 2 * below, below), np.float32(least))


def _scales(peaks: np.ndarray, compute: Compute) -> np.ndarray:
    """Both are float32 [M, blocks, 1]."""
    code = compute.code_type
    scales = peaks / np.float32(code.largest)
    if compute.scale == "ue8m0":
        return np.maximum(_power_below(peaks) / np.float32(code.top_power), np.float32(LEAST_POWER))
    if compute.scale == "ue8m0_up":
        return _power_above(scales, LEAST_POWER)
    if compute.scale == "e4m3":
        sizes = peaks.max(axis=1, keepdims=True, initial=0) / np.float32(CODE_TYPES["e4m3"].largest * code.largest)
        row = _power_above(sizes, LEAST_ROW_SCALE) if compute.row_scale else np.float32(1)
        return _nearest(scales / row, "e4m3").astype(np.float32) * row
    return scales
