"""Stand-ins for the embeddings and experts of transformers' models, with their weights in any format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kgen.ops.library import op_for_format
from kgen.spec.format import Blocks, Format
from kgen.torch.layer import Layer
from kgen.torch.weight import Weight


class Embedding(Layer):
    """Rows have the module's float type, and are multiplied by `scale` if there is one, as Gemma's are."""

    def __init__(self, fmt: Format, blocks: Blocks, like: Any, **placement: Any) -> None:
        """`like` is the `nn.Embedding` that it stands in for."""
        super().__init__(op_for_format("embedding_F", fmt), {"w": blocks}, **placement)
        self.num_embeddings, self.embedding_dim = like.num_embeddings, like.embedding_dim
        self.padding_idx, self.scale = like.padding_idx, getattr(like, "embed_scale", None)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        rows = super().forward(input.long()).to(self.handle.dtype)
        return rows if self.scale is None else rows * torch.as_tensor(self.scale).to(rows)

    @property
    def weight(self) -> Tensor:
        """Read-only, and decoded whenever it is used."""
        return Weight.behind(self._current(), self.num_embeddings)


class FloatExperts(nn.Module):
    """A matrix for each expert that a checkpoint left in floats, beside others that it quantized."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        y = x.new_empty(*ids.shape, self.weight.shape[1])
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            y[tokens, slots] = (x[tokens] if x.ndim == 2 else x[tokens, slots]) @ self.weight[expert].T
        return y


class GatedExperts(nn.Module):
    """`matrices` are gate, up and down, or gate and up as one and then down. Each is called with x and ids.

    `names` has, for each, the tensors of the checkpoint that it was stacked from, under which it is saved again.
    """

    def __init__(self, matrices: Sequence[nn.Module], names: Sequence[Sequence[str]], like: Any) -> None:
        super().__init__()
        self.matrices, self.names = nn.ModuleList(matrices), names
        self.act_fn, self.num_experts = like.act_fn, like.num_experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (*first, down), ids = self.matrices, top_k_index.int()
        halves = [matrix(hidden_states, ids=ids) for matrix in first]
        gate, up = halves if len(halves) == 2 else halves[0].chunk(2, dim=-1)
        terms = down(self.act_fn(gate) * up, ids=ids) * top_k_weights[..., None]
        return terms.sum(dim=1).to(hidden_states.dtype)
