"""Files as read-only arrays, whose pages are read when they are touched and can be let go again."""

import math
import mmap
import os
import stat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kgen.errors import TensorError
from kgen.spec.document import brief

_LFS_POINTER = b"version https://git-lfs"


def map_file(path: Path) -> np.ndarray:
    """uint8 [size]. The file is unmapped with the last view of it."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise TensorError(f"{path}: cannot be read: it is not a file")
        with open(path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
    except OSError as error:
        raise TensorError(f"{path}: cannot be read: {error.strerror}") from None
    return np.frombuffer(content, np.uint8)


def bytes_at(path: Path, data: np.ndarray, start: int, size: int) -> np.ndarray:
    if start + size > len(data):
        raise truncated(path, data, start + size)
    return data[start : start + size]


def array_at(path: Path, data: np.ndarray, start: int, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    stored = bytes_at(path, data, start, math.prod(shape) * np.dtype(dtype).itemsize)
    try:
        return stored.view(dtype).reshape(shape)
    except ValueError:  # an empty tensor, whose other axes are too long for any array
        raise TensorError(f"{path} is damaged: a tensor has the shape {brief(list(shape))}") from None


def truncated(path: Path, data: np.ndarray, needed: int) -> TensorError:
    return TensorError(f"{path} is truncated or damaged: it has {len(data):,} bytes, and needs {needed:,}")


def wrong_kind(path: Path, data: np.ndarray, kind: str) -> TensorError:
    is_pointer = data[: len(_LFS_POINTER)].tobytes() == _LFS_POINTER
    return TensorError(
        f"{path} is not a {kind} file" + ", but Git LFS's pointer to one. Run: git lfs pull" * is_pointer
    )


def release_pages(array: np.ndarray) -> None:
    """Takes a view of a mapped file out of this process's memory. It stays valid, and is read again if touched."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and array.size:
        origin = np.frombuffer(owner, np.uint8).ctypes.data
        start, end = (address - origin for address in byte_bounds(array))
        start -= start % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, start, end - start)
