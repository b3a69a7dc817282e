"""The matrices of a model that can be quantized, as its files hold them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgen.errors import ModelError, TensorError
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.checkpoints.schemes.own import stored_bytes
from kgen.llm.roles import StoredRole
from kgen.llm.stored_model import StoredModel, by_role
from kgen.runtime.quantizer.rows import row_ends
from kgen.spec.format import Blocks, Format
from kgen.spec.format_columns import GROUPS

Encoding = Format | np.dtype

# The roles that read each input, which has the name of the first, in the order in which a layer reaches them. A router
# is not among them: it is small, and an error in it would send a token to other experts.
READERS = {
    "q": ("q", "k", "v", "qkv"),
    "output": ("output",),
    "gate": ("gate", "up", "gate_up"),
    "down": ("down",),
    "expert_gate": ("expert_gate", "expert_up", "expert_gate_up"),
    "expert_down": ("expert_down",),
    "head": ("embedding", "head"),
}


@dataclass(frozen=True, eq=False)
class ModelMatrix:
    """One matrix, or those of all a layer's experts. They have one encoding."""

    layer: int | None
    role: str
    part: StoredRole
    tensors: tuple[StoredTensor, ...]

    @property
    def name(self) -> str:
        return self.part.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def encoding(self) -> Encoding:
        return self.tensors[0].encoding

    @property
    def input(self) -> str:
        return next(name for name, roles in READERS.items() if self.role in roles)

    @property
    def count(self) -> int:
        """Of experts, or 1."""
        return math.prod(self.shape[:-2])

    def bytes_in(self, encoding: Encoding) -> int:
        return stored_bytes(encoding, self.shape)

    def weights(self, expert: int = 0, rows: np.ndarray | None = None) -> np.ndarray:
        """[N, K], all finite. Floats are a view of the file."""
        is_stack = len(self.tensors[0].shape) > 2
        tensor = self.tensors[0].matrix(expert) if is_stack else self.tensors[expert]
        tensor = tensor if rows is None else tensor.rows(rows)
        values = tensor.values() if tensor.format else tensor.read()
        try:
            row_ends(values)
        except TensorError as error:
            raise ModelError(f"{tensor.name}: {error}") from None
        return values

    def stored(self, encoding: Encoding, pieces: Sequence[Blocks | np.ndarray]) -> Iterator[StoredTensor]:
        """As the source names and stacks them, from a piece for each expert."""
        groups = [pieces] if len(self.tensors) == 1 else [[piece] for piece in pieces]
        for tensor, group in zip(self.tensors, groups, strict=True):
            data = _joined(group, tensor.shape)
            yield StoredTensor(tensor.name, tensor.shape, encoding, lambda data=data: data)  # type: ignore[misc]


def _joined(pieces: Sequence, shape: tuple[int, ...]) -> Blocks | np.ndarray:
    if len(pieces) == 1:
        return pieces[0] if isinstance(pieces[0], dict) else pieces[0].reshape(shape)
    if not isinstance(first := pieces[0], dict):
        return np.stack(pieces)
    return {key: first[key] if key == GROUPS else np.concatenate([piece[key] for piece in pieces]) for key in first}


def is_same(first: Encoding, second: Encoding) -> bool:
    return isinstance(first, Format) == isinstance(second, Format) and first == second


def is_tied(model: StoredModel) -> bool:
    return model.tensors["head"] is model.tensors["embedding"]


def matrices_of(model: StoredModel) -> list[ModelMatrix]:
    """The embedding, each layer's in the order of their use, and a head that is not tied."""
    held, roles = model.files.tensors, [role for readers in READERS.values() for role in readers]
    places = [(None, "embedding", model.roles.model["embedding"])]
    for number, parts in enumerate(model.roles.layers):
        places += [(number, role, parts[role]) for role in roles if role in parts]  # type: ignore[misc]
    places += [] if is_tied(model) else [(None, "head", model.roles.model["head"])]
    return [ModelMatrix(*place, tuple(held[name] for name in place[2].names)) for place in places]


def with_stored(model: StoredModel, layer: int, tensors: dict[str, StoredTensor]) -> StoredModel:
    """With others in the place of some tensors of a layer, by their names in the source."""
    roles = by_role(model.roles.layers[layer], model.files.tensors | tensors, model.config.layers[layer])
    return replace(model, layers=(*model.layers[:layer], roles, *model.layers[layer + 1 :]))


def vector_sizes(model: StoredModel, in_gguf: bool) -> tuple[int, int]:
    """The weights and bytes of all that is not among `matrices_of`: norms, biases and routers."""
    roles = [role for readers in READERS.values() for role in readers]
    parts = [item for own in (model.roles.model, *model.roles.layers) for item in own.items()]
    names = [name for role, part in parts for name in (part.bias, *(() if role in roles else part.names)) if name]
    tensors = [model.files.tensors[name] for name in names]
    sizes = [4 * each.shape[0] if in_gguf and len(each.shape) == 1 else each.nbytes for each in tensors]
    return sum(math.prod(tensor.shape) for tensor in tensors), sum(sizes)
