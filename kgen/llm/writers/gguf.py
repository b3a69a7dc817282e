"""Writes a GGUF file. Every tensor's place is known from the start, so they may come in any order."""

import math
import struct
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kgen import __version__
from kgen.errors import ModelError
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.checkpoints.schemes.layer import shipped_format
from kgen.llm.extra import library
from kgen.runtime.gguf_file import NUMBERS, ggml_types
from kgen.runtime.gguf_header import ALIGNMENT, MAGIC, encoded_text, encoded_value
from kgen.spec.format import SCALED, TENSOR_SCALE, Format
from kgen.spec.search import BUILT_IN

VERSION = 3
_QUANTIZATION_VERSION = 2  # of ggml's block layouts
_STALE = ("split.", "quantize.", "general.alignment")  # keys that described only the source's file


def ggml_type(encoding: Format | np.dtype) -> str | None:
    """GGUF's name for a type or a format, if it has one. With `scaled=1`, the scale is a tensor of its own."""
    if not isinstance(encoding, Format):
        return next((name for name, dtype in NUMBERS.items() if np.dtype(dtype) == encoding), None)
    name = encoding.name.removesuffix(f"_{SCALED}")
    if name.upper() not in [kind for kind, _, _ in ggml_types().values()]:
        return None
    is_shipped = (BUILT_IN / "formats" / f"{name}.yaml").exists()
    return name.upper() if is_shipped and encoding == shipped_format(name, scaled=int(name != encoding.name)) else None


class GgufSink:
    def __init__(self, path: Path, keys: Mapping[str, bytes], tensors: Mapping[str, StoredTensor]) -> None:
        """`keys` are encoded. Of `tensors`, only the shapes and encodings count."""
        types = {name: (number, weights, size) for number, (name, weights, size) in ggml_types().items()}
        self._places: dict[str, tuple[int, int]] = {}  # the offset and size of each
        entries, end, sizes = [], 0, Counter[str]()
        for name, kind, shape in (entry for item in tensors.items() for entry in _entries(*item)):
            number, weights, block_bytes = types[kind]
            self._places[name] = end, (size := math.prod(shape) // weights * block_bytes)
            axes = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, end)
            entries.append(encoded_text(name) + axes)
            end, sizes[kind] = end + size + -size % ALIGNMENT, sizes[kind] + size
        keys = {key: value for key, value in keys.items() if not key.startswith(_STALE) and key != "general.file_type"}
        keys |= {key: encoded_value(value) for key, value in _provenance(sizes.most_common(1)[0][0]).items()}
        counts = struct.pack("<IQQ", VERSION, len(entries), len(keys))
        header = b"".join([MAGIC, counts, *(encoded_text(key) + value for key, value in keys.items()), *entries])
        self._start = len(header) + -len(header) % ALIGNMENT
        self.file = open(path, "xb")  # noqa: SIM115
        self.file.write(header)
        self.file.truncate(self._start + end)

    def write(self, name: str, index: int, count: int, tensor: StoredTensor) -> None:
        """One of the `count` equal pieces of a tensor."""
        data = tensor.read()
        if tensor.format is None:
            self._put(name, index, count, data.astype(NUMBERS[_type_of(name, tensor)], copy=False))
            return
        blocks, *scales = (data[part.key] for part in tensor.format.parts)
        row = self._places[name][1] // count // math.prod(tensor.shape[:-1])  # less than whole blocks in f8_e4m3
        self._put(name, index, count, blocks[..., :row])
        for scale in scales:
            self._put(_scale_name(name), index, count, scale[..., 0, :])

    def finish(self) -> None:
        """The header is there already."""

    def _put(self, name: str, index: int, count: int, array: np.ndarray) -> None:
        offset, size = self._places[name]
        assert array.nbytes * count == size, name
        self.file.seek(self._start + offset + index * array.nbytes)
        self.file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _scale_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def _type_of(name: str, tensor: StoredTensor) -> str:
    """llama.cpp takes vectors only as float32, and has no kernels for float64."""
    if (kind := ggml_type(tensor.encoding)) is None:
        raise ModelError(
            f"{name} is in {tensor.encoding.name}, which GGUF lacks. Give it a format of ggml's, or write a folder"
        )
    return "F32" if kind == "F64" or (len(tensor.shape) < 2 and kind in ("F16", "BF16")) else kind


def _entries(name: str, tensor: StoredTensor) -> list[tuple[str, str, tuple[int, ...]]]:
    entries = [(name, _type_of(name, tensor), tensor.shape)]
    if tensor.format and TENSOR_SCALE in tensor.format.scope.fields:
        entries.append((_scale_name(name), "F32", tensor.shape[:-2] or (1,)))
    return entries


def _provenance(main_type: str) -> dict[str, Any]:
    known = library("gguf").LlamaFileType.__members__
    names = [name for name in ("ALL_F32", f"MOSTLY_{main_type}", f"MOSTLY_{main_type}_S") if main_type in name]
    number = next((int(known[name]) for name in names if name in known), None)
    file_type = {} if number is None else {"general.file_type": number}
    return {"general.quantization_version": _QUANTIZATION_VERSION, "quantize.tool": f"kgen {__version__}", **file_type}
