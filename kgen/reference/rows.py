"""The row functions of a reduce, and the order of a scatter, with the bits that every kernel must give."""

from collections.abc import Iterator

import numpy as np


def butterflies(rows: np.ndarray, block: int) -> np.ndarray:
    """Sums and differences of the columns that are 1 apart, then 2, and so on up to half a block."""
    shape = rows.shape
    for level in range(block.bit_length() - 1):
        first, second = rows.reshape(-1, 2, 1 << level).swapaxes(0, 1)
        rows = np.stack([first + second, first - second], axis=1)
    return rows.reshape(shape)


def turned_pairs(rows: np.ndarray, cos: np.ndarray, sin: np.ndarray, is_interleaved: bool) -> np.ndarray:
    first = np.arange(cos.shape[-1]) * (1 + is_interleaved)
    second = first + (1 if is_interleaved else len(first))
    a, b, result = rows[..., first], rows[..., second], rows.copy()
    result[..., first], result[..., second] = a * cos - b * sin, b * cos + a * sin
    return result


def first_places(rows: np.ndarray, count: int, are_largest: bool) -> np.ndarray:
    """Of the largest or the least, in order. NaN is larger than any number, and of equal ones the earlier is first."""
    keys = rows if rows.dtype.kind in "iu" else rows.astype(np.float32)
    if not are_largest:
        return keys.argsort(axis=-1, kind="stable")[..., :count]
    return keys.shape[-1] - 1 - keys[..., ::-1].argsort(axis=-1, kind="stable")[..., ::-1][..., :count]


def turns(places: np.ndarray) -> Iterator[np.ndarray]:
    """Which of these writes can go together: the first to each place, then the second, and so on."""
    order = places.argsort(kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    yield from np.split(order[ranks.argsort(kind="stable")], np.bincount(ranks).cumsum()[:-1])
