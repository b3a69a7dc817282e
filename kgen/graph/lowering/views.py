"""Tensors as strided views of buffers, with symbolic sizes. Strides and offsets count elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from kgen.graph.ir import Node
from kgen.ir.dims import Dim, Shape, shape_of, size_of, volume
from kgen.ir.plan import STILL, Advance
from kgen.ir.problem import Strided


@dataclass(eq=False)
class Buffer:
    space: Literal["input", "output", "constant", "arena"]
    bytes: Dim
    name: str = ""  # of the input or the output
    content: Node | None = None  # of a constant: what computes it from the sizes alone


@dataclass(frozen=True)
class BufferView:
    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: Dim = 0
    advance: Advance = STILL

    @staticmethod
    def fresh(
        node: Node, space: Literal["input", "output", "constant", "arena"] = "arena", name: str = ""
    ) -> BufferView:
        """All of a new buffer for `node`."""
        buffer = Buffer(space, volume(node.shape) * node.dtype.itemsize, name, node if space == "constant" else None)
        return BufferView(buffer, node.dtype, node.shape, Strided.dense(node.shape).strides)

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, Strided.dense(self.shape).strides, strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in pairs)

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    def transposed(self, order: Sequence[int]) -> BufferView:
        return replace(self, shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def sliced(self, starts: Sequence[Dim], steps: Sequence[int], shape: Shape) -> BufferView:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple(step * stride for step, stride in zip(steps, self.strides, strict=True))
        return replace(self, shape=shape, strides=strides, offset=offset)

    def broadcast(self, shape: Shape) -> BufferView:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def reshaped(self, shape: Shape) -> BufferView | None:
        """None if that takes a copy."""
        if self.is_dense:
            return replace(self, shape=shape, strides=Strided.dense(shape).strides)
        runs: list[tuple[Dim, Dim]] = []  # (size, stride) of the axes that step evenly through memory
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
        strides: list[Dim] = []
        taken: Dim = 1
        for size in reversed(shape):
            if size != 1 and not runs:
                return None
            strides.insert(0, 0 if size == 1 else runs[-1][1] * taken)
            taken = taken * size
            if runs and taken == runs[-1][0]:
                runs.pop()
                taken = 1
        return None if runs else replace(self, shape=shape, strides=tuple(strides))

    def at(self, sizes: Mapping[str, int]) -> Strided:
        return Strided(shape_of(self.shape, sizes), shape_of(self.strides, sizes), size_of(self.offset, sizes))
