"""The element types of tensors."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    numpy: np.dtype = field(repr=False, compare=False)
    is_integer: bool = field(repr=False, compare=False)
    low: float = field(repr=False, compare=False)  # the least finite value
    high: float = field(repr=False, compare=False)

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def is_fp8(self) -> bool:
        return not self.is_integer and self.size == 1

    def __str__(self) -> str:
        return self.name


def _integer(name: str, scalar: type) -> DType:
    limits = np.iinfo(scalar)
    return DType(name, np.dtype(scalar), True, int(limits.min), int(limits.max))


def _float(name: str, scalar: type) -> DType:
    high = float(ml_dtypes.finfo(scalar).max)
    return DType(name, np.dtype(scalar), False, -high, high)


U8 = _integer("u8", np.uint8)
I8 = _integer("i8", np.int8)
U16 = _integer("u16", np.uint16)
I16 = _integer("i16", np.int16)
I32 = _integer("i32", np.int32)
I64 = _integer("i64", np.int64)
BOOL = DType("bool", np.dtype(np.bool_), True, 0, 1)  # one byte that is 0 or 1
E4M3FNUZ = _float("e4m3fnuz", ml_dtypes.float8_e4m3fnuz)
E5M2FNUZ = _float("e5m2fnuz", ml_dtypes.float8_e5m2fnuz)
E4M3 = _float("e4m3", ml_dtypes.float8_e4m3fn)
E5M2 = _float("e5m2", ml_dtypes.float8_e5m2)
F16 = _float("f16", np.float16)
BF16 = _float("bf16", ml_dtypes.bfloat16)
F32 = _float("f32", np.float32)

FLOATS = (F32, F16, BF16)
MATRIX_TYPES = (U8, I8, U16, I16, I32, E4M3, E5M2, F16, BF16, F32)  # what the kernels for dense matrices take
DTYPES = {dtype.name: dtype for dtype in (*MATRIX_TYPES, I64, BOOL, E4M3FNUZ, E5M2FNUZ)}
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}
