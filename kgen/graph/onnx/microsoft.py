"""The ops of the com.microsoft domain that ONNX Runtime's quantizers write."""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import xxhash

from kgen.graph import ops
from kgen.graph.elementwise import F32, U8, is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, axis_in, converts
from kgen.graph.onnx.layers import channels_first, channels_last, matmul
from kgen.graph.onnx.quantized import MICROSOFT, accumulator_bias, decoded, encoded, in_blocks, laid, zero_point_of
from kgen.graph.onnx.stored import GROUPS, int8_compute, nbits_weights, packed_bytes
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import fixed
from kgen.spec.dtypes import BY_NUMPY

DOMAINS = (MICROSOFT,)
_WIDTHS = (2, 4, 8)  # of packed codes, in bits
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level


@converts("QLinearAdd", "QLinearMul", domains=DOMAINS)
def _binary(call: OnnxCall) -> Node:
    return encoded(call, apply(call.op.removeprefix("QLinear").lower(), decoded(call, 0), decoded(call, 3)), 6, call[0])


@converts("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domains=DOMAINS)
@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domains=DOMAINS)
def _unary(call: OnnxCall) -> Node:
    x, last = decoded(call, 0), call.get("channels_last", 0)
    # QLinearSoftmax's axis is the last by default, also for the opsets in which Softmax's is not.
    defaults = {"axis": -1} if call.op == "QLinearSoftmax" else {}
    plain = replace(call, opset=call.get("opset", call.opset), attributes=defaults | call.attributes)
    y = plain.as_op(call.op.removeprefix("QLinear"), channels_first(x) if last else x)
    return encoded(call, channels_last(y) if last else y, 3, call[0])


@converts("QLinearConcat", domains=DOMAINS)
def _concat(call: OnnxCall) -> Node:
    parts = (decoded(call, index) for index in range(2, len(call.inputs), 3))
    return encoded(call, call.as_op("Concat", *parts), 0, call[2])


@converts("QLinearWhere", domains=DOMAINS)
def _where(call: OnnxCall) -> Node:
    return encoded(call, apply("where", call[0], decoded(call, 1), decoded(call, 4)), 7, call[1])


@converts("QGemm", domains=DOMAINS)
def _gemm(call: OnnxCall) -> Node:
    bias = accumulator_bias(call.optional(6), call[1], call[4])
    # The bias is added to the integer sum, so alpha scales it too.
    plain = replace(call, attributes={**call.attributes, "beta": call.get("alpha", 1)})
    y = plain.as_op("Gemm", decoded(call, 0), decoded(call, 3, 0 if call.get("transB", 0) else 1), bias)
    call.ignore(7, 8)  # unless both are given, the result is float
    return encoded(call, y, 7, call[0]) if call.optional(7) and call.optional(8) else y


def _biased(y: Node, bias: Node | None) -> Node:
    return apply("add", y, bias) if bias else y


def _is_grid(scale: Node, codes: Node, summed: int) -> bool:
    """Whether a scale broadcasts against a matrix product's operand, and is the same all along the axis `summed`."""
    sizes = zip(reversed(scale.shape), reversed(ops.put(codes.shape, codes.rank + summed, 1)), strict=False)
    return scale.is_scalar or (1 < codes.rank >= scale.rank and all(n in (1, size) for n, size in sizes))


@converts("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domains=DOMAINS)
def _matmul_to_float(call: OnnxCall) -> Node:
    a, b = call[0], call[1]
    if call.op == "DynamicQuantizeMatMul":
        a_scale, a_zero = ops.dynamic_grid(a)
        a, b_scale, b_zero = ops.quantize(a, a_scale, a_zero), call[2], zero_point_of(call, 3, b)
        bias = call.optional(4)
    else:
        a_scale, b_scale, a_zero, b_zero = call[2], call[3], zero_point_of(call, 4, a), zero_point_of(call, 5, b)
        bias = call.optional(6)
    # ONNX Runtime broadcasts each scale against the result, so a vector has an entry for each of the result's columns.
    # The schema gives a_scale one for each column of A, which is how a vector of another length is taken.
    is_by_depth = a_scale.rank == 1 and b.rank > 1 and not dims.same(a_scale.shape[0], b.shape[-1])
    operands, factors = [], []
    for codes, scale, zero_point, summed in ((a, a_scale, a_zero, -1), (b, b_scale, b_zero, -2)):
        scale = ops.cast(ops.reshape(scale, ()) if scale.is_scalar else scale, F32)
        if not (_is_grid(scale, codes, summed) or (summed == -1 and is_by_depth)):
            factors.append(scale)
            scale = ops.constant(1, F32)
        operands.append(ops.dequantize(codes, scale, laid(zero_point, codes, -1)))
    y = reduce(partial(apply, "mul"), factors, matmul(*operands))
    return ops.narrowed(_biased(y, bias and ops.widened(bias)), b_scale.dtype)


@converts("Gelu", "BiasGelu", "FastGelu", domains=DOMAINS)
def _gelu(call: OnnxCall) -> Node:
    return apply("gelu_tanh" if call.op == "FastGelu" else "gelu", _biased(call[0], call.optional(1)))


@converts("QuickGelu", domains=DOMAINS)
def _quick_gelu(call: OnnxCall) -> Node:
    x = ops.widened(call[0])
    return ops.narrowed(apply("mul", x, apply("sigmoid", apply("mul", x, call.get("alpha", 1.702)))), call[0].dtype)


def _packed(call: OnnxCall, index: int, bits: int, shape: tuple[int, ...]) -> np.ndarray:
    """Codes that are packed low bits first, with each row of `shape` padded to whole bytes."""
    packed, width = packed_bytes(call, index), -(-shape[-1] * bits // 8)
    is_whole = packed.size == math.prod(shape[:-1]) * width
    ops.require(is_whole, f"input {index}, {call[index].type}, does not hold {list(shape)} codes of {bits} bits")
    return packed.reshape(*shape[:-1], width)


def _stored(call: OnnxCall, codes: np.ndarray, bits: int, block: int, depth: int) -> Node | None:
    """As weights in a format, if one has their blocks. The scales are input 2, and any packed zero points input 3."""
    shape, scales, zeros = (len(codes), -(-depth // block)), call.value(call[2]), call.optional(3)
    if block not in GROUPS or scales is None or scales.dtype not in BY_NUMPY or (zeros and call.dtype(zeros) != U8):
        return None
    if not 0 < scales.size == math.prod(shape) == codes.size * 8 // (bits * block):
        return None
    scales, points = scales.reshape(shape), _packed(call, 3, bits, shape) if zeros else None
    arrays = (np.ascontiguousarray(array) for array in (codes, scales, points) if array is not None)
    key = (
        *(xxhash.xxh3_128_intdigest(array.view(np.uint8).data) for array in arrays),
        scales.dtype,
        shape,
        bits,
        depth,
    )
    source = call[1] if call.op == "MatMulNBits" and call[1].is_constant else ops.constant(codes)
    # A tied embedding is held once.
    return call.stored.setdefault(key, nbits_weights(source, scales, points, bits, depth))


def _unpacked(call: OnnxCall, index: int, bits: int, shape: tuple[int, ...]) -> Node:
    packed = _packed(call, index, bits, shape)[..., None]
    codes = (packed >> np.arange(0, 8, bits, dtype=U8)) & np.uint8(2**bits - 1)
    return ops.constant(codes.reshape(*shape[:-1], -1)[..., : shape[-1]].reshape(shape))


@converts("MatMulNBits", domains=DOMAINS)
def _matmul_nbits(call: OnnxCall) -> Node:
    x, depth, count, block = call[0], call.get("K"), call.get("N"), call.get("block_size")
    bits, accuracy = call.choice("bits", _WIDTHS, 4), call.choice("accuracy_level", range(5), 0)
    call.choice("weight_prepacked", (0,), 0)  # the others are layouts of ONNX Runtime's CUDA kernels
    if 0 in call[1].shape:  # an omitted projection
        call.ignore(2, 3, 4)
        return _biased(ops.broadcast(ops.constant(0, x.dtype), (*x.shape[:-1], count)), call.optional(5))
    shape = (count, -(-depth // block))
    packed = _packed(call, 1, bits, (count, shape[1] * block))
    if not call.optional(4) and (w := _stored(call, packed, bits, block, depth)):
        return _biased(ops.linear(x, w, int8_compute(w) if accuracy == _INT8_ACTIVATIONS else None), call.optional(5))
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
    if accuracy == _INT8_ACTIVATIONS:
        y = Node("dot", y.inputs, y.dtype, y.shape, {**y.attrs, "compute": "i8"})
    return _biased(y, call.optional(5))


@converts("GatherBlockQuantized", domains=DOMAINS)
def _gather_blocks(call: OnnxCall) -> Node:
    codes, scale, zero_point = call[0], call[2], zero_point_of(call, 3, call[0])
    axis = axis_in(call.get("quantize_axis", 1), codes.rank)
    call.ignore("bits")  # any other type than uint8 has its own width
    picked = axis_in(call.get("gather_axis", 0), codes.rank)
    if (codes.rank, axis, picked) == (2, 1, 0) and (table := _stored_table(call)):
        return ops.narrowed(ops.gather(table, call[1]), scale.dtype)
    if call.dtype(codes) == U8:
        bits, (*outer, width) = call.choice("bits", _WIDTHS, 4), map(fixed, codes.shape)
        codes = _unpacked(call, 0, bits, (*outer, width * 8 // bits))
        middle = ops.constant(2 ** (bits - 1), U8)
        zero_point = _unpacked(call, 3, bits, tuple(map(fixed, scale.shape))) if call.optional(3) else middle
    block = call.get("block_size", 128) or fixed(codes.shape[axis])
    if is_float(codes.dtype) and scale.rank == codes.rank:  # rows may then share their scales
        scale = ops.broadcast(scale, ops.put(codes.shape, axis, scale.shape[axis]))

    def dequantize(codes: Node, step: Node, zero_point: Node) -> Node:
        return ops.dequantize(codes, ops.cast(step, F32), zero_point, scale.dtype)

    table = in_blocks(dequantize, codes, axis, block, scale, zero_point)
    return ops.gather(table, call[1], picked)


def _stored_table(call: OnnxCall) -> Node | None:
    """An embedding in as few bytes as its file has. Signed codes move up by half their range."""
    codes, block, dtype = call.value(call[0]), call.get("block_size", 128), call.dtype(call[0])
    if codes is None or block not in GROUPS:
        return None
    if dtype == U8:
        bits = call.choice("bits", _WIDTHS, 4)
        return _stored(call, codes, bits, block, codes.shape[1] * 8 // bits)
    if dtype.name != "int4" or codes.shape[1] % block:
        return None
    low, high = codes[:, ::2].view(np.uint8), codes[:, 1::2].view(np.uint8)
    return _stored(call, (low & 15 | high << 4) ^ 0x88, 4, block, codes.shape[1])
