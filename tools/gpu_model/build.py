"""Compiles the interpreter and the two stand-in libraries, once for each version of their sources."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock

from . import abi, codes

PACKAGE = Path(__file__).resolve().parent
DRIVER = "libcuda.so.1"
CUBLASLT = "libcublasLt.so.13"
INTERPRETER = "libinterpreter.so"

# Contraction would fuse a multiply and an add that the PTX keeps apart.
_INTERPRETER_FLAGS = [
    *(
        "-O2",
        "-ftree-vectorize",
        "-fno-trapping-math",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-fwrapv",
    ),
    *("-fvisibility=hidden", "-Wall"),
    *(["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
]


def cache_folder() -> Path:
    return Path(os.environ.get("KGEN_GPU_MODEL_CACHE") or platformdirs.user_cache_dir("kgen-gpu-model")).absolute()


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith("flags")), platform.machine())


def _compile(folder: Path, library: str, *arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("KGEN_GPU_MODEL_CC", "cc"))
    command = [*compiler, "-std=gnu11", "-shared", "-fPIC", "-I.", f"-Wl,-soname,{library}", "-o", library, *arguments]
    subprocess.run(command, cwd=folder, check=True)


def library_folder() -> Path:
    """The folder with all three libraries."""
    headers = {"codes.h": codes.header(), "calls.h": abi.header()}
    sources = [path.read_text() for name in ("csrc/*", "shims/*", "build.py") for path in sorted(PACKAGE.glob(name))]
    key = hashlib.sha256("\0".join([*headers.values(), *sources, _processor()]).encode()).hexdigest()[:24]
    folder = cache_folder() / f"lib-{key}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if folder.exists():
            return folder
        staged = Path(scratch, "lib")
        staged.mkdir()
        for name, text in headers.items():
            (staged / name).write_text(text)
        _compile(staged, INTERPRETER, *_INTERPRETER_FLAGS, *sorted(PACKAGE.glob("csrc/*.c")), "-lm")
        _compile(staged, CUBLASLT, "-Wl,-Bsymbolic", PACKAGE / "shims/libcublaslt.c", "-ldl")
        _compile(staged, DRIVER, "-Wl,-Bsymbolic,-rpath,$ORIGIN", PACKAGE / "shims/libcuda.c", CUBLASLT)
        staged.rename(folder)
    return folder
