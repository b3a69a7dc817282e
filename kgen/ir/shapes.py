"""Holds the shapes of a nest's tensors against each other, and finds the size of every axis."""

import math
from collections.abc import Mapping

import numpy as np

from kgen.errors import TensorError
from kgen.ir.attributes import Attributes, slide
from kgen.ir.axes import roles
from kgen.ir.op import REST, Op, Slot, Tensor
from kgen.ir.problem import Window

MAX_SIZE = 2**31 - 2**16  # of an axis: kernels count rows in 32 bits, after rounding up to a tile

Dims = tuple[int, ...]


def expanded(layout: tuple[str, ...], rank: int) -> tuple[str, ...]:
    """The axes of an array of this rank. Those of `...` are numbered from the last, as they broadcast."""
    if REST not in layout:
        return layout
    at = layout.index(REST)
    return (*layout[:at], *(f"{REST}{i}" for i in reversed(range(rank - len(layout) + 1))), *layout[at + 1 :])


def fitted(slot: Slot, shape: Dims) -> Dims:
    """Without the axes of one element that a scalar, or a vector of a grid, may come with."""
    if math.prod(shape) == 1 and (slot.role != "data" or not slot.layout):
        return (1,) * sum(axis != REST for axis in slot.layout)
    if slot.role != "data" and len(slot.layout) == 1 and slot.layout != (REST,) and math.prod(shape) in shape:
        return (math.prod(shape),)
    return shape


class Sizes:
    """`shapes` are by slot name. At `prepare` they are only the constants', and then there is no output yet."""

    def __init__(self, op: Op, shapes: Mapping[str, Dims], attributes: Attributes) -> None:
        self.op, self.shapes, self.attributes = op, shapes, attributes
        self.of: dict[str, int] = {}  # by axis, as in the output; a convolution's channels count all groups
        self.rest: Dims = ()
        self.windows: tuple[Window, ...] = ()
        self._sources: dict[str, str] = {}
        for tensor in op.inputs:
            if tensor.name in shapes:
                self._add(tensor)
        self.of |= dict(zip(expanded((REST,), len(self.rest)), self.rest, strict=True))
        for tensor in (*op.inputs, *(() if op.is_dynamic else (op.output,))):
            for slot in tensor.grid_slots:
                if slot.name in shapes:
                    self._check_grid(tensor, slot)
        if max(self.of.values(), default=0) > MAX_SIZE:
            raise TensorError(f"{op.name} was given an axis of {max(self.of.values())}; the limit is {MAX_SIZE}")

    def axes(self, slot: Slot) -> tuple[str, ...]:
        """Of an array that has every axis of `...`."""
        return expanded(slot.layout, len(slot.layout) - 1 + len(self.rest))

    def shape(self, slot: Slot) -> Dims:
        return tuple(self.of[axis] for axis in self.axes(slot))

    def _named(self, slot: Slot) -> dict[str, int]:
        shape = fitted(slot, self.shapes[slot.name])
        axes = expanded(slot.layout, len(shape))
        if len(axes) != len(shape):
            raise TensorError(f"{slot.name} has the shape {list(shape)}; expected [{', '.join(slot.layout)}]")
        return dict(zip(axes, shape, strict=True))

    def _add(self, tensor: Tensor) -> None:
        op, named = self.op, self._named(tensor.slot)
        rest = tuple(size for axis, size in named.items() if axis.startswith(REST))
        try:
            self.rest = np.broadcast_shapes(self.rest, rest)
        except ValueError:
            problem = f"{list(rest)} does not broadcast with {list(self.rest)}"
            raise TensorError(f"{tensor.name} has the shape {list(named.values())}: {problem}") from None
        if op.kind == "convolution" and tensor is op.w:
            self._count_groups(named)
        elif tensor is op.x and roles(op).spatial:
            self._slide(named)
        for axis, size in named.items():
            source = self._sources.setdefault(axis, tensor.name)
            if not axis.startswith(REST) and self.of.setdefault(axis, size) != size:
                groups = f", with groups={self.attributes.groups}" * (self.attributes.groups > 1)
                raise TensorError(
                    f"{tensor.name} has the shape {list(self.shapes[tensor.name])}, so {axis} is {size}{groups}; "
                    f"{source} makes it {self.of[axis]}"
                )

    def _count_groups(self, named: dict[str, int]) -> None:
        op, role, groups = self.op, roles(self.op), self.attributes.groups
        assert role.n is not None
        whole, part = (role.summed[0], role.n) if op.transposed else (role.n, role.summed[0])
        if named[whole] % groups:
            raise TensorError(f"{op.w.name} has {whole} = {named[whole]}, which is no multiple of groups={groups}")
        if 0 in (named[axis] for axis in role.taps):
            raise TensorError(f"{op.w.name} has the shape {list(named.values())}; a window has at least one tap")
        named[part] *= groups

    def _slide(self, named: dict[str, int]) -> None:
        op, role = self.op, roles(self.op)
        taps = self.attributes.window if op.kind == "pool" else [self._named(op.w.slot)[axis] for axis in role.taps]
        for place, (axis, count) in enumerate(zip(role.spatial, taps, strict=True)):
            window, named[axis] = slide(op, self.attributes, place, named[axis], count)
            if window.size * window.input_dilation + abs(window.before) + abs(window.after) > MAX_SIZE:
                raise TensorError(f"{axis} of {op.x.name}, dilated and padded, is over the limit of {MAX_SIZE}")
            self.windows += (window,)

    def _check_grid(self, tensor: Tensor, slot: Slot) -> None:
        """One number may stand for all."""
        assert tensor.grid is not None
        named, grid = self._named(slot), tensor.grid
        if math.prod(named.values()) == 1:
            return
        is_known = tensor.name in self.shapes and tensor is not self.op.output
        own = {axis: size for axis, size in self._named(tensor.slot).items() if REST in axis} if is_known else {}
        for axis, size in named.items():
            if REST not in axis:
                expected = self.of.get(axis)
            elif is_known or (tensor is self.op.output and all(t.name in self.shapes for t in self.op.inputs)):
                expected = 1 if size == 1 and axis in self.of else (own if is_known else self.of).get(axis, -1)
            else:
                continue
            if expected is not None and axis == grid.block_axis:
                expected = -(-expected // grid.block)
            if expected not in (None, size):
                wanted = f"{axis} to be {expected}" if REST not in axis else f"it to broadcast to {tensor.name}"
                layout = f"[{', '.join(slot.layout)}]"
                raise TensorError(f"{slot.name} has the shape {list(named.values())} ({layout}); expected {wanted}")
