"""The tensors of a GGUF file, or of all the shards of a model, each matrix with its scale."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kgen.errors import KgenError, SpecError, TensorError
from kgen.formats.definition import dequantize
from kgen.runtime.gguf_header import Header, read_header
from kgen.runtime.mapped import array_at, map_file
from kgen.spec.document import brief, suggest
from kgen.spec.format import SCALED, TENSOR_SCALE, Format, read_format
from kgen.spec.format_layout import BLOCKS
from kgen.spec.search import list_specs

_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", re.DOTALL)
NUMBERS: dict[str, Any] = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
}
# Types that ggml has and the gguf package 0.19 lacks: the name, and the weights and bytes of a block.
_NEWER_TYPES = {42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1)}


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: str  # as GGUF names it, such as "Q4_K" or "F16"
    shape: tuple[int, ...]  # in NumPy's order, so K is last
    data: np.ndarray  # a read-only view of the file: numbers, or uint8 [..., bytes a row]. Empty for an unknown type
    scale: np.ndarray | None = None  # float32, which multiplies each matrix: of the shape of the axes before them
    fault: str | None = None  # why it cannot be read, if the file shows that

    @property
    def is_quantized(self) -> bool:
        return self.data.dtype == np.uint8

    @property
    def format(self) -> Format:
        """Of a quantized tensor, with its scale."""
        name = self.type.lower()
        if self.fault:
            raise SpecError(f"{self.name} {self.fault}")
        if name not in list_specs("format"):
            raise SpecError(f"{self.name} is {self.type}, which has no format. Declare {name}.yaml in KGEN_PATH")
        return read_format(name, **({} if self.scale is None else {SCALED: 1}))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The format's arrays, with any leading axes."""
        return {BLOCKS: self.data} | ({} if self.scale is None else {TENSOR_SCALE: self.scale})

    def matrices(self) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """The format's arrays for each matrix. A stack of experts [E, N, K] gives NAME[0], NAME[1] and so on."""
        data = np.atleast_2d(self.data)
        for index in np.ndindex(data.shape[:-2]):
            scale = {} if self.scale is None else {TENSOR_SCALE: self.scale[index]}
            yield self.name + "".join(f"[{i}]" for i in index), {BLOCKS: data[index], **scale}

    def values(self) -> np.ndarray:
        """The numbers, as float32 if they are quantized or have a scale."""
        if not self.is_quantized:
            return self.data if self.scale is None else self.data * self.scale[..., None, None]
        fmt, values = self.format, np.empty(self.shape, np.float32)
        stack = np.atleast_2d(values)
        for index, (name, arrays) in zip(np.ndindex(stack.shape[:-2]), self.matrices(), strict=True):
            stack[index] = dequantize(fmt, fmt.check_arrays(name, {name: arrays})[2])
        return values


class _File(NamedTuple):
    """The numbers are its header's `split.` keys, where it has them."""

    header: Header
    tensors: list[GgufTensor]
    number: int | None  # from 0
    shards: int | None
    model_tensors: int | None


class GgufModel(NamedTuple):
    header: Header  # of the first shard, which has the model's metadata
    tensors: list[GgufTensor]
    paths: list[Path]


def read_gguf(path: str | os.PathLike[str], names: str | Iterable[str] | None = None) -> list[GgufTensor]:
    return read_gguf_model(path, names).tensors


def read_gguf_model(path: str | os.PathLike[str], names: str | Iterable[str] | None = None) -> GgufModel:
    """The tensors of a file, or of every shard of the model that it is a shard of. Their data is mapped, not read.

    A tensor NAME.scale that a NAME.weight in the result carries is left out.
    """
    if not isinstance(path, str | os.PathLike):
        raise KgenError(f"expected the path of a GGUF file, not {brief(path)}")
    files = _read_shards(Path(os.path.expanduser(path)))
    tensors = {tensor.name: tensor for file in files.values() for tensor in file.tensors}
    chosen = set(tensors) if names is None else set()
    for pattern in [names] if isinstance(names, str) else names or ():
        if not (found := [name for name in tensors if name == pattern or fnmatchcase(name, str(pattern))]):
            raise TensorError(f"{path} has no tensor {brief(pattern)}. {suggest(pattern, tensors)}")
        chosen.update(found)
    for name in [name for name in chosen if name.endswith(".weight")]:
        if scale := tensors.get(name.removesuffix("weight") + "scale"):
            tensors[name] = _with_scale(tensors[name], scale)
            if tensors[name].scale is not None:
                chosen.discard(scale.name)
    header = next(iter(files.values())).header
    return GgufModel(header, [tensor for name, tensor in tensors.items() if name in chosen], list(files))


def _with_scale(weight: GgufTensor, scale: GgufTensor) -> GgufTensor:
    """llama.cpp multiplies a GEMM's result by the scale of its matrix, or of its expert.

    Beside floats, a scale of any other shape is a parameter of the model, as that of Gemma 4's router is.
    """
    stack, count = weight.shape[:-2], math.prod(scale.shape)
    if len(weight.shape) < 2:
        return weight
    if scale.type in ("F32", "F16", "BF16") and count in (1, math.prod(stack)):
        return replace(weight, scale=np.resize(scale.data.astype(np.float32), stack))
    fault = f"needs {scale.name} to be one float for each matrix, but that is {scale.type}{list(scale.shape)}"
    return replace(weight, fault=weight.fault or fault) if weight.is_quantized else weight


def shard_names(name: str) -> list[str]:
    """The names of all the files of a model, given one of them."""
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    return [f"{shard[1]}-{number + 1:05}-of-{shard[2]}.gguf" for number in range(int(shard[2]))]


def _read_shards(path: Path) -> dict[Path, _File]:
    given, shard = _read_file(path), _SHARD.fullmatch(path.name)
    named = int(shard[2]) if shard else 0
    count = named if given.shards is None else given.shards
    files = {path: given}
    if count > 1:
        if not shard or named != count:
            raise TensorError(
                f"{path} is shard {(given.number or 0) + 1} of {count}, and holds only a part of its model. Keep all "
                f"the shards in one folder, with names such as NAME-00001-of-{count:05}.gguf"
            )
        paths = map(path.with_name, shard_names(path.name))
        files = {other: given if other == path else _read_file(other) for other in paths}
        if path not in files:
            raise TensorError(f"{path} is not named as one of the shards 1 to {count}")
    tensors: dict[str, GgufTensor] = {}
    for number, (place, file) in enumerate(files.items()):
        if count > 1 and (file.number not in (None, number) or file.shards != given.shards):
            raise TensorError(
                f"{place} is not shard {number + 1} of {count}: "
                f"its header says {(file.number or 0) + 1} of {file.shards or 1}. Was it renamed?"
            )
        for tensor in file.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise TensorError(f"{place} has a second tensor called {brief(tensor.name)}")
    for place, file in files.items():
        if count > 1 and file.model_tensors not in (None, len(tensors)):
            raise TensorError(
                f"{place} is of a model with {file.model_tensors} tensors, but its shards hold {len(tensors)}. "
                "Are they all of one model?"
            )
    return files


def ggml_types() -> dict[int, tuple[str, int, int]]:
    """By number: the name, and the weights and bytes of a block."""
    try:
        import gguf
    except ImportError:
        raise KgenError("reading a GGUF file needs the gguf package. Install it: pip install 'kgen[gguf]'") from None
    return _NEWER_TYPES | {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}


def _read_file(path: Path) -> _File:
    types, content = ggml_types(), map_file(path)
    header = read_header(path, content)

    def tensor(name: str, number: int, shape: tuple[int, ...], offset: int) -> GgufTensor:
        if number not in types:
            fault = f"has ggml's type {number}, which neither kgen nor the gguf package knows"
            return GgufTensor(name, f"type {number}", shape, np.empty(0, np.uint8), fault=fault)
        kind, weights, size = types[number]
        *rows, k = shape or (1,)
        if k % weights:
            raise TensorError(f"{path} is damaged: a row of {name} has {k} weights, not whole blocks of {kind}")
        stored = shape if kind in NUMBERS else (*rows, k // weights * size)
        return GgufTensor(name, kind, shape, array_at(path, content, offset, NUMBERS.get(kind, np.uint8), stored))

    numbers = [header.metadata.get(key) for key in ("split.no", "split.count", "split.tensors.count")]
    if any(number is not None and type(number) is not int for number in numbers):
        raise TensorError(f"{path} is damaged: its split. keys are not whole numbers")
    return _File(header, [tensor(*place) for place in header.tensors], *numbers)
