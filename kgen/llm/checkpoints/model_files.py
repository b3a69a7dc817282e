"""What every kind of model file is opened as."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kgen.errors import ModelError
from kgen.llm.checkpoints.tensors import StoredTensor
from kgen.spec.document import suggest


class Weights(NamedTuple):
    tensors: dict[str, StoredTensor]
    paths: list[Path]


@dataclass(frozen=True, eq=False)
class ModelFiles:
    """The weights of a model on the hub are fetched at the first use of `tensors`, so check `config` before that."""

    kind: Literal["gguf", "huggingface"]
    path: Path  # the first GGUF file, or the folder
    config: Mapping[str, Any] = field(repr=False)  # GGUF's metadata, or config.json less its keys of quantization
    find_weights: Callable[[], Weights] = field(repr=False)

    @cached_property
    def weights(self) -> Weights:
        return self.find_weights()

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """The arrays of a quantized layer are one tensor, under the name that its floats had."""
        return self.weights.tensors

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.weights.paths)

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        if name not in self.tensors:
            hint = suggest(name, self.tensors) if self.tensors else "It has none at all"
            raise ModelError(f"{self.path} has no tensor {name}. {hint}")
        tensor = self.tensors[name]
        if shape is not None and tensor.shape != tuple(shape):
            raise ModelError(f"{self.path}: {name} has the shape {list(tensor.shape)}; expected {list(shape)}")
        return tensor
