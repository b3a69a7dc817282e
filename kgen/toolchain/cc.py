"""The C compiler, and what this processor can run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.toolchain.unsafe_flags import check_compiler, without_unsafe

SOURCE_SUFFIX = ".c"
BINARY_SUFFIX = ".so"

# Fusions are defined step by step in IEEE arithmetic, so the compiler may fuse nothing by itself.
_COMMON = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fPIC", "-shared", "-pthread", "-pipe"),
)
_AVX2 = {"AVX2": "-mavx2", "FMA3": "-mfma", "F16C": "-mf16c"}
_AVX512 = _AVX2 | {f"AVX512{part}": f"-mavx512{part.lower()}" for part in ("F", "BW", "DQ", "VL")}
# For each instruction set, best first: its features as NumPy names them, and the flag that turns each on.
_FEATURES: dict[str, dict[str, str]] = {
    "avx512vnni": _AVX512 | {"AVX512VNNI": "-mavx512vnni"},
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon": {"ASIMDDP": "-march=armv8.2-a+dotprod"},
    "portable": {},
}
_ZIG_FLAGS = {_FEATURES["neon"]["ASIMDDP"]: "-mcpu=baseline+v8_2a+dotprod"}


def missing_features(isa: str) -> list[str]:
    """What `isa` needs and this processor, or its operating system, lacks."""
    if isa not in _FEATURES:
        raise TargetError(f"there is no target 'c:{isa}'. The C targets are c, c:{', c:'.join(_FEATURES)}")
    return [feature for feature in _FEATURES[isa] if not __cpu_features__.get(feature)]


def host_isa() -> str:
    """The best instruction set that this processor runs."""
    return next(isa for isa in _FEATURES if not missing_features(isa))


def flags(source: Source) -> list[str]:
    return [*_COMMON, *_FEATURES[source.machine].values()]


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
    options = [option for option in flags(source) if option != "-shared" or "-c" not in arguments]
    if re.search(r"\bzig(lang)?\b.* cc\b", _compiler()):  # it builds for this very processor unless told otherwise
        options = ["-mcpu=baseline", *(_ZIG_FLAGS.get(option, option) for option in options)]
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
