"""compressed-tensors, as llm-compressor writes it: each group of layers has its own types and layout."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgen.llm.checkpoints.schemes.layer import (
    E4M3,
    WORDS,
    QuantizedLayer,
    Scheme,
    block_for,
    groups_of,
    marked_by,
    spread,
    words_of,
)
from kgen.llm.checkpoints.schemes.settings import SchemeSettings
from kgen.llm.checkpoints.tensors import Activations, StoredTensor

_BYTES = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_LAYOUTS = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", *_BYTES)
_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")
_STORED_AS = {"e2m1": np.uint8, "e4m3": E4M3, "i8": np.int8}
_SCATTERED = (True, "group", "dynamic")
_FLOATS = {8: "e4m3", 4: "e2m1"}


class _Numbers(NamedTuple):
    """How weights or activations are quantized."""

    dtype: str
    bits: int
    symmetric: bool
    block: tuple[int, int]  # the rows and columns that share a scale; 0 for all
    is_dynamic: bool
    has_global_scale: bool
    power_of_two: bool
    act_order: bool


class _Group(NamedTuple):
    targets: list[str]
    layout: str
    weights: _Numbers
    inputs: _Numbers | None


def compressed_tensors(settings: SchemeSettings) -> Scheme:
    settings.refuse("kv_cache_scheme", "transform_config", "transforms_config", "moe_sparsity_config")
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    settings.choice("quantization_status", ["compressed", "frozen"], "compressed")
    sections = settings.section("config_groups")
    # With no groups, the model is only sparse, and its weights are floats.
    layout = settings.choice("format", [*_LAYOUTS, "mixed-precision"] if sections.values else ["dense"], "dense")
    groups = [_group(sections.section(name), layout) for name in sections.values]
    settings.finish("quant_method version ignore global_compression_ratio run_compressed dequantize")

    def read(layer: QuantizedLayer) -> StoredTensor:
        group = _group_of(layer, groups, sections)
        activations = _activations(layer, group.inputs)
        if group.layout == "pack-quantized":
            return _packed(layer, group.weights, activations)
        if group.layout == "nvfp4-pack-quantized":
            if not (number := layer.number("weight_global_scale")):
                raise layer.error(".weight_global_scale is 0, and the weights are divided by it")
            return layer.nvfp4("ct_nvfp4", "weight_packed", "weight_scale", number, activations)
        if layer.has("weight_zero_point") and layer.take("weight_zero_point", [np.int8, E4M3]).any():
            raise layer.error(".weight_zero_point is not zero, but the config says that the weights are symmetric")
        code = group.weights.dtype if group.weights.dtype in _FLOATS.values() else "i8"
        suffix = "weight_packed" if code == "e2m1" else "weight"
        weight = layer.take(suffix, [_STORED_AS[code]], (None, None))
        return layer.scaled_codes(code, weight, "weight_scale", group.weights.block, activations)

    return Scheme(marked_by("weight_scale"), read)


def _group(settings: SchemeSettings, layout: str) -> _Group:
    settings.refuse("output_activations")
    layout = settings.choice("format", _LAYOUTS, None if layout == "mixed-precision" else layout)
    section, inputs = settings.section("weights"), settings.section("input_activations")
    section.choice("dynamic", [False], False)
    if layout == "pack-quantized":
        section.choice("type", ["int"], "int")
        section.choice("strategy", ["tensor", "channel", "group"], "group")
    else:
        section.choice("symmetric", [True], True)
    if layout not in ("pack-quantized", *_BYTES):
        section.choice("type", ["float"])
        section.choice("num_bits", [4])
        section.choice("group_size", [16 if layout.startswith("nvfp4") else 32])
    targets = [str(target) for target in settings.get("targets", list)]
    group = _Group(targets, layout, _numbers(section), _numbers(inputs) if inputs.values else None)
    settings.finish()
    return group


def _numbers(settings: SchemeSettings) -> _Numbers:
    is_float = settings.choice("type", ["int", "float"], "int") == "float"
    bits = settings.choice("num_bits", _FLOATS if is_float else range(2, 9), 8)
    size = settings.get("group_size", int, None)
    strategy = settings.choice("strategy", _STRATEGIES, "tensor" if size is None else "group")
    block = (0, 0) if strategy == "tensor" else (1, 0)
    if strategy in ("group", "tensor_group"):
        block = 1, settings.group_size("group_size")
    elif strategy == "block":
        block = settings.block_shape("block_structure")
    is_dynamic = settings.choice("dynamic", [False, True, "local"], False) is not False
    power_of_two = settings.get("scale_dtype", str, "").endswith("uint8")
    symmetric = settings.get("symmetric", bool, True)
    # With "weight" and "static", the columns were put back in order before they were stored.
    act_order = settings.choice("actorder", [False, "weight", "static", *_SCATTERED], False) in _SCATTERED
    settings.finish("observer observer_kwargs zp_dtype block_structure")
    dtype = _FLOATS[bits] if is_float else f"i{bits}"
    return _Numbers(dtype, bits, symmetric, block, is_dynamic, strategy == "tensor_group", power_of_two, act_order)


def _group_of(layer: QuantizedLayer, groups: list[_Group], settings: SchemeSettings) -> _Group:
    """A layer's name wins over a pattern, and that over its class."""
    if len(groups) == 1:
        return groups[0]
    by_target = {target: group for group in groups for target in group.targets}
    if layer.name in by_target:
        return by_target[layer.name]
    for target in sorted(by_target):
        if target.startswith("re:") and settings.matches(target.removeprefix("re:"), layer.name):
            return by_target[target]
    if group := by_target.get("Embedding" if layer.name.endswith("embed_tokens") else "Linear"):
        return group
    raise layer.error(" is quantized, but is among the targets of none of config_groups")


def _activations(layer: QuantizedLayer, inputs: _Numbers | None) -> Activations | None:
    if inputs is None:
        return None
    layer.arrays.pop(f"{layer.name}.input_zero_point", None)
    declared = Activations(inputs.dtype, inputs.block[1], None, inputs.symmetric, inputs.power_of_two)
    if inputs.has_global_scale:
        divisor = layer.input_scale("input_global_scale")
        return replace(declared, scale=divisor and 1 / divisor)
    return declared if inputs.is_dynamic else replace(declared, group=None, scale=layer.input_scale("input_scale"))


def _packed(layer: QuantizedLayer, numbers: _Numbers, activations: Activations | None) -> StoredTensor:
    n, k = layer.take("weight_shape", [np.int64, np.int32], (2,)).tolist()
    bits, (rows, group) = numbers.bits, numbers.block
    weight = layer.take("weight_packed", WORDS, (n, words_of(k, bits)))
    if k * bits % 32:
        raise layer.error(f" has rows of {k} weights, which do not fill whole words at {bits} bits")
    groups, block = groups_of(group, k), block_for(group, k)
    scales = layer.scales("weight_scale", *([(n, groups)] if rows else [(1,), ()]))
    others = {}
    if not numbers.symmetric:
        others["weight_zero_point"] = layer.take("weight_zero_point", WORDS, (words_of(n, bits), groups)).T
    g_idx = layer.take("weight_g_idx", [np.int32], (k,)) if numbers.act_order or layer.has("weight_g_idx") else None
    g_idx = g_idx if groups > 1 else None

    def arrays() -> dict[str, np.ndarray]:
        count = groups_of(block, k)
        given = {key: spread(array, count, array.shape[1]) for key, array in others.items()}
        given |= {"weight_g_idx": g_idx} if g_idx is not None else {}
        return {"weight_packed": weight, "weight_scale": spread(scales, n, count), **given}

    return layer.tensor(layer.format("ct_packed", scales, group=block, bits=bits), (n, k), arrays, activations, g_idx)
