"""The ops around the products, against the reference interpreter."""

import re

import ml_dtypes
import numpy as np
import pytest
from stablehlo_kit import FORMS, assert_same, codes, interpreted, one_op, program, quant, ran, saved, tensor

import kgen

RNG = np.random.default_rng(7)
EVERY_CODE = np.arange(-128, 128, dtype=np.int8)
DTYPES = {"i8": np.int8, "ui8": np.uint8, "i16": np.int16, "i32": np.int32}


def agree(tmp_path, text, *arrays, forms=("fused",), on_codes=False):
    """`on_codes` is for ops that only pick among codes, and whose quantized form the interpreter lacks."""
    want = interpreted(re.sub(r"!quant.uniform<.*?>", "i8", text) if on_codes else text, *arrays)
    for form in forms:
        assert_same(ran(kgen.decompose(saved(tmp_path, text), form), *arrays), want, text)


UNARY = "abs cbrt ceil cosine exponential exponential_minus_one floor log log_plus_one logistic negate"
UNARY += " round_nearest_afz round_nearest_even rsqrt sign sine sqrt tanh"


@pytest.mark.parametrize("op", UNARY.split())
def test_unary_ops_on_every_code(tmp_path, op):
    kinds = tensor([256], quant(1 / 32, -101)), tensor([256], quant(0.037, -9))
    agree(tmp_path, one_op(f"stablehlo.{op} %a0", *kinds), EVERY_CODE, forms=FORMS[::2])


@pytest.mark.parametrize("op", ["add", "subtract", "multiply", "divide", "remainder", "atan2", "maximum", "minimum"])
@pytest.mark.parametrize("scales", [(0.5, 0.25, 1), (0.25, 0.25, 0.25), (0.37, 1.1e-4, 1.3e-4)])
def test_binary_ops_round_once(tmp_path, op, scales):
    kinds = [tensor([256], quant(scale, zero)) for scale, zero in zip(scales, (5, -7, 1), strict=True)]
    text = one_op(f"stablehlo.{op} %a0, %a1", *kinds)
    agree(tmp_path, text, EVERY_CODE, RNG.permutation(EVERY_CODE), forms=FORMS[::2])


def test_compare_select_and_clamp(tmp_path):
    a, b, y, flags = (tensor([256], kind) for kind in (quant(0.5, 3), quant(0.25, -2), quant(0.125, 1), "i1"))
    bound = tensor([], quant(1, 1))
    lines = [
        f"%p = stablehlo.compare GE, %a0, %a1 : ({a}, {b}) -> {flags}",
        f"%n = stablehlo.negate %a1 : {b}",
        f"%s = stablehlo.select %p, %a1, %n : ({flags}, {b}, {b}) -> {b}",
        *(f"%{n} = stablehlo.constant() {{value = dense<{v}> : tensor<i8>}} : () -> {bound}" for n, v in ("l1", "h7")),
        f"%y = stablehlo.clamp %l, %s, %h : ({bound}, {b}, {bound}) -> {y}",
    ]
    agree(tmp_path, program([a, b], lines, y), EVERY_CODE, RNG.permutation(EVERY_CODE), forms=FORMS)


@pytest.mark.parametrize("op", ["cbrt", "exponential_minus_one", "log_plus_one", "rsqrt", "tan"])
def test_functions_made_of_several_ops_keep_their_digits(tmp_path, op):
    x = np.float32([0, 1e-30, -1e-12, 3e-7, -0.01, 0.4, -0.6, -1, 8, -27, 60, np.inf, -np.inf, np.nan])
    text = one_op(f"stablehlo.{op} %a0", *[tensor(x.shape)] * 2)
    np.testing.assert_allclose(ran(saved(tmp_path, text), x), interpreted(text, x), rtol=1e-6)


def test_atan2_in_every_quadrant(tmp_path):
    sizes = np.float32([0, 1e-20, 0.3, 0.42, 1, 2.5, np.inf])
    y, x = np.meshgrid(*[np.concatenate([sizes, -sizes, np.float32([np.nan])])] * 2)
    text = one_op("stablehlo.atan2 %a0, %a1", *[tensor(x.shape)] * 3)
    np.testing.assert_allclose(ran(saved(tmp_path, text), y, x), np.arctan2(y, x), rtol=4e-7)


def test_scales_follow_their_axis_through_movement(tmp_path):
    def kind(shape, axis):
        return tensor(shape, quant([0.5, 2, 4], [1, -2, 3], axis=axis))

    kinds = kind([3, 3], 0), kind([3, 3], 1), kind([1, 3, 3], 2), kind([3, 2, 3, 2], 0), tensor([3, 2, 3, 2])
    steps = "transpose %a0, dims = [1, 0]", "reshape %0", "broadcast_in_dim %1, dims = [1, 2, 0]"
    lines = [f"%{i} = stablehlo.{step} : ({kinds[i]}) -> {kinds[i + 1]}" for i, step in enumerate(steps)]
    lines.append(f"%y = stablehlo.uniform_dequantize %2 : ({kinds[3]}) -> {kinds[4]}")
    x = codes(RNG, (3, 3))
    values = ((x - np.float32([[1], [-2], [3]])) * np.float32([[0.5], [2], [4]])).reshape(3, 1, 3, 1)
    assert_same(ran(saved(tmp_path, program(kinds[:1], lines, kinds[4])), x), np.broadcast_to(values, (3, 2, 3, 2)))


@pytest.mark.parametrize("seed", range(30))
def test_gathers(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 5)).tolist()
    roles = rng.choice(["kept", "kept", "collapsed", "batching"], len(shape))
    kept, collapsed, batching = (np.flatnonzero(roles == role).tolist() for role in ("kept", "collapsed", "batching"))
    sizes = [int(rng.integers(size)) + 1 if axis in kept else 1 for axis, size in enumerate(shape)]
    starts = [axis for axis in rng.permutation(kept + collapsed).tolist() if rng.integers(4)]
    named = [*((axis, shape[axis]) for axis in batching), *((None, n) for n in rng.integers(1, 4, rng.integers(3)))]
    named = [named[index] for index in rng.permutation(len(named))]
    batch, vector = [int(size) for _, size in named], int(rng.integers(len(named) + 1))
    is_implied = len(starts) == 1 and vector == len(batch) and rng.integers(2)
    indices = rng.integers(-1, 6, batch if is_implied else [*batch[:vector], len(starts), *batch[vector:]], np.int32)
    paired = [at + (at >= vector) for axis in batching for at, (owner, _) in enumerate(named) if owner == axis]
    offsets = sorted(rng.permutation(len(batch) + len(kept))[: len(kept)].tolist())
    slices, others = (sizes[axis] for axis in kept), iter(batch)
    out = [next(slices if axis in offsets else others) for axis in range(len(batch) + len(kept))]
    numbers = f"offset_dims = {offsets}, collapsed_slice_dims = {collapsed}, operand_batching_dims = {batching}, "
    numbers += f"start_indices_batching_dims = {paired}, start_index_map = {starts}, index_vector_dim = {vector}"
    settings = f"dimension_numbers = #stablehlo.gather<{numbers}>, slice_sizes = array<i64: {str(sizes)[1:-1]}>"
    kinds = tensor(shape, quant(0.5, 1)), tensor(indices.shape, "i32"), tensor(out, quant(0.5, 1))
    agree(tmp_path, one_op(f'"stablehlo.gather"(%a0, %a1) <{{{settings}}}>', *kinds), codes(rng, shape), indices)


@pytest.mark.parametrize("start", [(-3, 1), (1, 2), (9, 9)])
def test_dynamic_slices_are_clamped(tmp_path, start):
    whole, part, index = tensor((4, 6), quant(0.5, 1)), tensor((2, 3), quant(0.5, 1)), tensor((), "i32")
    x, start = codes(RNG, (4, 6)), [np.array(at, np.int32) for at in start]
    text = one_op("stablehlo.dynamic_slice %a0, %a1, %a2, sizes = [2, 3]", whole, index, index, part)
    agree(tmp_path, text, x, *start)
    text = one_op("stablehlo.dynamic_update_slice %a0, %a1, %a2, %a3", whole, part, index, index, whole)
    agree(tmp_path, text, x, codes(RNG, (2, 3)), *start, on_codes=True)


def test_a_pad_may_cut_and_spread(tmp_path):
    kinds = [tensor(shape, quant(0.5, 1)) for shape in ((3, 4), (), (5, 8))]
    text = one_op("stablehlo.pad %a0, %a1, low = [-1, 2], high = [1, -4], interior = [1, 2]", *kinds)
    agree(tmp_path, text, codes(RNG, (3, 4)), np.array(9, np.int8))


def reduction(op, settings, joiner, x, start, y, element, wide=None):
    scalar, inner = tensor((), element), tensor((), wide or element)
    value = f"dense<{start}> : tensor<{'i8' if 'quant' in element else element}>"
    body = f"^bb0(%l: {inner}, %r: {inner}): %t = stablehlo.{joiner} %l, %r : {inner} stablehlo.return %t : {inner}"
    x, y = tensor(x, element), tensor(y, wide or element)
    lines = [
        f'%c = "stablehlo.constant"() {{value = {value}}} : () -> {scalar}',
        f'%y = "stablehlo.{op}"(%a0, %c) ({{ {body} }}) {{{settings}}} : ({x}, {scalar}) -> {y}',
    ]
    return program([x], lines, y)


@pytest.mark.parametrize(
    ("joiner", "element", "start"),
    [("add", "f32", 0.0), ("multiply", "i32", 1), ("minimum", "i8", -2), ("maximum", quant(0.5, 3), 2)],
)
def test_reduce(tmp_path, joiner, element, start):
    text = reduction("reduce", "dimensions = array<i64: 2, 0>", joiner, (3, 4, 5), start, (4,), element)
    x = RNG.choice([-3, -1, 1, 2], (3, 4, 5)).astype(np.float32 if element == "f32" else DTYPES.get(element, np.int8))
    agree(tmp_path, text, x, forms=FORMS[::2], on_codes=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_quantized_sum_may_widen(tmp_path, form):
    narrow, wide = quant(0.3, 3), quant(0.3, -1, "i32")
    text = reduction("reduce", "dimensions = array<i64: 1>", "add", (2, 99), 3, (2,), narrow, wide)
    x = codes(RNG, (2, 99))
    assert_same(ran(kgen.decompose(saved(tmp_path, text), form), x), (x.sum(1) - 3 * 99 - 1).astype(np.int32))


@pytest.mark.parametrize("seed", range(24))
def test_reduce_window(tmp_path, seed):
    rng = np.random.default_rng(seed)
    kinds = ("add", "f32", 0.0), ("maximum", quant(0.5, 3), -128), ("minimum", "i8", 50), ("add", "i32", 0)
    joiner, element, start = kinds[seed % 4]
    shape, moves = rng.integers(6, 10, 3), rng.random(3) < 0.7
    window, stride = (np.where(moves, rng.integers(1, high, 3), 1) for high in (4 + seed % 3, 3))
    gaps, spacing = (np.where(moves & (seed >= 12), rng.integers(1, 3, 3), 1) for _ in range(2))
    padding = rng.integers(-(seed >= 12), 2, (3, 2)) * moves[:, None]
    out = np.maximum(((shape - 1) * spacing + padding.sum(1) - (window - 1) * gaps) // stride + 1, 0)
    arrays = {
        "window_dimensions": window,
        "window_strides": stride,
        "window_dilations": gaps,
        "base_dilations": spacing,
    }
    settings = "".join(f"{key} = array<i64: {str(values.tolist())[1:-1]}>, " for key, values in arrays.items())
    settings += f"padding = dense<{padding.tolist()}> : tensor<3x2xi64>"
    text = reduction("reduce_window", settings, joiner, shape, start, out, element)
    x = codes(rng, shape).astype(np.float32 if element == "f32" else DTYPES.get(element, np.int8))
    np.testing.assert_allclose(ran(saved(tmp_path, text), x), interpreted(text, x), rtol=1e-6, strict=True)


@pytest.mark.parametrize("op", ["shift_left", "shift_right_logical", "shift_right_arithmetic", "and"])
@pytest.mark.parametrize(("element", "amount"), [("i8", 3), ("ui8", 7), ("i32", 31), ("i16", 63)])
def test_shifts_and_masks(tmp_path, op, element, amount):
    kind = tensor([64], element)
    lines = [f"%c = stablehlo.constant dense<{amount}> : {kind}", f"%y = stablehlo.{op} %a0, %c : {kind}"]
    agree(tmp_path, program([kind], lines, kind), codes(RNG, 64, DTYPES[element]))


def test_bitcasts(tmp_path):
    def cast(x, source, result):
        return ran(saved(tmp_path, one_op("stablehlo.bitcast_convert %a0", source, result)), x)

    x = RNG.normal(size=5).astype(np.float32)
    parts = x.view(np.int8).reshape(5, 4)
    assert_same(cast(x, tensor([5]), tensor([5, 4], quant(0.5, 1))), parts)
    assert_same(cast(parts, tensor([5, 4], quant(0.5, 1)), tensor([5])), x)
    assert_same(cast(parts, tensor([5, 4], "i8"), tensor([5, 4], quant(2, 0, "u8"))), parts.view(np.uint8))
    nibbles = cast(np.int8([-0x71]), tensor([1], "i8"), tensor([1, 2], quant(1, 0, "i4")))
    assert (nibbles.dtype, nibbles.astype(int).tolist()) == (ml_dtypes.int4, [[-1, -8]])


@pytest.mark.parametrize(("storage", "want"), [("i4", [-8, 2, 7]), ("i8<-127:100>", [-127, 2, 100])])
def test_codes_stay_in_their_type_s_range(tmp_path, storage, want):
    text = one_op("stablehlo.uniform_quantize %a0", tensor([3]), tensor([3], quant(1, 1, storage)))
    assert ran(saved(tmp_path, text), np.float32([-np.inf, 0.5, 2**32])).astype(int).tolist() == want


@pytest.mark.parametrize("element", ["bf16", "f8E4M3FN", "i4", "ui4", "i1"])
@pytest.mark.parametrize("count", [1, 3, 200])
def test_constants_of_types_that_numpy_lacks(tmp_path, element, count):
    values = np.resize({"i4": [-8, 7, -1], "ui4": [15, 0, 8], "i1": [1, 0, 0]}.get(element, [-1.5, 0.25, 96.0]), count)
    kind, y = tensor([count], element), tensor([count])
    lines = [
        f"%c = stablehlo.constant dense<{values.tolist()}> : {kind}",
        f"%y = stablehlo.convert %c : ({kind}) -> {y}",
    ]
    assert_same(ran(saved(tmp_path, program([], lines, y))), values.astype(np.float32))
