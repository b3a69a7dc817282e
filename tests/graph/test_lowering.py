"""What layers a graph becomes. `lowered` runs them against the evaluator."""

import ml_dtypes
import numpy as np
import pytest
from graph_kit import graph_of, grid, lowered, qdq, weights

from kgen.errors import ModelError
from kgen.graph import ops
from kgen.graph.execution import execution_plan
from kgen.graph.ops import apply
from kgen.graph.program import lower
from kgen.ir import dims
from kgen.ir.shapes import ShapePattern
from kgen.ops.library import load_op
from kgen.ops.writer import op_text

BATCH = dims.symbol("batch")
ROWS = ops.placeholder(np.float32, (BATCH, 5, 64))
IMAGES = ops.placeholder(np.float32, (BATCH, 6, 6, 4))
LINEAR = "amk,kn->amn"


def kinds(steps):
    return [(step.op.name, step.layer.precision) for step in steps]


def conv(x, seed, bias_scale=2**-10):
    bias = ops.dequantize(ops.constant([100, -7, 2**31 - 1, 0], np.int32), *grid(bias_scale, 0, np.int32))
    return apply("add", ops.conv(x, weights((4, 3, 3, 4), seed=seed), padding=[(1, 1)] * 2), bias)


def residual_block():
    x = qdq(IMAGES, 2**-4, 128)
    y = conv(qdq(apply("max", conv(x, 1), 0), 2**-4, 3), 2)
    return graph_of(ops.quantize(apply("max", apply("add", qdq(y, 0.25, 99), x), 0), *grid(0.125, 0)), x=IMAGES)


def test_a_residual_block_is_two_integer_convolutions_of_codes():
    steps = lowered(residual_block())
    assert kinds(steps) == [("map", "codes"), ("convolution", "int8"), ("convolution", "int8")]
    assert [str(step.op.output.dtype) for step in steps] == ["u8"] * 3


@pytest.mark.parametrize(("scale", "is_summed"), [(2**-10, True), (2**-10 * 1.001, False)])
def test_a_bias_joins_the_sum_only_on_its_grid(scale, is_summed):
    steps = lowered(graph_of(conv(qdq(IMAGES, 2**-4, 128), 1, scale), x=IMAGES))
    assert (steps[-1].op.extras[0].name == "bias") == is_summed


@pytest.mark.parametrize("rounds", [0, 5])
def test_a_costly_function_of_codes_is_one_map_but_stays_fused_on_a_gpu(rounds):
    x = qdq(conv(qdq(IMAGES, 2**-4, 128), 1), 0.25, 99)
    y = apply("sigmoid", x)
    for index in range(rounds):
        y = apply("add", qdq(y, 2.0 ** (index - 7), index), 0.25)
    graph = graph_of(ops.quantize(apply("mul", x, y), *grid(0.25, 20)), x=IMAGES)
    steps = lowered(graph)
    assert kinds(steps)[1:] == [("convolution", "int8"), ("map", "codes")]
    assert str(steps[1].op.fusion) == "acc + bias"
    assert len(lower(graph, on_host=False).steps[1].layer.nodes) > len(steps[1].layer.nodes) or rounds


def test_layers_that_differ_in_a_number_share_their_kernel():
    y = ROWS
    for index in range(60):
        y = ops.softmax(apply("mul", apply("add", y, index), 1 + index / 8), 2)
    steps = lowered(graph_of(y, x=ROWS))
    assert len(steps) > 60 and len({step.op for step in steps}) <= 5


@pytest.mark.parametrize("divisor", [-2, 3, 0.5])
def test_a_float_remainder_is_exact(divisor):
    x, feed = ops.placeholder(np.float32, (6,)), {"x": np.float32([3e38, -7.25, 1e-40, np.inf, 8388609, 2])}
    assert len(lowered(graph_of(apply("rem", x, divisor), x=x), feed, 0)) == 1


def test_attention_reads_and_writes_its_heads_in_place():
    def dynamic(x):
        pair = ops.dynamic_grid(x)
        return ops.dequantize(ops.quantize(x, *pair), *pair)

    def heads(seed):
        return ops.transpose(
            ops.reshape(ops.dot(dynamic(ROWS), weights((64, 64), 2**-9, seed), LINEAR), (BATCH, 5, 4, 16)), (0, 2, 1, 3)
        )

    scores = apply("div", ops.dot(heads(1), heads(2), "abmk,abnk->abmn"), 4)
    mixed = ops.transpose(ops.dot(ops.softmax(scores, 3), heads(3), "abmk,abkn->abmn"), (0, 2, 1, 3))
    y = ops.dot(dynamic(ops.reshape(mixed, ROWS.shape)), weights((64, 64), 2**-9), LINEAR)
    steps = lowered(graph_of(apply("mul", ops.norm("layer", apply("add", y, ROWS), [2], 1e-5), 2), x=ROWS), None, 1e-2)
    assert sorted(step.op.name for step in steps) == ["attention"] + ["matmul"] * 4 + ["reduce"] * 3


def test_the_parts_of_a_concat_are_written_where_they_belong():
    x = qdq(IMAGES, 2**-4, 128)
    y = ops.quantize(ops.concat([conv(x, 1), ops.pool("max", x, (1, 1))], 3), *grid(0.25, 7))
    assert "copy" not in [step.op.name for step in lowered(graph_of(y, x=IMAGES))]


def test_fp8_layers_chain_on_codes():
    fp8 = ml_dtypes.float8_e4m3fn
    w = ops.dequantize(ops.constant(np.random.default_rng(0).integers(-4, 5, (64, 64)), fp8), *grid(0.125, 0, fp8))
    y = qdq(apply("max", qdq(ops.dot(qdq(ROWS, 1, 0, fp8), w, LINEAR), 0.5, 0, fp8), 0), 0.5, 0, fp8)
    assert kinds(lowered(graph_of(ops.dot(y, w, LINEAR), x=ROWS)))[1:] == [("matmul", "fp8")] * 2


@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 32), (8, 64)])
def test_weights_in_blocks_stay_packed(bits, block):
    rng = np.random.default_rng(bits)
    codes = ops.constant(rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (64 // block, block, 3)), np.int8)
    w = ops.dequantize(codes, *grid(rng.random((64 // block, 1, 3)), rng.integers(-2, 2, (64 // block, 1, 3)), np.int8))
    (step,) = lowered(graph_of(ops.dot(ROWS, ops.reshape(w, (64, 3)), LINEAR), x=ROWS), None, 1e-3)
    assert (step.layer.precision, step.op.format.weights) == (f"int{bits} weights", block)


def test_whatever_stays_in_float_says_why():
    by_row = ops.dequantize(ops.constant(np.ones((64, 3)), np.int8), *grid(np.arange(1, 65).reshape(64, 1), 0, np.int8))
    for y, reason in [
        (ops.dot(qdq(ROWS, 0.5, 9), by_row, LINEAR), "vary along an axis that is summed over"),
        (ops.dot(qdq(ROWS, 0.5, 9), ops.constant(np.ones((64, 3), np.float32)), LINEAR), "weights are not quantized"),
        (ops.softmax(qdq(ROWS, 0.5, 9), 2), "its result is not quantized"),
    ]:
        layer = lowered(graph_of(y, x=ROWS))[-1].layer
        assert layer.precision == "float" and reason in layer.reason


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_integers_wrap_within_a_fusion_as_they_would_in_memory(dtype):
    x = ops.placeholder(dtype, (200,))
    y = apply("div", apply("max", apply("add", apply("mul", x, x), 101), 3), 7)
    assert kinds(lowered(graph_of(y, x=x))) == [("map", "integer")]


def test_a_cast_to_half_rounds():
    y = apply("sub", ops.cast(ops.cast(ROWS, np.float16), np.float32), ROWS)
    assert len(lowered(graph_of(y, x=ROWS), tolerance=0)) == 2


@pytest.mark.parametrize("function", ["sin", "cos"])
def test_sines_hold_over_many_turns(function):
    x = ops.placeholder(np.float32, (20001,))
    lowered(graph_of(apply(function, x), x=x), {"x": np.linspace(-1e4, 1e4, 20001, dtype=np.float32)}, 2e-7)


def test_a_chain_that_doubles_as_a_tree_is_cut_into_several_maps():
    y = ROWS
    for _ in range(40):
        y = apply("mul", apply("add", y, y), 0.5)
    assert 1 < len(lowered(graph_of(y, x=ROWS), tolerance=0)) <= 10


def test_every_layer_is_an_op_that_a_spec_can_say(tmp_path):
    for index, step in enumerate(lower(residual_block()).steps):
        (path := tmp_path / f"{index}.yaml").write_text(op_text(step.op))
        assert load_op(path) == step.op


def test_types_without_kernels_are_all_named():
    x = ops.placeholder(np.float64, (2,))
    a, b = apply("exp", x), ops.reduce("sum", x, [0])
    a.name, b.name = "first", "second"
    with pytest.raises(ModelError, match=r"(?s)(?=.*'first')(?=.*'second').*float64"):
        lower(graph_of(a, b, x=x))


def test_a_deep_graph_lowers_into_a_small_arena():
    y = ROWS
    for _ in range(1000):
        y = ops.softmax(qdq(apply("add", y, 1), 0.5, 3), 2)
    table = execution_plan(lower(graph_of(y, x=ROWS)), ShapePattern({"x": ROWS.shape})).at([1])
    assert len(table.calls) == 1001 and table.arena_bytes == table.live_bytes == 2 * 5 * 64


@pytest.mark.parametrize(("depth", "group"), [(1000, 1000), (70, 32), (7, 7)])
def test_weights_stay_codes_when_their_rows_are_not_whole_blocks(depth, group):
    rng, x = np.random.default_rng(0), ops.placeholder("f4", (3, depth))
    scale = rng.uniform(0.01, 0.02, (9, -(-depth // group))).astype("f4").repeat(group, 1)[:, :depth]
    w = ops.dequantize(ops.constant(rng.integers(-8, 8, (9, depth), np.int8)), *grid(scale, 0, np.int8))
    [step] = lowered(graph_of(ops.dot(x, w, "mk,nk->mn"), x=x), targets=("reference", "c")[: 1 + (depth == 70)])
    assert step.layer.precision == "int4 weights"
