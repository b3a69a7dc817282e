"""The RotaryEmbedding of ONNX, and that of ONNX Runtime."""

from kgen.graph import ops
from kgen.graph.elementwise import I64
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, converts
from kgen.graph.onnx.indexing import within
from kgen.graph.onnx.quantized import MICROSOFT
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import Dim


def split_heads(x: Node, heads: Dim) -> Node:
    """[B, T, H * D] as [B, T, H, D]."""
    fits = x.rank == 3 and dims.assume(heads - 1, ">=") and dims.same(x.shape[2] % heads, 0)
    ops.require(fits, f"{x.type} is not a batch of sequences of {heads} heads")
    return ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def swap_heads(x: Node) -> Node:
    """[B, H, T, D] as [B, T, H, D], or back."""
    return ops.transpose(x, (0, 2, 1, 3))


def angles_at(positions: Node, *tables: Node) -> list[Node]:
    ops.require(all(table.rank == 2 for table in tables), f"{tables[0].type} is not a table of positions by pairs")
    return [ops.gather(table, within(positions, table.shape[0])) for table in tables]


def _turned(call: OnnxCall, heads: Dim, tables: list[Node], width: Dim) -> Node:
    """The first `width` columns of each head are turned, or all if that is 0."""
    x = swap_heads(call[0]) if call[0].rank == 4 else split_heads(call[0], heads)
    ops.require(all(table.rank == 3 for table in tables), f"{tables[0].type} has no angles for each position")
    cos, sin = (ops.narrow(table, 2, 0, (width or x.shape[3]) // 2) for table in tables)
    y = ops.rope(x, cos, sin, bool(call.get("interleaved", 0)))
    return swap_heads(y) if call[0].rank == 4 else ops.reshape(y, call[0].shape)


@converts("RotaryEmbedding")
def _rotary(call: OnnxCall) -> Node:
    tables = angles_at(call[3], call[1], call[2]) if call.optional(3) else [call[1], call[2]]
    return _turned(call, call.get("num_heads", 0), tables, call.get("rotary_embedding_dim", 0))


@converts("RotaryEmbedding", domains=(MICROSOFT,))
def _runtime_rotary(call: OnnxCall) -> Node:
    call.choice("scale", (1.0,), 1.0)
    call.ignore("is_packed_batching")  # it only lets a sequence be longer than the tables
    x, positions, width = call[0], ops.cast(call[1], I64), call.get("rotary_embedding_dim", 0)
    if positions.rank < 2:  # that of the first token
        positions = apply("add", ops.counting((1, x.shape[-2]), 1), ops.reshape(positions, ()))
    width, heads = width or 2 * call[2].shape[-1], call.get("num_heads", 0)
    return _turned(call, heads or x.shape[-1] // width, angles_at(positions, call[2], call[3]), width)
