"""How a checkpoint is quantized: its config picks a scheme, which gives each layer's arrays a format.

A scheme decodes no weights. At most it repeats the scales that several rows or groups share.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.llm.checkpoints.schemes import bitsandbytes, compressed_tensors, fp8, gptq, mlx, own
from kgen.llm.checkpoints.schemes.layer import FLOATS, QuantizedLayer, Scheme
from kgen.llm.checkpoints.schemes.settings import SchemeSettings
from kgen.llm.checkpoints.tensors import StoredTensor

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# Where tools put the settings when config.json has none, and the method that each file implies.
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}

_METHODS: dict[str, Callable[[SchemeSettings], Scheme]] = {
    "gptq": gptq.gptq,
    "awq": gptq.awq,
    "compressed-tensors": compressed_tensors.compressed_tensors,
    "fp8": fp8.fp8,
    "modelopt": fp8.modelopt,
    "bitsandbytes": bitsandbytes.bitsandbytes,
    "mlx": mlx.mlx,
    own.METHOD: own.own,
}
_CODES = ("weight", "weight_packed")  # the ends of names that are floats unless a scheme takes them


def read_scheme(folder: Path, config: Mapping[str, Any], files: Mapping[str, Mapping[str, Any]]) -> Scheme | None:
    """`files` has the content of each of QUANTIZATION_FILES."""
    given = SchemeSettings(f"{folder / 'config.json'}: ", config)
    if key := next((key for key in QUANTIZATION_KEYS if config.get(key)), None):
        settings = given.section(key)
        implied = "mlx" if config.get("quantization") else None
        if any(settings.get(flag, bool, False) for flag in ("load_in_4bit", "load_in_8bit")):
            implied = "bitsandbytes"
    elif name := next((name for name in QUANTIZATION_FILES if files[name]), None):
        settings, implied = SchemeSettings(f"{folder / name}: ", files[name]), QUANTIZATION_FILES[name]
    else:
        return None
    method = settings.choice("quant_method", _METHODS, implied)
    # Some tools leave keys out of config.json, so what their own file says is checked as well.
    for name in (name for name, owner in QUANTIZATION_FILES.items() if owner == method and files[name]):
        if method == "modelopt":
            _METHODS[method](SchemeSettings(f"{folder / name}: ", files[name]))
        else:
            settings = SchemeSettings(settings.where, {**files[name], **settings.values})
    return _METHODS[method](settings)


def stored_tensors(folder: Path, scheme: Scheme | None, arrays: Mapping[str, np.ndarray]) -> dict[str, StoredTensor]:
    left, tensors = mlx.unstacked_experts(arrays), {}
    for name in list(left) if scheme else ():
        if name in left and scheme and (prefix := scheme.layer_of(name)) is not None:
            tensor = scheme.read(QuantizedLayer(folder, prefix, left))
            if tensor.name in left:
                raise ModelError(f"{folder} has both {tensor.name} and {name}, which is a part of it when quantized")
            tensors[tensor.name] = tensor
    for name, array in left.items():
        if name.endswith(_CODES) and array.dtype not in (*FLOATS.values(), np.float64):
            lack = "the checkpoint has no scales for it" if scheme else "config.json declares no quantization"
            raise ModelError(f"{folder}: {name} is {array.dtype}, but {lack}")
        tensors[name] = StoredTensor.of_array(name, array)
    return tensors
