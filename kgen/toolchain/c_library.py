"""Links a build's C kernels into one shared library, for programs that have no Python.

A kernel is compiled once, to an object file. The library is linked from those, and so is the kernel that Python loads.
"""

import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from kgen.emitters.source import Source
from kgen.toolchain import binaries, cache, cc

HEADER, LIBRARY = "c/lib/kgen.h", "c/lib/libkgen.so"
IS_POSSIBLE = sys.platform == "linux"

Unit = tuple[Source, str]  # with the kernel's symbol in the library; empty if it is the library's own code

# The pool's workers outlive `dlclose`, so their code must too.
_OPTIONS = ("-Wl,-soname,libkgen.so", "-Wl,-z,nodelete", "-Wl,--no-undefined")


def _key(source: Source) -> str:
    return cache.checksum(f"object file {binaries.digest(source)} {cc.compiler_version()}".encode())[:32]


def has_object(source: Source) -> bool:
    return bool(cache.entry_files(cache.entry_folder(_key(source))))


def object_file(source: Source, symbol: str) -> Path:
    """In the cache. Kernels that differ may have the same name, so that name is weak, and `symbol` is its alias."""
    text = source.text
    if symbol:
        name = source.name
        text = f'#pragma weak {name}\n{text}extern __typeof__({name}) {symbol} __attribute__((alias("{name}")));\n'

    def fill(folder: Path) -> None:
        (path := folder / f"{source.name}.c").write_text(text, encoding="utf-8")
        cc.invoke(source, ["-c", str(path), "-o", str(path.with_suffix(".o"))], f"could not compile {path.name}")
        path.unlink()

    return cache.entry(_key(source), fill) / f"{source.name}.o"


def compile_kernel(source: Source, symbol: str) -> None:
    """Gives the cache both the object file and the binary."""
    compiled = object_file(source, symbol)

    def fill(folder: Path) -> None:
        binary = folder / f"{source.name}{cc.BINARY_SUFFIX}"
        binary.with_suffix(cc.SOURCE_SUFFIX).write_text(source.text, encoding="utf-8")
        cc.invoke(source, [str(compiled), "-o", str(binary)], f"could not link {binary.name}")

    binaries.compiled(source, fill)


def link(core: Source, units: Iterable[Unit]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="kgen-") as name:
        folder, objects, kernels = Path(name), [], {"kgen_plan_job;"}
        for number, unit in enumerate([(core, ""), *units]):
            objects.append(folder / f"{number}.o")
            objects[-1].write_bytes(object_file(*unit).read_bytes())  # a small cache may let it go before the link
            kernels |= {f"{unit[0].name};"} if unit[1] else set()
        (exports := folder / "exports").write_text(f"{{ global: kgen_*_*; local: {' '.join(sorted(kernels))} *; }};\n")
        options = [*_OPTIONS, f"-Wl,--version-script={exports}", "-o", str(folder / "libkgen.so")]
        cc.invoke(core, [*map(str, objects), *options], "could not link the C library")
        return (folder / "libkgen.so").read_bytes()
