"""Weights whose columns are not whole blocks in order: act-order, or a short last block.

Their canonical blocks hold the codes in the checkpoint's order, filled up with zeros, and one more array under GROUPS:
for each of the K columns, the block whose scales it takes. Kernels know only whole blocks. So the columns are sorted
by group when the weights are packed, and a call gathers the columns of x in the same way.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.spec.format_bits import read_field, write_field

if TYPE_CHECKING:
    from kgen.spec.format import Blocks, Format

GROUPS = "columns.groups"  # int32 [K]. No part has this key
PADDING = -1
_WEIGHTS_AT_ONCE = 1 << 19


class Columns(NamedTuple):
    """Both are int32."""

    sources: np.ndarray  # for each sorted column, the checkpoint's column or PADDING
    places: np.ndarray  # for each of the checkpoint's columns, the sorted column


def groups_in_order(fmt: Format, k: int) -> np.ndarray:
    return np.arange(k, dtype=np.int32) // fmt.weights


def is_act_order(fmt: Format, groups: np.ndarray) -> bool:
    return not np.array_equal(groups, groups_in_order(fmt, len(groups)))


def with_groups(fmt: Format, blocks: Blocks, groups: np.ndarray) -> Blocks:
    """Whole blocks in order stay as they are."""
    is_plain = len(groups) % fmt.weights == 0 and not is_act_order(fmt, groups)
    return blocks if is_plain else blocks | {GROUPS: groups}


def checked_groups(fmt: Format, label: str, index: np.ndarray, k: int) -> np.ndarray:
    """A caller's group index as int32."""
    count = -(-k // fmt.weights)
    if index.dtype.kind not in "iu" or index.shape != (k,):
        raise TensorError(f"{label}: expected int32 [{k}], a group for each column, got {index.dtype} {[*index.shape]}")
    if (outside := np.flatnonzero((index < 0) | (index >= count))).size:
        raise TensorError(f"{label}: column {outside[0]} is in group {index[outside[0]]}, but there are {count} groups")
    is_shared = any(1 < field.count < fmt.weights for field in fmt.fields) or fmt.scope.assembled
    if is_act_order(fmt, index) and (is_shared or not fmt.group_index):
        raise TensorError(
            f"{label}: expected k // {fmt.weights} for each column. Act-order needs a format with a `group_index`, "
            "each of whose fields has an entry for every weight or one for the block"
        )
    return index.astype(np.int32)


def sort_columns(fmt: Format, given: Blocks) -> tuple[Blocks, Columns | None]:
    """Whole blocks in order, and where their columns came from; None if they were so already.

    A group with more columns than a block holds takes several blocks, and one with fewer is padded.
    """
    if GROUPS not in given:
        return given, None
    groups, stored = given[GROUPS], {part.key: given[part.key] for part in fmt.parts}
    sizes = np.bincount(groups)
    counts = -(-sizes // fmt.weights)
    gaps = counts * fmt.weights - sizes
    order = np.argsort(groups, kind="stable")
    places = np.empty_like(groups)
    places[order] = np.arange(len(groups)) + (np.cumsum(gaps) - gaps)[groups[order]]
    sources = np.full(counts.sum() * fmt.weights, PADDING, np.int32)
    sources[places] = np.arange(len(groups))
    if is_act_order(fmt, groups):
        stored = _gathered(fmt, stored, sources, np.repeat(np.arange(len(counts)), counts))
    return stored, Columns(sources, places)


def _gathered(fmt: Format, stored: Blocks, sources: np.ndarray, block_groups: np.ndarray) -> Blocks:
    """Padding repeats the code of the last column, since it meets only zeros."""
    n = fmt.shape(stored)[0]
    blocks, step = fmt.zero_blocks(n, len(sources)), max(1, _WEIGHTS_AT_ONCE // len(sources))
    for rows in (slice(start, start + step) for start in range(0, n, step)):
        for field in fmt.fields:
            patterns = read_field(field, fmt.region(field, stored, rows))
            if field.place == "block":
                taken = patterns.reshape(len(patterns), -1).take(sources if field.count > 1 else block_groups, axis=1)
                patterns = taken.reshape(len(patterns), len(block_groups), field.count)
            write_field(field, fmt.region(field, blocks, rows), patterns)
    return blocks
