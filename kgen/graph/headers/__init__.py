"""Writes a model as one header, for C or for CUDA."""

import os
from collections.abc import Mapping
from pathlib import Path

from kgen.emitters.target import target_named
from kgen.errors import KgenError, TargetError
from kgen.graph.execution import make_table
from kgen.graph.headers.interface import HeaderInterface, check_name
from kgen.graph.ports import ModelSource
from kgen.graph.program import lower
from kgen.toolchain.cache import write_whole

__all__ = ["write_header"]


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
    if target not in (targets := [known for each in ("c", "cuda") for known in target_named(each).runs]):
        raise TargetError(f"there is no header for the target {target!r}. The targets are {', '.join(targets)}")
    if arch and target != "cuda":
        raise TargetError("an architecture is for the target cuda. An instruction set is a target, such as c:avx2")
    program = lower(source.graph(shapes), target)
    table = make_table(program, {})
    interface = HeaderInterface.of(name, source, program, table, weights_apart)
    if target == "cuda":
        from kgen.graph.headers.cuda import cuda_files

        files = cuda_files(interface, table, arch or "sm_80")
    else:
        from kgen.graph.headers.c import c_files

        files = c_files(interface, table, target.partition(":")[2])
    paths = [Path(folder) / f"{name}{suffix}" for suffix in files]
    try:
        for path, content in zip(paths, files.values(), strict=True):
            write_whole(path, content)
    except OSError as error:
        raise KgenError(f"cannot write to {os.fspath(folder)}: {error.strerror}") from error
    return paths
