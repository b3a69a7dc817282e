"""The reference's attention against PyTorch's, and what attention refuses."""

import gguf
import numpy as np
import pytest
from attention_cases import attention_op, in_torch, page_table, rows_of

import kgen
from kgen.errors import KgenError, SpecError, TensorError
from kgen.ops.serialized import op_from_specs, op_specs
from kgen.runtime import dispatch

pytest.importorskip("torch")


def drawn(rng, *shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, 2e-6, 2e-6)


@pytest.mark.parametrize("seed", range(12))
def test_a_batch_with_every_option_equals_pytorch(seed):
    rng = np.random.default_rng(seed)
    (b, t, s, kv_heads, group), (d, dv) = rng.integers(1, (4, 9, 20, 4, 4)), rng.integers(1, 40, 2)
    h = kv_heads * group
    q, k, v, bias, sinks = drawn(rng, (b, h, t, d), (b, kv_heads, s, d), (b, kv_heads, s, dv), (b, t, s), h)
    options = {"causal": False, "window": int(rng.integers(1, 9)), "scale": 0.25, "softcap": 1.5}
    settings = {name: value for name, value in options.items() if rng.random() < 0.5}
    more = {
        "mask": ("bool B T S", bias > -0.5) if seed % 2 else ("f32 B T S", np.where(bias > 1, -np.inf, bias)),
        "sinks": ("f32 H", sinks),
        "key_lengths": ("i32 B", rng.integers(1, s + 1, b, np.int32)),
        "query_offsets": ("i32 B", rng.integers(-2, s, b, np.int32)),
    }
    more = {name: pair for name, pair in more.items() if rng.random() < 0.6}
    op = attention_op(axes="B H T B Hkv S", **{name: text for name, (text, _) in more.items()})
    given = {name: array for name, (_, array) in more.items()}
    y = dispatch(op, {"q": q, "k": k, "v": v, **given}, target="reference", **settings)
    for at in range(b):
        n = given["key_lengths"][at] if "key_lengths" in given else s
        own = {"mask": given["mask"][at, :, :n]} if "mask" in given else {}
        own |= {"offset": given["query_offsets"][at]} if "query_offsets" in given else {}
        operands = (a.swapaxes(0, 1) for a in (q[at], k[at, :, :n], v[at, :, :n]))
        assert_close(y[at].swapaxes(0, 1), in_torch(*operands, sinks=given.get("sinks"), **own, **settings))
    assert op_from_specs(*op_specs(op)) == op


@pytest.mark.parametrize("a8", [False, True])
def test_pages_in_two_formats_equal_pytorch_on_the_values_that_gguf_decodes(a8):
    rng, page, queries, lengths = np.random.default_rng(0), 5, (3, 0, 1, 7, 2), (11, 4, 5, 7, 0)
    tables, pages = page_table(queries, lengths, page, rng)
    q, k, v = drawn(rng, (sum(queries), 6, 64), (pages, page, 2, 64), (pages, page, 2, 32))
    kinds = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_1
    k, v = map(gguf.quantize, (k, v), kinds)
    tensors = {"q": q, "paged_k_cache": k, "paged_v_cache": v, **tables}
    y = dispatch(attention_op("q8_0", "q4_1", paged=True, a8=a8), tensors, target="reference", window=6)
    if a8:
        blocks = q.reshape(-1, 32)
        scales = np.abs(blocks).max(1, keepdims=True) / np.float32(127)
        q = (np.rint(blocks / scales) * scales.astype(np.float64)).reshape(q.shape)
    k, v = map(gguf.dequantize, (k, v), kinds)
    for sequence in (0, 2, 3):
        rows, keys = slice(*tables["qo_indptr"][sequence : sequence + 2]), rows_of(tables, sequence, page)
        assert_close(y[rows], in_torch(q[rows], k[keys], v[keys], window=6))
    assert not y[-2:].any()


def test_sizes_that_do_not_fit_are_refused_by_name():
    q, k = np.zeros((2, 6, 48), np.float32), np.zeros((3, 4, 48), np.float16)
    with pytest.raises(TensorError, match="q has 6 heads, which is no multiple of the 4 heads of k"):
        dispatch(attention_op(), {"q": q, "k": k, "v": k}, target="reference")
    blocks = kgen.load_format("q8_0").quantize(np.ones((3, 2, 32), np.float32))
    with pytest.raises(TensorError, match="q has a head size of 48, which is not whole blocks of q8_0"):
        dispatch(attention_op("q8_0", "q8_0"), {"q": q, "k": blocks, "v": blocks}, target="reference")
    short = np.zeros((3, 2, 48), np.uint8)
    with pytest.raises(TensorError, match="v has a head size of 48, which is not whole blocks of f8_e4m3"):
        dispatch(attention_op(v="f8_e4m3"), {"q": q, "k": k[:, :2], "v": short}, target="reference")
    with pytest.raises(TensorError, match=r"k is i8.*expected f16 or f32 or bf16"):
        dispatch(attention_op(), {"q": q, "k": k[:, :2].astype(np.int8), "v": k[:, :2]}, target="reference")


@pytest.mark.parametrize("setting", [{"scale": np.nan}, {"softcap": -1}, {"window": -1}, {"window": 1.5}, {"cap": 2}])
def test_bad_attributes_are_refused_by_name(setting):
    with pytest.raises(KgenError, match=next(iter(setting))):
        dispatch(attention_op(), {}, target="reference", **setting)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"masks": "bool T S"}, "no input 'masks'. Did you mean"),
        ({"mask": "bool B S"}, "a mask has some of the axes H, T, S"),
        ({"mask": "bool T S", "paged": True}, "paged attention has no input 'mask'"),
        ({"key_lengths": "i64"}, "key_lengths is i32"),
        ({"axes": "T H N Hkv"}, r"expected \[S, Hkv, D\]"),
        ({"k": ["i8"]}, "k is f32 or f16 or bf16, or in a `format`"),
    ],
)
def test_specs_with_no_meaning_are_refused(arguments, message):
    with pytest.raises(SpecError, match=message):
        attention_op(**arguments)
