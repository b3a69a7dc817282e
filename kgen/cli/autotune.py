"""`kgen autotune`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.build import DEFAULT_FOLDER
from kgen.cli.options import Shapes, Target, XType, named_cases, op_cases
from kgen.cli.terminal import counted, duration, progress
from kgen.errors import KgenError, TargetError
from kgen.spec.library import load_op
from kgen.spec.op import Op
from kgen.spec.search import RESOLVED, kgen_path
from kgen.toolchain.manifest import read_manifest
from kgen.tuning.search import search
from kgen.tuning.shapes import shown


def autotune(
    names: Annotated[
        list[str] | None, typer.Argument(help="Names of ops, paths of specs, or .gguf files. Default: a build's ops.")
    ] = None,
    shape: Shapes = None,
    target: Target = "c",
    dtype: XType = None,
    build: Annotated[Path | None, typer.Option(help="Default: the builds in KGEN_PATH, else generated.")] = None,
) -> None:
    """Checks each way to run an op against the reference, times it, and stores the fastest for the dispatcher."""
    cases = named_cases(names, shape) if names else op_cases(_built_ops(build, target.partition(":")[0]), shape)
    total = sum(len(case.shapes) for case in cases)
    benches = (bench for case in cases for bench in case.workbenches(target, dtype))
    for number, bench in enumerate(benches, 1):
        label = f"{bench.op.name} {shown(bench.op, bench.shape)}"
        with progress(logged=False) as show:
            tuned = search(bench, partial(show, f"Tuning {label} ({number} of {total})"))
        gain = f"{tuned.gain:.2f}x the default, {tuned.default}" if tuned.best != tuned.default else "the default"
        print(
            f"{label} on {tuned.target}: {tuned.best}, {duration(tuned.seconds[tuned.best])} "
            f"({gain}; {counted(len(tuned.seconds), 'candidate')})",
            flush=True,
        )
        for choice, reason in tuned.rejected.items():
            print(f"  rejected {choice}: {reason}")
    print(f"Stored {counted(total, 'record')}")


def _built_ops(folder: Path | None, target: str) -> list[Op]:
    folders = [folder] if folder else [path for path in kgen_path() if read_manifest(path)] or [DEFAULT_FOLDER]
    ops = []
    for path in folders:
        if (manifest := read_manifest(path)) is None:
            raise KgenError(f"there is no build in {path}. Name the ops to tune, or run `kgen build specs/` first")
        for name, variants in manifest.ops.items():
            if any(machine.startswith(f"{target}:") and variant.kernels for machine, variant in variants.items()):
                spec = f"{RESOLVED}/ops/{name}.yaml"
                ops.append(load_op(path / spec if spec in manifest.specs else name))
    if not ops:
        raise TargetError(f"the build in {folders[0]} has no op for {target}")
    return list(dict.fromkeys(ops))
