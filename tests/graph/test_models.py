"""`kgen.compile` as users meet it: shapes, threads, files and mistakes."""

import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graph_kit import Net
from onnx import helper

import kgen
from kgen.graph import loading

SHARED = Path(__file__).parents[3] / "shared"
RNG = np.random.default_rng(0)


def compiled(model):
    return kgen.compile(model, target="c")


def encoder():
    """With an exporter's shape arithmetic, and positions that depend on the sequence's length."""
    net = Net(17)
    ids = net.input(np.zeros((1, 1), np.int64), "ids", ["batch", "seq"])
    shape = net.Shape(ids)
    positions = net.Range(np.int64(0), net.Gather(shape, np.int64(1)), np.int64(1))
    x = net.Add(net.Gather(RNG.random((30, 8), "f4"), ids), net.Gather(RNG.random((16, 8), "f4"), positions))
    x = net.MatMul(x, net.DequantizeLinear(RNG.integers(-9, 9, (8, 8), np.int8), 0.1))
    heads = net.Transpose(net.Reshape(x, net.Concat(shape, np.int64([2, -1]), axis=0)), perm=[0, 2, 1, 3])
    return net.model(net.Softmax(net.MatMul(heads, net.Transpose(heads, perm=[0, 1, 3, 2]))))


def assert_as_onnx_runtime(model, proto, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (want,) = onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)
    np.testing.assert_allclose(*model.run(feed).values(), want, atol=1e-5, strict=True)


def test_new_sizes_prepare_nothing_again(monkeypatch):
    model = compiled(proto := encoder())
    monkeypatch.delattr(loading, "packed_step")
    for shape in [(1, 1), (3, 16), (2, 5), (1, 1)]:
        assert_as_onnx_runtime(model, proto, {"ids": RNG.integers(0, 30, shape)})
    assert next(iter(model.run({"ids": np.zeros((0, 3), np.int64)}).values())).shape == (0, 2, 3, 3)


def test_threads_share_a_model():
    model = compiled(encoder())
    feeds = [{"ids": RNG.integers(0, 30, (2, 1 + index % 5))} for index in range(40)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(model.run, feeds))
    np.testing.assert_equal(results, [model.run(feed) for feed in feeds])


@pytest.mark.parametrize("shapes", [((3, 9), (3, 9)), ((1, 9), (3, 9)), ((3, 2), (1, 2))])
def test_sizes_that_break_an_assumption_still_run(shapes):
    net = Net()
    a, b = (net.input(RNG.random(s, "f4"), n, [f"{n}_rows", "width"]) for s, n in zip(shapes, "ab", strict=True))
    proto = net.model(net.Slice(net.Add(a, b), *np.int64([[1], [6], [1]])))
    assert_as_onnx_runtime(compiled(proto), proto, net.feed)


@pytest.mark.parametrize("size", [7, 8, 1])
def test_windows_follow_a_symbolic_image(size):
    net = Net()
    x = net.input(RNG.random((1, 2, size, size + 3), "f4"), shape=[1, 2, "height", "width"])
    y = net.Conv(x, RNG.random((3, 2, 3, 2), "f4"), strides=[2, 2], auto_pad="SAME_UPPER")
    y = net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1)
    proto = net.model(net.Resize(y, None, np.float32([1, 1, 2, 1.5]), mode="linear"))
    assert_as_onnx_runtime(compiled(proto), proto, net.feed)


def test_outputs_are_new_arrays_and_inputs_may_be_any_view():
    net = Net()
    x = net.input(np.arange(12, dtype="f4").reshape(3, 4).T[::-1])
    y, constant = net.Relu(x), net.tensor(np.int64([4]))
    outputs = compiled(net.model(x, y, twin := net.Identity(y), constant)).run(net.feed)
    np.testing.assert_equal(outputs, {x: net.feed[x], y: net.feed[x], twin: net.feed[x], constant: [4]})
    assert not np.shares_memory(outputs[x], net.feed[x]) and not np.shares_memory(outputs[y], outputs[twin])


def test_names_never_reach_an_op():
    net, name = Net(), 'x */ "; {{ 7 }}\n#include <é>'
    y = net.Relu(net.input(np.float32([-1, 2]), name), name=name)
    model = compiled(net.model(y))
    assert model.run(net.feed)[y].tolist() == [0, 2]
    assert "include" not in repr([step.op for step in model.plan({name: (2,)}).program.steps])


def test_unsorted_nodes_listed_initializers_functions_and_fixed_branches():
    net = Net()
    body = [helper.make_node("LeakyRelu", ["a"], ["b"])]
    body[0].attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    y = net.Leak(net.Mul(net.input(np.float32([-1, 2])), 3), alpha=0.5, domain="mine")
    branch = helper.make_graph([helper.make_node("Neg", [y], ["n"])], "b", [], [onnx.ValueInfoProto(name="n")])
    z = net.If(np.True_, then_branch=branch, else_branch=onnx.GraphProto())
    net.nodes.reverse()
    net.inputs.append(helper.make_tensor_value_info("c0", 1, []))
    model = net.model(z)
    model.functions.append(helper.make_function("mine", "Leak", ["a"], ["b"], body, model.opset_import, ["alpha"]))
    assert compiled(model).run(net.feed)[z].tolist() == [1.5, -6]


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, r"needs 'ids' \(int64\[batch, seq\]\)"),
        ({"idz": [[1]]}, "no input 'idz'.*ids"),
        ([[1]], "given by name"),
        ({"ids": np.ones((1, 2), "f4")}, r"float32\[1, 2\]; expected int64"),
        ({"ids": [1, 2]}, r"expected int64\[batch, seq\]"),
        ({"ids": [[1, 30]]}, "holds 30, but indexes a table of 30"),
        ({"ids": np.ones((1, 17), np.int64)}, "index 16 is outside a table of 16"),
    ],
)
def test_bad_inputs_are_named(feed, message):
    with pytest.raises(kgen.KgenError, match=message):
        compiled(encoder()).run(feed)


def test_all_unsupported_nodes_are_named_at_once():
    net = Net()
    x = net.input(np.float32([1]))
    y = net.Relu(net.Mystery(net.Det(x, name="first"), name="second", domain="mine"))
    z = net.BatchNormalization(x, x, x, x, x, training_mode=1, name="third")
    with pytest.raises(kgen.KgenError, match=r"(?s)'first' \(Det.*'second' \(mine.Mystery.*'third'.*training"):
        compiled(net.model(y, z))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net, x: net.Add(x, "nowhere"), "nothing makes the tensor 'nowhere'"),
        (lambda net, x: net.Add(x, "t0_0"), "depends on itself"),
        (lambda net, x: net.MatMul(x, np.ones((4, 2), "f4"), name="fc"), r"'fc' \(MatMul\).*cannot be multiplied"),
        (lambda net, x: net.Add(x, np.int8(1)), "differ in type"),
        (lambda net, x: net.QuantizeLinear(x, np.ones(2, "f4"), axis=1), "does not fit axis 1"),
        (lambda net, x: net.Reshape(x, net.Cast(x, to=7)), "depends on the values"),
        (lambda net, x: net.Expand(x, np.int64([2**30, 2**30, 1, 1])), "elements"),
        (lambda net, x: net.Gather(x, np.int64([0, 2])), "an index lies outside"),
    ],
)
def test_an_inconsistent_model_is_refused(build, message):
    net = Net()
    with pytest.raises(kgen.KgenError, match=message):
        compiled(net.model(build(net, net.input(np.ones((2, 3), "f4")))))


def test_a_damaged_file_is_refused_or_runs(tmp_path):
    whole, path = encoder().SerializeToString(), tmp_path / "model.onnx"
    for length in range(0, len(whole) - 30, 41):
        path.write_bytes(whole[:length])
        with pytest.raises(kgen.KgenError, match=r"model\.onnx.*cut short"):
            compiled(path)
    refused = 0
    for place in (*range(0, 700, 3), *range(len(whole) - 150, len(whole))):
        path.write_bytes(whole[:place] + bytes([RNG.integers(256)]) + whole[place + 1 :])
        try:
            compiled(path).run({"ids": [[1, 2]]})
        except kgen.KgenError:
            refused += 1
    assert refused > 200


def test_external_data_must_lie_in_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, data, feed = folder / "model.onnx", folder / "weights.bin", {"ids": [[1, 2]]}
    proto = encoder()
    expected = compiled(proto).run(feed)
    onnx.save(proto, path, save_as_external_data=True, location=data.name, size_threshold=64)
    np.testing.assert_equal(compiled(path).run(feed), expected)

    (links := tmp_path / "snapshot").mkdir()
    for file in (path, data):
        (links / file.name).symlink_to(file)
    np.testing.assert_equal(compiled(links / path.name).run(feed), expected)

    with pytest.raises(kgen.KgenError, match="pass the model's path"):
        compiled(proto := onnx.load(path, load_external_data=False))
    (outside := tmp_path / "outside.bin").write_bytes(data.read_bytes())
    (folder / "link.bin").symlink_to(outside)
    (folder / "short.bin").write_bytes(b"123")
    for location in ("../outside.bin", str(outside), "link.bin", "short.bin", "none.bin"):
        next(tensor for tensor in proto.graph.initializer if tensor.external_data).external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        message = {"short.bin": "cut short", "none.bin": "missing"}.get(location, "outside the model's folder")
        with pytest.raises(kgen.KgenError, match=message):
            compiled(path)


@pytest.mark.skipif(not (SHARED / "run_cases.py").exists(), reason="needs the shared cases")
def test_the_shared_cases_pass_on_the_reference():
    folders = [SHARED / "cases" / name for name in ("faults", "models", "qonnx_zoo")]
    command = [sys.executable, SHARED / "run_cases.py", *folders, "--target", "reference"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def large_model():
    """Its two inputs are assumed to have equally many rows, so a second input of one row needs another graph."""
    net, w = Net(), np.random.default_rng(0).normal(size=(1100, 1024)).astype(np.float32)
    x, z = net.input(w[:2, :1].repeat(1100, 1), shape=["N", 1100]), net.input(w[:1], "z", ["M", 1024])
    return net.model(net.Add(net.MatMul(x, w), z)), net.feed, net.feed["x"] @ w + w[:1]


@pytest.mark.parametrize("is_external", [False, True])
def test_only_packed_weights_are_kept_and_the_file_is_read_again_when_needed(tmp_path, is_external):
    model, feed, want = large_model()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external)
    kgen.compile(tmp_path / "m.onnx", target="reference")  # for what it imports
    tracemalloc.start()
    compiled = kgen.compile(tmp_path / "m.onnx", target="reference")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.1 * 1100 * 1024 * 4
    for path in tmp_path.iterdir():
        path.unlink()
    for each in (compiled, pickle.loads(pickle.dumps(compiled))):
        np.testing.assert_allclose(*each.run(feed).values(), want, atol=1e-3)


def test_a_file_that_was_overwritten_is_never_mixed_with_the_packed_weights(tmp_path):
    model, feed, _ = large_model()
    onnx.save(model, tmp_path / "m.onnx")
    compiled = kgen.compile(tmp_path / "m.onnx", target="reference")
    model.graph.initializer[0].raw_data = bytes(1100 * 1024 * 4)
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(kgen.KgenError, match="was overwritten after it was compiled"):
        compiled.run(feed)


def test_a_model_may_be_bytes_and_tells_its_outputs():
    net = Net()
    x = net.input(np.ones((2, 3), np.float32), shape=["N", 3])
    compiled = kgen.compile(net.model(net.Concat(x, x, axis=0)).SerializeToString(), target="reference")
    assert list(map(str, compiled.outputs.values())) == ["float32[2*N, 3]"]
    with pytest.raises(kgen.KgenError, match="is not an ONNX file"):
        kgen.compile(b"\xff\xff")
