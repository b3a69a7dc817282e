"""Races `experts_F_a8` against ggml's mul_mat_id. Needs the `bench` extra.

    python tools/bench_experts.py [--format q4_k] [--tokens 512,1] [--shape 128x768x2048] [--slots 8] [--down]

A ratio is the time of ggml's faster layout over kgen's. Calls of few tokens take turns over experts and over copies of
the weights, so that none is found in a cache.
"""

import argparse
from contextlib import ExitStack
from functools import partial

import numpy as np
from bench_cpu import UNCACHED_BYTES, Bench, Calls, check_agreement
from cpu_peers import ggml
from cpu_peers.limits import limits

from kgen.runtime import Prepared, dispatch, prepare
from kgen.runtime.c.processor import thread_count
from kgen.toolchain.cc import host_isa


def routes(rng: np.random.Generator, tokens: int, slots: int, experts: int, skew: float) -> list[np.ndarray]:
    """The ids of calls that together pick about every expert. With `skew`, expert i has a weight of 1 / i^skew."""
    if tokens == 1 and not skew:
        return list(rng.permutation(experts)[: experts // slots * slots].astype(np.int32).reshape(-1, 1, slots))
    scores = rng.gumbel(size=(-(-experts // (tokens * slots)), tokens, experts)) - skew * np.log(np.arange(experts) + 1)
    return list(np.argsort(-scores)[..., :slots].astype(np.int32).copy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="c")
    parser.add_argument("--format", default="q4_k")
    parser.add_argument("--shape", default="128x768x2048", help="E x N x K")
    parser.add_argument("--slots", type=int, default=8, help="the experts of each token")
    parser.add_argument("--tokens", default="512,1")
    parser.add_argument("--down", action="store_true", help="x has a row for each slot, as in a down projection")
    parser.add_argument("--skew", type=float, default=0, help="how unevenly experts are picked; 1 is Zipf's law")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    (experts, n, k), fmt, rng = map(int, options.shape.split("x")), options.format, np.random.default_rng(0)
    isa, threads = options.target.partition(":")[2] or host_isa(), thread_count()
    bench = Bench(options.target, threads, options.rounds, *limits(isa, threads))
    some = ggml.quantized(rng.standard_normal((127, k), np.float32), fmt)
    w = some[np.arange(experts * n) % len(some)].reshape(experts, n, -1)
    print(f"experts_{fmt}_a8, {experts} experts of {n} x {k}, {options.slots} a token, {bench.threads} threads")
    layers: list[Prepared] = []
    for tokens in map(int, options.tokens.split(",")):
        each = routes(rng, tokens, options.slots, experts, options.skew)
        is_cold = len(each) > 1
        copies = max(1, UNCACHED_BYTES // w.nbytes) if is_cold else 1
        layers += [prepare(f"experts_{fmt}_a8", {"w": w}, target=bench.target) for _ in range(copies - len(layers))]
        x = rng.standard_normal((tokens, options.slots, k) if options.down else (tokens, k), np.float32)
        y = np.empty((tokens, options.slots, n), np.float32)  # ggml's is allocated once too
        calls = [partial(dispatch, layer, {"x": x, "ids": ids}, out=y) for layer in layers[:copies] for ids in each]
        for call in calls:
            call()
        with ExitStack() as cleanup:
            runners: dict[str, Calls] = {
                "kgen": calls,
                **ggml.products(cleanup, w, fmt, x, bench.threads, copies, each),
            }
            check_agreement(runners, 0.03)
            read = int(np.mean([len(np.unique(ids)) for ids in each]) * w[0].nbytes)
            bench.report(f"{tokens} tokens", bench.race(runners), 2 * tokens * options.slots * n * k, read * is_cold)


if __name__ == "__main__":
    main()
