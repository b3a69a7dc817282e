"""Small calls of an op that, between them, run the kernels which a layer of that op may need."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kgen.emitters.c.isa import Isa
from kgen.ir.attributes import Attributes, attribute_names
from kgen.ir.axes import axis_names, roles
from kgen.ir.fused import fused_form
from kgen.ir.op import REST, Op
from kgen.ir.rows import calls_of, usual_row_sizes

Shapes = Mapping[str, tuple[int, ...]]

_FEW, _ROWS, _COLUMNS, _DEPTH = 2, 23, 37, 320  # whole tiles, and a part of one
_LONG_ROW, _SHORT_ROW = 101, 5
_POWERS_OF_TWO = 128, 4
_OUTPUTS, _MOST_STEP, _MOST_TAPS, _MOST_GROUPS = 4, 3, 8, 20  # no kernel tells larger ones apart


class IsaTrial(NamedTuple):
    sizes: tuple[tuple[str, Any], ...]  # as `sample_inputs` takes them
    attributes: Attributes


def trials(op: Op, isa: Isa, constants: Shapes, attributes: Attributes) -> tuple[IsaTrial, ...]:
    """Layers that differ only in what no kernel depends on have the same ones."""
    if op.kind == "attention":
        found = _of_attention(op)
    elif op.kind == "convolution":
        found = _of_convolution(op, constants.get(op.w.name), attributes)
    else:
        found = _of_contraction(op, isa) if op.is_gemm else _of_rows(op, attributes)
    return tuple(
        IsaTrial(tuple((axis, (size,) if axis == REST else size) for axis, size in _whole(op, sizes).items()), own)
        for sizes, own in found
    )


_Sizes = Iterator[tuple[dict[str, int], Attributes]]


def _whole(op: Op, sizes: Mapping[str, int]) -> dict[str, int]:
    """For every axis, and with whole blocks of each format."""
    found = {axis: sizes.get(axis, _FEW) for axis in axis_names(op)}
    block = math.lcm(*(tensor.format.weights for tensor in op.formatted if tensor.format))
    for axis in {tensor.layout[-1] for tensor in op.formatted}:
        found[axis] += -found[axis] % block
    found = usual_row_sizes(op, found)
    if op.encodes and op.output_axis:
        fmt, part, _ = op.encodes
        found[op.output_axis] = fmt.parts[part].row_bytes(found[op.over[0]] // fmt.weights)
    return found


def _of_contraction(op: Op, isa: Isa) -> _Sizes:
    """Each count of rows that has a GEMV, and then many."""
    role, form = roles(op), fused_form(op) if op.is_fused else None
    rows = form.tokens[-1] if form and form.tokens else role.m or REST
    columns = [w.layout[-2] for w in op.weights] if form else [role.n or ""]
    sizes = dict.fromkeys(columns, _COLUMNS) | dict.fromkeys(role.summed[-1:], _DEPTH)
    has_gemvs = op.is_fused or not (op.w.dtype.is_integer and op.x.dtype.is_integer)
    for count in (*range(1, has_gemvs * isa.gemv_rows + 1), _ROWS):
        yield sizes | {rows: count}, Attributes()


def _of_convolution(op: Op, w_shape: tuple[int, ...] | None, attributes: Attributes) -> _Sizes:
    """Constant weights keep what chose their kernel. Those that come with a call may be depthwise or not."""
    role = roles(op)
    channels, outputs, rank = role.summed[0], role.n or "", len(role.spatial)
    steps = {
        name: tuple(min(step, _MOST_STEP) for step in getattr(attributes, name))
        for name in ("stride", "dilation", "input_dilation")
    }
    small = replace(attributes, padding=((0, 0),) * rank, output_padding=(0,) * rank, **steps)  # type: ignore[arg-type]
    kinds = [(1, _SHORT_ROW, _COLUMNS), (_MOST_GROUPS, 1, 1)]
    taps = dict.fromkeys(role.taps, 3)
    if w_shape:
        own = dict(zip(op.w.layout, w_shape, strict=True))
        own[channels if op.transposed else outputs] //= attributes.groups
        kinds = [(min(attributes.groups, _MOST_GROUPS), _cut(own[channels]), _cut(own[outputs]))]
        taps = {axis: max(1, min(own[axis], _MOST_TAPS)) for axis in role.taps}
    sides = {
        axis: _OUTPUTS * stride + (count - 1) * dilation
        for axis, count, stride, dilation in zip(role.spatial, taps.values(), small.stride, small.dilation, strict=True)
    }
    for groups, k, n in kinds:
        yield taps | sides | {channels: groups * k, outputs: groups * n}, replace(small, groups=groups)


def _cut(count: int) -> int:
    """By whole vectors of any width."""
    return max(1, min(count, 16 + count % 16))


def _of_rows(op: Op, attributes: Attributes) -> _Sizes:
    """Maps, reduces and pools, with rows that are longer and shorter than a vector."""
    small, spatial = Attributes(k=_FEW * ("k" in attribute_names(op))), roles(op).spatial
    if rank := len(spatial):
        slides = {"window": (3,) * rank, "stride": (2,) * rank, "dilation": (1,) * rank, "padding": ((1, 1),) * rank}
        small = replace(attributes, **slides)  # type: ignore[arg-type]
    wide = [roles(op).n] if spatial else op.over[-1:] or op.output.layout[-1:]
    for length in _POWERS_OF_TWO if calls_of(op, ("hadamard",)) else (_LONG_ROW, _SHORT_ROW):
        sizes = dict.fromkeys(spatial, _SHORT_ROW) | {axis: length for axis in wide if axis}
        yield sizes | ({op.output_axis: _FEW} if small.k and op.output_axis else {}), small


def _of_attention(op: Op) -> _Sizes:
    """A step of decoding and a prompt, with heads that are whole vectors and heads that are not."""
    sizes = {"B": 2, "Bounds": 3, "H": 4, "Hkv": 2, "S": 80, "Page": 8, "Pages": 20, "Entries": 20}
    for queries, head in ((2, 64), (60, 64), (2, 38)):
        size = _whole(op, {"D": head, "Dv": head})
        yield sizes | {"T": queries, "D": size["D"], "Dv": size.get("Dv", 0)}, Attributes()
