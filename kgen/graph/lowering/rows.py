"""The layers around row functions, formats and scatters.

A run of them is one layer, with the norms and elementwise nodes between them. So a head's norm, RoPE, a Hadamard
rotation and the write to a cache are one pass over the head.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from kgen.graph import ops
from kgen.graph.elementwise import ELEMENTWISE
from kgen.graph.ir import Node
from kgen.graph.lowering.anchors import described, reduction_call
from kgen.graph.lowering.fusion import Fusion, call, dtype_of
from kgen.graph.lowering.layer import Frame, FusedLayer, Result, decline
from kgen.graph.lowering.statics import Statics
from kgen.ir.axes import reductions_in
from kgen.ir.op import EncodedPart, Op, Tensor
from kgen.spec.dtypes import F32, I32, U8
from kgen.spec.expr import Binary, Expr, Name

SELECTIONS = ("top_k", "arg_top_k")
STORES = ("encode", "scatter")
ROW_NODES = ("rope", "hadamard", *SELECTIONS, *STORES)


def is_along_rows(node: Node) -> bool:
    """Whether it is a norm or a softmax along the last axis."""
    return node.op in ("norm", "softmax") and node["axes"] == (node.rank - 1,)


def main_operand(node: Node, statics: Statics) -> Node:
    if node.op not in ELEMENTWISE:
        return node.inputs[0]
    return min(node.inputs, key=lambda x: (x.shape != node.shape, not statics.is_live(x), x.op not in ROW_NODES))


class _RowFusion(Fusion):
    def _expression(self, node: Node) -> Expr:
        if node.op in ELEMENTWISE:
            return super()._expression(node)
        x = self.term(node.inputs[0])
        match node.op:
            case "rope":
                pairs = f"R{len(self.tensors)}"
                tables = [self._table(table, pairs) for table in node.inputs[1:]]
                return call("rope_interleaved" if node["interleaved"] else "rope", x, *tables)
            case "hadamard":
                return call("hadamard", x, node["block"])
            case "top_k" | "arg_top_k":
                return call(node.op if node["largest"] else node.op.replace("top", "bottom"), x)
            case "encode":
                return x
            case "scatter" if node["reduction"] in ("min", "max"):
                return call(node["reduction"], Name("y"), x)
            case "scatter":
                return Binary("+" if node["reduction"] == "add" else "*", Name("y"), x) if node["reduction"] else x
        return reduction_call(node, x)

    def _table(self, table: Node, pairs: str) -> Name:
        table = self.source_of(table)
        kept = {name: size for name, size in zip(self.frame.runs, table.shape[:-1], strict=False) if size != 1}
        tensor = Tensor(f"in{len(self.tensors)}", dtype_of(table), (*kept, pairs))
        return self.add(tensor, ops.reshape(table, (*kept.values(), table.shape[-1])))


def row_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    """Each member reads the one before it. The first is not elementwise."""
    x, root, by_op = members[0].inputs[0], members[-1], {node.op: node for node in members}
    _check_widths(members)
    encode, scatter = by_op.get("encode"), by_op.get("scatter")
    computed = members[: members.index(encode) + 1] if encode else members
    fusion = _RowFusion(computed, Frame.of(x.shape), statics, stored)
    layout = names = tuple(fusion.frame.runs)
    fusion.terms[x] = fusion.read(x, "x", layout=names)
    expression = fusion.term(computed[-1])
    selection = next((node for node in members if node.op in SELECTIONS), None)
    if encode or selection:
        layout = (*names[:-1], "K")
    if scatter:
        _, indices, fusion.operands["y"] = scatter.inputs
        fusion.add(Tensor("indices", dtype_of(indices), names[: indices.rank], indexes="V"), indices)
        layout = ("V", *layout[indices.rank :])
    over = names[-1:] if encode or reductions_in(expression) else ()
    kind, output = "reduce" if over else "map", Tensor("y", dtype_of(root), layout)
    op = Op("scatter" if scatter else kind, kind, tuple(fusion.tensors), (output,), (expression,), over=over)  # type: ignore[arg-type]
    encodes = EncodedPart(encode["format"], encode["part"]) if encode else None
    op = replace(op, is_integer=fusion.is_integer, encodes=encodes)
    fusion.check(op)
    attributes: Mapping[str, object] = {"k": selection.shape[-1]} if selection else {}
    return described(FusedLayer(op, tuple(members), fusion.operands, {"y": Result(root, root.shape)}, attributes))


def _check_widths(members: Sequence[Node]) -> None:
    """A kernel changes the length of its rows once, and reads no other rows from there on."""
    changes = [place for place, node in enumerate(members) if node.op in (*SELECTIONS, "encode")]
    for node in members[changes[0] + 1 :] if changes else ():
        others = [x for x in node.inputs if x not in members] if node.op in ELEMENTWISE else []
        is_store = node.op == "scatter" and not node["reduction"]
        may_follow = is_store or (members[changes[0]].op != "encode" and node.op not in ROW_NODES)
        if not may_follow or any(x.shape[-1:] not in ((), (1,)) for x in others):
            raise decline("the rows have changed their length")


def decode_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    node, *followers = members
    if followers:
        raise decline("a decode has no fusion")
    frame = Frame(node.shape, {"N": range(node.rank - 1), "K": (node.rank - 1,)})
    rows, columns = frame.sizes(("N", "K"))
    w, y = Tensor("w", U8, ("N", "K"), node["format"]), Tensor("y", F32, ("N", "K"))
    operands = {slot.name: ops.reshape(x, (rows, x.shape[-1])) for slot, x in zip(w.parts, node.inputs, strict=True)}
    op, results = Op("decode", "map", (w,), (y,), (Name(w.name),)), {"y": Result(node, (rows, columns))}
    return FusedLayer(op, (node,), operands, results, is_dense=True, precision="codes")


def shared_rows_layer(members: Sequence[Node], statics: Statics, stored: Container[Node]) -> FusedLayer:
    """Its op is a gather from the values of the weights, which a backend need not hold."""
    node, *followers = members
    if followers:
        raise decline("a gather from packed weights has no fusion")
    table, rows = node.inputs
    inputs = Tensor("x", F32, ("V", "K")), Tensor("rows", I32, ("M",), indexes="V")
    op = Op("shared_rows", "map", inputs, (Tensor("y", F32, ("M", "K")),), (Name("x"),))
    results, weights = {"y": Result(node, node.shape)}, {"x": table["weights"]}
    return FusedLayer(op, (node,), {"rows": rows}, results, weights=weights, is_dense=True, precision="codes")
