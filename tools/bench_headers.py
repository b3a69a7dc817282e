#!/usr/bin/env python3
"""Races a model's C header against `kgen.compile`, both on one thread, and times its making and its build."""

import argparse
import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from kgen.emitters.aligned import aligned_bytes
from kgen.graph.headers import write_header
from kgen.runtime.timer import time_calls
from kgen.tuning.model_runs import ModelRun

_SOURCE = '#include "net.h"\nconst size_t workspace_bytes = NET_WORKSPACE_BYTES;\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--shape", action="append", default=[])
    parser.add_argument("--separate-weights", action="store_true")
    arguments = parser.parse_args()
    os.environ["KGEN_NUM_THREADS"] = "1"
    run = ModelRun(arguments.model, "c", arguments.shape, None)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        files = write_header(run.source, run.shapes, folder, "net", weights_apart=arguments.separate_weights)
        written = time.perf_counter()
        build = ["cc", "-std=c99", "-O2", "-march=native", "-fPIC", "-shared", "-I.", "-x", "c", "-", "-o", "net.so"]
        subprocess.run(build, input=_SOURCE.encode(), cwd=folder, check=True)
        sizes = " + ".join(f"{file.stat().st_size / 2**20:.1f}" for file in files)
        print(f"{sizes} MiB, written in {written - start:.1f} s and built in {time.perf_counter() - written:.1f} s")
        library = ctypes.CDLL(str(Path(folder, "net.so")))
        buffers = [aligned_bytes(ctypes.c_size_t.in_dll(library, "workspace_bytes").value)]
        for file in files[1:]:
            buffers.append(aligned_bytes(file.stat().st_size))
            buffers[-1][:] = np.fromfile(file, np.uint8)
    inputs, outputs = run.held, {name: np.empty_like(array) for name, array in run.outputs.items()}
    words = [array.ctypes.data for array in (*inputs.values(), *outputs.values())]
    words += [word for buffer in buffers for word in (buffer.ctypes.data, buffer.size)]
    pointers = list(map(ctypes.c_void_p, words))
    pairs = [(time_calls([lambda: library.net_run(*pointers)]), run.seconds()) for _ in range(7)]
    header, python = (statistics.median(times) for times in zip(*pairs, strict=True))
    is_same = all(np.array_equal(outputs[name], array, equal_nan=True) for name, array in run.outputs.items())
    print(f"header {header * 1e3:.2f} ms, kgen.compile {python * 1e3:.2f} ms; the same bits: {is_same}")


if __name__ == "__main__":
    main()
