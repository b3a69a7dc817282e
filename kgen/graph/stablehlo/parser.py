"""Reads a file with MLIR's parser and verifier, into plain records that need no MLIR context."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from kgen.errors import ModelError
from kgen.graph.elementwise import is_float
from kgen.graph.ops import require
from kgen.graph.stablehlo.constraints import explained
from kgen.graph.stablehlo.types import TensorType, Unsupported, tensor_type

MAGIC = b"ML\xefR"
MAX_BRACKETS = 200  # one inside the other. MLIR's parser recurses, and would overflow its stack

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_NESTED = rf'(?:{_STRING}|[^()"\n]++)*+'
for _ in range(4):
    _NESTED = rf'(?:{_STRING}|[^()"\n]++|\({_NESTED}\))*+'
_LOCATION = re.compile(rf"({_STRING}|//.*|=\s*loc\()|(?<=\s)loc\({_NESTED}\)")
_NOT_BRACKETS = re.compile(rf'{_STRING}|//.*|->|[^][(){{}}<>"/-]+|[-"/]')

_RECORDS = {
    stablehlo.DotDimensionNumbers: "#stablehlo.dot<",
    stablehlo.ConvDimensionNumbers: "#stablehlo.conv<",
    stablehlo.GatherDimensionNumbers: "#stablehlo.gather<",
}


@dataclass(frozen=True)
class Block:
    """Values are numbered through the whole file."""

    arguments: tuple[int, ...]
    operations: tuple["Operation", ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Operation:
    name: str  # without "stablehlo."
    place: str  # such as "line 3"
    operands: tuple[int, ...]
    results: tuple[int, ...]
    attributes: Mapping[str, Any]
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Module:
    functions: Mapping[str, Block]
    entry: str
    types: list[TensorType | Unsupported]  # of each value


def new_context() -> ir.Context:
    """One that knows StableHLO and quantized types."""
    context, registry = ir.Context(), ir.DialectRegistry()
    context.enable_multithreading(False)
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    # Reading any artifact is the one way that jaxlib offers to load the dialect of quantized types.
    empty = stablehlo.serialize_portable_artifact_str("module {}", stablehlo.get_current_version())
    stablehlo.deserialize_portable_artifact(context, empty)
    # Ops of other dialects are then listed with the rest that kgen cannot run.
    context.allow_unregistered_dialects = True
    return context


def read(path: Path) -> Module:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}") from error
    context = new_context()
    module = _from_bytecode(data, context) if data.startswith(MAGIC) else _from_text(data, context)
    return _Copier().module(module.operation)


def _from_text(data: bytes, context: ir.Context) -> ir.Module:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError("is neither MLIR bytecode nor UTF-8 text") from error
    brackets = np.frombuffer(_NOT_BRACKETS.sub("", text).encode(), np.uint8)
    depth = np.cumsum(np.where(np.isin(brackets, list(b"([{<")), 1, -1)).max(initial=0)
    require(depth <= MAX_BRACKETS, f"has brackets nested more than {MAX_BRACKETS} deep")
    # An op that names no location of its own is given its line in this file.
    text = _LOCATION.sub(lambda found: found[1] or "", text)
    try:
        return ir.Module.parse(text, context)
    except ir.MLIRError as error:
        raise ModelError(_problem(error.error_diagnostics)) from None


def _problem(diagnostics: Sequence[Any]) -> str:
    """The first message says most, but only a later one may have a place."""
    place = next(filter(None, (_place(diagnostic.location) for diagnostic in diagnostics)), "")
    return f"{place and f'{place}: '}{explained(diagnostics[0].message)}"


def _from_bytecode(data: bytes, context: ir.Context) -> ir.Module:
    problems: list[str] = []

    def note(diagnostic: ir.Diagnostic) -> bool:
        problems.append(_problem([diagnostic]))
        return True

    handler = context.attach_diagnostic_handler(note)
    try:
        module = stablehlo.deserialize_portable_artifact(context, data)
        module.operation.verify()
        return module
    except (ValueError, ir.MLIRError) as error:
        version = stablehlo.get_current_version()
        problem = problems[0] if problems else error
        raise ModelError(f"is damaged, invalid, or newer than jaxlib's StableHLO {version}: {problem}") from None
    finally:
        handler.detach()


def _place(location: Any) -> str:
    """Bytecode has no lines of its own, but may keep those of its source."""
    location = ir.Location.from_attr(location.attr, location.context)  # a diagnostic's comes without its class
    if isinstance(location, ir.FileLineColLoc) and location.start_line:
        source = "" if location.filename == "-" or "\n" in location.filename else f" of {location.filename}"
        return f"line {location.start_line}{source}"
    if isinstance(location, ir.NameLoc):
        return _place(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return _place(location.callee)
    return next(filter(None, map(_place, location.locations)), "") if isinstance(location, ir.FusedLoc) else ""


class _Copier:
    def __init__(self) -> None:
        self.numbers: dict[ir.Value, int] = {}
        self.types: list[TensorType | Unsupported] = []
        self.known_types: dict[ir.Type, TensorType | Unsupported] = {}
        self.count = 0

    def module(self, module: Any) -> Module:
        members = [member.operation for member in module.regions[0].blocks[0]]
        require(all(member.name != "builtin.module" for member in members), "holds several modules. Keep one")
        found = {
            f.attributes["sym_name"].value: f for f in members if f.name == "func.func" and len(f.regions[0].blocks)
        }
        public = [name for name, f in found.items() if _attribute_of(f, "sym_visibility") in (None, "public")]
        require(found, "holds no function")
        require("main" in found or len(public) == 1, f"has no function @main, but {', '.join(found)}")
        functions = {name: self.block(f.regions[0], _place(f.location)) for name, f in found.items()}
        return Module(functions, "main" if "main" in found else public[0], self.types)

    def block(self, region: Any, place: str) -> Block:
        require(len(region.blocks) == 1, f"{place}: a function or a body must be one block")
        arguments = self.define(region.blocks[0].arguments, place)
        operations = [self.operation(view.operation) for view in region.blocks[0]]
        require(operations, f"{place}: a function or a body must return")
        return Block(arguments, tuple(operations[:-1]), operations[-1].operands)

    def operation(self, op: Any) -> Operation:
        self.count += 1
        place = _place(op.location) or f"op {self.count}"
        attributes: dict[str, Any] = {}
        for name in op.attributes:
            value = _attribute(op.attributes[name])
            attributes |= value if isinstance(value, dict) else {name: value}
        is_known = op.name.startswith("stablehlo.")
        return Operation(
            op.name.removeprefix("stablehlo."),
            place,
            tuple(self.numbers[value] for value in op.operands),
            self.define(op.results, place),
            attributes,
            tuple(self.block(region, place) for region in op.regions if is_known),
        )

    def define(self, values: Any, place: str) -> tuple[int, ...]:
        for value in values:
            if value.type not in self.known_types:
                try:
                    self.known_types[value.type] = tensor_type(str(value.type))
                except Unsupported as error:
                    self.known_types[value.type] = error
                except ModelError as error:
                    raise ModelError(f"{place}: {error}") from None
            self.numbers[value] = len(self.types)
            self.types.append(self.known_types[value.type])
        return tuple(self.numbers[value] for value in values)


def _attribute_of(op: Any, name: str) -> Any:
    return _attribute(op.attributes[name]) if name in op.attributes else None


def _attribute(attribute: Any) -> Any:
    """Dimension numbers give a dict of their fields. What no converter reads is left as text."""
    if isinstance(attribute, ir.DenseElementsAttr):
        return _elements(attribute)
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    printed = str(attribute)
    for record, start in _RECORDS.items():
        if printed.startswith(start):
            numbers = record(attribute)
            fields = (name for name in dir(record) if name.endswith(("dimension", "dimensions", "dim", "dims", "map")))
            return {name: getattr(numbers, name) for name in fields}
    return printed


def _elements(attribute: Any) -> np.ndarray | None:
    """A splat is a broadcast of its one value. None for a type that is not supported."""
    try:
        kind = tensor_type(str(attribute.type))
    except Unsupported:
        return None
    shape = tuple(size or 0 for size in kind.shape)
    if 0 in shape:
        return np.zeros(shape, kind.dtype)
    if kind.element.isbuiltin == 1 and not attribute.is_splat:
        return np.array(attribute)
    # MLIR hands out no buffer of the other types. It prints long tensors as their bytes.
    printed = str(attribute).partition("<")[2].partition(">")[0]
    if printed.startswith('"'):
        flat = np.frombuffer(bytes.fromhex(printed[3:-1]), kind.element).astype(kind.dtype)
    else:
        flat = np.array([_element(word, kind.dtype) for word in re.findall(r"[^][, ]+", printed)], kind.dtype)
    return np.broadcast_to(flat[0], shape) if attribute.is_splat else flat.reshape(shape)


def _element(word: str, dtype: np.dtype) -> Any:
    if not is_float(dtype):
        return word == "true" if dtype.kind == "b" else int(word)
    return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype) if word.startswith("0x") else float(word)
