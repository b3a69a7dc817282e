"""Weights in a format, on the host model."""

import numpy as np
import pytest
from float_formats import float_format
from on_model import TARGET, check, faults
from op_specs import op_from, spec_text
from random_formats import draw_format

import kgen
from kgen.emitters.tpc.schedule.arithmetic import arithmetic
from kgen.formats.normal import normal_form
from kgen.ops.library import load_op, op_for_format
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.tpc import libraries, pack
from kgen.runtime.tpc.device import TpcLayer
from kgen.spec.dtypes import BF16, F16, F32
from kgen.spec.format import read_format
from kgen.spec.search import list_specs


def dequantize(name, dtype="f32"):
    return op_from(spec_text("dequantize", f"dtype: {dtype}, layout: [N, K]", w=f"format: {name}, layout: [N, K]"))


def check_format(fmt, dtype):
    k = fmt.weights * (512 // fmt.weights + 1)  # past one member of each index space
    check(op_for_format("dequantize_{format}", fmt), (1, 71, k))
    check(op_for_format("linear_{format}", fmt).with_x_dtype(dtype), (5, 131, k))


@pytest.mark.parametrize(("number", "name"), list(enumerate(sorted(list_specs("format")))))
def test_every_shipped_format(number, name):
    check_format(read_format(name), BF16 if number % 4 == 0 else F32)


@pytest.mark.parametrize("seed", range(8))
def test_random_formats(seed, tmp_path):
    check_format(read_format(draw_format(seed, tmp_path)), F32)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_dequantizing_to_16_bits(dtype):
    check(dequantize("q4_k", dtype), (1, 70, 768))


def test_a_tail_of_k_in_16_bits():
    check(dequantize("q5_0", "bf16"), (1, 3, 32), (1, 65, 672))


def test_f16_activations_and_outliers():
    check(load_op("linear_q4_0").with_x_dtype(F16), (9, 130, 96), extreme=True)


@pytest.mark.parametrize(("name", "k"), [("linear_q4_0_a8", 96), ("linear_q6_k_a8", 512)])
def test_activations_quantized_in_blocks(name, k):
    op = load_op(name).with_x_dtype(F32 if k == 96 else BF16)
    check(op, (5, 70, k), extreme=True)
    arrays = sample_inputs(op, (3, 5, k))
    arrays["x"][0, 3], arrays["x"][1, 40] = np.inf, np.nan
    assert faults(op, arrays) == {}


def test_a_fusion_after_a_format():
    tensors = {
        "x": "dtype: f32, layout: [M, K]",
        "w": "format: q8_0, layout: [N, K]",
        "bias": "dtype: f16, layout: [N]",
        "gate": "dtype: i8, layout: [M, N], grid: {per: M}",
    }
    op = op_from(spec_text("matmul", "dtype: bf16, layout: [M, N]", "silu(acc + bias) * gate", **tensors))
    check(op, (6, 133, 64))


def test_decoding_is_exact_whether_or_not_a_multiply_add_is_fused(tmp_path):
    path = tmp_path / "wide.yaml"
    path.write_text(
        "format: wide\nweights: 24\nlayout:\n  - d: f32\n  - e: f32\n  - s: u7[4]\n  - pad: u4\n  - q: u5[24]\n"
        "value: 0.75 * d * s * (q - 11) + e\n"
    )
    assert arithmetic(normal_form(read_format(path))).compensated
    try:
        for fused in (True, False):
            libraries.base().kgen_model_fuse_mac(fused)
            check(dequantize(path), (1, 70, 240))
            check(load_op("dequantize_q4_k"), (1, 70, 256))
    finally:
        libraries.base().kgen_model_fuse_mac(False)


def test_every_f16_scale():
    blocks = np.ones((1 << 16, 34), np.uint8)
    blocks[:, :2] = np.arange(1 << 16, dtype="<u2").view(np.uint8).reshape(-1, 2)
    blocks[:, 2:] = np.arange(-16, 16).astype(np.int8).view(np.uint8)
    blocks = blocks.reshape(64, -1)
    np.testing.assert_array_equal(
        dispatch("dequantize_q8_0", {"w": blocks}, target=TARGET), kgen.load_format("q8_0").dequantize(blocks)
    )


def test_the_ends_of_a_power_of_two_scale():
    blocks = np.zeros((3, 17), np.uint8)
    blocks[:, 0] = 0, 4, 255
    blocks[1:, 1:] = 0x91  # a half of either sign
    got = dispatch("dequantize_mxfp4", {"w": blocks}, target=TARGET)
    np.testing.assert_array_equal(got[:, 0], [0, 2.0**-124, 2.0**127])


def test_k_must_be_whole_blocks():
    with pytest.raises(kgen.KgenError, match="block"):
        prepare("linear_q4_k", {"w": np.zeros((4, 150), np.uint8)}, target=TARGET)


def test_empty_tensors():
    x, w = np.ones((2, 0), np.float32), np.zeros((3, 0), np.uint8)
    np.testing.assert_array_equal(dispatch("linear_q4_k", {"x": x, "w": w}, target=TARGET), np.zeros((2, 3)))
    assert dispatch("dequantize_q4_k", {"w": np.zeros((0, 144), np.uint8)}, target=TARGET).shape == (0, 256)


def test_packing_adds_no_bytes_but_its_header():
    for name in ("dequantize_q4_k", "linear_q4_k"):
        assert len(pack(name, {"w": np.zeros((128, 4 * 144), np.uint8)})) == 128 * 4 * 144 + 32


def instructions(op, shape, route):
    arrays = sample_inputs(op, shape)
    m, n, k = shape
    layer = TpcLayer(libraries.op_library(op), n, k, {"w": np.frombuffer(pack(op, {"w": arrays.pop("w")}), np.uint8)})
    return layer.run(
        m, route, {**arrays, "y": np.empty((n, k) if route == "dequantize" else (m, n), op.output.dtype.numpy)}
    )


@pytest.mark.parametrize(
    ("dtype", "route", "weights_each"),
    [
        (F32, "dequantize", 9),
        (BF16, "dequantize", 9),
        (F32, "matrix_engine", 15),
        (BF16, "matrix_engine", 13),
        (F32, "one_row", 15),
    ],
)
def test_q4_k_takes_under_one_vector_instruction_for_8_weights(dtype, route, weights_each):
    op = dequantize("q4_k", dtype) if route == "dequantize" else load_op("linear_q4_k").with_x_dtype(dtype)
    count = instructions(op, (1, 128, 2048), route)
    assert 128 * 2048 / 64 < count < 128 * 2048 / weights_each


@pytest.mark.parametrize("name", ["fp6_e2m3", "fp8_e5m2"])
def test_small_floats_and_division(name, tmp_path):
    check(op_for_format("dequantize_{format}", float_format(name, tmp_path)), (1, 71, 96))
