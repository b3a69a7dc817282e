"""Writes a model as one header, for C or for CUDA."""

import importlib
import os
from collections.abc import Mapping
from pathlib import Path

from kgen.emitters.target import target_named
from kgen.errors import KgenError, ModelError, TargetError, TensorError
from kgen.graph.execution import execution_plan
from kgen.graph.headers.interface import HeaderInterface, check_name
from kgen.graph.ports import ModelSource
from kgen.graph.program import lower
from kgen.ir.shapes import ShapePattern
from kgen.toolchain.cache import write_whole

__all__ = ["write_header"]

_TARGETS = ("c", "cuda")  # each has a module here


def write_header(
    source: ModelSource,
    shapes: Mapping[str, tuple[int, ...]],
    folder: str | os.PathLike[str],
    name: str,
    *,
    target: str = "c",
    arch: str | None = None,
    weights_apart: bool = False,
) -> list[Path]:
    """The files that it wrote, the header first. Nothing is written unless all of them could be made."""
    check_name(name)
    if target not in (targets := [known for each in _TARGETS for known in target_named(each).runs]):
        raise TargetError(f"there is no header for the target {target!r}. The targets are {', '.join(targets)}")
    kind, _, machine = target.partition(":")
    writer = importlib.import_module(f"{__name__}.{kind}")
    if arch and writer.ON_HOST:
        raise TargetError("an architecture is for the target cuda. An instruction set is a target, such as c:avx2")
    if (graph := source.graph(shapes)).counts:
        raise ModelError(f"a header's sizes are fixed, but only a run decides the {graph.counts[0]}")
    program = lower(graph, writer.ON_HOST, target_named(kind).fuses)
    if (plan := execution_plan(program, ShapePattern(shapes)).at(())) is None:
        raise TensorError("the model's tensors would be too large at these shapes")
    files = writer.header_files(HeaderInterface.of(name, source, program, plan, weights_apart), arch or machine)
    paths = [Path(folder) / f"{name}{suffix}" for suffix in files]
    try:
        for path, content in zip(paths, files.values(), strict=True):
            write_whole(path, content)
    except OSError as error:
        raise KgenError(f"cannot write to {os.fspath(folder)}: {error.strerror}") from error
    return paths
