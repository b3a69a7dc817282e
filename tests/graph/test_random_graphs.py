"""Random graphs, in NumPy and as generated C."""

import pytest
from random_graphs import check_random_graph


@pytest.mark.parametrize("first", range(0, 200, 25))
def test_a_random_graph_means_the_same_when_lowered(first):
    for seed in range(first, first + 25):
        check_random_graph(seed, ("reference", "c"))
