"""Mixtures of experts: ONNX's GroupedMatMul, and ONNX Runtime's MoE and QMoE."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, U8
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, converts
from kgen.graph.onnx.indexing import flat_index, within
from kgen.graph.onnx.quantized import MICROSOFT
from kgen.graph.onnx.stored import GROUPS, int8_compute, nbits_weights, packed_bytes
from kgen.graph.ops import apply
from kgen.ir.dims import fixed, volume

_WIDTHS = (2, 4, 8)
_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "relu": lambda x: apply("max", x, 0),
    "relu2": lambda x: apply("mul", apply("max", x, 0), apply("max", x, 0)),
    **dict.fromkeys(("gelu", "geglu"), partial(apply, "gelu_tanh")),
    "silu": lambda x: apply("mul", x, apply("sigmoid", x)),
    "identity": lambda x: x,
}
_ALL = slice(None)


def _biased(y: Node, bias: Node | None, ids: Node) -> Node:
    return apply("add", y, ops.gather(ops.cast(bias, y.dtype), ids)) if bias else y


@converts("GroupedMatMul")
def _grouped_matmul(call: OnnxCall) -> Node:
    w = call[1] if call.get("transB", 0) else ops.transpose(call[1], (0, 2, 1))
    return _biased(ops.experts(call[0], w, call[2]), call.optional(3), call[2])


def _rows(x: Node, rows: slice) -> Node:
    """Of each expert."""
    taken = range(fixed(x.shape[1]))[rows]
    return ops.narrow(x, 1, taken.start, len(taken), taken.step)


def _quantized_weights(call: OnnxCall, number: int, rows: slice) -> Node:
    bits = call.choice(f"fc{number}_expert_weight_bits", _WIDTHS, call.choice("expert_weight_bits", _WIDTHS, 4))
    codes, scales = packed_bytes(call, 3 * number - 1), call.value(call[3 * number])
    if scales is None:
        raise UnsupportedOnnx(f"input {3 * number} holds the scales of packed codes, and must be a constant")
    (experts, count, width), zeros = codes.shape, None
    depth, scales = width * 8 // bits, scales.reshape(experts, count, -1)
    block = call.get("block_size", 0) if scales.shape[2] > 1 else depth
    ops.require(block * scales.shape[2] == depth, f"{call[3 * number].type} has no scale for each block of {block}")
    shifts = np.arange(0, 8, bits, dtype=U8)
    if given := call.optional(10 + number):
        packed = packed_bytes(call, 10 + number).reshape(experts, count if given.rank == 3 else 1, -1, 1)
        zeros = ((packed >> shifts) & np.uint8(2**bits - 1)).reshape(*packed.shape[:2], -1)
        zeros = zeros[..., : scales[0].size // packed.shape[1]].reshape(scales.shape)
    # A longer block, such as a whole row, is several of the format's with one scale.
    group = next((group for group in GROUPS if block % group == 0), GROUPS[-1])
    ops.require(block % group == 0 or block == depth, f"block_size is {block}, not a power of two from 16")
    blocks = -(-depth // group)
    scales, owners = scales[:, rows], np.arange(blocks) * group // block
    if zeros is not None:
        zeros = np.pad(zeros[:, rows][..., owners], ((0, 0), (0, 0), (0, -blocks % len(shifts))))
        zeros = np.bitwise_or.reduce(zeros.reshape(*zeros.shape[:2], -1, len(shifts)) << shifts, -1)
    codes, missing = codes[:, rows], blocks * group * bits // 8 - width
    codes = np.pad(codes, ((0, 0), (0, 0), (0, missing))) if missing else codes
    return nbits_weights(ops.constant(codes), scales[..., owners], zeros, bits, depth)


def _swiglu(call: OnnxCall, gate: Node, up: Node) -> Node:
    limit, alpha = call.get("swiglu_limit", np.inf), call.get("activation_alpha", 1.0)
    is_after = call.get("swiglu_limit_after_activation", 0)
    if limit < np.inf:
        gate, up = gate if is_after else apply("min", gate, limit), apply("max", apply("min", up, limit), -limit)
    gate = apply("mul", gate, apply("sigmoid", apply("mul", gate, alpha)))
    gate = apply("min", gate, limit) if is_after and limit < np.inf else gate
    return apply("mul", gate, apply("add", up, beta) if (beta := call.get("activation_beta", 0.0)) else up)


def _routed(call: OnnxCall) -> tuple[Node, Node]:
    """The shares [T, S] of the experts that each token gets, and their ids."""
    call.choice("use_sparse_mixer", (0,), 0)
    normalizes = bool(call.get("normalize_routing_weights", 0))
    shares, ids = ops.route(ops.widened(call[1]), call.get("k", 1), normalizes)
    if call.op == "QMoE" and (given := call.optional(14)):
        places = flat_index(given.shape, [ops.counting(ids.shape, 0), within(ids, given.shape[1])])
        shares = ops.gather(ops.reshape(ops.widened(given), (volume(given.shape),)), places)
        shares = apply("div", shares, ops.reduce("sum", shares, [1])) if normalizes else shares
    return shares, ids


@converts("MoE", "QMoE", domains=(MICROSOFT,))
def _mixture(call: OnnxCall) -> Node:
    is_quantized = call.op == "QMoE"
    step = 3 if is_quantized else 2  # inputs for each matrix
    if is_quantized:
        call.choice("quant_type", ("int",), "int")
        call.choice("weights_prepacked", (-1, 0), 0)  # on a processor both mean plain rows
        call.ignore("fc3_expert_weight_bits", "block_size")
    is_int8 = is_quantized and call.get("accuracy_level", 0) == 4
    shares, ids = _routed(call)

    def projected(x: Node, number: int, rows: slice = _ALL) -> Node:
        w = _quantized_weights(call, number, rows) if is_quantized else _rows(call[2 * number], rows)
        bias = call.optional(step * number + 1)
        return _biased(ops.experts(x, w, ids, int8_compute(w) if is_int8 else None), bias and _rows(bias, rows), ids)

    x = ops.cast(ops.reshape(call[0], (volume(call[0].shape[:-1]), call[0].shape[-1])), F32)
    name = call.choice("activation_type", (*_ACTIVATIONS, "swiglu"), "relu")
    fusion, half = call.choice("swiglu_fusion", range(3), 0), fixed(call[2].shape[1]) // 2
    call.ignore("activation_alpha", "activation_beta", "swiglu_limit", "swiglu_limit_after_activation")  # but in SwiGLU
    if call.optional(2 + 2 * step):
        gate, up = projected(x, 1), projected(x, 3)
    elif name.endswith("glu"):
        halves = (slice(half), slice(half, None)) if fusion == 2 else (slice(0, None, 2), slice(1, None, 2))
        gate, up = (projected(x, 1, rows) for rows in halves)
    else:
        gate, up = projected(x, 1), None
    if up and name == "swiglu":
        inner = _swiglu(call, gate, up)
    else:
        inner = apply("mul", _ACTIVATIONS[name](gate), up) if up else _ACTIVATIONS[name](gate)
    terms = apply("mul", projected(inner, 2), ops.reshape(shares, (*ids.shape, 1)))
    return ops.narrowed(ops.reshape(ops.reduce("sum", terms, [1]), call[0].shape), call[0].dtype)
