"""From a nest and its tensors to the problems of a call."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kgen.errors import TensorError
from kgen.ir.attributes import Attributes
from kgen.ir.axes import roles
from kgen.ir.op import REST, Op, Slot
from kgen.ir.problem import MAX_AXES, Problem, Strided, View, Window
from kgen.ir.shapes import Dims, Sizes, expanded, fitted
from kgen.spec.expr import Call, walk


class _Loop(NamedTuple):
    size: int
    strides: Mapping[str, int]  # by slot; one that is left out is 0


_ONCE = _Loop(1, {})
_MOST_PLACES = 2**24


def output_shapes(op: Op, shapes: Mapping[str, Dims], attributes: Attributes) -> dict[str, Dims]:
    """By slot name. Raises TensorError if the inputs' shapes do not fit together."""
    sizes = Sizes(op, shapes, attributes)
    return {slot.name: sizes.shape(slot) for slot in op.output_slots}


def bind(op: Op, tensors: Mapping[str, Strided], attributes: Attributes, packed: bool = False) -> tuple[Problem, ...]:
    """One problem; none for an empty output; two if the last block of a grid is short.

    `tensors` has every input slot, and any output that is not dense. None may need `summed_last`. With `packed`, w
    is the array that `kgen.packing.products.weight_matrices` makes, and only its shape in `tensors` counts.
    """
    sizes = Sizes(op, {slot.name: tensors[slot.name].shape for slot in op.input_slots}, attributes)
    outputs = {slot.name: Strided.dense(sizes.shape(slot)) for slot in op.output_slots}
    for name, dense in outputs.items():
        if tensors.get(name, dense).shape != dense.shape:
            raise TensorError(f"{name} has the shape {list(tensors[name].shape)}; expected {list(dense.shape)}")
    if 0 in outputs[op.output.name].shape:
        return ()
    binder = _Binder(op, sizes, {**outputs, **tensors}, packed)
    if op.kind == "map":
        return tuple(binder.maps())
    return (getattr(binder, op.kind)(),)


def summed_last(op: Op, slot: Slot, tensor: Strided) -> tuple[int, ...] | None:
    """None if the tensor's summed or reduced axes make one loop. Else the order of axes in which to copy it."""
    summed = roles(op).summed
    if len(summed) < 2 and REST not in summed:
        return None
    axes = expanded(slot.layout, len(tensor.shape))
    if len(axes) != len(tensor.shape):
        return None
    last = [place for name in summed for place, axis in enumerate(axes) if name == (REST if REST in axis else axis)]
    if len(_merged(_Loop(tensor.shape[place], {"": tensor.strides[place]}) for place in last)) < 2:
        return None
    return (*(place for place in range(len(axes)) if place not in last), *last)


def packed_axes(op: Op, rank: int) -> tuple[str, ...]:
    """The axes of a contraction's weights, of this rank, in the order in which they are packed."""
    role, axes = roles(op), expanded(op.w.layout, rank)
    in_output = expanded(op.output.layout, len(op.output.layout) + rank)
    batches = [axis for axis in in_output if axis in axes and axis != role.n]
    return (*batches, *([role.n] if role.n else []), *role.summed)


def _joined(outer: _Loop, inner: _Loop) -> _Loop | None:
    if 1 in (outer.size, inner.size):
        return outer if inner.size == 1 else inner
    names = {*outer.strides, *inner.strides}
    fits = all(outer.strides.get(name, 0) == inner.strides.get(name, 0) * inner.size for name in names)
    return _Loop(outer.size * inner.size, inner.strides) if fits or 0 in (outer.size, inner.size) else None


def _merged(loops: Iterable[_Loop]) -> list[_Loop]:
    """At least one."""
    merged = [_ONCE]
    for loop in loops:
        both = _joined(merged[-1], loop)
        merged[-1:] = [both] if both else [merged[-1], loop]
    return merged


def _widest_first(loops: Iterable[_Loop], slot: str) -> list[_Loop]:
    return sorted(loops, key=lambda loop: -abs(loop.strides.get(slot, 0)))


class _Binder:
    def __init__(self, op: Op, sizes: Sizes, tensors: Mapping[str, Strided], packed: bool) -> None:
        self.op, self.sizes, self.role, self.packed = op, sizes, roles(op), packed
        self.offsets: dict[str, int] = {}
        self.strides: dict[str, dict[str, int]] = {}  # by slot, and then by axis
        for slot in (*op.input_slots, *op.output_slots):
            tensor = tensors[slot.name]
            shape = fitted(slot, tensor.shape)
            steps = iter([stride for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size != 1])
            axes = expanded(slot.layout, len(shape))
            self.strides[slot.name] = {axis: next(steps) for axis, size in zip(axes, shape, strict=True) if size != 1}
            self.offsets[slot.name] = tensor.offset

    def loop(self, axis: str | None) -> _Loop:
        if axis is None:
            return _ONCE
        return _Loop(self.sizes.of[axis], {name: strides.get(axis, 0) for name, strides in self.strides.items()})

    def summed(self) -> _Loop:
        axes = expanded(self.role.summed, len(self.role.summed) - 1 + len(self.sizes.rest))
        loop, *others = _merged(map(self.loop, axes))
        if others:
            raise TensorError(f"{self.op.name}: each tensor must have all of {', '.join(self.role.summed)}, or none")
        return loop

    def problem(self, loops: Sequence[_Loop], offsets: Mapping[str, int] | None = None) -> Problem:
        if len(loops) > MAX_AXES:
            raise TensorError(f"{self.op.name} needs {len(loops)} nested loops here; the limit is {MAX_AXES}")
        indexed = self.op.index.indexes if self.op.index else None
        views = []
        for name, offset in (offsets or self.offsets).items():
            strides = tuple(loop.strides.get(name, 0) for loop in loops)
            views.append((name, View(offset, strides, self.strides[name].get(indexed or "", 0))))
        windows = self.sizes.windows and (Window(),) * (3 - len(self.sizes.windows)) + self.sizes.windows
        extent = self.sizes.of[indexed] if indexed else 0
        if indexed and not extent:
            raise TensorError(f"{self.op.name}: {indexed} is empty, so no index can lie in it")
        return Problem(self.op.kind, tuple(loop.size for loop in loops), tuple(views), windows, extent)

    def maps(self) -> Iterable[Problem]:
        op = self.op
        blocked = [(t, t.grid) for t in (*op.inputs, op.output) if t.grid and t.grid.block]
        axis, block = (blocked[0][1].block_axis, blocked[0][1].block) if blocked else (None, 1)
        scales = {slot.name for tensor, _ in blocked for slot in tensor.grid_slots}
        others = [self.loop(name) for name in self.sizes.axes(op.output.slot) if name != axis]
        size, along = self.loop(axis)
        within = {name: 0 if name in scales else stride for name, stride in along.items()}
        across = {name: stride if name in scales else stride * block for name, stride in along.items()}
        for first, count, length in ((0, size // block, block), (size // block, 1, size % block)):
            if count and length:
                loops = [*others, _Loop(count, across), _Loop(length, within)]
                loops = _merged(_widest_first(loops, op.output.name))
                offsets = {name: offset + first * across.get(name, 0) for name, offset in self.offsets.items()}
                yield self.problem([_ONCE] * (len(loops) == 1) + loops, offsets)

    def reduce(self) -> Problem:
        over = self.op.over
        rows = [axis for axis in self.sizes.axes(self.op.x.slot) if (REST if REST in axis else axis) not in over]
        reduced = self.summed()
        if reduced.size > _MOST_PLACES and not self.op.is_integer and self.op.fusion:
            for part in walk(self.op.fusion):
                if isinstance(part, Call) and part.function in ("argmax", "argmin"):
                    raise TensorError(
                        f"{part.function} of floats takes at most {_MOST_PLACES} elements, not {reduced.size}, since "
                        "it counts in float32. Reduce one axis at a time"
                    )
        return self.problem([*_merged(_widest_first(map(self.loop, rows), self.op.x.name)), reduced])

    def pool(self) -> Problem:
        spatial = [_ONCE] * (3 - len(self.role.spatial)) + [self.loop(axis) for axis in self.role.spatial]
        return self.problem([self.loop(self.role.images), *spatial, self.loop(self.role.n)])

    def contraction(self) -> Problem:
        op, role = self.op, self.role
        if self.packed:
            shape = self.sizes.shapes[op.w.name]
            size = dict(zip(expanded(op.w.layout, len(shape)), shape, strict=True))
            order = packed_axes(op, len(shape))
            strides = Strided.dense([size[axis] for axis in order]).strides
            self.strides[op.w.name] = {a: stride for a, stride in zip(order, strides, strict=True) if size[a] != 1}
            self.offsets[op.w.name] = 0
        batches = _merged(self.loop(axis) for axis in self.sizes.axes(op.output.slot) if axis not in (role.m, role.n))
        rows = self.loop(role.m)
        shares_weights = not any(batches[-1].strides.get(slot.name) for slot in (op.w.slot, *op.w.grid_slots))
        if shares_weights and (both := _joined(batches[-1], rows)):
            batches, rows = batches[:-1] or [_ONCE], both
        return self.problem([*batches, rows, self.loop(role.n), self.summed()])

    def convolution(self) -> Problem:
        op, role, w, groups = self.op, self.role, self.op.w.name, self.sizes.attributes.groups
        outputs, inputs = self.loop(role.n), self.loop(role.summed[0])
        n, k = outputs.size // groups, inputs.size // groups
        group = {name: outputs.strides[name] * n + inputs.strides[name] * k for name in self.strides}
        taps = [window.taps for window in self.sizes.windows]
        if self.packed:
            group[w], along_n, *along_taps, along_k = Strided.dense([groups, n, *taps, k]).strides
            self.offsets[w] = 0
        else:
            along_n, along_k = outputs.strides[w], inputs.strides[w]
            group[w] = along_k * k if op.transposed else along_n * n
            along_taps = [self.strides[w].get(axis, 0) for axis in role.taps]
            for place, reverse in enumerate(self.sizes.attributes.reverse):
                if reverse != op.transposed:
                    self.offsets[w] += (taps[place] - 1) * along_taps[place]
                    along_taps[place] *= -1

        def with_weights(size: int, strides: Mapping[str, int], stride: int) -> _Loop:
            return _Loop(size, {**strides, w: stride})

        def split(size: int, strides: Mapping[str, int], stride: int) -> _Loop:
            return _ONCE if size == 1 else with_weights(size, strides, stride)

        spatial = itertools.starmap(
            with_weights, ((*self.loop(axis), step) for axis, step in zip(role.spatial, along_taps, strict=True))
        )
        loops = [split(groups, group, group[w]), self.loop(role.images), *[_ONCE] * (3 - len(taps)), *spatial]
        return self.problem([*loops, split(n, outputs.strides, along_n), split(k, inputs.strides, along_k)])
