"""An index on the GPU that is out of range raises at the next point that waits, and only there."""

from concurrent.futures import ThreadPoolExecutor

import gpu_model
import numpy as np
import pytest
from graph.graph_kit import Net
from header_programs import NVCC, HeaderProgram, for_cuda
from op_cases import op_of

import kgen
from kgen.errors import TargetError, TensorError
from kgen.runtime import dispatch, prepare, synchronize
from kgen.runtime.cuda.timing import time_calls, to_device, to_host

TABLE = np.arange(15, dtype=np.float32).reshape(5, 3)


def gather(indices="[M]"):
    return prepare(
        op_of("map", "f32 [M, N]", x="f32 [V, N]", i=f"i64 {indices} indexes: V"), {"x": TABLE}, target="cuda"
    )


def positions():
    """A model that counts its tokens, and has a table of 5 positions."""
    net = Net()
    mask = net.input(np.ones(3, np.int64), shape=["n"])
    return net.model(net.Gather(TABLE, net.Add(mask, np.int64(1))))


@pytest.mark.parametrize("indices", ["[M]", "[M, N]"])
def test_reading_the_result_raises(indices):
    layer = gather(indices)

    def rows(*places):
        index = np.int64(places) if indices == "[M]" else np.int64([[0, 0, place] for place in places])
        return dispatch(layer, {"i": to_device(index)})

    for wild in (-(2**63), -6, 5, 2**32, 2**63 - 1):
        y = rows(1, wild)
        with pytest.raises(TensorError, match=f"index {wild} is outside a table of 5"):
            to_host(y)
        np.testing.assert_array_equal(to_host(y)[:, 2], [TABLE[1, 2], np.nan])
        np.testing.assert_array_equal(to_host(rows(-5, 4))[:, 2], TABLE[[-5, 4], 2])


def test_synchronize_raises():
    y = dispatch(gather(), {"i": to_device(np.int64([7]))})
    with pytest.raises(TensorError, match="index 7"):
        synchronize(y)
    synchronize(y)


def test_an_output_in_another_stream_carries_the_error():
    with ThreadPoolExecutor(1) as other:
        layer, indices = gather(), to_device(np.int64([7]))
        out = other.submit(to_device, TABLE[:1]).result()
        dispatch(layer, {"i": indices}, out=out)
        with pytest.raises(TensorError, match="index 7"):
            to_host(out)


@pytest.mark.model_only
def test_a_later_call_raises_for_a_caller_that_never_waits_through_kgen():
    layer, good = gather(), {"i": to_device(np.int64([1]))}
    dispatch(layer, {"i": to_device(np.int64([7]))})
    with pytest.raises(TensorError, match="index 7"):
        dispatch(layer, good)
    np.testing.assert_array_equal(to_host(dispatch(layer, good)), TABLE[[1]])


def test_an_index_that_a_model_computes():
    model = kgen.compile(positions(), target="cuda")
    with pytest.raises(TensorError, match="index 5 is outside a table of 5"):
        model.run({"x": np.int64([0, 4])})
    [y] = model.run({"x": to_device(np.int64([8, 0]))}).values()
    with pytest.raises(TensorError, match="index 9"):
        to_host(y)
    np.testing.assert_array_equal(*model.run({"x": np.int64([0, 3])}).values(), TABLE[[1, 4]])


def test_only_the_thread_at_fault_gets_the_error():
    model = kgen.compile(positions(), target="cuda")
    [y] = model.run({"x": to_device(np.int64([8]))}).values()
    with ThreadPoolExecutor(1) as other:
        np.testing.assert_array_equal(*other.submit(model.run, {"x": np.int64([2])}).result().values(), TABLE[[3]])
        with pytest.raises(TensorError, match="index 7"):
            other.submit(model.run, {"x": np.int64([6])}).result()
    with pytest.raises(TensorError, match="index 9"):
        to_host(y)


@pytest.mark.model_only
def test_a_graph_that_the_caller_captured_traps():
    layer, tensors, out = gather(), {"i": to_device(np.int64([7]))}, to_device(TABLE[:1])
    layer.workspace_bytes(tensors)
    with pytest.raises(TargetError, match="trap"):
        time_calls([lambda: dispatch(layer, tensors, out=out)])
    gpu_model.faults.pop()


@pytest.mark.model_only
@pytest.mark.skipif(not NVCC, reason="needs nvcc")
def test_a_header_traps(tmp_path):
    (build, launcher), feed = for_cuda("sm_80", True), {"x": np.int64([0, 3])}
    program = HeaderProgram(positions(), feed, tmp_path, target="cuda", arch="sm_80")
    program.build(build)
    np.testing.assert_array_equal(*program.run(feed, launcher).values(), TABLE[[1, 4]])
    with pytest.raises(RuntimeError, match="trap"):
        program.run({"x": np.int64([0, 4])}, launcher)
