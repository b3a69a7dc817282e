"""The latency of `conv2d_w8a8` in C, with and without a caller's workspace and a precomputed offset.

    python tools/bench_workspace.py [--target c:avx2] [--calls 5000]

Prints the table of docs/cpu.md. The ways take turns, so that a change in the machine's speed hits them alike.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from bench_convolutions import Convolution

from kgen.runtime import Prepared, dispatch, prepare

SHAPES = (Convolution(14, 32, 32, 3), Convolution(56, 64, 64, 3))
_TURN = 50  # calls in a row


def ways(shape: Convolution, target: str) -> dict[str, Callable[[], object]]:
    constants, x = shape.tensors()
    w, zero_point, tensors = constants["w"], constants["x_zero_point"], {"x": x}
    offset = -int(zero_point) * w.sum(axis=(1, 2, 3), dtype=np.int32)

    def prepared(arrays: dict[str, np.ndarray]) -> Prepared:
        return prepare("conv2d_w8a8", arrays, target=target, **shape.attributes)

    folded, given = prepared(constants), prepared(constants | {"offset": offset})
    late = prepared({name: array for name, array in constants.items() if not name.startswith("w")})
    weights = {name: array for name, array in constants.items() if name.startswith("w")}
    y, workspace = dispatch(folded, tensors), np.empty(folded.workspace_bytes(tensors), np.uint8)
    return {
        "kgen's | Folded by `prepare`": partial(dispatch, folded, tensors, out=y),
        "The caller's | Folded by `prepare`": partial(dispatch, folded, tensors, out=y, workspace=workspace),
        "kgen's | The caller's": partial(dispatch, given, tensors, out=y),
        "The caller's | The caller's": partial(dispatch, given, tensors, out=y, workspace=workspace),
        "kgen's | None: the weights come with each call": partial(dispatch, late, tensors | weights, out=y),
    }


def latencies(calls: dict[str, Callable[[], object]], count: int) -> dict[str, str]:
    laps: dict[str, list[int]] = {name: [] for name in calls}
    for _ in range(-(-count // _TURN)):
        for name, call in calls.items():
            call()
            for _ in range(_TURN):
                start = time.perf_counter_ns()
                call()
                laps[name].append(time.perf_counter_ns() - start)
    return {name: "{:.0f} / {:.0f}".format(*np.percentile(times, [50, 99]) / 1e3) for name, times in laps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="c")
    parser.add_argument("--calls", type=int, default=5000)
    options = parser.parse_args()
    columns = [latencies(ways(shape, options.target), options.calls) for shape in SHAPES]
    print("Median / 99th percentile, in microseconds\n")
    print("| Workspace | Offset |", *(f"{shape.side}x{shape.side}x{shape.channels} |" for shape in SHAPES))
    print("|---" * (2 + len(SHAPES)) + "|")
    for name in columns[0]:
        print(f"| {name} |", *(f"{column[name]} |" for column in columns))


if __name__ == "__main__":
    main()
