"""How a contraction or a convolution is cut into items of work.

An item is an *output tile*, within one batch, image or group, by one *RHS block* of columns. The part of x that an
output tile reads is copied to an *input tile*, with its padding and with channels last, unless it already lies so. One
table of offsets says where each row's window starts, and another where each word of K lies from there. So no element is
copied once for each tap, and a contraction is a convolution with one tap.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kgen.emitters.c.blocking import Processor, threads_for
from kgen.emitters.c.igemm_method import TILE_ROWS, IgemmArithmetic
from kgen.ir.attributes import Attributes
from kgen.ir.op import Op
from kgen.ir.problem import Choice, Problem, Window
from kgen.spec.dtypes import F32

_OUTPUT_TILE_ROWS = 512
_COPIED_A_NANOSECOND = 40  # bytes
_ITEM_NANOSECONDS = 100
_LINE_NANOSECONDS = 20  # to start on a line of an input tile, or of outputs
_FINISH_NANOSECONDS = 1.5  # for a vector


class Span(NamedTuple):
    """The outputs along one axis. Output q of phase p is at `shift - p + q * phases`, if that is in range."""

    total: int
    phases: int
    shift: int


@dataclass(frozen=True)
class ImplicitGemm:
    """A problem as the loops see it. In a depthwise convolution the groups have become columns."""

    arithmetic: IgemmArithmetic
    outer: tuple[int, ...]
    spans: tuple[Span, ...]  # depth, height and width
    windows: tuple[Window, ...]
    n: int
    channels: int
    copies: int  # the columns that read one channel of a depthwise convolution; else 1
    run_taps: int
    is_packed: bool
    in_place: bool
    images: int  # the factor of `outer` that neither an output tile nor the workspace depends on

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """Of one phase."""
        return tuple(-(-span.total // span.phases) for span in self.spans)

    @property
    def run_words(self) -> int:
        return -(-self.run_taps * self.channels // self.arithmetic.word_elements)

    @cached_property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @cached_property
    def words(self) -> int:
        if slide := self.arithmetic.slide:
            return -(-self.taps // slide.taps // self.arithmetic.interleaved_lines) * slide.taps
        return self.taps // self.run_taps * self.run_words

    @cached_property
    def panels(self) -> int:
        return self.arithmetic.rhs_block_panels(self.n)

    @cached_property
    def rhs_blocks(self) -> int:
        return -(-self.n // (self.panels * self.arithmetic.isa.lanes))

    @property
    def pixel_channels(self) -> int:
        return self.n // self.copies if self.arithmetic.is_depthwise else self.channels

    @cached_property
    def pixel_bytes(self) -> int:
        return self.pixel_channels * self.copies * self.arithmetic.x_element.size

    def extents(self, output_tile: Sequence[int]) -> list[tuple[int, bool]]:
        """Of the input tile along each axis, and whether it is laid out by tap."""
        found = []
        for axis, (window, count) in enumerate(zip(self.windows, output_tile, strict=True)):
            span = (count - 1) * window.stride + (window.taps - 1) * window.dilation + 1
            is_by_tap = window.taps * count < span and not (axis == 2 and self.run_taps > 1)
            found.append((window.taps * count if is_by_tap else span, is_by_tap))
        return found

    def input_tile_bytes(self, output_tile: Sequence[int]) -> int:
        return math.prod(extent for extent, _ in self.extents(output_tile)) * self.pixel_bytes

    def output_tiles(self, output_tile: Sequence[int]) -> int:
        return math.prod(-(-size // count) for size, count in zip(self.outputs, output_tile, strict=True))

    def nanoseconds(self, output_tile: Sequence[int]) -> tuple[float, float]:
        """To ready an output tile, and to run one item of it."""
        arithmetic, rows = self.arithmetic, math.prod(output_tile)
        tall, short, least = TILE_ROWS
        worked = least if rows <= least else max(rows, short * -(-rows // tall))
        vector = self.words / arithmetic.words_a_nanosecond + _FINISH_NANOSECONDS
        weights = self.words * arithmetic.panel_bytes / _COPIED_A_NANOSECOND * (1 if self.is_packed else 3)
        item = self.panels * (worked * vector + weights) + _ITEM_NANOSECONDS
        if output_tile[2] < self.outputs[2]:
            item += (output_tile[1] - 1) * (2 + self.panels) * _LINE_NANOSECONDS / 2
        (planes, _), (lines, _), _ = self.extents(output_tile)
        copy = (
            0
            if self.in_place
            else self.input_tile_bytes(output_tile) / _COPIED_A_NANOSECOND + planes * lines * _LINE_NANOSECONDS
        )
        return copy + self.words / 2, item


def run_taps(arithmetic: IgemmArithmetic, channels: int, taps: int, dilation: int) -> int:
    """The taps along the width that share a run of packed weights: all, if one alone would leave a word part empty."""
    return taps if dilation == 1 and channels % arithmetic.word_elements and not arithmetic.is_depthwise else 1


def phases_of(op: Op, attributes: Attributes, taps: Sequence[int]) -> tuple[int, ...]:
    """For depth, height and width. Where x is dilated by L, only every Lth tap meets an element of it.

    So outputs fall into L phases, each a plain convolution with its own taps. Phases with too few taps get weights of
    0, which floats cannot have: beside an infinite x they would give NaN.
    """
    strides, spreads = attributes.stride, attributes.input_dilation
    if op.transposed:
        strides, spreads = (1,) * len(strides), strides
    found = [
        spread if stride == dilation == 1 and spread <= count and not (op.sum_type == F32 and count % spread) else 1
        for stride, spread, dilation, count in zip(strides, spreads, attributes.dilation, taps, strict=True)
    ]
    return (*(1,) * (3 - len(found)), *found)


def with_groups_together(op: Op, problem: Problem, count: int) -> Problem:
    """Of packed weights, whose view counts for nothing."""
    if count == 1:
        return problem
    groups, *rows, n, channels = problem.sizes
    views = []
    for name, view in problem.views:
        group, *along, column, channel = view.strides
        column = group if n == 1 and name != op.x.name else column
        views.append((name, view._replace(strides=(group * count, *along, column, channel))))
    return replace(problem, sizes=(groups // count, *rows, n * count, channels * count), views=tuple(views))


def product_of(op: Op, problem: Problem, arithmetic: IgemmArithmetic, phases: tuple[int, ...] | None) -> ImplicitGemm:
    """Only packed weights have `phases`."""
    *outer, n, channels = problem.sizes
    is_packed, phases, copies = phases is not None, phases or (1, 1, 1), n if arithmetic.is_depthwise else 1
    if op.kind == "contraction":
        totals, whole, images = [1, 1, outer.pop()], [Window(), Window(), Window(problem.sizes[-3])], 1
    else:
        outer, totals, whole, images = [*outer[:2], *phases], outer[2:], list(problem.windows), outer[1]
    if arithmetic.is_depthwise:
        n, outer[0] = n * outer[0], 1
    windows, spans, is_inside = [], [], True
    for w, total, count in zip(whole, totals, phases, strict=True):
        spans.append(Span(total, count, w.before % count))
        w = w._replace(taps=-(-w.taps // count), before=w.before // count, input_dilation=w.input_dilation // count)
        last = (total + count - 2 - spans[-1].shift) // count * w.stride + (w.taps - 1) * w.dilation - w.before
        is_inside = is_inside and w.before <= 0 and w.input_dilation == 1 and last < w.size
        windows.append(w)
    has_words = problem.view(op.x.name).strides[-1] == 1 and channels % arithmetic.word_elements == 0
    is_ready = op.x.dtype == arithmetic.x_element and not (arithmetic.is_centred and op.x.zero_point)
    return ImplicitGemm(
        arithmetic=arithmetic,
        outer=tuple(outer),
        spans=tuple(spans),
        windows=tuple(windows),
        n=n,
        channels=channels,
        copies=copies,
        run_taps=run_taps(arithmetic, channels, windows[2].taps, windows[2].dilation) if is_packed else 1,
        is_packed=is_packed,
        in_place=is_inside and is_ready and (has_words or arithmetic.is_centred) and not arithmetic.is_depthwise,
        images=images,
    )


def _shares(total: int, most: int) -> list[int]:
    """Sizes that cut `total` into about equal parts, largest first."""
    fewest = -(-total // max(most, 1))
    counts = (*range(fewest, fewest + 16), *(fewest << power for power in range(5, 10)))
    return list(dict.fromkeys(-(-total // count) for count in counts))


def _output_tiles(product: ImplicitGemm, processor: Processor) -> Iterator[tuple[int, int, int]]:
    """Those whose input tile stays in a cache, or else the smallest."""
    _, height, width = product.outputs
    room = processor.level2_bytes // (8 if product.arithmetic.is_depthwise else 2)
    for across in _shares(width, _OUTPUT_TILE_ROWS):
        for down in _shares(height, _OUTPUT_TILE_ROWS // across):
            if product.input_tile_bytes((1, down, across)) <= room or down * across <= 4 * TILE_ROWS[0]:
                is_sparse = (
                    product.input_tile_bytes((1, down, across))
                    > room + 32 * down * across * product.words * product.rhs_blocks
                )
                if down * across == 1 or not is_sparse:
                    yield 1, down, across


def product_candidates(op: Op, product: ImplicitGemm, processor: Processor) -> list[Choice]:
    """They differ in how the work is shared, never in the order of a sum."""
    repeats = math.prod(product.outer) // product.images
    costs = [
        (output_tile, repeats * product.output_tiles(output_tile), *product.nanoseconds(output_tile))
        for output_tile in _output_tiles(product, processor)
    ]
    work = product.images * min(
        output_tiles * (ready + product.rhs_blocks * item) for _, output_tiles, ready, item in costs
    )
    best = threads_for(work, processor.threads)
    counts = [min(count, processor.threads) for count in op.allowed("c", "threads") or (best, max(1, best // 2))]

    def time(cost: tuple[tuple[int, int, int], int, float, float]) -> float:
        _, output_tiles, ready, item = cost
        threads = processor.threads
        turns = (
            -(-output_tiles // threads) * product.rhs_blocks
            if output_tiles >= threads
            else -(-output_tiles * product.rhs_blocks // threads)
        )
        return -(-output_tiles // threads) * ready + (turns + 0.1 * (threads > 1)) * item

    output_tiles = [cost[0] for cost in sorted(costs, key=time)[:4]]
    choices = (
        Choice.of("igemm", output_tile_h=h, output_tile_w=w, threads=count)
        for count in counts
        for _, h, w in output_tiles
    )
    return list(dict.fromkeys(choices))
