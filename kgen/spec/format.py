"""The checked record of a weight format, and how it is read from YAML."""

import hashlib
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from string import Template
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from kgen.errors import SpecError
from kgen.spec import format_arrays
from kgen.spec.document import Document, Keys, brief, read_content, read_document, suggest
from kgen.spec.expr import Binary, Expr, Name
from kgen.spec.format_bits import region
from kgen.spec.format_columns import GROUPS
from kgen.spec.format_layout import NAME, Field, Part, read_layout, whole_number
from kgen.spec.format_value import Scope, Table
from kgen.spec.parse import parse_expression
from kgen.spec.search import find_spec

# The canonical form: for each part, by its key, uint8 [N, bytes a row]. See format_columns for one more key.
Blocks = dict[str, np.ndarray]

SCALED = "scaled"  # the parameter that every format has: 1 multiplies its weights by one more array, TENSOR_SCALE
TENSOR_SCALE = "tensor_scale"

_INSTANCE = re.compile(r"(.+?)\s*\(([^()/]*)\)\s*")
_ARGUMENT = re.compile(r"\s*(\w{1,64})\s*=\s*(-?\w{1,16})\s*", re.ASCII)
_F32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Format:
    """Two formats are equal when their names and meanings are; `digest` stands for the meaning."""

    name: str
    digest: str
    weights: int = field(compare=False, repr=False)  # in a block
    fields: tuple[Field, ...] = field(compare=False, repr=False)
    parts: tuple[Part, ...] = field(compare=False, repr=False)  # the first holds the largest blocks
    scope: Scope = field(compare=False, repr=False)
    value: Expr = field(compare=False, repr=False)
    group_index: str | None = field(compare=False, repr=False)  # an optional array with each column's block
    path: Path = field(compare=False, repr=False)
    value_line: int = field(compare=False, repr=False)
    arguments: tuple[tuple[str, str], ...] = field(compare=False, repr=False, default=())  # as given to `read_format`
    text: str = field(compare=False, repr=False, default="")  # of its file when it was read, which may have changed
    short_last_block: bool = field(compare=False, repr=False, default=False)  # whether a row may end in one

    @property
    def bits_per_weight(self) -> float:
        """Leaving out what a row or the tensor stores once."""
        return sum(part.block_bits for part in self.parts) / self.weights

    def array_names(self, tensor: str, given: Collection[str]) -> tuple[str, ...]:
        """Those of a caller's keys that hold the weights called `tensor`."""
        return format_arrays.array_names(self, tensor, given)

    def check_arrays(self, tensor: str, given: Mapping[str, Any]) -> tuple[int, int, Blocks]:
        """N, K and the canonical form of the weights called `tensor`."""
        return format_arrays.check_arrays(self, tensor, given)

    @property
    def k_multiple(self) -> int:
        """What K must be a multiple of: a block, or else the weights that fill whole items of the codes' array."""
        lead = self.parts[0]
        if not self.short_last_block:
            return self.weights
        item_bits = 1 if lead.along_n else 32 if lead.transposed else 8
        return item_bits // math.gcd(item_bits, lead.block_bits // self.weights)

    def shape(self, blocks: Blocks) -> tuple[int, int]:
        """N and K of canonical blocks."""
        lead = self.parts[0]
        rows, size = blocks[lead.key].shape
        if GROUPS in blocks:
            return rows, len(blocks[GROUPS])
        return rows, (size - lead.row_bytes(0)) // lead.block_bytes * self.weights

    def zero_blocks(self, n: int, k: int) -> Blocks:
        return {part.key: np.zeros((n, part.row_bytes(k // self.weights)), np.uint8) for part in self.parts}

    def part_of(self, member: Field) -> Part:
        return next(part for part in self.parts if part.name == member.part)

    def region(self, member: Field, blocks: Blocks, rows: slice = slice(None)) -> np.ndarray:
        """A view [rows, blocks, bytes] of the bytes that a field's positions count from."""
        part = self.part_of(member)
        return region(member, part, blocks[part.key][rows])

    def value_error(self, problem: object, kind: type[SpecError] = SpecError) -> SpecError:
        return kind(f"{self.path}:{self.value_line}: value: {problem}")


class _FormatFile(pydantic.BaseModel, extra="forbid", strict=True):
    format: str
    parameters: dict[str, int | Annotated[str, pydantic.Field(max_length=64)]] = {}  # each `$` copies one
    weights: int | str
    storage: Literal["blocks", "split"] = "blocks"
    last_block: Literal["whole", "short"] = "whole"
    layout: list[dict[str, str]]
    group_index: str | None = None
    tables: dict[str, Any] = {}
    let: dict[str, str | int | float] = {}
    value: str


class _GgufTable(pydantic.BaseModel, extra="forbid", strict=True):
    gguf: str
    shape: list[pydantic.PositiveInt] = pydantic.Field(min_length=2, max_length=2)


def read_format(name_or_path: str | os.PathLike[str], relative_to: Path | None = None, /, **arguments: Any) -> Format:
    """The format of a name or path, which may end in arguments, as `gptq(group=64)` does."""
    if isinstance(name_or_path, str):
        name_or_path, written = split_arguments(name_or_path)
        arguments = written | arguments
    path = find_spec("format", name_or_path, relative_to).absolute()
    return parse_format(path, read_content(path), tuple((name, str(value)) for name, value in arguments.items()))


def split_arguments(written: str) -> tuple[str, dict[str, str]]:
    """`gptq(group=64)` as its name or path, and its arguments."""
    if not (instance := _INSTANCE.fullmatch(written[:4096])):
        return written, {}
    pairs = [_ARGUMENT.fullmatch(text) for text in instance[2].split(",") if text.strip()]
    if not all(pairs):
        raise SpecError(f"cannot read the arguments of {brief(written)}. Write name(parameter=value, ...)")
    return instance[1], {pair[1]: pair[2] for pair in pairs if pair}


@lru_cache(maxsize=512)
def parse_format(path: Path, content: bytes, arguments: tuple[tuple[str, str], ...]) -> Format:
    """The path only names the spec in errors."""
    document = read_document(path, content)
    if "op" in document.data:
        raise document.error(("op",), "this is an op spec, where a format is needed")
    if isinstance(document.data.get("layout"), dict):
        raise document.error(("layout",), "fields are a list, since their order matters. Start each line with `- `")
    file = document.validate(_FormatFile)
    names: list[tuple[Keys, str | None]] = [(("format",), file.format), (("group_index",), file.group_index)]
    names += [((key, name), name) for key in ("parameters", "tables", "let") for name in getattr(file, key)]
    for keys, word in names:
        if word is not None and not NAME.fullmatch(word):
            raise document.error(keys, f"{brief(word)} is not a name. Use up to 64 ASCII letters, digits and _")
    name, parameters, is_scaled = _instance(document, file, dict(arguments))

    def filled(text: object, keys: Keys) -> str:
        try:
            return Template(str(text)).substitute(parameters)
        except (KeyError, ValueError):
            raise document.error(keys, f"a $ in {brief(text)} names nothing under `parameters`") from None

    weights_text = filled(file.weights, ("weights",))
    with _located(document, ("weights",)):
        weights = whole_number(weights_text, "the number of weights in a block")
    lines = []
    for number, line in enumerate(file.layout):
        if len(line) != 1:
            raise document.error(("layout", number), "each line is one `- name: type`. Start every one with a dash")
        lines += [(key, filled(text, ("layout", number))) for key, text in line.items()]
    lines += [(TENSOR_SCALE, "f32 per tensor")] * is_scaled
    fields, parts = read_layout(document, lines, file.storage == "split")
    if is_short := file.last_block == "short":
        with _located(document, ("last_block",)):
            _check_short(weights, fields, parts)
    scope = Scope(weights, fields, {key: _table(document, key) for key in file.tables})
    for key, definition in file.let.items():
        text = filled(definition, ("let", key))
        with _located(document, ("let", key)):
            scope.define(key, parse_expression(text))
    text = filled(file.value, ("value",))
    with _located(document, ("value",)):
        value = parse_expression(text)
        value = Binary("*", Name(TENSOR_SCALE), value) if is_scaled else value
        scope.check_value(value)

    meaning = repr((weights, fields, parts, scope.tables, scope.lets, value, file.group_index))
    meaning += "".join(f"{p.name} {p.in_planes} {p.less} {p.borrows}" for p in parts if p.in_planes or p.less)
    digest = hashlib.sha256(meaning.encode()).hexdigest()[:32]
    origin = path, document.lines.get(("value",), 1), arguments, content.decode(json.detect_encoding(content))
    return Format(name, digest, weights, fields, parts, scope, value, file.group_index, *origin, is_short)


def _check_short(weights: int, fields: tuple[Field, ...], parts: tuple[Part, ...]) -> None:
    """A row can stop inside a block only if each array is a plain stream, whose length then gives K."""
    for part in (part for part in parts if part.block_bits):
        first, *others = (member for member in fields if member.part == part.name)
        is_stream = not others and first.type != "trit" and first.axes in ((), ((first.count, first.bits),))
        if not is_stream or (part is parts[0] and first.count != weights):
            raise SpecError(
                f"a row of {part.name} cannot stop inside a block. Each array must be one field in plain order, "
                "and the largest must have an entry for every weight"
            )


@contextmanager
def _located(document: Document, keys: Keys) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise document.error(keys, str(error)) from None


def _instance(document: Document, file: _FormatFile, arguments: dict[str, str]) -> tuple[str, dict[str, str], bool]:
    """The name of an instance, which has each argument that is not the default; its parameters; and SCALED."""
    defaults = {key: str(value) for key, value in file.parameters.items()}
    scaled = "0" if SCALED in defaults else arguments.pop(SCALED, "0")
    if scaled not in ("0", "1"):
        raise SpecError(f"the parameter {SCALED} of {file.format} is 0 or 1, not {brief(scaled)}")
    for key, value in arguments.items():
        if key not in defaults:
            raise document.error(
                ("parameters",), f"{file.format} has no parameter {brief(key)}. {suggest(key, defaults)}"
            )
        if not re.fullmatch(r"\w{1,16}", value, re.ASCII):
            raise document.error(("parameters", key), f"expected a count or the name of a type, not {brief(value)}")
    changed = [f"_{key}{arguments[key]}" for key in defaults if arguments.get(key, defaults[key]) != defaults[key]]
    return file.format + "".join(changed) + f"_{SCALED}" * int(scaled), defaults | arguments, scaled == "1"


def _table(document: Document, name: str) -> Table:
    keys, data = ("tables", name), document.data["tables"][name]
    if isinstance(data, dict):
        source = document.validate(_GgufTable, keys)
        return Table(name, source.shape[0], source.shape[1], gguf_type=source.gguf.upper())
    if not isinstance(data, list) or not data:
        raise document.error(
            keys, "a table is a list of numbers, a list of equal lists, or {gguf: TYPE, shape: [R, W]}"
        )
    rows = [row if isinstance(row, list) else [row] for row in data]
    for number, row in enumerate(rows):
        if not row or len(row) != len(rows[0]):
            raise document.error((*keys, number), f"this row has {len(row)} entries, and the first has {len(rows[0])}")
        if not all(type(entry) in (int, float) and abs(entry) <= _F32_MAX for entry in row):
            raise document.error((*keys, number), f"expected numbers in float32's range, not {brief(data[number])}")
    return Table(name, len(rows), len(rows[0]), tuple(np.array(rows, np.float32).ravel().tolist()))
