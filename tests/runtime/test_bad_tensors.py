"""A bad call names the tensor, what came and what was expected, and no kernel runs."""

import re
from pathlib import Path

import numpy as np
import pytest
from layers import Sample

from kgen import KgenError
from kgen.errors import TargetError, TensorError
from kgen.runtime import dispatch, prepare
from kgen.runtime.memory import HostMemory

RESIDUAL = Path(__file__).parents[2] / "examples/residual_gelu.yaml"
X = np.zeros((6, 64), np.uint8)


@pytest.fixture(autouse=True)
def no_kernel_runs(monkeypatch):
    monkeypatch.setattr(HostMemory, "run", lambda *_: pytest.fail("a kernel was given a bad call"))


@pytest.fixture(scope="module")
def sample():
    return Sample("linear_w8a8")


@pytest.fixture(scope="module")
def layer(sample):
    return sample.prepare()


def refused(message, kind=TensorError):
    return pytest.raises(kind, match=re.escape(message))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"w": np.zeros((20, 64), np.uint8)}, "w is u8[20, 64]; expected i8"),
        ({"w": np.zeros(64, np.int8)}, "w has the shape [64]; expected [N, K]"),
        ({"w": None}, "w is a NoneType; expected an array"),
        ({"w": "w.npy"}, "w is a str; expected an array"),
        ({"w": [[1, 2], [3]]}, "w is not an array"),
        ({"w_scale": np.ones(64, np.float32)}, "w_scale has the shape [64] ([N]); expected N to be 20"),
        ({"w_scale": np.ones(20, np.complex64)}, "w_scale is complex64[20]; expected f32"),
        ({"x_scale": 0.0}, "x_scale holds 0.0; a scale must be finite and not 0"),
        ({"y_scale": float("nan")}, "y_scale holds nan; a scale must be finite"),
        ({"y_scale": 1e60}, "y_scale holds inf; a scale must be finite"),
        ({"x_zero_point": 256}, "x_zero_point holds 256, which u8 cannot hold"),
        ({"x_zero_point": 1.5}, "x_zero_point holds 1.5, which u8 cannot hold"),
        ({"bias": np.zeros(19, np.int32)}, "bias has the shape [19], so N is 19; w makes it 20"),
        ({"bias": np.full(20, 0.25)}, "bias holds 0.25, which i32 cannot hold"),
        ({"w_scales": 1.0}, "has no tensor 'w_scales'. Did you mean 'w_scale'?"),
    ],
)
def test_a_bad_constant(sample, changed, message):
    with refused(message):
        sample.prepare(**changed)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"x": X.astype(np.float32)}, "x is f32[6, 64]; expected u8"),
        ({"x": X.astype(np.int8)}, "x is i8[6, 64]; expected u8"),
        ({"x": X[:, :63]}, "w has the shape [20, 64], so K is 64; x makes it 63"),
        ({"x": X.T}, "K is 64; x makes it 6"),
        ({"x": X[:0, :63]}, "K is 64; x makes it 63"),
        ({"x": np.uint8(1)}, "x has the shape []; expected [M, K]"),
        ({"x": np.broadcast_to(X[0], (2**31, 64))}, "an axis of 2147483648; the limit is"),
        ({"x": object()}, "x is a object; expected an array"),
        ({"X": X}, "has no tensor 'X'"),
        ({0: X}, "has no tensor 0"),
        ({}, "linear_w8a8 needs x"),
        ({"x": X, "x_scale": 1.0}, "x_scale was given to prepare already"),
        (X, 'tensors are given by name, as in {"x": x}, not as a ndarray'),
    ],
)
def test_a_bad_input(layer, tensors, message):
    for call in (layer.workspace_bytes, lambda given: dispatch(layer, given)):
        with refused(message):
            call(tensors)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.empty((6, 21), np.uint8), "out is u8[6, 21]; y is u8[6, 20]"),
        (np.empty((6, 20), np.int8), "out is i8[6, 20]; y is u8[6, 20]"),
        (read_only(np.empty((6, 20), np.uint8)), "out is read-only"),
        (np.lib.stride_tricks.as_strided(np.empty(20, np.uint8), (6, 20), (0, 1)), "out is a broadcast view"),
        ([[0] * 20] * 6, "out is a list; expected an array"),
        ((X, X), "out must be (y)"),
    ],
)
def test_a_bad_output(layer, out, message):
    with refused(message):
        dispatch(layer, {"x": X}, out=out)


def test_a_bad_workspace():
    sample = Sample("linear_q8_0_a8")
    layer = sample.prepare()
    size = layer.workspace_bytes(sample.tensors)
    assert size > 0
    memory = np.zeros(2 * size + 4096, np.uint8)
    inside = memory[: sample.x.nbytes].view(np.float32).reshape(sample.x.shape)
    for x, workspace, message in [
        (sample.x, memory[: size - 1], f"workspace has {size - 1} bytes; this call needs {size}"),
        (sample.x, memory[::2], "workspace must be contiguous"),
        (sample.x, read_only(memory.copy()), "workspace must be contiguous and writable"),
        (inside, memory, "workspace shares memory with x"),
    ]:
        with refused(message):
            dispatch(layer, {"x": x}, workspace=workspace)


def test_weights_that_are_not_whole_blocks():
    with pytest.raises(TensorError, match=r"^w\b.*143.*144"):
        prepare("linear_q4_k", {"w": np.zeros((4, 143), np.uint8)})


def test_activations_of_a_type_that_the_op_does_not_list():
    sample = Sample("linear_q8_0")
    with refused("x is float64[6, 64]; expected f32 or f16 or bf16"):
        dispatch(sample.prepare(), {"x": sample.x.astype(np.float64)})


def test_an_extra_input_must_have_the_rows_of_x():
    sample = Sample(RESIDUAL)
    with refused("skip has the shape [5, 20], so M is 5; x makes it 6"):
        dispatch(sample.prepare(), sample.tensors | {"skip": sample.tensors["skip"][:5]})


def test_a_missing_constant(sample):
    constants = {name: value for name, value in sample.constants.items() if name != "w_scale"}
    with refused("linear_w8a8 needs w_scale"):
        dispatch("linear_w8a8", constants | {"x": X})


def test_a_bad_op_target_or_attribute(sample, layer):
    with refused("Did you mean 'linear_w8a8'?", KgenError):
        prepare("linear_w8a", sample.constants)
    with refused("an op is a name or a spec's path, not a dict", KgenError):
        dispatch(sample.constants, {"x": X})
    with refused("there is no target 'gpu'. The targets are c, ", TargetError):
        sample.prepare("gpu")
    with refused("prepare it again for reference", TargetError):
        dispatch(layer, {"x": X}, target="reference")
    with refused("linear_w8a8 takes no attributes, but was given stride", KgenError):
        prepare("linear_w8a8", sample.constants, stride=2)
