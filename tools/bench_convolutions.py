"""Races kgen's C convolutions and float contractions, through `dispatch`, against PyTorch. Needs the `bench` extra.

    python tools/bench_convolutions.py [mixed] [resnet] [mobilenet] [floats] [--target c:avx2]

A ratio is the peer's time over kgen's. The peer is held to the target's instruction set. Winograd's convolution
saves multiplications, so its share of the limit can pass 100%.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from bench_cpu import Bench, Calls, check_agreement, summarize
from cpu_peers.instruction_sets import hold_peers
from cpu_peers.limits import limits

from kgen.runtime import dispatch, prepare
from kgen.runtime.c.processor import thread_count
from kgen.toolchain.cc import host_isa


class Convolution(NamedTuple):
    """Of one square image, padded to keep its size."""

    side: int
    channels: int
    filters: int
    window: int
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        kind = "dw" if self.groups > 1 else self.filters
        return f"{self.side} {self.channels}>{kind} {self.window}/{self.stride}"

    @property
    def attributes(self) -> dict[str, int]:
        return {"stride": self.stride, "padding": self.window // 2, "groups": self.groups}

    def tensors(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The constants of `conv2d_w8a8`, and x."""
        rng, n = np.random.default_rng(0), self.filters
        w = rng.integers(-127, 128, (n, self.window, self.window, self.channels // self.groups), np.int8)
        layer = {
            "w": w,
            "w_scale": rng.uniform(1e-3, 3e-3, n).astype(np.float32),
            "bias": rng.integers(-10_000, 10_000, n, np.int32),
            "x_scale": np.array(0.02, np.float32),
            "x_zero_point": np.array(120, np.uint8),
            "y_scale": np.array(w[0].size ** 0.5 / 160, np.float32),
            "y_zero_point": np.array(128, np.uint8),
        }
        return layer, rng.integers(256, size=(1, self.side, self.side, self.channels), dtype=np.uint8)


# fmt: off
CONVOLUTIONS = {
    "mixed": ((224, 3, 64, 7, 2), (56, 64, 64, 3), (14, 256, 256, 3), (28, 512, 128, 1), (56, 144, 144, 3, 1, 144)),
    "resnet": (
        (56, 64, 128, 3, 2), (56, 64, 128, 1, 2), (28, 128, 128, 3), (28, 128, 256, 3, 2), (28, 128, 256, 1, 2),
        (14, 256, 512, 3, 2), (14, 256, 512, 1, 2), (7, 512, 512, 3),
    ),
    "mobilenet": (
        (224, 3, 32, 3, 2), (112, 32, 32, 3, 1, 32), (112, 16, 96, 1), (112, 96, 96, 3, 2, 96), (56, 144, 24, 1),
        (28, 120, 120, 5, 1, 120), (14, 384, 384, 3, 1, 384), (14, 576, 576, 3, 2, 576), (7, 960, 960, 3, 1, 960),
    ),
}
# fmt: on
HEADS, TOKENS, HEAD_SIZE = 12, 128, 32
LAYERS = ((128, 384, 384), (128, 1536, 384), (128, 384, 1536), (1, 1000, 512))  # M, N, K


def race_convolutions(bench: Bench, shapes: Sequence[Convolution]) -> None:
    from cpu_peers.convolution import in_onednn

    print("conv2d_w8a8: side, channels > filters, window / stride")
    ratios = []
    for shape in shapes:
        layer, x = shape.tensors()
        ours = partial(dispatch, prepare("conv2d_w8a8", layer, target=bench.target, **shape.attributes), {"x": x})
        runners: dict[str, Calls] = {"kgen": [ours], "oneDNN": [in_onednn(layer, x, bench.threads, **shape.attributes)]}
        check_agreement(runners, 0.01)
        ratios.append(bench.race_with_limit(str(shape), runners, 2 * ours().size * layer["w"][0].size))
    summarize(ratios)


def race_floats(bench: Bench) -> None:
    """A float product counts as four of bytes, which is what it takes of the multipliers."""
    import torch

    torch.set_num_threads(bench.threads)
    rng = np.random.default_rng(0)

    def normal(shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    q, k, v = (normal((TOKENS, HEADS, HEAD_SIZE)).swapaxes(0, 1) for _ in range(3))
    problems = [("q by k", q, k.swapaxes(1, 2), False), ("scores by v", normal((HEADS, TOKENS, TOKENS)), v, False)]
    problems += ((f"{m}x{n}x{depth}", normal((m, depth)), normal((depth, n)), True) for m, n, depth in LAYERS)
    print("matmul_f32: attention on views, and then M x N x K with prepared weights")
    ratios = []
    for label, x, w, is_constant in problems:
        constants, tensors = ({"w": w}, {"x": x}) if is_constant else ({}, {"x": x, "w": w})
        ours = partial(dispatch, prepare("matmul_f32", constants, target=bench.target), tensors)
        theirs = partial(torch.matmul, torch.from_numpy(x), torch.from_numpy(w))
        runners: dict[str, Calls] = {"kgen": [ours], "PyTorch": [lambda: theirs().numpy()]}  # noqa: B023
        check_agreement(runners, 1e-5)
        ratios.append(bench.race_with_limit(label, runners, 8 * ours().size * x.shape[-1]))
    summarize(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(CONVOLUTIONS)} or floats; all if left out")
    parser.add_argument("--target", default="c")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*CONVOLUTIONS, "floats"}:
        parser.error(f"there is no part {unknown.pop()!r}")

    hold_peers(options.target)
    isa, threads = options.target.partition(":")[2] or host_isa(), thread_count()
    bench = Bench(options.target, threads, options.rounds, *limits(isa, threads))
    print(f"{isa} on {threads} threads. Percentages are of the most int8 operations that this machine does")
    for part in options.parts or [*CONVOLUTIONS, "floats"]:
        if part == "floats":
            race_floats(bench)
        else:
            race_convolutions(bench, [Convolution(*shape) for shape in CONVOLUTIONS[part]])


if __name__ == "__main__":
    main()
