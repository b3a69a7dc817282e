"""Copies and pickles of layers and models own what they run on."""

import copy
import gc
import pickle

import numpy as np
import onnx
import pytest
from graph.graph_kit import Net
from layers import Sample
from small_models import stacked_rows

import kgen
from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare


def copies_of(original):
    return [copy.deepcopy(original), *(pickle.loads(pickle.dumps(original, protocol)) for protocol in (2, 5))]


def check_copies(op, constants, tensors, target, **attributes):
    layer = prepare(op, constants, target=target, **attributes)
    layer = layer.pinned(layer.candidates(tensors)[0])
    expected = dispatch(layer, tensors)
    copies = copies_of(layer)
    for array in (*constants.values(), *layer.layers[0].packed.arrays.values()):
        if isinstance(array, np.ndarray) and array.flags.writeable:
            array[...] = 1
    del layer
    gc.collect()
    for other in copies:
        assert dispatch(other, tensors).tobytes() == expected.tobytes()
    return copies


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "c") for name in ("linear_w8a8", "linear_gptq_a8", "dequantize_awq", "requantize_u8")),
        ("linear_w8a8", "reference"),
        ("dequantize_q8_0", "tpc:model"),
    ],
)
def test_a_copy_of_a_layer_that_has_run_outlives_it(name, target):
    sample = Sample(name, (1, 20, 256))
    for other in check_copies(name, sample.constants, sample.tensors, target):
        assert target != "c" or not any(array.ctypes.data % 64 for array in other.layers[0].packed.arrays.values())


def test_a_copy_of_a_convolution_keeps_its_attributes():
    op, attributes = load_op("conv2d_w8a8"), {"padding": [(1, 0), (0, 2)], "stride": (2, 1)}
    arrays = sample_inputs(op, dict(B=1, H=6, W=5, C=8, O=20, KH=3, KW=3), read_attributes(op, attributes), 0, False)
    tensors = {"x": arrays.pop("x")}
    check_copies(op, arrays, tensors, "c", **attributes)


def test_a_pickled_layer_is_refused_where_its_packing_does_not_fit(monkeypatch):
    pickled = pickle.dumps(Sample("linear_w8a8").prepare())
    monkeypatch.setattr("kgen.toolchain.cc.missing_features", lambda isa: ["avx9"])
    with pytest.raises(kgen.KgenError, match="lacks avx9"):
        pickle.loads(pickled)
    monkeypatch.setattr("kgen.runtime.prepared.PACKING_VERSION", 0)
    with pytest.raises(kgen.KgenError, match="packs weights in another way"):
        pickle.loads(pickled)


@pytest.mark.parametrize(("target", "form"), [("c", None), ("reference", "fused")])
def test_a_copy_of_a_model_outlives_it(target, form, monkeypatch):
    sample = stacked_rows()
    model = kgen.compile(kgen.decompose(sample.proto, form) if form else sample.proto, target=target)
    expected, copies, pickled = model.run(sample.feed(2)), copies_of(model), pickle.dumps(model)
    del model
    gc.collect()
    for other in copies:
        np.testing.assert_equal(other.run(sample.feed(2)), expected)
    monkeypatch.setattr(kgen, "__version__", "9")
    with pytest.raises(kgen.KgenError, match="Compile it again"):
        pickle.loads(pickled)


def test_a_stablehlo_model_is_copied_without_its_file(tmp_path):
    pytest.importorskip("jaxlib")
    kind = "tensor<2x!quant.uniform<i8:f32, 0.5:1>>"
    (path := tmp_path / "model.mlir").write_text(
        "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {\n"
        f"%q = stablehlo.uniform_quantize %x : (tensor<2xf32>) -> {kind}\n"
        f"%y = stablehlo.uniform_dequantize %q : ({kind}) -> tensor<2xf32>\n"
        "return %y : tensor<2xf32> }"
    )
    model = kgen.compile(path, target="reference")
    path.unlink()
    for other in copies_of(model):
        assert other.run({"arg0": np.float32([1.1, -2.4])})["result0"].tolist() == [1, -2.5]


def test_a_model_does_not_read_its_external_data_again(tmp_path):
    net = Net()
    x = net.input(np.zeros((1, 3), "f4"), shape=["batch", 3])
    proto = net.model(net.Add(x, net.Constant(value=onnx.numpy_helper.from_array(np.float32([1, 2, 3]), "k"))))
    proto.graph.input[0].type.tensor_type.ClearField("shape")  # so that its graph is built at the first run
    options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, **options)
    model = kgen.compile(tmp_path / "model.onnx", target="reference")
    (tmp_path / "data").write_bytes(bytes(12))
    [y] = model.run({"x": np.zeros((1, 3), "f4")}).values()
    assert y.tolist() == [[1, 2, 3]]
