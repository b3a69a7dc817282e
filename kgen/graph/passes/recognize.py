"""Finds the layer norms, RMS norms, softmaxes, GELUs and rotary embeddings that exporters expand into small ops."""

from collections.abc import Iterator

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import FUNCTIONS, is_float
from kgen.graph.evaluate import values_of
from kgen.graph.grids import number
from kgen.graph.ir import Graph, Node
from kgen.graph.passes.rotary import rotary
from kgen.graph.rewrite import rewrite

_SMOOTH = ("add", "mul", "div", "pow", "erf", "tanh")
_LONGEST_GELU = 12  # ops
_PROBES = np.linspace(-6, 6, 49, dtype=np.float32)


def recognize(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if node.op in ("add", "concat"):
            return rotary(node)
        if node.op not in ("mul", "div", "sub") or not is_float(node.dtype):
            return None
        found = _log_softmax(node) if node.op == "sub" else _norm(node) or _softmax(node) or _gelu(node)
        return found if found and found.shape == node.shape else None

    return rewrite(graph, rule)


def _either_way(node: Node) -> Iterator[tuple[Node, Node]]:
    a, b = node.inputs
    yield from ((a, b), (b, a))


def _reduced(node: Node, kind: str) -> tuple[Node, tuple[int, ...]] | None:
    """The operand and the axes of a reduction, also where its axes were dropped and put back."""
    source = node.inputs[0] if node.op in ("reshape", "broadcast") else node
    if node.op == "reshape" and source.shape != node.shape:
        return None
    return (source.inputs[0], source["axes"]) if source.op == "reduce" and source["kind"] == kind else None


def _quotients(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each (a, b) for which the node is a / b or a * (1 / b)."""
    if node.op == "div":
        yield node.inputs[0], node.inputs[1]
        return
    for a, b in _either_way(node):
        if b.op == "div" and number(b.inputs[0]) == 1:
            yield a, b.inputs[1]
        elif b.op == "pow" and number(b.inputs[1]) == -0.5:
            yield a, ops.apply("sqrt", b.inputs[0])


def _norm(node: Node) -> Node | None:
    for x, root in _quotients(node):
        is_root = root.op == "sqrt" or (root.op == "pow" and number(root.inputs[1]) == 0.5)
        if not is_root or root.inputs[0].op != "add":
            continue
        for mean, term in _either_way(root.inputs[0]):
            squares, epsilon = _reduced(mean, "mean"), number(term)
            if squares and epsilon is not None and squares[0].op == "mul" and squares[0].inputs == (x, x):
                axes = squares[1]
                if x.op == "sub" and _reduced(x.inputs[1], "mean") == (x.inputs[0], axes):
                    return ops.norm("layer", x.inputs[0], axes, epsilon)
                return ops.norm("rms", x, axes, epsilon)
    return None


def _softmax(node: Node) -> Node | None:
    for powers, total in _quotients(node):
        summed = _reduced(total, "sum")
        if powers.op == "exp" and summed and summed[0] is powers and len(summed[1]) == 1:
            return ops.softmax(_unshifted(powers.inputs[0], summed[1]), summed[1][0])
    return None


def _log_softmax(node: Node) -> Node | None:
    x, logarithm = node.inputs
    summed = _reduced(logarithm.inputs[0], "sum") if logarithm.op == "log" else None
    if summed and summed[0].op == "exp" and summed[0].inputs == (x,) and len(summed[1]) == 1:
        return ops.softmax(_unshifted(x, summed[1]), summed[1][0], log=True)
    return None


def _unshifted(x: Node, axes: tuple[int, ...]) -> Node:
    """Without the subtraction of its maximum, which a softmax does by itself."""
    return x.inputs[0] if x.op == "sub" and _reduced(x.inputs[1], "max") == (x.inputs[0], axes) else x


def _gelu(node: Node) -> Node | None:
    """Exporters order the factors in many ways. A short smooth function that has GELU's values is GELU."""
    factors = [*node.inputs, *(inner for outer in node.inputs if outer.op in ("mul", "div") for inner in outer.inputs)]
    curves = {inner.op for factor in factors if factor.op == "add" for inner in factor.inputs}
    for name, curve in (("gelu", "erf"), ("gelu_tanh", "tanh")):
        for x in factors if curve in curves else ():
            values = _probe(node, x)
            if values is not None and np.allclose(values, FUNCTIONS[name](_PROBES), rtol=1e-6, atol=1e-6):
                return ops.apply(name, x)
    return None


def _probe(result: Node, x: Node) -> np.ndarray | None:
    """`result` at the probes, if it is a short smooth function of `x` alone."""
    probe = ops.constant(_PROBES)
    budget = iter(range(2 * _LONGEST_GELU))

    def rebuilt(node: Node) -> Node | None:
        if node is x:
            return probe
        if (value := number(node)) is not None:
            return ops.constant(value, probe.dtype)
        if node.op not in _SMOOTH or next(budget, None) is None:
            return None
        operands = [operand for source in node.inputs if (operand := rebuilt(source))]
        return ops.apply(node.op, *operands) if len(operands) == len(node.inputs) else None

    function = rebuilt(result)
    return values_of([function], {}, {})[0] if function else None
