"""The record that tells native code how a contraction or a convolution is cut, and the scratch that it needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kgen.schedule.choice import Choice
from kgen.schedule.cpu.job import Job, aligned
from kgen.schedule.cpu.product_loops import Product
from kgen.schedule.cpu.product_method import TILE_ROWS
from kgen.spec.geometry import MAX_AXES

OUTER_AXES = MAX_AXES - 3
_DEPTH = 128  # words of a panel that stay in the first-level cache. A float sum starts afresh this often
_PASS_VECTORS = 384  # of sums, which stay in that cache too
_TASK_NANOSECONDS = 1000


class Steps(NamedTuple):
    """Where a slot's elements lie, in bytes."""

    size: int = 0  # of an element
    offset: int = 0
    outer: tuple[int, ...] = ()
    rows: tuple[int, ...] = (0, 0, 0)  # along depth, height and width
    column: int = 0
    channel: int = 0


class Axis(NamedTuple):
    """Depth, height or width: its Window, its Span, and then how it is cut."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    input_dilation: int
    total: int
    phases: int
    shift: int
    box: int
    boxes: int
    is_by_tap: int  # the patch has what each tap reads in turn, as windows lie far apart; else one span of x
    pitch: int  # bytes between neighbours in the patch
    output_step: int  # bytes between the windows of neighbouring outputs, in the patch or in x
    tap_step: int


class Loops(NamedTuple):
    """In native code this is followed by the sizes of the outer axes, three Axis, and the steps of each slot."""

    slots: int
    channels: int  # of a pixel in the patch
    copies: int  # of each
    panels: int
    panel_strips: int
    strip_bytes: int
    words: int
    run_words: int
    run_elements: int
    run_taps: int  # along the width
    word_step: int
    depth: int
    pass_rows: int
    column_step: int  # in the patch; 0 unless the convolution is depthwise
    is_linear: int  # all rows of a box are evenly spaced in each slot that the epilogue touches
    # Offsets in a thread's scratch. The addresses of the slots come first.
    word_table: int
    row_table: int
    row_sums: int
    column_sums: int
    sums: int
    panel: int
    patch: int


def _lane(slot: int, steps: Steps) -> int:
    """The bytes between elements that kernels would have side by side."""
    return steps.column if slot else steps.channel


def turned(product: Product, slots: Sequence[Steps]) -> list[bool]:
    """Which slots have their rows side by side instead, as channels-first tensors do, and are transposed in scratch."""
    found = [
        steps.rows[2] == steps.size and _lane(slot, steps) not in (0, steps.size) for slot, steps in enumerate(slots)
    ]
    return [found[0] and not product.in_place, False, found[2], False, False, False, *found[6:]]


def _axes(product: Product, box: Sequence[int], x: Steps) -> list[Axis]:
    axes, pitch, extents = list[Axis](), product.pixel_bytes, product.extents(box)
    for place in (2, 1, 0):
        w, count, (extent, is_by_tap) = product.windows[place], box[place], extents[place]
        apart = x.rows[place] if product.in_place else pitch
        steps = (pitch, count * pitch) if is_by_tap and not product.in_place else (w.stride * apart, w.dilation * apart)
        window = w.size, w.taps, w.stride, w.dilation, w.before, w.input_dilation
        boxes = -(-product.outputs[place] // count)
        axes.insert(0, Axis(*window, *product.spans[place], count, boxes, is_by_tap, pitch, *steps))
        pitch *= extent
    return axes


def _task_items(product: Product, box: Sequence[int], items: int, threads: int) -> int:
    """A task readies its box and its tables afresh, so it takes enough items to repay that."""
    ready, item = product.nanoseconds(box)
    repaying, share = math.ceil((40 * ready + _TASK_NANOSECONDS) / item), -(-items // threads)
    if threads == 1:
        return items
    if repaying > 1 and items >= 2 * threads * product.panels:  # whole boxes, so that no two threads share a line of y
        return product.panels * max(1, min(math.ceil(_TASK_NANOSECONDS / item), share // product.panels // 4))
    return -(-share // max(1, share // min(repaying, 4 * product.panels)))


def product_job(product: Product, choice: Choice, slots: Sequence[Steps], most_threads: int) -> tuple[Job, list[int]]:
    """The job, and the numbers of its record.

    `slots` are x, the weights, y, the record, the zero points of x and of the weights, and what the epilogue reads.
    """
    arithmetic, box = product.arithmetic, (1, choice["box_h"], choice["box_w"])
    rows, words, width = math.prod(box), product.words, product.strips * arithmetic.isa.lanes
    passes = max(1, -(-words // _DEPTH))
    depth = -(-words // passes)
    pass_rows = rows if passes > 1 else min(rows, _PASS_VECTORS // (product.strips * TILE_ROWS[0]) * TILE_ROWS[0])
    used = aligned(16 * len(slots))

    def room(size: int) -> int:
        nonlocal used
        used += aligned(size)
        return used - aligned(size)

    word_step = slots[0].channel if product.in_place and arithmetic.is_centred else arithmetic.word_bytes
    loops = Loops(
        slots=len(slots),
        channels=product.pixel_channels,
        copies=product.copies,
        panels=product.panels,
        panel_strips=product.strips,
        strip_bytes=arithmetic.strip_bytes,
        words=words,
        run_words=product.run_words,
        run_elements=product.run_taps * product.channels,
        run_taps=product.run_taps,
        word_step=word_step,
        depth=depth,
        pass_rows=pass_rows,
        column_step=arithmetic.x_element.size * arithmetic.is_depthwise,
        is_linear=all(steps.rows[1] == box[2] * steps.rows[2] for steps in slots[2:]),
        word_table=room(8 * (product.taps if arithmetic.slide else words)),
        row_table=room(8 * (rows + TILE_ROWS[0])),
        row_sums=room(4 * rows),
        column_sums=room(8 * width),
        sums=room((pass_rows + TILE_ROWS[0]) * width * arithmetic.word_bytes),
        panel=room(0 if product.is_packed else depth * product.strips * arithmetic.strip_bytes),
        patch=room(0 if product.in_place else product.patch_bytes(box) + arithmetic.word_bytes * arithmetic.isa.lanes),
    )
    numbers = [*loops, *(1,) * (OUTER_AXES - len(product.outer)), *product.outer]
    numbers += (number for axis in _axes(product, box, slots[0]) for number in axis)
    for slot, (steps, is_turned) in enumerate(zip(slots, turned(product, slots), strict=True)):
        size, offset, outer, along, column, channel = steps
        row = size * (width if slot else product.pixel_channels)
        copy = is_turned and room(row * (pass_rows if slot else product.extents(box)[2][0]))
        seen = (row, size) if is_turned else (along[2], _lane(slot, steps))
        numbers += (size, offset, *(0,) * (OUTER_AXES - len(outer)), *outer, *along, column, channel, copy, *seen)

    threads, items = choice["threads"], math.prod(product.outer) * product.boxes(box) * product.panels
    m, k = math.prod(product.outputs), product.taps * product.channels
    spare = (most_threads - threads) * used  # for the threads of a larger batch, so that one workspace serves all
    task_items = _task_items(product, box, items, threads)
    return Job(m, product.n, k, threads, used, items=items, task_items=task_items, loaded_bytes=spare), numbers
