"""Fast ways to read the usual shapes of field. NumPy is slow on short inner loops, so these work on flat words."""

import numpy as np

from kgen.spec.format_bits import leading_trits, read_field, unsigned
from kgen.spec.format_layout import TRITS_A_BYTE, Field


def extract(field: Field, data: np.ndarray) -> np.ndarray:
    """What `read_field` gives, as a new contiguous array."""
    bits, size = field.bits, field.count * field.bits
    shape = (*data.shape[:2], field.count)
    if field.type == "trit" and data.size:
        return np.ascontiguousarray(_trits(field, data).reshape(*data.shape[:2], -1)[..., : field.count])
    if field.start % 8 or size % 8 or bits not in (*range(1, 9), 16, 32) or not data.size:
        return np.ascontiguousarray(read_field(field, data))
    is_plain = field.axes in ((), ((field.count, bits),))
    if bits in (3, 5, 6, 7):
        if not is_plain or field.count % 8:
            return np.ascontiguousarray(read_field(field, data))
        return _uneven(_copy(data, field.start // 8, size // 8), bits).reshape(shape)
    if is_plain:
        packed = _copy(data, field.start // 8, size // 8)
        return (packed.view(unsigned(bits)) if bits >= 8 else _plain(packed, bits)).reshape(shape)
    stripe = field.axes[-1][0]
    runs = field.count * bits // (8 * stripe)
    if (
        bits < 8
        and field.axes[-2:] == ((8 // bits, bits), (stripe, 8))
        and field.axes[:-2] in ((), ((runs, 8 * stripe),))
    ):
        return _striped(_copy(data, field.start // 8, size // 8), bits, stripe).reshape(shape)
    return np.ascontiguousarray(read_field(field, data))


def _copy(data: np.ndarray, first: int, size: int) -> np.ndarray:
    """The same bytes of every block, flat. Seen as one item a block, they are copied in a single loop."""
    return data[..., first : first + size].view(f"V{size}").copy().view(np.uint8).ravel()


def _plain(packed: np.ndarray, bits: int) -> np.ndarray:
    if bits == 1:
        return np.unpackbits(packed, bitorder="little")
    for half in (4, 2)[: 4 // bits]:
        wide = packed.astype(np.uint16)
        wide |= wide * (1 << 8 - half)
        wide &= ((1 << half) - 1) * 0x0101
        packed = wide.view(np.uint8)
    return packed


def _uneven(packed: np.ndarray, bits: int) -> np.ndarray:
    """Eight entries fill `bits` bytes. They are read as one word, whose halves are then moved apart three times."""
    padded = np.concatenate([packed, np.zeros(8, np.uint8)])
    words = np.ndarray(packed.size // bits, "<u8", padded, strides=(bits,)).copy()
    for kept, lane in ((4 * bits, 64), (2 * bits, 32), (bits, 16)):
        mask = sum((1 << kept) - 1 << start for start in range(0, 64, lane))
        upper = words << lane // 2 - kept
        upper &= mask << lane // 2
        words &= mask
        words |= upper
    return words.view(np.uint8)


def _trits(field: Field, data: np.ndarray) -> np.ndarray:
    """Every digit of the field's bytes, in the order of its entries."""
    runs, _, stripe = (length for length, _ in field.axes)
    fraction = _copy(data, field.start // 8, runs * stripe)
    result = np.empty((fraction.size // stripe, TRITS_A_BYTE), f"V{stripe}")
    for digit in range(TRITS_A_BYTE):
        result[:, digit] = leading_trits(fraction).view(result.dtype)
        fraction *= 3
    return result.view(np.uint8)


def _striped(packed: np.ndarray, bits: int, stripe: int) -> np.ndarray:
    words = packed.view(np.uint64) if packed.size % 8 == 0 else packed
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * words.itemsize)
    result, plane = np.empty((packed.size // stripe, 8 // bits), f"V{stripe}"), np.empty_like(words)
    for slot in range(8 // bits):
        np.bitwise_and(np.right_shift(words, slot * bits, out=plane) if slot else words, mask, out=plane)
        result[:, slot] = plane.view(np.uint8).view(result.dtype)
    return result.view(np.uint8)
