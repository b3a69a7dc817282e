"""The `quantization_config` and the tensors with which a transformers model that has kgen's modules is saved."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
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
    for path, module in _stand_ins(model):
        owned = ("matrices.",) if isinstance(module, GatedExperts) else tuple(module._packed.stored.tensors)
        state = {
            key: each for key, each in state.items() if not key.startswith(tuple(f"{path}.{own}" for own in owned))
        }
        groups = (
            [(module, [f"{path}.weight"])]
            if isinstance(module, Layer)
            else zip(module.matrices, module.names, strict=True)
        )
        for matrix, names in groups:
            if not isinstance(matrix, Layer):
                state |= zip(names, [each.clone() for each in _unstacked(matrix.weight.detach(), names)], strict=True)
            elif not _is_the_embedding(model, matrix):
                whole = _tensor_of(matrix)
                tensors |= zip(
                    names, map(whole.matrix, range(len(names))) if _is_apart(names) else [whole], strict=True
                )
                with_a8 += names if matrix._packed.stored.op.x.compute_block else []
    keys = quantization_config({name: (each.format, each.shape) for name, each in tensors.items() if each.format})
    for name in with_a8:
        keys["tensors"][name][A8] = True
    for name, tensor in tensors.items():
        assert tensor.format is not None
        arrays = stored_arrays_of(name, tensor.format, tensor.shape, tensor.read())
        state |= {key: copied(array) for key, array in arrays.items()}
    return keys, state


def _stand_ins(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module._modules.items():
        if isinstance(child, Linear | Embedding | GatedExperts):
            yield prefix + name, child
        elif isinstance(child, Layer):
            raise KgenError(
                f"{prefix}{name} is a kgen.torch.Layer, which from_pretrained could not build. Use torch.save"
            )
        elif child is not None:
            yield from _stand_ins(child, f"{prefix}{name}.")


def _is_apart(names: list[str]) -> bool:
    return len(names) > 1 or ".experts.0." in names[0]


def _unstacked(weight: Tensor, names: list[str]) -> list[Tensor]:
    return list(weight) if _is_apart(names) else [weight]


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
