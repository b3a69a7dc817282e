"""Attention on each instruction set, against the reference."""

import platform
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from attention_cases import BAD_TABLES, attention_op, page_table, ragged_pages, some_settings
from cpu_targets import RUNNABLE, prepared, run_guarded
from random_formats import draw_format

import kgen
from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.target import TARGET
from kgen.errors import TensorError
from kgen.ir.attention import caches
from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op
from kgen.reference.compare import mismatch
from kgen.runtime import dispatch, prepare
from kgen.runtime.c import processor
from kgen.spec.dtypes import BY_NUMPY
from kgen.spec.format import read_format
from kgen.toolchain.binaries import binary

BEST = RUNNABLE[0]
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
OTHERS_ARE_SLOW = [pytest.param(isa, marks=[pytest.mark.slow] * (isa != BEST)) for isa in RUNNABLE]


def check(op, isa, tensors, **settings):
    y = run_guarded(prepared(op, {}, isa, **settings), tensors)
    typed = op.with_dtypes({"q": BY_NUMPY[tensors["q"].dtype]})
    fault = mismatch(typed, tensors, y, read_attributes(op, settings))
    assert fault is None, fault
    return y["y"]


def check_ragged(op, isa, rng, sizes, q_type=np.float32):
    """Sequences that decode and sequences that fill panels, around the edges of tiles and splits."""
    queries = rng.permutation([0, 1, 1, 2, 3, rng.integers(4, 12), rng.integers(12, 75)])
    lengths = [max(count + rng.choice([-2, 0, 1, 31, 64, 65, 127, 129, 260]), 0) for count in queries]
    tensors = ragged_pages(op, rng, sizes, queries, lengths, int(rng.choice([1, 2, 3, 4, 7])), q_type)
    assert np.isfinite(check(op, isa, tensors, **some_settings(rng)).astype(np.float32)).all()


@pytest.mark.parametrize("isa", OTHERS_ARE_SLOW)
def test_ragged_pages_of_floats(isa):
    rng = np.random.default_rng(0)
    for case, sizes in enumerate(
        [(64, 64), (16, 48), (256, 32), (20, 7), (1, 130), (80, 80)][: 6 if isa == BEST else 4]
    ):
        k, v = (("f16", "f16"), ("bf16", "f32"), ("f32", "bf16"))[case % 3 if isa == BEST else 0]
        check_ragged(attention_op(k, v, paged=True), isa, rng, sizes, list(TYPES.values())[case % 3])


@pytest.mark.parametrize("isa", OTHERS_ARE_SLOW)
@pytest.mark.parametrize(("k", "v"), [("q8_0", "q4_0"), ("q4_0", "f16"), ("q5_1", "q8_0")])
def test_ragged_pages_in_the_usual_formats(isa, k, v):
    rng = np.random.default_rng(1)
    for a8, sizes in ((True, (64, 32)), (True, (96, 64)), (False, (128, 128))):
        check_ragged(attention_op(k, v, paged=True, a8=a8), isa, rng, sizes)


def check_formats(k, v, isa, rng):
    op = attention_op(k, v, paged=True, a8=True)
    check_ragged(op, isa, rng, [cache.format.weights * max(48 // cache.format.weights, 1) for cache in caches(op)])


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 16))])
def test_random_formats(seed, tmp_path):
    rng = np.random.default_rng(seed)
    k, v = (read_format(draw_format(2 * seed + side, tmp_path)) for side in (0, 1))
    check_formats(k, v, BEST if seed < 4 else RUNNABLE[seed % len(RUNNABLE)], rng)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "v"), [("q4_k", "f8_e4m3"), ("iq4_nl", "nvfp4"), ("int8_row", "mxfp4"), ("nf4", "q6_k")])
def test_other_shipped_formats(k, v):
    check_formats(k, v, BEST, np.random.default_rng(2))


@pytest.mark.parametrize("isa", OTHERS_ARE_SLOW)
def test_batches_with_masks_sinks_lengths_and_offsets(isa):
    rng = np.random.default_rng(3)
    for case in range(24 if isa == BEST else 6):
        b, t, s, kv_heads, group = rng.integers(1, (4, (4, 70)[case % 2], 300, 3, 5))
        sizes = {"B": b, "H": kv_heads * group, "T": t, "S": s}
        axes, kind = (
            [axis for axis in rng.permutation(list(sizes)) if rng.random() < 0.7],
            ["bool", *TYPES][case // 2 % 4],
        )
        bias = rng.standard_normal([sizes[axis] for axis in axes])
        mask = bias > -0.5 if kind == "bool" else np.where(bias > 0.7, -np.inf, bias).astype(TYPES[kind])
        more = {
            "mask": (" ".join([kind, *axes]), np.asarray(mask)),
            "sinks": ("f16 H", 3 * rng.standard_normal(sizes["H"]).astype(np.float16)),
            "key_lengths": ("i32 B", rng.integers(0, s + 1, b, np.int32)),
            "query_offsets": ("i32 B", rng.integers(-3, s + 3, b, np.int32)),
        }
        more = {
            name: pair
            for name, pair in more.items()
            if rng.random() < (0.8 if name == "mask" and axes else 0.5 * (name != "mask"))
        }
        op = attention_op("f16", "f16", axes="B H T B Hkv S", **{name: text for name, (text, _) in more.items()})
        k, v = rng.standard_normal((2, b, kv_heads, s, 32)).astype(np.float16)
        tensors = {"q": rng.standard_normal((b, sizes["H"], t, 32), np.float32), "k": k, "v": v}
        check(op, isa, tensors | {name: array for name, (_, array) in more.items()}, **some_settings(rng))


@pytest.mark.parametrize("queries", [2, 40])
def test_a_key_that_is_not_seen_has_no_part_and_no_key_gives_zeros(queries):
    rng, op = np.random.default_rng(4), attention_op("f16", "f16", mask="bool T S")
    q, (k, v) = (
        rng.standard_normal((queries, 4, 32), np.float32),
        rng.standard_normal((2, 200, 2, 32)).astype(np.float16),
    )
    mask = np.ones((queries, 200), bool)
    mask[:, 70], mask[0] = False, False
    clean = check(op, BEST, {"q": q, "k": k, "v": v, "mask": mask})
    k[70], v[70], v[-1, 0] = np.nan, np.inf, np.nan
    y = check(op, BEST, {"q": q, "k": k, "v": v, "mask": mask})
    assert not y[0].any() and np.isnan(y[-1, :2]).all()
    y[-1, :2] = clean[-1, :2]
    np.testing.assert_allclose(y, clean, atol=1e-6)


def test_extreme_scores():
    rng, op = np.random.default_rng(5), attention_op("f32", "f32", mask="f32 S")
    for queries in (1, 30):
        q, k, v = (rng.standard_normal((count, 2, 16), np.float32) for count in (queries, 150, 150))
        tensors = {"q": q, "k": k, "v": v, "mask": np.zeros(150, np.float32)}
        for settings in ({"scale": 300.0}, {"scale": 0.0}, {"scale": -1.0}, {"softcap": 1e6}):
            check(op, BEST, tensors, **settings)
        tensors["mask"][:] = np.finfo(np.float32).min  # finite, so it hides nothing
        np.testing.assert_allclose(check(op, BEST, tensors, causal=False)[0], v.mean(0), atol=1e-6)
    assert not dispatch("attention", {"q": q, "k": k[:0], "v": v[:0]}).any()


@pytest.mark.parametrize(
    ("queries", "lengths"), [((1,), (5000,)), ((150,), (400,)), ((1, 2, 90, 8), (700, 90, 200, 1100))]
)
def test_results_are_the_same_bits_on_any_threads(queries, lengths, monkeypatch):
    rng, op = np.random.default_rng(6), attention_op("q8_0", "f16", paged=True, a8=True)
    tensors = ragged_pages(op, rng, (64, 64), queries, lengths, 3)
    results = []
    for threads in (1, 2, 5, 16):
        monkeypatch.setenv("KGEN_NUM_THREADS", str(threads))
        layer = prepared(op, {}, BEST)
        assert layer.choice(tensors)["threads"] == threads
        results.append(run_guarded(layer, tensors)["y"].tobytes())
    assert len(set(results)) == 1
    check(op, BEST, tensors)


def test_the_workspace_does_not_grow_with_the_lengths():
    layer = prepare("attention", {})

    def workspace(queries, keys):
        cache = np.empty((keys, 8, 128), np.float16)
        return layer.workspace_bytes({"q": np.empty((queries, 32, 128), np.float32), "k": cache, "v": cache})

    assert workspace(64, 64) == workspace(8192, 131072) < 2**19 * processor.thread_count()
    assert workspace(1, 16384) == workspace(1, 131072) < workspace(64, 64) + 2**19


@pytest.mark.parametrize("name", ["f16", "q8_0", "int8_row", "f8_e4m3"])
def test_caches_are_read_where_they_lie(name):
    """As FlashInfer keeps them: K and V in one array, with the heads first."""
    rng = np.random.default_rng(7)
    tensors, pages = page_table((1, 2), (900, 1500), 1024, rng, spare=0)
    values = rng.standard_normal((pages, 2, 2, 1024, 64), np.float32)
    stored = values.astype(np.float16) if name == "f16" else kgen.load_format(name).quantize(values)
    op = load_op("paged_attention" if name == "f16" else f"paged_attention_{name}")
    for half, tensor in enumerate(caches(op)):
        views = {
            key: a[:, half].swapaxes(1, 2) for key, a in (stored if type(stored) is dict else {"": stored}).items()
        }
        tensors[tensor.name] = views.get("", views)
    tensors["q"] = rng.standard_normal((3, 4, 64), np.float32)
    layer, y = prepare(op, {}), dispatch(op, tensors)
    exact = dispatch(
        "paged_attention", tensors | {t.name: values[:, half].swapaxes(1, 2) for half, t in enumerate(caches(op))}
    )
    assert np.linalg.norm(y - exact) < 0.1 * np.linalg.norm(exact)
    dispatch(layer, tensors)
    tracemalloc.start()
    again = dispatch(layer, tensors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.size // 8 and np.array_equal(again, y)


def test_other_layouts_and_constant_caches_give_the_same_result():
    rng = np.random.default_rng(8)
    q, k = rng.standard_normal((2, 30, 4, 32), np.float32)
    blocks = kgen.load_format("q8_0").quantize(k)
    y = dispatch("attention_q8_0", {"q": q, "k": blocks, "v": blocks})
    out = np.empty((32, 4, 30), np.float32).T
    dispatch(
        "attention_q8_0",
        {"q": np.asfortranarray(q), "k": np.asfortranarray(blocks), "v": blocks[::-1].copy()[::-1]},
        out=out,
    )
    np.testing.assert_array_equal(out, y)
    np.testing.assert_array_equal(dispatch(prepare("attention_q8_0", {"k": blocks, "v": blocks}), {"q": q}), y)


@pytest.mark.parametrize("target", ["c", "reference"])
@pytest.mark.parametrize(("name", "place", "value", "message"), BAD_TABLES)
def test_a_table_out_of_range_is_refused_by_name(target, name, place, value, message):
    tensors, pages = page_table((2, 1), (7, 3), 4, np.random.default_rng(9))
    cache, layer = np.ones((pages, 4, 1, 16), np.float16), prepare("paged_attention", {}, target=target)
    tensors |= {"q": np.ones((3, 2, 16), np.float32), "paged_k_cache": cache, "paged_v_cache": cache}
    out = dispatch(layer, tensors)
    tensors[name][place], out[...] = value, 7
    with pytest.raises(TensorError, match=f"paged_attention: {name} holds {message}$"):
        dispatch(layer, tensors, out=out)
    assert (out == 7).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "isa", [isa for isa in ISAS if isa not in RUNNABLE and ISAS[isa].architecture == platform.machine()]
)
def test_what_cannot_run_here_compiles(isa):
    for source in TARGET.sources(attention_op("q5_1", "f16", a8=True), isa):
        assert binary(source).exists()
