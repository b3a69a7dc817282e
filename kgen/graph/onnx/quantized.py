"""ONNX's quantization ops. The QLinear and Integer forms are built from quantize, dequantize and center."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, U8, is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.arithmetic import before_saturation, to_fp4
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, converts
from kgen.graph.onnx.files import dtype_of, held
from kgen.graph.onnx.layers import matmul
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import fixed

MICROSOFT = "com.microsoft"


def along(parameter: Node, x: Node, axis: int) -> Node:
    """A scale or zero point for the whole of `x` or for each index along `axis`, shaped to broadcast."""
    if parameter.is_scalar:
        return ops.reshape(parameter, ())
    fits = parameter.rank == 1 and dims.same(parameter.shape[0], x.shape[axis])
    ops.require(fits, f"the scale or zero point, {parameter.type}, does not fit axis {axis} of {x.type}")
    return ops.reshape(parameter, ops.put((1,) * x.rank, axis % x.rank, x.shape[axis]))


def in_blocks(function: Callable[..., Node], x: Node, axis: int, block: int, *parameters: Node) -> Node:
    """Applies `function` to `x` with `axis` split into blocks, and to parameters that have one entry for each."""
    length = x.shape[axis]
    count = (length + block - 1) // block
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    for parameter in parameters:
        fits = parameter.is_scalar or dims.same_shape(parameter.shape, (*before, count, *after))
        ops.require(fits, f"the scale or zero point, {parameter.type}, does not fit blocks of {block} of {x.type}")
    block = block if count != 1 else fixed(length)
    padded = ops.pad(x, ops.constant(0, x.dtype), ops.put([(0, 0)] * x.rank, axis, (0, count * block - length)))
    shaped = (ops.reshape(p, () if p.is_scalar else (*before, count, 1, *after)) for p in parameters)
    result = function(ops.reshape(padded, (*before, count, block, *after)), *shaped)
    return ops.narrow(ops.reshape(result, padded.shape), axis, 0, length)


def _on_grid(call: OnnxCall, function: Callable[..., Node], zero_point: Node) -> Node:
    x, scale = call[0], call[1]
    if scale.is_scalar and zero_point.is_scalar:
        call.ignore("axis", "block_size")
        return function(x, ops.reshape(scale, ()), ops.reshape(zero_point, ()))
    if block := call.get("block_size", 0):
        return in_blocks(function, x, call.axis(1), block, scale, zero_point)
    return function(x, along(scale, x, call.axis(1)), along(zero_point, x, call.axis(1)))


@converts("QuantizeLinear", domains=("", MICROSOFT))
def _quantize(call: OnnxCall) -> Node:
    given, code = call.optional(2), call.get("output_dtype", 0)
    dtype = call.dtype(given) if given else dtype_of(code) if code else U8
    ops.require(not code or dtype_of(code) == dtype, f"its output_dtype is not that of its zero point, {dtype.name}")
    saturate = bool(call.get("saturate", 1))
    precision = dtype_of(call.get("precision")) if call.get("precision", 0) else call[1].dtype
    if precision == np.float64:
        raise UnsupportedOnnx("a precision of float64 is not supported")

    def quantize(x: Node, scale: Node, zero_point: Node) -> Node:
        if precision.itemsize == 2:
            # The quotient is rounded to that type before it is rounded to a code.
            x, scale = apply("div", ops.cast(x, precision), ops.cast(scale, precision)), ops.constant(1, F32)
        x, scale = ops.cast(x, F32), ops.cast(scale, F32)
        if dtype.name.startswith("float4"):
            return ops.cast(to_fp4(apply("add", apply("div", x, scale), ops.cast(zero_point, F32))), held(dtype))
        x = before_saturation(call, x, dtype)
        integers = None if is_float(held(dtype)) else ml_dtypes.iinfo(dtype)
        bounds = (int(integers.min), int(integers.max)) if integers else None
        return ops.quantize(x, scale, zero_point, bounds, saturate=saturate or bool(integers))

    return call.holding(_on_grid(call, quantize, given or ops.constant(0, held(dtype))), dtype)


@converts("DequantizeLinear", domains=("", MICROSOFT))
def _dequantize(call: OnnxCall) -> Node:
    dtype = dtype_of(call.get("output_dtype")) if call.get("output_dtype", 0) else call[1].dtype
    return _on_grid(
        call,
        lambda codes, scale, zero_point: ops.dequantize(codes, ops.cast(scale, F32), zero_point, dtype),
        zero_point_of(call, 2, call[0]),
    )


@converts("DynamicQuantizeLinear")
def _dynamic(call: OnnxCall) -> list[Node]:
    scale, zero_point = ops.dynamic_grid(call[0])
    return [ops.quantize(call[0], scale, zero_point), scale, zero_point]


def zero_point_of(call: OnnxCall, index: int, codes: Node) -> Node:
    return call.optional(index) or ops.constant(0, codes.dtype)


def laid(parameter: Node, codes: Node, axis: int) -> Node:
    """As `along`; a parameter of a stack of matrices already broadcasts."""
    return parameter if parameter.rank > 1 and not parameter.is_scalar else along(parameter, codes, axis)


def decoded(call: OnnxCall, index: int, axis: int = -1) -> Node:
    """The values of the codes at `index`, which their scale and zero point follow."""
    codes = call[index]
    scale, zero_point = ops.cast(call[index + 1], F32), zero_point_of(call, index + 2, codes)
    return ops.dequantize(codes, laid(scale, codes, axis), laid(zero_point, codes, axis))


def encoded(call: OnnxCall, y: Node, index: int, like: Node, axis: int = -1) -> Node:
    """`y` on the grid whose scale is at `index`."""
    scale, zero_point = ops.cast(call[index], F32), zero_point_of(call, index + 1, like)
    return ops.quantize(y, laid(scale, y, axis), laid(zero_point, y, axis))


def accumulator_bias(bias: Node | None, x_scale: Node, w_scale: Node) -> Node | None:
    if bias is None:
        return None
    scale = apply("mul", ops.reshape(ops.cast(x_scale, F32), ()), ops.cast(w_scale, F32))
    return ops.dequantize(bias, scale, ops.constant(0, bias.dtype))


def centered(call: OnnxCall, index: int, zero_index: int, axis: int) -> Node:
    return ops.center(call[index], laid(zero_point_of(call, zero_index, call[index]), call[index], axis))


@converts("QLinearMatMul")
def _linear_matmul(call: OnnxCall) -> Node:
    return encoded(call, matmul(decoded(call, 0, -2), decoded(call, 3)), 6, call[0], -2)


@converts("MatMulInteger")
def _integer_matmul(call: OnnxCall) -> Node:
    return matmul(centered(call, 0, 2, -2), centered(call, 1, 3, -1))


@converts("QLinearConv")
def _linear_conv(call: OnnxCall) -> Node:
    bias = accumulator_bias(call.optional(8), call[1], call[4])
    return encoded(call, call.as_op("Conv", decoded(call, 0, 1), decoded(call, 3, 0), bias), 6, call[0], 1)


@converts("ConvInteger")
def _integer_conv(call: OnnxCall) -> Node:
    return call.as_op("Conv", centered(call, 0, 2, 1), centered(call, 1, 3, 0))
