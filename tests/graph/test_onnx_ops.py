"""The ONNX front end against outside oracles: ONNX's own node tests, and ONNX Runtime."""

import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from graph_kit import Net, assert_close
from onnx.backend.test.loader import load_model_tests

import kgen

MS = {"domain": "com.microsoft"}
RNG = np.random.default_rng(0)

QUANTIZATION = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
QUANTIZATION |= {"QLinearMatMul", "QLinearConv", "MatMulInteger", "ConvInteger"}
TYPES = ("float32", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64")
FAMILIES = (
    "add|argm|attention_4d(_causal|_gqa)?$|averagepool_[12]d|batchnorm_e.*n$|basic_conv_with|conv_|convtranspose|clip|concat"
    "|.*_pad$|cumsum_.*int32|depthtospace|elu|expand|flatten|gather|gelu|gemm|globalaveragepool"
    "|group_normalization|hards|instancenorm|layer_normalization_3d|leakyrelu|logsoftmax|matmul_|maxpool_[123]d|prelu"
    "|reduce_(l2|max|mean|sum)_|reshape|resize_upsample_(scales|sizes)_(nearest|linear|cubic)(_align_corners)?$"
    "|rms_normalization_3d|slice|softmax_|softplus|split_(equal|variable|zero|[12]d)|squeeze|tile|transpose|tri[lu]"
    "|unsqueeze|where"
)


def array_of(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.fixture(scope="module")
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


@pytest.fixture(params=["reference", "c"])
def target(request):
    return request.param


def run_node_test(target, test, is_constant):
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    inputs, outputs = (list(map(array_of, arrays)) for arrays in test.data_sets[0])
    feed = {info.name: array for info, array in zip(model.graph.input, inputs, strict=True)}
    for name in list(feed)[1:]:
        if is_constant(feed[name]):
            model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    wanted = {info.name: array for info, array in zip(model.graph.output, outputs, strict=True)}
    return kgen.compile(model, target=target).run(feed), wanted


@pytest.mark.parametrize("is_constant", [False, True])
def test_onnx_quantization_tests_match_exactly(target, node_tests, is_constant):
    chosen = [test for test in node_tests if any(node.op_type in QUANTIZATION for node in test.model.graph.node)]
    assert len(chosen) > 25
    for test in chosen:
        print(test.name)
        assert_close(*run_node_test(target, test, lambda array: is_constant), tolerance=0)


def test_onnx_float_tests_match(target, node_tests):
    def has_kernels(test):
        return all(array_of(value).dtype.name in TYPES for value in test.data_sets[0][0])

    chosen = [test for test in node_tests if re.match(f"test_({FAMILIES})", test.name)]
    chosen = [test for test in chosen if not re.search("expanded|opset[1-6]$", test.name) and has_kernels(test)]
    assert len(chosen) > 300
    for test in chosen:
        print(test.name)
        assert_close(
            *run_node_test(target, test, lambda array: array.dtype == np.int64 or array.ndim <= 1), tolerance=2e-4
        )


@pytest.mark.parametrize(("is_fmod", "oracle"), [(1, np.fmod), (0, np.mod)])
def test_a_float_mod_is_exact_at_any_quotient(target, is_fmod, oracle):
    edges = np.float32([0, 1e-45, 1e-38, 0.1, 1, 3, 2**24 + 2, 1.7e38, 3.4028235e38, np.inf, np.nan])
    pairs = np.reshape(np.meshgrid([*edges, *-edges], [*edges, *-edges]), (2, -1))
    a, b = np.hstack([pairs, RNG.integers(2**32, size=(2, 5000), dtype=np.uint32).view(np.float32)])
    net = Net(28)
    y = net.Mod(net.input(a, "a"), net.input(b, "b"), fmod=is_fmod)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(kgen.compile(net.model(y), target=target).run(net.feed)[y], oracle(a, b))


@pytest.mark.parametrize(("op", "oracle"), [("Sin", np.sin), ("Cos", np.cos)])
def test_sines_hold_for_every_float_with_the_same_bits_on_all_targets(op, oracle):
    nearest_a_zero = 16367173 * 2.0**72
    edges = np.float32([0, 1e-45, 0.5, 1, nearest_a_zero, 2 * nearest_a_zero, 3.4028235e38, np.inf, np.nan])
    anything = RNG.integers(2**32, size=50_000, dtype=np.uint32).view(np.float32)
    x = np.hstack([edges, -edges, np.float32(2.0 ** np.arange(128)), np.float32(np.arange(9999) * np.pi / 2), anything])
    net = Net()
    y = getattr(net, op)(net.input(x))
    got, again = (kgen.compile(net.model(y), target=target).run(net.feed)[y] for target in ("c", "reference"))
    np.testing.assert_array_equal(got, again)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, oracle(x.astype(np.float64)), rtol=5 * 2.0**-23)
    assert np.nanmax(np.abs(got)) <= 1


def test_a_dilated_mean_is_refused_only_where_runtimes_disagree(target, node_tests):
    for test in node_tests:
        if test.name.endswith("averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"):
            with pytest.raises(kgen.KgenError, match="runtimes disagree"):
                run_node_test(target, test, lambda array: False)
        elif "averagepool_3d" in test.name:
            assert_close(*run_node_test(target, test, lambda array: False))


def codes(*shape, dtype=np.uint8):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def on(scale, zero_point):
    return np.float32(scale), np.uint8(zero_point)


@pytest.mark.parametrize("equation", ["bij,bjk->bki", "...ij,...jk", "aij,bjk->ik", "bij,bjk,bkl->l"])
def test_einsum_is_numpys(target, equation):
    net = Net()
    names = [net.input(RNG.random((2, 3, 3), "f4"), f"x{index}") for index in range(equation.count(",") + 1)]
    (got,) = kgen.compile(net.model(net.Einsum(*names, equation=equation)), target=target).run(net.feed).values()
    np.testing.assert_allclose(got, np.einsum(equation, *net.feed.values()), rtol=1e-5, strict=True)


def nbits(net, bits, depth, zero_points):
    blocks = -(-depth // 32)
    x, scales = net.input(RNG.normal(size=(3, depth)).astype("f4")), RNG.random(5 * blocks, "f4") / 2**bits
    zeros = codes(5 * -(-blocks * bits // 8)) if zero_points else None
    return net.MatMulNBits(x, codes(5, blocks, 4 * bits), scales, zeros, K=depth, N=5, bits=bits, block_size=32, **MS)


def images(net, name="x"):
    return net.input(codes(2, 3, 5, 4), name), *on(0.031, 120)


OUT = on(0.043, 100)
CONTRIB = {
    "add": lambda n: n.QLinearAdd(*images(n), codes(3, 1, 1), *on(0.017, 9), *OUT, **MS),
    "mul": lambda n: n.QLinearMul(*images(n), *images(n, "b"), *OUT, **MS),
    "concat": lambda n: n.QLinearConcat(*OUT, *images(n), codes(2, 1, 5, 4), *OUT, axis=1, **MS),
    "sigmoid": lambda n: n.QLinearSigmoid(*images(n), *on(1 / 256, 0), **MS),
    "leaky_relu": lambda n: n.QLinearLeakyRelu(*images(n), *OUT, alpha=0.2, **MS),
    "softmax": lambda n: n.QLinearSoftmax(*images(n), *on(1 / 256, 0), axis=1, opset=13, **MS),
    "pool": lambda n: n.QLinearAveragePool(*images(n), *OUT, kernel_shape=[3, 2], pads=[1, 0, 1, 1], **MS),
    "global_pool": lambda n: n.QLinearGlobalAveragePool(*images(n), *OUT, channels_last=1, **MS),
    "where": lambda n: n.QLinearWhere(codes(2, 3, 5, 4) > 99, *images(n), *images(n, "b"), *OUT, **MS),
    "gemm": lambda n: n.QGemm(
        *(n.input(codes(3, 9)), *on(0.03, 7), codes(4, 9), RNG.random(4, "f4") / 99, codes(4)),
        *(np.int32([5000, -9, 0, 70]),),
        transB=1,
        alpha=0.5,
        **MS,
    ),
    "dynamic": lambda n: n.DynamicQuantizeMatMul(n.input(RNG.random((3, 9), "f4")), codes(9, 4), *OUT, **MS),
    "nbits4": lambda n: nbits(n, 4, 96, True),
    "nbits4_ragged": lambda n: nbits(n, 4, 70, False),
    "nbits8": lambda n: nbits(n, 8, 64, True),
}


@pytest.mark.parametrize("name", CONTRIB)
def test_a_contrib_op_matches_onnx_runtime(target, name):
    net = Net()
    model = net.model(CONTRIB[name](net))
    (got,) = kgen.compile(model, target=target).run(net.feed).values()
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, net.feed)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got.astype("f8"), want, rtol=1e-4, atol=1 if want.dtype == np.uint8 else 1e-4)


def qonnx(target, op, values, *parameters, domain="qonnx.custom_op.general", **attributes):
    net = Net(9)
    y = getattr(net, op)(net.input(np.float32(values)), *parameters, domain=domain, **attributes)
    return kgen.compile(net.model(y), target=target).run(net.feed)[y].tolist()


@pytest.mark.parametrize("domain", ["qonnx.custom_op.general", "onnx.brevitas", "finn.custom_op.general"])
def test_quant_adds_the_zero_point_before_rounding(target, domain):
    assert qonnx(target, "Quant", [0.5, 1.5, 999], 1, 1, 8, signed=0, narrow=1, domain=domain) == [1, 1, 253]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("ROUND", [2, -2, 1]),
        ("half_up", [3, -3, 1]),
        ("HALF_DOWN", [2, -2, 1]),
        ("UP", [3, -3, 2]),
        ("DOWN", [2, -2, 1]),
        ("CEIL", [3, -2, 2]),
        ("FLOOR", [2, -3, 1]),
    ],
)
def test_quant_has_seven_roundings(target, mode, expected):
    assert qonnx(target, "Quant", [2.5, -2.5, 1.1], 1, 0, 4, signed=1, narrow=0, rounding_mode=mode) == expected


def test_the_other_qonnx_ops(target):
    assert qonnx(target, "Quant", [0.25, 9], 1, 0.5, 2, signed=0, narrow=0) == [0.5, 2.5]
    assert qonnx(target, "Quant", [0, -0.1], 2, 0, 1, signed=1, narrow=0) == [2, -2]
    assert qonnx(target, "BipolarQuant", [0, -0.1], 3) == [3, -3]
    assert qonnx(target, "Trunc", [7, -7, 127], 1, 0, 8, 6) == [1, -2, 31]
    assert qonnx(target, "Trunc", [7, -7, 127], 1, 0, 8, 4, 4) == [4, -8, 28]
    assert qonnx(target, "FloatQuant", [0.24, 0.26, 2.5, -3.6, 99], 1, 2, 1, 1, 6) == [0, 0.5, 2, -4, 6]
    assert qonnx(target, "FloatQuant", [1.0626, 480], 1, 4, 3, 7, 448) == [1.125, 448]
    assert qonnx(target, "FloatQuant", [-61440, 3], 1, 5, 2, 15, 57344, saturation=0, has_inf=1) == [-np.inf, 3]
