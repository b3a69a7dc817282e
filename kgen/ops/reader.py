"""Turns an op spec into Op records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kgen.errors import SpecError
from kgen.ir.op import Op
from kgen.ops.assembly import assemble
from kgen.ops.rules import Refusal
from kgen.ops.schema import ANY_FORMAT, PLACEHOLDER, OpSpec
from kgen.spec.document import Document, Keys, read_document
from kgen.spec.format import Format, read_format


@dataclass(frozen=True)
class OpFile:
    """One op, or a family: the same op over several formats."""

    document: Document
    spec: OpSpec

    @property
    def is_family(self) -> bool:
        return PLACEHOLDER in self.spec.op

    @property
    def written(self) -> dict[str, list[str]]:
        """The formats of each tensor that has any, as written: names, paths or `any`."""
        return _formats_in(self.spec)

    def format_keys(self, tensor: str) -> Keys:
        return "inputs" if tensor in self.spec.inputs else "output", tensor, "format"

    @property
    def members(self) -> list[str]:
        """The tensors whose format the op is named after: those that list several, or else the first in a format."""
        listing = [name for name, formats in self.written.items() if len(formats) > 1 or ANY_FORMAT in formats]
        return listing or list(self.written)[:1]

    @property
    def formats(self) -> tuple[str, ...]:
        return tuple(self.written[self.members[0]]) if self.members else ()

    def read_format(self, written: str, tensor: str | None = None) -> Format:
        try:
            return read_format(written, self.document.path)
        except SpecError as error:
            raise self.document.error(self.format_keys(tensor or self.members[0]), str(error)) from None

    def op(self, weights: Format | None) -> Op:
        """The op with its `members` in this format."""
        chosen = dict.fromkeys(self.members, weights) if weights else {}
        named = {name: self.read_format(own[0], name) for name, own in self.written.items() if name not in chosen}
        return self.op_in(chosen | named)

    def op_in(self, formats: Mapping[str, Format]) -> Op:
        """With a format for each input that names any."""
        name = self.spec.op.replace(PLACEHOLDER, formats[self.members[0]].name) if formats else self.spec.op
        try:
            return assemble(self.spec, name, formats)
        except Refusal as refusal:
            raise self.document.error(refusal.keys, refusal.problem) from None


def read_op_file(path: Path, content: bytes | None = None) -> OpFile:
    document = read_document(path, content)
    if "format" in document.data and "op" not in document.data:
        raise document.error(("format",), "this is a format spec. Name it as the `format` of an op's weights")
    file = OpFile(document, document.validate(OpSpec))
    if file.is_family and not file.formats:
        raise document.error(("op",), f"{PLACEHOLDER} in the name makes a family, but no tensor has a `format`")
    for name in file.members:
        keys = file.format_keys(name)
        if not file.is_family and (len(file.formats) > 1 or ANY_FORMAT in file.formats):
            raise document.error(
                keys, f"each format makes its own op. Name them with `op: {file.spec.op}_{PLACEHOLDER}`"
            )
        if tuple(file.written[name]) != file.formats:
            raise document.error(
                keys, f"a family has one list of formats. Give that of {file.members[0]}, or one format"
            )
    return file


def make_op(spec: Mapping[str, Any]) -> Op:
    """The checked op for a spec that is given as the data of its YAML. Each input names at most one format."""
    try:
        checked = OpSpec.model_validate(spec)
    except ValidationError as error:
        raise SpecError(str(error)) from None
    return assemble(checked, checked.op, {name: read_format(own[0]) for name, own in _formats_in(checked).items()})


def _formats_in(spec: OpSpec) -> dict[str, list[str]]:
    return {name: tensor.format for name, tensor in (*spec.inputs.items(), *spec.output.items()) if tensor.format}
