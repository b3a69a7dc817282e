"""Integer and FP8 matmuls and elementwise ops, on the host model."""

import numpy as np
import pytest
from commands import ROOT
from on_model import TARGET, check, faults
from op_specs import elementwise, matmul

import kgen
from kgen.emitters.tpc.schedule.routes import routes, variants
from kgen.ops.library import load_op, load_ops
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.spec.dtypes import DTYPES

SHIPPED = [op for op in load_ops(ROOT / "specs" / "ops") if not op.format and op.yaml_kind in ("matmul", "elementwise")]
SHIPPED.remove(FP8_BLOCK := load_op(ROOT / "specs" / "ops" / "linear_fp8_block.yaml"))


@pytest.mark.parametrize("op", [*SHIPPED, load_op(ROOT / "examples" / "residual_gelu.yaml")], ids=lambda op: op.name)
def test_shipped_ops(op):
    depth = 77 if op.yaml_kind == "matmul" else 1
    for variant in variants(op)[:: 1 if op.name == "quantize_u8" else 3]:
        check(variant, (1, 1, 1), (6, 321, depth))
        check(variant, (5, 257, depth), extreme=True)


def test_zero_points_on_both_sides():
    op = matmul("dtype: i8, grid: {per: M}", "dtype: u8, grid: {per: N}", "dtype: f32", "relu(acc)")
    check(op, (5, 300, 33))
    check(op, (5, 70, 1041), extreme=True)


@pytest.mark.parametrize("y", ["dtype: i32", "dtype: f32"])
def test_adding_a_bias_never_wraps(y):
    grid, bias = "grid: {symmetric: true}", "dtype: i32, layout: [N], grid: accumulator"
    op = matmul(f"dtype: i8, {grid}", f"dtype: i8, {grid}", y, "acc + bias", bias=bias)
    arrays = sample_inputs(op, (4, 200, 300), extreme=True)
    arrays["bias"] = np.where(np.arange(200) % 3, 2**31 - 1 - np.arange(200), np.arange(200) - 2**31).astype(np.int32)
    assert faults(op, arrays) == {}


def test_scales_that_an_i32_output_has_no_use_for():
    check(matmul("dtype: u8, grid: {per: M}", "dtype: i8, grid: per_tensor"), (3, 9, 20))


def test_a_raw_sum_past_32_bits():
    op = matmul("dtype: u8, grid: per_tensor", "dtype: u8, grid: per_tensor")
    codes, grid = np.full((1, 33026), 255, np.uint8), {"scale": 1.0, "zero_point": 128}
    tensors = {"x": codes, "w": codes} | {f"{name}_{key}": value for name in "xw" for key, value in grid.items()}
    assert dispatch(op, tensors, target=TARGET).item() == 532676354


def test_an_empty_k_leaves_the_bias():
    op = load_op("linear_w8a8")
    assert faults(op, sample_inputs(op, (2, 3, 0))) == {}


def test_division_is_correctly_rounded():
    op, rng = elementwise(fusion="x / d", d="dtype: f32, layout: [M, N]"), np.random.default_rng(0)
    x, d = rng.integers(0, 1 << 32, (2, 100, 1000), np.uint32).view(np.float32)
    ends = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, 7, 45.5, 2 - 2**-23, 1 + 2**-23, 3e38, 2**-132], np.float32)
    x[0, :144], d[0, :144] = (grid.ravel() for grid in np.meshgrid(ends, ends))
    with np.errstate(all="ignore"):
        d[np.abs(x / d.astype(np.float64)) < 2.0**-126] = np.inf  # a subnormal quotient is unconfirmed
        np.testing.assert_array_equal(dispatch(op, {"x": x, "d": d}, target=TARGET), x / d)


def test_square_roots_are_correctly_rounded():
    x = np.random.default_rng(0).integers(0, 1 << 32, (100, 1000), np.uint32).view(np.float32)
    x[0, :9] = 0, -0.0, np.inf, -np.inf, 1, 4 - 2**-22, 1 + 2**-23, 2**-149, 3e38
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(dispatch(elementwise(fusion="sqrt(x)"), {"x": x}, target=TARGET), np.sqrt(x))


@pytest.mark.parametrize(
    ("x", "scale", "zero_point", "expected"),
    [
        ([0.5, 1.5, 2.5, 0.49999997], 1, 1, [1, 3, 3, 1]),
        ([45.5], 7, 0, [6]),
        ([np.inf, 2.0**32, -np.inf, np.nan], 1, 3, [127, 127, -128, 3]),
        ([3 * 2.0**-132], 2.0**-132, 0, [3]),
    ],
)
def test_the_corners_of_quantizing(x, scale, zero_point, expected):
    tensors = {"x": np.array([x], np.float32), "y_scale": scale, "y_zero_point": zero_point}
    assert dispatch("quantize_i8", tensors, target=TARGET).tolist() == [expected]


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "f16", "bf16", "i16", "u16"])
def test_every_code_of_a_type_both_ways(name):
    dtype = DTYPES[name]
    codes = np.arange(1 << 8 * dtype.size).astype(f"u{dtype.size}").view(dtype.numpy).reshape(4, -1)
    kind = f"dtype: {name}" + ("" if name in ("f16", "bf16") else ", grid: {symmetric: true}")
    widen, narrow = elementwise(x=kind), elementwise(y=kind)
    assert faults(widen, {"x": codes} | {slot.name: np.float32(1) for slot in widen.x.grid_slots}) == {}
    with np.errstate(all="ignore"):
        values = codes.astype(np.float32)
        ties = values / 2 + np.roll(values, 1) / 2
        x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), values * 1.07])
        x[np.abs(x) < 2.0**-120] = 0
    assert faults(narrow, {"x": x} | {slot.name: np.float32(1) for slot in narrow.output.grid_slots}) == {}


def test_e4m3_reaches_448_though_the_cards_own_ends_at_240():
    codes = dispatch("quantize_e4m3", {"x": np.float32([[240, 256, 448, 480]]), "y_scale": 1}, target=TARGET)
    assert dispatch("dequantize_e4m3", {"x": codes, "x_scale": 1}, target=TARGET).tolist() == [[240, 256, 448, 448]]


def test_any_fusion_and_layout():
    extras = {
        "row": "dtype: bf16, layout: [M]",
        "column": "dtype: u8, layout: [N], grid: {per: N}",
        "one": "dtype: f32, layout: []",
    }
    fusion = "clip(tanh(x * row) / column, -3, one) + max(gelu_tanh(x), sigmoid(column)) - abs(x)"
    check(elementwise("dtype: i8, grid: {per: N, rounding: half_away}", fusion, **extras), (7, 300, 1))


def test_dynamic_scales_of_odd_rows():
    op = load_op("quantize_i8_dynamic")
    arrays = sample_inputs(op, (4, 70, 1))
    arrays["x"][0], arrays["x"][1, 69], arrays["x"][2, 5] = 0, np.inf, np.nan
    assert faults(op, arrays) == {}


def test_lanes_past_a_row_take_no_part_in_its_scale():
    op = elementwise("dtype: i8, grid: {per: M, dynamic: true}", "x + 100")
    assert faults(op, {"x": np.linspace(-101, -99, 140, dtype=np.float32).reshape(2, 70)}) == {}


def test_what_gaudi_cannot_run_is_named():
    extras = {name: "dtype: u8, layout: [N], grid: per_tensor" for name in "abcde"}
    with pytest.raises(kgen.KgenError, match=r"test cannot run on Gaudi2: it has 17 tensors"):
        prepare(elementwise(fusion="x + a + b + c + d + e", **extras), {}, target=TARGET)
    with pytest.raises(kgen.KgenError, match="no Gaudi kernel for this pool"):
        routes(load_op("max_pool2d_u8"))
    with pytest.raises(kgen.KgenError, match="no Gaudi kernel for w's scales in blocks"):
        routes(FP8_BLOCK)
