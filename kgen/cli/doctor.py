"""`kgen doctor`."""

import importlib.metadata
import os
import platform
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer

import kgen
from kgen.cli.terminal import counted, size
from kgen.emitters.c.isa import ISAS
from kgen.errors import KgenError
from kgen.runtime import dispatch, prepare, records
from kgen.runtime.c import processor
from kgen.spec.search import is_spec_file, kgen_path
from kgen.toolchain import binaries, cache, cc, manifest, upkeep

_EXTRAS = {
    "torch": "torch",
    "onnx": "onnx",
    "gguf": "gguf",
    "stablehlo": "jax",
    "dask": "distributed",
    "zig": "ziglang",
}


class _Check(NamedTuple):
    topic: str
    look: Callable[[], str]  # says what it found, or raises what is wrong
    is_optional: bool = False


def doctor() -> None:
    """Checks the compilers, the processor, the GPU, the cache and the builds, and runs a kernel."""
    checks = [
        _Check("kgen", lambda: f"{kgen.__version__}, on Python {platform.python_version()} and {cc.host()}"),
        _Check("processor", _processor),
        _Check("C compiler", cc.compiler_version, is_optional=any(map(manifest.read_manifest, kgen_path()))),
        _Check("cache", _cache, is_optional=True),
        *(_Check("KGEN_PATH", partial(_folder, folder)) for folder in kgen_path()),
        _Check("C kernel", partial(_kernel, "c"), is_optional=_fails(cc.compiler_version)),
        _Check("CUDA compiler", binaries.compiler("cuda").compiler_version, is_optional=True),
        _Check("GPU", _gpu, is_optional=True),
        *([] if _fails(_gpu) else _gpu_checks()),
        _Check("Gaudi compiler", _tpc_clang, is_optional=True),
        _Check("extras", _extras),
    ]
    problems = 0
    for topic, look, is_optional in checks:
        try:
            mark, text = "ok", look()
        except KgenError as error:
            mark, text = "-" if is_optional else "FAIL", str(error)
            problems += not is_optional
        print(f"{mark:4} {topic:14} {text}".replace("\n", "\n" + " " * 20), flush=True)
    if problems:
        print(f"\n{counted(problems, 'problem')}")
        raise typer.Exit(1)


def _gpu_checks() -> list[_Check]:
    kernels = [_Check("cuBLASLt", _cublaslt, is_optional=True), _Check("CUDA kernel", partial(_kernel, "cuda"))]
    return [_Check("CUDA driver", _driver), *([] if _fails(_driver) else kernels)]


def _fails(look: Callable[[], str]) -> bool:
    try:
        look()
    except KgenError:
        return True
    return False


def _processor() -> str:
    runnable = ", ".join(f"c:{isa}" for isa in ISAS if not cc.missing_features(isa))
    return f"{processor.model()}; {counted(processor.thread_count(), 'thread')}\nIt runs {runnable}"


def _cache() -> str:
    root, limit = cache.cache_folder(), upkeep.size_limit()
    with cache.writing():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=root) as file:
            file.write(bytes(1 << 16))
    used = sum(item.size for name in upkeep.REMAKEABLE for item in upkeep.items(root, name))
    return f"{root}: {size(used)} of {size(limit)}, and {counted(len(records.every_record()), 'tuning record')}"


def _folder(folder: Path) -> str:
    if not folder.is_dir():
        raise KgenError(f"{folder} is no folder")
    shipped = folder / records.EXPORTED
    tuned = f", and {counted(len(records.read_export(shipped)), 'tuning record')}" if shipped.exists() else ""
    if (build := manifest.read_manifest(folder)) is None:
        if os.path.exists(folder / manifest.NAME):
            raise KgenError(f"{folder / manifest.NAME} is damaged, or is not of this kgen's")
        specs = [path for pattern in ("*", "ops/*", "formats/*") for path in folder.glob(pattern) if is_spec_file(path)]
        return f"{folder}: {counted(len(specs), 'spec')}{tuned}"
    if damaged := [name for name, sha in build.files.items() if not cache.is_intact(folder, {name: sha})]:
        raise KgenError(f"{folder}: {counted(len(damaged), 'file')} missing or changed, such as {damaged[0]}")
    if build.kgen != kgen.__version__:
        raise KgenError(f"{folder} was built by kgen {build.kgen}, so kernels that have changed since are not in it")
    if mismatch := cc.for_other_processors([build]):
        raise KgenError(f"{folder}: {mismatch}")
    machines = sorted({machine for variants in build.ops.values() for machine in variants})
    return f"{folder}: {counted(len(build.ops), 'op')} for {', '.join(machines)}{tuned}"


def _kernel(target: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # of the cache, which has a line of its own
        layer = prepare("quantize_i8", {"y_scale": 2.0, "y_zero_point": 1}, target=target)
        codes = dispatch(layer, {"x": np.array([[1, 3, -999]], np.float32)}).tolist()
    if codes != [[1, 3, -128]]:
        raise KgenError(f"a kernel for {layer.target} gave {codes} in place of [[1, 3, -128]]")
    return f"built, loaded and right on {layer.target}"


def _gpu() -> str:
    from kgen.runtime.cuda.device import open_device

    return open_device(None).identity


def _driver() -> str:
    from kgen.runtime.cuda.device import dotted, open_device

    device, version = open_device(None), binaries.compiler("cuda").compiler_version
    if _fails(version):
        return f"for CUDA {dotted(device.driver_version)}"
    device.check_compiler(version())
    return f"for CUDA {dotted(device.driver_version)}; it loads the kernels of {version()}, for {device.machine.arch}"


def _cublaslt() -> str:
    from kgen.runtime.cuda import cublaslt

    if version := cublaslt.version():
        return str(version)
    raise KgenError("not installed, so only kgen's own kernels are candidates. The extra `cublas` brings it")


def _tpc_clang() -> str:
    if version := binaries.compiler("tpc").compiler_version():
        return version
    raise KgenError("no tpc-clang, so a build for Gaudi has sources only")


def _extras() -> str:
    found = {extra: next(iter(importlib.metadata.distributions(name=name)), None) for extra, name in _EXTRAS.items()}
    present = ", ".join(f"{extra} ({package.version})" for extra, package in found.items() if package) or "none"
    absent = ", ".join(extra for extra, package in found.items() if not package)
    return present + (f"; not installed: {absent}" if absent else "")
