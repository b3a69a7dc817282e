"""Graphs with state, scatters and row functions. Each check runs one on a target, against the evaluator."""

import numpy as np
from graph.graph_kit import GraphSource, assert_close, graph_of, lowered

from kgen import load_format
from kgen.formats.definition import dequantize, random_blocks
from kgen.graph import ops
from kgen.graph.evaluate import evaluate
from kgen.graph.ir import Graph
from kgen.graph.model import Model
from kgen.ir.dims import assuming, symbol
from kgen.spec.dtypes import DTYPES
from kgen.spec.format import read_format

T, S = symbol("T"), symbol("S")
HEADS, SIZE, PAIRS = 3, 64, 20


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def run_with_state(graph, feed, target):
    """The outputs with the state as it is left, what the evaluator says of them, and the steps."""
    want, model = evaluate(graph, feed), Model(GraphSource(graph), target)
    own = {name: array.copy() for name, array in feed.items()}
    got = model.run(own)
    plan = model.plan({name: array.shape for name, array in feed.items()})
    return got | {name: own[name] for name in plan.graph.plan.state}, want, plan.program.steps


def cache_graph(encoding):
    """The keys of a layer, which are a slice of a wider GEMM's result."""
    x, slots = ops.placeholder("f4", (T, (HEADS + 1) * SIZE)), ops.placeholder("i4", (T,))
    cos, sin = (ops.placeholder("f4", (T, PAIRS)) for _ in range(2))
    with assuming() as assumptions:
        heads = ops.reshape(ops.narrow(x, 1, SIZE, HEADS * SIZE), (T, HEADS, SIZE))
        normed = ops.apply("mul", ops.norm("rms", heads, [2], 1e-6), ops.constant(normal(SIZE)))
        cache = ops.state("cache", encoding, (S, HEADS, SIZE))
        written = ops.scatter(cache, slots, ops.hadamard(ops.rope(normed, cos, sin), 32))
    inputs = {"x": x, "slots": slots, "cos": cos, "sin": sin, **ops.arrays_of(cache)}
    return Graph(inputs, ops.arrays_of(cache, written), frozenset(assumptions))


def cache_feed(graph, slots):
    count, angles = len(slots), normal(len(slots), PAIRS)
    feed = {"x": normal(count, (HEADS + 1) * SIZE), "slots": np.array(slots, np.int32)}
    feed |= {name: np.full((7, *node.shape[1:]), 3, node.dtype) for name, node in graph.outputs.items()}
    return feed | {"cos": np.cos(angles), "sin": np.sin(angles)}


def check_a_cache_write_is_one_step(target, encoding):
    fmt = None if encoding == "f2" else read_format(encoding)
    graph = cache_graph(fmt or encoding)
    for slots in ([4], [5, -1, 0, 5, 2], []):
        got, want, steps = run_with_state(graph, cache_feed(graph, slots), target)
        for name, array in got.items():
            assert (array[[1, 3]] == 3).all(), name
        if fmt:
            got, want = (
                {
                    "cache": dequantize(
                        fmt, {p.key: a[name].reshape(7 * HEADS, -1) for p, name in zip(fmt.parts, want, strict=True)}
                    )
                }
                for a in (got, want)
            )
        assert_close(got, want, 2e-3)
    assert len(steps) == (1 if not fmt or len(fmt.parts) == 1 else 1 + len(fmt.parts))


def check_the_old_state_outlasts_a_scatter(target):
    rows, ids = ops.placeholder("f4", (2, 5)), ops.placeholder("i8", (2,))
    a, b = ops.state("a", "f4", (4, 5)), ops.state("b", "f4", (4, 5))
    written = ops.scatter(ops.scatter(a, ids, rows), ids, ops.narrow(a, 0, 1, 2), "add")
    outputs = {
        "change": ops.apply("sub", written, a),
        "a": written,
        "b": ops.transpose(ops.reshape(a, (5, 4)), (1, 0)),
        "old": b,
    }
    graph = Graph({"rows": rows, "ids": ids, "a": a, "b": b}, outputs)
    feed = {"rows": normal(2, 5), "ids": np.array([2, 1]), "a": normal(4, 5), "b": normal(4, 5, seed=1)}
    assert_close(*run_with_state(graph, feed, target)[:2], 0)


def check_scatters_leave_their_table_alone(target, dtype, reduction, row):
    table, updates = ops.placeholder(dtype, (6, *row)), ops.placeholder(dtype, (T, 2, *row))
    ids = ops.placeholder("i8", (T, 2))
    with assuming():
        graph = graph_of(ops.scatter(table, ids, updates, reduction), table=table, updates=updates, ids=ids)
    rng = np.random.default_rng(0)
    scale = 2**40 if dtype == "i8" else 1.5
    feed = {"table": (normal(6, *row) * scale).astype(dtype), "updates": (normal(40, 2, *row) * scale).astype(dtype)}
    feed["ids"], before = rng.integers(-6, 6, (40, 2)), feed["table"].copy()
    assert len(lowered(graph, feed, 0, [target])) == 2
    np.testing.assert_array_equal(feed["table"], before)


def check_routing_takes_two_steps(target):
    logits = ops.placeholder("f4", (T, 60))
    for renormalize in (True, False):
        graph = graph_of(*ops.route(logits, 6, renormalize), logits=logits)
        assert len(lowered(graph, targets=[target])) == 2


def check_top_k_of_integers_at_any_k(target):
    x, k = ops.placeholder("i8", (2, 40)), ops.placeholder("u1", (S,))
    with assuming() as assumptions:
        values, places = ops.top_k(x, S, largest=False)
    graph = Graph({"x": x, "k": k}, {"values": values, "places": ops.cast(places, "i8")}, frozenset(assumptions))
    ties = np.random.default_rng(0).integers(0, 9, (2, 40)) + 2**60
    for count in (0, 1, 11, 40):
        lowered(graph, {"x": ties, "k": np.zeros(count, np.uint8)}, 0, [target])


def check_an_embedding_decodes_its_rows(target, name, columns):
    values = normal(50, columns)
    stored = values.astype(name) if name == "f2" else load_format(name).quantize(values)
    table, ids = (
        ops.weights(name if name == "f2" else read_format(name), values.shape, lambda: stored),
        ops.placeholder("i4", (T,)),
    )
    with assuming():
        graph = graph_of(ops.gather(table, ids), ids=ids)
    steps = lowered(graph, {"ids": np.array([7, -1, 7], np.int32)}, 0, [target])
    return stored, steps


def tied_graph(name, compute=None, has_norm=False):
    fmt, shape = None if name in DTYPES else read_format(name), (37, 72)
    if fmt:
        shape = 37, 3 * fmt.weights
        stored = random_blocks(fmt, *shape, np.random.default_rng(0))
    else:
        stored = normal(*shape).astype(DTYPES[name].numpy)
    table, ids = ops.weights(fmt or stored.dtype, shape, lambda: stored), ops.placeholder("i8", (T,))
    with assuming():
        x = ops.placeholder("f4", (1, shape[1]))
        head = ops.linear(ops.norm("rms", x, [1], 1e-6) if has_norm else x, table, compute)
        return graph_of(ops.gather(table, ids), head, ids=ids, x=x)


def check_a_tied_embedding_is_held_once(target, *settings):
    graph = tied_graph(*settings)
    model, x = Model(GraphSource(graph), target), normal(*graph.inputs["x"].shape)
    for ids in ([36], [], [7, -1, 7, 16, 0]):
        feed = {"ids": np.array(ids, np.int64), "x": x}
        (got, _), (want, _) = model.run(feed).values(), evaluate(graph, feed).values()
        np.testing.assert_array_equal(got, want)
    loaded = model.plan({"ids": (1,), "x": x.shape}).graph
    pairs = zip(loaded.program.steps, loaded.layers, strict=True)
    assert [layer.bytes for step, layer in pairs if step.layer.shares_rows] == [0]
