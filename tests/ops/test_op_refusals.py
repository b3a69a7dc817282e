"""Bad specs, attributes and tensors, and what follows from good ones."""

import numpy as np
import pytest
from commands import kgen
from op_cases import PT, op_of

from kgen.emitters.matrices import fold_igemm
from kgen.errors import KgenError, SpecError, TensorError
from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op
from kgen.reference.cases import run_reference
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.checks import check_constants

IMAGE = {"x": f"u8 [B, H, C] {PT}", "w": "i8 [O, K, C]"}
ROWS = {"x": "f32 [M, N]"}
SIZES = {"B": 1, "H": 5, "W": 5, "C": 4, "O": 6, "KH": 3, "KW": 3}


@pytest.mark.parametrize(
    ("kind", "y", "rest", "message"),
    [
        ("contraction", "f32 [M]", ROWS, "two operands"),
        ("contraction", "f32 [M, P]", ROWS | {"w": "f32 [N]"}, "no axis 'P'"),
        ("contraction", "i32 [M] grid: accumulator", ROWS | {"w": "i8 [N]"}, "GEMM of integers"),
        ("convolution", "f32 [B, O]", IMAGE, "3, 4 or 5"),
        ("convolution", "f32 [H, B, O]", IMAGE, "the same spatial axes"),
        ("map", "f32 [M]", ROWS, "no axis 'N'"),
        ("map", "f32 [M, N]", ROWS | {"fusion": "sum(x)"}, "sum is a reduction, and needs an op that has `over`"),
        ("map", "f32 [M, N]", ROWS | {"over": "N"}, "only a reduce"),
        ("map", "f32 [M, N]", ROWS | {"i": "f32 [M] indexes: N"}, "i32 or i64"),
        ("map", "i8 [M, N] grid: {rounding: fixed_single}", ROWS, "integer arithmetic has no f32"),
        ("map", "i8 [N]", {"x": "i8 [N]", "arithmetic": "integer", "fusion": "x * 0.5"}, "whole numbers"),
        ("map", f"f32 [M, N] {PT}", ROWS, "snap"),
        ("reduce", "f32 [M]", ROWS, "say which axes"),
        ("reduce", "f32 [M]", ROWS | {"over": "N", "fusion": "x - mean(x)"}, "varies along N"),
        ("pool", "f32 [B, H, C]", {"x": "f32 [B, H, C]", "over": "H", "fusion": "x - amax(x)"}, "only there"),
    ],
)
def test_a_bad_spec_is_refused_with_its_reason(kind, y, rest, message):
    with pytest.raises(SpecError, match=message):
        op_of(kind, y, **rest)


def conv_constants(name="conv2d_w8a8", **attributes):
    op = load_op(name)
    arrays = sample_inputs(op, SIZES, read_attributes(op, attributes))
    return op, arrays.pop("x"), arrays


@pytest.mark.parametrize(
    ("changed", "attributes", "message"),
    [
        ({}, {"strides": 2}, "Did you mean 'stride'"),
        ({}, {"stride": 0}, "whole number from 1"),
        ({}, {"stride": (1, 1, 1)}, "3 entries"),
        ({}, {"padding": "sam"}, "unknown padding"),
        ({}, {"groups": 4}, "no multiple of groups=4"),
        ({}, {"groups": 2}, "C is 8, with groups=2; x makes it 4"),
        ({"x_scale": 0.0}, {}, "finite and not 0"),
        ({"w_scale": [1, 2]}, {}, "expected O to be 6"),
        ({"y_zero_point": 256}, {}, "u8 cannot hold"),
        ({"bias": np.zeros(5, "i4")}, {}, "O is 5; w makes it 6"),
        ({"w": np.zeros((6, 3, 4), "i1")}, {}, r"expected \[O, KH, KW, C\]"),
        ({"offset": np.zeros(6, "i4")}, {}, "Compute it again"),
    ],
)
def test_bad_constants_and_attributes(changed, attributes, message):
    op, x, constants = conv_constants()
    with pytest.raises(KgenError, match=message):
        dispatch(prepare(op, constants | changed, target="reference", **attributes), {"x": x})


def test_an_index_out_of_range_is_refused():
    with pytest.raises(TensorError, match="ids holds 3; expected -3 to 2"):
        dispatch("embedding_i8", {"table": np.ones((3, 2), "i1"), "table_scale": 1, "ids": [0, 3]}, target="reference")


def test_a_sum_that_could_wrap_is_refused():
    op, long = op_of("contraction", "i32 []", x="u8 [K]", w="u8 [K]"), np.full(33026, 255, "u1")
    with pytest.raises(TensorError, match="32-bit accumulator"):
        dispatch(op, {"x": long, "w": long}, target="reference")


def test_an_offset_changes_nothing_and_is_what_is_folded():
    op, x, constants = conv_constants(groups=2)
    offset = -int(constants["x_zero_point"]) * constants["w"].sum(axis=(1, 2, 3), dtype=np.int32)
    plain = dispatch(op, {"x": x, **constants}, target="reference", padding=1, groups=2)
    given = dispatch(op, {"x": x, "offset": offset, **constants}, target="reference", padding=1, groups=2)
    np.testing.assert_array_equal(plain, given)
    checked = check_constants(op, constants, read_attributes(op, {"groups": 2}))
    folded = fold_igemm(op, checked.arrays, checked.shapes["w"])
    np.testing.assert_array_equal(folded.offset, offset + constants["bias"])


def test_an_output_may_be_an_input():
    x = np.arange(9, dtype="f4").reshape(3, 3)
    expected = x.T.copy()
    dispatch(op_of("map", "f32 [N, M]", **ROWS), {"x": x}, target="reference", out=x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(("name", "error"), [("conv2d_w8a8", 1), ("conv2d_fp8", 3)])
def test_the_judge_finds_one_wrong_element(name, error):
    op, x, constants = conv_constants(name)
    arrays, attributes = constants | {"x": x}, read_attributes(op, {})
    got = run_reference(op, arrays, attributes)
    got["y"].view("u1")[0, 1, 2, 3] ^= error * 2 - 1
    assert "y[0, 1, 2, 3] is" in mismatch(op, arrays, got, attributes)


def test_the_commands_take_an_ops_own_axes():
    shape = ("--target", "reference", "--shape", "H=6,W=6,C=4,O=8,stride=2,groups=2")
    assert "H=6,W=6,C=4,O=8,KH=3,KW=3,padding=1,stride=2,groups=2" in kgen("bench", "conv2d_w8a8", *shape).out
    assert "Stored 1 record" in kgen("autotune", "conv2d_w8a8", "--again", *shape).out
    assert "a tuning record" in kgen("explain", "conv2d_w8a8", *shape).out
    assert "Stage 1: the sum over N" in kgen("explain", "softmax_u8", "--steps", "--target", "reference").out
    assert "no axis or attribute 'H'" in kgen("bench", "softmax_u8", *shape, status=1).err


def test_the_workspace_that_a_call_asks_for_is_enough_for_an_output_with_gaps():
    op, x = op_of("map", "f32 [M, N]", "x * 2", **ROWS), np.arange(600, dtype="f4").reshape(20, 30)
    layer, out = prepare(op, {}), np.zeros((30, 40), "f4").T[::2]
    dispatch(layer, {"x": x}, out=out, workspace=np.empty(layer.workspace_bytes({"x": x}), np.uint8))
    np.testing.assert_array_equal(out, x * 2)
