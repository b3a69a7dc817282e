"""Races kgen's generic quantizer against ggml's own, by error and by speed. Both get one thread.

Usage: python tools/bench_quantizer.py [FORMAT...] [--weights FILE] [--tensor NAME]
It needs the `bench` extra, whose llama-cpp-python brings ggml.
"""

import argparse
import ctypes
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import kgen
from kgen.cli.terminal import print_table
from kgen.runtime.tensor_files import read_matrix

FORMATS = ["q4_0", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"]
_ROUNDS = 3


def load_ggml() -> ctypes.CDLL:
    package = importlib.util.find_spec("llama_cpp")
    if not package or not package.origin:
        raise kgen.KgenError("ggml comes with llama-cpp-python. Install it: pip install 'kgen[bench]'")
    library = ctypes.CDLL(str(Path(package.origin).with_name("lib") / "libggml-base.so"))
    address, size = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, address, address, size, size, size, address]
    library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    return library


def ggml_quantize(ggml: ctypes.CDLL, kind: gguf.GGMLQuantizationType, values: np.ndarray) -> np.ndarray:
    """Where ggml insists on the importance of each column, they are all equal."""
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    importance = np.ones(values.shape[1], np.float32)
    given = importance.ctypes.data if ggml.ggml_quantize_requires_imatrix(int(kind)) else None
    ggml.ggml_quantize_chunk(int(kind), values.ctypes.data, blocks.ctypes.data, 0, *values.shape, given)
    return blocks


def race(name: str, values: np.ndarray, ggml: ctypes.CDLL) -> tuple[str, ...]:
    if name.upper() not in gguf.GGMLQuantizationType.__members__:
        raise kgen.KgenError(f"ggml has no type {name.upper()}")
    kind = gguf.GGMLQuantizationType[name.upper()]
    runners: list[Callable[[np.ndarray], np.ndarray]] = [
        kgen.load_format(name).quantize,
        partial(ggml_quantize, ggml, kind),
    ]
    errors, seconds = [], np.empty((_ROUNDS, len(runners)))
    for run in runners:
        errors.append(np.linalg.norm(gguf.dequantize(run(values), kind) - values) / np.linalg.norm(values))
    for turn, which in np.ndindex(seconds.shape):
        start = time.perf_counter()
        runners[which](values)
        seconds[turn, which] = time.perf_counter() - start
    rates = values.size / np.median(seconds, axis=0) / 1e6
    return name, *(f"{e:.2%}" for e in errors), f"{errors[0] / errors[1]:.3f}", *(f"{rate:.1f}" for rate in rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--weights", type=Path, help="a .npy, .safetensors or .gguf file; default: Gaussian weights")
    parser.add_argument("--tensor")
    parser.add_argument("--rows", type=int, default=512, help="how many rows to quantize")
    options = parser.parse_args()
    os.environ["KGEN_NUM_THREADS"] = "1"
    if options.weights:
        values = np.ascontiguousarray(read_matrix(options.weights, options.tensor).values[: options.rows], np.float32)
    else:
        values = np.random.default_rng(0).standard_normal((options.rows, 4096), np.float32) * np.float32(0.02)
    ggml = load_ggml()
    figures = ("kgen error", "ggml error", "ratio", "kgen M weights/s", "ggml M weights/s")
    print(f"RMS error over the weights' RMS, and speed on one thread, for {list(values.shape)}\n")
    print_table(("format", *figures), [race(name, values, ggml) for name in options.formats], figures)


if __name__ == "__main__":
    try:
        main()
    except kgen.KgenError as error:
        sys.exit(f"bench_quantizer: {error}")
