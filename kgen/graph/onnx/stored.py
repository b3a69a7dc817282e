"""The ops whose weights come as blocks of a format. They stay in that format until a layer packs them."""

import math
from functools import cache, partial
from pathlib import Path

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import F32, U8
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, converts
from kgen.graph.onnx.files import dtype_of
from kgen.graph.onnx.layers import matmul
from kgen.graph.onnx.quantized import MICROSOFT
from kgen.ir.blocks import check_blocks, with_leading_axes
from kgen.ir.dims import fixed, same_shape, volume
from kgen.ir.op import Tensor
from kgen.spec.dtypes import BY_NUMPY
from kgen.spec.format import Blocks, Format, parse_format, read_format
from kgen.spec.format_columns import groups_in_order, with_groups

GROUPS = (256, 128, 64, 32, 16)  # the lengths of blocks that get a format
_GGUF = "q1_0 q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s"
_GGUF += " iq4_nl iq4_xs tq1_0 tq2_0 mxfp4 nvfp4"
# ggml's formats for activations: a block's values, its scale's type, and the bytes before and after its codes.
_WITH_SUMS = {"q8_1": (32, np.float16, 4, 0), "q8_k": (256, np.float32, 4, 32)}
_SYMMETRIC = """
format: matmul_nbits_symmetric
parameters: {{group: 32, bits: 4, scale: f32}}
weights: $group
storage: split
layout:
  - B: u$bits[$group]
  - scales: $scale
value: scales * (B - {middle})
"""


@cache
def _nbits_format(bits: int, group: int, scale: str, has_zero_points: bool) -> Format:
    arguments = {"group": str(group), "bits": str(bits), "scale": scale}
    if has_zero_points:
        return read_format("matmul_nbits", **arguments)
    text = _SYMMETRIC.format(middle=2 ** (bits - 1))
    return parse_format(Path("matmul_nbits_symmetric"), text.encode(), tuple(arguments.items()))


def nbits_weights(codes: Node, scales: np.ndarray, zeros: np.ndarray | None, bits: int, depth: int) -> Node:
    """[..., N, depth], from the arrays of MatMulNBits. The scales are [..., N, blocks], and the codes a constant."""
    group = fixed(volume(codes.shape)) * 8 // (bits * scales.size)
    fmt = _nbits_format(bits, group, BY_NUMPY[scales.dtype].name, zeros is not None)
    leading, rows = scales.shape[:-1], math.prod(scales.shape[:-1])

    def load() -> Blocks:
        arrays = {"B": codes.value.reshape(rows, scales.shape[-1], -1), "scales": scales.reshape(rows, -1)}
        arrays |= {} if zeros is None else {"zero_points": zeros.reshape(rows, -1)}
        blocks = check_blocks(Tensor("w", BY_NUMPY[U8], ("N", "K"), fmt), {"w": arrays})[1]
        return with_leading_axes(with_groups(fmt, blocks, groups_in_order(fmt, depth)), leading)

    return ops.weights(fmt, (*leading, depth), load)


def int8_compute(w: Node) -> tuple[tuple[str, object], ...]:
    """For an `accuracy_level` of 4."""
    return ("dtype", "i8"), ("block", max(min(w["weights"].encoding.weights, 128), 32))


def packed_bytes(call: OnnxCall, index: int) -> np.ndarray:
    if (packed := call[index].value if call[index].is_constant else call.value(call[index])) is None:
        raise UnsupportedOnnx(f"input {index} holds packed codes, and must be a constant")
    ops.require(packed.dtype == U8, f"input {index} holds packed codes, but is {call[index].type}")
    return packed


@converts("MatMulBnb4", domains=(MICROSOFT,))
def _matmul_bnb4(call: OnnxCall) -> Node:
    """Its blocks run on from row to row."""
    call.ignore("training_mode")
    count, depth, block = call.get("N"), call.get("K"), call.get("block_size")
    levels, codes = ("fp4", "nf4")[call.choice("quant_type", (0, 1), 1)], packed_bytes(call, 1).ravel()
    if (scales := call.value(call[2])) is None:
        raise UnsupportedOnnx("input 2 holds the scales of packed codes, and must be a constant")
    ops.require(block >= 16 and not block & (block - 1), f"block_size is {block}, not a power of two from 16")
    fits = (codes.size, scales.size) == (-(-count * depth // 2), -(-count * depth // block))
    ops.require(fits and codes.size, f"{call[1].type} and {call[2].type} do not hold {count} by {depth} weights")
    group = next((group for group in GROUPS if block % group == depth % group == 0), None)
    fmt = read_format("bnb_4bit", group=group or 16, levels=levels)
    shape = (count, depth) if group else (1, scales.size * block)

    def load() -> dict[str, np.ndarray]:
        weight = codes if group else np.pad(codes, (0, shape[1] // 2 - codes.size))
        absmax = np.repeat(scales.ravel().astype(F32), block // fmt.weights)[: math.prod(shape) // fmt.weights]
        return {"weight": weight.reshape(shape[0], -1), "absmax": absmax.reshape(shape[0], -1)}

    w = ops.weights(fmt, shape, load)
    if group and call.get("transB", 1):
        return ops.linear(call[0], w)
    w = ops.narrowed(ops.reshape(ops.narrow(w, 1, 0, count * depth // shape[0]), (count, depth)), call[0].dtype)
    return matmul(call[0], ops.transpose(w, (1, 0)) if call.get("transB", 1) else w)


@converts("DequantizePacked")
def _dequantize_packed(call: OnnxCall) -> Node:
    name = call.choice("format", [f"gguf:{name}" for name in (*_GGUF.split(), *_WITH_SUMS)], "").removeprefix("gguf:")
    shape, dtype = call.get("shape"), dtype_of(call.get("output_dtype", 1))
    if name in _WITH_SUMS:
        count, scale_type, before, after = _WITH_SUMS[name]
        size = before + count + after
    else:
        fmt = read_format(name)
        count, size = fmt.weights, fmt.parts[0].block_bytes
    ops.require(shape and min(shape) >= 0 and shape[-1] % count == 0, f"the rows of {shape} are not blocks of {count}")
    blocks = math.prod(shape) // count
    fits = call[0].dtype == U8 and same_shape(call[0].shape, (blocks * size,))
    ops.require(fits, f"{call[0].type} is not the {blocks * size} bytes of {shape} in {name}")
    if not blocks:
        return ops.constant(np.zeros(shape, dtype))
    if name in _WITH_SUMS:
        rows = packed_bytes(call, 0).reshape(blocks, size)
        scales = rows[:, : np.dtype(scale_type).itemsize].copy().view(scale_type).astype(F32)
        codes = ops.constant(rows[:, before : before + count].view(np.int8))
        values = ops.reshape(ops.dequantize(codes, ops.constant(scales), ops.constant(0, np.int8)), shape)
    elif (packed := call.value(call[0])) is not None:
        values = ops.weights(fmt, shape, partial(packed.reshape, *shape[:-1], -1))
    else:
        values = ops.decoded(fmt, [ops.reshape(call[0], (*shape[:-1], shape[-1] // count * size))], shape[-1])
    return ops.narrowed(values, dtype)
