"""The `quantization_config` and the tensors with which a transformers model that has kgen's modules is saved."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kgen.errors import KgenError
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.checkpoints.schemes.own import A8, quantization_config, stored_arrays_of
from kgen.spec.format_columns import GROUPS, groups_in_order, with_groups
from kgen.torch.layer import Layer
from kgen.torch.linear import Linear
from kgen.torch.pretrained.modules import Embedding, GatedExperts
from kgen.torch.state import copied


def checkpoint_of(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    state, tensors, with_a8 = model.state_dict(), dict[str, StoredTensor](), list[str]()
    for path, module, names in _stand_ins(model):
        for key in module._packed.stored.tensors if isinstance(module, Layer) else ["weight"]:
            del state[f"{path}.{key}"]
        if not isinstance(module, Layer):
            weight = module.weight.detach()
            state |= zip(names, map(torch.clone, weight) if len(names) > 1 else [weight], strict=True)
        elif not _is_the_embedding(model, module):
            whole = _tensor_of(module)
            tensors |= zip(names, map(whole.matrix, range(len(names))) if len(names) > 1 else [whole], strict=True)
            with_a8 += names if module._packed.stored.op.x.compute_block else []
    keys = quantization_config({name: (each.format, each.shape) for name, each in tensors.items() if each.format})
    for name in with_a8:
        keys["tensors"][name][A8] = True
    for name, tensor in tensors.items():
        assert tensor.format is not None
        arrays = stored_arrays_of(name, tensor.format, tensor.shape, tensor.read())
        state |= {key: copied(array) for key, array in arrays.items()}
    return keys, state


def _stand_ins(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any, Sequence[str]]]:
    """Each with its place in the model, and the name of its tensor in the checkpoint or those of its experts."""
    for name, child in module._modules.items():
        path = prefix + name
        if isinstance(child, Linear | Embedding):
            yield path, child, [f"{path}.weight"]
        elif isinstance(child, GatedExperts):
            yield from ((f"{path}.matrices.{at}", each, child.names[at]) for at, each in enumerate(child.matrices))
        elif isinstance(child, Layer):
            raise KgenError(f"{path} is a kgen.torch.Layer, which from_pretrained could not build. Use torch.save")
        elif child is not None:
            yield from _stand_ins(child, f"{path}.")


def _is_the_embedding(model: Any, module: Layer) -> bool:
    """A tied head that has the very same weights is saved once."""
    if not getattr(model.config, "tie_word_embeddings", False) or module is not model.get_output_embeddings():
        return False
    if not isinstance(table := model.get_input_embeddings(), Embedding):
        return False
    ours, theirs = _tensor_of(module), _tensor_of(table)
    return ours.format == theirs.format and all(map(np.array_equal, ours.read().values(), theirs.read().values()))


def _tensor_of(module: Layer) -> StoredTensor:
    """Without the padding of a linear, where its format lets a row end in a short block."""
    stored = module._stored()
    given, fmt, k = stored.checked(), stored.op.format, stored.in_features
    assert fmt is not None
    tensor = StoredTensor("", tuple(given.shapes["w"]), fmt, lambda: given.blocks["w"])
    if not module._padding or k % fmt.k_multiple:
        return tensor
    parts = dict(given.blocks["w"])
    groups = parts.pop(GROUPS, groups_in_order(fmt, tensor.shape[-1]))[:k]
    return replace(tensor, shape=(tensor.shape[0], k), reader=lambda: with_groups(fmt, parts, groups))
