"""The records that Python and C share, each declared once. A class's docstring is its comment in C.

A job says how one call is cut into tasks, and which kernels run them. Its tensors come beside it, as a list of
addresses called slots. Sizes are in bytes unless they count something.
"""

import ctypes
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from kgen.emitters.c.attention_records import AttentionJob
from kgen.emitters.c.record_fields import MOST_SLOTS, FunctionPointer, function, numbers
from kgen.ir.problem import MAX_AXES

MOST_THREADS = 256
MOST_WEIGHTS = 4  # of one GEMM
FETCHED_SLOTS = 2  # of a GEMM's epilogue: the output and a residual
OUTER_AXES = MAX_AXES - 3  # of an implicit GEMM: all but M, N and K
GANG = 4  # vectors that go through a tile kernel's program in step, at most
REDUCED_ROWS = 64  # of a reduce's tile, at most
LANE128_BYTES = 16  # blocks of this many bytes a side are transposed in registers
PARTIAL_BYTES = 128  # at the start of a tile kernel's own scratch: the results of a part of a row
ALIGNMENT = 128  # of each part of a workspace: two cache lines, since processors fetch them in pairs


def _items_function(job: str) -> type[FunctionPointer]:
    return function(f"const struct {job} *, void *const *slots, int64_t begin, int64_t end, void *scratch")


_EPILOGUE = function("const kgen_epilogue_args *")


class ColumnOrder(ctypes.Structure):
    """If `slot` is not 0, the weights have `sorted_k` columns for the caller's `given_k`: they were sorted by group, or
    a short block was filled up. That slot has the index by which a row is gathered. If the order `is_kept`, it is
    copied.
    """

    _fields_ = (*numbers("slot sorted_k is_kept given_k"),)


class IgemmAxis(ctypes.Structure):
    """Depth, height or width: its window, its `total` outputs in `phases`, and how those are cut into output tiles.

    If `is_by_tap`, windows lie far apart, and the input tile holds what each tap reads in turn; else it holds one span
    of x. `pitch` parts neighbours there. `output_step` parts the windows of neighbouring outputs, there or in x.
    """

    _fields_ = (
        *numbers("size taps stride dilation before input_dilation total phases shift"),
        *numbers("output_tile output_tiles is_by_tap pitch output_step tap_step"),
    )


class SlotStrides(ctypes.Structure):
    """Where the elements of an implicit GEMM's slot lie. Each has `size` bytes; `rows` is by depth, height and width.

    `transposed` is 0, or where in scratch a transposed copy of some rows is kept. `row` and `lane` are the strides that
    kernels see: those of that copy, if there is one.
    """

    _fields_ = (
        *numbers("size offset"),
        ("outer", ctypes.c_int64 * OUTER_AXES),
        ("rows", ctypes.c_int64 * 3),
        *numbers("column channel transposed row lane"),
    )


class IgemmJob(ctypes.Structure):
    """An implicit GEMM. Its slots are x, the weights, y, the zero points of x and w, and what the epilogue reads.

    An item is one output tile by one block of `rhs_block_panels` panels. K is `k_groups` long, in runs whose elements
    are neighbours in x. There is no input tile if x `is_in_place`, and no pack_rhs for packed weights. The input tile
    has `copies` of each of its `channels`. `column_step` is 0 unless the convolution is depthwise. If `is_linear`, the
    rows of an output tile are evenly spaced in each slot of the epilogue. `k_table` to `input_tile` are places in
    scratch, which starts with two addresses for each slot.
    """

    _fields_ = (
        ("run", _items_function("kgen_igemm_job")),
        ("pack_lhs", function("const kgen_pack_line_args *")),
        ("pack_rhs", function("const kgen_pack_rhs_args *")),
        ("microkernel", function("const kgen_igemm_args *")),
        ("epilogue", _EPILOGUE),
        *numbers("n channels copies rhs_blocks rhs_block_panels panel_bytes"),
        *numbers("k_groups run_groups run_elements run_taps k_step kc pass_rows column_step is_linear is_in_place"),
        *numbers("k_table row_table row_sums column_sums sums rhs_block input_tile slot_count"),
        ("outer", ctypes.c_int64 * OUTER_AXES),
        ("axes", IgemmAxis * 3),
        ("strides", SlotStrides * MOST_SLOTS),
    )


class Way(IntEnum):
    """How a slot reaches the iterator's kernel."""

    IN_PLACE = 0
    REPEATED = 1  # one element a row, copied out to a gang
    COPIED = 2
    WRITTEN = 3  # into scratch, and copied from there
    PICKED = 4  # by the indices of a gather
    POOLED = 5  # the x of a pool, where it lies
    POOLED_COPY = 6
    PLACED = 7  # into scratch, and from there to where the indices of a scatter say


class Work(IntEnum):
    """What the iterator does with a tile."""

    KERNEL = 0
    COPY = 1  # there is no kernel: x's bits go to y
    TABLE = 2  # the kernel makes the result of each byte once, and the rest is looked up
    PARTS = 3  # one long row, in two rounds: the extremes of each part, and then its outputs


class IteratorWindow(ctypes.Structure):
    """A pool's window along one axis of x. The taps that a mean counts end at `counted_end`, or if that is 0 with x."""

    _fields_ = (*numbers("size taps stride dilation before counted_end step"),)


class IteratorOperand(ctypes.Structure):
    """A slot whose elements have `bytes` each. An index moves it by `pick`. Unless its `way` is in place, a
    tile passes through scratch at `buffer`, with `pitch` from row to row. Its rows have a `width` of their own,
    unless that is negative."""

    _fields_ = (*numbers("way bytes offset pick buffer pitch width"), ("strides", ctypes.c_int64 * MAX_AXES))


class IteratorJob(ctypes.Structure):
    """A map, a reduce or a pool. Its slots are x, y, the other inputs and the other outputs.

    `sizes` are the columns, the rows and the outer axes. An item is a tile; the last of a row takes up to a vector
    more, so that no sliver is left. Slot `index` holds any indices, into `extent` entries. A tile has
    `part_bytes` of scratch. The kernel's own starts at `own_scratch`, and has rows of `kept_pitch` elements.
    """

    _fields_ = (
        ("run", _items_function("kgen_iterator_job")),
        ("kernel", function("const kgen_tile_args *")),
        *numbers("work operand_count tile_rows tile_columns row_tiles column_tiles"),
        *numbers("index extent own_scratch kept_pitch part_bytes"),
        ("sizes", ctypes.c_int64 * MAX_AXES),
        *((name, IteratorWindow) for name in ("width", "height", "depth")),
        ("operands", IteratorOperand * MOST_SLOTS),
    )


class FetchedSlot(ctypes.Structure):
    """A slot of an epilogue with an element of `bytes` for each output. Its lines are fetched during the products."""

    _fields_ = (*numbers("slot bytes"),)


class GemmWeights(ctypes.Structure):
    """One of the weights of a dense GEMM. From `first_slot` on come x, their panels, y, and what the epilogue reads.

    They read x as it was packed at `lhs` of the shared memory, `x_bytes` to a row, by whichever weights have `packs`.
    They go along K in steps of `kc`, or `step_bytes` of a panel. pack_rhs, unless it is null, decodes each step. Their
    columns start with the job's column tile `first_tile`.

    A GEMV's panels are `spacing` apart, so that a thread reads each of them on from task to task: a few long streams
    come from memory a third faster than one, or than many short ones.

    With experts, each row is packed alone, and those of a block are copied into tiles at `gathered` of scratch,
    `lhs_unit` at a time, or if that is 0 whole. If the weights have `has_orders`, each expert has its own `order`.
    """

    _fields_ = (
        ("pack_lhs", function("const kgen_pack_lhs_args *")),
        ("pack_rhs", function("const kgen_gemm_args *")),
        ("microkernel", function("const kgen_gemm_args *")),
        ("epilogue", _EPILOGUE),
        *numbers("first_slot first_tile n k padded_k kc mr tile_panels spacing panel_bytes step_bytes expert_bytes"),
        *numbers("packs lhs x_bytes gathered lhs_unit has_orders"),
        ("order", ColumnOrder),
        ("fetched", FetchedSlot * FETCHED_SLOTS),
    )


class GemmJob(ctypes.Structure):
    """A dense GEMM of x by one or more weights.

    It packs `mc` rows at a time into shared memory, `pack_rows` to a task, unless x `is_in_place`. A task then takes
    `block_rows` of those by one of `column_tiles`, which has `task_panels` panels: in a GEMV, `stream_panels` of each
    stream. It keeps up to `kept_count` sums for the epilogue of later weights. `rhs_block` to `sorted` are places in
    scratch.

    With `experts`, a token has `slots` rows, `x_slots` rows of x and `lhs_slots` packed ones. `row_blocks` to `terms`
    are places in shared memory. Unless `y_slot` is 0, the epilogue writes terms, which sum_slots adds up into that.

    Unless `prologue_slot` is 0, the slots from there on are those of a job that turns one row of x into `activations`.
    """

    _fields_ = (
        ("sum_slots", function("const void *terms, int64_t slots, int64_t n, void *y, int64_t token")),
        *numbers("m k x_element_bytes lanes mr mc pack_rows pack_threads is_in_place block_rows"),
        *numbers(
            "weight_count column_tiles task_panels stream_panels kept_count rhs_block sums kept activations sorted"
        ),
        *numbers("experts slots x_slots lhs_slots ids_slot id_bytes y_slot row_blocks expert_rows row_ids terms"),
        ("weights", GemmWeights * MOST_WEIGHTS),
        *numbers("prologue_slot prologue_items"),
        ("prologue_pitch", ctypes.c_int64 * MOST_SLOTS),
        ("prologue", IteratorJob),
    )


class RowsJob(ctypes.Structure):
    """Reads `n` rows of `k` weights as a format stores them.

    To decode, an item is a row, and the slots are y and the format's arrays. To pack, an item is a panel, a row is
    unpacked into `unpacked_bytes` of scratch, and the slots are the panels, a byte that a NaN sets, and the arrays.
    """

    _fields_ = (
        ("run", _items_function("kgen_rows_job")),
        *numbers("n k padded_k panel_bytes unpacked_bytes"),
        ("order", ColumnOrder),
    )


class JobKind(IntEnum):
    """Which member of a job's union it has."""

    GEMM = 0
    IGEMM = 1
    ITERATOR = 2
    ROWS = 3
    ATTENTION = 4


class _JobOfKind(ctypes.Union):
    _fields_ = (
        *(("gemm", GemmJob), ("igemm", IgemmJob), ("iterator", IteratorJob), ("rows", RowsJob)),
        ("attention", AttentionJob),
    )


class Job(ctypes.Structure):
    """A workspace holds `scratch_bytes` for each thread, and then `shared_bytes`.

    Every kind but the GEMM and attention has `items`, which tasks take `task_items` at a time and hand to its `run`.
    Each of the `rounds` waits for the one before, and numbers its items on from it. `variant` says which of a layer's
    sets of kernels it runs.
    """

    _anonymous_ = ("of_kind",)
    _fields_ = (
        *numbers("kind variant threads scratch_bytes shared_bytes items task_items rounds"),
        ("of_kind", _JobOfKind),
    )

    @property
    def member(self) -> str:
        """The name of the union's member, which holds the functions."""
        return JobKind(self.kind).name.lower()

    @property
    def workspace_bytes(self) -> int:
        size: int = self.threads * self.scratch_bytes + self.shared_bytes
        return size and size + ALIGNMENT


RECORDS = (
    *(ColumnOrder, FetchedSlot, GemmWeights, GemmJob, IgemmAxis, SlotStrides, IgemmJob),
    *(IteratorWindow, IteratorOperand, IteratorJob, RowsJob, Job),
)
ENUMS = (JobKind, Way, Work)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def set_function(record: Any, role: str, address: int) -> None:
    """`role` is a member as C writes it, such as "weights[1].epilogue"."""
    *outer, last = re.findall(r"\w+", role)
    for name in outer:
        record = record[int(name)] if name.isdigit() else getattr(record, name)
    setattr(record, last, address)


def _snake_case(kind: type) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", kind.__name__).lower()


def c_name(kind: Any) -> str:
    if issubclass(kind, ctypes._Pointer):
        return f"const {c_name(kind._type_)} *"
    return {ctypes.c_int64: "int64_t", ctypes.c_double: "double"}.get(kind) or f"kgen_{_snake_case(kind)}"


def enumerators(kind: type[IntEnum]) -> list[str]:
    return [f"{_snake_case(kind).upper()}_{member.name}" for member in kind]


def declaration(kind: Any) -> str:
    """A record or an enum, in C."""
    text = (inspect.getdoc(kind) or "").replace("\n\n", " ")
    comment = textwrap.fill(f"/* {text} */", 120, subsequent_indent="   ")
    if issubclass(kind, IntEnum):
        return f"{comment}\nenum {{ {', '.join(enumerators(kind))} }};"
    return "\n".join([comment, f"typedef struct {c_name(kind)} {{", *_member_lines(kind), f"}} {c_name(kind)};"])


def _member_lines(record: Any) -> Iterator[str]:
    for kind, fields in itertools.groupby(record._fields_, lambda field: field[1]):
        names = [field[0] for field in fields]
        if issubclass(kind, FunctionPointer):
            lines = [f"void (*{name})({kind.parameters});" for name in names]
        elif issubclass(kind, ctypes.Union):
            lines = ["__extension__ union {", *_member_lines(kind), "};"]
        else:
            element, count = (kind._type_, f"[{kind._length_}]") if issubclass(kind, ctypes.Array) else (kind, "")
            apart = 1 if issubclass(element, ctypes._Pointer) else 96  # a star binds to one name
            runs = textwrap.wrap(" ".join(name + count for name in names), apart, break_long_words=False)
            lines = [f"{c_name(element)} {', '.join(run.split())};".replace("* ", "*") for run in runs]
        yield from (f"    {line}" for line in lines)


def settings(value: Any, path: str = "") -> Iterator[tuple[str, int | float | str]]:
    """The numbers and lists in a record that are not 0, each with its C designator. Functions are left out."""
    if isinstance(value, ctypes.Array):
        for index, item in enumerate(value):
            yield from settings(item, f"{path}[{index}]")
    elif isinstance(value, ctypes.Structure):
        for field in value._fields_:
            name = value.member if issubclass(field[1], ctypes.Union) else field[0]
            yield from settings(getattr(value, name), f"{path}.{name}")
    elif isinstance(value, ctypes._Pointer) and value:  # to a list that ends in zeros
        items = list(itertools.takewhile(bool, (list(settings(value[at], f"[{at}]")) for at in itertools.count())))
        listed = ", ".join(f"{name} = {number}" for item in items for name, number in item)
        yield path, f"(const {c_name(value._type_)}[{len(items) + 1}]){{{listed}}}"
    elif isinstance(value, int | float) and value:
        yield path, value
