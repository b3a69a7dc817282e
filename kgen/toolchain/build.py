"""Builds ops and models into a folder of sources and binaries, which KGEN_PATH can then name."""

import fcntl
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import kgen
from kgen.emitters.source import Source
from kgen.emitters.target import BuiltLayer, target_named
from kgen.errors import SpecError, TargetError
from kgen.ir.op import Op
from kgen.ops.library import is_built_in
from kgen.ops.serialized import op_files
from kgen.spec.search import RESOLVED
from kgen.toolchain import binaries, cache, cc, manifest
from kgen.toolchain.build_folder import BuildFolder
from kgen.toolchain.build_rules import BuildMachine, BuildState, Progress, compile_unit, rules_of
from kgen.toolchain.manifest import BuiltKernel, Manifest, Variant
from kgen.toolchain.workers import Workers

ModelLayers = Callable[[str], Sequence[BuiltLayer]]  # by the name of a target


@dataclass
class Report:
    manifest: Manifest
    set_aside: list[Path]
    compiled: int = 0
    removed: int = 0
    failures: list[str] = field(default_factory=list)


def build(
    ops: Sequence[Op],
    folder: Path,
    machines: Sequence[BuildMachine],
    jobs: int = 1,
    progress: Progress | None = None,
    models: Mapping[str, ModelLayers] | None = None,
) -> Report:
    """Makes `folder` hold exactly these. Only ops that have changed are emitted, and only what is new is compiled."""
    try:
        with _locked(folder), Workers(jobs) as workers:
            return _Build(folder, machines, workers, progress or (lambda *_: None)).run(ops, models or {})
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

    def run(self, ops: Sequence[Op], models: Mapping[str, ModelLayers]) -> Report:
        sources = self.emit(self.outdated(ops)) | self.emit_models(models)
        for variants in self.new.variants:
            wanted = (digest for variant in variants.values() for digest in variant.kernels)
            self.new.kernels |= {digest: self.intact[digest] for digest in wanted if digest in self.intact}
        for digest, kernel in self.new.kernels.items():
            if kernel.compiler:
                binaries.adopt(digest, kernel, self.folder)
        self.compile({digest: source for digest, source in sources.items() if digest not in self.intact})
        state = BuildState(
            self.folder, self.files, self.old, self.new, self.report.failures, self.workers, self.progress
        )
        for target in self.compilers:
            rules_of(target).write_libraries(state, ops, [each for each in self.machines if each.target == target])
        for op in ops:
            self.keep_specs(op)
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

    def emit_models(self, models: Mapping[str, ModelLayers]) -> dict[str, Source]:
        sources: dict[str, Source] = {}
        for (name, layers_of), machine in product(models.items(), self.machines):
            target, own = target_named(machine.target), dict[str, Source]()
            variant = self.new.models.setdefault(name, {})[str(machine)] = Variant(inputs="")
            layers = layers_of(target.name)
            try:
                for done, layer in enumerate(layers, 1):
                    own |= {binaries.digest(source): source for source in target.layer_sources(layer, machine.name)}
                    self.progress("Emitting", done, len(layers))
            except TargetError as reason:
                variant.skipped = str(reason)
            else:
                variant.kernels, sources = list(own), sources | own
        return sources

    def compile(self, sources: dict[str, Source]) -> None:
        stems = self.stems(sources)
        compiled = [source for source in sources.values() if self.compilers[source.target]]
        missing = [source for source in compiled if not binaries.cached_files(source)]
        own = {target: [source for source in missing if source.target == target] for target in self.compilers}
        units = [unit for target, its in own.items() if its for unit in rules_of(target).units(self.new, its)]
        # The longest come first, so that no process is left with a long one at the end.
        units.sort(key=lambda unit: -len(unit[0].text))
        failed = set()
        for done, ((source, _), failure) in enumerate(self.workers.map(compile_unit, units, fewest=3), 1):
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
            if files or rules_of(source.target).keeps_sources:
                self.new.kernels[digest] = self.place(source, stems[digest], files or [])

    def stems(self, sources: dict[str, Source]) -> dict[str, str]:
        """Where each source's files go: where they were, or by its name, with its digest if that is shared."""
        wanted = {*sources, *self.new.kernels}
        kept = {digest: k.binary.rpartition(".")[0] for digest, k in self.old.kernels.items() if digest in wanted}
        plain = {digest: rules_of(s.target).stem(s) for digest, s in sources.items() if digest not in kept}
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

    def keep_specs(self, op: Op) -> None:
        """Lets a process that has only the build find the op by name."""
        if is_built_in(op):
            return
        for name, content in op_files(op):
            self.new.specs[f"{RESOLVED}/{name}"] = self.files.add(f"{RESOLVED}/{name}", content)


def _emit(task: tuple[Op, BuildMachine]) -> tuple[dict[str, Source], str] | str:
    """The sources by digest and the op's part of the C library, or why the machine cannot run the op."""
    op, machine = task
    try:
        sources = target_named(machine.target).sources(op, machine.name, machine.is_complete)
        records, needed = rules_of(machine.target).records(op, machine)
    except TargetError as reason:
        return str(reason)
    except SpecError as reason:
        if not is_built_in(op):
            raise
        return str(reason)  # its codebook comes from a package that is not installed
    return {binaries.digest(source): source for source in (*sources, *needed)}, records


def _empty_manifest() -> Manifest:
    return Manifest(version=1, kgen=kgen.__version__, host=cc.host(), ops={}, kernels={})


def _fingerprint(op: Op, machine: BuildMachine) -> str:
    """Changes with anything that could change the op's sources."""
    return cache.checksum(f"{cache.code_checksum(kgen)} {machine!r} {op!r}".encode())[:32]
