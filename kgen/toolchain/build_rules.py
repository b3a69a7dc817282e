"""What a target decides about a build, and what it sees of one."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kgen.emitters.source import Source
from kgen.emitters.target import target_named
from kgen.errors import KgenError
from kgen.ir.op import Op
from kgen.toolchain import binaries
from kgen.toolchain.build_folder import BuildFolder
from kgen.toolchain.manifest import Manifest
from kgen.toolchain.workers import Workers

Progress = Callable[[str, int, int], None]  # the stage, how many steps are done, and how many there are
Unit = tuple[Source, str]  # with the kernel's symbol in its target's library; empty if it is not in one


class BuildMachine(NamedTuple):
    target: str
    name: str  # an instruction set or an architecture
    is_complete: bool = False  # with the kernels that are otherwise left to their first use

    def __str__(self) -> str:
        return f"{self.target}:{self.name}"


@dataclass
class BuildState:
    folder: Path
    files: BuildFolder
    old: Manifest
    new: Manifest
    failures: list[str]
    workers: Workers
    progress: Progress


class BuildRules(ABC):
    """By default a build has only the target's kernels."""

    can_complete = False  # whether a build can hold every kernel of an op
    keeps_sources = False  # whether they are of use without their binaries

    @abstractmethod
    def machines(self, named: Sequence[str]) -> list[str]:
        """Those that a user named, checked; or else the default."""

    def stem(self, source: Source) -> str:
        """Where its files go."""
        return f"{source.target}/{source.name}" + ("" if source.machine in source.name else f"_{source.machine}")

    def records(self, op: Op, machine: BuildMachine) -> tuple[str, list[Source]]:
        """The op's part of the target's library, and any further kernels that it needs."""
        return "", []

    def units(self, manifest: Manifest, sources: Sequence[Source]) -> list[Unit]:
        return [(source, "") for source in sources]

    def compile(self, source: Source, symbol: str) -> None:
        """Into the cache."""
        binaries.compiled(source)

    def write_libraries(self, build: BuildState, ops: Sequence[Op], machines: Sequence[BuildMachine]) -> None:
        """Once the kernels are in the build. `machines` are this target's."""
        return


def rules_of(target: str) -> BuildRules:
    return importlib.import_module(f"kgen.toolchain.{target_named(target).build_rules}").BUILD_RULES


def compile_unit(unit: Unit) -> str | None:
    """Why it failed, if it did."""
    try:
        rules_of(unit[0].target).compile(*unit)
    except KgenError as failure:
        return str(failure)
    return None
