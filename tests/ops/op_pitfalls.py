"""Inputs that kernels commonly get wrong, with answers worked by hand: `for row in PITFALLS: row(target)`."""

import itertools

import numpy as np
from op_cases import PT, op_of

from kgen.ir.rounding import fixed_point
from kgen.ops.library import load_op
from kgen.runtime import dispatch, prepare

PITFALLS = []
COPIES = 37  # a vector's body and its tail
INF, NAN = float("inf"), float("nan")


def pitfall(function):
    PITFALLS.append(function)
    return function


def expect(target, op, expected, attributes=None, **given):
    """With every tensor at run time, and again with all but the first prepared. A grid left out is 1 and 0."""
    op, attributes = load_op(op) if isinstance(op, str) else op, attributes or {}
    plain = {"scale": 1, "zero_point": 0}
    arrays = {s.name: np.array(given.get(s.name, plain.get(s.role)), s.dtype.numpy) for s in op.input_slots}
    x = {op.x.name: arrays.pop(op.x.name)}
    layer = prepare(op, arrays, target=target, **attributes)
    for y in (dispatch(op, x | arrays, target=target, **attributes), dispatch(layer, x)):
        y = y[0] if isinstance(y, tuple) else y
        np.testing.assert_array_equal(y.astype(np.float64), np.array(expected, np.float64), strict=True)


def dots(target, x_type, w_type, x, w, total, **grids):
    """As a contraction, a convolution over channels, and a depthwise one over taps."""
    op = op_of("contraction", "i32 [M, N]", x=f"{x_type} [M, K] {PT}", w=f"{w_type} [N, K] {PT}")
    expect(target, op, [[total] * COPIES], x=[x], w=[w] * COPIES, **grids)
    op = op_of("convolution", "i32 [B, W, O]", x=f"{x_type} [B, W, C] {PT}", w=f"{w_type} [O, KW, C] {PT}")
    expect(target, op, [[[total] * COPIES]], x=[[x]], w=[[w]] * COPIES, **grids)
    if len(x) < 2000:
        apart = {"x": np.tile(np.reshape(x, (1, -1, 1)), COPIES), "w": [np.reshape(w, (-1, 1))] * COPIES}
        expect(target, op, [[[total] * COPIES]], {"groups": COPIES}, **apart, **grids)


def maps(target, y, values, expected, x="f32 [N]", fusion=None, **grids):
    expect(target, op_of("map", y, fusion, x=x), list(expected) * COPIES, x=list(values) * COPIES, **grids)


@pitfall
def sums_are_wide_and_exact(target):
    dots(target, "u8", "i8", [255, 255], [127, 127], 64770)
    dots(target, "i8", "i8", [-128, -128], [-128, -128], 32768)
    dots(target, "i8", "i8", [127] * 1041, [127] * 1041, 16790289)


@pitfall
def a_long_sum_may_wrap_on_its_way(target):
    dots(target, "u8", "u8", [255] * 33026, [255] * 33026, 532676354, x_zero_point=128, w_zero_point=128)


@pitfall
def quantizing_divides_rounds_and_then_adds(target):
    maps(target, f"u8 [N] {PT}", [0.5, 1.5, 2.5, 0.49999997], [1, 3, 3, 1], y_zero_point=1)
    maps(target, f"u8 [N] {PT}", [45.5], [6], y_scale=7)
    maps(target, f"i8 [N] {PT}", [INF, 2**32, -INF, NAN], [127, 127, -128, 0])
    maps(target, f"i32 [N] {PT}", [INF, 2**31, -(2**32), 2**23 - 0.5], [2**31 - 1, 2**31 - 1, -(2**31), 2**23])
    maps(target, f"i8 [N] {PT}", [3 * 2.0**-132], [3], y_scale=2.0**-132)


@pitfall
def qonnx_adds_the_zero_point_first(target):
    maps(target, "f32 [N] grid: {snap: true, range: [0, 255], zero_point: before_rounding}", [0.5], [1], y_zero_point=1)
    maps(target, "u8 [N] grid: {narrow: true}", [300], [254])


@pitfall
def fp8_saturates_and_rounds_once(target):
    above = np.nextafter(np.float32(1.0625), np.float32(2))
    maps(target, f"e4m3 [N] {PT}", [480, -INF, NAN, above, 2**-9], [448, -448, NAN, 1.125, 2**-9])
    maps(target, f"e5m2 [N] {PT}", [61440], [57344])
    maps(target, f"e4m3fnuz [N] {PT}", [250, INF, NAN, -1e-9], [240, 240, NAN, 0])
    maps(target, "e4m3 [N] grid: {saturate: false}", [480, 464], [NAN, 448])
    maps(target, "e5m2 [N] grid: {saturate: false}", [61440], [INF])
    maps(target, "e5m2fnuz [N] grid: {saturate: false}", [61440], [NAN])


@pitfall
def fixed_point_rounds_once_or_twice(target):
    sums, grid = [1, 2, 5, 10, -2, -6, -10], dict(zip(("y_multiplier", "y_shift"), fixed_point(0.25), strict=True))
    maps(target, "i8 [N] grid: {rounding: fixed_double}", sums, [1, 1, 2, 3, -1, -2, -3], "i32 [N]", **grid)
    maps(target, "i8 [N] grid: {rounding: fixed_single}", sums, [0, 1, 1, 3, 0, -1, -2], "i32 [N]", **grid)


@pitfall
def relu_is_not_dropped(target):
    maps(target, f"i8 [N] {PT}", [-5], [0], f"i8 [N] {PT}", "relu(x)")


@pitfall
def wide_integers_stay_exact(target):
    op = op_of("map", "bool [N]", "x == z", arithmetic="integer", x="i64 [N]", z="i64 []")
    expect(target, op, [0, 1] * COPIES, x=[2**60, 2**60 + 1] * COPIES, z=2**60 + 1)


@pitfall
def padding_reads_the_zero_point(target):
    tensors = {"x": [[[[5]]]], "w": np.ones((COPIES, 3, 3, 1)), "bias": [0] * COPIES, "x_zero_point": 5}
    expect(target, "conv2d_w8a8", [[[[100] * COPIES]]], {"padding": 1}, y_zero_point=100, **tensors)


@pitfall
def the_spare_pad_has_its_side(target):
    tensors = {"x": [[[1], [2]]], "w": [[[1], [10]]], "bias": [0]}
    expect(target, "conv1d_w8a8", [[[21], [2]]], {"padding": "same_upper"}, **tensors)
    expect(target, "conv1d_w8a8", [[[10], [21]]], {"padding": "same_lower"}, **tensors)


@pitfall
def a_grid_runs_along_its_own_axis(target):
    ones = np.ones((2, 2))
    op = op_of("contraction", "i32 [M, N]", x="u8 [M, K] grid: {per: M}", w="i8 [K, N]")
    expect(target, op, [[4, 4], [2, 2]], x=ones * 3, w=ones, x_zero_point=[1, 2])
    expect(target, op_of("map", "f32 [K, N]", x="i8 [K, N] grid: {per: K}"), [[1, 1], [2, 2]], x=ones, x_scale=[1, 2])


@pitfall
def a_bias_keeps_its_own_scale(target):
    op = op_of("contraction", "f32 [M, N]", "acc + c", x=f"i8 [M, K] {PT}", w=f"i8 [N, K] {PT}", c=f"i32 [N] {PT}")
    expect(target, op, [[101]], x=[[2]], w=[[2]], c=[100], x_scale=0.5, w_scale=0.5)


@pitfall
def a_bias_never_wraps(target):
    op = op_of("contraction", "i32 [M, N]", "acc + b", x="i8 [M, K]", w="i8 [N, K]", b="i32 [N] grid: accumulator")
    expect(target, op, [[2**31 - 1]], x=[[100]], w=[[100]], b=[2**31 - 2])


@pitfall
def a_negative_scale_turns_a_maximum(target):
    x = np.repeat(np.reshape([1, 2], (1, 1, 2, 1)), COPIES, 3)
    expect(target, "max_pool2d_u8", [[[[1] * COPIES]]], {"window": (1, 2)}, x=x, x_scale=-1, y_scale=-1)


@pitfall
def zeros_get_a_finite_scale(target):
    for tiny in (0, 1e-45):
        codes, scale, zero_point = dispatch("quantize_u8_dynamic", {"x": np.full(COPIES, tiny, "f4")}, target=target)
        assert (codes.tolist(), scale, zero_point) == ([0] * COPIES, 1, 0)


@pitfall
def empty_tensors(target):
    expect(target, "matmul_u8", np.ones((0, 3)), x=np.ones((0, 4)), w=np.ones((4, 3)))
    op = op_of("contraction", f"u8 [M, N] {PT}", "acc + b", x=f"u8 [M, K] {PT}", w=f"i8 [K, N] {PT}", b="f32 [N]")
    expect(target, op, [[8, 9, 10]] * 2, x=np.ones((2, 0)), w=np.ones((0, 3)), b=[1, 2, 3], y_zero_point=7)


@pitfall
def hybrid_leaves_activations_as_they_are(target):
    op = op_of("contraction", "f32 [M, N]", x="f32 [M, K]", w="i8 [N, K] grid: {bits: 4}")
    expect(target, op, [[1]], x=[[1000, 1]], w=[[0, 1]])


@pitfall
def every_shorter_quantize_rounds_as_numpy(target):
    """In a map, an implicit GEMM and a dense one, at ties, at the limits, and for what is no number."""
    odd = [NAN, INF, -INF, 2.0**31, -(2.0**31), 2.0**23, 1e-45, 98302.5, -98305.5, 1e38]
    r = np.float32([*odd, *np.arange(-700, 700) * 1.5])
    r[0] = np.uint32(0x7FC00055).view("f4")
    given = {"x": np.zeros((7, 1)), "w": np.zeros((len(r), 1)), "r": r, "y_scale": 3}
    operands = {"x": f"u8 [M, K] {PT}", "w": f"i8 [N, K] {PT}", "r": "f32 [N]"}
    ops = [op_of(kind, f"i8 [M, N] {PT}", "acc + r", **operands) for kind in ("contraction", "matmul")]
    for op, zero in itertools.product((op_of("map", f"i8 [N] {PT}", r="f32 [N]"), *ops), (-128, 3, 127)):
        codes = np.clip(np.rint(np.where(np.isnan(r), 0, r) / np.float32(3)) + zero, -128, 127)
        expect(target, op, [codes] * 7 if op.is_gemm else codes, **given, y_zero_point=zero)


@pitfall
def a_remainder_is_exact(target):
    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 4000), np.uint32).view("f4")
    edges = np.float32([0, 1e-45, -3, 7.25, 8388609, 3.4e38, INF, NAN])
    a, b = np.r_[a, edges.repeat(len(edges))], np.r_[b, np.tile(edges, len(edges))]
    with np.errstate(invalid="ignore"):
        expect(target, op_of("map", "f32 [N]", "rem(a, b)", a="f32 [N]", b="f32 [N]"), np.fmod(a, b), a=a, b=b)
