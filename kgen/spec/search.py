"""Finds spec files: by path, in the folders of KGEN_PATH, or among the built-in ones."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Literal

from kgen.errors import SpecError
from kgen.spec.document import brief, read_document, suggest

SpecKind = Literal["op", "format", "model"]
Stamp = tuple[int, int, int] | None
SUFFIXES = (".yaml", ".yml")
RESOLVED = "resolved"  # where a finished build keeps the specs that it was made from

_LONGEST_PATH = 4096
_PACKAGE = Path(__file__).resolve().parent.parent
BUILT_IN = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


def kgen_path() -> list[Path]:
    """The folders that KGEN_PATH names. An empty entry does not stand for the current folder."""
    entries = os.environ.get("KGEN_PATH", "").split(os.pathsep)
    return [Path(os.path.abspath(os.path.expanduser(entry))) for entry in entries if entry]


def spec_folders(kind: SpecKind) -> list[Path]:
    """Where specs are looked up by name, first match first."""
    roots, subfolder = kgen_path(), f"{kind}s"
    written = [folder for root in roots for folder in (root, root / subfolder)]
    return [*written, *(root / RESOLVED / subfolder for root in roots), BUILT_IN / subfolder]


def stamp(path: str | Path) -> Stamp:
    """What changes when a file is edited or a folder gains a file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def is_path(name_or_path: str | os.PathLike[str]) -> bool:
    return not isinstance(name_or_path, str) or os.sep in name_or_path or name_or_path.lower().endswith(SUFFIXES)


def given_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded."""
    if "\0" in (text := os.fspath(path)) or len(text) > _LONGEST_PATH:
        raise SpecError(f"{brief(text)} cannot be the path of a file")
    return Path(os.path.expanduser(text))


def is_spec_file(path: Path) -> bool:
    """Hidden files are left out: editors and archivers keep their own data in them."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and os.path.isfile(path)


def list_specs(kind: SpecKind) -> dict[str, Path]:
    """Every spec of a kind, by the name that it declares. A built-in format is named as its file, and is not read."""
    found: dict[str, Path] = {}
    for folder in spec_folders(kind):
        for path in filter(is_spec_file, sorted(folder.glob("*"))):
            name = path.stem if folder == BUILT_IN / "formats" else _declared_name(path, kind, stamp(path))
            if name:
                found.setdefault(name, path)
    return found


@lru_cache(maxsize=4096)
def _declared_name(path: Path, kind: SpecKind, _: Stamp) -> str | None:
    """An unreadable file goes by its stem, so that its error reaches whoever asks for it, and nobody else."""
    try:
        name = read_document(path).data.get(kind)
    except SpecError:
        return path.stem
    return name if isinstance(name, str) else None


def find_spec(kind: SpecKind, name_or_path: str | os.PathLike[str], relative_to: Path | None = None) -> Path:
    """The file of a spec. A relative path starts from `relative_to`, a folder or a file in it, or else from here."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise SpecError(f"expected the name or path of the {kind}, not {brief(name_or_path)}")
    if is_path(name_or_path):
        path = given_path(name_or_path)
        if relative_to is not None:
            path = (relative_to if relative_to.is_dir() else relative_to.parent) / path
        if not os.path.isfile(path):
            raise SpecError(f"{path}: no such {kind} file")
        return path
    name, known = str(name_or_path), list_specs(kind)
    if found := known.get(name) or known.get(name.lower()):
        return found
    raise SpecError(f"unknown {kind} {brief(name)}. {suggest(name, known)}")
