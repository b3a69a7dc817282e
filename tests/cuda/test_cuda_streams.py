"""Every GPU tensor of a call is ordered with it. On the CPU model a race is a fault, and on a GPU a wrong value."""

import contextlib
import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import gpu_model
import ml_dtypes
import numpy as np
import pytest
from array_libraries import LIBRARIES, Library, OnlyDLPack, opened
from gpu_bench import ON_HARDWARE, Case
from graph.graph_kit import Net
from op_specs import op_from, spec_text

import kgen
from kgen.errors import TensorError
from kgen.runtime import dispatch, dlpack, prepare
from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.cuda.streams import new_stream
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.runtime.tensors import DeviceArray, adopt

X = np.arange(-60, 60, dtype=np.float32).reshape(4, 30)
CODES = (X + 1).astype(np.int8)
STALE = np.full_like(CODES, 99)

on_hardware = pytest.mark.skipif(not ON_HARDWARE, reason="needs a real GPU")


@pytest.fixture(params=LIBRARIES)
def library(request):
    with opened(request.param) as found:
        yield found


@pytest.fixture
def own():
    device = open_device(None)
    with opened(lambda: contextlib.nullcontext(Library(to_device, device.own_stream))) as found:
        yield found


@pytest.fixture
def layer():
    layer = prepare("quantize_i8", {"y_scale": 1.0, "y_zero_point": 1}, target="cuda")
    dispatch(layer, {"x": X})
    return layer


@pytest.fixture
def adder():
    net = Net()
    model = kgen.compile(net.model(net.Add(net.input(X, "a"), net.input(X, "b"))), target="cuda")
    model.run({"a": X, "b": X})
    return lambda a, b: next(iter(model.run({"a": a, "b": b}).values()))


def read_only(values):
    array = to_device(values)
    return OnlyDLPack(DeviceArray(array.pointer, array.dtype, array.shape, None, array.device, array, read_only=True))


@contextlib.contextmanager
def captured(stream):
    """Replays what was captured, once."""
    call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        yield
    finally:
        graph = call(cu.cuStreamEndCapture, stream)
    call(cu.cuGraphLaunch, call(cu.cuGraphInstantiate, graph, 0), stream)


def test_a_host_x_and_a_gpu_out(library, layer):
    out = library.later(STALE)
    dispatch(layer, {"x": X}, out=out)
    np.testing.assert_array_equal(library.get(out), CODES)


def test_x_and_out_of_two_libraries(library, own, layer):
    for first, second in ((library, own), (own, library)):
        for x_is_late in (True, False):
            out = second.put(STALE) if x_is_late else None
            x = first.later(X) if x_is_late else first.put(X)
            out = second.later(STALE) if out is None else out
            dispatch(layer, {"x": x}, out=out)
            np.testing.assert_array_equal(second.get(out), CODES)


def test_a_strided_out_of_another_library(library, own, layer):
    out, x = own.put(STALE.T), library.later(X)
    dispatch(layer, {"x": x}, out=out.T)
    np.testing.assert_array_equal(own.get(out).T, CODES)


def test_a_second_input_and_a_workspace_of_another_library(library, own):
    case = Case("linear_q4_0", (3, 20, 64), "f32")
    expected, size = case.check(), case.layer.workspace_bytes(case.tensors)
    workspace = library.later(np.full(size, 255, np.uint8))
    np.testing.assert_array_equal(own.get(dispatch(case.layer, case.tensors, workspace=workspace)), expected)
    assert (library.get(workspace) != 255).any()

    case = Case("linear_w8a8", (21, 48, 272), at_call=["x_scale"])
    expected = case.check()
    for x in (case.tensors["x"], case.host_tensors["x"]):
        y = dispatch(case.layer, {"x": x, "x_scale": library.later(case.host_tensors["x_scale"])})
        np.testing.assert_array_equal(y if isinstance(y, np.ndarray) else own.get(y), expected)


def test_a_dequantize_from_host_weights_runs_in_the_stream_of_out(library):
    fmt = kgen.load_format("q4_0")
    blocks = fmt.quantize(np.random.default_rng(0).standard_normal((16, 64), np.float32))
    layer = prepare("dequantize_q4_0", {"w": blocks}, target="cuda")
    expected = dispatch(layer, {})
    out = library.later(np.ones_like(expected))
    np.testing.assert_array_equal(library.get(dispatch(layer, {}, out=out)), expected)
    out = library.put(np.ones_like(expected))
    with captured(library.stream):
        dispatch(layer, {}, out=out)
    np.testing.assert_array_equal(library.get(out), expected)


def test_a_map_of_two_libraries_and_the_host(library, own):
    op = op_from(
        spec_text("map", "dtype: f32, layout: [I, J]", "x + z", **dict.fromkeys("xz", "dtype: f32, layout: [I, J]"))
    )
    layer = prepare(op, {}, target="cuda")
    for x in (X, X, own.put(X)):
        out = own.put(0 * X)
        dispatch(layer, {"x": x, "z": library.later(2 * X)}, out=out)
        np.testing.assert_array_equal(own.get(out), 3 * X)
    with pytest.raises(TensorError, match="out is read-only"):
        dispatch(layer, {"x": X, "z": X}, out=read_only(X))


def test_an_unknown_librarys_out_is_complete_on_return(library, layer):
    out = to_device(STALE)
    dispatch(layer, {"x": library.later(X)}, out=OnlyDLPack(out))
    np.testing.assert_array_equal(buffers.read(open_device(None), out, new_stream()), CODES)


def test_an_array_passes_between_threads(own, layer):
    x, y = own.later(X), to_device(STALE)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dispatch, layer, {"x": x}, out=y).result()
        np.testing.assert_array_equal(to_host(y), CODES)
        y = pool.submit(dispatch, layer, {"x": own.later(X)}).result()
    np.testing.assert_array_equal(to_host(y), CODES)


def test_a_models_inputs_of_two_libraries(library, own, adder):
    for first, second in ((library, own), (own, library)):
        np.testing.assert_array_equal(first.get(adder(first.put(X), second.later(2 * X))), 3 * X)
        b, other = second.put(2 * X), to_device(X)
        y = adder(first.later(X), b)
        call(cu.cuMemcpyDtoDAsync, adopt("b", b).pointer, other.pointer, other.nbytes, second.stream)
        np.testing.assert_array_equal(first.get(y), 3 * X)
        second.get(b)


def test_a_host_input_has_been_read_when_a_run_returns(library, adder):
    pinned = X.copy()
    if ON_HARDWARE:
        pinned = np.frombuffer((ctypes.c_char * X.nbytes).from_address(call(cu.cuMemAllocHost, X.nbytes)), X.dtype)
        pinned = pinned.reshape(X.shape)
        pinned[...] = X
    a = library.later(X)
    gpu_model.counters.reset()
    y = adder(a, pinned)
    assert ON_HARDWARE or gpu_model.counters.synchronizations
    pinned.fill(0)
    np.testing.assert_array_equal(library.get(y), 2 * X)


def test_a_capture_takes_tensors_of_another_library(library, own, layer):
    x, out = library.put(X), own.later(STALE)
    with captured(library.stream):
        dispatch(layer, {"x": x}, out=out)
    np.testing.assert_array_equal(library.get(out), CODES)


def test_what_a_capture_cannot_hold_is_refused_and_leaves_it_whole(library, layer):
    x, out, other = library.put(X), library.put(STALE), to_device(X)
    with captured(library.stream):
        for given, into in ((X, out), (other, out), (x, STALE.copy())):
            with pytest.raises(TensorError, match="graph is being captured"):
                dispatch(layer, {"x": given}, out=into)
        dispatch(layer, {"x": x}, out=out)
    np.testing.assert_array_equal(library.get(out), CODES)


def test_a_layer_and_a_model_may_be_dropped_while_they_run(library):
    case, net = Case("linear_w8a8", (21, 48, 272)), Net()
    expected = case.check()
    y = dispatch(prepare(case.spec, case.constants, target="cuda"), {"x": library.later(case.arrays["x"])})
    gc.collect()
    np.testing.assert_array_equal(library.get(y), expected)
    model = kgen.compile(net.model(net.Add(net.input(X), X)), target="cuda")
    (y,) = model.run({"x": library.later(X)}).values()
    del model
    gc.collect()
    np.testing.assert_array_equal(library.get(y), 2 * X)


def test_memory_that_is_dropped_during_a_capture_is_freed_after_it(own, layer):
    x, out, dropped = own.put(X), own.put(STALE), [own.put(X)]
    with captured(own.stream):
        dispatch(layer, {"x": x}, out=out)
        dropped.clear()
    np.testing.assert_array_equal(own.get(out), CODES)
    del x
    assert not open_device(None).unfreed


def test_streams_that_come_and_go_are_forgotten(own, layer):
    device, x, out = open_device(None), own.put(X), own.put(STALE)
    plan = layer._loaded({"x": x}).run.launchers[0]
    for stream in [new_stream() for _ in range(150)]:
        plan.launch({"x": x, "y": out}, 0, stream)
        call(cu.cuStreamSynchronize, stream)
        call(cu.cuStreamDestroy, stream)
    assert len(device.streams._events) < 100
    np.testing.assert_array_equal(own.get(out), CODES)


def test_a_read_only_tensor_is_read_and_never_written(layer):
    np.testing.assert_array_equal(to_host(dispatch(layer, {"x": read_only(X)})), CODES)
    with pytest.raises(TensorError, match="out is read-only"):
        dispatch(layer, {"x": X}, out=read_only(STALE))
    with pytest.raises(TensorError, match="workspace must be contiguous and writable"):
        dispatch(layer, {"x": to_device(X)}, workspace=read_only(STALE))


def test_a_result_is_ready_in_the_stream_that_its_consumer_names(own, layer):
    device, stream = open_device(None), new_stream()
    view = dlpack.export("y", dispatch(layer, {"x": own.later(X)}), stream=stream)
    exported = DeviceArray(view.pointer, view.dtype, view.shape, None, device.index, view.owner)
    np.testing.assert_array_equal(buffers.read(device, exported, stream), CODES)
    y = dispatch(layer, {"x": own.later(X)})
    assert y.__cuda_array_interface__["stream"] == own.stream
    np.testing.assert_array_equal(buffers.read(device, y, stream), CODES)


@pytest.mark.parametrize("dtype", [np.bool_, np.int64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_dlpack_carries_types_strides_and_copies(dtype):
    values = X.astype(dtype)
    array = to_device(values).T
    np.testing.assert_array_equal(to_host(adopt("x", OnlyDLPack(array))), values.T, strict=True)
    assert adopt("x", OnlyDLPack(to_device(values[:0]))).shape == (0, 30)
    on_host = dlpack.numpy_view(dlpack.export("x", array, dl_device=(dlpack.CPU, 0)))
    np.testing.assert_array_equal(on_host, values.T, strict=True)
    view = dlpack.export("x", array, copy=True)
    assert view.pointer != array.pointer
    np.testing.assert_array_equal(to_host(DeviceArray(*view[:4], array.device, view.owner)), values.T)
    with pytest.raises(BufferError):
        array.__dlpack__(dl_device=(dlpack.CPU, 0), copy=False)


def test_a_capsule_keeps_the_memory_alive():
    array = to_device(X)
    allocation, capsule = weakref.ref(array.owner), array.__dlpack__()
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), X)
    del array
    assert allocation()
    del capsule
    assert not allocation()


@on_hardware
def test_pytorch_takes_a_result(own, layer):
    torch = pytest.importorskip("torch")
    for take in (torch.from_dlpack, lambda y: torch.as_tensor(y, device="cuda")):
        with torch.cuda.stream(torch.cuda.Stream()):
            np.testing.assert_array_equal(take(dispatch(layer, {"x": own.later(X)})).cpu().numpy(), CODES)
    np.testing.assert_array_equal(torch.from_dlpack(to_device(X.astype(ml_dtypes.bfloat16)).T).float().cpu(), X.T)


@on_hardware
def test_cupy_takes_a_result(own, layer):
    cupy = pytest.importorskip("cupy")
    for take in (cupy.from_dlpack, cupy.asarray):
        with cupy.cuda.Stream(non_blocking=True):
            np.testing.assert_array_equal(take(dispatch(layer, {"x": own.later(X)})).get(), CODES)


@on_hardware
def test_jax_takes_a_result_and_gives_an_input(library, own, layer, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU support here")
    np.testing.assert_array_equal(jax.dlpack.from_dlpack(dispatch(layer, {"x": own.later(X)})), CODES)
    x, out = jax.numpy.asarray(X - 1) + 1, library.later(STALE)
    np.testing.assert_array_equal(library.get(dispatch(layer, {"x": x}, out=out)), CODES)
