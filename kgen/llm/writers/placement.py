"""Where each tensor of a model goes in a new file, and what is done to it on the way."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from kgen.errors import ModelError
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.config import ModelConfig
from kgen.llm.roles import StoredRole
from kgen.llm.rope import rope_width
from kgen.llm.settings import Settings
from kgen.llm.stored_model import StoredModel, joined_rows

_F32 = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Placement:
    """One tensor of the new file."""

    name: str
    sources: tuple[str, ...]  # one, or one for each expert if it is their stack
    is_stack: bool = False
    expert: int | None = None  # the matrix that it takes from a stack
    rows: np.ndarray | None = None  # that it takes from each matrix, in order
    added: float = 0  # to every value

    def apply(self, source: StoredTensor) -> StoredTensor:
        tensor = source if self.expert is None else source.matrix(self.expert)
        tensor = tensor if self.rows is None else tensor.rows(self.rows)
        return replace(tensor, encoding=_F32, reader=lambda: tensor.values() + self.added) if self.added else tensor


def as_they_are(model: StoredModel, with_head: bool) -> list[Placement]:
    head = model.roles.model.get("head")
    return [Placement(name, (name,)) for name in model.files.tensors if with_head or not head or name != head.name]


def converted(model: StoredModel, config: ModelConfig, with_head: bool) -> Iterator[Placement]:
    """Under the names of another kind of file. The factors of RoPE are left to its config."""
    outside = {role: part for role, part in model.roles.model.items() if not role.startswith("rope_")}
    outside = {role: part for role, part in outside.items() if role != "head" or with_head}
    yield from _Layer(model, config, 0).placements(outside)
    for number, parts in enumerate(model.roles.layers):
        yield from _Layer(model, config, number).placements(parts)


class _Layer:
    def __init__(self, model: StoredModel, config: ModelConfig, number: int) -> None:
        self.held, self.number, self.declared = model.files.tensors, number, config.layout.tensors
        self.ours, self.theirs = model.config.layers[number], config.layers[number]

    def placements(self, parts: Mapping[str, StoredRole]) -> Iterator[Placement]:
        joined = joined_rows(self.ours)
        for role, part in parts.items():
            count = part.shape[-2:][0]
            pieces, start = {}, 0
            for own, rows in joined.get(role, {role: count}).items():
                pieces[own], start = start + self._order(own, rows), start + rows
            if self.declared.get(role):
                pieces = {role: np.concatenate([*pieces.values()])}
            for own, order in pieces.items():
                yield from self._placed(own, part, None if np.array_equal(order, np.arange(count)) else order)

    def _order(self, role: str, count: int) -> np.ndarray:
        """Q and K are reordered within each head if the files pair their numbers differently."""
        order = np.arange(count)
        if role not in ("q", "k", "q_norm", "k_norm") or self.ours.rope_pairs == self.theirs.rope_pairs:
            return order
        return (order[:: self.ours.head_size, None] + _pairing(self.ours)).ravel()

    def _placed(self, role: str, part: StoredRole, rows: np.ndarray | None) -> Iterator[Placement]:
        if not self.declared.get(role):
            raise ModelError(f"that kind of file has no name for a tensor such as {part.name}")
        stem = self.declared[role][0].replace("{layer}", str(self.number))
        is_apart = len(self.held[part.name].shape) < len(part.shape)
        if "{expert}" in stem:
            for expert in range(part.shape[0]):
                name, source = f"{stem.replace('{expert}', str(expert))}.weight", part.names[expert * is_apart]
                yield Placement(name, (source,), expert=None if is_apart else expert, rows=rows)
            return
        added = self.ours.norm_offset - self.theirs.norm_offset if role.endswith("_norm") else 0
        yield Placement(f"{stem}.weight", part.names, is_apart, rows=rows, added=added)
        if part.bias:
            yield Placement(f"{stem}.bias", (part.bias,), rows=rows)


def _pairing(settings: Settings) -> np.ndarray:
    """For each place of a head in the other pairing, the place in this one."""
    width = rope_width(settings)
    shape = (2, -1) if settings.rope_pairs == "halves" else (-1, 2)
    return np.concatenate([np.arange(width).reshape(shape).T.ravel(), np.arange(width, settings.head_size)])
