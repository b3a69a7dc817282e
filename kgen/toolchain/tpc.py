"""tpc-clang, which comes with Intel's Gaudi SDK. Without it a build holds sources only."""

import os
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

from kgen.emitters.source import Source
from kgen.emitters.tpc.libraries import TPC_FLAGS
from kgen.errors import TargetError

SOURCE_SUFFIX = ".c"
BINARY_SUFFIX = ".o"


def flags(source: Source) -> tuple[str, ...]:
    return TPC_FLAGS


def compiler_version() -> str:
    """Empty if there is no compiler."""
    compiler = _compiler()
    return _version(compiler) if compiler else ""


def compile_into(source: Source, folder: Path) -> None:
    text, binary = (folder.absolute() / (source.name + suffix) for suffix in (SOURCE_SUFFIX, BINARY_SUFFIX))
    text.write_text(source.text, encoding="utf-8")
    run_compiler(_compiler(), [*flags(source), "-c", str(text), "-o", str(binary)], f"could not compile {text.name}")


def run_compiler(compiler: str, arguments: list[str], failure: str, folder: Path | None = None) -> str:
    try:
        command = [*shlex.split(compiler), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=folder)
    except (OSError, ValueError) as error:
        raise TargetError(f"cannot run the compiler {compiler!r} ({error})") from None
    if done.returncode:
        raise TargetError(f"the compiler {compiler!r} {failure}:\n{done.stderr.strip()[:4000]}")
    return done.stdout


def _compiler() -> str:
    return os.environ.get("TPC_CLANG", "").strip() or shlex.join(filter(None, [shutil.which("tpc-clang")]))


@cache
def _version(compiler: str) -> str:
    return run_compiler(compiler, ["--version"], "does not work").partition("\n")[0] or compiler
