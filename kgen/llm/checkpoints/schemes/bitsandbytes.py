"""bitsandbytes' 4-bit layers, whose blocks run through the flattened matrix."""

import json
import math
from collections.abc import Callable

import numpy as np

from kgen.llm.checkpoints.schemes.layer import FLOATS, QuantizedLayer, Scheme, groups_of, marked_by
from kgen.llm.checkpoints.schemes.settings import SchemeSettings
from kgen.llm.checkpoints.tensors import StoredTensor

_LEVELS = ("nf4", "fp4")
_HARMLESS = """
    quant_method load_in_4bit bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_threshold
    llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
"""


def bitsandbytes(settings: SchemeSettings) -> Scheme:
    settings.refuse("load_in_8bit")
    levels = settings.choice("bnb_4bit_quant_type", _LEVELS, "fp4")
    settings.finish(_HARMLESS)
    return Scheme(marked_by("weight.absmax"), lambda layer: _read(layer, levels))


def _read(layer: QuantizedLayer, levels: str) -> StoredTensor:
    state = _state(layer, f"weight.quant_state.bitsandbytes__{levels}")
    (n, k), size = state.block_shape("shape"), state.group_size("blocksize") or 1
    weight = layer.take("weight", [np.uint8, *FLOATS.values()]).reshape(-1).view(np.uint8)
    if 2 * weight.size != n * k:
        raise layer.error(f".weight has {weight.size:,} bytes; expected {n * k // 2:,}, for the shape {[n, k]}")
    # A block that goes on in the next row is several shorter ones with the same scale.
    group = math.gcd(size, k, 256)
    fmt, scales = layer.format("bnb_4bit", group=group, levels=levels), _scales(layer, state, groups_of(size, n * k))
    if not np.allclose(layer.take("weight.quant_map", [np.float32], (16,)), fmt.scope.tables[levels].listed, 1e-6, 0):
        raise layer.error(f".weight.quant_map does not hold the levels of {levels}")

    def arrays() -> dict[str, np.ndarray]:
        absmax = scales().repeat(size // group)[: n * k // group]
        return {"weight": weight.reshape(n, -1), "absmax": absmax.reshape(n, -1)}

    return layer.tensor(fmt, (n, k), arrays)


def _state(layer: QuantizedLayer, suffix: str) -> SchemeSettings:
    try:
        state = json.loads(layer.take(suffix, [np.uint8], (None,)).tobytes())
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise layer.error(f".{suffix} is not a JSON object")
    return SchemeSettings(f"{layer.folder}: {layer.name}.{suffix}: ", state)


def _scales(layer: QuantizedLayer, state: SchemeSettings, count: int) -> Callable[[], np.ndarray]:
    """Scales that are quantized again are a sum, and no factor of a format can be. They become the float32 that
    bitsandbytes makes of them."""
    if "nested_blocksize" not in state.values:
        absmax = layer.take("weight.absmax", [np.float32], (count,))
        return lambda: absmax
    size, offset = state.group_size("nested_blocksize") or 1, state.get("nested_offset", float)
    codes = layer.take("weight.absmax", [np.uint8], (count,))
    table = layer.take("weight.nested_quant_map", [np.float32], (256,))
    outer = layer.take("weight.nested_absmax", [np.float32], (groups_of(size, count),))
    return lambda: table[codes] * outer[np.arange(count) // size] + np.float32(offset)
