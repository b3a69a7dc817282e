"""Shipped formats against decoders and packers that share nothing with kgen's."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from format_samples import GGUF_TYPES, gaussian

import kgen
from kgen.runtime import dispatch

N, K = 64, 256
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def packed(codes, bits, word=np.uint8):
    """The last axis as a stream of bits, low bit first, with each row padded to whole bytes."""
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(*codes.shape[:-1], -1)
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(word)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf_type_decodes_to_the_same_bits_as_the_gguf_package(name, rng):
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (200, 16 * size), np.uint8)  # so scales are also subnormal, infinite and NaN
    blocks[0], blocks[1] = 0, 255
    fmt = kgen.load_format(name)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind)
    got = fmt.dequantize(blocks)
    assert (fmt.weights, fmt.bits_per_weight) == (weights, 8 * size / weights)
    np.testing.assert_array_equal(got, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


def test_q4_0_holds_element_0_in_a_low_nibble_and_16_in_the_high_one():
    block = np.frombuffer(np.float16(1).tobytes() + b"\xf0" + b"\x88" * 15, np.uint8)
    assert kgen.load_format("q4_0").dequantize(block[None])[0].tolist() == [-8] + [0] * 15 + [7] + [0] * 15


def test_q4_k_fp8(rng):
    d, dmin = rng.uniform(-2, 2, (2, N, 1)).astype(ml_dtypes.float8_e4m3fn)
    sc, m = rng.integers(0, 64, (2, N, 8))
    q = rng.integers(0, 16, (N, 256))
    sixes = np.concatenate([sc.reshape(N, 4, 2), m.reshape(N, 4, 2)], axis=2).reshape(N, 16)
    blocks = np.hstack([d.view(np.uint8), dmin.view(np.uint8), packed(sixes, 6), packed(q, 4)])
    expected = d.astype(float) * (sc - 32).repeat(32, 1) * q + dmin.astype(float) * (m - 32).repeat(32, 1)
    assert blocks.shape[1] == 142
    np.testing.assert_array_equal(kgen.load_format("q4_k_fp8").dequantize(blocks), expected.astype(np.float32))


def test_nf4_levels_are_quantiles_of_the_normal_distribution():
    from statistics import NormalDist

    last = 0.9677083
    below, above = ([NormalDist().inv_cdf(p) for p in np.linspace(0.5, last, count)] for count in (8, 9))
    block = np.concatenate([np.float32([1]).view(np.uint8), packed(np.arange(64) % 16, 4)])
    levels = kgen.load_format("nf4").dequantize(block[None])[0, :16]
    np.testing.assert_allclose(levels, np.r_[-np.array(below[:0:-1]), above] / above[-1], atol=1e-6)


def grouped(rng, bits, group):
    """Codes [K, N], zero points and scales [K / group, N], and the weights [N, K] that they stand for."""
    q, zeros = rng.integers(0, 1 << bits, (K, N)), rng.integers(0, 1 << bits, (K // group, N))
    scales = rng.uniform(0.001, 0.1, zeros.shape).astype(np.float16)
    return q, zeros, scales, (scales.astype(float).repeat(group, 0) * (q - zeros.repeat(group, 0))).astype("f4").T


def gptq_checkpoint(rng, bits=4, group=128, zero_shift=1):
    q, zeros, scales, weights = grouped(rng, bits, group)
    qzeros = packed((zeros - zero_shift) % (1 << bits), bits, np.int32)
    g_idx = np.arange(K, dtype=np.int32) // group
    return {"qweight": packed(q.T, bits, np.int32).T, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}, weights


@pytest.mark.parametrize(
    ("bits", "group", "zero_shift"), [(4, 128, 1), (4, 32, 0), (2, 64, 1), (3, 128, 1), (8, 128, 1), (4, K, 1)]
)
def test_gptq_checkpoint(rng, bits, group, zero_shift):
    arrays, weights = gptq_checkpoint(rng, bits, group, zero_shift)
    fmt = kgen.load_format("gptq", bits=bits, group=group, zero_shift=zero_shift)
    np.testing.assert_array_equal(fmt.dequantize(arrays), weights)
    made = fmt.quantize(weights)
    assert {name: (array.dtype, array.shape) for name, array in made.items()} == {
        "qweight": (np.int32, (K * bits // 32, N)),
        "qzeros": (np.int32, (K // group, N * bits // 32)),
        "scales": (np.float16, (K // group, N)),
    }


def test_a_symmetric_gptq_checkpoint_stores_the_zero_point_8_as_7():
    arrays = {
        "qweight": np.full((16, 8), 0x76543210, np.int32),
        "qzeros": np.full((1, 1), 0x77777777, np.int32),
        "scales": np.ones((1, 8), np.float16),
    }
    assert kgen.load_format("gptq").dequantize(arrays)[5, :8].tolist() == list(range(-8, 0))


def test_act_order_is_refused_by_name(rng):
    arrays, _ = gptq_checkpoint(rng)
    with pytest.raises(kgen.KgenError, match=r"g_idx.*Act-order"):
        kgen.load_format("gptq").dequantize(arrays | {"g_idx": rng.permutation(arrays["g_idx"])})


def test_split_weights_reach_an_op_in_any_of_three_ways(rng):
    arrays, weights = gptq_checkpoint(rng, group=64)
    for given in (arrays, {"w": arrays}, {f"w_{name}": array for name, array in arrays.items()}):
        np.testing.assert_array_equal(dispatch("dequantize_gptq(group=64)", given, target="reference"), weights)


@pytest.mark.parametrize("group", [32, 128])
def test_awq_checkpoint(rng, group):
    q, zeros, scales, weights = grouped(rng, 4, group)
    qweight, qzeros = (packed(a.reshape(-1, N // 8, 8)[..., AWQ_ORDER].reshape(-1, N), 4, np.int32) for a in (q, zeros))
    got = kgen.load_format("awq", group=group).dequantize({"qweight": qweight, "qzeros": qzeros, "scales": scales})
    np.testing.assert_array_equal(got, weights)


def onnx_runtime_weights(arrays, n, k, bits, group):
    """What MatMulNBits makes of its inputs, read out by an identity matrix."""
    ort, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    helper, sizes = onnx.helper, {"K": k, "N": n, "bits": bits, "block_size": group}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", **sizes)],
        "weights",
        *([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"),
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return ort.InferenceSession(model.SerializeToString()).run(None, {"x": np.eye(k, dtype=np.float32)})[0].T


@pytest.mark.parametrize("zero_points", ["packed", "flat", "floats", "none"])
@pytest.mark.parametrize(("bits", "group"), [(4, 16), (4, 32), (4, 128), (2, 32), (8, 64)])
def test_matmul_nbits_equals_onnx_runtime(rng, bits, group, zero_points):
    if zero_points == "floats" and bits != 4:
        pytest.skip("ONNX Runtime takes float zero points with four bits only")
    n, count = 7, 3  # an odd count, so that rows of zero points are padded
    zeros = rng.integers(0, 1 << bits, (n, count))
    arrays = {
        "B": rng.integers(0, 256, (n, count, group * bits // 8), np.uint8),
        "scales": (rng.integers(1, 999, (n, count)) / 1024).astype(np.float32),
    }
    if zero_points != "none":
        arrays["zero_points"] = zeros.astype(np.float32) if zero_points == "floats" else packed(zeros, bits)
    if zero_points == "flat":
        arrays |= {name: arrays[name].ravel() for name in ("scales", "zero_points")}
    got = kgen.load_format("matmul_nbits", bits=bits, group=group).dequantize(arrays)
    np.testing.assert_array_equal(got, onnx_runtime_weights(arrays, n, count * group, bits, group))


def test_onnx_runtime_reads_what_int4_g128_quantizes():
    fmt = kgen.load_format("int4_g128")
    made = fmt.quantize(gaussian(5, 384))
    arrays = {"B": made["q"].reshape(5, 3, 64), "scales": made["scale"], "zero_points": made["zero"]}
    np.testing.assert_allclose(fmt.dequantize(made), onnx_runtime_weights(arrays, 5, 384, 4, 128), atol=1e-6)


@pytest.mark.parametrize("shape", [(N,), (N, 1)])
def test_a_scale_per_row(rng, shape):
    q, scales = rng.integers(-128, 128, (N, K), np.int8), rng.uniform(0.1, 1, shape).astype(np.float32)
    got = kgen.load_format("int8_row").dequantize({"weight": q, "weight_scale": scales})
    np.testing.assert_array_equal(got, q * scales.reshape(N, 1))


def test_a_scale_per_tensor(rng):
    q, scales = rng.integers(0, 16, (N, K)), rng.uniform(0, 448, (N, K // 16)).astype(ml_dtypes.float8_e4m3fn)
    arrays = {"weight": packed(q, 4), "weight_scale": scales, "weight_scale_2": np.float32(3e-5)}
    levels = q.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
    expected = float(np.float32(3e-5)) * scales.astype(float).repeat(16, 1) * levels
    np.testing.assert_array_equal(kgen.load_format("nvfp4_modelopt").dequantize(arrays), expected.astype(np.float32))


def test_q1_0_has_a_set_bit_for_plus():
    block = np.frombuffer(np.float16(2).tobytes() + b"\x05" + b"\x00" * 14 + b"\x80", np.uint8)
    assert kgen.load_format("q1_0").dequantize(block[None])[0].tolist() == [2, -2, 2] + [-2] * 124 + [2]
