"""Reads a file with MLIR's parser and verifier, into plain records that need no MLIR context."""

import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from kgen.errors import ModelError
from kgen.graph.elementwise import is_float
from kgen.graph.ops import require
from kgen.graph.stablehlo.constraints import explained
from kgen.graph.stablehlo.context import new_context
from kgen.graph.stablehlo.types import TensorType, UnsupportedStablehlo, tensor_type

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
    types: list[TensorType | UnsupportedStablehlo]  # of each value


def read(path: Path) -> Module:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}") from error
    context, is_bytecode = new_context(), data.startswith(MAGIC)
    try:
        text = (_as_text(data) if is_bytecode else data).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError("is neither MLIR bytecode nor UTF-8 text") from error
    brackets = np.frombuffer(_NOT_BRACKETS.sub("", text).encode(), np.uint8)
    depth = np.cumsum(np.where(np.isin(brackets, list(b"([{<")), 1, -1)).max(initial=0)
    require(depth <= MAX_BRACKETS, f"has brackets nested more than {MAX_BRACKETS} deep")
    if not is_bytecode:
        # An op that names no location of its own is given its line in this file.
        text = _LOCATION.sub(lambda found: found[1] or "", text)
    try:
        return _Copier().module(ir.Module.parse(text, context).operation)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        raise ModelError(_problem(first.location, first.message)) from None
    except RuntimeError as error:  # how the bindings refuse a name that is not text
        raise ModelError("is damaged: it holds a name that is not UTF-8") from error


def _as_text(bytecode: bytes) -> bytes:
    """In a process of its own, since MLIR's reader can crash or hang on a damaged file."""
    refusal = f"is damaged, invalid, or newer than jaxlib's StableHLO {stablehlo.get_current_version()}"
    command = [sys.executable, "-P", str(Path(__file__).with_name("context.py"))]
    try:
        done = subprocess.run(command, input=bytecode, capture_output=True, timeout=60 + len(bytecode) / 1e6)
    except subprocess.TimeoutExpired:
        raise ModelError(f"{refusal}: reading it does not end") from None
    if done.returncode == 0:
        return done.stdout
    found = re.search(r"^(loc\(.*\)): error: (.*)", done.stderr.decode(errors="replace"), re.MULTILINE)
    raise ModelError(f"{refusal}: {_problem(found[1], found[2])}" if found else refusal)


def _problem(location: ir.Location | str, message: str) -> str:
    return ": ".join(filter(None, (_place(location), explained(message))))


def _place(location: ir.Location | str) -> str:
    """The innermost line. Bytecode has no lines of its own, but may keep those of its source."""
    if not (found := re.search(r'"([^"]*)":([1-9]\d*):', str(location))):
        return ""
    name = unquote(found[1].replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%"))
    return f"line {found[2]}" if name == "-" else f"line {found[2]} of {name}"


class _Copier:
    def __init__(self) -> None:
        self.numbers: dict[ir.Value, int] = {}
        self.types: list[TensorType | UnsupportedStablehlo] = []
        self.known_types: dict[ir.Type, TensorType | UnsupportedStablehlo] = {}
        self.count = 0

    def module(self, module: Any) -> Module:
        members = [member.operation for member in module.regions[0].blocks[0]]
        require(all(member.name != "builtin.module" for member in members), "holds several modules. Keep one")
        found = {_attribute_of(f, "sym_name"): f for f in members if f.name == "func.func" and len(f.regions[0].blocks)}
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
                except UnsupportedStablehlo as error:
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
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):  # that of a custom call may be any bytes
        return attribute.value_bytes.decode(errors="replace")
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
    except UnsupportedStablehlo:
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
