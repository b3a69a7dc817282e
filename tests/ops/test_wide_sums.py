"""A sum in 64 bits is exact, or its call is refused. Python's integers are the oracle."""

import pickle

import numpy as np
import pytest
from op_cases import PT, Case, check, op_of, sizes

from kgen.errors import TensorError
from kgen.runtime import dispatch, prepare

MOST = 2**31 - 1
WIDE = op_of("contraction", "i64 [M, N]", x="i32 [M, K]", w="i32 [N, K]")
TARGETS = pytest.mark.parametrize("target", ["c", "reference"])


def filled(value, k=4, dtype=np.int32):
    return np.full((1, k), value, dtype)


@TARGETS
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_values_of_each_call_decide(target, is_packed):
    weights = {"w": filled(-MOST)}
    layer = pickle.loads(pickle.dumps(prepare(WIDE, weights if is_packed else {}, target=target)))
    rest = {} if is_packed else weights
    for _ in range(2):  # a repeated call takes a shorter way
        assert dispatch(layer, {"x": filled(2**30)} | rest).item() == -4 * 2**30 * MOST
    with pytest.raises(TensorError, match=r"K = 4 .* 64-bit accumulator; the limit is 2"):
        dispatch(layer, {"x": filled(MOST)} | rest)


@pytest.mark.parametrize(
    ("op", "tensors"),
    [
        (
            op_of("contraction", "f32 [M, N]", x=f"i32 [M, K] {PT}", w="i32 [N, K]"),
            {"x": filled(0), "x_scale": 1, "x_zero_point": MOST, "w": filled(MOST)},
        ),
        (
            op_of("contraction", "i32 [M, N]", x="i64 [M, K]", w="i8 [N, K]"),
            {"x": filled(2**62, dtype=np.int64), "w": filled(1, dtype=np.int8)},
        ),
        (
            op_of("contraction", "f32 [M, N]", x="i32 [M, K]", w="i16 [N, K]"),
            {"x": filled(-(2**31), 2**17), "w": filled(-(2**15), 2**17, np.int16)},
        ),
        (
            op_of("convolution", "f32 [B, W, O]", x="i32 [B, W, C]", w="i32 [O, KW, C]"),
            {"x": filled(MOST)[..., None], "w": filled(MOST)[..., None]},
        ),
    ],
)
def test_any_sum_that_would_wrap_is_refused(op, tensors):
    with pytest.raises(TensorError, match="64-bit accumulator"):
        dispatch(op, tensors, target="reference")


def test_integer_arithmetic_keeps_the_low_bits_as_its_spec_asks():
    op = op_of("contraction", "i64 [M, N]", arithmetic="integer", x="i32 [M, K]", w="i32 [N, K]")
    assert dispatch(op, {"x": filled(MOST), "w": filled(MOST)}, target="reference").item() == 4 * MOST**2 - 2**64


def test_samples_of_wide_codes_fit():
    op = op_of("contraction", "f32 [M, N]", x=f"i32 [M, K] {PT}", w=f"i32 [N, K] {PT}")
    check(Case("wide", op, sizes(M=2, N=3, K=50)), "reference", extreme=True)
