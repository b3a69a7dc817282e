"""Matmuls of integers are exact, so `check` holds them to the reference's very bits on every instruction set."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from cpu_targets import EVERY_ISA, check, check_inputs
from op_specs import matmul

from kgen.emitters.c.isa import ISAS
from kgen.ops.library import load_op

pytestmark = pytest.mark.parametrize("isa", EVERY_ISA)
BIAS = "dtype: i32, layout: [N], grid: accumulator"


def test_shapes_around_each_tile(isa):
    op, lanes = load_op("linear_w8a8"), ISAS[isa].lanes
    depths = itertools.cycle([1, 3, 4, 5, 64, 67, 1030])
    for tile in ISAS[isa].integer_tiles:
        width = tile.panels * lanes
        for m, n in zip(range(1, tile.rows + 2), itertools.cycle([width - 1, width, 4 * lanes + width, width + 1])):
            check(op, isa, (m, n, next(depths)), seed=m, extreme=m % 2 == 0)
    check(op, isa, (150, 70, 200))


@pytest.mark.parametrize(("x", "w"), list(itertools.product(["u8", "i8"], repeat=2)))
def test_every_sign_with_zero_points_by_row_and_channel(isa, x, w):
    op = matmul(f"dtype: {x}, grid: {{per: M}}", f"dtype: {w}, grid: {{per: N}}", "dtype: f32")
    check(op, isa, (7, 63, 131), extreme=True)


def test_extreme_products_do_not_saturate(isa):
    op = matmul("dtype: u8", "dtype: i8")
    w = np.repeat(np.array([[-128], [127]], np.int8), 1041, axis=1)
    y = check_inputs(op, isa, {"x": np.full((1, 1041), 255, np.uint8), "w": w})
    assert y.tolist() == [[-128 * 255 * 1041, 127 * 255 * 1041]]
    assert check_inputs(matmul("dtype: i8", "dtype: i8"), isa, {"x": w[:1, :2], "w": w[:1, :2]}) == 32768


def test_a_raw_sum_may_pass_32_bits(isa):
    op = matmul("dtype: u8, grid: per_tensor", "dtype: u8, grid: per_tensor", "dtype: i32, grid: accumulator")
    codes, one, middle = np.full((1, 33026), 255, np.uint8), np.float32(1), np.uint8(128)
    grids = {"x_scale": one, "w_scale": one, "x_zero_point": middle, "w_zero_point": middle}
    assert check_inputs(op, isa, {"x": codes, "w": codes, **grids}) == 532676354


@pytest.mark.parametrize("output", ["i32", "f32"])
def test_a_bias_never_wraps(isa, output):
    op = matmul("dtype: u8", "dtype: i8", f"dtype: {output}", "acc + bias", bias=BIAS)
    w, bias = np.array([[127], [-128], [-128]], np.int8), np.array([2**31 - 1, -(2**31), 2**31 - 1], np.int32)
    y = check_inputs(op, isa, {"x": np.array([[255]], np.uint8), "w": w, "bias": bias})
    assert y[0, 0] >= 2**31 - 1 and y[0, 1] <= -(2**31)


def test_grids_and_bias_given_with_the_call(isa):
    check(load_op("linear_w8a8"), isa, (5, 64, 40), late=("x_zero_point", "x_scale", "bias", "y_scale"))


def test_fusions(isa):
    check(load_op(Path(__file__).parents[2] / "examples/residual_gelu.yaml"), isa, (9, 61, 96))
    check(load_op("linear_w8a8_dynamic"), isa, (9, 61, 96))


def test_no_columns_leave_the_bias(isa):
    check(load_op("linear_w8a8"), isa, (2, 64, 0))
