"""Each pass alone. `passed` holds its result against the evaluator."""

import math

import ml_dtypes
import numpy as np
import pytest
from graph_kit import graph_of, grid, op_names, passed, qdq, weights

from kgen.graph import ops
from kgen.graph.evaluate import evaluate
from kgen.graph.ir import Quantized
from kgen.graph.ops import apply
from kgen.graph.passes.elide import elide
from kgen.graph.passes.fold import fold_constants
from kgen.graph.passes.grow import grow_regions
from kgen.graph.passes.layout import choose_layouts
from kgen.graph.passes.qdq import to_qdq
from kgen.graph.passes.recognize import recognize
from kgen.graph.passes.scale_sums import scale_sums
from kgen.graph.passes.share import share_duplicates
from kgen.graph.passes.simplify import simplify
from kgen.ir import dims

X = ops.placeholder(np.float32, (dims.symbol("batch"), 4, 6, 8))
CODES = ops.placeholder(np.uint8, X.shape)


def after(step, y, x=X, tolerance=0):
    return op_names(passed(step, graph_of(y, x=x), tolerance))


def test_sizes_have_one_form():
    batch, seq = dims.symbol("batch"), dims.symbol("seq")
    assert (batch * seq * 384) // (batch * 12 * seq) == 32
    assert (seq + 1) * (seq - 1) + 1 == seq * seq
    assert dims.size_of((seq + 3) // 2 * batch, {"batch": 5, "seq": 4}) == 15


def test_what_is_assumed_of_sizes_is_recorded():
    with dims.assuming() as assumed:
        assert dims.same(dims.symbol("a"), dims.symbol("b")) and dims.assume(dims.symbol("a") + 1, "!=")
    assert [(item.holds({"a": 2, "b": 2}), item.holds({"a": 2, "b": 1})) for item in assumed] == [(True, False)]


def test_a_graph_prints():
    assert str(graph_of(apply("max", X, 0), x=X)).splitlines() == [
        "input 'x': float32[batch, 4, 6, 8]",
        "%0 = max('x', 0.0): float32[batch, 4, 6, 8]",
        "output 'y0' = %0",
    ]


def test_quantized_types_become_explicit_and_round_once():
    def kind(scale):
        return Quantized(np.float32(scale), np.array(0), -128, 127)

    x = ops.typed(ops.placeholder(np.int8, (2,)), np.int8, kind(1))
    graph = graph_of(ops.reshape(ops.typed(apply("add", x, x), np.int8, kind(2)), (1, 2)), x=x)
    assert op_names(share_duplicates(to_qdq(graph))) == ["dequantize", "add", "quantize", "reshape"]
    assert evaluate(graph, {"x": np.int8([1, -128])})["y0"].tolist() == [[1, -128]]


def test_folding_keeps_weights_as_codes():
    w = qdq(apply("mul", ops.constant(np.ones(8, np.float32)), 3), 0.5, 1)
    assert after(fold_constants, apply("add", X, w)) == ["dequantize", "reshape", "add"]


def test_duplicates_are_shared():
    assert after(share_duplicates, apply("add", qdq(X, 0.5, 1), qdq(X, 0.5, 1))) == ["quantize", "dequantize", "add"]


def test_a_broadcast_waits_until_after_the_arithmetic():
    row = ops.narrow(X, 1, 0, 1)
    assert after(simplify, apply("mul", apply("exp", ops.broadcast(row, X.shape)), 1)) == ["slice", "exp", "broadcast"]


@pytest.mark.parametrize(("fill", "left"), [(0, ["conv"]), (1, ["pad", "conv"])])
def test_only_a_border_of_zeros_joins_a_convolution(fill, left):
    padded = ops.pad(X, ops.constant(fill, np.float32), [(0, 0), (1, 2), (0, 1), (0, 0)])
    assert after(simplify, ops.conv(padded, ops.constant(np.ones((2, 3, 3, 8), np.float32)))) == left


def normalized(x, axis=3):
    return apply("div", x, apply("sqrt", apply("add", ops.reduce("mean", apply("mul", x, x), [axis]), 1e-5)))


def gelu_like(curve, half=0.5):
    return apply("mul", apply("mul", X, half), apply("add", curve, 1))


def test_expanded_functions_are_recognized():
    centred = apply("sub", X, ops.reduce("mean", X, [3]))
    powers = apply("exp", apply("sub", X, ops.reduce("max", X, [2])))
    cubic = apply("add", X, apply("mul", apply("pow", X, 3), 0.044715))
    for y, name in [
        (normalized(X), "norm"),
        (normalized(centred), "norm"),
        (apply("div", powers, ops.reduce("sum", powers, [2])), "softmax"),
        (gelu_like(apply("erf", apply("div", X, math.sqrt(2)))), "gelu"),
        (gelu_like(apply("tanh", apply("mul", cubic, math.sqrt(2 / math.pi)))), "gelu_tanh"),
    ]:
        assert after(recognize, y, tolerance=1e-5) == [name]


def test_look_alikes_are_left():
    assert "gelu" not in after(recognize, gelu_like(apply("erf", apply("div", X, 1.41))))
    assert "gelu" not in after(recognize, gelu_like(apply("erf", apply("div", X, math.sqrt(2))), half=0.501))
    centred = apply("sub", X, ops.reduce("mean", X, [2]))
    assert after(recognize, normalized(centred), tolerance=1e-5) == ["reduce", "sub", "norm"]


def test_an_integer_product_takes_its_scales():
    scale, zero_point = ops.dynamic_grid(X)
    a = ops.center(ops.quantize(X, scale, zero_point), zero_point)
    b = ops.center(ops.constant(np.arange(24).reshape(8, 3), np.int8), ops.constant(0, np.int8))
    scales = apply("mul", scale, ops.constant([1, 2, 3], np.float32))
    names = after(scale_sums, apply("mul", ops.cast(ops.dot(a, b, "abck,kn->abcn"), np.float32), scales), X, 1e-4)
    assert names[-3:] == ["dequantize", "dequantize", "dot"]


def test_the_scale_of_a_slice_follows_the_product():
    q, k = (apply("mul", ops.narrow(X, 3, start, 4), 0.5) for start in (0, 4))
    assert after(scale_sums, ops.dot(q, k, "abmk,abnk->abmn")) == ["slice", "slice", "dot", "mul"]


def test_transposes_cancel_across_the_ops_between_convolutions():
    y = apply("add", ops.transpose(X, (0, 3, 1, 2)), ops.constant(np.arange(8, dtype=np.float32).reshape(8, 1, 1)))
    y = ops.narrow(ops.concat([y, apply("max", y, 0)], 1), 2, 1, 2)
    y = ops.transpose(apply("mul", y, ops.reduce("mean", y, [2, 3])), (0, 2, 3, 1))
    assert "transpose" not in after(choose_layouts, y)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: ops.transpose(x, (0, 3, 2, 1)),
        lambda x: ops.reshape(x, (X.shape[0], 192)),
        lambda x: ops.pool("max", x, (2, 2)),
        lambda x: ops.concat([x, x], 2),
        lambda x: ops.gather(x, ops.constant([[3, -1]]), 1),
        lambda x: ops.pad(x, ops.constant(0, np.float32), [(0, 0), (1, 1), (0, 0), (0, 2)]),
    ],
)
def test_a_region_grows_through_ops_that_keep_values(move):
    assert after(grow_regions, move(ops.dequantize(CODES, *grid(0.3, 5))), CODES)[1:] == ["dequantize"]


def test_a_region_stops_where_codes_would_mislead():
    negative, other = ops.dequantize(CODES, *grid(-1, 5)), ops.dequantize(CODES, *grid(-1, 6))
    assert after(grow_regions, ops.pool("max", negative, (2, 2)), CODES)[-1] == "pool"
    assert after(grow_regions, ops.concat([negative, other], 1), CODES)[-1] == "concat"


@pytest.mark.parametrize(
    ("first", "second", "goes"),
    [
        ((0.3, 5), (0.3, 5), True),
        ((0.3, 5), (0.3, 6), False),
        ((0.75, 0), (0.25, 0), False),
        ((3e38, 0), (3e38, 0), False),
    ],
)
def test_a_requantize_goes_only_if_every_code_comes_back(first, second, goes):
    y = ops.quantize(ops.dequantize(CODES, *grid(*first)), *grid(*second))
    assert (after(elide, y, CODES) == []) == goes


def test_clamps_become_the_range_of_the_codes():
    y = ops.quantize(apply("min", apply("max", X, 0), 1.1), *grid(0.25, -3, np.int8))
    (result,) = passed(elide, graph_of(apply("max", y, -2), x=X)).outputs.values()
    assert (result.inputs[0], result["low"], result["high"]) == (X, -2, 1)


def test_a_relu_stays_where_it_changes_codes():
    assert "max" in after(elide, ops.quantize(apply("max", X, 0), *grid(-0.25, 9)))
    pair = grid(0.25, 0, ml_dtypes.float8_e4m3fn)
    y = ops.quantize(apply("max", ops.dequantize(ops.quantize(X, *pair), *pair), 0), *pair)
    assert after(elide, y) == ["max", "quantize"]


def test_constant_weights_are_left_as_codes_by_every_pass():
    y = ops.dot(X, ops.transpose(weights((3, 8)), (1, 0)), "abck,kn->abcn")
    for step in (fold_constants, simplify, choose_layouts, grow_regions, elide):
        assert "dequantize" in after(step, y)
