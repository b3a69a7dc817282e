"""PyTorch, CuPy and JAX tensors. These need a real GPU."""

import numpy as np
import pytest
from gpu_bench import ON_HARDWARE, Case

from kgen.runtime import dispatch, prepare

pytestmark = pytest.mark.skipif(not ON_HARDWARE, reason="needs a real GPU")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def case():
    return Case("linear_w8a8", (33, 100, 256))


def test_torch_tensors_and_views(torch, case):
    x, expected = torch.from_numpy(case.arrays["x"]).cuda(), torch.from_numpy(case.check()).cuda()
    assert torch.equal(dispatch(case.layer, {"x": x}), expected)
    assert torch.equal(dispatch(case.layer, {"x": x.T.contiguous().T}), expected)
    assert torch.equal(dispatch(case.layer, {"x": x.view(3, 11, 256)[:, 1::2]}), expected.view(3, 11, 100)[:, 1::2])
    out = torch.zeros(100, 33, dtype=torch.uint8, device="cuda").T
    assert dispatch(case.layer, {"x": x}, out=out) is out
    assert torch.equal(out, expected)


def test_the_target_follows_the_tensors(torch, case):
    tensors = {name: torch.from_numpy(np.array(array)).cuda() for name, array in case.arrays.items()}
    np.testing.assert_array_equal(dispatch("linear_w8a8", tensors).cpu().numpy(), case.check())


def test_bf16_and_fp8_pass_from_op_to_op(torch):
    x, w = (torch.randn(rows, 512, dtype=torch.bfloat16, device="cuda") for rows in (5, 64))
    (x8, x_scale), (w8, w_scale) = (dispatch("quantize_e4m3_dynamic", {"x": t}) for t in (x, w))
    y = dispatch(prepare("linear_fp8_rowwise", {"w": w8, "w_scale": w_scale}), {"x": x8, "x_scale": x_scale})
    assert (x8.dtype, y.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    assert (y.float() - x.float() @ w.float().T).norm() < 0.06 * y.float().norm()


def test_work_goes_to_the_callers_stream(torch, case):
    source, expected = torch.from_numpy(case.arrays["x"]).cuda(), case.check()
    x = torch.zeros_like(source)
    dispatch(case.layer, {"x": x})
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.copy_(source)
        np.testing.assert_array_equal(dispatch(case.layer, {"x": x}).cpu().numpy(), expected)


@pytest.mark.parametrize("kernel", ["wgmma", "mma", "cublaslt"])
def test_a_graph_captures_even_the_first_call(torch, kernel):
    case = Case("linear_w8a8", (75, 96, 304))
    choices = [choice for choice in case.layer.candidates(case.tensors) if choice.kernel == kernel]
    if not choices:
        pytest.skip(f"this GPU has no {kernel}")
    x, graph = torch.zeros(75, 304, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = dispatch(case.layer.pinned(choices[-1]), {"x": x})
    x.copy_(torch.from_numpy(case.arrays["x"]))
    graph.replay()
    np.testing.assert_array_equal(y.cpu().numpy(), case.check())


def test_a_chain_of_overlapping_launches_keeps_its_order(torch):
    case = Case("linear_q4_0", (4, 1024, 1024), "f32")
    x = torch.from_numpy(case.arrays["x"]).cuda().bfloat16()
    buffers, graph = [x.clone(), torch.empty_like(x)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(12):
            dispatch(case.layer, {"x": buffers[step % 2]}, out=buffers[1 - step % 2])
    graph.replay()
    for _ in range(12):
        x = dispatch(case.layer, {"x": x})
        torch.cuda.synchronize()
    assert x.isfinite().all()
    assert torch.equal(buffers[0], x)


def test_cupy_arrays_on_a_stream(case):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        y = dispatch(case.layer, {"x": cupy.asarray(case.arrays["x"])[::-1]})
        assert isinstance(y, cupy.ndarray)
        np.testing.assert_array_equal(y.get(), case.check()[::-1])


def test_jax_arrays(case, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU support here")
    y = dispatch(case.layer, {"x": jax.numpy.asarray(case.arrays["x"])})
    assert isinstance(y, jax.Array)
    np.testing.assert_array_equal(np.asarray(y), case.check())
