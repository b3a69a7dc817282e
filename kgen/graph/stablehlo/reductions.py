"""reduce and reduce_window.

Sums, maxima and minima have kernels of their own. Any other body, such as that of argmax, is applied to whole slices,
in a number of steps that grows with the logarithm of the length. The specification leaves that order open.
"""

from collections.abc import Sequence

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import BOOL, F32, is_float, limits
from kgen.graph.ir import Node
from kgen.graph.lowering.gemms import SPATIAL
from kgen.graph.ops import apply
from kgen.graph.scans import scan
from kgen.graph.stablehlo.bits import wrapped
from kgen.graph.stablehlo.call import Body, StablehloCall, converted, converts, uniform_value
from kgen.ir import dims
from kgen.ir.dims import fixed, volume

_KINDS = {"add": "sum", "maximum": "max", "minimum": "min"}
_KINDS_ON_BOOLS = {"add": "max", "or": "max", "maximum": "max", "and": "min", "multiply": "min", "minimum": "min"}


def _operands(call: StablehloCall) -> tuple[Body, list[Node], list[Node]]:
    """The body, and the inputs and initial values in its types, which may be wider."""
    [body] = call.bodies
    nodes = [converted(x, kind) for x, kind in zip(call.operands, [*body.types] * 2, strict=True)]
    return body, nodes[: len(body.types)], nodes[len(body.types) :]


def _kind(body: Body, x: Node) -> str | None:
    return (_KINDS_ON_BOOLS if x.dtype == BOOL else _KINDS).get(body.only_op or "")


def _is_neutral(start: Node, kind: str) -> bool:
    """Of an initial value, as the op gives it."""
    zero, (low, high) = 0, (-np.inf, np.inf) if is_float(start.dtype) else limits(start.dtype)
    if grid := start.quantized:
        zero, low, high = grid.zero_point.item(), grid.low, grid.high
    return uniform_value(start) == {"sum": zero, "max": low, "min": high}[kind]


def _joined(call: StablehloCall, body: Body, kind: str, found: Node, start: Node) -> Node:
    """`found`, which was just made, in the body's type and with the initial value taken in."""
    if start.quantized and kind == "sum" and not _is_neutral(call[1], kind):
        # The sum saturates once, at its end.
        values = ops.cast(start, body.types[0].expressed)
        return converted(apply("add", ops.typed(found, values.dtype), values), body.types[0])
    found = wrapped(ops.typed(found, start.dtype, start.quantized), body.types[0])
    return found if _is_neutral(call[1], kind) else body.run([found, start])[0]


@converts("reduce")
def _reduce(call: StablehloCall) -> list[Node]:
    (body, inputs, starts), axes = _operands(call), sorted(call.attributes["dimensions"])
    x = inputs[0]
    rest = [axis for axis in range(x.rank) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in rest)
    if not axes:
        return _results(call, body.run([*starts, *inputs]), shape)
    if kind := _kind(body, x):
        return _results(call, [_joined(call, body, kind, ops.reduce(kind, x, axes), starts[0])], shape)
    length = fixed(volume(x.shape[axis] for axis in axes))
    inputs = [ops.reshape(ops.transpose(x, [*rest, *axes]), (*shape, length)) for x in inputs]
    spare = []  # the last element of each round whose length is odd

    def part(start: int, count: int) -> list[Node]:
        return [ops.narrow(x, len(shape), start, count, 2) for x in inputs]

    while length:
        if length % 2:
            spare.append(part(length - 1, 1))
        if length := length // 2:
            inputs = _spread(body.run([*part(0, length), *part(1, length)]), (*shape, length))
    for last in reversed(spare):
        starts = body.run([*starts, *last])
    return _results(call, _spread(starts, (*shape, 1)), shape)


def _spread(nodes: Sequence[Node], shape: dims.Shape) -> list[Node]:
    """A body may return what does not depend on its arguments."""
    return [ops.broadcast(node, shape) for node in nodes]


def _results(call: StablehloCall, nodes: Sequence[Node], shape: dims.Shape) -> list[Node]:
    shaped = (ops.reshape(x, shape) if x.shape else ops.broadcast(x, shape) for x in nodes)
    return [converted(x, kind) for x, kind in zip(shaped, call.result_types, strict=True)]


@converts("reduce_window")
def _reduce_window(call: StablehloCall) -> list[Node]:
    body, inputs, starts = _operands(call)
    rank = inputs[0].rank
    window, padding = call.attributes["window_dimensions"], call.each("padding", rank, [0, 0])
    stride, gaps, spacing = (
        call.each(key, rank, 1) for key in ("window_strides", "window_dilations", "base_dilations")
    )
    moving = [a for a in range(rank) if (window[a], stride[a], spacing[a], padding[a]) != (1, 1, 1, [0, 0])]
    kind = _kind(body, inputs[0])
    # A pool takes windows that each hold some element. A wide border, as in a running sum, would make it slow.
    is_pool = all(
        spacing[a] == 1 and all(0 <= side <= (window[a] // 2 if gaps[a] == 1 else 0) for side in padding[a])
        for a in moving
    )
    has_kernel = kind == "max" or (kind == "sum" and is_float(body.types[0].expressed))
    if kind and has_kernel and is_pool and 0 < len(moving) <= len(SPATIAL) and _is_neutral(call[1], kind):
        settings = ([values[axis] for axis in moving] for values in (window, stride, padding, gaps))
        pooled = _pooled(body, kind, inputs[0], moving, *settings)
        return _results(call, [pooled], pooled.shape)
    if kind and len(moving) == 1 and _is_neutral(call[1], kind) and not inputs[0].quantized:
        # JAX writes a running sum as a window of the axis's length, with all its padding on one side.
        [axis] = moving
        size = inputs[0].shape[axis]
        is_whole = (window[axis], stride[axis], gaps[axis], spacing[axis]) == (size, 1, 1, 1)
        if is_whole and sorted(padding[axis]) == [0, size - 1]:
            running = scan(kind, inputs[0], axis, reverse=padding[axis][0] == 0)
            return _results(call, [wrapped(running, body.types[0])], running.shape)
    holes = [step - 1 for step in spacing]
    inputs = [ops.pad(x, start, padding, holes) for x, start in zip(inputs, starts, strict=True)]
    for axis in moving:
        inputs = _slid(body, inputs, axis, window[axis], stride[axis], gaps[axis])
    shape = inputs[0].shape
    return _results(call, inputs if kind and _is_neutral(call[1], kind) else body.run([*starts, *inputs]), shape)


def _pooled(body: Body, kind: str, x: Node, moving: Sequence[int], window: list[int], *settings: list) -> Node:
    """The last axis that no window moves along stands for the channels, and the others for the batch."""
    still = [axis for axis in range(x.rank) if axis not in moving]
    order = [*still[:-1], *moving, *still[-1:]]
    outer, inner = (tuple(x.shape[axis] for axis in part) for part in (still[:-1], still[-1:]))
    x = ops.reshape(ops.transpose(x, order), (volume(outer), *(x.shape[axis] for axis in moving), volume(inner)))
    stride, padding, gaps = settings
    if kind == "max":
        found = ops.typed(ops.pool("max", x, window, stride, padding, gaps), x.dtype, x.quantized)
    else:
        mean = ops.pool("mean", ops.cast(x, F32), window, stride, padding, gaps, count_padding=True)
        found = converted(apply("mul", mean, fixed(volume(window))), body.types[0])
    return ops.transpose(ops.reshape(found, (*outer, *found.shape[1:-1], *inner)), np.argsort(order).tolist())


def _slid(body: Body, inputs: list[Node], axis: int, window: int, stride: int, gap: int) -> list[Node]:
    """Windows along one axis, put together from runs of 1, 2, 4 and more taps."""
    travel = inputs[0].shape[axis] - (window - 1) * gap - 1
    if not dims.assume(travel, ">="):
        return [ops.narrow(x, axis, 0, 0) for x in inputs]
    total: list[Node] = []
    run, taken = 1, 0

    def part(start: int, count: dims.Dim, step: int = 1) -> list[Node]:
        return [ops.narrow(x, axis, start * gap, count, step) for x in inputs]

    while True:
        if window & run:
            more = part(taken, travel // stride + 1, stride)
            total, taken = _spread(body.run([*total, *more]), more[0].shape) if total else more, taken + run
        if taken == window:
            return total
        count = inputs[0].shape[axis] - run * gap
        inputs = _spread(body.run([*part(0, count), *part(run, count)]), ops.put(inputs[0].shape, axis, count))
        run *= 2
