"""Turns an op spec into Op records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from kgen.errors import SpecError
from kgen.ir.op import NESTS, Op
from kgen.ops.assembly import Assembly
from kgen.ops.nest_reader import NestAssembly
from kgen.ops.nest_rules import check_nest
from kgen.ops.rules import Refusal, check_op
from kgen.ops.schema import ANY_FORMAT, PLACEHOLDER, OpSpec
from kgen.spec.document import Document, Keys, read_document

if TYPE_CHECKING:
    from kgen.spec.format import Format


@dataclass(frozen=True)
class OpFile:
    """One op, or a family: the same op over several formats."""

    document: Document
    spec: OpSpec
    format_keys: Keys  # where the formats are named
    formats: tuple[str, ...]  # as written: names, paths or `any`

    @property
    def is_family(self) -> bool:
        return PLACEHOLDER in self.spec.op

    def op(self, weights: Format | None) -> Op:
        """The op with its weights in this format."""
        try:
            return _assembled(self.spec, weights)
        except Refusal as refusal:
            raise self.document.error(refusal.keys, refusal.problem) from None


def read_op_file(path: Path, content: bytes | None = None) -> OpFile:
    document = read_document(path, content)
    if "format" in document.data and "op" not in document.data:
        raise document.error(("format",), "this is a format spec. Name it as the `format` of an op's weights")
    spec = document.validate(OpSpec)
    in_formats = [name for name, tensor in spec.inputs.items() if tensor.format]
    if len(in_formats) > 1:
        raise document.error(("inputs", in_formats[1], "format"), "only the weights may be in a format. Use `dtype`")
    keys: Keys = ("inputs", in_formats[0], "format") if in_formats else ("op",)
    formats = tuple(name for tensor in spec.inputs.values() for name in tensor.format or ())
    file = OpFile(document, spec, keys, formats)
    if file.is_family and not formats:
        raise document.error(keys, f"{PLACEHOLDER} in the name makes a family, but no input has a `format`")
    if not file.is_family and (len(formats) > 1 or ANY_FORMAT in formats):
        raise document.error(keys, f"each format makes its own op. Name them with `op: {spec.op}_{PLACEHOLDER}`")
    return file


def make_op(spec: Mapping[str, Any]) -> Op:
    """The checked op for a spec that is given as the data of its YAML, with no format in it."""
    try:
        return _assembled(OpSpec.model_validate(spec), None)
    except ValidationError as error:
        raise SpecError(str(error)) from None


def _assembled(spec: OpSpec, weights: Format | None) -> Op:
    op = (NestAssembly(spec) if spec.kind in NESTS else Assembly(spec, weights)).op()
    (check_nest if op.is_nest else check_op)(op)
    return op
