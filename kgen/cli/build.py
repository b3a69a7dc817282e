"""`kgen build`."""

import re
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.options import A8, KvCache, ModelShapes, are_models, is_checkpoint, named_ops
from kgen.cli.terminal import counted, progress
from kgen.emitters.target import BuiltLayer, target_named, targets
from kgen.errors import KgenError, TargetError
from kgen.ops.library import load_ops
from kgen.spec.search import is_path
from kgen.toolchain import binaries
from kgen.toolchain import build as builder
from kgen.toolchain.build import ModelLayers, Report
from kgen.toolchain.build_rules import BuildMachine, rules_of

DEFAULT_FOLDER = Path("generated")


def build(
    specs: Annotated[list[str], typer.Argument(help="Spec files, folders of them, names of ops, or models.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder of the build.")] = DEFAULT_FOLDER,
    target: Annotated[str, typer.Option(help="Any of c, cuda, tpc, or instruction sets such as c:avx2.")] = "c,cuda",
    arch: Annotated[str | None, typer.Option(help="Such as sm_80,sm_90a. Default: this GPU's, else sm_80.")] = None,
    complete: Annotated[bool, typer.Option("--complete", help="All kernels, to run with no compiler.")] = False,
    shape: ModelShapes = None,
    in_place: Annotated[list[str] | None, typer.Option(help="INPUT=OUTPUT, as kgen.compile will be given.")] = None,
    kv_cache: KvCache = "f16",
    a8: A8 = True,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", min=1, help="Default: one for each core.")] = None,
) -> None:
    """Checks specs, emits C, CUDA or TPC-C, compiles them, and writes manifest.json."""
    from kgen.runtime.c.processor import thread_count

    start = time.perf_counter()
    machines = _machines(target, arch, complete)
    graphs = {path: _layers_of(path, shape or [], in_place or []) for path in specs if are_models([path])}
    if shape and not graphs:
        raise KgenError("--shape is for an ONNX or StableHLO model. Other kernels serve every shape")
    if in_place and not graphs:
        raise KgenError("--in-place is for an ONNX or StableHLO model")
    language = (path for path in specs if path.lower().endswith(".gguf") or is_checkpoint(path))
    graphs |= {path: partial(_language_layers, path, a8, kv_cache) for path in language}
    models, specs = {Path(path).name: graphs[path] for path in graphs}, [spec for spec in specs if spec not in graphs]
    if len(models) < len(graphs):
        raise KgenError("two of the models have the same file name. Give each a folder of its own with -o")
    paths = [spec for spec in specs if is_path(spec) or Path(spec).is_dir()]
    named = named_ops([spec for spec in specs if spec not in paths])
    ops = list({op.name: op for op in (*named, *load_ops(*paths))}.values())
    with progress() as show:
        report = builder.build(ops, output, machines, jobs or thread_count(), show, models)
    for path in report.set_aside:
        print(f"A binary of the last build had been changed. It is kept as {path}")
    _print_skipped(report)
    if report.failures:
        raise TargetError(f"{counted(len(report.failures), 'kernel')} did not compile. The first: {report.failures[0]}")
    if not all(kernel.compiler for kernel in report.manifest.kernels.values()):
        print(f"There is no tpc-clang here, so {output / 'tpc'} has sources only. With Intel's SDK, run make in it")
    kernels = len(report.manifest.kernels)
    removed = f", {counted(report.removed, 'stale file')} removed" if report.removed else ""
    built = " and ".join(counted(len(found), kind) for found, kind in ((ops, "op"), (models, "model")) if found)
    print(
        f"Built {built} for {', '.join(map(str, machines))} in {output}: "
        f"{counted(kernels, 'source')}, {report.compiled} compiled{removed}, {time.perf_counter() - start:.1f} s"
    )


def _layers_of(path: str, shapes: list[str], in_place: list[str]) -> ModelLayers:
    from kgen.graph.building import model_layers
    from kgen.graph.caches import InPlace
    from kgen.graph.model import _about, open_source
    from kgen.graph.shapes import input_shapes

    @cache
    def layers(target: str) -> list[BuiltLayer]:
        with _about(path):
            source = open_source(path)
            found = model_layers(source, [input_shapes(source.inputs, shapes)] if shapes else [], target_named(target))
            if pairs := dict(pair.partition("=")[::2] for pair in in_place):
                found += model_layers(InPlace(source, pairs), [], target_named(target))
            return list(dict.fromkeys(found))

    return layers


def _language_layers(path: str, a8: bool, kv_cache: str, target: str) -> list[BuiltLayer]:
    from kgen.graph.building import graph_layers
    from kgen.llm.builder import PassOptions, build_pass
    from kgen.llm.options import cache_encodings
    from kgen.llm.stored_model import about, open_stored

    model = open_stored(path)
    options = PassOptions(a8, cache_encodings(kv_cache), model.trained_context, range(len(model.layers)))
    with about(model.files):
        graph = build_pass(model, options, lambda tensor: tensor.read()).graph
        return list(dict.fromkeys(graph_layers(graph, target_named(target))))


def _items(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text.lower()) or [text]


def _machines(wanted: str, archs: str | None, complete: bool) -> list[BuildMachine]:
    known = {target.name: target for target in targets() if target.compiler}
    machines: list[BuildMachine] = []
    for item in _items(wanted):
        name, _, machine = item.partition(":")
        if name not in known or (machine and known[name].on_gpu):
            *others, last = known
            raise TargetError(f"there is no target {item!r}. The targets are {', '.join(others)} and {last}")
        named = _archs(name, archs) if known[name].on_gpu else [machine] if machine else []
        rules = rules_of(name)
        machines += (BuildMachine(name, each, complete and rules.can_complete) for each in rules.machines(named))
    on_gpus = {machine.target for machine in machines if known[machine.target].on_gpu}
    if archs and not on_gpus:
        raise TargetError("--arch is for CUDA. Add cuda to --target, or name an instruction set as in --target c:avx2")
    for name in on_gpus:  # the default targets include one, whose compiler need not be installed
        try:
            binaries.compiler(name).compiler_version()
        except TargetError as reason:
            if not (machines := [machine for machine in machines if machine.target != name]):
                raise
            print(f"Skipped {name.upper()}: {reason}")
    return list(dict.fromkeys(machines))


def _archs(target: str, text: str | None) -> list[str]:
    """By default that of this machine's GPU, if it has one."""
    from kgen.runtime.backend import open_backend

    if text is not None:
        return _items(text)
    with suppress(TargetError):
        return [open_backend(target).target.partition(":")[2]]
    return []


def _print_skipped(report: Report) -> None:
    skipped = defaultdict(list)
    for name, variants in (report.manifest.ops | report.manifest.models).items():
        for machine, variant in variants.items():
            if variant.skipped:
                skipped[machine, re.sub(f"^{name} ", "it ", variant.skipped)].append(name)
    for (machine, reason), names in skipped.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        print(f"Skipped {', '.join(names[:3])}{more} for {machine}: {reason}")
    if not report.manifest.kernels and not report.failures:
        raise TargetError("nothing was built: no target can run these ops")
