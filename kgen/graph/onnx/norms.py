"""ONNX's softmaxes and normalizations."""

from collections.abc import Sequence

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, axis_in, converts
from kgen.graph.onnx.files import dtype_of
from kgen.graph.onnx.layers import per_channel
from kgen.graph.onnx.quantized import MICROSOFT
from kgen.graph.ops import apply
from kgen.ir.dims import volume


@converts("Softmax", "LogSoftmax")
def _softmax(call: OnnxCall) -> Node:
    x, axis = call[0], call.axis(-1 if call.opset >= 13 else 1)
    if call.opset < 13:
        x = ops.reshape(x, (*x.shape[:axis], volume(x.shape[axis:])))
    return ops.reshape(ops.softmax(x, axis, log=call.op == "LogSoftmax"), call[0].shape)


@converts("BatchNormalization")
def _batch_norm(call: OnnxCall) -> Node:
    call.choice("training_mode", (0,), 0)
    call.ignore("momentum")
    x = ops.widened(call[0])
    # Without `spatial`, each element of an image has statistics of its own.
    shape = x.shape[1:2] + (1,) * (x.rank - 2) if call.get("spatial", 1) else x.shape[1:]
    parts = (ops.cast(ops.widened(call[index]), x.dtype) for index in range(1, 5))
    gain, bias, mean, variance = (ops.reshape(part, shape) for part in parts)
    factor = apply("div", gain, apply("sqrt", apply("add", variance, call.get("epsilon", 1e-5))))
    y = apply("add", apply("mul", x, factor), apply("sub", bias, apply("mul", mean, factor)))
    return ops.narrowed(y, call[0].dtype)


def _stash_type(call: OnnxCall) -> np.dtype:
    """The least precision that statistics must have. Kernels keep them in float32."""
    dtype = dtype_of(call.get("stash_type", 1))
    if not is_float(dtype) or dtype.itemsize > max(F32.itemsize, call[0].dtype.itemsize):
        raise UnsupportedOnnx(f"a stash_type of {dtype.name} is not supported")
    return dtype


def _variance(centred: Node, axes: Sequence[int]) -> Node:
    return ops.reduce("mean", apply("mul", centred, centred), axes)


def _statistics(kind: str, x: Node, axes: Sequence[int], epsilon: float) -> tuple[Node, Node]:
    """The mean, and 1 over the deviation."""
    mean = ops.reduce("mean", x, axes)
    variance = _variance(apply("sub", x, mean) if kind == "layer" else x, axes)
    return mean, apply("div", 1, apply("sqrt", apply("add", variance, epsilon)))


@converts("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(call: OnnxCall) -> list[Node]:
    x, epsilon, stash = call[0], call.get("epsilon", 1e-5), _stash_type(call)
    kind, axes = "layer" if call.op == "LayerNormalization" else "rms", range(call.axis(-1), x.rank)
    y = apply("mul", ops.cast(ops.norm(kind, x, axes, epsilon), call[1].dtype), call[1])
    y = apply("add", y, call[2]) if call.optional(2) else y
    mean, inverse = (ops.cast(part, stash) for part in _statistics(kind, ops.widened(x), axes, epsilon))
    return [y, mean, inverse] if kind == "layer" else [y, inverse]


@converts("InstanceNormalization", "GroupNormalization")
def _group_norm(call: OnnxCall) -> Node:
    _stash_type(call)
    x = call[0]
    groups = call.get("num_groups", x.shape[1])
    is_grouped = groups == x.shape[1] and x.rank > 2
    grouped = x if is_grouped else ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = ops.norm("layer", grouped, range(2, grouped.rank), call.get("epsilon", 1e-5))
    if call[1].shape != (groups,):
        y = ops.reshape(y, x.shape)
    y = apply("add", apply("mul", y, per_channel(call[1], y.rank)), per_channel(call[2], y.rank))
    return ops.reshape(y, x.shape)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(call: OnnxCall) -> Node:
    x = ops.widened(call[0])
    axes = [axis_in(axis, x.rank) for axis in call.get("axes", (0, 2, 3)) or range(x.rank)]
    centred = apply("sub", x, ops.reduce("mean", x, axes))
    deviation = apply("add", apply("sqrt", _variance(centred, axes)), call.get("epsilon", 1e-9))
    return ops.narrowed(apply("div", centred, deviation), call[0].dtype)


@converts("LpNormalization")
def _lp_norm(call: OnnxCall) -> Node:
    x, squared = ops.widened(call[0]), call.choice("p", (1, 2), 2) == 2
    total = ops.reduce("sum", apply("mul", x, x) if squared else apply("abs", x), [call.axis(-1)])
    y = apply("where", apply("equal", total, 0), 0, apply("div", x, apply("sqrt", total) if squared else total))
    return ops.narrowed(y, call[0].dtype)


@converts("LRN")
def _local_response_norm(call: OnnxCall) -> Node:
    x, size = ops.widened(call[0]), call.get("size")
    ops.require(x.rank >= 2 and size > 0, f"{x.type} has no channels, or size is not positive")
    squares = ops.reshape(apply("mul", x, x), (*x.shape[:2], volume(x.shape[2:])))
    total = ops.reshape(ops.pool("sum", squares, [size], padding=[((size - 1) // 2, size // 2)]), x.shape)
    base = apply("add", apply("mul", total, call.get("alpha", 1e-4) / size), call.get("bias", 1.0))
    return ops.narrowed(apply("div", x, apply("pow", base, call.get("beta", 0.75))), call[0].dtype)


@converts("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domains=(MICROSOFT,))
def _skip_norm(call: OnnxCall) -> list[Node]:
    """The last output is the sum that was normalized."""
    is_rms = "Simplified" in call.op
    shift, bias = (None, call.optional(3)) if is_rms else (call.optional(3), call.optional(4))
    x = apply("add", ops.widened(call[0]), ops.widened(call[1]))
    x = apply("add", x, ops.widened(bias)) if bias else x
    epsilon, axes = call.get("epsilon", 1e-12), [x.rank - 1]
    y = apply("mul", ops.norm("rms" if is_rms else "layer", x, axes, epsilon), ops.widened(call[2]))
    y = apply("add", y, ops.widened(shift)) if shift else y
    mean, inverse = _statistics("rms" if is_rms else "layer", x, axes, epsilon)
    return [ops.narrowed(y, call[0].dtype), mean, inverse, ops.narrowed(x, call[0].dtype)]
