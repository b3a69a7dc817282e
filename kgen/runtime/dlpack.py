"""Reads and makes DLPack capsules. NumPy by itself knows neither device memory nor bf16 and FP8."""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kgen.errors import TensorError

CPU, CUDA = 1, 2
HOST_KINDS = (CPU, 3)  # with kDLCUDAHost
CUDA_KINDS = (CUDA, 13)  # with kDLCUDAManaged

_READ_ONLY = 1
_NUMPY_KINDS = {0: "i", 1: "u", 2: "f"}
_OTHER_TYPES = {
    4: ml_dtypes.bfloat16,
    6: np.bool_,
    10: ml_dtypes.float8_e4m3fn,
    11: ml_dtypes.float8_e4m3fnuz,
    12: ml_dtypes.float8_e5m2,
    13: ml_dtypes.float8_e5m2fnuz,
}
_CODES: dict[Any, int] = {key: code for code, key in (_NUMPY_KINDS | _OTHER_TYPES).items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_kind", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DlpackView(NamedTuple):
    pointer: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None is row-major
    owner: object  # keeps the memory alive
    read_only: bool


def _contents(capsule: object) -> tuple[_DLTensor, bool] | None:
    """The tensor, and whether it is read-only."""
    kind = _capsule_name(capsule)
    address = _capsule_pointer(capsule, kind)
    if kind == b"dltensor":
        return _DLTensor.from_address(address), False
    if kind == b"dltensor_versioned" and (versioned := _Versioned.from_address(address)).major == 1:
        return versioned.tensor, bool(versioned.flags & _READ_ONLY)
    return None


def export(name: str, tensor: Any, **options: int) -> DlpackView:
    """The capsule is never marked as consumed, so the memory lives exactly as long as the view's owner."""
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0), **options)  # only this version exports read-only memory
        except TypeError:
            capsule = tensor.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TensorError(f"{name} cannot be read through DLPack: {error}") from error
    if (contents := _contents(capsule)) is None:
        raise TensorError(f"{name} gave a DLPack capsule that is used up, or of a version after 1")
    record, read_only = contents
    if record.type_code in _NUMPY_KINDS and record.bits >= 8 and record.lanes == 1:
        dtype = np.dtype(f"{_NUMPY_KINDS[record.type_code]}{record.bits // 8}")
    elif record.type_code in _OTHER_TYPES:
        dtype = np.dtype(_OTHER_TYPES[record.type_code])
    else:
        raise TensorError(f"{name} has an element type that kgen does not know (DLPack code {record.type_code})")
    axes = range(record.rank)
    strides = tuple(record.strides[axis] * dtype.itemsize for axis in axes) if record.strides else None
    shape = tuple(record.shape[axis] for axis in axes)
    return DlpackView((record.data or 0) + record.byte_offset, dtype, shape, strides, capsule, read_only)


def numpy_view(view: DlpackView) -> np.ndarray:
    """Touches none of the memory."""
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    layout = {"version": 3, "data": (view.pointer, view.read_only), "shape": view.shape, "strides": view.strides}
    holder = SimpleNamespace(__array_interface__={**layout, "typestr": f"u{view.dtype.itemsize}"}, owner=view.owner)
    return np.asarray(holder).view(view.dtype)


def capsule(view: DlpackView, device: tuple[int, int], max_version: tuple[int, int] | None) -> object:
    """NumPy makes it, as of plain integers on the host, and its device and type are then put right.

    A deleter may be called from any thread and during shutdown, which NumPy's can bear and a ctypes callback cannot.
    """
    made = numpy_view(view).view(f"u{view.dtype.itemsize}").__dlpack__(max_version=max_version)
    contents = _contents(made)
    assert contents is not None
    record = contents[0]
    record.data, (record.device_kind, record.device) = view.pointer, device
    record.type_code = _CODES[view.dtype.type if view.dtype.type in _CODES else view.dtype.kind]
    return made
