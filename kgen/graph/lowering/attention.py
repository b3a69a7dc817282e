"""The layer of an attention node."""

from collections.abc import Container, Sequence

from kgen.graph.attention import SETTINGS
from kgen.graph.ir import Node
from kgen.graph.lowering.layer import FusedLayer, Result, decline
from kgen.graph.lowering.statics import Statics
from kgen.ir.attention import caches, kernel_slots


def attention_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    anchor, *followers = members
    if followers:
        raise decline("attention has no fusion")
    op = anchor["op"]
    operands = dict(zip((slot.name for slot in kernel_slots(op)), anchor.inputs, strict=False))
    attributes = {name: anchor[name] for name in SETTINGS if name in anchor.attrs}
    held = dict.fromkeys(cache.format.name if cache.format else cache.dtype.name for cache in caches(op))
    precision = "int8" if op.x.compute_block else f"{' and '.join(held)} cache" if op.formatted else "float"
    reason = "its keys and values are not quantized" * (not op.formatted)
    results = {op.output.name: Result(anchor, anchor.shape)}
    return FusedLayer(op, (anchor,), operands, results, attributes, precision=precision, reason=reason)
