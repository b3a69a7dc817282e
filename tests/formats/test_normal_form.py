"""The normal form, which is all that kernels see, means what the format does."""

import numpy as np
import pytest
from format_samples import SHIPPED, write_format
from random_formats import draw_format

from kgen import KgenError
from kgen.formats.definition import dequantize, random_blocks
from kgen.formats.normal import factor_values, normal_form, unpack
from kgen.spec.format import read_format
from kgen.spec.format_arrays import stored_arrays


def check(fmt):
    n, k = 5, 3 * fmt.weights
    blocks = random_blocks(fmt, n, k, np.random.default_rng(1))
    form, unpacked = normal_form(fmt), unpack(fmt, blocks)

    def product(term):
        result = np.full((n, k), term.constant)
        for factor in term.factors:
            stored = unpacked.factors[factor.name]
            assert int(stored.max()) < 1 << factor.bits
            result *= factor_values(factor, stored).repeat(factor.span or k, axis=1)
        return result

    terms = [product(form.scale) * np.array(form.levels)[unpacked.codes], *map(product, form.offsets)]
    expected = dequantize(fmt, blocks)
    assert np.isfinite(expected).all() and expected.any()
    assert len(form.levels) == 1 << form.bits
    if form.kind == "affine":
        assert (np.diff(form.levels) == 1).all()
    if form.kind == "int8_table":
        assert np.array_equal(np.array(form.levels).astype(np.int8), form.levels)
    is_rounded = any(factor.divides for factor in form.factors)  # a reciprocal is given as a float32
    np.testing.assert_allclose(sum(terms).astype(np.float32), expected, rtol=2**-22 * is_rounded)

    again = fmt.check_arrays("w", {"w": stored_arrays(fmt, blocks)})
    assert again[:2] == (n, k)
    np.testing.assert_array_equal(dequantize(fmt, again[2]), expected)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_format(name):
    check(read_format(name))


@pytest.mark.parametrize("seed", range(200))
def test_random_format(seed, tmp_path):
    check(read_format(draw_format(seed, tmp_path)))


@pytest.mark.parametrize(
    ("name", "bits", "kind", "group", "offsets"),
    [
        ("q4_0", 4, "affine", 32, 0),
        ("q4_k", 4, "affine", 32, 1),
        ("q6_k", 6, "affine", 16, 0),
        ("iq4_nl", 4, "int8_table", 32, 0),
        ("mxfp4", 4, "int8_table", 32, 0),
        ("nf4", 4, "float_table", 64, 0),
        ("tq1_0", 2, "affine", 256, 0),
        ("iq2_xxs", 3, "int8_table", 32, 0),
        ("int8_row", 8, "affine", 0, 0),
    ],
)
def test_a_format_gets_the_cheapest_form(name, bits, kind, group, offsets):
    form = normal_form(read_format(name))
    assert (form.bits, form.kind, form.group, len(form.offsets)) == (bits, kind, group, offsets)


def test_a_zero_point_is_recognised():
    assert normal_form(read_format("gptq")).zero.name == "qzeros"
    assert normal_form(read_format("q4_k")).zero is None


def test_a_code_that_is_nan_is_refused(tmp_path):
    fmt = read_format(write_format(tmp_path, "d * q", "d: f16", "q: e4m3[32]"))
    with pytest.raises(KgenError, match="code that is NaN"):
        unpack(fmt, fmt.check_arrays("w", {"w": np.full((1, 34), 0x7F, np.uint8)})[2])
