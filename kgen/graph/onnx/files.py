"""Reads an ONNX file and its tensors."""

from collections.abc import Iterable
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from kgen.errors import ModelError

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


def load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError("is not an ONNX file, or is cut short") from error
    return model


def array_of(tensor: onnx.TensorProto, model: Path | None) -> np.ndarray:
    """`model` is the model's file, in whose folder external data must lie."""
    dtype_of(tensor.data_type)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        tensor = onnx.TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=_external(tensor, model)
        )
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ModelError(f"the data of tensor {tensor.name!r} does not fit its shape {list(tensor.dims)}") from error


def embed_external(nodes: Iterable[onnx.NodeProto], model: Path) -> None:
    """Reads the external data of attributes and branches now: a graph for new shapes is built long after."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        for tensor in (attribute.t, *attribute.g.initializer):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data, tensor.data_location = _external(tensor, model), onnx.TensorProto.DEFAULT
        embed_external(attribute.g.node, model)


def _external(tensor: onnx.TensorProto, model: Path | None) -> bytes:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    subject = f"the data of tensor {tensor.name!r} is in {fields.get('location', '')!r}"
    if model is None:
        raise ModelError(f"{subject}, which is not loaded; pass the model's path")
    try:
        path = (model.parent / fields.get("location", "")).resolve()
        # In a Hugging Face cache the model and its data are both links into one other folder.
        if not any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
            raise ModelError(f"{subject}, which is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"{subject}, which is missing")
        size, offset = path.stat().st_size, int(fields.get("offset", 0))
        length = int(fields.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise ModelError(f"{subject}, which is cut short")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except (OSError, ValueError) as error:
        raise ModelError(f"{subject}, which cannot be read: {error}") from error
