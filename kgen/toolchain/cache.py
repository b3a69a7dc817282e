"""The folder in which compiled kernels and tuning records outlive a process.

An entry is built aside and published by one rename, with a checksum for each file. So a reader needs no lock, and
whatever a killed process or a failing disk leaves behind is a miss.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import ModuleType

import platformdirs

from kgen.errors import TargetError
from kgen.toolchain import upkeep
from kgen.toolchain.upkeep import CHECKSUMS

VERSION = 1
_LEAST_FREE_BYTES = 1 << 20


class CacheError(TargetError):
    """The cache is full or read-only."""


def cache_folder() -> Path:
    """It may not exist yet."""
    root = os.environ.get("KGEN_CACHE") or platformdirs.user_cache_dir("kgen")
    return Path(os.path.abspath(os.path.expanduser(root)), f"v{VERSION}")


@lru_cache
def code_checksum(package: ModuleType) -> str:
    """Changes with any file in the package, wherever that is installed."""
    folder = Path(str(package.__file__)).parent
    paths = sorted(path for path in folder.rglob("*.*") if path.is_file() and "__pycache__" not in path.parts)
    return checksum(b"\0".join(path.read_bytes() for path in paths))[:32]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_intact(folder: Path, checksums: Mapping[str, str]) -> bool:
    try:
        return all(checksum((folder / name).read_bytes()) == expected for name, expected in checksums.items())
    except (OSError, ValueError):
        return False


def write_whole(path: Path, content: bytes) -> None:
    """Replaces a file at once. A process that has the old one open or mapped keeps it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        aside.write_bytes(content)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_if_possible(path: Path, content: bytes) -> None:
    """For what only saves time: with a full or read-only cache, it is worked out again in each process."""
    with suppress(OSError):
        write_whole(path, content)


@contextmanager
def writing() -> Iterator[None]:
    """Turns a full or read-only cache into an error that says so."""
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"cannot write to the cache in {cache_folder()}: {error.strerror or error}. "
            "Free some space, or name another folder in KGEN_CACHE"
        ) from error


def entry_files(folder: Path) -> dict[str, str] | None:
    """The checksums of an entry's files, by name; None if the entry is missing or damaged."""
    try:
        checksums = json.loads((folder / CHECKSUMS).read_bytes())
    except (OSError, ValueError):
        return None
    return checksums if isinstance(checksums, dict) and checksums and is_intact(folder, checksums) else None


def entry_folder(key: str) -> Path:
    return cache_folder() / "kernels" / key


def entry(key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`. If it is missing or damaged, `fill` writes its files into an empty one."""
    folder = entry_folder(key)
    if entry_files(folder):
        with suppress(OSError):
            os.utime(folder)  # what has gone unused for longest is removed first
        return folder
    import filelock  # slow to import, and of no use on a hit

    aside, limit = cache_folder() / "work" / key, upkeep.size_limit()
    with writing():
        aside.parent.mkdir(parents=True, exist_ok=True)
        folder.parent.mkdir(exist_ok=True)
        # The kernel drops this lock when its process dies.
        with filelock.FileLock(aside.with_name(f"{key}.lock")):
            if not entry_files(folder):
                _publish(folder, aside, fill)
                upkeep.note_growth(cache_folder(), folder, limit)
    return folder


def _publish(folder: Path, aside: Path, fill: Callable[[Path], None]) -> None:
    shutil.rmtree(aside, ignore_errors=True)
    # A compiler can outlive a build that was killed, so no two attempts share a folder.
    attempt = aside / uuid.uuid4().hex[:8]
    attempt.mkdir(parents=True)
    try:
        fill(attempt)
        checksums = {path.name: checksum(path.read_bytes()) for path in sorted(attempt.iterdir())}
        (attempt / CHECKSUMS).write_text(json.dumps(checksums, indent=1))
        if folder.exists():  # it is damaged, and may hold files that are not kgen's
            for name in (*checksums, CHECKSUMS):
                (attempt / name).replace(folder / name)
        else:
            attempt.rename(folder)
    except TargetError as error:
        if shutil.disk_usage(attempt).free < _LEAST_FREE_BYTES:  # which a compiler reports as a failure of its own
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise
    finally:
        shutil.rmtree(aside, ignore_errors=True)
