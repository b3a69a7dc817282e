"""ONNX's elementwise ops."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from kgen.graph import bits, floats, ops
from kgen.graph.elementwise import BOOL, F32, I64, is_float, limits
from kgen.graph.ir import Node, ordered
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, converts
from kgen.graph.onnx.files import dtype_of, held
from kgen.graph.ops import apply

_PLAIN = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Abs", "Neg", "Sign", "Sqrt", "Exp", "Log", "Erf")},
    **{
        name: name.lower()
        for name in ("Softplus", "Sin", "Cos", "Tanh", "Sigmoid", "Where", "Equal", "Less", "Greater")
    },
    **{name: name.lower() for name in ("Expm1", "Log1p", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")},
    **{"And": "and", "Or": "or", "Not": "not", "Xor": "not_equal"},
    **{"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal"},
    **{"Round": "round_half_even", "Floor": "round_floor", "Ceil": "round_ceil"},
}
_BINARY = {"Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "And", "Or", "Xor", "LessOrEqual", "GreaterOrEqual"}


def require_floats(x: Node) -> None:
    """For ops whose schema allows integers, but does not say how their real result is rounded."""
    if not is_float(x.dtype):
        raise UnsupportedOnnx(f"tensors of type {x.dtype.name} are not supported")


@converts(*_PLAIN)
def _plain(call: OnnxCall) -> Node:
    count = {"Where": 3, "Not": 1}.get(call.op) or 1 + (call.op in _BINARY)
    ops.require(len(call.inputs) == count, f"it takes {count} input(s)")
    if call.op == "Erf":
        require_floats(call[0])
    return apply(_PLAIN[call.op], *call.operands)


def clip(x: Node, low: Node | float, high: Node | float) -> Node:
    return apply("min", apply("max", x, low), high)


def hard_sigmoid(x: Node, slope: float, offset: float) -> Node:
    return clip(apply("add", apply("mul", x, slope), offset), 0, 1)


def _below_zero(x: Node, then: Node) -> Node:
    return apply("where", apply("less", x, 0), then, x)


def leaky_relu(x: Node, slope: Node | float) -> Node:
    return _below_zero(x, apply("mul", x, slope))


def elu(x: Node, alpha: float) -> Node:
    return _below_zero(x, apply("mul", apply("expm1", x), alpha))


_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_UNARY: dict[str, Callable[[Node, OnnxCall], Node]] = {
    "Relu": lambda x, call: apply("max", x, 0),
    "PRelu": lambda x, call: leaky_relu(x, call[1]),
    "Gelu": lambda x, call: apply(_GELUS[call.choice("approximate", _GELUS, "none")], x),
    "Reciprocal": lambda x, call: apply("div", 1, x),
    "IsNaN": lambda x, call: apply("not_equal", x, x),
    "Identity": lambda x, call: x,
}
# Those of several steps, or with constants that a narrow float would round.
_COMPOUND: dict[str, Callable[[Node, OnnxCall], Node]] = {
    "LeakyRelu": lambda x, call: leaky_relu(x, call.get("alpha", 0.01)),
    "Elu": lambda x, call: elu(x, call.get("alpha", 1.0)),
    "Selu": lambda x, call: apply("mul", elu(x, call.get("alpha", 1.67326319)), call.get("gamma", 1.05070102)),
    "HardSigmoid": lambda x, call: hard_sigmoid(x, call.get("alpha", 0.2), call.get("beta", 0.5)),
    "HardSwish": lambda x, call: apply("mul", x, hard_sigmoid(x, 1 / 6, 0.5)),
    "Softsign": lambda x, call: apply("div", x, apply("add", apply("abs", x), 1)),
    "Mish": lambda x, call: apply("mul", x, apply("tanh", apply("softplus", x))),
    "Tan": lambda x, call: apply("div", apply("sin", x), apply("cos", x)),
}


@converts(*_UNARY)
def _unary(call: OnnxCall) -> Node:
    return _UNARY[call.op](call[0], call)


@converts(*_COMPOUND)
def _compound(call: OnnxCall) -> Node:
    return ops.narrowed(_COMPOUND[call.op](ops.widened(call[0]), call), call[0].dtype)


@converts("Dropout")
def _dropout(call: OnnxCall) -> list[Node]:
    call.ignore("ratio", "seed", 1)
    if call.optional(2) and call.known(call[2]).any():
        raise UnsupportedOnnx("training_mode is not supported")
    return [call[0], ops.broadcast(ops.constant(1, BOOL if call.opset >= 10 else call[0].dtype), call[0].shape)]


@converts("IsInf")
def _is_infinite(call: OnnxCall) -> Node:
    ends = [sign * np.inf for sign, key in ((1, "detect_positive"), (-1, "detect_negative")) if call.get(key, 1)]
    x = ops.widened(call[0])
    return reduce(partial(apply, "or"), (apply("equal", x, end) for end in ends or [np.nan]))


@converts("Clip")
def _clip(call: OnnxCall) -> Node:
    x = call[0]
    for op, index, key, end in zip(("max", "min"), (1, 2), ("min", "max"), limits(x.dtype), strict=True):
        # A bound that is left out is the type's last finite value, which only an infinity passes.
        if (bound := call.optional(index) or call.get(key, end if is_float(x.dtype) else None)) is not None:
            x = apply(op, x, bound)
    return x


@converts("Min", "Max")
def _extreme(call: OnnxCall) -> Node:
    return reduce(partial(apply, call.op.lower()), call.operands)


@converts("Sum", "Mean")
def _total(call: OnnxCall) -> Node:
    total = reduce(partial(apply, "add"), map(ops.widened, call.operands))
    return ops.narrowed(apply("div", total, len(call.inputs)) if call.op == "Mean" else total, call[0].dtype)


@converts("Pow")
def _power(call: OnnxCall) -> Node:
    x, y = call[0], call[1]
    if x.dtype == y.dtype and is_float(x.dtype):
        return apply("pow", x, y)
    exponent = call.value(y)
    with np.errstate(all="ignore"):
        is_exact = exponent is not None and np.array_equal(exponent.astype(x.dtype).astype(y.dtype), exponent)
    if is_float(x.dtype):
        wide = x if is_exact else ops.widened(x)
        return ops.narrowed(apply("pow", wide, ops.cast(y, wide.dtype)), x.dtype)
    if is_exact or not is_float(y.dtype):
        return _integer_power(x, ops.cast(y, I64), exponent)
    if any(node.op == "input" for node in ordered([x, y])):
        raise UnsupportedOnnx(f"a power of {x.dtype.name} needs an exponent of integers, or constant whole numbers")
    return ops.cast(apply("pow", ops.cast(x, np.float64), ops.cast(y, np.float64)), x.dtype)


def _integer_power(x: Node, y: Node, exponent: np.ndarray | None) -> Node:
    """By squaring, for each bit that the exponent may have. A negative power rounds toward zero."""
    most = 2**63 - 1 if exponent is None else int(np.abs(exponent.astype(I64)).max(initial=1))
    # Past six bits, only the powers of 0, 1 and -1 fit any type, and those depend on the lowest bit alone.
    count = min(most.bit_length(), 7)
    rest = apply("min", apply("abs", y), apply("add", apply("abs", apply("rem", y, 2)), 64))
    square, result = x, ops.constant(1, x.dtype)
    for _ in range(count):
        is_set = apply("equal", apply("rem", rest, 2), 1)
        result = apply("mul", result, apply("where", is_set, square, 1))
        rest, square = apply("div", rest, 2), apply("mul", square, square)
    if exponent is not None and (exponent >= 0).all():
        return result
    return apply("where", apply("and", apply("less", y, 0), apply("not_equal", apply("abs", x), 1)), 0, result)


@converts("Mod")
def _modulo(call: OnnxCall) -> Node:
    rest = apply("rem", call[0], call[1])
    if call.get("fmod", 0) or rest.dtype.kind == "u":
        return rest
    wrong_sign = apply("less", apply("mul", apply("sign", rest), apply("sign", call[1])), 0)
    return apply("where", wrong_sign, apply("add", rest, call[1]), rest)


@converts("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _bitwise(call: OnnxCall) -> Node:
    return bits.bitwise(call.op.removeprefix("Bitwise").lower(), call[0], call[1])


@converts("BitwiseNot")
def _inverted(call: OnnxCall) -> Node:
    return bits.inverted(call[0])


@converts("BitShift")
def _shift(call: OnnxCall) -> Node:
    right = "arithmetic" if call[0].dtype.kind == "i" else "logical"
    return bits.shifted(
        "left" if call.choice("direction", ("LEFT", "RIGHT"), "") == "LEFT" else right, call[0], call[1]
    )


@converts("BitCast")
def _bitcast(call: OnnxCall) -> Node:
    x, dtype = call[0], dtype_of(call.get("to"))
    if dtype != x.dtype and (held(dtype) != dtype or call.dtype(x) != x.dtype or dtype == BOOL):
        raise UnsupportedOnnx(f"the bits of {call.dtype(x).name} cannot be read as {dtype.name}")
    return ops.bitcast(x, dtype)


def to_fp4(x: Node) -> Node:
    return floats.snap(clip(ops.cast(x, F32), -6, 6), 1, 0.5)


def before_saturation(call: OnnxCall, x: Node, dtype: np.dtype) -> Node:
    """Before opset 24, the FP8 types with no infinity and no -0 take an infinity to NaN, also where they saturate."""
    is_lost = "fnuz" in dtype.name and call.get("saturate", 1) and call.opset < 24
    return apply("where", apply("equal", apply("abs", x), np.inf), np.nan, x) if is_lost else x


@converts("Cast", "CastLike")
def _cast(call: OnnxCall) -> Node:
    call.ignore("saturate", "round_mode")  # for all but FP8, and for all but E8M0, which is refused
    x, dtype = call[0], call.dtype(call[1]) if call.op == "CastLike" else dtype_of(call.get("to"))
    if dtype == call.dtype(x):
        return x
    if dtype.name.startswith("float4"):
        return call.holding(ops.cast(to_fp4(x), held(dtype)), dtype)
    if held(dtype) != dtype or dtype.name == "float8_e8m0fnu":
        raise UnsupportedOnnx(f"a cast to {dtype.name} is not supported")
    if dtype.name.startswith("float8"):
        x, one, zero = before_saturation(call, ops.cast(x, F32), dtype), ops.constant(1, F32), ops.constant(0, dtype)
        return ops.quantize(x, one, zero, limits(dtype), saturate=bool(call.get("saturate", 1)))
    # A new node even where the bytes stay, since the old one stands for a narrower type.
    return Node("cast", (x,), dtype, x.shape)


@converts("Trilu")
def _triangle(call: OnnxCall) -> Node:
    x = call[0]
    offset = apply("sub", ops.counting(x.shape, x.rank - 1), ops.counting(x.shape, x.rank - 2))
    kept = apply(
        "greater_equal" if call.get("upper", 1) else "less_equal", offset, call.optional(1) or ops.constant(0, I64)
    )
    return apply("and", kept, x) if x.dtype == BOOL else apply("where", kept, x, 0)
