"""Times the kernels for weight formats on this GPU, and fits the constants of the CUDA cost model to them.

Each layer has a process, all compile at once, and then they time in turn.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from bench_gpu import LAYERS
from scipy.optimize import least_squares

from kgen.emitters.cuda.schedule import cost
from kgen.emitters.cuda.schedule.candidates import generated_choices
from kgen.emitters.cuda.schedule.machine import GpuMachine
from kgen.emitters.cuda.schedule.problem import DenseCall
from kgen.ir.problem import Choice, MatrixShape
from kgen.ops.library import load_op
from kgen.runtime.backend import Unusable
from kgen.runtime.cuda.timing import time_calls, to_device
from kgen.spec.dtypes import BF16
from kgen.tuning.workbench import Workbench

OPS = ("linear_int4_g128", "linear_q4_k", "linear_int4_g128_a8")
ROWS = (1, 16, 32, 64, 128, 256, 1024)
FITTED = re.compile(
    r"_(WEIGHT_TILE|STREAM)_(?!ROWS|MARGIN).*|_(ISSUE|MMA|GATHER)_CYCLES|_IDLE_WARPS|_(BLOCK|CLUSTER)_US"
)
OF_A_KIND = 24
PULL = 0.3  # of each constant toward its present value, which holds those that the times leave open
STEP = 1e-3


class Timing(NamedTuple):
    op: str
    shape: MatrixShape
    choice: Choice
    microseconds: float


def promising(problem: DenseCall, most: int) -> list[Choice]:
    """The best of each kernel in turn, so that a sweep that is cut short has some of each."""
    ranked = sorted(generated_choices(problem), key=partial(cost.microseconds, problem))
    kinds = [[choice for choice in ranked if choice.kernel == kind][:most] for kind in ("mma_weights", "wgmma_weights")]
    return [kind[rank] for rank in range(most) for kind in kinds if rank < len(kind)]


def sweep(
    options: argparse.Namespace, ready: Any, turn: Any, job: tuple[str, int, int]
) -> tuple[GpuMachine, list[Timing]]:
    name, n, k = job
    try:
        bench = Workbench(load_op(name), MatrixShape(max(options.rows), n, k), "cuda", BF16)
        backend: Any = bench.layer.backend
        layers = [copy.layers[0] for copy in bench.with_rows(1).copies]
        runs = []
        for m in options.rows:
            shape = MatrixShape(m, n, k)
            tensors = bench.with_rows(m).tensors | {bench.op.output.name: to_device(np.zeros((m, n), BF16.numpy))}
            problem = bench.with_rows(m).planned
            library = [c for c in backend.candidates(layers[0], problem) if c.kernel == "cublaslt"]
            generated = promising(backend.call(layers[0], problem), options.most)
            for rank, choice in enumerate(library[:1] + generated):
                try:
                    plans = [backend.launcher(layer, problem, choice) for layer in layers]
                    runs.append((rank, shape, choice, tensors, plans))
                except Unusable as reason:
                    print(f"{name} {shape} [{choice}]: {reason}", flush=True)
        workspace = to_device(np.zeros(16 + max(run[-1][0].workspace_bytes for run in runs), np.uint8))
    finally:
        ready.wait()
    timings = []
    with turn:
        deadline = time.monotonic() + options.seconds
        for _, shape, choice, tensors, plans in sorted(runs, key=lambda run: run[0]):
            if time.monotonic() < deadline:
                seconds = time_calls([partial(plan.run, tensors, workspace) for plan in plans])
                timings.append(Timing(name, shape, choice, seconds * 1e6))
    return backend.device.machine, timings


class Fit:
    def __init__(self, machine: GpuMachine, timings: Sequence[Timing]) -> None:
        self.names = [name for name in vars(cost) if FITTED.fullmatch(name)]
        self.start = np.log([getattr(cost, name) for name in self.names])
        self.groups: dict[tuple[str, MatrixShape], list[Timing]] = {}
        for timing in timings:
            self.groups.setdefault(timing[:2], []).append(timing)
        self.problems = {key: DenseCall(load_op(key[0]).with_x_dtype(BF16), key[1], machine) for key in self.groups}

    def adopt(self, logs: np.ndarray) -> None:
        vars(cost).update(zip(self.names, np.exp(logs).tolist(), strict=True))

    def estimate(self, timing: Timing) -> float:
        return cost.microseconds(self.problems[timing[:2]], timing.choice)

    def residuals(self, logs: np.ndarray) -> np.ndarray:
        """Errors count most for the choices that are nearly the best."""
        self.adopt(logs)
        errors = []
        for group in self.groups.values():
            best = min(timing.microseconds for timing in group)
            errors += [np.log(self.estimate(t) / t.microseconds) * (best / t.microseconds) ** 2 for t in group]
        return np.concatenate([errors, PULL * (logs - self.start)])

    def solve(self) -> None:
        with multiprocessing.get_context("fork").Pool() as pool:

            def slopes(logs: np.ndarray) -> np.ndarray:
                here, *moved = pool.map(self.residuals, [logs, *(logs + STEP * np.eye(len(logs)))])
                return (np.array(moved) - here).T / STEP

            self.adopt(least_squares(self.residuals, self.start, slopes, max_nfev=12).x)

    def losses(self) -> Iterator[str]:
        """By rows, the time of the model's default over that of the fastest."""
        found: dict[int, list[float]] = {}
        for (_, shape), group in self.groups.items():
            best = min(timing.microseconds for timing in group)
            found.setdefault(shape.m, []).append(min(group, key=self.estimate).microseconds / best)
        for m, ratios in sorted(found.items()):
            yield f"{m} rows {statistics.geometric_mean(ratios):.3f} (at most {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, help="values of M")
    parser.add_argument("--most", type=int, default=OF_A_KIND, help="choices of each kernel at each shape")
    parser.add_argument("--seconds", type=float, default=4, help="of timing for each layer")
    parser.add_argument("--rehearse", action="store_true", help="one tiny layer, for the CPU model")
    parser.add_argument("--json", type=Path, help="also write the times there")
    parser.add_argument("--write", action="store_true", help="put the constants into cost.py")
    options = parser.parse_args()

    jobs = [(OPS[0], 64, 256)] if options.rehearse else [(name, n, k) for name in OPS for n, k in LAYERS]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(jobs)) as pool:
        swept = pool.map(partial(sweep, options, manager.Barrier(len(jobs)), manager.Lock()), jobs, chunksize=1)
    timings = [timing for _, found in swept for timing in found]
    if options.json:
        options.json.write_text(json.dumps([(t.op, t.shape, str(t.choice), t.microseconds) for t in timings]))

    fit = Fit(swept[0][0], timings)
    print(f"{len(timings)} times. The default over the fastest:", *fit.losses(), sep="\n  ", flush=True)
    fit.solve()
    print("After the fit:", *fit.losses(), sep="\n  ")
    path = Path(cost.__file__)
    text = path.read_text()
    for name in fit.names:
        print(line := f"{name} = {float(f'{getattr(cost, name):.3g}')}")
        text = re.sub(rf"(?m)^{name} = \S+", line, text)
    if options.write:
        path.write_text(text)


if __name__ == "__main__":
    main()
