"""StableHLO's tensor types.

jaxlib has no Python class for a quantized type, so types are taken from what MLIR's printer makes of them.
"""

import re
import struct
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from kgen.errors import ModelError
from kgen.graph.elementwise import BOOL, I8, U8, is_float
from kgen.graph.ir import Quantized
from kgen.graph.ops import require

_FLOATS = {
    **{"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16},
    **{"f8E4M3FN": ml_dtypes.float8_e4m3fn, "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz},
    **{"f8E5M2": ml_dtypes.float8_e5m2, "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz},
}
_ELEMENTS: dict[str, np.dtype] = {
    "i1": BOOL,
    **{name: np.dtype(scalar) for name, scalar in _FLOATS.items()},
    **{
        f"{prefix}{bits}": np.dtype(f"{kind}{bits}")
        for prefix, kind in (("i", "int"), ("si", "int"), ("u", "uint"), ("ui", "uint"))
        for bits in (2, 4, 8, 16, 32, 64)
    },
}
_TENSOR = re.compile(r"tensor<((?:(?:\d+|\?)x)*)(!quant\.uniform<.*?>(?=>|, #)|\w+)(?:, #.*)?>")
_QUANTIZED = re.compile(r"!quant\.uniform<(\w+)(?:<(-?\d+):(-?\d+)>)?:(\w+)(?::(\d+))?, \{?([^{}]*)\}?>")


class UnsupportedStablehlo(ModelError):
    """Valid StableHLO that kgen cannot run."""


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int | None, ...]  # None for `?`
    element: np.dtype  # of the codes, if it is quantized
    quantized: Quantized | None = None

    @property
    def dtype(self) -> np.dtype:
        """As a graph holds it: integers of under 8 bits are in bytes."""
        if self.bits in (2, 4):
            return U8 if self.element.name.startswith("u") else I8
        return self.element

    @property
    def bits(self) -> int:
        return ml_dtypes.iinfo(self.element).bits if "int" in self.element.name else 8 * self.element.itemsize

    @property
    def expressed(self) -> np.dtype:
        """The type of its values."""
        return self.quantized.scale.dtype if self.quantized else self.dtype


def tensor_type(printed: str) -> TensorType:
    if not (tensor := _TENSOR.fullmatch(printed)):
        raise UnsupportedStablehlo(f"the type {printed[:60]} is not supported")
    shape = tuple(None if size == "?" else int(size) for size in tensor[1].split("x")[:-1])
    if not (quantized := _QUANTIZED.fullmatch(tensor[2])):
        return TensorType(shape, _element(tensor[2]))
    storage, expressed = _element(quantized[1]), _element(quantized[4])
    if "int" not in storage.name or not is_float(expressed):
        raise UnsupportedStablehlo(
            f"quantized types that store {quantized[1]} and express {quantized[4]} are not supported"
        )
    limits, axis = ml_dtypes.iinfo(storage), None if quantized[5] is None else int(quantized[5])
    low, high = int(quantized[2] or limits.min), int(quantized[3] or limits.max)
    pairs = [pair.partition(":") for pair in quantized[6].split(",")]
    with np.errstate(over="ignore"):
        scales = np.array([_double(scale) for scale, _, _ in pairs]).astype(expressed)
    zero_points = np.array([int(zero_point or 0) for _, _, zero_point in pairs])
    for holds, constraint in (
        ((scales > 0).all() and np.isfinite(scales).all(), "C5 or C6: a scale must be positive and finite"),
        (((low <= zero_points) & (zero_points <= high)).all(), f"C7: a zero point must lie in {low}..{high}"),
        (axis is None or axis < len(shape), "C12: the quantization dimension must be one of the tensor's"),
        (axis is None or shape[axis : axis + 1] == (len(scales),), "C13: each slice needs one scale"),
    ):
        require(holds, f"the type {printed[:100]} breaks constraint {constraint}")
    if axis is None:
        scales, zero_points = scales.reshape(()), zero_points.reshape(())
    return TensorType(shape, storage, Quantized(scales, zero_points, low, high, axis))


def _element(name: str) -> np.dtype:
    if name not in _ELEMENTS:
        raise UnsupportedStablehlo(f"the element type {name[:60]} is not supported")
    return _ELEMENTS[name]


def _double(printed: str) -> float:
    """MLIR prints the bits of a number whose digits would look like an integer's."""
    return struct.unpack(">d", bytes.fromhex(printed[2:]))[0] if printed.startswith("0x") else float(printed)
