"""Builds small models, and holds lowered ones against the evaluator."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kgen.graph import ops
from kgen.graph.evaluate import evaluate
from kgen.graph.ir import Graph
from kgen.graph.model import Model
from kgen.graph.ports import Port
from kgen.ir import dims


class Net:
    """An ONNX model, written as calls: `net.Relu(x)`. Arrays become initializers, and numbers float32 ones."""

    def __init__(self, opset=21):
        self.opset, self.nodes, self.inputs, self.weights, self.feed = opset, [], [], [], {}

    def input(self, array, name="x", shape=None):
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, shape or array.shape))
        self.feed[name] = array
        return name

    def tensor(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.float32(value) if isinstance(value, float | int) else np.asarray(value)
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op):
        def node(*inputs, outputs=1, **attributes):
            names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, list(map(self.tensor, inputs)), names, **attributes))
            return names[0] if outputs == 1 else names

        return node

    def qdq(self, x, scale, zero_point):
        return self.DequantizeLinear(self.QuantizeLinear(x, scale, zero_point), scale, zero_point)

    def model(self, *outputs):
        graph = helper.make_graph(self.nodes, "net", self.inputs, [onnx.ValueInfoProto(name=n) for n in outputs])
        graph.initializer.extend(self.weights)
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)


class GraphSource:
    def __init__(self, graph):
        self.inputs = {name: Port(node.dtype, node.shape) for name, node in graph.inputs.items()}
        self.outputs = {name: Port(node.dtype, node.shape) for name, node in graph.outputs.items()}
        self._graph = graph

    def graph(self, shapes):
        return self._graph


def graph_of(*outputs, **inputs):
    return Graph(inputs, {f"y{index}": node for index, node in enumerate(outputs)})


def op_names(graph):
    return [node.op for node in graph.nodes if node.op not in ("input", "constant")]


def feed_for(graph, seed=0, size=3):
    """Random inputs, with every symbolic dimension of `size`."""
    rng, feed = np.random.default_rng(seed), {}
    for name, node in graph.inputs.items():
        shape = [size if isinstance(n, dims.Symbolic) else n for n in node.shape]
        if node.dtype.kind in "iu":
            feed[name] = rng.integers(np.iinfo(node.dtype).min, np.iinfo(node.dtype).max, shape, node.dtype, True)
        else:
            feed[name] = rng.normal(size=shape).astype(node.dtype)
    return feed


def assert_close(got, want, tolerance=1e-5):
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        if want[name].dtype.kind in "iub":
            np.testing.assert_array_equal(got[name], want[name], name)
        else:
            a, b = got[name].astype(np.float64), want[name].astype(np.float64)
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=name)


def passed(step, graph, tolerance=0):
    """The graph after a pass, which must have kept its meaning."""
    result, feed = step(graph), feed_for(graph)
    assert_close(evaluate(result, feed), evaluate(graph, feed), tolerance)
    return result


def lowered(graph, feed=None, tolerance=1e-5, targets=("reference", "c")):
    """The steps of a graph, which must give what the evaluator does on each target."""
    feed = feed or feed_for(graph)
    want = evaluate(graph, feed)
    for target in targets:
        model = Model(GraphSource(graph), target)
        assert_close(model.run(feed), want, tolerance)
    return model.plan({name: array.shape for name, array in feed.items()}).program.steps


def grid(scale, zero_point, dtype=np.uint8):
    return ops.constant(scale, np.float32), ops.constant(zero_point, dtype)


def qdq(x, scale, zero_point, dtype=np.uint8):
    pair = grid(scale, zero_point, dtype)
    return ops.dequantize(ops.quantize(x, *pair), *pair)


def weights(shape, scale=2**-6, seed=0):
    codes = np.random.default_rng(seed).integers(-127, 128, shape, np.int8)
    return ops.dequantize(ops.constant(codes), *grid(scale, 0, np.int8))
