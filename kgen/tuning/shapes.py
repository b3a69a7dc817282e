"""Shapes as users write them: sizes by the spec's own axis names, and attributes. What they leave out is usual."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kgen.errors import KgenError
from kgen.ir.attributes import attribute_names
from kgen.ir.axes import axis_names, matrix_form, roles
from kgen.ir.fused import FusedForm, fused_form
from kgen.ir.op import REST, Op
from kgen.ir.rows import tables, usual_row_sizes
from kgen.ir.shapes import MAX_SIZE
from kgen.runtime.records import LAST_BUCKET, bucket
from kgen.spec.document import suggest

BATCH, SLOTS = "BATCH", "S"  # stand for `...`
USUAL_ROWS = (1, 16, 512)  # decoding, a batch of decodes, and a prompt
USUAL_WIDTH = 4096

_SIDES = {1: 1024, 2: 56, 3: 16}  # by the number of spatial axes


class OpShape(NamedTuple):
    sizes: tuple[tuple[str, int], ...]
    attributes: tuple[tuple[str, Any], ...] = ()
    by_token: str = ""  # if `...` counts the experts of a token: the name of x, which then has a row for each token

    @property
    def rest_name(self) -> str:
        return SLOTS if self.by_token else BATCH

    @property
    def axis_sizes(self) -> dict[str, Any]:
        """As `sample_inputs` takes them."""
        sizes: dict[str, Any] = {axis: (size,) if axis == REST else size for axis, size in self.sizes}
        return sizes | ({self.by_token: ()} if self.by_token else {})

    @property
    def m(self) -> int:
        return dict(self.sizes).get("M", 1)

    def with_rows(self, m: int) -> "OpShape":
        return self._replace(sizes=tuple((axis, m if axis == "M" else size) for axis, size in self.sizes))

    def __str__(self) -> str:
        settings = (*self.sizes, *self.attributes)
        return ",".join(f"{self.rest_name if key == REST else key}={value}" for key, value in settings)


def parse_settings(text: str) -> dict[str, int | str]:
    """From "H=56,W=56,stride=2", or from "1x4096x4096", which is M, N and K."""
    written = re.sub(r"\s*=\s*", "=", text.strip())
    if whole := re.fullmatch(r"(\d+)\s*[xX,\xd7]\s*(\d+)\s*[xX,\xd7]\s*(\d+)", written):
        written = "M={},N={},K={}".format(*whole.groups())
    items = [re.fullmatch(r"(\w+)=(-?[0-9]{1,10}|[a-z_]+)", word) for word in re.findall(r"[^,\s]+", written) or [""]]
    settings = {item[1]: item[2] if item[2][-1].isalpha() else int(item[2]) for item in items if item}
    if len(settings) != len(items):
        raise KgenError(f"cannot read the shape {text!r}. Give each axis once, as in M=1,N=4096,K=4096")
    return settings


def each_bucket(texts: Iterable[str]) -> list[str]:
    """With a range such as "M=1..512" expanded: one shape for each bucket of M that it touches."""
    expanded = []
    for text in texts:
        if not (span := re.search(r"(?i)\bM\s*=\s*([0-9]{1,10})\s*\.\.\s*([0-9]{1,10})", text)):
            expanded.append(text)
            continue
        low, high = int(span[1]), int(span[2])
        if not 0 < low <= high:
            raise KgenError(f"cannot read the shape {text!r}. A range of M goes up from 1 or more, as in M=1..512")
        ends = (1 << power for power in range(LAST_BUCKET.bit_length()))
        rows = [min(max(end, low), high) for end in ends if bucket(low) <= end <= bucket(high)]
        expanded += [f"{text[: span.start()]}M={m}{text[span.end() :]}" for m in rows]
    return expanded


def shapes_for(op: Op, given: Sequence[Mapping[str, int | str]]) -> list[OpShape]:
    """The op's shapes for these settings. M, N and K may be meant for other ops of a command."""
    return list(dict.fromkeys(_changed(op, usual, settings) for settings in given or [{}] for usual in _usual(op)))


def shape_for(op: Op, shape: OpShape | tuple[int, int, int] | str) -> OpShape:
    """From a text as `--shape` takes it, or from (M, N, K)."""
    if isinstance(shape, OpShape):
        return shape
    return shapes_for(op, [parse_settings(shape) if isinstance(shape, str) else dict(zip("MNK", shape, strict=True))])[
        0
    ]


def _usual(op: Op) -> list[OpShape]:
    """For matrices, those of a language model. Otherwise that of a layer of a ResNet, or of a small transformer."""
    if op.kind == "attention":
        return _usual_attention(op)
    if op.is_fused and (form := fused_form(op)) and len(form.tokens) == 1:
        return _usual_fused(op, form)
    role, sizes = roles(op), dict.fromkeys(axis_names(op), 8)
    attributes: tuple[tuple[str, int], ...] = ()
    is_matrix = set(sizes) <= set("MNK") and (op.is_gemm or matrix_form(op) is not None)
    if is_matrix:
        sizes = {axis: USUAL_WIDTH for axis in "MNK" if axis in sizes}
    elif role.spatial:
        sizes |= dict.fromkeys(sizes, 64) | dict.fromkeys(role.spatial, _SIDES[len(role.spatial)])
        sizes |= dict.fromkeys(role.taps, 3) | {role.images or "": 1}
        attributes = (*((("window", 3), ("stride", 2)) if op.kind == "pool" else ()), ("padding", 1))
    else:
        wide = (
            [role.m, role.n, *role.summed[-1:]] if op.is_gemm else (op.output if op.kind == "map" else op.x).layout[-2:]
        )
        sizes |= {axis: 256 if len(sizes) > 1 else 2**18 for axis in wide if axis}
        if "k" in attribute_names(op):
            sizes, attributes = {axis: size for axis, size in sizes.items() if axis != op.output_axis}, (("k", 8),)
    sizes = usual_row_sizes(op, sizes)
    for tensor in op.inputs:
        if tensor.format:
            sizes[tensor.layout[-1]] += -sizes[tensor.layout[-1]] % tensor.format.weights
    shape = OpShape(tuple(sizes.items()), attributes)
    return [shape.with_rows(m) for m in USUAL_ROWS] if is_matrix else [shape]


def _usual_fused(op: Op, form: FusedForm) -> list[OpShape]:
    """Those of a language model. Experts are small, and a token has a few of many."""
    [k], block = roles(op).summed, math.lcm(*(tensor.format.weights for tensor in op.formatted if tensor.format))
    sizes = dict.fromkeys(axis_names(op), USUAL_WIDTH)
    if op.index:
        sizes = dict.fromkeys(sizes, 768) | {k: 2048, str(op.index.indexes): 64} | dict.fromkeys(form.slots, 8)
    sizes[k] += -sizes[k] % block
    by_token = op.x.name if form.slots == (REST,) and SLOTS not in sizes else ""
    return [OpShape(tuple((sizes | {form.tokens[0]: rows}).items()), (), by_token) for rows in USUAL_ROWS]


def _usual_attention(op: Op) -> list[OpShape]:
    """A step of decoding on a long cache, and a short prompt."""
    block = math.lcm(*(tensor.format.weights for tensor in op.formatted if tensor.format))
    heads = {"B": 1, "H": 32, "Hkv": 8, "D": 128 + -128 % block, "Page": 16}
    shapes = (heads | {"T": queries, "S": keys, "Pages": keys // 16} for queries, keys in ((1, 4096), (128, 512)))
    return [OpShape(tuple((axis, sizes.get(axis, 0)) for axis in axis_names(op))) for sizes in shapes]


def _changed(op: Op, usual: OpShape, settings: Mapping[str, int | str]) -> OpShape:
    sizes, attributes, seen = dict(usual.sizes), dict(usual.attributes), set()
    axes = {usual.rest_name if axis == REST else axis: axis for axis in sizes}
    for key, value in settings.items():
        axis = axes.get(key) or axes.get(key.upper())
        if "k" in attributes and not axis and key.upper() in ("K", op.output_axis):
            attributes["k"] = value
        elif axis or key.upper() in ("M", "N", "K"):
            if not (isinstance(value, int) and 0 < value <= MAX_SIZE) or (axis and axis in seen):
                text = ",".join(f"{name}={setting}" for name, setting in settings.items())
                raise KgenError(f"cannot read the shape {text!r}. Give {key} once, from 1 to {MAX_SIZE}")
            sizes |= {axis: value} if axis else {}
            seen.add(axis)
        elif key.lower() in attribute_names(op):
            attributes[key.lower()] = value
        else:
            hint = suggest(key, [*axes, *attribute_names(op)])
            raise KgenError(f"{op.name} has no axis or attribute {key!r}. {hint}")
    sizes |= {axis: sizes[op.over[0]] // 2 for table in tables(op) if (axis := table.layout[-1]) not in seen}
    if op.kind == "attention":  # unless they are given, these follow other axes
        derived = {"Dv": sizes["D"], "Entries": sizes.get("Pages", 0), "Bounds": sizes.get("B", 0) + 1}
        sizes = {axis: size or derived[axis] for axis, size in sizes.items()}
    return usual._replace(sizes=tuple(sizes.items()), attributes=tuple(attributes.items()))
