"""Linear layers, gated ones and experts in a graph: what is joined, and that the result is the evaluator's."""

import numpy as np
import pytest

from kgen.errors import ModelError, TensorError
from kgen.formats.definition import random_blocks
from kgen.graph import ops
from kgen.graph.evaluate import evaluate
from kgen.graph.ir import Graph
from kgen.graph.loading import LoadedGraph
from kgen.graph.program import lower
from kgen.ir.blocks import with_leading_axes
from kgen.ir.dims import symbol
from kgen.ir.shapes import ShapePattern
from kgen.runtime.backend import open_backend
from kgen.spec.dtypes import BF16
from kgen.spec.format import read_format

T, K, E, S = symbol("T"), 64, 5, 2
RNG = np.random.default_rng(0)
X, IDS, SHARES = (
    ops.placeholder(np.float32, (T, K)),
    ops.placeholder(np.int32, (T, S)),
    ops.placeholder(np.float32, (T, S, 1)),
)


def weights(name, *shape):
    if name == "bf16":
        values = RNG.standard_normal(shape).astype(BF16.numpy)
        return ops.weights(values.dtype, shape, lambda: values)
    fmt = read_format(name)
    blocks = with_leading_axes(random_blocks(fmt, int(np.prod(shape[:-1])), shape[-1], RNG), shape[:-1])
    return ops.weights(fmt, shape, lambda: blocks)


def vector(size):
    return ops.constant(RNG.standard_normal(size), np.float32)


def normed(x):
    return ops.apply("mul", ops.norm("rms", x, [x.rank - 1], 1e-6), vector(x.shape[-1]))


def gated(gate, up):
    return ops.apply("mul", ops.apply("mul", gate, ops.apply("sigmoid", gate)), up)


def loaded(outputs, target="c", **inputs):
    graph = Graph(inputs, {f"y{number}": node for number, node in enumerate(outputs)})
    pattern = ShapePattern({name: node.shape for name, node in inputs.items()})
    return graph, LoadedGraph(graph, pattern, open_backend(target))


def run(model, feed):
    run = model.executable.at([len(feed["x"])])
    return model.outputs(run, run.output_shapes, feed)


def feed_for(graph, tokens):
    feed = {"x": RNG.standard_normal((tokens, K), np.float32), "ids": RNG.integers(0, E, (tokens, S), np.int32)}
    feed["shares"] = RNG.random((tokens, S, 1), np.float32)
    return {name: feed[name] for name in graph.inputs}


def steps_of(outputs, target="c", **inputs):
    """Once the model has agreed with the evaluator."""
    graph, model = loaded(outputs, target, **inputs)
    for tokens in (1, 0, 7):
        feed = feed_for(graph, tokens)
        for got, expected in zip(run(model, feed).values(), evaluate(graph, feed).values(), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max(initial=0))
    return [
        (step.op.kind, len(step.op.weights), len(step.op.outputs), bool(step.op.prologue))
        for step in model.program.steps
    ]


@pytest.mark.parametrize("target", ["c", "reference"])
def test_a_norm_with_q_k_and_v_is_one_layer(target):
    x = normed(X)
    q, k, v = (ops.linear(x, weights(name, n, K)) for name, n in (("q8_0", 40), ("q8_0", 9), ("bf16", 9)))
    assert steps_of([q, ops.apply("add", k, vector(9)), v], target, x=X) == [("contraction", 3, 3, True)]


def test_a_gated_mlp_with_its_norm_and_residual_is_two_layers():
    x = normed(X)
    inner = gated(ops.linear(x, weights("q8_0", 32, K)), ops.linear(x, weights("q8_0", 32, K)))
    y = ops.apply("add", X, ops.linear(inner, weights("bf16", K, 32)))
    assert steps_of([y], x=X) == [("contraction", 2, 1, True), ("contraction", 1, 1, False)]


def test_a_rotation_is_a_prologue_too():
    y = ops.linear(ops.hadamard(X, 32), weights("q8_0", 8, K))
    assert steps_of([y], "reference", x=X) == [("contraction", 1, 1, True)]


def mixture():
    inner = gated(*(ops.experts(X, weights("q8_0", E, 32, K), IDS) for _ in range(2)))
    terms = ops.apply("mul", ops.experts(inner, weights("q8_0", E, K, 32), IDS), SHARES)
    return [ops.apply("add", X, ops.reshape(ops.reduce("sum", terms, [1]), X.shape))]


def test_a_mixture_of_experts_is_three_layers_and_names_a_bad_id():
    kinds = steps_of(mixture(), x=X, ids=IDS, shares=SHARES)
    assert kinds == [("contraction", 2, 1, False), ("contraction", 1, 1, False), ("reduce", 0, 1, False)]
    graph, model = loaded(mixture(), x=X, ids=IDS, shares=SHARES)
    for stray in (E, -1):
        with pytest.raises(TensorError, match=f"the index {stray} is outside a table of {E}"):
            run(model, feed_for(graph, 1) | {"ids": np.array([[0, stray]], np.int32)})
    with pytest.raises(ModelError, match="no kernel for experts"):
        lower(graph)


def test_what_another_layer_reads_or_must_wait_for_stays_apart():
    x = normed(X)
    first = ops.linear(x, weights("q8_0", K, K))
    late = ops.apply("add", ops.softmax(first, 1), ops.linear(x, weights("q8_0", K, K)))
    kinds = steps_of([first, late, x], x=X)
    assert [kind[1:] for kind in kinds if kind[0] == "contraction"] == [(1, 1, False)] * 2


def test_weights_are_not_read_before_they_are_packed():
    def fail():
        raise AssertionError

    w = ops.weights(read_format("q8_0"), (8, K), fail)
    [step] = lower(Graph({"x": X}, {"y": ops.linear(normed(X), w, "i8")}), fuses=open_backend("c").fuses).steps
    assert step.op.x.compute_block == 32 and step.op.prologue
