"""`kgen build`."""

import platform
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.options import named_ops
from kgen.cli.terminal import counted, progress
from kgen.emitters.c.isa import ISAS
from kgen.emitters.cuda.schedule.machine import capability, usual_machine
from kgen.errors import TargetError
from kgen.ops.library import load_ops
from kgen.spec.search import is_path
from kgen.toolchain import build as builder
from kgen.toolchain import cc, nvrtc
from kgen.toolchain.build import BuildMachine, Report

DEFAULT_FOLDER = Path("generated")
DEFAULT_ARCH = "sm_80"


def build(
    specs: Annotated[list[str], typer.Argument(help="Spec files, folders of them, or names of ops.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder of the build.")] = DEFAULT_FOLDER,
    target: Annotated[str, typer.Option(help="Any of c, cuda, tpc, or instruction sets such as c:avx2.")] = "c,cuda",
    arch: Annotated[str | None, typer.Option(help="Such as sm_80,sm_90a. Default: this GPU's, else sm_80.")] = None,
    complete: Annotated[bool, typer.Option("--complete", help="All C kernels, to run with no compiler.")] = False,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", min=1, help="Default: one for each core.")] = None,
) -> None:
    """Checks specs, emits C, CUDA or TPC-C, compiles them, and writes manifest.json."""
    from kgen.runtime.c.processor import thread_count

    start = time.perf_counter()
    machines = [machine._replace(is_complete=complete and machine.target == "c") for machine in _machines(target, arch)]
    paths = [spec for spec in specs if is_path(spec) or Path(spec).is_dir()]
    named = named_ops([spec for spec in specs if spec not in paths])
    ops = list({op.name: op for op in (*named, *load_ops(*paths))}.values())
    with progress() as show:
        report = builder.build(ops, output, machines, jobs or thread_count(), show)
    for path in report.set_aside:
        print(f"A binary of the last build had been changed. It is kept as {path}")
    _print_skipped(report)
    if report.failures:
        raise TargetError(f"{counted(len(report.failures), 'kernel')} did not compile. The first: {report.failures[0]}")
    if not all(kernel.compiler for kernel in report.manifest.kernels.values()):
        print(f"There is no tpc-clang here, so {output / 'tpc'} has sources only. With Intel's SDK, run make in it")
    kernels = len(report.manifest.kernels)
    removed = f", {counted(report.removed, 'stale file')} removed" if report.removed else ""
    print(
        f"Built {counted(len(ops), 'op')} for {', '.join(map(str, machines))} in {output}: "
        f"{counted(kernels, 'source')}, {report.compiled} compiled{removed}, {time.perf_counter() - start:.1f} s"
    )


def _items(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text.lower()) or [text]


def _machines(targets: str, archs: str | None) -> list[BuildMachine]:
    machines = []
    for item in _items(targets):
        target, _, isa = item.partition(":")
        if target == "c":
            machines.append(BuildMachine("c", _checked_isa(isa) if isa else cc.host_isa()))
        elif item == "cuda":
            machines += [BuildMachine("cuda", arch) for arch in _archs(archs)]
        elif item == "tpc":
            machines.append(BuildMachine("tpc", "gaudi2"))
        else:
            raise TargetError(f"there is no target {item!r}. The targets are c, cuda and tpc")
    if archs and not any(machine.target == "cuda" for machine in machines):
        raise TargetError("--arch is for CUDA. Add cuda to --target, or name an instruction set as in --target c:avx2")
    if any(machine.target == "cuda" for machine in machines):
        try:
            nvrtc.compiler_version()
        except TargetError as reason:
            if not (machines := [machine for machine in machines if machine.target != "cuda"]):
                raise
            print(f"Skipped CUDA: {reason}")
    return list(dict.fromkeys(machines))


def _checked_isa(isa: str) -> str:
    """A build may be for a processor other than this one, but not for another architecture."""
    if cc.missing_features(isa) and ISAS[isa].architecture != platform.machine().replace("arm64", "aarch64"):
        raise TargetError(f"c:{isa} is not for {platform.machine()}. Build it on a machine of its own architecture")
    return isa


def _archs(text: str | None) -> list[str]:
    if text is None:
        from kgen.runtime.cuda import local_arch

        return [local_arch() or DEFAULT_ARCH]
    for arch in (archs := _items(text)):
        if not re.fullmatch(r"sm_[0-9]{2,3}a?", arch):
            raise TargetError(f"{arch!r} is not a CUDA architecture. Write one as sm_80 or sm_90a")
        usual_machine(arch)  # refuses one that is too old
    return [nvrtc.arch_for(*divmod(capability(arch), 10)) for arch in archs]  # what such a GPU will ask for


def _print_skipped(report: Report) -> None:
    skipped = defaultdict(list)
    for name, variants in report.manifest.ops.items():
        for machine, variant in variants.items():
            if variant.skipped:
                skipped[machine, re.sub(f"^{name} ", "it ", variant.skipped)].append(name)
    for (machine, reason), names in skipped.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        print(f"Skipped {', '.join(names[:3])}{more} for {machine}: {reason}")
    if not report.manifest.kernels and not report.failures:
        raise TargetError("nothing was built: no target can run these ops")
