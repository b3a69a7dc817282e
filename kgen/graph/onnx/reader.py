"""Reads an ONNX model and builds its graph."""

from __future__ import annotations

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs, helper

from kgen.errors import KgenError, ModelError
from kgen.graph import ops
from kgen.graph.counts import Counts, NeedsCounts
from kgen.graph.elementwise import MOVEMENT, U8
from kgen.graph.ir import Graph, Node, label
from kgen.graph.known import Known
from kgen.graph.onnx import files
from kgen.graph.onnx.call import CONVERTERS, OnnxCall, UnsupportedOnnx
from kgen.graph.ports import Port
from kgen.graph.refusals import RefusedNode, refusal
from kgen.ir import dims
from kgen.ir.dims import NeedsSizes, Shape

OLDEST_OPSET = 7
MAX_NESTING = 32  # of functions and branches
MAX_NODES = 1_000_000  # with functions expanded
KEPT_BYTES = 4 << 20  # of weights that are not worth an open file
# ONNX's definitions of these would sum float16 in float16, which its runtimes do not.
_SUMMING = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")

Tensors = MutableMapping[str, Node | None]  # None: comes from an unsupported node
Weights = dict[str, np.ndarray | files.Deferred]


class OnnxSource:
    """A model, read once, from which a graph can be built for symbolic or for known input shapes."""

    def __init__(self, model: Path | bytes | onnx.ModelProto) -> None:
        self._file = file = files.ModelFile(model) if isinstance(model, Path) else None
        proto: Any = file.model() if file else files.parsed(model) if isinstance(model, bytes) else model
        versions = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
        if not proto.graph.output or not proto.opset_import:
            raise ModelError("is not an ONNX model, or is cut short: it has no outputs or no opset")
        self.opset = max(versions, default=defs.onnx_opset_version())
        ops.require(self.opset >= OLDEST_OPSET, f"has opset {self.opset}; the oldest supported is {OLDEST_OPSET}")
        ops.require(not proto.graph.sparse_initializer, "has sparse initializers, which are not supported")
        graph = proto.graph
        if file:
            files.embed_external([node for body in (graph, *proto.functions) for node in body.node], file)
        ports = (*graph.input, *graph.output)
        ops.require(all(isinstance(info.name, str) for info in ports), "has an input or output whose name is not text")
        arrays = self._initializers(graph)
        self._arrays: Weights | None = arrays
        ops.require(len(arrays) == len(graph.initializer), "has two initializers of one name")
        # A copy without the weights, so that they are held once and the caller may change the original.
        self._body = GraphProto(node=graph.node, output=graph.output).SerializeToString()
        self.functions = {
            (function.domain, function.name, function.overload): FunctionProto.FromString(function.SerializeToString())
            for function in proto.functions
        }
        self.inputs = {info.name: _port(info) for info in graph.input if info.name not in arrays}
        self.outputs = {info.name: _declared(info) for info in graph.output}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None, "_arrays": _in_memory(self._weights())}

    def _initializers(self, graph: GraphProto) -> Weights:
        """Most of a language model is the codes of MatMulNBits. Those are read again when their layer is packed."""
        if not (file := self._file):
            return {tensor.name: files.array_of(tensor, None) for tensor in graph.initializer}
        codes = {name for node in graph.node if node.op_type == "MatMulNBits" for name in node.input[1:2]}
        return {
            tensor.name: files.Deferred(tensor, partial(file.initializer, number))
            if tensor.name in codes and tensor.data_type == tensor.UINT8
            else file.initializer(number, tensor)
            for number, tensor in enumerate(graph.initializer)
        }

    def _weights(self) -> Weights:
        return (
            self._initializers(self._file.model().graph) if self._arrays is None and self._file else self._arrays or {}
        )

    def release_weights(self) -> None:
        """If they are many, and in a file. Each later graph reads them from there."""
        if self._file and self._arrays is not None:
            sizes = (math.prod(x.shape) if isinstance(x, files.Deferred) else x.nbytes for x in self._arrays.values())
            if self._file.can_read_again and sum(sizes) > KEPT_BYTES:
                self._arrays = None
            else:
                self._arrays = _in_memory(self._arrays)
                self._file.close()
                self._file = None

    def graph(self, shapes: Mapping[str, Shape]) -> Graph:
        reader, body = _OnnxReader(self, Counts(shapes)), GraphProto.FromString(self._body)
        with dims.assuming() as assumptions:
            inputs = {name: ops.placeholder(files.held(port.dtype), shapes[name]) for name, port in self.inputs.items()}
            for name, node in inputs.items():
                reader.blank.holding(label(node, name), self.inputs[name].dtype)
            weights = {name: label(reader.initializer(array), name) for name, array in self._weights().items()}
            scope = _Scope({**weights, **inputs}, self.opset)
            results = reader.block(body.node, [info.name for info in body.output], scope)
        if reader.unsupported:
            raise UnsupportedOnnx(refusal(reader.unsupported))
        counts = reader.blank.counts.nodes
        counting = Graph(inputs, counts, frozenset(assumptions), {}, reader.op_types, tuple(counts))
        if reader.needs_sizes:
            is_sized = all(isinstance(size, int) for shape in shapes.values() for size in shape)
            if counts and (is_sized or isinstance(reader.needs_sizes, NeedsCounts)):
                return counting
            raise reader.needs_sizes
        outputs = {info.name: node for info, node in zip(body.output, results, strict=True) if node}
        narrow = reader.blank.narrow
        for info in body.output:
            code, found = info.type.tensor_type.elem_type, reader.blank.dtype(outputs[info.name])
            if code and (declared := files.dtype_of(code)) != found:
                raise ModelError(f"declares output {info.name!r} as {declared.name}, but computes {found.name}")
        outer = {name: narrow[node] for name, node in outputs.items() if node in narrow}
        ops.require(not counts.keys() & outputs, "has an output with a name that kgen needs for a size")
        return replace(counting, outputs=outputs | counts, outer_dtypes=outer)


def _in_memory(weights: Weights) -> Weights:
    return {name: x["value"] if isinstance(x, files.Deferred) else x for name, x in weights.items()}


def _port(info: onnx.ValueInfoProto) -> Port:
    ops.require(info.type.HasField("tensor_type"), f"has an input, {info.name!r}, that is not a tensor")
    tensor = info.type.tensor_type
    shape = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else dims.symbol(size.dim_param if str(size.dim_param).isidentifier() else f"{info.name}[{axis}]")
        for axis, size in enumerate(tensor.shape.dim)
    )
    return Port(files.dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _declared(info: onnx.ValueInfoProto) -> Port:
    """Of an output, whose type is checked only if it is computed."""
    try:
        return _port(info)
    except ModelError:
        return Port(None, None)


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from (name for inner in attribute.g.node for name in _reads(inner))
            yield from (info.name for info in attribute.g.output)


def _in_order(nodes: Iterable[NodeProto], results: Sequence[str]) -> list[NodeProto]:
    """The nodes that `results` need, each after those that it reads."""
    nodes = list(nodes)
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            ops.require(makers.setdefault(name, index) == index, f"two nodes write the tensor {name!r}")
    needs: dict[int, set[int]] = {}
    stack = [makers[name] for name in results if name in makers]
    while stack:
        if (index := stack.pop()) not in needs:
            needs[index] = {makers[name] for name in _reads(nodes[index]) if name in makers}
            stack.extend(needs[index])
    if all(need < index for index in needs for need in needs[index]):
        return [nodes[index] for index in sorted(needs)]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise ModelError(f"node {_name(nodes[error.args[1][0]])!r} depends on itself") from error


def _name(node: NodeProto) -> str:
    return node.name or next(iter(node.output), "")


@dataclass(frozen=True)
class _Scope:
    tensors: Tensors
    opset: int
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # those of the function being expanded
    prefix: str = ""
    depth: int = 0
    holder: tuple[str, str] | None = None  # the name and the op of the model's node, if ONNX defines that by these


class _Unfinished(Exception):
    """A graph in an attribute has no outputs, for a reason that the reader has noted."""


class _OnnxReader:
    def __init__(self, source: OnnxSource, counts: Counts) -> None:
        self.source = source
        self.blank = OnnxCall("", (), {}, (), source.opset, Known(), {}, counts)
        self.unsupported: list[RefusedNode] = []
        self.op_types: dict[str, str] = {}
        self.needs_sizes: NeedsSizes | None = None
        self.count = 0

    def initializer(self, data: np.ndarray | files.Deferred) -> Node:
        if isinstance(data, files.Deferred):
            return Node("constant", (), U8, data.shape, data)
        return self.blank.constant(data)

    def block(self, nodes: Iterable[NodeProto], results: Sequence[str], scope: _Scope) -> list[Node | None]:
        ops.require(scope.depth <= MAX_NESTING, f"functions or branches are nested more than {MAX_NESTING} deep")
        for node in _in_order(nodes, results):
            self.count += 1
            ops.require(self.count <= MAX_NODES, f"there are more than {MAX_NODES} nodes")
            name, op = scope.holder or (scope.prefix + _name(node), f"{node.domain}.{node.op_type}".lstrip("."))
            subject, self.op_types[name] = f"node {name!r} ({op})", op
            try:
                made = self.convert(node, (name, op), scope)
                if any(node.output[len(made) :]):
                    raise UnsupportedOnnx(f"only its first {len(made)} output(s) are supported")
                for result in filter(None, made):
                    ops.check_size(result)
            except UnsupportedOnnx as error:
                self.unsupported.append(RefusedNode(name, op, str(error)))
                made = [None] * len(node.output)
            except _Unfinished:
                made = [None] * len(node.output)
            except NeedsSizes as error:  # reading goes on, to find any unsupported nodes now
                self.needs_sizes, made = error, [None] * len(node.output)
            except KgenError as error:
                raise (error if scope.depth else ModelError(f"{subject}: {error}")) from None
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise ModelError(f"{subject}: its inputs and attributes do not fit together ({error})") from error
            for output, tensor in zip(node.output, made, strict=False):
                scope.tensors[output] = tensor and label(tensor, name)
        return [_find(name, scope) for name in results]

    def convert(self, node: NodeProto, origin: tuple[str, str], scope: _Scope) -> Sequence[Node | None]:
        domain = "" if node.domain == "ai.onnx" else node.domain
        function = self.source.functions.get((node.domain, node.op_type, node.overload))
        converter = CONVERTERS.get((domain, node.op_type))
        schema = None if converter or function else _schema_with_body(domain, node.op_type, scope.opset)
        if not (converter or function or schema):
            raise UnsupportedOnnx("this op is not supported")
        inputs = [_find(tensor, scope) if tensor else None for tensor in node.input]
        if any(
            tensor and found is None and tensor in scope.tensors
            for tensor, found in zip(node.input, inputs, strict=True)
        ):
            return [None] * len(node.output)
        attributes = {a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        given = {key: attribute for key, attribute in attributes.items() if attribute is not None}
        inner = replace(scope, prefix=f"{scope.prefix}{_name(node)}/", depth=scope.depth + 1)
        if converter:
            values = {key: self.setting(attribute) for key, attribute in given.items()}
            shared, name = self.blank, scope.prefix + next(filter(None, node.output), "")
            parts = (shared.known, shared.narrow, shared.counts, name, partial(self.subgraph, inner), shared.stored)
            call = OnnxCall(node.op_type, inputs, values, node.output, scope.opset, *parts)
            made = converter(call)
            made = [made] if isinstance(made, Node) else made
            _refuse(call.unread())
            for result in made:
                if result.op in MOVEMENT and inputs and inputs[0] and node.op_type != "QuantizeLinear":
                    call.holding(result, call.dtype(inputs[0]) if inputs[0].dtype == result.dtype else result.dtype)
            return made
        if schema:
            _refuse([f"the attribute {key}" for key in given if key not in schema.attributes and key[:2] != "__"])
            first = inputs[0] if node.op_type in _SUMMING else None
            inputs = [x and ops.widened(x) for x in inputs] if first else inputs
            function = _body(schema, node, given, inputs, scope.opset)
            given = {key: a.default_value for key, a in schema.attributes.items() if a.default_value.type} | given
            results = self.expand(function, node, inputs, given, replace(inner, holder=origin))
            return [y and ops.narrowed(y, first.dtype) for y in results] if first else results
        assert function
        return self.expand(function, node, inputs, given, inner)

    def subgraph(self, scope: _Scope, graph: GraphProto, inputs: Sequence[Node], place: str) -> list[Node]:
        tensors = {t.name: self.blank.constant(files.array_of(t, None)) for t in graph.initializer}
        ops.require(len(graph.input) >= len(inputs), f"its graph takes {len(graph.input)} inputs, not {len(inputs)}")
        tensors |= {info.name: x for info, x in zip(graph.input, inputs, strict=False)}
        scope = replace(scope, tensors=ChainMap(dict(tensors), scope.tensors), prefix=scope.prefix + place)
        results = self.block(graph.node, [info.name for info in graph.output], scope)
        if None in results:
            raise _Unfinished
        return list(filter(None, results))

    def expand(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Node | None],
        attributes: Mapping[str, AttributeProto],
        scope: _Scope,
    ) -> list[Node | None]:
        tensors: Tensors = {name: source for name, source in zip(function.input, inputs, strict=False) if source}
        body = [NodeProto.FromString(inner.SerializeToString()) for inner in function.node]
        for inner in body:
            inner.input[:] = ["" if name in function.input and name not in tensors else name for name in inner.input]
        opset = next((entry.version for entry in function.opset_import if not entry.domain), scope.opset)
        attributes = {**{attribute.name: attribute for attribute in function.attribute_proto}, **attributes}
        wanted = [name for name, used in zip(function.output, node.output, strict=False) if used]
        results = iter(self.block(body, wanted, replace(scope, tensors=tensors, opset=opset, attributes=attributes)))
        return [next(results) if used else None for used in node.output[: len(function.output)]]

    def setting(self, attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return files.array_of(attribute.t, None)
        return (
            attribute.s.decode() if attribute.type == AttributeProto.STRING else helper.get_attribute_value(attribute)
        )


def _refuse(parts: Sequence[str]) -> None:
    if parts:
        raise UnsupportedOnnx(f"{' and '.join(parts)} {'is' if len(parts) == 1 else 'are'} not supported")


def _find(name: str, scope: _Scope) -> Node | None:
    ops.require(name in scope.tensors, f"nothing makes the tensor {name!r}")
    return scope.tensors[name]


def _schema_with_body(domain: str, op: str, opset: int) -> defs.OpSchema | None:
    """For an op that ONNX defines by other ops."""
    if domain or not defs.has(op, opset):
        return None
    schema: Any = defs.get_schema(op, opset)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _body(
    schema: Any, node: NodeProto, given: Mapping[str, AttributeProto], inputs: Sequence[Node | None], opset: int
) -> FunctionProto:
    if schema.has_function:
        return schema.function_body
    settings = [AttributeProto.FromString(attribute.SerializeToString()) for attribute in given.values()]
    for key, attribute in zip(given, settings, strict=True):
        attribute.name = key
    resolved = NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=settings)
    types = [
        helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), [n if isinstance(n, int) else None for n in x.shape]
        )
        if x
        else onnx.TypeProto()
        for x in inputs
    ]
    body = schema.get_context_dependent_function(resolved.SerializeToString(), [t.SerializeToString() for t in types])
    return FunctionProto.FromString(body)
