import numpy as np
import pytest
from graph import state_graphs
from graph.graph_kit import GraphSource, graph_of
from graph.state_graphs import T, cache_feed, cache_graph

from kgen.errors import ModelError, TensorError
from kgen.graph import ops
from kgen.graph.model import Model
from kgen.spec.format import read_format

targets = pytest.mark.parametrize("target", ["reference", "c"])


@targets
@pytest.mark.parametrize("encoding", ["f2", "q8_0", pytest.param("gptq(group=32)", marks=pytest.mark.slow)])
def test_a_cache_write_is_one_step(target, encoding):
    state_graphs.check_a_cache_write_is_one_step(target, encoding)


@targets
def test_the_old_state_outlasts_a_scatter(target):
    state_graphs.check_the_old_state_outlasts_a_scatter(target)


@targets
@pytest.mark.parametrize(
    ("dtype", "reduction", "row"), [("f4", None, ()), ("f4", "add", (19,)), ("f2", "max", (3,)), ("i8", "mul", (2, 5))]
)
def test_scatters_leave_their_table_alone(target, dtype, reduction, row):
    state_graphs.check_scatters_leave_their_table_alone(target, dtype, reduction, row)


@targets
def test_routing_takes_two_steps(target):
    state_graphs.check_routing_takes_two_steps(target)


@targets
def test_top_k_of_integers_at_any_k(target):
    state_graphs.check_top_k_of_integers_at_any_k(target)


@targets
@pytest.mark.parametrize(("name", "columns"), [("q8_0", 64), ("f2", 10), ("int8_row", 40)])
def test_an_embedding_decodes_its_rows_and_copies_no_table(target, name, columns):
    stored, steps = state_graphs.check_an_embedding_decodes_its_rows(target, name, columns)
    assert isinstance(stored, dict) or np.shares_memory(steps[0].constants["x"], stored)


@pytest.mark.parametrize(
    "settings",
    [
        ("q6_k", "i8", True),
        ("f16",),
        *(pytest.param((name, "i8"), marks=pytest.mark.slow) for name in ("tq1_0", "iq2_xs", "int8_row")),
    ],
    ids=str,
)
def test_a_tied_embedding_is_held_once(settings):
    state_graphs.check_a_tied_embedding_is_held_once("c", *settings)


def test_a_token_past_a_tied_embedding_is_refused_though_its_panel_has_room():
    model = Model(GraphSource(state_graphs.tied_graph("f16")), "c")
    with pytest.raises(TensorError, match="37"):
        model.run({"ids": np.array([37]), "x": np.zeros((1, 72), np.float32)})


def test_a_slot_out_of_range_is_refused_before_anything_is_written():
    graph = cache_graph("f2")
    feed = cache_feed(graph, [0, 7])
    with pytest.raises(TensorError, match="'slots' holds 7"):
        Model(GraphSource(graph), "c").run(feed)
    assert (feed["cache"] == 3).all()


def test_a_computed_index_out_of_range_is_refused():
    table, ids = ops.placeholder("f4", (3, 2)), ops.placeholder("i4", (3,))
    graph = graph_of(ops.scatter(table, ops.apply("add", ids, 1), table), table=table, ids=ids)
    with pytest.raises(TensorError, match=r"index 3|3.*index"):
        Model(GraphSource(graph), "c").run({"table": np.ones((3, 2), "f4"), "ids": np.arange(3, dtype="i4")})


def test_state_must_be_an_array_that_can_be_written_in_place():
    graph = cache_graph("f2")
    feed, model = cache_feed(graph, [0]), Model(GraphSource(graph), "c")
    for cache in (np.broadcast_to(feed["cache"], feed["cache"].shape), np.asfortranarray(feed["cache"])):
        with pytest.raises(TensorError, match="'cache' is updated in place"):
            model.run(feed | {"cache": cache})


X = ops.placeholder("f4", (T, 2, 48))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.state("k", read_format("q8_0"), (4, 48)), "not whole blocks of q8_0"),
        (lambda: ops.hadamard(X, 24), "power of two"),
        (lambda: ops.hadamard(X, 32), "not whole blocks of 32"),
        (lambda: ops.rope(X, *[ops.placeholder("f4", (T, 25))] * 2), "cannot turn"),
        (lambda: ops.top_k(X, 49), "no 49 numbers"),
        (lambda: ops.scatter(ops.state("k", "f2", (9, 2, 40)), ops.placeholder("i4", (T,)), X), "are not rows of"),
    ],
)
def test_operands_that_do_not_fit_are_refused(build, message):
    with pytest.raises(ModelError, match=message):
        build()
