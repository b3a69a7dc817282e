"""Quantized dots and convolutions, drawn at random: all three forms against the reference interpreter."""

import numpy as np
import pytest
from stablehlo_kit import FORMS, assert_same, codes, constant, interpreted, one_op, program, quant, ran, saved, tensor

import kgen
from kgen.graph.evaluate import evaluate

DOT = "stablehlo.dot_general %a0, %a1, contracting_dims = [1] x [0]"


def draw_dot(rng):
    """The op, its three shapes, the axis that scales may vary along in rhs and in the result, and the sum's length."""
    batch, summed, rows, columns = ([f"{kind}{i}" for i in range(rng.integers(3))] for kind in "bkmn")
    columns = columns or ["n0"] * int(rng.integers(4) > 0)
    sizes = {name: int(rng.integers(1, 6)) for name in (*batch, *summed, *rows, *columns)}
    left, right = (rng.permutation([*batch, *summed, *own]).tolist() for own in (rows, columns))
    out = [*batch, *(name for name in left if name in rows), *(name for name in right if name in columns)]
    pairs = [f"{[left.index(n) for n in names]} x {[right.index(n) for n in names]}" for names in (batch, summed)]
    op = f"stablehlo.dot_general %a0, %w, batching_dims = {pairs[0]}, contracting_dims = {pairs[1]}"
    channel = rng.choice([*batch, *columns]) if batch or columns else None
    axes = channel and (right.index(channel), out.index(channel))
    return op, [[sizes[n] for n in names] for names in (left, right, out)], axes, np.prod([sizes[n] for n in summed])


def draw_convolution(rng):
    count = int(rng.choice([0, 1, 1, 2, 2, 2, 3, 4]))
    features, batches = [(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)][rng.integers(5)]
    rows, channels, filters = (int(n) for n in rng.integers(1, 4, 3))
    shapes = [{"b": rows * batches, "f": channels * features}, {"i": channels, "o": filters * features * batches}]
    shapes.append({"b": rows, "f": shapes[1]["o"]})
    window = {key: [] for key in ("stride", "pad", "lhs_dilate", "rhs_dilate", "reverse")}
    for axis in map(str, range(count)):
        travel = -1
        while not 0 <= travel < 12 // count:
            size, taps, stride, spacing, gap = (int(rng.integers(1, high)) for high in (7, 4, 4, 3, 3))
            pad = rng.integers(-1, 3, 2).tolist()
            travel = (size - 1) * spacing + sum(pad) - (taps - 1) * gap
        for shape, length in zip(shapes, (size, taps, travel // stride + 1), strict=True):
            shape[axis] = length
        for key, value in zip(window, (stride, pad, spacing, gap, bool(rng.integers(2))), strict=True):
            window[key].append(value)
    orders = [rng.permutation(list(shape)).tolist() for shape in shapes]
    numbers = "[{}]x[{}]->[{}]".format(*map(", ".join, orders))
    settings = ", ".join(f"{key} = {str(values).lower()}" for key, values in window.items() if count)
    groups = f"batch_group_count = {batches} : i64, feature_group_count = {features} : i64"
    op = f"stablehlo.convolution(%a0, %w) dim_numbers = {numbers}, window = {{{settings}}} {{{groups}}}"
    laid = [[shape[name] for name in order] for shape, order in zip(shapes, orders, strict=True)]
    return op, laid, (orders[1].index("o"), orders[2].index("f")), np.prod(laid[1]) // shapes[1]["o"]


def draw(seed, is_binary):
    """With scales that are powers of two, float32 is exact, and ties are common."""
    rng = np.random.default_rng([seed, is_binary])
    op, shapes, axes, length = (draw_dot, draw_convolution)[seed % 2](rng)
    result = rng.choice(["hybrid", "bytes", "bytes", "sums", "sums, then bytes"])
    axes = axes if rng.integers(2) else None
    storage, dtype = ("ui8", np.uint8) if rng.integers(4) == 0 else ("i8", np.int8)

    def scales(shape=()):
        return 2.0 ** -(rng.integers(2, 6, shape) if is_binary else rng.uniform(2, 6, shape))

    channels = (shapes[1][axes[0]],) if axes else ()
    x_scale, w_scale = scales(), scales(channels)
    w_zero = codes(rng, channels, dtype) * ("convolution" in op)
    x, w = codes(rng, shapes[0], dtype), codes(rng, shapes[1], dtype)
    x_type = quant(x_scale, codes(rng, (), dtype), storage)
    w_type = tensor(shapes[1], quant(w_scale, w_zero, storage, axes and axes[0]))
    y_scale = x_scale * w_scale * 2.0 ** round(np.log2(50 * np.sqrt(length))) * (1 if is_binary else 1.1)
    is_per_axis = axes and result == "bytes" and rng.integers(2)
    y_type = quant(
        y_scale if is_per_axis else y_scale.max(), rng.integers(-20, 20), "i8", axes[1] if is_per_axis else None
    )
    sums = quant(x_scale * w_scale, 0, "i32", axes and axes[1])
    if result == "hybrid":
        x, x_type = (x * x_scale).astype(np.float32), "f32"
    first = tensor(shapes[2], {"hybrid": "f32", "bytes": y_type}.get(result, sums))
    x_type, last = tensor(shapes[0], x_type), tensor(shapes[2], y_type) if result.endswith("bytes") else first
    lines = [f"%y = {op} : ({x_type}, {w_type}) -> {first}"]
    if last != first:
        lines = [lines[0].replace("%y", "%s"), f"%y = stablehlo.uniform_quantize %s : ({first}) -> {last}"]
    if rng.integers(3):
        return program([x_type], [constant("w", w, w_type, storage), *lines], last), [x]
    return program([x_type, w_type], [line.replace("%w", "%a1") for line in lines], last), [x, w]


def check(tmp_path, seed, is_binary, target):
    text, arrays = draw(seed, is_binary)
    path, want = saved(tmp_path, text), interpreted(text, *arrays)
    feed = {f"arg{index}": array for index, array in enumerate(arrays)}
    compiled, evaluated = [], []
    for form in FORMS:
        model = kgen.decompose(path, form)
        compiled.append(ran(model, *arrays, target=target))
        evaluated.append(evaluate(model.graph({name: x.shape for name, x in feed.items()}), feed)["result0"])
    for got in compiled:
        assert_same(got, compiled[0], text)
    for got in (compiled[0], *evaluated):
        if is_binary:
            assert_same(got, want, text)
        elif want.dtype == np.float32:
            np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max(), err_msg=text, strict=True)
        else:  # the interpreter sums in float32, which can move a value across a tie
            assert np.abs(got.astype(int) - want).max() <= 1 and np.sum(got != want) <= 1 + want.size // 100, text


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("seed", range(40))
def test_the_forms_agree_with_the_interpreter(tmp_path, seed, is_binary):
    check(tmp_path, seed, is_binary, "reference")


@pytest.mark.parametrize("seed", [40, 41])
def test_the_forms_agree_in_c(tmp_path, seed):
    check(tmp_path, seed, True, "c")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("x", "w", "result", "want"),
    [
        (100, 2, quant(1), 127),  # saturates
        (3, 1, quant(4), 1),  # rounds
        (1, 1, quant(2, 1), 2),  # adds the zero point before it rounds
        (100, 100, quant(1.0009, 0, "i32"), 9991),  # a scale near 1 counts
        (100, 100, quant(1e-9, 0, "i32"), 2**31 - 1),
    ],
)
def test_results_follow_the_specification(tmp_path, form, x, w, result, want):
    path = saved(tmp_path, one_op(DOT, *[tensor((1, 1), quant(1))] * 2, tensor((1, 1), result)))
    assert ran(kgen.decompose(path, form), np.int8([[x]]), np.int8([[w]])).item() == want


@pytest.mark.parametrize("form", FORMS)
def test_an_accumulator_is_exact_beyond_float32(tmp_path, form):
    kinds = tensor((1, 1041), quant(0.3)), tensor((1041, 1), quant(0.7)), tensor((1, 1), quant(0.3 * 0.7, 0, "i32"))
    x = np.full((1, 1041), 127, np.int8)
    assert ran(kgen.decompose(saved(tmp_path, one_op(DOT, *kinds)), form), x, x.T).item() == 16790289


def test_the_decompositions_leave_what_they_say(tmp_path):
    kinds = tensor((2, 3), quant(0.5, 3)), tensor((3, 4), quant(0.25)), tensor((2, 4), quant(2, -1))
    path = saved(tmp_path, one_op(DOT, *kinds))
    qdq, integer = (kgen.decompose(path, form).graph({"arg0": (2, 3), "arg1": (3, 4)}) for form in FORMS[1:])
    assert [(node.op, node.dtype.name) for node in qdq.nodes if node.inputs] == [
        *[("dequantize", "float32")] * 2,
        ("dot", "float32"),
        ("quantize", "int8"),
    ]
    assert not any(node.quantized or "quantize" in node.op for node in integer.nodes)
    assert [node.dtype.name for node in integer.nodes if node.op in ("dot", "reduce")] == ["int32", "int32"]


@pytest.mark.parametrize("form", FORMS)
def test_a_window_that_does_not_fit_gives_nothing(tmp_path, form):
    op = "stablehlo.convolution(%a0, %a1) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[-9, 0]]}"
    op += " {batch_group_count = 1 : i64, feature_group_count = 1 : i64}"
    shapes = (1, 3, 2), (5, 2, 2), (1, 0, 2)
    path = saved(tmp_path, one_op(op, *(tensor(shape, quant(1, 1)) for shape in shapes)))
    x, w, y = (np.ones(shape, np.int8) for shape in shapes)
    assert_same(ran(kgen.decompose(path, form), x, w), y)
