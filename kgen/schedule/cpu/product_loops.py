"""How a contraction or a convolution is cut into items of work, and the record that tells native code so.

An item is a *box* of outputs, within one batch, image or group, by one *panel* of columns. The part of x that a box
reads is copied to a *patch*, with its padding and with channels last, unless it already lies so. One table of offsets
says where each row's window starts, and another where each word of K lies from there. So no element is copied once for
each tap, and a contraction is a convolution with one tap.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kgen.schedule.choice import Choice
from kgen.schedule.cpu.blocking import Processor, threads_for
from kgen.schedule.cpu.job import Job, aligned
from kgen.schedule.cpu.product_method import TILE_ROWS, Arithmetic
from kgen.spec.geometry import MAX_AXES, Geometry, Window
from kgen.spec.op import Op

OUTER_AXES = MAX_AXES - 3
_DEPTH = 128  # words of a panel that stay in the first-level cache. A float sum starts afresh this often
_BOX_ROWS = 512
_PASS_ROWS = 48  # whose sums stay in that cache too
_COPIED_A_NANOSECOND = 40  # bytes
_ITEM_NANOSECONDS = 100
_FINISH_NANOSECONDS = 1.5  # for a vector


class Steps(NamedTuple):
    """Where a slot's elements lie, in bytes."""

    offset: int
    outer: tuple[int, ...]
    rows: tuple[int, ...]  # along depth, height and width
    column: int
    channel: int


class Axis(NamedTuple):
    """Depth, height or width. The first six members are its Window's."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    input_dilation: int
    outputs: int
    box: int
    boxes: int
    is_by_tap: int  # the patch has what each tap reads in turn, as windows lie far apart; else one span of x
    pitch: int  # bytes between neighbours in the patch
    output_step: int  # bytes between the windows of neighbouring outputs, in the patch or in x
    tap_step: int


class Loops(NamedTuple):
    """In native code this is followed by the sizes of the outer axes, three Axis, and the Steps of each slot."""

    slots: int
    channels: int  # that a tap reads; in a depthwise convolution, the outputs of a group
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
    is_depthwise: int
    is_linear: int  # all rows of a box are evenly spaced in each slot that the epilogue touches
    # Offsets in a thread's scratch. The addresses of the slots come first.
    word_table: int
    row_table: int
    row_sums: int
    column_sums: int
    sums: int
    panel: int
    patch: int


@dataclass(frozen=True)
class Product:
    """A geometry as the loops see it. In a depthwise convolution the groups have become columns."""

    arithmetic: Arithmetic
    outer: tuple[int, ...]
    outputs: tuple[int, ...]  # depth, height and width
    windows: tuple[Window, ...]
    n: int
    channels: int
    multiplier: int  # the columns that read one channel of a depthwise convolution
    run_taps: int
    is_packed: bool
    in_place: bool
    images: int  # the factor of `outer` that neither a box nor the workspace depends on

    @property
    def run_words(self) -> int:
        return -(-self.run_taps * self.channels // self.arithmetic.word_elements)

    @property
    def words(self) -> int:
        return math.prod(window.taps for window in self.windows) // self.run_taps * self.run_words

    @property
    def strips(self) -> int:
        return self.arithmetic.panel_strips(self.n)

    @property
    def panels(self) -> int:
        return -(-self.n // (self.strips * self.arithmetic.isa.lanes))

    @property
    def pixel_bytes(self) -> int:
        if self.arithmetic.is_depthwise:
            return self.strips * self.arithmetic.isa.lanes * self.arithmetic.word_bytes
        return self.channels * self.arithmetic.x_element.size

    def extents(self, box: Sequence[int]) -> list[tuple[int, bool]]:
        """Of the patch along each axis, and whether it is laid out by tap."""
        found = []
        for axis, (window, count) in enumerate(zip(self.windows, box, strict=True)):
            span = (count - 1) * window.stride + (window.taps - 1) * window.dilation + 1
            is_by_tap = window.taps * count < span and not (axis == 2 and self.run_taps > 1)
            found.append((window.taps * count if is_by_tap else span, is_by_tap))
        return found

    def patch_bytes(self, box: Sequence[int]) -> int:
        return math.prod(extent for extent, _ in self.extents(box)) * self.pixel_bytes

    def boxes(self, box: Sequence[int]) -> int:
        return math.prod(-(-size // count) for size, count in zip(self.outputs, box, strict=True))

    def nanoseconds(self, box: Sequence[int]) -> tuple[float, float]:
        """To ready a box, and to run one item of it."""
        arithmetic, rows = self.arithmetic, math.prod(box)
        tall, short, least = TILE_ROWS
        worked = least if rows <= least else max(rows, short * -(-rows // tall))
        vector = self.words / arithmetic.words_a_nanosecond + _FINISH_NANOSECONDS
        weights = self.words * arithmetic.strip_bytes / _COPIED_A_NANOSECOND * (1 if self.is_packed else 3)
        item = self.strips * (worked * vector + weights) + _ITEM_NANOSECONDS
        copy = 0 if self.in_place else self.patch_bytes(box) / _COPIED_A_NANOSECOND
        return (0, item + copy) if arithmetic.is_depthwise else (copy + self.words / 2, item)


def run_taps(arithmetic: Arithmetic, channels: int, taps: int, dilation: int) -> int:
    """The taps along the width that share a run of packed weights: all, if one alone would leave a word part empty."""
    return taps if dilation == 1 and channels % arithmetic.word_elements else 1


def product_of(op: Op, geometry: Geometry, arithmetic: Arithmetic, is_packed: bool) -> Product:
    *outer, n, channels = geometry.sizes
    if op.kind == "contraction":
        outputs, windows, images = (1, 1, outer.pop()), (Window(), Window(), Window(geometry.sizes[-3])), 1
    else:
        outer, outputs, windows, images = outer[:2], (outer[2], outer[3], outer[4]), geometry.windows, outer[1]  # type: ignore[assignment]
    multiplier = n
    if arithmetic.is_depthwise:
        n, outer[0] = n * outer[0], 1
    is_inside = all(
        w.before <= 0
        and w.input_dilation == 1
        and (size - 1) * w.stride + (w.taps - 1) * w.dilation - w.before < w.size
        for w, size in zip(windows, outputs, strict=True)
    )
    has_words = arithmetic.is_centred or (
        geometry.view(op.x.name).strides[-1] == 1 and channels % arithmetic.word_elements == 0
    )
    is_ready = op.x.dtype == arithmetic.x_element and not (arithmetic.is_centred and op.x.zero_point)
    in_place = is_inside and has_words and is_ready and not arithmetic.is_depthwise
    together = run_taps(arithmetic, channels, windows[2].taps, windows[2].dilation) if is_packed else 1
    return Product(
        arithmetic, tuple(outer), outputs, windows, n, channels, multiplier, together, is_packed, in_place, images
    )


def _shares(total: int, most: int) -> list[int]:
    """Sizes that cut `total` into about equal parts, largest first."""
    fewest = -(-total // max(most, 1))
    counts = (*range(fewest, fewest + 16), *(fewest << power for power in range(5, 10)))
    return list(dict.fromkeys(-(-total // count) for count in counts))


def _boxes(product: Product, processor: Processor) -> Iterator[tuple[int, int, int]]:
    """Those whose patch stays in a cache, or else the smallest."""
    _, height, width = product.outputs
    room = processor.level1_bytes if product.arithmetic.is_depthwise else processor.level2_bytes // 2
    for across in _shares(width, _BOX_ROWS):
        for down in _shares(height, _BOX_ROWS // across):
            if product.patch_bytes((1, down, across)) <= room or down * across <= 4 * TILE_ROWS[0]:
                is_sparse = product.patch_bytes((1, down, across)) > room + 8 * down * across * 4 * product.words
                if down * across == 1 or product.arithmetic.is_depthwise or not is_sparse:
                    yield 1, down, across


def product_candidates(op: Op, product: Product, processor: Processor) -> list[Choice]:
    """They differ in how the work is shared, never in the order of a sum."""
    repeats = math.prod(product.outer) // product.images
    costs = [(box, repeats * product.boxes(box), *product.nanoseconds(box)) for box in _boxes(product, processor)]
    work = product.images * min(boxes * (ready + product.panels * item) for _, boxes, ready, item in costs)
    best = threads_for(work, processor.threads)
    counts = [min(count, processor.threads) for count in op.allowed("c", "threads") or (best, max(1, best // 2))]

    def time(cost: tuple[tuple[int, int, int], int, float, float]) -> float:
        box, boxes, ready, item = cost
        threads = processor.threads
        turns = -(-boxes * product.panels // threads)
        broken = (box[1] - 1) * (box[2] < product.outputs[2]) * product.strips * _ITEM_NANOSECONDS / 8
        return -(-boxes // threads) * ready + (turns + 0.1 * (threads > 1)) * (item + broken)

    boxes = [cost[0] for cost in sorted(costs, key=time)[:4]]
    choices = (Choice.of("boxes", box_h=h, box_w=w, threads=count) for count in counts for _, h, w in boxes)
    return list(dict.fromkeys(choices))


def _axes(product: Product, box: Sequence[int], x: Steps) -> list[Axis]:
    axes, pitch, extents = list[Axis](), product.pixel_bytes, product.extents(box)
    for place in (2, 1, 0):
        w, outputs, count, (extent, is_by_tap) = (
            product.windows[place],
            product.outputs[place],
            box[place],
            extents[place],
        )
        apart = x.rows[place] if product.in_place else pitch
        steps = (pitch, count * pitch) if is_by_tap and not product.in_place else (w.stride * apart, w.dilation * apart)
        window = w.size, w.taps, w.stride, w.dilation, w.before, w.input_dilation
        axes.insert(0, Axis(*window, outputs, count, -(-outputs // count), is_by_tap, pitch, *steps))
        pitch *= extent
    return axes


def product_job(product: Product, choice: Choice, slots: Sequence[Steps], most_threads: int) -> tuple[Job, list[int]]:
    """The job, and the numbers of its record. `slots` starts with x, the weights and y."""
    arithmetic, box = product.arithmetic, (1, choice["box_h"], choice["box_w"])
    rows, words, width = math.prod(box), product.words, product.strips * arithmetic.isa.lanes
    passes = max(1, -(-words // _DEPTH))
    depth = -(-words // passes)
    pass_rows = rows if passes > 1 else min(rows, _PASS_ROWS)
    sizes = {
        "word_table": 8 * words,
        "row_table": 8 * (rows + TILE_ROWS[0]),
        "row_sums": 4 * rows,
        "column_sums": 8 * width,
        "sums": (pass_rows + TILE_ROWS[0]) * width * arithmetic.word_bytes,
        "panel": 0 if product.is_packed else depth * product.strips * arithmetic.strip_bytes,
        "patch": 0 if product.in_place else product.patch_bytes(box) + arithmetic.word_bytes,
    }
    offsets, used = {}, aligned(16 * len(slots))
    for name, size in sizes.items():
        offsets[name], used = used, used + aligned(size)

    word_step = slots[0].channel if product.in_place and arithmetic.is_centred else arithmetic.word_bytes
    loops = Loops(
        slots=len(slots),
        channels=product.multiplier if arithmetic.is_depthwise else product.channels,
        panels=product.panels,
        panel_strips=product.strips,
        strip_bytes=arithmetic.strip_bytes,
        words=words,
        run_words=product.run_words,
        run_elements=product.run_taps * product.channels,
        run_taps=product.run_taps,
        word_step=arithmetic.word_elements * product.pixel_bytes if arithmetic.is_depthwise else word_step,
        depth=depth,
        pass_rows=pass_rows,
        is_depthwise=arithmetic.is_depthwise,
        is_linear=all(steps.rows[1] == box[2] * steps.rows[2] for steps in slots[2:]),
        **offsets,
    )
    numbers = [*loops, *(1,) * (OUTER_AXES - len(product.outer)), *product.outer]
    numbers += (number for axis in _axes(product, box, slots[0]) for number in axis)
    for offset, outer, along, column, channel in slots:
        numbers += (offset, *(0,) * (OUTER_AXES - len(outer)), *outer, *along, column, channel)

    threads, items = choice["threads"], math.prod(product.outer) * product.boxes(box) * product.panels
    ready, item = product.nanoseconds(box)
    # A task readies its box and its tables afresh, so it takes enough items to repay that.
    repaying = math.ceil((40 * ready + 10 * _ITEM_NANOSECONDS) / item)
    share = -(-items // threads)
    task_items = share if threads == 1 else -(-share // max(1, share // min(repaying, 4 * product.panels)))
    m, k = math.prod(product.outputs), math.prod(window.taps for window in product.windows) * product.channels
    job = Job(m, product.n, k, threads, used, items, task_items)
    # Room is kept for every thread that a larger batch could use, so that one workspace serves all batches.
    return dataclasses.replace(job, loaded_bytes=(most_threads - threads) * used), numbers
