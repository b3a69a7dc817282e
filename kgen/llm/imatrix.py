"""llama.cpp's importance matrices: for each column of a weight matrix, the mean square of its input."""

import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from kgen.errors import ModelError, TensorError
from kgen.llm.roles import StoredRole
from kgen.llm.stored_model import StoredModel, joined_rows
from kgen.runtime.gguf_file import read_gguf
from kgen.runtime.gguf_header import MAGIC
from kgen.runtime.mapped import bytes_at, map_file, wrong_kind
from kgen.spec.document import brief

_LONGEST_NAME = 1024


def read_imatrix(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Flat float32 arrays, by GGUF's names of tensors: K numbers for each expert, all 0 if no token reached it."""
    file = Path(os.path.expanduser(path))
    try:
        data = map_file(file)
        entries = dict(_gguf(file) if data[: len(MAGIC)].tobytes() == MAGIC else _legacy(file, data))
    except TensorError as error:
        raise ModelError(str(error)) from None
    for name, values in entries.items():
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ModelError(f"{file}: the importance of {brief(name)} has numbers that are negative or not finite")
    return entries


def importance_for(model: StoredModel, path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """[K], or [E, K] for a stack, by the names of the model's own tensors. Those that the file lacks are left out."""
    entries, found = read_imatrix(path), dict[str, np.ndarray]()
    for part, names in _gguf_names(model):
        if name := next((name for name in names if name in entries), None):
            shape = (*part.shape[:-2], part.shape[-1])
            if entries[name].size != np.prod(shape):
                raise ModelError(
                    f"{path} has {entries[name].size} numbers for {name}, but the model needs {list(shape)}. "
                    "Was it made from another model?"
                )
            values = entries[name].reshape(shape)
            is_apart = len(model.files.tensors[part.name].shape) < len(part.shape)
            found |= dict(zip(part.names, values if is_apart else [values], strict=True))
    if not found:
        raise ModelError(f"{path} has none of this model's tensors")
    return found


def _gguf_names(model: StoredModel) -> Iterator[tuple[StoredRole, list[str]]]:
    """Each matrix, with the names of those that have its input."""
    layout = model.config.architecture.layouts.get("gguf")
    declared: Mapping[str, list[str]] = layout.tensors if layout else {}
    groups = [(whole, *pieces) for whole, pieces in joined_rows(model.config.whole).items()]
    for number, parts in ((0, model.roles.model), *enumerate(model.roles.layers)):
        for role, part in parts.items():
            roles = [role, *(other for group in groups if role in group for other in group)]
            if role == "embedding" and "head" not in parts:
                roles.append("head")
            stems = [stem.replace("{layer}", str(number)) for other in roles for stem in declared.get(other, ())]
            yield part, [f"{stem}.weight" for stem in stems]


def _gguf(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    tensors = {tensor.name: tensor for tensor in read_gguf(path)}
    if not any(name.endswith(".in_sum2") for name in tensors):
        raise TensorError(f"{path} is not an importance matrix: it has no tensors that end in .in_sum2")
    for name in (name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")):
        sums, counts = tensors[f"{name}.in_sum2"], tensors.get(f"{name}.counts")
        if (
            not counts
            or {sums.type, counts.type} != {"F32"}
            or not counts.data.size
            or sums.data.size % counts.data.size
        ):
            raise TensorError(f"{path} is damaged: {brief(name)} has no counts that fit its sums")
        tokens = counts.data.reshape(-1, 1)
        yield name, (sums.data.reshape(len(tokens), -1) / np.where(tokens > 0, tokens, np.inf)).ravel()


def _legacy(path: Path, data: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    at = 0

    def take(size: int) -> bytes:
        nonlocal at
        at += size
        return bytes_at(path, data, at - size, size).tobytes()

    for _ in range(struct.unpack("<I", take(4))[0] or 1):
        if not 0 < (length := struct.unpack("<I", take(4))[0]) <= _LONGEST_NAME:
            raise wrong_kind(path, data, "llama.cpp imatrix")
        name, (calls, count) = take(length).decode(errors="replace"), struct.unpack("<iI", take(8))
        yield name, np.frombuffer(take(4 * count), "<f4") / np.float32(max(calls, 1))
