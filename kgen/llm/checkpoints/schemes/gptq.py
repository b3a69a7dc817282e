"""GPTQ and AWQ, which have the same arrays and whose configs come from the same tools."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgen.llm.checkpoints.schemes.layer import (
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
from kgen.llm.checkpoints.tensors import StoredTensor

_LAYOUTS = {"gptq": {}, "gptq_v2": {"zero_shift": 0}, "gptq_p": {"zero_shift": 0, "planes_from": 3}}
# They say how the weights were found, which layers have them, or which kernels another library should run.
_HARMLESS = """
    quant_method method meta sym lm_head damp_percent damp_auto_increment static_groups true_sequential act_group_aware
    mse v2 v2_alpha gptaq gptaq_alpha fallback hessian tokenizer dataset batch_size pad_token_id model_seqlen backend
    model_name_or_path model_file_base_name block_name_to_quantize module_name_preceding_first_block max_input_length
    cache_block_outputs modules_in_block_to_quantize modules_to_not_convert use_cuda_fp16 use_exllama disable_exllama
    exllama_config do_fuse fuse_max_seq_len modules_to_fuse autoround_version provider iters lr minmax_lr nsamples
    amp enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning gradient_accumulate_steps low_gpu_mem_usage
    scale_dtype to_quant_block_names quant_block_list train_bs data_type seqlen
"""


class _GptqGrid(NamedTuple):
    bits: int
    group: int
    act_order: bool


def _grid(settings: SchemeSettings, base: _GptqGrid | None = None) -> _GptqGrid:
    bits = settings.choice("bits", range(2, 9), base and base.bits)
    group = settings.group_size("group_size", base.group or -1 if base else 128)
    act_order = settings.get("desc_act", bool, bool(base and base.act_order))
    settings.refuse("rotation", "adapter", "is_marlin_format")
    settings.choice("pack_dtype", ["int32"], "int32")
    return _GptqGrid(bits, group, act_order)


def gptq(settings: SchemeSettings) -> Scheme:
    base, dynamic = _grid(settings), settings.section("dynamic")
    layout = _LAYOUTS[settings.choice(settings.spelling("checkpoint_format", "format"), _LAYOUTS, "gptq")]
    settings.finish(_HARMLESS)
    overrides = {}
    for pattern in dynamic.values:
        if not pattern.startswith("-:"):  # those layers are floats, as their arrays show
            overrides[pattern.removeprefix("+:")] = _grid(section := dynamic.section(pattern), base)
            section.finish(_HARMLESS)

    def read(layer: QuantizedLayer) -> StoredTensor:
        bits, group, act_order = next((own for at, own in overrides.items() if dynamic.matches(at, layer.name)), base)
        qweight = layer.take("qweight", WORDS, (None, None))
        n, k = qweight.shape[1], len(qweight) * 32 // bits
        if words_of(k, bits) * 32 != k * bits:
            raise layer.error(f".qweight has {len(qweight)} rows, which do not hold whole codes of {bits} bits")
        g_idx = layer.take("g_idx", [np.int32, np.int64], (k,)) if act_order or layer.has("g_idx") else None
        tensor = _grouped(layer, "gptq", qweight, (n, k), bits, group, g_idx, {"bits": bits, **layout})
        return replace(tensor, group_index=g_idx) if act_order and 0 < group < k else tensor

    return Scheme(marked_by("qweight"), read)


def awq(settings: SchemeSettings) -> Scheme:
    settings.choice(settings.spelling("bits", "w_bit"), [4], 4)
    group = settings.group_size(settings.spelling("group_size", "q_group_size"), 128)
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise settings.unsupported("backend", "It has a layout of its own")
    settings.choice("pack_dtype", ["int32"], "int32")
    settings.finish(f"{_HARMLESS} zero_point")  # without zero points, qzeros holds the middle code

    def read(layer: QuantizedLayer) -> StoredTensor:
        qweight = layer.take("qweight", WORDS, (None, None))
        return _grouped(layer, "awq", qweight, (8 * qweight.shape[1], len(qweight)), 4, group, None, {})

    return Scheme(marked_by("qweight"), read)


def _grouped(
    layer: QuantizedLayer,
    name: str,
    qweight: np.ndarray,
    shape: tuple[int, int],
    bits: int,
    group: int,
    g_idx: np.ndarray | None,
    arguments: dict[str, int],
) -> StoredTensor:
    n, k = shape
    groups, block = groups_of(group, k), block_for(group, k)
    shared = {
        "scales": layer.scales("scales", (groups, n)),
        "qzeros": layer.take("qzeros", WORDS, (groups, words_of(n, bits))),
    }

    def arrays() -> dict[str, np.ndarray]:
        repeated = {key: spread(array, groups_of(block, k), array.shape[1]) for key, array in shared.items()}
        return {"qweight": qweight, **repeated, **({"g_idx": g_idx} if g_idx is not None and groups > 1 else {})}

    return layer.tensor(layer.format(name, shared["scales"], group=block, **arguments), shape, arrays)
