"""Reads and writes the `compute` of activations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kgen.ir.compute import CODE_TYPES, INT8, NAMED, ROW, Compute
from kgen.ir.op import Tensor
from kgen.ops.rules import Refusal
from kgen.ops.schema import ComputeSpec, dtype_named
from kgen.spec.document import Keys, brief
from kgen.spec.format import Format

COMPUTE_BLOCKS = range(32, 257)
_FLOAT_BLOCKS = range(16, 257, 16)
FP8_BLOCK = 128


def compute_blocks(formats: Sequence[Format], blocks: range = COMPUTE_BLOCKS) -> list[int]:
    """The lengths that a block of activations may have, beside weights in all these formats."""
    return [block for block in blocks if all(block % f.weights == 0 or f.weights % block == 0 for f in formats)]


def read_compute(keys: Keys, tensor: Tensor, spec: ComputeSpec, formats: list[Format]) -> Tensor:
    """`formats` are those of the weights."""
    name = str(dtype_named(spec.dtype) or spec.dtype.lower())
    if name not in CODE_TYPES and name not in NAMED:
        known = ", ".join([*CODE_TYPES, *NAMED])
        raise Refusal(keys, f"activations can be quantized to {known}, not {brief(spec.dtype)}. Or remove `compute`")
    compute, usual = NAMED.get(name) or (Compute(name), FP8_BLOCK)
    compute = replace(compute, scale=spec.scale or compute.scale)
    compute = replace(compute, row_scale=compute.row_scale if spec.row_scale is None else spec.row_scale)
    if compute.codes == INT8.codes and (compute != INT8 or spec.block == "row"):
        raise Refusal(keys, "i8 activations have an f32 scale for each block. Give only `dtype` and a length")
    if compute.row_scale and compute.scale != "e4m3":
        raise Refusal((*keys, "row_scale"), "only e4m3 scales need one more for the row. Set this to false")
    if spec.block == "row":
        return replace(tensor, compute_block=ROW, compute=compute)
    blocks = COMPUTE_BLOCKS if compute == INT8 else _FLOAT_BLOCKS
    legal = compute_blocks(formats, blocks)
    block = spec.block if spec.block is not None or compute == INT8 else usual
    if block is None and legal:
        block = min(legal, key=lambda block: abs(block - min((fmt.weights for fmt in formats), default=1)))
    if block not in legal:
        problem = f"a block has {blocks[0]} to {blocks[-1]} activations"
        problem += f" in steps of {blocks.step}" * (blocks.step > 1)
        for fmt in formats:
            problem += f", and is a multiple or a divisor of the {fmt.weights} weights in a block of {fmt.name}"
        if formats:
            problem += f". Use one of: {', '.join(map(str, legal[:12]))}" if legal else ". None is, so remove `compute`"
        raise Refusal((*keys, "block"), problem)
    return replace(tensor, compute_block=block, compute=compute)


def written_compute(tensor: Tensor) -> dict[str, Any]:
    compute = tensor.compute
    data = {"dtype": compute.codes, "block": "row" if tensor.compute_block == ROW else tensor.compute_block}
    return data if compute == INT8 else data | {"scale": compute.scale, "row_scale": compute.row_scale}
