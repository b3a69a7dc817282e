"""Checkpoints' folders, written by code that shares nothing with kgen's."""

import json

import ml_dtypes
import numpy as np

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
_NAMES = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}


def write_safetensors(path, arrays):
    header, content = {"__metadata__": {"format": "pt"}}, b""
    for name, given in arrays.items():
        array = np.asarray(given)
        kind = _NAMES.get(array.dtype.name, f"{array.dtype.kind.upper()}{8 * array.itemsize}")
        header[name] = {
            "dtype": kind,
            "shape": array.shape,
            "data_offsets": [len(content), len(content) + array.nbytes],
        }
        content += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)


def write_folder(folder, arrays, config=None, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **(config or {})}))
    names = ["model.safetensors"] if shards == 1 else [f"model-{i + 1}-of-{shards}.safetensors" for i in range(shards)]
    places = {tensor: names[at % shards] for at, tensor in enumerate(arrays)}
    for name in names:
        write_safetensors(folder / name, {tensor: array for tensor, array in arrays.items() if places[tensor] == name})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
