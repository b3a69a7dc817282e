"""Blocks from the codes and scales that a user chose."""

import gguf
import numpy as np
import pytest
from format_samples import SHIPPED, gaussian
from random_formats import draw_format

import kgen
from kgen.formats.definition import random_blocks
from kgen.spec.format import read_format

RNG = np.random.default_rng(0)


def test_q4_0_is_what_ggml_reads():
    q, d = RNG.integers(0, 16, (3, 64)), gaussian(3, 2)
    decoded = gguf.dequantize(kgen.load_format("q4_0").pack(q=q, d=d), gguf.GGMLQuantizationType.Q4_0)
    np.testing.assert_array_equal(decoded, np.repeat(d.astype(np.float16), 32, axis=1).astype(float) * (q - 8))


def test_a_let_is_spread_over_its_fields():
    q, (sc, m) = RNG.integers(0, 16, (2, 512)), RNG.integers(0, 64, (2, 2, 16))
    blocks = kgen.load_format("q4_k").pack({"q": q, "sc": sc, "m": m}, d=np.full((2, 2), 0.5), dmin=np.ones((2, 2)))
    expected = 0.5 * np.repeat(sc, 32, axis=1) * q - np.repeat(m, 32, axis=1)
    np.testing.assert_array_equal(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_K), expected)


def test_act_order_and_a_short_last_block():
    fmt, groups = kgen.load_format("gptq", group=32), RNG.permutation(np.arange(72) // 32)
    q, zeros, scales = RNG.integers(0, 16, (8, 72)), RNG.integers(0, 16, (8, 3)), 2.0 ** RNG.integers(-3, 3, (8, 3))
    arrays = fmt.pack(qweight=q, qzeros=zeros, scales=scales, g_idx=groups)
    np.testing.assert_array_equal(fmt.dequantize(arrays), scales[:, groups] * (q - zeros[:, groups]))
    np.testing.assert_array_equal(fmt.unpack(arrays)["qweight"], q)


def test_it_inverts_unpack(tmp_path):
    for name in [*SHIPPED, *(draw_format(seed, tmp_path) for seed in range(30))]:
        fmt = kgen.load_format(name)
        blocks = random_blocks(read_format(name), 8, 8 * fmt.weights, np.random.default_rng(1))
        np.testing.assert_array_equal(fmt.dequantize(fmt.pack(fmt.unpack(blocks))), fmt.dequantize(blocks), str(name))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"q": np.full((2, 32), 16)}, r"q\[0, 0\] is 16, which u4 cannot hold"),
        ({"q": np.full((2, 32), 0.5)}, "is 0.5, which u4 cannot hold"),
        ({"d": np.float32([[1], [1e6]])}, r"d\[1, 0\] is 1e\+06, which f16 cannot hold"),
        ({"d": np.ones((2, 2))}, r"expected \[2, 1\]"),
        ({"q": np.zeros((2, 40))}, "not whole blocks"),
        ({"d": None}, "also needs d"),
        ({"scales": np.ones((2, 1))}, "has no field 'scales'"),
    ],
)
def test_refusals(changed, message):
    fields = {"q": np.zeros((2, 32)), "d": np.ones((2, 1))} | changed
    with pytest.raises(kgen.KgenError, match=message):
        kgen.load_format("q4_0").pack({name: array for name, array in fields.items() if array is not None})
