"""The C++ compiler that builds the host model of Gaudi2, and kernels for it."""

import os
import platform
from collections.abc import Mapping, Sequence
from functools import cache as cached
from pathlib import Path
from tempfile import TemporaryDirectory

from kgen.errors import TargetError
from kgen.toolchain import cache
from kgen.toolchain.tpc import run_compiler
from kgen.toolchain.unsafe_flags import check_compiler, without_unsafe

# `char` is signed in TPC-C, and no two float operations may be fused.
_FLAGS = ("-std=c++11", "-fsigned-char", "-ffp-contract=off", "-fno-strict-aliasing", "-fPIC", "-pipe")


def shared_library(files: Mapping[str, str], units: Mapping[str, Sequence[str]], links: Path | None = None) -> Path:
    """Compiles each of `units`, which are among `files`, with its own flags, unless the cache has the library."""
    compiler = without_unsafe(os.environ.get("CXX", "").strip()) or "c++"
    inputs = (_version(compiler), platform.machine(), _FLAGS, files, units, links and links.name)
    key = cache.checksum(repr(inputs).encode())[:32]
    name = f"libkgen_model_{key[:12]}.so"

    def fill(folder: Path) -> None:
        check_compiler(compiler, (*_FLAGS, "-shared"), "CXX")
        with TemporaryDirectory(dir=folder) as work:
            for path, text in files.items():
                Path(work, path).parent.mkdir(exist_ok=True)
                Path(work, path).write_text(text, encoding="utf-8")
            for unit, flags in units.items():
                arguments = [*_FLAGS, *flags, "-c", unit, "-o", f"{unit}.o"]
                run_compiler(compiler, arguments, f"could not compile {unit}", Path(work))
            objects = [*(f"{unit}.o" for unit in units), *([str(links)] if links else [])]
            # A library that is loaded already is found by its soname, wherever the cache has moved to.
            arguments = ["-shared", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}", *objects, "-o", str(folder / name)]
            run_compiler(compiler, arguments, "could not link the model", Path(work))

    return cache.entry(key, fill) / name


@cached
def _version(compiler: str) -> str:
    try:
        return run_compiler(compiler, ["--version"], "does not work").partition("\n")[0]
    except TargetError as error:
        raise TargetError(
            f"tpc:model needs a C++ compiler: {error}. Install g++ or clang++, or name one in CXX"
        ) from None
