"""The tensors of a .safetensors file, as views of it. That package's reader copies them, and has no FP8 for NumPy."""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from kgen.errors import TensorError
from kgen.runtime.mapped import array_at, bytes_at, map_file, wrong_kind
from kgen.spec.document import brief

METADATA = "__metadata__"
TYPES: dict[str, np.dtype] = {
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "BOOL": np.dtype(np.bool_),
}
_LONGEST_HEADER = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    data = map_file(path)
    size = int(bytes_at(path, data, 0, 8).view("<u8")[0])
    if size > _LONGEST_HEADER:
        raise wrong_kind(path, data, ".safetensors")
    try:
        header = json.loads(bytes_at(path, data, 8, size).tobytes())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise wrong_kind(path, data, ".safetensors")
    header.pop(METADATA, None)
    places = {name: _place(path, name, entry) for name, entry in header.items()}
    reached = 0
    for name, (start, end, _, _) in sorted(places.items(), key=lambda item: item[1][:2]):
        if start < reached:
            raise TensorError(f"{path} is damaged: {brief(name)} shares bytes with another tensor")
        reached = end
    return {
        name: array_at(path, data, 8 + size + start, dtype, shape) for name, (start, _, dtype, shape) in places.items()
    }


def _place(path: Path, name: str, entry: Any) -> tuple[int, int, np.dtype, tuple[int, ...]]:
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [start, end]}:
            if kind not in TYPES:
                raise TensorError(f"{path}: {brief(name)} has the type {brief(kind)}, which kgen does not read")
            are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, end))
            if are_counts and end - start == math.prod(shape) * TYPES[kind].itemsize:
                return start, end, TYPES[kind], tuple(shape)
    raise TensorError(f"{path} is damaged: the type, shape and bytes of {brief(name)} do not agree")
