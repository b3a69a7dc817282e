"""FP8 with scales for blocks or whole tensors, and what NVIDIA's Model Optimizer exports."""

from kgen.llm.checkpoints.schemes.layer import E4M3, QuantizedLayer, Scheme, marked_by
from kgen.llm.checkpoints.schemes.settings import SchemeSettings
from kgen.llm.checkpoints.tensors import Activations, StoredTensor

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token")


def fp8(settings: SchemeSettings) -> Scheme:
    settings.refuse("kv_cache_scheme")
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.choice("expert_dtype", ["fp8"], "fp8")
    is_static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    power_of_two = settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
    block = settings.block_shape("weight_block_size") if settings.values.get("weight_block_size") else (0, 0)
    settings.finish("quant_method modules_to_not_convert modules_to_convert ignored_layers dequantize")

    def read(layer: QuantizedLayer) -> StoredTensor:
        activations = Activations("e4m3", block[1], power_of_two=power_of_two)
        if is_static:
            suffix = "activation_scale" if layer.has("activation_scale") else "input_scale"
            activations = Activations("e4m3", None, layer.input_scale(suffix))
        suffix = "weight_scale" if layer.has("weight_scale") else "weight_scale_inv"  # which multiplies too
        return layer.scaled_codes("e4m3", layer.take("weight", [E4M3], (None, None)), suffix, block, activations)

    return Scheme(marked_by("weight_scale_inv", "weight_scale"), read)


def modelopt(settings: SchemeSettings) -> Scheme:
    if "quantization" in settings.values:
        settings = settings.section("quantization")
    settings.refuse("kv_cache_scheme", "kv_cache_quant_algo")
    algorithm = settings.choice("quant_algo", _ALGORITHMS)
    if algorithm.endswith("nvfp4"):
        settings.choice("group_size", [16], 16)
    settings.finish("quant_method quant_library producer config_groups ignore exclude_modules group_size")

    def read(layer: QuantizedLayer) -> StoredTensor:
        scale = layer.input_scale("input_scale") if layer.has("input_scale") else None
        if algorithm.endswith("nvfp4"):
            activations = Activations("e2m1", 16, scale) if algorithm == "nvfp4" else None
            return layer.nvfp4("nvfp4_modelopt", "weight", "weight_scale", layer.number("weight_scale_2"), activations)
        weight, block = layer.take("weight", [E4M3], (None, None)), (int(algorithm != "fp8"), 0)
        return layer.scaled_codes(
            "e4m3", weight, "weight_scale", block, Activations("e4m3", None if scale else 0, scale)
        )

    return Scheme(marked_by("weight_scale"), read)
