"""The ops on bits, written in integer arithmetic, since graphs have no others."""

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import BOOL, I64
from kgen.graph.ir import Node
from kgen.graph.ops import apply
from kgen.graph.stablehlo.call import StablehloCall, codes, converts, uniform_value
from kgen.graph.stablehlo.types import TensorType, UnsupportedStablehlo

_WIDEST = 32  # bits, so that an unsigned value fits the 64 that kernels compute in


def _low_bits(x: Node, bits: int) -> Node:
    """As an int64 that is not negative."""
    return apply("rem", apply("add", apply("rem", ops.cast(x, I64), 2**bits), 2**bits), 2**bits)


def wrapped(x: Node, kind: TensorType) -> Node:
    """Brings an integer into the range of a type of under 8 bits. Wider types wrap by themselves."""
    if kind.bits >= 8 or kind.quantized:
        return x
    half = 2 ** (kind.bits - 1) if kind.dtype.kind == "i" else 0
    return ops.cast(apply("sub", _low_bits(apply("add", ops.cast(x, I64), half), kind.bits), half), kind.dtype)


def _narrowed(x: Node, kind: TensorType) -> Node:
    return wrapped(x, kind) if kind.bits < 8 else ops.cast(x, kind.dtype)


@converts("and", "or", "xor", "not")
def _logic(call: StablehloCall) -> Node:
    kind = call.result
    if kind.dtype == BOOL:
        return apply({"xor": "not_equal"}.get(call.op, call.op), *call.operands)
    if call.op == "not":
        return apply("sub", -1 if kind.dtype.kind == "i" else 2**kind.bits - 1, call[0])
    for x, other in (call.operands, call.operands[::-1]) if call.op == "and" else ():
        mask = uniform_value(other)
        if isinstance(mask, int) and 0 <= mask < 2**_WIDEST and mask & (mask + 1) == 0 and x.shape == other.shape:
            return ops.cast(_low_bits(x, mask.bit_length()), kind.dtype)
    raise UnsupportedStablehlo("on integers, only `and` with a constant mask of low bits is supported")


@converts("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(call: StablehloCall) -> Node:
    kind, amount = call.result, uniform_value(call[1])
    if not isinstance(amount, int) or kind.bits > _WIDEST:
        raise UnsupportedStablehlo(f"only shifts by a constant, of up to {_WIDEST} bits, are supported")
    amount = amount if 0 <= amount < kind.bits else kind.bits
    x = _low_bits(call[0], kind.bits)
    if call.op == "shift_left":
        return _narrowed(apply("mul", x, 2**amount), kind)
    shifted = apply("div", x, 2**amount)
    if call.op == "shift_right_arithmetic":
        filled = apply("sub", shifted, 2 ** (kind.bits - amount)) if amount < kind.bits else -1
        shifted = apply("where", apply("less", x, 2 ** (kind.bits - 1)), shifted, filled)
    return _narrowed(shifted, kind)


def _as_integer(kind: TensorType) -> TensorType:
    return TensorType((), kind.element if "int" in kind.element.name else np.dtype(f"i{kind.element.itemsize}"))


@converts("bitcast_convert")
def _bitcast(call: StablehloCall) -> Node:
    """Between widths, the narrow elements lie along a last axis, with the lowest bits first."""
    x, source, kind = call[0], call.operand_types[0], call.result
    if (source.dtype == BOOL) != (kind.dtype == BOOL):
        raise UnsupportedStablehlo("the bits of booleans cannot be read as another type")
    if source.bits == kind.bits and (kind.bits >= 8 or source.element == kind.element):
        return ops.bitcast(x, kind.dtype, kind.quantized)
    if max(source.bits, kind.bits) > _WIDEST:
        raise UnsupportedStablehlo(f"a change of width is supported up to {_WIDEST} bits")
    x = _low_bits(ops.bitcast(codes(x), _as_integer(source).dtype), source.bits)
    narrow, wide = sorted((source.bits, kind.bits))
    weights = ops.constant(2 ** np.arange(0, wide, narrow), I64)
    if source.bits > kind.bits:
        x = apply("div", ops.reshape(x, (*x.shape, 1)), weights)
    elif source.bits < kind.bits:
        x = ops.reshape(ops.reduce("sum", apply("mul", x, weights), [x.rank - 1]), x.shape[:-1])
    return ops.bitcast(_narrowed(x, _as_integer(kind)), kind.dtype, kind.quantized)
