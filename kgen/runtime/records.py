"""Tuning records: the fastest choice that was measured, by backend key, bucket of M, N and K.

Each record is a file of its own, replaced whole. So processes need no lock, and damage to one loses no other.
"""

import itertools
import json
from pathlib import Path

from kgen.schedule.choice import Choice, Shape
from kgen.spec.geometry import Geometry
from kgen.toolchain import cache

VERSION = 1
LAST_BUCKET = 8192  # by this many rows every tile is full, and more change nothing

_stores = itertools.count(1)
_generation = 0


def bucket(m: int) -> int:
    """The least power of two that is not under `m`."""
    return min(1 << max(m - 1, 0).bit_length(), LAST_BUCKET)


def generation() -> int:
    """Changes when this process stores a record."""
    return _generation


def record_path(key: str, shape: Shape | Geometry) -> Path:
    pattern = f"-{cache.checksum(shape.pattern.encode())[:16]}" if isinstance(shape, Geometry) else ""
    name = f"{bucket(shape.m)}x{shape.n}x{shape.k}{pattern}.json"
    return cache.cache_folder() / "records" / cache.checksum(key.encode())[:32] / name


def lookup(key: str, shape: Shape | Geometry) -> str | None:
    """The `str` of the stored choice. The caller checks that it is still a candidate."""
    try:
        record = json.loads(record_path(key, shape).read_bytes())
    except (OSError, ValueError):
        return None
    match record:
        case {"version": 1, "key": stored_key, "choice": str(choice)} if stored_key == key:
            return choice
    return None


def store(key: str, shape: Shape | Geometry, choice: Choice | str, seconds: float) -> None:
    global _generation
    sizes = {"m": shape.m, "n": shape.n, "k": shape.k}
    record = {"version": VERSION, "key": key, "shape": sizes, "choice": str(choice), "seconds": seconds}
    with cache.writing():
        cache.write_whole(record_path(key, shape), json.dumps(record, indent=1).encode())
    _generation = next(_stores)
