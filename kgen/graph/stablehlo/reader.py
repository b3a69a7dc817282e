"""Reads a StableHLO program and builds its graph, with quantized types as they are written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from kgen.errors import KgenError, ModelError
from kgen.graph import ops
from kgen.graph.ir import Graph, Node, label
from kgen.graph.known import Known
from kgen.graph.ports import Port
from kgen.graph.stablehlo import parser
from kgen.graph.stablehlo.call import CONVERTERS, Body, StablehloCall
from kgen.graph.stablehlo.parser import Block, Operation
from kgen.graph.stablehlo.types import TensorType, UnsupportedStablehlo
from kgen.ir import dims
from kgen.ir.dims import NeedsSizes, Shape

MAX_NESTING = 64  # of calls and bodies
MAX_OPS = 1_000_000  # with calls expanded
_PLACES_SHOWN = 5

_CALLEES = {"func.call": "callee", "composite": "decomposition"}

Values = dict[int, Node | None]  # None: comes from an unsupported op


class StablehloSource:
    """A program, read once, from which a graph can be built for symbolic or for known input shapes."""

    def __init__(self, path: Path) -> None:
        self.module = parser.read(path)
        self.main = self.module.functions[self.module.entry]
        ops.require(self.main.results, f"@{self.module.entry} returns nothing")
        counts: dict[str, int] = {}
        self._count(self.main, counts, 0)
        self.types = {f"arg{index}": self.type_of(value) for index, value in enumerate(self.main.arguments)}
        self.inputs = {name: _port(name, kind) for name, kind in self.types.items()}

    @property
    def outputs(self) -> Mapping[str, Port]:
        names = (f"result{index}" for index in range(len(self.main.results)))
        return {name: _port(name, self.type_of(value)) for name, value in zip(names, self.main.results, strict=True)}

    def type_of(self, value: int) -> TensorType:
        if isinstance(kind := self.module.types[value], UnsupportedStablehlo):
            raise UnsupportedStablehlo(str(kind))
        return kind

    def _count(self, block: Block, counts: dict[str, int], depth: int) -> int:
        """The ops of a block with its calls expanded, found without expanding them."""
        total = len(block.operations)
        for op in block.operations:
            if op.name in _CALLEES and (callee := op.attributes[_CALLEES[op.name]]) not in counts:
                ops.require(depth < MAX_NESTING, f"{op.place}: calls recur, or are nested over {MAX_NESTING} deep")
                ops.require(callee in self.module.functions, f"{op.place}: @{callee} has no body")
                counts[callee] = self._count(self.module.functions[callee], counts, depth + 1)
            total += counts[op.attributes[_CALLEES[op.name]]] if op.name in _CALLEES else 0
        ops.require(total <= MAX_OPS, f"has more than {MAX_OPS} ops")
        return total

    def graph(self, shapes: Mapping[str, Shape]) -> Graph:
        reader = _StablehloReader(self)
        inputs = {
            name: label(ops.typed(ops.placeholder(kind.dtype, shapes[name]), kind.dtype, kind.quantized), name)
            for name, kind in self.types.items()
        }
        with dims.assuming() as assumptions:
            results = reader.block(self.main, list(inputs.values()), {}, 0)
        if reader.unsupported:
            lines = (f"{name} ({_listed(list(places))}){why}" for (name, why), places in reader.unsupported.items())
            raise UnsupportedStablehlo("\n  ".join(["has ops that kgen cannot run:", *lines]))
        if reader.needs_sizes:
            raise reader.needs_sizes
        outputs = {f"result{index}": node for index, node in enumerate(results) if node}
        kinds = zip(outputs, map(self.type_of, self.main.results), strict=True)
        outer = {name: kind.element for name, kind in kinds if kind.element != kind.dtype}
        return Graph(inputs, outputs, frozenset(assumptions), outer)


def _port(name: str, kind: TensorType) -> Port:
    sizes = (dims.symbol(f"{name}[{axis}]") if size is None else size for axis, size in enumerate(kind.shape))
    return Port(kind.element, tuple(sizes))


def _listed(places: Sequence[str]) -> str:
    rest = len(places) - _PLACES_SHOWN
    return ", ".join(places[:_PLACES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _key(op: Operation) -> str:
    return f"custom_call @{op.attributes['call_target_name']}" if op.name == "custom_call" else op.name


def _full_name(op: Operation) -> str:
    return op.name if "." in op.name else f"stablehlo.{_key(op)}"


class _Located(ModelError):
    """Already names its op."""


class _StablehloReader:
    def __init__(self, source: StablehloSource) -> None:
        self.source, self.known = source, Known()
        self.unsupported: dict[tuple[str, str], dict[str, None]] = {}
        self.needs_sizes: NeedsSizes | None = None

    def block(self, block: Block, arguments: Sequence[Node | None], values: Values, depth: int) -> list[Node | None]:
        ops.require(depth <= MAX_NESTING, f"calls or bodies are nested over {MAX_NESTING} deep")
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.operations:
            made: Sequence[Node | None] = [None] * len(op.results)
            try:
                made = self.convert(op, values, depth)
            except UnsupportedStablehlo as error:
                self.unsupported.setdefault((_full_name(op), str(error) and f": {error}"), {})[op.place] = None
            except NeedsSizes as error:  # reading goes on, to find any unsupported ops now
                self.needs_sizes = error
            except _Incomplete:
                pass
            except _Located:
                raise
            except KgenError as error:
                raise _Located(f"{op.place} ({_full_name(op)}): {error}") from None
            for value, node in zip(op.results, made, strict=True):
                values[value] = node and label(node, f"{op.name} at {op.place}")
        return [values[value] for value in block.results]

    def convert(self, op: Operation, values: Values, depth: int) -> Sequence[Node | None]:
        given = [values[value] for value in op.operands]
        if op.name in _CALLEES:
            return self.block(self.source.module.functions[op.attributes[_CALLEES[op.name]]], given, {}, depth + 1)
        if _key(op) not in CONVERTERS:
            raise UnsupportedStablehlo
        operand_types, result_types = (list(map(self.source.type_of, side)) for side in (op.operands, op.results))
        bodies = [self.body(block, values, depth + 1) for block in op.blocks]
        made = CONVERTERS[_key(op)](
            StablehloCall(op.name, _complete(given), operand_types, result_types, op.attributes, bodies, self.known)
        )
        made = [made] if isinstance(made, Node) else made
        for node, kind in zip(made, result_types, strict=True):
            ops.check_size(node)
            # In a body, what is declared a scalar is a whole tensor.
            sizes = zip(node.shape, kind.shape, strict=False)
            fits = all(declared is None or dims.same(size, declared) for size, declared in sizes)
            ops.require(fits, f"it gives {node.type}, which is not the declared shape")
        return made

    def body(self, block: Block, values: Values, depth: int) -> Body:
        types, only_op = list(map(self.source.type_of, block.results)), None
        if len(block.operations) == 1:
            [op] = block.operations
            if op.results == block.results and sorted(op.operands) == sorted(block.arguments):
                only_op = op.name
        run = partial(self.block, block, values=values, depth=depth)
        return Body(types, only_op, lambda arguments: _complete(run(arguments)))


class _Incomplete(Exception):
    """An operand comes from an op that could not be converted."""


def _complete(nodes: Sequence[Node | None]) -> list[Node]:
    if None in nodes:
        raise _Incomplete
    return [node for node in nodes if node]
