"""MLX's quantized layers, as mlx-lm writes them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kgen.llm.checkpoints.schemes.layer import WORDS, QuantizedLayer, Scheme, marked_by
from kgen.llm.checkpoints.schemes.settings import SchemeSettings
from kgen.llm.checkpoints.tensors import StoredTensor

# The group and bits that each mode has by default. Only those of "affine" can be chosen.
_MODES = {"affine": (64, 4), "mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}
_STACK = re.compile(r"(.*)\.switch_mlp\.(gate_proj|up_proj|down_proj)\.(\w+)")
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_EXPERT = re.compile(r"\.experts\.[0-9]+\.(\w+)$")


class _MlxGrid(NamedTuple):
    mode: str
    group: int
    bits: int


def mlx(settings: SchemeSettings) -> Scheme:
    base = _grid(settings)
    overrides = {}
    for name, value in settings.values.items():
        if "." in name or name == "lm_head":
            section = settings.section(name) if isinstance(value, dict) else None
            overrides[name] = _grid(section) if section else base  # a layer with `false` has floats
            if section:
                section.finish()
    settings.finish(" ".join(["quant_method", *overrides]))

    def read(layer: QuantizedLayer) -> StoredTensor:
        mode, group, bits = overrides.get(_EXPERT.sub(_stack_name, layer.name), base)
        if mode == "nvfp4":
            return layer.nvfp4("nvfp4_modelopt", "weight", "scales", 1, None)
        weight = layer.take("weight", WORDS, (None, None))
        if mode != "affine":
            return layer.scaled_codes("e2m1" if bits == 4 else "e4m3", weight, "scales", (1, group))
        n, k = len(weight), weight.shape[1] * 32 // bits
        scales = layer.scales("scales", (n, k // group))
        arrays = {"weight": weight, "scales": scales, "biases": layer.take("biases", [scales.dtype], scales.shape)}
        return layer.tensor(layer.format("mlx_affine", scales, group=group, bits=bits), (n, k), lambda: arrays)

    return Scheme(marked_by("scales"), read)


def _grid(settings: SchemeSettings) -> _MlxGrid:
    mode = settings.choice("mode", _MODES, "affine")
    group, bits = _MODES[mode]
    groups, widths = ((32, 64, 128), (2, 3, 4, 5, 6, 8)) if mode == "affine" else ((group,), (bits,))
    return _MlxGrid(mode, settings.choice("group_size", groups, group), settings.choice("bits", widths, bits))


def _stack_name(expert: re.Match[str]) -> str:
    return ".switch_mlp." + next((name for name, own in _MIXTRAL.items() if own == expert[1]), expert[1])


def unstacked_experts(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """mlx-lm stacks the experts of a layer under a name of its own. They get back those that transformers has."""
    result = {}
    for name, array in arrays.items():
        if not (stack := _STACK.fullmatch(name)) or array.ndim != 3 or not array.size:
            result[name] = array
            continue
        block, matrix, suffix = stack.groups()
        matrix = _MIXTRAL[matrix] if block.endswith("block_sparse_moe") else matrix
        result |= {f"{block}.experts.{index}.{matrix}.{suffix}": expert for index, expert in enumerate(array)}
    return result
