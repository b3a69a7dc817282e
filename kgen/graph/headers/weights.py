"""A header's constants: as string literals, which compile many times faster than numbers, or as a file of their own."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

ALIGNMENT = 256  # of each constant, from the start of the file
MARK_BYTES = 32
_MAGIC = b"KGENWTS\x01"  # the last byte is the format's version
_LINE = 32  # bytes
_ESCAPES = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?01234567' else f"\\{byte:o}" for byte in range(256)]


@dataclass(eq=False)
class Constant:
    content: bytes
    number: int
    offset: int
    is_table: bool  # of 64-bit integers, such as sizes and strides, which are shown as numbers
    users: dict[str, None] = field(default_factory=dict)

    @property
    def lines(self) -> Iterator[str]:
        if not self.is_table:
            return literals(self.content)
        numbers = np.frombuffer(self.content, "<i8").tolist()
        return (" ".join(f"{number}," for number in numbers[at : at + 16]) for at in range(0, len(numbers), 16))


def literals(content: bytes) -> Iterator[str]:
    text = content.decode("latin-1")
    return (f'"{text[at : at + _LINE].translate(_ESCAPES)}"' for at in range(0, len(text) or 1, _LINE))


class HeaderConstants:
    """Equal ones are stored once."""

    def __init__(self) -> None:
        self._known: dict[bytes, Constant] = {}
        self.bytes = ALIGNMENT

    def add(self, array: np.ndarray, user: str = "") -> Constant:
        content = array.tobytes()
        if (constant := self._known.get(content)) is None:
            is_table = array.dtype == np.int64 and 0 < array.size <= 1024 and int(array.min()) > -(2**63)
            constant = self._known[content] = Constant(content, len(self._known), self.bytes, is_table)
            self.bytes += len(content) + -len(content) % ALIGNMENT
        constant.users[user] = None
        return constant

    def __iter__(self) -> Iterator[Constant]:
        return iter(self._known.values())

    def file(self) -> bytes:
        """It starts with a mark, by which a header knows its own."""
        body = b"".join(c.content + bytes(-len(c.content) % ALIGNMENT) for c in self)
        return (_MAGIC + hashlib.sha256(body).digest())[:MARK_BYTES].ljust(ALIGNMENT, b"\0") + body
