"""The elementwise ops."""

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import BOOL, F32, I32, is_float
from kgen.graph.grids import number
from kgen.graph.ir import Node
from kgen.graph.ops import apply
from kgen.graph.stablehlo.bits import wrapped
from kgen.graph.stablehlo.call import StablehloCall, converted, converts, uniform_value
from kgen.graph.stablehlo.constraints import constrain
from kgen.graph.stablehlo.functions import COMPOUND
from kgen.graph.stablehlo.types import TensorType, UnsupportedStablehlo
from kgen.ir.dims import volume

_PLAIN = {
    **{name: name for name in ("add", "abs", "sign", "sqrt", "log", "tanh")},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "remainder": "rem", "negate": "neg", "power": "pow"},
    **{"maximum": "max", "minimum": "min", "exponential": "exp", "logistic": "sigmoid", "chlo.erf": "erf"},
    **{"sine": "sin", "cosine": "cos", "floor": "round_floor", "ceil": "round_ceil"},
    **{"round_nearest_even": "round_half_even", "round_nearest_afz": "round_half_away"},
}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_COMPARISONS = {"EQ": "equal", "NE": "not_equal", "LT": "less", "LE": "less_equal", "GT": "greater"}
_COMPARISONS["GE"] = "greater_equal"


def _require_one_storage(call: StablehloCall, kinds: list[TensorType]) -> None:
    """The verifier compares widths alone."""
    label = {"add": "C3", "select": "C2", "clamp": "C3"}.get(call.op, "C1")
    constrain(len({kind.element for kind in kinds}) == 1, label, "the tensors must have one storage type")


@converts(*_PLAIN)
def _plain(call: StablehloCall) -> Node:
    op, kind = _PLAIN[call.op], call.result
    if kind.quantized:
        _require_one_storage(call, [*call.operand_types, kind])
        if op == "rem":
            return converted(apply(op, _values(call[0]), _values(call[1])), kind)
        return call.typed(apply(op, *call.operands))
    if op == "pow" and not is_float(kind.dtype):
        raise UnsupportedStablehlo("powers of integers are not supported")
    if is_float(kind.dtype) and (shorter := _shortened(op, *call.operands)):
        return shorter
    return wrapped(apply(_ON_BOOLS[op] if kind.dtype == BOOL else op, *call.operands), kind)


def _shortened(op: str, a: Node, b: Node | None = None) -> Node | None:
    """JAX writes a mean as a sum and a division, and starts a softmax's maximum from minus infinity."""
    if b and op == "max" and a.shape == b.shape:
        return b if uniform_value(a) == -np.inf else a if uniform_value(b) == -np.inf else None
    if not b or op != "div" or a.shape != b.shape or (count := uniform_value(b)) is None:
        return None
    views, total = [], a
    while total.op in ("reshape", "transpose"):
        views.append(total)
        total = total.inputs[0]
    if total.op == "mul" and total.inputs[0].op == "pool" and number(total.inputs[1]) == count != 0:
        mean = total.inputs[0]
    elif total.op == "reduce" and total["kind"] == "sum":
        if volume(total.inputs[0].shape[axis] for axis in total["axes"]) != count:
            return None
        mean = ops.reduce("mean", total.inputs[0], total["axes"])
    else:
        return None
    for view in reversed(views):
        mean = view.on((mean,))
    return mean


def _values(x: Node) -> Node:
    """In a type that is wide enough for several steps."""
    return x if x.dtype == np.float64 else ops.cast(x, F32)


@converts(*COMPOUND)
def _compound(call: StablehloCall) -> Node:
    _require_one_storage(call, [*call.operand_types, call.result])
    return converted(COMPOUND[call.op](*map(_values, call.operands)), call.result)


@converts("chlo.square")
def _square(call: StablehloCall) -> Node:
    return wrapped(call.typed(apply("mul", call[0], call[0])), call.result)


@converts("is_finite")
def _is_finite(call: StablehloCall) -> Node:
    return apply("less", apply("abs", _values(call[0])), np.inf)


@converts("clamp")
def _clamp(call: StablehloCall) -> Node:
    low, x, high = call.operands
    if not x.quantized:
        return apply("min", apply("max", x, low), high)
    _require_one_storage(call, [*call.operand_types, call.result])
    # The values between the two steps are not rounded.
    floor = apply("max", *(ops.cast(side, call.result.expressed) for side in (x, low)))
    return converted(apply("min", floor, ops.cast(high, floor.dtype)), call.result)


@converts("compare")
def _compare(call: StablehloCall) -> Node:
    if "TOTALORDER" in call.attributes.get("compare_type", ""):
        raise UnsupportedStablehlo("the total order of floats is not supported")
    return apply(_COMPARISONS[call.attributes["comparison_direction"][-3:-1]], *call.operands)


@converts("select")
def _select(call: StablehloCall) -> Node:
    _require_one_storage(call, [*call.operand_types[1:], call.result])
    return call.typed(apply("where", *call.operands))


@converts("convert")
def _convert(call: StablehloCall) -> Node:
    kind = call.result
    return wrapped(ops.cast(call[0], I32 if kind.bits < 8 else kind.dtype), kind)


@converts("uniform_quantize", "uniform_dequantize")
def _requantize(call: StablehloCall) -> Node:
    return ops.cast(call[0], call.result.dtype, call.result.quantized)


@converts("batch_norm_inference")
def _batch_norm(call: StablehloCall) -> Node:
    x, axis = _values(call[0]), call.attributes["feature_index"]
    shape = ops.put((1,) * x.rank, axis, x.shape[axis])
    scale, offset, mean, variance = (ops.reshape(_values(part), shape) for part in call.operands[1:])
    spread = apply("sqrt", apply("add", variance, call.attributes["epsilon"]))
    normal = apply("div", apply("sub", x, mean), spread)
    return converted(apply("add", apply("mul", normal, scale), offset), call.result)
