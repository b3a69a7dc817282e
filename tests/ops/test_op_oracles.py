"""The reference against PyTorch, ONNX's reference and NumPy."""

import math

import numpy as np
import pytest
from op_cases import PT, op_of

from kgen.runtime import dispatch, prepare

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
F = torch.nn.functional


def run(op, attributes=None, **tensors):
    return dispatch(op, tensors, target="reference", **attributes or {})


def by_onnx(operator, inputs, outputs=1, **attributes):
    from onnx.reference import ReferenceEvaluator

    feeds = {f"i{place}": np.asarray(array) for place, array in enumerate(inputs)}
    node = onnx.helper.make_node(operator, list(feeds), [f"o{place}" for place in range(outputs)], **attributes)
    return ReferenceEvaluator(node).run(None, feeds)


def real(array):
    return torch.from_numpy(np.array(array, np.float64))


@pytest.mark.parametrize("seed", range(60))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups, c, o = map(int, rng.integers(1, 4, 4))
    transposed, last = seed % 3 == 0, seed % 2 == 0
    taps, stride, dilation = (rng.integers(1, 4, rank).tolist() for _ in range(3))
    x = rng.integers(0, 256, (2, groups * c, *rng.integers(9, 12, rank)), np.uint8)
    w = rng.integers(-128, 128, ((groups * c, o) if transposed else (groups * o, c)) + tuple(taps), np.int8)
    attributes = {"stride": stride, "dilation": dilation, "groups": groups}
    padding = rng.integers(-1, 3, (rank, 2))
    if transposed:
        attributes |= {"padding": (padding[:, 0] + 1).tolist(), "output_padding": rng.integers(stride).tolist()}
        expected = getattr(F, f"conv_transpose{rank}d")(real(x) - 77, real(w) + 3, **attributes)
    else:
        padded = F.pad(real(x) - 77, padding[::-1].ravel().tolist())
        expected = getattr(F, f"conv{rank}d")(padded, real(w) + 3, **attributes)
        attributes["padding"] = padding

    def layout(first, channels, prefix=""):
        spatial = [prefix + axis for axis in "DHW"[:rank]]
        return f"[{', '.join([first, *spatial, channels] if last else [first, channels, *spatial])}]"

    def laid(array):
        return np.moveaxis(array, 1, -1) if last else array

    weights = f"i8 {layout(*('CO' if transposed else 'OC'), 'K')} {PT}"
    tensors = {"x": f"u8 {layout('B', 'C')} {PT}", "w": weights}
    op = op_of("convolution", f"i32 {layout('B', 'O')}", transposed=transposed, arithmetic="integer", **tensors)
    constants = {"w": laid(w), "x_zero_point": 77, "w_zero_point": -3}
    layer = prepare(op, constants, target="reference", **attributes)
    for y in (run(op, attributes, x=laid(x), **constants), dispatch(layer, {"x": laid(x)})):
        np.testing.assert_array_equal(y, laid(expected.numpy()))


def test_input_dilation_and_reversal():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 9, (1, 1, 5)).astype("f4"), rng.integers(0, 9, (1, 1, 3)).astype("f4")
    spread = np.zeros(13)
    spread[::3] = x
    op = op_of("convolution", "f32 [B, O, W]", x="f32 [B, C, W]", w="f32 [O, C, K]")
    y = run(op, {"input_dilation": 3, "reverse": True}, x=x, w=w)
    np.testing.assert_array_equal(y[0, 0], np.convolve(spread, w[0, 0], "valid"))


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
def test_qlinear_conv(padding):
    rng = np.random.default_rng(1)
    x, w = rng.integers(0, 256, (1, 4, 7, 8), np.uint8), rng.integers(-128, 128, (5, 4, 2, 3), np.int8)
    tensors = {"x": x, "x_scale": np.float32(0.5), "x_zero_point": np.uint8(120), "w": w}
    tensors |= {"w_scale": np.float32(2.0) ** rng.integers(-2, 1, 5).astype("f4"), "w_zero_point": np.int8(0)}
    tensors |= {"y_scale": np.float32(64), "y_zero_point": np.uint8(100), "bias": rng.integers(-999, 999, 5, np.int32)}
    [expected] = by_onnx("QLinearConv", tensors.values(), auto_pad=padding, strides=[1, 2], kernel_shape=[2, 3])
    del tensors["w_zero_point"]
    np.testing.assert_array_equal(run("conv2d_w8a8_nchw", {"padding": padding, "stride": (1, 2)}, **tensors), expected)


@pytest.mark.parametrize("seed", range(60))
def test_contraction(seed):
    rng = np.random.default_rng(seed)
    batch, rows, columns, summed = (list(pair[: rng.integers(3)]) for pair in ("ab", "lm", "no", "jk"))
    x, w, y = (
        rng.permutation(axes).tolist()
        for axes in (batch + rows + summed, batch + columns + summed, batch + rows + columns)
    )
    size = dict(zip("ablmnojk", rng.integers(1, 5, 8), strict=True))
    a, b = rng.integers(0, 256, [size[i] for i in x], np.uint8), rng.integers(-128, 128, [size[i] for i in w], np.int8)
    per = [axis for axis in w if axis not in summed]
    zero = rng.integers(-9, 9, [size[i] for i in per], np.int8)
    op = op_of("contraction", f"i32 {y}", arithmetic="integer", x=f"u8 {x} {PT}", w=f"i8 {w} grid: {{per: {per}}}")
    centred = real(b) - real(zero.reshape([size[i] if i in per else 1 for i in w]))
    expected = torch.einsum(f"{''.join(x)},{''.join(w)}->{''.join(y)}", real(a) - 9, centred).numpy()
    constants = {"w": b, "w_zero_point": zero, "x_zero_point": 9}
    for got in (run(op, x=a, **constants), dispatch(prepare(op, constants, target="reference"), {"x": a})):
        np.testing.assert_array_equal(got, expected)


def test_batches_broadcast():
    x, w = torch.randn(2, 1, 5, 7), torch.randn(3, 7, 4)
    torch.testing.assert_close(run("matmul_f32", x=x, w=w), x @ w)
    torch.testing.assert_close(dispatch(prepare("matmul_f32", {"w": w}, target="reference"), {"x": x}), x @ w)


@pytest.mark.parametrize("seed", range(40))
def test_pool(seed):
    rng = np.random.default_rng(seed)
    x = torch.from_numpy(rng.standard_normal((2, 3, *rng.integers(7, 12, 2)), np.float32))
    window, stride = rng.integers(2, 5, 2).tolist(), rng.integers(1, 4, 2).tolist()
    shared = {"stride": stride, "padding": rng.integers(0, 2, 2).tolist(), "ceil_mode": bool(seed % 2)}

    def pooled(fusion, **more):
        op = op_of("pool", "f32 [B, C, H, W]", fusion, ["H", "W"], x="f32 [B, C, H, W]")
        return run(op, shared | more | {"window": window}, x=x)

    dilation, counts = seed % 4 // 2 + 1, seed % 3 == 0
    assert torch.equal(pooled("amax(x)", dilation=dilation), F.max_pool2d(x, window, dilation=dilation, **shared))
    expected = F.avg_pool2d(x, window, count_include_pad=counts, **shared)
    torch.testing.assert_close(pooled("mean(x)", count_padding=counts), expected)


@pytest.mark.parametrize(
    ("fusion", "y", "theirs"),
    [
        ("softmax(x)", "f32 [A, N, C]", lambda x: x.softmax(1)),
        ("log_softmax(x)", "f32 [A, N, C]", lambda x: x.log_softmax(1)),
        ("layer_norm(x, 1e-5)", "f32 [A, C, N]", lambda x: F.layer_norm(x.transpose(1, 2), [300])),
        ("rms_norm(x, 1e-5)", "f32 [A, C, N]", lambda x: F.rms_norm(x.transpose(1, 2), [300], eps=1e-5)),
        ("mean(x) * amin(x)", "f32 [C, A]", lambda x: (x.mean(1) * x.amin(1)).T),
        ("argmax(round(x))", "i64 [A, C]", lambda x: x.round().argmax(1)),
        ("argmin(x)", "i64 [A, C]", lambda x: x.argmin(1)),
    ],
)
def test_reduce(fusion, y, theirs):
    x = torch.randn(2, 300, 3, generator=torch.Generator().manual_seed(0)) * 3
    x[0, 7, 0] = math.nan
    torch.testing.assert_close(run(op_of("reduce", y, fusion, "N", x="f32 [A, N, C]"), x=x), theirs(x), equal_nan=True)


def test_reduced_axes_may_lie_apart():
    x = torch.randn(4, 3, 5)
    torch.testing.assert_close(
        run(op_of("reduce", "f32 [B]", "sum(x)", ["A", "C"], x="f32 [A, B, C]"), x=x), x.sum((0, 2))
    )


@pytest.mark.parametrize("shift", [-9, 0.3, 9])
def test_dynamic_quantization(shift):
    x = np.random.default_rng(0).standard_normal((5, 60), np.float32) + np.float32(shift)
    for ours, theirs in zip(run("quantize_u8_dynamic", x=x), by_onnx("DynamicQuantizeLinear", [x], 3), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("axis", "block"), [(0, 2), (1, 4), (1, 16), (2, 3)])
def test_blocks(axis, block):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 10, 6), np.float32) * 50
    shape = [-(-size // block) if place == axis else size for place, size in enumerate(x.shape)]
    scale, zero = rng.uniform(0.3, 2, shape).astype("f4"), rng.integers(-9, 9, shape, np.int8)
    op = op_of("map", f"i8 [A, B, C] grid: {{per: {'ABC'[axis]}, block: {block}}}", x="f32 [A, B, C]")
    [expected] = by_onnx("QuantizeLinear", [x, scale, zero], axis=axis, block_size=block)
    np.testing.assert_array_equal(run(op, x=x, y_scale=scale, y_zero_point=zero), expected)


def test_gather():
    rng = np.random.default_rng(0)
    table, scale = rng.integers(-128, 128, (9, 4), np.int8), rng.uniform(1, 2, 9).astype("f4")
    ids = rng.integers(-9, 9, (2, 5))
    np.testing.assert_array_equal(
        run("embedding_i8", table=table, table_scale=scale, ids=ids), (table * scale[:, None])[ids]
    )


FUNCTIONS = {
    **{
        name: getattr(torch, name) for name in ("exp", "log", "sqrt", "rsqrt", "erf", "floor", "ceil", "round", "trunc")
    },
    **{name: getattr(torch, name) for name in ("expm1", "log1p", "asin", "acos", "atan")},
    **{name: getattr(torch, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: getattr(F, name) for name in ("hardswish", "hardsigmoid")},
    "softplus": lambda x: torch.logaddexp(x, x * 0).where(x.isfinite(), x.relu()),
    "sign": lambda x: x.sign().where(x == x, x),
    "leaky_relu(x, 0.25)": lambda x: F.leaky_relu(x, 0.25),
    "elu(x, 1)": F.elu,
    "pow(x, -3)": lambda x: x**-3,
    "pow(x, 17)": lambda x: x**17,
    "pow(x, 1.5)": lambda x: x.pow(1.5),
    "where(x, x <= 1, 7) + (x != 2) * 2 + (x > 0) * 4": lambda x: (
        (x <= 1).where(x != 0, 7) + (x != 2) * 2 + (x > 0) * 4
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 4000), np.arange(0, 110, 1 / 64), [math.inf, math.nan]])
    x = np.concatenate([sizes, -sizes]).astype("f4")
    y = run(op_of("map", "f32 [N]", name if "(" in name else f"{name}(x)", x="f32 [N]"), x=x)
    loose = {"pow": (2e-5, 2e-38), "elu": (1e-6, 1e-7), "har": (1e-6, 3e-7), "sof": (1e-6, 2e-38)}
    rtol, atol = loose.get(name[:3], (6e-7, 3e-45))
    if name == "rsqrt":
        x, y = x[x != 0], y[x != 0]
    np.testing.assert_allclose(y, FUNCTIONS[name](real(x)).float().numpy(), rtol, atol)


@pytest.mark.parametrize("divisor", [3, -0.1, 2, -1024, 0.5, 1e-40, 3e38, 0])
def test_remainders_by_a_number_are_exact(divisor):
    x = np.random.default_rng(0).integers(0, 2**32, 20000, np.uint32).view("f4")
    for name, oracle in (("rem", np.fmod), ("mod", np.mod)):
        with np.errstate(invalid="ignore"):
            expected = oracle(x, np.float32(divisor))
        np.testing.assert_array_equal(run(op_of("map", "f32 [N]", f"{name}(x, {divisor})", x="f32 [N]"), x=x), expected)


def test_integer_arithmetic():
    a, b = np.array([[2**62 + 7], [-7], [7], [0]]), np.array([3, -3, 1, -1, 2**40])
    for fusion, expected in {"mod(a, b)": a % b, "rem(a, b)": np.fmod(a, b), "a / b": (a - np.fmod(a, b)) // b}.items():
        op = op_of("map", "i64 [...]", fusion, arithmetic="integer", a="i64 [...]", b="i64 [...]")
        np.testing.assert_array_equal(run(op, a=a, b=b), expected)
    assert not run(op, a=a, b=b * 0).any()
