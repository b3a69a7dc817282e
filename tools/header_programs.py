"""Builds a model's header into a program, and runs it. Every buffer is an allocation of exactly its size."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kgen.graph.headers import write_header
from kgen.graph.model import open_source
from kgen.ir.dims import shape_of

STRICT = ("-Wall", "-Wextra", "-Werror")
AS_C = ("-x", "c", "-std=c99", *STRICT)
AS_CPP = ("-x", "c++", "-std=c++11", *STRICT)
SANITIZED = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))

_TOOLS = Path(__file__).absolute().parent
_MAIN = """
#include "%(header)s"
#include <stdio.h>
#include <stdlib.h>

static void *from_file(const char *path, size_t bytes, size_t alignment) {
    void *data = NULL;
    FILE *file = fopen(path, "rb");
    if (posix_memalign(&data, alignment, bytes) || !file || fread(data, 1, bytes, file) != bytes) abort();
    fclose(file);
#ifdef __CUDACC__
    void *host = data;
    if (cudaMalloc(&data, bytes + !bytes) || cudaMemcpy(data, host, bytes, cudaMemcpyHostToDevice)) abort();
    free(host);
#endif
    return data;
}

static void to_file(const char *path, void *data, size_t bytes) {
#ifdef __CUDACC__
    void *device = data;
    if (cudaMemcpy(data = malloc(bytes), device, bytes, cudaMemcpyDeviceToHost)) abort();
#endif
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, bytes, file) != bytes) abort();
    fclose(file);
    free(data);
}

int main(void) {
%(before)s
    const int status = %(name)s_run(%(arguments)s);
%(after)s
    return status;
}
"""


def for_cuda(arch: str, on_model: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The command that builds, and the one that runs. The CPU model runs the program as a library, inside Python."""
    digits = arch.removeprefix("sm_")
    build: tuple[str, ...] = (
        NVCC or "nvcc",
        "-std=c++17",
        "-Werror=all-warnings",
        "-Xcompiler=-Wall,-Wextra,-Werror",
    )
    if not on_model:
        return (*build, f"-gencode=arch=compute_{digits},code=[{arch},compute_{digits}]"), ()
    build += (f"-gencode=arch=compute_{digits},code={arch}", "--keep", "-shared", "-Xcompiler=-fPIC", "-cudart=none")
    script = "import ctypes, os, sys; sys.exit(ctypes.CDLL('./main', os.RTLD_LAZY).main())"
    launcher = (str(_TOOLS / "emulate-gpu"), "--arch", arch, sys.executable, "-c", script)
    return (*build, str(_TOOLS / "gpu_model/shims/cudart.cpp")), launcher


class HeaderProgram:
    """`options` are those of `write_header`."""

    def __init__(self, model: Any, feed: Mapping[str, np.ndarray], folder: Path, name: str = "net", **options: Any):
        source, shapes = open_source(model), {key: array.shape for key, array in feed.items()}
        self.folder, self.files = folder, write_header(source, shapes, folder, name, **options)
        graph = source.graph(shapes)
        self._inputs = {key: graph.inputs[key].dtype for key in source.inputs}
        self._outputs = {key: np.empty(shape_of(n.shape, {}), n.dtype) for key, n in graph.outputs.items()}
        self._outer_dtypes = graph.outer_dtypes
        sizes = [feed[key].size * dtype.itemsize for key, dtype in self._inputs.items()]
        sizes += [array.nbytes for array in self._outputs.values()]
        buffers = {f"t{n}": (f"t{n}.bin", str(size), 8) for n, size in enumerate(sizes)}
        arguments = [f"ANY({buffer})" for buffer in buffers]
        buffers["workspace"] = ("/dev/urandom", f"{name.upper()}_WORKSPACE_BYTES + 1", 8)
        arguments += ["(char *)workspace + 1", f"{name.upper()}_WORKSPACE_BYTES"]
        if options.get("weights_apart"):
            buffers["weights"] = (self.files[1].name, f"{name.upper()}_WEIGHTS_BYTES", 256)
            arguments += ["weights", buffers["weights"][1]]
        before = [f'    void *{key} = from_file("{path}", {size}, {n});' for key, (path, size, n) in buffers.items()]
        after = [
            f'    to_file("{key}.out", {key}, {size if key[0] == "t" else 0});' for key, (_, size, _) in buffers.items()
        ]
        parts = {"before": "\n".join(before), "after": "\n".join(after), "arguments": ", ".join(arguments)}
        self.main = folder / ("main.cu" if options.get("target") == "cuda" else "main.c")
        self.main.write_text(_ANY + _MAIN % {"header": self.files[0].name, "name": name, **parts})

    def build(self, command: Sequence[str], libraries: Sequence[str] = ()) -> None:
        arguments = [*command, self.main.name, "-o", "main", *libraries]
        done = subprocess.run(arguments, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[:6000]}")

    def run(self, feed: Mapping[str, np.ndarray], launcher: Sequence[str] = ()) -> dict[str, np.ndarray]:
        arrays = [np.asarray(feed[key]).astype(dtype) for key, dtype in self._inputs.items()]
        arrays += [np.full(array.nbytes, 0xFF, np.uint8) for array in self._outputs.values()]
        for number, array in enumerate(arrays):
            (self.folder / f"t{number}.bin").write_bytes(array.tobytes())
        done = subprocess.run([*launcher, "./main"], cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the program returned {done.returncode}:\n{done.stderr[:6000]}")
        outputs = {
            key: np.fromfile(self.folder / f"t{number}.out", like.dtype).reshape(like.shape)
            for number, (key, like) in enumerate(self._outputs.items(), len(self._inputs))
        }
        return outputs | {key: outputs[key].astype(dtype) for key, dtype in self._outer_dtypes.items()}


# C++ converts no `void *` by itself.
_ANY = """#ifndef __cplusplus
#define _POSIX_C_SOURCE 200809L
#endif
#ifdef __cplusplus
struct any_pointer {
    void *address;
    template <class T> operator T *() const { return (T *)address; }
};
#define ANY(p) any_pointer{p}
#else
#define ANY(p) p
#endif
"""
