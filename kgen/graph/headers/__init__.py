"""Writes a model as one header, for C or for CUDA."""

import importlib
import math
import os
from collections.abc import Mapping
from pathlib import Path

from kgen.emitters.target import Target, target_named
from kgen.errors import KgenError, ModelError, TargetError, TensorError
from kgen.graph.execution import execution_plan
from kgen.graph.headers.interface import HeaderInterface, OpenSizes, check_name
from kgen.graph.lowering.statics import Statics
from kgen.graph.pipeline import optimize
from kgen.graph.ports import ModelSource
from kgen.graph.program import lower
from kgen.graph.size_graph import with_sizes_fed
from kgen.ir.dims import NeedsSizes, Shape
from kgen.ir.shapes import ShapePattern
from kgen.toolchain.cache import write_whole

__all__ = ["write_header"]

MAX_COMBINATIONS = 2**16  # of open sizes, each of which is planned to find the largest workspace
_TARGETS = ("c", "cuda")  # each has a module here


def write_header(
    source: ModelSource,
    shapes: Mapping[str, Shape],
    folder: str | os.PathLike[str],
    name: str,
    *,
    target: str = "c",
    arch: str | None = None,
    weights_apart: bool = False,
    ranges: Mapping[str, range] | None = None,
) -> list[Path]:
    """The files that it wrote, the header first. Nothing is written unless all of them could be made.

    `ranges` has the values of each symbol that is left in `shapes`.
    """
    check_name(name)
    if target not in (targets := [known for each in _TARGETS for known in target_named(each).runs]):
        raise TargetError(f"there is no header for the target {target!r}. The targets are {', '.join(targets)}")
    kind, _, machine = target.partition(":")
    writer = importlib.import_module(f"{__name__}.{kind}")
    if arch and writer.ON_HOST:
        raise TargetError("an architecture is for the target cuda. An instruction set is a target, such as c:avx2")
    if ranges and not writer.ON_HOST:
        raise TargetError("a CUDA header's sizes are fixed, since its launches are planned when it is written")
    interface = _interface(name, source, shapes, ranges or {}, target_named(kind), weights_apart)
    files = writer.header_files(interface, arch or machine)
    paths = [Path(folder) / f"{name}{suffix}" for suffix in files]
    try:
        for path, content in zip(paths, files.values(), strict=True):
            write_whole(path, content)
    except OSError as error:
        raise KgenError(f"cannot write to {os.fspath(folder)}: {error.strerror}") from error
    return paths


def _interface(
    name: str,
    source: ModelSource,
    shapes: Mapping[str, Shape],
    ranges: Mapping[str, range],
    target: Target,
    apart: bool,
) -> HeaderInterface:
    if (count := math.prod(map(len, ranges.values()))) > MAX_COMBINATIONS:
        raise TensorError(f"the ranges have {count} combinations of sizes; a header takes up to {MAX_COMBINATIONS}")
    try:
        graph = source.graph(shapes)
    except NeedsSizes as reason:
        raise ModelError(f"its layers depend on its sizes, so none can be left open: {reason}") from None
    if graph.counts:
        raise ModelError(f"a header's caller gives all sizes, but only a run decides the {graph.counts[0]}")
    graph, fed = with_sizes_fed(optimize(graph), Statics()) if ranges else (graph, {})
    program, pattern = lower(graph, not target.on_gpu, target.fuses), ShapePattern(shapes)
    plan = execution_plan(program, pattern)
    if ranges and getattr(plan.constants, "following", None):
        raise ModelError("a loop's body computes tensors from its sizes, so none can be left open")
    if (largest := plan.at([ranges[symbol][-1] for symbol in pattern.symbols])) is None:
        problem = "it is not valid, or needs other layers," if ranges else "the model's tensors would be too large"
        raise TensorError(f"{problem} at {'the greatest sizes' if ranges else 'these shapes'}")
    return HeaderInterface.of(name, source, program, largest, apart, OpenSizes(ranges, plan, fed) if ranges else None)
