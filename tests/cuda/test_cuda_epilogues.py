"""Grids and fusions, which must give the reference's bits."""

import typing

import numpy as np
import pytest
from gpu_bench import Case, on
from op_specs import elementwise, matmul

from kgen.ir.op import Rounding
from kgen.ops.library import load_op, op_names

ELEMENTWISE = [name for name in op_names() if load_op(name).kind == "elementwise"]
ACCUMULATOR = "dtype: i32, layout: [N], grid: accumulator"


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_shipped_elementwise_op(name):
    types = [dtype.name for dtype in load_op(name).x.choices] or [None]
    for index, shape in enumerate([(3, 4099, 1), (5, 64, 1), (1, 1, 1)]):
        Case(name, shape, types[index % len(types)], extreme=True).check()


@pytest.mark.parametrize(
    "grid", [*(f"rounding: {rounding}" for rounding in typing.get_args(Rounding)), "range: [-100, 127]"]
)
def test_ties_and_special_values_on_each_grid(grid):
    def hard_values(arrays):
        arrays["y_scale"] = scale = np.array(0.3, np.float32)
        ties = (np.arange(-140, 140, 0.5) * scale).astype(np.float32)
        special = np.array([np.nan, np.inf, -np.inf, 1e-45, -1e-45, 3e38, -3e38, -0.0], np.float32)
        large = np.outer([1, -1], [2**22, 1.5 * 2**23, 2**24, 2**31]).ravel() * scale  # too large to round by adding
        values = np.concatenate([ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), special, large])
        arrays["x"] = values.astype(np.float32)[None]

    Case(elementwise(f"dtype: i8, grid: {{{grid}}}"), (1, 1696, 1), edit=hard_values).check()


@pytest.mark.parametrize("scale", [1e-42, 1e-30, -0.01, 1e30, 3e38])
def test_scales_of_any_size(scale):
    def rescale(arrays):
        arrays["y_scale"] = np.array(scale, np.float32)
        with np.errstate(over="ignore"):
            arrays["x"] = (arrays["x"] * 60 * np.float64(scale)).astype(np.float32)

    for name in ("quantize_i8", "quantize_e4m3"):
        Case(name, (4, 999, 1), "f32", edit=rescale).check()


@pytest.mark.parametrize(
    "fusion",
    [
        "gelu(x) + tanh(r) * c",
        "silu(x * c) - sigmoid(r)",
        "clip(x, min(r, c), max(r, 1)) + gelu_tanh(x)",
        "c / relu(x * 0) + r",
    ],
)
def test_functions_and_broadcasts(fusion):
    op = elementwise("dtype: f32", fusion, r="dtype: f16, layout: [M]", c="dtype: bf16, layout: [N]")
    Case(op, (7, 45, 1), extreme=True, at_call=["c"]).check()


@pytest.mark.parametrize(
    ("x", "w"),
    [
        on("sm_90a", "dtype: u8, grid: per_tensor", "dtype: u8, grid: {per: N}"),
        on("sm_90a", "dtype: u8, grid: {per: M}", "dtype: i8, grid: per_tensor"),
        on("sm_120a", "dtype: i8, grid: {per: M}", "dtype: u8, grid: per_tensor"),
        on("sm_100a", "dtype: i8, grid: per_tensor", "dtype: i8, grid: {per: N}"),
    ],
)
def test_signs_and_zero_points_on_both_sides(x, w):
    case = Case(matmul(x, w, "dtype: i32", "acc + b", b=ACCUMULATOR), (19, 41, 333), extreme=True)
    for y in case.check_each_kernel():
        np.testing.assert_array_equal(y, case.on_the_cpu())


def test_grids_and_bias_may_come_with_the_call():
    Case("linear_w8a8", (9, 33, 160), at_call=["x_scale", "x_zero_point", "bias", "y_scale"]).check_each_kernel()


def test_a_bias_never_wraps():
    def huge_bias(arrays):
        arrays["bias"][::2], arrays["bias"][1::2] = 2**31 - 1, -(2**31)
        arrays["y_scale"] *= 1e4

    Case("linear_w8a8", (9, 33, 160), extreme=True, edit=huge_bias).check_each_kernel()


@pytest.mark.parametrize("y", ["dtype: f16", "dtype: i8, grid: {per: N}", "dtype: e4m3, grid: per_tensor"])
def test_a_fusion_with_a_residual(y):
    operands = ("dtype: i8, grid: {per: M, symmetric: true}", "dtype: i8, grid: {per: N, symmetric: true}")
    op = matmul(*operands, y, "gelu(acc + b) + load", b=ACCUMULATOR, load="dtype: u8, layout: [M, N], grid: per_tensor")
    Case(op, (35, 50, 200)).check_each_kernel()


@pytest.mark.parametrize("name", ["linear_fp8", "linear_fp8_rowwise"])
@pytest.mark.parametrize("shape", [(1, 48, 256), (35, 50, 200)])
def test_fp8_on_each_kernel(name, shape):
    Case(name, shape).check_each_kernel()


def test_mixed_fp8_types_with_scales_at_the_call():
    op = matmul("dtype: e5m2, grid: per_tensor", "dtype: e4m3, grid: per_tensor", "dtype: f32", "acc")
    Case(op, (20, 32, 4096), at_call=["x_scale"]).check_each_kernel()
