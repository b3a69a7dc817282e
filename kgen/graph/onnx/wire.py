"""Takes the initializers' raw data out of an ONNX file's bytes, so that parsing it copies no weights."""

from collections.abc import Iterator
from mmap import mmap

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of fields
_NUMBER, _BYTES = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}

Spans = dict[int, tuple[int, int]]  # by an initializer's number, its data's offset and length


def without_raw_data(content: mmap) -> tuple[bytes, Spans]:
    """Raises LookupError if these are no fields of a message."""
    spans: Spans = {}
    numbers = iter(range(len(content)))

    def stripped(start: int, end: int, path: tuple[int, ...]) -> bytes:
        number, kept = next(numbers) if path == (_RAW_DATA,) else -1, bytearray()
        for key, first, payload, last in _fields(content, start, end):
            if key != path[0] << 3 | _BYTES:
                kept += content[first:last]
            elif inner := path[1:]:
                body = stripped(payload, last, inner)
                kept += bytes([key]) + _encoded(len(body)) + body
            else:
                spans[number] = payload, last - payload
        return bytes(kept)

    return stripped(0, len(content), (_GRAPH, _INITIALIZER, _RAW_DATA)), spans


def _fields(content: mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's key, and where it starts, where its payload does, and where it ends."""
    while at < end:
        key, payload = _number(content, at)
        if key & 7 == _BYTES:
            length, payload = _number(content, payload)
        else:
            length = _number(content, payload)[1] - payload if key & 7 == _NUMBER else _FIXED_SIZES[key & 7]
        if key < 8 or payload + length > end:
            raise IndexError
        yield key, at, payload, (at := payload + length)


def _number(content: mmap, at: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = 0
    for count in range(10):
        value |= ((byte := content[at + count]) & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise IndexError


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
