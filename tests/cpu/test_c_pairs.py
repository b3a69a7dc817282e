"""Where byte products are added in 16 bits, the ranges of x and of the weights choose the instructions."""

import numpy as np
import pytest
from op_cases import op_of
from op_specs import matmul

from kgen.runtime import dispatch, prepare
from kgen.toolchain import cc

pytestmark = pytest.mark.skipif(bool(cc.missing_features("avx2")), reason="needs AVX2")
OP = matmul("dtype: u8", "dtype: i8")


def check(x, w):
    x, w = np.asarray(x, np.uint8), np.asarray(w, np.int8)
    y = dispatch(prepare(OP, {"w": w}, target="c:avx2"), {"x": x})
    assert np.array_equal(y, x.astype(np.float64) @ w.astype(np.float64).T)


@pytest.mark.parametrize("spread", [3, 12, 22, 40, 200])
@pytest.mark.parametrize("shape", [(1, 45, 1100), (2, 8, 77), (13, 37, 1203), (70, 48, 392)])
def test_every_spread_of_x_by_every_spread_of_weights(shape, spread):
    (m, n, k), rng = shape, np.random.default_rng(spread)
    w = rng.normal(0, spread, (n, k)).clip(-128, 127)
    check(rng.choice([0, 255, 255, 255], (m, k)), w)
    for centre in (0, 120, 255):
        x = rng.normal(centre, spread, (m, k)).clip(0, 255)
        x[rng.random(x.shape) < 0.004] = 255 - centre
        x[m // 2] = rng.integers(256, size=k)
        check(x, w)
        check(x, rng.choice([-128, 127], (n, 1)).repeat(k, 1))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("total", [128, 129])
@pytest.mark.parametrize("places", [(0, 1), (2, 6), (3, 7), (0, 5)])
def test_weights_at_the_edge_of_saturating(places, total, sign):
    w = np.zeros((16, 64), int)
    w[11, np.add(places, 24)] = sign * 64, sign * (total - 64)
    x = np.tile([[255], [0]], (2, 64))
    x[1, ::2] = 255
    check(x, w)


@pytest.mark.parametrize("total", [256, 257])
@pytest.mark.parametrize("places", [(0, 1), (2, 6), (3, 7), (0, 5)])
def test_activations_at_the_edge_of_saturating(places, total):
    x = np.zeros((4, 96), int)
    x[2, np.add(places, 24)] = 128, total - 128
    check(x, np.tile([[-128], [127]], (8, 96)))


@pytest.mark.parametrize(
    ("window", "stride", "channels", "filters"), [(1, 1, 200, 40), (3, 2, 24, 75), (1, 2, 64, 32), (2, 1, 88, 56)]
)
def test_a_convolution_packs_its_windows_as_rows(window, stride, channels, filters):
    op = op_of("convolution", "i32 [B, H, W, O]", x="u8 [B, H, W, C]", w="i8 [O, KH, KW, C]")
    rng = np.random.default_rng(0)
    w = rng.choice(np.array([-128, -1, 5, 127], np.int8), (filters, window, window, channels))
    x = np.stack([rng.normal(centre, spread, (9, 11, channels)) for centre, spread in ((128, 200), (0, 40), (99, 14))])
    x, pad = x.clip(0, 255).astype(np.uint8), window // 2
    padded = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0))).astype(np.float64)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (window, window), (1, 2))[:, ::stride, ::stride]
    y = dispatch(prepare(op, {"w": w}, target="c:avx2", padding=pad, stride=stride), {"x": x})
    assert np.array_equal(y, np.tensordot(windows, w, ((4, 5, 3), (1, 2, 3))))
