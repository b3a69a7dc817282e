#!/usr/bin/env python3
"""Races whole ONNX models on the C target against ONNX Runtime, with all its optimizations and as many threads.

A model is a file, or a folder with model.onnx. Inputs come from a cases.npz beside it (as `in/NAME`), or are random.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime
from cpu_peers.instruction_sets import hold_peers

import kgen
from kgen.graph.model import Model
from kgen.runtime.c.executable import NativeRun
from kgen.runtime.c.processor import thread_count


def feed_for(model: Model, path: Path, batch: int, length: int | None) -> dict[str, np.ndarray]:
    """A first axis that is symbolic is the batch, and any other is `length`."""
    stored = dict(np.load(cases)) if (cases := path.with_name("cases.npz")).exists() else {}
    rng, feed = np.random.default_rng(0), {}
    for name, port in model.inputs.items():
        sample = stored.get(f"in/{name}")
        sizes = sample.shape if sample is not None else (128,) * len(port.shape or ())
        shape = [
            size if isinstance(size, int) else batch if axis == 0 else length or sizes[axis]
            for axis, size in enumerate(port.shape or sizes)
        ]
        if sample is None:
            sample = rng.normal(size=shape) if port.dtype.kind == "f" else np.ones(shape)
        feed[name] = np.resize(sample, shape).astype(port.dtype)
    return feed


def race(runners: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds a run, in each round. Runners alternate, so that a change in the machine's speed hits them alike."""
    laps: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(0.06 if name == "kgen" else 0.002)  # the other's threads stop spinning
            run()
            count, start = 0, time.perf_counter()
            while (spent := time.perf_counter() - start) < 0.06:
                run()
                count += 1
            laps[name].append(spent / count)
    return laps


def print_calls(model: Model, feed: Mapping[str, np.ndarray]) -> None:
    plan = model.plan({name: array.shape for name, array in feed.items()})
    table, run = plan.sized, plan.run
    assert isinstance(run, NativeRun)
    outputs = {name: np.empty(shape, dtype) for name, (dtype, shape) in table.outputs.items()}
    totals: Counter[str] = Counter()
    workspace = np.empty(run.workspace_bytes, np.uint8)
    times = np.median([run.timed(feed, outputs, workspace) for _ in range(50)], 0)
    for call, seconds in zip(table.calls, times, strict=True):
        op, layer = call.problem.op, plan.program.steps[call.layer].layer
        totals[f"{op.name} ({layer.precision})"] += seconds
        print(f"  {seconds * 1e6:8.1f} us  {op.name} ({layer.precision}) {call.problem.sizes} {str(op.fusion)[:70]}")
    print("  " + ", ".join(f"{kind} {seconds * 1e6:,.0f} us" for kind, seconds in totals.most_common()))


def bench(path: Path, options: argparse.Namespace) -> float:
    start = time.perf_counter()
    model = kgen.compile(path, target=options.target)
    feed = feed_for(model, path, options.batch, options.length)
    ours = model.run(feed)
    ready = time.perf_counter() - start
    table = model.plan({name: array.shape for name, array in feed.items()}).sized

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = thread_count(), 4
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    name = session.get_outputs()[0].name
    a, b = (array.astype(np.float64).ravel() for array in (ours[name], session.run([name], feed)[0]))
    laps = race({"kgen": lambda: model.run(feed), "peer": lambda: session.run(None, feed)}, options.rounds)
    seconds = {name: statistics.median(times) for name, times in laps.items()}
    ratio = statistics.median(theirs / ours for ours, theirs in zip(laps["kgen"], laps["peer"], strict=True))
    print(
        f"{path.parent.name if path.stem == 'model' else path.stem:26} {ratio:5.2f}x"
        f" ({seconds['kgen'] * 1e6:8,.1f} us, ONNX Runtime {seconds['peer'] * 1e6:8,.1f})"
        f" cosine {a @ b / np.linalg.norm(a) / np.linalg.norm(b):.5f}, {len(table.calls)} calls,"
        f" arena {table.arena_bytes / max(table.live_bytes, 1):.2f}x, ready in {ready:.1f} s",
        flush=True,
    )
    if options.calls:
        print_calls(model, feed)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="c")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, help="of every other symbolic axis, such as a sequence")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", action="store_true", help="print the time of each call")
    options = parser.parse_args()
    hold_peers(options.target)
    ratios = [bench(path / "model.onnx" if path.is_dir() else path, options) for path in options.models]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
