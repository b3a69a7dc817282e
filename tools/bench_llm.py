#!/usr/bin/env python3
"""Races whole language models on the C target against llama.cpp, with as many threads.

    python tools/bench_llm.py MODEL.gguf[:KV_CACHE[:PAST]]... [--parts race,batch,load] [--alone]

race   Tokens a second for a prompt of 512 and then 32 single tokens, after PAST tokens in a cache of that type.
batch  Tokens a second of eight sequences that decode together, over those of one.
load   In new processes: seconds to the first logits with an empty and a warm kernel cache, and the peak memory.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import kgen.llm
from kgen.runtime.c.processor import model, thread_count

PROMPT, REPLY, BATCH = 512, 32, 8

_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *message: None)
_LOAD = """
import sys, time
import kgen.llm
start = time.perf_counter()
lm = kgen.llm.load(sys.argv[1], kv_cache=sys.argv[2])
(sequence := lm.sequence()).feed([1])
seconds = time.perf_counter() - start
sequence.feed(range(int(sys.argv[3])))
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024
print(seconds, (peak - lm.cache_bytes) / lm.files.nbytes)
"""


class Work(NamedTuple):
    path: str
    kv_cache: str = "f16"
    past: str = "0"

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}, {self.kv_cache} cache of {self.past}"


class LlamaSequence:
    """llama.cpp through its C interface, with the `feed` and `truncate` of a sequence."""

    def __init__(self, work: Work, flash_attention: bool) -> None:
        import gguf
        import llama_cpp

        self.api: Any = llama_cpp
        api = self.api
        self.model = api.llama_model_load_from_file(os.fsencode(work.path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = int(work.past) + 2 * PROMPT
        settings.n_threads = settings.n_threads_batch = thread_count()
        settings.type_k = settings.type_v = gguf.GGMLQuantizationType[work.kv_cache.upper()]
        settings.flash_attn_type = int(flash_attention)
        self.context = api.llama_init_from_model(self.model, settings)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))

    def feed(self, tokens: np.ndarray) -> np.ndarray:
        held = np.ctypeslib.as_ctypes(np.array(tokens, np.int32))
        if self.api.llama_decode(self.context, self.api.llama_batch_get_one(held, len(tokens))):
            raise SystemExit("llama_decode failed")
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (self.vocabulary,)).copy()

    def truncate(self, length: int) -> None:
        self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.context), 0, length, -1)

    def __del__(self) -> None:
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)


def rates(sequences: Mapping[str, Any], tokens: np.ndarray, rounds: int) -> dict[str, list[float]]:
    """The median prefill and decode of each. They take turns, so that a change in the machine's speed hits all."""
    past, found = len(tokens) - PROMPT - REPLY, {name: list[tuple[float, float]]() for name in sequences}
    for sequence in sequences.values():
        sequence.feed(tokens[: past + 8])
        sequence.feed(tokens[:1])
    for _ in range(rounds):
        for name, sequence in sequences.items():
            sequence.truncate(past)
            time.sleep(0.1)  # the other's threads stop spinning
            start = time.perf_counter()
            sequence.feed(tokens[past:-REPLY])
            middle = time.perf_counter()
            for token in tokens[-REPLY:, None]:
                sequence.feed(token)
            found[name].append((PROMPT / (middle - start), REPLY / (time.perf_counter() - middle)))
    return {name: [statistics.median(each) for each in zip(*pairs, strict=True)] for name, pairs in found.items()}


def race(works: Sequence[Work], rounds: int, is_alone: bool) -> None:
    if not is_alone:
        import llama_cpp

        llama_cpp.llama_log_set(_SILENCE, None)
    ratios = []
    for work in works:
        lm = kgen.llm.load(work.path, kv_cache=work.kv_cache)
        sequences: dict[str, Any] = {"kgen": lm.sequence()}
        # Either way may be llama.cpp's faster one, but a quantized cache needs flash attention.
        for flash in [] if is_alone else [True, False] if work.kv_cache == "f16" else [True]:
            sequences[f"llama.cpp, flash {flash}"] = LlamaSequence(work, flash)
        tokens = np.random.default_rng(0).integers(0, lm.vocabulary, int(work.past) + PROMPT + REPLY)
        ours, *others = rates(sequences, tokens, rounds).values()
        print(f"{work}: prefill {ours[0]:.1f}, decode {ours[1]:.1f}", end="", flush=True)
        if others:
            best = np.max(others, 0)
            ratios.append(ratio := ours / best)
            print(f"; llama.cpp {best[0]:.1f}, {best[1]:.1f}; ratios {ratio[0]:.2f}, {ratio[1]:.2f}", end="")
        print(flush=True)
    if ratios:
        shallow = [ratio[0] for ratio, work in zip(ratios, works, strict=True) if not int(work.past)] or [np.nan]
        prefill, decode = np.exp(np.log(shallow).mean()), np.exp(np.log(ratios)[:, 1].mean())
        print(f"Geometric means: prefill on an empty cache {prefill:.2f}, decode {decode:.2f}")


def batch(work: Work, rounds: int) -> None:
    lm, rng = kgen.llm.load(work.path, kv_cache=work.kv_cache), np.random.default_rng(0)
    sequences, lengths = [lm.sequence() for _ in range(BATCH)], [int(work.past) + 16 + 4 * i for i in range(BATCH)]
    lm.feed(sequences, [rng.integers(0, lm.vocabulary, length) for length in lengths])

    def rate(count: int) -> float:
        start = time.perf_counter()
        for tokens in rng.integers(0, lm.vocabulary, (REPLY // 4, count, 1)):
            lm.feed(sequences[:count], tokens)
        return REPLY // 4 * count / (time.perf_counter() - start)

    one, many = np.median([(rate(1), rate(BATCH)) for _ in range(rounds)], 0)
    print(f"{work}: {one:.1f} tokens a second for one sequence, {many:.1f} for {BATCH}; ratio {many / one:.2f}")


def load(work: Work) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state, prompt in (("an empty", 1), ("a warm", PROMPT)):
            command = [sys.executable, "-c", _LOAD, work.path, work.kv_cache, str(prompt)]
            seconds, peak = map(float, subprocess.check_output(command, env=os.environ | {"KGEN_CACHE": cache}).split())
            print(f"{work}: {seconds:.2f} s to the first logits with {state} kernel cache", flush=True)
    print(f"{work}: the peak memory over a prompt of {PROMPT}, less the KV cache, is {peak:.3f} times the file")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="+", type=lambda text: Work(*text.split(":")))
    parser.add_argument("--parts", default="race", type=lambda text: text.split(","))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out of the race")
    arguments = parser.parse_args()
    print(f"{model()}, {thread_count()} threads")
    if "race" in arguments.parts:
        race(arguments.works, arguments.rounds, arguments.alone)
    for work in arguments.works:
        if "batch" in arguments.parts:
            batch(work, arguments.rounds)
        if "load" in arguments.parts:
            load(work)


if __name__ == "__main__":
    main()
