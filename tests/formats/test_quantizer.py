import gguf
import ml_dtypes
import numpy as np
import pytest
from format_samples import SHIPPED, declare, gaussian, relative_error, round_trip_error
from random_formats import draw_format

import kgen
from kgen.formats.definition import dequantize, random_blocks
from kgen.formats.normal import normal_form
from kgen.runtime.quantizer import native, rows
from kgen.spec.format import read_format
from kgen.toolchain.cc import missing_features

WITH_SCALES = [name for name in SHIPPED if name != "f8_e4m3"]
EVEN = [name for name in WITH_SCALES if name not in ("fp8_row", "group_scaled")]  # FP8 spends bits on its range

# The relative RMS error of ggml's quantizer on gaussian(32, 4096, 0.02). tools/bench_quantizer.py runs it live.
GGML_ERRORS = {
    "q4_0": 0.08581,
    "q8_0": 0.00535,
    "q2_k": 0.29791,
    "q3_k": 0.1504,
    "q4_k": 0.07135,
    "q5_k": 0.03603,
    "q6_k": 0.01772,
    "iq4_nl": 0.07592,
    "iq4_xs": 0.0765,
    "mxfp4": 0.11462,
    "iq3_s": 0.16599,
    "iq2_s": 0.26539,
    "iq3_xxs": 0.21353,
}


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_error_is_no_more_than_ggmls(name):
    values = gaussian(32, 4096, 0.02)
    decoded = gguf.dequantize(kgen.load_format(name).quantize(values), gguf.GGMLQuantizationType[name.upper()])
    assert relative_error(decoded, values) <= GGML_ERRORS[name]


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", "tq1_0", "tq2_0"])
def test_error_on_heavy_tails_is_no_more_than_the_gguf_packages(name):
    values, fmt = np.random.default_rng(0).standard_t(3, (16, 1024)).astype(np.float32), kgen.load_format(name)
    theirs = gguf.quantize(values, gguf.GGMLQuantizationType[name.upper()])
    assert round_trip_error(fmt, values) <= relative_error(fmt.dequantize(theirs), values)


def test_fp8_rounds_to_the_nearest_and_needs_a_scale_for_large_weights():
    values, fmt = gaussian(4, 77), kgen.load_format("f8_e4m3")
    np.testing.assert_array_equal(
        fmt.dequantize(fmt.quantize(values)), values.astype(ml_dtypes.float8_e4m3fn).astype("f4")
    )
    with pytest.raises(kgen.KgenError, match="too large"):
        fmt.quantize(values * 1e3)
    assert round_trip_error(kgen.load_format("f8_e4m3", scaled=1), values * 1e3) < 0.03


@pytest.mark.parametrize("name", EVEN)
def test_error_is_near_the_bound_for_the_formats_size(name):
    fmt = kgen.load_format(name)
    # No code of b bits a weight gets below 2^-b on Gaussian weights. A float32 for each 32 wastes half a bit.
    assert (
        1
        < round_trip_error(fmt, gaussian(8, 1024, 0.05)) * 2**fmt.bits_per_weight
        < (2.8 if name == "matmul_nbits" else 2.3)
    )


@pytest.mark.parametrize("name", WITH_SCALES)
def test_zeros_stay_zeros_and_tiny_weights_do_no_harm(name):
    fmt, values = kgen.load_format(name), gaussian(4, 512)
    values[0], values[1], values[2] = 0, values[1] * 1e-7, values[2] * 1e-42
    got = fmt.dequantize(fmt.quantize(values))
    assert not got[0].any()
    assert np.abs(got[1]).max() < 1e-6 and np.abs(got[2]).max() < 1e-38
    assert relative_error(got[3], values[3]) < (3 * 2**-fmt.bits_per_weight if name in EVEN else 0.03)
    assert not fmt.dequantize(fmt.quantize(values * 0)).any()


@pytest.mark.parametrize("name", WITH_SCALES)
@pytest.mark.parametrize("size", [1e3, 1e6, 1e8, 6e37])
def test_large_weights_are_held_well_or_refused(name, size):
    fmt, values = kgen.load_format(name), gaussian(1, 512)
    try:
        error = round_trip_error(fmt, values * np.float32(size))
    except kgen.KgenError as refusal:
        assert f"too large for the scales of {name}" in str(refusal)
        assert size > 1e3 or name == "nvfp4"
        assert name not in ("nf4", "mxfp4", "int4_g128", "int8_row")  # whose scales cover float32
    else:
        assert error < 1.5 * round_trip_error(fmt, values) + 0.03


def test_weights_at_the_end_of_float32_stay_finite():
    values = np.sign(gaussian(2, 128)) * np.finfo(np.float32).max
    for name in ("nf4", "int4_g128", "int8_row"):
        assert round_trip_error(kgen.load_format(name), values) < 0.3


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_weight_that_is_not_a_finite_float32_is_named(bad):
    values = np.zeros((3, 64))
    values[2, 40] = bad
    with pytest.raises(kgen.KgenError, match=r"values\[2, 40\] is (nan|-?inf|1e\+300)"):
        kgen.load_format("q4_0").quantize(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((2, 48), np.float32), "a row of 48 values is not whole blocks of q4_0, which have 32"),
        (np.zeros(64, np.float32), r"expected floats \[N, K\]"),
        (np.zeros((2, 32), np.uint8), r"u8\[2, 32\]; expected floats"),
        (np.zeros((2, 32), np.complex64), "expected floats"),
        ("weights.npy", "values is a str"),
    ],
)
def test_bad_values(values, message):
    with pytest.raises(kgen.KgenError, match=message):
        kgen.load_format("q4_0").quantize(values)


@pytest.mark.parametrize("name", ["q4_k", "gptq", "awq", "int8_row", "nvfp4_modelopt"])
@pytest.mark.parametrize("shape", [(0, 256), (8, 0)])
def test_empty(name, shape):
    fmt = kgen.load_format(name)
    assert fmt.dequantize(fmt.quantize(np.zeros(shape, np.float32))).shape == shape


def test_type_and_strides_do_not_matter_and_values_are_left_alone():
    fmt, values = kgen.load_format("q4_k"), gaussian(4, 512).astype(ml_dtypes.bfloat16)
    single = values.astype(np.float32)
    expected = fmt.quantize(single)
    np.testing.assert_array_equal(single, values.astype(np.float32))
    for same in (values, single.astype(">f8"), np.asfortranarray(single), single.tolist()):
        np.testing.assert_array_equal(fmt.quantize(same), expected)


def test_a_row_does_not_depend_on_its_neighbours_or_on_threads(monkeypatch):
    fmt, values = kgen.load_format("q2_k"), gaussian(9, 512)
    whole = fmt.quantize(values)
    monkeypatch.setattr(rows, "_WEIGHTS_AT_ONCE", 1024)
    monkeypatch.setenv("KGEN_NUM_THREADS", "3")
    np.testing.assert_array_equal(fmt.quantize(values), whole)
    np.testing.assert_array_equal(fmt.quantize(values[4:5]), whole[4:5])


def test_a_scale_per_tensor_covers_a_row_far_from_the_first(monkeypatch):
    monkeypatch.setattr(rows, "_WEIGHTS_AT_ONCE", 512)
    values = gaussian(33, 128)
    values[22] *= 100
    fmt = kgen.load_format("nvfp4_modelopt")
    got = fmt.dequantize(fmt.quantize(values))
    assert max(relative_error(*pair) for pair in zip(got, values, strict=True)) < 0.12


@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_every_instruction_set_gives_the_same_blocks(isa, monkeypatch):
    if missing_features(isa):
        pytest.skip(f"this processor has no {isa}")
    formats, values = [kgen.load_format(name) for name in ("q4_k", "iq4_nl", "iq2_xs")], gaussian(3, 768)
    expected = [fmt.quantize(values) for fmt in formats]
    monkeypatch.setattr(native, "host_isa", lambda: isa)
    for fmt, blocks in zip(formats, expected, strict=True):
        np.testing.assert_array_equal(fmt.quantize(values), blocks)


@pytest.mark.parametrize(
    ("value", "layout", "limit"),
    [
        ("s * (2 * q - 1)", ["s: f16", "q: u1[32]"], 0.61),  # the best one bit can do is sqrt(1 - 2 / pi)
        ("s * (1 - 2 * n) * (q + 0.5)", ["s: f16", "n: u1[32]", "q: u3[32]"], 0.09),
        ("s * (q - z)", ["s: f16", "z: f16", "q: u4[32]"], 0.075),
        ("s * (q - 127 - z)", ["s: f16", "z: u1", "padding: u7", "q: u8[32]"], 0.005),
        ("s * s * q", ["s: f16", "q: i4[32]"], 0.1),
        ("s * q", ["s: ue8m0", "q: e4m3[32]"], 0.028),
        ("s * (digits(q, 4, 4) - 1.5)", ["s: f16", "q: u8[8]"], 0.34),
        ("s * q + m", ["s: f16 per row", "m: f16 per row", "q: u4[32]"], 0.11),
        ("s * (q - z)", ["s: f32 per tensor", "z: u4 per tensor", "q: u4[32]"], 0.12),
        ("d * (sc * q - 8 * m)", ["d: f16", "sc, m: (u4, u4)[2]", "q: u4[32]"], 0.075),
        ("0.03125 * q", ["q: i8[32]"], 0.01),
    ],
)
def test_a_format_that_nobody_shipped(tmp_path, value, layout, limit):
    assert round_trip_error(declare(tmp_path, value, *layout), gaussian(8, 512)) < limit


def test_a_format_with_no_scale_does_not_clip_in_silence(tmp_path):
    with pytest.raises(kgen.KgenError, match="too large"):
        declare(tmp_path, "0.01 * q", "q: i4[32]").quantize(gaussian(2, 64))


@pytest.mark.parametrize("seed", range(100))
def test_random_format(seed, tmp_path):
    path = draw_format(seed, tmp_path)
    fmt, spec = kgen.load_format(path), read_format(path)
    k, form = fmt.weights * -(-256 // fmt.weights), normal_form(spec)
    levels, error = np.unique(form.levels), round_trip_error(fmt, gaussian(6, k, 0.1))
    own = dequantize(spec, random_blocks(spec, 6, k, np.random.default_rng(0)))
    assert np.abs(fmt.dequantize(fmt.quantize(own * 0))).max() < 1e-30
    assert error < 0.95  # levels of one sign still hold half of the weights
    if levels[0] < 0 < levels[-1]:
        # Rounding to the widest gap between levels, with the shorter side stretched over four deviations.
        plain = np.diff(levels).max() / min(-levels[0], levels[-1]) * 4 / 12**0.5
        assert max(error, round_trip_error(fmt, own)) < 1.5 * plain
