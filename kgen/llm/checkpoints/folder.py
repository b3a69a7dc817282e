"""A Hugging Face checkpoint: config.json, and .safetensors files with or without an index."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.llm.checkpoints.model_files import ModelFiles, Weights
from kgen.llm.checkpoints.schemes import QUANTIZATION_FILES, QUANTIZATION_KEYS, read_scheme, stored_tensors
from kgen.runtime.mapped import map_file
from kgen.runtime.safetensors_file import read_safetensors
from kgen.spec.document import brief

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# What goes with the weights. Only these are fetched or copied, so never a model's code.
TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)

_LONGEST_JSON = 1 << 28
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    if len(content := map_file(path)) > _LONGEST_JSON:
        raise ModelError(f"{path} has {len(content):,} bytes, and kgen reads up to {_LONGEST_JSON:,} of JSON")
    try:
        data = json.loads(content.tobytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise ModelError(f"{path}: expected a JSON object, not {brief(data)}")
    return data


def open_folder(folder: Path, fetch: Callable[[list[str]], object] | None = None) -> ModelFiles:
    """`fetch` brings the files that it is given the names of into the folder."""
    if not (folder / CONFIG).exists():
        found = sorted(path.name for path in folder.glob("*.gguf"))
        raise ModelError(f"{folder} has no {CONFIG}" + (f". Name a file in it, such as {found[0]}" if found else ""))
    config = read_json(folder / CONFIG)
    scheme = read_scheme(folder, config, {name: read_json(folder / name) for name in QUANTIZATION_FILES})
    places = _weight_map(folder)

    def find_weights() -> Weights:
        names = sorted(set(places.values())) or [SINGLE]
        if fetch:
            fetch(names)
        return Weights(
            stored_tensors(folder, scheme, _arrays(folder, names, places)), [folder / name for name in names]
        )

    plain = {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}
    return ModelFiles("huggingface", folder, plain, find_weights)


def _weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's shard. As in transformers, a single file wins over an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return {}
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise ModelError(f"{folder / INDEX}: expected a weight_map from tensors to the names of files")
    for name in set(places.values()):
        if name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name:
            raise ModelError(f"{folder / INDEX} names {brief(name)}, which is not inside the folder")
        if not name.endswith(".safetensors"):
            raise ModelError(f"{folder / INDEX} names {brief(name)}, and kgen reads only .safetensors files")
    return places


def _arrays(folder: Path, names: list[str], places: dict[str, str]) -> dict[str, np.ndarray]:
    if missing := [name for name in names if not (folder / name).exists()]:
        if places:
            raise ModelError(f"{folder} lacks the shard {missing[0]}, which {INDEX} names")
        raise _no_weights(folder)
    shards = {name: read_safetensors(folder / name) for name in names}
    for tensor, name in places.items():
        if tensor not in shards[name]:
            raise ModelError(f"{folder / name} lacks {brief(tensor)}, which {INDEX} says it has")
    arrays: dict[str, np.ndarray] = {}
    for name, shard in shards.items():
        arrays |= {tensor: array for tensor, array in shard.items() if places.get(tensor, name) == name}
    return arrays


def _no_weights(folder: Path) -> ModelError:
    problem = f"{folder} has neither {SINGLE} nor {INDEX}"
    if others := sorted(folder.glob("*.safetensors")):
        return ModelError(f"{problem}. If {others[0].name} holds the whole model, rename it to {SINGLE}")
    pickles = [path.name for pattern in _PICKLES for path in sorted(folder.glob(pattern))]
    subject = f"{pickles[0]} is a pickle" if pickles else "Weights in .bin files are pickles"
    return ModelError(f"{problem}. {subject}, which can run code, so kgen reads only .safetensors files")
