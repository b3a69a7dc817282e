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

from gpu_peers import LIBRARIES, Calls, copies, grouped, peers

from kgen.ir.op import REST, Op
from kgen.ir.problem import MatrixShape
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda.device import open_device
from kgen.spec.dtypes import BF16
from kgen.tuning.campaign import tune
from kgen.tuning.shapes import shape_for
from kgen.tuning.workbench import Workbench, as_given

LAYERS = [
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
]
# N, K, the experts, and how many a token picks: Qwen3-30B-A3B's two layers, and Mixtral's.
EXPERT_LAYERS = [(768, 2048, 128, 8), (2048, 768, 128, 8), (14336, 4096, 8, 2), (4096, 14336, 8, 2)]
RACES = {
    "linear_int4_g128": (1, 16, 64, 256, 1024, 8192),
    "linear_q4_k": (1, 16, 64, 256, 1024, 8192),
    "linear_int4_g128_a8": (512, 4096),
    "linear_q4_k_a8": (512,),
    "linear_w8a8_dynamic": (32, 512, 4096),
    "linear_fp8_rowwise": (16, 512, 4096),
    "linear_fp8": (16, 512, 4096),
    "linear_fp8_block": (16, 512, 4096),
    "linear_nvfp4_a4": (1, 16, 4096),
    "linear_mxfp4_a4": (1, 16, 4096),
    "gated_q4_k": (1, 16, 512),
    "experts_q4_k": (1, 8, 64, 512),
    "experts_mxfp4": (1, 8, 64, 512),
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


def sizes(op: Op, m: int, layer: Sequence[int]) -> dict[str, Any]:
    if not op.index:
        return dict(zip("MNK", (m, *layer), strict=True))
    n, k, experts, slots = layer
    return {"T": m, REST: (slots,), op.x.name: (), "E": experts, "N": n, "K": k}


def measure(
    torch: Any, name: str, layer: Sequence[int], rows: Sequence[int], libraries: Sequence[str]
) -> Iterator[Result]:
    spec, (n, k, *routing) = load_op(name), layer
    op = spec.with_x_dtype(BF16) if spec.x.choices else spec
    constants, _ = as_given(op, sample_inputs(op, sizes(op, 1, layer)))
    layers = [prepare(spec, constants, target="cuda")]
    layers += [prepare(spec, constants, target="cuda") for _ in range(copies(layers[0].packed_bytes) - 1)]
    for m in rows:
        tensors = {
            key: torch.from_numpy(array.view("u1")).cuda().view(getattr(torch, array.dtype.name))
            for key, array in as_given(op, sample_inputs(op, sizes(op, m, (16, k, *routing))))[1].items()
        }
        if routing:  # a router picks no expert twice
            tensors["ids"] = torch.rand(m, routing[0], device="cuda").topk(routing[1]).indices.int()
        buffers = {
            "out": dispatch(layers[0], tensors),
            "workspace": torch.empty(layers[0].workspace_bytes(tensors), device="cuda", dtype=torch.uint8),
        }
        shape = MatrixShape(m, n, k)
        if routing:  # a call reads only some experts, so calls also take turns over those
            turns = [(tensors["ids"] + turn * routing[1]) % routing[0] for turn in range(routing[0] // routing[1])]
            ours = [partial(dispatch, each, tensors | {"ids": ids}, **buffers) for ids in turns for each in layers]
            weights = torch.randn(routing[0], n, k, device="cuda", dtype=torch.bfloat16)
            others = {"grouped_mm": [grouped(torch, ids, weights) for ids in turns]}
        else:
            ours = [partial(dispatch, each, tensors, **buffers) for each in layers]
            others = peers(torch, name, shape, libraries)
        times = race(torch, {"kgen": [*ours], **others})
        yield Result(name, shape, str(layers[0].choice(tensors)), times)


def op_shape(op: Op, m: int, layer: Sequence[int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in zip("TNKES" if op.index else "MNK", (m, *layer), strict=True))


def alone(name: str, m: int, layer: Sequence[int]) -> Result:
    op, shape = load_op(name), MatrixShape(m, *layer[:2])
    bench = Workbench(op, shape_for(op, op_shape(op, m, layer)), "cuda", BF16)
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
    parser.add_argument("ops", nargs="*", default=list(RACES), help="any linear, gated or experts op")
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
        op = load_op(name)
        layers = [(64, 256, 4, 2)] if options.rehearse else (EXPERT_LAYERS if op.index else LAYERS)[: options.layers]
        for layer in (layer[: 4 if op.index else 2] for layer in layers):
            for m in rows if options.tune else ():
                tune(name, op_shape(op, m, layer), target="cuda", dtype="bf16" if op.x.choices else None)
            rehearsed = (alone(name, m, layer) for m in rows)
            for result in measure(torch, name, layer, rows, options.peer) if torch else rehearsed:
                print(line(result), flush=True)
                results.append(result)
    print("", *summary(results), sep="\n")
    if options.json:
        options.json.write_text(json.dumps([result._asdict() for result in results], indent=1))


if __name__ == "__main__":
    main()
