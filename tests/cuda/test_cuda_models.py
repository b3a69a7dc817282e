"""Whole models on CUDA, against the same layers in NumPy."""

from concurrent.futures import ThreadPoolExecutor

import gpu_model
import numpy as np
import pytest
from gpu_bench import ON_HARDWARE
from small_models import convolutional, decoder, encoder, recurrent, stacked_rows, wide_layer

import kgen
from kgen.runtime.cuda import kernels
from kgen.runtime.cuda.timing import to_device, to_host

on_hardware = pytest.mark.skipif(not ON_HARDWARE, reason="needs a real GPU")


def assert_right(sample, feed, got):
    want = kgen.compile(sample.proto, target="reference").run(feed)
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=0, atol=sample.tolerance, strict=True)


@pytest.mark.parametrize(
    "make",
    [convolutional, encoder, stacked_rows, wide_layer]
    + [pytest.param(make, marks=pytest.mark.slow) for make in (recurrent, decoder)],
)
def test_a_model_runs_at_each_batch(make):
    sample = make()
    model = kgen.compile(sample.proto, target="cuda")
    for seed, batch in enumerate([2, 5, 2, 0]):
        feed = sample.feed(batch, seed)
        assert_right(sample, feed, model.run(feed))


def test_a_new_batch_compiles_nothing():
    sample = convolutional()
    model = kgen.compile(sample.proto, target="cuda")
    model.run(sample.feed(2))
    loaded = kernels._function.cache_info().misses
    for batch in (3, 1, 17, 40):
        model.run(sample.feed(batch))
    assert kernels._function.cache_info().misses == loaded


@pytest.mark.model_only
def test_a_repeated_run_is_one_graph_and_allocates_nothing(monkeypatch):
    sample = convolutional()
    model, feed = kgen.compile(sample.proto, target="cuda"), sample.feed(2)
    first = model.run(feed)
    gpu_model.counters.reset()
    monkeypatch.delattr(kernels.KernelLauncher, "launch")
    np.testing.assert_equal(model.run(feed), first)
    assert (gpu_model.counters.allocations, gpu_model.counters.synchronizations) == (0, 1)


def test_tensors_on_the_gpu_stay_there_whatever_their_strides():
    sample = convolutional()
    model, feed = kgen.compile(sample.proto, target="cuda"), sample.feed(2)
    for x in (to_device(feed["x"]), to_device(feed["x"].T).T):
        outputs = model.run({"x": x})
        assert all(type(y) is type(x) for y in outputs.values())
        assert_right(sample, feed, {name: to_host(y) for name, y in outputs.items()})


def test_threads_share_a_model():
    sample = convolutional()
    model, feeds = kgen.compile(sample.proto, target="cuda"), [sample.feed(1 + seed % 3, seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.run, feeds))
    np.testing.assert_equal(results, [model.run(feed) for feed in feeds])


@on_hardware
def test_torch_tensors_run_in_the_callers_streams():
    torch, sample = pytest.importorskip("torch"), encoder()
    model, feeds = kgen.compile(sample.proto, target="cuda"), [sample.feed(3, seed) for seed in range(3)]
    sources = [torch.from_numpy(feed["ids"]).cuda() for feed in feeds]
    model.run({"ids": sources[0]})
    torch.cuda.synchronize()
    results = []
    for source in sources:
        with torch.cuda.stream(torch.cuda.Stream()):
            ids = torch.zeros_like(source)
            torch.cuda._sleep(20_000_000)
            results.append(model.run({"ids": ids.copy_(source)}))
    torch.cuda.synchronize()
    for feed, outputs in zip(feeds, results, strict=True):
        assert all(y.is_cuda for y in outputs.values())
        assert_right(sample, feed, {name: y.cpu().numpy() for name, y in outputs.items()})


@on_hardware
def test_a_callers_graph_captures_even_the_first_run():
    torch, sample = pytest.importorskip("torch"), convolutional()
    model, feed = kgen.compile(sample.proto, target="cuda"), sample.feed(2)
    x, graph = torch.zeros(feed["x"].shape, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = model.run({"x": x})
    x.copy_(torch.from_numpy(feed["x"]))
    graph.replay()
    assert_right(sample, feed, {name: y.cpu().numpy() for name, y in outputs.items()})


@on_hardware
def test_cupy_arrays_on_a_stream():
    cupy, sample = pytest.importorskip("cupy"), convolutional()
    model, feed = kgen.compile(sample.proto, target="cuda"), sample.feed(2)
    with cupy.cuda.Stream(non_blocking=True):
        outputs = model.run({"x": cupy.asarray(feed["x"])})
        assert_right(sample, feed, {name: y.get() for name, y in outputs.items()})
