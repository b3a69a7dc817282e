"""Writes a build's files, and touches none that kgen did not write.

The manifest gives the checksum of each file of the last build. Files are written before the manifest is, so a journal
names them meanwhile, and a build that was killed leaves none that looks like the user's.
"""

import itertools
import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from kgen.errors import KgenError
from kgen.toolchain import cache, manifest

_JOURNAL = ".kgen-unfinished"
_LISTED = re.compile(r'("(?:[^"\\]|\\.)*"): "([0-9a-f]{64})"')  # also in a manifest that is cut short
_MANIFEST_OPENING = b'{\n "version": 1,\n "kgen": "'
_MANIFEST_KEYS = {"version", "kgen", "ops", "kernels"}


class BuildFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.set_aside: list[Path] = []  # binaries that had been changed, under their new names
        self._contents: dict[str, bytes] = {}
        self._ours: dict[str, set[str]] = defaultdict(set)  # the checksums of what kgen wrote under each name
        last = _read(path / manifest.NAME)
        if os.path.lexists(path / manifest.NAME) and (last is None or not _is_a_manifest(last)):
            raise KgenError(f"{path / manifest.NAME} was not written by this kgen. Name another folder with -o")
        for listing in (last, _read(path / _JOURNAL)):
            for quoted, checksum in _LISTED.findall((listing or b"").decode(errors="replace")):
                with suppress(ValueError):
                    self._ours[manifest.inside_the_build(json.loads(quoted))].add(checksum)

    def add(self, name: str, content: bytes) -> str:
        """Returns its checksum. Nothing is written before `commit`."""
        self._contents[name] = content
        return cache.checksum(content)

    def read(self, name: str) -> bytes:
        return self._contents[name] if name in self._contents else (self.path / name).read_bytes()

    def commit(self, new: manifest.Manifest) -> int:
        """Returns the number of stale files that it removed. A file that is already right stays, for `make`'s sake."""
        changes = {name: content for name, content in self._contents.items() if not self._holds(name, content)}
        in_the_way = [name for name, content in changes.items() if not self._may_replace(name, content)]
        # Nobody edits a binary, so a change to one of kgen's is most likely damage. It is kept all the same.
        if refused := [name for name in in_the_way if name not in self._ours or b"\0" not in changes[name]]:
            what = "has been edited" if refused[0] in self._ours else "was not written by kgen"
            more = f" (and so would {len(refused) - 1} more)" if len(refused) > 1 else ""
            raise KgenError(
                f"{self.path / refused[0]} {what}, and would be replaced{more}. "
                "Move it away, or name another folder with -o"
            )
        current = new.files
        stale = [name for name in self._ours if name not in current and self._is_ours(name)]
        if changes or stale:
            self._write_journal(changes)
        for name in in_the_way:
            self._set_aside(name)
        for name, content in changes.items():
            cache.write_whole(self.path / name, content)
        if _read(self.path / manifest.NAME) != (listing := new.model_dump_json(indent=1).encode()):
            cache.write_whole(self.path / manifest.NAME, listing)
        for name in (*stale, _JOURNAL):
            if os.path.lexists(self.path / name):
                (self.path / name).unlink()
        return len(stale)

    def _holds(self, name: str, content: bytes) -> bool:
        return (self.path / name).is_file() and cache.is_intact(self.path, {name: cache.checksum(content)})

    def _is_ours(self, name: str) -> bool:
        content = _read(self.path / name)
        return content is not None and cache.checksum(content) in self._ours.get(name, ())

    def _may_replace(self, name: str, content: bytes) -> bool:
        if not os.path.lexists(self.path / name) or self._is_ours(name):
            return True
        found = _read(self.path / name)
        return name in self._ours and found is not None and content.startswith(found)  # it was cut short

    def _write_journal(self, changes: dict[str, bytes]) -> None:
        listed = [(name, checksum) for name, checksums in self._ours.items() for checksum in checksums]
        listed += [(name, cache.checksum(content)) for name, content in changes.items()]
        lines = (f'{json.dumps(name)}: "{checksum}"\n' for name, checksum in listed)
        cache.write_whole(self.path / _JOURNAL, "".join(lines).encode())

    def _set_aside(self, name: str) -> None:
        names = (self.path / f"{name}.changed{number or ''}" for number in itertools.count())
        self.set_aside.append((self.path / name).rename(next(path for path in names if not os.path.lexists(path))))


def _read(path: Path) -> bytes | None:
    """None for anything but a plain file, which is all that kgen writes."""
    with suppress(OSError, ValueError):
        if path.is_file() and not path.is_symlink():
            return path.read_bytes()
    return None


def _is_a_manifest(content: bytes) -> bool:
    """Of this version, though it may be damaged."""
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        return not content or content.startswith(_MANIFEST_OPENING)
    return isinstance(data, dict) and data.keys() >= _MANIFEST_KEYS and data["version"] == 1
