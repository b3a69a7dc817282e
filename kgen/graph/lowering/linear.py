"""The layers of GEMMs by weights that stay as they are stored: linear layers, gated ones, and experts."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from kgen.graph import ops
from kgen.graph.elementwise import is_float
from kgen.graph.ir import Node
from kgen.graph.lowering.fusion import Fusion, dtype_of
from kgen.graph.lowering.layer import Frame, FusedLayer, decline
from kgen.graph.lowering.statics import Statics
from kgen.graph.weights import LazyWeights
from kgen.ir.axes import matrix_form
from kgen.ir.fused import Fuses, fused_form
from kgen.ir.op import ACC, Tensor
from kgen.ops.compute import read_compute
from kgen.ops.schema import ComputeSpec
from kgen.spec.dtypes import FLOATS
from kgen.spec.expr import Name
from kgen.spec.format import Format


def is_linear(node: Node) -> bool:
    """Whether it is `ops.experts`, or `ops.linear` of `ops.weights`."""
    if node.op != "dot" or node.inputs[1].op != "weights":
        return node.op == "experts"
    left, right, out = ops.axes_of(node["formula"])
    return len(right) == 2 and (left, out) == (out[:-1] + right[1], out[:-1] + right[0]) and is_float(node.dtype)


def shared_operands(node: Node) -> tuple[Any, ...]:
    """What linear nodes must agree in to read one x."""
    x, _, *ids = node.inputs
    return node.op, x, *ids, str(node.attrs.get("compute"))


def linear_layer(members: Sequence[Node], statics: Statics, stored: Container[Node], fuses: Fuses) -> FusedLayer:
    """Of one or more linear nodes with `shared_operands`, and the elementwise nodes that join them."""
    anchors = [node for node in members if is_linear(node)]
    first, (x, _, *ids) = anchors[0], anchors[0].inputs
    rows = {"M": (0,), "S": (1,)} if ids else {"M": range(first.rank - 1)}
    fusion = Fusion(members, Frame(first.shape, {**rows, "N": (first.rank - 1,)}), statics, stored)
    weights = {f"w{number or ''}": _weights(node.inputs[1], statics) for number, node in enumerate(anchors)}

    source = fusion.source_of(x) if is_float(fusion.source_of(x).dtype) else x
    activations = Tensor("x", dtype_of(source), ("M", "S", "K") if ids and x.rank == 3 else ("M", "K"))
    if activations.dtype not in FLOATS:
        raise decline(f"weights as they are stored multiply f32, f16 or bf16, not {activations.dtype}")
    if compute := first.attrs.get("compute"):
        spec = ComputeSpec.model_validate({"dtype": compute} if isinstance(compute, str) else dict(compute))
        formats = [each.encoding for each in weights.values() if isinstance(each.encoding, Format)]
        activations = read_compute(("compute",), activations, spec, formats)
    fusion.add(activations, source if ids else ops.reshape(source, (*fusion.frame.sizes(["M"]), x.shape[-1])))
    for node, (name, each) in zip(anchors, weights.items(), strict=True):
        fusion.add(each.tensor(name, ("E", "N", "K")[not ids :]))
        fusion.terms[node] = Name(name) if len(anchors) > 1 else ACC
    if ids:
        fusion.add(Tensor("ids", dtype_of(ids[0]), ("M", "S"), indexes="E"), ids[0])

    layer = fusion.layer("contraction", weight_count=len(anchors), weights=weights, is_dense=True)
    op = replace(layer.op, name="experts" if ids else "matmul")
    if not (matrix_form(op) or fused_form(op)):
        raise decline("the GEMM of dense matrices has no such epilogue")
    if (op.is_fused or op.x.computes_floats) and not fuses(op):
        raise decline(f"this target has no kernel for {'experts' if ids else 'a GEMM'} of these types")
    return replace(layer, op=op, precision=described(weights.values()))


def described(weights: Iterable[LazyWeights]) -> str:
    return f"{' and '.join(dict.fromkeys(map(str, weights)))} weights"


def _weights(node: Node, statics: Statics) -> LazyWeights:
    if node.op == "weights":
        return node["weights"]
    if not statics.is_fixed(node) or dtype_of(node) not in FLOATS:
        raise decline("the weights of experts are constant, and in a format or a float type")
    return LazyWeights(dtype_of(node), tuple(map(int, node.shape)), lambda: statics.value(node))  # type: ignore[arg-type]
