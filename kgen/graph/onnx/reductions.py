"""ONNX's reductions, and its running sums and products."""

from collections.abc import Callable

import numpy as np

from kgen.graph import ops
from kgen.graph.ir import Node
from kgen.graph.onnx.arithmetic import require_floats
from kgen.graph.onnx.call import OnnxCall, axis_in, converts
from kgen.graph.ops import apply
from kgen.graph.scans import scan
from kgen.ir.dims import fixed, volume


def _log_sum_exp(x: Node, axes: list[int]) -> Node:
    peak = ops.reduce("max", x, axes)
    peak = apply("where", apply("less", apply("abs", peak), np.inf), peak, 0)  # inf - inf would be NaN
    return apply("add", apply("log", ops.reduce("sum", apply("exp", apply("sub", x, peak)), axes)), peak)


def _product(x: Node, axes: list[int]) -> Node:
    """Multiplies one half of an axis by the other, until one element is left."""
    for axis in axes:
        while (length := fixed(x.shape[axis])) != 1:
            half = max((length + 1) // 2, 1)
            x = ops.pad(x, ops.constant(1, x.dtype), ops.put([(0, 0)] * x.rank, axis, (0, 2 * half - length)))
            x = apply("mul", ops.narrow(x, axis, 0, half), ops.narrow(x, axis, half, half))
    return x


_PLAIN_REDUCTIONS = {f"Reduce{kind.title()}": kind for kind in ("sum", "mean", "max", "min")}
_REDUCTIONS: dict[str, Callable[[Node, list[int]], Node]] = {
    "ReduceProd": _product,
    "ReduceL1": lambda x, axes: ops.reduce("sum", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", ops.reduce("sum", apply("mul", x, x), axes)),
    "ReduceSumSquare": lambda x, axes: ops.reduce("sum", apply("mul", x, x), axes),
    "ReduceLogSum": lambda x, axes: apply("log", ops.reduce("sum", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _dropping(call: OnnxCall, x: Node, axes: list[int]) -> Node:
    return x if call.get("keepdims", 1) else ops.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


@converts(*_PLAIN_REDUCTIONS, *_REDUCTIONS)
def _reduce(call: OnnxCall) -> Node:
    x = call[0]
    axes = [axis_in(axis, x.rank) for axis in call.integers(1, "axes", [])]
    if not call.get("noop_with_empty_axes", 0) and not axes:
        axes = list(range(x.rank))
    if call.op in _PLAIN_REDUCTIONS:
        return _dropping(call, ops.reduce(_PLAIN_REDUCTIONS[call.op], x, axes), axes)
    if call.op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        require_floats(x)
    return _dropping(call, ops.narrowed(_REDUCTIONS[call.op](ops.widened(x), axes), x.dtype), axes)


def position(kind: str, x: Node, axis: int, last: bool = False) -> Node:
    """Of the first or last "max" or "min" along an axis, which stays, with size 1. NaN wins."""
    found = apply("or", apply("equal", x, ops.reduce(kind, x, [axis])), apply("not_equal", x, x))
    places = apply("where", found, ops.counting(x.shape, axis), ops.sizes(0 if last else x.shape[axis] - 1))
    return ops.reduce("max" if last else "min", places, [axis])


@converts("ArgMax", "ArgMin")
def _position(call: OnnxCall) -> Node:
    axis = call.axis(0)
    return _dropping(call, position(call.op[3:].lower(), call[0], axis, bool(call.get("select_last_index", 0))), [axis])


@converts("Hardmax")
def _hardmax(call: OnnxCall) -> Node:
    x, axis = call[0], call.axis(-1 if call.opset >= 13 else 1)
    if call.opset < 13:
        x = ops.reshape(x, (*x.shape[:axis], volume(x.shape[axis:])))
    is_first = apply("equal", ops.counting(x.shape, axis), position("max", x, axis))
    return ops.reshape(ops.cast(is_first, x.dtype), call[0].shape)


@converts("CumSum", "CumProd")
def _running(call: OnnxCall) -> Node:
    axis, kind = axis_in(call.integers(1)[0], call[0].rank), "sum" if call.op == "CumSum" else "product"
    return scan(kind, call[0], axis, bool(call.get("exclusive", 0)), bool(call.get("reverse", 0)))
