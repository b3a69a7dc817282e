"""Shipped formats against decoders and packers that share nothing with kgen's."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from checkpoints import gptq, packed
from format_samples import GGUF_TYPES, gaussian

import kgen
from kgen.runtime import dispatch

N, K = 64, 256


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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


def test_a_symmetric_gptq_checkpoint_stores_the_zero_point_8_as_7():
    arrays = {
        "qweight": np.full((16, 8), 0x76543210, np.int32),
        "qzeros": np.full((1, 1), 0x77777777, np.int32),
        "scales": np.ones((1, 8), np.float16),
    }
    assert kgen.load_format("gptq").dequantize(arrays)[5, :8].tolist() == list(range(-8, 0))


def test_split_weights_reach_an_op_in_any_of_three_ways():
    arrays, weights = gptq(N, K, group=64)
    for given in (arrays, {"w": arrays}, {f"w_{name}": array for name, array in arrays.items()}):
        np.testing.assert_array_equal(dispatch("dequantize_gptq(group=64)", given, target="reference"), weights)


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


def test_q1_0_has_a_set_bit_for_plus():
    block = np.frombuffer(np.float16(2).tobytes() + b"\x05" + b"\x00" * 14 + b"\x80", np.uint8)
    assert kgen.load_format("q1_0").dequantize(block[None])[0].tolist() == [2, -2, 2] + [-2] * 124 + [2]


def test_q2_0_counts_from_minus_1():
    block = np.frombuffer(np.float16(2).tobytes() + b"\xe4" + b"\x55" * 14 + b"\xd5", np.uint8)
    assert kgen.load_format("q2_0").dequantize(block[None])[0].tolist() == [-2, 0, 2, 4] + [0] * 59 + [4]


def test_matmul_nbits_in_act_order_equals_onnx_runtime(rng):
    arrays = {
        "B": rng.integers(0, 256, (7, 4, 16), np.uint8),
        "scales": (rng.integers(1, 999, (7, 4)) / 1024).astype(np.float32),
        "zero_points": rng.integers(0, 16, (7, 4)).astype(np.float32),  # with g_idx, ONNX Runtime ignores packed ones
        "g_idx": rng.permutation(np.arange(128, dtype=np.int32) // 32),
    }
    got = kgen.load_format("matmul_nbits").dequantize(arrays)
    np.testing.assert_array_equal(got, onnx_runtime_weights(arrays, 7, 128, 4, 32))
