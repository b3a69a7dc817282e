"""Writes elementwise nodes as an op's fusion, and collects the tensors that it reads."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kgen.graph import ops
from kgen.graph.elementwise import BOOL, F32, is_float
from kgen.graph.grids import is_same, is_zero, number
from kgen.graph.ir import Node
from kgen.graph.lowering.arithmetic import WRAPPING, is_integer, is_widening
from kgen.graph.lowering.layer import Frame, FusedLayer, Result, decline
from kgen.graph.lowering.statics import Coded, Statics
from kgen.ir.op import Grid, Kind, Op, Tensor
from kgen.ops.rules import check_primitive
from kgen.ops.schema import MAX_INPUTS
from kgen.spec.dtypes import BY_NUMPY, DType
from kgen.spec.expr import Binary, Call, Expr, Name, Number, children

MAX_TERMS = 160  # of a fusion written out as a tree

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_RENAMED = {
    **{"and": "min", "or": "max", "round_half_even": "round", "round_toward_zero": "trunc"},
    **{"round_floor": "floor", "round_ceil": "ceil"},
}
Layout = tuple[str, ...]


def dtype_of(node: Node) -> DType:
    if node.dtype not in BY_NUMPY:
        raise decline(f"no kernel takes tensors of type {node.dtype.name}")
    return BY_NUMPY[node.dtype]


def call(function: str, *arguments: Expr | float) -> Call:
    return Call(function, tuple(a if isinstance(a, Expr) else Number(float(a)) for a in arguments))


def is_usable(scale: Node | None) -> bool:
    """Whether a grid may have this scale."""
    return scale is None or not scale.is_constant or bool((np.isfinite(scale.value) & (scale.value != 0)).all())


class Fusion:
    """One attempt at a layer of `members`, of which the last is the result.

    A dequantize or a widening cast before them is read through, unless it is in `stored`, so it costs no pass.
    """

    def __init__(self, members: Sequence[Node], frame: Frame, statics: Statics, stored: Container[Node]) -> None:
        self.members, self.frame, self.statics, self._stored = members, frame, statics, stored
        kinds = {is_integer(node) for node in members} - {None}
        if len(kinds) > 1:
            raise decline("integer and float arithmetic do not share a kernel")
        self.is_integer = kinds == {True}
        self.has_literal_grids = False
        self.tensors: list[Tensor] = []
        self.operands: dict[str, Node] = {}
        self.terms: dict[Node, Expr] = {}

    def add(self, tensor: Tensor, *nodes: Node | None) -> Name:
        """An input, with a node for it and for each slot that its grid might have: the scale and the zero point."""
        self.tensors.append(tensor)
        self._bind(tensor, *nodes)
        return Name(tensor.name)

    def _bind(self, tensor: Tensor, *nodes: Node | None) -> None:
        for slot, node in zip((tensor.slot, tensor.scale, tensor.zero_point), nodes, strict=False):
            if slot and node:
                self.operands[slot.name] = node

    def _grid(self, coded: Coded, frame: Frame, axes: Layout | None = None) -> tuple[Grid, Node | None, Node]:
        dtype, scale = dtype_of(coded.codes), coded.scale or ops.constant(1, F32)
        axes = frame.varying(scale, coded.zero_point) if axes is None else axes
        grid = Grid(dtype.low, dtype.high, symmetric=is_zero(coded.zero_point), axes=axes, scaled=not self.is_integer)
        return grid, frame.fit(scale, axes), frame.fit(coded.zero_point, axes)

    def add_coded(self, name: str, coded: Coded, frame: Frame, layout: Layout, axes: Layout | None = None) -> Name:
        grid, scale, zero_point = self._grid(coded, frame, axes)
        tensor = Tensor(name, dtype_of(coded.codes), layout, grid)
        return self.add(tensor, frame.fit(coded.codes, layout), scale, zero_point)

    def codes_of(self, node: Node) -> Coded | None:
        """Those that a live tensor is dequantized from."""
        if node.op not in ("dequantize", "center") or node in self._stored or not self.statics.is_live(node):
            return None
        codes, *grid = node.inputs
        coded = Coded(codes, grid[0] if node.op == "dequantize" else None, grid[-1])
        return coded if codes.shape == node.shape and is_usable(coded.scale) and codes.dtype.itemsize <= 4 else None

    def source_of(self, node: Node) -> Node:
        """What a load converts to `node`."""
        is_load = node.op == "cast" and node not in self._stored and is_widening(node) and self.statics.is_live(node)
        return node.inputs[0] if is_load else node

    def read(self, node: Node, name: str = "", frame: Frame | None = None, layout: Layout | None = None) -> Name:
        """Makes `node` an input."""
        frame, name = frame or self.frame, name or f"in{len(self.tensors)}"
        if layout is None:
            layout = frame.layout(node)
        if node.op == "dequantize" and (coded := self.codes_of(node)):
            return self.add_coded(name, coded, frame, layout)
        node = self.source_of(node)
        return self.add(Tensor(name, dtype_of(node), layout), frame.fit(node, layout))

    def term(self, node: Node) -> Expr:
        if node not in self.terms:
            is_decoded = node.op == "dequantize" and set(node.inputs).isdisjoint(self.members) and self.codes_of(node)
            if node in self.members and not is_decoded:
                self.terms[node] = self._wrapped(node, self._expression(node))
            elif node in self.statics.parameters and not self.has_literal_grids:
                self.terms[node] = self.read(node)
            elif (value := number(node)) is not None and abs(value) < (2**53 if self.is_integer else math.inf):
                self.terms[node] = Number(float(value))
            else:
                self.terms[node] = self.read(node)
        return self.terms[node]

    def _parameter(self, node: Node) -> Expr:
        """Of a grid. It is an input even if it is a constant, so that layers which differ only in it share a kernel."""
        return self.read(node) if node.is_constant and not self.has_literal_grids else self.term(node)

    def _expression(self, node: Node) -> Expr:
        x = node.inputs[0]
        match node.op:
            case "quantize":
                return self._quantized(node)
            case "dequantize" | "center":
                steps = self._round_trip(x, node.inputs[-1]) or self._shifted("-", self.term(x), node.inputs[-1])
                return steps if node.op == "center" else Binary("*", steps, self._parameter(node.inputs[1]))
            case "cast" if node.dtype == BOOL:
                return call("not_equal", self.term(x), 0)
            case "cast":
                return call("trunc", self.term(x)) if is_float(x.dtype) and not is_float(node.dtype) else self.term(x)
            case "not":
                return Binary("-", Number(1.0), self.term(x))
            case "not_equal" if node.inputs[1] is x and is_float(x.dtype):
                return call("isnan", self.term(x))
            case "mul" if (
                node.inputs[1].op == "sigmoid" and node.inputs[1] in self.members and node.inputs[1].inputs == (x,)
            ):
                return call("silu", self.term(x))
        sources = node.inputs
        if node.op in ("add", "mul"):  # one order for both, so that more layers share a kernel
            sources = tuple(sorted(sources, key=lambda source: source not in self.members))
        terms = [self.term(source) for source in sources]
        if node.op in _OPERATORS:
            return Binary(_OPERATORS[node.op], *terms)
        return call(_RENAMED.get(node.op, node.op), *terms)

    def _wrapped(self, node: Node, term: Expr) -> Expr:
        """An integer result as its type holds it. The store does that for the last."""
        bits = 8 * node.dtype.itemsize
        if not self.is_integer or node is self.members[-1] or bits == 64 or node.dtype == BOOL:
            return term
        if node.op not in WRAPPING or (node.op == "cast" and is_widening(node)):
            return term
        if node.dtype.kind == "u":
            return call("mod", term, 2**bits)
        return call("shift_right", call("shift_left", term, 64 - bits), 64 - bits)

    def _shifted(self, operator: str, term: Expr, zero_point: Node) -> Expr:
        return term if is_zero(zero_point) else Binary(operator, term, self._parameter(zero_point))

    def _steps(self, quantize: Node) -> Expr:
        return Binary("/", self.term(quantize.inputs[0]), self._parameter(quantize.inputs[1]))

    def _round_trip(self, codes: Node, zero_point: Node) -> Expr | None:
        """codes - zero_point, in few steps, for the usual quantize within this layer."""
        if codes.op != "quantize" or codes not in self.members or codes.dtype.itemsize > 2:
            return None
        is_plain = codes["rounding"] == "half_even" and (is_zero(zero_point) or not codes["zero_point_first"])
        if not (is_plain and zero_point.is_constant and is_same(codes.inputs[2], zero_point)):
            return None
        steps = self._steps(codes)
        bounds = (ops.constant(codes[key] - zero_point.value.astype(F32), F32) for key in ("low", "high"))
        return call("snap", steps, *map(self._parameter, bounds))

    def _quantized(self, node: Node) -> Expr:
        steps, zero_point = self._steps(node), node.inputs[2]
        if is_float(node.dtype):
            return steps
        steps, rounded = call("where", call("isnan", steps), 0, steps), f"round_{node['rounding']}"
        if node["zero_point_first"]:
            code: Expr = call(_RENAMED.get(rounded, rounded), self._shifted("+", steps, zero_point))
        else:
            code = self._shifted("+", call(_RENAMED.get(rounded, rounded), steps), zero_point)
        return call("clip", code, node["low"], node["high"])

    def _output(self, layout: Layout) -> tuple[Tensor, Expr]:
        root = self.members[-1]
        output = Tensor("y", dtype_of(root), layout)
        if root.op != "quantize" or root in self.terms:
            return output, self.term(root)
        x, scale, zero_point = root.inputs
        low, high = root["low"], root["high"]
        is_inside = not zero_point.is_constant or ((low <= zero_point.value) & (zero_point.value <= high)).all()
        if not (is_inside and is_usable(scale)) or scale in self.members or zero_point in self.members:
            return output, self.term(root)
        grid, *parameters = self._grid(Coded(root, scale, zero_point), self.frame)
        first = root["zero_point_first"] and not grid.symmetric
        grid = replace(
            grid, low=low, high=high, rounding=root["rounding"], zero_point_first=first, saturate=root["saturate"]
        )
        output = replace(output, encoding=grid)
        self._bind(output, None, *parameters)
        return output, self.read(x) if x.is_constant else self.term(x)  # an op has at least one input

    def layer(
        self, kind: Kind, layout: Layout | None = None, over: Layout = (), weight_count: int = 1, **details: Any
    ) -> FusedLayer:
        """`layout` is the output's, by default all of the frame's axes."""
        layout = tuple(self.frame.runs) if layout is None else layout
        output, fusion = self._output(layout)
        if kind == "map" and not any(tensor.indexes for tensor in self.tensors):
            self.tensors.sort(key=lambda t: (not self.statics.is_live(self.operands[t.name]), -len(t.layout)))
        op = Op(
            kind,
            kind,
            tuple(self.tensors),
            (output,),
            (fusion,),
            over=over,
            is_integer=self.is_integer,
            weight_count=weight_count,
        )
        self.check(op)
        results = {"y": Result(self.members[-1], self.frame.sizes(layout))}
        return FusedLayer(op, tuple(self.members), self.operands, results, **details)

    def check(self, op: Op) -> None:
        if _count(op.fusion, {}) > MAX_TERMS or len(self.tensors) > MAX_INPUTS:
            raise decline("the fusion is too long")
        check_primitive(op)


def _count(expr: Expr, counted: dict[int, int]) -> int:
    if id(expr) not in counted:
        counted[id(expr)] = 1 + sum(_count(child, counted) for child in children(expr))
    return counted[id(expr)]
