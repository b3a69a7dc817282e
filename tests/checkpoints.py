"""Weights packed as their own tools pack them, by code that shares nothing with kgen's."""

import ml_dtypes
import numpy as np

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def packed(codes, bits, word=np.uint8):
    """The last axis as a stream of bits, low bit first, with each row padded to whole words."""
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % (8 * np.dtype(word).itemsize))])
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(word)


def planes(codes, bits):
    """GPTQModel's: for each 32 codes of a row, the words of each plane, from the lowest."""
    widths = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}[bits]
    runs = codes.reshape(len(codes), -1, 32)
    words = [packed(runs >> sum(widths[:i]), width, np.int32) for i, width in enumerate(widths)]
    return np.concatenate(words, axis=-1).reshape(len(codes), -1)


def grouped(rng, n, bits, g_idx, groups):
    """Codes [K, N], zero points and scales [groups, N], and the weights [N, K] that they stand for."""
    q, zeros = rng.integers(0, 1 << bits, (len(g_idx), n)), rng.integers(0, 1 << bits, (groups, n))
    zeros[rng.random(zeros.shape) < 0.3] = 0  # so that borrows run on, also past the end of a word
    scales = rng.uniform(0.001, 0.1, zeros.shape).astype(np.float16)
    return q, zeros, scales, (scales.astype(float)[g_idx] * (q - zeros[g_idx])).astype("f4").T


def gptq(n, k, bits=4, group=128, label="gptq", order="plain"):
    """The arrays of a checkpoint with that `checkpoint_format`, and its weights.

    With the order "act" its groups are scattered, and with "uneven" they also differ in size.
    """
    rng, g_idx, groups = np.random.default_rng(0), np.arange(k) // group, -(-k // group)
    if order != "plain":
        g_idx = rng.permutation(g_idx) if order == "act" else rng.integers(0, groups, k) ** 2 // groups
    q, zeros, scales, weights = grouped(rng, n, bits, g_idx, groups)
    if bits in (5, 6, 7) or (label, bits) == ("gptq_p", 3):
        qweight, qzeros = planes(q.T, bits), planes(zeros, bits)
    else:
        qweight, qzeros = packed(q.T, bits, np.int32), packed(zeros, bits, np.int32)
        if label == "gptq" and bits == 3:
            qzeros = packed(zeros - 1, bits, np.int32)
        elif label == "gptq":
            qzeros -= {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    return {"qweight": qweight.T.copy(), "qzeros": qzeros, "scales": scales, "g_idx": g_idx.astype(np.int32)}, weights


def awq(n, k, group=128):
    q, zeros, scales, weights = grouped(np.random.default_rng(0), n, 4, np.arange(k) // group, -(-k // group))
    qweight, qzeros = (packed(a.reshape(-1, n // 8, 8)[..., AWQ_ORDER].reshape(-1, n), 4, np.int32) for a in (q, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, weights


def modelopt(n, k):
    rng = np.random.default_rng(0)
    q, scales = rng.integers(0, 16, (n, k)), rng.uniform(0, 448, (n, k // 16)).astype(ml_dtypes.float8_e4m3fn)
    levels = q.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
    weights = float(np.float32(3e-5)) * scales.astype(float).repeat(16, 1) * levels
    return {"weight": packed(q, 4), "weight_scale": scales, "weight_scale_2": np.float32(3e-5)}, weights.astype("f4")


def int8_row(n, k):
    rng = np.random.default_rng(0)
    q, scales = rng.integers(-128, 128, (n, k), np.int8), rng.uniform(0.1, 1, n).astype(np.float32)
    return {"weight": q, "weight_scale": scales}, q * scales[:, None]


def ggml_fp8(n, k):
    values = np.random.default_rng(0).normal(0, 50, (n, k)).astype(ml_dtypes.float8_e4m3fn)
    return {"blocks": values.view(np.uint8), "tensor_scale": np.float32(3e-3)}, values.astype("f4") * np.float32(3e-3)


# By format: weights whose columns are not whole blocks in order.
IRREGULAR = {
    "act-order": ("gptq", lambda: gptq(24, 384, order="act")),
    "uneven groups": ("gptq", lambda: gptq(24, 520, order="uneven")),
    "short group": ("gptq", lambda: gptq(24, 200)),
    "nvfp4": ("nvfp4_modelopt", lambda: modelopt(19, 208)),
    "fp8": ("f8_e4m3(scaled=1)", lambda: ggml_fp8(19, 77)),
}
