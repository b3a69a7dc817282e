"""Between the 32-bit words of a checkpoint and words that hold a plain stream of entries, low bit first.

They differ where a layout line says `planes from` or `less`. Neither changes how many words there are.
"""

from collections import defaultdict

import numpy as np

from kgen.spec.format_bits import pack_stream, unpack_stream
from kgen.spec.format_layout import PLANE_RUN, TYPE_BITS, Part


def read_words(part: Part, words: np.ndarray, entries: int) -> np.ndarray:
    """`entries` is how many one stream holds: N if the part is packed along N, and otherwise those of a row."""
    if part.in_planes:
        return _regrouped(part, words, entries, to_planes=False)
    return _added(part, words, entries, part.less) if part.less else words


def write_words(part: Part, words: np.ndarray, entries: int) -> np.ndarray:
    """The inverse of `read_words`."""
    if part.in_planes:
        return _regrouped(part, words, entries, to_planes=True)
    return _added(part, words, entries, -part.less) if part.less else words


def _added(part: Part, words: np.ndarray, entries: int, amount: int) -> np.ndarray:
    """Of a part that is packed along N."""
    bits = TYPE_BITS[str(part.element)]
    if part.borrows:
        in_every_entry = amount * (2**32 - 1) // (2**bits - 1)
        return (words.view(np.uint32) + np.uint32(in_every_entry % 2**32)).view(np.int32)
    slots = entries + -entries % (len(part.order) or 1)
    values = unpack_stream(np.ascontiguousarray(words).view(np.uint8), bits, slots).astype(np.int32)
    return pack_stream((values + amount) % 2**bits, bits, words.itemsize).view(np.int32)


def _regrouped(part: Part, words: np.ndarray, entries: int, to_planes: bool) -> np.ndarray:
    bits = TYPE_BITS[str(part.element)]
    result = np.zeros(words.shape, np.uint32)
    source, target = (array.T if part.along_n else array for array in (words.view(np.uint32), result))
    runs, rest = divmod(entries, PLANE_RUN)
    for first, end, length in ((0, runs * bits, PLANE_RUN), (runs * bits, len(source), rest)):
        for (from_word, to_word, shift), mask in _moves(bits, length, to_planes).items():
            taken = source[first + from_word : end : bits] & np.uint32(mask)
            target[first + to_word : end : bits] |= taken << shift if shift >= 0 else taken >> -shift
    return result.view(np.int32)


def _moves(bits: int, length: int, to_planes: bool) -> dict[tuple[int, int, int], int]:
    """For a run of `length` entries: the bits that go from one of its words to another with the same shift."""
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    low = 0
    for width in (width for width in (4, 2, 1) if bits & width):
        for entry, bit in np.ndindex(length, width):
            in_stream, in_plane = entry * bits + low + bit, low * length + entry * width + bit
            source, target = (in_stream, in_plane) if to_planes else (in_plane, in_stream)
            masks[source // 32, target // 32, target % 32 - source % 32] |= 1 << source % 32
        low += width
    return masks
