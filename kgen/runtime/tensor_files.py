"""Reads one matrix of floats from a .npy, .safetensors or .gguf file."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.runtime.gguf_file import read_gguf
from kgen.runtime.safetensors_file import read_safetensors
from kgen.spec.document import brief, suggest


class Matrix(NamedTuple):
    name: str
    values: np.ndarray  # [N, K]
    decoded_from: str | None = None  # the type that it was stored in, if that was quantized already


def read_matrix(path: Path, name: str | None = None) -> Matrix:
    """The tensor called `name`, or else the largest of two or more axes. Its last axis is K, and the rest are N."""
    readers: dict[str, Callable[[Path, str | None], Matrix]] = {
        ".npy": _npy,
        ".safetensors": _safetensors,
        ".gguf": _gguf,
    }
    if path.suffix.lower() not in readers:
        raise TensorError(f"{path}: expected a file whose name ends in {', '.join(readers)}")
    try:
        matrix = readers[path.suffix.lower()](path.expanduser(), name)
    except OSError as error:
        raise TensorError(f"{path}: cannot be read: {error.strerror or error}") from None
    values = matrix.values
    if values.ndim < 2 or not values.size or not holds_floats(values):
        raise TensorError(f"{path}: {matrix.name} is {values.dtype}{list(values.shape)}; expected a matrix of floats")
    return matrix._replace(values=values.reshape(-1, values.shape[-1]))


def holds_floats(array: np.ndarray) -> bool:
    """Those of ml_dtypes too."""
    return array.dtype.kind == "f" or "float" in array.dtype.name


def _chosen(path: Path, shapes: Mapping[str, tuple[int, ...]], name: str | None) -> str:
    if name is not None:
        if name not in shapes:
            raise TensorError(f"{path} has no tensor {brief(name)}. {suggest(name, shapes)}")
        return name
    if not shapes:
        raise TensorError(f"{path} has no tensors")
    return max(shapes, key=lambda key: (len(shapes[key]) > 1, math.prod(shapes[key])))


def _npy(path: Path, name: str | None) -> Matrix:
    try:
        values = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise TensorError(f"{path} is not a whole .npy file of numbers: {error}") from None
    return Matrix(_chosen(path, {path.stem: values.shape}, name), values)


def _safetensors(path: Path, name: str | None) -> Matrix:
    arrays = read_safetensors(path)
    name = _chosen(path, {key: array.shape for key, array in arrays.items()}, name)
    if not holds_floats(values := arrays[name]) or values.itemsize == 1:
        raise TensorError(f"{path}: {name} is {values.dtype}; expected 16 to 64-bit floats. Name another with --tensor")
    return Matrix(name, np.require(values, requirements="A"))


def _gguf(path: Path, name: str | None) -> Matrix:
    tensors = {tensor.name: tensor for tensor in read_gguf(path)}
    tensor = tensors[_chosen(path, {key: tensor.shape for key, tensor in tensors.items()}, name)]
    return Matrix(tensor.name, tensor.values(), tensor.type if tensor.is_quantized else None)
