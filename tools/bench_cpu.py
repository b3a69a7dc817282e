"""Races kgen's C kernels, through `dispatch`, against ggml, ONNX Runtime and oneDNN. Needs the `bench` extra.

    python tools/bench_cpu.py [int8] [formats] [packing] [--target c:avx2] [--formats q4_k,q6_k] [--rows 1,16]

A ratio is the faster peer's time over kgen's. oneDNN is held to the target's instruction set. ONNX Runtime cannot be,
so it is left out if the processor has a better one. To race another build of ggml, name the folder of its libraries in
GGML_LIBRARIES. With --weights MODEL.onnx, the int8 weights are that model's, repeated to fill each shape.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cpu_peers import ggml
from cpu_peers.instruction_sets import hold_peers
from cpu_peers.limits import limit_runners, limits

from kgen.formats.definition import random_blocks
from kgen.formats.normal import normal_form
from kgen.runtime import dispatch, prepare
from kgen.runtime.c.processor import thread_count
from kgen.spec.format import read_format
from kgen.toolchain.cc import host_isa

CALL_SHAPE = (1, 64, 64)  # which times only the call, and so is left out of the mean
INT8_SHAPES = ((16, 1024, 1024), (128, 1536, 384), (128, 768, 3072), (512, 4096, 4096))
FORMATS = "q4_0,q8_0,q2_k,q3_k,q4_k,q5_k,q6_k,iq4_nl,iq4_xs,mxfp4"
SIZE = 4096  # N and K, for formats
UNCACHED_BYTES = 256 << 20  # one row takes turns over this much weight, as a model's layers do

Calls = Sequence[Callable[[], np.ndarray]]


class Bench(NamedTuple):
    target: str
    threads: int
    rounds: int
    operations_limit: float | None
    bytes_limit: float

    def race(self, runners: Mapping[str, Sequence[Callable[[], object]]]) -> dict[str, float]:
        """Median seconds a call. Runners alternate, so that a change in the machine's speed hits them alike."""
        laps: dict[str, list[float]] = {name: [] for name in runners}
        turns = {name: itertools.cycle(calls) for name, calls in runners.items()}
        for _, name in itertools.product(range(self.rounds), runners):
            time.sleep(0.03)  # the last runner's threads stop spinning
            next(turns[name])()
            start = time.perf_counter()
            for count, call in enumerate(turns[name], 1):
                call()
                if (spent := time.perf_counter() - start) > 0.08:
                    laps[name].append(spent / count)
                    break
        return {name: statistics.median(times) for name, times in laps.items()}

    def report(self, label: str, seconds: Mapping[str, float], operations: int, cold_bytes: int = 0) -> float:
        ours = seconds["kgen"]
        ratio = min(spent for name, spent in seconds.items() if name != "kgen") / ours
        if cold_bytes:
            rate = f"{cold_bytes / ours / 1e9:5.1f} GB/s  {cold_bytes / ours / self.bytes_limit:4.0%}"
        else:
            share = f"{operations / ours / self.operations_limit:4.0%}" if self.operations_limit else ""
            rate = f"{operations / ours / 1e12:5.2f} TOP/s {share}"
        times = ", ".join(f"{name} {spent * 1e6:,.1f}" for name, spent in seconds.items())
        print(f"  {label:16} {ratio:5.2f}x  {rate}  ({times} us)", flush=True)
        return ratio

    def race_with_limit(self, label: str, runners: Mapping[str, Calls], operations: int, cold_bytes: int = 0) -> float:
        """Reports kgen's share of a limit that takes turns with the runners, since a shared machine's speed drifts."""
        limit = limit_runners(self.target.partition(":")[2] or host_isa(), self.threads)[bool(cold_bytes)]
        if limit is None:
            return self.report(label, self.race(runners), operations)
        seconds = self.race({**runners, "limit": [limit.run]})
        rate = limit.amount / seconds.pop("limit")
        return self._replace(operations_limit=rate, bytes_limit=rate).report(label, seconds, operations, cold_bytes)


def summarize(ratios: Sequence[float]) -> None:
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


def check_agreement(runners: Mapping[str, Calls], tolerance: float) -> None:
    ours = runners["kgen"][0]().astype(np.float64)
    for name, calls in runners.items():
        if (error := np.linalg.norm(calls[0]() - ours) / np.linalg.norm(ours)) > tolerance:
            print(f"  {name} differs from kgen by {error:.1%} below")


def int8_weights(model: Path) -> np.ndarray:
    """Of all its matmuls and convolutions, one output's after another's."""
    import onnx

    arrays = [array for array in map(onnx.numpy_helper.to_array, onnx.load(model).graph.initializer) if array.ndim > 1]
    rows = [array.T if array.ndim == 2 else np.moveaxis(array, 1, -1) for array in arrays if array.dtype == np.int8]
    if not rows:
        raise SystemExit(f"{model} has no int8 weights")
    return np.concatenate([array.ravel() for array in rows])


def race_int8(bench: Bench, real: np.ndarray | None, has_onnx_runtime: bool) -> dict[str, float]:
    from cpu_peers import int8

    print("linear_w8a8, M x N x K")
    rng, ratios = np.random.default_rng(0), {}
    for m, n, k in (CALL_SHAPE, *INT8_SHAPES):
        x = rng.integers(256, size=(m, k), dtype=np.uint8)
        layer = {
            "w": rng.integers(-127, 128, (n, k), np.int8) if real is None else np.resize(real, (n, k)),
            "w_scale": rng.uniform(1e-3, 3e-3, n).astype(np.float32),
            "bias": rng.integers(-10_000, 10_000, n, np.int32),
            "x_scale": np.array(0.02, np.float32),
            "x_zero_point": np.array(120, np.uint8),
            "y_scale": np.array(k**0.5 / 160, np.float32),
            "y_zero_point": np.array(128, np.uint8),
        }
        runners: dict[str, Calls] = {
            "kgen": [partial(dispatch, prepare("linear_w8a8", layer, target=bench.target), {"x": x})],
            "oneDNN": [int8.in_onednn(layer, x, bench.threads)],
        }
        if has_onnx_runtime:
            runners["ONNX Runtime"] = [int8.in_onnx_runtime(layer, x, bench.threads)]
        check_agreement(runners, 0.01)
        label = f"{m}x{n}x{k}"
        ratios[label] = bench.race_with_limit(label, runners, 2 * m * n * k)
    del ratios["x".join(map(str, CALL_SHAPE))]
    summarize(list(ratios.values()))
    return ratios


def weights(fmt: str) -> np.ndarray:
    rng, declared = np.random.default_rng(0), read_format(fmt)
    if normal_form(declared).codebooks:  # which ggml searches slowly, and some only with an importance matrix
        (some,) = random_blocks(declared, 128, SIZE, rng).values()
    else:
        some = ggml.quantized(rng.standard_normal((128, SIZE), np.float32), fmt)
    return np.tile(some, (SIZE // len(some), 1))


def race_formats(bench: Bench, formats: Sequence[str], m: int) -> dict[str, float]:
    print(f"linear_F_a8, {m} x {SIZE} x {SIZE}" + ", weights not in cache" * (m == 1))
    x, ratios = np.random.default_rng(1).standard_normal((m, SIZE), np.float32), {}
    for fmt in formats:
        w = weights(fmt)
        copies = UNCACHED_BYTES // w.nbytes if m == 1 else 1
        layers = [prepare(f"linear_{fmt}_a8", {"w": w}, target=bench.target) for _ in range(copies)]
        with ExitStack() as cleanup:
            runners: dict[str, Calls] = {"kgen": [partial(dispatch, layer, {"x": x}) for layer in layers]}
            for call in runners["kgen"]:
                call()
            runners |= ggml.products(cleanup, w, fmt, x, bench.threads, copies)
            check_agreement(runners, 0.03)
            ratios[fmt] = bench.race_with_limit(fmt, runners, 2 * m * SIZE**2, w.nbytes * (m == 1))
    summarize(list(ratios.values()))
    return ratios


def time_packing(bench: Bench, formats: Sequence[str]) -> None:
    print(f"prepare, {SIZE} x {SIZE}")
    for fmt in formats:
        w = weights(fmt)
        pack = partial(prepare, f"linear_{fmt}_a8", {"w": w}, target=bench.target)
        size = pack().packed_bytes
        seconds = bench.race({"kgen": [pack]})["kgen"]
        print(f"  {fmt:16} {w.nbytes / seconds / 1e6:6,.0f} MB/s, {size / w.nbytes:.3f} of the stored size")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="int8, formats or packing; all if left out")
    parser.add_argument("--target", default="c")
    parser.add_argument("--formats", default=FORMATS)
    parser.add_argument("--rows", default="512,16,1")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--weights", type=Path, help="an ONNX model whose int8 weights replace the random ones")
    parser.add_argument("--plot", type=Path, help="also draw the ratios in this image file")
    options = parser.parse_args()
    parts, formats = options.parts or ["int8", "formats", "packing"], options.formats.split(",")
    if unknown := set(parts) - {"int8", "formats", "packing"}:
        parser.error(f"there is no part {unknown.pop()!r}")

    has_onnx_runtime = hold_peers(options.target)
    isa, threads = options.target.partition(":")[2] or host_isa(), thread_count()
    bench = Bench(options.target, threads, options.rounds, *limits(isa, threads))
    most = f"{bench.operations_limit / 1e12:.2f} int8 TOP/s and " if bench.operations_limit else ""
    print(
        f"{isa} on {threads} threads. Percentages are of the limits, at best {most}{bench.bytes_limit / 1e9:.1f} GB/s"
    )
    races = {}
    if "int8" in parts:
        real = int8_weights(options.weights) if options.weights else None
        races["int8, over ONNX Runtime or oneDNN"] = race_int8(bench, real, has_onnx_runtime)
    if "formats" in parts:
        for m in map(int, options.rows.split(",")):
            races[f"{m} row{'s' * (m > 1)}, over ggml"] = race_formats(bench, formats, m)
    if "packing" in parts:
        time_packing(bench, formats)
    if options.plot and races:
        from ratio_plot import plot_ratios

        plot_ratios(races, f"kgen's speed over the faster peer's: {isa}, {threads} threads", options.plot)


if __name__ == "__main__":
    main()
