"""ONNX nodes at the edges that random draws seldom reach, against NumPy and ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from graph_kit import Net

import kgen

MS = {"domain": "com.microsoft"}
RNG = np.random.default_rng(0)


def ran(net, y, target="c"):
    return kgen.compile(net.model(y), target=target).run(net.feed)[y]


def by_onnx_runtime(net, y):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(net.model(y).SerializeToString(), options).run(None, net.feed)[0]


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        (lambda net, x: net.Relu(x, slope=0.5), "the attribute slope is not supported"),
        (lambda net, x: net.Shrink(x, slope=0.5), "the attribute slope is not supported"),
        (lambda net, x: net.QuickGelu(x, x, beta=1, **MS), "the attribute beta and input 1 are not supported"),
        (lambda net, x: net.Gelu(x, approximate="sigmoid"), "approximate='sigmoid' is not supported"),
        (lambda net, x: net.Pad(x, np.int64([0, 0]), mode="symmetric"), "mode='symmetric' is not supported"),
    ],
)
def test_what_no_converter_reads_is_refused_by_name(node, problem):
    net = Net()
    with pytest.raises(kgen.KgenError, match=f"cannot run: .*\n.*{problem}"):
        ran(net, node(net, net.input(np.float32([1]))))


TRANSFORMS = ["asymmetric", "half_pixel", "half_pixel_symmetric", "align_corners", "tf_half_pixel_for_nn"]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rule", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_resize_takes_onnx_runtimes_pixels_at_any_ratio(transform, rule):
    net = Net()
    x = net.input(np.float32([0]), shape=["size"])
    length = net.Shape(net.input(np.float32([0]), "like", ["length"]))
    y = net.Resize(x, None, None, length, coordinate_transformation_mode=transform, nearest_mode=rule)
    ours, theirs = kgen.compile(net.model(y)), onnxruntime.InferenceSession(net.model(y).SerializeToString())
    for size, length in [(100, 224), (20, 6), (26, 64), (9, 9), *RNG.integers(1, 60, (12, 2))]:
        feed = {"x": np.arange(size, dtype=np.float32), "like": np.zeros(length, np.float32)}
        np.testing.assert_array_equal(ours.run(feed)[y], theirs.run(None, feed)[0], f"{size} to {length}")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_statistics_of_narrow_floats_are_taken_in_float32(dtype):
    x = np.array([[300, 1, 1, 1], [1e-4] * 4, [6e4, 6e4, -6e4, 6e4]], dtype)
    wide, net = x.astype(np.float64), Net()
    net.input(x)
    length = np.linalg.norm(wide, axis=1, keepdims=True)
    _, mean, inverse = net.LayerNormalization("x", np.ones(4, dtype), outputs=3)
    wanted = {
        net.LpNormalization("x"): wide / length,
        net.ReduceLogSum(net.Abs("x"), np.int64([1])): np.log(np.abs(wide).sum(1, keepdims=True)),
        net.Mean("x", "x", "x"): wide,
        mean: wide.mean(1, keepdims=True),
        inverse: (wide.var(1, keepdims=True) + 1e-5) ** -0.5,
    }
    got = kgen.compile(net.model(*wanted)).run(net.feed)
    for name, want in wanted.items():
        assert got[name].dtype == (np.float32 if name in (mean, inverse) else dtype)
        np.testing.assert_allclose(got[name].astype(np.float64), want, rtol=ml_dtypes.finfo(got[name].dtype).eps * 2)


def test_computing_in_float32_costs_a_float16_layer_no_pass():
    net, ones = Net(), np.ones(4, np.float16)
    y = net.MatMul(net.input(np.ones((3, 4), np.float16)), np.eye(4, dtype=np.float16))
    y = net.LeakyRelu(net.BatchNormalization(y, ones, ones, ones, ones))
    assert len(kgen.compile(net.model(y), target="reference").plan({"x": (3, 4)}).program.steps) == 1


def test_a_weighted_loss_is_summed_in_float32():
    net = Net()
    scores = net.input(np.full((300, 2), -300, np.float16))
    y = net.NegativeLogLikelihoodLoss(scores, np.zeros(300, np.int64), np.ones(2, np.float16))
    np.testing.assert_array_equal(ran(net, y, "reference"), np.float16(300), strict=True)


def test_log_sum_exp_of_masked_and_infinite_rows():
    x, net = np.float32([[-np.inf, -np.inf], [1, np.inf], [-np.inf, 500], [np.inf, -np.inf], [np.nan, 1]]), Net()
    y = net.ReduceLogSumExp(net.input(x), np.int64([1]), keepdims=0)
    np.testing.assert_array_equal(ran(net, y), [-np.inf, np.inf, 500, np.inf, np.nan])


def test_integer_powers_are_exact():
    pairs = [(3, 39), (-7, 21), (2, 62), (0, 0), (-1, 2**40 + 1), (0, 128), (-1, -3), (1, -8), (5, -1)]
    (x, exponent), net = np.int64(pairs).T, Net()
    y = net.Pow(net.input(x), net.input(exponent, "exponent"))
    assert ran(net, y).tolist() == [3**39, -(7**21), 2**62, 1, -1, 0, -1, 1, 0]


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_a_running_sum_of_any_length_takes_linear_work(exclusive, reverse):
    net = Net()
    y = net.CumSum(net.input(np.int64([[0]]), shape=[2, "length"]), np.int64(1), exclusive=exclusive, reverse=reverse)
    model, flip = kgen.compile(net.model(y)), -1 if reverse else 1
    for length in (0, 1, 7, 8, 9, 513, 40_000, 300_000):
        x = RNG.integers(2**40, size=(2, length))
        np.testing.assert_array_equal(model.run({"x": x})[y], x[:, ::flip].cumsum(1)[:, ::flip] - exclusive * x)
    plan = model.plan({"x": x.shape})
    assert sum(np.prod(view.shape) for step in plan.program.steps for view in step.views.values()) < 30 * x.size


def on_axis(net, x, size, axis):
    scale, zero_point = np.float32(2.0 ** RNG.integers(-3, 0, size)), np.int8(RNG.integers(-3, 3, size))
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero_point, axis=axis), scale, zero_point, axis=axis)


READERS = {
    "matmul": lambda net, x: net.MatMul(x, on_axis(net, np.float32(RNG.integers(-4, 4, (4, 4))), 4, 1)),
    "conv": lambda net, x: net.Conv(x, on_axis(net, np.float32(RNG.integers(-4, 4, (4, 4, 1, 1))), 4, 0)),
    "pool": lambda net, x: net.MaxPool(x, kernel_shape=[2, 2], pads=[1, 1, 0, 0]),
    "reduce": lambda net, x: net.Add(x, net.ReduceSum(x, np.int64([1, 2]))),
    "expand": lambda net, x: net.Expand(net.ReduceMax(x, np.int64([1, 3])), np.int64([4, 4, 4, 4])),
}


@pytest.mark.parametrize("reader", READERS)
def test_grids_may_run_along_any_axis(reader):
    for before, after in itertools.product(range(4), repeat=2):
        net = Net()
        x = net.input(np.float32(RNG.integers(-32, 32, (4, 4, 4, 4)) / 8), shape=["batch", 4, 4, 4])
        y = on_axis(net, READERS[reader](net, on_axis(net, x, 4, before)), 4, after)
        got = ran(net, y, "c" if (before, after) == (2, 1) else "reference")
        np.testing.assert_array_equal(got, by_onnx_runtime(net, y), f"axes {before} and {after}")


def test_blocks_of_a_symbolic_batch_and_a_scale_given_at_run_time():
    net, scale = Net(), np.float32([[0.5, 0.25], [1, 2]])
    x, step = net.input(np.float32(RNG.integers(-9, 9, (2, 4))), shape=["batch", 4]), net.input(np.float32([2]), "step")
    y = net.Add(net.DequantizeLinear(net.QuantizeLinear(x, scale, block_size=2), scale, block_size=2), 0.5)
    y = net.Add(y, net.Cast(net.QuantizeLinear(np.float32([7]), step), to=1))
    np.testing.assert_array_equal(ran(net, y, "reference"), by_onnx_runtime(net, y))


def test_a_bias_whose_scale_is_given_at_run_time():
    net, zero = Net(), np.uint8(0)
    x, scale = net.input(np.uint8([[1, 2]])), net.input(np.array(0.5, np.float32), "scale")
    y = net.QGemm(x, scale, zero, np.uint8([[3], [4]]), 0.25, zero, np.array(5, np.int32), alpha=2.0, **MS)
    assert ran(net, y, "reference").tolist() == [[4]]


@pytest.mark.parametrize(("start", "end", "step"), [(-9, 0, 1), (2**62, 2, 1), (1, 2**62, -1)])
def test_a_slice_of_a_symbolic_axis_may_be_empty_at_any_size(start, end, step):
    net = Net()
    y = net.Slice(net.input(np.ones(5, np.float32), shape=["n"]), *np.int64([[start], [end], [0], [step]]))
    assert ran(net, y, "reference").shape == (0,)
