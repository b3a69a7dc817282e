"""Attention and RoPE that an exporter spelled out, caches that stay in place, and weights that stay packed."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from graph_kit import Net, assert_close

import kgen
from kgen.graph.evaluate import evaluate
from kgen.graph.model import open_source

MICROSOFT = "com.microsoft"
LOWEST = np.finfo(np.float32).min
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def runtime(proto, feed):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def kinds(model, feed):
    return [step.op.name for step in model.plan({name: x.shape for name, x in feed.items()}).program.steps]


def spelled_attention(form):
    """Some rows see no key, and each of q, k and v has a NaN in a head of its own."""
    net, seen = Net(), rng.random((2, 1, 5, 6)) < 0.6
    seen[:, :, 1], seen[..., 0, 2], seen[..., 2, 0] = False, False, True
    arrays = normal(2, 4, 5, 8), normal(2, 2, 6, 8), normal(2, 2, 6, 8)
    arrays[0][0, 0, 2, 3] = arrays[1][1, 0, 2, 3] = arrays[2][1, 1, 2, 3] = np.nan
    q, k, v = (net.input(array, name) for array, name in zip(arrays, "qkv", strict=True))
    k, v = (net.Expand(net.Unsqueeze(x, np.int64([2])), np.int64([2, 2, 2, 6, 8])) for x in (k, v))
    k, v = (net.Reshape(x, np.int64([2, 4, 6, 8])) for x in (k, v))
    k, fill = net.Transpose(k, perm=[0, 1, 3, 2]), -np.inf if "inf" in form else float(LOWEST)
    x = net.MatMul(net.Mul(q, 0.6), net.Mul(0.5, k)) if "both" in form else net.Div(net.MatMul(q, k), 3.0)
    x = net.Mul(net.Tanh(net.Div(x, 2.0)), 2.0) if "capped" in form else x
    if "where" in form:
        x = net.Where(net.input(~seen, "hidden"), fill, x)
    else:
        x = net.Add(x, net.input(np.float32(np.where(seen, normal(*seen.shape), fill)), "mask"))
    p = net.Softmax(x, axis=-1)
    p = net.Where(net.IsNaN(p), 0.0, p) if "guard" in form else p
    return net.model(net.MatMul(p, v)), net.feed


@pytest.mark.parametrize("target", ["reference", "c"])
@pytest.mark.parametrize("form", ["add", "add inf", "add inf both guard", "where capped", "where inf"])
def test_spelled_attention_is_fused_and_keeps_its_nan(form, target):
    proto, feed = spelled_attention(form)
    model = kgen.compile(proto, target=target)
    assert "attention" in kinds(model, feed) and "contraction" not in kinds(model, feed)
    assert_close(model.run(feed), evaluate(open_source(proto).graph({n: x.shape for n, x in feed.items()}), feed))


def test_attention_whose_weights_are_an_output_stays_spelled_out():
    net = Net()
    q, k, v = (net.input(normal(2, 4, 4), name) for name in "qkv")
    p = net.Softmax(net.MatMul(q, k), axis=-1)
    assert "attention" not in kinds(kgen.compile(net.model(net.MatMul(p, v), p), target="reference"), net.feed)


@pytest.mark.parametrize("form", ["repeated", "unequal", "halves"])
def test_spelled_rope_is_fused_only_if_both_halves_turn_alike(form):
    net = Net()
    x, angles = net.input(normal(2, 3, 5, 8)), net.input(normal(2, 1, 5, 4), "angles")
    first, second = net.Split(x, axis=-1, num_outputs=2, outputs=2)
    if form != "halves":
        angles = net.Concat(angles, angles if form == "repeated" else net.Neg(angles), axis=-1)
    cos, sin = net.Cos(angles), net.Sin(angles)
    if form == "halves":
        halves = net.Sub(net.Mul(first, cos), net.Mul(second, sin)), net.Add(net.Mul(first, sin), net.Mul(second, cos))
        y = net.Concat(*halves, axis=-1)
    else:
        y = net.Add(net.Mul(x, cos), net.Mul(net.Concat(net.Neg(second), first, axis=-1), sin))
    model = kgen.compile(proto := net.model(y), target="reference")
    assert ("reduce" in kinds(model, net.feed)) == (form != "unequal")
    assert_close(model.run(net.feed), runtime(proto, net.feed))


def cached_layer(form):
    net = Net(24)
    x = net.input(normal(1, 1, 32), shape=["batch", "new", 32])
    pasts = [net.input(normal(1, 2, 1, 16), f"past.{name}", ["batch", 2, "past", 16]) for name in "kv"]
    lengths = net.input(np.int32([0]), "lengths", ["batch"])
    if form == "appended":
        y, *presents = net.Attention(x, x, net.Neg(x), None, *pasts, q_num_heads=2, kv_num_heads=2, outputs=3)
    elif form.startswith("grouped"):
        total = net.Cast(net.Shape(net.input(np.int32([0]), "mask", ["total"])), to=6)
        total = net.ReduceMax(lengths) if form == "grouped by value" else total
        settings = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1, "domain": MICROSOFT, "outputs": 3}
        inputs = x, x, net.Neg(x), *pasts, net.Sub(lengths, np.int32(1)), total, normal(9, 8), normal(9, 8)
        y, *presents = net.GroupQueryAttention(*inputs, **settings)
    else:
        rows = net.Transpose(net.Reshape(x, np.int64([0, 0, 2, 16])), perm=[0, 2, 1, 3])
        ends = net.Cast(lengths, to=7)
        starts = net.Sub(ends, net.Shape(x, start=1, end=2))
        presents = [net.TensorScatter(past, rows, starts) for past in pasts]
        y = net.Attention(rows, *presents, None, None, None, ends)
    for present, name in zip(presents, "kv", strict=True):
        net.Identity(present)
        net.nodes[-1].output[0] = f"present.{name}"
    return net.model(y, "present.k", "present.v"), y


def step_feed(model, start, end):
    feed = {"x": normal(1, end - start, 32), "lengths": np.int32([end]), "mask": np.ones(end, np.int32)}
    return {name: array for name, array in feed.items() if name in model.inputs}


@pytest.mark.parametrize("target", ["reference", "c"])
@pytest.mark.parametrize("form", ["appended", "grouped", "grouped by value", "scattered"])
def test_a_cache_in_place_is_written_with_no_copy_at_every_length(form, target):
    proto, y = cached_layer(form)
    model = kgen.compile(proto, target=target, in_place={"past.*": "present.*"})
    assert list(model.outputs) == [y] and list(model.inputs) == [port.name for port in proto.graph.input]
    cache = {f"past.{name}": np.zeros((1, 2, 7, 16), np.float32) for name in "kv"}
    past = {name: array[:, :, : 7 * (form == "scattered")].copy() for name, array in cache.items()}
    for start, end in ((0, 3), (3, 4), (4, 7)):
        feed = step_feed(model, start, end)
        want = runtime(proto, feed | past)
        past = {name: want.pop(name.replace("past", "present")) for name in past}
        assert_close(model.run(feed | cache, past_length=start), want)
        assert_close(*({name: array[:, :, :end] for name, array in each.items()} for each in (cache, past)))
        assert model._last.graph is model._general
    assert "copy" not in [step.op.name for step in model._last.program.steps]
    kept = {name: array.copy() for name, array in cache.items()}
    with pytest.raises(kgen.KgenError, match=r"room for 7 positions, not 8|out of range|outside|table of 7"):
        model.run(step_feed(model, 7, 8) | cache, past_length=7)
    assert_close(cache, kept, 0)


def test_in_place_says_what_does_not_fit():
    proto, y = cached_layer("appended")
    for pairs, message in (
        ({"pats.*": "present.*"}, "has no input 'pats"),
        ({"past.*": "presents.*"}, "has no output 'presents.k'"),
        ({"past.*": "present.k"}, "pairs an input's name"),
        ({"past.k": y}, "cannot take the place of 'past.k'"),
    ):
        with pytest.raises(kgen.KgenError, match=message):
            kgen.compile(proto, target="reference", in_place=pairs)
    model = kgen.compile(proto, target="reference", in_place={"past.*": "present.*"})
    feed = step_feed(model, 0, 1) | {f"past.{name}": normal(1, 2, 4, 16) for name in "kv"}
    with pytest.raises(kgen.KgenError, match="past_length must say"):
        model.run(feed)
    with pytest.raises(kgen.KgenError, match=r"'past\.k' is updated in place"):
        model.run(feed | {"past.k": normal(1, 2, 8, 16)[:, :, :4]}, past_length=0)


def test_a_slice_of_the_last_few_rows_serves_every_length():
    net = Net()
    x, new = net.input(normal(7), shape=["all"]), net.input(normal(3), "new", ["new"])
    y = net.Add(net.Slice(x, net.Neg(net.Shape(new)), np.int64([2**62])), new)
    model = kgen.compile(net.model(y), target="reference")
    assert_close(model.run(net.feed), {y: net.feed["x"][-3:] + net.feed["new"]})
    assert model._last.graph is model._general


def test_nbits_weights_stay_as_they_are_stored_and_join_their_norm():
    net = Net()
    x = net.RMSNormalization(net.input(normal(2, 3, 64)), normal(64))
    settings = {"K": 64, "N": 8, "block_size": 32, "domain": MICROSOFT}
    ys = [net.MatMulNBits(x, rng.integers(0, 256, (8, 2, 16), np.uint8), normal(8, 2), **settings) for _ in "qkv"]
    net.opset = 23
    model = kgen.compile(proto := net.model(*ys))
    [step] = model.plan({"x": (2, 3, 64)}).program.steps
    assert step.op.prologue and [len(w.format.parts) for w in step.op.weights] == [2, 2, 2]
    assert_close(model.run(net.feed), runtime(proto, net.feed), 1e-4)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_tied_embedding_in_a_file_is_packed_once(is_external, tmp_path):
    net, settings = Net(), {"block_size": 32, "domain": MICROSOFT}
    codes, scales = net.tensor(rng.integers(0, 256, (40, 2, 16), np.uint8)), net.tensor(normal(40, 2))
    ids = net.input(np.int64([[3, 39, 0]]))
    x = net.GatherBlockQuantized(net.Reshape(codes, np.int64([40, 32])), ids, scales, **settings)
    proto = net.model(net.MatMulNBits(x, codes, scales, K=64, N=40, **settings))
    want = runtime(proto, net.feed)
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=is_external, size_threshold=100)
    model = kgen.compile(path)
    path.unlink()
    assert "shared_rows" in kinds(model, net.feed)
    assert_close(pickle.loads(pickle.dumps(model)).run(net.feed), want, 1e-3)


def test_bnb4_weights_can_be_multiplied_untransposed():
    results = []
    for transposes, width in ((1, 32), (0, 4)):
        net, settings = Net(), {"K": 32, "N": 4, "block_size": 16, "quant_type": 1, "transB": transposes}
        codes, scales = np.arange(64, dtype=np.uint8) * 7, np.arange(1, 9, dtype=np.float32)
        y = net.MatMulBnb4(net.input(np.eye(width, dtype=np.float32)), codes, scales, domain=MICROSOFT, **settings)
        results.append(kgen.compile(net.model(y), target="reference").run(net.feed)[y])
    np.testing.assert_allclose(results[0].T, results[1], 1e-6)


def test_dequantized_experts_reach_the_format_kernels():
    net, codes, scales = Net(29), rng.integers(-8, 8, (3, 64, 5), np.int8), normal(3, 2, 5)
    x, ids = normal(4, 64), rng.integers(0, 3, (4, 2))
    y = net.GroupedMatMul(net.input(x), net.DequantizeLinear(codes, scales, axis=1, block_size=32), net.input(ids, "i"))
    model = kgen.compile(net.model(y))
    assert model.plan({"x": x.shape, "i": ids.shape}).program.steps[-1].op.w.format
    want = np.einsum("tk,tskn->tsn", x, (codes * scales.repeat(32, 1))[ids])
    assert_close(model.run(net.feed), {y: want}, 1e-4)
