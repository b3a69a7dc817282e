"""Runs every quantized matrix of GGUF files, and holds the results against the gguf package's decoding.

Usage: python tools/check_gguf.py FILE.gguf... [--target c]
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import gguf
import numpy as np

from kgen import KgenError
from kgen.cli.terminal import print_table
from kgen.ops.library import op_for_format
from kgen.runtime import dispatch, prepare
from kgen.runtime.gguf_file import read_gguf
from kgen.spec.format import TENSOR_SCALE
from kgen.spec.format_layout import BLOCKS

LIMITS = {"linear_F": 1e-5, "linear_F_a8": 1e-2}  # of the relative error, on Gaussian activations
ROWS = (1, 5, 40)  # one for each regime of kernel
_WEIGHTS_AT_ONCE = 1 << 22


class Result(NamedTuple):
    name: str
    type: str
    weights: int
    decodes_exactly: bool
    errors: dict[str, float]  # by family, the worst over ROWS

    @property
    def passed(self) -> bool:
        return self.decodes_exactly and all(self.errors[family] <= limit for family, limit in LIMITS.items())


def check_file(path: str, target: str = "c") -> Iterator[Result]:
    rng = np.random.default_rng(0)
    for tensor in read_gguf(path):
        if not tensor.is_quantized or len(tensor.shape) < 2 or not all(tensor.shape):
            continue
        if tensor.type not in gguf.GGMLQuantizationType.__members__:
            print(f"Left out: {tensor.name}, since the gguf package cannot decode {tensor.type}")
            continue
        n, k = tensor.shape[-2:]
        for name, arrays in tensor.matrices():
            x = rng.standard_normal((max(ROWS), k), np.float32)
            decoded = dispatch(op_for_format("dequantize_F", tensor.format), {"w": arrays}, target=target)
            expected, exact, step = np.empty((len(x), n)), True, max(1, _WEIGHTS_AT_ONCE // k)
            for rows in (slice(start, start + step) for start in range(0, n, step)):
                weights = gguf.dequantize(arrays[BLOCKS][rows], gguf.GGMLQuantizationType[tensor.type])
                weights = weights * arrays.get(TENSOR_SCALE, np.float32(1))
                exact &= np.array_equal(decoded[rows], weights)
                expected[:, rows] = x.astype(np.float64) @ weights.T.astype(np.float64)
            errors = {}
            for family in LIMITS:
                layer = prepare(op_for_format(family, tensor.format), {"w": arrays}, target=target)
                errors[family] = float(np.max([_error(dispatch(layer, {"x": x[:m]}), expected[:m]) for m in ROWS]))
            yield Result(name, tensor.type, n * k, exact, errors)


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.sqrt(np.sum((got - expected) ** 2) / (np.sum(expected**2) or 1)))


def report(path: str, results: list[Result]) -> bool:
    by_type = defaultdict(list)
    for result in results:
        by_type[result.type].append(result)
    rows = [
        (
            kind,
            len(group),
            f"{sum(result.weights for result in group):,}",
            sum(result.decodes_exactly for result in group),
            *(f"{np.max([result.errors[family] for result in group]):.2e}" for family in LIMITS),
        )
        for kind, group in by_type.items()
    ]
    figures = ("matrices", "weights", "decoded exactly", *(f"worst {family}" for family in LIMITS))
    print(f"{path}\n")
    print_table(("type", *figures), rows, figures)
    failures = [result for result in results if not result.passed]
    for failure in failures:
        print(f"FAILED: {failure}")
    print(f"\n{len(results) - len(failures)} of {len(results)} matrices pass.\n")
    return bool(results) and not failures


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", metavar="FILE.gguf")
    parser.add_argument("--target", default="c")
    options = parser.parse_args(arguments)
    try:
        verdicts = [report(path, list(check_file(path, options.target))) for path in options.files]
    except KgenError as error:
        print(f"check_gguf: {error}", file=sys.stderr)
        return 1
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
