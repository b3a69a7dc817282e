"""Memory, streams, devices, the probe and cuBLASLt's cache."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import gpu_model
import numpy as np
import pytest
from gpu_bench import ON_HARDWARE, Case
from op_specs import op_from, spec_text

from kgen import KgenWarning
from kgen.emitters.cuda.render import kernel_source
from kgen.errors import TargetError, TensorError
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda import buffers, cublaslt, kernels
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.runtime.tensors import DeviceArray
from kgen.toolchain import verdicts
from kgen.tuning import tune

SHAPE = (21, 48, 272)


@pytest.fixture
def case():
    return Case("linear_w8a8", SHAPE)


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(verdicts, "_verdicts", {})
    cublaslt.algorithms.cache_clear()


def view(array, offset, shape, strides=None):
    return DeviceArray(array.pointer + offset, array.dtype, shape, strides, array.device, array.owner)


def test_host_arrays_go_there_and_back(case):
    expected = case.check()
    np.testing.assert_array_equal(dispatch("linear_w8a8", case.arrays, target="cuda"), expected)
    out = np.zeros(SHAPE[1::-1], np.uint8).T
    assert dispatch(case.layer, {"x": np.asfortranarray(case.arrays["x"])}, out=out) is out
    np.testing.assert_array_equal(out, expected)


def test_misaligned_tensors_on_each_kernel():
    case = Case("linear_fp8_rowwise", SHAPE)
    m, n, _ = SHAPE
    shifted = {}
    for name, array in case.host_tensors.items():
        shifted[name] = view(to_device(np.concatenate([array.ravel()[:1], array.ravel()])), array.itemsize, array.shape)
    for choice in case.one_of_each_kernel():
        expected = case.check(choice)
        buffer = to_device(np.ones(m * n + 2, expected.dtype))
        dispatch(case.layer.pinned(choice), shifted, out=view(buffer, 2, (m, n)))
        np.testing.assert_array_equal(to_host(buffer), np.pad(expected.ravel(), 1, constant_values=1))


def test_strided_views_of_input_and_output(case):
    m, n, k = SHAPE
    buffer = to_device(np.zeros((n, 2 * m), np.uint8))
    backwards = view(case.tensors["x"], (m - 1) * k, (m, k), (-k, 1))
    dispatch(case.layer, {"x": backwards}, out=view(buffer, 0, (m, n), (2, 2 * m)))
    np.testing.assert_array_equal(to_host(buffer)[:, ::2].T, case.check()[::-1])
    assert not to_host(buffer)[:, 1::2].any()


def test_the_output_may_be_the_input():
    case = Case("linear_w8a8", (40, 272, 272))
    expected, x = case.check(), case.tensors["x"]
    np.testing.assert_array_equal(to_host(dispatch(case.layer, {"x": x}, out=x)), expected)


def test_empty_tensors(case):
    assert dispatch(case.layer, {"x": to_device(np.zeros((0, SHAPE[2]), np.uint8))}).shape == (0, SHAPE[1])
    _, scales = dispatch("quantize_i8_dynamic", {"x": np.zeros((2, 0), np.float32)}, target="cuda")
    assert scales.tolist() == [1, 1]
    assert not Case("linear_q4_0", (3, 20, 0), "f32").check().any()


def test_a_bad_workspace_is_refused():
    case = Case("linear_q4_0", (3, 20, 64), "f32")
    size = case.layer.workspace_bytes(case.tensors)
    with pytest.raises(TensorError, match=f"needs {size}"):
        dispatch(case.layer, case.tensors, workspace=to_device(np.zeros(size - 1, np.uint8)))
    with pytest.raises(TensorError, match="workspace is on the host"):
        dispatch(case.layer, case.tensors, workspace=np.zeros(size, np.uint8))
    odd_start = view(to_device(np.zeros(size + 1, np.uint8)), 1, (size,))
    assert case.fault({"y": to_host(dispatch(case.layer, case.tensors, workspace=odd_start))}) is None


def test_threads_share_a_layer(case):
    expected = case.check()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda m: dispatch(case.layer, {"x": case.arrays["x"][:m]}), [21, 20, 21, 19] * 2))
    for y in results:
        np.testing.assert_array_equal(y, expected[: len(y)])


def test_a_captured_call_replays_on_new_input(case):
    device = open_device(None)
    expected, stream = case.check(), device.own_stream
    for choice in case.one_of_each_kernel():
        layer = case.layer.pinned(choice)
        x, y = to_device(np.zeros_like(case.arrays["x"])), to_device(np.zeros_like(expected))
        workspace = to_device(np.zeros(layer.workspace_bytes({"x": x}), np.uint8))
        with device.current():
            call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
            dispatch(layer, {"x": x}, out=y, workspace=workspace)
            graph = call(cu.cuGraphInstantiate, call(cu.cuStreamEndCapture, stream), 0)
            buffers.write(device, x.pointer, [case.arrays["x"]], stream)
            call(cu.cuGraphLaunch, graph, stream)
        np.testing.assert_array_equal(to_host(y), expected)


@pytest.mark.model_only
def test_a_prepared_call_neither_allocates_nor_waits(case):
    y = to_device(case.check())
    for choice in case.one_of_each_kernel():
        layer = case.layer.pinned(choice)
        workspace = to_device(np.zeros(layer.workspace_bytes(case.tensors), np.uint8))
        gc.collect()
        gpu_model.counters.reset()
        dispatch(layer, case.tensors, out=y, workspace=workspace)
        assert (gpu_model.counters.allocations, gpu_model.counters.synchronizations) == (0, 0)
        assert {launch.stream for launch in gpu_model.counters.launches} == {open_device(None).own_stream}


@pytest.mark.model_only
def test_device_memory_is_the_packed_weights_and_is_given_back(case):
    gc.collect()
    before = gpu_model.counters.live_bytes
    layer = prepare("linear_w8a8", case.constants, target="cuda")
    dispatch(layer, case.host_tensors)
    assert gpu_model.counters.live_bytes - before == layer.packed_bytes
    del layer
    assert gpu_model.counters.live_bytes == before


@pytest.mark.model_only
def test_a_second_gpu(model):
    model(devices=2)
    case, second = Case("linear_w8a8", SHAPE), open_device(1)
    tensors = {name: buffers.upload(second, array) for name, array in case.arrays.items()}
    with open_device(0).current():
        y = dispatch("linear_w8a8", tensors)
        assert open_device(0).is_current
    assert y.device == 1
    np.testing.assert_array_equal(to_host(y), case.check())
    with pytest.raises(TensorError, match="x is on GPU 1, but this op was prepared on GPU 0"):
        dispatch(case.layer, {"x": tensors["x"]})


@pytest.mark.model_only
def test_a_full_device_is_an_error(model):
    model(memory=1 << 20)
    with pytest.raises(TargetError, match="OUT_OF_MEMORY"):
        Case("linear_w8a8", (1, 2048, 1024))


@pytest.mark.model_only
@pytest.mark.arch("sm_80")
def test_fp8_on_a_gpu_without_it():
    case = Case("linear_fp8", SHAPE)
    assert case.layer.choice(case.tensors).kernel == "scalar"
    case.check()


def test_a_wrong_kernel_gives_way_with_a_warning(case, fresh_cache, monkeypatch):
    first = next(choice for choice in case.layer.candidates(case.tensors) if choice.kernel != "cublaslt")
    others = [choice for choice in case.one_of_each_kernel() if choice.kernel != first.kernel]

    def miscompiled(kernel):
        source = kernel_source(kernel)
        wrong = source.text.replace("const int sum = centred;", "const int sum = centred / 2;")
        return (
            replace(source, text=wrong.replace("{a.x, a.y,", "{a.y, a.x,"))
            if kernel.skeleton == first.kernel
            else source
        )

    monkeypatch.setattr(kernels, "kernel_source", miscompiled)
    monkeypatch.setattr(case.layer.backend, "candidates", lambda *_: [first, *others])
    with pytest.warns(KgenWarning, match="fails a check against the reference"):
        y = dispatch(case.layer, case.host_tensors)
    assert case.fault({"y": y}) is None
    assert case.layer.choice(case.host_tensors) == others[0]


@pytest.mark.model_only
def test_a_kernel_is_probed_only_once(case, fresh_cache):
    launches = []
    for _ in range(2):
        verdicts._verdicts.clear()
        gpu_model.counters.reset()
        prepare("linear_w8a8", case.constants, target="cuda").workspace_bytes(case.tensors)
        launches.append(len(gpu_model.counters.launches))
    assert launches[0] > launches[1] == 0


@pytest.mark.model_only
def test_the_heuristic_is_asked_once_and_a_damaged_answer_is_replaced(case, fresh_cache, tmp_path):
    def questions():
        cublaslt.algorithms.cache_clear()
        gpu_model.counters.reset()
        assert case.choices("cublaslt")
        return gpu_model.counters.calls["cublasLtMatmulAlgoGetHeuristic"]

    assert [questions(), questions()] == [1, 0]
    (record,) = tmp_path.glob("*/cublaslt/*.json")
    for damaged in (record.read_text()[:40], record.read_text().replace('"6d6f', '"0000')):
        record.write_text(damaged)
        assert [questions(), questions()] == [1, 0]


def test_every_cublaslt_algorithm_gives_the_exact_integers():
    case = Case("linear_w8a8", (33, 50, 1000), extreme=True)
    results = [case.check(choice) for choice in case.choices("cublaslt")]
    assert results


def test_what_cublaslt_does_not_support_is_no_candidate():
    operand = "dtype: e5m2, grid: per_tensor, layout: "
    op = op_from(spec_text("matmul", "dtype: f32, layout: [M, N]", "acc", x=f"{operand}[M, K]", w=f"{operand}[N, K]"))
    case = Case(op, (16, 32, 64))
    assert not case.choices("cublaslt")
    case.check()


def narrowed(launch):
    operands = {"x": "dtype: i8, layout: [M, K]", "w": "dtype: i8, layout: [N, K]"}
    return op_from(spec_text("matmul", "dtype: i32, layout: [M, N]", "acc", **operands) + f"launch: {{cuda: {launch}}}")


def test_launch_narrows_the_candidates_and_tuning_picks_among_them():
    op = narrowed("{tile_m: [64], tile_n: [64], stages: [3], split: [1, 2]}")
    case = Case(op, SHAPE)
    offered = case.layer.candidates(case.tensors)
    assert {(choice["tile_m"], choice["tile_n"], choice["stages"]) for choice in offered} == {(64, 64, 3)}
    tuned = tune(op, SHAPE, target="cuda", again=True, isolate=ON_HARDWARE)
    assert set(tuned.seconds) == set(offered)
    assert case.layer.choice(case.tensors) == tuned.best


def test_a_launch_that_leaves_nothing_says_so():
    with pytest.raises(TargetError, match="leaves no kernel"):
        Case(narrowed("{tile_m: [48]}"), SHAPE).run()


@pytest.mark.parametrize("kernel", ["weight_tiles", "wgmma_weights", "wgmma", "mma", "cublaslt"])
def test_a_launch_waits_for_the_one_that_makes_its_input(kernel):
    case = Case("linear_q4_0", (40, 256, 256), "bf16")
    choices = case.choices(kernel)
    if not choices:
        pytest.skip(f"this GPU has no {kernel}")
    with mock.patch.object(case.layer.backend, "candidates", return_value=choices[:1]):
        expected = case.host_tensors["x"]
        for _ in range(3):
            expected = dispatch(case.layer, {"x": expected})
        expected = dispatch("quantize_i8_dynamic", {"x": expected}, target="cuda")
        ping, pong = case.tensors["x"], to_device(case.host_tensors["x"])
        workspace = to_device(np.zeros(case.layer.workspace_bytes(case.tensors), np.uint8))
        quantize, out = prepare("quantize_i8_dynamic", {}, target="cuda"), tuple(map(to_device, expected))
        quantize.workspace_bytes({"x": ping})
        for _ in range(3):
            ping, pong = dispatch(case.layer, {"x": ping}, out=pong, workspace=workspace), ping
        dispatch(quantize, {"x": ping}, out=out)
    np.testing.assert_array_equal(to_host(out[0]), expected[0])
