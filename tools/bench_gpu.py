"""Races kgen's CUDA kernels against PyTorch at the layer shapes of Llama 8B and 70B. See docs/cuda.md.

Every runner is replayed from a CUDA graph, and cycles through enough copies of its weights that none is in cache.
"""

import argparse
import importlib
import json
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gpu_peers import LIBRARIES, Calls, copies, peers

from kgen.ir.problem import MatrixShape
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda.device import open_device
from kgen.spec.dtypes import BF16
from kgen.tuning.campaign import tune
from kgen.tuning.workbench import Workbench, as_given

LAYERS = [
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
]
RACES = {
    "linear_int4_g128": (1, 16, 64, 256, 1024, 8192),
    "linear_q4_k": (1, 16, 64, 256, 1024, 8192),
    "linear_int4_g128_a8": (512, 4096),
    "linear_q4_k_a8": (512,),
    "linear_w8a8_dynamic": (32, 512, 4096),
    "linear_fp8_rowwise": (16, 512, 4096),
    "linear_fp8": (16, 512, 4096),
}
ROUNDS = 3


class Result(NamedTuple):
    op: str
    shape: MatrixShape
    choice: str
    microseconds: dict[str, float]


def race(torch: Any, runners: dict[str, Calls]) -> dict[str, float]:
    """Median microseconds a call. The runners take turns, so that heat and clocks treat them alike."""
    graphs = {}
    for name, calls in runners.items():
        for call in calls:
            call()
        calls = calls * -(-8 // len(calls))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        graphs[name] = (graph, len(calls))
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, (graph, count) in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 500 / count)
    return {name: statistics.median(values) for name, values in times.items()}


def measure(torch: Any, name: str, n: int, k: int, rows: Sequence[int], libraries: Sequence[str]) -> Iterator[Result]:
    spec = load_op(name)
    op = spec.with_x_dtype(BF16) if spec.x.choices else spec
    constants, _ = as_given(op, sample_inputs(op, (1, n, k)))
    layers = [prepare(spec, constants, target="cuda")]
    layers += [prepare(spec, constants, target="cuda") for _ in range(copies(layers[0].packed_bytes) - 1)]
    for m in rows:
        tensors = {
            key: torch.from_numpy(array.view("u1")).cuda().view(getattr(torch, array.dtype.name))
            for key, array in as_given(op, sample_inputs(op, (m, 16, k)))[1].items()
        }
        buffers = {
            "out": dispatch(layers[0], tensors),
            "workspace": torch.empty(layers[0].workspace_bytes(tensors), device="cuda", dtype=torch.uint8),
        }
        ours: Calls = [partial(dispatch, layer, tensors, **buffers) for layer in layers]
        shape = MatrixShape(m, n, k)
        times = race(torch, {"kgen": ours, **peers(torch, name, shape, libraries)})
        yield Result(name, shape, str(layers[0].choice(tensors)), times)


def alone(name: str, shape: MatrixShape) -> Result:
    bench = Workbench(load_op(name), shape, "cuda", BF16)
    choice = bench.layer.choice(bench.tensors)
    assert choice
    return Result(name, shape, str(choice), {"kgen": bench.seconds(choice) * 1e6})


def ratios(result: Result) -> dict[str, float]:
    return {peer: time / result.microseconds["kgen"] for peer, time in result.microseconds.items() if peer != "kgen"}


def line(result: Result) -> str:
    against = "".join(f"  {ratio:5.2f}x {peer}" for peer, ratio in ratios(result).items())
    return f"{result.op:20} {result.shape!s:24} {result.microseconds['kgen']:8.1f} us{against}  [{result.choice}]"


def summary(results: Sequence[Result]) -> Iterator[str]:
    groups: dict[tuple[str, int, str], list[float]] = {}
    for result in results:
        for peer, ratio in ratios(result).items():
            groups.setdefault((result.op, result.shape.m, peer), []).append(ratio)
    yield "| Op | Rows | Peer | Geometric mean | Least | Most |\n|---|---|---|---|---|---|"
    for (op, m, peer), found in groups.items():
        figures = " | ".join(f"{pick(found):.2f}" for pick in (statistics.geometric_mean, min, max))
        yield f"| `{op}` | {m} | {peer} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(RACES), help="any linear_F op, or the int8 and FP8 ones")
    parser.add_argument("--rows", type=int, nargs="+", help="values of M")
    parser.add_argument("--layers", type=int, default=len(LAYERS), help="how many to take; the first 4 are Llama 8B's")
    parser.add_argument("--peer", choices=LIBRARIES, action="append", default=[], help="a 4-bit library to race too")
    parser.add_argument("--tune", action="store_true", help="tune each shape first, instead of trusting the cost model")
    parser.add_argument("--rehearse", action="store_true", help="one tiny layer and no peers, for the CPU model")
    parser.add_argument("--json", type=Path, help="also write the times there")
    options = parser.parse_args()
    torch = None if options.rehearse else importlib.import_module("torch")
    print(open_device(None).identity, f"PyTorch {torch.__version__}" if torch else "")

    results = []
    for name in options.ops:
        rows = options.rows or ((1,) if options.rehearse else RACES.get(name, (1, 16)))
        for n, k in [(64, 256)] if options.rehearse else LAYERS[: options.layers]:
            for m in rows if options.tune else ():
                tune(name, (m, n, k), target="cuda", dtype="bf16" if load_op(name).format else None)
            rehearsed = (alone(name, MatrixShape(m, n, k)) for m in rows)
            for result in measure(torch, name, n, k, rows, options.peer) if torch else rehearsed:
                print(line(result), flush=True)
                results.append(result)
    print("", *summary(results), sep="\n")
    if options.json:
        options.json.write_text(json.dumps([result._asdict() for result in results], indent=1))


if __name__ == "__main__":
    main()
