"""What ONNX Runtime's optimizers make of GEMMs with their activations, and of BERT's embeddings."""

from dataclasses import replace
from functools import partial, reduce

from kgen.graph import ops
from kgen.graph.elementwise import I32
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, converts
from kgen.graph.onnx.indexing import within
from kgen.graph.onnx.layers import matmul
from kgen.graph.onnx.quantized import MICROSOFT
from kgen.graph.ops import apply

DOMAINS = (MICROSOFT,)

# Each with the attributes that `activation_params` holds, in order.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **{"LeakyRelu": ("alpha",), "Elu": ("alpha",), "Selu": ("alpha", "gamma")},
    **{"HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")},
}


def _activated(call: OnnxCall, x: Node, attributes: dict[str, float]) -> Node:
    name = call.choice("activation", (*_ACTIVATIONS, ""), "")
    return replace(call, attributes=attributes, read_attributes=set()).as_op(name, x) if name else x


@converts("FusedConv", domains=DOMAINS)
def _conv(call: OnnxCall) -> Node:
    y = call.as_op("Conv", call[0], call[1], call.optional(2))
    names, values = _ACTIVATIONS.get(call.get("activation", ""), ()), call.get("activation_params", ())
    ops.require(len(values) >= len(names), f"its activation needs {len(names)} activation_params")
    return _activated(call, apply("add", y, call[3]) if call.optional(3) else y, dict(zip(names, values, strict=False)))


@converts("FusedGemm", domains=DOMAINS)
def _gemm(call: OnnxCall) -> Node:
    settings = {name: call.get(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")}
    y = call.as_op("Gemm", call[0], call[1], call.optional(2))
    return _activated(call, y, {name: value for name, value in settings.items() if value is not None})


@converts("FusedMatMul", "TransposeMatMul", domains=DOMAINS)
def _matmul(call: OnnxCall) -> Node:
    operands = []
    for x, side in ((call[0], "A"), (call[1], "B")):
        order = list(range(x.rank))
        if call.get(f"transBatch{side}", 0):  # the first axis holds the rows
            order = [*order[1:-1], 0, order[-1]]
        if call.get(f"trans{side}", 0):
            order[-2:] = order[:-3:-1]
        operands.append(ops.transpose(x, order))
    return ops.narrowed(apply("mul", ops.widened(matmul(*operands)), call.get("alpha", 1.0)), call[0].dtype)


@converts("EmbedLayerNormalization", "QEmbedLayerNormalization", domains=DOMAINS)
def _embeddings(call: OnnxCall) -> list[Node]:
    """The second output counts each sequence's tokens, and the third is the sum that was normalized."""
    call.ignore("mask_index_type")
    ids, is_quantized = call[0], call.op.startswith("Q")
    ops.require(ids.rank == 2, f"{ids.type} is not a batch of sequences")
    ops.require(bool(call.optional(1)) == bool(call.optional(4)), "segment ids and their table come together")

    def values(index: int) -> Node:
        if not is_quantized:
            return call[index]
        return ops.dequantize(call[index], *(ops.reshape(call[index + offset], ()) for offset in (6, 11)))

    positions = (None if is_quantized else call.optional(8)) or ops.counting(ids.shape, 1)
    lookups = [(2, ids), (3, positions), *([(4, call[1])] if call.optional(1) else [])]
    rows = (ops.gather(values(index), within(places, call[index].shape[0])) for index, places in lookups)
    total = reduce(partial(apply, "add"), map(ops.widened, rows))
    y = apply("mul", ops.norm("layer", total, [2], call.get("epsilon", 1e-12)), ops.widened(values(5)))
    y = apply("add", y, ops.widened(values(6)))
    mask = call.optional(7) or ops.broadcast(ops.constant(0, I32), ids.shape)
    lengths = ops.reshape(ops.reduce("sum", ops.cast(apply("equal", mask, 1), I32), [1]), ids.shape[:1])
    dtype = values(2).dtype
    return [ops.narrowed(y, dtype), lengths, ops.narrowed(total, dtype)]
