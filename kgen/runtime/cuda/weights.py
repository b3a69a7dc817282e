"""An op's constants on a GPU, in one allocation."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from kgen.ir.op import Op
from kgen.packing.cuda import pack_rows, pack_slabs, padded
from kgen.packing.cuda_products import column_sums, is_depthwise, pack_product
from kgen.packing.offsets import Folding, fold_offsets
from kgen.runtime.backend import Constants
from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import Device
from kgen.schedule.cuda import launches as names
from kgen.schedule.cuda.columns import COLUMNS
from kgen.schedule.cuda.launches import round_up
from kgen.schedule.cuda.problem import weight_layout
from kgen.spec.dtypes import F16, I32, U8

_ALIGNMENT = 256
_LEAST_F16 = 2.0**-14


Contents = dict[str, tuple[int, Iterable[np.ndarray]]]  # by buffer: its size, and its chunks


class Resident:
    """What a plan's buffers and scalars name, besides a call's own tensors. With no device they stay on the host."""

    def __init__(self, device: Device | None, contents: Contents, scalars: Mapping[str, np.ndarray]) -> None:
        self.scalars = {name: self.by_value(array) for name, array in scalars.items()}
        if device is None:
            self.on_host = {name: b"".join(part.tobytes() for part in chunks) for name, (_, chunks) in contents.items()}
            return
        self.allocation = buffers.Allocation(device, sum(round_up(size, _ALIGNMENT) for size, _ in contents.values()))
        self.pointers: dict[str, int] = {}
        pointer = self.allocation.pointer
        for name, (size, chunks) in contents.items():
            buffers.write(device, pointer, chunks, device.own_stream)
            self.pointers[name] = pointer
            pointer += round_up(size, _ALIGNMENT)

    @staticmethod
    def by_value(array: np.ndarray) -> float:
        return float(array.item())


class Weights(Resident):
    def __init__(self, op: Op, constants: Constants, device: Device | None) -> None:
        self.folding = Folding()
        self.fit_f16 = True
        self.given = frozenset(constants.arrays)
        constants, columns = constants.in_whole_blocks(op)
        self.sorted_k = constants.k if columns else None
        scalars = {name: array for name, array in constants.arrays.items() if not array.shape}
        arrays = {name: array for name, array in constants.arrays.items() if array.ndim == 1}
        if op.kind == "matmul" and op.x.dtype.is_integer:
            arrays |= self._fold(op, constants.arrays)
        if columns:
            arrays[COLUMNS] = columns.places if op.kind == "dequantize" else columns.sources
        contents: Contents = {}
        if op.kind != "elementwise":
            contents[names.PACKED] = self._packed(op, constants)
        contents |= {name: (array.nbytes, [array]) for name, array in arrays.items()}
        super().__init__(device, contents, scalars)

    def _packed(self, op: Op, constants: Constants) -> tuple[int, Iterable[np.ndarray]]:
        n, k = constants.n or 0, constants.k
        if not op.format:
            return padded(n) * padded(k), pack_rows(constants.arrays[op.w.name])
        layout = weight_layout(op)
        chunks = pack_slabs(op.format, constants.blocks, n, k, layout)
        reach = 0 if layout.form.kind == "float_table" else max(map(abs, layout.form.levels))
        least = _LEAST_F16 * max(16, reach)  # most of a smaller row, or its scales, would be subnormal in f16
        return layout.packed_bytes(n, k), self._noting_range(chunks, least)

    def _noting_range(self, chunks: Iterable[tuple[np.ndarray, np.ndarray]], least: float) -> Iterator[np.ndarray]:
        for chunk, bounds in chunks:
            self.fit_f16 &= bool(((bounds == 0) | ((bounds >= least) & (bounds <= F16.high))).all())
            yield chunk

    def _fold(self, op: Op, constants: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        offsets = fold_offsets(op, constants)
        self.folding = offsets.left
        arrays = {names.OFFSET: offsets.offset}
        if self.folding.x_zero_point:
            arrays[names.COLUMN_SUMS] = offsets.column_sums
        if self.folding.row_sums:
            arrays[names.W_ZERO_POINT] = offsets.w_zero_point
        if op.x.dtype == U8:
            # Row sums are of x as it was given, so only the products need making up for.
            plain_sums = offsets.column_sums + offsets.w_zero_point * np.int32(constants[op.w.name].shape[1])
            arrays[names.FLIPPED_OFFSET] = offsets.offset + 128 * plain_sums
        return arrays


class NestWeights(Resident):
    """`taps` are the sides of a convolution's constant weights."""

    def __init__(self, op: Op, constants: Mapping[str, np.ndarray], taps: Sequence[int], device: Device | None) -> None:
        arrays = dict(constants)
        scalars = {s.name: arrays.pop(s.name) for s in op.input_slots if not s.layout and s.name in arrays}
        if op.is_gemm and (w := constants.get(op.w.name)) is not None:
            groups, n, k = w.shape
            depthwise = op.kind == "convolution" and is_depthwise(groups, n, k // max(math.prod(taps), 1))
            arrays[op.w.name] = pack_product(w, depthwise)
            if op.sum_type == I32:
                arrays[names.COLUMN_SUMS] = column_sums(w, depthwise)
        super().__init__(device, {name: (array.nbytes, [array]) for name, array in arrays.items()}, scalars)

    @staticmethod
    def by_value(array: np.ndarray) -> int:
        """Its bits."""
        return int(array.view(f"i{array.itemsize}" if array.itemsize == 8 else f"u{array.itemsize}").item())
