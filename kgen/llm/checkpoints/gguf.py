"""A GGUF model, of one file or several."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kgen.errors import ModelError, SpecError
from kgen.llm.checkpoints.model_files import ModelFiles, Weights
from kgen.llm.checkpoints.tensors import StoredTensor, stack
from kgen.runtime.gguf_file import GgufTensor, read_gguf_model
from kgen.runtime.gguf_header import Strings
from kgen.spec.document import brief
from kgen.spec.format import Format
from kgen.spec.format_layout import BLOCKS

_DESCRIPTIVE = ("general.", "tokenizer.", "quantize.", "split.", "training.")
_TRANSFORMS = re.compile("hadamard|rotat|transform(?!er)|permut|smooth", re.IGNORECASE)


def open_gguf(path: Path) -> ModelFiles:
    header, stored, paths = read_gguf_model(path)
    _check_keys(path, header.metadata)
    formats: dict[tuple[str, bool], Format] = {}
    tensors = {}
    for tensor in stored:
        if not tensor.is_quantized:
            tensors[tensor.name] = _floats(tensor)
            continue
        if (key := (tensor.type, tensor.scale is None)) not in formats or tensor.fault:
            try:
                formats[key] = tensor.format
            except SpecError as error:
                raise ModelError(f"{path}: {error}") from None
        tensors[tensor.name] = _quantized(tensor, formats[key])
    for name in [name for name in tensors if name.endswith(".weight")]:
        tensors.pop(name.removesuffix("weight") + "input_scale", None)  # only for kernels with 4-bit activations
    return ModelFiles("gguf", paths[0], header.metadata, lambda: Weights(tensors, paths))


def _check_keys(path: Path, metadata: Mapping[str, Any]) -> None:
    """The keys under the architecture's name are checked with it. Under any unknown name, only a text is a remark."""
    if (kind := str(metadata.get("general.type", "model"))) != "model":
        raise ModelError(f"{path} is not a model: its general.type is {brief(kind)}")
    known = (*_DESCRIPTIVE, f"{metadata.get('general.architecture')}.")
    for key, value in metadata.items():
        if _TRANSFORMS.search(key) or not (key.startswith(known) or isinstance(value, str | Strings)):
            raise ModelError(f"{path} has the key {brief(key)}, which may change the arithmetic. kgen does not know it")


def _floats(tensor: GgufTensor) -> StoredTensor:
    if tensor.scale is None:
        return StoredTensor.of_array(tensor.name, tensor.data)
    return StoredTensor(tensor.name, tensor.shape, np.dtype(np.float32), tensor.values, (tensor.data,))


def _quantized(tensor: GgufTensor, fmt: Format) -> StoredTensor:
    def checked(shape: tuple[int, ...], arrays: dict[str, np.ndarray]) -> StoredTensor:
        return StoredTensor(tensor.name, shape, fmt, lambda: fmt.check_arrays("w", {"w": arrays})[2], (arrays[BLOCKS],))

    if tensor.scale is None:
        return checked(tensor.shape, {BLOCKS: tensor.data.reshape(-1, tensor.data.shape[-1] or 1)})
    matrices = [checked(tensor.shape[-2:], arrays) for _, arrays in tensor.matrices()]
    return stack(tensor.name, matrices) if len(tensor.shape) > 2 and matrices else matrices[0]
