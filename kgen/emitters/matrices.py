"""The constant weights of a contraction or a convolution, as one matrix for each batch or group, and their offsets."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kgen.emitters.offsets import Offsets, fold_offsets
from kgen.emitters.target import Constants
from kgen.errors import TensorError
from kgen.ir.attributes import Attributes
from kgen.ir.axes import epilogue_form, roles
from kgen.ir.binding import packed_axes
from kgen.ir.blocks import each_matrix
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot, Tensor
from kgen.ir.shapes import Dims, expanded, fitted
from kgen.spec.dtypes import I32, I64

Arrays = Mapping[str, np.ndarray]


class SumTooLong(TensorError):
    """Weights that are not known beforehand could make a sum wrap."""


def weight_matrices(op: Op, w: np.ndarray, attributes: Attributes) -> np.ndarray:
    """[G, N, K], contiguous. A convolution's K runs over the taps, already reversed, and within each over channels."""
    role = roles(op)
    if op.kind == "contraction":
        size = dict(zip(expanded(op.w.layout, w.ndim), w.shape, strict=True))
        ordered = w.transpose([list(size).index(axis) for axis in packed_axes(op, w.ndim)])
        n, k = size.get(role.n or "", 1), math.prod(size[axis] for axis in role.summed)
        count = math.prod(length for axis, length in size.items() if axis not in (role.n, *role.summed))
        return np.require(ordered.reshape(count, n, k), requirements=("C", "A"))
    groups = attributes.groups
    w = w.transpose([op.w.layout.index(axis) for axis in (role.n, *role.taps, *role.summed)])
    w = np.flip(w, tuple(1 + place for place, reverse in enumerate(attributes.reverse) if reverse != op.transposed))
    if op.transposed:
        w = np.moveaxis(w.reshape(*w.shape[:-1], groups, w.shape[-1] // groups), -2, 0)
    else:
        w = w.reshape(groups, len(w) // groups, *w.shape[1:])
    return np.require(w.reshape(groups, w.shape[1], math.prod(w.shape[2:])), requirements=("C", "A"))


def with_whole_grids(op: Op, constants: Constants) -> Constants:
    """For an op with a `fused_form`: a scale or zero point that stands for all is repeated along the weights' axes."""
    sizes = {axis: size for w in op.weights for axis, size in zip(w.layout, constants.shapes[w.name], strict=True)}
    arrays = dict(constants.arrays)
    for slot in op.input_slots:
        if slot.role != "data" and slot.name in arrays and arrays[slot.name].size == 1 and not op.owner(slot).blocks:
            arrays[slot.name] = np.full([sizes[axis] for axis in slot.layout], arrays[slot.name].reshape(()))
    return replace(constants, arrays=arrays)


def stacked_constants(matmul: Op, constants: Constants) -> Constants:
    """Those of one of the matmuls of an op's `fused_form`, with the rows of all its experts one after another."""
    w, arrays = matmul.w, dict(constants.arrays)
    *leading, k = shape = constants.shapes[w.name]
    if not w.format:
        arrays[w.name] = arrays[w.name].reshape(math.prod(leading), k)
    for slot in w.grid_slots if shape[-2] else ():
        by_row = arrays[slot.name].reshape(-1, shape[-2] if slot.layout else 1)
        arrays[slot.name] = np.broadcast_to(by_row, (math.prod(shape[:-2]), shape[-2])).reshape(-1)
    return Constants(math.prod(leading), k, arrays, constants.formatted.get(w.name, {}), constants.shapes)


def expert_constants(matmul: Op, stacked: Constants) -> list[Constants]:
    """From `stacked_constants`, each expert's weights as those of an ordinary matmul."""
    w = matmul.w
    *experts, n, _ = shape = stacked.shapes[w.name]
    if w.format:
        return [replace(stacked, n=n, blocks=blocks) for blocks in each_matrix(stacked.blocks, shape)]
    names = [slot.name for slot in (w.slot, *w.grid_slots)]
    own = ({name: stacked.arrays[name][at * n : at * n + n] for name in names} for at in range(math.prod(experts)))
    return [replace(stacked, n=n, arrays={**stacked.arrays, **arrays}) for arrays in own]


def by_weight_row(op: Op, arrays: Arrays, w_shape: Dims, slot: Slot) -> np.ndarray:
    """[G * N]: a slot that varies only as the weights' rows do. `w_shape` is the one that the caller gave."""
    array, (groups, n, _) = arrays[slot.name], arrays[op.w.name].shape
    if op.kind == "convolution":
        return np.broadcast_to(array.reshape(-1), groups * n)
    size = dict(zip(expanded(op.w.layout, len(w_shape)), w_shape, strict=True))
    order = [axis for axis in packed_axes(op, len(w_shape)) if axis not in roles(op).summed]
    shape = fitted(slot, array.shape)
    own = dict(zip(expanded(slot.layout, len(shape)), shape, strict=True))
    array = array.reshape(shape).transpose([list(own).index(axis) for axis in order if axis in own])
    array = array.reshape([own.get(axis, 1) for axis in order])
    return np.broadcast_to(array, [size[axis] for axis in order]).reshape(-1)


def fold_igemm(op: Op, arrays: Arrays, w_shape: Dims, x_shift: int = 0, w_shift: int = 0) -> Offsets:
    """`fold_offsets` for a GEMM of bytes whose weights are constant. Each vector has G * N entries.

    `arrays` are the constants. The offset counts every tap, so a tap in the padding must read x's zero point.
    """
    matmul, (groups, n, k) = epilogue_form(op), arrays[op.w.name].shape
    flat = {**arrays, op.w.name: arrays[op.w.name].reshape(groups * n, k)}
    bias = epilogue(op).bias
    for slot in op.input_slots:
        if slot.name in arrays and (slot == op.w.zero_point or (bias and slot.name == bias.name)):
            flat[slot.name] = by_weight_row(op, arrays, w_shape, slot)
    return fold_offsets(matmul, flat, x_shift, w_shift)


def check_offset(op: Op, arrays: Arrays, w_shape: Dims, offset: np.ndarray) -> None:
    """A caller's own -x_zero_point * sum(w - w_zero_point). One that is stale would give wrong numbers."""
    zero_point = op.x.zero_point
    if op.sum_type != I32 or (zero_point and zero_point.layout):
        raise TensorError(f"{op.name} takes no offset: that is for 8-bit integers with one zero point for {op.x.name}")
    if missing := [slot.name for slot in (op.w.slot, zero_point) if slot and slot.name not in arrays]:
        raise TensorError(f"an offset goes to prepare together with {' and '.join(missing)}")
    folded = fold_igemm(op, arrays, w_shape)
    expected = folded.column_sums * -(int(arrays[zero_point.name]) if zero_point else 0)
    if offset.dtype.kind not in "iu" or offset.size != expected.size:
        raise TensorError(f"offset is {offset.dtype}{list(offset.shape)}; expected i32[{expected.size}]")
    if (wrong := np.flatnonzero(offset.reshape(-1) != expected)).size:
        raise TensorError(
            f"offset[{wrong[0]}] is {offset.flat[wrong[0]]}, but these weights and zero points give "
            f"{expected[wrong[0]]}. Compute it again, or leave it out"
        )


def longest_sum(op: Op, known: Arrays) -> int:
    """The largest K at which no integer sum can wrap. `known` has any of the operands' values and zero points."""

    def extremes(slot: Slot) -> tuple[int, int]:
        values = known.get(slot.name)
        if values is None or not values.size:
            return int(slot.dtype.low), int(slot.dtype.high)
        return int(values.min()), int(values.max())

    def reach(operand: Tensor) -> int:
        low, high = extremes(operand.slot)
        least, most = extremes(operand.zero_point) if operand.zero_point else (0, 0)
        return max(high - least, most - low, 1)

    return sum_limit(op) // (reach(op.x) * reach(op.w))


def sum_limit(op: Op) -> int:
    """The most that an integer sum may reach. One of 64 bits leaves space for the bias; a narrower one is widened."""
    return int(op.sum_type.high) + (int(I32.low) if op.sum_type == I64 and epilogue(op).bias else 0)


def check_sum_length(op: Op, arrays: Arrays, k: int) -> None:
    """For bytes whose weights come with each call: whatever they are, the sum must fit in 32 bits."""
    if op.sum_type == I32 and (most := longest_sum(op, arrays)) < k:
        raise SumTooLong(
            f"{op.name}: with K = {k} a sum could pass the 32-bit accumulator; the limit is {most}. "
            f"Give {op.w.name} and the zero points to prepare, or split K over several calls"
        )


def is_wide(op: Op) -> bool:
    """Whether it sums in 64 bits and needs them all. Integer arithmetic with no output grid keeps only low bits."""
    return op.is_gemm and op.sum_type == I64 and not (op.is_integer and not any(y.grid for y in op.outputs))
