"""What an op means. Large problems are worked through in tiles, so that memory stays bounded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kgen.formats.definition import dequantize
from kgen.ir.axes import matrix_form
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Tensor
from kgen.reference.activations import quantized_values
from kgen.reference.program import evaluate
from kgen.spec.dtypes import F32, I32

Arrays = Mapping[str, np.ndarray]
Index = slice | np.ndarray

_OPERAND_ELEMENTS = 1 << 22
_OUTPUT_ELEMENTS = 1 << 18
_ALL = slice(None)


def run_reference(op: Op, arrays: Arrays, blocks: Arrays | None = None) -> dict[str, np.ndarray]:
    """The outputs by slot name. `arrays` are in their slots' layouts, and `blocks` are the weights in a format.

    Integer sums are exact. Float sums are taken in float64 and rounded once to float32.
    """
    problem = MatrixCase(op, arrays, blocks or {})
    rows, columns = problem.shape
    y = np.empty((rows, columns), op.output.dtype.numpy)
    if op.is_decode:
        for part in pieces(rows, _OPERAND_ELEMENTS // max(columns, 1)):
            y[part] = stored(op, problem.cut(_ALL, part).weights())
        return {op.output.name: y}
    if op.yaml_kind == "elementwise":
        scales = np.ones(rows, np.float32)
        for part in pieces(rows, _OUTPUT_ELEMENTS // max(columns, 1)):
            piece = problem.cut(part, _ALL)
            if op.is_dynamic:
                scales[part] = piece.dynamic_scales()
                piece = MatrixCase(op, {**piece.arrays, op.output_slots[1].name: scales[part]}, {})
            y[part] = piece.finish(None)
        return dict(zip((slot.name for slot in op.output_slots), (y, scales), strict=False))
    for down, across, tile, x, w in problem.tiles():
        y[down, across] = tile.finish(product(x, w))
    return {op.output.name: y}


def pieces(total: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Exact for 8-bit integers, whose sums stay far under 2^53."""
    with np.errstate(all="ignore"):
        return x @ w.T


def stored(op: Op, values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return values.astype(op.output.dtype.numpy)


@dataclass(frozen=True)
class MatrixCase:
    """An op with all its inputs."""

    op: Op
    arrays: Arrays
    blocks: Arrays

    def __post_init__(self) -> None:
        object.__setattr__(self, "op", matrix_form(self.op))

    @property
    def shape(self) -> tuple[int, int]:
        """Of the output."""
        op = self.op
        if op.yaml_kind == "elementwise":
            rows, columns = self.arrays[op.x.name].shape
            return rows, columns
        n, k = op.format.shape(dict(self.blocks)) if op.format else self.arrays[op.w.name].shape
        return (len(self.arrays[op.x.name]), n) if op.is_gemm else (n, k)

    def cut(self, rows: Index, columns: Index) -> MatrixCase:
        """The problem for some of M and some of N."""
        arrays = {}
        for slot in self.op.input_slots:
            array = np.asarray(self.arrays[slot.name])
            for position, axis in enumerate(slot.layout):
                if axis != "K":
                    array = array[(*(_ALL,) * position, rows if axis == "M" else columns)]
            arrays[slot.name] = array
        return MatrixCase(self.op, arrays, {name: array[columns] for name, array in self.blocks.items()})

    def tiles(self) -> Iterator[tuple[slice, slice, MatrixCase, np.ndarray, np.ndarray]]:
        """A matmul's tiles: their rows, their columns, their problem, and their operands in float64."""
        op = self.op
        rows, columns = self.shape
        most = min(max(_OPERAND_ELEMENTS // max(self.arrays[op.x.name].shape[1], 1), 1), 2048)
        for across in pieces(columns, most):
            strip = self.cut(_ALL, across)
            w = strip.weights().astype(np.float64) if op.w.format else strip.centred(op.w)
            for down in pieces(rows, min(most, _OUTPUT_ELEMENTS // len(w))):
                tile = strip.cut(down, _ALL)
                block = op.x.compute_block
                x = quantized_values(tile.arrays[op.x.name], block) if block else tile.centred(op.x)
                yield down, across, tile, x, w

    def weights(self) -> np.ndarray:
        assert self.op.format is not None
        return dequantize(self.op.format, dict(self.blocks))

    def centred(self, operand: Tensor) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            values = self.arrays[operand.name].astype(np.float64)
        if operand.zero_point:
            values -= np.reshape(self.arrays[operand.zero_point.name], (-1, 1))
        return values

    def finish(self, sums: np.ndarray | None) -> np.ndarray:
        """The output for float64 sums."""
        plan = epilogue(self.op)
        if plan.bias:
            sums = sums + self.arrays[plan.bias.name]
        if plan.program is None:
            assert sums is not None
            return stored(self.op, np.clip(sums, I32.low, I32.high))
        return stored(self.op, evaluate(plan.program, self.arrays, sums))

    def dynamic_scales(self) -> np.ndarray:
        peak, grid = epilogue(self.op).peak, self.op.output.grid
        assert peak is not None and grid is not None
        largest = np.fmax.reduce(np.abs(evaluate(peak, self.arrays)), axis=1, initial=0)
        scales = np.minimum(largest, np.float32(F32.high)) / np.float32(grid.high)
        return np.where(scales == 0, np.float32(1), scales)
