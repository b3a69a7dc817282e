"""tpc-clang, which comes with Intel's Gaudi SDK. Without it a build holds sources only."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from kgen.emitters.source import Source
from kgen.emitters.tpc.libraries import TPC_FLAGS, library_files
from kgen.emitters.tpc.target import CHIP, GAUDI
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.toolchain.build_rules import BuildMachine, BuildRules, BuildState

SOURCE_SUFFIX = ".c"
BINARY_SUFFIX = ".o"
IS_FOR_HOST = False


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


class GaudiBuildRules(BuildRules):
    keeps_sources = True  # they come with a Makefile

    def machines(self, named: Sequence[str]) -> list[str]:
        if stray := [name for name in named if name != CHIP]:
            raise TargetError(f"there is no target 'tpc:{stray[0]}' to build for. Write tpc")
        return [CHIP]

    def stem(self, source: Source) -> str:
        return f"tpc/kernels/{source.name}"

    def records(self, op: Op, machine: BuildMachine) -> tuple[str, list[Source]]:
        """The host library runs an op as one graph, so it refuses an op of several stages, whatever their kernels."""
        return "", GAUDI.sources(op, machine.name, machine.is_complete)

    def write_libraries(self, build: BuildState, ops: Sequence[Op], machines: Sequence[BuildMachine]) -> None:
        built = [op for op in ops if build.new.ops[op.name][str(machines[0])].kernels]
        texts = {f"tpc/{name}": text for name, text in library_files(built).items()}
        build.new.libraries |= {name: build.files.add(name, text.encode()) for name, text in texts.items()}


BUILD_RULES = GaudiBuildRules()
