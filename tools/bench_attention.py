"""Races kgen's attention, through `dispatch`, against ggml's flash_attn_ext. Needs the `bench` extra.

    python tools/bench_attention.py [--shapes 512x4096,1x16384] [--caches f16,q8_0,q4_0] [--heads 32,8,128]

A shape is queries x keys, and a ratio is ggml's time over kgen's, in the layout of the cache that suits ggml better.
Both quantize the queries for a quantized cache. Where ggml takes over a second, it gets a single call.
"""

import argparse
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
from bench_cpu import UNCACHED_BYTES, Bench, Calls, check_agreement
from cpu_peers import ggml
from cpu_peers.limits import limits

from kgen.runtime import dispatch, prepare
from kgen.runtime.c.processor import thread_count
from kgen.toolchain.cc import host_isa

_DRAWN_KEYS = 509  # the rest repeat these


def cache_of(rng: np.random.Generator, cache: str, keys: int, kv_heads: int, size: int) -> np.ndarray:
    values = rng.standard_normal((_DRAWN_KEYS * kv_heads, size), np.float32)
    rows = values.astype(np.float16) if cache == "f16" else ggml.quantized(values, cache)
    return rows.reshape(_DRAWN_KEYS, kv_heads, -1)[np.arange(keys) % _DRAWN_KEYS]


def race(bench: Bench, cache: str, queries: int, keys: int, heads: int, kv_heads: int, size: int) -> None:
    """One query takes turns over several caches, as a model's layers do, so that it finds each in memory."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((queries, heads, size), np.float32)
    k, v = (cache_of(rng, cache, keys, kv_heads, size) for _ in "kv")
    copies = -(-UNCACHED_BYTES // (2 * k.nbytes)) if queries == 1 else 1
    layer = prepare("attention" if cache == "f16" else f"attention_{cache}_a8", {}, target=bench.target)
    ours: Calls = [partial(dispatch, layer, {"q": q, "k": k.copy(), "v": v.copy()}) for _ in range(copies)]
    runners, seconds = {"kgen": ours}, {}
    with ExitStack() as cleanup:
        for name, heads_first in (("ggml", False), ("ggml with heads first", True)):
            theirs = [ggml.attention(cleanup, q, k, v, cache, bench.threads, heads_first) for _ in range(copies)]
            start = time.perf_counter()
            first = theirs[0]()
            seconds[name] = time.perf_counter() - start
            check_agreement({"kgen": ours, name: [first.copy]}, 0.02)
            runners |= {name: theirs} if seconds[name] < 1 else {}
        seconds |= bench.race(runners)
    scores = heads * queries * (2 * keys - queries + 1) // 2
    bench.report(f"{queries}x{keys} {cache}", seconds, 4 * scores * size, 2 * k.nbytes * (queries == 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="c")
    parser.add_argument("--shapes", default="512x4096,1x16384")
    parser.add_argument("--caches", default="f16,q8_0,q4_0")
    parser.add_argument("--heads", default="32,8,128", help="those of q, those of K and V, and their size")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    isa, threads = options.target.partition(":")[2] or host_isa(), thread_count()
    bench = Bench(options.target, threads, options.rounds, None, limits(isa, threads)[1])
    print(f"{isa} on {threads} threads. Percentages are of the memory's {bench.bytes_limit / 1e9:.1f} GB/s")
    for shape in options.shapes.split(","):
        for cache in options.caches.split(","):
            race(bench, cache, *map(int, shape.split("x")), *map(int, options.heads.split(",")))


if __name__ == "__main__":
    main()
