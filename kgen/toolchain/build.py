"""Builds ops into a folder of sources and binaries, which KGEN_PATH can then name."""

import fcntl
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import kgen
from kgen.emitters.source import Source
from kgen.emitters.target import target_named
from kgen.errors import KgenError, SpecError, TargetError
from kgen.ir.op import Op
from kgen.ops.library import is_built_in
from kgen.ops.serialized import op_files
from kgen.spec.search import RESOLVED
from kgen.toolchain import binaries, c_library, cache, manifest
from kgen.toolchain.build_folder import BuildFolder
from kgen.toolchain.manifest import BuiltKernel, Manifest, Variant
from kgen.toolchain.workers import Workers

Progress = Callable[[str, int, int], None]  # the stage, how many steps are done, and how many there are


class BuildMachine(NamedTuple):
    target: str
    name: str  # an instruction set or an architecture
    is_complete: bool = False  # for C: with the kernels that are otherwise left to their first use

    def __str__(self) -> str:
        return f"{self.target}:{self.name}"


@dataclass
class Report:
    manifest: Manifest
    set_aside: list[Path]
    compiled: int = 0
    removed: int = 0
    failures: list[str] = field(default_factory=list)


def build(
    ops: Sequence[Op], folder: Path, machines: Sequence[BuildMachine], jobs: int = 1, progress: Progress | None = None
) -> Report:
    """Makes `folder` hold exactly these ops. Only what has changed is emitted, and only what is new is compiled."""
    try:
        with _locked(folder), Workers(jobs) as workers:
            return _Build(folder, machines, workers, progress or (lambda *_: None)).run(ops)
    except OSError as error:
        raise TargetError(f"cannot write the build in {folder}: {error.strerror or error}") from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Builds into one folder take turns. The lock is on the folder itself, and dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class _Build:
    def __init__(self, folder: Path, machines: Sequence[BuildMachine], workers: Workers, progress: Progress) -> None:
        self.folder, self.machines, self.workers, self.progress = folder, machines, workers, progress
        self.compilers = {machine.target: binaries.compiler(machine.target).compiler_version() for machine in machines}
        self.files = BuildFolder(folder)
        self.old = manifest.read_manifest(folder) or _empty_manifest()
        self.new = _empty_manifest()
        self.report = Report(self.new, self.files.set_aside)
        self.intact = {
            digest: kernel
            for digest, kernel in self.old.kernels.items()
            if kernel.compiler == self.compilers.get(kernel.target) and cache.is_intact(folder, kernel.files)
        }

    def run(self, ops: Sequence[Op]) -> Report:
        sources = self.emit(self.outdated(ops))
        for variants in self.new.ops.values():
            wanted = (digest for variant in variants.values() for digest in variant.kernels)
            self.new.kernels |= {digest: self.intact[digest] for digest in wanted if digest in self.intact}
        for digest, kernel in self.new.kernels.items():
            if kernel.compiler:
                binaries.adopt(digest, kernel, self.folder)
        self.compile({digest: source for digest, source in sources.items() if digest not in self.intact})
        self.write_c_library(ops)
        for op in ops:
            self.keep_specs(op)
        for machine in self.machines:
            if machine.target == "tpc":
                self.write_libraries([op for op in ops if self.new.ops[op.name][str(machine)].kernels])
        self.new.kernels = dict(sorted(self.new.kernels.items(), key=lambda item: item[1].binary))
        self.report.removed = self.files.commit(self.new)
        return self.report

    def outdated(self, ops: Sequence[Op]) -> list[tuple[Op, BuildMachine]]:
        """What must be emitted. The rest is carried over from the last build."""
        tasks = []
        for op in ops:
            variants = self.new.ops[op.name] = {}
            for machine in self.machines:
                inputs = _fingerprint(op, machine)
                old = self.old.ops.get(op.name, {}).get(str(machine))
                if (
                    old
                    and old.inputs == inputs
                    and not old.skipped
                    and all(digest in self.intact for digest in old.kernels)
                ):
                    variants[str(machine)] = old
                else:
                    variants[str(machine)] = Variant(inputs=inputs)
                    tasks.append((op, machine))
        return tasks

    def emit(self, tasks: list[tuple[Op, BuildMachine]]) -> dict[str, Source]:
        sources: dict[str, Source] = {}
        for done, ((op, machine), result) in enumerate(self.workers.map(_emit, tasks, fewest=24), 1):
            variant = self.new.ops[op.name][str(machine)]
            if isinstance(result, str):
                variant.skipped = result
            else:
                variant.kernels, variant.records = list(result[0]), result[1]
                sources |= result[0]
            self.progress("Emitting", done, len(tasks))
        return sources

    def compile(self, sources: dict[str, Source]) -> None:
        stems = self.stems(sources)
        compiled = [source for source in sources.values() if self.compilers[source.target]]
        # The longest come first, so that no process is left with a long one at the end.
        missing = sorted((s for s in compiled if not binaries.cached_files(s)), key=lambda s: -len(s.text))
        failed = set()
        for done, ((source, _), failure) in enumerate(self.workers.map(_compile, self.units(missing), fewest=3), 1):
            if failure:
                failed.add(source)
                self.report.failures.append(f"{source.name} for {source.machine}: {failure}")
            else:
                self.report.compiled += 1
            self.progress("Compiling", done, len(missing))
        for digest, source in sources.items():
            files = binaries.cached_files(source)
            if not files and self.compilers[source.target] and source not in failed:  # a small cache has let it go
                binaries.compiled(source)
                files = binaries.cached_files(source)
            # Gaudi's sources are of use without their binaries, since they come with a Makefile.
            if files or source.target == "tpc":
                self.new.kernels[digest] = self.place(source, stems[digest], files or [])

    def units(self, sources: Sequence[Source]) -> list[c_library.Unit]:
        """Each source with its symbol in the C library, if it has one."""
        records = "".join(variant.records for variants in self.new.ops.values() for variant in variants.values())
        if not (sources and records):
            return [(source, "") for source in sources]
        from kgen.emitters.c.library import named_kernels, tag

        symbols = named_kernels(records)
        return [(source, symbols.get(tag(source), "")) for source in sources]

    def write_c_library(self, ops: Sequence[Op]) -> None:
        machines = [machine for machine in self.machines if machine.target == "c"]
        variants = {op: [self.new.ops[op.name][str(machine)] for machine in machines] for op in ops}
        records = {op: [v.records for v in own] for op, own in variants.items() if own and all(v.records for v in own)}
        if not records or self.report.failures:
            return
        inputs = [self.compilers["c"], *(v.inputs + v.records for own in variants.values() for v in own)]
        self.new.library_inputs = cache.checksum(" ".join(inputs).encode())[:32]
        old = {name: self.old.libraries.get(name, "") for name in (c_library.HEADER, c_library.LIBRARY)}
        if self.new.library_inputs == self.old.library_inputs and cache.is_intact(self.folder, old):
            self.new.libraries |= old
            return
        from kgen.emitters.c import library

        kernels = [kernel for kernel in self.new.kernels.values() if kernel.target == "c"]
        texts = (self.files.read(kernel.binary.rpartition(".")[0] + ".c").decode() for kernel in kernels)
        sources = [Source(k.name, "c", k.machine, text) for k, text in zip(kernels, texts, strict=True)]
        units = [unit for unit in self.units(sources) if unit[1]]
        missing = [unit for unit in units if not c_library.has_object(unit[0])]  # first compiled outside a build
        for done, _ in enumerate(self.workers.map(_compile, missing, fewest=12), 1):
            self.progress("Linking", done, len(missing))
        isas, others = [machine.name for machine in machines], [op for op in ops if op not in records]
        header = library.header_text(list(records), others, isas, machines[0].is_complete)
        linked = c_library.link(library.core_source(), [(library.ops_source(records, isas), ""), *units])
        contents = {c_library.HEADER: header.encode(), c_library.LIBRARY: linked}
        self.new.libraries |= {name: self.files.add(name, content) for name, content in contents.items()}

    def stems(self, sources: dict[str, Source]) -> dict[str, str]:
        """Where each source's files go: where they were, or by its name, with its digest if that is shared."""
        wanted = {*sources, *self.new.kernels}
        kept = {digest: k.binary.rpartition(".")[0] for digest, k in self.old.kernels.items() if digest in wanted}
        plain = {digest: _plain_stem(s) for digest, s in sources.items() if digest not in kept}
        uses = Counter(stem.lower() for stem in (*plain.values(), *kept.values()))
        return kept | {d: stem if uses[stem.lower()] == 1 else f"{stem}_{d[:8]}" for d, stem in plain.items()}

    def place(self, source: Source, stem: str, files: list[Path]) -> BuiltKernel:
        tools = binaries.compiler(source.target)
        # The source is written first, so that `make` finds the binary newer.
        contents = {stem + tools.SOURCE_SUFFIX: source.text.encode()}
        contents |= {stem + path.name.removeprefix(source.name): path.read_bytes() for path in files}
        return BuiltKernel(
            name=source.name,
            target=source.target,
            machine=source.machine,
            compiler=self.compilers[source.target] if files else "",
            binary=stem + tools.BINARY_SUFFIX,
            files={name: self.files.add(name, content) for name, content in contents.items()},
        )

    def write_libraries(self, ops: Sequence[Op]) -> None:
        from kgen.emitters.tpc.libraries import library_files

        texts = {f"tpc/{name}": text for name, text in library_files(ops).items()}
        self.new.libraries |= {name: self.files.add(name, text.encode()) for name, text in texts.items()}

    def keep_specs(self, op: Op) -> None:
        """Lets a process that has only the build find the op by name."""
        if is_built_in(op):
            return
        for name, content in op_files(op):
            self.new.specs[f"{RESOLVED}/{name}"] = self.files.add(f"{RESOLVED}/{name}", content)


def _plain_stem(source: Source) -> str:
    if source.target == "tpc":  # where its Makefile looks
        return f"tpc/kernels/{source.name}"
    return f"{source.target}/{source.name}" + ("" if source.machine in source.name else f"_{source.machine}")


def _emit(task: tuple[Op, BuildMachine]) -> tuple[dict[str, Source], str] | str:
    """The sources by digest and the op's part of the C library, or why the machine cannot run the op."""
    (op, machine), records = task, ""
    try:
        sources = target_named(machine.target).sources(op, machine.name, machine.is_complete)
        if machine.target == "c" and c_library.IS_POSSIBLE:
            from kgen.emitters.c.library import library_records

            records, needed = library_records(op, machine.name, machine.is_complete)
            sources = [*sources, *needed]
    except TargetError as reason:
        return str(reason)
    except SpecError as reason:
        if not is_built_in(op):
            raise
        return str(reason)  # its codebook comes from a package that is not installed
    return {binaries.digest(source): source for source in sources}, records


def _compile(unit: c_library.Unit) -> str | None:
    source, symbol = unit
    try:
        if symbol:
            c_library.compile_kernel(source, symbol)
        else:
            binaries.compiled(source)
    except KgenError as failure:
        return str(failure)
    return None


def _empty_manifest() -> Manifest:
    return Manifest(version=1, kgen=kgen.__version__, host=binaries.host(), ops={}, kernels={})


def _fingerprint(op: Op, machine: BuildMachine) -> str:
    """Changes with anything that could change the op's sources."""
    return cache.checksum(f"{cache.code_checksum(kgen)} {machine!r} {op!r}".encode())[:32]
