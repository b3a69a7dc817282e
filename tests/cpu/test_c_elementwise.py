"""Elementwise ops give the reference's very bits on every instruction set."""

import numpy as np
import pytest
from cpu_targets import EVERY_ISA, check, check_inputs
from op_specs import elementwise

from kgen.ops.library import load_op
from kgen.spec.dtypes import DTYPES

pytestmark = pytest.mark.parametrize("isa", EVERY_ISA)


def every_value(dtype):
    return np.arange(256**dtype.size).astype(f"u{dtype.size}").view(dtype.numpy)


def unit_grid(tensor):
    return {slot.name: np.array(slot.role == "scale", slot.dtype.numpy) for slot in tensor.grid_slots}


@pytest.mark.parametrize("name", ["f16", "bf16", "e4m3", "e5m2", "i8", "u8", "i16", "u16"])
def test_every_value_is_read_and_every_tie_is_rounded(isa, name):
    dtype = DTYPES[name]
    keys = f"dtype: {name}" + ", grid: per_tensor" * (name not in ("f16", "bf16"))
    read, write = elementwise(x=keys), elementwise(keys)
    values = check_inputs(read, isa, {"x": every_value(dtype)[None], **unit_grid(read.x)})
    finite = np.unique(values[np.isfinite(values)])
    ties = finite[1:] / 2 + finite[:-1] / 2
    odd = np.array([np.nan, np.inf, -np.inf, 3.4e38, 2**32, 65519.9, 65520, 1e-45], np.float32)
    x = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), odd])
    check_inputs(write, isa, {"x": x[None], **unit_grid(write.output)})


def test_division_is_no_reciprocal(isa):
    op = load_op("quantize_u8")
    for x, scale, code in ((45.5, 7, 6), (3 * 2.0**-132, 2.0**-132, 3)):
        arrays = {"x": np.full((1, 19), x, np.float32), "y_scale": np.float32(scale), "y_zero_point": np.uint8(0)}
        assert (check_inputs(op, isa, arrays) == code).all()


def test_inputs_along_each_axis(isa):
    extras = {"a": "dtype: bf16, layout: [M]", "b": "dtype: f16, layout: [N]", "c": "dtype: f32, layout: []"}
    op = elementwise("dtype: i8, grid: {per: N, rounding: half_away}", "max(tanh(x) * a, silu(b * x)) + c", **extras)
    for shape in ((1, 1, 1), (5, 17, 1), (3, 40_001, 1), (9001, 3, 1)):
        check(op, isa, shape)


@pytest.mark.parametrize("name", ["quantize_i8_dynamic", "quantize_e4m3_dynamic"])
def test_dynamic_scales(isa, name):
    x = np.random.default_rng(0).standard_normal((700, 37), np.float32)
    x[0], x[1], x[2, 36], x[3, 0] = 0, 1e-45, np.nan, np.inf
    check_inputs(load_op(name), isa, {"x": x})


def test_lanes_past_a_row_take_no_part_in_its_scale(isa):
    op = elementwise("dtype: i8, grid: {per: M, dynamic: true}", "100 - x")
    assert (check_inputs(op, isa, {"x": np.full((2, 5), 99, np.float32)}) == 127).all()
