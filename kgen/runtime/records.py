"""Tuning records: the fastest choice that was measured, by backend key, bucket of M, N and K.

Each record is a file of its own, replaced whole. So processes need no lock, and damage to one loses no other.
A folder of KGEN_PATH may bring more, exported into one file.
"""

import itertools
import json
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from kgen.errors import KgenError, KgenWarning
from kgen.ir.problem import MatrixShape, Problem
from kgen.spec.search import Stamp, kgen_path, stamp
from kgen.toolchain import cache, upkeep

VERSION = 1
LAST_BUCKET = 8192  # by this many rows every tile is full, and more change nothing
EXPORTED = "records.json"
MAX_EXPORT_BYTES = 256 << 20

Seconds = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
Size = Annotated[int, pydantic.Field(ge=0, lt=2**63)]

_stores = itertools.count(1)
_generation = 0


class TuningRecord(pydantic.BaseModel, defer_build=True):
    """Choices are given as their `str`."""

    version: Literal[1]
    key: str
    shape: Annotated[dict[Literal["m", "n", "k"], Size], pydantic.Field(min_length=3)]  # as it was measured
    pattern: Annotated[str, pydantic.Field(pattern=r"^[0-9a-f]{0,16}$")] = (
        ""  # a digest of the strides, unless it is of dense matrices
    )
    label: str = ""  # what was asked for, in words
    device: str = ""  # likewise, where it ran
    choice: str
    seconds: Seconds
    timed: dict[str, Seconds] = {}  # every right candidate so far, the cost model's default first
    rejected: dict[str, str] = {}  # with the reason
    finished: bool = True

    @property
    def name(self) -> str:
        return _name(self.key, MatrixShape(*(self.shape[axis] for axis in ("m", "n", "k"))), self.pattern)  # type: ignore[index]


def bucket(m: int) -> int:
    """The least power of two that is not under `m`."""
    return min(1 << max(m - 1, 0).bit_length(), LAST_BUCKET)


def generation() -> int:
    """Changes when this process stores a record."""
    return _generation


def has_any() -> bool:
    """If not, nobody needs a key, which takes the source of every kernel."""
    return any(_shipped_files()) or any(folder().glob("*/*.json"))


def folder() -> Path:
    return cache.cache_folder() / upkeep.RECORDS


def pattern_of(shape: MatrixShape | Problem) -> str:
    return cache.checksum(shape.pattern.encode())[:16] if isinstance(shape, Problem) and shape.pattern else ""


def sizes_of(shape: MatrixShape | Problem) -> MatrixShape:
    """Those that its records are kept by."""
    return shape if isinstance(shape, MatrixShape) else shape.matrix or MatrixShape(shape.m, shape.n, shape.k)


def _name(key: str, shape: MatrixShape | Problem, pattern: str) -> str:
    m, n, k = sizes_of(shape)
    sizes = f"{bucket(m)}x{n}x{k}"
    return f"{cache.checksum(key.encode())[:32]}/{sizes}{pattern and '-'}{pattern}.json"


def record_path(key: str, shape: MatrixShape | Problem) -> Path:
    return folder() / _name(key, shape, pattern_of(shape))


def find(key: str, shape: MatrixShape | Problem) -> TuningRecord | None:
    name = _name(key, shape, pattern_of(shape))
    return _stored(name) or next((shipped[name] for shipped in _shipped_files() if name in shipped), None)


def of_pattern(key: str, shape: MatrixShape | Problem) -> list[TuningRecord]:
    """Each record that `find` would give for this key and pattern, at any sizes."""
    subfolder, pattern = cache.checksum(key.encode())[:32], pattern_of(shape)
    found = [_stored(f"{subfolder}/{path.name}") for path in (folder() / subfolder).glob("*.json")]
    found += (record for shipped in _shipped_files() for record in shipped.values())
    wanted = (record for record in reversed(found) if record and (record.key, record.pattern) == (key, pattern))
    return list({record.name: record for record in wanted}.values())


def lookup(key: str, shape: MatrixShape | Problem) -> str | None:
    """The `str` of the stored choice. The caller checks that it is still a candidate."""
    record = find(key, shape)
    return record.choice if record else None


def store(record: TuningRecord) -> None:
    global _generation
    with cache.writing():
        cache.write_whole(folder() / record.name, record.model_dump_json(indent=1).encode())
    _generation = next(_stores)


def every_record() -> list[TuningRecord]:
    """Those in the cache that are not damaged."""
    return list(
        filter(None, (_stored(f"{path.parent.name}/{path.name}") for path in sorted(folder().glob("*/*.json"))))
    )


def merge(records: Iterable[TuningRecord]) -> int:
    """Stores each that is better than the one in its place, and returns how many were."""
    count = 0
    for record in records:
        if (own := _stored(record.name)) is None or _merit(record, own) > _merit(own, record):
            store(record)
            count += 1
    return count


def _merit(record: TuningRecord, rival: TuningRecord) -> tuple[bool, bool, int, float]:
    """A winner that failed elsewhere loses. Times count by the row, since a bucket has several M."""
    tried = len(record.timed) + len(record.rejected)
    return record.choice not in rival.rejected, record.finished, tried, record.shape["m"] / record.seconds


def export(path: Path) -> int:
    """Writes the cache's records into one file, and returns how many there are."""
    if path.exists():
        read_export(path)  # so that no other kind of file is overwritten
    records = [record.model_dump() for record in every_record()]
    try:
        cache.write_whole(path, json.dumps({"version": VERSION, "records": records}, indent=1).encode())
    except OSError as error:
        raise KgenError(f"cannot write {path}: {error.strerror}") from None
    return len(records)


def read_export(path: Path) -> list[TuningRecord]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_EXPORT_BYTES + 1)
        if len(content) > MAX_EXPORT_BYTES:
            raise KgenError(f"{path}: a file of tuning records may have at most {MAX_EXPORT_BYTES >> 20} MiB")
        match json.loads(content):
            case {"version": 1, "records": list(records)}:
                return [TuningRecord.model_validate(record) for record in records]
            case {"version": int(version), "records": _} if version > VERSION:
                raise KgenError(f"{path}: this kgen reads records of version {VERSION}, not {version}. Upgrade kgen")
    except OSError as error:
        raise KgenError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        pass
    raise KgenError(f"{path} is damaged, or is not a file that `kgen records export` wrote")


def _stored(name: str) -> TuningRecord | None:
    try:
        content = (folder() / name).read_bytes()
        record = TuningRecord.model_validate_json(content)
    except (OSError, ValueError):
        return None
    return record if record.name == name else None


def _shipped_files() -> Iterator[dict[str, TuningRecord]]:
    return (_shipped(path, seen) for root in kgen_path() if (seen := stamp(path := root / EXPORTED)))


@lru_cache(maxsize=32)
def _shipped(path: Path, _: Stamp) -> dict[str, TuningRecord]:
    try:
        return {record.name: record for record in read_export(path)}
    except KgenError as error:
        warnings.warn(f"{error}. Its records are not used", KgenWarning, stacklevel=2)
        return {}
