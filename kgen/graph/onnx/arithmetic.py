"""ONNX's elementwise ops and reductions."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from kgen.graph import floats, ops
from kgen.graph.dims import fixed, volume
from kgen.graph.elementwise import BOOL, F32, I64, is_float, limits
from kgen.graph.ir import Node
from kgen.graph.onnx.call import Call, Unsupported, axis_in, converts
from kgen.graph.onnx.files import dtype_of, held
from kgen.graph.ops import apply

_PLAIN = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Abs", "Neg", "Sign", "Sqrt", "Exp", "Log", "Erf")},
    **{
        name: name.lower()
        for name in ("Softplus", "Sin", "Cos", "Tanh", "Sigmoid", "Where", "Equal", "Less", "Greater")
    },
    **{"And": "and", "Or": "or", "Not": "not", "Xor": "not_equal"},
    **{"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"},
    **{"Round": "round_half_even", "Floor": "round_floor", "Ceil": "round_ceil"},
}
_BINARY = {"Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "And", "Or", "Xor", "LessOrEqual", "GreaterOrEqual"}


@converts(*_PLAIN)
def _plain(call: Call) -> Node:
    count = {"Where": 3, "Not": 1}.get(call.op) or 1 + (call.op in _BINARY)
    ops.require(len(call.inputs) == count, f"it takes {count} input(s)")
    return apply(_PLAIN[call.op], *call.operands)


def clip(x: Node, low: Node | float, high: Node | float) -> Node:
    return apply("min", apply("max", x, low), high)


def _hard_sigmoid(x: Node, slope: float, offset: float) -> Node:
    return clip(apply("add", apply("mul", x, slope), offset), 0, 1)


def _below_zero(x: Node, then: Node) -> Node:
    return apply("where", apply("less", x, 0), then, x)


def _elu(x: Node, alpha: float) -> Node:
    return _below_zero(x, apply("mul", apply("sub", apply("exp", x), 1), alpha))


_UNARY: dict[str, Callable[[Node, Call], Node]] = {
    "Relu": lambda x, call: apply("max", x, 0),
    "LeakyRelu": lambda x, call: _below_zero(x, apply("mul", x, call.get("alpha", 0.01))),
    "PRelu": lambda x, call: _below_zero(x, apply("mul", x, call[1])),
    "Elu": lambda x, call: _elu(x, call.get("alpha", 1.0)),
    "Selu": lambda x, call: apply("mul", _elu(x, call.get("alpha", 1.67326319)), call.get("gamma", 1.05070102)),
    "HardSigmoid": lambda x, call: _hard_sigmoid(x, call.get("alpha", 0.2), call.get("beta", 0.5)),
    "HardSwish": lambda x, call: apply("mul", x, _hard_sigmoid(x, 1 / 6, 0.5)),
    "Softsign": lambda x, call: apply("div", x, apply("add", apply("abs", x), 1)),
    "Gelu": lambda x, call: apply({"none": "gelu", "tanh": "gelu_tanh"}[call.get("approximate", "none")], x),
    "Reciprocal": lambda x, call: apply("div", 1, x),
    "IsNaN": lambda x, call: apply("not_equal", x, x),
    "Identity": lambda x, call: x,
}


@converts(*_UNARY)
def _unary(call: Call) -> Node:
    return _UNARY[call.op](call[0], call)


@converts("Dropout")
def _dropout(call: Call) -> list[Node]:
    if call.optional(2) and call.known(call[2]).any():
        raise Unsupported("training mode is not supported")
    return [call[0], ops.broadcast(ops.constant(True), call[0].shape)]


@converts("IsInf")
def _is_infinite(call: Call) -> Node:
    ends = [sign * np.inf for sign, key in ((1, "detect_positive"), (-1, "detect_negative")) if call.get(key, 1)]
    x = ops.cast(call[0], F32)
    return reduce(partial(apply, "or"), (apply("equal", x, end) for end in ends or [np.nan]))


@converts("Clip")
def _clip(call: Call) -> Node:
    x = call[0]
    for op, index, key in (("max", 1, "min"), ("min", 2, "max")):
        if (bound := call.optional(index) or call.get(key, None)) is not None:
            x = apply(op, x, bound)
    return x


@converts("Min", "Max", "Sum", "Mean")
def _variadic(call: Call) -> Node:
    total = reduce(partial(apply, {"Min": "min", "Max": "max"}.get(call.op, "add")), call.operands)
    return apply("div", total, len(call.inputs)) if call.op == "Mean" else total


@converts("Pow")
def _power(call: Call) -> Node:
    dtype = call[0].dtype if is_float(call[0].dtype) else np.dtype(np.float64)
    return ops.cast(apply("pow", ops.cast(call[0], dtype), ops.cast(call[1], dtype)), call[0].dtype)


@converts("Mod")
def _modulo(call: Call) -> Node:
    rest = apply("rem", call[0], call[1])
    if call.get("fmod", 0) or rest.dtype.kind == "u":
        return rest
    wrong_sign = apply("less", apply("mul", apply("sign", rest), apply("sign", call[1])), 0)
    return apply("where", wrong_sign, apply("add", rest, call[1]), rest)


def to_fp4(x: Node) -> Node:
    return floats.snap(clip(ops.cast(x, F32), -6, 6), 1, 0.5)


@converts("Cast", "CastLike")
def _cast(call: Call) -> Node:
    x, dtype = call[0], call.dtype(call[1]) if call.op == "CastLike" else dtype_of(call.get("to"))
    if dtype == call.dtype(x):
        return x
    if dtype.name.startswith("float4"):
        return call.holding(ops.cast(to_fp4(x), held(dtype)), dtype)
    if held(dtype) != dtype or dtype.name == "float8_e8m0fnu":
        raise Unsupported(f"a cast to {dtype.name} is not supported")
    if dtype.name.startswith("float8"):
        one, zero = ops.constant(1, F32), ops.constant(0, dtype)
        return ops.quantize(ops.cast(x, F32), one, zero, limits(dtype), saturate=bool(call.get("saturate", 1)))
    # A new node even where the bytes stay, since the old one stands for a narrower type.
    return Node("cast", (x,), dtype, x.shape)


def _log_sum_exp(x: Node, axes: list[int]) -> Node:
    peak = ops.reduce("max", x, axes)
    return apply("add", apply("log", ops.reduce("sum", apply("exp", apply("sub", x, peak)), axes)), peak)


def _product(x: Node, axes: list[int]) -> Node:
    for axis in axes:
        if not 0 < (length := fixed(x.shape[axis])) <= 64:
            raise Unsupported("a product of no values or of more than 64 is not supported")
        x = reduce(partial(apply, "mul"), (ops.narrow(x, axis, index, 1) for index in range(length)))
    return x


_REDUCTIONS: dict[str, Callable[[Node, list[int]], Node]] = {
    **{f"Reduce{kind.title()}": partial(ops.reduce, kind) for kind in ("sum", "mean", "max", "min")},
    "ReduceProd": _product,
    "ReduceL1": lambda x, axes: ops.reduce("sum", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", ops.reduce("sum", apply("mul", x, x), axes)),
    "ReduceSumSquare": lambda x, axes: ops.reduce("sum", apply("mul", x, x), axes),
    "ReduceLogSum": lambda x, axes: apply("log", ops.reduce("sum", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _dropping(call: Call, x: Node, axes: list[int]) -> Node:
    return x if call.get("keepdims", 1) else ops.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


@converts(*_REDUCTIONS)
def _reduce(call: Call) -> Node:
    x = call[0]
    axes = [axis_in(axis, x.rank) for axis in call.integers(1, "axes", [])]
    if not axes and not call.get("noop_with_empty_axes", 0):
        axes = list(range(x.rank))
    return _dropping(call, _REDUCTIONS[call.op](x, axes), axes)


def counting(shape: tuple, axis: int) -> Node:
    """Each element's index along `axis`, as a tensor that broadcasts to `shape`."""
    return ops.reshape(ops.iota(shape[axis]), ops.put((1,) * len(shape), axis, shape[axis]))


@converts("ArgMax", "ArgMin")
def _position(call: Call) -> Node:
    x, axis, last = call[0], call.axis(0), call.get("select_last_index", 0)
    peak = ops.reduce(call.op[3:].lower(), x, [axis])
    found = apply("or", apply("equal", x, peak), apply("not_equal", x, x))
    places = apply("where", found, counting(x.shape, axis), ops.sizes(0 if last else x.shape[axis] - 1))
    return _dropping(call, ops.reduce("max" if last else "min", places, [axis]), [axis])


@converts("CumSum")
def _running_sum(call: Call) -> Node:
    x = call[0]
    axis = axis_in(call.integers(1)[0], x.rank)
    length = x.shape[axis]
    test = ("greater" if call.get("reverse", 0) else "less") + ("" if call.get("exclusive", 0) else "_equal")
    rows = ops.reshape(x, (volume(x.shape[:axis]), length, 1, volume(x.shape[axis + 1 :])))
    square = (1, length, length, 1)
    taken = apply("where", apply(test, counting(square, 1), counting(square, 2)), rows, 0)
    return ops.reshape(ops.reduce("sum", taken, [1]), x.shape)


@converts("Trilu")
def _triangle(call: Call) -> Node:
    x = call[0]
    offset = apply("sub", counting(x.shape, x.rank - 1), counting(x.shape, x.rank - 2))
    kept = apply(
        "greater_equal" if call.get("upper", 1) else "less_equal", offset, call.optional(1) or ops.constant(0, I64)
    )
    return apply("and", kept, x) if x.dtype == BOOL else apply("where", kept, x, 0)
