"""Ops that mix kinds and encodings, from YAML alone, against NumPy and the gguf package. Each takes a target."""

import gguf
import ml_dtypes
import numpy as np
from op_specs import op_from

import kgen
from kgen.runtime import dispatch, prepare

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def q4_0(*shape):
    """Blocks, and the values that they hold."""
    blocks = gguf.quants.quantize(normal(*shape), gguf.GGMLQuantizationType.Q4_0)
    return blocks, gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0).astype(np.float64)


def each_way(text, target, constants, tensors):
    """The outputs with the constants given to prepare, and then with the call."""
    op = op_from(text)
    for known, rest in ((constants, tensors), ({}, constants | tensors)):
        layer = prepare(op, known, target=target)
        results = dispatch(layer, rest)
        yield tuple(map(np.asarray, results)) if isinstance(results, tuple) else np.asarray(results)


def assert_near(got, expected, share=1e-5):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got.astype(np.float64), expected, 0, share * np.abs(expected).max())


def batched_matmul_by_a_format(target):
    spec = """
op: experts
kind: matmul
inputs:
  w: {format: q4_0, layout: [E, N, K]}
  x: {dtype: [f32, bf16], layout: [E, T, K]}
output:
  y: {dtype: f32, layout: [E, T, N]}
"""
    (w, values), x = q4_0(3, 21, 96), normal(3, 5, 96)
    for y in each_way(spec, target, {"w": w}, {"x": x}):
        assert_near(y, x @ values.swapaxes(1, 2))


def gather_from_a_format(target):
    spec = """
op: embedding
kind: map
inputs:
  ids: {dtype: i64, layout: [...], indexes: V}
  table: {format: q4_0, layout: [V, D]}
output:
  y: {dtype: f32, layout: [..., D]}
"""
    (table, values), ids = q4_0(5000, 64), np.array([[4999, 0, 7], [-1, 7, 1234]])
    for y in each_way(spec, target, {"table": table}, {"ids": ids}):
        np.testing.assert_array_equal(y, values[ids])
    layer = prepare(op_from(spec), {"table": table}, target=target)
    assert layer.workspace_bytes({"ids": ids}) < table.nbytes / 10, "only the rows that are picked are decoded"


def float_matmuls(target):
    spec = """
op: linear
kind: matmul
inputs:
  x: {dtype: T, layout: [M, K]}
  w: {dtype: T, layout: [N, K]}
output:
  y: {dtype: f32, layout: [M, N]}
"""
    for name, dtype in (("f32", np.float32), ("bf16", BF16)):
        x, w = normal(2, 3, 70).astype(dtype), normal(19, 70).astype(dtype)
        for y in each_way(spec.replace(": T", f": {name}"), target, {"w": w}, {"x": x}):
            assert_near(y, x.astype(np.float64) @ w.astype(np.float64).T)


def codes_by_a_format(target):
    spec = """
op: linear
kind: matmul
inputs:
  x: {dtype: i8, layout: [M, K], grid: {per: M}}
  w: {format: q4_0, layout: [N, K]}
output:
  y: {dtype: f32, layout: [M, N]}
"""
    (w, values), x = q4_0(21, 96), (normal(4, 96) * 30).astype(np.int8)
    scale, zero_point = np.float32([0.1, 0.03, 7, 1]), np.int8([0, -3, 100, 1])
    for y in each_way(spec, target, {"w": w}, {"x": x, "x_scale": scale, "x_zero_point": zero_point}):
        assert_near(y, (x.astype(float) - zero_point[:, None]) * scale[:, None] @ values.T)


def add_and_norm(target):
    spec = """
op: add_norm
kind: reduce
inputs:
  x: {dtype: f32, layout: [..., N]}
  r: {dtype: f32, layout: [..., N]}
  g: {dtype: f32, layout: [N]}
output:
  h: {dtype: f32, layout: [..., N]}
  y: {dtype: i8, layout: [..., N], grid: {per: ..., dynamic: true, narrow: true}}
over: N
fusion:
  h: x + r
  y: rms_norm(h, 1e-6) * g
"""
    x, r, g = normal(2, 3, 150), normal(1, 2, 3, 150)[0], normal(150)
    total = x.astype(np.float64) + r
    normed = total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-6) * g
    for h, y, scale in each_way(spec, target, {"g": g}, {"x": x, "r": r}):
        np.testing.assert_array_equal(h, x + r)
        assert_near(scale, np.abs(normed).max(-1) / 127)
        assert np.abs(y - normed / scale[..., None]).max() < 0.501


def fp8_in_blocks(target):
    spec = """
op: linear
kind: matmul
inputs:
  x: {dtype: e4m3, layout: [M, K], grid: {per: K, block: 128}}
  w: {dtype: e4m3, layout: [N, K], grid: {per: [N, K], block: [128, 128]}}
output:
  y: {dtype: f32, layout: [M, N]}
"""
    x, w, x_scale, w_scale = normal(3, 200).astype(E4M3), normal(130, 200).astype(E4M3), normal(3, 2), normal(2, 2)
    left = x.astype(np.float64) * x_scale.repeat(128, 1)[:, :200]
    right = w.astype(np.float64) * w_scale.repeat(128, 0).repeat(128, 1)[:130, :200]
    for y in each_way(spec, target, {"w": w, "w_scale": w_scale}, {"x": x, "x_scale": x_scale}):
        assert_near(y, left @ right.T)


def dynamic_blocks(target):
    spec = """
op: quantize
kind: elementwise
inputs:
  x: {dtype: f32, layout: [M, K]}
output:
  y: {dtype: i8, layout: [M, K], grid: {per: K, block: 32, dynamic: true, narrow: true}}
"""
    x = normal(3, 75)
    peaks = np.stack([np.abs(x[:, start : start + 32]).max(1) for start in (0, 32, 64)], 1)
    y, scale = next(each_way(spec, target, {}, {"x": x}))
    np.testing.assert_array_equal(scale, peaks / np.float32(127))
    np.testing.assert_array_equal(y, np.rint(x / scale.repeat(32, 1)[:, :75]))


def gather_from_act_order_weights(target):
    spec = """
op: embedding
kind: map
inputs:
  table: {format: gptq(group=32), layout: [V, D]}
  ids: {dtype: i32, layout: [T], indexes: V}
output:
  y: {dtype: f32, layout: [T, D]}
"""
    table = kgen.load_format("gptq", group=32).quantize(normal(16, 80))
    table["g_idx"] = groups = np.random.default_rng(0).permutation(np.arange(80, dtype=np.int32) // 32)
    shifts, ids = np.arange(0, 32, 4), np.int32([15, 2, 2])
    codes = (table["qweight"][:, None] >> shifts[:, None] & 15).reshape(80, 16)
    zeros = (table["qzeros"][..., None] >> shifts & 15).reshape(3, 16) + 1 & 15
    values = (table["scales"][groups].astype(np.float32) * (codes - zeros[groups])).T
    for y in each_way(spec, target, {"table": table}, {"ids": ids}):
        np.testing.assert_array_equal(y, values[ids])


CASES = [
    batched_matmul_by_a_format,
    gather_from_a_format,
    float_matmuls,
    codes_by_a_format,
    add_and_norm,
    fp8_in_blocks,
    dynamic_blocks,
    gather_from_act_order_weights,
]
