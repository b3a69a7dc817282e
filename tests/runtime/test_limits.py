"""Values and sizes past a limit raise an error that names them."""

import numpy as np
import pytest
from graph.graph_kit import Net
from op_cases import op_of

import kgen
from kgen.errors import OutOfMemoryError, TensorError
from kgen.runtime import dispatch, prepare

NARROW = "i8 [M, N] grid: {range: [-8, 7]}"


@pytest.mark.parametrize("kind", ["matmul", "contraction"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_zero_point_lies_in_its_grids_range(kind, is_constant):
    op = op_of(kind, NARROW, x="i8 [M, K] grid: {symmetric: true}", w="i8 [N, K] grid: {symmetric: true}")
    constants = {"w": np.ones((1, 2), np.int8), "w_scale": 1, "x_scale": 1, "y_scale": 1}

    def run(zero_point):
        grid = {"y_zero_point": zero_point}
        layer = prepare(op, constants | (grid if is_constant else {}), target="reference")
        return dispatch(layer, {"x": np.zeros((1, 2), np.int8)} | ({} if is_constant else grid)).item()

    assert [run(-8), run(7)] == [-8, 7]
    with pytest.raises(TensorError, match="y_zero_point holds 100; expected -8 to 7"):
        run(100)


@pytest.mark.parametrize("side", [2**25, 2**31 - 2**16])
def test_an_output_too_large_for_memory(side):
    op, line = op_of("map", "f32 [M, N]", "x + z", x="f32 [M]", z="f32 [N]"), np.broadcast_to(np.float32(1), side)
    with pytest.raises(OutOfMemoryError, match=rf"test needs more memory.*\({side}, {side}\)"):
        dispatch(op, {"x": line, "z": line}, target="reference")


def test_a_models_output_too_large_for_memory():
    net = Net()
    column, row = np.ones((2**23, 1), np.int8), np.ones((1, 2**25), np.int8)
    y = net.Add(net.input(column, "a", ["m", 1]), net.input(row, "b", [1, "n"]))
    with pytest.raises(OutOfMemoryError, match="the model needs more memory"):
        kgen.compile(net.model(y), target="reference").run(net.feed)


def test_a_place_that_float32_cannot_count_is_refused():
    op, x = op_of("reduce", "i64 [M]", "argmax(x)", "N", x="f32 [M, N]"), np.zeros((1, 2**24 + 2), np.float32)
    x[0, 2**24 - 1] = 1
    assert dispatch(op, {"x": x[:, : 2**24]}).item() == 2**24 - 1
    with pytest.raises(TensorError, match="argmax of floats takes at most 16777216 elements"):
        dispatch(op, {"x": x})
