"""A scatter into a table that needs no input."""

import numpy as np
import pytest
from graph_kit import GraphSource, graph_of

from kgen.graph import ops
from kgen.graph.model import Model
from kgen.ir.dims import symbol


@pytest.mark.parametrize("rows", [4, symbol("T")])
def test_a_run_leaves_nothing_in_a_constant_that_a_scatter_made(rows):
    x, ids = ops.placeholder("f4", (rows, 4)), ops.constant([1], np.int32)
    zeros = ops.broadcast(ops.constant(np.zeros((1, 4)), np.float32), x.shape)
    table = ops.scatter(zeros, ids, ops.constant(np.ones((1, 4)), np.float32))
    model = Model(GraphSource(graph_of(ops.scatter(table, ids, ops.narrow(x, 0, 0, 1), "add"), x=x)), "c")
    for _ in range(2):
        y = model.run({"x": np.full((4, 4), 2, np.float32)})["y0"]
        np.testing.assert_array_equal(y, np.outer([0, 3, 0, 0], np.ones(4)))
