"""Measures the untuned choice against the tuned one, on the shapes of tools/bench_cpu.py.

    python tools/bench_tuning.py [OP...] [--shape 16x1024x1024]... [--target c]

The two are timed afresh, in turn, after the search: its own figures would flatter the winner. No record is kept.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from bench_cpu import FORMATS, INT8_SHAPES, SIZE

from kgen.cli.options import named_cases
from kgen.cli.terminal import duration
from kgen.runtime import records
from kgen.tuning.campaign import CampaignSettings, tasks_for, tune_tasks
from kgen.tuning.search import Tuned
from kgen.tuning.trials import Task

ROUNDS = 5


def ratio(task: Task, tuned: Tuned) -> float:
    """The untuned time over the tuned one."""
    if tuned.best == tuned.default:
        return 1.0
    bench = next(task.case.workbenches(task.target, task.dtype))
    return statistics.median(bench.seconds(tuned.default) / bench.seconds(tuned.best) for _ in range(ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--shape", action="append")
    parser.add_argument("--target", default="c")
    options = parser.parse_args()
    if options.ops:
        cases = named_cases(options.ops, options.shape)
    else:
        cases = named_cases(["linear_w8a8"], options.shape or ["x".join(map(str, shape)) for shape in INT8_SHAPES])
        formats = [f"linear_{name}_a8" for name in FORMATS.split(",")]
        cases += named_cases(formats, options.shape or [f"{m}x{SIZE}x{SIZE}" for m in (1, 16, 512)])

    ratios, waits = [], []
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(records, "folder", lambda: Path(folder)):
        start = time.monotonic()
        for task, tuned in tune_tasks(tasks_for(cases, options.target, None), CampaignSettings(again=True)):
            if not isinstance(tuned, Tuned):
                raise SystemExit(f"{task}: {tuned}")
            waits.append(time.monotonic() - start)
            ratios.append(ratio(task, tuned))
            change = f"{tuned.default} -> {tuned.best}" if tuned.best != tuned.default else ""
            taken = duration(tuned.seconds[tuned.best])
            print(f"{task!s:40} {taken:>10} {ratios[-1]:5.2f}x  tuned in {waits[-1]:4.1f} s  {change}", flush=True)
            start = time.monotonic()
    print(
        f"\nOver {len(ratios)} shapes, untuned takes {statistics.geometric_mean(ratios):.3f} times as long by "
        f"geometric mean, and {max(ratios):.2f} at worst. The longest search took {max(waits):.1f} s"
    )


if __name__ == "__main__":
    main()
