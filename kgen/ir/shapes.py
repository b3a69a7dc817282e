"""Holds the shapes of an op's tensors against each other, and finds the size of every axis.

A size may be symbolic. What cannot be proved of one is recorded by `kgen.ir.dims.assume`.
"""

from collections.abc import Mapping

from kgen.errors import TensorError
from kgen.ir.attention import check_attention_sizes, check_head_size
from kgen.ir.attributes import Attributes, slide
from kgen.ir.axes import roles, single_outputs
from kgen.ir.dims import Dim, Symbolic, assume, ceil_div, maximum, minimum, same, same_shape, size_of, symbol, volume
from kgen.ir.op import REST, Layout, Op, Slot, Tensor, block_axis
from kgen.ir.problem import Size, Window
from kgen.ir.rows import derived_sizes

MAX_SIZE = 2**31 - 2**16  # of an axis: kernels count rows in 32 bits, after rounding up to a tile

Dims = tuple[int, ...]
Shape = tuple[Size, ...]


def expanded(layout: Layout, rank: int) -> Layout:
    """The axes of an array of this rank. Those of `...` are numbered from the last, as they broadcast."""
    if REST not in layout:
        return layout
    at = layout.index(REST)
    return (*layout[:at], *(f"{REST}{i}" for i in reversed(range(rank - len(layout) + 1))), *layout[at + 1 :])


def fitted(slot: Slot, shape: Shape) -> Shape:
    """Without the axes of one element that a scalar, or a vector of a grid, may come with."""
    count = volume(shape)
    if count == 1 and (slot.role != "data" or not slot.layout):
        return (1,) * sum(axis != REST for axis in slot.layout)
    if slot.role != "data" and len(slot.layout) == 1 and slot.layout != (REST,) and count in shape:
        return (count,)
    return shape


def part_shapes(tensor: Tensor, shape: Shape) -> dict[str, Shape]:
    """Of the canonical arrays of a tensor in a format, from its shape in values."""
    assert tensor.format is not None
    count = ceil_div(shape[-1], tensor.format.weights)
    pairs = zip(tensor.parts, tensor.format.parts, strict=True)
    return {slot.name: (*shape[:-1], part.row_bytes(0) + count * part.block_bytes) for slot, part in pairs}


def shape_in_values(tensor: Tensor, shapes: Mapping[str, Shape]) -> Shape | None:
    """Of a tensor in a format, which `shapes` has under its own name, or as its parts. None if it has neither."""
    assert tensor.format is not None
    if tensor.name in shapes or tensor.parts[0].name not in shapes:
        return shapes.get(tensor.name)
    (*leading, size), lead = shapes[tensor.parts[0].name] or (0,), tensor.format.parts[0]
    count = (size - lead.row_bytes(0)) // lead.block_bytes
    if not (assume(count, ">=") and same(lead.row_bytes(0) + count * lead.block_bytes, size)):
        raise TensorError(f"{tensor.name} has {size} bytes a row, which is not whole blocks of {tensor.format.name}")
    places = shapes.get(tensor.places.name) if tensor.places else None
    return (*leading, places[0] if places else count * tensor.format.weights)


class Sizes:
    """`shapes` are by slot name. At `prepare` they are only the constants', and then there is no output yet."""

    def __init__(self, op: Op, shapes: Mapping[str, Shape], attributes: Attributes) -> None:
        values = {tensor.name: shape for tensor in op.formatted if (shape := shape_in_values(tensor, shapes))}
        self.op, self.shapes, self.attributes = op, {**shapes, **values}, attributes
        self.of: dict[str, Size] = {}  # by axis, as in the output; a convolution's channels count all groups
        self.rest: Shape = ()
        self.windows: tuple[Window, ...] = ()
        self._sources: dict[str, str] = {}
        for tensor in op.inputs:
            if tensor.name in self.shapes:
                self._add(tensor)
        self.of |= dict(zip(expanded((REST,), len(self.rest)), self.rest, strict=True))
        if op.over_block and op.over[0] in self.of:
            self.of[block_axis(op.over[0])] = ceil_div(self.of[op.over[0]], op.over_block)
        self._singles = [Sizes(one, shapes, attributes) for one in single_outputs(op)] if len(op.outputs) > 1 else []
        if not self._singles:
            self.of |= derived_sizes(op, self.of, attributes.k)
        for slot in op.destinations if not self._singles else ():
            if slot.name in shapes:
                self._add_destination(slot)
        for sizes in self._singles:
            self.of = sizes.of | self.of
        for tensor in () if self._singles else op.tensors:
            for slot in tensor.grid_slots:
                if slot.name in shapes and not tensor.is_dynamic:
                    self._check_grid(tensor, slot)
        if op.kind == "attention":
            check_attention_sizes(op, self.of)
        for size in self.of.values():
            if not assume(MAX_SIZE - size, ">="):
                raise TensorError(f"{op.name} was given an axis of {size}; the limit is {MAX_SIZE}")

    def axes(self, slot: Slot) -> Layout:
        """Of an array that has every axis of `...`."""
        return expanded(slot.layout, len(slot.layout) - 1 + len(self.rest))

    def shape(self, slot: Slot) -> Shape:
        """Of an output slot. Only the inputs that it reads are broadcast to it."""
        if single := next((sizes for sizes in self._singles if slot in sizes.op.output_slots), None):
            return single.shape(slot)
        blocks = self.op.output.blocks if slot in self.op.output.grid_slots else {}
        return tuple(ceil_div(self.of[axis], blocks.get(axis, 1)) for axis in self.axes(slot))

    def grid_shape(self, tensor: Tensor) -> Shape:
        """Of the scales of an input, when there is one for each index or block."""
        sizes, layout = self._scaled_sizes(tensor)[0], tensor.grid_slots[0].layout
        axes = expanded(layout, len(layout) + len(self.shapes[tensor.name]) - len(tensor.layout))
        return tuple(ceil_div(sizes[axis], tensor.blocks.get(axis, 1)) for axis in axes)

    def _named(self, slot: Slot) -> dict[str, Dim]:
        shape = fitted(slot, self.shapes[slot.name])
        axes = expanded(slot.layout, len(shape))
        if len(axes) != len(shape):
            raise TensorError(f"{self._described(slot.name, shape)}; expected [{', '.join(slot.layout)}]")
        return dict(zip(axes, shape, strict=True))

    def _described(self, name: str, shape: Shape) -> str:
        """`shape` counts the values of a tensor in a format, but the caller sees an array of bytes."""
        in_format = any(tensor.name == name for tensor in self.op.formatted)
        return f"{name} {'decodes to' if in_format else 'has'} the shape {list(shape)}"

    def _add(self, tensor: Tensor) -> None:
        op, named = self.op, self._named(tensor.slot)
        if op.kind == "attention" and tensor in op.inputs[:3]:
            check_head_size(tensor.name, named[tensor.layout[-1]], (op.inputs[1] if tensor is op.x else tensor).format)
        rest = tuple(size for axis, size in named.items() if axis.startswith(REST))
        if (both := _broadcast(self.rest, rest)) is None:
            problem = f"{list(rest)} does not broadcast with {list(self.rest)}"
            raise TensorError(f"{tensor.name} has the shape {list(named.values())}: {problem}")
        self.rest = both
        if op.kind == "convolution" and tensor is op.w:
            self._count_groups(named)
        elif tensor is op.x and roles(op).spatial:
            self._slide(named)
        for axis, size in named.items():
            source = self._sources.setdefault(axis, tensor.name)
            if axis.startswith(REST):
                continue
            if not same(self.of.setdefault(axis, size), size):
                groups = f", with groups={self.attributes.groups}" * (self.attributes.groups > 1)
                raise TensorError(
                    f"{self._described(tensor.name, self.shapes[tensor.name])}, so {axis} is {size}{groups}; "
                    f"{source} makes it {self.of[axis]}"
                )
            if not isinstance(size, Symbolic):
                self.of[axis] = size

    def _add_destination(self, slot: Slot) -> None:
        """It alone has the axis that is indexed."""
        assert self.op.index is not None and self.op.index.indexes is not None
        named, indexed = self._named(slot), self.op.index.indexes
        self.of.setdefault(indexed, named[indexed])
        if not same_shape(tuple(named.values()), expected := self.shape(slot)):
            name = self.op.owner(slot).name
            raise TensorError(f"{name} has the shape {list(named.values())}; these rows need {list(expected)}")

    def _count_groups(self, named: dict[str, Dim]) -> None:
        op, role, groups = self.op, roles(self.op), self.attributes.groups
        assert role.n is not None
        whole, part = (role.summed[0], role.n) if op.transposed else (role.n, role.summed[0])
        if not same(named[whole] % groups, 0):
            raise TensorError(f"{op.w.name} has {whole} = {named[whole]}, which is no multiple of groups={groups}")
        if not all(assume(named[axis], "!=") for axis in role.taps):
            raise TensorError(f"{op.w.name} has the shape {list(named.values())}; a window has at least one tap")
        named[part] *= groups

    def _slide(self, named: dict[str, Dim]) -> None:
        op, role = self.op, roles(self.op)
        if op.kind == "convolution" and op.w.name not in self.shapes:  # at prepare, with a constant x
            for axis in role.spatial:
                del named[axis]
            return
        taps = self.attributes.window if op.kind == "pool" else [self._named(op.w.slot)[axis] for axis in role.taps]
        for place, (axis, count) in enumerate(zip(role.spatial, taps, strict=True)):
            window, named[axis] = slide(op, self.attributes, place, named[axis], count)
            padding = sum(side if isinstance(side, Symbolic) else abs(side) for side in (window.before, window.after))
            if not assume(MAX_SIZE - window.size * window.input_dilation - padding, ">="):
                raise TensorError(f"{axis} of {op.x.name}, dilated and padded, is over the limit of {MAX_SIZE}")
            self.windows += (window,)

    def _scaled_sizes(self, tensor: Tensor) -> tuple[Mapping[str, Dim], bool]:
        """The sizes of the axes that a tensor's scales may run along, and whether those of `...` are known yet."""
        op = self.op
        if tensor is op.output:
            return self.of, all(t.name in self.shapes for t in op.inputs)
        is_unlike_output = tensor is op.x or (op.kind == "convolution" and tensor is op.w)
        if tensor.name not in self.shapes:
            return ({} if is_unlike_output and roles(op).spatial else self.of), False
        own = self._named(tensor.slot)
        covers_groups = op.kind == "convolution" and tensor is op.w and not op.decodes_first(tensor)
        return (self.of if covers_groups else own), True

    def _check_grid(self, tensor: Tensor, slot: Slot) -> None:
        """One number may stand for all."""
        named = self._named(slot)
        if volume(named.values()) == 1:
            return
        sizes, knows_rest = self._scaled_sizes(tensor)
        for axis, size in named.items():
            expected: Dim | None
            if REST not in axis:
                expected = ceil_div(sizes[axis], tensor.blocks.get(axis, 1)) if axis in sizes else size
            else:
                expected = size if not knows_rest or (size == 1 and axis in self.of) else sizes.get(axis)
            if expected is None or not same(expected, size):
                wanted = f"{axis} to be {expected}" if REST not in axis else f"it to broadcast to {tensor.name}"
                if axis in tensor.blocks and axis in sizes:
                    wanted += f", which counts the blocks of {tensor.blocks[axis]} in {axis} = {sizes[axis]}"
                layout = f"[{', '.join(slot.layout)}]"
                raise TensorError(f"{slot.name} has the shape {list(named.values())} ({layout}); expected {wanted}")


def _broadcast(a: Shape, b: Shape) -> Shape | None:
    rank = max(len(a), len(b))
    pairs = zip(*((1,) * (rank - len(shape)) + shape for shape in (a, b)), strict=True)
    sizes = [_broadcast_size(*pair) for pair in pairs]
    return None if None in sizes else tuple(sizes)


def _broadcast_size(a: Dim, b: Dim) -> Dim | None:
    """Of two different symbolic sizes, either may turn out to be 1."""
    if isinstance(a, Symbolic) and isinstance(b, Symbolic) and a != b:
        size = maximum(a, b) * minimum(minimum(a, b), 1)
        return size if same((a - 1) * (a - size), 0) and same((b - 1) * (b - size), 0) else None
    return b if a == 1 else a if b == 1 or same(a, b) else None


class ShapePattern:
    """Shapes by name, in sizes that may be symbolic. Each symbol stands alone as the size of some axis."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes, names = dict(shapes), dict[Shape, str]()
        # A model may have dozens of inputs of one shape, and tuples are compared far faster than their sizes are.
        self._twins = [(name, first) for name in shapes if (first := names.setdefault(shapes[name], name)) != name]
        shapes = {name: shape for shape, name in names.items()}
        sizes = [size for shape in shapes.values() for size in shape]
        firsts: dict[str, int] = {}
        for place, size in enumerate(sizes):
            if isinstance(size, Symbolic) and size.name:
                firsts.setdefault(size.name, place)
        self.symbols = tuple(firsts)
        # Places count the axes of all shapes together.
        self._ranks = [(name, len(shape)) for name, shape in shapes.items()]
        self._firsts = list(firsts.values())
        symbolic = [(place, size) for place, size in enumerate(sizes) if isinstance(size, Symbolic)]
        self._numbers = [(place, size) for place, size in enumerate(sizes) if not isinstance(size, Symbolic)]
        self._repeats = [(p, firsts[size.name]) for p, size in symbolic if size.name and p != firsts[size.name]]
        self._formulas = [(place, size) for place, size in symbolic if not size.name]

    def match(self, shapes: Mapping[str, Dims]) -> tuple[int, ...] | None:
        """The value of each of `symbols`; None if these shapes do not fit. Plain loops are the quickest here."""
        for name, twin in self._twins:
            if shapes[name] != shapes[twin]:
                return None
        sizes: list[int] = []
        for name, rank in self._ranks:
            if len(shape := shapes[name]) != rank:
                return None
            sizes += shape
        for place, number in self._numbers:
            if sizes[place] != number:
                return None
        for place, first in self._repeats:
            if sizes[place] != sizes[first]:
                return None
        values = tuple([sizes[place] for place in self._firsts])
        for place, formula in self._formulas:
            if sizes[place] != size_of(formula, dict(zip(self.symbols, values, strict=True))):
                return None
        return values


def pattern_of(op: Op, shapes: Mapping[str, Dims], constant_shapes: Mapping[str, Dims]) -> ShapePattern:
    """The shapes of a call, with a symbol for each axis whose size no kernel or packing depends on."""
    slots = {slot.name: slot for t in op.tensors for slot in (t.slot, *t.grid_slots)}
    role, pattern = roles(op), dict[str, Shape](shapes)

    def is_cache(tensor: Tensor) -> bool:
        """Whether it is in a format, and grows from call to call. Only the length of its rows is fixed."""
        return op.kind == "attention" and tensor.parts[0].name in shapes

    slots |= {part.name: part for tensor in filter(is_cache, op.formatted) for part in tensor.parts}
    fixed = {slot.layout[-1] for tensor in op.formatted for slot in (tensor.slot, *tensor.parts)}
    fixed.update(op.w.layout if op.kind == "convolution" else ())
    fixed.update(slot.layout[-1] for y in op.outputs if y.format for slot in (y.slot, *y.parts))
    slots |= {slot.name: slot for slot in op.destinations}

    def long_axes(name: str, shape: Dims) -> list[str]:
        """Those of more than one element; none if the shape has the wrong rank."""
        own = fitted(slots[name], shape) if name in slots else ()
        axes = expanded(slots[name].layout, len(own)) if name in slots else ()
        return (
            [axis for axis, size in zip(axes, own, strict=True) if size not in (0, 1)] if len(axes) == len(own) else []
        )

    for name, shape in constant_shapes.items():
        fixed.update(long_axes(name, shape))
    for tensor in op.formatted:
        if tensor.name not in shapes and not is_cache(tensor):  # its parts stand for it, or it is a constant
            rank = len(shape_in_values(tensor, {**constant_shapes, **shapes}) or ())
            fixed.update(expanded(tensor.layout, rank))
    for name, shape in shapes.items():
        if axes := long_axes(name, shape):
            tensor, remaining = op.owner(slots[name]), iter(axes)
            sizes: list[Dim] = []
            for size in shape:
                axis = next(remaining) if size > 1 else ""
                is_derived = (axis in role.spatial and tensor != op.x) or (
                    name != tensor.name and axis in tensor.blocks
                )
                sizes.append(size if not axis or axis in fixed else symbol(f"{axis} of {name}" if is_derived else axis))
            pattern[name] = tuple(sizes)
    return ShapePattern(pattern)
