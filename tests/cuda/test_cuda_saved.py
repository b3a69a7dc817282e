"""`save`, `load` and copies on a GPU."""

import copy
import gc
import pickle

import numpy as np
import pytest
from layers import Sample
from small_models import stacked_rows

import kgen
from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, load, prepare, save
from kgen.runtime.cuda import backend
from kgen.spec.dtypes import F32


@pytest.mark.parametrize("name", ["linear_w8a8", "linear_q4_0", "conv2d_w8a8"])
def test_packed_weights_are_uploaded_as_they_are(name, tmp_path, monkeypatch):
    op, path = load_op(name), tmp_path / "layer.kgen"
    if not op.yaml_kind:
        constants = sample_inputs(op, dict(B=1, H=2, W=2, C=8, O=8, KH=1, KW=1), read_attributes(op, {}), 0, False)
        tensors = {"x": constants.pop("x")}
    else:
        sample = Sample(name, (1, 20, 64))
        constants, tensors = sample.constants, sample.tensors
    save(path, op, constants, target="cuda")
    expected = dispatch(prepare(op, constants, target="cuda"), tensors)
    with monkeypatch.context() as patch:
        patch.setattr(backend.CudaBackend, "pack", lambda *_: pytest.fail("packed again"))
        layer = load(path)
        np.testing.assert_array_equal(dispatch(layer, tensors), expected)
        copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    del layer
    gc.collect()
    for other in copies:
        np.testing.assert_array_equal(dispatch(other, tensors), expected)
    if name == "linear_w8a8":
        with pytest.warns(kgen.KgenWarning, match="packed for cuda"):
            np.testing.assert_array_equal(dispatch(load(path, target="c"), tensors), expected)


@pytest.mark.parametrize("dtype", [None, F32])
def test_a_layer_shares_its_weights_with_one_that_adds_a_bias_before_rounding(dtype):
    w = kgen.load_format("q8_0").quantize(np.full((20, 64), 127 / 8, np.float32))
    layer, x = prepare("linear_q8_0", {"w": w}, target="cuda"), np.full((3, 64), 100, np.float16)
    bias = (-60000 + 32 * np.arange(20)).astype(dtype.numpy if dtype else np.float16)
    y = dispatch(layer._with_bias(dtype), {"x": x, "bias": bias})
    np.testing.assert_array_equal(y, np.tile(101600 + bias.astype(np.float32), (3, 1)).astype(np.float16))


def test_a_copy_of_a_model_outlives_it():
    sample = stacked_rows()
    model, feed = kgen.compile(sample.proto, target="cuda"), sample.feed(2)
    expected, other = model.run(feed), copy.deepcopy(model)
    del model
    gc.collect()
    np.testing.assert_equal(other.run(feed), expected)
