"""A model's files, checked against the declaration of its architecture, with a tensor for each role."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from kgen.errors import ModelError
from kgen.llm.checkpoints import ModelFiles, StoredTensor, open_model, stack
from kgen.llm.config import ModelConfig, read_config
from kgen.llm.roles import StoredRole, StoredRoles, find_roles
from kgen.llm.rope import Rope, rope_of, trained_context
from kgen.llm.settings import Settings

Tensors = Mapping[str, StoredTensor]  # by role. The bias of "q" is "q_bias"


@dataclass(frozen=True, eq=False)
class StoredModel:
    """Joined matrices are cut into q, k, v, gate and up, and experts are stacked. No matrix has been read."""

    files: ModelFiles
    config: ModelConfig
    roles: StoredRoles  # the tensors as the file has them
    tensors: Tensors  # outside the layers. A tied head is the very embedding
    layers: tuple[Tensors, ...]

    @property
    def vocabulary(self) -> int:
        return self.roles.vocabulary

    @property
    def trained_context(self) -> int:
        return trained_context(self.config.whole)

    def ropes(self, context: int) -> list[Rope | None]:
        """Of each layer."""
        factors = {role: tensor.values() for role, tensor in self.tensors.items() if role.startswith("rope_")}
        with about(self.files):
            kinds = [settings for settings in set(self.config.layers) if settings.rope_pairs != "none"]
            found = {settings: rope_of(settings, context, factors) for settings in kinds}
        return [found.get(settings) for settings in self.config.layers]


@contextmanager
def about(files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{files.path}: {error}") from None


def open_stored(model: str | os.PathLike[str] | ModelFiles) -> StoredModel:
    files = model if isinstance(model, ModelFiles) else open_model(model)
    with about(files):
        config = read_config(files.kind, files.config)
    held = files.tensors  # only now, since this may download them
    with about(files):
        roles = find_roles(config, {name: tensor.shape for name, tensor in held.items()})
        for name in roles.zero_biases:
            if held[name].values().any():
                raise ModelError(f"has the tensor {name!r}, but by its config that layer has no bias")
        tensors = by_role(roles.model, held, config.whole)
        layers = tuple(by_role(parts, held, own) for parts, own in zip(roles.layers, config.layers, strict=True))
    # Some files hold a tied head all the same. As in transformers, one that differs from the embedding is used.
    if "head" not in tensors or (config.whole.tied and _are_equal(tensors["head"], tensors["embedding"])):
        tensors["head"] = tensors["embedding"]
    return StoredModel(files, config, roles, tensors, layers)


def joined_rows(settings: Settings) -> dict[str, dict[str, int]]:
    """For each role that joins several matrices, how many rows each has."""
    q, kv, mlp = settings.heads * settings.head_size, settings.kv_heads * settings.head_size, settings.mlp_width or 0
    return {
        "qkv": {"q": q, "k": kv, "v": kv},
        "gate_up": {"gate": mlp, "up": mlp},
        "expert_gate_up": {"expert_gate": settings.expert_width, "expert_up": settings.expert_width},
    }


def by_role(parts: Mapping[str, StoredRole], held: Tensors, settings: Settings) -> dict[str, StoredTensor]:
    joined, tensors = joined_rows(settings), {}
    for role, part in parts.items():
        is_apart = len(held[part.name].shape) < len(part.shape)
        found = {"": stack(part.name, [held[name] for name in part.names]) if is_apart else held[part.name]}
        found |= {"_bias": held[part.bias]} if part.bias else {}
        for suffix, tensor in found.items():
            if tensor.dtype is not None and tensor.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
                raise ModelError(f"the tensor {tensor.name!r} is {tensor.dtype.name}, and nothing gives its scales")
            if role not in joined:
                tensors[role + suffix] = tensor
                continue
            for (own, rows), end in zip(joined[role].items(), accumulate(joined[role].values()), strict=True):
                tensors[own + suffix] = tensor.rows(slice(end - rows, end))
    return tensors


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if type(first.encoding) is not type(second.encoding) or first.encoding != second.encoding:
        return False
    ours, theirs = (data if isinstance(data := tensor.read(), dict) else {"": data} for tensor in (first, second))
    rows = range(0, first.shape[0], 1024)
    are_equal = ours.keys() == theirs.keys() and all(
        np.array_equal(ours[key][row : row + rows.step], theirs[key][row : row + rows.step])
        for key in ours
        for row in rows
    )
    first.release()
    second.release()
    return are_equal
