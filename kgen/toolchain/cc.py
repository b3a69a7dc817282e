"""The C compiler, and what this processor can run."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from kgen.emitters.c.isa import ISAS
from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.toolchain import features
from kgen.toolchain.manifest import Manifest
from kgen.toolchain.unsafe_flags import check_compiler, without_unsafe
from kgen.toolchain.verdicts import fault_once

SOURCE_SUFFIX = ".c"
BINARY_SUFFIX = ".so"
IS_FOR_HOST = True

# Fusions are defined step by step in IEEE arithmetic, so the compiler may fuse nothing by itself.
_COMMON = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fPIC", "-shared", "-pthread", "-pipe"),
)


def missing_features(isa: str) -> list[str]:
    """What `isa` needs and this processor, or its operating system, lacks."""
    if isa not in ISAS:
        raise TargetError(f"there is no target 'c:{isa}'. The C targets are c, c:{', c:'.join(ISAS)}")
    return [feature.name for feature in ISAS[isa].features if feature.name not in features.present()]


def host_isa(after: str = "") -> str:
    """The best instruction set that this processor runs and the compiler knows; or the next best `after` one."""
    names = list(ISAS)[list(ISAS).index(after) + 1 if after else 0 :]
    return next(isa for isa in names if not (missing_features(isa) or compiler_fault(isa)))


def compiler_fault(isa: str) -> str | None:
    """What the compiler says, if it or its assembler lacks `isa`. None too if there is no compiler to ask."""
    recent = [feature.recent_instruction for feature in ISAS[isa].features if feature.recent_instruction]
    try:
        return fault_once([compiler_version(), isa], partial(_trial, isa, recent)) if recent else None
    except TargetError:
        return None


def _trial(isa: str, instructions: list[str]) -> str | None:
    escaped = re.sub("[%{}]", r"%\g<0>", "; ".join(instructions))
    source = Source("trial", "c", isa, f'void trial(void) {{ __asm__ volatile("{escaped}" :); }}\n')
    try:
        with tempfile.TemporaryDirectory(prefix="kgen-") as folder:
            compile_into(source, Path(folder))
    except (OSError, TargetError) as error:
        return str(error)
    return None


def host() -> str:
    return f"{platform.system()} {platform.machine()}"


def for_other_processors(builds: list[Manifest]) -> str | None:
    """What to say if this processor can run none of the builds' C kernels."""
    isas = {name[2:] for found in builds for variants in found.variants for name in variants if name[:2] == "c:"}
    hosts = {found.host for found in builds} - {""}
    if isas and hosts and host() not in hosts:
        return f"The kernels are for {', '.join(sorted(hosts))}, and this is {host()}. Build on a machine like this one"
    missing = {isa: missing_features(isa) for isa in isas}
    if not missing or not all(missing.values()):
        return None
    needs = "; ".join(f"c:{isa} needs {', '.join(features)}" for isa, features in sorted(missing.items()))
    return f"The kernels are for another processor ({needs}). Build with --target c:{host_isa()} too"


def flags(source: Source) -> list[str]:
    isa = ISAS[source.machine]
    return [*_COMMON, *isa.tuning_flags, *(feature.flag for feature in isa.features)]


def flags_for_zig(source: Source) -> list[str]:
    """It builds for this very processor unless told otherwise."""
    return ["-mcpu=baseline", *_COMMON, *(each.zig_flag or each.flag for each in ISAS[source.machine].features)]


def compiler_version() -> str:
    return _version(_compiler())


def compile_into(source: Source, folder: Path) -> Path:
    """Writes the source and its shared library into `folder`, and returns the library."""
    text, binary = (folder.absolute() / (source.name + suffix) for suffix in (SOURCE_SUFFIX, BINARY_SUFFIX))
    text.write_text(source.text, encoding="utf-8")
    invoke(source, [str(text), "-o", str(binary)], f"could not compile {text.name}")
    return binary


def invoke(source: Source, arguments: list[str], failure: str) -> None:
    """Runs the compiler with the source's flags."""
    check_compiler(_compiler(), _COMMON, "CC")
    own = flags_for_zig(source) if re.search(r"\bzig(lang)?\b.* cc\b", _compiler()) else flags(source)
    options = [option for option in own if option != "-shared" or "-c" not in arguments]
    _run(_compiler(), [*options, *arguments], failure)


def _compiler() -> str:
    return without_unsafe(os.environ.get("CC", "").strip()) or _installed(os.environ.get("PATH"))


@cache
def _installed(path: str | None) -> str:
    """The system's, or else the one that the extra `zig` brings."""
    found = next((name for name in ("cc", "gcc", "clang") if shutil.which(name, path=path)), None)
    return found or (shlex.join([sys.executable, "-P", "-m", "ziglang", "cc"]) if find_spec("ziglang") else "cc")


@cache
def _version(compiler: str) -> str:
    """With any flags that CC holds, since they change its code as much."""
    version = _run(compiler, ["--version"], "does not work").partition("\n")[0]
    return " ".join([version, *shlex.split(compiler)[1:]])


def _run(compiler: str, arguments: list[str], failure: str) -> str:
    try:
        done = subprocess.run([*shlex.split(compiler), *arguments], capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise TargetError(
            f"no C compiler: cannot run {compiler!r} ({error}). Install gcc or clang, or name one in CC. "
            "kgen's extra `zig` brings one too"
        ) from None
    if done.returncode:
        raise TargetError(f"the C compiler {compiler!r} {failure}:\n{done.stderr.strip()[:4000]}")
    return done.stdout
