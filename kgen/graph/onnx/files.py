"""Reads an ONNX file and its tensors."""

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from mmap import ACCESS_READ, mmap
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import xxhash
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from kgen.errors import ModelError
from kgen.graph.onnx.wire import Spans, without_raw_data

_MOST_OPEN = 16  # files of one model

# Types of under 8 bits, each with the byte type that holds it in a graph.
_HOLDERS = {
    np.dtype(narrow): np.dtype(wide)
    for narrow, wide in (
        (ml_dtypes.int2, np.int8),
        (ml_dtypes.int4, np.int8),
        (ml_dtypes.uint2, np.uint8),
        (ml_dtypes.uint4, np.uint8),
        (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn),
    )
}


def held(dtype: np.dtype) -> np.dtype:
    return _HOLDERS.get(dtype, dtype)


def dtype_of(code: int) -> np.dtype:
    if code not in helper.get_all_tensor_dtypes():
        raise ModelError(f"{code} is no element type of ONNX")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    if dtype.kind in "Oc":
        raise ModelError(f"tensors of type {onnx.TensorProto.DataType.Name(code)} are not supported")
    return dtype


class ModelFile:
    """A model's file and its external data. They stay open, so that weights which were let go can be read again."""

    def __init__(self, path: Path) -> None:
        self.path, self.can_read_again = path, True
        self._descriptors: dict[str | None, int] = {}  # by location; None is the model's own file
        self._digests: dict[tuple[str | None, int, int], int] = {}
        self._spans: Spans = {}
        self.close = weakref.finalize(self, _close, self._descriptors)

    def model(self) -> onnx.ModelProto:
        """Its initializers may lack their data, which `initializer` reads."""
        try:
            descriptor = self._descriptor(None)
            # A pipe cannot be mapped, and the parser has the words for a file that is not whole.
            with suppress(OSError, ValueError, LookupError), mmap(descriptor, 0, access=ACCESS_READ) as content:
                rest, spans = without_raw_data(content)
                proto, self._spans = parsed(self._unchanged((None, 0, -1), rest)), spans
                return proto
            return parsed(self._read(None, 0, None))
        except OSError as error:
            raise ModelError(f"cannot be read: {error.strerror}") from error

    def initializer(self, number: int, tensor: onnx.TensorProto) -> np.ndarray:
        if number not in self._spans or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return array_of(tensor, self)
        try:
            return _decoded(tensor, self._read(None, *self._spans[number]))
        except (OSError, _Unreadable) as error:
            raise ModelError(f"the data of tensor {tensor.name!r} cannot be read: {error}") from error

    def external(self, tensor: onnx.TensorProto) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        subject = f"the data of tensor {tensor.name!r} is in {fields.get('location', '')!r}"
        try:
            length = int(fields["length"]) if "length" in fields else None
            return self._read(fields.get("location", ""), int(fields.get("offset", 0)), length)
        except _Unreadable as error:
            raise ModelError(f"{subject}, which {error}") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"{subject}, which cannot be read: {error}") from error

    def _located(self, location: str | None) -> Path:
        if location is None:
            return self.path
        path = (self.path.parent / location).resolve()
        # In a Hugging Face cache the model and its data are both links into one other folder.
        if not any(map(path.is_relative_to, (self.path.parent.resolve(), self.path.resolve().parent))):
            raise _Unreadable("is outside the model's folder")
        if not path.is_file():
            raise _Unreadable("is missing")
        return path

    def _descriptor(self, location: str | None) -> int:
        if location not in self._descriptors:
            if len(self._descriptors) == _MOST_OPEN:
                self.can_read_again = False
                _close(self._descriptors)
            self._descriptors[location] = os.open(self._located(location), os.O_RDONLY)
        return self._descriptors[location]

    def _read(self, location: str | None, offset: int, length: int | None) -> bytes:
        with open(self._descriptor(location), "rb", closefd=False) as file:
            if not file.seekable():  # a pipe
                self.can_read_again = False
                return file.read()
            size, key = file.seek(0, os.SEEK_END), (location, offset, -1 if length is None else length)
            length = size - offset if length is None else length
            if key not in self._digests and (min(offset, length) < 0 or offset + length > size):
                raise _Unreadable("is cut short")
            file.seek(offset)
            return self._unchanged(key, file.read(max(length, 0)))

    def _unchanged(self, key: tuple[str | None, int, int], content: bytes) -> bytes:
        digest = xxhash.xxh3_128_intdigest(content)
        if self._digests.setdefault(key, digest) != digest:
            raise ModelError("was overwritten after it was compiled, and its weights are needed again. Compile it anew")
        return content


class Deferred(Mapping[str, np.ndarray]):
    """The attributes of a constant that stays in its file. Its value is read again once nothing holds it."""

    def __init__(self, tensor: onnx.TensorProto, read: Callable[[onnx.TensorProto], np.ndarray]) -> None:
        self.shape, self._read = tuple(tensor.dims), partial(read, copy.deepcopy(tensor))
        self._held: Callable[[], np.ndarray | None] = lambda: None

    def __getitem__(self, key: str) -> np.ndarray:
        if key != "value":
            raise KeyError(key)
        if (array := self._held()) is None:
            array = self._read().copy()  # so that views of it keep it alive
            self._held = weakref.ref(array)
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(["value"])

    def __len__(self) -> int:
        return 1


class _Unreadable(Exception):
    """Says what is the matter with a file of external data."""


def _close(descriptors: dict[str | None, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def parsed(content: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ModelError("is not an ONNX file, or is cut short") from error


def array_of(tensor: onnx.TensorProto, model: ModelFile | None) -> np.ndarray:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        if model is None:
            location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
            subject = f"the data of tensor {tensor.name!r} is in {location!r}"
            raise ModelError(f"{subject}, which is not loaded; pass the model's path")
        return _decoded(tensor, model.external(tensor))
    return _decoded(tensor, None)


def _decoded(tensor: onnx.TensorProto, data: bytes | None) -> np.ndarray:
    """From `data` in place of its own."""
    dtype = dtype_of(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError
        if data is not None and dtype.kind in "iuf" and dtype.isbuiltin == 1:
            return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
        if data is not None:
            tensor = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ModelError(f"the data of tensor {tensor.name!r} does not fit its shape {list(tensor.dims)}") from error


def embed_external(nodes: Iterable[onnx.NodeProto], model: ModelFile) -> None:
    """Reads the external data of attributes and branches now: a graph for new shapes is built long after."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        for tensor in (attribute.t, *attribute.g.initializer):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data, tensor.data_location = model.external(tensor), onnx.TensorProto.DEFAULT
        embed_external(attribute.g.node, model)
