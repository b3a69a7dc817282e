"""What `compute: i8` does to activations. Every kernel follows it to the bit."""

import numpy as np

CODE_LIMIT = 127


def quantize_activations(x: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """The int8 codes [M, K] and the float32 scales [M, ceil(K / block)]. The last block of a row may be short.

    scale = max(abs(x)) / 127 and code = x / scale, each a float32 division; the code is then rounded half to even and
    clamped to [-127, 127]. A scale of 0 gives codes of 0. A block with NaN or infinity has codes of 0 and a NaN scale.
    """
    rows, depth = x.shape
    count = -(-depth // block)
    padded = np.zeros((rows, count * block), np.float32)
    padded[:, :depth] = x
    values = padded.reshape(rows, count, block)
    with np.errstate(all="ignore"):
        scales = np.abs(values).max(axis=2, keepdims=True) / np.float32(CODE_LIMIT)
        scales[np.isinf(scales)] = np.nan
        codes = np.where(scales > 0, np.clip(np.rint(values / scales), -CODE_LIMIT, CODE_LIMIT), 0)
    return codes.astype(np.int8).reshape(padded.shape)[:, :depth], scales[:, :, 0]


def quantized_values(x: np.ndarray, block: int) -> np.ndarray:
    """The values, exact in float64, that the quantized activations stand for."""
    codes, scales = quantize_activations(x, block)
    return codes * np.repeat(scales.astype(np.float64), block, axis=1)[:, : x.shape[1]]
