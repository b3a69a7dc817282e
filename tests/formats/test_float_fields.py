"""The field types of the MX formats, and division by a tensor's scale."""

import ml_dtypes
import numpy as np
import pytest
from float_formats import FLOAT_FORMATS, float_format
from format_samples import declare, gaussian, round_trip_error

from kgen.errors import SpecError
from kgen.formats.definition import dequantize, random_blocks
from kgen.ops.library import op_for_format
from kgen.reference.compare import mismatch
from kgen.runtime import dispatch, prepare
from kgen.runtime.formats import WeightFormat
from kgen.spec.format_bits import pack_stream

SPLIT = "storage: split\n"


@pytest.mark.parametrize(
    ("kind", "oracle", "bits"),
    [("e2m3", ml_dtypes.float6_e2m3fn, 6), ("e3m2", ml_dtypes.float6_e3m2fn, 6), ("e5m2", ml_dtypes.float8_e5m2, 8)],
)
def test_every_code_has_the_value_that_ml_dtypes_gives(tmp_path, kind, oracle, bits):
    codes = np.arange(1 << bits, dtype=np.uint8)[None]
    expected = codes.view(oracle).astype(np.float32)
    fmt = declare(tmp_path, "q", f"q: {kind}[32]")
    got = fmt.dequantize(pack_stream(codes, bits))
    np.testing.assert_array_equal(got, np.where(np.isinf(expected), np.nan, expected))


def test_a_quotient_is_rounded_once(tmp_path):
    fmt = declare(tmp_path, "s * q / g", "q: i8[32]", "s: e4m3", "g: f32 per tensor", more=SPLIT)
    q, g = np.arange(-128, 128, dtype=np.int8).reshape(2, 128), np.float32(1234.567)
    s = np.float32([[0.875, 3.25, 11, 448], [0.015625, 5.5, 7, 104]])
    arrays = {"q": q, "s": s.astype(ml_dtypes.float8_e4m3fn), "g": g}
    expected = (np.repeat(s, 32, axis=1).astype(float) * q / float(g)).astype(np.float32)
    np.testing.assert_array_equal(fmt.dequantize(arrays), expected)
    np.testing.assert_array_equal(dispatch(prepare(fmt.op("dequantize_F"), {"w": arrays}, target="c"), {}), expected)


@pytest.mark.parametrize("size", [1e-12, 0.02, 1e9, 0])
def test_the_quantizer_sets_a_divisor_as_well_as_a_multiplier(tmp_path, size):
    layout, w = ("q: e2m1[32]", "s: e4m3[2]", "g: f32 per tensor"), gaussian(8, 256, size)
    divided = declare(tmp_path, "s * q / g", *layout)
    if not size:
        assert not divided.dequantize(divided.quantize(w)).any()
        return
    assert round_trip_error(divided, w) < 1.01 * round_trip_error(declare(tmp_path, "s * q * g", *layout), w) < 0.1


@pytest.mark.parametrize("divisor", ["2", "s", "(g + 1)", "q"])
def test_other_divisors_are_refused(tmp_path, divisor):
    with pytest.raises(SpecError, match="stored per tensor or per row"):
        declare(tmp_path, f"s * g * q / {divisor}", "s: f16", "q: u4[32]", "g: f32 per tensor")


@pytest.mark.parametrize("name", FLOAT_FORMATS)
def test_on_c(name, tmp_path):
    fmt, x = float_format(name, tmp_path), gaussian(1, 96)
    w = random_blocks(fmt, 11, 96, np.random.default_rng(0))
    decoded = dispatch(prepare(op_for_format("dequantize_F", fmt), {"w": w}, target="c"), {})
    np.testing.assert_array_equal(decoded, dequantize(fmt, w))
    op = op_for_format("linear_F_a8", fmt)
    assert mismatch(op, {"x": x, "w": w}, {"y": dispatch(prepare(op, {"w": w}, target="c"), {"x": x})}) is None
    assert round_trip_error(WeightFormat(fmt), gaussian(4, 96)) < 0.07
