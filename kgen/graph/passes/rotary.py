"""Finds the rotary embeddings that exporters expand into slices, a concat and products."""

from collections.abc import Iterator

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import ELEMENTWISE, is_float
from kgen.graph.grids import number
from kgen.graph.ir import Node

_DEEPEST = 12  # nodes that a table is followed back through


def rotary(node: Node) -> Node | None:
    """x cos + [-second, first] sin, or [first cos - second sin, second cos + first sin], of the halves of x."""
    if not (is_float(node.dtype) and node.rank > 1 and isinstance(node.shape[-1], int) and node.shape[-1] % 2 == 0):
        return None
    for x, cos, sin in _of_whole_rows(node) if node.op == "add" else _of_halves(node):
        fits = x.shape == node.shape and cos.rank == x.rank and cos.shape == sin.shape
        if fits and 2 * cos.shape[-1] == x.shape[-1]:
            return ops.rope(x, cos, sin)
    return None


def _factors(node: Node) -> list[tuple[Node, ...]]:
    return [node.inputs, node.inputs[::-1]] if node.op == "mul" else []


def _whole(first: Node, second: Node) -> Node | None:
    """The tensor whose rows these are the halves of."""
    if not (first.op == second.op == "slice" and (x := first.inputs[0]) is second.inputs[0]):
        return None
    half, origin = x.shape[-1] // 2, (0,) * (x.rank - 1)
    found = [(part.shape, part["starts"], set(part["steps"])) for part in (first, second)]
    return x if found == [((*x.shape[:-1], half), (*origin, start), {1}) for start in (0, half)] else None


def _halves(node: Node) -> tuple[Node, ...]:
    return node.inputs if node.op == "concat" and (len(node.inputs), node["axis"]) == (2, node.rank - 1) else ()


def _negated(node: Node) -> Node | None:
    return node.inputs[0] if node.op == "neg" else next((a for a, b in _factors(node) if number(b) == -1), None)


def _of_whole_rows(node: Node) -> Iterator[tuple[Node, Node, Node]]:
    for straight, crossed in (node.inputs, node.inputs[::-1]):
        for turned, sin in _factors(crossed):
            halves = _halves(turned)
            x = _whole(halves[1], second) if halves and (second := _negated(halves[0])) else None
            for source, cos in _factors(straight) if x else ():
                if source is x and all(t.shape[-1:] == x.shape[-1:] and _repeats(t) for t in (cos, sin)):
                    cos, sin = (ops.narrow(table, x.rank - 1, 0, x.shape[-1] // 2) for table in (cos, sin))
                    yield x, cos, sin


def _of_halves(node: Node) -> Iterator[tuple[Node, Node, Node]]:
    if [half.op for half in _halves(node)] != ["sub", "add"]:
        return
    difference, total = node.inputs
    for first, cos in _factors(difference.inputs[0]):
        for second, sin in _factors(difference.inputs[1]):
            terms = {frozenset(term.inputs) for term in total.inputs if term.op == "mul"}
            if terms == {frozenset((second, cos)), frozenset((first, sin))} and (x := _whole(first, second)):
                yield x, cos, sin


def _repeats(table: Node, depth: int = 0) -> bool:
    """Whether the second half of each row is plainly the first again."""
    if table.shape[-1:] in ((), (1,)):
        return True
    if table.is_constant:
        first, second = np.split(table.value, 2, -1)
        return np.array_equal(first, second)
    if halves := _halves(table):
        return halves[0] is halves[1]
    last, x = table.rank - 1, table.inputs[0] if table.inputs else table
    keeps_rows = x.shape[-1:] == table.shape[-1:] and (
        table.op in ("reshape", "broadcast")
        or (table.op == "slice" and table["steps"][-1] == 1)
        or (table.op == "transpose" and table["order"][-1] == last)
        or (table.op == "gather" and table["axis"] < x.rank - 1)
    )
    sources = table.inputs if table.op in ELEMENTWISE else (x,) * keeps_rows
    return bool(sources) and depth < _DEEPEST and all(_repeats(source, depth + 1) for source in sources)
