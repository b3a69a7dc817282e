"""The layers around anything but a GEMM: reductions, pools, gathers, dynamic quantization and plain maps."""

from collections.abc import Container, Sequence
from dataclasses import replace

from kgen.graph import ops
from kgen.graph.ir import Node
from kgen.graph.lowering.fusion import Fusion, call, dtype_of
from kgen.graph.lowering.gemms import SPATIAL
from kgen.graph.lowering.layer import Frame, FusedLayer, Result, decline
from kgen.graph.lowering.statics import Statics
from kgen.ir.op import Grid, Op, Tensor
from kgen.ops.rules import Refusal, check_primitive
from kgen.spec.dtypes import U8
from kgen.spec.expr import Expr

_REDUCTIONS = {"max": "amax", "min": "amin", "layer": "layer_norm", "rms": "rms_norm"}


def described(layer: FusedLayer) -> FusedLayer:
    op = layer.op
    if op.is_integer:
        return replace(layer, precision="integer")
    reads, writes = (tensor.dtype.is_integer or tensor.dtype.is_fp8 for tensor in (op.x, op.output))
    if (reads and writes) or all(node.op in ("quantize", "dequantize") for node in layer.nodes):
        return replace(layer, precision="codes")
    end = "its result is" if reads else "its input is" if writes else "its input and its result are"
    return replace(layer, reason=f"{end} not quantized")


def reduction_call(node: Node, value: Expr) -> Expr:
    return call(_REDUCTIONS.get(node["kind"], node["kind"]), value, *([node["epsilon"]] if node.op == "norm" else []))


def map_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    frame = Frame.of(members[-1].shape)
    return described(Fusion(members, frame, statics, stored).layer("map", frame.layout(members[-1])))


def lookup_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    """A map that must stay whole. If its grids are too many to be inputs, they are numbers in a kernel of its own."""
    try:
        return map_layer(members, statics, stored)
    except Refusal:
        frame = Frame.of(members[-1].shape)
        fusion = Fusion(members, frame, statics, stored)
        fusion.has_literal_grids = True
        return described(fusion.layer("map", frame.layout(members[-1])))


def gather_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    anchor = members[0]
    (table, indices), axis = anchor.inputs, anchor["axis"]
    fusion = Fusion(members, Frame.of(anchor.shape), statics, stored)
    names = tuple(fusion.frame.runs)
    layout = (*names[:axis], "V", *names[axis + indices.rank :])
    fusion.terms[anchor] = fusion.read(table, "x", Frame.of(table.shape, layout), layout)
    fusion.add(Tensor("indices", dtype_of(indices), names[axis : axis + indices.rank], indexes="V"), indices)
    return described(fusion.layer("map"))


def reduce_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    """Members may also come before the anchor."""
    anchor = next(node for node in members if "axes" in node.attrs)
    x, axes = anchor.inputs[0], anchor["axes"]
    outer = (axis for axis in range(x.rank) if axis == axes[0] or (axis not in axes and x.shape[axis] != 1))
    runs = {("R" if axis in axes else f"A{axis}"): (axes if axis in axes else (axis,)) for axis in outer}
    fusion = Fusion(members, Frame(x.shape, runs), statics, stored)
    value = fusion.term(x) if x in members else fusion.read(x, "x", layout=tuple(runs))
    fusion.tensors.sort(key=lambda tensor: -len(tensor.layout))
    fusion.terms[anchor] = reduction_call(anchor, value)
    layout = tuple(name for name in runs if name != "R" or anchor.op != "reduce")
    return described(fusion.layer("reduce", layout, ("R",)))


def pool_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    anchor = members[0]
    if anchor.rank > 2 + len(SPATIAL):
        raise decline(f"a pool has at most {len(SPATIAL)} spatial axes")
    x, layout = anchor.inputs[0], ("B", *SPATIAL[2 - anchor.rank :], "C")
    if x.op == "dequantize" and any(size != 1 for part in x.inputs[1:] for size in part.shape[1:-1]):
        stored = {x}  # a kernel takes no grid that varies along the window, so the values are computed first
    fusion = Fusion(members, Frame.of(anchor.shape, layout), statics, stored)
    fusion.terms[anchor] = reduction_call(anchor, fusion.read(x, "x", Frame.of(x.shape, layout), layout))
    attributes = {key: setting for key, setting in anchor.attrs.items() if key != "kind"}
    return described(fusion.layer("pool", over=layout[1:-1], attributes=attributes))


def dynamic_layer(x: Node, readers: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    """One call for the range of `x`, its grid, and its codes on that grid."""
    found = {node.op: node for node in readers if node.op.startswith("dynamic_")}
    scale, zero_point = (found.get(node.op, node) for node in ops.dynamic_grid(x))
    usual = ops.quantize(x, scale, zero_point)
    codes = next((node for node in readers if (node.inputs, node.attrs) == (usual.inputs, usual.attrs)), usual)
    fusion = Fusion([codes], Frame(x.shape, {"R": range(x.rank)}), statics, stored)
    value = fusion.read(x, "x", layout=("R",))
    output = Tensor("y", U8, ("R",), Grid(U8.low, U8.high, dynamic=True))
    op = Op("reduce", "reduce", tuple(fusion.tensors), (output,), (value,), over=("R",))
    check_primitive(op)
    results = Result(codes, fusion.frame.sizes(("R",))), Result(scale, ()), Result(zero_point, ())
    slots = (slot.name for slot in op.output_slots)
    nodes = tuple(sorted((scale, zero_point, codes), key=lambda node: node.name is None))
    return FusedLayer(op, nodes, fusion.operands, dict(zip(slots, results, strict=True)), precision="codes")
