"""kgen's own checkpoints, in any format: config.json carries each format's spec, and each tensor's format and shape.

The arrays of a tensor NAME are NAME_ARRAY, for each array that the format's `quantize` gives.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from kgen.errors import ModelError, SpecError
from kgen.formats.normal import normal_form
from kgen.ir.blocks import check_blocks, checkpoint_arrays
from kgen.ir.op import Tensor
from kgen.llm.checkpoints.schemes.layer import QuantizedLayer, Scheme
from kgen.llm.checkpoints.schemes.settings import SchemeSettings
from kgen.llm.checkpoints.tensors import StoredTensor
from kgen.ops.serialized import format_text
from kgen.spec.dtypes import U8
from kgen.spec.format import Blocks, Format, parse_format
from kgen.spec.format_arrays import stored_arrays
from kgen.spec.format_columns import GROUPS
from kgen.spec.format_layout import BLOCKS

METHOD = "kgen"
VERSION = 1
A8 = "a8"  # for all tensors or in one's entry: whether PyTorch's modules quantize their inputs to 8 bits

Shape = tuple[int, ...]


def quantization_config(tensors: Mapping[str, tuple[Format, Shape]]) -> dict[str, Any]:
    keys: dict[Format, str] = {}
    for fmt, _ in tensors.values():
        keys.setdefault(fmt, f"{fmt.name}_{fmt.digest[:8]}" if fmt.name in keys.values() else fmt.name)
    return {
        "quant_method": METHOD,
        "version": VERSION,
        "formats": {key: {"spec": format_text(fmt), "arguments": dict(fmt.arguments)} for fmt, key in keys.items()},
        "tensors": {name: {"format": keys[fmt], "shape": list(shape)} for name, (fmt, shape) in tensors.items()},
    }


def declared_tensors(settings: SchemeSettings) -> dict[str, tuple[Format, Shape]]:
    """The inverse of `quantization_config`."""
    if settings.get("version", int) != VERSION:
        raise settings.unsupported("version", f"This kgen reads version {VERSION}, so upgrade it")
    specs, entries = settings.section("formats"), settings.section("tensors")
    settings.finish(f"quant_method {A8}")
    formats = {key: _format(specs.section(key)) for key in specs.values}
    declared = {}
    for name in entries.values:
        entry = entries.section(name)
        fmt, shape = formats.get(entry.get("format", str)), tuple(entry.get("shape", list))
        if fmt is None:
            raise entry.unsupported("format", "It is not among `formats`")
        if len(shape) not in (2, 3) or not all(type(size) is int and size > 0 for size in shape) or "." not in name:
            raise entry.unsupported("shape", "A layer's tensor is [N, K] or [E, N, K]")
        declared[name] = fmt, shape
    return declared


def stored_arrays_of(name: str, fmt: Format, shape: Shape, blocks: Blocks) -> dict[str, np.ndarray]:
    """By their names in the file."""
    rows = {key: array if key == GROUPS else array.reshape(-1, array.shape[-1]) for key, array in blocks.items()}
    arrays = _named(checkpoint_arrays(_operand(fmt, shape), shape, rows))
    return {f"{name}_{part}": array for part, array in arrays.items()}


def stored_bytes(encoding: Format | np.dtype, shape: Shape) -> int:
    """What a matrix, or a stack of them, takes in a file."""
    if not isinstance(encoding, Format):
        return math.prod(shape) * encoding.itemsize
    arrays = _matrix_arrays(encoding, *shape[-2:])
    return math.prod(shape[:-2]) * sum(dtype.itemsize * math.prod(own_shape) for _, dtype, own_shape in arrays)


def own(settings: SchemeSettings) -> Scheme:
    declared = declared_tensors(settings)
    leads = {f"{name}_{fmt.parts[0].name}": name for name, (fmt, _) in declared.items()}

    def read(layer: QuantizedLayer) -> StoredTensor:
        name = layer.name
        (fmt, shape), (layer.name, _, leaf) = declared[name], name.rpartition(".")
        *stack, n, k = shape
        if layer.arrays[f"{name}_{fmt.parts[0].name}"].nbytes * 16 < n * k:  # so that a wrong shape costs no memory
            raise layer.error(f".{leaf}_{fmt.parts[0].name} is too small for the shape {list(shape)}")
        arrays = {
            part: layer.take(f"{leaf}_{part}", [dtype], (*stack, *own_shape))
            for part, dtype, own_shape in _matrix_arrays(fmt, n, k)
        }
        if fmt.group_index and layer.has(f"{leaf}_{fmt.group_index}"):
            arrays[fmt.group_index] = layer.take(f"{leaf}_{fmt.group_index}", [np.int32], (k,))
        tensor = layer.tensor(fmt, (n, k), dict, group_index=arrays.get(fmt.group_index or ""))
        return replace(
            tensor, name=name, shape=shape, reader=lambda: check_blocks(_operand(fmt, shape), {"w": arrays})[1]
        )

    return Scheme(leads.get, read)


def _format(settings: SchemeSettings) -> Format:
    arguments = tuple((key, str(value)) for key, value in settings.get("arguments", dict, {}).items())
    try:
        fmt = parse_format(Path("spec"), settings.get("spec", str).encode(errors="replace"), arguments)
        normal_form(fmt)
    except SpecError as error:
        raise ModelError(f"{settings.where}{error}") from None
    return fmt


def _operand(fmt: Format, shape: Shape) -> Tensor:
    return Tensor("w", U8, ("E", "N", "K")[-len(shape) :], fmt)


def _named(arrays: np.ndarray | dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return arrays if isinstance(arrays, dict) else {BLOCKS: arrays}


@lru_cache(maxsize=256)
def _matrix_arrays(fmt: Format, n: int, k: int) -> list[tuple[str, np.dtype, Shape]]:
    blocks = fmt.zero_blocks(n, k + -k % fmt.weights) | {GROUPS: np.arange(k, dtype=np.int32) // fmt.weights}
    return [(part, array.dtype, array.shape) for part, array in _named(stored_arrays(fmt, blocks)).items()]
