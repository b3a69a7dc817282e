"""A program for one set of input shapes: a table of op calls and arena offsets, the same for every target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.graph.arena import Lifetime, plan_arena
from kgen.graph.dims import shape_of, size_of
from kgen.graph.evaluate import values_of
from kgen.graph.lowering.placement import Step
from kgen.graph.lowering.views import Buffer
from kgen.graph.program import Program
from kgen.packing.products import check_sum_length
from kgen.runtime.checks import check_sizes
from kgen.schedule.choice import Shape
from kgen.spec.attributes import read_attributes
from kgen.spec.binding import geometries
from kgen.spec.geometry import Geometry, Strided


class Place(NamedTuple):
    """The dense array that a kernel gets for one slot. A nest's is flat, and its geometry has the strides."""

    space: str  # "input", "output", "constant" or "arena"
    key: str | int  # the input's or the output's name, or the index in `Table.constants`; 0 in the arena
    offset: int  # in bytes
    dtype: np.dtype
    shape: tuple[int, ...]


class Call(NamedTuple):
    step: Step
    shape: Shape | Geometry  # what the step's backend plans for
    places: Mapping[str, Place]  # for every slot but the step's constants


@dataclass(frozen=True, eq=False)
class Table:
    """A step with nothing to write has no call. No call writes to memory that it reads."""

    sizes: Mapping[str, int]
    calls: tuple[Call, ...]
    constants: tuple[np.ndarray, ...]  # dense; what depends on the sizes alone, such as positions and causal masks
    outputs: Mapping[str, tuple[np.dtype, tuple[int, ...]]]
    arena_bytes: int  # offsets are multiples of `arena.ALIGNMENT`; the kernels' own workspace is not counted
    live_bytes: int  # of the largest set of tensors that are alive at once


def make_table(program: Program, sizes: Mapping[str, int]) -> Table:
    work = [(step, shape) for step in program.steps for shape in _shapes(step, sizes)]
    spans: dict[Buffer, tuple[int, int]] = {}
    for index, (step, _) in enumerate(work):
        for view in step.views.values():
            spans[view.buffer] = spans.get(view.buffer, (index,))[0], index
    scratch = [buffer for buffer in spans if buffer.space == "arena"]
    arena = plan_arena([Lifetime(size_of(buffer.bytes, sizes), *spans[buffer]) for buffer in scratch])
    offsets = dict(zip(scratch, arena.offsets, strict=True))
    contents = {buffer: buffer.content for buffer in spans if buffer.content}
    indices = {buffer: index for index, buffer in enumerate(contents)}

    def places(step: Step) -> dict[str, Place]:
        found = {}
        for name, view in step.views.items():
            buffer, tensor, width = view.buffer, view.at(sizes), view.dtype.itemsize
            key = 0 if buffer in offsets else indices.get(buffer, buffer.name)
            shape = (_span(tensor)[1],) if step.op.is_nest and tensor.shape else tensor.shape
            offset = offsets.get(buffer, 0) + _span(tensor)[0] * width
            found[name] = Place(buffer.space, key, offset, view.dtype, shape)
        return found

    calls = tuple(Call(step, shape, places(step)) for step, shape in work)
    constants = tuple(
        np.require(array, requirements=["C", "A"]) for array in values_of(list(contents.values()), {}, sizes)
    )
    outputs = {name: (node.dtype, shape_of(node.shape, sizes)) for name, node in program.graph.outputs.items()}
    return Table(sizes, calls, constants, outputs, arena.bytes, arena.live_bytes)


def _span(tensor: Strided) -> tuple[int, int]:
    """The first element that a view touches, and how many there are up to the last."""
    if 0 in tensor.shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return tensor.offset + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1


def _shapes(step: Step, sizes: Mapping[str, int]) -> Sequence[Shape | Geometry]:
    op = step.op
    tensors = {name: view.at(sizes) for name, view in step.views.items()}
    try:
        if not op.is_nest:
            shape = Shape(*tensors[op.output.name].shape, tensors[op.x.name].shape[1])  # type: ignore[call-arg]
            check_sizes(op, *shape)
            return [shape] if shape.m and shape.n else []
        tensors = {name: t._replace(offset=t.offset - _span(t)[0]) for name, t in tensors.items()}
        tensors |= {name: Strided.dense(array.shape) for name, array in step.constants.items()}
        is_packed = op.is_product and op.w.name in step.constants
        found = geometries(op, tensors, read_attributes(op, step.attributes(sizes)), is_packed)
        for geometry in found if op.is_product and not is_packed else ():
            check_sum_length(op, step.constants, geometry.k)
        return found
    except TensorError as error:
        raise TensorError(f"node {step.layer.name!r}: {error}") from None
