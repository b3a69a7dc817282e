"""The reference against values worked out by hand, in fractions, or in float64."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from op_specs import elementwise, matmul

from kgen.emitters.offsets import fold_offsets
from kgen.errors import TensorError
from kgen.formats.definition import dequantize
from kgen.ir.epilogue import epilogue
from kgen.ops.library import load_op
from kgen.reference import cases
from kgen.reference.activations import quantize_activations
from kgen.reference.cases import run_reference
from kgen.reference.samples import sample_inputs

INF, NAN = math.inf, math.nan
BIAS = "dtype: i32, layout: [N], grid: accumulator"


def run(op, **given):
    """Scales are 1 and zero points 0 unless given."""
    arrays = {s.name: np.asarray(given.get(s.name, s.role == "scale")).astype(s.dtype.numpy) for s in op.input_slots}
    results = [array.astype(np.float64).tolist() for array in run_reference(op, arrays).values()]
    return results[0] if len(results) == 1 else results


@pytest.mark.parametrize(
    ("name", "x", "grid", "expected"),
    [
        ("u8", [0.5, 1.5, 2.5, 0.49999997], {"y_zero_point": 1}, [1, 3, 3, 1]),
        ("i8", [45.5], {"y_scale": 7}, [6]),
        ("i8", [INF, 2.0**32, -INF, NAN], {"y_zero_point": 3}, [127, 127, -128, 3]),
        ("i8", [3 * 2.0**-132], {"y_scale": 2.0**-132}, [3]),
        ("e4m3", [480, -INF, NAN, np.nextafter(np.float32(1.0625), 2), 2.0**-9], {}, [448, -448, NAN, 1.125, 2.0**-9]),
    ],
)
def test_quantizing(name, x, grid, expected):
    np.testing.assert_array_equal(run(load_op(f"quantize_{name}"), x=[x], **grid), [expected])


def test_e5m2_saturates():
    assert run(elementwise("dtype: e5m2, grid: per_tensor"), x=[[61440]]) == [[57344]]


def _away(value):
    return math.ceil(value) if value > 0 else math.floor(value)


ROUNDINGS = {
    "half_even": round,
    "half_away": lambda v: _away(v) if v.denominator == 2 else round(v),
    "half_toward_zero": lambda v: math.trunc(v) if v.denominator == 2 else round(v),
    "floor": math.floor,
    "ceil": math.ceil,
    "away": _away,
    "toward_zero": math.trunc,
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("order", ["before", "after"])
def test_rounding_modes(rounding, order):
    halves = np.arange(-24, 25, dtype=np.float32) / 2
    x = np.concatenate([halves, np.nextafter(halves, 99), np.nextafter(halves, -99), [1e30, -1e30]], dtype=np.float32)
    op = elementwise(f"dtype: i8, grid: {{bits: 4, rounding: {rounding}, zero_point: {order}_rounding}}")
    values, late = (x + np.float32(3), 0) if order == "before" else (x, 3)
    expected = [min(max(ROUNDINGS[rounding](Fraction(float(value))) + late, -8), 7) for value in values]
    assert run(op, x=[x], y_zero_point=3) == [expected]


def test_dynamic_scales():
    x = [[254, -127, 1], [0, 0, 0], [1e-45, 0, 0], [NAN, 127, 0], [-INF, 1, 0]]
    codes, scales = run(load_op("quantize_i8_dynamic"), x=x)
    assert codes == [[127, -64, 0], [0, 0, 0], [0, 0, 0], [0, 127, 0], [-127, 0, 0]]
    assert scales == [2, 1, 1, 1, np.finfo(np.float32).max / np.float32(127)]


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


@pytest.mark.parametrize(
    ("function", "exact", "steps"),
    [
        ("sigmoid", _sigmoid, 4),
        ("silu", lambda x: x * _sigmoid(x), 5),
        ("tanh", np.tanh, 4),
        ("gelu", lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2, 8),
        ("gelu_tanh", lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)), 16),
    ],
)
def test_functions_are_within_a_few_steps(function, exact, steps):
    sizes = np.concatenate([np.linspace(0, 20, 20001), np.geomspace(1e-30, 3e38, 4001)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32).astype(np.float64)
    got, expected = np.array(run(elementwise(fusion=f"{function}(x)"), x=[x])[0]), exact(x)
    # Far into gelu's left tail the argument's own rounding is magnified, on values under 1e-2.
    floor = 1e-2 if "gelu" in function else 1e-28
    assert (np.abs(got - expected) / np.maximum(np.abs(expected), floor)).max() <= steps * 2**-24


@pytest.mark.parametrize(
    ("fusion", "expected"),
    [
        ("sigmoid(x)", [0, 1, NAN]),
        ("tanh(x)", [-1, 1, NAN]),
        ("silu(x)", [NAN, INF, NAN]),
        ("gelu(x)", [NAN, INF, NAN]),
        ("gelu_tanh(x)", [NAN, INF, NAN]),
        ("relu(x)", [0, INF, NAN]),
        ("clip(x, -1, 6)", [-1, 6, NAN]),
        ("min(2, x)", [-INF, 2, NAN]),
        ("max(x, abs(x))", [INF, INF, NAN]),
    ],
)
def test_functions_at_infinity_and_nan(fusion, expected):
    np.testing.assert_array_equal(run(elementwise(fusion=fusion), x=[[-INF, INF, NAN]]), [expected])


@pytest.mark.parametrize(
    ("x", "w", "given", "expected"),
    [
        ("u8", "i8", {"x": [[255] * 2], "w": [[127] * 2]}, 64770),
        ("i8", "i8", {"x": [[-128] * 2], "w": [[-128] * 2]}, 32768),
        ("i8", "i8", {"x": [[127] * 1041], "w": [[127] * 1041]}, 16790289),
        ("u8", "u8", {"x": [[255] * 33026], "w": [[255] * 33026], "x_zero_point": 128, "w_zero_point": 128}, 532676354),
    ],
)
def test_integer_sums_are_exact(x, w, given, expected):
    assert run(matmul(f"dtype: {x}, grid: per_tensor", f"dtype: {w}, grid: per_tensor"), **given) == [[expected]]


def test_zero_points_follow_their_own_axis():
    op = matmul("dtype: u8, grid: {per: M}", "dtype: i8, grid: {per: N}", "dtype: f32")
    grids = {"x_scale": [1, 10], "x_zero_point": [1, 2], "w_scale": [1, 2], "w_zero_point": [0, 1]}
    assert run(op, x=[[5, 5], [5, 5]], w=[[1, 1], [3, 3]], **grids) == [[8, 32], [60, 240]]


def test_a_bias_never_wraps():
    given = {"x": [[255]], "w": [[127], [-128]], "bias": [2**31 - 1, -(2**31)]}
    exact = matmul("dtype: u8", "dtype: i8", fusion="acc + bias", bias=BIAS)
    assert run(exact, **given) == [[2**31 - 1, -(2**31)]]
    real = matmul("dtype: u8", "dtype: i8", "dtype: f32", "acc + bias", bias=BIAS)
    assert run(real, **given) == [np.float32([2**31 - 1 + 255 * 127, -(2**31) - 255 * 128]).tolist()]


@pytest.mark.parametrize(
    ("fusion", "joins", "expected"),
    [
        ("bias + 1 + acc", True, 18.5),
        ("2 - bias + acc + bias", True, 5),
        ("(acc + bias) * relu(bias + acc)", True, 17.5**2),
        ("acc - bias", False, -11.5),
        ("bias - acc", False, 11.5),
        ("relu(acc + bias) + acc", False, 20.5),
        ("acc * 2 + bias", False, 20.5),
    ],
)
def test_a_bias_joins_the_integer_sum_only_where_that_means_the_same(fusion, joins, expected):
    op = matmul("dtype: u8, grid: per_tensor", "dtype: i8", "dtype: f32", fusion, bias=BIAS)
    assert (epilogue(op).bias is not None) == joins
    assert run(op, x=[[2]], w=[[3]], x_scale=0.5, bias=[29]) == [[expected]]


def test_an_empty_sum_still_gets_its_bias_and_zero_point():
    given = {"x": np.empty((2, 0)), "w": np.empty((3, 0)), "w_scale": [1, 1, 2], "bias": [1, 2, 3], "y_zero_point": 10}
    assert run(load_op("linear_w8a8"), **given) == [[11, 12, 16]] * 2


def test_linear_w8a8_is_its_real_formula_rounded(monkeypatch):
    monkeypatch.setattr(cases, "TILE_ELEMENTS", 1000)
    op = load_op("linear_w8a8")
    arrays = sample_inputs(op, (37, 45, 70))
    a = {name: array.astype(np.float64) for name, array in arrays.items()}
    real = ((a["x"] - a["x_zero_point"]) @ a["w"].T + a["bias"]) * a["x_scale"] * a["w_scale"]
    y = run_reference(op, arrays)["y"]
    assert np.abs(y - np.clip(real / a["y_scale"] + a["y_zero_point"], 0, 255)).max() < 0.5001
    assert len(np.unique(y)) > 200 and np.isin(y, (0, 255)).mean() < 0.2


def test_the_activation_rule():
    x = np.float32([[889, 45.5, -889, 0, 0, 0, 2], [1, NAN, 0, INF, 1, 0, 1e-45]])
    codes, scales = quantize_activations(x, 3)
    assert codes.tolist() == [[127, 6, -127, 0, 0, 0, 127], [0] * 7]
    np.testing.assert_array_equal(scales, np.float32([[7, 0, np.float32(2) / 127], [NAN, NAN, 0]]))


@pytest.mark.parametrize(("name", "limit"), [("linear_q4_k", 1e-7), ("linear_q4_k_a8", 0.01)])
def test_float_matmuls_are_near_the_real_product(name, limit):
    op = load_op(name)
    arrays = sample_inputs(op, (9, 33, 512))
    exact = arrays["x"].astype(np.float64) @ dequantize(op.format, arrays["w"]).T.astype(np.float64)
    arrays["x"][8, 300] = NAN
    y = run_reference(op, arrays)["y"]
    assert np.linalg.norm(y[:8] - exact[:8]) < limit * np.linalg.norm(exact[:8])
    assert np.isnan(y[8]).all()


def test_fp8_products_take_both_scales():
    op = load_op("linear_fp8_rowwise")
    y = run(op, x=[[448, 2**-9]], w=[[2, 0], [0, 1.125]], x_scale=[0.5], w_scale=[1, 3])
    assert y == [[448, float(ml_dtypes.bfloat16(2**-9 * 1.125 * 1.5))]]


@pytest.mark.parametrize("x_grid", ["per_tensor", "{per: M}", "{symmetric: true}"])
@pytest.mark.parametrize("w_grid", ["{per: N}", "per_tensor", "{symmetric: true}"])
@pytest.mark.parametrize(("x_shift", "w_shift"), [(0, 0), (128, -128)])
def test_folded_offsets_give_the_exact_sum(x_grid, w_grid, x_shift, w_shift):
    op = matmul(f"dtype: i8, grid: {x_grid}", f"dtype: u8, grid: {w_grid}", fusion="acc + bias", bias=BIAS)
    arrays = sample_inputs(op, (5, 7, 300), extreme=True)
    constants = {slot.name: arrays[slot.name] for slot in op.input_slots if "M" not in slot.layout}
    folded = fold_offsets(op, constants, x_shift, w_shift)
    x, w = arrays["x"].astype(np.int32) + x_shift, arrays["w"].astype(np.int32) + w_shift
    total = x @ w.T + folded.offset
    if folded.left.x_zero_point:
        total -= arrays["x_zero_point"].astype(np.int32)[:, None] * folded.column_sums
    if folded.left.row_sums:
        total -= x.sum(axis=1, dtype=np.int32)[:, None] * folded.w_zero_point
    assert not folded.left.wide_bias
    np.testing.assert_array_equal(total, run_reference(op, arrays)["y"])


def test_folding_refuses_a_sum_that_can_pass_32_bits_and_keeps_a_large_bias_apart():
    op = matmul("dtype: u8", "dtype: i8", fusion="acc + bias", bias=BIAS)
    assert fold_offsets(op, {"w": np.ones((1, 4), np.int8), "bias": np.int32([2**31 - 9])}).left.wide_bias
    with pytest.raises(TensorError, match="32-bit accumulator"):
        fold_offsets(op, {"w": np.full((1, 70000), -128, np.int8)})
