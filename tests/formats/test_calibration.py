"""Quantizing with the statistics of a layer's inputs, judged by the layer's output on inputs that they did not see."""

from functools import cache

import numpy as np
import pytest
from format_samples import declare, gaussian
from random_formats import draw_format

import kgen
from kgen.runtime.quantizer import native, rows


@cache
def inputs(k):
    """For calibration, and held out. As in a language model, columns are correlated and a few are large."""
    rng = np.random.default_rng(k)
    mixing = rng.standard_normal((k // 6, k)) * np.linspace(1, 0.2, k // 6)[:, None] / (k / 18) ** 0.5
    x = rng.standard_normal((5 * k, k // 6)) @ mixing + 0.3 * rng.standard_normal((5 * k, k))
    x = (x * np.exp(0.6 * rng.standard_normal(k))).astype(np.float32)
    return x[k:], x[:k]


def output_error(fmt, w, x, **statistics):
    lost = fmt.dequantize(fmt.quantize(w, **statistics)).astype(float) - w
    return np.linalg.norm(x @ lost.T) / np.linalg.norm(x @ w.astype(float).T)


def three_errors(fmt, k, n=16):
    (x, held_out), w = inputs(k), gaussian(n, k, 0.1)
    ways = ({}, {"importance": (x * x).mean(axis=0)}, {"hessian": x.T @ x})
    return [output_error(fmt, w, held_out, **way) for way in ways]


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 80))])
def test_calibration_lowers_the_output_error_of_a_random_format(seed, tmp_path):
    fmt = kgen.load_format(draw_format(seed, tmp_path))
    plain, weighted, fed_back = three_errors(fmt, fmt.weights * -(-192 // fmt.weights))
    assert weighted < 1.03 * plain
    assert fed_back < 0.9 * min(plain, weighted)


@pytest.mark.parametrize(
    "name",
    ["q4_0", "q4_1", "q8_0", "q2_k", "q4_k", "q6_k", "iq4_nl", "mxfp4", "nvfp4_modelopt", "gptq", "tq1_0", "iq2_xs"],
)
def test_shipped_formats(name):
    plain, weighted, fed_back = three_errors(kgen.load_format(name), 256)
    assert weighted < 1.03 * plain and fed_back < 0.7 * weighted


@pytest.mark.parametrize(("name", "k"), [("int8_row", 331), ("gptq", 200), ("f8_e4m3(scaled=1)", 77)])
def test_long_groups_and_short_last_blocks(name, k):
    plain, _, fed_back = three_errors(kgen.load_format(name), k)
    assert fed_back < 0.7 * plain


def test_it_beats_gptq_as_its_paper_has_it():
    spectrum = np.arange(1, 257)[:, None] ** -0.5 * np.linalg.qr(gaussian(256, 256, seed=1))[0]
    x, held_out = np.split(gaussian(4096, 256, seed=2) @ spectrum * np.exp(gaussian(1, 256, 0.4, seed=3)), 2)
    w, fmt = gaussian(32, 256, 0.1), kgen.load_format("q4_0")
    hessian = (x.T @ x).astype(float)
    scales = np.repeat(fmt.unpack(fmt.quantize(w, importance=hessian.diagonal()))["d"], 32, axis=1)
    order = np.argsort(-hessian.diagonal())
    damped = hessian + 0.01 * hessian.diagonal().mean() * np.eye(256)
    factor, left = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)])).T, w[:, order].astype(float)
    codes = np.empty(w.shape, int)
    for step, column in enumerate(order):
        codes[:, column] = np.rint(left[:, step] / scales[:, column]).clip(-8, 7)
        error = (left[:, step] - codes[:, column] * scales[:, column]) / factor[step, step]
        left[:, step:] -= np.outer(error, factor[step, step:])
    theirs = fmt.dequantize(fmt.pack(q=codes + 8, d=scales[:, ::32]))
    their_error = np.linalg.norm(held_out @ (theirs - w).T) / np.linalg.norm(held_out @ w.T)
    assert output_error(fmt, w, held_out, hessian=hessian, damping=0.01) < their_error


@pytest.mark.parametrize("damping", [0, 0.15])
@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_singular_hessians_and_dead_columns(name, damping):
    fmt, w, x = kgen.load_format(name), gaussian(8, 256), inputs(256)[0][:20].copy()
    x[:, :40], x[:, 50] = 0, x[:, 51]
    got = fmt.dequantize(fmt.quantize(w, hessian=x.T @ x, damping=damping))
    assert np.linalg.norm(x @ (got - w).T) < 0.5 * output_error(fmt, w, x) * np.linalg.norm(x @ w.T)
    assert np.linalg.norm((got - w)[:, :32]) < 0.13 * np.linalg.norm(w[:, :32])  # unused so far, and still held


def test_one_huge_activation_does_not_drown_the_other_columns():
    fmt, w, (x, held_out) = kgen.load_format("q8_0"), gaussian(8, 256), (each.copy() for each in inputs(256))
    x[0, 7], w[:, 7] = 1e5, 0
    assert output_error(fmt, w, held_out, hessian=x.T @ x) < 0.7 * output_error(fmt, w, held_out)


def test_with_no_inputs_at_all_it_is_the_plain_quantizer():
    fmt, w = kgen.load_format("q4_0"), gaussian(3, 64)
    for way in ({"hessian": np.zeros((64, 64))}, {"importance": np.zeros(64)}):
        np.testing.assert_array_equal(fmt.quantize(w, **way), fmt.quantize(w))


def test_sizes_do_not_matter_and_zeros_stay_zeros():
    fmt, w, x = kgen.load_format("nf4"), gaussian(4, 256), inputs(256)[0].astype(float)
    w[0] = 0
    expected = fmt.dequantize(fmt.quantize(w, hessian=x.T @ x))
    assert not expected[0].any()
    for size in (2.0**-100, 2.0**100):
        got = fmt.dequantize(fmt.quantize(w * np.float32(size), hessian=x.T @ x * size**3))
        np.testing.assert_array_equal(got, expected * np.float32(size))


def test_a_row_does_not_depend_on_its_neighbours_or_the_threads(monkeypatch):
    fmt, w, x = kgen.load_format("q4_k"), gaussian(70, 256), inputs(256)[0]
    hessian = kgen.Hessian(x.T @ x)
    whole = fmt.quantize(w, hessian=hessian)
    np.testing.assert_array_equal(fmt.quantize(w[40:41], hessian=x.T @ x), whole[40:41])
    monkeypatch.setenv("KGEN_NUM_THREADS", "3")
    monkeypatch.setattr(rows, "_WEIGHTS_AT_ONCE", 1024)
    np.testing.assert_array_equal(fmt.quantize(w, hessian=hessian), whole)


@pytest.mark.slow
def test_the_portable_code_does_as_well(monkeypatch):
    fmt = kgen.load_format("iq4_nl")
    expected = three_errors(fmt, 256)
    monkeypatch.setattr(native, "host_isa", lambda: "portable")
    np.testing.assert_allclose(three_errors(fmt, 256), expected, rtol=0.03)


def test_weights_that_read_the_same_inputs_share_a_factorization(monkeypatch):
    x, sizes, cholesky = inputs(256)[0], [], np.linalg.cholesky
    monkeypatch.setattr(np.linalg, "cholesky", lambda matrix: sizes.append(len(matrix)) or cholesky(matrix))
    hessian = kgen.Hessian(x.T @ x)
    for name in ("q4_0", "q8_0", "q4_k"):
        kgen.load_format(name).quantize(gaussian(2, 256), hessian=hessian)
    assert sizes.count(256) == 1


def test_each_expert_may_have_its_own():
    fmt, w, x = kgen.load_format("q4_0"), gaussian(8, 256).reshape(2, 4, 256), inputs(256)[0]
    for name, both in {"hessian": np.stack([x.T @ x, np.eye(256)]), "importance": np.abs(x[:2])}.items():
        expected = [fmt.quantize(matrix, **{name: own}) for matrix, own in zip(w, both, strict=True)]
        np.testing.assert_array_equal(fmt.quantize(w, **{name: both}), expected)


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        ({"importance": np.ones(32)}, r"expected \[64\] for rows of 64"),
        ({"importance": -np.ones(64)}, "never negative"),
        ({"importance": np.full(64, np.nan)}, r"importance\[0\] is nan"),
        ({"hessian": np.ones(64)}, r"expected \[64, 64\]"),
        ({"hessian": np.triu(np.ones((64, 64)))}, "not symmetric"),
        ({"hessian": 2 - np.eye(64)}, "negative eigenvalue"),
        ({"hessian": np.eye(64), "importance": np.ones(64)}, "not both"),
        ({"hessian": np.eye(64), "damping": -1}, "damping is -1"),
        ({"damping": 0.1}, "damping goes with"),
    ],
)
def test_bad_statistics(statistics, message):
    with pytest.raises(kgen.KgenError, match=message):
        kgen.load_format("q4_0").quantize(gaussian(2, 64), **statistics)


def test_a_scale_that_is_squared_or_shares_its_field_stays_as_the_search_left_it(tmp_path):
    for value in ("s * s * q", "s * (q + s)"):
        plain, _, fed_back = three_errors(declare(tmp_path, value, "s: f16", "q: i4[32]"), 192)
        assert fed_back < 0.8 * plain
