"""Gives each layer's tensors a place. Transposes, slices, broadcasts and most reshapes are views, and cost nothing.

Where a tensor is wanted in some other place (an output, part of a concat, a dense matrix), the layer that computes it
is pointed there if nothing else reads it. Only otherwise is there a copy.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kgen.graph import ops
from kgen.graph.ir import Graph, Node, ordered
from kgen.graph.lowering.fusion import dtype_of
from kgen.graph.lowering.layer import FusedLayer
from kgen.graph.lowering.loops import LoopLayer, loop_views, row
from kgen.graph.lowering.statics import VIEWS, Statics
from kgen.graph.lowering.views import Buffer, BufferView
from kgen.graph.state import is_state
from kgen.ir.dims import Dim, Shape, volume
from kgen.ir.op import Op, Slot, copy_op


@dataclass(eq=False)
class PlacedLayer:
    """One op of a model, for all input shapes. It is prepared once."""

    layer: FusedLayer
    constants: dict[str, np.ndarray] = field(default_factory=dict)  # as `prepare` takes them
    views: dict[str, BufferView] = field(default_factory=dict)  # of every other slot, inputs and outputs alike
    loop: LoopLayer | None = None  # that it is a step of

    @property
    def op(self) -> Op:
        return self.layer.op

    @property
    def constant_shapes(self) -> dict[str, Shape]:
        """Weights in a format have their shape in values. A matrix takes the sizes, or symbols, of x and y."""
        shapes: dict[str, Shape] = {name: constant.shape for name, constant in self.constants.items()}
        shapes |= {name: weights.shape for name, weights in self.layer.weights.items()}
        if self.op.is_gemm and self.layer.weights and not self.op.is_fused:
            shapes[self.op.w.name] = self.views[self.op.output.name].shape[1], self.views[self.op.x.name].shape[1]
        return shapes

    def owners(self, steps: Iterable["PlacedLayer"]) -> list["PlacedLayer"]:
        """Of a gather from weights: those of `steps` that pack the same weights for a GEMM."""
        weights = list(self.layer.weights.values())
        gemms = (step for step in steps if step.op.is_gemm) if self.layer.shares_rows else ()
        return [step for step in gemms if list(step.layer.weights.values()) == weights]

    def attributes(self) -> dict[str, Any]:
        """As `prepare` takes them: a symbolic padding, on which no packing depends, is left out."""
        settings = dict(self.layer.attributes)
        if not all(isinstance(side, int) for pair in settings.get("padding", ()) for side in pair):
            del settings["padding"]
        return settings


def place(
    graph: Graph, layers: Sequence[FusedLayer | LoopLayer], statics: Statics
) -> tuple[list[PlacedLayer], dict[Node, BufferView]]:
    """The steps, and where each stored node lies once its step has run."""
    placer = _Placer(graph, layers, statics)
    for layer in layers:
        if isinstance(layer, LoopLayer):
            placer.add_loop(layer)
        else:
            placer.add(layer)
    following = {name: node for name, node in graph.outputs.items() if is_state(graph.inputs.get(name))}
    for name, node in graph.outputs.items():
        if name not in following:
            placer.deliver(name, node)
    placer.update_state(following)
    return _needed(placer.steps), placer.views


def _needed(steps: list[PlacedLayer]) -> list[PlacedLayer]:
    """Without the copies that a later redirection left unread."""
    kept, read = [], set()
    for step in reversed(steps):
        target = step.views[step.op.output.name].buffer
        if step.layer.results or step.loop or target in read or target.space != "arena":
            kept.append(step)
            read |= {view.buffer for name, view in step.views.items() if name != step.op.output.name or step.op.index}
    return kept[::-1]


def _is_prepared(layer: FusedLayer, slot: Slot, is_fixed: Callable[[str], bool]) -> bool:
    """Whether `prepare` takes this slot, if it is known by then."""
    op = layer.op
    if slot not in op.input_slots:  # an array of a format that is read as it is stored
        return False
    if layer.is_dense:
        return "M" not in slot.layout
    weights = [part.name for part in (op.w.slot, *op.w.grid_slots)] if op.is_gemm else []
    return all(map(is_fixed, weights)) if slot.name in weights else slot.name != op.x.name or op.kind == "map"


def _suits(layer: FusedLayer, slot: str, view: BufferView) -> bool:
    """Whether the kernel can reach a tensor there at full speed. The channels of a GEMM or pool must be dense."""
    if layer.is_dense:
        return view.is_dense
    op = layer.op
    if op.kind == "attention":
        return view.has_dense_rows or slot == "mask"
    if slot == op.output.name:
        return view.has_dense_rows or (op.kind == "map" and not op.index)
    return view.has_dense_rows or slot != op.x.name or op.kind not in ("convolution", "pool")


class _Placer:
    def __init__(self, graph: Graph, layers: Sequence[FusedLayer | LoopLayer], statics: Statics) -> None:
        self.statics = statics
        self.steps: list[PlacedLayer] = []
        self.views = {node: BufferView.fresh(node, "input", name) for name, node in graph.inputs.items()}
        self.state = {name: self.views[node] for name, node in graph.inputs.items() if is_state(node)}
        self.writers: dict[Node, tuple[PlacedLayer, str]] = {}
        self.targets: dict[Node, BufferView] = {}  # for layers' results whose places are settled beforehand
        results = {result.node for layer in layers for result in layer.results.values()}
        wanted = [*(node for layer in layers for node in layer.operands.values()), *graph.outputs.values()]
        between = ordered(wanted, lambda node: node in results or not statics.is_live(node))
        self.reads = Counter([*wanted, *(source for node in between for source in node.inputs)])

    def add(self, layer: FusedLayer) -> None:
        step, op = PlacedLayer(layer), layer.op
        updated = self.updatable(layer.operands[op.output.name]) if op.is_scatter else None

        def is_fixed(slot: str) -> bool:
            return self.statics.is_fixed(layer.operands[slot])

        for slot in (*op.input_slots, *(part for t in op.formatted for part in t.parts if part.name in layer.operands)):
            if slot.name in layer.weights:
                continue
            node = layer.operands[slot.name]
            if is_fixed(slot.name) and _is_prepared(layer, slot, is_fixed):
                step.constants[slot.name] = self.statics.value(node)
            else:
                view = self.view(node)
                step.views[slot.name] = (
                    view if _suits(layer, slot.name, view) else self.moved(node, BufferView.fresh(node))
                )
        for name, (node, shape) in layer.results.items():
            self.views[node] = updated or self.targets.get(node) or BufferView.fresh(node)
            step.views[name] = updated or self.views[node].reshaped(shape) or self.views[node]
            if not updated:
                self.writers[node] = step, name
        self.steps.append(step)

    def updatable(self, table: Node) -> BufferView:
        """A place that holds `table`, and that a scatter may write."""
        view, chain = self.view(table), [table]
        while chain[-1].op in VIEWS:
            chain.append(chain[-1].inputs[0])
        is_alone = all(self.reads[node] <= 1 for node in chain)
        is_whole = all(node.op in ("reshape", "transpose") for node in chain[:-1])
        whole = next((own for own in self.state.values() if own.buffer is view.buffer), None)
        is_own = chain[-1].op in ("scatter", "pad") and self.statics.is_live(chain[-1])  # a constant outlasts the run
        if not (is_whole and (whole or (is_alone and is_own))):
            return self.moved(table, BufferView.fresh(table))
        if whole and not is_alone:  # any later reader of the old value gets a copy
            old = replace(whole, buffer=Buffer("arena", whole.buffer.bytes))
            self.copy(chain[-1], whole, old)
            stale = [node for node, own in self.views.items() if own.buffer is whole.buffer]
            self.views |= {node: replace(self.views[node], buffer=old.buffer) for node in stale}
        return view

    def update_state(self, following: Mapping[str, Node]) -> None:
        """For the next values that no scatter has left in place. Any of them may be read from the old state."""
        moves = {
            name: (node, view) for name, node in following.items() if (view := self.view(node)) != self.state[name]
        }
        for name, (node, view) in moves.items():
            if view.buffer.space == "input":
                self.copy(node, view, apart := BufferView.fresh(node))
                moves[name] = node, apart
        for name, (node, view) in moves.items():
            self.copy(node, view, self.state[name])

    def add_loop(self, layer: LoopLayer) -> None:
        body, views = layer.nodes[0]["body"], loop_views(layer)
        inner = _Placer(layer.body, layer.layers, layer.statics)
        for number, (name, node) in enumerate(layer.operands.items()):
            if name in views.initial:
                self.moved(node, views.initial[name])
            view = views.inputs.get(name) or self.view(node)
            is_sliced = 0 <= number - body.carried < body.sliced
            inner.views[layer.body.inputs[name]] = row(view, 0, steps=1) if is_sliced else view
        inner.targets = {layer.body.outputs[name]: view for name, view in views.outputs.items()}
        for each in layer.layers:
            inner.add(each)
        for name, view in views.outputs.items():
            if inner.view(layer.body.outputs[name]) != view:
                inner.moved(layer.body.outputs[name], view)
        self.steps += [replace(step, loop=layer) for step in inner.steps]
        self.views |= {result.node: views.results[name] for name, result in layer.results.items()}

    def deliver(self, name: str, node: Node) -> None:
        view, target = self.view(node), BufferView.fresh(node, "output", name)
        if (
            view.buffer.space == "arena"
            and view.is_dense
            and (view.offset, view.buffer.bytes) == (0, target.buffer.bytes)
        ):
            view.buffer.space, view.buffer.name = "output", name
        else:
            self.moved(node, target)

    def view(self, result: Node) -> BufferView:
        def is_settled(node: Node) -> bool:
            if (
                node not in self.views
                and not self.statics.is_live(node)
                and (node.op not in VIEWS or self.is_best_stored(node))
            ):
                self.views[node] = BufferView.fresh(node, "constant")
            return node in self.views

        for node in ordered([result], is_settled):
            self.views[node] = self.derived(node)
        return self.views[result]

    def is_best_stored(self, node: Node) -> bool:
        """Of a view of a tensor that needs no input. Stored as it is read, it never needs a copy.

        A reshape needs none anyway, so all layers share the one mask that each of them reshapes.
        """
        if node.op == "reshape":
            return False
        while node.op in VIEWS and node.op != "broadcast":
            node = node.inputs[0]
        return node.op != "broadcast"

    def derived(self, node: Node) -> BufferView:
        x = node.inputs[0]
        source = self.views[x]
        match node.op:
            case "transpose":
                return source.transposed(node["order"])
            case "slice":
                return source.sliced(node["starts"], node["steps"], node.shape)
            case "broadcast":
                return source.broadcast(node.shape)
            case "bitcast":
                return replace(source, dtype=node.dtype)
            case "reshape":
                view = source.reshaped(node.shape) or self.moved(x, BufferView.fresh(x)).reshaped(node.shape)
                assert view is not None
                return view
        assert node.op in ("concat", "pad"), node
        whole = BufferView.fresh(node)
        if node.op == "concat":
            start: Dim = 0
            for part in node.inputs:
                self.moved(
                    part, whole.sliced(ops.put((0,) * node.rank, node["axis"], start), (1,) * node.rank, part.shape)
                )
                start = start + part.shape[node["axis"]]
        else:
            self.fill_border(node, whole)
            starts, steps = [before for before, _ in node["padding"]], [gap + 1 for gap in node["holes"]]
            inside = whole.sliced(starts, steps, x.shape)
            if any(node["holes"]):  # the fill covers everything, so it must come first
                self.copy(x, source, inside)
            else:
                self.moved(x, inside)
        return whole

    def fill_border(self, pad: Node, whole: BufferView) -> None:
        ones, zeros = (1,) * pad.rank, (0,) * pad.rank
        borders = [
            whole.sliced(ops.put(zeros, axis, start), ones, ops.put(pad.shape, axis, width))
            for axis, (before, after) in enumerate(pad["padding"])
            for start, width in ((0, before), (pad.shape[axis] - after, after))
            if width != 0
        ]
        for border in [whole] if any(pad["holes"]) else borders:
            self.copy(pad, self.views[pad.inputs[1]].broadcast(border.shape), border)

    def moved(self, node: Node, target: BufferView) -> BufferView:
        """Has `node` end up in `target`."""
        if not self.redirect(node, target):
            self.copy(node, self.view(node), target)
        return target

    def redirect(self, node: Node, target: BufferView | None) -> bool:
        changed = {}
        while target and self.reads[node] <= 1:
            changed[node] = target
            if node in self.writers:
                step, slot = self.writers[node]
                written = target.reshaped(step.views[slot].shape)
                if not (written and _suits(step.layer, slot, written)):
                    break
                step.views[slot] = written
                self.views |= changed
                return True
            if node.op == "transpose":
                target = target.transposed(np.argsort(node["order"]).tolist())
            else:
                target = target.reshaped(node.inputs[0].shape) if node.op == "reshape" else None
            node = node.inputs[0] if target else node
        return False

    def copy(self, node: Node, source: BufferView, target: BufferView) -> None:
        if volume(source.shape) != 0:
            op = copy_op(dtype_of(node))
            self.steps.append(
                PlacedLayer(FusedLayer(op, (node,), {}, {}, precision="copy"), {}, {"x": source, "y": target})
            )
