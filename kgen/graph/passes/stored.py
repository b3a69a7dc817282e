"""Gives GEMMs their weights as they are stored, and takes apart the experts whose weights are no constants."""

from functools import partial

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import I64, is_float
from kgen.graph.ir import Graph, Node
from kgen.graph.lowering.statics import Statics
from kgen.graph.lowering.weights import FormatWeights, packed
from kgen.graph.ops import apply
from kgen.graph.rewrite import rewrite
from kgen.ir.blocks import with_leading_axes
from kgen.ir.dims import volume


def read_stored_weights(graph: Graph) -> Graph:
    statics = Statics()

    def rule(node: Node) -> Node | None:
        return _linear(node) if node.op == "dot" else _experts(node, statics) if node.op == "experts" else None

    return rewrite(graph, rule)


def _unrounded(w: Node) -> Node:
    """A kernel decodes weights to float32."""
    return w.inputs[0] if w.op == "cast" and "implicit" in w.attrs and w.inputs[0].op == "weights" else w


def _linear(dot: Node) -> Node | None:
    (x, w), (left, right, out) = dot.inputs, ops.axes_of(dot["formula"])
    if w.op == "transpose":
        w, right = w.inputs[0], right[::-1]
    w = _unrounded(w)
    is_linear = w.op == "weights" and len(right) == 2 and (left, out) == (out[:-1] + right[1], out[:-1] + right[0])
    return ops.linear(x, w, dot.attrs.get("compute")) if is_linear else None


def _experts(node: Node, statics: Statics) -> Node | None:
    x, w, ids = node.inputs
    if (w := _unrounded(w)).op == "weights":
        return node.on((x, w, ids))
    if not (statics.is_fixed(w) and is_float(w.dtype) and volume(w.shape)):
        return _picked_from_all(x, w, ids)
    if (coded := statics.coded(w)) and coded.scale:
        shape = coded.codes.value.shape
        found = packed(*(np.broadcast_to(part.value, shape).reshape(-1, shape[-1]) for part in coded if part))
        if isinstance(found, FormatWeights):
            load = partial(with_leading_axes, found.arrays, shape[:-1])
            return node.on((x, ops.weights(found.format, shape, load), ids))
    return None


def _picked_from_all(x: Node, w: Node, ids: Node) -> Node:
    count = w.shape[0]
    sums = ops.dot(x, ops.cast(w, x.dtype), "tk,enk->ten" if x.rank == 2 else "tsk,enk->tsen")
    rows = ops.reshape(ops.iota(volume(x.shape[:-1])), (*x.shape[:-1], 1)[:2])
    ids = ops.cast(ids, I64)  # a negative one is out of range, as is the count
    checked = ops.gather(ops.iota(count), apply("where", apply("less", ids, 0), ops.sizes(count), ids))
    places = apply("add", apply("mul", rows, ops.sizes(count)), checked)
    return ops.gather(ops.reshape(sums, (volume(sums.shape[:-1]), w.shape[1])), places)
