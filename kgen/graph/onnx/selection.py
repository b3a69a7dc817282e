"""The ops that choose elements by their values: TopK, NonZero, Compress and NonMaxSuppression."""

from collections.abc import Sequence

import numpy as np

from kgen.graph import loops, ops
from kgen.graph.elementwise import BOOL, F32, I32, I64
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, axis_in, converts
from kgen.graph.ops import apply
from kgen.graph.scans import scan
from kgen.ir import dims
from kgen.ir.dims import Dim, volume
from kgen.ir.shapes import MAX_SIZE


@converts("TopK")
def _top_k(call: OnnxCall) -> list[Node]:
    call.ignore("sorted")  # sorted results are always right
    x, axis = call[0], call.axis(-1)
    k = call.count(call[1]) if call.opset >= 10 else call.get("k")
    order = [*range(axis), x.rank - 1, *range(axis + 1, x.rank - 1), axis] if axis < x.rank - 1 else range(x.rank)
    values, places = ops.top_k(ops.transpose(x, order), k, bool(call.get("largest", 1)))
    return [ops.transpose(values, order), ops.transpose(ops.cast(places, I64), order)]


def _true_places(call: OnnxCall, mask: Node) -> Node:
    """In order, as int64 places in the flattened mask."""
    length = volume(mask.shape)
    mask, places = ops.reshape(mask, (length,)), ops.iota(length, I32)
    ones = ops.cast(mask, I32)
    before, total = scan("sum", ones, 0, exclusive=True), ops.reduce("sum", ones, [0])
    # The false ones go after the true ones, so that no two are written to one place.
    order = apply("where", mask, before, apply("add", total, apply("sub", places, before)))
    partitioned = ops.scatter(ops.broadcast(ops.constant(0, I32), (length,)), order, places)
    return ops.cast(ops.gather(partitioned, ops.iota(call.count(total))), I64)


def _coordinates(places: Node, shape: Sequence[Dim]) -> list[Node]:
    """Of places in a flattened tensor."""
    strides = (ops.sizes(volume(shape[axis + 1 :])) for axis in range(len(shape)))
    return [apply("rem", apply("div", places, step), ops.sizes(n)) for step, n in zip(strides, shape, strict=True)]


@converts("NonZero")
def _non_zero(call: OnnxCall) -> Node:
    places = _true_places(call, ops.cast(call[0], BOOL))
    rows = [ops.with_rank(row, 2) for row in _coordinates(places, call[0].shape)]
    return ops.concat(rows, 0) if rows else ops.broadcast(ops.constant(0, I64), (0, *places.shape))


@converts("Compress")
def _compress(call: OnnxCall) -> Node:
    x, axis = call[0], call.get("axis", None)
    ops.require(call[1].rank == 1 and call[1].dtype == BOOL, f"its condition is {call[1].type}, not a vector of bools")
    if axis is None:
        x, axis = ops.reshape(x, (volume(x.shape),)), 0
    return ops.gather(x, _true_places(call, call[1]), axis_in(axis, x.rank))


def _edges(boxes: Node, is_centred: bool) -> list[Node]:
    """The low and the high edge along one axis, and then along the other. Each has the boxes' rank."""
    edges = []
    for axis in (0, 1):
        a, b = (ops.narrow(boxes, boxes.rank - 1, axis + offset, 1) for offset in (0, 2))
        half = apply("div", b, 2)
        edges += (
            [apply("sub", a, half), apply("add", a, half)] if is_centred else [apply("min", a, b), apply("max", a, b)]
        )
    return edges


def _overlaps(a: Sequence[Node], b: Sequence[Node], threshold: Node) -> Node:
    """Whether the intersection over the union passes the threshold. Boxes are their edges, and then their areas."""
    sides = (apply("sub", apply("min", a[at + 1], b[at + 1]), apply("max", a[at], b[at])) for at in (0, 2))
    shared = apply("mul", *(apply("max", side, 0) for side in sides))
    return apply("greater", apply("div", shared, apply("sub", apply("add", a[4], b[4]), shared)), threshold)


@converts("NonMaxSuppression")
def _non_max_suppression(call: OnnxCall) -> Node:
    """All classes of all images go side by side. Each step keeps the best box left, and drops those that overlap it."""
    boxes, scores = call[0], call[1]
    fits = boxes.rank == scores.rank == 3 and dims.same_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4))
    ops.require(fits, f"{scores.type} are no scores of {boxes.type}")
    (images, classes, count), rows = scores.shape, scores.shape[0] * scores.shape[1]
    overlap = ops.reshape(call.optional(3) or ops.constant(0, F32), ())
    ops.require((known := call.value(overlap)) is None or 0 <= known <= 1, "iou_threshold lies outside 0 to 1")
    most = call.count(call[2], "limit") if call.optional(2) else 0
    most = min(max(most, 0), MAX_SIZE) if isinstance(most, int) else most

    scores, passing, width = ops.reshape(scores, (rows, count)), ops.sizes(count, I32), count
    if least := call.optional(4):
        passes = apply("greater", scores, ops.reshape(least, ()))
        scores, passing = apply("where", passes, scores, -np.inf), ops.reduce("sum", ops.cast(passes, I32), [1])
        width = call.count(ops.reduce("max", passing, [0]), "candidates")
    if 0 in (most, width, rows):
        call.ignore("center_point_box")
        return ops.broadcast(ops.constant(0, I64), (0, 3))
    candidates = ops.cast(ops.top_k(scores, width)[1], I64)
    ranks, row_numbers = ops.counting(candidates.shape, 1, I32), ops.counting(candidates.shape, 0)
    places = apply("add", apply("mul", apply("div", row_numbers, ops.sizes(classes)), ops.sizes(count)), candidates)
    edges = _edges(ops.reshape(boxes, (images * count, 4)), bool(call.choice("center_point_box", (0, 1), 0)))
    area = apply("mul", apply("sub", edges[1], edges[0]), apply("sub", edges[3], edges[2]))
    table = ops.transpose(ops.concat([*edges, area], 1), (1, 0))
    sorted_boxes = ops.gather(table, places, 1)  # [5, rows, width]
    starts, none_left = ops.cast(apply("mul", row_numbers, ops.sizes(width)), I32), ops.sizes(width, I32)

    def parts(x: Node) -> list[Node]:
        return [ops.reshape(ops.narrow(x, 0, part, 1), x.shape[1:]) for part in range(5)]

    def step(left: Sequence[Node], _: Sequence[Node]) -> list[Node]:
        first = ops.reduce("min", apply("where", left[0], ranks, none_left), [1])
        place = apply("add", starts, apply("min", first, apply("sub", none_left, 1)))
        best = ops.gather(ops.reshape(sorted_boxes, (5, rows * width)), place, 1)
        is_apart = apply("not", _overlaps(parts(best), parts(sorted_boxes), overlap))
        return [apply("and", apply("and", left[0], apply("greater", ranks, first)), is_apart), first]

    steps = dims.minimum(width, most)
    _, kept = loops.loop(steps, [ops.broadcast(apply("less", ranks, passing), candidates.shape)], [], step)
    kept = ops.transpose(ops.reshape(kept, (steps, rows)), (1, 0))
    chosen = _true_places(call, apply("less", kept, none_left))
    image, kind, _ = _coordinates(chosen, (images, classes, steps))
    place = ops.cast(ops.gather(ops.reshape(apply("add", kept, starts), (rows * steps,)), chosen), I64)
    columns = (image, kind, ops.gather(ops.reshape(candidates, (rows * width,)), place))
    return ops.concat([ops.reshape(column, (*column.shape, 1)) for column in columns], 1)
