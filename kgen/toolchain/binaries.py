"""From a source to its binary: out of a finished build, out of the cache, or by compiling it."""

import atexit
import importlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, cast

from kgen.emitters.source import Source
from kgen.emitters.target import target_named
from kgen.errors import KgenWarning, TargetError
from kgen.spec.search import kgen_path
from kgen.toolchain import cache, cc
from kgen.toolchain.manifest import BuiltKernel, read_manifest


class MissingKernel(TargetError):
    """It could not be compiled, and the builds in KGEN_PATH lack it."""


class Compiler(Protocol):
    """What each target's toolchain module offers."""

    SOURCE_SUFFIX: str
    BINARY_SUFFIX: str
    IS_FOR_HOST: bool  # whether its binaries run on this machine's processor and system

    def flags(self, source: Source) -> tuple[str, ...]:
        """Needs no compiler."""

    def compiler_version(self) -> str:
        """Empty if the compiler is missing, and the target's sources are of use without it."""

    def compile_into(self, source: Source, folder: Path) -> None:
        """Writes NAME + BINARY_SUFFIX, and perhaps files with the same stem that must stay beside it."""


def compiler(target: str) -> Compiler:
    return cast(Compiler, importlib.import_module(f"kgen.toolchain.{target_named(target).compiler}"))


def digest(source: Source) -> str:
    """All that decides a binary, but for the compiler's version: a build must be of use where there is no compiler."""
    where = cc.host() if compiler(source.target).IS_FOR_HOST else ""
    parts = (source.name, source.target, source.machine, where, *compiler(source.target).flags(source), source.text)
    return cache.checksum("\0".join(parts).encode())[:32]


def binary(source: Source, check_compiler: Callable[[str], None] | None = None) -> Path:
    """`check_compiler` raises TargetError for the version of a compiler whose binaries are of no use here."""
    try:
        if built := _from_a_build(source, check_compiler):
            return built
        if check_compiler:
            check_compiler(compiler(source.target).compiler_version())
        return _compiled_anywhere(source)
    except TargetError as error:
        if compiler(source.target).IS_FOR_HOST and (builds := list(filter(None, map(read_manifest, kgen_path())))):
            advice = "`kgen build --complete`, by this release, gives every kernel of an op or a model"
            raise MissingKernel(
                f"{error}\nNo build in KGEN_PATH has an intact {source.name} for c:{source.machine}. "
                + (cc.for_other_processors(builds) or advice)
            ) from None
        raise


def built_machines(op_name: str) -> set[str]:
    """Those, such as "c:avx2", for which the builds in KGEN_PATH have the op; with no name, any model."""
    manifests = filter(None, map(read_manifest, kgen_path()))
    built = (
        each for found in manifests for each in ([found.ops.get(op_name, {})] if op_name else found.models.values())
    )
    return {machine for variants in built for machine, variant in variants.items() if variant.kernels}


def compiled(source: Source, fill: Callable[[Path], None] | None = None) -> Path:
    """The binary in the cache, by the compiler that is installed now. `fill` is another way to make the same files."""
    tools = compiler(source.target)
    folder = cache.entry(_cache_key(source), fill or (lambda empty: tools.compile_into(source, empty)))
    return folder / f"{source.name}{tools.BINARY_SUFFIX}"


def _compiled_anywhere(source: Source) -> Path:
    """A full or read-only cache costs each process a compile, and stops none."""
    try:
        return compiled(source)
    except cache.CacheError as error:
        tools = compiler(source.target)
        try:
            folder = Path(tempfile.mkdtemp(prefix="kgen-"))
            atexit.register(_remove_own, folder, os.getpid())
            tools.compile_into(source, folder)
        except (OSError, TargetError):
            raise error from None
        warnings.warn(f"{error}. Until then, each process compiles its kernels anew", KgenWarning, stacklevel=1)
        return folder / f"{source.name}{tools.BINARY_SUFFIX}"


def _remove_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a child of fork
        shutil.rmtree(folder, ignore_errors=True)


def c_compiler_for(op_name: str, isa: str) -> str:
    """The one whose kernels the op runs: that of a build in KGEN_PATH, or else this machine's."""
    for found in filter(None, map(read_manifest, kgen_path())):
        variant = found.ops.get(op_name, {}).get(f"c:{isa}")
        for source_digest in variant.kernels if variant else ():
            if source_digest in found.kernels:
                return found.kernels[source_digest].compiler
    with suppress(TargetError):
        return cc.compiler_version()
    return "no compiler"


def cached_files(source: Source) -> list[Path] | None:
    """The binary and the files beside it, if the cache has them."""
    folder = cache.entry_folder(_cache_key(source))
    names = cache.entry_files(folder)
    return [folder / name for name in names] if names else None


def adopt(source_digest: str, kernel: BuiltKernel, build: Path) -> None:
    """Gives the cache a build's kernel, unless it has it."""
    stem = kernel.binary.rpartition(".")[0]

    def copy(folder: Path) -> None:
        for name in kernel.files:
            shutil.copyfile(build / name, folder / (kernel.name + name.removeprefix(stem)))

    key = _key(source_digest, kernel.compiler)
    if not cache.entry_folder(key).exists():
        cache.entry(key, copy)


def _cache_key(source: Source) -> str:
    return _key(digest(source), compiler(source.target).compiler_version())


def _key(source_digest: str, compiler_version: str) -> str:
    return cache.checksum(f"{source_digest} {compiler_version}".encode())[:32]


def _from_a_build(source: Source, check_compiler: Callable[[str], None] | None) -> Path | None:
    for folder in kgen_path():
        manifest = read_manifest(folder)
        kernel = manifest.kernels.get(digest(source)) if manifest else None
        if kernel and kernel.binary in kernel.files and cache.is_intact(folder, kernel.files):
            with suppress(TargetError):
                if check_compiler:
                    check_compiler(kernel.compiler)
                return folder / kernel.binary
    return None
