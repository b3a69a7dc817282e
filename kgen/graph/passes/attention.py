"""Finds attention that an exporter spelled out: softmax(scale * q k + masks) v.

The fused op hides a key whose mask is -inf, even if it holds NaN, and gives zeros for a row with no key left. Plain
arithmetic gives NaN for both. So the op gets a mask, and sometimes a correction, under which it does the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from kgen.errors import ModelError
from kgen.graph import ops
from kgen.graph.elementwise import F32, limits
from kgen.graph.grids import is_zero
from kgen.graph.ir import Graph, Node
from kgen.graph.known import Known
from kgen.graph.ops import apply
from kgen.graph.rewrite import rewrite_counting
from kgen.ir.dims import Shape
from kgen.spec.dtypes import BY_NUMPY, FLOATS

_WIDEST_HEAD = 256  # that every target has a kernel for
_LONGEST = 10  # nodes between a dot and its softmax
_HIDING = -1e9  # a fill from here down leaves a key no weight beside any score
_LOWEST = limits(F32)[0]
_SWAP = (0, 2, 1, 3)


@dataclass(frozen=True)
class _Scores:
    """softcap(scale * dot), and then each step: an addition, or a fill of all but the places that a condition keeps."""

    dot: Node
    scale: float = 1.0
    softcap: float = 0.0
    steps: tuple[tuple[Node, float | None], ...] = ()
    shapes: tuple[Shape, ...] = ()  # that it has had


def fuse_attention(graph: Graph) -> Graph:
    known = Known()
    return rewrite_counting(graph, lambda node, shared: _Match(known, shared).fused(node) if node.op == "dot" else None)


def _is_float(x: Node) -> bool:
    return BY_NUMPY.get(x.dtype) in FLOATS


def _keeps_matrices(x: Node) -> bool:
    """Whether it is a cast between floats, or a reshape of the batch axes alone."""
    if x.op == "reshape":
        return x.shape[-2:] == x.inputs[0].shape[-2:] and x.inputs[0].rank in (3, 4)
    return x.op == "cast" and _is_float(x) and _is_float(x.inputs[0])


def _ordered(x: Node, letters: str, wanted: str) -> Node:
    """With an axis for each of `wanted`, of size 1 where it has none."""
    order = [letters.index(letter) for letter in wanted if letter in letters]
    is_swap = order == [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    shape = [x.shape[letters.index(letter)] if letter in letters else 1 for letter in wanted]
    if is_swap and _keeps_matrices(x) and x.op == "reshape" and (inner := x.inputs[0]).op == "transpose":
        x, order = inner, [*range(inner.rank - 2), inner.rank - 1, inner.rank - 2]
    if x.op == "transpose":
        x, order = x.inputs[0], [x["order"][axis] for axis in order]
    return _reshaped(ops.transpose(x, order), tuple(shape))


def _reshaped(x: Node, shape: Shape) -> Node:
    return ops.reshape(x.inputs[0] if x.op == "reshape" else x, shape)


def _unrepeated(x: Node) -> Node:
    """[B, Hkv, S, D], of heads that were each repeated for a group of queries."""
    wide = x.inputs[0] if x.op == "reshape" else x
    if wide.op == "broadcast" and wide.rank == 5 and (wide.shape[0], *wide.shape[3:]) == (x.shape[0], *x.shape[2:]):
        own = wide.inputs[0].shape
        if own[2] == 1 and all(size != 1 or whole == 1 for size, whole in zip(own[3:], wide.shape[3:], strict=True)):
            return _reshaped(wide.inputs[0], (*own[:2], *own[3:]))
    return x


class _Match:
    def __init__(self, known: Known, shared: Callable[[Node], bool]) -> None:
        self.known, self.shared = known, shared

    def number(self, x: Node) -> float | None:
        """Exporters compute a scale from a shape, and broadcast a fill."""
        x = x.inputs[0] if x.op == "broadcast" else x
        try:
            return float(self.known(x).item()) if x.is_scalar else None
        except (ModelError, TypeError):
            return None

    def factor(self, x: Node) -> tuple[Node, float] | None:
        """Of a product with a number."""
        pairs = {"mul": (x.inputs, x.inputs[::-1]), "div": (x.inputs,)}.get(x.op, ())
        for source, other in pairs:
            if source.shape == x.shape and (value := self.number(other)) and math.isfinite(value):
                return source, value if x.op == "mul" else 1 / value
        return None

    def scores(self, x: Node, depth: int = 0) -> _Scores | None:
        if depth > _LONGEST or self.shared(x) or x.rank not in (3, 4):
            return None
        if x.op == "dot":
            return _Scores(x, shapes=(x.shape,))

        def before(source: Node) -> _Scores | None:
            is_whole = source.rank == x.rank and all(
                a != 1 or b == 1 for a, b in zip(source.shape, x.shape, strict=True)
            )
            return self.scores(source, depth + 1) if is_whole else None

        if _keeps_matrices(x) and (found := self.scores(x.inputs[0], depth + 1)):
            return replace(found, shapes=(*found.shapes, x.shape))
        if product := self.factor(x):
            source, factor = product
            is_capped = source.op == "tanh" and factor > 0 and not self.shared(source)
            if (found := before(source.inputs[0] if is_capped else source)) and not (found.steps or found.softcap):
                return replace(found, scale=found.scale * factor, softcap=factor * is_capped)
        elif x.op in ("add", "where"):
            for source, other in (x.inputs[-2:], x.inputs[:-3:-1]):
                fill = self.number(other) if x.op == "where" else None
                if (x.op == "add" or (fill or 0) <= _HIDING) and (found := before(source)):
                    kept = x.inputs[0] if x.op == "add" or source is x.inputs[1] else apply("not", x.inputs[0])
                    return replace(found, steps=(*found.steps, (other if x.op == "add" else kept, fill)))
        return None

    def operand(self, x: Node, letters: str, wanted: str) -> tuple[Node, float]:
        scale = 1.0
        while product := self.factor(x):
            x, scale = product[0], scale * product[1]
        return _ordered(x, letters, wanted), scale

    def fused(self, node: Node) -> Node | None:
        (p, v), (left, right, out) = node.inputs, ops.axes_of(node["formula"])
        is_guarded = False
        while p.op != "softmax" and not self.shared(p):
            if _keeps_matrices(p):
                p = p.inputs[0]
            elif _zeroes_nan(p):
                p, is_guarded = p.inputs[2], True
            else:
                return None
        if p.op != "softmax" or (self.shared(p) and not is_guarded) or not _is_float(node):
            return None
        if (p["kind"], p["axes"]) != ("softmax", (p.rank - 1,)) or not (found := self.scores(p.inputs[0])):
            return None
        (q, k), (q_axes, k_axes, axes) = found.dot.inputs, ops.axes_of(found.dot["formula"])
        if axes[-1] in q_axes:
            q, k, q_axes, k_axes = k, q, k_axes, q_axes
        d, n = ("".join(sorted({*own} - {*whole})) for own, whole in ((q_axes, axes), (right, left)))
        fits = (
            len(d) == len(n) == 1 and sorted(q_axes) == sorted(axes[:-1] + d) and sorted(out) == sorted(left[:-1] + n)
        )
        fits = fits and {axes[-1], d} <= {*k_axes} <= {*axes[:-2], axes[-1], d}
        if not (fits and left[-1] in right and left[-2] not in right):
            return None
        q, q_scale = self.operand(q, q_axes, axes[:-1] + d)
        k, k_scale = self.operand(k, k_axes, axes[:-2] + axes[-1] + d)
        v = _ordered(v, right, left[:-2] + left[-1] + n)
        found = replace(found, scale=found.scale * q_scale * k_scale, shapes=(*found.shapes, node.inputs[0].shape))
        if not (y := _attention(q, k, v, found, is_guarded)):
            return None
        y = ops.reshape(ops.narrowed(y, node.dtype), (*node.inputs[0].shape[:-1], v.shape[-1]))
        return ops.reshape(ops.transpose(y, [(left[:-1] + n).index(letter) for letter in out]), node.shape)


def _zeroes_nan(x: Node) -> bool:
    if x.op != "where":
        return False
    test, zero, source = x.inputs
    return test.op == "not_equal" and test.inputs == (source, source) and is_zero(zero) and source.shape == x.shape


def _attention(q: Node, k: Node, v: Node, scores: _Scores, is_guarded: bool) -> Node | None:
    """The operands and the result have their heads before their positions."""
    for x in (q, k, v):
        source = x
        while source.op in ("reshape", "transpose"):
            source = source.inputs[0]
        is_narrow = isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= _WIDEST_HEAD
        if not (_is_float(x) and is_narrow) or source.op in ("constant", "weights", "dequantize") or 0 in x.shape:
            return None
    shapes = (*scores.shapes, *([q.inputs[0].shape] if _keeps_matrices(q) else []))
    leads = {shape[:2] for shape in shapes if len(shape) == 4} or {(q.shape[0], 1)}
    if len(leads) > 1:
        return None
    [lead] = leads

    def with_heads(x: Node) -> Node:
        return _reshaped(x, (*((1, 1) if x.shape[0] == 1 else lead), *x.shape[1:])) if x.rank == 3 else x

    q, k, v = map(with_heads, (q, k, v))
    k, v = pair if (pair := (_unrepeated(k), _unrepeated(v)))[0].shape[1] == pair[1].shape[1] else (k, v)
    heads = next((x.shape[1] for x in (k, v) if x.shape[1] != 1), 1)
    k, v = (ops.broadcast(x, (lead[0], heads, *x.shape[2:])) for x in (k, v))
    steps = [(with_heads(x), fill) for x, fill in scores.steps]
    kept = [x for x, fill in steps if fill is not None]
    is_finite = any(fill is not None and math.isfinite(fill) for _, fill in steps)
    if is_finite and len(steps) > 1:  # a row that is all filled would have weights that no mask can give
        return None
    mask = kept[0] if is_finite else _mask(steps) if steps else None
    queries, keys, values = (ops.transpose(x, _SWAP) for x in (q, k, v))
    try:
        y = ops.attention(queries, keys, values, mask=mask, causal=False, scale=scores.scale, softcap=scores.softcap)
    except ModelError:  # such as a scale that float32 cannot hold
        return None
    if is_guarded or kept:
        y = _with_all_values(y, v, is_guarded, bool(kept), kept[0] if is_finite else None)
    return ops.transpose(y, _SWAP)


def _mask(steps: list[tuple[Node, float | None]]) -> Node:
    """One to add. It is -inf where that replaces the score, and otherwise only where no other number would do."""
    total = ops.constant(np.zeros((1, 1, 1, 1), F32))
    for number, (x, fill) in enumerate(steps):
        if fill is None:
            total = apply("add", total, ops.cast(x, F32)) if number else ops.with_rank(ops.cast(x, F32), 4)
        else:
            total = apply("where", x, total, fill)
    top = ops.reduce("max", total, [3])
    hidden = apply("where", apply("equal", top, -np.inf), np.nan, -np.inf)
    least = apply("where", apply("greater", top, _LOWEST / 2), _LOWEST, hidden)
    mask = apply("where", apply("equal", total, -np.inf), least, total)
    kept = [x for x, fill in steps if fill is not None]
    return apply("where", reduce(partial(apply, "and"), kept), mask, hidden) if kept else mask


def _with_all_values(y: Node, v: Node, is_guarded: bool, hides: bool, kept: Node | None) -> Node:
    """A weight of 0 still spreads the NaN of a value, and a guard has turned weights that are NaN into zeros.

    `kept` is the condition of a finite fill, under which a row with no key left weighs all values alike.
    """
    (batch, queries, heads, size), kv_heads = y.shape, v.shape[1]
    groups = (kv_heads, heads // kv_heads)

    def over_keys(kind: str, values: Node) -> Node:
        return ops.reshape(ops.reduce(kind, values, [2]), (batch, 1, kv_heads, 1, size))

    zeros = over_keys("sum", apply("mul", ops.widened(v), 0))
    x = ops.widened(ops.reshape(y, (batch, queries, *groups, size)))
    x = apply("where", apply("not_equal", x, x), zeros, x) if is_guarded else x
    x = apply("where", apply("equal", apply("abs", x), np.inf), x, apply("add", x, zeros)) if hides else x
    if kept:
        sees = ops.transpose(ops.reduce("max", ops.cast(ops.with_rank(kept, 4), F32), [3]), _SWAP)
        sees = ops.reshape(sees, (*sees.shape[:2], *((1, 1) if sees.shape[2] == 1 else groups), 1))
        x = apply("where", apply("greater", sees, 0), x, over_keys("mean", ops.widened(v)))
    return ops.reshape(ops.narrowed(x, y.dtype), y.shape)
