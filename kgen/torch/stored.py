"""A module's constants as its `state_dict` holds them: on the host, with weights as checkpoints lay them out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgen.spec.format import Blocks
from kgen.spec.format_arrays import stored_arrays
from kgen.spec.op import Op


def copied(array: np.ndarray) -> Tensor:
    bits = np.array(array, array.dtype.newbyteorder("="), order="C").view(f"i{array.dtype.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def stored_weights(op: Op, blocks: Blocks) -> dict[str, Tensor]:
    assert op.format is not None
    key, arrays = _weights_key(op), stored_arrays(op.format, blocks)
    if isinstance(arrays, dict):
        return {f"{key}_{part}": copied(array) for part, array in arrays.items()}
    return {key: copied(arrays)}


def as_constants(op: Op, stored: Mapping[str, Tensor]) -> dict[str, Any]:
    """By the names that `prepare` takes."""
    slots = {slot.name for slot in op.input_slots}
    return {name if name in slots else op.w.name + name.removeprefix(_weights_key(op)): t for name, t in stored.items()}


def _weights_key(op: Op) -> str:
    """It names the format, so that two with blocks of one size cannot load each other's weights."""
    assert op.format is not None
    return f"{op.w.name}_{op.format.name}"
