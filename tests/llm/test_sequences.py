"""A tiny model on generated kernels, against NumPy in float64."""

import copy
import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from commands import kgen as command
from threadpoolctl import threadpool_limits
from tiny_llms import error, forward, random_tokens, random_weights, write_gguf

import kgen.llm
from kgen.errors import KgenError, OutOfMemoryError, TensorError
from kgen.llm import cache, model
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.layer_range import LayerRange, with_tensors
from kgen.llm.stored_model import open_stored
from kgen.runtime import records
from kgen.runtime.backend import open_backend
from kgen.runtime.c.executable import NativeRun

EXACT = 2e-5


@pytest.fixture(scope="module", autouse=True)
def one_blas_thread():
    """The oracle's small products gain nothing from more, and their spinning would slow the other tests."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("llm") / "tiny.gguf"
    return path, write_gguf(path, random_weights())


@pytest.fixture(scope="module")
def weights(file):
    return file[1]


@pytest.fixture(scope="module")
def lm(file):
    return kgen.llm.load(file[0], a8=False, kv_cache="f32", context=400)


def test_a_feed_is_one_native_call_and_a_long_one_goes_in_chunks(lm, weights, monkeypatch):
    tokens, calls, run = random_tokens(300), [], NativeRun.__call__
    monkeypatch.setattr(NativeRun, "__call__", lambda *arguments: calls.append(run(*arguments)))
    want = forward(weights, tokens)
    assert error(lm.sequence().feed(tokens, all_logits=True), want) < EXACT and len(calls) == 1
    monkeypatch.setattr(model, "CHUNK", 70)
    assert error(lm.sequence().feed(tokens, all_logits=True), want) < EXACT and len(calls) == 6
    assert error(lm.sequence().feed(tokens), want[-1]) < EXACT


def test_sequences_come_and_go_in_one_pool(lm, weights, monkeypatch):
    monkeypatch.setattr(model, "CHUNK", 100)
    monkeypatch.setattr(cache, "_SPARE_BYTES", 0)
    rng, sequences = np.random.default_rng(1), [lm.sequence() for _ in range(5)]
    for step in range(25):
        chosen = [sequences[i] for i in rng.permutation(5)[: rng.integers(1, 6)] if len(sequences[i]) < 250]
        lists = [random_tokens(rng.choice([1, 1, 2, 63, 64, 65, 130]), rng) for _ in chosen]
        before, all_logits = [sequence.tokens for sequence in chosen], step % 3 == 0
        for sequence, old, new, got in zip(chosen, before, lists, lm.feed(chosen, lists, all_logits), strict=True):
            assert sequence.tokens == [*old, *new]
            assert error(got, forward(weights, sequence.tokens)[slice(len(old), None) if all_logits else -1]) < EXACT
        cut = sequences[rng.integers(5)]
        cut.truncate(rng.integers(len(cut) + 1))
        if step % 4 == 0:
            sequences[rng.integers(5)] = lm.sequence()
    chosen = sequence = cut = None
    gc.collect()
    assert lm.cache_bytes == sum(-(-len(each) // 64) for each in sequences) * 64 * 2 * 2 * 2 * 32 * 4
    sequences.clear()
    assert lm.cache_bytes == 0 and lm.runner.pool.capacity <= 16


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_take_memory_as_they_fill_and_give_it_back():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20

    pool, start = cache.PagePool(open_backend("c"), {"k": (np.dtype(np.uint8), (16384,))}), resident()
    pages = pool.take(64)  # of 1 MiB
    assert resident() - start < 8
    pool.arrays["k"][:] = 1
    assert resident() - start > 56
    pool.give_back(pages[:-1])
    assert resident() - start < 24 and pool.arrays["k"][-64:].all()


def test_an_error_leaves_every_sequence_as_it_was(lm, weights, monkeypatch):
    tokens, (first, second) = random_tokens(200), (lm.sequence(), lm.sequence())
    first.feed(tokens[:60])
    held = lm.cache_bytes
    for bad, message in [
        *(([1, 77], "token 77 is outside"), ([-1], "token -1"), ([2**40], "outside"), ([1.0], "integers")),
        *(([], "one or more"), ([[1]], "integers"), (3, "a list"), ("text", "not text"), ([1] * 341, "context of 400")),
    ]:
        with pytest.raises(TensorError, match=message):
            lm.feed([second, first], [[1], bad])
    for sequences, message in [([first, first], "twice"), ([first], "1 sequences, but 2"), ([first, None], "its own")]:
        with pytest.raises(TensorError, match=message):
            lm.feed(sequences, [[1], [2]])
    for length in (61, -1, 1.5):
        with pytest.raises(TensorError, match="cannot be truncated"):
            first.truncate(length)
    with pytest.raises(KgenError, match="cannot be pickled or copied"):
        copy.copy(first)
    for fault, raised in ((KeyboardInterrupt, KeyboardInterrupt), (MemoryError, OutOfMemoryError)):
        with monkeypatch.context() as patch, pytest.raises(raised):

            def fail_after_a_chunk(rows, spans, outputs, fault=fault, run=lm.runner.run):
                run(rows, spans, outputs)
                raise fault

            patch.setattr(model, "CHUNK", 50)
            patch.setattr(lm.runner, "run", fail_after_a_chunk)
            lm.feed([first, second], [tokens[::-1], tokens])
    assert (len(first), len(second), lm.cache_bytes) == (60, 0, held)
    assert error(first.feed(tokens[60:]), forward(weights, tokens)[-1]) < EXACT


def test_threads_share_a_model(lm, weights):
    def decode(seed):
        sequence, tokens = lm.sequence(), random_tokens(90, seed)
        sequence.feed(tokens[:50])
        return error(np.stack([sequence.feed([token]) for token in tokens[50:]]), forward(weights, tokens)[50:])

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(decode, range(8))) < EXACT


@pytest.mark.parametrize(
    ("a8", "kv_cache", "least", "most"),
    [
        (True, "q8_0", 1e-3, 0.05),
        pytest.param(False, ("bf16", "q4_0"), 1e-2, 0.35, marks=pytest.mark.slow),
    ],
)
def test_quantized_activations_and_caches(file, weights, a8, kv_cache, least, most):
    reports, tokens = [], random_tokens(80)
    sequence = kgen.llm.load(
        file[0], a8=a8, kv_cache=kv_cache, progress=lambda *sizes: reports.append(sizes)
    ).sequence()
    got = np.concatenate(
        [sequence.feed(tokens[:70], all_logits=True), *(sequence.feed([t])[None] for t in tokens[70:])]
    )
    assert least < error(got, forward(weights, tokens)) < most
    total = sum(array.size for array in weights.values() if array.ndim == 2) // 32 * 34
    assert reports == sorted(reports) and (reports[0], reports[-1]) == ((0, total), (total, total))


@pytest.mark.slow
def test_layers_run_one_at_a_time_with_other_weights(file, weights):
    name, tokens, seen = "model.layers.1.mlp.up_proj.weight", random_tokens(140).reshape(2, 70), {}
    changed = weights | {name: np.float32(weights[name][::-1])}
    stored = with_tensors(open_stored(file[0]), 1, {"up": StoredTensor.of_array(name, changed[name])})
    hidden = LayerRange(stored, range(1), embeds=True)(tokens)["hidden"]
    found = LayerRange(stored, range(1, 2), taps=["hidden", "1.k", "1.output", "1.up", "1.down"])(hidden)
    logits = LayerRange(stored, range(0), predicts=True)(found["hidden"])["logits"]
    assert error(logits[1], forward(changed, tokens[1], seen)) < EXACT
    for role, own in {"k": "self_attn.k", "output": "self_attn.o", "up": "mlp.up", "down": "mlp.down"}.items():
        assert error(found[f"1.{role}"][1], seen[f"layers.1.{own}_proj"]) < EXACT


def test_the_commands_go_layer_by_layer(file):
    options = file[0], "--kv-cache", "q8_0", "--shape", "tokens=2,sequences=3,past=70"
    shown = command("explain", *options).out
    assert "2 tokens after 70 in 3 sequences" in shown and "KV cache 0.3 KiB a token" in shown
    assert all(f" {name} " in shown for name in ("0.q", "0.attention", "1.gate", "1.down", "head"))
    assert re.search(r"attention +[\w ]+ +2 .*tokens a second", command("bench", *options).out, re.DOTALL)
    assert "no size 'token'. Did you mean 'tokens'?" in command("explain", file[0], "--shape", "token=1", status=1).err


@pytest.mark.slow
def test_autotune_checks_and_tunes_the_layers_of_a_pass(file, monkeypatch, tmp_path):
    monkeypatch.setattr(records, "folder", lambda: tmp_path)
    out = command("autotune", file[0], "--kv-cache", "q8_0", "--shape", "tokens=24,past=40", "--no-isolate").out
    assert "0.gate" in out and "Stored" in out and "rejected" not in out
