"""The header of one GGUF file: its metadata, and where its tensors lie.

The gguf package's reader makes arrays for every token of a vocabulary, which takes seconds.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.runtime.mapped import bytes_at, truncated, wrong_kind
from kgen.spec.document import brief

MAGIC = b"GGUF"
ALIGNMENT = 32  # of tensors, unless general.alignment says otherwise
STRING, ARRAY = 8, 9
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_MOST_AXES = 8
_MOST_NESTING = 8
_WINDOW, _STEPS = 1 << 17, 256  # texts are passed over by the bytes of a window, and then some one by one
_LENGTH = struct.Struct("<Q").unpack_from


class Strings(Sequence[str]):
    """An array of texts, such as a vocabulary, which are decoded when one is first asked for."""

    def __init__(self, encoded: np.ndarray, count: int) -> None:
        self._encoded, self._count = encoded, count

    @cached_property
    def _texts(self) -> list[str]:
        content, texts, end = self._encoded.tobytes(), [], 0
        for _ in range(self._count):
            start = end + 8
            end = start + _LENGTH(content, end)[0]
            texts.append(content[start:end].decode(errors="replace"))
        return texts

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._texts[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __repr__(self) -> str:
        return f"<{self._count} texts>"


class TensorPlace(NamedTuple):
    name: str
    type: int
    shape: tuple[int, ...]  # in NumPy's order
    offset: int  # in the file


class Header(NamedTuple):
    metadata: dict[str, Any]  # Python's numbers and texts; an array is NumPy's, or `Strings`
    encoded: dict[str, np.ndarray]  # the bytes of each value, its type first
    tensors: list[TensorPlace]


def read_header(path: Path, data: np.ndarray) -> Header:
    if data[:4].tobytes() != MAGIC:
        raise wrong_kind(path, data, "GGUF")
    cursor = _Cursor(path, data, len(MAGIC))
    if (version := cursor.number("I")) not in (2, 3):
        if version in (2 << 24, 3 << 24):
            raise TensorError(f"{path} is big-endian. Convert it with the gguf package's gguf-convert-endian")
        raise TensorError(f"{path} has version {version} of GGUF, and kgen reads 2 and 3")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata, encoded = {}, {}
    for _ in range(key_count):
        key, start = cursor.text(), cursor.at
        if key in metadata:
            raise cursor.damaged(f"it has the key {brief(key)} twice")
        metadata[key] = cursor.value(cursor.number("I"))
        encoded[key] = data[start : cursor.at]
    places = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
        raise cursor.damaged(f"general.alignment is {brief(alignment)}, not a power of two")
    if askew := [place.name for place in places if place.offset % alignment]:
        raise cursor.damaged(f"{brief(askew[0])} does not start at a multiple of {alignment} bytes")
    first = cursor.at + -cursor.at % alignment
    return Header(metadata, encoded, [place._replace(offset=first + place.offset) for place in places])


def encoded_text(text: str) -> bytes:
    content = text.encode()
    return struct.pack("<Q", len(content)) + content


def encoded_value(value: Any) -> bytes:
    """With the types that llama.cpp expects: uint32, float32, bool, a text, a list of texts, or an array's own."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + encoded_text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(encoded_text, value))
    array = np.asarray(value, {int: np.uint32, float: np.float32, np.float64: np.float32}.get(type(value)))
    kind = next(kind for kind, code in NUMBER_CODES.items() if np.dtype(f"<{code}") == array.dtype)
    return (struct.pack("<IIQ", ARRAY, kind, array.size) if array.ndim else struct.pack("<I", kind)) + array.tobytes()


def _short_texts(data: np.ndarray) -> np.ndarray:
    """Where the texts at the start of `data` begin, up to the first that is empty, is long or holds a NUL.

    The length of any other is a byte that is not 0 before some that are, and it leads to the next such byte.
    """
    is_set = data != 0
    starts = np.flatnonzero(is_set[:-8] > is_set[1:-7])
    if not starts.size or starts[0]:
        return np.zeros(1, int)
    lengths = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))[starts[:-1]]
    leads_on = np.append((np.diff(starts) - 8 == lengths) & (lengths < 256), False)
    return starts[: leads_on.argmin() + 1]


class _Cursor:
    def __init__(self, path: Path, data: np.ndarray, at: int) -> None:
        self.path, self.data, self.at = path, data, at

    def damaged(self, problem: str) -> TensorError:
        return TensorError(f"{self.path} is damaged: {problem}")

    def take(self, size: int) -> np.ndarray:
        self.at += size
        return bytes_at(self.path, self.data, self.at - size, size)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)).data)[0]

    def count(self) -> int:
        """Of things that take a byte or more each."""
        if self.at + (count := self.number("Q")) > len(self.data):
            raise truncated(self.path, self.data, self.at + count)
        return count

    def text(self) -> str:
        try:
            return self.take(self.count()).tobytes().decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the text before byte {self.at:,} is not UTF-8") from None

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in NUMBER_CODES:
            return self.number(NUMBER_CODES[kind])
        if kind == STRING:
            return self.take(self.count()).tobytes().decode(errors="replace")
        if kind != ARRAY or depth > _MOST_NESTING:
            raise self.damaged(f"the value before byte {self.at:,} has no type that GGUF knows")
        kind, count = self.number("I"), self.count()
        if kind in NUMBER_CODES:
            dtype = np.dtype(f"<{NUMBER_CODES[kind]}")
            return self.take(count * dtype.itemsize).view(dtype)
        return self.strings(count) if kind == STRING else [self.value(kind, depth + 1) for _ in range(count)]

    def strings(self, count: int) -> Strings:
        end, left, content = self.at, count, self.data.data
        try:
            while left:
                starts = _short_texts(self.data[end : end + _WINDOW]) if left > _STEPS else np.zeros(1, int)
                skipped = min(left, len(starts) - 1)
                end, left = end + int(starts[skipped]), left - skipped
                for _ in range(steps := min(left, _STEPS)):
                    end += 8 + _LENGTH(content, end)[0]
                left -= steps
        except (struct.error, OverflowError):
            raise truncated(self.path, self.data, end + 8) from None
        return Strings(self.take(end - self.at), count)

    def tensor(self) -> TensorPlace:
        name, rank = self.text(), self.number("I")
        if rank > _MOST_AXES:
            raise self.damaged(f"{brief(name)} has {rank} axes")
        sizes = [self.number("Q") for _ in range(rank)]
        return TensorPlace(name, self.number("I"), tuple(sizes[::-1]), self.number("Q"))
