"""Measures the cache, and keeps it within its limit by removing what has gone unused for longest.

KGEN_CACHE may name a folder that holds other things too, so only what has the form of kgen's own files counts.
"""

import json
import os
import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kgen.errors import TargetError

DEFAULT_LIMIT = 2 << 30
# The folders whose content can be made again at will. Tuning records cannot, so they are in no danger here.
REMAKEABLE = ("kernels", "probes", "cublaslt", "work")
RECORDS = "records"
CHECKSUMS = "checksums.json"  # in each entry of "kernels"

_KEY = "[0-9a-f]{32}"
_UNFINISHED = rf"\.{_KEY}\.tmp"  # what `write_whole` leaves if it is killed
_FILES = {
    "kernels": "",
    "probes": rf"{_KEY}|{_UNFINISHED}",
    "cublaslt": rf"{_KEY}\.json|{_UNFINISHED}",
    "work": rf"{_KEY}\.lock",
    RECORDS: rf"{_KEY}/([0-9]+x[0-9]+x[0-9]+(-[0-9a-f]+)?\.json|{_UNFINISHED})",
}
_FOLDERS = {"kernels": _KEY, "work": rf"{_KEY}(\.old)?"}

_IN_USE_SECONDS = 60  # an entry may be between being found and being loaded
_ABANDONED_SECONDS = 3600  # no compile takes this long
_LEDGER = "grown"  # one byte for each page that has been added since the last count
_PAGE = 4096
_RECOUNT_FRACTION = 16  # the cache is counted each time that it has grown by this fraction of its limit
_SIZE = re.compile(r"([0-9]{0,15}\.?[0-9]{1,15}) *(?:([kmgt])i?)?b?")


class Item(NamedTuple):
    used: float
    size: int
    path: Path


def size_limit() -> int:
    text = os.environ.get("KGEN_CACHE_LIMIT", "").strip()
    if not text:
        return DEFAULT_LIMIT
    if not (found := _SIZE.fullmatch(text.lower())):
        raise TargetError(f"KGEN_CACHE_LIMIT is {text[:40]!r}; expected a size such as 500M or 4G")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def items(root: Path, part: str) -> list[Item]:
    """kgen's files and folders in one part of the cache. Others may be adding and removing them meanwhile."""
    found = []
    for path in (root / part).glob("*/*" if part == RECORDS else "*"):
        with suppress(OSError):
            if own := _own_files(path, part, path.relative_to(root / part).as_posix()):
                found.append(Item(path.lstat().st_mtime, sum(map(_size, own)), path))
    return found


def _own_files(path: Path, part: str, name: str) -> list[Path]:
    """All of it, none, or from a kernel's entry that has gained other files, those that kgen put there."""
    is_folder = path.is_dir()
    if path.is_symlink() or not re.fullmatch((_FOLDERS if is_folder else _FILES).get(part, ""), name):
        return []
    if not is_folder:
        is_a_mark = (part, path.suffix) in (("probes", ""), ("work", ".lock"))
        return [] if is_a_mark and path.stat().st_size else [path]
    if part != "kernels":
        return [path]
    held = list(path.iterdir())
    try:
        listed = json.loads((path / CHECKSUMS).read_bytes())
    except ValueError:
        listed = None
    if not (listed and isinstance(listed, dict)):  # the entry is damaged
        return [path]
    own = [file for file in held if file.name in (CHECKSUMS, *listed)]
    return [path] if own == held else own


def _size(path: Path) -> int:
    if path.is_symlink() or not path.is_dir():
        return max(path.lstat().st_size, 1)
    return sum(map(_size, path.iterdir()))


def note_growth(root: Path, added: Path, limit: int) -> None:
    """Counting a large cache takes a second, so it is not done for every entry."""
    with suppress(OSError):
        with (root / _LEDGER).open("ab") as ledger:
            ledger.write(bytes(_size(added) // _PAGE + 1))
            is_due = ledger.tell() * _PAGE * _RECOUNT_FRACTION >= limit
        if is_due:
            (root / _LEDGER).unlink(missing_ok=True)
            trim(root, limit - limit // _RECOUNT_FRACTION, _IN_USE_SECONDS)


def trim(root: Path, limit: int, spared_seconds: float) -> int:
    """Returns the bytes that it freed."""
    now, found = time.time(), sorted(item for name in REMAKEABLE for item in items(root, name))
    total = left = sum(item.size for item in found)
    for used, size, path in found:
        if path.parent.name == "work":  # compiles that are under way, or were killed
            is_removed = now - used > _ABANDONED_SECONDS
        else:
            is_removed = left > limit and now - used >= spared_seconds
        if is_removed and remove(root, path):
            left -= size
    return total - left


def remove(root: Path, path: Path) -> bool:
    """A folder goes by one rename, so that a process which is filling its place never has that emptied."""
    try:
        own = _own_files(path, "kernels", path.name) if path.parent.name == "kernels" else [path]
        if own != [path] or not path.is_dir():
            for file in own:
                file.unlink()
        else:
            (root / "work").mkdir(exist_ok=True)
            shutil.rmtree(path.rename(root / "work" / f"{uuid.uuid4().hex}.old"))
    except OSError:
        return False
    return True
