"""A sample of the random graphs, as CUDA kernels."""

import pytest
from graph.random_graphs import check_random_graph


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_a_random_graph_means_the_same_when_lowered(seed):
    check_random_graph(seed, ["cuda"])
