"""ONNX's recurrent layers. The inputs of all steps meet their weights in one GEMM, and a loop does the rest."""

from collections.abc import Callable, Sequence
from functools import partial

from kgen.graph import loops, ops
from kgen.graph.ir import Node
from kgen.graph.known import DependsOnValues
from kgen.graph.onnx.arithmetic import clip, elu, hard_sigmoid, leaky_relu
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, converts
from kgen.graph.onnx.control import reversed_rows
from kgen.graph.onnx.indexing import within
from kgen.graph.onnx.quantized import MICROSOFT
from kgen.graph.ops import apply
from kgen.ir import dims

Function = Callable[[Node], Node]

# Each with the defaults of its alpha and beta, as far as it has those.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "relu": (lambda x: apply("max", x, 0), ()),
    **{name: (partial(apply, name), ()) for name in ("tanh", "sigmoid", "softplus")},
    "softsign": (lambda x: apply("div", x, apply("add", apply("abs", x), 1)), ()),
    "affine": (lambda x, alpha, beta: apply("add", apply("mul", x, alpha), beta), (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: apply("mul", apply("tanh", apply("mul", x, beta)), alpha), (1.0, 1.0)),
    "thresholdedrelu": (lambda x, alpha: apply("where", apply("greater", x, alpha), x, 0), (1.0,)),
    "leakyrelu": (leaky_relu, (0.01,)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "elu": (elu, (1.0,)),
}
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}  # whether each goes backward


def _activations(call: OnnxCall, kind: str, directions: int) -> list[list[Function]]:
    """For each direction. Those that have an alpha or a beta take the next from its list."""
    count = len(_USUAL_ACTIVATIONS[kind])
    names = call.get("activations", _USUAL_ACTIVATIONS[kind] * directions)
    ops.require(len(names) >= count * directions, f"it needs {count * directions} activations, not {len(names)}")
    given, functions = [iter(call.get(f"activation_{key}", ())) for key in ("alpha", "beta")], list[Function]()
    for name in (name.decode() if isinstance(name, bytes) else name for name in names):
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedOnnx(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = [next(values, default) for values, default in zip(given, defaults, strict=False)]
        functions.append(partial(lambda f, settings, x: f(x, *settings), function, settings))
    return [functions[number * count :][:count] for number in range(directions)]


class _Cell:
    """One direction of a layer."""

    def __init__(self, call: OnnxCall, kind: str, direction: int, functions: list[Function]) -> None:
        self.call, self.kind, self.direction, self.functions = call, kind, direction, functions
        self.is_quantized = call.op == "DynamicQuantizeLSTM"
        self.size = call.get("hidden_size", call[2].shape[1 if self.is_quantized else 2])
        self.width = _GATES[kind] * self.size
        self.input_weights, self.weights = self._weights(1, 8), self._weights(2, 10)
        self.bias, self.limit = self.part(3, (2 * self.width,)), call.get("clip", None)
        self.peepholes = self.part(7, (3 * self.size,)) if kind == "LSTM" else None
        self.couples_gates = kind == "LSTM" and call.get("input_forget", 0)
        self.resets_last = kind == "GRU" and call.get("linear_before_reset", 0)

    def part(self, index: int, shape: Sequence[dims.Dim] | None = None) -> Node | None:
        """This direction's share of an input."""
        if (x := self.call.optional(index)) is None:
            return None
        ops.require(shape is None or dims.same_shape(x.shape[1:], shape), f"input {index}, {x.type}, does not fit")
        return ops.widened(ops.reshape(ops.narrow(x, 0, self.direction, 1), x.shape[1:]))

    def _weights(self, index: int, grid: int) -> Node:
        """[gates * size, inputs]"""
        w = self.part(index) or self.call[index]
        if self.is_quantized:
            scale, zero_point = (ops.with_rank(self.part(at) or self.call[at], 2) for at in (grid, grid + 1))
            w = ops.transpose(ops.dequantize(w, scale, zero_point), (1, 0))
        ops.require(w.rank == 2 and dims.same(w.shape[0], self.width), f"input {index} does not fit hidden_size")
        return w

    def _product(self, x: Node, w: Node) -> Node:
        if self.is_quantized:
            scale, zero_point = ops.dynamic_grid(x)
            x = ops.dequantize(ops.quantize(x, scale, zero_point), scale, zero_point)
        return ops.dot(x, w, "bk,nk->bn" if x.rank == 2 else "tbk,nk->tbn")

    def _gates(self, x: Node, first: int, count: int = 1, axis: int = -1) -> Node:
        return ops.narrow(x, axis % x.rank, first * self.size, count * self.size)

    def _activated(self, number: int, x: Node) -> Node:
        return self.functions[number](x if self.limit is None else clip(x, -self.limit, self.limit))

    def projected(self, x: Node) -> Node:
        """The part of each step's gates that the state does not change."""
        y = self._product(x, self.input_weights)
        if not self.bias:
            return y
        own, recurrent = (ops.narrow(self.bias, 0, start, self.width) for start in (0, self.width))
        if self.resets_last:  # the reset gate then scales the last gate's recurrent bias
            recurrent = ops.pad(self._gates(recurrent, 0, 2), ops.constant(0, recurrent.dtype), [(0, self.size)])
        return apply("add", y, apply("add", own, recurrent))

    def step(self, states: Sequence[Node], x: Node) -> list[Node]:
        if self.kind == "GRU":
            return [self._gru(states[0], x)]
        gates = apply("add", self._product(states[0], self.weights), x)
        return [self._activated(0, gates)] if self.kind == "RNN" else self._lstm(states[1], gates)

    def _gru(self, h: Node, x: Node) -> Node:
        recurrent = self._product(h, self.weights if self.resets_last else self._gates(self.weights, 0, 2, 0))
        update, reset = (self._activated(0, apply("add", self._gates(recurrent, n), self._gates(x, n))) for n in (0, 1))
        if self.resets_last:
            last = self._gates(recurrent, 2)
            last = apply("mul", reset, apply("add", last, self._gates(self.bias, 5)) if self.bias else last)
        else:
            last = self._product(apply("mul", reset, h), self._gates(self.weights, 2, 1, 0))
        candidate = self._activated(1, apply("add", last, self._gates(x, 2)))
        return apply("add", apply("mul", apply("sub", 1, update), candidate), apply("mul", update, h))

    def _lstm(self, c: Node, gates: Node) -> list[Node]:
        """ONNX's order of gates is input, output, forget, cell."""

        def gate(number: int, cell: Node) -> Node:
            x = self._gates(gates, number)
            peeped = apply("add", x, apply("mul", cell, self._gates(self.peepholes, number))) if self.peepholes else x
            return self._activated(0, peeped)

        admitted = gate(0, c)
        kept = apply("sub", 1, admitted) if self.couples_gates else gate(2, c)
        c = apply("add", apply("mul", kept, c), apply("mul", admitted, self._activated(1, self._gates(gates, 3))))
        return [apply("mul", gate(1, c), self.functions[2](c)), c]


def _lengths(call: OnnxCall, steps: dims.Dim) -> Node | None:
    """[batch, 1], unless all sequences take all steps."""
    if (lengths := call.optional(4)) is None:
        return None
    try:
        if (call.known(lengths) == steps).all():
            return None
    except (DependsOnValues, dims.NeedsSizes):
        pass
    return ops.reshape(within(lengths, steps + 1), (*lengths.shape, 1))


def _direction(cell: _Cell, x: Node, states: list[Node], lengths: Node | None, is_backward: bool) -> list[Node]:
    """All the steps' outputs, and then the last states."""
    sliced = [cell.projected(x)]
    if lengths:
        sliced.append(apply("less", ops.counting((x.shape[0], 1, 1), 0), lengths))

    def step(before: Sequence[Node], rows: Sequence[Node]) -> list[Node]:
        after = cell.step(before, rows[0])
        if not lengths:
            return [*after, after[0]]
        kept = (apply("where", rows[1], new, old) for new, old in zip(after, before, strict=True))
        return [*kept, apply("where", rows[1], after[0], 0)]

    *states, y = loops.loop(x.shape[0], states, [reversed_rows(each) if is_backward else each for each in sliced], step)
    if lengths:  # as ONNX Runtime does for a sequence of no steps
        states = [apply("where", apply("equal", lengths, 0), 0, state) for state in states]
    return [reversed_rows(y) if is_backward else y, *states]


@converts("RNN", "GRU", "LSTM")
@converts("DynamicQuantizeLSTM", domains=(MICROSOFT,))
def _recurrent(call: OnnxCall) -> list[Node]:
    kind, is_batch_first = call.op.removeprefix("DynamicQuantize"), call.choice("layout", (0, 1), 0)
    directions = _DIRECTIONS[call.choice("direction", _DIRECTIONS, "forward")]
    ops.require(call[0].rank == 3, f"{call[0].type} is not a batch of sequences of vectors")
    ops.require(dims.same(call[1].shape[0], len(directions)), f"{call[1].type} has no weights for each direction")

    def swapped(x: Node) -> Node:
        return ops.transpose(x, (1, 0, 2)) if is_batch_first else x

    x = ops.widened(swapped(call[0]))
    lengths, results = _lengths(call, x.shape[0]), []
    for number, functions in enumerate(_activations(call, kind, len(directions))):
        cell, states = _Cell(call, kind, number, functions), []
        for index in (5, 6) if kind == "LSTM" else (5,):
            shape = (x.shape[1], cell.size)
            if given := call.optional(index):
                ops.require(
                    dims.same_shape(swapped(given).shape, (len(directions), *shape)), f"{given.type} is no state"
                )
                states.append(ops.widened(ops.reshape(ops.narrow(swapped(given), 0, number, 1), shape)))
            else:
                states.append(ops.broadcast(ops.constant(0, x.dtype), shape))
        results.append(_direction(cell, x, states, lengths, directions[number]))

    def joined(parts: Sequence[Node], axis: int) -> Node:
        rows = [ops.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
        return ops.narrowed(ops.concat(rows, axis), call[0].dtype)

    outputs, *finals = zip(*results, strict=True)
    y = joined(outputs, 1)
    return [ops.transpose(y, (2, 0, 1, 3)) if is_batch_first else y, *(swapped(joined(parts, 0)) for parts in finals)]
