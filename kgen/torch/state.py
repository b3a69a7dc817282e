"""A module's constants as its `state_dict` holds them: on the host, with weights as checkpoints lay them out.

Beside weights in a format there is a description, under PyTorch's key for extra state. It is JSON in a tensor of
bytes, so that it passes through safetensors too. Version 1 had none.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from torch import Tensor

from kgen.errors import KgenError, TensorError
from kgen.ir.op import Op
from kgen.ops.serialized import format_text
from kgen.runtime.tensors import to_host
from kgen.spec.format import Blocks, parse_format
from kgen.spec.format_arrays import stored_arrays
from kgen.spec.format_columns import GROUPS, groups_in_order, with_groups

VERSION = 2
DESCRIPTION = "_extra_state"


class _Description(pydantic.BaseModel, defer_build=True):
    version: int
    format: str  # its spec
    arguments: dict[str, str]
    in_features: int  # before padding


def copied(array: np.ndarray) -> Tensor:
    bits = np.array(array, array.dtype.newbyteorder("="), order="C").view(f"i{array.dtype.itemsize}")
    with torch.inference_mode(False):
        return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def stored_weights(op: Op, blocks: Blocks) -> dict[str, Tensor]:
    """A format's group index is always among them, so that act-order weights have the same keys as others."""
    assert op.format is not None
    key, arrays = _weights_key(op), stored_arrays(op.format, blocks)
    if not isinstance(arrays, dict):
        return {key: copied(arrays)}
    if op.format.group_index:
        arrays.setdefault(op.format.group_index, groups_in_order(op.format, op.format.shape(blocks)[1]))
    return {f"{key}_{part}": copied(array) for part, array in arrays.items()}


def group_index_key(op: Op) -> str | None:
    return f"{_weights_key(op)}_{op.format.group_index}" if op.format and op.format.group_index else None


def completed(op: Op, given: dict[str, Tensor], in_features: int = 0, padding: int = 0) -> dict[str, Tensor]:
    """Weights from a checkpoint, which may lack the group index, or end in a short block that a module fills up."""
    if not (fmt := op.format) or not (fmt.group_index or fmt.short_last_block):
        return given
    try:
        _, k, blocks = fmt.check_arrays(op.w.name, weight_arrays(op, given))
    except TensorError:
        return given  # only a part of the weights, or ones that loading will refuse
    if padding and k == in_features:
        groups = np.pad(blocks[GROUPS], (0, padding), constant_values=k // fmt.weights)
        blocks = with_groups(fmt, {part.key: blocks[part.key] for part in fmt.parts}, groups)
        return given | stored_weights(op, blocks)
    index = group_index_key(op)
    return given if not index or index in given else given | {index: copied(groups_in_order(fmt, k))}


def weight_arrays(op: Op, state: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """As `Format.check_arrays` takes them."""
    assert op.format is not None
    constants = as_constants(op, state)
    return {name: to_host(name, constants[name]) for name in op.format.array_names(op.w.name, constants)}


def as_constants(op: Op, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """By the names that `prepare` takes."""
    slots = {slot.name for slot in op.input_slots}
    return {
        name if name in slots else op.w.name + name.removeprefix(_weights_key(op)): tensor
        for name, tensor in state.items()
        if name != DESCRIPTION
    }


def _weights_key(op: Op) -> str:
    assert op.format is not None
    return f"{op.w.name}_{op.format.name}"


def description(op: Op, in_features: int) -> Tensor:
    assert op.format is not None
    text, arguments = format_text(op.format), dict(op.format.arguments)
    described = _Description(version=VERSION, format=text, arguments=arguments, in_features=in_features)
    return copied(np.frombuffer(described.model_dump_json().encode(), np.uint8))


def check_description(tensor: Tensor, op: Op, in_features: int) -> None:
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
    assert op.format is not None
    theirs = parse_format(Path(DESCRIPTION), found.format.encode(), tuple(found.arguments.items()))
    if theirs != op.format:
        how = "another format of that name" if theirs.name == op.format.name else f"the format {theirs.name}"
        raise TensorError(f"{_weights_key(op)}: the weights given are in {how}")
    if found.in_features != in_features:
        raise TensorError(f"{_weights_key(op)}: the weights given have {found.in_features} columns, not {in_features}")
