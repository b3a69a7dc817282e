"""A module's constants as its `state_dict` holds them: on the host, with weights as checkpoints lay them out.

Beside weights in a format there is a description, under PyTorch's key for extra state. It is JSON in a tensor of
bytes, so that it passes through safetensors too. Version 1 had none.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from torch import Tensor

from kgen.errors import KgenError, TensorError
from kgen.ir.blocks import checkpoint_arrays
from kgen.ir.op import Op
from kgen.ir.op import Tensor as OpTensor
from kgen.ir.shapes import Dims
from kgen.ops.serialized import format_text
from kgen.runtime.checks import format_keys, host_blocks
from kgen.spec.format import Blocks, parse_format
from kgen.spec.format_columns import GROUPS, groups_in_order, with_groups

VERSION = 2
DESCRIPTION = "_extra_state"


class _FormatText(pydantic.BaseModel, defer_build=True):
    format: str  # its spec
    arguments: dict[str, str]


class _Description(_FormatText):
    version: int
    in_features: int  # before padding
    others: list[_FormatText] = []  # of any further tensors in a format


def copied(array: np.ndarray) -> Tensor:
    bits = np.array(array, array.dtype.newbyteorder("="), order="C").view(f"i{array.dtype.itemsize}")
    with torch.inference_mode(False):
        return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def stored_weights(tensor: OpTensor, blocks: Blocks, shape: Dims = ()) -> dict[str, Tensor]:
    """A format's group index is always among them, so that act-order weights have the same keys as others.

    `shape` is needed unless the tensor has two axes.
    """
    assert tensor.format is not None
    key, arrays = _weights_key(tensor), checkpoint_arrays(tensor, shape, blocks)
    if not isinstance(arrays, dict):
        return {key: copied(arrays)}
    if tensor.format.group_index:
        arrays.setdefault(tensor.format.group_index, groups_in_order(tensor.format, tensor.format.shape(blocks)[1]))
    return {f"{key}_{part}": copied(array) for part, array in arrays.items()}


def group_index_key(tensor: OpTensor) -> str | None:
    return (
        f"{_weights_key(tensor)}_{tensor.format.group_index}" if tensor.format and tensor.format.group_index else None
    )


def held_formats(op: Op, state: Collection[str]) -> list[OpTensor]:
    """The op's tensors in a format that are among a module's constants."""
    constants = as_constants(op, dict.fromkeys(state))
    return [tensor for tensor in op.formatted if format_keys(tensor, constants)]


def completed(op: Op, given: dict[str, Tensor], in_features: int = 0, padding: int = 0) -> dict[str, Tensor]:
    """Weights from a checkpoint, which may lack the group index, or end in a short block that a module fills up."""
    for tensor in op.formatted:
        if not ((fmt := tensor.format) and tensor.places):
            continue
        try:
            (*_, k), blocks = host_blocks(tensor, as_constants(op, given))
        except TensorError:
            continue  # only a part of the weights, or ones that loading will refuse
        if padding and k == in_features:
            groups = np.pad(blocks[GROUPS], (0, padding), constant_values=k // fmt.weights)
            given = given | stored_weights(tensor, with_groups(fmt, {p.key: blocks[p.key] for p in fmt.parts}, groups))
        elif (index := group_index_key(tensor)) and index not in given:
            given = given | {index: copied(groups_in_order(fmt, k))}
    return given


def as_constants(op: Op, state: Mapping[str, Any]) -> dict[str, Any]:
    """By the names that `prepare` takes."""
    slots = {slot.name for slot in op.input_slots}

    def renamed(key: str) -> str:
        owners = (tensor for tensor in op.formatted if key not in slots and key.startswith(_weights_key(tensor)))
        return next((tensor.name + key.removeprefix(_weights_key(tensor)) for tensor in owners), key)

    return {renamed(key): tensor for key, tensor in state.items() if key != DESCRIPTION}


def _weights_key(tensor: OpTensor) -> str:
    assert tensor.format is not None
    return f"{tensor.name}_{tensor.format.name}"


def description(tensors: Sequence[OpTensor], in_features: int) -> Tensor:
    """Of these tensors in a format. `in_features` is the first one's."""
    first, *others = (
        _FormatText(format=format_text(t.format), arguments=dict(t.format.arguments)) for t in tensors if t.format
    )
    described = _Description(version=VERSION, **first.model_dump(), in_features=in_features, others=others)
    return copied(np.frombuffer(described.model_dump_json(exclude_defaults=True).encode(), np.uint8))


def check_description(tensor: Tensor, tensors: Sequence[OpTensor], in_features: int) -> None:
    """Formats are compared by what they mean, so a spec's comments and layout do not matter."""
    if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.dtype != torch.uint8:
        raise TensorError(f"{DESCRIPTION} is not a tensor of bytes. It describes the weights, and must not be cast")
    if not tensor.any():
        return  # a state of zeros describes nothing
    try:
        found = _Description.model_validate_json(tensor.numpy(force=True).tobytes())
    except pydantic.ValidationError:
        raise TensorError(f"{DESCRIPTION} is damaged, or is from a later kgen") from None
    if found.version > VERSION:
        raise KgenError(f"{DESCRIPTION} is of version {found.version}, and this kgen reads {VERSION}. Upgrade kgen")
    if len(found.others) + 1 != len(tensors):
        raise TensorError(f"{DESCRIPTION} describes {len(found.others) + 1} tensors in a format, not {len(tensors)}")
    for own, text in zip(tensors, [found, *found.others], strict=True):
        assert own.format is not None
        theirs = parse_format(Path(DESCRIPTION), text.format.encode(), tuple(text.arguments.items()))
        if theirs != own.format:
            how = "another format of that name" if theirs.name == own.format.name else f"the format {theirs.name}"
            raise TensorError(f"{_weights_key(own)}: the weights given are in {how}")
    if found.in_features != in_features:
        key = _weights_key(tensors[0])
        raise TensorError(f"{key}: the weights given have {found.in_features} columns, not {in_features}")
