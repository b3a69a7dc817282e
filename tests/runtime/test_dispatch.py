"""However a tensor lies in memory, and whoever made it, the answer is that of a contiguous NumPy copy."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from layers import Sample, misaligned
from numpy.testing import assert_array_equal

from kgen.errors import TensorError
from kgen.runtime import dispatch, prepare

RESIDUAL = Path(__file__).parents[2] / "examples/residual_gelu.yaml"
VIEWS = {
    "column-major": np.asfortranarray,
    "every other": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "padded rows": lambda array: np.concatenate([array, array], axis=-1)[..., : array.shape[-1]],
    "one element in": lambda array: np.append(array.flat[0], array)[1:].reshape(array.shape),
    "one byte in": misaligned,
}


class Foreign:
    """A tensor that has nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldForeign(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.fixture(scope="module", params=["linear_w8a8", "linear_q8_0_a8"])
def sample(request):
    sample = Sample(request.param)
    sample.layer = sample.prepare()
    sample.y = dispatch(sample.layer, sample.tensors)
    np.testing.assert_allclose(sample.y, sample.expected, atol=1e-5)
    return sample


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_of_inputs_outputs_and_constants(sample, view):
    def viewed(value):
        if isinstance(value, dict):
            return {name: viewed(part) for name, part in value.items()}
        return view(value) if value.ndim else value

    out = view(np.zeros_like(sample.y))
    assert dispatch(sample.op, viewed(sample.constants | sample.tensors), out=out) is out
    assert_array_equal(out, sample.y)


def test_a_broadcast_row(sample):
    y = dispatch(sample.layer, {"x": np.broadcast_to(sample.x[2], sample.x.shape)})
    assert_array_equal(y, np.broadcast_to(sample.y[2], y.shape))


def test_leading_axes_are_rows(sample):
    batched = sample.x.reshape(2, 3, -1).transpose(1, 0, 2)
    assert_array_equal(dispatch(sample.layer, {"x": batched}), sample.y.reshape(2, 3, -1).transpose(1, 0, 2))
    row = dispatch(sample.layer, {"x": sample.x[0]})
    assert row.shape == (20,)
    np.testing.assert_allclose(row, sample.y[0], atol=1e-5)


@pytest.mark.parametrize("rows", [(0,), (3, 0)])
def test_no_rows_give_an_empty_result(sample, rows):
    tensors = {"x": np.empty((*rows, 64), sample.x.dtype)}
    y = dispatch(sample.layer, tensors)
    assert (y.shape, y.dtype, sample.layer.workspace_bytes(tensors)) == ((*rows, 20), sample.y.dtype, 0)


@pytest.mark.parametrize("name", ["linear_w8a8", "linear_q8_0_a8"])
@pytest.mark.parametrize("shape", [(2, 0, 32), (2, 3, 0)])
def test_empty_weights(name, shape):
    sample = Sample(name, shape)
    assert_array_equal(dispatch(name, sample.constants | sample.tensors), sample.expected, strict=True)


def test_a_layer_keeps_its_own_constants():
    sample = Sample("linear_w8a8")
    layer = sample.prepare()
    for array in sample.constants.values():
        array[...] = 1
    assert_array_equal(dispatch(layer, sample.tensors), sample.expected)


def test_grids_may_be_plain_numbers_and_may_come_with_each_call():
    sample = Sample("linear_w8a8")
    plain = {name: value if name == "w" else value.tolist() for name, value in sample.constants.items()}
    assert_array_equal(dispatch("linear_w8a8", plain | sample.tensors), sample.expected)
    layer = prepare("linear_w8a8", {name: plain.pop(name) for name in ("w", "w_scale")})
    for zero_point in (0, plain["x_zero_point"], 255):
        expected = dispatch(sample.prepare("reference", x_zero_point=zero_point), sample.tensors)
        assert_array_equal(dispatch(layer, plain | sample.tensors | {"x_zero_point": zero_point}), expected)


def test_a_workspace_may_start_anywhere_and_hold_anything(sample):
    size = sample.layer.workspace_bytes(sample.tensors)
    memory = np.full(size + 256, 0xFF, np.uint8)
    assert_array_equal(dispatch(sample.layer, sample.tensors, workspace=memory[129 : 129 + size]), sample.y)
    assert (np.delete(memory, slice(129, 129 + size)) == 0xFF).all()


def test_a_call_with_out_and_workspace_allocates_no_buffer(sample):
    tensors, out = {"x": np.tile(sample.x, (1000, 1))}, np.empty((6000, 20), sample.y.dtype)
    workspace = np.empty(sample.layer.workspace_bytes(tensors), np.uint8)
    dispatch(sample.layer, tensors, out=out, workspace=workspace)
    tracemalloc.start()
    try:
        dispatch(sample.layer, tensors, out=out, workspace=workspace)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(out)  # under a byte a row


def test_the_output_may_overwrite_an_input():
    sample = Sample(RESIDUAL, (40, 64, 64))
    layer = sample.prepare()
    for name in ("x", "skip"):
        tensors = {key: array.copy() for key, array in sample.tensors.items()}
        assert_array_equal(dispatch(layer, tensors, out=tensors[name]), sample.expected)
    memory = np.concatenate([sample.x, sample.x[:1]])
    assert_array_equal(dispatch(layer, sample.tensors | {"x": memory[:-1]}, out=memory[1:]), sample.expected)


def test_a_dynamic_grid_returns_its_scales():
    x = np.array([[[127, -63.5, 1]], [[0, 0, 0]]], np.float32)
    out = np.empty((2, 1, 3), np.int8), np.empty((2, 1), np.float32)
    for given in (None, out):
        codes, scales = dispatch("quantize_i8_dynamic", {"x": x}, out=given)
        assert (codes.tolist(), scales.tolist()) == ([[[127, -64, 1]], [[0, 0, 0]]], [[1], [1]])
    assert dispatch("quantize_i8_dynamic", {"x": np.empty((2, 0), np.float32)})[1].tolist() == [1, 1]


def test_threads_may_share_a_layer(sample):
    def run(shift):
        return np.roll(dispatch(sample.layer, {"x": np.roll(sample.x, shift, axis=0)}), -shift, axis=0)

    with ThreadPoolExecutor(4) as threads:
        for y in threads.map(run, range(200)):
            assert_array_equal(y, sample.y)


@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
def test_dlpack(sample, wrap):
    out = np.zeros_like(sample.y)
    dispatch(sample.layer, {"x": wrap(np.asfortranarray(sample.x))}, out=wrap(out))
    assert_array_equal(out, sample.y)


def test_read_only_dlpack_is_read_and_never_written(sample):
    x, out = sample.x.copy(), np.zeros_like(sample.y)
    x.flags.writeable = out.flags.writeable = False
    assert_array_equal(dispatch(sample.layer, {"x": Foreign(x)}), sample.y)
    with pytest.raises(TensorError, match="out is read-only"):
        dispatch(sample.layer, sample.tensors, out=Foreign(out))


def test_dlpack_on_another_device(sample):
    x = Foreign(sample.x)
    x.__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(TensorError, match="x is on a device that is neither the host nor CUDA"):
        dispatch(sample.layer, {"x": x})


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_torch_gives_torch(dtype):
    torch = pytest.importorskip("torch")
    sample, theirs = Sample("linear_q8_0_a8"), getattr(torch, np.dtype(dtype).name)
    expected = dispatch(sample.prepare(), {"x": sample.x.astype(dtype)}).astype(np.float32)
    layer = sample.prepare(w=torch.from_numpy(*sample.constants["w"].values()))
    x = torch.from_numpy(sample.x).to(theirs).T.contiguous().T.requires_grad_()
    y, out = dispatch(layer, {"x": x}), torch.empty(6, 20, dtype=theirs)
    assert dispatch(layer, {"x": x}, out=out) is out
    del x
    gc.collect()
    assert y.dtype == theirs
    assert_array_equal(y.float().numpy(), expected)
    assert_array_equal(out.float().numpy(), expected)


def test_torch_weights_fp8_and_tensors_with_no_plain_memory():
    torch = pytest.importorskip("torch")
    sample = Sample("dequantize_q8_0")
    values = dispatch(sample.op, {"w": torch.from_numpy(*sample.constants["w"].values())})
    assert_array_equal(values.numpy(), sample.expected)
    codes = dispatch("quantize_e4m3", {"x": torch.tensor([[1.0, 1000.0]]), "y_scale": torch.tensor(0.5)})
    assert (codes.dtype, codes.float().tolist()) == (torch.float8_e4m3fn, [[2, 448]])
    for x in (torch.eye(2).to_sparse(), torch.empty(2, 2, device="meta")):
        with pytest.raises(TensorError, match=r"^x "):
            dispatch("quantize_e4m3", {"x": x, "y_scale": 1.0})


@pytest.mark.parametrize("leading", [(), (2,)])
def test_a_new_size_binds_nothing_and_keeps_nothing(sample, leading, monkeypatch):
    layer, x = sample.prepare(), np.tile(sample.x, (*leading, 70, 1))
    expected = dispatch(layer, {"x": x})
    inputs = [np.ascontiguousarray(x[..., :rows, :]) for rows in range(2, 40)]
    for small in inputs:  # which compiles the kernels for a few rows
        dispatch(layer, {"x": small})
    monkeypatch.delattr("kgen.ir.plan.bind")
    tracemalloc.start()
    try:
        for rows in range(40, 400):
            y = dispatch(layer, {"x": np.ascontiguousarray(x[..., :rows, :])})
            assert_array_equal(y, expected[..., :rows, :])
        del y
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 400_000


def test_a_known_route_checks_every_new_size():
    layer = prepare("matmul_f32", {})
    x, w = (slot.name for slot in layer.op.input_slots)
    for m, k, n in [(4, 5, 6), (7, 3, 2), (1, 3, 2), (3, 1, 1), (0, 3, 2), (3, 0, 2), (2, 2, 2)]:
        a, b = np.arange(m * k, dtype="f4").reshape(m, k), np.arange(k * n, dtype="f4").reshape(k, n)
        for _ in range(2):
            assert_array_equal(dispatch(layer, {x: a, w: b}), a @ b)
            assert_array_equal(dispatch(layer, {w: np.asfortranarray(b), x: a}), a @ b)
    with pytest.raises(TensorError, match="K is 4"):
        dispatch(layer, {x: np.ones((2, 3), "f4"), w: np.ones((4, 2), "f4")})


@pytest.mark.parametrize("name", ["linear_w8a8_dynamic", RESIDUAL])
def test_any_input_may_be_a_constant_or_come_with_the_call(name):
    sample = Sample(name)
    given = sample.constants | sample.tensors
    for constants in ([], [key for key in given if key != "x"], list(given)):
        layer = prepare(name, {key: given[key] for key in constants})
        y = dispatch(layer, {key: value for key, value in given.items() if key not in constants})
        np.testing.assert_allclose(y.astype(float), sample.expected.astype(float), atol=1e-5)


def test_one_scale_may_stand_for_every_row():
    sample = Sample("linear_w8a8_dynamic")
    expected = dispatch(sample.prepare(), sample.tensors | {"x_scale": np.full(6, 0.5, np.float32)})
    assert_array_equal(dispatch(sample.prepare(), sample.tensors | {"x_scale": 0.5}), expected)
    assert_array_equal(dispatch(sample.prepare(x_scale=0.5), {"x": sample.x}), expected)


def test_a_repeated_call_fills_several_given_outputs():
    x = np.random.default_rng(0).standard_normal((4, 32), np.float32)
    layer = prepare("quantize_i8_dynamic", {})
    codes, scales = dispatch(layer, {"x": x})
    out, workspace = (np.zeros_like(codes), np.zeros_like(scales)), np.empty(layer.workspace_bytes({"x": x}), np.uint8)
    with mock.patch.object(layer, "_run_any", side_effect=AssertionError("it took the slow path")):
        assert dispatch(layer, {"x": x}, out=out, workspace=workspace) is out
    assert_array_equal(out[1], np.abs(x).max(axis=1) / np.float32(127))
    assert_array_equal(out[0], np.rint(x / out[1][:, None]))
    with pytest.raises(TensorError):
        dispatch(layer, {"x": x}, out=(codes, codes.view(np.float32)[0, :4]))
