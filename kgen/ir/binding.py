"""From a primitive op and its tensors to the problems of a call. Sizes and strides may be symbolic."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kgen.errors import TensorError
from kgen.ir.attention import attention_problem, is_reachable
from kgen.ir.attributes import Attributes
from kgen.ir.axes import matrix_form, matrix_order, reductions_in, roles
from kgen.ir.dims import Dim, Symbolic, assume, ceil_div, maximum, minimum, nominal, same, same_shape, volume
from kgen.ir.fused import fused_problem
from kgen.ir.op import REST, Op, Slot, block_axis
from kgen.ir.problem import MAX_AXES, MatrixShape, Problem, Strided, View, Window
from kgen.ir.rows import own_widths, update_layout
from kgen.ir.shapes import Shape, Sizes, expanded, fitted, part_shapes


class _Loop(NamedTuple):
    size: Dim
    strides: Mapping[str, Dim]  # by slot; one that is left out is 0


_ONCE = _Loop(1, {})
_MOST_PLACES = 2**24


def output_shapes(op: Op, shapes: Mapping[str, Shape], attributes: Attributes) -> dict[str, Shape]:
    """By slot name. Raises TensorError if the inputs' shapes do not fit together."""
    sizes = Sizes(op, shapes, attributes)
    return {slot.name: sizes.shape(slot) for slot in op.output_slots}


def bind(
    op: Op, tensors: Mapping[str, Strided], attributes: Attributes, packed: frozenset[str] = frozenset()
) -> tuple[Problem, ...]:
    """One problem; none for an empty output; more if the last block of a grid is short.

    `tensors` has every input slot, and any output that is not dense. None may need `summed_last`. A tensor in a format
    is there by its shape in values, or by its parts, which are dense. `packed` names the constants. If a GEMM's w is
    one, it is the array that `weight_matrices` makes, and only its shape in `tensors` counts.
    """
    made = {slot.name for slot in op.output_slots if slot not in op.destinations}
    given = {name: tensor.shape for name, tensor in tensors.items() if name not in made}
    sizes = Sizes(op, given, attributes)
    outputs = {slot.name: Strided.dense(sizes.shape(slot)) for slot in op.output_slots}
    for name, dense in outputs.items():
        if not same_shape(tensors.get(name, dense).shape, dense.shape):
            raise TensorError(f"{name} has the shape {list(tensors[name].shape)}; expected {list(dense.shape)}")
    if all(0 in sizes.shape(replace(y.slot, layout=update_layout(op, y))) for y in op.outputs):
        return ()
    if op.is_fused:
        return (fused_problem(op, {**sizes.shapes, **{name: y.shape for name, y in outputs.items()}}, packed),)
    # An empty table takes no indices. If their number is symbolic, it is thereby assumed to be 0.
    if op.index and sizes.of[op.index.indexes or ""] == 0 and same(volume(sizes.shape(op.index.slot)), 0):
        return ()
    if op.kind == "attention":
        return (attention_problem(op, sizes.of, {**outputs, **tensors}, attributes, packed),)
    return tuple(getattr(_Binder(op, sizes, {**outputs, **tensors}, packed), op.kind)())


def summed_last(op: Op, slot: Slot, tensor: Strided) -> tuple[int, ...] | None:
    """None if the tensor's summed or reduced axes make one loop. Else the order of axes in which to copy it."""
    if op.kind == "attention":
        return None if is_reachable(slot.name, tensor) else tuple(range(len(tensor.shape)))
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
    return sorted(loops, key=lambda loop: -abs(nominal(loop.strides.get(slot, 0))))


class _Run(NamedTuple):
    """The whole blocks of an axis, or its short last one."""

    first: Dim  # the number of the first block
    across: _Loop
    within: _Loop


class _Binder:
    def __init__(self, op: Op, sizes: Sizes, tensors: Mapping[str, Strided], packed: frozenset[str]) -> None:
        self.op, self.sizes, self.role, self.packed = op, sizes, roles(op), packed
        self.offsets: dict[str, Dim] = {}
        self.strides: dict[str, dict[str, Dim]] = {}  # by slot, and then by axis
        slots, tensors = [*op.input_slots, *op.output_slots], dict(tensors)
        for tensor in op.formatted:
            shape = sizes.shapes[tensor.name]
            shapes = {tensor.name: shape} if tensor.name in packed else part_shapes(tensor, shape)
            slots += [tensor.slot] if tensor.name in packed else tensor.parts
            tensors |= {name: Strided.dense(shape) for name, shape in shapes.items()}
        for slot in slots:
            place = tensors[slot.name]
            shape = fitted(slot, place.shape)
            steps = iter([stride for size, stride in zip(place.shape, place.strides, strict=True) if size != 1])
            axes = expanded(slot.layout, len(shape))
            pairs = [(axis, size) for axis, size in zip(axes, shape, strict=True) if size != 1]
            self.strides[slot.name] = {axis: next(steps) * self.moves(axis, size) for axis, size in pairs}
            self.offsets[slot.name] = place.offset
        self.widths = {slot.name: axis for slot, axis in own_widths(op).items()}
        is_dense = matrix_form(op) and all(self.is_dense(s) for s in slots if s in (*op.input_slots, *op.output_slots))
        self.matrix = self.matrix_shape() if is_dense else None

    def moves(self, axis: str, size: Dim) -> Dim:
        """0 if a tensor of this size is broadcast along the axis, and otherwise 1."""
        may_broadcast = REST in axis and isinstance(size, Symbolic) and size != self.sizes.of.get(axis, size)
        return minimum(maximum(size - 1, 0), 1) if may_broadcast else 1

    def is_dense(self, slot: Slot) -> bool:
        """As the kernels for dense matrices need it. They lay out their constants themselves."""
        if slot.name in self.packed:
            return True
        axes = self.sizes.axes(slot)
        blocks = self.op.x.blocks if slot == self.op.x.scale else {}
        shape = [ceil_div(self.sizes.of[axis], blocks.get(axis, 1)) for axis in axes]
        dense = Strided.stored(shape, matrix_order(self.op, slot, len(axes)))
        wanted = {axis: stride for axis, size, stride in zip(axes, shape, dense.strides, strict=True) if size != 1}
        return 0 in shape or (self.offsets[slot.name] == 0 and self.strides[slot.name] == wanted)

    def matrix_shape(self) -> MatrixShape:
        *rows, n = self.sizes.shape(self.op.output.slot)
        if self.op.is_decode:
            return MatrixShape(1, volume(rows), n)
        return MatrixShape(volume(rows), n, self.sizes.of[self.role.summed[0]] if self.op.is_gemm else 1)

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

    def runs(self, axis: str, block: int, by_block: Mapping[str, Dim]) -> list[_Run]:
        """`by_block` has the strides of the slots with one element for each block."""
        size, along = self.loop(axis)
        within = {name: 0 if name in by_block else stride for name, stride in along.items()}
        across = {name: by_block.get(name, stride * block) for name, stride in along.items()}
        whole, rest = size // block, size % block
        counts = ((0, whole, block), (whole, minimum(rest, 1), rest))
        return [_Run(first, _Loop(count, across), _Loop(n, within)) for first, count, n in counts if count != 0]

    def problem(self, loops: Sequence[_Loop], runs: Sequence[_Run] = ()) -> Problem:
        op = self.op
        if len(loops) > MAX_AXES:
            raise TensorError(f"{op.name} needs {len(loops)} nested loops here; the limit is {MAX_AXES}")
        indexed = op.index.indexes if op.index else None
        views = []
        for name, offset in self.offsets.items():
            start = offset + sum(run.first * run.across.strides[name] for run in runs)
            strides = tuple(loop.strides.get(name, 0) for loop in loops)
            if name in self.widths:
                strides = (*strides[:-1], self.strides[name].get(self.widths[name], 0))
            views.append((name, View(start, strides, self.strides[name].get(indexed or "", 0))))
        windows = self.sizes.windows and (Window(),) * (3 - len(self.sizes.windows)) + self.sizes.windows
        extent = self.sizes.of[indexed] if indexed else 0
        if indexed and not assume(extent, "!="):
            raise TensorError(f"{op.name}: {indexed} is empty, so no index can lie in it")
        packed = self.packed.intersection(self.offsets)
        widths = tuple((name, self.sizes.of[axis]) for name, axis in self.widths.items())
        sizes = tuple(loop.size for loop in loops)
        return Problem(op, sizes, tuple(views), windows, extent, packed, self.matrix, widths=widths)

    def scattered(self, axes: Sequence[str]) -> list[_Loop]:
        """The loops along these axes that the index lacks, and then its own."""
        assert self.op.index is not None
        own = self.sizes.axes(self.op.index.slot)
        others = _merged(self.loop(axis) for axis in axes if axis not in (*own, self.op.index.indexes))
        return [*(loop for loop in others if loop.size != 1), *_merged(map(self.loop, own))]

    def map(self) -> Iterator[Problem]:
        op, axes = self.op, self.sizes.axes(self.op.output.slot)
        if op.is_decode:
            rows, *others = _merged(map(self.loop, axes[:-1]))
            if others:
                raise TensorError(f"{op.name}: the rows of {op.output.name} must be evenly spaced")
            yield self.problem([rows, self.loop(axes[-1])])
            return
        if op.is_scatter and op.index:
            own = (*self.sizes.axes(op.index.slot), op.index.indexes)
            inner = list(itertools.takewhile(lambda axis: axis not in own, reversed(axes)))[::-1]
            while len(_merged(map(self.loop, inner))) > 1:
                del inner[0]
            yield self.problem([*self.scattered(axes[: len(axes) - len(inner)]), *_merged(map(self.loop, inner))])
            return
        lengths = {axis: length for tensor in op.tensors for axis, length in tensor.blocks.items()}
        others, each = [self.loop(axis) for axis in axes if axis not in lengths], []
        for axis, length in lengths.items():
            scales = [slot.name for tensor in op.tensors if axis in tensor.blocks for slot in tensor.grid_slots]
            each.append(self.runs(axis, length, {name: self.strides[name].get(axis, 0) for name in scales}))
        for runs in itertools.product(*each):
            loops = [*others, *(loop for run in runs for loop in (run.across, run.within))]
            loops = _merged(_widest_first(loops, op.output.name))
            yield self.problem([_ONCE] * (len(loops) == 1) + loops, runs)

    def reduce(self) -> Iterator[Problem]:
        op = self.op
        axes = [axis for axis in self.sizes.axes(op.x.slot) if (REST if REST in axis else axis) not in op.over]
        rows, reduced = [self.loop(axis) for axis in axes], self.summed()
        for call in () if op.is_integer else reductions_in(op.fusion):
            if call.function in ("argmax", "argmin") and not assume(_MOST_PLACES - reduced.size, ">="):
                raise TensorError(
                    f"{call.function} of floats takes at most {_MOST_PLACES} elements, not {reduced.size}, since "
                    "it counts in float32. Reduce one axis at a time"
                )
        if op.is_scatter:
            yield self.problem([*self.scattered(axes), reduced])
            return
        if not op.over_block:
            yield self.problem([*_merged(_widest_first(rows, op.x.name)), reduced])
            return
        y = op.output.name
        by_block = {} if op.over[0] in op.output.layout else {y: self.strides[y].get(block_axis(op.over[0]), 0)}
        for run in self.runs(op.over[0], op.over_block, by_block):
            yield self.problem([*_merged(_widest_first([*rows, run.across], op.x.name)), run.within], [run])

    def pool(self) -> Iterator[Problem]:
        spatial = [_ONCE] * (3 - len(self.role.spatial)) + [self.loop(axis) for axis in self.role.spatial]
        yield self.problem([self.loop(self.role.images), *spatial, self.loop(self.role.n)])

    def contraction(self) -> Iterator[Problem]:
        op, role = self.op, self.role
        if op.w.name in self.packed:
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
        yield self.problem([*batches, rows, self.loop(role.n), self.summed()])

    def convolution(self) -> Iterator[Problem]:
        op, role, w, groups = self.op, self.role, self.op.w.name, self.sizes.attributes.groups
        outputs, inputs = self.loop(role.n), self.loop(role.summed[0])
        n, k = outputs.size // groups, inputs.size // groups
        group = {name: outputs.strides[name] * n + inputs.strides[name] * k for name in self.strides}
        taps = [window.taps for window in self.sizes.windows]
        if w in self.packed:
            group[w], along_n, *along_taps, along_k = Strided.dense([groups, n, *taps, k]).strides
            self.offsets[w] = 0
        else:
            along_n, along_k = outputs.strides[w], inputs.strides[w]
            group[w] = along_k * k if op.transposed else along_n * n
            along_taps = [self.strides[w].get(axis, 0) for axis in role.taps]
            for place, reverse in enumerate(self.sizes.attributes.reverse):
                flips = 1 - reverse if op.transposed else reverse  # 0 or 1, which may be symbolic
                self.offsets[w] += flips * (taps[place] - 1) * along_taps[place]
                along_taps[place] *= 1 - 2 * flips

        def with_weights(size: Dim, strides: Mapping[str, Dim], stride: Dim) -> _Loop:
            return _Loop(size, {**strides, w: stride})

        def split(size: Dim, strides: Mapping[str, Dim], stride: Dim) -> _Loop:
            return _ONCE if size == 1 else with_weights(size, strides, stride)

        spatial = itertools.starmap(
            with_weights, ((*self.loop(axis), step) for axis, step in zip(role.spatial, along_taps, strict=True))
        )
        loops = [split(groups, group, group[w]), self.loop(role.images), *[_ONCE] * (3 - len(taps)), *spatial]
        yield self.problem([*loops, split(n, outputs.strides, along_n), split(k, inputs.strides, along_k)])
