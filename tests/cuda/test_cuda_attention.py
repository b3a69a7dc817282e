"""Attention on CUDA, against the reference. Most tests share kernels, since those cost more than shapes do."""

import warnings
from unittest import mock

import gpu_model
import numpy as np
import pytest
from attention_cases import BAD_TABLES, attention_op, in_torch, page_table, ragged_pages, some_settings
from gpu_bench import ARCHS, ON_HARDWARE, check_machine_code, on
from graph.graph_kit import GraphSource, assert_close, graph_of
from header_programs import NVCC, HeaderProgram, for_cuda
from random_formats import draw_format

from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.attention import candidates
from kgen.emitters.cuda.schedule.attention.operands import attention_tolerance
from kgen.emitters.cuda.schedule.attention.steps import AttentionCall
from kgen.emitters.cuda.schedule.machine import usual_machine
from kgen.errors import KgenWarning, TargetError, TensorError
from kgen.graph import ops
from kgen.graph.evaluate import evaluate
from kgen.graph.model import Model
from kgen.ir.attention import caches
from kgen.ir.attributes import read_attributes
from kgen.ir.problem import Choice
from kgen.ops.library import load_op
from kgen.reference.compare import mismatch, poisoned
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda import backend
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.runtime.tensors import DeviceArray
from kgen.spec.dtypes import BF16
from kgen.spec.format import read_format

DECODE, PREFILL, WIDE, HOPPER = ("mma", 16), ("mma", 64), ("mma", 128), ("wgmma", 128)
HALVES = attention_op("f16", "f16", paged=True, q=["f32"])
MASKED = {"mask": "f32 B T S", "sinks": "f16 H", "key_lengths": "i32 B", "query_offsets": "i32 B"}
ORDERS = [{"order": order, "delivery": when} for order in ("forward", "reverse") for when in ("late", "immediate")]


def slow(case):
    return pytest.param(*case.values, marks=[*case.marks, pytest.mark.slow], id=case.id)


def run(op, tensors, tiling, split=1, instruction=None, **settings):
    """On one tiling, also if the cost model would never offer it. The output and the workspace start as NaN."""
    layer = prepare(op, {}, target="cuda", **settings)
    signature, offered = layer.signature(tensors), layer.candidates(tensors)
    found = next(each for each in offered if (each.kernel, each["tile_m"]) == tiling)
    choice = Choice.of(found.kernel, tile_m=found["tile_m"], tile_n=found["tile_n"], split=split)
    out = to_device(poisoned(signature.outputs[0].caller_shape, op.output.dtype.numpy))
    with mock.patch.object(layer.backend, "candidates", return_value=[choice]), warnings.catch_warnings():
        warnings.simplefilter("error")
        pinned = layer.pinned(choice)
        workspace = to_device(poisoned((pinned.workspace_bytes(tensors),), np.dtype(np.uint8)))
        dispatch(pinned, tensors, out=out, workspace=workspace)
    if instruction:
        steps = layer.backend.launches(layer.layers[0], signature.problems[0][1], choice)
        for wanted in instruction.split():
            check_machine_code(list(map(kernel_source, steps.kernels)), f" {wanted}.")
    return to_host(out)


def check(op, tensors, tiling, split=1, instruction=None, **settings):
    y = run(op, tensors, tiling, split, instruction, **settings)
    fault = mismatch(op, tensors, {"y": y}, read_attributes(op, settings), tolerance=attention_tolerance(op))
    assert fault is None, (fault, split, settings)
    return y


def check_ragged(op, sizes, tiling, instruction, model, rounds=2, **more):
    """Sequences around the edges of tiles, in pages whose other rows hold NaN."""
    rng = np.random.default_rng(sizes)
    for turn in range(rounds):
        model(**ORDERS[3 * turn % 4])
        queries = rng.permutation([0, 1, 1, rng.integers(2, 9), tiling[1] // 3 + 1])
        lengths = [max(count + rng.choice([-2, 0, 1, 63, 64, 65, 129, 260]), 0) for count in queries]
        group = int(rng.choice([1, 2, 3, 4, 7]))
        tensors = ragged_pages(op, rng, sizes, queries, lengths, group, op.x.dtype.numpy, **more)
        y = check(op, tensors, tiling, (1, 3, 1, 12)[turn], instruction if turn == 1 else None, **some_settings(rng))
        assert np.isfinite(y.astype(np.float32)).all()


@pytest.mark.parametrize("sizes", [(64, 64), (16, 48), (20, 7)])
def test_decoding_on_ragged_pages(sizes, model):
    check_ragged(HALVES, sizes, DECODE, "HMMA", model, rounds=4)


@pytest.mark.parametrize(
    ("kernel", "tile_m", "types", "size", "page", "instruction"),
    [
        on("sm_90a", *HOPPER, "f16 f16 f16", 64, 128, "HGMMA UTMALDG"),
        slow(on("sm_90a", *HOPPER, "bf16 bf16 bf16", 200, 16, "HGMMA")),
        slow(on("sm_80", *WIDE, "bf16 f16 bf16", 80, 5, "HMMA")),
        slow(on("sm_89", "mma", 32, "f32 f32 f32", 256, 16, "HMMA")),
        slow(on("sm_120a", *DECODE, "f16 bf16 f32", 130, 1, "HMMA")),
    ],
)
def test_tilings_and_types(kernel, tile_m, types, size, page, instruction, model):
    q, k, v = types.split()
    op = attention_op(k, v, paged=True, q=[q])
    check_ragged(op, (size, size), (kernel, tile_m), instruction, model, page_sizes=[page])


@pytest.mark.parametrize(
    ("kernel", "tile_m", "q", "k", "v", "size", "instruction"),
    [
        on("sm_80", *DECODE, "f32", "q8_0", "q4_0", 32, "IMMA HMMA"),
        on("sm_90a", *HOPPER, "bf16", "q5_1", "f16", 64, "IMMA HGMMA"),
        slow(on("sm_90a", *DECODE, "bf16", "q4_k", "iq4_nl", 256, "IMMA")),
    ],
)
def test_integer_products(kernel, tile_m, q, k, v, size, instruction, model):
    check_ragged(attention_op(k, v, paged=True, a8=True, q=[q]), (size, size), (kernel, tile_m), instruction, model)


@pytest.mark.parametrize("seed", [4, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 3))])
def test_random_formats(seed, tmp_path, model):
    k, v = (read_format(draw_format(2 * seed + side, tmp_path)) for side in (0, 1))
    op = attention_op(k, v, paged=True, a8=seed % 2 == 0, q=[("f32", "bf16", "f32")[seed % 3]])
    sizes = [cache.format.weights * max(48 // cache.format.weights, 1) for cache in caches(op)]
    check_ragged(op, sizes, (DECODE, PREFILL)[seed // 2 % 2], None, model)


def masked_inputs(rng, batch, queries, keys, kv_heads=2, group=2):
    """For [B, H, T, D], with every optional input."""
    k, v = rng.standard_normal((2, batch, kv_heads, keys, 24), np.float32)
    tensors = {"q": rng.standard_normal((batch, kv_heads * group, queries, 24), np.float32), "k": k, "v": v}
    tensors |= {"mask": np.zeros((batch, queries, keys), np.float32), "key_lengths": np.full(batch, keys, np.int32)}
    tensors["query_offsets"] = tensors["key_lengths"] - queries
    return attention_op("f32", "f32", axes="B H T B Hkv S", q=["f32"], **MASKED), tensors | {
        "sinks": np.full(kv_heads * group, -np.inf, np.float16)
    }


def test_batches_with_masks_sinks_lengths_and_offsets():
    rng = np.random.default_rng(0)
    for case in range(6):
        batch, queries, keys, kv_heads, group = map(int, rng.integers(1, (4, 40, 200, 3, 4)))
        op, tensors = masked_inputs(rng, batch, queries, keys, kv_heads, group)
        bias = rng.standard_normal(tensors["mask"].shape, np.float32)
        tensors["mask"] = np.where(bias > 0.7, -np.inf, bias).astype(np.float32)
        tensors["sinks"] = 3 * rng.standard_normal(kv_heads * group).astype(np.float16)
        tensors["key_lengths"] = rng.integers(0, keys + 1, batch, np.int32)
        tensors["query_offsets"] = rng.integers(-3, keys + 3, batch, np.int32)
        check(op, tensors, PREFILL, 1 + case % 2, **some_settings(rng))
    tensors["key_lengths"][0] = keys + 1
    with pytest.raises(TensorError, match=f"key_lengths holds {keys + 1}; expected 0 to {keys}$"):
        run(op, tensors, PREFILL)


@pytest.mark.slow
def test_tables_with_no_axes_come_by_value_or_are_constant():
    more = {"mask": "bool S", "key_lengths": "i32", "query_offsets": "i32"}
    op, rng = attention_op("f16", "f16", q=["f16"], **more), np.random.default_rng(0)
    tensors = dict(zip("qkv", (rng.standard_normal((n, 2, 16)).astype(np.float16) for n in (3, 90, 90)), strict=True))
    tables = {"mask": rng.random(90) < 0.7, "key_lengths": np.array(70, np.int32), "query_offsets": np.int32(68)}
    y = check(op, tensors | {name: np.asarray(table) for name, table in tables.items()}, DECODE)
    layer = prepare(op, tables, target="cuda")
    np.testing.assert_allclose(dispatch(layer, tensors), y, atol=2e-3)


def test_a_key_that_is_not_seen_has_no_part_and_no_key_gives_zeros():
    op, tensors = masked_inputs(np.random.default_rng(1), 1, 20, 150)
    tensors["mask"][0, :, 70], tensors["mask"][0, 0] = -np.inf, -np.inf
    clean = check(op, tensors, PREFILL)
    tensors["k"][0, :, 70], tensors["v"][0, :, 70], tensors["v"][0, 0, -1, 5] = np.nan, np.inf, np.nan
    y = check(op, tensors, PREFILL)
    assert not y[0, :, 0].any() and np.isnan(y[0, :2, -1, 5]).all()
    y[0, :2, -1, 5] = clean[0, :2, -1, 5]
    np.testing.assert_array_equal(y, clean)
    no_keys = {name: tensors[name][:, :, :0] for name in ("k", "v", "mask")} | {"key_lengths": np.int32([0])}
    assert not run(op, tensors | no_keys, PREFILL).any()


@pytest.mark.parametrize("window", [None, 3])
def test_nan_reaches_only_the_queries_that_see_it(window):
    rng = np.random.default_rng(2)
    tensors = ragged_pages(HALVES, rng, (16, 16), [9], [70], 1, page_sizes=[70])
    tensors["paged_v_cache"][tensors["paged_kv_indices"][0], 63] = np.nan
    y = check(HALVES, tensors, DECODE, window=window)
    assert np.isnan(y).all((1, 2)).tolist() == [2 <= query < 2 + (window or 9) for query in range(9)]


def test_extreme_scores():
    op, tensors = masked_inputs(np.random.default_rng(3), 1, 3, 100, 1, 1)
    for settings in ({"scale": 300.0}, {"scale": 0.0}, {"scale": -1.0}, {"softcap": 1e6}):
        check(op, tensors, PREFILL, 2, **settings)
    tensors["mask"][:] = np.finfo(np.float32).min  # finite, so it hides nothing
    np.testing.assert_allclose(
        run(op, tensors, PREFILL, 2, causal=False)[0, 0, 0], tensors["v"].mean(2)[0, 0], atol=1e-6
    )
    halves = ragged_pages(HALVES, np.random.default_rng(3), (16, 16), [2], [90], 2)
    for size in (1e-30, 1e30):  # outside f16's range
        check(HALVES, halves | {"q": halves["q"] * np.float32(size)}, DECODE, scale=1 / size)


def test_f32_keeps_its_accuracy_where_tensor_cores_truncate(model):
    """V has one sign, so that errors would pile up along the keys. PyTorch is the judge."""
    model(sums="truncated")
    op, tensors = masked_inputs(np.random.default_rng(4), 1, 1, 1500, 1, 1)
    tensors["v"] = np.abs(tensors["v"])
    want = in_torch(*(tensors[name][0].swapaxes(0, 1) for name in "qkv"))
    np.testing.assert_allclose(run(op, tensors, PREFILL)[0].swapaxes(0, 1), want, rtol=4e-6)


def test_small_weights_are_not_lost_in_f16():
    """Each is below f16's least number, and together they are the whole result."""
    tensors = ragged_pages(HALVES, np.random.default_rng(5), (16, 16), [1], [640], 1, page_sizes=[640])
    k, v = (tensors[cache.name][tensors["paged_kv_indices"][0]] for cache in caches(HALVES))
    tensors["q"][:], k[:], v[:] = 1, -4.5, 1000
    k[::16], v[::16] = 0, 0
    np.testing.assert_allclose(run(HALVES, tensors, DECODE), 15000 * np.exp(-18.0), rtol=2e-4)


@pytest.mark.parametrize(("name", "place", "value", "message"), BAD_TABLES)
def test_a_table_out_of_range_is_refused_by_name(name, place, value, message):
    tensors, pages = page_table((2, 1), (7, 3), 4, np.random.default_rng(9))
    cache = np.ones((pages, 4, 1, 16), np.float16)
    tensors |= {"q": np.ones((3, 2, 16), np.float32), "paged_k_cache": cache, "paged_v_cache": cache}
    for wild, wanted in ((value, f"holds {message}$"), (2**31 - 1, "holds"), (-(2**31), "holds")):
        bad = tensors[name].copy()
        bad[place] = wild
        with pytest.raises(TensorError, match=f"{name} {wanted}"):
            run(HALVES, tensors | {name: bad}, DECODE, 2)
    np.testing.assert_array_equal(run(HALVES, tensors, DECODE), 1)


def test_a_head_that_is_too_large_is_refused():
    q = np.zeros((1, 1, 264), np.float32)
    with pytest.raises(TargetError, match="head size of 264, and on CUDA the most is 256"):
        dispatch(prepare("attention", {}, target="cuda"), {"q": q, "k": q, "v": q})


@pytest.mark.model_only
def test_a_cache_on_the_gpu_is_read_where_it_lies():
    """As FlashInfer keeps it: K and V in one array, with the heads first. This one starts off 16 bytes."""
    rng = np.random.default_rng(6)
    tensors, pages = page_table((1, 2), (90, 150), 16, rng)
    flat = rng.standard_normal(1 + pages * 2 * 2 * 16 * 32).astype(np.float16)
    tensors["q"], whole = rng.standard_normal((3, 4, 32), np.float32), to_device(flat)
    given = {name: to_device(array) for name, array in tensors.items()}
    for half, cache in enumerate(caches(HALVES)):
        tensors[cache.name] = view = flat[1:].reshape(pages, 2, 2, 16, 32)[:, half].swapaxes(1, 2)
        start = whole.pointer + view.ctypes.data - flat.ctypes.data
        given[cache.name] = DeviceArray(start, view.dtype, view.shape, view.strides, whole.device, whole)
    want = check(HALVES, tensors, DECODE)
    gpu_model.counters.reset()
    np.testing.assert_array_equal(run(HALVES, given, DECODE), want)
    assert len(gpu_model.counters.launches) == 1


def paged_graph(feed, **settings):
    inputs = {name: ops.placeholder(array.dtype, array.shape) for name, array in feed.items()}
    *table, k, v, q = inputs.values()
    return graph_of(ops.paged_attention(q, k, v, *table, **settings), **inputs)


@pytest.mark.model_only
def test_one_cuda_graph_serves_every_length():
    feed = ragged_pages(HALVES, np.random.default_rng(7), (16, 16), [1], [320], 2, page_sizes=[16])
    graph = paged_graph(feed)
    model = Model(GraphSource(graph), "cuda")
    model.run(feed)
    gpu_model.counters.reset()
    for pages, last in ((1, 1), (4, 16), (5, 1), (20, 7), (0, 0)):
        feed["paged_kv_indptr"][1], feed["paged_kv_last_page_len"][0] = pages, last
        assert_close(model.run(feed), evaluate(graph, feed))
    assert [call for call in gpu_model.counters.calls if "Capture" in call and "Begin" in call] == []
    feed["paged_kv_indptr"][1] = 22
    with pytest.raises(TensorError, match="paged_kv_indptr holds 22; expected 0 to 21"):
        model.run(feed)


@pytest.mark.model_only
def test_a_kernel_that_fails_its_probe_gives_way(monkeypatch, tmp_path):
    tensors = ragged_pages(HALVES, np.random.default_rng(8), (16, 16), [1], [9], 1)
    layer = prepare(HALVES, {}, target="cuda")
    monkeypatch.setattr("kgen.toolchain.verdicts._verdicts", {})
    monkeypatch.setattr("kgen.toolchain.cache.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(backend, "attention_fault", lambda *given: "a planted fault")
    with pytest.warns(KgenWarning, match="planted"), pytest.raises(TargetError, match="planted"):
        dispatch(layer, tensors)


def llama_call(op, arch, queries, keys, batch=1, size=128, page=64):
    sizes = {"B": batch, "Bounds": batch + 1, "T": queries * batch, "H": 32, "Hkv": 8, "D": size, "Dv": size}
    sizes |= {"S": keys, "Page": page, "Pages": batch * keys // page, "Entries": batch * keys // page}
    return AttentionCall(candidates.dense_problem(op, sizes), usual_machine(arch))


def default_steps(call):
    return candidates.chosen_steps(call, candidates.attention_candidates(call)[0])


@pytest.mark.model_only
@pytest.mark.parametrize("arch", ARCHS)
def test_the_defaults_fill_the_gpu_with_a_bounded_workspace(arch):
    for name in ("paged_attention", "paged_attention_q4_0_a8"):
        op = load_op(name).with_x_dtype(BF16)
        decode, longer, prefill = (
            default_steps(llama_call(op, arch, *shape)) for shape in ((1, 16384), (1, 2**20), (8192, 2**17))
        )
        assert decode.kernels[0].tiles.tile_m == 16
        assert decode.steps[0].blocks > 0.6 * usual_machine(arch).multiprocessors
        assert longer.workspace_bytes < 2 << 20 and prefill.workspace_bytes == 0
        assert prefill.kernels[0].tiles.tile_m >= 64
        assert (prefill.kernels[0].tiles.kernel == "wgmma") == (arch == "sm_90a")


@pytest.mark.model_only
@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
@pytest.mark.parametrize("name", ["attention", "paged_attention", "paged_attention_q8_0_a8"])
def test_a_complete_build_has_every_candidate(name, arch):
    spec = load_op(name)
    built = set(candidates.built_attention_kernels(spec, arch, complete=True))
    for dtype in spec.x.choices:
        op = spec.with_dtypes(dict.fromkeys(["q", *(cache.name for cache in caches(spec) if cache.choices)], dtype))
        for queries, size, page in ((1, 32, 16), (40, 96, 128), (900, 128, 128), (900, 128, 16), (7, 256, 64)):
            call = llama_call(op, arch, queries, 4096, 3, size, page)
            for choice in candidates.attention_candidates(call):
                assert built.issuperset(candidates.chosen_steps(call, choice).kernels)


@pytest.mark.slow
@pytest.mark.arch("sm_90a")
@pytest.mark.skipif(not NVCC, reason="needs nvcc")
def test_a_header_has_attention(tmp_path, monkeypatch):
    choice = Choice.of("wgmma", tile_m=128, tile_n=128, split=2)  # the one with most kinds of argument
    monkeypatch.setattr("kgen.emitters.cuda.families.attention_candidates", lambda call: [choice])
    op = attention_op("f16", "f16", paged=True)
    feed = ragged_pages(op, np.random.default_rng(0), (64, 64), [1, 20], [150, 200], 4, page_sizes=[128])
    graph, (build, launcher) = paged_graph(feed, softcap=3.0), for_cuda("sm_90a", not ON_HARDWARE)
    program = HeaderProgram(GraphSource(graph), feed, tmp_path, target="cuda", arch="sm_90a")
    assert "wgmma_tma" in program.files[0].read_text()
    program.build(build)
    assert_close(program.run(feed, launcher), evaluate(graph, feed))
