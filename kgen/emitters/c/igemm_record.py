"""The record that tells native code how a contraction or a convolution is cut, and the scratch that it needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kgen.emitters.c.igemm_loops import ImplicitGemm
from kgen.emitters.c.igemm_method import TILE_ROWS
from kgen.emitters.c.records import OUTER_AXES, IgemmAxis, IgemmJob, Job, JobKind, SlotStrides, aligned
from kgen.ir.problem import Choice

_DEPTH = 128  # words of an RHS block that stay in the first-level cache. A float sum starts afresh this often
_PASS_VECTORS = 384  # of sums, which stay in that cache too
_TASK_NANOSECONDS = 1000


class ByteStrides(NamedTuple):
    """Where a slot's elements lie, in bytes."""

    size: int = 0  # of an element
    offset: int = 0
    outer: tuple[int, ...] = ()
    rows: tuple[int, ...] = (0, 0, 0)  # along depth, height and width
    column: int = 0
    channel: int = 0


def _lane(slot: int, steps: ByteStrides) -> int:
    """The bytes between elements that kernels would have side by side."""
    return steps.column if slot else steps.channel


def transposed(product: ImplicitGemm, slots: Sequence[ByteStrides]) -> list[bool]:
    """Which slots have their rows side by side instead, as channels-first tensors do, and are transposed in scratch."""
    found = [
        steps.rows[2] == steps.size and _lane(slot, steps) not in (0, steps.size) for slot, steps in enumerate(slots)
    ]
    return [found[0] and not product.in_place, False, found[2], False, False, *found[5:]]


def _axes(product: ImplicitGemm, output_tile: Sequence[int], x: ByteStrides) -> list[IgemmAxis]:
    axes, pitch, extents = list[IgemmAxis](), product.pixel_bytes, product.extents(output_tile)
    for place in (2, 1, 0):
        w, count, (extent, is_by_tap) = product.windows[place], output_tile[place], extents[place]
        apart = x.rows[place] if product.in_place else pitch
        steps = (pitch, count * pitch) if is_by_tap and not product.in_place else (w.stride * apart, w.dilation * apart)
        window = w.size, w.taps, w.stride, w.dilation, w.before, w.input_dilation
        output_tiles = -(-product.outputs[place] // count)
        axes.insert(0, IgemmAxis(*window, *product.spans[place], count, output_tiles, is_by_tap, pitch, *steps))
        pitch *= extent
    return axes


def _task_items(product: ImplicitGemm, output_tile: Sequence[int], items: int, threads: int) -> int:
    """A task readies its output tile and its tables afresh, so it takes enough items to repay that."""
    ready, item = product.nanoseconds(output_tile)
    repaying, share = math.ceil((40 * ready + _TASK_NANOSECONDS) / item), -(-items // threads)
    if threads == 1:
        return items
    if (
        repaying > 1 and items >= 2 * threads * product.rhs_blocks
    ):  # whole output tiles, so that no two threads share a line of y
        return product.rhs_blocks * max(1, min(math.ceil(_TASK_NANOSECONDS / item), share // product.rhs_blocks // 4))
    return -(-share // max(1, share // min(repaying, 4 * product.rhs_blocks)))


def product_job(product: ImplicitGemm, choice: Choice, slots: Sequence[ByteStrides], most_threads: int) -> Job:
    """`slots` are x, the weights, y, the zero points of x and of the weights, and what the epilogue reads."""
    arithmetic, output_tile = product.arithmetic, (1, choice["output_tile_h"], choice["output_tile_w"])
    rows, words, width = math.prod(output_tile), product.words, product.panels * arithmetic.isa.lanes
    passes = max(1, -(-words // _DEPTH))
    depth = -(-words // passes)
    pass_rows = rows if passes > 1 else min(rows, _PASS_VECTORS // (product.panels * TILE_ROWS[0]) * TILE_ROWS[0])
    used = aligned(16 * len(slots))

    def room(size: int) -> int:
        nonlocal used
        used += aligned(size)
        return used - aligned(size)

    word_step = slots[0].channel if product.in_place and arithmetic.is_centred else arithmetic.word_bytes
    loops = IgemmJob(
        n=product.n,
        outer=(*(1,) * (OUTER_AXES - len(product.outer)), *product.outer),
        axes=tuple(_axes(product, output_tile, slots[0])),
        slot_count=len(slots),
        channels=product.pixel_channels,
        copies=product.copies,
        rhs_blocks=product.rhs_blocks,
        rhs_block_panels=product.panels,
        panel_bytes=arithmetic.panel_bytes,
        k_groups=words,
        run_groups=product.run_words,
        run_elements=product.run_taps * product.channels,
        run_taps=product.run_taps,
        k_step=word_step,
        kc=depth,
        pass_rows=pass_rows,
        column_step=arithmetic.x_element.size * arithmetic.is_depthwise,
        is_linear=all(steps.rows[1] == output_tile[2] * steps.rows[2] for steps in slots[2:]),
        k_table=room(8 * (product.taps if arithmetic.slide else words)),
        row_table=room(8 * (rows + TILE_ROWS[0])),
        row_sums=room(4 * rows),
        column_sums=room(8 * width),
        sums=room((pass_rows + TILE_ROWS[0]) * width * arithmetic.word_bytes),
        rhs_block=room(0 if product.is_packed else depth * product.panels * arithmetic.panel_bytes),
        input_tile=room(
            0
            if product.in_place
            else product.input_tile_bytes(output_tile) + arithmetic.word_bytes * arithmetic.isa.lanes
        ),
    )
    for slot, (steps, is_transposed) in enumerate(zip(slots, transposed(product, slots), strict=True)):
        size, offset, outer, along, column, channel = steps
        row = size * (width if slot else product.pixel_channels)
        copy = is_transposed and room(row * (pass_rows if slot else product.extents(output_tile)[2][0]))
        seen = (row, size) if is_transposed else (along[2], _lane(slot, steps))
        outer = (*(0,) * (OUTER_AXES - len(outer)), *outer)
        loops.strides[slot] = SlotStrides(size, offset, outer, along, column, channel, copy, *seen)

    threads, items = (
        choice["threads"],
        math.prod(product.outer) * product.output_tiles(output_tile) * product.rhs_blocks,
    )
    spare = (most_threads - threads) * used  # for the threads of a larger batch, so that one workspace serves all
    task_items = _task_items(product, output_tile, items, threads)
    return Job(JobKind.IGEMM, 0, threads, used, spare, items, task_items, rounds=1, igemm=loops)
