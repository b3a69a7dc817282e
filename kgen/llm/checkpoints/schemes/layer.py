"""The arrays of one quantized layer: checked by their headers, and given a format."""

import math
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kgen.errors import ModelError, SpecError
from kgen.llm.checkpoints.tensors import Activations, StoredTensor
from kgen.spec.format import Format, read_format
from kgen.spec.format_bits import FLOAT_DTYPES
from kgen.spec.search import BUILT_IN

FLOATS = {name: FLOAT_DTYPES[name] for name in ("f32", "f16", "bf16")}
WORDS = (np.int32, np.uint32)
E4M3 = FLOAT_DTYPES["e4m3"]
EXPONENTS = (np.uint8, ml_dtypes.float8_e8m0fnu)

Shape = tuple[int | None, ...]  # None stands for any length


class Scheme(NamedTuple):
    layer_of: Callable[[str], str | None]  # the layer that an array's name shows to be quantized
    read: Callable[["QuantizedLayer"], StoredTensor]


def marked_by(*suffixes: str) -> Callable[[str], str | None]:
    return lambda name: next((name.removesuffix(f".{end}") for end in suffixes if name.endswith(f".{end}")), None)


def block_for(group: int, k: int) -> int:
    """Kernels unroll a block, so a scale for a whole row is repeated for blocks of an ordinary size."""
    return group if 0 < group < k else next((size for size in (128, 64) if k % size == 0), 32)


def groups_of(group: int, k: int) -> int:
    return -(-k // group) if group else 1


def words_of(entries: int, bits: int) -> int:
    return -(-entries * bits // 32)


def spread(array: np.ndarray, *shape: int) -> np.ndarray:
    """Repeats the axes that have one entry."""
    return np.ascontiguousarray(np.broadcast_to(array, shape))


@lru_cache(maxsize=256)
def shipped_format(name: str, **arguments: Any) -> Format:
    """Never a user's format of the same name."""
    return read_format(BUILT_IN / "formats" / f"{name}.yaml", None, **arguments)


class QuantizedLayer:
    """Takes its arrays out of those of the checkpoint."""

    def __init__(self, folder: Path, name: str, arrays: dict[str, np.ndarray]) -> None:
        self.folder, self.name, self.arrays = folder, name, arrays
        self.taken: list[np.ndarray] = []

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.folder}: {self.name}{problem}")

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.arrays

    def take(self, suffix: str, types: Collection[Any], *shapes: Shape) -> np.ndarray:
        """With one of the types, and one of the shapes if any are given."""
        if (array := self.arrays.pop(f"{self.name}.{suffix}", None)) is None:
            raise self.error(f".{suffix} is missing")
        has_shape = not shapes or any(_fits(array.shape, shape) for shape in shapes)
        if array.dtype not in list(types) or not has_shape or not array.size:
            kinds = " or ".join(np.dtype(kind).name for kind in types)
            sizes = str([*shapes[0]]).replace("None", "any") if shapes else ""
            raise self.error(f".{suffix} is {array.dtype} {list(array.shape)}; expected {kinds} {sizes}".rstrip())
        self.taken.append(array)
        return array

    def scales(self, suffix: str, *shapes: Shape) -> np.ndarray:
        return self.take(suffix, FLOATS.values(), *shapes)

    def number(self, suffix: str) -> float:
        """A scale for a whole tensor."""
        if not math.isfinite(value := self._scalar(suffix)):
            raise self.error(f".{suffix} is {value}; expected a finite number")
        return value

    def input_scale(self, suffix: str) -> float | None:
        """None if it is no scale, as with an expert that calibration never reached."""
        return value if 0 < (value := self._scalar(suffix)) < math.inf else None

    def _scalar(self, suffix: str) -> float:
        return float(self.scales(suffix, (), (1,), (1, 1)).ravel()[0])

    def format(self, name: str, scales: np.ndarray | None = None, **arguments: Any) -> Format:
        if scales is not None:
            names = {dtype: name for name, dtype in FLOAT_DTYPES.items()}
            arguments["scale"] = names.get(scales.dtype, "ue8m0")
        try:
            return shipped_format(name, **arguments)
        except SpecError as error:
            raise self.error(f": {error}") from None

    def tensor(
        self,
        fmt: Format,
        shape: tuple[int, int],
        arrays: Callable[[], dict[str, Any]],
        activations: Activations | None = None,
        group_index: np.ndarray | None = None,
    ) -> StoredTensor:
        if shape[1] % fmt.k_multiple:
            raise self.error(f" has rows of {shape[1]} weights, and {fmt.name} needs a multiple of {fmt.k_multiple}")
        return StoredTensor(
            f"{self.name}.weight",
            shape,
            fmt,
            lambda: fmt.check_arrays("w", {"w": arrays()})[2],
            tuple(self.taken),
            activations,
            group_index,
        )

    def scaled_codes(
        self, code: str, weight: np.ndarray, suffix: str, block: tuple[int, int], activations: Activations | None = None
    ) -> StoredTensor:
        """Codes [N, K] under a scale for each `block` of rows and columns, where 0 stands for all of them."""
        shape = len(weight), weight.shape[1] * weight.itemsize * (2 if code == "e2m1" else 1)
        (n, k), grid = shape, tuple(map(groups_of, block, shape))
        flat = [(grid[0],), *[()] * (grid[0] == 1)] if grid[1] == 1 else []
        scales = self.take(suffix, [*FLOATS.values(), *EXPONENTS], grid, *flat).reshape(grid)
        scales, codes = scales.view(np.uint8) if scales.itemsize == 1 else scales, weight.view(np.uint8)
        if not block[1] and code != "e2m1":
            fmt, columns = self.format("int8_row" if code == "i8" else "fp8_row", scales), 1
        else:
            group = block_for(block[1], k)
            fmt, columns = self.format("group_scaled", scales, code=code, group=group), groups_of(group, k)

        def arrays() -> dict[str, np.ndarray]:
            return {"weight": codes, "weight_scale": spread(scales[np.arange(n) // (block[0] or n)], n, columns)}

        return self.tensor(fmt, shape, arrays, activations)

    def nvfp4(self, name: str, codes: str, scale: str, number: float, activations: Activations | None) -> StoredTensor:
        """`name` is a format whose arrays are the codes, the scales of each 16, and one number."""
        weight = self.take(codes, [np.uint8, *WORDS], (None, None)).view(np.uint8)
        n, k, fmt = len(weight), 2 * weight.shape[1], self.format(name)
        scales = self.take(scale, [E4M3, np.uint8], (n, groups_of(16, k))).view(np.uint8)
        arrays = dict(zip((field.name for field in fmt.fields), (weight, scales, np.float32(number)), strict=True))
        return self.tensor(fmt, (n, k), lambda: arrays, activations)


def _fits(given: tuple[int, ...], wanted: Shape) -> bool:
    return len(given) == len(wanted) and all(b in (a, None) for a, b in zip(given, wanted, strict=True))
