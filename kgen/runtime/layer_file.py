"""The file of a saved layer. This layout is frozen: every release must read it.

    8 bytes   the mark
    u32       the version
    u32       the length of the index
    u64       the XXH3 of the index
    the index, in JSON
    arrays, each at an offset that counts from the first page after the index

Numbers are little-endian. Arrays with the same bytes are stored once.
"""

import ctypes
import io
import math
import mmap
import os
import shutil
import struct
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import numpy as np
import pydantic
import xxhash

from kgen.emitters.aligned import aligned_bytes
from kgen.errors import KgenError
from kgen.spec.dtypes import DTYPES

VERSION = 1
_MARK = b"KGENLAYR"
_START = struct.Struct("<8sIIQ")
_PAGE, _LINE = 4096, 128
_MOST_INDEX_BYTES = 64 << 20
_TYPES = {dtype.numpy.name: dtype.numpy for dtype in DTYPES.values()}


class ArrayEntry(pydantic.BaseModel, defer_build=True):
    """An array."""

    dtype: str  # as NumPy names it
    shape: tuple[pydantic.NonNegativeInt, ...]
    offset: pydantic.NonNegativeInt
    xxh3: str


class StoredPacking(pydantic.BaseModel, defer_build=True):
    """What a backend made of the constants. Only the code that `key` stands for can read the rest."""

    key: str
    target: str
    state: Any
    arrays: dict[str, ArrayEntry]


class Index(pydantic.BaseModel, defer_build=True):
    kgen: str
    op: str  # its spec
    format: str | None  # the spec of its weights' format
    target: str  # as it was asked for
    attributes: dict[str, Any]
    constants: dict[str, ArrayEntry | dict[str, ArrayEntry]]  # as `prepare` takes them
    packing: StoredPacking
    data_bytes: Annotated[int, pydantic.Field(ge=0)]


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Writer:
    def __init__(self) -> None:
        self._arrays: dict[str, tuple[int, np.ndarray]] = {}
        self.data_bytes = 0

    def add(self, array: np.ndarray) -> ArrayEntry:
        content = _bytes(array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array)
        checksum = xxhash.xxh3_128_hexdigest(content.data)
        if checksum not in self._arrays:
            offset = self.data_bytes + -self.data_bytes % (_PAGE if content.size >= _PAGE else _LINE)
            self._arrays[checksum], self.data_bytes = (offset, content), offset + content.size
        return ArrayEntry(dtype=array.dtype.name, shape=array.shape, offset=self._arrays[checksum][0], xxh3=checksum)

    def write(self, path: Path, index: Index) -> None:
        text = index.model_dump_json().encode()
        start = _data_start(len(text))
        try:
            with _replacing(Path(os.path.realpath(path))) as file:
                file.write(_START.pack(_MARK, VERSION, len(text), xxhash.xxh3_64_intdigest(text)) + text)
                for offset, content in self._arrays.values():
                    file.seek(start + offset)
                    file.write(content.data)
                file.truncate(start + index.data_bytes + _LINE)
        except OSError as error:
            raise KgenError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` at once, with its permissions. Whoever maps the old one keeps it."""
    exists = path.exists()
    if exists and not path.is_file():
        raise OSError("it is not a regular file")
    aside = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with open(aside, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if exists else 0o666)) as file:
            if exists:
                status = path.stat()
                for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                    with suppress(OSError):  # only root may give a file away, or to a group that it is not in
                        os.fchown(file.fileno(), *owner)
                shutil.copystat(path, aside)  # with access control lists
            yield file
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def _data_start(index_bytes: int) -> int:
    return -(-(_START.size + index_bytes) // _PAGE) * _PAGE


def _mapped(descriptor: int, size: int) -> np.ndarray:
    """Python's own mmap would hold a descriptor for each layer, and a large model has more layers than the limit."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    length, start = ctypes.c_size_t(size), ctypes.c_int64(0)
    if (address := libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False  # type: ignore[misc]
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


@contextmanager
def opened(path: Path, is_mapped: bool) -> Iterator["LayerReader"]:
    try:
        with path.open("rb") as file:
            yield LayerReader(path, file, is_mapped)
    except OSError as error:
        raise KgenError(f"cannot read {path}: {error.strerror or error}") from None


class LayerReader:
    def __init__(self, path: Path, file: io.BufferedReader, is_mapped: bool) -> None:
        self.path, self._file = path, file
        size, head = os.fstat(file.fileno()).st_size, file.read(_START.size)
        if not head or not _MARK.startswith(head[: len(_MARK)]):
            raise KgenError(f"{path} is {'not a layer that kgen saved' if head else 'empty'}")
        _, version, length, checksum = _START.unpack(head.ljust(_START.size, b"\0"))
        if version > VERSION:
            raise KgenError(f"{path} is of version {version}, and this kgen reads {VERSION}. Upgrade kgen")
        text = file.read(min(length, _MOST_INDEX_BYTES))
        if not version or xxhash.xxh3_64_intdigest(text) != checksum:
            raise self.damaged("it is cut short" if size < _START.size + length else "its index has changed")
        try:
            self.index = Index.model_validate_json(text)
        except pydantic.ValidationError:
            raise self.damaged("its index makes no sense") from None
        self._start = _data_start(length)
        if size < (whole := self._start + self.index.data_bytes + _LINE):
            raise self.damaged(f"it is cut short, at {size} bytes of {whole}")
        self._mapping = _mapped(file.fileno(), whole)[self._start :] if is_mapped else None
        self._checked: dict[tuple[int, int, str], np.ndarray] = {}

    def damaged(self, how: str) -> KgenError:
        return KgenError(f"{self.path} is damaged: {how}. Copy it or save it again")

    def array(self, name: str, entry: ArrayEntry) -> np.ndarray:
        """Read from the file, or a read-only view of it if it is mapped."""
        dtype = _TYPES.get(entry.dtype) or np.dtype(entry.dtype)
        size = math.prod(entry.shape) * dtype.itemsize
        if (content := self._checked.get(key := (entry.offset, size, entry.xxh3))) is None:
            content = self._content(entry.offset, size) if entry.offset + size <= self.index.data_bytes else None
            if content is None or xxhash.xxh3_128_hexdigest(content.data) != entry.xxh3:
                raise self.damaged(f"the bytes of {name} have changed")
            self._checked[key] = content
        return content.view(dtype).reshape(entry.shape)

    def _content(self, offset: int, size: int) -> np.ndarray:
        if self._mapping is not None:
            return self._mapping[offset : offset + size]
        content = aligned_bytes(size)
        self._file.seek(self._start + offset)
        return content[: self._file.readinto(content.data)]
