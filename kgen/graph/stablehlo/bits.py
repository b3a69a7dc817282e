"""StableHLO's ops on bits, for types of any width."""

import numpy as np

from kgen.graph import bits, ops
from kgen.graph.elementwise import BOOL, I64
from kgen.graph.ir import Node
from kgen.graph.ops import apply
from kgen.graph.stablehlo.call import StablehloCall, codes, converts
from kgen.graph.stablehlo.types import TensorType, UnsupportedStablehlo

_WIDEST = 32  # bits, so that an unsigned value fits the 64 that kernels compute in


def _low_bits(x: Node, width: int) -> Node:
    """As an int64 that is not negative."""
    return apply("bit_and", ops.cast(x, I64), 2**width - 1)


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
        return wrapped(bits.inverted(call[0]), kind)
    return bits.bitwise(call.op, *call.operands)


@converts("shift_left", "shift_right_logical", "shift_right_arithmetic")
def _shift(call: StablehloCall) -> Node:
    return wrapped(bits.shifted(call.op.rpartition("_")[2], call[0], call[1], call.result.bits), call.result)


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
