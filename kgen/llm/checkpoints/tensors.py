"""A tensor of a model's files, whose shape and type are known before it is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kgen.errors import ModelError, TensorError
from kgen.formats.definition import dequantize
from kgen.ir.blocks import with_leading_axes
from kgen.runtime.mapped import release_pages
from kgen.spec.format import Blocks, Format
from kgen.spec.format_columns import GROUPS, groups_in_order, sort_columns, with_groups

Data = np.ndarray | Blocks


@dataclass(frozen=True)
class Activations:
    """How a checkpoint declares that a linear layer's input is quantized."""

    dtype: str  # such as "i8", "e4m3" or "e2m1"
    group: int | None  # how many columns share a scale that is found at run time: 0 for a row, None for no such scale
    scale: float | None = None  # a stored scale for the whole tensor, which multiplies the codes
    symmetric: bool = True
    power_of_two: bool = False  # whether the scales that are found at run time are


@dataclass(frozen=True, eq=False)
class StoredTensor:
    name: str
    shape: tuple[int, ...]  # in values, with K last
    encoding: np.dtype | Format
    reader: Callable[[], Data] = field(repr=False)  # blocks have their leading axes flattened into rows
    mapped: tuple[np.ndarray, ...] = field(default=(), repr=False)  # the views of files that `reader` touches
    activations: Activations | None = None
    group_index: np.ndarray | None = field(default=None, repr=False)  # [K], if its config declares act-order
    # [E, K], for experts that each have an order of their own: the input's column that each column of `read` takes.
    columns: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def of_array(cls, name: str, array: np.ndarray) -> "StoredTensor":
        return cls(name, array.shape, array.dtype, lambda: np.require(array, requirements="A"), (array,))

    @property
    def format(self) -> Format | None:
        return self.encoding if isinstance(self.encoding, Format) else None

    @property
    def dtype(self) -> np.dtype | None:
        return None if isinstance(self.encoding, Format) else self.encoding

    @property
    def nbytes(self) -> int:
        """Of what `read` gives."""
        if not isinstance(fmt := self.encoding, Format):
            return math.prod(self.shape) * fmt.itemsize
        return math.prod(self.shape[:-1]) * sum(part.row_bytes(-(-self.shape[-1] // fmt.weights)) for part in fmt.parts)

    def read(self) -> Any:
        """An array, or canonical blocks with the tensor's leading axes: views of the file wherever it holds them so."""
        data = self._rows()
        return with_leading_axes(data, self.shape[:-1]) if isinstance(data, dict) else data

    def values(self) -> np.ndarray:
        """float32."""
        if not isinstance(self.encoding, Format):
            return self._rows().astype(np.float32)
        values = dequantize(self.encoding, self._rows()).reshape(self.shape)
        return values if self.columns is None else np.take_along_axis(values, self.columns.argsort()[..., None, :], -1)

    def release(self) -> None:
        """Lets go of the file's pages. What `read` gave stays valid."""
        for array in self.mapped:
            release_pages(array)

    def rows(self, chosen: slice | np.ndarray) -> "StoredTensor":
        """Some rows of each matrix, or entries of a vector: a range, or those that an array lists."""
        return self._along(max(len(self.shape) - 2, 0), chosen)

    def matrix(self, index: int) -> "StoredTensor":
        """One matrix of a stack."""
        return replace(self._along(0, index), columns=None if self.columns is None else self.columns[index])

    def _along(self, axis: int, chosen: Any) -> "StoredTensor":
        shape = (*self.shape[:axis], *np.arange(self.shape[axis])[chosen].shape, *self.shape[axis + 1 :])
        key = (*[slice(None)] * axis, chosen)

        def reader() -> Data:
            if not isinstance(data := self.read(), dict):
                return np.ascontiguousarray(data[key])
            return {
                name: rows if name == GROUPS else np.ascontiguousarray(rows[key]).reshape(-1, rows.shape[-1])
                for name, rows in data.items()
            }

        return replace(self, shape=shape, reader=reader)

    def _rows(self) -> Any:
        try:
            return self.reader()
        except TensorError as error:
            raise ModelError(f"{self.name}: {error}") from None


def stack(name: str, tensors: Sequence[StoredTensor]) -> StoredTensor:
    """Tensors of one shape and type along a new first axis, as experts are run. Each is released once it is copied."""
    first = tensors[0]
    for other in tensors:
        if other.shape != first.shape or describe(other) != describe(first) or other.format != first.format:
            raise ModelError(f"{other.name} is {describe(other)}, but {first.name} beside it is {describe(first)}")

    columns = None
    if len({None if tensor.group_index is None else tensor.group_index.tobytes() for tensor in tensors}) > 1:
        tensors, orders = zip(*map(_sorted_by_group, tensors), strict=True)  # type: ignore[assignment]
        columns = np.stack(orders)

    def reader() -> Data:
        whole: dict[str, np.ndarray] = {}
        for index, tensor in enumerate(tensors):
            data = tensor._rows()
            parts = dict(data) if isinstance(data, dict) else {"": data}
            groups = parts.pop(GROUPS, None)
            if not index:
                whole = {key: np.empty((len(tensors), *part.shape), part.dtype) for key, part in parts.items()}
                shared = groups
            elif not np.array_equal(groups, shared):  # type: ignore[arg-type]
                raise ModelError(f"{tensor.name} and {first.name} differ in g_idx, but the config has no desc_act")
            for key, part in parts.items():
                whole[key][index] = part
            tensor.release()
        if first.format is None:
            return whole[""]
        blocks = {key: rows.reshape(-1, rows.shape[-1]) for key, rows in whole.items()}
        return blocks if shared is None else blocks | {GROUPS: shared}

    # Each expert has a stored scale of its own for its input. The largest clips none of them.
    declared = [tensor.activations for tensor in tensors if tensor.activations]
    activations = max(declared, key=lambda each: each.scale or 0, default=None)
    return StoredTensor(name, (len(tensors), *first.shape), first.encoding, reader, (), activations, None, columns)


def _sorted_by_group(tensor: StoredTensor) -> tuple[StoredTensor, np.ndarray]:
    """An act-order matrix with its groups in order, and where each of its columns was."""
    fmt, k, groups = tensor.format, tensor.shape[-1], tensor.group_index
    assert fmt is not None
    in_order = groups_in_order(fmt, k)
    if not np.array_equal(np.sort(groups := in_order if groups is None else groups), in_order):
        raise ModelError(f"{tensor.name}: an expert with an order of its own needs groups of {fmt.weights} in g_idx")
    ordered = replace(tensor, reader=lambda: with_groups(fmt, sort_columns(fmt, tensor._rows())[0], in_order))
    return ordered, np.argsort(groups, kind="stable").astype(np.int32)


def describe(tensor: StoredTensor) -> str:
    return f"{tensor.encoding.name} {list(tensor.shape)}"
