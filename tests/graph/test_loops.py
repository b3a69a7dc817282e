"""Scan, Loop and the recurrent layers against ONNX Runtime, at lengths that one plan serves."""

import numpy as np
import onnxruntime
import pytest
from graph_kit import Net, assert_close
from onnx import TensorProto, ValueInfoProto, helper

import kgen

RNG = np.random.default_rng(0)


def normal(*shape, size=1.0):
    return (RNG.normal(size=shape) * size).astype(np.float32)


def runtime(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # each thread would quantize its rows of an LSTM's state on a grid of its own
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((output.name for output in model.graph.output), session.run(None, feed), strict=True))


def body(inputs, nodes, outputs):
    """Each node is an op, its inputs and its output."""
    made = [helper.make_node(op, sources.split(), [result], **dict(*more)) for op, sources, result, *more in nodes]
    kinds = dict.fromkeys("ij", (TensorProto.INT64, [])) | dict.fromkeys(("go", "more"), (TensorProto.BOOL, []))
    ports = [helper.make_tensor_value_info(n, *kinds.get(n, (TensorProto.FLOAT, None))) for n in inputs.split()]
    return helper.make_graph(made, "body", ports, [ValueInfoProto(name=name) for name in outputs.split()])


def layer(op, steps, batch, size=5, lengths=False, **attributes):
    net, gates = Net(), {"RNN": 1, "GRU": 3}.get(op, 4) * size
    sides = 1 + (attributes.get("direction") == "bidirectional")
    inputs = [net.input(normal(steps, batch, 7), shape=["T", "B", 7])]
    inputs += [normal(sides, gates, 7), normal(sides, gates, size, size=0.4), normal(sides, 2 * gates)]
    inputs += [net.input(np.int32(RNG.integers(0, steps + 1, batch)), "lengths", ["B"]) if lengths else None]
    inputs += [net.input(normal(sides, batch, size), name, [sides, "B", size]) for name in "hc"[: 1 + ("LSTM" in op)]]
    inputs += [normal(sides, 3 * size)] * ("LSTM" in op)
    if op == "DynamicQuantizeLSTM":
        inputs[1:3] = (RNG.integers(-60, 60, (sides, depth, gates), np.int8) for depth in (7, size))
        inputs += [np.abs(normal(sides, gates, size=0.01)), np.zeros((sides, gates), np.int8)] * 2
        attributes["domain"] = "com.microsoft"
    return net.model(*getattr(net, op)(*inputs, outputs=2 + ("LSTM" in op), hidden_size=size, **attributes)), net.feed


LAYERS = {
    "lstm": ("LSTM", {"direction": "bidirectional"}),
    "lstm of ragged sequences": ("LSTM", {"direction": "bidirectional", "lengths": True, "clip": 1.5}),
    "lstm with coupled gates": ("LSTM", {"input_forget": 1, "activations": ["Sigmoid", "Softsign", "Tanh"]}),
    "quantized lstm": ("DynamicQuantizeLSTM", {}),
    "gru": ("GRU", {"direction": "reverse", "lengths": True}),
    "gru that resets last": ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
    "rnn": ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
}


@pytest.mark.parametrize(
    ("case", "target"), [*((case, "reference") for case in LAYERS), ("lstm", "c"), ("quantized lstm", "c")]
)
def test_a_recurrent_layer_serves_every_length_with_one_plan(case, target):
    op, attributes = LAYERS[case]
    model = layer(op, 1, 1, **attributes)[0]
    compiled, programs = kgen.compile(model, target=target), set()
    for steps, batch in ((6, 3), (1, 2), (9, 1)):
        feed = layer(op, steps, batch, **attributes)[1]
        assert_close(compiled.run(feed), runtime(model, feed), 2e-5)
        programs.add(compiled.plan({name: x.shape for name, x in feed.items()}).program)
    assert len(programs) == 1


def test_a_length_past_the_sequence_is_refused():
    model, feed = layer("GRU", 4, 2, lengths=True)
    for length in (5, -1):
        with pytest.raises(kgen.KgenError, match="index"):
            kgen.compile(model, target="reference").run(feed | {"lengths": np.int32([1, length])})


def scan_model(steps):
    """Its two states trade places, it reads a tensor from outside, and it stacks a state and a row as it came."""
    net = Net()
    x, outside = net.input(normal(3, steps, 4), shape=[3, "T", 4]), net.Exp(net.input(normal(4), "z"))
    nodes = [("Mul", f"row {outside}", "m"), ("Add", "m b", "s"), ("Identity", "a", "t"), ("Identity", "row", "r")]
    graph = body("a b row", [*nodes, ("Identity", "s", "u")], "s t u r")
    settings = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1, 0]}
    made = net.Scan(
        normal(3, 4), net.input(normal(3, 4), "b0"), x, outputs=4, body=graph, num_scan_inputs=1, **settings
    )
    return net.model(*made), net.feed


@pytest.mark.parametrize("target", ["reference", "c"])
def test_scan(target):
    model = scan_model(1)[0]
    compiled = kgen.compile(model, target=target)
    for steps in (4, 7, 1):
        feed = scan_model(steps)[1]
        assert_close(compiled.run(feed), runtime(model, feed))


def test_the_memory_of_a_carried_tensor_does_not_grow_with_the_steps():
    net = Net()
    graph = body("a row", [("Add", "a row", "s")], "s")
    y = net.Scan(net.input(normal(999), "a0"), net.input(normal(2, 1), shape=["T", 1]), body=graph, num_scan_inputs=1)
    compiled = kgen.compile(net.model(y), target="reference")
    assert len({compiled.plan({"a0": (999,), "x": (steps, 1)}).sized.arena_bytes for steps in (2, 5000)}) == 1


GO = ("Identity", "go", "on")
INNER = body("j more p", [("Identity", "more", "still"), ("Sin", "p", "sine")], "still sine")
BRANCHES = {key: body("", [(op, "a", op)], op) for key, op in (("then_branch", "Neg"), ("else_branch", "Exp"))}
BODIES = {
    "indexed": [GO, ("Gather", "x i", "row"), ("Add", "a row", "b"), ("Neg", "b", "y")],
    "growing": [GO, ("Concat", "a a", "b", {"axis": 0}), ("ReduceSum", "a", "y")],
    "ended by its condition": [("Less", "i c0", "on"), ("Cos", "a", "b"), ("Identity", "a", "y")],
    "branching": [GO, ("Less", "i c0", "early"), ("If", "early", "b", BRANCHES), ("Abs", "b", "y")],
    "nested": [GO, ("Loop", "c0 go a", "b", {"body": INNER}), ("Abs", "b", "y")],
}


@pytest.mark.parametrize("case", BODIES)
@pytest.mark.parametrize("is_counted_by_a_value", [False, True])
def test_loop(case, is_counted_by_a_value):
    net = Net()
    net.tensor(np.int64(2))
    x, start = net.input(normal(5, 3), shape=["T", 3]), net.input(normal(3), "start")
    count = net.input(np.array(4), "count") if is_counted_by_a_value else net.Gather(net.Shape(x), np.int64(0))
    model = net.model(*net.Loop(count, np.bool_(True), start, outputs=2, body=body("i go a", BODIES[case], "on b y")))
    assert_close(kgen.compile(model, target="reference").run(net.feed), runtime(model, net.feed))


def looped(net, count, start, *nodes):
    return net.Loop(count, None, start, outputs=2, body=body("i go a", [GO, *nodes, ("Neg", "b", "y")], "on b y"))


AFTER_A_COUNT = {
    "a number in a body": lambda net, x, kept: looped(
        net, np.int64(3), x, ("Add", f"a {net.Cast(net.Size(kept), to=TensorProto.FLOAT)}", "b")
    ),
    "a shape in a body": lambda net, x, kept: looped(
        net, np.int64(3), net.ReduceSum(x), ("Expand", f"a {net.Shape(kept)}", "wide"), ("ReduceSum", "wide", "b")
    ),
    "a step for each": lambda net, x, kept: looped(
        net, net.Size(kept), net.ReduceSum(x), ("Gather", f"{kept} i", "row"), ("Add", "a row", "b")
    )[:1],
    "a count in each step": lambda net, x, kept: looped(
        net, net.Size(kept), net.ReduceSum(x), ("Compress", f"x {net.Less(x, 0.0)}", "few"), ("ReduceSum", "few", "b")
    )[:1],
    "another count": lambda net, x, kept: [net.Compress(kept, net.Greater(kept, 0.5), axis=0)],
}


@pytest.mark.parametrize("case", AFTER_A_COUNT)
def test_what_follows_a_count_also_when_it_is_0(case):
    net = Net()
    x = net.input(normal(3), shape=["T"])
    model = net.model(*AFTER_A_COUNT[case](net, x, net.Compress(x, net.Greater(x, 0.0), axis=0)))
    compiled = kgen.compile(model, target="reference")
    for values in ([1, -1, 0.25], [-1, -2], []):
        assert_close(compiled.run({"x": np.float32(values)}), runtime(model, {"x": np.float32(values)}))


def test_a_loop_that_values_end_is_refused():
    net = Net()
    nodes = [("Sin", "a", "b"), ("Less", "b a", "on")]
    y = net.Loop(np.int64(9), np.bool_(True), net.input(np.float32(1)), body=body("i go a", nodes, "on b"))
    with pytest.raises(kgen.KgenError, match=r"cannot run: 1 Loop\n.*condition depends on the values"):
        kgen.compile(net.model(y))


def test_a_branch_that_a_value_decides_is_compiled_once_for_all_sizes():
    net = Net()
    x = net.input(normal(3), shape=["N"])
    nodes = {"then_branch": ("Concat", "x x", "p", {"axis": 0}), "else_branch": ("Neg", "x", "q")}
    branches = {key: body("", [node], node[2]) for key, node in nodes.items()}
    model = net.model(net.If(net.Greater(net.ReduceSum(x), 0.0), **branches))
    compiled = kgen.compile(model, target="reference")
    for values in ([1, 2], [-1], [3, -9, 1], [4, 4, 4, 4]):
        assert_close(compiled.run({"x": np.float32(values)}), runtime(model, {"x": np.float32(values)}))
    assert (compiled._for_counts.cache_info().misses, compiled._for_shapes.cache_info().misses) == (2, 0)
