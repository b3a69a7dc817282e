"""What an op means for whole tensors. Large ones are worked through in tiles, so that memory stays bounded.

Encodings are undone here in plain NumPy, which shares nothing with the stages that a target runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from kgen.formats.definition import dequantize
from kgen.ir.attributes import NO_ATTRIBUTES, Attributes
from kgen.ir.axes import rebuilt, roles, single_outputs
from kgen.ir.binding import bind, output_shapes, summed_last
from kgen.ir.blocks import check_blocks, destination_arrays, differ_in_order, each_matrix, with_leading_axes
from kgen.ir.op import REST, Layout, Op, Slot, Tensor
from kgen.ir.problem import Strided
from kgen.ir.rows import has_tensor_factor, unscattered, update_layout
from kgen.ir.shapes import Dims, Sizes, expanded, fitted
from kgen.reference.activations import quantized_values
from kgen.reference.attention import AttentionEvaluation
from kgen.reference.evaluate import Evaluation, check_indices, evaluation_of, of_nothing
from kgen.reference.fused import fused_results
from kgen.reference.quick_blocks import quick_blocks
from kgen.spec.dtypes import F32, I64, U8
from kgen.spec.expr import Name, walk
from kgen.spec.format_columns import GROUPS

# By slot name, in the slot's layout. A tensor in a format is under its own name, in any form that `prepare` takes.
# So is the output of a scatter, as it is before the call.
Inputs = Mapping[str, Any]
Outputs = dict[str, np.ndarray]
Picks = Mapping[str, np.ndarray]  # some of the indices of some axes

TILE_ELEMENTS = 1 << 22


def run_reference(op: Op, arrays: Inputs, attributes: Attributes = NO_ATTRIBUTES) -> Outputs:
    """The outputs by slot name. Integer sums are exact. Float sums are taken in float64 and rounded once to float32."""
    outputs: Outputs = {}
    for case in (ReferenceCase(single, arrays, attributes) for single in single_outputs(op)):
        outputs |= {slot.name: np.empty(case.shapes[slot.name], slot.dtype.numpy) for slot in case.op.output_slots}
        for picks, tile in case.tiles({}):
            for slot, array in zip(case.op.output_slots, next(tile.results()).values(), strict=True):
                outputs[slot.name][case.index(slot, picks)] = array
    return outputs


class ReferenceCase:
    """An op of one output, with all its inputs."""

    def __init__(self, op: Op, arrays: Inputs, attributes: Attributes) -> None:
        self.op, self.attributes = op, attributes
        self.arrays: dict[str, Any] = {}
        self.shapes: dict[str, Any] = {}
        for slot in op.input_slots:
            array = np.asarray(arrays[slot.name])
            self.shapes[slot.name] = shape = fitted(slot, array.shape)
            self.arrays[slot.name] = array.reshape(shape)  # type: ignore[arg-type]
        for tensor in op.formatted:
            self.shapes[tensor.name], blocks = check_blocks(tensor, {tensor.name: arrays[tensor.name]})
            self.arrays[tensor.name] = with_leading_axes(blocks, self.shapes[tensor.name][:-1])
        for name, array in destination_arrays(op, arrays).items():
            self.arrays[name], self.shapes[name] = np.asarray(array), np.shape(array)
        sizes = Sizes(op, self.shapes, attributes)
        self.shapes |= {slot.name: sizes.shape(slot) for slot in (*op.output_slots, *(y.slot for y in op.outputs))}

    def of(self, op: Op, more: Inputs | None = None) -> ReferenceCase:
        """Another op, of these inputs and some more."""
        return ReferenceCase(op, {**self.arrays, **(more or {})}, self.attributes)

    def sizes(self, slot: Slot) -> dict[str, int]:
        shape = self.shapes[slot.name]
        return dict(zip(expanded(slot.layout, len(shape)), shape, strict=True))

    @cached_property
    def tied_axes(self) -> set[str]:
        """Those along which an element's result depends on its neighbours or on its place."""
        op, role, grid = self.op, roles(self.op), self.op.output.grid
        tied = {
            *role.spatial,
            *op.over,
            *(t.layout[-1] for t in op.formatted),
            *(a for t in op.tensors for a in t.blocks),
        }
        tied.update(set(op.output.layout) - set(grid.axes) if grid and grid.dynamic else ())
        tied.update(op.output.layout if op.kind == "attention" or op.is_scatter or has_tensor_factor(op) else ())
        tied.update(op.output.layout[-1:] if op.output.format or op.output_axis else ())
        return tied | ({str(role.n)} if self.attributes.groups > 1 else set())

    @cached_property
    def free_axes(self) -> dict[str, int]:
        """The sizes of the output's axes along which the case can be cut."""
        sizes = self.sizes(self.op.output.slot).items()
        return {
            axis: size for axis, size in sizes if size > 1 and (REST if REST in axis else axis) not in self.tied_axes
        }

    def index(self, slot: Slot, picks: Picks) -> tuple[np.ndarray, ...]:
        """Of the picked elements of an output slot."""
        return np.ix_(*(picks.get(axis, np.arange(size)) for axis, size in self.sizes(slot).items()))

    def cut(self, picks: Picks, changed: Inputs | None = None) -> ReferenceCase:
        def taken(array: np.ndarray, slot: Slot, is_group_index: bool = False) -> np.ndarray:
            axes = list(self.sizes(slot).items())
            for place, (axis, size) in enumerate(axes[: array.ndim - 1] if is_group_index else axes):
                array = array.take(picks[axis], place) if axis in picks and size > 1 else array
            return array

        arrays: dict[str, Any] = {slot.name: taken(self.arrays[slot.name], slot) for slot in self.op.input_slots}
        for tensor in self.op.formatted:
            parts = self.arrays[tensor.name].items()
            arrays[tensor.name] = {key: taken(part, tensor.slot, key == GROUPS) for key, part in parts}
        return ReferenceCase(self.op, {**arrays, **(changed or {})}, self.attributes)

    def tiles(self, picks: Picks) -> Iterator[tuple[Picks, ReferenceCase]]:
        """The picked part of the case, in parts that are small enough, each with its own picks."""
        part = self.cut(picks) if picks else self
        for tensor in sorted(self.op.tensors, key=lambda t: -math.prod(part.shapes[t.name])):
            count = math.prod(part.shapes[tensor.name]) / TILE_ELEMENTS
            is_table = self.op.index and self.op.index.indexes in tensor.layout
            free = {axis: size for axis, size in part.sizes(tensor.slot).items() if axis in part.free_axes and size > 1}
            if count > 1 and free and not is_table:
                axis = max(free, key=free.__getitem__)
                indices = picks.get(axis, np.arange(free[axis]))
                for some in np.array_split(indices, min(math.ceil(count), free[axis])):
                    yield from self.tiles({**picks, axis: some})
                return
        yield picks, part

    def results(self, errors: tuple[float, ...] = (0.0,)) -> Iterator[Outputs]:
        """The outputs for each of these errors of a float sum, which are shares of sum(abs(x) * abs(w))."""
        if self.op.is_fused:
            yield from fused_results(self, errors)
            return
        case, y = self._with_picked_rows(), self.op.output
        inputs, arrays = [], dict(case.arrays)
        with np.errstate(all="ignore"):
            for tensor in self.op.inputs:
                plain, arrays[tensor.name] = case._decoded(tensor)
                inputs.append(plain)
        is_encoded = y.format or (y.grid_slots and not self.op.is_scatter)
        op = rebuilt(self.op, inputs, y, self.op.fusion)
        if is_encoded:
            op = unscattered(op, Tensor(y.name, I64 if op.is_integer else F32, update_layout(op, y)))
        evaluations, outputs = _laid_out(op, arrays, self.attributes)
        for error in errors:
            for evaluation in evaluations:
                evaluation.run(error)
            values = outputs[y.name]
            yield (
                case._in_format(values)
                if y.format
                else case._encoded(values)
                if is_encoded
                else {y.name: values.copy()}
            )

    def _in_format(self, values: np.ndarray) -> Outputs:
        op, y = self.op, self.op.output
        assert y.format is not None
        peak = np.abs(values).max(initial=0, where=np.isfinite(values)) if has_tensor_factor(op) else None
        blocks = quick_blocks(y.format, values, peak)
        parts = {slot: blocks[slot.layout[-1]] for slot in y.parts}
        if not (op.is_scatter and op.index):
            return {slot.name: array for slot, array in parts.items()}
        outputs: dict[str, np.ndarray] = {}
        for slot, array in parts.items():
            stored = Tensor(slot.name, U8, slot.layout)
            rows = Tensor("_rows", U8, update_layout(op, stored))
            scatter = Op(op.name, "map", (rows, op.index), (stored,), (Name(rows.name),))
            outputs |= _evaluated(scatter, {**self.arrays, rows.name: array})
        return outputs

    def _with_picked_rows(self) -> ReferenceCase:
        """A gather needs only the rows that its indices name."""
        index = self.op.index
        if not (index and index.indexes) or index.indexes in self.tied_axes or not self.arrays[index.name].size:
            return self
        extent = next(self.sizes(t.slot)[index.indexes] for t in self.op.inputs if index.indexes in t.layout)
        check_indices(index.name, ids := self.arrays[index.name], extent)
        if Name(index.name) in walk(self.op.fusion):
            return self
        rows, places = np.unique(ids % extent, return_inverse=True)
        return self.cut({index.indexes: rows}, {index.name: places.reshape(ids.shape).astype(ids.dtype)})

    def spread(self, array: np.ndarray, layout: Layout, tensor: Tensor, blocks: Mapping[str, int]) -> np.ndarray:
        """An array of this layout, with an element for each of the tensor's. `blocks` has the lengths of any blocks."""
        own, sizes = expanded(layout, array.ndim), self.sizes(tensor.slot)
        for place, axis in enumerate(own):
            if axis in blocks and array.shape[place] > 1:
                array = array.take(np.arange(sizes[axis]) // blocks[axis], place)
        order = sorted(range(len(own)), key=lambda place: [*sizes, *own].index(own[place]))
        shape = [array.shape[own.index(axis)] if axis in own else 1 for axis in sizes]
        return np.broadcast_to(array.transpose(order).reshape(shape), tuple(sizes.values()))

    def _decoded(self, tensor: Tensor) -> tuple[Tensor, np.ndarray]:
        """The input as its values, unless it is one whose codes are summed."""
        op, array, shape = self.op, self.arrays[tensor.name], self.shapes[tensor.name]
        plain = replace(tensor, dtype=I64 if op.is_integer else F32, encoding=None, compute_block=0)
        is_summed = op.is_gemm and tensor not in op.extras and not op.decodes_first(tensor)
        if tensor.format:
            tensor, array = plain, decoded_values(tensor, array)
        elif tensor.compute_block:
            axis = list(self.sizes(tensor.slot)).index(roles(op).summed[-1])
            rows = np.moveaxis(array, axis, -1)
            matrix = rows.reshape(math.prod(rows.shape[:-1]), shape[axis])
            values = quantized_values(matrix, tensor.compute_block, tensor.compute)
            tensor, array = plain, np.moveaxis(values.reshape(rows.shape), -1, axis)
        elif tensor.grid_slots and not is_summed:
            array = array.astype(plain.dtype.numpy)
            for slot, apply in ((tensor.zero_point, np.subtract), (tensor.scale, np.multiply)):
                if slot:
                    parameter = self.arrays[slot.name].astype(array.dtype)
                    array = apply(array, self.spread(parameter, slot.layout, tensor, tensor.blocks))
            tensor = plain
        if op.kind == "reduce" and len({axis in tensor.layout for axis in op.over}) > 1:
            return replace(tensor, layout=op.x.layout), self.spread(np.asarray(array), tensor.layout, op.x, {})
        return tensor, array

    def _encoded(self, values: np.ndarray) -> Outputs:
        y, grid = self.op.output, self.op.output.grid
        assert grid is not None
        computed = self._fitted_grid(values) if grid.dynamic else {}
        given = {**self.arrays, **computed}
        arrays = {slot.name: self.spread(given[slot.name], slot.layout, y, y.blocks) for slot in y.grid_slots}
        x = Tensor("_values", I64 if self.op.is_integer else F32, (REST,))
        codes = replace(y, layout=(REST,), encoding=replace(grid, axes=(REST,), block=(), dynamic=False))
        op = Op(self.op.name, "map", (x,), (codes,), (Name(x.name),), is_integer=self.op.is_integer)
        return _evaluated(op, {x.name: values, **arrays}) | computed

    def _fitted_grid(self, values: np.ndarray) -> Outputs:
        """Each set of values that share a scale becomes a row. Zeros fill a short block, since every grid covers 0."""
        y, grid = self.op.output, self.op.output.grid
        assert grid is not None
        pairs: list[tuple[int, int]] = []  # for each axis: how many scales it has, and how many values each covers
        for axis, size in self.sizes(y.slot).items():
            length = grid.blocks.get(axis, 1)
            pairs.append((-(-size // length), length) if (REST if REST in axis else axis) in grid.axes else (1, size))
        padded = np.zeros([count * length for count, length in pairs], values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        order = [*range(0, 2 * len(pairs), 2), *range(1, 2 * len(pairs), 2)]
        rows = padded.reshape([size for pair in pairs for size in pair]).transpose(order)
        rows = rows.reshape([math.prod(pair[side] for pair in pairs) for side in (0, 1)])
        x = Tensor("_values", F32, ("M", "N"))
        codes = replace(y, layout=x.layout, encoding=replace(grid, axes=("M",), block=()))
        fitted_rows = _evaluated(
            Op(self.op.name, "reduce", (x,), (codes,), (Name(x.name),), over=("N",)), {x.name: rows}
        )
        return {slot.name: fitted_rows[slot.name].reshape(self.shapes[slot.name]) for slot in y.grid_slots}


def decoded_values(tensor: Tensor, given: Any) -> np.ndarray:
    """Of a tensor in a format, in any form that `prepare` takes."""
    assert tensor.format is not None
    shape, blocks = check_blocks(tensor, {tensor.name: given})
    matrices = each_matrix(blocks, shape) if differ_in_order(blocks) else [blocks]
    return np.concatenate([dequantize(tensor.format, matrix) for matrix in matrices]).reshape(shape)


def _evaluated(op: Op, arrays: Inputs) -> Outputs:
    evaluations, outputs = _laid_out(op, arrays, NO_ATTRIBUTES)
    for evaluation in evaluations:
        evaluation.run()
    return outputs


def _laid_out(op: Op, arrays: Inputs, attributes: Attributes) -> tuple[list[Evaluation | AttentionEvaluation], Outputs]:
    """The evaluations of an op with no format, and the outputs that they write."""

    def stored(slot: Slot, shape: Dims) -> tuple[tuple[int, ...], Strided]:
        order = summed_last(op, slot, Strided.dense(shape)) or tuple(range(len(shape)))
        return order, Strided.stored(shape, order)

    flats, tensors, outputs = {}, {}, {}
    for slot in (*op.input_slots, *op.destinations):
        array = np.array(arrays[slot.name], copy=slot in op.destinations or None)
        if slot.role != "data" and array.size and not any(array.strides):  # one number for all
            array = array[(slice(1),) * array.ndim + (...,)]
        order, tensors[slot.name] = stored(slot, array.shape)
        flats[slot.name] = array.transpose(order).ravel()
    shapes: dict[str, Any] = output_shapes(op, {name: tensor.shape for name, tensor in tensors.items()}, attributes)
    for slot in op.output_slots:
        tensors[slot.name] = stored(slot, shapes[slot.name])[1]
        if slot not in op.destinations:
            flats[slot.name] = np.full(math.prod(shapes[slot.name]), of_nothing(op, slot.role), slot.dtype.numpy)
        outputs[slot.name] = tensors[slot.name].within(flats[slot.name])
    return [evaluation_of(problem, flats) for problem in bind(op, tensors, attributes)], outputs
