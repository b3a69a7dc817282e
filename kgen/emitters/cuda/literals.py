"""How numbers and types are rendered in CUDA and PTX."""

import numpy as np

from kgen.spec.dtypes import DType


def c_float(value: float) -> str:
    single = np.float32(value)
    return f"{single!s}f" if np.isfinite(single) else f"__uint_as_float({single.view(np.uint32):#x})"


def c_word(value: int) -> str:
    return f"{value:#010x}"


def ptx_type(dtype: DType) -> str:
    return f"s{dtype.name[1:]}" if dtype.name.startswith("i") else dtype.name
