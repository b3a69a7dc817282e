"""`manifest.json`: what a finished build holds. Paths in it start from the build's folder, so a build can be moved."""

from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import pydantic

from kgen.spec.search import RESOLVED, Stamp, stamp

NAME = "manifest.json"
SUBFOLDERS = ("c", "cuda", "tpc", RESOLVED)


def inside_the_build(path: str) -> str:
    parts = PurePosixPath(path).parts
    if len(parts) < 2 or parts[0] not in SUBFOLDERS or ".." in parts:
        raise ValueError("not a file of the build")
    return path


BuildPath = Annotated[str, pydantic.AfterValidator(inside_the_build)]


class BuiltKernel(pydantic.BaseModel, defer_build=True):
    """One translation unit, compiled."""

    name: str
    target: str
    machine: str
    compiler: str  # empty if it was not compiled, and `files` has the source alone
    binary: BuildPath
    files: dict[BuildPath, str]  # the source, the binary and what lies beside it, with their SHA-256


class Variant(pydantic.BaseModel, defer_build=True):
    """An op on one machine."""

    inputs: str  # a digest of the spec and of the generator
    kernels: list[str] = []  # keys of Manifest.kernels
    skipped: str | None = None  # why the machine cannot run the op
    records: str = ""  # its part of the C library's source


class Manifest(pydantic.BaseModel, defer_build=True):
    version: Literal[1]
    kgen: str
    host: str = ""  # the system and architecture that its C kernels are for
    ops: dict[str, dict[str, Variant]]  # by name, then by machine, as in "c:avx2" or "cuda:sm_80"
    kernels: dict[str, BuiltKernel]  # by the digest of their source
    models: dict[str, dict[str, Variant]] = {}  # as `ops`, by the name of the model's file
    specs: dict[BuildPath, str] = {}  # the specs of ops that are not built in, with their SHA-256
    libraries: dict[BuildPath, str] = {}  # the C library and its header, and the sources of Gaudi's, likewise
    library_inputs: str = ""  # a digest of what the C library was made from

    @property
    def variants(self) -> list[dict[str, Variant]]:
        """Of each op and each model, by machine."""
        return [*self.ops.values(), *self.models.values()]

    @property
    def files(self) -> dict[str, str]:
        of_kernels = {path: sha for kernel in self.kernels.values() for path, sha in kernel.files.items()}
        return of_kernels | self.specs | self.libraries


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder has no manifest, or one that is damaged or of a later version."""
    seen = stamp(folder / NAME)
    return _read(folder / NAME, seen) if seen else None


@lru_cache(maxsize=32)
def _read(path: Path, _: Stamp) -> Manifest | None:
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except (OSError, pydantic.ValidationError):
        return None
