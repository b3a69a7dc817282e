"""The ops of the com.microsoft domain that ONNX Runtime's quantizers write."""

from dataclasses import replace

import numpy as np

from kgen.graph import ops
from kgen.graph.dims import fixed
from kgen.graph.elementwise import F32, U8
from kgen.graph.ir import Node
from kgen.graph.onnx.call import Call, Unsupported, converts
from kgen.graph.onnx.layers import channels_first, channels_last, matmul
from kgen.graph.onnx.quantized import MICROSOFT, accumulator_bias, along, decoded, encoded, in_blocks, zero_point_of
from kgen.graph.ops import apply

DOMAINS = (MICROSOFT,)
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level


@converts("QLinearAdd", "QLinearMul", domains=DOMAINS)
def _binary(call: Call) -> Node:
    return encoded(call, apply(call.op.removeprefix("QLinear").lower(), decoded(call, 0), decoded(call, 3)), 6, call[0])


@converts("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domains=DOMAINS)
@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domains=DOMAINS)
def _unary(call: Call) -> Node:
    x, last = decoded(call, 0), call.get("channels_last", 0)
    plain = replace(call, opset=call.get("opset", call.opset))
    y = plain.as_op(call.op.removeprefix("QLinear"), channels_first(x) if last else x)
    return encoded(call, channels_last(y) if last else y, 3, call[0])


@converts("QLinearConcat", domains=DOMAINS)
def _concat(call: Call) -> Node:
    parts = (decoded(call, index) for index in range(2, len(call.inputs), 3))
    return encoded(call, call.as_op("Concat", *parts), 0, call[2])


@converts("QLinearWhere", domains=DOMAINS)
def _where(call: Call) -> Node:
    return encoded(call, apply("where", call[0], decoded(call, 1), decoded(call, 4)), 7, call[1])


@converts("QGemm", domains=DOMAINS)
def _gemm(call: Call) -> Node:
    bias = accumulator_bias(call.optional(6), call[1], call[4])
    # The bias is added to the integer sum, so alpha scales it too.
    plain = replace(call, attributes={**call.attributes, "beta": call.get("alpha", 1)})
    y = plain.as_op("Gemm", decoded(call, 0), decoded(call, 3, 0 if call.get("transB", 0) else 1), bias)
    return encoded(call, y, 7, call[0]) if call.optional(7) else y


def _biased(y: Node, bias: Node | None) -> Node:
    return apply("add", y, bias) if bias else y


@converts("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domains=DOMAINS)
def _matmul_to_float(call: Call) -> Node:
    a, b = call[0], call[1]
    if call.op == "DynamicQuantizeMatMul":
        grid = ops.dynamic_grid(a)
        x, scale, zero_point, bias = ops.dequantize(ops.quantize(a, *grid), *grid), call[2], 3, 4
    else:
        x = ops.dequantize(a, along(call[2], a, -2), along(zero_point_of(call, 4, a), a, -2))
        scale, zero_point, bias = call[3], 5, 6
    w = ops.dequantize(b, along(scale, b, -1), along(zero_point_of(call, zero_point, b), b, -1))
    return _biased(matmul(x, w), call.optional(bias))


@converts("Gelu", "BiasGelu", "FastGelu", domains=DOMAINS)
def _gelu(call: Call) -> Node:
    return apply("gelu_tanh" if call.op == "FastGelu" else "gelu", _biased(call[0], call.optional(1)))


@converts("QuickGelu", domains=DOMAINS)
def _quick_gelu(call: Call) -> Node:
    return apply("mul", call[0], apply("sigmoid", apply("mul", call[0], call.get("alpha", 1.702))))


def _unpacked(call: Call, index: int, bits: int, shape: tuple[int, ...]) -> Node:
    """Codes that are packed low bits first, with each row of `shape` padded to whole bytes."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"codes of {bits} bits are not supported")
    packed = call.known(call[index]).reshape(*shape[:-1], -1, 1)
    codes = (packed >> np.arange(0, 8, bits, dtype=U8)) & np.uint8(2**bits - 1)
    return ops.constant(codes.reshape(*shape[:-1], -1)[..., : shape[-1]].reshape(shape))


@converts("MatMulNBits", domains=DOMAINS)
def _matmul_nbits(call: Call) -> Node:
    x, depth, count, bits, block = call[0], call.get("K"), call.get("N"), call.get("bits", 4), call.get("block_size")
    shape = (count, -(-depth // block))
    codes = ops.narrow(_unpacked(call, 1, bits, (count, shape[1] * block)), 1, 0, depth)
    scale, given = ops.reshape(ops.cast(call[2], F32), shape), call.optional(3)
    if given is None:
        zero_point = ops.constant(np.full(shape, 2 ** (bits - 1), U8))
    else:
        zero_point = _unpacked(call, 3, bits, shape) if given.dtype == U8 else ops.reshape(ops.cast(given, F32), shape)

    def dequantize(codes: Node, scale: Node, zero_point: Node) -> Node:
        return ops.dequantize(ops.cast(codes, zero_point.dtype), scale, zero_point, x.dtype)

    if groups := call.optional(4):
        groups = ops.narrow(groups, 0, 0, depth)
        w = dequantize(codes, ops.gather(scale, groups, 1), ops.gather(zero_point, groups, 1))
    else:
        w = in_blocks(dequantize, codes, 1, block, scale, zero_point)
    y = matmul(x, ops.transpose(w, (1, 0)))
    if call.get("accuracy_level", 0) == _INT8_ACTIVATIONS:
        y = Node("dot", y.inputs, y.dtype, y.shape, {**y.attrs, "compute": "i8"})
    return _biased(y, call.optional(5))


@converts("GatherBlockQuantized", domains=DOMAINS)
def _gather_blocks(call: Call) -> Node:
    codes, scale, zero_point = call[0], call[2], zero_point_of(call, 3, call[0])
    axis, bits = call.get("quantize_axis", 1) % codes.rank, call.get("bits", 4)
    if call.dtype(codes) == U8:
        *outer, width = map(fixed, codes.shape)
        codes = _unpacked(call, 0, bits, (*outer, width * 8 // bits))
        middle = ops.constant(2 ** (bits - 1), U8)
        zero_point = _unpacked(call, 3, bits, tuple(map(fixed, scale.shape))) if call.optional(3) else middle

    def dequantize(codes: Node, step: Node, zero_point: Node) -> Node:
        return ops.dequantize(codes, ops.cast(step, F32), zero_point, scale.dtype)

    table = in_blocks(dequantize, codes, axis, call.get("block_size", 128), scale, zero_point)
    return ops.gather(table, call[1], call.get("gather_axis", 0) % table.rank)
