"""Graphs with state, scatters and row functions, as CUDA kernels."""

import gpu_model
import numpy as np
import pytest
from graph import state_graphs
from graph.graph_kit import GraphSource
from graph.state_graphs import cache_feed, cache_graph

from kgen.graph.model import Model
from kgen.runtime.cuda.timing import to_device, to_host


def test_a_cache_write_is_one_kernel():
    state_graphs.check_a_cache_write_is_one_step("cuda", "q8_0")


@pytest.mark.model_only
def test_state_on_the_gpu_is_updated_where_it_lies_and_may_move():
    graph = cache_graph("f2")
    feed, model = cache_feed(graph, [5, 0]), Model(GraphSource(graph), "cuda")
    caches = [to_device(feed["cache"]) for _ in range(2)]
    for cache in (*caches, caches[1]):
        gpu_model.counters.reset()
        model.run(feed | {"cache": cache})
    assert len(gpu_model.counters.launches) == 1 and not gpu_model.counters.allocations
    Model(GraphSource(graph), "c").run(feed)
    for cache in caches:
        np.testing.assert_array_equal(to_host(cache), feed["cache"])


@pytest.mark.slow
def test_the_old_state_outlasts_a_scatter():
    state_graphs.check_the_old_state_outlasts_a_scatter("cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "reduction", "row"), [("f4", None, ()), ("i8", "mul", (2, 5))])
def test_scatters_leave_their_table_alone(dtype, reduction, row):
    state_graphs.check_scatters_leave_their_table_alone("cuda", dtype, reduction, row)


@pytest.mark.slow
def test_top_k_of_integers_at_any_k():
    state_graphs.check_top_k_of_integers_at_any_k("cuda")


def test_an_embedding_decodes_its_rows():
    state_graphs.check_an_embedding_decodes_its_rows("cuda", "q8_0", 64)


@pytest.mark.parametrize(
    "settings",
    [("q4_0", None, True), *(pytest.param(own, marks=pytest.mark.slow) for own in [("f16",), ("bf16", None, True)])],
    ids=str,
)
def test_a_tied_embedding_is_held_once(settings):
    state_graphs.check_a_tied_embedding_is_held_once("cuda", *settings)
