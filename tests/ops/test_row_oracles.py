"""The reference of row functions, scatters and outputs in a format, against PyTorch, SciPy and the gguf package."""

import gguf
import numpy as np
import pytest
import scipy.linalg
from op_specs import op_from, spec_text
from row_cases import CACHE_WRITE

from kgen import load_format
from kgen.errors import KgenError, SpecError
from kgen.ops.library import load_op
from kgen.ops.writer import op_text
from kgen.runtime import dispatch
from kgen.spec.search import list_specs

torch = pytest.importorskip("torch")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run(op, attributes=None, **tensors):
    return dispatch(op, tensors, target="reference", **attributes or {})


def error(values, x):
    return np.linalg.norm(values - x) / np.linalg.norm(x)


@pytest.mark.parametrize("pairs", [32, 10])
def test_rope_in_both_pairings(pairs):
    x, angles = normal(5, 3, 64), normal(5, pairs) * 30
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    turned, turns = torch.tensor(x[..., : 2 * pairs]), torch.polar(torch.ones(5, pairs), torch.tensor(angles))[:, None]
    halves = torch.complex(*turned.chunk(2, -1)) * turns
    neighbours = torch.view_as_real(torch.view_as_complex(turned.reshape(5, 3, pairs, 2)) * turns).flatten(-2)
    for op, expected in (("rope", torch.cat([halves.real, halves.imag], -1)), ("rope_interleaved", neighbours)):
        y = run(op, x=x, **tables)
        np.testing.assert_allclose(y[..., : 2 * pairs], expected, atol=2e-6)
        np.testing.assert_array_equal(y[..., 2 * pairs :], x[..., 2 * pairs :])


@pytest.mark.parametrize("size", [1, 2, 32, 512])
def test_hadamard_is_sylvesters_matrix(size):
    x = normal(3, size)
    np.testing.assert_allclose(run("hadamard", x=x), x @ scipy.linalg.hadamard(size) / size**0.5, atol=2e-6)


def test_a_rotation_of_both_operands_keeps_a_linear_layer_and_tames_its_outliers():
    x, w, fmt = normal(4, 256), normal(16, 256), load_format("q4_0")
    w[:, ::32] *= 12
    rows = "dtype: f32, layout: [N, K]"
    rotate = op_from(spec_text("reduce", "format: q4_0, layout: [N, K]", "hadamard(x, 32)", x=rows) + "over: K\n")
    operands = {"x": "dtype: f32, layout: [M, K], prologue: 'hadamard(x, 32)'", "w": "format: q4_0, layout: [N, K]"}
    linear = op_from(spec_text("matmul", "dtype: f32, layout: [M, N]", **operands))
    plain = x @ fmt.dequantize(run("quantize_q4_0", x=w)).T
    assert error(run(linear, x=x, w=run(rotate, x=w)), x @ w.T) < 0.6 * error(plain, x @ w.T)


def test_top_k_puts_nan_first_and_gives_ties_to_the_earlier():
    x = normal(6, 50).round(1)
    x[0, [3, 9]], x[1, 4] = np.nan, np.inf
    values, ids = run("top_k", {"k": 12}, x=x)
    expected = torch.tensor(x).sort(descending=True, stable=True)
    np.testing.assert_array_equal(values, expected.values[:, :12])
    np.testing.assert_array_equal(ids, expected.indices[:, :12])


def test_routing_is_that_of_a_mixture_of_experts():
    x = normal(7, 128) * 3
    weights, ids = torch.tensor(x).softmax(-1).topk(8)
    for op, expected in (("route", weights), ("route_renormalized", weights / weights.sum(-1, keepdim=True))):
        got = run(op, {"k": 8}, x=x)
        np.testing.assert_allclose(got[0], expected, rtol=2e-6)
        np.testing.assert_array_equal(got[1], ids)


def test_scatters_work_in_place_and_in_order():
    x, ids, y = normal(30, 2, 3), np.random.default_rng(0).integers(-5, 5, 30), normal(5, 2, 3)
    last, sums = y.copy(), torch.tensor(y).index_add_(0, torch.tensor(ids % 5), torch.tensor(x))
    for place, row in zip(ids, x, strict=True):
        last[place] = row
    for op, expected in (("scatter", last), ("scatter_add", sums)):
        wider = np.stack([y, y], axis=1)
        for given in (y.copy(), wider[:, 1]):
            assert run(op, x=x, ids=ids, y=given) is given
            np.testing.assert_array_equal(given, expected)
        np.testing.assert_array_equal(wider[:, 0], y)


def test_a_cache_write_is_the_quantizer_at_some_rows():
    x, cache = normal(2, 3, 64), np.full((4, 3, 36), 7, np.uint8)
    run("scatter_q4_0", x=x, ids=[3, 1], y=cache)
    np.testing.assert_array_equal(cache[[3, 1]], run("quantize_q4_0", x=x))
    assert (cache[[0, 2]] == 7).all()


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "mxfp4", "tq2_0"])
def test_the_quick_quantizer_is_as_good_as_ggmls(name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    for x in (normal(32, 512), normal(32, 512) ** 3 / 50, normal(32, 512) + 1):
        ours, theirs = (
            gguf.dequantize(blocks, kind) for blocks in (run(f"quantize_{name}", x=x), gguf.quantize(x, kind))
        )
        assert error(ours, x) <= 1.002 * error(theirs, x)


@pytest.mark.parametrize("name", list_specs("format"))
def test_every_format_loses_about_what_its_bits_allow_and_serves_as_a_table(name):
    fmt, x = load_format(name), normal(1, 8, 256)
    blocks = run(f"quantize_{name}", x=x)
    assert fmt.dequantize(blocks).shape == x.shape
    assert error(fmt.dequantize(blocks), x) < max(
        2.7 * 2 ** -(0.97 * fmt.bits_per_weight), 0.03 * (fmt.bits_per_weight >= 8)
    )
    ids = np.array([[5, -1], [0, 5]])
    table = {key: a[0] for key, a in blocks.items()} if isinstance(blocks, dict) else blocks[0]
    np.testing.assert_array_equal(run(f"embedding_{name}", w=table, ids=ids), fmt.dequantize(table)[ids])


@pytest.mark.parametrize("name", ["nvfp4_modelopt", "f8_e4m3(scaled=1)"])
@pytest.mark.parametrize("size", [1e-7, 1e9])
def test_a_scale_for_the_whole_tensor_follows_its_values(name, size):
    fmt, x = load_format(name), normal(4, 64) * np.float32(size)
    assert error(fmt.dequantize(run(fmt.op("quantize_F"), x=x)) / size, x / size) < 2 / fmt.bits_per_weight**1.8


def test_a_block_that_is_not_finite_or_too_large_decodes_to_nan():
    x = normal(4, 64)
    x[0, 3], x[1, 40], x[2, 0] = np.nan, np.inf, 1e7
    values = load_format("q8_0").dequantize(run("quantize_q8_0", x=x))
    assert np.isnan(values).reshape(8, 32).all(axis=1).tolist() == [1, 0, 0, 1, 1, 0, 0, 0]


def test_a_spec_reads_back_from_its_text():
    for op in (op_from(CACHE_WRITE), load_op("route"), load_op("scatter_gptq(group=32)")):
        assert op_from(op_text(op)) == op


@pytest.mark.parametrize(
    ("op", "attributes", "tensors", "message"),
    [
        ("scatter", {}, {"x": normal(2, 3), "ids": [0, 4], "y": normal(4, 3)}, "ids holds 4; expected -4 to 3"),
        ("scatter", {}, {"x": normal(2, 3), "ids": [0, 1]}, "needs y, which it updates in place"),
        ("scatter", {}, {"x": normal(2, 3), "ids": [0, 1], "y": normal(4, 2)}, r"y has the shape \[4, 2\].*\[4, 3\]"),
        ("scatter", {}, {"x": normal(2, 3), "ids": [0, 1], "y": np.zeros((4, 3), "f2")}, "y is f16.*expected f32"),
        ("scatter", {}, {"x": normal(1, 3), "ids": [0], "y": np.broadcast_to(normal(3), (4, 3))}, "y is read-only"),
        ("scatter", {}, {"x": normal(1, 3), "ids": [0], "y": [[0.0] * 3]}, "y is"),
        ("scatter", {}, {"x": normal(1, 3), "ids": [0], "y": tuple(normal(4, 3))}, "y is a tuple; expected an array"),
        ("scatter_gptq", {}, {"x": normal(1, 128), "ids": [0], "y": np.zeros((4, 64), "u1")}, "a dict of uint8 rows"),
        ("quantize_q4_0", {}, {"x": normal(2, 40)}, "rows of 40 values, which are not whole blocks of q4_0"),
        ("hadamard", {}, {"x": normal(2, 48)}, "48 values, but a Hadamard rotation takes a power of two"),
        ("rope", {}, {"x": normal(1, 1, 8), "cos": normal(1, 5), "sin": normal(1, 5)}, "cos has 5 angles a row"),
        ("top_k", {"k": 9}, {"x": normal(8)}, "k is 9, but the rows of x have 8 values"),
        ("top_k", {}, {"x": normal(8)}, "as in k=8"),
    ],
)
def test_a_bad_call_is_refused_by_name_and_writes_nothing(op, attributes, tensors, message):
    before = np.array(tensors.get("y", 0))
    with pytest.raises(KgenError, match=message):
        run(op, attributes, **tensors)
    np.testing.assert_array_equal(tensors.get("y", 0), before)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", 32)", ", 24)", "a power of two"),
        ("cos, sin)", "cos, sin * 2)", "the last two arguments of rope_interleaved are inputs"),
        ("* weight,", "* weight * cos,", "only rope reads"),
        ("sin: {dtype: f32, layout: [T, R]}", "sin: {dtype: f32, layout: [T, Q]}", "end with the same axis"),
        ("indexes: S", "indexes: H", "name an axis that only the output has"),
        ("layout: [B, T], indexes", "layout: [B, D], indexes", "whole rows along D"),
        ("format: q4_1,", "dtype: i8, grid: {per: S},", "the same along S"),
        ("fusion: ", "fusion: cache + ", "the fusion cannot read it"),
        ("fusion: ", "fusion: top_k(x) + ", "a new axis for them"),
    ],
)
def test_a_bad_spec_is_refused(old, new, message):
    with pytest.raises(SpecError, match=message):
        op_from(CACHE_WRITE.replace(old, new, 1))
