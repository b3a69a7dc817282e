"""Links a build's C kernels into one shared library, for programs that have no Python.

A kernel is compiled once, to an object file. The library is linked from those, and so is the kernel that Python loads.
"""

import platform
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from kgen.emitters.c import library
from kgen.emitters.c.isa import ISAS
from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.toolchain import binaries, cache, cc, features
from kgen.toolchain.build_rules import BuildMachine, BuildRules, BuildState, Unit, compile_unit
from kgen.toolchain.manifest import Manifest

HEADER, LIBRARY = "c/lib/kgen.h", "c/lib/libkgen.so"
IS_POSSIBLE = sys.platform == "linux"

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


class CBuildRules(BuildRules):
    can_complete = True

    def machines(self, named: Sequence[str]) -> list[str]:
        """A build may be for a processor other than this one, but not for another architecture."""
        for isa in named:
            if cc.missing_features(isa) and ISAS[isa].architecture != features.architecture():
                raise TargetError(
                    f"c:{isa} is not for {platform.machine()}. Build it on a machine of its own architecture"
                )
        return [*named] or [cc.host_isa()]

    def records(self, op: Op, machine: BuildMachine) -> tuple[str, list[Source]]:
        return library.library_records(op, machine.name, machine.is_complete) if IS_POSSIBLE else ("", [])

    def units(self, manifest: Manifest, sources: Sequence[Source]) -> list[Unit]:
        records = "".join(variant.records for variants in manifest.ops.values() for variant in variants.values())
        symbols = library.named_kernels(records)
        return [(source, symbols.get(library.tag(source), "")) for source in sources]

    def compile(self, source: Source, symbol: str) -> None:
        if symbol:
            compile_kernel(source, symbol)
        else:
            binaries.compiled(source)

    def write_libraries(self, build: BuildState, ops: Sequence[Op], machines: Sequence[BuildMachine]) -> None:
        new, old = build.new, build.old
        variants = {op: [new.ops[op.name][str(machine)] for machine in machines] for op in ops}
        records = {op: [v.records for v in own] for op, own in variants.items() if all(v.records for v in own)}
        if not records or build.failures:
            return
        inputs = [cc.compiler_version(), *(v.inputs + v.records for own in variants.values() for v in own)]
        new.library_inputs = cache.checksum(" ".join(inputs).encode())[:32]
        kept = {name: old.libraries.get(name, "") for name in (HEADER, LIBRARY)}
        if new.library_inputs == old.library_inputs and cache.is_intact(build.folder, kept):
            new.libraries |= kept
            return
        kernels = [kernel for kernel in new.kernels.values() if kernel.target == machines[0].target]
        texts = (build.files.read(kernel.binary.rpartition(".")[0] + cc.SOURCE_SUFFIX).decode() for kernel in kernels)
        sources = [Source(k.name, "c", k.machine, text) for k, text in zip(kernels, texts, strict=True)]
        units = [unit for unit in self.units(new, sources) if unit[1]]
        missing = [unit for unit in units if not has_object(unit[0])]  # first compiled outside a build
        for done, _ in enumerate(build.workers.map(compile_unit, missing, fewest=12), 1):
            build.progress("Linking", done, len(missing))
        isas, others = [machine.name for machine in machines], [op for op in ops if op not in records]
        header = library.header_text(list(records), others, isas, machines[0].is_complete)
        linked = link(library.core_source(), [(library.ops_source(records, isas), ""), *units])
        contents = {HEADER: header.encode(), LIBRARY: linked}
        new.libraries |= {name: build.files.add(name, content) for name, content in contents.items()}


BUILD_RULES = CBuildRules()
