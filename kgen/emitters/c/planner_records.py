"""What the planner reads, each record declared once for Python and C. A class's docstring is its comment in C.

The planner is C (templates/planner), so that Python, models, headers and the C library all use the same one. From a
layer's `KernelSet`, a call's `Iteration` and the `Processor`, it makes a job.
"""

import ctypes
from enum import IntEnum
from typing import Any

from kgen.emitters.c.attention_records import AttentionJob
from kgen.emitters.c.record_fields import MOST_SLOTS, FunctionPointer, numbers
from kgen.emitters.c.records import (
    FETCHED_SLOTS,
    MOST_WEIGHTS,
    ColumnOrder,
    FetchedSlot,
    GemmJob,
    GemmWeights,
    IgemmJob,
    IteratorJob,
    JobKind,
    RowsJob,
)
from kgen.ir.problem import MAX_AXES, Window

MOST_VARIANTS = 8  # a GEMM has the most: a register tile, and a GEMV for each count of its rows


def _functions(job: Any) -> list[tuple[str, Any]]:
    """The end of a variant: a job's functions, which are null until it `is_compiled`."""
    return [*(field for field in job._fields_ if issubclass(field[1], FunctionPointer)), *numbers("is_compiled")]


class Processor(ctypes.Structure):
    """The threads that a call may use, and the data caches that each has."""

    _fields_ = (*numbers("threads level1_bytes level2_bytes"),)


class LoopView(ctypes.Structure):
    """Where a slot's elements lie in the loops, counted in elements. An index moves it by `pick`.

    Along the last loop, some slots of a reduce have a `width` of their own.
    """

    _fields_ = (*numbers("offset pick width"), ("strides", ctypes.c_int64 * MAX_AXES))


class LoopWindow(ctypes.Structure):
    """Tap t of output o reads (o * stride + t * dilation - before) / input_dilation, of x's `size` places."""

    _fields_ = (*numbers(" ".join(Window._fields)),)


class Scoring(ctypes.Structure):
    """The attributes of attention. `scale` and `softcap` are the bits of floats. 0 stands for each one's default."""

    _fields_ = (*numbers("is_causal window scale softcap"),)


class Iteration(ctypes.Structure):
    """A Problem in numbers. Tuning records know it by `m`, `n` and `k`, and a dense GEMM or a format's rows have no
    more. A fused GEMM also has its experts in `extent`, and in `sizes` a token's rows, its rows of x, and each N.

    Other calls have `rank` loops, and a view for each slot of the job. A convolution or a pool has 3 windows, and any
    other op none. A gather indexes `extent` entries.
    """

    _fields_ = (
        *numbers("m n k rank extent window_count"),
        ("sizes", ctypes.c_int64 * MAX_AXES),
        ("windows", LoopWindow * 3),
        ("scoring", Scoring),
        ("views", LoopView * MOST_SLOTS),
    )


class Schedule(ctypes.Structure):
    """One candidate for running a call. What a family does not use is 0.

    A dense GEMM has a register tile of `tile_m` by `tile_n`, and blocks of about `block_m` rows by `block_k` columns; a
    GEMV has none of those. An implicit GEMM has the height and width of its output tiles.
    """

    _fields_ = (*numbers("tile_m tile_n block_m block_k output_tile_h output_tile_w threads"),)


class TunedSchedule(ctypes.Structure):
    """The fastest schedule that was measured for this N and K, with more than `least_m` rows and at most `most_m`."""

    _fields_ = (*numbers("least_m most_m n k"), ("schedule", Schedule))


class SizeTerm(ctypes.Structure):
    """Part of a size that follows K: `bytes` for every `span` columns, or once if that is 0. Lists end in zeros."""

    _fields_ = (*numbers("span bytes"),)


_SizeTerms = ctypes.POINTER(SizeTerm)


class IgemmVariant(ctypes.Structure):
    """The kernels for one arithmetic.

    A lane takes `kr` elements of K at a step: `k_group_bytes` of packed x, and `panel_bytes` of weights for all lanes.
    A core does `steps_a_nanosecond` such vectors. If `is_x_ready`, x needs no conversion. In a depthwise variant the
    lanes are groups; if its window slides, it is `sliding_taps` wide, and `interleaved_lines` lines of taps share a
    step. A variant that `transposes` passes channels-first tensors through scratch. One with a `winograd_side` computes
    squares of so many outputs a side, from `winograd_chunk` channels at a time. One with a `packed_rows_kc` packs each
    window as a row, and multiplies so many columns at a time.
    """

    _fields_ = (
        *numbers("is_depthwise transposes is_x_ready kr k_group_bytes panel_bytes most_panels"),
        *numbers("sliding_taps interleaved_lines winograd_side winograd_chunk packed_rows_kc"),
        ("steps_a_nanosecond", ctypes.c_double),
        *_functions(IgemmJob),
    )


class IgemmSet(ctypes.Structure):
    """The microkernel takes `tall_rows`, `short_rows` or `least_rows` at a time.

    If `is_packed`, the weights have fixed these: `groups_together` groups run as one, the outputs fall into `phases`,
    `run_taps` taps along the width share a run of K, and a block has `rhs_block_panels` panels. The `folded_slots`
    slots after the zero points then hold what was folded, with one value for each row of the weights.
    """

    _fields_ = (
        *numbers("tall_rows short_rows least_rows is_packed groups_together run_taps rhs_block_panels folded_slots"),
        ("phases", ctypes.c_int64 * 3),
        ("variants", IgemmVariant * MOST_VARIANTS),
    )


class IteratorKind(IntEnum):
    """What a tile kernel computes. A copy has no kernel, and a pooled reduce runs as a pool of one window."""

    COPY = 0
    MAP = 1
    REDUCE = 2
    POOL = 3
    POOLED_REDUCE = 4


class IteratorVariant(ctypes.Structure):
    """A kernel with `steps` for each element and `tap_steps` for each tap.

    It keeps `kept_values` of `value_bytes` for each element, from one pass to the next. If `has_parts`, threads can
    share one row. Bit s of `streamed` says that it reads or writes slot s a vector at a time.
    """

    _fields_ = (*numbers("kind steps tap_steps kept_values value_bytes has_parts streamed"), *_functions(IteratorJob))


class IteratorSet(ctypes.Structure):
    """Slot `index` holds the indices of a gather or a scatter, or is 0. If `may_use_table`, looking a byte's result up
    beats computing it. If it `reads_output`, the last slot is y again. Bit s of `sized` says that slot s has a width of
    its own. The first variant runs any call; a second is a pooled reduce."""

    _fields_ = (
        *numbers("index may_use_table scatters reads_output sized"),
        ("variants", IteratorVariant * MOST_VARIANTS),
    )


class GemmMethod(IntEnum):
    """How a dense GEMM multiplies: bytes in one exact sum, bytes in groups that floats scale, or floats."""

    INTEGERS = 0
    BLOCKS = 1
    FLOATS = 2
    PAIRS = 3  # one exact sum too, but from products that are added in 16 bits


class WeightsVariant(ctypes.Structure):
    """The kernels of one of a GEMM's weights for one register tile. A super-block takes `lhs_bytes` in a packed row of
    x, and `rhs_bytes` in one panel as the microkernel reads it. x is packed by the weights of the number `packed_by`.
    """

    _fields_ = (*numbers("mr tile_panels lhs_bytes lhs_unit rhs_bytes packed_by"), *_functions(GemmWeights)[:-1])


class GemmVariant(ctypes.Structure):
    """Kernels whose register tiles all divide `mr` rows by `tile_panels`. A GEMV decodes weights in registers, and has
    exactly `mr` rows."""

    _fields_ = (
        *numbers("is_gemv mr tile_panels"),
        ("weights", WeightsVariant * MOST_WEIGHTS),
        ("prologue", IteratorVariant),
        *_functions(GemmJob),
    )


class WeightsSet(ctypes.Structure):
    """One of a GEMM's weights. K is padded to whole super-blocks. The epilogue of those that are not `is_last` keeps
    their sums for that of the next that are."""

    _fields_ = (
        *numbers("method super_block first_slot is_last has_orders"),
        ("panel_bytes", _SizeTerms),
        ("order", ColumnOrder),
        ("fetched", FetchedSlot * FETCHED_SLOTS),
    )


class GemmSet(ctypes.Structure):
    """A core does about `products` byte products in a nanosecond. Calls of up to `gemv_rows` rows for each matrix take
    a GEMV, and if it `may_decode_twice` so do those that two GEMVs cover. If `may_read_in_place`, rows of x that need
    no padding need no packing either. Bit s of `prologue_rows` and `prologue_columns` says that the prologue's slot s
    varies along those."""

    _fields_ = (
        *numbers("products gemv_rows may_decode_twice may_read_in_place weight_count ids_slot y_slot"),
        *numbers("prologue_slot prologue_slots prologue_rows prologue_columns"),
        ("weights", WeightsSet * MOST_WEIGHTS),
        ("variants", GemmVariant * MOST_VARIANTS),
    )


class RowsVariant(ctypes.Structure):
    """The kernel that packs or decodes a format."""

    _fields_ = (*_functions(RowsJob),)


class RowsSet(ctypes.Structure):
    """An item has `item_rows` rows, and a core reads about `weights_a_nanosecond`. To pack, K is padded to whole
    super-blocks, and each row is first unpacked into `unpacked_bytes`."""

    _fields_ = (
        *numbers("item_rows weights_a_nanosecond super_block"),
        *((name, _SizeTerms) for name in ("panel_bytes", "unpacked_bytes")),
        ("order", ColumnOrder),
        ("variants", RowsVariant * 1),
    )


class AttentionVariant(ctypes.Structure):
    """The kernels for one way to read K and V: in place, or decoded into a tile."""

    _fields_ = (*numbers("reads_keys reads_values"), *_functions(AttentionJob))


class AttentionSet(ctypes.Structure):
    """K has `key_arrays` slots. Queries are quantized if there is a `compute_block`. If there is a `sub_block`, so
    many codes of `code_bytes` are summed in integers, and a key's are its levels less `lowest`. The bytes of a row are
    those of the largest array of K or V."""

    _fields_ = (
        *numbers("key_arrays compute_block sub_block code_bytes lowest"),
        *((name, _SizeTerms) for name in ("key_row_bytes", "value_row_bytes")),
        ("types", ctypes.c_int64 * MOST_SLOTS),
        ("variants", AttentionVariant * 2),
    )


class _SetOfKind(ctypes.Union):
    _fields_ = (
        *(("gemm", GemmSet), ("igemm", IgemmSet), ("iterator", IteratorSet), ("rows", RowsSet)),
        ("attention", AttentionSet),
    )


class KernelSet(ctypes.Structure):
    """All that the planner knows of a layer. It holds no size of a call.

    Its variants are the kernels that it may choose from. `threads`, `block_m` and `block_k` are null, or list the
    values that the spec's `launch` allows and then a 0.
    """

    _anonymous_ = ("of_kind",)
    _fields_ = (
        *numbers("kind lanes slot_count variant_count"),
        ("element_bytes", ctypes.c_int64 * MOST_SLOTS),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("threads", "block_m", "block_k")),
        ("of_kind", _SetOfKind),
    )

    @property
    def member(self) -> str:
        return JobKind(self.kind).name.lower()


class PlanStatus(IntEnum):
    """What came of planning a job."""

    READY = 0
    EMPTY = 1
    NEEDS_VARIANT = 2


RECORDS = (
    *(Processor, LoopView, LoopWindow, Iteration, Schedule, TunedSchedule, SizeTerm, KernelSet),
    *(WeightsVariant, GemmVariant, WeightsSet, GemmSet),
    *(IgemmVariant, IgemmSet, IteratorVariant, IteratorSet, RowsVariant, RowsSet),
    *(Scoring, AttentionVariant, AttentionSet),
)
ENUMS = (GemmMethod, IteratorKind, PlanStatus)
