"""Models on the C target, against the evaluator."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graph_kit import GraphSource, assert_close, feed_for, graph_of, grid, qdq, weights

import kgen
from kgen.graph import execution, ops
from kgen.graph.evaluate import evaluate
from kgen.graph.model import Model
from kgen.graph.ops import apply
from kgen.ir import dims, plan
from kgen.runtime.c import native

BATCH, LENGTH = dims.symbol("batch"), dims.symbol("length")


def encoder():
    """With a table, packed weights, a product of two inputs, a reduction, and a constant that follows the sizes."""
    ids, rng = ops.placeholder(np.int64, (BATCH, LENGTH)), np.random.default_rng(0)
    positions = ops.reshape(ops.cast(ops.iota(LENGTH), np.float32), (LENGTH, 1))
    x = apply(
        "add", ops.gather(ops.constant(rng.normal(size=(30, 64)), np.float32), ids), apply("mul", positions, 0.01)
    )
    x = ops.dot(x, weights((64, 48), 2**-9), "bmk,kn->bmn")
    return graph_of(ops.softmax(ops.dot(x, x, "bmk,bnk->bmn"), 2), x, ids=ids)


def ids(*shape):
    return {"ids": np.random.default_rng(shape).integers(-30, 30, shape)}


@pytest.fixture(scope="module")
def model():
    return Model(GraphSource(encoder()), "c")


def without_python_planning(monkeypatch):
    for owner, name in [(native, "binary"), (plan, "bind"), (plan.ExecutionPlan, "at"), (execution, "values_of")]:
        monkeypatch.delattr(owner, name)


def test_new_sizes_compile_nothing_and_are_not_planned_in_python(model, monkeypatch):
    without_python_planning(monkeypatch)
    for shape in [*((1, length) for length in range(14)), (3, 1), (0, 4), (5, 61), (1, 300), (1, 2)]:
        assert_close(model.run(ids(*shape)), evaluate(encoder(), ids(*shape)), 1e-4)


def test_memory_does_not_grow_with_the_number_of_sizes(model):
    feeds = [ids(1, length) for length in range(300, 0, -1)]
    model.run(feeds[0])
    tracemalloc.start()
    for feed in feeds:
        model.run(feed)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 200_000  # the last plan alone


def test_tensors_that_follow_the_sizes_are_computed_by_kernels(monkeypatch):
    x, rows = ops.placeholder(np.float32, (BATCH, LENGTH, LENGTH)), ops.iota(LENGTH)
    is_later = apply("less", ops.reshape(rows, (LENGTH, 1)), ops.reshape(rows, (1, LENGTH)))
    table = ops.constant(np.random.default_rng(0).normal(size=(40, 40)), np.float32)
    corner = ops.strided(table, (0, 0), (1, 1), (LENGTH, LENGTH))
    bias = apply(
        "div", apply("where", is_later, np.float32(-5), corner), ops.cast(ops.sizes(LENGTH + BATCH), np.float32)
    )
    graph = graph_of(apply("add", x, ops.reshape(bias, (1, LENGTH, LENGTH))), ops.sizes([BATCH, 2 * LENGTH]), x=x)
    model = Model(GraphSource(graph), "c")
    without_python_planning(monkeypatch)
    for batch, length in [(1, 1), (2, 40), (0, 3), (3, 0), (1, 17)]:
        feed = {"x": np.ones((batch, length, length), np.float32)}
        assert_close(model.run(feed), evaluate(graph, feed), 0)


def test_threads_share_a_model_and_its_memory(model):
    feeds = [ids(1 + index % 3, 20 + 30 * (index % 5)) for index in range(60)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(model.run, feeds))
    np.testing.assert_equal(results, [model.run(feed) for feed in feeds])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_of_fork_runs_a_model(model):
    want = model.run(feed := ids(2, 200))
    if not (child := os.fork()):
        os._exit(not np.array_equal(model.run(feed)["y0"], want["y0"]))
    assert os.waitpid(child, 0)[1] == 0


def test_a_repeated_shape_is_still_checked(model):
    given = ids(4, 4)["ids"]
    want = model.run({"ids": given})
    for same in (given, np.asfortranarray(given), np.repeat(given, 2, 1)[:, ::2], given):
        np.testing.assert_equal(model.run({"ids": same}), want)
    with pytest.raises(kgen.KgenError, match="holds 30"):
        model.run({"ids": np.full((4, 4), 30)})
    with pytest.raises(kgen.KgenError, match="is int32"):
        model.run({"ids": given.astype(np.int32)})


def test_a_timed_run_gives_the_outputs_and_a_time_for_each_call(model):
    planned = model.plan({"ids": (2, 9)})
    outputs = {name: np.empty(shape, dtype) for name, (dtype, shape) in planned.sized.outputs.items()}
    seconds = planned.run.timed(ids(2, 9), outputs, np.empty(planned.run.workspace_bytes, np.uint8))
    np.testing.assert_equal(outputs, model.run(ids(2, 9)))
    assert seconds.shape == (len(planned.sized.calls),) and (seconds > 0).all()


@pytest.mark.parametrize("target", ["c", "c:portable"])
def test_a_net_of_codes_is_exact_at_any_size(target, monkeypatch):
    def conv(x, seed, groups=1):
        w = weights((8, 3, 3, 8 // groups), seed=seed)
        return qdq(ops.conv(x, w, padding=[(1, 1)] * 2, groups=groups), 0.5, 120)

    images = ops.placeholder(np.float32, (BATCH, LENGTH, LENGTH, 8))
    x = conv(qdq(images, 2**-4, 128), 1)
    x = qdq(apply("mul", x, qdq(apply("max", apply("min", x, 3), -1), 0.25, 9)), 0.5, 7)
    x = qdq(apply("add", conv(x, 2, 8), x), 2, 99)
    graph = graph_of(ops.quantize(ops.pool("max", x, (2, 2), padding=[(0, 1)] * 2), *grid(2, 99)), x=images)
    model = Model(GraphSource(graph), target)
    monkeypatch.delattr(native, "binary")
    for size in (1, 3, 12):
        feed = feed_for(graph, size=size)
        assert_close(model.run(feed), evaluate(graph, feed), 0)
