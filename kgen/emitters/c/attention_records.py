"""Attention's job, and the numbers that its planner and its kernels share. A class's docstring is its comment in C."""

import ctypes
from enum import IntEnum

from kgen.emitters.c.record_fields import MOST_SLOTS, function, numbers

PANEL_VECTORS = 3  # of rows in a register tile
BLOCK_ROWS = 192  # of an item, at most: whole panels on every instruction set
TILE_KEYS = 128  # that are decoded at a time
SPLIT_QUERIES = 8  # a sequence with no more has its keys split between threads
MOST_SPLITS = 16


class AttentionSlot(IntEnum):
    """The slots of attention. The arrays of K start at the last, and those of V follow them."""

    Q, Y, MASK, SINKS, KEY_LENGTHS, QUERY_OFFSETS = range(6)
    QO_INDPTR, PAGED_KV_INDPTR, PAGED_KV_INDICES, PAGED_KV_LAST_PAGE_LEN, CACHE = range(6, 11)


class ElementType(IntEnum):
    """Of a slot that one kernel reads in any of several types."""

    ABSENT, F32, F16, BF16, BOOL, I32, U8 = range(7)


class AttentionOperand(ctypes.Structure):
    """A slot's `type`, and its strides. In a paged cache, `batch` parts the pages."""

    _fields_ = (*numbers("type offset batch query head key"),)


class SequenceWork(ctypes.Structure):
    """One sequence of a call of attention. Its first query is at `position`, and some query sees each key from
    `first_key` to before `end_key`.

    An item is one of its `splits` by `item_heads` KV heads by `block_rows` rows. `pending` counts the unfinished ones.
    """

    _fields_ = (
        *numbers("first_query queries position first_entry first_key end_key"),
        *numbers("first_item splits split_keys item_heads block_rows first_partial pending"),
    )


_READ_CACHE, _QUAD = function("const kgen_cache_args *"), function("const kgen_quad_args *")


class AttentionJob(ctypes.Structure):
    """Attention, whose sizes and settings are its problem's. `scale` and `softcap` are the bits of floats.

    A KV head with up to `quad_rows` rows takes them four at a time, and `reads_keys` and `reads_values` in place if
    they are floats. One with more takes panels of `panel_rows`, whose products are integers if there is a `sub_block`.
    A thread is repaid by `thread_scores`, where a row costs as much as `row_keys` more keys. `block_queries` to
    `value_tile` are places in scratch. Shared memory has a record for each sequence, and then the `partials`.
    """

    _fields_ = (
        ("run", function("const struct kgen_attention_job *, void *const *slots, void *shared, int64_t item, void *")),
        *((name, _READ_CACHE) for name in ("decode_keys", "decode_values", "pack_keys")),
        *((name, _QUAD) for name in ("score_quad", "add_quad")),
        ("score_panel", function("const kgen_panel_args *")),
        *numbers("batch queries heads keys kv_heads head_size value_size entries page_count"),
        *numbers("is_causal window scale softcap compute_block sub_block code_bytes lowest"),
        *numbers("key_arrays value_arrays key_row_bytes value_row_bytes reads_keys reads_values"),
        *numbers("quad_rows panel_rows thread_scores row_keys"),
        *numbers("query_pitch panel_query_pitch output_pitch key_bytes value_bytes partial_bytes partials"),
        *numbers("block_queries block_outputs row_query row_output scores biases addresses key_tile value_tile"),
        ("operands", AttentionOperand * MOST_SLOTS),
    )


RECORDS = (AttentionOperand, SequenceWork, AttentionJob)
ENUMS = (AttentionSlot, ElementType)
