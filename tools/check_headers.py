#!/usr/bin/env python3
"""Writes each case's model as a header, builds it in several ways, and holds each program to the case's outputs.

A case is a folder with model.onnx or model.mlir, and cases.npz with `in/NAME`, `out/NAME` and perhaps `max_abs/NAME`
and `min_cosine/NAME`. With neither, a result must be exact.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from header_programs import AS_C, AS_CPP, SANITIZED, HeaderProgram, for_cuda

from kgen import KgenError

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_ARM = {"i8mm": "armv8.2-a+dotprod+i8mm", "neon": "armv8.2-a+dotprod", "armv8": "armv8-a"}
# The command that builds, and the one that runs.
BUILDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "plain": (("cc", *AS_C), ()),
    "c++": (("c++", *AS_CPP, "-O2", "-march=native"), ()),
    "sanitized": (("cc", *AS_C, *SANITIZED), ()),
    "sanitized-avx2": (("cc", *AS_C, *SANITIZED, *_AVX2), ()),
    "sanitized-native": (("cc", *AS_C, *SANITIZED, "-march=native"), ()),
    "gnu": (("cc", "-x", "c", "-Wall", "-Wextra", "-Werror", "-O3", *_AVX2), ()),
    "clang": (("clang", *AS_C, "-O2", "-march=native"), ()),
    "clang++": (("clang++", *AS_CPP, "-O2"), ()),
    **{
        isa: (("aarch64-linux-gnu-gcc", f"-march={arch}", "-static", *AS_C, "-O2"), ("qemu-aarch64",))
        for isa, arch in _ARM.items()
    },
    "arm32": (("arm-linux-gnueabihf-gcc", "-static", *AS_C, "-O2"), ("qemu-arm",)),
    **{f"cuda-{arch}": for_cuda(arch, False) for arch in ("sm_80", "sm_90a")},
    **{f"cuda-model-{arch}": for_cuda(arch, True) for arch in ("sm_80", "sm_90a")},
}


def fault(name: str, got: np.ndarray, data: dict[str, np.ndarray]) -> str | None:
    want = data[f"out/{name}"]
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    a, b = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
    if not np.allclose(a, b, 0, data.get(f"max_abs/{name}", 0), equal_nan=True):
        return f"{name} is off by {np.abs(a - b).max():.6g}"
    least = data.get(f"min_cosine/{name}")
    if least is not None and not a @ b >= least * np.linalg.norm(a) * np.linalg.norm(b):
        return f"{name} has a cosine under {least}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--builds", default="plain,c++,sanitized,sanitized-native", help=f"of {', '.join(BUILDS)}")
    parser.add_argument("--separate-weights", action="store_true")
    arguments = parser.parse_args()
    passed = failed = 0
    for path in sorted(found for folder in arguments.folders for found in folder.rglob("cases.npz")):
        model = next(file for file in path.parent.glob("model.*") if file.suffix in (".onnx", ".mlir"))
        data = dict(np.load(path))
        feed = {key[3:]: value for key, value in data.items() if key.startswith("in/")}
        with tempfile.TemporaryDirectory() as folder:
            programs: dict[str | None, HeaderProgram] = {}
            for build in arguments.builds.split(","):
                arch = build.rpartition("-")[2] if build.startswith("cuda") else None
                options: dict[str, Any] = {
                    "target": "cuda" if arch else "c",
                    "arch": arch,
                    "weights_apart": arguments.separate_weights,
                }
                try:
                    if arch not in programs:
                        programs[arch] = HeaderProgram(model, feed, Path(folder, arch or "c"), **options)
                    programs[arch].build(BUILDS[build][0], ["-lm"] * (build == "arm32"))
                    outputs = programs[arch].run(feed, BUILDS[build][1])
                    faults = [text for name, got in outputs.items() if (text := fault(name, got, data))]
                except (KgenError, RuntimeError) as error:
                    faults = [str(error)]
                print(f"{path.parent.name}, {build}: {'; '.join(faults) or 'ok'}", flush=True)
                passed, failed = passed + (not faults), failed + bool(faults)
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0 or not passed)


if __name__ == "__main__":
    sys.exit(main())
