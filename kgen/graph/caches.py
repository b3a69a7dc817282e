"""Past keys and values: writing to a cache, and keeping a model's caches in the caller's buffers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kgen.errors import ModelError, TensorError
from kgen.graph import ops
from kgen.graph.elementwise import I64, U8
from kgen.graph.ir import Graph, Node, label
from kgen.graph.ops import apply
from kgen.graph.ports import ModelSource, Port
from kgen.graph.rewrite import rewrite
from kgen.ir import dims
from kgen.ir.dims import Dim, NeedsSizes, Shape, Symbolic, volume
from kgen.spec.document import suggest

# An empty input [length, 0]. A plan follows the shapes of its inputs, so that is how it learns this length.
PAST_LENGTH = "the past's length"
# Labels a count up to which a cache grows. One that is kept in place cannot, and its writes are checked instead.
LEAST_CAPACITY = "(the least capacity)"
_CAPACITY = dims.symbol("capacity")


def written(cache: Node, axis: int, rows: Node, places: Node, order: tuple[int, ...] | None = None) -> Node:
    """`cache` with `rows` at `places` along `axis`, which must lie inside it.

    `places` broadcasts to the axes of `rows` up to that one. `order` has the cache's axis for each of those.
    """
    order = order or tuple(range(axis + 1))
    leading = rows.shape[: axis + 1]
    starts = ops.constant(0, I64)
    for outer in range(axis):
        step = ops.sizes(volume(cache.shape[outer + 1 : axis + 1]))
        starts = apply("add", starts, apply("mul", ops.counting(leading, order.index(outer)), step))
    table = ops.reshape(cache, (volume(cache.shape[: axis + 1]), *cache.shape[axis + 1 :]))
    return ops.reshape(ops.scatter(table, ops.broadcast(apply("add", places, starts), leading), rows), cache.shape)


def length_input(length: object) -> np.ndarray:
    if not isinstance(length, int | np.integer) or length < 0:
        raise TensorError(f"past_length must say how many positions of the buffers are filled, but is {length!r}")
    return np.empty((int(length), 0), U8)


def _paired(source: ModelSource, patterns: Mapping[str, str]) -> dict[str, str]:
    """Each input's output."""
    ops.require(isinstance(patterns, Mapping), "in_place is a dict from inputs' names to outputs' names")
    pairs = {}
    for past, present in patterns.items():
        if not (isinstance(past, str) and isinstance(present, str)) or past.count("*") != present.count("*"):
            raise ModelError(f"in_place pairs an input's name with an output's, not {past!r} with {present!r}")
        pattern = re.compile("(.*)".join(map(re.escape, past.split("*"))), re.DOTALL)
        if not (found := list(filter(None, map(pattern.fullmatch, source.inputs)))):
            raise ModelError(f"has no input {past!r} to keep in place. {suggest(past, source.inputs)}")
        for match in found:
            name = "".join(a + b for a, b in zip(present.split("*"), (*match.groups(), ""), strict=True))
            if name not in source.outputs:
                raise ModelError(f"has no output {name!r} for {match[0]!r}. {suggest(name, source.outputs)}")
            pairs[match[0]] = name
    ops.require(len({*pairs.values()}) == len(pairs), "has one output for two of the inputs to keep in place")
    return pairs


class InPlace:
    """A model in which some outputs are the next values of inputs, and are left in those inputs' buffers.

    An output that is its input with more rows after it needs a buffer with room for them. The past is then the first
    rows of that buffer, and only the new ones are written.
    """

    def __init__(self, source: ModelSource, patterns: Mapping[str, str]) -> None:
        self._source, self.pairs = source, _paired(source, patterns)
        declared = {name: port.shape for name, port in source.inputs.items() if port.shape is not None}
        try:
            if len(declared) < len(source.inputs):
                raise NeedsSizes
            graph = source.graph(declared)
            self._counts: dict[str, Shape] = {name: (0,) for name in graph.counts if name.endswith(LEAST_CAPACITY)}
            graph = source.graph(declared | self._counts) if self._counts else graph
        except NeedsSizes:
            raise ModelError("needs another graph for each shape, so none of its inputs can be kept in place") from None
        ops.require(not graph.counts, "has sizes that only a run decides, so none of its inputs can be kept in place")
        self._first: tuple[dict[str, Shape], Graph] | None = declared, graph
        self._axes: dict[str, int] = {}  # along which each input grows
        for past, present in self.pairs.items():
            if (y := graph.outputs[present]).op == "concat" and y.inputs[0] is graph.inputs[past]:
                self._axes[past] = y["axis"]
        lengths = [declared[name][axis] for name, axis in self._axes.items()]
        ops.require(all(isinstance(n, Symbolic) for n in lengths), "has a past of a fixed length, which cannot grow")
        self.inputs = dict(source.inputs)
        for name, axis in self._axes.items():
            self.inputs[name] = replace(self.inputs[name], shape=ops.put(declared[name], axis, _CAPACITY))
        self.inputs |= {PAST_LENGTH: Port(U8, (lengths[0], 0))} if lengths else {}
        self.outputs = {name: port for name, port in source.outputs.items() if name not in self.pairs.values()}

    def graph(self, shapes: Mapping[str, Shape]) -> Graph:
        own = {name: shape for name, shape in shapes.items() if name != PAST_LENGTH}
        own |= {name: ops.put(own[name], axis, shapes[PAST_LENGTH][0]) for name, axis in self._axes.items()}
        first, self._first = self._first, None
        graph = first[1] if first and first[0] == own else self._source.graph(own | self._counts)
        with dims.assuming() as assumptions:
            graph = self._with_state(graph, shapes)
        return replace(graph, assumptions=graph.assumptions | assumptions)

    def _with_state(self, graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
        states = {name: label(ops.state(name, graph.inputs[name].dtype, shapes[name]), name) for name in self.pairs}
        names = {graph.inputs[name]: name for name in states}
        following: dict[str, Node] = {}
        appended = {graph.outputs[self.pairs[name]]: name for name in self._axes}
        originals = iter(graph.nodes)

        def rule(node: Node) -> Node | None:
            old = next(originals)
            if name := names.get(old):
                axis = self._axes.get(name)
                return states[name] if axis is None else _first_rows(states[name], axis, old.shape[axis])
            if name := appended.get(old):
                axis = self._axes[name]
                start = graph.inputs[name].shape[axis]
                _require_room(name, states[name].shape[axis], node.shape[axis])
                rows = ops.concat(node.inputs[1:], axis) if _has_past(old, graph.inputs[name]) else node
                places = apply("add", ops.counting(rows.shape[: axis + 1], axis), ops.sizes(start))
                following[name] = label(written(states[name], axis, rows, places), old.name)
                return _first_rows(following[name], axis, node.shape[axis])
            name = names.get(old.inputs[0]) if old.op == "pad" else None
            if name and _is_written_in(graph.outputs[self.pairs[name]], old):  # a buffer with room needs no more
                for capacity, needed in zip(states[name].shape, node.shape, strict=True):
                    _require_room(name, capacity, needed)
                return ops.reshape(states[name], node.shape)
            return None

        outputs = dict(rewrite(graph, rule).outputs)
        for past, present in self.pairs.items():
            y, state = outputs.pop(present), states[past]
            y = following.get(past, y)
            fits = y.dtype == state.dtype and dims.same_shape(y.shape, state.shape)
            ops.require(fits, f"{present!r} is {y.type}, which cannot take the place of {past!r}, {state.type}")
            ops.require(past not in outputs, f"{past!r} is kept in place, but is also the name of an output")
            outputs[past] = ops.reshape(y, state.shape)
        lengths = {PAST_LENGTH: ops.placeholder(U8, shapes[PAST_LENGTH])} if self._axes else {}
        return replace(graph, inputs={**graph.inputs, **states, **lengths}, outputs=outputs)


def _has_past(present: Node, past: Node) -> bool:
    """A concat leaves out a part that is known to be empty."""
    return present.op == "concat" and present.inputs[0] is past


def _is_written_in(present: Node, table: Node) -> bool:
    while present.op in ("reshape", "scatter"):
        present = present.inputs[-1]
    return present is table


def _require_room(name: str, capacity: Dim, needed: Dim) -> None:
    ops.require(dims.assume(capacity - needed, ">="), f"{name!r} has room for {capacity} positions, not {needed}")


def _first_rows(x: Node, axis: int, count: Dim) -> Node:
    """Unlike `ops.narrow`, it does not assume that there are any."""
    settings = {"starts": (0,) * x.rank, "steps": (1,) * x.rank}
    return Node("slice", (x,), x.dtype, ops.put(x.shape, axis, count), settings)
