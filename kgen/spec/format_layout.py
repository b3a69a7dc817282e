"""The `layout` of a format: its fields, where their bits lie, and the arrays that hold them."""

import dataclasses
import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from kgen.errors import SpecError
from kgen.spec.document import Document, brief, suggest
from kgen.spec.expr import Binary, Expr, Number
from kgen.spec.parse import parse_expression

MAX_WEIGHTS = 1 << 16
MAX_FIELDS = 64
TRITS_A_BYTE = 5
PLANE_RUN = 32  # entries whose bit planes lie together
# The bits of the exponent and the mantissa, of signed floats that have no NaN and no infinity. Each is a small table.
SMALL_FLOATS = {"e2m1": (2, 1), "e2m3": (2, 3), "e3m2": (3, 2)}
FLOAT_BITS = {"f32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8, "ue4m3": 8, "ue8m0": 8}
FLOAT_BITS |= {kind: 1 + sum(bits) for kind, bits in SMALL_FLOATS.items()}
TYPE_BITS = {**FLOAT_BITS, **{f"{sign}{bits}": bits for sign in "ui" for bits in range(1, 17)}, "trit": 2}
BLOCKS = "blocks"  # the part that holds the interleaved fields of a format that is not split
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")

Place = Literal["block", "head", "tail"]
Axes = tuple[tuple[int, int], ...]  # (length, stride in bits)

_MEMBER = re.compile(r"\s*(\w+)\s*(?:\[([^\]]*)\])?\s*")
_LINE = re.compile(r"(?:\((?P<members>[^()]*)\)|(?P<type>\w+))\s*(?:\[(?P<count>[^\]]*)\])?(?P<options>.*)")
_OPTION = re.compile(
    r"stripe (?P<stripe>[0-9]{1,6})|per (?P<per>row|tensor)|(?P<transposed>transposed)|packed along (?P<along>[KN])"
    r"|order(?P<order>(?: [0-9]{1,2}\b)+)|default (?P<default>middle|[0-9]{1,5})"
    r"|planes from (?P<planes>[0-9]{1,2})|less (?P<less>[0-9]{1,5})|borrow (?P<borrow>[01])"
)
_OPTIONS = (
    "stripe S, per row, per tensor, transposed, packed along N, order A B C..., default V, "
    "planes from B, less V, borrow 0 or 1"
)


@dataclass(frozen=True)
class Field:
    """An array of numbers. Entry (i, j...) of `axes`, in row-major order, starts at bit start + i * stride_0 + ...

    Bits count from the low bit of the first byte of `place`. A trit's position is that of its byte, plus its digit.
    """

    name: str
    type: str
    part: str
    place: Place
    start: int
    axes: Axes
    count: int  # of entries; only the last byte of an array of trits leaves it below the product of the lengths

    @property
    def bits(self) -> int:
        return TYPE_BITS[self.type]

    @property
    def is_float(self) -> bool:
        return self.type in FLOAT_BITS

    @cached_property
    def positions(self) -> np.ndarray:
        positions = np.array(self.start)
        for length, stride in self.axes:
            positions = np.add.outer(positions, np.arange(length) * stride)
        return positions.ravel()[: self.count]


@dataclass(frozen=True)
class Part:
    """One array of a format's weights. In canonical form each of its rows is uint8: a head, whole blocks, a tail."""

    name: str
    block_bits: int = 0  # a canonical block is padded to whole bytes; in a caller's array, only a row is
    head_bits: int = 0
    tail_bits: int = 0
    per_tensor: bool = False  # a caller gives the head once, not for each row
    element: str | None = None  # the type, if the part is one field in plain order
    transposed: bool = False  # a caller's array has N as its last axis
    along_n: bool = False  # its 32-bit words hold entries of consecutive rows
    order: tuple[int, ...] = ()  # which of a word's entries each of its slots holds
    default: int | None = None  # the bits of every entry when a caller leaves the array out
    # How a caller's words differ from a plain stream. They count in a digest only where they are set.
    in_planes: bool = dataclasses.field(default=False, repr=False)  # of 4, 2 and 1 bits for each PLANE_RUN entries
    less: int = dataclasses.field(default=0, repr=False)  # each entry is stored less this; never in planes
    borrows: bool = dataclasses.field(default=False, repr=False)  # `less` is subtracted from whole words at once

    @property
    def key(self) -> str:
        """Its key in canonical blocks, which no field's name can equal."""
        return f"{self.name}.bytes"

    @property
    def block_bytes(self) -> int:
        return -(-self.block_bits // 8)

    @property
    def head_bytes(self) -> int:
        return -(-self.head_bits // 8)

    @property
    def tail_bytes(self) -> int:
        return -(-self.tail_bits // 8)

    def row_bytes(self, blocks: int) -> int:
        return self.head_bytes + blocks * self.block_bytes + self.tail_bytes


@dataclass(frozen=True)
class _Line:
    fields: tuple[Field, ...]  # placed as if the line began a block
    bits: int
    options: dict[str, str]


def read_layout(
    document: Document, lines: list[tuple[str, str]], split: bool
) -> tuple[tuple[Field, ...], tuple[Part, ...]]:
    """The fields and parts of (names, type) lines. The first part is the one with the largest block."""
    fields: dict[str, Field] = {}
    parts: dict[str, Part] = {}
    for number, (names, text) in enumerate(lines):
        try:
            line = _parse_line([name.strip() for name in names.split(",")], " ".join(text.split()))
            for field in _place(line, parts, split):
                if field.name in fields:
                    raise SpecError(f"the field {field.name!r} is declared twice. Rename one")
                fields[field.name] = field
            if len(fields) > MAX_FIELDS:
                raise SpecError(f"a format may have at most {MAX_FIELDS} fields")
        except SpecError as error:
            raise document.error(("layout", number, names), str(error)) from None
    ordered = sorted(parts.values(), key=lambda part: -part.block_bits)
    if not ordered or not ordered[0].block_bits:
        raise document.error(("layout",), "no field is stored for each block. Add the codes, such as `- q: u4[32]`")
    lead = ordered[0]
    for what, bits in (("a block", lead.block_bits), ("a row's head", lead.head_bits), ("its tail", lead.tail_bits)):
        if bits % 8:
            where = f" of {lead.name}" if split else ""
            fix = "Change `weights`" if split else f"Add a field such as `- padding: u{-bits % 8}`"
            raise document.error(("layout",), f"{what}{where} has {bits} bits, which is not whole bytes. {fix}")
    if lead.default is not None or (lead.transposed and lead.element is None):
        raise document.error(("layout",), f"{lead.name} gives the weights their shape, so it can have no default")
    return tuple(fields.values()), tuple(ordered)


def whole_number(text: str, what: str) -> int:
    """A count, which may be arithmetic on numbers so that it can follow a parameter."""

    def evaluate(expr: Expr) -> float:
        match expr:
            case Number(value):
                return value
            case Binary(operator, left, right):
                a, b = evaluate(left), evaluate(right)
                return {"+": a + b, "-": a - b, "*": a * b, "/": a / b if b else math.nan}[operator]
        raise SpecError(f"{what} must be a number, not {brief(str(expr))}. A parameter is written $name")

    value = evaluate(parse_expression(text))
    if not (1 <= value <= MAX_WEIGHTS and value.is_integer()):
        raise SpecError(f"{what} must be a whole number from 1 to {MAX_WEIGHTS}, not {value:g}")
    return int(value)


def _parse_line(names: list[str], text: str) -> _Line:
    if bad := [name for name in names if not NAME.fullmatch(name)]:
        raise SpecError(f"{brief(bad[0])} is not a name. Use up to 64 ASCII letters, digits and _")
    if not (line := _LINE.fullmatch(text)):
        raise SpecError(f"cannot read {brief(text)}. Write a type such as f16, u4[32] stripe 16 or (u6, u2)[4]")
    members = [_parse_member(member) for member in (line["type"] or line["members"]).split(",")]
    if len(members) != len(names):
        raise SpecError(f"{len(names)} name(s) for {len(members)} type(s). Write `a, b: (u6, u2)[4]`")
    records = 1 if line["count"] is None else whole_number(line["count"], "a length")
    options = _parse_options(line["options"].strip())
    stripe = int(options["stripe"]) if "stripe" in options else None
    if stripe == 0:
        raise SpecError("a stripe is 1 byte or more")
    if any(kind == "trit" for kind, _ in members):
        if line["type"] is None:
            raise SpecError("trits share their bytes with no other field. Give them a line of their own")
        return _trits(names[0], records, stripe or 1, options)

    width = sum(TYPE_BITS[kind] * length for kind, length in members)
    axes: Axes = ((records, width),)
    if stripe:
        if 8 % width:
            raise SpecError(f"`stripe` needs entries of 1, 2, 4 or 8 bits, not {width}. Split them into such fields")
        run = stripe * 8 // width
        if records % run:
            raise SpecError(f"stripe {stripe} holds {run} entries at a time, and {records} is not a multiple of {run}")
        axes = ((records // run, stripe * 8), (8 // width, width), (stripe, 8))
    fields, start = [], 0
    for name, (kind, length) in zip(names, members, strict=True):
        if records * length > MAX_WEIGHTS:
            raise SpecError(f"a field may have at most {MAX_WEIGHTS} entries")
        own = tuple(axis for axis in (*axes, (length, TYPE_BITS[kind])) if axis[0] > 1)
        fields.append(Field(name, kind, "", "block", start, own, records * length))
        start += TYPE_BITS[kind] * length
    return _Line(tuple(fields), records * width, options)


def _parse_member(text: str) -> tuple[str, int]:
    member = _MEMBER.fullmatch(text)
    if not member or member[1] not in TYPE_BITS:
        word = member[1] if member else text.strip()
        hint = suggest(word, TYPE_BITS)
        raise SpecError(
            f"unknown type {brief(word)}. The types are u1 to u16, i1 to i16, {', '.join(FLOAT_BITS)} and trit"
            + (f". {hint}" if hint.startswith("Did") else "")
        )
    return member[1], 1 if member[2] is None else whole_number(member[2], "a length")


def _parse_options(text: str) -> dict[str, str]:
    options: dict[str, str] = {}
    while text:
        option = _OPTION.match(text)
        if not option or not option.lastgroup or option.lastgroup in options or text[option.end() :][:1] not in " ":
            raise SpecError(f"cannot read {brief(text)}. A type may be followed, once each, by: {_OPTIONS}")
        options[option.lastgroup] = option[option.lastgroup]
        text = text[option.end() :].lstrip()
    return options


def _trits(name: str, count: int, stripe: int, options: dict[str, str]) -> _Line:
    if count % stripe:
        raise SpecError(f"{count} trits do not fill stripes of {stripe} bytes evenly")
    runs = -(-count // (stripe * TRITS_A_BYTE))
    axes = ((runs, stripe * 8), (TRITS_A_BYTE, 1), (stripe, 8))
    return _Line((Field(name, "trit", "", "block", 0, axes, count),), runs * stripe * 8, options)


def _place(line: _Line, parts: dict[str, Part], split: bool) -> list[Field]:
    """Appends a line to its part, and returns its fields in their places."""
    first, per = line.fields[0], line.options.get("per")
    if per and any(field.count > 1 for field in line.fields):
        raise SpecError(f"a field stored per {per} is one number, not an array")
    if split or per == "tensor":
        if first.name == BLOCKS:
            raise SpecError(f"{BLOCKS!r} names the array of a format that is not split. Rename the field")
        part = _own_part(line)
    else:
        if stray := line.options.keys() - {"per", "stripe"}:
            raise SpecError(f"`{stray.pop()}` describes a tensor of its own. Add `storage: split`")
        part = parts.get(BLOCKS, Part(BLOCKS))
    place: Place = "block" if not per else "tail" if part.block_bits else "head"
    if place == "block" and part.tail_bits:
        raise SpecError("fields stored per row come before all the others or after them, not among them")
    start = getattr(part, f"{place}_bits")
    if start % 8 and ("stripe" in line.options or first.type == "trit"):
        raise SpecError(f"this field fills whole bytes, but starts at bit {start}. Move it, or add padding before it")
    parts[part.name] = replace(part, **{f"{place}_bits": start + line.bits})  # type: ignore[arg-type]
    return [replace(field, part=part.name, place=place, start=start + field.start) for field in line.fields]


def _own_part(line: _Line) -> Part:
    field, options = line.fields[0], line.options
    plain = len(line.fields) == 1 and field.type != "trit" and "stripe" not in options
    if not plain and (stray := options.keys() - {"per", "stripe"}):
        raise SpecError(f"`{stray.pop()}` needs a line of one field in plain order")
    transposed, along_n = "transposed" in options, options.get("along") == "N"
    if (along_n and not transposed) or (transposed and options.get("per") == "tensor"):
        raise SpecError("`packed along N` needs `transposed`, and `per tensor` goes with neither")
    order = tuple(map(int, options.get("order", "").split()))
    if order and (not along_n or len(order) * field.bits != 32 or sorted(order) != list(range(len(order)))):
        raise SpecError("`order` follows `packed along N`, and lists each entry of a 32-bit word once, from 0")
    default = None
    if "default" in options:
        default = 1 << field.bits - 1 if options["default"] == "middle" else int(options["default"])
        if field.type[0] != "u" or field.is_float or default >> field.bits:
            raise SpecError("a default is `middle` or a value of the field, which must be an unsigned integer")
    element = field.type if plain else None
    part = Part(field.name, 0, 0, 0, options.get("per") == "tensor", element, transposed, along_n, order, default)
    return _with_word_options(part, field, options)


def _with_word_options(part: Part, member: Field, options: dict[str, str]) -> Part:
    is_unsigned, less = member.type[0] == "u" and not member.is_float, int(options.get("less", 0))
    if "planes" in options and not (is_unsigned and part.transposed):
        raise SpecError("`planes from` is for an unsigned integer that is `transposed`")
    if "less" in options and (not is_unsigned or not part.along_n or less >> member.bits):
        raise SpecError("`less` takes a value of the field, which must be an unsigned integer `packed along N`")
    if "borrow" in options and "less" not in options:
        raise SpecError("`borrow` says how `less` is subtracted, so it needs `less`")
    if member.bits in (3, 5, 6, 7) and member.bits >= int(options.get("planes", 8)):
        return replace(part, in_planes=True)
    borrows = bool(less) and options.get("borrow") == "1" and 32 % member.bits == 0
    return replace(part, less=less, borrows=borrows)
